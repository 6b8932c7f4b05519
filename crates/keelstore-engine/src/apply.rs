//! A table's applier: the task that owns this node's replicas of the table's shards.
//!
//! - It applies the log in order, to all shards in step, and checks that each entry follows the
//!   previous one.
//! - It answers a read only at a position that ends a commit, and only once it has applied every
//!   entry that the catalog's log contained when the read began. Another process may have written
//!   to that log.
//! - Slow work runs elsewhere: merging in the pool, checkpoints and loads in tasks of their own.
//! - In a cluster it waits until the log can be read again. After any other error it reloads the
//!   checkpoints, and reads fail with that error meanwhile.

mod barrier;
mod catch_up;
mod commands;
mod handle;
mod loading;
mod local_rows;
mod pass;
mod replay;
mod replica;
mod requests;
mod rollups;
mod schedule;

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use keelstore_catalog::{
    Checkpoint, LogEnd, ReplicaProgress, RowSizeStats, TableRecord, TableState,
};
use keelstore_core::{Error, ErrorKind, Micros, Position, Result, Schema, Shard, ShardId};
use keelstore_storage::TableStorage;
use keelstore_storage::checkpoint::PublishedCheckpoint;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

pub(crate) use commands::{ApplyCommand, CheckpointWaiter, ReplicaRequest};
pub use commands::{LocalRows, ShardSnapshot, TableSnapshot};
pub(crate) use handle::ApplierHandle;
pub(crate) use loading::advance_frozen;
pub(crate) use replay::Replay;
pub(crate) use rollups::Readiness;
pub use rollups::{NotReady, Rollup};

use crate::runtime::{Health, NodeContext, TableContext};
use crate::wal::{BacklogClaim, CheckQueue, CommitNotice, QueuedEntry, Wal};
use commands::Inbox;
use loading::Loading;
use local_rows::SharedRows;
use replica::Replica;

const REPLICAS_LOADED_AT_ONCE: usize = 4;

struct Applier {
    handle: Arc<ApplierHandle>,
    table: Arc<TableContext>,
    /// False for a temporary applier, whose new replicas are catching up with the serving ones.
    is_serving: bool,
    /// This node's replicas, sorted by shard.
    replicas: Vec<Replica>,
    loading: Loading,
    /// The last entry that every replica has applied.
    applied: LogEnd,
    /// The table's schema as of `applied`.
    schema: Arc<Schema>,
    at_commit_end: bool,
    /// Whether the last attempt to read the log failed because of an outage.
    is_stalled: bool,
    /// The latest known end of the log. It ends a commit, and no replica is past it.
    head: Position,
    /// Entries past `applied`, in order, perhaps with gaps.
    queue: VecDeque<QueuedEntry>,
    /// The backlog claims of commits. Each is dropped once its position is applied.
    backlogs: VecDeque<(Position, BacklogClaim)>,
    /// Requests that wait for their position to be applied. Those in `pins` need that exact
    /// position, so they are answered before the next entry is applied.
    requests: VecDeque<(Position, ReplicaRequest)>,
    pins: VecDeque<(Position, ReplicaRequest)>,
    checkpoints: JoinSet<Result<PublishedCheckpoint>>,
    shared_rows: Option<SharedRows>,
    last_expiry: Option<Micros>,
    /// Another retention cut-off may be requested only after this time, and once this position is
    /// applied.
    retain_after: (Instant, Position),
}

/// Starts a table's log and its applier, in `tasks`.
pub(crate) fn start(
    node: Arc<NodeContext>,
    to_check: CheckQueue,
    record: &TableRecord,
    tasks: &mut JoinSet<()>,
) -> Arc<ApplierHandle> {
    let (commands, inbox) = mpsc::unbounded_channel();
    let (damages, commits) = (commands.clone(), commands.clone());
    // Sending fails only once the applier has ended, when nothing is left to tell it.
    let on_damage = move |cause| drop(damages.send(ApplyCommand::Reload(cause)));
    let on_commit = move |notice| drop(commits.send(ApplyCommand::Committed(notice)));
    let storage = TableStorage::new(node.storage.clone(), record, on_damage);
    let table = Arc::new(TableContext::new(node, record, storage));
    let handle =
        Arc::new(ApplierHandle::new(Wal::start(table, to_check, on_commit, tasks), commands));
    tasks.spawn(run(handle.clone(), inbox));
    handle
}

