//! A machine's cache, as one process sees it.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use keelstore_storage::{Cache, Mapping};

use super::Process;

impl Process {
    fn use_cache(&self, needs_room: bool) -> io::Result<()> {
        if self.is_dead() || self.sim.cache_fails() {
            return Err(io::Error::other("the disk failed"));
        }
        if needs_room && self.sim.meets_full_disk() {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

struct CacheFile {
    process: Arc<Process>,
    path: String,
    bytes: Vec<u8>,
}

impl io::Write for CacheFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes.write(bytes)
    }

    /// A file that was deleted while it was open stays deleted.
    fn flush(&mut self) -> io::Result<()> {
        self.process.use_cache(true)?;
        if let Some(file) = self.process.cache.lock().get_mut(&self.path) {
            *file = self.bytes.clone().into();
        }
        Ok(())
    }
}

impl Cache for Process {
    fn create(&self, path: &str) -> io::Result<Box<dyn io::Write + Send>> {
        self.use_cache(true)?;
        self.cache.lock().insert(path.to_owned(), Bytes::new());
        Ok(Box::new(CacheFile { process: self.this(), path: path.to_owned(), bytes: Vec::new() }))
    }

    fn map(&self, path: &str) -> io::Result<Mapping> {
        self.use_cache(false)?;
        let bytes = self.cache.lock().get(path).cloned().ok_or(ErrorKind::NotFound)?;
        Ok(Mapping { bytes, is_unchanged: Box::new(|| true) })
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        self.use_cache(false)?;
        self.cache.lock().remove(path);
        Ok(())
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        self.use_cache(false)?;
        Ok(self.cache.list(folder))
    }

    fn free_bytes(&self) -> io::Result<u64> {
        self.use_cache(false)?;
        Ok(self.sim.free_disk_bytes())
    }
}
