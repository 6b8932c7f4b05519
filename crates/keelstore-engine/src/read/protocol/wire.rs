//! The form in which requests and responses travel between nodes.
//!
//! Nodes of two releases talk to each other during a rolling upgrade, so this is a format like the
//! stored one. A node ignores a field that it does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use keelstore_catalog::records::{from_json, to_json};
use keelstore_catalog::{
    Entry, FileName, FormatVersion, SinkProgress, record_enums, record_structs,
};
use keelstore_core::{
    ChangedRows, Error, KeyRange, Micros, Position, Result, RowId, Schema, ShardId, ShardState,
    SourceId, TableId, Value,
};
use keelstore_storage::checkpoint::CheckResult;

use super::{
    Examination, Findings, KeyColumns, LeasedRows, LookedUp, MergeFailure, NodeRequest,
    OverlayGoal, OverlayRequest, PeerRequest, PeerResponse, PinnedSegments, RequestTarget,
    RollupStatus, SegmentStatus, Selection, ShardStatus, SinkReport, SnapshotTaken, TableRequest,
};
use crate::apply::NotReady;
use crate::runtime::{NodeContext, PeerReply, Peers, StatementStatus};

record_structs! {
    PeerRequest {
        node: String = "node",
        target: RequestTarget = "about",
    }

    SnapshotTaken {
        state: ShardState = "state",
        revision: u64 = "revision",
        rows: Option<u64> = "rows",
        found: u64 = "found",
    }

    LookedUp {
        position: Position = "position",
        retained_from: Micros = "retained_from",
        rows: Bytes = "rows",
    }

    OverlayRequest {
        base: u64 = "base",
        entries: Vec<(Bytes, Entry)> = "entries",
        goal: OverlayGoal = "goal",
    }

    MergeFailure {
        entry: u64 = "entry",
        ordinal: u32 = "ordinal",
        error: Error = "error",
        record: String = "record",
    }

    Examination {
        changed_after: Option<Position> = "changed_after",
        among: Option<Vec<u64>> = "among",
        measures_fullness: bool = "measures_fullness",
    }

    Findings {
        changed: Vec<(u64, Position)> = "changed",
        fullness: u64 = "fullness",
    }

    ShardStatus {
        shard: ShardId = "shard",
        horizon: Position = "horizon",
        rows: u64 = "rows",
        truncated_at: Position = "truncated_at",
        events: u64 = "events",
        dropped_events: u64 = "dropped_events",
        memory_bytes: u64 = "memory_bytes",
        index_bytes: u64 = "index_bytes",
        segments: Vec<SegmentStatus> = "segments",
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        rollups: Vec<RollupStatus> = "rollups",
    }

    RollupStatus {
        fingerprint: u64 = "fingerprint",
        bytes: u64 = "bytes",
        steps_left: u64 = "steps_left",
    }

    SegmentStatus {
        file: FileName = "file",
        rows: u64 = "rows",
        live_rows: u64 = "live_rows",
        bytes: u64 = "bytes",
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        lacks_an_index: bool = "lacks_an_index",
    }

    LeasedRows {
        schema: Arc<Schema> = "schema",
        keys: u64 = "keys",
        splits: Vec<(u64, u64)> = "splits",
    }

    PinnedSegments {
        shard: ShardId = "shard",
        segment: Option<u64> = "segment",
        count: u64 = "count",
        visible: Bytes = "visible",
    }

    SinkReport {
        progress: Option<SinkProgress> = "progress",
        outage: Option<String> = "outage",
        is_served: bool = "is_served",
    }

    StatementStatus {
        id: u64 = "id",
        node: String = "node",
        user: Option<String> = "user",
        sql: String = "sql",
        started_at: Micros = "started_at",
    }
}

