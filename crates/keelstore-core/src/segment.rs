//! A segment, as the rest of the core sees it.
//!
//! Its [`Summary`] is always in memory. Everything else is in **blocks**, which are loaded when they
//! are needed: one for each field of each chunk, then the [key pages](key_pages), and then the
//! pages of its secondary indexes.

pub(crate) mod key_pages;
mod summary;

use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::ArrayRef;
use futures::future::BoxFuture;

pub use summary::{Summary, SummaryBuilder};

use crate::{Chunk, Result, Schema, SegmentId};

/// Who reads a block. It decides how long the cache keeps that block.
#[derive(Clone, Default)]
pub struct Reader {
    /// False for checkpoints, checks and exports. Their reads do not count as uses.
    pub is_foreground: bool,
    /// Called with the size of each request to the store.
    pub on_fetch: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

impl Reader {
    pub const BACKGROUND: Self = Self { is_foreground: false, on_fetch: None };
    pub const FOREGROUND: Self = Self { is_foreground: true, on_fetch: None };
}

/// The storage layer implements this. The segment's file stays in the store while a value exists.
pub trait Segment: Debug + Send + Sync {
    fn id(&self) -> SegmentId;

    fn summary(&self) -> &Summary;

    /// Returns blocks if all of them are resident, which means mapped into memory and verified.
    fn resident(&self, blocks: &[usize], reader: &Reader) -> Option<Vec<ArrayRef>>;

    /// Like [`Self::resident`], for all the blocks of a chunk.
    fn resident_chunk(
        &self,
        index: usize,
        schema: &Arc<Schema>,
        reader: &Reader,
    ) -> Option<Arc<Chunk>>;

    /// Loads blocks from the cache or the store. The work goes on without being polled.
    fn load(
        self: Arc<Self>,
        blocks: Vec<usize>,
        reader: Reader,
    ) -> BoxFuture<'static, Result<Vec<ArrayRef>>>;

    /// Fails if anything else has written to the cached blocks. It reads no data.
    fn check_unchanged(&self) -> Result<()>;

    /// Verifies the resident blocks again. This also finds damage that the disk itself has caused.
    fn verify(&self) -> Result<()>;
}

impl dyn Segment {
    pub(crate) async fn blocks(
        self: &Arc<Self>,
        blocks: Vec<usize>,
        reader: &Reader,
    ) -> Result<Vec<ArrayRef>> {
        match self.resident(&blocks, reader) {
            Some(arrays) => Ok(arrays),
            None => self.clone().load(blocks, reader.clone()).await,
        }
    }
}
