//! A shard's checkpoint: its segments, which of their rows are live, and the position applied.
//!
//! - A checkpoint's position is that of the snapshot it was written from.
//! - It holds exactly that snapshot's live rows, so the log up to there is no longer needed.
//! - It is published by one compare-and-swap, after all its files are durable.
//!
//! Flush and compaction are one step. `plan` chooses segments to rewrite, and `write` copies their
//! live rows, with those in memory, into new ones. So a row is dropped only by a checkpoint in
//! which it is dead, and a row that is flushed and compacted at once is written once.

mod check;
mod fetch;
mod live;
mod plan;
mod write;

use std::sync::Arc;

use keelstore_core::{Digest, Part, Result, Schema, SegmentId, ShardId, ShardState};
use serde::{Deserialize, Serialize};

pub use check::Contents;
pub(crate) use check::check;
pub(crate) use fetch::{Published, fetch};
pub(crate) use plan::{compaction_debt_bytes, compaction_is_due};
pub(crate) use write::{Job, Written, write};

use crate::body::Body;
use crate::log::LogEnd;
use crate::{FileName, segment};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub shard: ShardId,
    /// One more than its predecessor's.
    pub sequence: u64,
    pub end: LogEnd,
    /// As of its position. Its segments may have been written under earlier ones.
    pub(crate) schema: Arc<Schema>,
    pub state: ShardState,
    pub segments: Vec<SegmentRecord>,
    /// The bitmaps of the segments that have dead rows, if any has.
    pub(crate) live: Option<FileName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentRecord {
    pub file: FileName,
    pub bytes: u64,
    /// The XXH3-64 of the file.
    pub(crate) checksum: u64,
    /// The size of its copy in the cache, which is about what its rows take in memory.
    pub(crate) cache_bytes: u64,
    pub rows: u64,
    /// As of the checkpoint, like the digest.
    pub live_rows: u64,
    /// Of the live rows. The shard's digest is the sum of its segments'.
    pub(crate) digest: Digest,
    /// Its file may hold the values of a column that the table no longer has.
    pub(crate) has_dropped_columns: bool,
}

impl SegmentRecord {
    pub fn id(&self) -> SegmentId {
        SegmentId(self.file.unique)
    }
}

impl Checkpoint {
    /// What a shard starts from before it has published any.
    pub fn empty(shard: ShardId, schema: Arc<Schema>) -> Self {
        let (end, state, segments) = Default::default();
        Self { shard, sequence: 0, end, schema, state, segments, live: None }
    }

    /// Of its live rows.
    pub fn digest(&self) -> Digest {
        self.segments.iter().map(|segment| segment.digest).sum()
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = FileName> {
        self.segments.iter().map(|segment| segment.file).chain(self.live)
    }

    fn files_not_in(&self, later: &Self) -> impl Iterator<Item = FileName> {
        self.files().filter(|file| !later.files().any(|listed| listed == *file))
    }
}

/// Opens a checkpoint's segments, each chunk with its bitmap.
pub(crate) async fn load(table: &Body, checkpoint: &Checkpoint) -> Result<Vec<Part>> {
    let mut bitmaps = live::Bitmaps::read(table, checkpoint).await?;
    let mut parts = Vec::new();
    for record in &checkpoint.segments {
        parts.extend(
            bitmaps.apply(record, segment::open(table, &checkpoint.schema, record).await?)?,
        );
    }
    Ok(parts)
}