record_enums! {
    RequestTarget {
        Table {
            table: TableId = "table",
            revision: u64 = "revision",
            pin: u64 = "pin",
            request: TableRequest = "question",
        } = "table",
        Node(request: NodeRequest) = "node",
    }

    OverlayGoal {
        Scan = "scan",
        LookUp(keys: KeyColumns) = "look_up",
        Trial = "trial",
    }

    Selection {
        Origin { shard: ShardId = "shard", segment: Option<u64> = "segment" } = "origin",
        Changes { base: Option<u64> = "base", rows: ChangedRows = "rows" } = "changes",
        AllDeleted { rows: ChangedRows = "rows" } = "all_deleted",
    }

    NotReady {
        Building = "building",
        Failed(error: Error) = "failed",
        TooFarBehind = "too_far_behind",
    }

    NodeRequest {
        Statements = "statements",
        Cancel(id: u64) = "cancel",
        OpenAmong(segments: Vec<FileName>) = "open_among",
        Sink { id: SourceId = "id", generation: u64 = "generation", ticket: Option<u64> = "ticket" } = "sink",
    }

    TableRequest {
        Pause { shards: Vec<ShardId> = "shards", head: Position = "head" } = "hold",
        Read {
            shards: Vec<ShardId> = "shards",
            position: Position = "position",
            is_exact: bool = "is_exact",
            keys: Option<KeyColumns> = "keys",
            check_index: bool = "check_index",
            counts_rows: bool = "counts",
        } = "read",
        LookUp {
            head: Position = "head",
            revision: u64 = "revision",
            keys: KeyColumns = "keys",
        } = "look_up",
        Overlay(request: OverlayRequest) = "overlay",
        CatchUp { fingerprint: u64 = "fingerprint", ranges: Vec<KeyRange> = "ranges" } = "catch_up",
        Examine(examination: Examination) = "examine",
        Search { columns: Vec<u32> = "columns", probes: BTreeSet<i64> = "probes", wanted: BTreeMap<u128, u32> = "wanted" } = "search",
        FoundRow = "found_row",
        TakeTurn { span: Duration = "span" } = "take_turn",
        Describe = "describe",
        Check = "check",
        Release = "release",
        Checkpoint {
            shards: Vec<ShardId> = "shards",
            head: Position = "head",
            compact: bool = "compact",
        } = "checkpoint",
        Lease {
            reader: u64 = "reader",
            after: Position = "after",
            split_bytes: u64 = "split_bytes",
        } = "offer",
        Select(selection: Selection) = "select",
        Segments = "segments",
        Split {
            reader: u64 = "reader",
            index: u32 = "index",
            #[serde(default)]
            version: FormatVersion = "version",
        } = "split",
        Withdraw { reader: u64 = "reader" } = "withdraw",
        ReleaseOlder {
            head: Position = "head",
            sequences: BTreeMap<ShardId, u64> = "sequences",
        } = "outgrow",
        EraseCache = "erase_cache",
        Rebuild { cause: String = "cause" } = "rebuild",
    }

    PeerResponse {
        Paused(position: Position) = "held",
        Read(taken: SnapshotTaken) = "read",
        Overlaid(taken: SnapshotTaken, failures: Vec<MergeFailure>) = "overlaid",
        LookedUp(found: LookedUp) = "looked_up",
        CaughtUp(entries: u64) = "caught_up",
        NotCaughtUp(why: NotReady) = "not_caught_up",
        Examined(findings: Findings) = "examined",
        Searched(rows: Vec<(u128, RowId)>) = "searched",
        FoundRow(row: Option<Vec<Value<'static>>>) = "found_row",
        Described(shards: Vec<ShardStatus>) = "described",
        Checked(results: Vec<CheckResult>) = "checked",
        Leased(rows: LeasedRows) = "offered",
        Segments(all: Vec<PinnedSegments>) = "segments",
        Sink(report: SinkReport) = "sink",
        Statements(statements: Vec<StatementStatus>) = "statements",
        Open(segments: Vec<FileName>) = "open",
        Done = "done";
        not stored: Rows
    }
}

// A message contains only values that the write version has allowed into the catalog. So encoding
// it in the newest format adds nothing that an older node cannot read.
const VERSION: FormatVersion = FormatVersion::NEWEST;

impl PeerRequest {
    pub async fn send(&self, peers: &dyn Peers, address: &str) -> Result<PeerResponse> {
        match peers.ask(address, to_json(self, VERSION)?).await? {
            PeerReply::Rows(rows) => Ok(PeerResponse::Rows(rows)),
            PeerReply::Json(json) => from_json(&json).map_err(|error| {
                Error::unavailable(format!("its answer cannot be read: {error}"))
            })?,
        }
    }

    pub fn decode(json: &[u8]) -> Result<Self> {
        from_json(json).map_err(|error| {
            Error::unavailable(format!("it does not understand the request: {error}"))
        })
    }
}

impl NodeRequest {
    /// Sends the request to another live node.
    pub async fn send(self, from: &NodeContext, to: &str) -> Result<PeerResponse> {
        let silent = || Error::unavailable(format!("node {to:?} does not answer"));
        let cluster = from.cluster.as_ref().ok_or_else(silent)?;
        let address = cluster.view().live(to).ok_or_else(silent)?.address.clone();
        let request = PeerRequest { node: to.to_owned(), target: RequestTarget::Node(self) };
        let sent = request.send(&*cluster.member.peers, &address);
        tokio::time::timeout(from.settings.failure_timeout(), sent).await.map_err(|_| silent())?
    }
}

impl PeerReply {
    pub(crate) fn of(response: Result<PeerResponse>) -> Self {
        match response {
            Ok(PeerResponse::Rows(rows)) => Self::Rows(rows),
            response => {
                let json =
                    to_json(&response, VERSION).expect("the newest format holds any message");
                Self::Json(json.into())
            }
        }
    }
}
