//! The cache as a local folder. Nothing in it is synced: checksums detect blocks torn by a crash.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, IoSlice, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::Mmap;

use super::{Cache, FileStat, Mapping, folder};

pub struct LocalCache {
    root: PathBuf,
}

impl LocalCache {
    pub fn new(root: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&root)?;
        Ok(Self { root })
    }

    fn open(&self, path: &str) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).open(self.root.join(path))
    }
}

impl Mapping for Bytes {
    fn slice(&self, range: Range<u64>) -> Bytes {
        Self::slice(self, range.start as usize..range.end as usize)
    }
}

#[cfg(target_os = "linux")]
fn punch(file: &File, hole: &Range<u64>) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, flags, hole.start, hole.end - hole.start)?)
}

#[cfg(not(target_os = "linux"))]
fn punch(_: &File, _: &Range<u64>) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

impl Cache for LocalCache {
    fn write(&self, path: &str, blocks: &[(u64, Vec<Bytes>)]) -> io::Result<()> {
        let mut file = match self.open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let path = self.root.join(path);
                fs::create_dir_all(path.parent().expect("a file is in a folder"))?;
                File::create_new(path)?
            }
            file => file?,
        };
        for (offset, pieces) in blocks {
            let mut slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
            let mut rest = &mut slices[..];
            file.seek(SeekFrom::Start(*offset))?;
            while !rest.is_empty() {
                match file.write_vectored(rest)? {
                    0 => return Err(ErrorKind::WriteZero.into()),
                    written => IoSlice::advance_slices(&mut rest, written),
                }
            }
        }
        Ok(())
    }

    fn map(&self, path: &str, len: u64) -> io::Result<Arc<dyn Mapping>> {
        let file = self.open(path)?;
        if file.metadata()?.len() != len {
            file.set_len(len)?;
        }
        // SAFETY: mapped bytes must not change while they are in use. This process changes no block that
        // has a lease, and the data folder's lock keeps other servers out. Readers also check that nothing
        // else has written to the file.
        Ok(Arc::new(Bytes::from_owner(unsafe { Mmap::map(&file) }?)))
    }

    fn are_written(&self, path: &str, offsets: &[u64]) -> io::Result<Vec<bool>> {
        // Reading a hole through a mapping can take space, and is fatal if there is none.
        let (file, mut first) = (File::open(self.root.join(path))?, [0]);
        offsets
            .iter()
            .map(|&at| file.read_at(&mut first, at).map(|len| len > 0 && first != [0]))
            .collect()
    }

    fn punch(&self, path: &str, holes: &[Range<u64>]) -> io::Result<()> {
        let file = self.open(path)?;
        holes.iter().try_for_each(|hole| punch(&file, hole))
    }

    fn stat(&self, path: &str) -> io::Result<Option<FileStat>> {
        match fs::metadata(self.root.join(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
            Ok(file) => Ok(Some(FileStat {
                identity: file.ino(),
                version: (file.len(), file.mtime().wrapping_mul(1_000_000_000) + file.mtime_nsec()),
                disk_bytes: file.blocks() * 512,
            })),
        }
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
