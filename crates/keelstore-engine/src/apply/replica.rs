//! A replica: a shard, with the applier's record of its checkpoint and of the log applied since.

use std::sync::Arc;

use keelstore_catalog::{Checkpoint, LogEnd, RejectRecord};
use keelstore_core::{
    Chunk, CommittedBatch, CutOffs, MappedFile, Micros, Part, Position, Result, Schema, Shard,
    ShardId, mapped_files,
};
use keelstore_formats::event_as_json;
use keelstore_storage::checkpoint::{self, PublishedCheckpoint};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::commands::{CheckpointWaiter, ShardSnapshot};
use crate::runtime::{MemoryUse, ReplicaMetrics, Reservation, TableContext};

/// One entry, as one shard sees it.
pub(super) struct Step {
    pub end: LogEnd,
    pub log_bytes: u64,
    /// Whether the commit has recorded the events that fail in the merge.
    pub has_recorded_rejects: bool,
    pub effect: Effect,
}

pub(super) enum Effect {
    Events(CommittedBatch),
    Truncate,
    Expire {
        before: Micros,
    },
    Retain {
        from: Micros,
    },
    Alter(Arc<Schema>),
    Put(Vec<Chunk>),
    SetCutOffs(CutOffs),
    /// The entry has events or rows, but none for this shard.
    Nothing,
}

/// The log that a shard has applied and no checkpoint covers.
#[derive(Clone, Copy, Default)]
pub(super) struct Unflushed {
    pub log_bytes: u64,
    /// When the first and the last of these entries were applied.
    pub since: Option<Instant>,
    pub until: Option<Instant>,
    /// Whether these entries include a TRUNCATE. Users truncate to free space, and only a
    /// checkpoint frees it.
    pub has_truncate: bool,
}

pub(super) struct Replica {
    table: Arc<TableContext>,
    pub shard: Shard,
    /// The last entry that the shard has applied.
    pub end: LogEnd,
    pub checkpoint: Arc<Checkpoint>,
    /// The checkpoint's segments, with the checkpoint's bitmaps of live rows.
    pub published: Arc<[Part]>,
    /// The cached files that `published` is mapped from.
    files: Vec<Arc<dyn MappedFile>>,
    pub unflushed: Unflushed,
    /// The rejects that no checkpoint has committed yet. Only events that were committed in format 1,
    /// and so were not checked, become rejects here.
    pub rejects: Vec<(Position, RejectRecord)>,
    /// Callers that wait for the next checkpoint to start.
    pub wanted: Vec<CheckpointWaiter>,
    pub running: Option<RunningCheckpoint>,
    pub retry_at: Option<Instant>,
    /// Whether the last checkpoint failed, and a warning has already been logged.
    pub is_failing: bool,
    rows_memory: Reservation,
    index_memory: Reservation,
}

/// A running checkpoint, and the state that it took over from the replica.
pub(super) struct RunningCheckpoint {
    pub task: AbortHandle,
    pub waiters: Vec<CheckpointWaiter>,
    pub unflushed: Unflushed,
    /// The memory of the rows being written. The checkpoint keeps them all, even those that are
    /// replaced or deleted meanwhile.
    pub memory_bytes: u64,
}

impl Replica {
    pub async fn load(table: Arc<TableContext>, checkpoint: Checkpoint) -> Result<Self> {
        let parts = checkpoint::load(&table.storage, &checkpoint).await?;
        let (published, schema, state) =
            (parts.clone().into(), checkpoint.schema.clone(), checkpoint.state);
        let files = mapped_files(&parts);
        let shard =
            table.node.world.pool.run(move || Ok(Shard::load(schema, state, parts))).await?;
        let mut replica = Self {
            shard,
            end: checkpoint.end,
            checkpoint: Arc::new(checkpoint),
            published,
            files,
            unflushed: Unflushed::default(),
            rejects: Vec::new(),
            wanted: Vec::new(),
            running: None,
            retry_at: None,
            is_failing: false,
            rows_memory: table.node.memory.reservation(MemoryUse::Rows),
            index_memory: table.node.memory.reservation(MemoryUse::Index),
            table,
        };
        replica.account();
        Ok(replica)
    }

    pub fn id(&self) -> ShardId {
        self.checkpoint.shard
    }

    /// The bytes of memory that a flush would free.
    pub fn memory_bytes(&self) -> u64 {
        let rejects = self.rejects.iter().map(|(_, reject)| reject.record.len() as u64 + 256);
        self.shard.memory_bytes() + rejects.sum::<u64>()
    }

    pub fn account(&mut self) {
        let being_written = self.running.as_ref().map_or(0, |running| running.memory_bytes);
        self.rows_memory.resize(self.memory_bytes().max(being_written));
        self.index_memory.resize(self.shard.index_bytes());
    }

