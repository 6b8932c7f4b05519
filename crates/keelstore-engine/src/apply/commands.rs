//! The commands and requests that a table's applier receives, and its replies.

use std::sync::Arc;

use keelstore_catalog::Checkpoint;
use keelstore_core::{
    Error, Hits, IndexedParts, Keys, Part, Position, Probe, Result, Schema, ShardId, Snapshot,
};
use tokio::sync::{mpsc, oneshot};

use super::rollups::SnapshotRollups;
use crate::runtime::Reservation;
use crate::wal::{CommitNotice, ReadPoint};

/// A message to the applier. Every position in a command ends a commit.
pub(crate) enum ApplyCommand {
    Committed(CommitNotice),
    /// The log has reached this position, perhaps through another process.
    Head(Position),
    /// A request to answer once this position has been applied.
    Request(Position, ReplicaRequest),
    /// A request to answer at exactly this position. It replaces the pin's pause on the
    /// [`ApplyBarrier`](super::barrier::ApplyBarrier).
    Pin {
        pin: u64,
        position: Position,
        request: ReplicaRequest,
    },
    /// Asks a shard's key index about these hashes at once, at whatever position it is.
    Probe {
        shard: ShardId,
        hashes: Arc<[u64]>,
        reply: oneshot::Sender<Probe>,
    },
    /// A pause has ended, or the placement has changed.
    Wake,
    /// The replicas are damaged, and must be loaded again.
    Reload(Error),
}

pub(super) type Inbox = mpsc::UnboundedReceiver<ApplyCommand>;

pub(crate) enum ReplicaRequest {
    Read {
        shards: Vec<ShardId>,
        keys: Option<Keys>,
        check_index: bool,
        reply: oneshot::Sender<Result<TableSnapshot>>,
    },
    Local {
        keys: Option<Keys>,
        reply: oneshot::Sender<Result<Option<Arc<LocalRows>>>>,
    },
    Checkpoint {
        shard: ShardId,
        waiter: CheckpointWaiter,
    },
}

/// A caller that waits for a shard's next checkpoint.
pub(crate) struct CheckpointWaiter {
    pub compact: bool,
    pub reply: oneshot::Sender<Result<()>>,
}

impl ReplicaRequest {
    pub(super) fn fail(self, error: &Error) {
        match self {
            Self::Read { reply, .. } => drop(reply.send(Err(error.clone()))),
            Self::Local { reply, .. } => drop(reply.send(Err(error.clone()))),
            Self::Checkpoint { waiter, .. } => drop(waiter.reply.send(Err(error.clone()))),
        }
    }
}

/// The rows that a small query reads.
pub struct LocalRows {
    pub(crate) point: ReadPoint,
    pub schema: Arc<Schema>,
    pub rows: IndexedParts,
    /// Set if keys were looked up. The parts' other rows are then no part of the table.
    pub found: Option<Hits>,
    /// It is empty if keys were looked up, or if the table has no rollup.
    pub(crate) shards: Vec<ShardSnapshot>,
}

/// Some of a table's shards at one position.
#[derive(Clone, Debug)]
pub struct TableSnapshot {
    pub position: Position,
    pub schema: Arc<Schema>,
    pub shards: Vec<ShardSnapshot>,
    /// The rows of the keys that were asked for.
    pub found: Vec<Part>,
    /// The memory of the rows that a transaction's own writes have added.
    pub overlay_memory: Option<Arc<Reservation>>,
}

#[derive(Clone, Debug)]
pub struct ShardSnapshot {
    pub snapshot: Snapshot,
    pub checkpoint: Arc<Checkpoint>,
    pub memory_bytes: u64,
    pub index_bytes: u64,
    /// The checkpoint's segments, with its own bitmaps.
    pub(crate) published: Arc<[Part]>,
    pub(crate) rollups: SnapshotRollups,
    /// Whether the key index failed its check. False unless the read asked for `check_index`.
    pub(crate) index_is_unsound: bool,
    /// Set if looking the read's keys up would have made the applier wait. The reader must then do it.
    pub(crate) unfinished_look_up: Option<Arc<Probe>>,
}

impl TableSnapshot {
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.shards.iter().flat_map(|shard| shard.snapshot.parts.iter())
    }
}
