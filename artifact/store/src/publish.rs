//! Publishing, in an order that leaves nothing half-made visible wherever it stops.

use futures::{StreamExt, TryStreamExt, stream};
use recogem_contract::Digest;
use recogem_version::{Blob, Draft, check_name, layout};

use crate::{
    BLOBS_AT_ONCE, Error, Head, Pointer, REQUESTS_AT_ONCE, Result, Store, blocking,
    disk::is_intact,
    names::{self, RETIRED, VERSIONS},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Published {
    pub version: Pointer,
    /// Bytes of the blobs that the store did not have.
    pub uploaded: u64,
}

impl Store {
    /// Publishes a version under its name, and points `channel` at it. Publishing the same version
    /// again does no harm.
    pub async fn publish(&self, draft: &Draft, channel: Option<&str>) -> Result<Published> {
        channel.map_or(Ok(()), check_name).map_err(Error::Usage)?;
        let publish = async {
            let published = self.write(draft).await?;
            self.set_name(&published.version).await?;
            if let Some(channel) = channel {
                self.point(channel, &published.version).await?;
            }
            Ok(published)
        };
        self.claiming(&draft.manifest, Box::pin(publish)).await
    }

    /// Publishes a version only if its channel is still at `head`. After [`Error::Moved`] the name
    /// is still free, so the caller can build again on the winner.
    pub async fn publish_after(&self, draft: &Draft, head: &Head) -> Result<Published> {
        let publish = async {
            if let Some(last) = &head.version {
                // Its publisher may have been killed between the last two steps below.
                match self.set_name(last).await {
                    Ok(()) | Err(Error::Taken(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            let published = self.write(draft).await?;
            self.append(head, &published.version).await?;
            self.set_name(&published.version).await?;
            Ok(published)
        };
        self.claiming(&draft.manifest, Box::pin(publish)).await
    }

    /// Points a channel at a published version.
    pub async fn promote(&self, version: &Pointer, channel: &str) -> Result<()> {
        self.holding(version.digest, self.point(channel, version)).await
    }

    /// Writes blobs, engines and then the manifest. Nothing points at them yet.
    async fn write(&self, draft: &Draft) -> Result<Published> {
        let manifest = &draft.outline.manifest;
        let version = Pointer { name: manifest.name.clone(), digest: draft.outline.digest };
        self.check_free(&version).await?;
        let uploaded = self.write_blobs(draft).await?;
        for engine in &draft.engines {
            check_name(&engine.arch).map_err(Error::Usage)?;
            let digest = Digest::of(&engine.bytes);
            let path = layout::engine(manifest.contract.digest, &engine.arch, digest);
            self.sign(&path).await?;
            self.put(&path, engine.bytes.clone()).await?;
        }
        self.sign(&layout::manifest(version.digest)).await?;
        self.put(&layout::manifest(version.digest), draft.manifest.clone()).await?;
        // A long upload gives another publisher time to take the name.
        self.check_free(&version).await?;
        Ok(Published { version, uploaded })
    }

    async fn check_free(&self, version: &Pointer) -> Result<()> {
        for folder in [VERSIONS, RETIRED] {
            let holder = self.pointer(&names::path(folder, &version.name)?).await?;
            if holder.is_some_and(|holder| holder != *version) {
                return Err(Error::Taken(version.name.clone()));
            }
        }
        Ok(())
    }

    async fn write_blobs(&self, draft: &Draft) -> Result<u64> {
        let wanted = |(blob, what): (Blob, String)| async move {
            let path = layout::blob(blob.digest);
            let mut stored = self.size_of(&path).await? == Some(blob.size);
            // A folder keeps no checksums of its own, and is cheap to read.
            if let Some(file) = self.folder().map(|folder| folder.join(path))
                && stored
                && draft.blobs.contains_key(&blob.digest)
            {
                stored = blocking(move || is_intact(&file, blob)).await?;
            }
            match draft.blobs.get(&blob.digest) {
                Some(content) if self.repair || !stored => Ok(Some((blob, what, content.clone()))),
                _ if stored => Ok(None),
                _ => Err(self.missing(format!("{what} of the version that this one is built on"))),
            }
        };
        let blobs = stream::iter(draft.outline.manifest.blobs()).map(wanted);
        let blobs: Vec<_> = blobs.buffer_unordered(REQUESTS_AT_ONCE).try_collect().await?;
        let meter = &self.meter(blobs.iter().flatten().map(|(blob, ..)| blob.size).sum());
        let mut uploads = Vec::new();
        for (blob, what, content) in blobs.into_iter().flatten() {
            uploads.push(self.upload(blob, what, content, meter));
        }
        stream::iter(uploads).buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        Ok(meter.total)
    }
}
