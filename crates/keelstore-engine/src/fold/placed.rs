//! Loads the shards that are placed on this node, and drops those that no longer are.
//!
//! New replicas get a fold of their own, on top of their whole checkpoints, so that those which
//! serve are not held up. Only once they have caught up do they join the others.

use std::collections::BTreeSet;
use std::sync::Arc;

use keelstore_core::{Error, Position, Result, ShardId};
use tokio::task::{JoinError, JoinSet};
use tokio::time::Instant;

use super::replica::Replica;
use super::{Fold, explain, pause_after};
use crate::body::Body;

/// Under heavy writes a pass never gets short. The serving fold then does the rest.
const PASSES_MAX: usize = 8;

#[derive(Default)]
pub(super) struct Loading {
    shards: BTreeSet<ShardId>,
    pub task: JoinSet<Result<Vec<Replica>>>,
    pub retry_at: Option<Instant>,
}

async fn load(table: Arc<Body>, shards: BTreeSet<ShardId>) -> Result<Vec<Replica>> {
    let files = table.node.file_pins.read().await;
    let state = table.node.world.catalog.table_state(table.id).await?;
    let caught_up = async {
        let mut fold = Fold::load(&table, &state, &shards).await?;
        drop(files);
        fold.is_serving = false;
        fold.catch_up().await?;
        for _ in 0..PASSES_MAX {
            let started = Instant::now();
            fold.head = fold.head.max(table.head().await?);
            fold.catch_up().await?;
            if started.elapsed() < table.node.settings.tick / 10 {
                break;
            }
        }
        Ok(fold.replicas)
    };
    match caught_up.await {
        Ok(replicas) => Ok(replicas),
        Err(error) => Err(explain(&table, &state, error).await),
    }
}

impl Fold {
    /// Returns at `head`, with no checkpoint under way.
    async fn catch_up(&mut self) -> Result<()> {
        while self.applied.position < self.head || !self.checkpoints.is_empty() {
            // Once the load is given up, this must not pin the log again.
            self.table
                .progress
                .lock()
                .loading
                .iter_mut()
                .for_each(|at| *at = self.applied.position);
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
        let held = self.table.held();
        for replica in self.replicas.extract_if(.., |replica| !held.contains(&replica.id())) {
            tracing::debug!(
                table = self.table.name(),
                shard = replica.id().0,
                "dropping a replica"
            );
            self.table.node.garbage.add_cached(replica.checkpoint.files());
            if let Some(running) = &replica.running {
                running.task.abort();
            }
        }
        self.loading.retry_at.take_if(|at| *at <= Instant::now());
        // For a shard that has left, the load would not hear of others' checkpoints, and could lose
        // the race to publish one for ever. The rest start again, from the cache.
        if !self.loading.task.is_empty() && !self.loading.shards.is_subset(&held) {
            self.loading = Loading::default();
        }
        if held.len() > self.replicas.len()
            && self.loading.task.is_empty()
            && self.loading.retry_at.is_none()
        {
            let missing = held.iter().filter(|shard| self.replica(**shard).is_err());
            self.loading.shards = missing.copied().collect();
            self.table.progress.lock().loading = Some(Position(0));
            self.loading.task.spawn(load(self.table.clone(), self.loading.shards.clone()));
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

    /// The fold goes back to whichever replicas are behind; the others pass over what they have.
    fn take_in(&mut self, replicas: Vec<Replica>) {
        let (end, schema) = (replicas[0].end, replicas[0].shard.schema().clone());
        if self.replicas.is_empty() || end.position < self.applied.position {
            (self.applied, self.schema, self.at_commit_end) = (end, schema, true);
        }
        if !self.replicas.is_empty() {
            tracing::debug!(table = self.table.name(), "replicas join those that serve");
        }
        self.head = self.head.max(end.position);
        self.table.gate.raise(end.position);
        // What was read ahead lacks the new replicas' events.
        self.queue.clear();
        self.replicas.extend(replicas);
        self.replicas.sort_by_key(Replica::id);
    }
}
