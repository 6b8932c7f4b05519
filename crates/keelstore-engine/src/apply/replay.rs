//! Rebuilds a table as it once was, from old checkpoints and the log after them. It publishes nothing.

use std::sync::Arc;

use keelstore_catalog::{HistoryBase, LogEnd, LogEntry, Sharding, TableState};
use keelstore_core::{Error, Position, Result};
use keelstore_storage::checkpoint::{self, CheckpointJob};

use super::replica::Replica;
use super::{Applier, ApplierHandle, TableSnapshot};
use crate::runtime::MemoryUse;
use crate::wal::QueuedEntry;

/// The part of the memory budget that a replay's rows may take. It writes the rest to segments of its own.
const MEMORY_SHARE: u64 = 8;

pub(crate) struct Replay(Applier);

impl Replay {
    pub async fn new(handle: &Arc<ApplierHandle>, base: &HistoryBase) -> Result<Self> {
        let state = TableState {
            head: LogEnd::default(),
            epoch: 0,
            first_schema: base.checkpoints[0].schema.clone(),
            sharding: Sharding { serving: base.shards, ..Sharding::new(base.shards.count) },
            checkpoints: base.checkpoints.clone(),
        };
        let applier = Applier::load(handle, &state, &base.shards.ids().collect()).await?;
        Ok(Self(Applier { is_serving: false, ..applier }))
    }

    pub fn position(&self) -> Position {
        self.0.applied.position
    }

    /// Applies the entries that follow [`Self::position`].
    pub async fn apply(&mut self, entries: Vec<LogEntry>) -> Result<()> {
        let (applier, last) = (&mut self.0, entries.last().map(|it| it.position));
        applier.head = last.unwrap_or(applier.applied.position);
        applier
            .queue
            .extend(entries.into_iter().map(|logged| QueuedEntry { logged, batches: None }));
        while self.position() < self.0.head {
            self.0.apply_next(self.0.head).await?;
            if self.0.is_stalled {
                return Err(Error::unavailable("the store does not answer"));
            }
            self.0.shed_indexes().await?;
            while self.memory_bytes() > self.0.table.node.memory.limit() / MEMORY_SHARE
                && self.flush_largest().await?
            {}
        }
        Ok(())
    }

    fn memory_bytes(&self) -> u64 {
        self.0.replicas.iter().map(Replica::memory_bytes).sum()
    }

    /// Returns false if no shard has anything to flush.
    async fn flush_largest(&mut self) -> Result<bool> {
        let unflushed = self.0.replicas.iter_mut().enumerate().filter(|(_, it)| !it.is_flushed());
        let Some((index, replica)) = unflushed.max_by_key(|(_, it)| it.memory_bytes()) else {
            return Ok(false);
        };
        let job = CheckpointJob {
            snapshot: replica.shard.snapshot(),
            end: replica.end,
            previous: replica.checkpoint.clone(),
            published: replica.published.clone(),
            rollups: replica.rollups.stored.clone(),
            rejects: Vec::new(),
            compact: false,
        };
        let written = checkpoint::write_private(&self.0.table.storage, job).await?;
        let adopt = async |mut replica: Replica| {
            replica.adopt(written).await?;
            replica.account();
            Ok((replica, true))
        };
        self.0.in_pool(index, adopt).await
    }

    pub fn finish(mut self) -> TableSnapshot {
        let mut memory = self.0.table.node.memory.reservation(MemoryUse::Queries);
        memory.resize(self.memory_bytes());
        let shards = Vec::from_iter(self.0.replicas.iter_mut().map(Replica::read));
        let (position, schema) = (self.position(), shards[0].snapshot.schema.clone());
        TableSnapshot {
            position,
            schema,
            shards,
            found: Vec::new(),
            overlay_memory: Some(Arc::new(memory)),
        }
    }
}
