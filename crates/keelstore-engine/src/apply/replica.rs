//! A replica: a shard, with the applier's record of its checkpoint and of the log applied since.

use std::sync::Arc;

use keelstore_catalog::{Checkpoint, LogEnd, RejectRecord};
use keelstore_core::{
    CommittedBatch, CutOffs, HashRange, Micros, Part, Position, Result, Schema, Shard, ShardId,
    Snapshot,
};
use keelstore_formats::event_as_json;
use keelstore_storage::checkpoint::{self, PublishedCheckpoint, StoredRollups};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::commands::{CheckpointWaiter, ShardSnapshot};
use super::rollups::{ReplicaRollups, SnapshotRollups};
use crate::runtime::{IndexReservation, MemoryUse, ReplicaMetrics, Reservation, TableContext};
use crate::wal::{OwnBatch, ShardBatches};

/// One entry, as one shard sees it.
pub(super) struct Step {
    pub end: LogEnd,
    pub log_bytes: u64,
    /// Whether the commit has recorded the events that fail in the merge.
    pub has_recorded_rejects: bool,
    pub effect: Effect,
}

pub(super) enum Effect {
    /// Events or rows: those of the entry's batches whose hash ranges overlap the shard's.
    Write(ShardBatches),
    Truncate,
    Expire {
        before: Micros,
    },
    Retain {
        from: Micros,
    },
    Alter(Arc<Schema>),

    SetCutOffs(CutOffs),
}

/// The log that a shard has applied and no checkpoint covers.
#[derive(Clone, Copy, Default)]
pub(super) struct Unflushed {
    pub log_bytes: u64,
    /// When the first and the last of these entries were applied.
    pub since: Option<Instant>,
    pub until: Option<Instant>,
    /// Whether these entries include a TRUNCATE, a new index or a new view. Only a checkpoint frees the space
    /// of the first, and builds the others.
    pub is_urgent: bool,
}

