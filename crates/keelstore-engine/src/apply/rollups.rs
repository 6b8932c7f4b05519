//! A replica's rollups: those of its checkpoint, each with a **tail** in memory for what has changed since.
//!
//! Writes do nothing for a tail. A reader brings it up to its own snapshot, and leaves it for the next reader. So
//! each change is summed once, however many readers there are. A new checkpoint starts with no tails.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{Error, Position, Run, Snapshot};
use keelstore_storage::checkpoint::StoredRollups;
use parking_lot::Mutex;

use crate::runtime::Reservation;

/// Why a rollup cannot be read at some snapshot. The reader must then scan the rows.
#[derive(Clone, Debug)]
pub enum NotReady {
    Building,
    /// The view's query fails for some row.
    Failed(Error),
    /// The tails have all the memory that they may have. The next checkpoint ends that.
    TooFarBehind,
}

pub(crate) type Readiness<T> = std::result::Result<T, NotReady>;

/// The runs whose sum is a rollup.
pub type Rollup = Arc<[Arc<Run>]>;

#[derive(Debug)]
pub(crate) struct Tail {
    pub(super) snapshot: Snapshot,
    /// The checkpoint's runs, and those in memory.
    pub(super) runs: Rollup,
    /// The size of the snapshot's chunks in memory, and that of the chunks that the shard had dropped by then.
    pub(super) held_bytes: u64,
    pub(super) dropped_bytes: u64,
    pub(super) _memory: Reservation,
}

#[derive(Debug, Default)]
pub(super) struct Known {
    pub(super) tail: Option<Arc<Tail>>,
    /// The last position at which the rollup was not ready.
    pub(super) refusal: Option<(Position, NotReady)>,
}

#[derive(Debug, Default)]
pub(crate) struct ReplicaRollups {
    pub stored: StoredRollups,
    pub(super) known: Mutex<BTreeMap<u64, Known>>,
    /// Held by the reader that extends a tail.
    pub(super) turn: tokio::sync::Mutex<()>,
}

/// A replica's rollups, as one snapshot of it sees them.
#[derive(Clone, Debug)]
pub(crate) struct SnapshotRollups {
    pub replica: Arc<ReplicaRollups>,
    pub dropped_bytes: u64,
    /// Whether the snapshot has writes that are not committed.
    pub is_private: bool,
    /// The rollups that have been brought up to the snapshot.
    pub ready: Arc<Mutex<BTreeMap<u64, Arc<Tail>>>>,
}

impl ReplicaRollups {
    pub fn new(stored: StoredRollups) -> Arc<Self> {
        Arc::new(Self { stored, ..Self::default() })
    }

    /// An upper bound on the size of the chunks that only the tails keep in memory.
    pub fn kept_bytes(&self, dropped_bytes: u64) -> u64 {
        let known = self.known.lock();
        let tails = known.values().filter_map(|it| it.tail.as_ref());
        tails.map(|tail| tail.held_bytes.min(dropped_bytes - tail.dropped_bytes)).sum()
    }
}
