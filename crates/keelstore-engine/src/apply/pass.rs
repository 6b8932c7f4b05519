//! One pass of the applier: take the next entries, and apply them to every shard.

use futures::future::join;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{LogAction, LogEntry};
use keelstore_core::{Error, HashRange, Position, Result};
use tokio::time::{Instant, sleep};

use super::Applier;
use super::replica::{Effect, Replica, Step};
use crate::wal::{QueuedEntry, ShardBatches, read_shard_batches};

/// With fewer events than this, one thread applies all shards: waking more would take longer.
const PARALLEL_EVENTS_MIN: u64 = 2048;
const ENTRIES_READ_AT_ONCE: usize = 8;

impl Applier {
    /// Applies the next entries of the log, up to `limit` at most.
    pub(super) async fn apply_next(&mut self, limit: Position) -> Result<()> {
        let ends: Vec<_> =
            self.replicas.iter().map(|r| (r.shard.hashes(), r.end.position)).collect();
        let read = async {
            self.fill_queue().await?;
            self.read_ahead(&ends).await
        };
        match read.await {
            // Only a cluster node waits for the outage to end. On one machine, reads would block
            // for that long without being told why.
            Err(error) if error.is_retryable() && self.table.node.cluster.is_some() => {
                if !std::mem::replace(&mut self.is_stalled, true) {
                    tracing::warn!(
                        table = self.table.name(),
                        error = error.message,
                        "cannot read the log"
                    );
                }
                sleep(self.table.node.settings.tick / 10).await;
                return Ok(());
            }
            read => read?,
        }
        self.is_stalled = false;
        let mut steps: Vec<Vec<Step>> = self.replicas.iter().map(|_| Vec::new()).collect();
        let (mut bytes, mut events) = (0, 0);

        while bytes <= self.table.node.settings.entry_bytes_max()
            && self.applied.position < limit
            && let Some(QueuedEntry { logged, batches: Some(batches) }) =
                self.queue.pop_front_if(|next| {
                    next.logged.position == self.applied.position.next() && next.batches.is_some()
                })
        {
            bytes += self.table.apply_bytes(&logged.entry);
            events += logged.entry.events();
            self.deal(logged, batches, &mut steps)?;
            // Stop where a waiting read can be answered: the next end of a commit may be far away.
            if self.at_commit_end
                && self.requests.front().is_some_and(|(head, _)| *head <= self.applied.position)
            {
                break;
            }
        }

        let pool = self.table.node.world.pool.clone();
        let mut work: Vec<_> = std::mem::take(&mut self.replicas).into_iter().zip(steps).collect();
        let per_job = if events < PARALLEL_EVENTS_MIN { work.len() } else { 1 };
        let mut groups = Vec::new();
        while !work.is_empty() {
            groups.push(work.drain(..per_job).collect::<Vec<_>>());
        }
        // While the applier keeps up and nobody waits for it, it leaves one core for the next
        // write.
        let is_urgent = self.applied.position < self.head || !self.requests.is_empty();
        let (now, parallelism) =
            (Instant::now(), (pool.parallelism() - usize::from(!is_urgent)).max(1));
        let apply = move |group: Vec<(Replica, _)>| async move {
            let mut replicas = Vec::new();
            for (replica, steps) in group {
                replicas.push_mut(replica).apply(steps, now).await?;
            }
            Ok(replicas)
        };
        let run = move |group| {
            let pool = pool.clone();
            async move { pool.drive(apply(group)).await }
        };
        let applying = stream::iter(groups).map(run).buffer_unordered(parallelism).try_concat();
        // An error from reading ahead can be ignored, because the next pass repeats that read.
        self.replicas = join(applying, self.read_ahead(&ends)).await.0?;
        self.replicas.sort_by_key(Replica::id);
        Ok(())
    }

