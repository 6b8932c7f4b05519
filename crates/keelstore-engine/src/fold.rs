//! A table's fold task. It owns this node's replicas of the table's shards.
//!
//! - It applies the log in order, all shards in step, and checks that each entry follows the last.
//! - It answers a read only at a position that ends a commit, and only once it has reached where
//!   the catalog's log ended when the read began. Another process may have written there.
//! - Slow work runs elsewhere: merging in the pool, checkpoints and loads in tasks of their own.
//! - In a cluster it waits out an outage. After any other error it loads the checkpoints again.

mod apply;
mod gate;
mod placed;
mod replica;
mod requests;
mod schedule;

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, ErrorKind, Micros, Position, Result, Schema, Shard, ShardId};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

pub(crate) use gate::Gate;
pub use requests::{Reading, ShardReading};
pub(crate) use requests::{Request, Ticket};

use crate::Progress;
use crate::body::{Body, Extent};
use crate::catalog::TableState;
use crate::checkpoint::Written;
use crate::health::Health;
use crate::log::{Backlog, LogEnd, LogEntry, Shares};
use placed::Loading;
use replica::Replica;

/// Every position in it ends a commit.
pub(crate) enum Mail {
    /// The log now ends at `head`. `entries` are its last ones, to save reading them back.
    Committed { head: Position, entries: Vec<Ready>, backlog: Backlog },
    /// The log has reached this position, perhaps through another process.
    Head(Position),
    /// To be answered once this position is applied.
    Request(Position, Request),
    /// To be answered at this very position. It takes the place of the pin's hold on the [`Gate`].
    Pin { pin: u64, position: Position, request: Request },
    /// A hold has ended, or the placement has changed.
    Wake,
    /// The replicas hold damage, and must be loaded again.
    Reload(Error),
}

/// An entry on its way to the shards.
pub(crate) struct Ready {
    pub placed: LogEntry,
    /// `None` if its events must be read from its payload.
    pub shares: Option<Shares>,
}

type Inbox = mpsc::UnboundedReceiver<Mail>;

struct Fold {
    table: Arc<Body>,
    /// Otherwise its replicas are catching up with those that are.
    is_serving: bool,
    /// By shard.
    replicas: Vec<Replica>,
    loading: Loading,
    /// No replica is behind this.
    applied: LogEnd,
    /// As of `applied`.
    schema: Arc<Schema>,
    at_commit_end: bool,
    /// The last attempt to read the log met an outage.
    is_stalled: bool,
    /// The end of a commit, and no replica is past it.
    head: Position,
    /// Entries past `applied`, in order, perhaps with gaps.
    queue: VecDeque<Ready>,
    /// Each is dropped once its position is applied.
    backlogs: VecDeque<(Position, Backlog)>,
    /// Each is answered once its position is applied; a pin, before the next one is.
    requests: VecDeque<(Position, Request)>,
    pins: VecDeque<(Position, Request)>,
    checkpoints: JoinSet<Result<Written>>,
    last_expiry: Option<Micros>,
    /// When, and once which position is applied, a cut-off of retention may be asked for again.
    retain_after: (Instant, Position),
}

pub(crate) async fn run(table: Arc<Body>, mut inbox: Inbox) {
    loop {
        let error = match AssertUnwindSafe(serve(&table, &mut inbox)).catch_unwind().await {
            Ok(Err(error)) => error,
            Err(panic) => Error::from_panic(&*panic),
        };
        *table.progress.lock() =
            Progress { error: Some(error.message.clone()), ..Progress::default() };
        let error = error.at(format_args!("table {:?}", table.name()));
        if table.health.set(&Health::Failed(error.clone())) {
            tracing::error!(error = error.message, "a table is out of service");
        }
        let retry_at = Instant::now() + pause_after(&table, &error);
        while let Ok(Some(mail)) = timeout_at(retry_at, inbox.recv()).await {
            if let Mail::Request(_, request) | Mail::Pin { request, .. } = mail {
                request.fail(&error);
            }
        }
    }
}

/// Damage may be mended, by restoring a file, so even that is tried again.
fn pause_after(table: &Body, error: &Error) -> Duration {
    table.node.settings.tick * if error.is_retryable() { 1 } else { 10 }
}

/// Loads the table and folds its log, until an error.
async fn serve(table: &Arc<Body>, inbox: &mut Inbox) -> Result<Infallible> {
    let state = table.node.world.catalog.table_state(table.id).await?;
    // One machine has nobody else to ask, so its reads wait for the load.
    let shards = if table.node.cluster.is_none() { table.held() } else { Arc::default() };
    let Err(error) = async { Fold::load(table, &state, &shards).await?.work(inbox).await }.await;
    Err(explain(table, &state, error).await)
}

