//! The applier's background work: decides when checkpoints, expiry and retention are due, starts
//! them, and handles their results.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{Checkpoint, LogAction, WriterCursor};
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_storage::checkpoint::{self, CheckpointJob, PublishedCheckpoint};
use tokio::task::{Id, JoinError, JoinSet};
use tokio::time::Instant;

use super::Applier;
use super::handle::ApplierHandle;
use super::replica::{Replica, RunningCheckpoint};
use crate::runtime::{NodeContext, TableContext};
use crate::wal::Write;

/// Each expiry scans all tombstones, so expiries are spaced out: by a hundredth of the TTL, or by
/// this interval if that is shorter.
const EXPIRY_INTERVAL_MAX: Duration = Duration::from_secs(60);

fn flush_is_due(node: &NodeContext, replica: &Replica) -> bool {
    let (settings, bytes) = (&node.settings, replica.memory_bytes());
    let entries = replica.end.position.0 - replica.checkpoint.end.position.0;
    // Flush sooner once a burst of writes has ended: the flush then delays nobody, removes dead
    // rows from scans, and shortens a restart.
    let is_quiet = replica.unflushed.until.is_some_and(|last| last.elapsed() >= 2 * settings.tick);
    bytes >= settings.flush_bytes / if is_quiet { 16 } else { 1 }
        || replica.unflushed.is_urgent
        || node.memory.wants_flushed(bytes)
        || entries >= settings.flush_log_entries
        || replica.unflushed.log_bytes >= settings.flush_log_bytes
        || replica.unflushed.since.is_some_and(|since| since.elapsed() >= settings.flush_log_age)
}

/// Whether a replica that leaves checkpoints to another has waited too long for one.
fn flush_is_overdue(node: &NodeContext, replica: &Replica) -> bool {
    let (settings, bytes) = (&node.settings, replica.memory_bytes());
    bytes / 4 >= settings.flush_bytes
        || node.memory.is_very_short() && node.memory.wants_flushed(bytes)
        || replica
            .unflushed
            .since
            .is_some_and(|since| since.elapsed() / 4 >= settings.flush_log_age)
}

type Tasks = JoinSet<Result<PublishedCheckpoint>>;

fn start_writing(handle: &Arc<ApplierHandle>, replica: &mut Replica, tasks: &mut Tasks) {
    let (handle, waiters) = (handle.clone(), std::mem::take(&mut replica.wanted));
    // Take the snapshot and its position together: the checkpoint claims to cover exactly that.
    let job = CheckpointJob {
        snapshot: replica.shard.snapshot(),
        end: replica.end,
        previous: replica.checkpoint.clone(),
        published: replica.published.clone(),
        rollups: replica.rollups.stored.clone(),
        rejects: replica.rejects.iter().map(|(_, reject)| reject.clone()).collect(),
        compact: waiters.iter().any(|waiter| waiter.compact),
    };
    let rejected = job.rejects.len() as u64;
    // While the number of shards changes, two sets of them drop the same events.
    let is_counted = handle.table.shards().index(replica.id()).is_some();
    let dropped = job.snapshot.state.dropped_events - job.previous.state.dropped_events;
    let dropped = if is_counted { dropped } else { 0 };
    let write = async move {
        let written = checkpoint::write(&handle.table.storage, job).await;
        if written.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict) {
            // Another replica published first, and this one must adopt that checkpoint.
            handle.refresh_checkpoints().await?;
        }
        let (written, mut counters) = (written?, handle.table.counters.lock());
        (counters.rejected, counters.dropped) =
            (counters.rejected + rejected, counters.dropped + dropped);
        Ok(written)
    };
    replica.running = Some(RunningCheckpoint {
        task: tasks.spawn(write),
        waiters,
        unflushed: std::mem::take(&mut replica.unflushed),
        memory_bytes: replica.memory_bytes(),
    });
}

fn start_fetching(
    table: &Arc<TableContext>,
    replica: &mut Replica,
    newer: Checkpoint,
    tasks: &mut Tasks,
) {
    let (table, previous) = (table.clone(), replica.checkpoint.clone());
    let unflushed = std::mem::take(&mut replica.unflushed);
    if newer.end != replica.end {
        (replica.unflushed.since, replica.unflushed.until) = (unflushed.until, unflushed.until);
    }
    let task =
        tasks.spawn(async move { checkpoint::fetch(&table.storage, &previous, newer).await });
    replica.running =
        Some(RunningCheckpoint { task, waiters: Vec::new(), unflushed, memory_bytes: 0 });
}