    /// Reads the payloads for the next pass, unless the writer passed them in memory. `ends` has
    /// each replica's hashes, and the position that it has already applied.
    async fn read_ahead(&mut self, ends: &[(HashRange, Position)]) -> Result<()> {
        let (table, schema) = (&*self.table, &self.schema);
        let (mut bytes, mut position, mut reads) = (0, self.applied.position, Vec::new());
        for QueuedEntry { logged, batches } in &mut self.queue {
            position = position.next();
            if logged.position != position || bytes > table.node.settings.entry_bytes_max() {
                break;
            }
            bytes += table.apply_bytes(&logged.entry);
            // Stop after an ALTER, because later entries have another schema.
            let is_last = matches!(logged.entry.action, LogAction::Alter(_));
            if batches.is_none() {
                let wanted = move |hashes| {
                    ends.iter().any(|&(own, end)| own.overlaps(hashes) && end < position)
                };
                reads.push(async move {
                    read_shard_batches(table, schema, logged, wanted)
                        .await
                        .map(|read| *batches = Some(read))
                });
            }
            if is_last {
                break;
            }
        }
        let reads = stream::iter(reads).buffer_unordered(ENTRIES_READ_AT_ONCE);
        reads.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Makes the queue start with the next entry. Reads it from the catalog if the writer did not
    /// pass it in memory.
    async fn fill_queue(&mut self) -> Result<()> {
        let applied = self.applied.position;
        while self.queue.pop_front_if(|ready| ready.logged.position <= applied).is_some() {}
        let queued = self.queue.front().map(|ready| ready.logged.position);
        if queued == Some(applied.next()) {
            return Ok(());
        }
        let catalog = &self.table.node.world.catalog;
        let mut entries = catalog.read_log(self.table.id, applied).await?;
        if entries.first().is_none_or(|first| first.position != applied.next()) {
            return Err(Error::corrupt(format!(
                "{} has no log entry {}",
                catalog.name(),
                applied.next()
            )));
        }
        entries.retain(|logged| queued.is_none_or(|queued| logged.position < queued));
        for logged in entries.into_iter().rev() {
            self.queue.push_front(QueuedEntry { logged, batches: None });
        }
        Ok(())
    }

    /// Adds an entry to the steps of each shard whose checkpoint does not cover it already.
    fn deal(
        &mut self,
        logged: LogEntry,
        batches: ShardBatches,
        steps: &mut [Vec<Step>],
    ) -> Result<()> {
        let end = logged.end();
        let differs =
            |replica: &Replica| replica.end.position == end.position && replica.end != end;
        if logged.previous_id != self.applied.id || self.replicas.iter().any(differs) {
            return Err(Error::corrupt(format!(
                "log entry {} does not follow what was applied; {} has lost commits",
                logged.position,
                self.table.node.world.catalog.name()
            )));
        }
        let is_behind = |replica: &Replica| replica.end.position < end.position;
        for (replica, steps) in self.replicas.iter().zip(steps) {
            let effect = match &logged.entry.action {
                LogAction::Events(_) | LogAction::Put(_) => {
                    let own = replica.shard.hashes();
                    let from = batches.partition_point(|(hashes, _)| hashes.last < own.first);
                    Effect::Write(
                        batches[from..]
                            .iter()
                            .take_while(|it| it.0.overlaps(own))
                            .cloned()
                            .collect(),
                    )
                }
                &LogAction::SetCutOffs(cut_offs) => Effect::SetCutOffs(cut_offs),
                LogAction::Truncate => Effect::Truncate,
                &LogAction::Expire { before } => Effect::Expire { before },
                &LogAction::Retain { from } => Effect::Retain { from },
                LogAction::Alter(schema) => Effect::Alter(schema.clone()),
            };
            if is_behind(replica) {
                let has_recorded_rejects = logged.entry.payload().is_some_and(|it| it.rejected > 0);
                steps.push(Step {
                    end,
                    log_bytes: logged.entry.payload_bytes(),
                    has_recorded_rejects,
                    effect,
                });
            }
        }
        if let LogAction::Alter(schema) = logged.entry.action {
            self.schema = schema;
        }
        (self.applied, self.at_commit_end) = (end, logged.ends_commit);
        Ok(())
    }
}
