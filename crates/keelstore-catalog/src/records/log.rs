//! The stored forms of log entries, commits and checkpoints.

use std::ops::Range;
use std::sync::Arc;

use keelstore_core::{
    CutOffs, Digest, HashRange, KeyRange, Lifted, Micros, Position, Schema, ShardId, ShardState,
    SourceId, TableId,
};

use super::record::is_default;
use crate::model::{
    AppendOutcome, Checkpoint, CommitMark, CommitResult, Entry, FileKind, FileName, LogAction,
    LogEnd, LogEntry, Payload, PayloadRange, Receipt, RejectRecord, RollupRecord, RunFile,
    SegmentRecord, ShardSet, Sharding, ShardingStage, SourceProgress, Uncovered,
};
use crate::{record_enums, record_structs};

record_structs! {
    LogEntry {
        position: Position = "position",
        previous_id: u64 = "previous_id",
        committed_at: Micros = "committed_at",
        ends_commit: bool = "ends_commit",
        entry: Entry = "entry",
    }

    Entry {
        id: u64 = "id",
        action: LogAction = "action";
        not stored: inline
    }

    Payload {
        events: u64 = "events",
        #[serde(default, skip_serializing_if = "is_default")]
        rejected: u64 = "rejected" since V2 as "a check of events before their commit",
        now: Micros = "now",
        #[serde(default)]
        utc_offset_seconds: i32 = "utc_offset_seconds"
            since V2 as "DEFAULT now() in a time zone other than UTC",
        bytes: u64 = "bytes",
        file: Option<FileName> = "file",
        ranges: Vec<PayloadRange> = "ranges",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        source: Option<Arc<(SourceId, SourceProgress)>> = "source" since V2 as "history",
    }

    PayloadRange {
        hashes: HashRange = "hashes",
        bytes: Range<u64> = "bytes",
        #[serde(default, skip_serializing_if = "is_default")]
        first_ordinal: u32 = "first_ordinal" since V2 as "numbering copied rows across shards",
    }

    KeyRange {
        low: Vec<u8> = "low",
        high: Vec<u8> = "high",
    }

    HashRange {
        first: u64 = "first",
        last: u64 = "last",
    }

    LogEnd {
        position: Position = "position",
        id: u64 = "id",
        committed_at: Micros = "committed_at",
    }

    FileName {
        table: TableId = "table",
        epoch: u64 = "epoch",
        unique: u64 = "unique",
        kind: FileKind = "kind",
    }

    CommitResult {
        outcomes: Vec<AppendOutcome> = "outcomes",
        before: LogEnd = "before",
        epoch: u64 = "epoch",
    }

    CommitMark {
        writer: u64 = "writer",
        sequence: u64 = "sequence",
    }

    Receipt {
        position: Position = "position",
        rows: u64 = "rows",
        rejected: u64 = "rejected";
        not stored: is_repeat
    }

    RejectRecord {
        origin: String = "origin",
        at: Micros = "at",
        error: String = "error",
        record: String = "record",
    }

    Checkpoint {
        shard: ShardId = "shard",
        sequence: u64 = "sequence",
        end: LogEnd = "end",
        schema: Arc<Schema> = "schema",
        state: ShardState = "state",
        segments: Vec<SegmentRecord> = "segments",
        live_bitmaps: Option<FileName> = "live",
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        rollups: Vec<RollupRecord> = "rollups" since V2 as "a materialized view",
    }

    RollupRecord {
        fingerprint: u64 = "fingerprint",
        runs: Vec<Vec<RunFile>> = "runs",
        uncovered: Vec<Uncovered> = "uncovered",
    }

    RunFile {
        file: FileName = "file",
        summary: Range<u64> = "summary",
    }

    Uncovered {
        segment: FileName = "segment",
        failed_with: Option<u64> = "failed_with",
    }

    SegmentRecord {
        file: FileName = "file",
        bytes: u64 = "bytes",
        checksum: u64 = "checksum",
        cache_bytes: u64 = "cache_bytes",
        rows: u64 = "rows",
        live_rows: u64 = "live_rows",
        digest: Digest = "digest",
        has_dropped_columns: bool = "has_dropped_columns",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        summary: Option<Range<u64>> = "summary" since V2 as "a segment's summary",
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        indexes: Vec<u64> = "indexes" since V2 as "an index",
        #[serde(default, skip_serializing_if = "super::is_default")]
        indexing_bytes: u64 = "indexing_bytes" since V2 as "an index",
    }

    Sharding {
        serving: ShardSet = "serving",
        wanted: u32 = "wanted",
        stage: ShardingStage = "stage",
        next_id: u32 = "next_id",
    }

    ShardSet {
        first: u32 = "first",
        count: u32 = "count",
    }

    ShardState {
        position: Position = "position",
        horizon: Position = "horizon",
        truncated_at: Position = "truncated_at",
        #[serde(default, skip_serializing_if = "is_default")]
        expired_through: Position = "expired_through",
        cut_offs: CutOffs = "cut_offs",
        lifted: Option<Lifted> = "lifted",
        events: u64 = "events",
        dropped_events: u64 = "dropped_events",
    }

    CutOffs {
        expired_before: Micros = "expired_before",
        retained_from: Micros = "retained_from",
    }

    Lifted {
        at: Position = "at",
        retained_from: Micros = "retained_from",
        higher_at: Position = "higher_at",
    }
}

record_enums! {
    LogAction {
        Events(payload: Payload) = "events",
        Truncate = "truncate",
        Expire { before: Micros = "before" } = "expire",
        Retain { from: Micros = "from" } = "retain",
        Alter(schema: Arc<Schema>) = "alter",
        Put(payload: Payload) = "put",
        SetCutOffs(cut_offs: CutOffs) = "follow",
    }

    ShardingStage {
        Steady = "steady",
        Frozen(shards: ShardSet) = "frozen",
        Loading(shards: ShardSet) = "loading",
    }

    FileKind {
        Payload = "payload",
        Segment = "segment",
        Live = "live",
        Rollup = "rollup" since V2 as "a materialized view",
        LogArchive = "history" since V2 as "history",
    }

    AppendOutcome {
        Applied(receipt: Receipt) = "applied",
        Repeated(receipt: Receipt) = "repeated",
        KeyReused = "key_reused",
        Outdated = "outdated",
        Fenced = "fenced",
        StaleEpoch = "stalled",
        Unproven = "unproven",
    }
}
