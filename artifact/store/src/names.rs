//! Names of versions. `versions/NAME` holds a [`Pointer`], and is written once.

use std::{fmt, time::SystemTime};

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::{ObjectMeta, path::Path};
use recogem_contract::Digest;
use recogem_version::{Error::Invalid, Part, check_name};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Store};

pub(crate) const VERSIONS: &str = "versions";
/// The names of versions that `gc` has deleted.
pub(crate) const RETIRED: &str = "retired";

/// A way to say which version is meant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reference {
    Version(String),
    Channel(String),
    Digest(Digest),
}

impl Reference {
    /// A version by its name, or by its digest, which no name looks like.
    pub fn version(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Version(text.into()), Self::Digest)
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Reference::Version(name) => write!(f, "version {name:?}"),
            Reference::Channel(name) => write!(f, "channel {name:?}"),
            Reference::Digest(digest) => write!(f, "version {digest}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    pub name: String,
    pub digest: Digest,
}

impl Pointer {
    pub(crate) fn to_bytes(&self) -> Bytes {
        serde_json::to_vec(self).expect("a pointer is two strings").into()
    }
}

/// A version in a listing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Named {
    pub version: Pointer,
    /// By the store's clock.
    pub published: SystemTime,
}

/// The path of a version's or a channel's name.
pub(crate) fn path(folder: &str, name: &str) -> Result<String> {
    check_name(name).map_err(Error::Usage)?;
    Ok(format!("{folder}/{name}"))
}

/// The name that a listed path ends in. File browsers and notebooks leave entries of their own.
pub(crate) fn of(path: &Path) -> Option<&str> {
    path.filename().filter(|name| check_name(name).is_ok())
}

impl Store {
    pub async fn resolve(&self, reference: &Reference) -> Result<Pointer> {
        let found = match reference {
            Reference::Version(name) => self.pointer(&path(VERSIONS, name)?).await?,
            Reference::Channel(name) => self.head(name).await?.version,
            Reference::Digest(digest) => {
                Some(Pointer { name: self.manifest(*digest).await?.0.name, digest: *digest })
            }
        };
        let found = found.ok_or_else(|| self.missing(reference.to_string()))?;
        // Pointers are not signed, but the name in a manifest is.
        if let Reference::Version(name) = reference
            && self.checks_signatures()
            && self.manifest(found.digest).await?.0.name != *name
        {
            let why = format!("{reference} points at a version with another name");
            return Err(Invalid { part: Part::Manifest, why }.into());
        }
        Ok(found)
    }

    /// Every named version, oldest first.
    pub async fn versions(&self) -> Result<Vec<Named>> {
        let parse = |store: &Store, meta: ObjectMeta, bytes: &[u8]| {
            let version = store.parse_pointer(meta.location.as_ref(), bytes)?;
            Ok(Named { version, published: meta.last_modified.into() })
        };
        let mut listed = self.list(VERSIONS).await?;
        listed.retain(|meta| of(&meta.location).is_some());
        let listed = listed.into_iter().map(|meta| (meta.location.to_string(), meta)).collect();
        let mut versions: Vec<_> = self.get_each(listed, parse).try_collect().await?;
        versions
            .sort_by(|a, b| (a.published, &a.version.name).cmp(&(b.published, &b.version.name)));
        Ok(versions)
    }

    pub(crate) async fn set_name(&self, version: &Pointer) -> Result<()> {
        let set = self.create(&path(VERSIONS, &version.name)?, version.to_bytes()).await?;
        if set { Ok(()) } else { Err(Error::Taken(version.name.clone())) }
    }

    pub(crate) async fn pointer(&self, path: &str) -> Result<Option<Pointer>> {
        self.get(path).await?.map(|bytes| self.parse_pointer(path, &bytes)).transpose()
    }

    fn parse_pointer(&self, path: &str, bytes: &[u8]) -> Result<Pointer> {
        serde_json::from_slice(bytes)
            .map_err(|why| self.unavailable(format!("{path} is corrupt: {why}")))
    }
}
