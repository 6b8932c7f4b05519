//! A shard, with what the fold knows of its checkpoint and of the log since.

use std::sync::Arc;

use keelstore_core::{
    Chunk, CutOffs, Micros, Part, Position, Result, Schema, Shard, ShardId, Stamped,
};
use keelstore_formats::event_as_json;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::{ShardReading, Ticket};
use crate::body::Body;
use crate::catalog::RejectRecord;
use crate::checkpoint::{self, Written};
use crate::figures::Unsettled;
use crate::log::LogEnd;
use crate::{Checkpoint, Reservation, Use};

/// One entry, as one shard sees it.
pub(super) struct Step {
    pub end: LogEnd,
    pub log_bytes: u64,
    pub effect: Effect,
}

pub(super) enum Effect {
    Events(Stamped),
    Truncate,
    Expire {
        before: Micros,
    },
    Retain {
        from: Micros,
    },
    Alter(Arc<Schema>),
    Put(Vec<Chunk>),
    Follow(CutOffs),
    /// The entry has events or rows, but none for this shard.
    Nothing,
}

/// The log that a shard has applied and no checkpoint covers.
#[derive(Clone, Copy, Default)]
pub(super) struct Unflushed {
    pub log_bytes: u64,
    /// When its first and its last entry were applied.
    pub since: Option<Instant>,
    pub until: Option<Instant>,
    /// Users truncate to make room, and only a checkpoint frees it.
    pub has_truncate: bool,
}

pub(super) struct Replica {
    table: Arc<Body>,
    pub shard: Shard,
    /// The last entry that the shard has applied.
    pub end: LogEnd,
    pub checkpoint: Arc<Checkpoint>,
    /// The checkpoint's segments, with the bitmaps that it has for them.
    pub published: Arc<[Part]>,
    pub unflushed: Unflushed,
    /// Those that no checkpoint has committed yet.
    pub rejects: Vec<(Position, RejectRecord)>,
    /// Callers that wait for the next checkpoint to start.
    pub wanted: Vec<Ticket>,
    pub running: Option<Running>,
    pub retry_at: Option<Instant>,
    /// Its last checkpoint failed, and the log has said so.
    pub is_failing: bool,
    rows_memory: Reservation,
    index_memory: Reservation,
}

/// A checkpoint under way, and what it took over from the replica.
pub(super) struct Running {
    pub task: AbortHandle,
    pub tickets: Vec<Ticket>,
    pub unflushed: Unflushed,
    /// It holds on to the rows that it writes, also to those that die meanwhile.
    pub memory_bytes: u64,
}

impl Replica {
    pub async fn load(table: Arc<Body>, checkpoint: Checkpoint) -> Result<Self> {
        let parts = checkpoint::load(&table, &checkpoint).await?;
        let (published, schema, state) =
            (parts.clone().into(), checkpoint.schema.clone(), checkpoint.state);
        let shard =
            table.node.world.pool.run(move || Ok(Shard::load(schema, state, parts))).await?;
        let mut replica = Self {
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
            rows_memory: table.node.memory.reservation(Use::Rows),
            index_memory: table.node.memory.reservation(Use::Index),
            table,
        };
        replica.account();
        Ok(replica)
    }

    pub fn id(&self) -> ShardId {
        self.checkpoint.shard
    }

    /// What a flush would free.
    pub fn memory_bytes(&self) -> u64 {
        let rejects = self.rejects.iter().map(|(_, reject)| reject.record.len() as u64 + 256);
        self.shard.memory_bytes() + rejects.sum::<u64>()
    }

    pub fn account(&mut self) {
        let held = self.running.as_ref().map_or(0, |running| running.memory_bytes);
        self.rows_memory.resize(self.memory_bytes().max(held));
        self.index_memory.resize(self.shard.index_bytes());
    }

    pub fn unsettled(&self) -> Unsettled {
        let earlier = self.running.as_ref().and_then(|running| running.unflushed.since);
        let (since, checkpoint) = (earlier.or(self.unflushed.since), self.checkpoint.clone());
        Unsettled { memory_bytes: self.rows_memory.bytes(), since, checkpoint }
    }

    pub fn is_flushed(&self) -> bool {
        self.end == self.checkpoint.end
    }

    /// Whether time alone, or another table's use of memory, can make work due.
    pub fn may_become_due(&self) -> bool {
        !self.is_flushed() || self.retry_at.is_some() || self.shard.oldest_delete().is_some()
    }

    pub fn read(&mut self, check_index: bool) -> ShardReading {
        ShardReading {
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
        let mut batch = Vec::new();
        for Step { end, log_bytes, effect } in steps {
            assert_eq!(end.position, self.end.position.next());
            if !matches!(effect, Effect::Events(_) | Effect::Nothing) {
                self.fold(std::mem::take(&mut batch))?;
            }
            match effect {
                Effect::Events(stamped) => batch.push(stamped),
                Effect::Truncate => {
                    self.shard.truncate(end.position);
                    self.unflushed.has_truncate = true;
                }
                Effect::Expire { before } => self.shard.expire(before),
                Effect::Retain { from } => self.shard.retain(end.position, from),
                Effect::Alter(schema) => self.shard.alter(end.position, schema),
                Effect::Put(chunks) => self.shard.put(end.position, chunks)?,
                Effect::Follow(cut_offs) => self.shard.follow(end.position, cut_offs),
                Effect::Nothing => {}
            }
            self.end = end;
            self.unflushed.log_bytes += log_bytes;
            self.unflushed.since.get_or_insert(now);
            self.unflushed.until = Some(now);
        }
        self.fold(batch)?;
        self.shard.advance(self.end.position);
        self.account();
        Ok(())
    }

    fn fold(&mut self, batch: Vec<Stamped>) -> Result<()> {
        for rejected in self.shard.fold(batch)? {
            let reject = RejectRecord {
                origin: format!("position {}", rejected.position),
                at: rejected.committed_at,
                error: rejected.reason,
                record: event_as_json(self.shard.schema(), &rejected.event)?,
            };
            self.rejects.push((rejected.position, reject));
        }
        Ok(())
    }

    /// Switches to a checkpoint that is published, in one step.
    pub fn adopt(&mut self, written: Written) {
        let Written { checkpoint, kept, added } = written;
        let listed: Vec<_> = checkpoint.segments.iter().map(|segment| segment.id()).collect();
        self.published = kept.into_iter().chain(added.iter().cloned()).collect();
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

    /// Whether some delete was committed before this time and still counts.
    pub fn has_delete_before(&self, time: Micros) -> bool {
        self.shard.oldest_delete().is_some_and(|oldest| oldest < time)
    }
}
