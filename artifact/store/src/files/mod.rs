//! Users' own files, in a folder or a bucket, such as the input and output of a batch job.
//!
//! Every call blocks, so make them off the threads that drive requests.

mod read;
mod write;

use std::{
    fmt, fs,
    io::{self, ErrorKind},
    path::PathBuf,
    time::SystemTime,
};

use object_store::{ObjectMeta, ObjectStoreExt, path::Path};
pub use read::Reader;
use tokio::runtime::Handle;
pub use write::{Writer, unfinished};

use crate::{Store, disk::found};

/// Where a file or a folder is, or may come to be.
#[derive(Clone)]
pub struct Place {
    url: String,
    at: At,
}

#[derive(Clone)]
enum At {
    Disk(PathBuf),
    Bucket(Key),
}

#[derive(Clone)]
struct Key {
    store: Store,
    path: Path,
    tasks: Handle,
}

/// A file as it was when it was looked at.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stat {
    pub size: u64,
    pub modified: SystemTime,
    /// A bucket's ETag.
    pub tag: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    File(Stat),
    Folder,
    /// Such as a pipe.
    Other,
}

impl Entry {
    fn on_disk(about: fs::Metadata) -> io::Result<Self> {
        Ok(match about.file_type() {
            kind if kind.is_dir() => Self::Folder,
            kind if kind.is_file() => {
                Self::File(Stat { size: about.len(), modified: about.modified()?, tag: None })
            }
            _ => Self::Other,
        })
    }

    fn in_bucket(about: ObjectMeta) -> Self {
        Self::File(Stat {
            size: about.size,
            modified: about.last_modified.into(),
            tag: about.e_tag,
        })
    }
}

impl Key {
    /// Waits for a request. It gives `None` if there is no such object.
    fn wait<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> io::Result<Option<T>> {
        self.store.found(self.tasks.block_on(request)).map_err(|error| match error {
            crate::Error::Unavailable { why, .. } => io::Error::other(why),
            other => io::Error::other(other),
        })
    }

    /// As [`Key::wait`], where the object must exist.
    fn need<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        self.wait(request)?.ok_or(ErrorKind::NotFound.into())
    }
}

impl Place {
    /// Takes a path or a URL, as [`Store::open`] does. Call it within a Tokio runtime.
    pub fn open(url: &str) -> crate::Result<Self> {
        match crate::connect::folder(url) {
            Ok(Some(path)) => Ok(Self::on_disk(url, &path)),
            _ => Store::open(url).map(Self::of),
        }
    }

    /// Where `store` is. Call it within a Tokio runtime.
    pub fn of(store: Store) -> Self {
        let url = store.url.clone();
        match store.folder() {
            Some(path) => Self::on_disk(&url, path),
            None => {
                let key = Key { store, path: Path::default(), tasks: Handle::current() };
                Self { url, at: At::Bucket(key) }
            }
        }
    }

    fn on_disk(url: &str, path: &std::path::Path) -> Self {
        // This drops a last slash, which a file's path must not have.
        Self { url: url.into(), at: At::Disk(path.components().collect()) }
    }

    pub fn join(&self, name: &str) -> io::Result<Self> {
        let at = match &self.at {
            At::Disk(path) => At::Disk(path.join(name)),
            At::Bucket(key) => {
                let path = Path::parse(format!("{}/{name}", key.path)).map_err(io::Error::other)?;
                At::Bucket(Key { path, ..key.clone() })
            }
        };
        Ok(Self { url: format!("{}/{name}", self.url.trim_end_matches('/')), at })
    }

    /// Whether it is `other`, or lies under it.
    pub fn is_within(&self, other: &Self) -> bool {
        match (&self.at, &other.at) {
            (At::Disk(ours), At::Disk(theirs)) => ours.starts_with(theirs),
            _ => std::path::Path::new(&self.url).starts_with(&other.url),
        }
    }

    /// What is there. A bucket has no folders, so there it is a file or nothing.
    pub fn entry(&self) -> io::Result<Option<Entry>> {
        match &self.at {
            At::Disk(path) => found(fs::metadata(path))?.map(Entry::on_disk).transpose(),
            At::Bucket(key) => {
                Ok(key.wait(key.store.objects.head(&key.path))?.map(Entry::in_bucket))
            }
        }
    }

    /// What is directly in it, in the order of the names. A folder that does not exist is empty.
    pub fn list(&self) -> io::Result<Vec<(String, Entry)>> {
        let mut entries = Vec::new();
        match &self.at {
            At::Disk(path) => {
                for child in found(fs::read_dir(path))?.into_iter().flatten() {
                    let child = child?;
                    let name = child.file_name().into_string().map_err(|name| {
                        io::Error::other(format!("the name {name:?} is not UTF-8"))
                    })?;
                    // A broken link has no metadata, and neither has a file that was just renamed.
                    let about = found(fs::metadata(child.path()))?;
                    entries.push((name, about.map_or(Ok(Entry::Other), Entry::on_disk)?));
                }
            }
            At::Bucket(key) => {
                let listed = key.need(key.store.objects.list_with_delimiter(Some(&key.path)))?;
                let files = listed.objects.into_iter();
                let files = files.map(|about| (about.location.clone(), Entry::in_bucket(about)));
                let folders = listed.common_prefixes.into_iter().map(|path| (path, Entry::Folder));
                // Some tools mark a folder with an empty object of the folder's own name.
                let children = files.chain(folders).filter(|(path, _)| *path != key.path);
                entries.extend(children.flat_map(|(path, is)| Some((path.filename()?.into(), is))));
            }
        }
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    pub fn make_folder(&self) -> io::Result<()> {
        match &self.at {
            At::Disk(path) => fs::create_dir_all(path),
            At::Bucket(_) => Ok(()),
        }
    }

    /// Removes a file, if there is one.
    pub fn remove(&self) -> io::Result<()> {
        match &self.at {
            At::Disk(path) => found(fs::remove_file(path)).map(drop),
            At::Bucket(key) => key.wait(key.store.objects.delete(&key.path)).map(drop),
        }
    }

    /// Removes a folder, unless it holds anything.
    pub fn remove_if_empty(&self) {
        if let At::Disk(path) = &self.at {
            let _ = fs::remove_dir(path);
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.url)
    }
}