/// What a checkpoint newer than `state` has released may be gone. If it is damage, the next load
/// finds it.
async fn explain(table: &Body, state: &TableState, error: Error) -> Error {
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

impl Fold {
    async fn load(
        table: &Arc<Body>,
        state: &TableState,
        shards: &BTreeSet<ShardId>,
    ) -> Result<Self> {
        let world = &table.node.world;
        table.epochs.observe(state.epoch);
        let mut checkpoints: Vec<_> = shards.iter().map(|&shard| state.checkpoint(shard)).collect();
        let (applied, schema) = match checkpoints.iter().min_by_key(|oldest| oldest.end.position) {
            Some(oldest) => (oldest.end, oldest.schema.clone()),
            None => (state.head, state.first_schema.clone()),
        };
        // Then the shards also share the cells of added columns.
        for checkpoint in checkpoints.iter_mut().filter(|checkpoint| checkpoint.schema == schema) {
            checkpoint.schema = schema.clone();
        }
        let loads =
            checkpoints.into_iter().map(|checkpoint| Replica::load(table.clone(), checkpoint));
        let loads: Vec<_> = loads.collect();
        Ok(Self {
            table: table.clone(),
            is_serving: true,
            replicas: stream::iter(loads).buffered(world.pool.parallelism()).try_collect().await?,
            loading: Loading::default(),
            applied,
            schema,
            // If the log goes on, `head` holds reads back until a commit's end is reached anyway.
            at_commit_end: true,
            is_stalled: false,
            head: state.head.position,
            queue: VecDeque::new(),
            backlogs: VecDeque::new(),
            requests: VecDeque::new(),
            pins: VecDeque::new(),
            checkpoints: JoinSet::new(),
            last_expiry: None,
            retain_after: (Instant::now(), state.head.position),
        })
    }

    async fn work(&mut self, inbox: &mut Inbox) -> Result<Infallible> {
        let recovered = self.head;
        loop {
            while let Ok(mail) = inbox.try_recv() {
                self.receive(mail)?;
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
            if self.applied.position >= recovered {
                self.table.health.set(&Health::Serving);
            }
            self.answer_requests();
            self.start_checkpoints()?;
            self.request_expiry();
            self.request_retention();

            let wanted = self.pins.front().map_or(self.head, |(position, _)| *position);
            let (limit, held_until) = self.table.gate.clear(wanted);
            if self.applied.position < limit && !self.is_full() {
                self.apply_next(limit).await?;
                continue;
            }
            let needs_tick = self.loading.retry_at.is_some()
                || self.schema.retention.is_some()
                || self.replicas.iter().any(Replica::may_become_due);
            let next_tick = needs_tick.then(|| Instant::now() + self.table.node.settings.tick);
            let wake_at = next_tick.into_iter().chain(held_until).min();
            tokio::select! {
                biased;
                Some(mail) = inbox.recv() => self.receive(mail)?,
                Some(done) = self.checkpoints.join_next_with_id() => self.finish_checkpoint(done).await?,
                Some(done) = self.loading.task.join_next() => self.finish_loading(done),
                () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
            }
        }
    }

    /// A commit may be larger than memory. A checkpoint under way ends either way, so waiting for it
    /// cannot hold reads back for good.
    fn is_full(&self) -> bool {
        self.table.node.memory.is_full_of_rows() && !self.checkpoints.is_empty()
    }

    /// Where in `replicas` a shard's is.
    fn replica(&self, shard: ShardId) -> Result<usize> {
        let found = self.replicas.binary_search_by_key(&shard, Replica::id);
        found.map_err(|_| self.table.progress.lock().lacks(shard))
    }

    /// Publishes what writers need to size and to admit their entries, and readers to choose a node.
    fn report(&self) {
        let shards = || self.replicas.iter().map(|replica| &replica.shard);
        let (bytes, rows) =
            shards().map(Shard::bytes_and_rows).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        *self.table.unsettled.lock() = self.replicas.iter().map(Replica::unsettled).collect();
        let mut progress = self.table.progress.lock();
        progress.position = self.applied.position;
        progress.extent = Extent { bytes, rows, fixed_row_bytes: self.schema.fixed_row_bytes() };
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

    fn receive(&mut self, mail: Mail) -> Result<()> {
        match mail {
            Mail::Committed { head, entries, backlog } => {
                self.head = self.head.max(head);
                self.queue.extend(entries);
                self.backlogs.push_back((head, backlog));
            }
            Mail::Head(head) => self.head = self.head.max(head),
            Mail::Request(head, request) => {
                self.head = self.head.max(head);
                self.requests.push_back((self.head, request));
            }
            Mail::Pin { pin, position, request } => {
                self.head = self.head.max(position);
                let place = self.pins.partition_point(|(earlier, _)| *earlier <= position);
                self.pins.insert(place, (position, request));
                self.table.gate.release(pin);
            }
            Mail::Wake => {}
            Mail::Reload(cause) => return Err(Error::unavailable(cause.message)),
        }
        Ok(())
    }
}
