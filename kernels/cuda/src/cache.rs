//! Compiled kernels on disk, so that another process need not compile them again.
//!
//! A file is named by its kernel's key, and holds the cubin's SHA-256 and then the cubin. Whatever
//! cannot be read or written only costs a compilation.

use std::{
    env,
    fs::{self, DirEntry, File},
    io::{Read, Write},
    path::PathBuf,
    time::SystemTime,
};

use sha2::{Digest, Sha256};

use crate::{Error, Kernel, Target};

const EXTENSION: &str = "recogem-cubin";
const MAX_BYTES: u64 = 1 << 30;

/// The default has no folder, and keeps nothing.
#[derive(Debug, Clone, Default)]
pub struct KernelCache(Option<PathBuf>);

impl KernelCache {
    /// The folder in `RECOGEM_KERNEL_CACHE`, none if that is empty, or else one in the user's cache.
    pub fn from_env() -> Self {
        let folder = |name| env::var_os(name).map(PathBuf::from);
        let user = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
        let user = user.filter(|user| user.is_absolute()).map(|user| user.join("recogem/kernels"));
        Self(folder("RECOGEM_KERNEL_CACHE").or(user).filter(|path| !path.as_os_str().is_empty()))
    }

    /// A kernel's cubin, and whether it had to be compiled.
    pub fn cubin(&self, kernel: &Kernel, target: Target) -> Result<(Vec<u8>, bool), Error> {
        self.get_or_make(&kernel.key(target), || Ok(kernel.compile(target)?.bytes))
    }

    /// Whether it has the cubin of this key, as far as one can tell without reading it.
    pub fn has(&self, key: &str) -> bool {
        let file = self.0.as_ref().map(|folder| folder.join(key).with_extension(EXTENSION));
        file.and_then(|file| file.metadata().ok()).is_some_and(|file| file.len() > 0)
    }

    /// Of several processes that lack it, the first makes it and the others wait.
    fn get_or_make(
        &self,
        key: &str,
        make: impl FnOnce() -> Result<Vec<u8>, Error>,
    ) -> Result<(Vec<u8>, bool), Error> {
        let Some((mut file, bytes)) = self.lock(key) else { return Ok((make()?, true)) };
        if let Some((hash, cubin)) = bytes.split_at_checked(Sha256::output_size())
            && Sha256::digest(cubin)[..] == *hash
        {
            let _ = file.set_modified(SystemTime::now());
            return Ok((cubin.to_vec(), false));
        }
        let cubin = make()?;
        let _ = file
            .set_len(0)
            .and_then(|()| file.write_all(&[&Sha256::digest(&cubin), &cubin[..]].concat()));
        Ok((cubin, true))
    }

    /// A key's file and what it holds. The file stays locked while it is open.
    fn lock(&self, key: &str) -> Option<(File, Vec<u8>)> {
        let (folder, mut bytes) = (self.0.as_ref()?, Vec::new());
        fs::create_dir_all(folder).ok()?;
        let path = folder.join(key).with_extension(EXTENSION);
        let mut file = File::options().read(true).append(true).create(true).open(path).ok()?;
        file.lock().and_then(|()| file.read_to_end(&mut bytes)).ok()?;
        Some((file, bytes))
    }

    /// Deletes the kernels that were used least recently, down to the cache's size. On a small
    /// volume that is half of it, which leaves room for the next contract's kernels.
    pub fn trim(&self) {
        let volume = self.0.as_ref().and_then(|folder| rustix::fs::statvfs(folder).ok());
        let half = volume.map(|volume| volume.f_blocks * volume.f_frsize / 2);
        // Some file systems report no size.
        self.trim_to(half.filter(|&half| half > 0).map_or(MAX_BYTES, |half| half.min(MAX_BYTES)));
    }

    fn trim_to(&self, mut room: u64) {
        let entries = self.0.iter().flat_map(fs::read_dir).flatten().flatten();
        let ours = entries.filter(|entry| entry.path().extension() == Some(EXTENSION.as_ref()));
        let describe = |entry: DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut files = Vec::from_iter(ours.filter_map(describe));
        files.sort_unstable();
        for (_, bytes, path) in files.into_iter().rev() {
            match room.checked_sub(bytes) {
                Some(left) => room = left,
                None => _ = fs::remove_file(path),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use recogem_damage::damaged;

    use super::*;

    #[test]
    fn any_damage_to_a_file_is_a_miss_that_mends_it() {
        let folder = tempfile::tempdir().unwrap();
        let cache = KernelCache(Some(folder.path().into()));
        let path = folder.path().join("key").with_extension(EXTENSION);
        let cubin = Vec::from_iter(0..50);
        let get = || cache.get_or_make("key", || Ok(cubin.clone())).unwrap();
        get();
        let original = fs::read(&path).unwrap();
        let copies = damaged(&original, &["", "\0\0\0\0"], 1).filter(|bytes| *bytes != original);
        for bytes in copies.take(300).chain([Vec::new(), original[..31].to_vec()]) {
            fs::write(&path, bytes).unwrap();
            assert_eq!([get(), get()], [(cubin.clone(), true), (cubin.clone(), false)]);
        }
    }

    #[test]
    fn a_damaged_file_is_a_miss_and_only_the_least_recent_kernels_are_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let cache = KernelCache(Some(folder.path().join("kernels")));
        let path = |key| folder.path().join("kernels").join(key).with_extension(EXTENSION);
        let is_made = |key: &str| {
            let (cubin, made) = cache.get_or_make(key, || Ok(key.repeat(100).into())).unwrap();
            assert_eq!(cubin, key.repeat(100).as_bytes());
            made
        };
        for (key, age) in [("a", 1), ("b", 2), ("c", 3)] {
            assert!(is_made(key));
            let at = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(age);
            File::open(path(key)).unwrap().set_modified(at).unwrap();
        }
        let foreign = path("theirs").with_extension("cubin");
        fs::write(&foreign, [0; 1000]).unwrap();
        assert!(!is_made("a"));
        cache.trim_to(300);
        assert_eq!(["a", "b", "c"].map(is_made), [false, true, false]);
        assert!(foreign.exists());

        fs::write(path("c"), &fs::read(path("c")).unwrap()[..131]).unwrap();
        assert!(is_made("c") && !is_made("c"));
    }
}
