//! A machine's cache, as one process sees it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use keelstore_storage::{Cache, FileStat, Mapping};
use parking_lot::Mutex;

use super::Process;

/// The unit in which a simulated file takes disk space.
const PAGE_BYTES: usize = 64;

/// A file that the process has seen. Its mappings share it, and keep it after the file is deleted.
struct Inode {
    bytes: Mutex<Bytes>,
    stat: Mutex<FileStat>,
}

#[derive(Default)]
pub(super) struct Inodes {
    by_path: BTreeMap<String, Arc<Inode>>,
    made: u64,
}

impl Mapping for Inode {
    fn slice(&self, range: Range<u64>) -> Bytes {
        self.bytes.lock().slice(range.start as usize..range.end as usize)
    }
}

impl Inode {
    fn set(&self, bytes: Bytes) {
        let pages = bytes.chunks(PAGE_BYTES).filter(|page| **page != [0; PAGE_BYTES][..page.len()]);
        let mut stat = self.stat.lock();
        (stat.disk_bytes, stat.version.1) =
            ((pages.count() * PAGE_BYTES) as u64, stat.version.1 + 1);
        *self.bytes.lock() = bytes;
    }
}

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

    fn inode(&self, path: &str) -> io::Result<Arc<Inode>> {
        let inodes = &mut *self.inodes.lock();
        let Some(bytes) = self.cache.lock().get(path).cloned() else {
            inodes.by_path.remove(path);
            return Err(ErrorKind::NotFound.into());
        };
        let inode = inodes.by_path.entry(path.to_owned()).or_insert_with(|| {
            inodes.made += 1;
            let stat = FileStat { identity: inodes.made, version: (0, 0), disk_bytes: 0 };
            Arc::new(Inode { bytes: Mutex::default(), stat: Mutex::new(stat) })
        });
        if inode.bytes.lock().as_ptr_range() != bytes.as_ptr_range() {
            inode.set(bytes);
        }
        Ok(inode.clone())
    }

    fn edit(&self, path: &str, edit: impl FnOnce(&mut Vec<u8>)) -> io::Result<Arc<Inode>> {
        let mut bytes = self.inode(path)?.bytes.lock().to_vec();
        edit(&mut bytes);
        self.cache.lock().insert(path.to_owned(), bytes.into());
        self.inode(path)
    }
}

impl Cache for Process {
    fn write(&self, path: &str, blocks: &[(u64, Vec<Bytes>)]) -> io::Result<()> {
        self.use_cache(true)?;
        if self.inode(path).is_err() {
            self.cache.lock().insert(path.to_owned(), Bytes::new());
        }
        let write = |file: &mut Vec<u8>| {
            for (start, block) in blocks.iter().map(|(at, pieces)| (*at as usize, pieces.concat()))
            {
                file.resize(file.len().max(start + block.len()), 0);
                file[start..][..block.len()].copy_from_slice(&block);
            }
        };
        self.edit(path, write).map(drop)
    }

    fn map(&self, path: &str, len: u64) -> io::Result<Arc<dyn Mapping>> {
        self.use_cache(false)?;
        Ok(self.edit(path, |file| file.resize(len as usize, 0))?)
    }

    fn are_written(&self, path: &str, offsets: &[u64]) -> io::Result<Vec<bool>> {
        self.use_cache(false)?;
        let bytes = self.inode(path)?.bytes.lock().clone();
        Ok(offsets
            .iter()
            .map(|&at| bytes.get(at as usize).is_some_and(|byte| *byte != 0))
            .collect())
    }

    fn punch(&self, path: &str, holes: &[Range<u64>]) -> io::Result<()> {
        self.use_cache(false)?;
        let punch = |file: &mut Vec<u8>| {
            let len = file.len();
            holes.iter().for_each(|hole| {
                file[len.min(hole.start as usize)..len.min(hole.end as usize)].fill(0)
            });
        };
        self.edit(path, punch).map(drop)
    }

    fn stat(&self, path: &str) -> io::Result<Option<FileStat>> {
        self.use_cache(false)?;
        Ok(self.inode(path).ok().map(|inode| *inode.stat.lock()))
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        self.use_cache(false)?;
        self.cache.lock().remove(path);
        self.inodes.lock().by_path.remove(path);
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
