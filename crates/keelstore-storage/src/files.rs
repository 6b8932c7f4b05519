//! File storage: the durable store and the disposable cache, with their implementations on a local
//! disk, and the encoding of Arrow batches in a file.

mod batches;
mod direct;
mod folder;
mod local_cache;
mod local_store;
mod log_archive;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::Result;

pub(crate) use batches::with_own_capacity;
pub use batches::{
    Author, EVENT_ENVELOPES, ROW_ENVELOPES, decode_chunk, enclose_batches, encode_batch,
    encode_chunks, open_batches,
};
pub use folder::{create_durably, sync_folder};
pub use local_cache::LocalCache;
pub use local_store::LocalStore;
pub use log_archive::{decode_log_archive, encode_log_archive};

/// A store of durable, immutable files.
#[async_trait]
pub trait Store: Send + Sync {
    /// Writes a new file from these pieces. It is durable once this returns.
    async fn put(&self, path: &str, pieces: Vec<Bytes>) -> Result<()>;
    /// Reads a file or a range of it. A file that is missing, or shorter than the range, is
    /// reported as corruption.
    async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes>;
    /// Deleting a missing file succeeds.
    async fn delete(&self, path: &str) -> Result<()>;
    /// The paths of the files in a folder, in order.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;
}

/// A file of the cache, mapped into memory. It shows later writes to the file, and stays valid after the
/// file is deleted.
pub trait Mapping: Send + Sync {
    fn slice(&self, range: Range<u64>) -> Bytes;
}

#[derive(Clone, Copy, Debug)]
pub struct FileStat {
    /// It differs for a new file of the same name.
    pub identity: u64,
    /// It changes whenever the file is written to.
    pub version: (u64, i64),
    /// Holes do not count.
    pub disk_bytes: u64,
}

/// Disposable, sparse local files. The calls block, so all but `stat` and `free_bytes` run in the pool.
pub trait Cache: Send + Sync {
    /// Writes each list of pieces at its offset. It creates the file if need be.
    fn write(&self, path: &str, blocks: &[(u64, Vec<Bytes>)]) -> io::Result<()>;
    /// Sets an existing file's length, and maps it into memory.
    fn map(&self, path: &str, len: u64) -> io::Result<Arc<dyn Mapping>>;
    /// Whether the byte at each offset is other than zero.
    fn are_written(&self, path: &str, offsets: &[u64]) -> io::Result<Vec<bool>>;
    /// Frees the disk space of some ranges. They then read as zeros.
    fn punch(&self, path: &str, holes: &[Range<u64>]) -> io::Result<()>;
    /// Returns `None` if there is no such file.
    fn stat(&self, path: &str) -> io::Result<Option<FileStat>>;
    fn delete(&self, path: &str) -> io::Result<()>;
    fn list(&self, folder: &str) -> io::Result<Vec<String>>;
    fn free_bytes(&self) -> io::Result<u64>;
}
