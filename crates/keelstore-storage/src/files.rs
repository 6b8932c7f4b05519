//! File storage: the durable store and the disposable cache, with their implementations on a local
//! disk, and the encoding of Arrow batches in a file.

mod batches;
mod direct;
mod folder;
mod local_cache;
mod local_store;

use std::io;
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::Result;

pub(crate) use batches::encode_chunk;
pub use batches::{
    Author, EVENT_ENVELOPES, ROW_ENVELOPES, decode_chunk, enclose_batches, encode_batch,
    encode_chunks, open_batches,
};
pub use folder::{create_durably, sync_folder};
pub use local_cache::LocalCache;
pub use local_store::LocalStore;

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

/// A file of the cache, mapped into memory.
pub struct Mapping {
    pub bytes: Bytes,
    /// Whether nothing has written to the file since it was mapped. It is fast enough to call
    /// outside the pool.
    pub is_unchanged: Box<dyn Fn() -> bool + Send + Sync>,
}

/// Disposable local files, read through memory maps. Its calls block, so they run in the pool.
pub trait Cache: Send + Sync {
    fn create(&self, path: &str) -> io::Result<Box<dyn io::Write + Send>>;
    /// Maps a file into memory. The bytes stay valid after the file is deleted or recreated.
    fn map(&self, path: &str) -> io::Result<Mapping>;
    fn delete(&self, path: &str) -> io::Result<()>;
    fn list(&self, folder: &str) -> io::Result<Vec<String>>;
    /// Returns the free disk space. Unlike the other methods, it is fast enough to call outside the
    /// pool.
    fn free_bytes(&self) -> io::Result<u64>;
}
