//! The stored forms of replications and of snapshot deltas.

use std::collections::BTreeSet;
use std::sync::Arc;

use keelstore_core::{CutOffs, Micros, Position, Schema, TableId};

use super::record::is_default;
use crate::model::{
    AppliedDelta, CommitMark, DeltaSplit, ExportedFiles, ExportedSource, Password, RemoteServer,
    ReplicationCursor, ReplicationDefinition, ReplicationState, SnapshotDelta, SourceCursor,
    SourceDefinition, SplitLocation, TableIdentity, Takeover, Upstream,
};
use crate::{record_enums, record_structs};

record_structs! {
    ReplicationDefinition {
        upstream: Upstream = "upstream",
        identity: TableIdentity = "lineage",
        reader: u64 = "reader",
        takeover: Option<Takeover> = "takeover",
        stays_read_only: bool = "stays_read_only",
    }

    RemoteServer {
        url: String = "url",
        user: Option<String> = "user",
        password: Option<Password> = "password",
    }

    TableIdentity {
        catalog: u64 = "catalog",
        table: TableId = "table",
    }

    Takeover {
        name: String = "name",
        replaces: Option<TableId> = "replaces",
    }

    ReplicationCursor {
        sequence: u64 = "sequence",
        applied: Option<AppliedDelta> = "shown",
        staging: Option<SnapshotDelta> = "staging",
        fresh_copies: u64 = "fresh_copies",
        fresh_copy_cause: Option<String> = "fresh_copy_cause",
    }

    AppliedDelta {
        position: Position = "position",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        mark: Option<CommitMark> = "mark",
        cut_offs: CutOffs = "cut_offs",
        keys: u64 = "keys",
        sources: Vec<ExportedSource> = "sources",
        revision: u64 = "revision",
        asked_at: Micros = "asked_at",
        is_last: bool = "is_last",
        #[serde(default, skip_serializing_if = "is_default")]
        has_row_ids: bool = "has_row_ids",
    }
    SnapshotDelta {
        after: Position = "after",
        position: Position = "position",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        mark: Option<CommitMark> = "mark",
        cause: Option<String> = "cause",
        schema: Arc<Schema> = "schema",
        lifted: Option<Micros> = "lifted",
        cut_offs: CutOffs = "cut_offs",
        keys: u64 = "keys",
        sources: Vec<ExportedSource> = "sources",
        files: Vec<ExportedFiles> = "files",
        splits: Vec<DeltaSplit> = "splits",
        asked_at: Micros = "asked_at",
        is_last: bool = "is_last",
        #[serde(default, skip_serializing_if = "is_default")]
        keeps_row_ids: bool = "keeps_row_ids",
    }
    DeltaSplit {
        rows: u64 = "rows",
        bytes: u64 = "bytes",
        place: SplitLocation = "place",
    }

    ExportedSource {
        name: String = "name",
        definition: SourceDefinition = "definition",
        cursor: SourceCursor = "cursor",
        list: String = "list",
    }

    ExportedFiles {
        list: String = "list",
        length: u64 = "length",
        paths: BTreeSet<String> = "paths",
    }
}

record_enums! {
    Upstream {
        Table { server: RemoteServer = "server", table: String = "table" } = "table",
        Backup {
            url: String = "url",
            #[serde(default, skip_serializing_if = "Option::is_none")]
            number: Option<u64> = "number",
        } = "backup",
    }

    ReplicationState {
        Running = "running",
        Paused = "paused",
        Failed(cause: String) = "failed",
        Promoted = "promoted",
    }

    SplitLocation {
        Lease { node: String = "node", pin: u64 = "pin", index: u32 = "index" } = "offer",
        File { name: String = "name", size: u64 = "size", checksum: u64 = "checksum" } = "file",
    }
}
