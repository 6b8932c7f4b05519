//! What one node asks of another, and the answers.

use std::collections::BTreeMap;

use bytes::Bytes;
use keelstore_core::{ColumnType, Error, Position, Result, ShardId, ShardState, TableId, Value};
use serde::{Deserialize, Serialize};

use crate::round::Offered;
use crate::{Contents, FileName, StatementStatus};

/// Some keys: for each of the key's columns, its type and a value for each key.
pub type KeyColumns = Vec<(ColumnType, Vec<Value<'static>>)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ask {
    /// Whom it is for. Another node may have taken that one's address.
    pub(crate) node: String,
    pub(crate) about: About,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum About {
    Table {
        table: TableId,
        /// Of the definitions that the asker knows.
        revision: u64,
        pin: u64,
        question: Question,
    },
    Node(NodeQuestion),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NodeQuestion {
    Statements,
    Cancel(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Question {
    /// Stop the fold, no earlier than at `head`, and say where.
    Hold {
        shards: Vec<ShardId>,
        head: Position,
    },
    /// Pin these shards at this position; unless `is_exact`, at any from it on.
    Read {
        shards: Vec<ShardId>,
        position: Position,
        is_exact: bool,
        keys: Option<KeyColumns>,
        check_index: bool,
        counts: bool,
    },
    Describe,
    Check,
    Release,
    Checkpoint {
        shards: Vec<ShardId>,
        head: Position,
        compact: bool,
    },
    /// Keep the pin's rows that changed after a position for a reader, in the place of any others
    /// that are kept for it.
    Offer {
        reader: u64,
        after: Position,
        split_bytes: u64,
    },
    Split {
        reader: u64,
        index: u32,
    },
    Withdraw {
        reader: u64,
    },
    /// Let go of all that is older than this position, and than these checkpoints of the shards.
    Outgrow {
        head: Position,
        sequences: BTreeMap<ShardId, u64>,
    },
    /// Delete the cached copies of the segments that the catalog can never name again.
    EraseCache,
    /// Throw the table's replicas away, and load them again.
    Rebuild {
        cause: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Held(Position),
    Read(Taken),
    Described(Vec<ShardStatus>),
    /// For each shard of the pin.
    Checked(Vec<Contents>),
    Offered(Offered),
    Statements(Vec<StatementStatus>),
    /// A split's. These bytes travel as they are, and not as JSON.
    #[serde(skip)]
    Rows(Bytes),
    /// Also the answer for a split that is no longer kept.
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Taken {
    /// That of the shard with the highest horizon.
    pub(super) state: ShardState,
    pub(super) revision: u64,
    pub(super) rows: Option<u64>,
    pub(super) found: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardStatus {
    pub shard: ShardId,
    pub horizon: Position,
    pub rows: u64,
    pub truncated_at: Position,
    pub events: u64,
    pub dropped_events: u64,
    pub memory_bytes: u64,
    pub index_bytes: u64,
    pub segments: Vec<SegmentStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SegmentStatus {
    pub file: FileName,
    pub rows: u64,
    pub live_rows: u64,
    pub bytes: u64,
}

impl Answer {
    fn unexpected<T>(self) -> Result<T> {
        Err(Error::bug(format!("a node answered another question: {self:?}")))
    }

    pub(super) fn held(self) -> Result<Position> {
        if let Self::Held(position) = self { Ok(position) } else { self.unexpected() }
    }

    pub(super) fn read(self) -> Result<Taken> {
        if let Self::Read(taken) = self { Ok(taken) } else { self.unexpected() }
    }

    pub(crate) fn offered(self) -> Result<Offered> {
        if let Self::Offered(offered) = self { Ok(offered) } else { self.unexpected() }
    }

    pub(super) fn described(self) -> Result<Vec<ShardStatus>> {
        if let Self::Described(shards) = self { Ok(shards) } else { self.unexpected() }
    }

    pub(super) fn checked(self) -> Result<Vec<Contents>> {
        if let Self::Checked(contents) = self { Ok(contents) } else { self.unexpected() }
    }
}