async fn run(handle: Arc<ApplierHandle>, mut inbox: Inbox) {
    let table = &handle.table;
    loop {
        let error = match AssertUnwindSafe(serve(&handle, &mut inbox)).catch_unwind().await {
            Ok(Err(error)) => error,
            Err(panic) => Error::from_panic(&*panic),
        };
        *table.progress.lock() =
            ReplicaProgress { error: Some(error.message.clone()), ..ReplicaProgress::default() };
        let error = error.at(format_args!("table {:?}", table.name()));
        // A table that has just been dropped is not found, and that is no fault.
        if table.health.set(&Health::Failed(error.clone()))
            && error.kind != keelstore_core::ErrorKind::NotFound
        {
            tracing::error!(error = error.message, "a table is out of service");
        }
        let retry_at = Instant::now() + pause_after(table, &error);
        while let Ok(Some(command)) = timeout_at(retry_at, inbox.recv()).await {
            if let ApplyCommand::Request(_, request) | ApplyCommand::Pin { request, .. } = command {
                request.fail(&error);
            }
        }
    }
}

/// How long to wait before loading the table again. Even corruption is retried, because an operator
/// may fix it by restoring a file.
fn pause_after(table: &TableContext, error: &Error) -> Duration {
    table.node.settings.tick * if error.is_retryable() { 1 } else { 10 }
}

/// Loads the table and applies its log, until an error occurs.
async fn serve(handle: &Arc<ApplierHandle>, inbox: &mut Inbox) -> Result<Infallible> {
    let table = &handle.table;
    let state = table.node.world.catalog.table_state(table.id).await?;
    // One machine has no other replica to read from, so its reads wait for the load.
    let shards =
        if table.node.cluster.is_none() { handle.assigned_shards() } else { Arc::default() };
    let Err(error) =
        async { Applier::load(handle, &state, &shards).await?.work(inbox).await }.await;
    Err(explain(table, &state, error).await)
}

/// Turns a corruption error into a retryable one if the checkpoints have changed since `state` was
/// read, because the files and log that a newer checkpoint replaced may have been deleted. If the
/// damage is real, the next load finds it.
async fn explain(table: &TableContext, state: &TableState, error: Error) -> Error {
    if error.kind != ErrorKind::Corrupt {
        return error;
    }
    match table.node.world.catalog.table_state(table.id).await {
        Ok(now) if now.checkpoints == state.checkpoints => error,
        Ok(_) => {
            tracing::info!(
                table = table.name(),
                cause = error.message,
                "the checkpoints have been replaced; loading them"
            );
            Error::unavailable("it is being loaded again")
        }
        Err(error) => error,
    }
}

