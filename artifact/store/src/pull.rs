//! A version's way from the store into a local folder, and from there into memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::OptionFuture, stream};
use recogem_contract::Digest;
use recogem_version::{Blob, Error::Corrupt, Manifest, Pair, Version};

use crate::{
    BLOBS_AT_ONCE, Meter, Result, Store, blocking,
    disk::{is_intact, written},
    volume::{Volume, is_whole},
};

/// What the manifests of a [`Pair`] say.
pub(crate) struct Manifests {
    pub model: Manifest,
    /// The blobs that the pair needs, and what to call each in a message.
    pub blobs: BTreeMap<Blob, String>,
    /// The one or two manifests as they are stored.
    pub stored: Vec<(Digest, Bytes)>,
}

impl Store {
    /// Pulls a version or a pair into `cache` and opens it. Nothing that is done to the store
    /// afterwards can change it.
    pub async fn load(&self, pair: impl Into<Pair>, cache: &Path) -> Result<Version> {
        self.load_next(pair, cache, &[]).await
    }

    /// Like [`Store::load`], without reading again what is shared with the versions in `held`.
    pub async fn load_next(
        &self,
        pair: impl Into<Pair>,
        cache: &Path,
        held: &[Version],
    ) -> Result<Version> {
        let pair = pair.into();
        let (snapshot, hashed) = match self.folder() {
            Some(store) => (Some(self.snapshot(store, pair, cache, held).await?), BTreeSet::new()),
            None => (None, self.pull(pair, cache).await?),
        };
        let (cache, held) = (cache.to_owned(), held.to_vec());
        let open = move || {
            let folder = snapshot.as_ref().map_or(&*cache, |snapshot| snapshot.path());
            Version::open_with(folder, pair, &held, &hashed)
        };
        let mut version = blocking(open).await?;
        if self.checks_signatures() {
            let trusted = self.trusted_engines(version.manifest.contract.digest).await?;
            version.engines.retain(|engine| trusted.contains_key(&Digest::of(engine)));
        }
        Ok(version)
    }

    pub(crate) async fn manifests(&self, pair: Pair) -> Result<Manifests> {
        let other = OptionFuture::from(pair.catalog.map(|digest| self.manifest(digest)));
        let (model, other) = futures::join!(self.manifest(pair.model), other);
        let ((model, bytes), (other, other_bytes)) = (model?, other.transpose()?.unzip());
        let stored = [(pair.model, bytes)].into_iter().chain(pair.catalog.zip(other_bytes));
        Ok(Manifests { blobs: model.blobs_with(other.as_ref()), model, stored: stored.collect() })
    }

    /// The blobs that a pull of `pair` leaves in a folder.
    pub async fn blobs(&self, pair: Pair) -> Result<BTreeSet<Blob>> {
        Ok(self.manifests(pair).await?.blobs.into_keys().collect())
    }

    /// Brings a version or a pair, and its compiled engines, into `folder`, with the manifests
    /// last. What is there already is verified and kept, and a download that was cut short is
    /// resumed.
    ///
    /// Returns the blobs that it hashed, which is all but those that are as a pull left them.
    pub async fn pull(&self, pair: impl Into<Pair>, folder: &Path) -> Result<BTreeSet<Blob>> {
        let pair = pair.into();
        let Manifests { model, blobs, stored } = self.manifests(pair).await?;
        let (volume, local, begun) =
            (&Volume::open(folder).await?, folder.to_owned(), stored.clone());
        let begin = move |volume: &Volume| {
            begun.iter().try_for_each(|(digest, bytes)| volume.begin(*digest, bytes))?;
            Ok(is_whole(&local, pair))
        };
        if volume.run(begin).await? {
            // Whoever pulls a whole version again has found fault with it.
            self.verified.lock().clear();
        }
        let meter = &self.meter(blobs.keys().map(|blob| blob.size).sum());
        let mut pulls = Vec::new();
        for (blob, what) in blobs {
            pulls.push(self.pull_blob(blob, what, volume, meter));
        }
        let hashed: Vec<_> =
            stream::iter(pulls).buffer_unordered(BLOBS_AT_ONCE).try_collect().await?;
        self.pull_engines(model.contract.digest, volume).await?;
        let verified = self.verified.clone();
        let end = move |volume: &Volume| {
            verified.lock().retain(|path, _| path.exists());
            stored.iter().try_for_each(|(digest, bytes)| volume.end(*digest, bytes))
        };
        volume.run(end).await?;
        Ok(hashed.into_iter().flatten().collect())
    }

    /// Returns the blob if it had to be hashed.
    async fn pull_blob(
        &self,
        blob: Blob,
        what: String,
        volume: &Arc<Volume>,
        meter: &Meter<'_>,
    ) -> Result<Option<Blob>> {
        let path = volume.blob(blob.digest);
        let hashed = loop {
            let (known, path) = (self.verified.lock().get(&path).copied(), path.clone());
            let find = move |_: &Volume| match written(&path) {
                None => Ok(None),
                time if time == known => Ok(Some(None)),
                Some(_) => Ok(is_intact(&path, blob)?.then_some(Some(blob))),
            };
            if let Some(hashed) = volume.run(find).await? {
                meter.add(blob.size);
                break hashed;
            }
            if self.download(blob, &what, volume, meter).await? {
                break Some(blob);
            }
        };
        if let Some(time) = hashed.and_then(|_| written(&path)) {
            self.verified.lock().insert(path, time);
        }
        Ok(hashed)
    }

    /// Returns false if the caller must look for the blob again: another pull has placed it, or a
    /// resumed download turned out damaged.
    async fn download(
        &self,
        blob: Blob,
        what: &str,
        volume: &Arc<Volume>,
        meter: &Meter<'_>,
    ) -> Result<bool> {
        self.check_size(blob, what).await?;
        let Some(mut download) = volume.run(move |volume| volume.resume(blob.digest)).await? else {
            return Ok(false);
        };
        let resumed = download.size;
        meter.add(resumed);
        let mut pieces = self.pieces(blob, resumed);
        while let Some(chunks) = pieces.try_next().await? {
            meter.add(chunks.iter().map(|chunk| chunk.len() as u64).sum());
            download = volume.run(move |_| download.append(&chunks)).await?;
        }
        let intact = volume.run(move |volume| volume.finish(download, blob)).await?;
        // After a resumed download, the damage may be in the part that was on this disk.
        if !intact && resumed == 0 {
            return Err(Corrupt { what: what.into(), digest: blob.digest }.into());
        }
        Ok(intact)
    }

    /// A damaged or untrusted engine is left behind, and staging compiles it again.
    async fn pull_engines(&self, contract: Digest, volume: &Arc<Volume>) -> Result<()> {
        for (digest, path) in self.trusted_engines(contract).await? {
            if !volume.has(&path)
                && let Some(bytes) = self.get(&path).await?
                && Digest::of(&bytes) == digest
            {
                volume.run(move |volume| volume.put(&path, digest, &bytes)).await?;
            }
        }
        Ok(())
    }
}