pub(super) struct Replica {
    table: Arc<TableContext>,
    pub shard: Shard,
    /// The last entry that the shard has applied.
    pub end: LogEnd,
    pub checkpoint: Arc<Checkpoint>,
    /// The checkpoint's segments, with the checkpoint's bitmaps of live rows.
    pub published: Arc<[Part]>,
    pub rollups: Arc<ReplicaRollups>,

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
    index_memory: IndexReservation,
    segments_memory: Reservation,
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
    pub async fn load(
        table: Arc<TableContext>,
        checkpoint: Checkpoint,
        hashes: HashRange,
    ) -> Result<Self> {
        let published: Arc<[Part]> = checkpoint::load(&table.storage, &checkpoint).await?.into();
        let (schema, state, parts) =
            (checkpoint.schema.clone(), checkpoint.state, published.clone());
        let shard = Shard::load(Snapshot { schema, hashes, state, parts });
        let mut replica = Self {
            rollups: ReplicaRollups::new(StoredRollups::open(&table.storage, &checkpoint).await?),
            shard,
            end: checkpoint.end,
            checkpoint: Arc::new(checkpoint),
            published,
            unflushed: Unflushed::default(),
            rejects: Vec::new(),
            wanted: Vec::new(),
            running: None,
            retry_at: None,
            is_failing: false,
            rows_memory: table.node.memory.reservation(MemoryUse::Rows),
            index_memory: IndexReservation::new(&table.node.memory),
            segments_memory: table.node.memory.reservation(MemoryUse::Segments),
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
        let sizes = self.shard.sizes();
        sizes.memory_bytes + self.rollups.kept_bytes(sizes.dropped_bytes) + rejects.sum::<u64>()
    }

    pub fn account(&mut self) {
        let being_written = self.running.as_ref().map_or(0, |running| running.memory_bytes);
        self.rows_memory.resize(self.memory_bytes().max(being_written));
        let sizes = self.shard.sizes();
        let keys = if self.shard.schema().is_keyed() { sizes.live_rows } else { 0 };
        self.index_memory.resize(self.shard.index_bytes(), keys);
        self.segments_memory.resize(sizes.summary_bytes);
    }

    pub fn should_shed_index(&self) -> bool {
        self.table.node.memory.wants_index_shed(self.shard.index_bytes())
            && self.shard.has_indexed_segments()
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

    pub fn read(&mut self) -> ShardSnapshot {
        ShardSnapshot {
            snapshot: self.shard.snapshot(),
            checkpoint: self.checkpoint.clone(),
            published: self.published.clone(),
            rollups: SnapshotRollups {
                replica: self.rollups.clone(),
                dropped_bytes: self.shard.sizes().dropped_bytes,
                is_private: false,
                ready: Arc::default(),
            },
            memory_bytes: self.shard.sizes().memory_bytes,
            index_bytes: self.shard.index_bytes(),
            index_is_unsound: false,
            unfinished_look_up: None,
        }
    }

    /// Applies consecutive entries. Neighbouring events merge as one batch.
    pub async fn apply(&mut self, steps: Vec<Step>, now: Instant) -> Result<()> {
        let (mut batch, mut recorded) = (Vec::new(), Vec::new());
        // Check before and after, since damaged rows must be neither read nor copied.
        let reads_rows = steps
            .iter()
            .any(|step| !matches!(&step.effect, Effect::Write(none) if none.is_empty()));
        if reads_rows {
            self.shard.check_segments()?;
        }
        for Step { end, log_bytes, has_recorded_rejects, effect } in steps {
            let LogEnd { position, committed_at, .. } = end;
            recorded.extend(has_recorded_rejects.then_some(position));
            assert_eq!(position, self.end.position.next());
            if !matches!(effect, Effect::Write(_)) {
                self.apply_batch(std::mem::take(&mut batch), &recorded).await?;
            }
            match effect {
                Effect::Write(batches) => {
                    for (from, each) in batches {
                        match each.recut(
                            self.shard.schema(),
                            position,
                            from,
                            self.shard.hashes(),
                        )? {
                            Some(OwnBatch::Events(numbered)) => {
                                batch.push(CommittedBatch { position, committed_at, numbered })
                            }
                            Some(OwnBatch::Rows(chunks)) => {
                                self.apply_batch(std::mem::take(&mut batch), &recorded).await?;
                                self.shard.put(position, chunks).await?;
                            }
                            None => {}
                        }
                    }
                }
                Effect::Truncate => {
                    self.shard.truncate(position);
                    self.unflushed.is_urgent = true;
                }
                Effect::Expire { before } => self.shard.expire(position, before).await?,
                Effect::Retain { from } => self.shard.retain(position, from).await?,
                Effect::Alter(schema) => {
                    let mut segments = self.checkpoint.segments.iter();
                    self.unflushed.is_urgent |= segments.any(|it| it.lacks_an_index_of(&schema));
                    self.unflushed.is_urgent |=
                        schema.rollups().any(|it| self.checkpoint.rollup(it.1).is_none());
                    self.shard.alter(position, schema);
                }
                Effect::SetCutOffs(cut_offs) => self.shard.follow(position, cut_offs).await?,
            }
            self.end = end;
            self.unflushed.log_bytes += log_bytes;
            self.unflushed.since.get_or_insert(now);
            self.unflushed.until = Some(now);
        }
        self.apply_batch(batch, &recorded).await?;
        if reads_rows {
            if self.table.node.memory.has_room_for_all_keys() {
                self.shard.index_segments().await?;
            }
            self.shard.check_segments()?;
        }
        self.shard.advance(self.end.position);
        self.account();
        Ok(())
    }

    async fn apply_batch(
        &mut self,
        batch: Vec<CommittedBatch>,
        recorded: &[Position],
    ) -> Result<()> {
        for rejected in
            self.shard.apply(batch).await?.into_iter().filter(|it| !recorded.contains(&it.position))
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
    pub async fn adopt(&mut self, written: PublishedCheckpoint) -> Result<()> {
        let PublishedCheckpoint { checkpoint, kept, added, rollups } = written;
        self.rollups = ReplicaRollups::new(rollups);
        let listed: Vec<_> = checkpoint.segments.iter().map(|segment| segment.id()).collect();
        self.published = kept.into_iter().chain(added.iter().cloned()).collect();

        let rows =
            self.shard.adopt(checkpoint.state.position, &checkpoint.schema, &listed, added).await?;
        if rows > 0 {
            tracing::debug!(
                table = self.table.name(),
                rows,
                "rows changed while their checkpoint was written"
            );
        }
        self.rejects.retain(|(position, _)| *position > checkpoint.end.position);
        self.checkpoint = Arc::new(checkpoint);
        Ok(())
    }

    /// Whether the shard has an unexpired delete that was committed before `time`.
    pub fn has_delete_before(&self, time: Micros) -> bool {
        self.shard.oldest_delete().is_some_and(|oldest| oldest < time)
    }
}
