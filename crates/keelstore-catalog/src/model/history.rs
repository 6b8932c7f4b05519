//! What a table keeps so that its past can be read: old checkpoints, and the log after them.
//!
//! A history is a sequence of numbered **pieces**. New ones are added at its end, and old ones are removed from its
//! start. The last piece is never removed, so no number is used twice.

use std::sync::Arc;

use keelstore_core::{Micros, Position, Schema, ShardId, TableId};

use super::checkpoint::Checkpoint;
use super::files::FileName;
use super::log::LogEnd;
use super::sharding::ShardSet;

#[derive(Clone, Debug, PartialEq)]
pub enum HistoryPiece {
    Base(HistoryBase),
    Log(ArchivedLog),
    /// Nothing before this time can be read, for this reason.
    End {
        at: Micros,
        cause: String,
    },
}

/// A checkpoint of each shard, from which the log can be replayed. They need not be at one position.
#[derive(Clone, Debug, PartialEq)]
pub struct HistoryBase {
    /// The first time that can be read from it.
    pub since: Micros,
    pub shards: ShardSet,
    pub checkpoints: Vec<Checkpoint>,
}

/// Whole commits that have moved from the catalog's log to a file.
#[derive(Clone, Debug, PartialEq)]
pub struct ArchivedLog {
    /// The position before its first entry.
    pub after: Position,
    pub end: LogEnd,
    pub file: FileName,
    /// The files of the entries that have one.
    pub payloads: Vec<FileName>,
    /// The size of all these files.
    pub bytes: u64,
    /// The schema at its end, if it has altered the table.
    pub schema: Option<Arc<Schema>>,
}

impl HistoryBase {
    /// The log must be replayed from here.
    pub fn first_position(&self) -> Position {
        self.checkpoints.iter().map(|it| it.end.position).min().unwrap_or_default()
    }

    /// No position before this one can be read from it.
    pub fn last_position(&self) -> Position {
        self.checkpoints.iter().map(|it| it.end.position).max().unwrap_or_default()
    }
}

impl HistoryPiece {
    pub fn files(&self) -> Vec<FileName> {
        match self {
            Self::Base(base) => base.checkpoints.iter().flat_map(Checkpoint::files).collect(),
            Self::Log(log) => [&[log.file][..], &log.payloads].concat(),
            Self::End { .. } => Vec::new(),
        }
    }
}

/// Which of a history's pieces to read.
#[derive(Clone, Copy, Debug)]
pub enum HistoryFilter {
    Bases,
    /// Those with higher numbers than this. Numbers start at 1.
    After(u64),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HistoryPage {
    /// The number of the history's oldest piece, or 0 if it has none.
    pub first: u64,
    pub pieces: Vec<(u64, HistoryPiece)>,
}

/// One transaction on a history. If a condition does not hold, it fails with a conflict.
#[derive(Clone, Debug)]
pub struct HistoryChange {
    pub table: TableId,
    /// The number that the last piece must still have, or 0 if there must be none.
    pub last: Option<u64>,
    /// The sequence numbers that some checkpoints must still have. Until a base is stored, only they keep its files.
    pub unchanged: Vec<(ShardId, u64)>,
    pub add: Option<HistoryPiece>,
    pub remove_before: u64,
    /// The log is removed up to here, as far as every shard's checkpoint covers it.
    pub trim_through: Position,
}

impl HistoryChange {
    /// The file that the catalog does not know yet. It must be from a recent epoch.
    pub(crate) fn new_file(&self) -> Option<FileName> {
        if let Some(HistoryPiece::Log(log)) = &self.add { Some(log.file) } else { None }
    }

    pub(crate) fn adds_a_base(&self) -> bool {
        matches!(self.add, Some(HistoryPiece::Base(_)))
    }
}