impl Applier {
    async fn load(
        handle: &Arc<ApplierHandle>,
        state: &TableState,
        shards: &BTreeSet<ShardId>,
    ) -> Result<Self> {
        let table = &handle.table;
        table.storage.epochs.observe(state.epoch);
        let mut checkpoints: Vec<_> = shards.iter().map(|&shard| state.checkpoint(shard)).collect();
        let (applied, schema) = match checkpoints.iter().min_by_key(|oldest| oldest.end.position) {
            Some(oldest) => (oldest.end, oldest.schema.clone()),
            None => (state.head, state.first_schema.clone()),
        };
        // Use one `Arc` for equal schemas, so that the shards also share the cells of added
        // columns.
        for checkpoint in checkpoints.iter_mut().filter(|checkpoint| checkpoint.schema == schema) {
            checkpoint.schema = schema.clone();
        }
        let load = |checkpoint: Checkpoint| {
            let gone =
                || Error::unavailable("its shards have changed, and it is being loaded again");
            let hashes = state.sharding.hashes(checkpoint.shard).ok_or_else(gone)?;
            Ok(Replica::load(table.clone(), checkpoint, hashes))
        };
        let loads = checkpoints.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            handle: handle.clone(),
            table: table.clone(),
            is_serving: true,
            replicas: stream::iter(loads).buffered(REPLICAS_LOADED_AT_ONCE).try_collect().await?,
            loading: Loading::default(),
            applied,
            schema,
            // If the log continues past the checkpoints, reads wait for `head`, which ends a
            // commit.
            at_commit_end: true,
            is_stalled: false,
            head: state.head.position,
            queue: VecDeque::new(),
            backlogs: VecDeque::new(),
            requests: VecDeque::new(),
            pins: VecDeque::new(),
            checkpoints: JoinSet::new(),
            shared_rows: None,
            last_expiry: None,
            retain_after: (Instant::now(), state.head.position),
        })
    }

    async fn work(&mut self, inbox: &mut Inbox) -> Result<Infallible> {
        let recovered = self.head;
        loop {
            while let Ok(command) = inbox.try_recv() {
                self.receive(command)?;
            }
            while let Some(done) = self.checkpoints.try_join_next_with_id() {
                self.finish_checkpoint(done).await?;
            }
            if let Some(done) = self.loading.task.try_join_next() {
                self.finish_loading(done);
            }
            self.follow_placement();
            if self.replicas.is_empty() {
                // There is nothing to apply the log to.
                (self.applied.position, self.at_commit_end) = (self.head, true);
                self.queue.clear();
            }
            self.report();
            self.drop_stale_rows();
            if self.applied.position >= recovered {
                self.table.health.set(&Health::Serving);
            }
            self.answer_requests().await?;
            self.shed_indexes().await?;
            self.start_checkpoints()?;
            self.request_expiry();
            self.request_retention();

            let wanted = self.pins.front().map_or(self.head, |(position, _)| *position);
            let (limit, paused_until) = self.handle.barrier.clear(wanted);
            if self.applied.position < limit && !self.is_full() {
                self.apply_next(limit).await?;
                continue;
            }
            let needs_tick = self.loading.retry_at.is_some()
                || self.schema.retention.is_some()
                || self.replicas.iter().any(Replica::may_become_due);
            let next_tick = needs_tick.then(|| Instant::now() + self.table.node.settings.tick);
            let wake_at = next_tick.into_iter().chain(paused_until).min();
            let memory = self.table.node.memory.clone();
            let has_index =
                self.replicas.iter().any(|replica| replica.shard.has_indexed_segments());
            tokio::select! {
                biased;
                Some(command) = inbox.recv() => self.receive(command)?,
                Some(done) = self.checkpoints.join_next_with_id() => self.finish_checkpoint(done).await?,
                Some(done) = self.loading.task.join_next() => self.finish_loading(done),
                () = memory.index_is_over.notified(), if has_index => {}
                () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
            }
        }
    }

    /// Whether to stop applying until a checkpoint frees memory, since a commit may be larger than
    /// memory. A running checkpoint always succeeds or fails, so this cannot block reads forever.
    fn is_full(&self) -> bool {
        self.table.node.memory.is_full_of_rows() && !self.checkpoints.is_empty()
    }

    /// Returns the index in `replicas` of a shard's replica.
    fn replica(&self, shard: ShardId) -> Result<usize> {
        let found = self.replicas.binary_search_by_key(&shard, Replica::id);
        found.map_err(|_| self.table.progress.lock().lacks(shard))
    }

    /// Has the pool work on a replica. After an error the replica is gone, and the table must be loaded again.
    async fn in_pool<T: Send + 'static, F>(
        &mut self,
        index: usize,
        work: impl FnOnce(Replica) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<(Replica, T)>> + Send + 'static,
    {
        let work = work(self.replicas.remove(index));
        let (replica, result) = self.table.node.world.pool.drive(work).await?;
        self.replicas.insert(index, replica);
        Ok(result)
    }

    /// Publishes the replicas' progress and sizes. Writers use them to size and admit entries, and
    /// readers to choose a node.
    fn report(&self) {
        let shards = || self.replicas.iter().map(|replica| &replica.shard);
        let (bytes, rows) = shards()
            .map(Shard::sizes)
            .fold((0, 0), |all, own| (all.0 + own.bytes, all.1 + own.rows));
        *self.table.replica_metrics.lock() = self.replicas.iter().map(Replica::metrics).collect();
        let mut progress = self.table.progress.lock();
        progress.position = self.applied.position;
        progress.row_sizes =
            RowSizeStats { bytes, rows, fixed_row_bytes: self.schema.fixed_row_bytes() };
        progress.is_nearly_full = shards().any(Shard::is_nearly_full);
        if self.loading.task.is_empty() {
            progress.loading = None;
            progress.error.take_if(|_| self.loading.retry_at.is_none());
        }
        if !progress.serving.iter().copied().eq(self.replicas.iter().map(Replica::id)) {
            progress.serving = self.replicas.iter().map(Replica::id).collect();
            self.table.node.cluster.iter().for_each(|cluster| cluster.news.notify_one());
        }
    }

    fn receive(&mut self, command: ApplyCommand) -> Result<()> {
        match command {
            ApplyCommand::Committed(CommitNotice { head, entries, backlog }) => {
                self.head = self.head.max(head);
                self.queue.extend(entries);
                self.backlogs.push_back((head, backlog));
            }
            ApplyCommand::Head(head) => self.head = self.head.max(head),
            ApplyCommand::Request(head, request) => {
                self.head = self.head.max(head);
                self.requests.push_back((self.head, request));
            }
            ApplyCommand::Pin { pin, position, request } => {
                self.head = self.head.max(position);
                let place = self.pins.partition_point(|(earlier, _)| *earlier <= position);
                self.pins.insert(place, (position, request));
                self.handle.barrier.release(pin);
            }
            ApplyCommand::Probe { shard, hashes, reply } => {
                if let Ok(index) = self.replica(shard) {
                    let _ = reply.send(self.replicas[index].shard.probe_hashes(&hashes));
                }
            }
            ApplyCommand::Wake => {}
            ApplyCommand::Reload(cause) => return Err(Error::unavailable(cause.message)),
        }
        Ok(())
    }
}
