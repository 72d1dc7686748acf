//! Publishing, in an order that leaves nothing half-made visible wherever it stops.
//!
//! [`Store::upload`] does the slow part, and [`Upload::commit`] makes the version visible. A
//! publisher that loses a race for a channel repeats only the commit.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use recogem_contract::Digest;
use recogem_version::{Blob, Draft, check_name, layout};

use crate::{
    BLOBS_AT_ONCE, Entry, Error, Head, OlderCatalog, Pointer, REQUESTS_AT_ONCE, Record, Result,
    Store, blocking,
    disk::is_intact,
    lease::Claim,
    record::micros,
    upload::{Uploader, pieces_of},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Published {
    pub version: Pointer,
    /// Bytes of the blobs that the store did not have.
    pub uploaded: u64,
}

/// What a new version's times depend on. The default is for a version that is built on none.
#[derive(Debug, Clone, Copy, Default)]
pub struct Lineage {
    /// The latest time of what it was built on. Its own are later, whatever the clock says.
    pub after: u64,
    /// The time of the catalog that it keeps, or `None` if it brings a new one.
    pub inherited_catalog_time: Option<u64>,
}

/// The channel that a commit moves.
#[derive(Debug, Clone, Copy)]
pub enum Target<'a> {
    NoChannel,
    /// This one, wherever it points.
    Channel(&'a str),
    /// This one, if it is still at this head. After [`Error::Moved`] the version's name is free.
    After(&'a Head),
    /// Like `After`, but the channel keeps its model, and takes only the version's catalog.
    CatalogAfter(&'a Head),
}

/// A draft whose blobs are in the store, where they stay at least until [`Upload::release`].
#[must_use]
pub struct Upload<'a> {
    store: &'a Store,
    claim: Claim<'a>,
    pub(crate) version: Pointer,
    pub(crate) uploaded: u64,
    /// When the claim was written, by the store's clock.
    claimed: SystemTime,
}

impl Store {
    /// Publishes a version under its name, and points `channel` at it. Publishing the same version
    /// again does no harm.
    pub async fn publish(&self, draft: &Draft, channel: Option<&str>) -> Result<Published> {
        channel.map_or(Ok(()), check_name).map_err(Error::Usage)?;
        let target = channel.map_or(Target::NoChannel, Target::Channel);
        let upload = Box::pin(self.upload(draft)).await?;
        let published = Box::pin(upload.commit(draft, Lineage::default(), target)).await;
        upload.release().await;
        published
    }

    /// Writes blobs, engines and then the manifest. Nothing points at them yet.
    pub async fn upload(&self, draft: &Draft) -> Result<Upload<'_>> {
        let mut upload = self.begin_upload(&draft.outline.manifest.name, &draft.manifest).await?;
        upload.uploaded = self.write_blobs(draft).await?;
        for engine in &draft.engines {
            check_name(&engine.arch).map_err(Error::Usage)?;
            let contract = draft.outline.manifest.contract.digest;
            let path = layout::engine(contract, &engine.arch, Digest::of(&engine.bytes));
            self.sign(&path).await?;
            self.put(&path, engine.bytes.clone()).await?;
        }
        self.write_manifest(draft).await?;
        Ok(upload)
    }

    /// Claims what `manifest` lists. If the upload fails the claim stays, since it is what tells
    /// `gc` that those blobs are ours.
    pub(crate) async fn begin_upload(&self, name: &str, manifest: &Bytes) -> Result<Upload<'_>> {
        let version = Pointer { name: name.into(), digest: Digest::of(manifest) };
        self.check_free(&version).await?;
        let claim = self.claim(manifest).await?;
        let claimed = self.written(&claim.path).await?;
        Ok(Upload { store: self, claim, version, uploaded: 0, claimed })
    }

    async fn write_manifest(&self, draft: &Draft) -> Result<()> {
        let path = layout::manifest(draft.outline.digest);
        self.sign(&path).await?;
        self.put(&path, draft.manifest.clone()).await
    }

    /// Whether the store has a blob. A folder keeps no checksums and is cheap to read, so there
    /// `check` has it hashed too.
    pub(crate) async fn has_blob(&self, blob: Blob, check: bool) -> Result<bool> {
        let path = layout::blob(blob.digest);
        let stored = self.size_of(&path).await? == Some(blob.size);
        match self.folder().map(|folder| folder.join(path)) {
            Some(file) if stored && check => blocking(move || is_intact(&file, blob)).await,
            _ => Ok(stored),
        }
    }

    async fn write_blobs(&self, draft: &Draft) -> Result<u64> {
        let wanted = |(blob, what): (Blob, String)| async move {
            let content = draft.blobs.get(&blob.digest);
            let stored = self.has_blob(blob, content.is_some()).await?;
            match content {
                Some(content) if self.repair || !stored => Ok(Some((blob, what, content.clone()))),
                _ if stored => Ok(None),
                _ => Err(self.missing(format!("{what} of the version that this one is built on"))),
            }
        };
        let blobs = stream::iter(draft.outline.manifest.blobs()).map(wanted);
        let blobs: Vec<_> = blobs.buffer_unordered(REQUESTS_AT_ONCE).try_collect().await?;
        let total = blobs.iter().flatten().map(|(blob, ..)| blob.size).sum();
        let (uploader, mut uploads) = (Uploader::new(self, total), Vec::new());
        for (blob, what, content) in blobs.into_iter().flatten() {
            // As when a trainer has saved over the checkpoint since the build read it.
            let changed = Error::Usage(format!("{what} changed during the build; build again"));
            uploads.push(uploader.upload(blob, pieces_of(&content), changed));
        }
        stream::iter(uploads).buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        Ok(total)
    }
}

