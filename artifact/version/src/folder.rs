//! Reading versions from a local folder that only recogem writes to.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use memmap2::Mmap;
use recogem_contract::Digest;

use crate::{Blob, Documents, Error, Manifest, layout};

impl Manifest {
    /// Reads a version's manifest from a local folder.
    pub fn read(folder: &Path, digest: Digest) -> Result<Self, Error> {
        let path = folder.join(layout::manifest(digest));
        Self::parse(digest, &fs::read(&path).map_err(Error::at(path))?)
    }
}

/// Maps a file. The mapping outlives the file's name, so pruning never disturbs a live version.
#[expect(unsafe_code)]
fn map(path: &Path) -> Result<Bytes, Error> {
    // SAFETY: the folder is a pod's volume or a private copy, whose files are mapped once they are
    // whole and are never written again. A store's own files are not mapped.
    let mapped = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    mapped.map(Bytes::from_owner).map_err(Error::at(path))
}

pub(crate) fn blob(folder: &Path, blob: Blob) -> Result<Bytes, Error> {
    map(&folder.join(layout::blob(blob.digest)))
}

pub(crate) fn documents(folder: &Path, digest: Digest) -> Result<Documents, Error> {
    let manifest = map(&folder.join(layout::manifest(digest)))?;
    let Manifest { graph, policy, contract, .. } = Manifest::parse(digest, &manifest)?;
    let read = |which| blob(folder, which);
    Ok(Documents {
        manifest,
        graph: read(graph)?,
        policy: read(policy)?,
        contract: read(contract)?,
    })
}

/// A contract's compiled engines. A damaged one is left out, and staging compiles it again.
pub(crate) fn engines(folder: &Path, contract: Digest) -> Result<Vec<Bytes>, Error> {
    let intact = |(path, digest): (PathBuf, Digest)| {
        map(&path).ok().filter(|bytes| Digest::of(bytes) == digest)
    };
    let listed = layout::entries(&folder.join(layout::engines(contract)))?;
    Ok(listed.into_iter().filter_map(intact).collect())
}
