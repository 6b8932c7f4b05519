//! A table's rows on disk: segments, their cached copies, checkpoints, and the deletion of files.
//!
//! From the bottom up:
//!
//! - `files` has the durable store and the local cache.
//! - `context` has what a node, and each of its tables, hands to the layers above.
//! - `segment` encodes rows as a Parquet file.
//! - `cache` keeps a copy of each segment that can be mapped into memory.
//! - [`checkpoint`] flushes and compacts a shard, and loads it again.
//! - [`gc`] deletes the files that nothing refers to.

mod cache;
pub mod checkpoint;
mod context;
mod files;
pub mod gc;
mod segment;

pub use context::{
    Backends, DeletionQueue, Epochs, LatestCheckpoints, NewFiles, Pressure, Storage,
    StorageSettings, TableStorage,
};
pub use files::{
    Author, Cache, EVENT_ENVELOPES, LocalCache, LocalStore, Mapping, ROW_ENVELOPES, Store,
    create_durably, decode_chunk, enclose_batches, encode_batch, encode_chunks, open_batches,
    sync_folder,
};
