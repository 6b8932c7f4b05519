//! A shard's rows at one position. Later events never change a snapshot.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use arrow::buffer::BooleanBuffer;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};

use crate::chunk::CHUNK_ROWS_MAX;
use crate::{Chunk, ChunkRef, HashRange, Reader, Result, Schema, Segment, ShardState};

/// How many chunks a reader of whole chunks loads at the same time.
pub(crate) const LOADS_AT_ONCE: usize = 8;

/// A chunk, and which of its rows are still their keys' current state.
#[derive(Clone, Debug)]
pub struct Part {
    pub chunk: ChunkRef,
    /// The live-row bitmap. Tombstones count as live rows.
    pub live: BooleanBuffer,
    pub live_rows: usize,
}

impl Part {
    pub fn new(chunk: ChunkRef, live: BooleanBuffer) -> Self {
        assert_eq!(live.len(), chunk.rows());
        Self { live_rows: live.count_set_bits(), chunk, live }
    }

    pub fn all_live(chunk: ChunkRef) -> Self {
        static ALL: LazyLock<BooleanBuffer> =
            LazyLock::new(|| BooleanBuffer::new_set(CHUNK_ROWS_MAX));
        Self { live: ALL.slice(0, chunk.rows()), live_rows: chunk.rows(), chunk }
    }

    /// Returns the part with only those of its live rows that are set in `kept`.
    pub fn only(&self, kept: &BooleanBuffer) -> Self {
        Self::new(self.chunk.clone(), &self.live & kept)
    }

    pub fn altered(self, from: &Schema, to: &Arc<Schema>) -> Self {
        Self { chunk: self.chunk.altered(from, to), ..self }
    }

    /// The rows that a query sees.
    pub fn visible(&self) -> BooleanBuffer {
        self.chunk.tombstones().map_or_else(|| self.live.clone(), |dead| &self.live & &!dead)
    }

    pub fn visible_rows(&self) -> usize {
        self.chunk.tombstones().map_or(self.live_rows, |_| self.visible().count_set_bits())
    }

    /// Loads the parts' chunks in order, a few ahead. It skips the parts that have no live row.
    pub fn load_each(parts: Vec<Self>) -> BoxStream<'static, Result<(Self, Arc<Chunk>)>> {
        let load = async |part: Self| {
            part.chunk.load(&Reader::BACKGROUND).await.map(|chunk| (part, chunk))
        };
        let parts = parts.into_iter().filter(|part| part.live_rows > 0);
        stream::iter(parts.map(load).collect::<Vec<_>>()).buffered(LOADS_AT_ONCE).boxed()
    }
}

/// The distinct segments behind these parts.
pub fn segments_of<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Vec<Arc<dyn Segment>> {
    let (stored, mut seen) = (parts.into_iter().filter_map(|it| it.chunk.stored()), HashSet::new());
    stored.filter(|it| seen.insert(it.segment.id())).map(|it| it.segment.clone()).collect()
}

/// [`Segment::check_unchanged`] for all the segments behind these parts.
pub fn check_segments<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Result<()> {
    segments_of(parts).iter().try_for_each(|segment| segment.check_unchanged())
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub schema: Arc<Schema>,
    pub hashes: HashRange,
    pub state: ShardState,
    /// The shard's chunks, roughly oldest first.
    pub parts: Arc<[Part]>,
}

impl Snapshot {
    pub fn visible_rows(&self) -> usize {
        self.parts.iter().map(Part::visible_rows).sum()
    }
}