impl Applier {
    pub(super) fn start_checkpoints(&mut self) -> Result<()> {
        let (table, node) = (&self.table, &self.table.node);
        for replica in self.replicas.iter_mut().filter(|replica| replica.running.is_none()) {
            replica.retry_at.take_if(|at| *at <= Instant::now());
            let may_start = !replica.wanted.is_empty() || replica.retry_at.is_none();
            let is_preferred = || self.is_serving && node.is_preferred(table.id, replica.id());
            let is_due = || match replica.is_flushed() {
                true => {
                    (checkpoint::compaction_is_due(&replica.checkpoint, &node.storage)
                        || replica.rollups.stored.are_due(
                            &replica.checkpoint,
                            &node.storage,
                            false,
                        ))
                        && is_preferred()
                }
                false if flush_is_overdue(node, replica) => true,
                false => flush_is_due(node, replica) && is_preferred(),
            };
            match table.storage.latest.after(&replica.checkpoint) {
                Some(newer) if newer.end.position > replica.end.position => {
                    // A replica that is behind the newest checkpoint can neither flush nor adopt
                    // it, and may never catch up.
                    let is_lapped = newer.sequence > replica.checkpoint.sequence + 1;
                    if is_lapped && node.memory.is_full_of_rows() {
                        return Err(Error::unavailable(
                            "it has fallen behind, and is being loaded again",
                        ));
                    }
                }
                Some(newer) if may_start => {
                    start_fetching(table, replica, (*newer).clone(), &mut self.checkpoints);
                }
                None if may_start && (!replica.wanted.is_empty() || is_due()) => {
                    start_writing(&self.handle, replica, &mut self.checkpoints);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Makes keys cold while the key indexes are past their share of memory.
    pub(super) async fn shed_indexes(&mut self) -> Result<()> {
        while let Some(index) = self.replicas.iter().position(Replica::should_shed_index) {
            tracing::debug!(table = self.table.name(), "keys become cold");
            let shed = async |mut replica: Replica| {
                replica.shard.shed_index();
                replica.account();
                Ok((replica, ()))
            };
            self.in_pool(index, shed).await?;
        }
        Ok(())
    }

    pub(super) async fn finish_checkpoint(
        &mut self,
        done: Result<(Id, Result<PublishedCheckpoint>), JoinError>,
    ) -> Result<()> {
        let task = done.as_ref().map_or_else(JoinError::id, |(task, _)| *task);
        let is_its =
            |replica: &Replica| replica.running.as_ref().is_some_and(|r| r.task.id() == task);
        // If no replica owns the task, its replica has been dropped.
        let Some(index) = self.replicas.iter().position(is_its) else { return Ok(()) };
        let (_, result) = done.map_err(|error| Error::bug(error.to_string()))?;
        let node = self.table.node.clone();
        let mut running = self.replicas[index].running.take().expect("it was started");
        let outcome = match result {
            Ok(written) => {
                self.replicas[index].is_failing = false;
                let adopt = async |mut replica: Replica| {
                    replica.adopt(written).await.map(|()| (replica, ()))
                };
                self.in_pool(index, adopt).await?;
                Ok(())
            }
            Err(mut error) => {
                let replica = &mut self.replicas[index];
                replica.unflushed.log_bytes += running.unflushed.log_bytes;
                replica.unflushed.is_urgent |= running.unflushed.is_urgent;
                replica.unflushed.since = running.unflushed.since.or(replica.unflushed.since);
                replica.unflushed.until = replica.unflushed.until.or(running.unflushed.until);
                if error.kind == ErrorKind::Conflict {
                    // Another replica published first. Adopt its checkpoint, and then try again.
                    replica.wanted.append(&mut running.waiters);
                } else {
                    if !std::mem::replace(&mut replica.is_failing, true) {
                        tracing::warn!(
                            table = self.table.name(),
                            error = error.message,
                            "a checkpoint failed"
                        );
                    }
                    self.table.counters.lock().failed_checkpoints += 1;
                    replica.retry_at = Some(Instant::now() + node.settings.tick);
                    if running.waiters.is_empty() {
                        running.waiters.append(&mut replica.wanted);
                        // If the checkpoint was being adopted, its files may have been deleted
                        // legitimately by now, so the error is retryable.
                        error.kind = ErrorKind::Unavailable;
                    }
                }
                Err(error)
            }
        };
        self.replicas[index].account();
        for waiter in running.waiters {
            let _ = waiter.reply.send(outcome.clone());
        }
        Ok(())
    }

    /// Whether work is due on a shard whose preferred replica is on this node. Every replica finds
    /// the same work due, and only one needs to request it.
    fn is_any_preferred(&self, is_due: impl Fn(&Replica) -> bool) -> bool {
        let is_preferred =
            |replica: &Replica| self.table.node.is_preferred(self.table.id, replica.id());
        self.replicas.iter().any(|replica| is_due(replica) && is_preferred(replica))
    }

    /// Appends an expiry entry when a delete is older than the tombstone TTL. The clock is read
    /// here, once: the entry carries the cut-off, so every replay agrees.
    pub(super) fn request_expiry(&mut self) {
        let (node, ttl) = (&self.table.node, self.schema.tombstone_ttl);
        if self.schema.read_only
            || self.replicas.iter().all(|replica| replica.shard.oldest_delete().is_none())
        {
            return;
        }
        let before = node.world.clock.now().before(ttl);
        let interval = (ttl / 100).min(EXPIRY_INTERVAL_MAX).max(node.settings.tick);
        if self.last_expiry.is_some_and(|last| last > before.before(interval) && last <= before)
            || !self.is_any_preferred(|replica| replica.has_delete_before(before))
        {
            return;
        }
        self.last_expiry = Some(before);
        self.request(LogAction::Expire { before });
    }

    /// Appends a retention cut-off each time another time bucket becomes older than the retention
    /// period. The entry carries the cut-off, so every replay agrees.
    pub(super) fn request_retention(&mut self) {
        let node = &self.table.node;
        let from = self.schema.cut_off(node.world.clock.now());
        let Some(from) = from.filter(|_| !self.schema.read_only) else { return };
        let is_behind = |replica: &Replica| replica.shard.state().cut_offs.retained_from < from;
        let (time, position) = self.retain_after;
        if time <= Instant::now()
            && position <= self.applied.position
            && self.is_any_preferred(is_behind)
        {
            self.retain_after = (Instant::now() + node.settings.tick, self.head);
            self.request(LogAction::Retain { from });
        }
    }

    /// Appends an entry without waiting for its commit. If that fails, or the table is altered
    /// first, the work soon becomes due again.
    fn request(&self, action: LogAction) {
        let write = Write::new(self.handle.wal.clone(), self.schema.clone(), None);
        let _ = write.starting_with(action).submit(WriterCursor::None, Vec::new());
    }
}
