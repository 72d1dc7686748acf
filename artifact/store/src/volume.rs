//! A local folder that versions are pulled into.
//!
//! A blob is written under its digest in `partial/`, and moves to its place once it is whole.
//! Nothing is synced: whoever uses a file hashes it first. A version's manifest is written to
//! `partial/` first, where it keeps its blobs from being pruned, and is placed last. Of the version
//! that gives a [`Pair`] its catalog, only that catalog's blobs are pulled.
//!
//! Pulls may run side by side, so that a takedown does not wait for a large model's download. Each
//! partial blob is locked by the pull that writes it.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use recogem_contract::Digest;
use recogem_version::{Blob, Content, Error, Manifest, Pair, layout};
use sha2::{Digest as _, Sha256};

use crate::{
    blocking,
    disk::{found, hash},
};

/// Deletes from a folder of pulled versions whatever the versions in `keep` do not need, be they
/// whole or half pulled. It is not for a store, where builds may be under way.
pub async fn prune(folder: &Path, keep: Vec<Pair>) -> crate::Result<()> {
    Volume::open(folder).await?.run(move |volume| volume.prune(&keep)).await
}

/// Whether a folder of pulled versions has all that `pair` needs, so that it takes no store to open.
pub fn is_whole(folder: &Path, pair: Pair) -> bool {
    let read = |digest| Manifest::read(folder, digest);
    let (Ok(model), Ok(other)) = (read(pair.model), pair.catalog.map(read).transpose()) else {
        return false;
    };
    model.blobs_with(other.as_ref()).keys().all(|b| folder.join(layout::blob(b.digest)).exists())
}

/// A blob's partial file, which stays locked until its last write has ended, and the hash and size
/// of what it holds.
pub(crate) struct Download {
    path: PathBuf,
    file: File,
    hash: Sha256,
    pub size: u64,
}

impl Download {
    pub fn append(mut self, chunks: &[Bytes]) -> Result<Self, Error> {
        for chunk in chunks {
            self.hash.update(chunk);
            self.size += chunk.len() as u64;
            self.file.write_all(chunk).map_err(Error::at(&self.path))?;
        }
        Ok(self)
    }
}

pub(crate) struct Volume {
    folder: PathBuf,
}

impl Volume {
    /// Makes the folder if it is not there.
    pub async fn open(folder: &Path) -> crate::Result<Arc<Self>> {
        let folder = folder.to_owned();
        blocking(move || {
            fs::create_dir_all(folder.join(layout::PARTIAL)).map_err(Error::at(&folder))?;
            Ok(Arc::new(Self { folder }))
        })
        .await
    }

    /// Runs file work on another thread. That goes on if the caller is dropped.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> crate::Result<T> {
        let volume = self.clone();
        blocking(move || work(&volume)).await
    }

    pub fn has(&self, path: &str) -> bool {
        self.folder.join(path).exists()
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.folder.join(layout::blob(digest))
    }

    fn partial(&self, digest: Digest) -> PathBuf {
        self.folder.join(layout::PARTIAL).join(digest.hex())
    }

    /// Makes a small file appear whole at `path`. `digest` is what [`prune`] knows it by.
    pub fn put(&self, path: &str, digest: Digest, bytes: &[u8]) -> Result<(), Error> {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let name = format!("{}.{}", WRITES.fetch_add(1, Ordering::Relaxed), digest.hex());
        let written = self.folder.join(layout::PARTIAL).join(name);
        fs::write(&written, bytes).map_err(Error::at(&written))?;
        place(&written, self.folder.join(path))
    }

    /// Marks a version as being pulled.
    pub fn begin(&self, digest: Digest, manifest: &[u8]) -> Result<(), Error> {
        self.put(&format!("{}/{}", layout::PARTIAL, digest.hex()), digest, manifest)
    }

    /// Marks a version as pulled.
    pub fn end(&self, digest: Digest, manifest: &[u8]) -> Result<(), Error> {
        self.put(&layout::manifest(digest), digest, manifest)?;
        // Another pull of the same version may have removed the mark first.
        let mark = self.partial(digest);
        found(fs::remove_file(&mark)).map(drop).map_err(Error::at(mark))
    }

    /// Opens a partial blob, which may be new, once no other pull is writing it. `None` if another
    /// pull has finished with it meanwhile.
    pub fn resume(&self, digest: Digest) -> Result<Option<Download>, Error> {
        let path = self.partial(digest);
        let lock = || -> io::Result<_> {
            let file = File::options().create(true).append(true).open(&path)?;
            file.lock()?;
            let locked = file.metadata()?.ino();
            Ok(path.metadata().is_ok_and(|named| named.ino() == locked).then_some(file))
        };
        let Some(file) = lock().map_err(Error::at(&path))? else { return Ok(None) };
        let held = Content::open(&path)?;
        Ok(Some(Download { path, file, hash: hash(&held)?, size: held.size() }))
    }

    /// Places a partial blob if it is intact, and deletes it if not.
    pub fn finish(&self, download: Download, blob: Blob) -> Result<bool, Error> {
        let intact = download.size == blob.size && download.hash.finalize()[..] == blob.digest.0;
        match intact {
            true => place(&download.path, self.blob(blob.digest))?,
            false => fs::remove_file(&download.path).map_err(Error::at(download.path))?,
        }
        Ok(intact)
    }

    /// `None` if its pull has not begun. It looks in the order in which a pull writes.
    fn manifest(&self, digest: Digest) -> Result<Option<Manifest>, Error> {
        match fs::read(self.partial(digest)) {
            Ok(bytes) => Ok(Manifest::parse(digest, &bytes).ok()),
            Err(_) if self.has(&layout::manifest(digest)) => {
                Manifest::read(&self.folder, digest).map(Some)
            }
            Err(_) => Ok(None),
        }
    }

    fn prune(&self, keep: &[Pair]) -> Result<(), Error> {
        let mut needed = HashSet::new();
        for pair in keep {
            needed.extend([pair.model, pair.catalog_version()]);
            needed.extend(self.manifest(pair.model)?.iter().flat_map(Manifest::digests));
            if let Some(other) = pair.catalog {
                let blobs = self.manifest(other)?.into_iter().flat_map(|m| m.catalog_blobs());
                needed.extend(blobs.map(|(blob, _)| blob.digest));
            }
        }
        // Manifests go first, so that none outlives its blobs.
        for part in [layout::MANIFESTS, layout::BLOBS, layout::PARTIAL, layout::ENGINES] {
            let remove = if part == layout::ENGINES { fs::remove_dir_all } else { fs::remove_file };
            for (path, digest) in layout::entries(&self.folder.join(part))? {
                if !needed.contains(&digest) {
                    found(remove(path.clone())).map_err(Error::at(path))?;
                }
            }
        }
        Ok(())
    }
}

fn place(written: &Path, path: PathBuf) -> Result<(), Error> {
    let parent = path.parent().map_or(Ok(()), fs::create_dir_all);
    parent.and_then(|()| fs::rename(written, &path)).map_err(Error::at(path))
}
