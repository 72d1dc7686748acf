//! A version's way from the store into a local folder, and from there into memory.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use recogem_contract::Digest;
use recogem_version::{Blob, Error::Corrupt, Version, layout};

use crate::{
    BLOBS_AT_ONCE, Meter, Result, Store, blocking,
    disk::{is_intact, written},
    volume::Volume,
};

impl Store {
    /// Pulls a version into `cache` and opens it. A store that is a folder is opened in place.
    pub async fn load(&self, digest: Digest, cache: &Path) -> Result<Version> {
        self.load_next(digest, cache, None).await
    }

    /// Like [`Store::load`], without reading again what the version shares with `live`.
    pub async fn load_next(
        &self,
        digest: Digest,
        cache: &Path,
        live: Option<&Version>,
    ) -> Result<Version> {
        let hashed = match self.folder {
            // This checks its signature.
            Some(_) => self.manifest(digest).await.map(|_| BTreeSet::new())?,
            None => self.pull(digest, cache).await?,
        };
        let (folder, live) = (self.folder().unwrap_or(cache).to_owned(), live.cloned());
        let mut version =
            blocking(move || Version::open_with(&folder, digest, live.as_ref(), &hashed)).await?;
        if self.checks_signatures() {
            let trusted = self.trusted_engines(version.manifest.contract.digest).await?;
            version.engines.retain(|engine| trusted.contains_key(&Digest::of(engine)));
        }
        Ok(version)
    }

    /// Brings a version and its compiled engines into `folder`, with the manifest last. What is
    /// there already is verified and kept, and a download that was cut short is resumed.
    ///
    /// Returns the blobs that it hashed, which is all but those that are as the last pull left them.
    pub async fn pull(&self, digest: Digest, folder: &Path) -> Result<BTreeSet<Blob>> {
        let (manifest, bytes) = self.manifest(digest).await?;
        let volume = &Volume::lock(folder).await?;
        let begin = move |volume: &Volume| {
            volume.write(digest, &bytes).map(|()| volume.has(&layout::manifest(digest)))
        };
        if volume.run(begin).await? {
            // Whoever pulls a whole version again has found fault with it.
            self.verified.lock().clear();
        }
        let meter = &self.meter(manifest.size());
        let mut pulls = Vec::new();
        for (blob, what) in manifest.blobs() {
            pulls.push(self.pull_blob(blob, what, volume, meter));
        }
        let hashed: Vec<_> =
            stream::iter(pulls).buffer_unordered(BLOBS_AT_ONCE).try_collect().await?;
        let paths: Vec<_> = manifest.digests().map(|digest| volume.blob(digest)).collect();
        let stamps = paths.into_iter().filter_map(|path| written(&path).map(|time| (path, time)));
        let stamps = blocking(move || Ok(stamps.collect())).await?;
        *self.verified.lock() = stamps;
        self.pull_engines(manifest.contract.digest, volume).await?;
        volume.run(move |volume| volume.place(digest, &layout::manifest(digest))).await?;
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
        let known = self.verified.lock().get(&path).copied();
        let find = move |_: &Volume| match written(&path) {
            None => Ok(None),
            time if time == known => Ok(Some(None)),
            Some(_) => Ok(is_intact(&path, blob)?.then_some(Some(blob))),
        };
        match volume.run(find).await? {
            Some(hashed) => {
                meter.add(blob.size);
                Ok(hashed)
            }
            None => self.download(blob, what, volume, meter).await.map(|()| Some(blob)),
        }
    }

    async fn download(
        &self,
        blob: Blob,
        what: String,
        volume: &Arc<Volume>,
        meter: &Meter<'_>,
    ) -> Result<()> {
        self.check_size(blob, &what).await?;
        loop {
            let mut download = volume.run(move |volume| volume.resume(blob.digest)).await?;
            let resumed = download.size;
            meter.add(resumed);
            let mut pieces = self.pieces(blob, resumed);
            while let Some(chunks) = pieces.try_next().await? {
                meter.add(chunks.iter().map(|chunk| chunk.len() as u64).sum());
                download = volume.run(move |_| download.append(&chunks)).await?;
            }
            match volume.run(move |volume| volume.finish(download, blob)).await? {
                true => return Ok(()),
                // The damage may be in the part that was on this disk.
                false if resumed > 0 => continue,
                false => return Err(Corrupt { what, digest: blob.digest }.into()),
            }
        }
    }

    /// A damaged or untrusted engine is left behind, and staging compiles it again.
    async fn pull_engines(&self, contract: Digest, volume: &Arc<Volume>) -> Result<()> {
        for (digest, path) in self.trusted_engines(contract).await? {
            if !volume.has(&path)
                && let Some(bytes) = self.get(&path).await?
                && Digest::of(&bytes) == digest
            {
                let put = move |volume: &Volume| {
                    volume.write(digest, &bytes)?;
                    volume.place(digest, &path)
                };
                volume.run(put).await?;
            }
        }
        Ok(())
    }
}
