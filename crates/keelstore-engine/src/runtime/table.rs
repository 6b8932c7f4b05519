//! What all the tasks of one table share on this node, whatever the table's name and columns.

mod admission;
mod health;
mod metrics;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use keelstore_catalog::{ReplicaProgress, ShardSet, Sharding, TableIdentity, TableRecord};
use keelstore_core::{Error, ErrorKind, Position, Result, TableId};
use keelstore_storage::TableStorage;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use health::Health;
pub(crate) use metrics::ReplicaMetrics;
pub use metrics::{TableCounters, TableMetrics};

use super::node::NodeContext;
use admission::Admission;
use health::HealthCell;

pub(crate) struct TableContext {
    pub id: TableId,
    /// It follows the definitions.
    sharding: Mutex<Sharding>,

    /// So does this, since a table can get a key later.
    pub is_keyed: AtomicBool,
    sharding_changed: Notify,
    pub node: Arc<NodeContext>,
    pub storage: TableStorage,
    pub admission: Admission,
    pub health: HealthCell,
    /// The progress of this node's replicas. The applier writes it, and heartbeats carry it.
    pub progress: Mutex<ReplicaProgress>,
    pub counters: Mutex<TableCounters>,
    pub replica_metrics: Mutex<Vec<ReplicaMetrics>>,
}

impl TableContext {
    pub fn new(node: Arc<NodeContext>, record: &TableRecord, storage: TableStorage) -> Self {
        Self {
            id: record.id,
            sharding: Mutex::new(record.sharding),
            sharding_changed: Notify::new(),
            is_keyed: record.schema.is_keyed().into(),

            node,
            storage,
            admission: Admission::default(),
            health: HealthCell::default(),
            progress: Mutex::default(),
            counters: Mutex::default(),
            replica_metrics: Mutex::default(),
        }
    }

    pub fn sharding(&self) -> Sharding {
        *self.sharding.lock()
    }

    /// Returns once the sharding is another than `was`.
    pub async fn sharding_leaves(&self, was: Sharding) {
        let mut changed = self.sharding_changed.notified();
        while self.sharding() == was {
            changed.await;
            changed = self.sharding_changed.notified();
        }
    }

    pub fn set_sharding(&self, next: Sharding) {
        if std::mem::replace(&mut *self.sharding.lock(), next) != next {
            self.sharding_changed.notify_waiters();
        }
    }

    /// The shards that reads use, and that writes are split for.
    pub fn shards(&self) -> ShardSet {
        self.sharding().serving
    }

    /// The latest name that this node knows, for messages.
    pub fn name(&self) -> String {
        self.storage.name()
    }

    /// Whether every shard is known to be served, so that a read would not have to wait.
    pub fn is_readable(&self) -> bool {
        self.is_capacity_known()
            && (self.node.cluster.is_some() || self.health.get() == Health::Serving)
    }

    pub fn identity(&self) -> TableIdentity {
        TableIdentity { catalog: self.node.world.catalog.identity(), table: self.id }
    }

    /// The error for a table whose tasks have ended. Callers look the name up again, since another
    /// table may have it by now.
    pub fn closed(&self) -> Error {
        let cause = format!("table {:?} was dropped, or the server is stopping", self.name());
        Error::new(ErrorKind::Outdated, cause)
    }

    /// Turns the catalog's NotFound into a "table was dropped" error, which callers retry by name.
    pub fn explain(&self, error: Error) -> Error {
        if error.kind == ErrorKind::NotFound { self.closed() } else { error }
    }

    /// The end of the log, which includes every write that was acknowledged before this call.
    pub async fn head(&self) -> Result<Position> {
        self.node.world.catalog.head(self.id).await.map_err(|error| self.explain(error))
    }
}
