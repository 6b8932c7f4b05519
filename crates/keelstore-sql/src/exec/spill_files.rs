//! The temporary files of queries that spill. One is open only while it is written or read.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use keelstore_engine::Engine;
use tempfile::{NamedTempFile, TempPath};

use crate::common::error::SPILL_IS_FULL;

const READ_BYTES: usize = 64 << 10;
/// The free space is checked each time that all files together have grown by this much.
const CHECK_BYTES: u64 = 4 << 20;

pub(super) struct SpillFiles {
    folder: PathBuf,
    space: Arc<Space>,
}

/// The files may take as much of the disk as they leave free, so that writes and flushes go on.
struct Space {
    used: AtomicU64,
    free: Box<dyn Fn() -> io::Result<u64> + Send + Sync>,
}

impl SpillFiles {
    pub fn new(engine: &Engine, folder: &Path) -> Self {
        let disk = engine.world().cache.clone();
        let space = Space { used: AtomicU64::new(0), free: Box::new(move || disk.free_bytes()) };
        Self { folder: folder.to_owned(), space: Arc::new(space) }
    }
}

impl TempFileFactory for SpillFiles {
    fn create_temp_file(&self, _: &str) -> Result<Arc<dyn SpillFile>> {
        let path = NamedTempFile::new_in(&self.folder)?.into_temp_path();
        Ok(Arc::new(Spill(Arc::new(Stored {
            path,
            len: AtomicU64::new(0),
            space: self.space.clone(),
        }))))
    }
}

struct Stored {
    path: TempPath,
    len: AtomicU64,
    space: Arc<Space>,
}

impl Drop for Stored {
    fn drop(&mut self) {
        self.space.used.fetch_sub(*self.len.get_mut(), Ordering::Relaxed);
    }
}

struct Spill(Arc<Stored>);

impl SpillFile for Spill {
    fn size(&self) -> Option<u64> {
        Some(self.0.len.load(Ordering::Relaxed))
    }

    /// It reads on the query's own thread. Asynchronous reads would take a thread for each open file.
    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let mut file = File::open(&self.0.path)?;
        let next = move || {
            let mut bytes = Vec::with_capacity(READ_BYTES);
            match (&mut file).take(READ_BYTES as u64).read_to_end(&mut bytes) {
                Ok(0) => None,
                read => Some(read.map(|_| bytes.into()).map_err(Into::into)),
            }
        };
        Ok(stream::iter(std::iter::from_fn(next)).boxed())
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        let file = BufWriter::new(File::options().append(true).open(&self.0.path)?);
        Ok(Box::new(Writer { file, stored: self.0.clone() }))
    }
}

struct Writer {
    file: BufWriter<File>,
    stored: Arc<Stored>,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Stored { len, space, .. } = &*self.stored;
        let (used, more) = (space.used.load(Ordering::Relaxed), bytes.len() as u64);
        if used / CHECK_BYTES != (used + more) / CHECK_BYTES && used + more > (space.free)()? {
            return Err(io::Error::new(ErrorKind::StorageFull, SPILL_IS_FULL));
        }
        let written = self.file.write(bytes)?;
        space.used.fetch_add(written as u64, Ordering::Relaxed);
        len.fetch_add(written as u64, Ordering::Relaxed);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl SpillWriter for Writer {
    fn finish(&mut self) -> Result<()> {
        Ok(self.flush()?)
    }
}
