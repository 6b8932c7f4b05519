//! The stored forms of a history's pieces.

use std::sync::Arc;

use keelstore_core::{Micros, Position, Schema};

use crate::model::{
    ArchivedLog, Checkpoint, FileName, HistoryBase, HistoryPiece, LogEnd, ShardSet,
};
use crate::{record_enums, record_structs};

record_structs! {
    HistoryBase {
        since: Micros = "since",
        shards: ShardSet = "shards",
        checkpoints: Vec<Checkpoint> = "checkpoints",
    }
    ArchivedLog {
        after: Position = "after",
        end: LogEnd = "end",
        file: FileName = "file",
        payloads: Vec<FileName> = "payloads",
        bytes: u64 = "bytes",
        schema: Option<Arc<Schema>> = "schema",
    }
}

record_enums! {
    HistoryPiece {
        Base(base: HistoryBase) = "base",
        Log(log: ArchivedLog) = "log",
        End { at: Micros = "at", cause: String = "cause" } = "end",
    }
}
