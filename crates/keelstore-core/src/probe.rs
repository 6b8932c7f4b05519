//! The rows that a key index finds for some hashes, in a form that outlives the index.

use std::collections::HashMap;
use std::sync::Arc;

use crate::{Chunk, Part};

/// What a shard's key index said about some key hashes, at one moment.
#[derive(Debug, Default)]
pub struct Probe {
    /// The shard's chunks in memory at that moment.
    pub(crate) parts: Vec<Part>,
    /// The rows that may have those hashes, by the address of their chunk.
    pub(crate) rows: HashMap<usize, Vec<usize>>,
}

pub(crate) fn address_of(chunk: &Arc<Chunk>) -> usize {
    Arc::as_ptr(chunk) as usize
}
