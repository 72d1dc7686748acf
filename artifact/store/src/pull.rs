//! A version's way from the store into a local folder, and from there into memory.

use std::{path::Path, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use recogem_contract::Digest;
use recogem_version::{Blob, Error::Corrupt, Verified, Version, layout};

use crate::{
    BLOBS_AT_ONCE, Meter, Result, Store, blocking,
    disk::{is_intact, written},
    volume::{Check, Volume},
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
        let verified = match self.folder {
            // This checks its signature.
            Some(_) => self.manifest(digest).await.map(|_| Vec::new())?,
            None => self.pull_with(digest, cache, Verified::map).await?,
        };
        let (folder, live) = (self.folder().unwrap_or(cache).to_owned(), live.cloned());
        let mut version =
            blocking(move || Version::open_with(&folder, digest, live.as_ref(), verified)).await?;
        if self.checks_signatures() {
            let trusted = self.trusted_engines(version.manifest.contract.digest).await?;
            version.engines.retain(|engine| trusted.contains_key(&Digest::of(engine)));
        }
        Ok(version)
    }

    /// Brings a version and its compiled engines into `folder`, with the manifest last. What is
    /// there already is verified and kept, and a download that was cut short is resumed.
    pub async fn pull(&self, digest: Digest, folder: &Path) -> Result<()> {
        // It reads in pieces, since a mapping would count towards this process's memory.
        let check: Check<()> = |path, blob| Ok(is_intact(path, blob.digest)?.then_some(()));
        self.pull_with(digest, folder, check).await.map(drop)
    }

    /// Returns what `check` gave for each blob that had to be hashed.
    async fn pull_with<T: Send + 'static>(
        &self,
        digest: Digest,
        folder: &Path,
        check: Check<T>,
    ) -> Result<Vec<T>> {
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
            pulls.push(self.pull_blob(blob, what, volume, check, meter));
        }
        let checked: Vec<_> =
            stream::iter(pulls).buffer_unordered(BLOBS_AT_ONCE).try_collect().await?;
        let paths: Vec<_> = manifest.digests().map(|digest| volume.blob(digest)).collect();
        let stamps = paths.into_iter().filter_map(|path| written(&path).map(|time| (path, time)));
        let stamps = blocking(move || Ok(stamps.collect())).await?;
        *self.verified.lock() = stamps;
        self.pull_engines(manifest.contract.digest, volume).await?;
        volume.run(move |volume| volume.place(digest, &layout::manifest(digest))).await?;
        Ok(checked.into_iter().flatten().collect())
    }

    /// `None` if the blob is as the last pull left it, and so was not hashed.
    async fn pull_blob<T: Send + 'static>(
        &self,
        blob: Blob,
        what: String,
        volume: &Arc<Volume>,
        check: Check<T>,
        meter: &Meter<'_>,
    ) -> Result<Option<T>> {
        let path = volume.blob(blob.digest);
        let known = self.verified.lock().get(&path).copied();
        let find = move |_: &Volume| match written(&path) {
            None => Ok(None),
            time if time == known => Ok(Some(None)),
            Some(_) => Ok(check(&path, blob)?.map(Some)),
        };
        match volume.run(find).await? {
            Some(intact) => {
                meter.add(blob.size);
                Ok(intact)
            }
            None => self.download(blob, what, volume, check, meter).await.map(Some),
        }
    }

    async fn download<T: Send + 'static>(
        &self,
        blob: Blob,
        what: String,
        volume: &Arc<Volume>,
        check: Check<T>,
        meter: &Meter<'_>,
    ) -> Result<T> {
        self.check_size(blob, &what).await?;
        loop {
            let resumed = volume.run(move |volume| volume.append(blob.digest, &[])).await?;
            meter.add(resumed);
            let mut pieces = self.pieces(blob, resumed);
            while let Some(piece) = pieces.try_next().await? {
                meter.add(piece.len() as u64);
                volume.run(move |volume| volume.append(blob.digest, &piece)).await?;
            }
            match volume.run(move |volume| volume.finish(blob, check)).await? {
                Some(intact) => return Ok(intact),
                // The damage may be in the part that was on this disk.
                None if resumed > 0 => continue,
                None => return Err(Corrupt { what, digest: blob.digest }.into()),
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
