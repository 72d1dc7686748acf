//! A private copy of a version in a folder store.
//!
//! A version's files are mapped into memory. Anyone may write over a store's files, as by copying
//! a backup onto it, which would change a mapping or kill its process. So a copy is mapped, and is
//! unlinked at once: nothing can reach it, and its space is freed however the process ends.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use futures::{StreamExt, stream};
use recogem_version::{Error, MAX_DOCUMENT, Manifest, Pair, Version, layout};
use tempfile::TempDir;

use crate::{BLOBS_AT_ONCE, Result, Store, blocking, pull::Manifests};

impl Store {
    /// Copies what it takes to open `pair` beside the versions in `held`, from the folder `store`
    /// to a new one in `cache`. Nothing is verified yet.
    pub(crate) async fn snapshot(
        &self,
        store: &Path,
        pair: Pair,
        cache: &Path,
        held: &[Version],
    ) -> Result<TempDir> {
        let Manifests { model, blobs, stored } = self.manifests(pair).await?;
        let Manifest { graph, policy, contract, .. } = model;
        let blobs = blobs.into_keys().filter(|blob| {
            [graph, policy, contract].contains(blob) || !held.iter().any(|v| v.holds(blob))
        });
        // Each file's path, the most bytes that it should have, and whether it is needed.
        let mut files: Vec<_> = blobs.map(|b| (layout::blob(b.digest), b.size, true)).collect();
        files.extend(
            stored.iter().map(|(digest, _)| (layout::manifest(*digest), MAX_DOCUMENT, true)),
        );
        let engines = self.trusted_engines(contract.digest).await?.into_values();
        files.extend(engines.map(|path| (path, MAX_DOCUMENT, false)));

        let snapshot = fs::create_dir_all(cache).and_then(|()| TempDir::new_in(cache));
        let snapshot = snapshot.map_err(Error::at(cache))?;
        let mut copies = Vec::new();
        for (path, limit, needed) in files {
            let (from, to) = (store.join(&path), snapshot.path().join(&path));
            copies.push(blocking(move || match copy(&from, &to, limit) {
                Err(_) if !needed => Ok(()),
                copied => copied,
            }));
        }
        // Every copy has ended before the folder is deleted for an error.
        let copied: Vec<_> = stream::iter(copies).buffer_unordered(BLOBS_AT_ONCE).collect().await;
        copied.into_iter().collect::<Result<()>>()?;
        Ok(snapshot)
    }
}

/// The kernel does the copying. Where the file system can, the two files share their blocks.
fn copy(from: &Path, to: &Path, limit: u64) -> Result<(), Error> {
    let source = File::open(from).map_err(Error::at(from))?;
    let write = || {
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        io::copy(&mut source.take(limit), &mut File::create(to)?)
    };
    write().map(drop).map_err(Error::at(to))
}
