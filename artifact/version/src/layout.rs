//! Where things lie in a store and on a pod's volume. Every path is made from a digest, so no
//! manifest can name a file elsewhere.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use recogem_contract::Digest;

use crate::Error;

pub const BLOBS: &str = "blobs";
pub const MANIFESTS: &str = "manifests";
pub const ENGINES: &str = "engines";
/// Downloads that are not yet whole.
pub const PARTIAL: &str = "partial";

pub fn blob(digest: Digest) -> String {
    format!("{BLOBS}/{}", digest.hex())
}

pub fn manifest(digest: Digest) -> String {
    format!("{MANIFESTS}/{}", digest.hex())
}

/// The folder of a contract's compiled engines, which all its versions share.
pub fn engines(contract: Digest) -> String {
    format!("{ENGINES}/{}", contract.hex())
}

pub fn engine(contract: Digest, arch: &str, content: Digest) -> String {
    format!("{}/{arch}.{}", engines(contract), content.hex())
}

/// The digest that the name of a blob, a manifest or an engine ends in.
pub fn digest_of(file_name: &str) -> Option<Digest> {
    format!("sha256:{}", file_name.rsplit('.').next()?).parse().ok()
}

/// The entries of a local folder that are named by a digest.
pub fn entries(folder: &Path) -> Result<Vec<(PathBuf, Digest)>, Error> {
    let listed = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let listed = match listed {
        Err(e) if e.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other.map_err(Error::at(folder))?,
    };
    let named = |e: fs::DirEntry| Some((e.path(), digest_of(e.file_name().to_str()?)?));
    Ok(listed.into_iter().filter_map(named).collect())
}
