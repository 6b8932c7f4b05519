//! The fold's background work: when checkpoints, expiry and retention are due, and what follows
//! them.

use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{Error, ErrorKind, Result};
use tokio::task::{Id, JoinError, JoinSet};
use tokio::time::Instant;

use super::Fold;
use super::replica::{Replica, Running};
use crate::body::Body;
use crate::catalog::Cursor;
use crate::checkpoint::{self, Job, Written};
use crate::log::Action;
use crate::node::Node;
use crate::{Checkpoint, Write};

/// Each expiry walks all tombstones, so they come at most this often, or a hundred times a TTL.
const EXPIRY_INTERVAL_MAX: Duration = Duration::from_secs(60);

fn flush_is_due(node: &Node, replica: &Replica) -> bool {
    let (settings, bytes) = (&node.settings, replica.memory_bytes());
    let entries = replica.end.position.0 - replica.checkpoint.end.position.0;
    // After a burst, a flush is in nobody's way. It rids scans of dead rows, and shortens a restart.
    let is_quiet = replica.unflushed.until.is_some_and(|last| last.elapsed() >= 2 * settings.tick);
    bytes >= settings.flush_bytes / if is_quiet { 16 } else { 1 }
        || replica.unflushed.has_truncate
        || node.memory.wants_flushed(bytes)
        || entries >= settings.flush_log_entries
        || replica.unflushed.log_bytes >= settings.flush_log_bytes
        || replica.unflushed.since.is_some_and(|since| since.elapsed() >= settings.flush_log_age)
}

/// Whether a replica that leaves checkpoints to another has waited too long for one.
fn flush_is_overdue(node: &Node, replica: &Replica) -> bool {
    let (settings, bytes) = (&node.settings, replica.memory_bytes());
    bytes / 4 >= settings.flush_bytes
        || node.memory.is_very_short() && node.memory.wants_flushed(bytes)
        || replica
            .unflushed
            .since
            .is_some_and(|since| since.elapsed() / 4 >= settings.flush_log_age)
}

type Tasks = JoinSet<Result<Written>>;

fn start_writing(table: &Arc<Body>, replica: &mut Replica, tasks: &mut Tasks) {
    let (table, tickets) = (table.clone(), std::mem::take(&mut replica.wanted));
    // The snapshot and its position are taken together: that is all the checkpoint claims.
    let job = Job {
        snapshot: replica.shard.snapshot(),
        end: replica.end,
        previous: replica.checkpoint.clone(),
        published: replica.published.clone(),
        rejects: replica.rejects.iter().map(|(_, reject)| reject.clone()).collect(),
        compact: tickets.iter().any(|ticket| ticket.compact),
    };
    let rejected = job.rejects.len() as u64;
    let dropped = job.snapshot.state.dropped_events - job.previous.state.dropped_events;
    let write = async move {
        let written = checkpoint::write(&table, job).await?;
        let mut counts = table.counts.lock();
        (counts.rejected, counts.dropped) = (counts.rejected + rejected, counts.dropped + dropped);
        Ok(written)
    };
    replica.running = Some(Running {
        task: tasks.spawn(write),
        tickets,
        unflushed: std::mem::take(&mut replica.unflushed),
        memory_bytes: replica.memory_bytes(),
    });
}

fn start_fetching(table: &Arc<Body>, replica: &mut Replica, newer: Checkpoint, tasks: &mut Tasks) {
    let (table, previous, published) =
        (table.clone(), replica.checkpoint.clone(), replica.published.clone());
    let unflushed = std::mem::take(&mut replica.unflushed);
    if newer.end != replica.end {
        (replica.unflushed.since, replica.unflushed.until) = (unflushed.until, unflushed.until);
    }
    let task =
        tasks.spawn(async move { checkpoint::fetch(&table, &previous, &published, newer).await });
    replica.running = Some(Running { task, tickets: Vec::new(), unflushed, memory_bytes: 0 });
}

