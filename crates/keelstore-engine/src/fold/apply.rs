//! One pass of the fold: take the next entries, and apply them to every shard.

use futures::future::join;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, Position, Result, ShardId, Stamped};
use tokio::time::{Instant, sleep};

use super::replica::{Effect, Replica, Step};
use super::{Fold, Ready};
use crate::log::{Action, LogEntry, Share, Shares, read_shares};

/// Below this, one thread does all the shards: waking more would take longer.
const PARALLEL_EVENTS_MIN: u64 = 2048;
const ENTRIES_READ_AT_ONCE: usize = 8;

impl Fold {
    /// It goes no further than `limit`.
    pub(super) async fn apply_next(&mut self, limit: Position) -> Result<()> {
        let ends: Vec<_> = self.replicas.iter().map(|r| (r.id(), r.end.position)).collect();
        let read = async {
            self.fill_queue().await?;
            self.read_ahead(&ends).await
        };
        match read.await {
            // On one machine, reads would wait for as long, with no word of why.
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
            && let Some(Ready { placed, shares: Some(shares) }) = self.queue.pop_front_if(|next| {
                next.placed.position == self.applied.position.next() && next.shares.is_some()
            })
        {
            bytes += self.table.fold_bytes(&placed.entry);
            events += placed.entry.events();
            self.deal(placed, shares, &mut steps)?;
            // Stop where a waiting read can be answered: the next such place may be far off.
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
        // While the fold keeps up and nobody waits for it, it leaves a core to the next write.
        let is_urgent = self.applied.position < self.head || !self.requests.is_empty();
        let (now, parallelism) =
            (Instant::now(), (pool.parallelism() - usize::from(!is_urgent)).max(1));
        let apply =
            move |(mut replica, steps): (Replica, _)| replica.apply(steps, now).map(|()| replica);
        let run = move |group: Vec<_>| {
            pool.run(move || group.into_iter().map(apply).collect::<Result<Vec<_>>>())
        };
        let applying = stream::iter(groups).map(run).buffer_unordered(parallelism).try_concat();
        // The next pass meets an error of the reading again.
        self.replicas = join(applying, self.read_ahead(&ends)).await.0?;
        self.replicas.sort_by_key(Replica::id);
        Ok(())
    }

    /// Reads the payloads of the next pass, if they were not handed over. `ends` says, by shard,
    /// what each replica has already.
    async fn read_ahead(&mut self, ends: &[(ShardId, Position)]) -> Result<()> {
        let (table, schema) = (&*self.table, &self.schema);
        let (mut bytes, mut position, mut reads) = (0, self.applied.position, Vec::new());
        for Ready { placed, shares } in &mut self.queue {
            position = position.next();
            if placed.position != position || bytes > table.node.settings.entry_bytes_max() {
                break;
            }
            bytes += table.fold_bytes(&placed.entry);
            // What follows an alteration has another schema.
            let is_last = matches!(placed.entry.action, Action::Alter(_));
            if shares.is_none() {
                let wanted =
                    move |shard| ends.iter().any(|&(of, end)| of == shard && end < position);
                reads.push(async move {
                    read_shares(table, schema, placed, wanted)
                        .await
                        .map(|read| *shares = Some(read))
                });
            }
            if is_last {
                break;
            }
        }
        let reads = stream::iter(reads).buffer_unordered(ENTRIES_READ_AT_ONCE);
        reads.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Makes the queue start with the next entry, from the catalog if it was not handed over.
    async fn fill_queue(&mut self) -> Result<()> {
        let applied = self.applied.position;
        while self.queue.pop_front_if(|ready| ready.placed.position <= applied).is_some() {}
        let queued = self.queue.front().map(|ready| ready.placed.position);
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
        entries.retain(|placed| queued.is_none_or(|queued| placed.position < queued));
        for placed in entries.into_iter().rev() {
            self.queue.push_front(Ready { placed, shares: None });
        }
        Ok(())
    }

    /// Adds an entry to the steps of each shard whose checkpoint does not cover it already.
    fn deal(&mut self, placed: LogEntry, shares: Shares, steps: &mut [Vec<Step>]) -> Result<()> {
        let end = placed.end();
        let differs =
            |replica: &Replica| replica.end.position == end.position && replica.end != end;
        if placed.previous_id != self.applied.id || self.replicas.iter().any(differs) {
            return Err(Error::corrupt(format!(
                "log entry {} does not follow what was applied; {} has lost commits",
                placed.position,
                self.table.node.world.catalog.name()
            )));
        }
        let is_behind = |replica: &Replica| replica.end.position < end.position;
        let mut shares = shares.into_iter().peekable();
        for (replica, steps) in self.replicas.iter().zip(steps) {
            while shares.next_if(|(of, _)| *of < replica.id()).is_some() {}
            let effect = match (shares.next_if(|(of, _)| *of == replica.id()), &placed.entry.action)
            {
                (Some((_, Share::Rows(chunks))), _) => Effect::Put(chunks),
                (Some((_, Share::Events(numbered))), _) => {
                    let (position, committed_at) = (end.position, end.committed_at);
                    Effect::Events(Stamped { position, committed_at, numbered })
                }
                (None, Action::Events(_) | Action::Put(_)) => Effect::Nothing,
                (None, &Action::Follow(cut_offs)) => Effect::Follow(cut_offs),
                (None, Action::Truncate) => Effect::Truncate,
                (None, &Action::Expire { before }) => Effect::Expire { before },
                (None, &Action::Retain { from }) => Effect::Retain { from },
                (None, Action::Alter(schema)) => Effect::Alter(schema.clone()),
            };
            if is_behind(replica) {
                steps.push(Step { end, log_bytes: placed.entry.payload_bytes(), effect });
            }
        }
        if let Action::Alter(schema) = placed.entry.action {
            self.schema = schema;
        }
        (self.applied, self.at_commit_end) = (end, placed.ends_commit);
        Ok(())
    }
}
