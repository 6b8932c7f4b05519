//! A shard's rows at one position. Later events never change a snapshot.

use std::sync::Arc;

use arrow::buffer::BooleanBuffer;

use crate::{Chunk, Schema, SegmentId, ShardState};

/// Where a chunk is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Memory,
    /// The chunk at `index` of a segment.
    Segment {
        id: SegmentId,
        index: usize,
    },
}

impl Home {
    pub fn segment(self) -> Option<SegmentId> {
        match self {
            Self::Memory => None,
            Self::Segment { id, .. } => Some(id),
        }
    }
}

/// A chunk, and which of its rows are still their keys' current state.
#[derive(Clone, Debug)]
pub struct Part {
    pub chunk: Arc<Chunk>,
    pub home: Home,
    /// The live-row bitmap. Tombstones count as live rows.
    pub live: BooleanBuffer,
    pub live_rows: usize,
}

impl Part {
    pub fn new(chunk: Arc<Chunk>, home: Home, live: BooleanBuffer) -> Self {
        assert_eq!(live.len(), chunk.rows());
        Self { live_rows: live.count_set_bits(), chunk, home, live }
    }

    pub fn all_live(chunk: Arc<Chunk>, home: Home) -> Self {
        let live = BooleanBuffer::new_set(chunk.rows());
        Self::new(chunk, home, live)
    }

    pub(crate) fn altered(self, from: &Schema, to: &Schema) -> Self {
        if from == to {
            self
        } else {
            Self { chunk: Arc::new(self.chunk.altered(from, to)), ..self }
        }
    }

    /// The rows that a query sees.
    pub fn visible(&self) -> BooleanBuffer {
        match &self.chunk.deletes {
            None => self.live.clone(),
            Some(deletes) => &self.live & &!&deletes.tombstones,
        }
    }

    /// The hash of each live row's key or id, in the order of the rows.
    pub fn live_key_hashes(&self) -> Vec<u64> {
        self.chunk.identity_hashes(self.live.set_indices())
    }

    pub fn visible_rows(&self) -> usize {
        if self.chunk.has_deletes() { self.visible().count_set_bits() } else { self.live_rows }
    }
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub schema: Arc<Schema>,
    pub state: ShardState,
    /// The shard's chunks, roughly oldest first.
    pub parts: Arc<[Part]>,
}

impl Snapshot {
    pub fn visible_rows(&self) -> usize {
        self.parts.iter().map(Part::visible_rows).sum()
    }
}
