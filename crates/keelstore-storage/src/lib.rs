//! A table's rows on disk: segments, their cached copies, checkpoints, and the deletion of files.
//!
//! From the bottom up:
//!
//! - `files` has the durable store and the local cache.
//! - `segment` encodes rows as a Parquet file, with key pages and a summary.
//! - `cache` keeps a bounded set of segments' blocks on the local disk, mapped into memory.
//! - `context` has what a node, and each of its tables, hands to the layers above.
//! - `open` opens segments, and loads their blocks from the cache or the store.
//! - [`checkpoint`] flushes and compacts a shard, and loads it again.
//! - [`gc`] deletes the files that nothing refers to.

mod cache;
pub mod checkpoint;
mod context;
mod files;
pub mod gc;
mod open;
mod segment;

pub use cache::{CacheMetrics, CacheSettings};
pub use context::{
    Backends, DeletionQueue, Epochs, LatestCheckpoints, NewFiles, Pressure, Storage,
    StorageSettings, TableStorage,
};
pub use files::{
    Author, Cache, EVENT_ENVELOPES, FileStat, LocalCache, LocalStore, Mapping, ROW_ENVELOPES,
    Store, create_durably, decode_chunk, decode_log_archive, enclose_batches, encode_batch,
    encode_chunks, encode_log_archive, open_batches, sync_folder,
};