    pub fn metrics(&self) -> ReplicaMetrics {
        let earlier = self.running.as_ref().and_then(|running| running.unflushed.since);
        let (since, checkpoint) = (earlier.or(self.unflushed.since), self.checkpoint.clone());
        ReplicaMetrics { memory_bytes: self.rows_memory.bytes(), since, checkpoint }
    }

    pub fn is_flushed(&self) -> bool {
        self.end == self.checkpoint.end
    }

    /// Whether time alone, or another table's use of memory, can make work due.
    pub fn may_become_due(&self) -> bool {
        !self.is_flushed() || self.retry_at.is_some() || self.shard.oldest_delete().is_some()
    }

    pub fn read(&mut self, check_index: bool) -> ShardSnapshot {
        ShardSnapshot {
            snapshot: self.shard.snapshot(),
            checkpoint: self.checkpoint.clone(),
            published: self.published.clone(),
            memory_bytes: self.shard.memory_bytes(),
            index_bytes: self.shard.index_bytes(),
            index_is_unsound: check_index && !self.shard.index_is_sound(),
        }
    }

    /// Applies consecutive entries. Neighbouring events merge as one batch.
    pub fn apply(&mut self, steps: Vec<Step>, now: Instant) -> Result<()> {
        let (mut batch, mut recorded) = (Vec::new(), Vec::new());
        // Check before and after, since damaged rows must be neither read nor copied.
        let reads_rows = steps.iter().any(|step| !matches!(step.effect, Effect::Nothing));
        if reads_rows {
            self.check_files()?;
        }
        for Step { end, log_bytes, has_recorded_rejects, effect } in steps {
            recorded.extend(has_recorded_rejects.then_some(end.position));
            assert_eq!(end.position, self.end.position.next());
            if !matches!(effect, Effect::Events(_) | Effect::Nothing) {
                self.apply_batch(std::mem::take(&mut batch), &recorded)?;
            }
            match effect {
                Effect::Events(stamped) => batch.push(stamped),
                Effect::Truncate => {
                    self.shard.truncate(end.position);
                    self.unflushed.has_truncate = true;
                }
                Effect::Expire { before } => self.shard.expire(end.position, before),
                Effect::Retain { from } => self.shard.retain(end.position, from),
                Effect::Alter(schema) => self.shard.alter(end.position, schema),
                Effect::Put(chunks) => self.shard.put(end.position, chunks)?,
                Effect::SetCutOffs(cut_offs) => self.shard.follow(end.position, cut_offs),
                Effect::Nothing => {}
            }
            self.end = end;
            self.unflushed.log_bytes += log_bytes;
            self.unflushed.since.get_or_insert(now);
            self.unflushed.until = Some(now);
        }
        self.apply_batch(batch, &recorded)?;
        if reads_rows {
            self.check_files()?;
        }
        self.shard.advance(self.end.position);
        self.account();
        Ok(())
    }

    pub fn check_files(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.check_unchanged())
    }

    fn apply_batch(&mut self, batch: Vec<CommittedBatch>, recorded: &[Position]) -> Result<()> {
        for rejected in
            self.shard.apply(batch)?.into_iter().filter(|it| !recorded.contains(&it.position))
        {
            let reject = RejectRecord {
                origin: format!("position {}", rejected.position),
                at: rejected.committed_at,
                error: rejected.reason.message,
                record: event_as_json(self.shard.schema(), &rejected.event)?,
            };
            self.rejects.push((rejected.position, reject));
        }
        Ok(())
    }

    /// Switches the replica to a published checkpoint, in one step.
    pub fn adopt(&mut self, written: PublishedCheckpoint) {
        let PublishedCheckpoint { checkpoint, kept, added } = written;
        let listed: Vec<_> = checkpoint.segments.iter().map(|segment| segment.id()).collect();
        self.published = kept.into_iter().chain(added.iter().cloned()).collect();
        self.files = mapped_files(&*self.published);
        let rows = self.shard.adopt(checkpoint.state.position, &checkpoint.schema, &listed, added);
        if rows > 0 {
            tracing::debug!(
                table = self.table.name(),
                rows,
                "rows changed while their checkpoint was written"
            );
        }
        self.rejects.retain(|(position, _)| *position > checkpoint.end.position);
        self.checkpoint = Arc::new(checkpoint);
    }

    /// Whether the shard has an unexpired delete that was committed before `time`.
    pub fn has_delete_before(&self, time: Micros) -> bool {
        self.shard.oldest_delete().is_some_and(|oldest| oldest < time)
    }
}