impl Fold {
    pub(super) fn start_checkpoints(&mut self) -> Result<()> {
        let (table, node) = (&self.table, &self.table.node);
        for replica in self.replicas.iter_mut().filter(|replica| replica.running.is_none()) {
            replica.retry_at.take_if(|at| *at <= Instant::now());
            let may_start = !replica.wanted.is_empty() || replica.retry_at.is_none();
            let is_preferred = || self.is_serving && node.is_preferred(table.id, replica.id());
            let is_due = || match replica.is_flushed() {
                true => checkpoint::compaction_is_due(&replica.checkpoint, node) && is_preferred(),
                false if flush_is_overdue(node, replica) => true,
                false => flush_is_due(node, replica) && is_preferred(),
            };
            match table.published.after(&replica.checkpoint) {
                Some(newer) if newer.end.position > replica.end.position => {
                    // It can neither flush nor adopt, and may never draw level.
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
                    start_writing(table, replica, &mut self.checkpoints);
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) async fn finish_checkpoint(
        &mut self,
        done: Result<(Id, Result<Written>), JoinError>,
    ) -> Result<()> {
        let task = done.as_ref().map_or_else(JoinError::id, |(task, _)| *task);
        let is_its =
            |replica: &Replica| replica.running.as_ref().is_some_and(|r| r.task.id() == task);
        // Otherwise the replica has been dropped.
        let Some(index) = self.replicas.iter().position(is_its) else { return Ok(()) };
        let (_, result) = done.map_err(|error| Error::bug(error.to_string()))?;
        let node = &self.table.node;
        let mut running = self.replicas[index].running.take().expect("it was started");
        let outcome = match result {
            Ok(written) => {
                let mut replica = self.replicas.remove(index);
                replica.is_failing = false;
                let adopt = move || {
                    replica.adopt(written);
                    Ok(replica)
                };
                self.replicas.insert(index, node.world.pool.run(adopt).await?);
                Ok(())
            }
            Err(mut error) => {
                let replica = &mut self.replicas[index];
                replica.unflushed.log_bytes += running.unflushed.log_bytes;
                replica.unflushed.has_truncate |= running.unflushed.has_truncate;
                replica.unflushed.since = running.unflushed.since.or(replica.unflushed.since);
                replica.unflushed.until = replica.unflushed.until.or(running.unflushed.until);
                if error.kind == ErrorKind::Conflict {
                    // Another was published first. It is adopted, and then this one is tried again.
                    replica.wanted.append(&mut running.tickets);
                } else {
                    if !std::mem::replace(&mut replica.is_failing, true) {
                        tracing::warn!(
                            table = self.table.name(),
                            error = error.message,
                            "a checkpoint failed"
                        );
                    }
                    self.table.counts.lock().failed_checkpoints += 1;
                    replica.retry_at = Some(Instant::now() + node.settings.tick);
                    if running.tickets.is_empty() {
                        running.tickets.append(&mut replica.wanted);
                        // If it was being adopted, its files may rightly be gone by now.
                        error.kind = ErrorKind::Unavailable;
                    }
                }
                Err(error)
            }
        };
        self.replicas[index].account();
        for ticket in running.tickets {
            let _ = ticket.reply.send(outcome.clone());
        }
        Ok(())
    }

    /// Every replica finds the same things due, and one is enough to ask for them.
    fn is_any_preferred(&self, is_due: impl Fn(&Replica) -> bool) -> bool {
        let is_preferred =
            |replica: &Replica| self.table.node.is_preferred(self.table.id, replica.id());
        self.replicas.iter().any(|replica| is_due(replica) && is_preferred(replica))
    }

    /// Appends an expiry when a delete has outlived its time. The clock is read here, once: the
    /// entry carries the cut-off, so every replay agrees.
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
        self.request(Action::Expire { before });
    }

    /// Likewise appends a cut-off, each time that a further bucket has outlived the retention.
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
            self.request(Action::Retain { from });
        }
    }

    /// Nobody waits for it. If it fails, or the table is altered first, it soon is due again.
    fn request(&self, action: Action) {
        let write = Write::new(self.table.clone(), self.schema.clone(), None);
        let _ = write.starting_with(action).submit(Cursor::None, Vec::new());
    }
}