impl Upload<'_> {
    /// Names the version, and moves the channel. `draft` is the one that was uploaded, or has a
    /// manifest that mixes its blobs with those of the version at the target's head.
    pub async fn commit(
        &self,
        draft: &Draft,
        lineage: Lineage,
        target: Target<'_>,
    ) -> Result<Published> {
        if draft.outline.digest == self.version.digest {
            return self.make_visible(&self.version, lineage, target).await;
        }
        let (store, version) =
            (self.store, Pointer { digest: draft.outline.digest, ..self.version.clone() });
        // The head's blobs need no check: no sweep takes them while it is the head, and the
        // commit fails once it is not.
        let claim = store.claim(&draft.manifest).await?;
        let written = async {
            store.write_manifest(draft).await?;
            self.make_visible(&version, lineage, target).await
        };
        let written = written.await;
        claim.release().await;
        written
    }

    /// Uploads another draft in place of this one, whose blobs it may use.
    pub async fn replace(&mut self, draft: &Draft) -> Result<()> {
        let mut next = self.store.upload(draft).await?;
        next.uploaded += self.uploaded;
        std::mem::replace(self, next).release().await;
        Ok(())
    }

    pub async fn release(self) {
        self.claim.release().await;
    }

    pub(crate) async fn make_visible(
        &self,
        version: &Pointer,
        lineage: Lineage,
        target: Target<'_>,
    ) -> Result<Published> {
        let store = self.store;
        let published = Published { version: version.clone(), uploaded: self.uploaded };
        let last = match target {
            Target::NoChannel => None,
            Target::Channel(channel) => store.head(channel).await?.entry,
            Target::After(head) | Target::CatalogAfter(head) => head.entry.clone(),
        };
        // A long upload gives another publisher time to take the name.
        let earlier = store.check_free(version).await?;
        let brings_catalog = earlier.is_none() && lineage.inherited_catalog_time.is_none();
        let older = if brings_catalog { OlderCatalog::Take } else { OlderCatalog::Skip };
        let record = earlier.unwrap_or_else(|| {
            let after = lineage.after.max(last.as_ref().map_or(0, Entry::latest));
            let published = self.now().max(after + 1);
            let catalog_time = lineage.inherited_catalog_time.unwrap_or(published);
            Record { version: version.clone(), published, catalog_time, estimated: false }
        });
        let model = match (target, &last) {
            (Target::CatalogAfter(_), Some(last)) => &last.version,
            _ => &record,
        };
        let offer = Entry::new(model, &record, record.catalog_time);
        let moved = match target {
            Target::NoChannel => return store.set_name(&record).await.map(|()| published),
            Target::Channel(channel) => {
                store.set_name(&record).await?;
                store.point(channel, &offer, older).await?
            }
            Target::After(head) | Target::CatalogAfter(head) => {
                let moved = store.advance(head, &offer, older).await?;
                store.set_name(&record).await?;
                moved
            }
        };
        if let Some(catalog) = moved.after.catalog.filter(|_| moved.kept_catalog) {
            let (newer, name) = (catalog.name, &version.name);
            tracing::warn!(
                "the channel keeps the catalog of {newer}, which is newer than {name}'s"
            );
        }
        Ok(published)
    }

    /// This machine's time, kept within a second of the store's, which all publishers share. A
    /// bucket tells its time only in whole seconds.
    fn now(&self) -> u64 {
        let earliest = self.claimed + self.claim.written.elapsed();
        micros(SystemTime::now().clamp(earliest, earliest + Duration::from_secs(1)))
    }
}
