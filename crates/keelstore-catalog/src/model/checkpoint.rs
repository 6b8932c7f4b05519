//! A shard's checkpoint: its segments, which of their rows are live, and the log position applied.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use keelstore_core::{Digest, Schema, SegmentId, ShardId, ShardState, TableId};

use super::files::FileName;
use super::log::{LogEnd, RejectRecord};
use super::sharding::Sharding;

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub shard: ShardId,
    /// The checkpoint's sequence number, which is one more than its predecessor's.
    pub sequence: u64,
    pub end: LogEnd,
    /// The schema at the checkpoint's position. Its segments may have been written under earlier
    /// schemas.
    pub schema: Arc<Schema>,
    pub state: ShardState,
    pub segments: Vec<SegmentRecord>,
    /// The file with the live-row bitmaps of the segments that have dead rows. `None` if none has.
    pub live_bitmaps: Option<FileName>,
    pub rollups: Vec<RollupRecord>,
}

/// A live view's rollup of the live rows of a checkpoint's segments.
#[derive(Clone, Debug, PartialEq)]
pub struct RollupRecord {
    pub fingerprint: u64,
    /// The files of each run, in the order of their keys.
    pub runs: Vec<Vec<RunFile>>,
    /// The segments whose rows the runs lack.
    pub uncovered: Vec<Uncovered>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunFile {
    pub file: FileName,
    /// Where the file has its summary, which ends it.
    pub summary: Range<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Uncovered {
    pub segment: FileName,
    /// How many live rows the segment had when the view's query failed for one of them. `None` if it was never tried.
    pub failed_with: Option<u64>,
}

impl RollupRecord {
    pub fn files(&self) -> impl Iterator<Item = FileName> {
        self.runs.iter().flatten().map(|it| it.file)
    }

    pub fn bytes(&self) -> u64 {
        self.runs.iter().flatten().map(|it| it.summary.end).sum()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SegmentRecord {
    pub file: FileName,
    pub bytes: u64,
    /// The XXH3-64 of the file.
    pub checksum: u64,
    /// The size of all the segment's blocks in the cache, which is about what its rows take in memory.
    pub cache_bytes: u64,
    pub rows: u64,
    /// The number of live rows as of the checkpoint.
    pub live_rows: u64,
    /// The digest of the live rows as of the checkpoint. A shard's digest is the sum of its
    /// segments' digests.
    pub digest: Digest,
    /// Whether the file may contain the values of a column that the table no longer has.
    pub has_dropped_columns: bool,
    /// Where the file has its summary. A segment of format 1 has none, and must be read whole.
    pub summary: Option<Range<u64>>,
    /// The fingerprints of the indexes that its table had when it was written.
    pub indexes: Vec<u64>,
    /// The memory that building those took. It counts towards the size of a full segment.
    pub indexing_bytes: u64,
}

impl SegmentRecord {
    pub fn lacks_an_index_of(&self, schema: &Schema) -> bool {
        schema.index_fingerprints().iter().any(|index| !self.indexes.contains(index))
    }
    pub fn id(&self) -> SegmentId {
        SegmentId(self.file.unique)
    }
}

impl Checkpoint {
    /// The checkpoint that a shard starts from before it has published any.
    pub fn empty(shard: ShardId, schema: Arc<Schema>) -> Self {
        let (end, state, segments, rollups) = Default::default();
        Self { shard, sequence: 0, end, schema, state, segments, live_bitmaps: None, rollups }
    }

    /// The digest of the checkpoint's live rows.
    pub fn digest(&self) -> Digest {
        self.segments.iter().map(|segment| segment.digest).sum()
    }

    pub fn files(&self) -> impl Iterator<Item = FileName> {
        let of_rollups = self.rollups.iter().flat_map(RollupRecord::files);
        self.segments.iter().map(|segment| segment.file).chain(self.live_bitmaps).chain(of_rollups)
    }

    pub fn rollup(&self, fingerprint: u64) -> Option<&RollupRecord> {
        self.rollups.iter().find(|it| it.fingerprint == fingerprint)
    }

    pub fn files_not_in(&self, later: &Self) -> impl Iterator<Item = FileName> {
        let kept: BTreeSet<_> = later.files().collect();
        self.files().filter(move |file| !kept.contains(file))
    }
}

#[derive(Clone, Debug)]
pub struct TableState {
    pub head: LogEnd,
    pub epoch: u64,
    /// The schema that the table was created with.
    pub first_schema: Arc<Schema>,
    pub sharding: Sharding,
    /// The latest checkpoint of each shard that has one.
    pub checkpoints: Vec<Checkpoint>,
}

impl TableState {
    pub fn checkpoint(&self, shard: ShardId) -> Checkpoint {
        let stored = self.checkpoints.iter().find(|checkpoint| checkpoint.shard == shard);
        stored.cloned().unwrap_or_else(|| Checkpoint::empty(shard, self.first_schema.clone()))
    }
}

#[derive(Debug)]
pub struct CheckpointCommit {
    pub checkpoint: Checkpoint,
    /// The checkpoint's files that its predecessor did not refer to.
    pub new_files: Vec<FileName>,
    /// The events that the applier rejected since the previous checkpoint. A replay would reject
    /// them again, so they commit with the checkpoint after which they are no longer replayed.
    pub rejects: Vec<RejectRecord>,
}

/// Replaces a table's sharding, if it still equals `was`. The checkpoints of the shards that `next` lacks
/// are removed.
#[derive(Clone, Debug)]
pub struct Reshard {
    pub table: TableId,
    pub was: Sharding,
    pub next: Sharding,
    /// The sequence numbers that some checkpoints must still have. 0 stands for a shard that has none.
    pub unchanged: Vec<(ShardId, u64)>,
    /// Checkpoints to add. Each of their files is new, or belongs to one of the unchanged ones.
    pub checkpoints: Vec<Checkpoint>,
    pub new_files: Vec<FileName>,
}
