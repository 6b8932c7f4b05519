//! The stored forms of mirrors, and of their progress.

use std::collections::BTreeMap;

use keelstore_core::{ColumnType, Micros, Modifier, SourceId};

use crate::model::{
    CopiedPart, Fallback, Lsn, MirrorCursor, MirrorDefinition, MirrorRecord, MirrorState,
    MirroredTable, NamePattern, Password, Stage, TransactionMark, UpstreamColumn, UpstreamPart,
    UpstreamTable, Visibility,
};
use crate::{record_enums, record_structs};

record_structs! {
    MirrorRecord {
        id: SourceId = "id",
        name: String = "name" since V2 as "a mirror",
        definition: MirrorDefinition = "definition",
        state: MirrorState = "state",
        generation: u64 = "generation",
        resync: u64 = "resync",
        table_resyncs: BTreeMap<String, u64> = "table_resyncs",
    }
    MirrorDefinition {
        url: String = "url",
        password: Option<Password> = "password",
        tables: Vec<NamePattern> = "tables",
        exclude_tables: Vec<NamePattern> = "exclude_tables",
        exclude_columns: Vec<NamePattern> = "exclude_columns",
        publication: Option<String> = "publication",
        slot: String = "slot",
        clamps_infinity: bool = "clamps_infinity",
        shards: Option<u32> = "shards",
        replicas: Option<u32> = "replicas",
    }
    MirrorCursor {
        sequence: u64 = "sequence",
        generation: u64 = "generation",
        position: Option<Lsn> = "position",
        last: Option<TransactionMark> = "last",
        server: Option<(u64, u32)> = "server",
        current_at: Option<Micros> = "current_at",
    }
    TransactionMark {
        commit: Lsn = "commit",
        id: u32 = "id",
        time: Micros = "time",
    }
    MirroredTable {
        name: String = "name",
        stage: Stage = "stage",
        upstream: UpstreamTable = "upstream",
        fallbacks: BTreeMap<u32, Fallback> = "fallbacks",
        resyncs: u64 = "resyncs",
        resync_cause: Option<String> = "resync_cause",
    }
    Fallback {
        table: u32 = "table",
        usual: ColumnType = "usual",
        ty: ColumnType = "type",
    }
    CopiedPart {
        seen: Visibility = "seen",
        blocks: u32 = "blocks",
    }
    Visibility {
        next: u32 = "next",
        running: Vec<u32> = "running",
    }
    UpstreamTable {
        oid: u32 = "oid",
        columns: Vec<UpstreamColumn> = "columns",
        omitted: Vec<String> = "omitted",
        columns_ever: u32 = "columns_ever",
        key: Vec<u32> = "key",
        coverage: String = "coverage",
        parts: BTreeMap<u32, UpstreamPart> = "parts",
        problem: Option<String> = "problem",
    }
    UpstreamColumn {
        number: u32 = "number",
        name: String = "name",
        ty: ColumnType = "type",
        modifier: Option<Modifier> = "modifier",
        version: u32 = "version",
        meaning: Vec<String> = "meaning",
    }
    UpstreamPart {
        file: u32 = "file",
        toast: Option<u32> = "toast",
        may_be_unlogged: bool = "may_be_unlogged",
        order: Vec<u32> = "order",
        attachment: String = "attachment",
        earlier: BTreeMap<String, String> = "earlier",
    }
}

record_enums! {
    MirrorState {
        Running = "running",
        Paused = "paused",
        Failed(cause: String) = "failed",
    }
    Stage {
        Copying { from: Lsn = "from", done: Option<CopiedPart> = "done" } = "copying",
        CatchingUp {
            from: Lsn = "from",
            until: Lsn = "until",
            seen: Visibility = "seen",
            was_resumed: bool = "was_resumed",
        } = "catching_up",
        Following = "following",
        Stopped { cause: String = "cause", is_upstream: bool = "is_upstream" } = "stopped",
    }
}
