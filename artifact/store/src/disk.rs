//! Work on local files that folder stores and volumes share.

use std::{collections::HashSet, fs, io, path::Path, time::SystemTime};

use recogem_contract::Digest;
use recogem_version::{self as version, Blob, Content, layout};
use sha2::{Digest as _, Sha256};

/// Turns "no such file" into `None`.
pub(crate) fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(crate) fn written(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|about| about.modified()).ok()
}

/// Reads in pieces, since a mapping would count towards this process's memory.
pub(crate) fn hash(content: &Content) -> Result<Sha256, version::Error> {
    let add = |hash: Sha256, piece: Content| piece.read().map(|bytes| hash.chain_update(bytes));
    content.pieces(1 << 20).try_fold(Sha256::new(), add)
}

pub(crate) fn is_intact(path: &Path, blob: Blob) -> Result<bool, version::Error> {
    let content = Content::open(path)?;
    Ok(content.size() == blob.size && hash(&content)?.finalize()[..] == blob.digest.0)
}

/// Deletes the unfinished uploads of `garbage` from a folder store. object_store writes `NAME#N`
/// and then renames it, and hides such files from its listings.
pub(crate) fn remove_unfinished(
    blobs: &Path,
    garbage: &HashSet<Digest>,
) -> Result<(), version::Error> {
    for entry in fs::read_dir(blobs).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let digest = name.to_str().and_then(|name| layout::digest_of(name.split_once('#')?.0));
        if digest.is_some_and(|digest| garbage.contains(&digest)) {
            fs::remove_file(entry.path()).map_err(version::Error::at(entry.path()))?;
        }
    }
    Ok(())
}
