//! How the rest of the engine talks to a table's applier.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use keelstore_catalog::{ShardSet, ShardingStage, TableHead};
use keelstore_core::{Probe, Result, ShardId};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::barrier::ApplyBarrier;
use super::commands::{ApplyCommand, LocalRows, ReplicaRequest};

use crate::runtime::TableContext;
use crate::wal::Wal;

pub(crate) struct ApplierHandle {
    pub table: Arc<TableContext>,
    /// The applier itself appends the entries that expire tombstones and enforce retention.
    pub wal: Arc<Wal>,
    pub barrier: ApplyBarrier,
    /// This queue needs no bound of its own: admission control bounds the commits, and every other
    /// command has a caller that waits.
    commands: mpsc::UnboundedSender<ApplyCommand>,
    /// The shards that the placement assigns to this node.
    assigned: Mutex<Arc<BTreeSet<ShardId>>>,
    /// The table's head at the last poll of the catalog. An idle applier is not woken while it is
    /// unchanged.
    last_head: Mutex<TableHead>,
    /// When a poll last found that the log had grown.
    written_at: Mutex<Option<Instant>>,
    pub(super) shared_rows: Mutex<Weak<LocalRows>>,
}

impl ApplierHandle {
    pub(super) fn new(wal: Arc<Wal>, commands: mpsc::UnboundedSender<ApplyCommand>) -> Self {
        let table = wal.table.clone();
        let assigned = match table.node.cluster {
            None => table.sharding().placed().flat_map(ShardSet::ids).collect(),
            Some(_) => BTreeSet::new(),
        };
        Self {
            table,
            wal,
            barrier: ApplyBarrier::default(),
            commands,
            assigned: Mutex::new(Arc::new(assigned)),
            last_head: Mutex::default(),
            written_at: Mutex::default(),
            shared_rows: Mutex::default(),
        }
    }

    /// Sends a command to the applier. Fails once the table is dropped or the engine stops.
    pub fn send(&self, command: ApplyCommand) -> Result<()> {
        self.commands.send(command).map_err(|_| self.table.closed())
    }

    pub fn assigned_shards(&self) -> Arc<BTreeSet<ShardId>> {
        self.assigned.lock().clone()
    }

    /// Tells the applier to load these shards, and to drop any others.
    pub fn assign(&self, shards: BTreeSet<ShardId>) {
        let shards = Arc::new(shards);
        if std::mem::replace(&mut *self.assigned.lock(), shards.clone()) != shards {
            let _ = self.send(ApplyCommand::Wake);
        }
    }

    /// Tells the applier of the commits and checkpoints that it would not hear of otherwise: those
    /// of other nodes, and those that landed after their process had died.
    pub async fn observe_head(&self, head: TableHead) -> Result<()> {
        let (last, storage) = (*self.last_head.lock(), &self.table.storage);
        storage.epochs.observe(head.epoch);
        storage.latest.observe_flushed(head.flushed);
        if head.head != last.head {
            *self.written_at.lock() = Some(Instant::now());
            let _ = self.send(ApplyCommand::Head(head.head));
        }
        if head.checkpoints != last.checkpoints && !self.assigned_shards().is_empty() {
            self.refresh_checkpoints().await?;
        }
        *self.last_head.lock() = head;
        Ok(())
    }

    /// Reads the table's checkpoints from the catalog, so that the applier adopts any newer ones.
    pub async fn refresh_checkpoints(&self) -> Result<()> {
        let state = self.table.node.world.catalog.table_state(self.table.id).await?;
        let mut followed = BTreeSet::clone(&self.assigned_shards());
        if let ShardingStage::Frozen(frozen) = state.sharding.stage {
            followed.extend(frozen.ids());
        }
        self.table.storage.latest.observe(state.checkpoints, &followed);
        let _ = self.send(ApplyCommand::Head(state.head.position));
        Ok(())
    }

    pub fn written_at(&self) -> Option<Instant> {
        *self.written_at.lock()
    }

    /// Returns an empty probe if the shard's replica is gone, which only makes its user slower.
    pub async fn probe(&self, shard: ShardId, hashes: Arc<[u64]>) -> Probe {
        let (reply, answer) = oneshot::channel();
        if hashes.is_empty() || self.send(ApplyCommand::Probe { shard, hashes, reply }).is_err() {
            return Probe::default();
        }
        answer.await.unwrap_or_default()
    }

    /// Sends a request to the applier, and waits for the reply. `command` wraps the request in a
    /// command.
    pub async fn request<T>(
        &self,
        request: impl Fn(oneshot::Sender<Result<T>>) -> ReplicaRequest,
        command: impl Fn(ReplicaRequest) -> ApplyCommand,
    ) -> Result<T> {
        loop {
            let (reply, answer) = oneshot::channel();
            self.send(command(request(reply)))?;
            // An applier that fails drops its pending requests. It answers later ones with the
            // error, so the loop sends the request again.
            if let Ok(answer) = answer.await {
                return answer;
            }
        }
    }
}
