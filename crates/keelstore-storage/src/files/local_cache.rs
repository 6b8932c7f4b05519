//! The cache as a local folder. Nothing in it is synced: a checksum detects files torn by a crash.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use bytes::Bytes;
use memmap2::Mmap;

use super::{Cache, Mapping, folder};

pub struct LocalCache {
    root: PathBuf,
}

impl LocalCache {
    pub fn new(root: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&root)?;
        Ok(Self { root })
    }
}

impl Cache for LocalCache {
    fn create(&self, path: &str) -> io::Result<Box<dyn io::Write + Send>> {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().expect("a file is in a folder"))?;
        // Never overwrite the old file in place, because it may still be mapped.
        folder::delete(&path)?;
        Ok(Box::new(BufWriter::new(File::create_new(path)?)))
    }

    fn map(&self, path: &str) -> io::Result<Mapping> {
        let path = self.root.join(path);
        let file = File::open(&path)?;
        let then = file.metadata()?;
        // SAFETY: a mapped file must not change. This process writes a cache file once, before it
        // maps it, and the data folder's lock keeps other servers out. Readers also ask
        // `is_unchanged` before they use the bytes.
        let bytes = Bytes::from_owner(unsafe { Mmap::map(&file) }?);
        // Once the path no longer leads to this file, nothing can open it for writing.
        let is_unchanged = Box::new(move || {
            !fs::metadata(&path).is_ok_and(|now| {
                now.ino() == then.ino()
                    && (now.len(), now.modified().ok()) != (then.len(), then.modified().ok())
            })
        });
        Ok(Mapping { bytes, is_unchanged })
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        folder::delete(&self.root.join(path))
    }

    fn list(&self, name: &str) -> io::Result<Vec<String>> {
        folder::list(&self.root, name)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.root)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}
