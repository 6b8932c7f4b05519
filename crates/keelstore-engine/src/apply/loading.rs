//! Loads the shards that are placed on this node, and drops those that no longer are.
//!
//! New replicas load their checkpoints and replay the log in a temporary applier, so that they do
//! not delay the serving replicas. They join the serving applier once they have caught up.

use std::collections::BTreeSet;
use std::sync::Arc;

use keelstore_catalog::{Checkpoint, TableState};
use keelstore_core::{Error, Position, Result, ShardId};
use tokio::sync::oneshot;
use tokio::task::{JoinError, JoinSet};
use tokio::time::Instant;

use super::commands::CheckpointWaiter;
use super::handle::ApplierHandle;
use super::replica::Replica;
use super::{Applier, explain, pause_after};

/// The most catch-up passes. Under heavy writes the passes never get short, so the serving applier
/// does the rest.
const PASSES_MAX: usize = 8;

#[derive(Default)]
pub(super) struct Loading {
    shards: BTreeSet<ShardId>,
    pub task: JoinSet<Result<Vec<Replica>>>,
    pub retry_at: Option<Instant>,
}

async fn load(handle: Arc<ApplierHandle>, shards: BTreeSet<ShardId>) -> Result<Vec<Replica>> {
    let table = &handle.table;
    let files = table.node.storage.file_pins.read().await;
    let state = table.node.world.catalog.table_state(table.id).await?;
    let caught_up = async {
        let mut applier = Applier::load(&handle, &state, &shards).await?;
        drop(files);
        applier.is_serving = false;
        applier.catch_up(true).await?;
        for _ in 0..PASSES_MAX {
            let started = Instant::now();
            applier.head = applier.head.max(table.head().await?);
            applier.catch_up(true).await?;
            if started.elapsed() < table.node.settings.tick / 10 {
                break;
            }
        }
        Ok(applier.replicas)
    };
    match caught_up.await {
        Ok(replicas) => Ok(replicas),
        Err(error) => Err(explain(table, &state, error).await),
    }
}

/// Applies the log to a frozen shard up to `position`, and publishes its checkpoint there.
pub(crate) async fn advance_frozen(
    handle: &Arc<ApplierHandle>,
    state: &TableState,
    shard: ShardId,
    position: Position,
) -> Result<Checkpoint> {
    let mut applier = Applier::load(handle, state, &[shard].into()).await?;
    (applier.is_serving, applier.head) = (false, position);
    applier.catch_up(false).await?;
    let (reply, mut answer) = oneshot::channel();
    applier.replicas[0].wanted.push(CheckpointWaiter { compact: false, reply });
    loop {
        applier.start_checkpoints()?;
        let done = applier.checkpoints.join_next_with_id().await;
        applier
            .finish_checkpoint(done.ok_or_else(|| Error::bug("a frozen shard is past the others"))?)
            .await?;
        if let Ok(answer) = answer.try_recv() {
            return answer.map(|()| Checkpoint::clone(&applier.replicas[0].checkpoint));
        }
    }
}

impl Applier {
    /// Applies the log up to `head`, and waits until no checkpoint is running.
    async fn catch_up(&mut self, reports_progress: bool) -> Result<()> {
        while self.applied.position < self.head || !self.checkpoints.is_empty() {
            // Update `loading` only if it is set: a load that was abandoned must not keep the log
            // from being trimmed.
            if reports_progress && let Some(at) = &mut self.table.progress.lock().loading {
                *at = self.applied.position;
            }
            self.shed_indexes().await?;
            while let Some(done) = self.checkpoints.try_join_next_with_id() {
                self.finish_checkpoint(done).await?;
            }
            if self.applied.position < self.head {
                self.start_checkpoints()?;
            }
            if self.applied.position < self.head && !self.is_full() {
                self.apply_next(self.head).await?;
            } else if let Some(done) = self.checkpoints.join_next_with_id().await {
                self.finish_checkpoint(done).await?;
            }
        }
        Ok(())
    }

    pub(super) fn follow_placement(&mut self) {
        let assigned = self.handle.assigned_shards();
        for replica in self.replicas.extract_if(.., |replica| !assigned.contains(&replica.id())) {
            tracing::debug!(
                table = self.table.name(),
                shard = replica.id().0,
                "dropping a replica"
            );
            self.table.node.storage.deletions.add_cached(replica.checkpoint.files());
            if let Some(running) = &replica.running {
                running.task.abort();
            }
        }
        self.loading.retry_at.take_if(|at| *at <= Instant::now());
        // Cancel a load that includes a shard which is no longer assigned here. It would not learn
        // of other nodes' checkpoints of that shard, and could lose the race to publish one
        // forever. The remaining shards load again, from the cache.
        if !self.loading.task.is_empty() && !self.loading.shards.is_subset(&assigned) {
            self.loading = Loading::default();
        }
        if assigned.len() > self.replicas.len()
            && self.loading.task.is_empty()
            && self.loading.retry_at.is_none()
        {
            let missing = assigned.iter().filter(|shard| self.replica(**shard).is_err());
            self.loading.shards = missing.copied().collect();
            self.table.progress.lock().loading = Some(Position(0));
            self.loading.task.spawn(load(self.handle.clone(), self.loading.shards.clone()));
        }
    }

    pub(super) fn finish_loading(&mut self, done: Result<Result<Vec<Replica>>, JoinError>) {
        let table = self.table.clone();
        let loaded = done.unwrap_or_else(|error| Err(Error::bug(error.to_string())));
        let error = loaded.as_ref().err().map(|error| error.message.clone());
        let is_news = std::mem::replace(&mut table.progress.lock().error, error.clone()) != error;
        match loaded {
            Ok(replicas) => self.take_in(replicas),
            Err(error) => {
                if is_news {
                    tracing::warn!(
                        table = table.name(),
                        error = error.message,
                        "cannot load a replica"
                    );
                }
                self.loading.retry_at = Some(Instant::now() + pause_after(&table, &error));
            }
        }
    }

    /// Adds loaded replicas to the serving ones. The applier goes back to the position of whichever
    /// replicas are behind, and the others skip the entries that they have already applied.
    fn take_in(&mut self, replicas: Vec<Replica>) {
        let (end, schema) = (replicas[0].end, replicas[0].shard.schema().clone());
        if self.replicas.is_empty() || end.position < self.applied.position {
            (self.applied, self.schema, self.at_commit_end) = (end, schema, true);
        }
        if !self.replicas.is_empty() {
            tracing::debug!(table = self.table.name(), "replicas join those that serve");
        }
        self.head = self.head.max(end.position);
        self.handle.barrier.raise(end.position);
        // The entries that were read ahead lack the new replicas' events.
        self.queue.clear();
        self.replicas.extend(replicas);
        self.replicas.sort_by_key(Replica::id);
    }
}
