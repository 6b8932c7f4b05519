//! What a table keeps whatever its name and its columns: its log, its tasks and their queues.

mod room;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use keelstore_core::{Error, ErrorKind, Position, Result, ShardId, TableId};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

pub(crate) use room::Extent;

use crate::Progress;
use crate::catalog::{TablePulse, TableRecord};
use crate::checkpoint::Published;
use crate::figures::{Counts, Unsettled};
use crate::files::{Epochs, NewFiles};
use crate::fold::{self, Gate, Mail, Request};
use crate::health::HealthCell;
use crate::log::{self, Queued};
use crate::node::Node;
use room::Unfolded;

pub(crate) struct Body {
    pub id: TableId,
    pub shards: u32,
    pub is_keyed: bool,
    /// The latest that this process knows, for messages.
    pub name: Mutex<String>,
    pub node: Arc<Node>,
    pub epochs: Arc<Epochs>,
    /// Neither queue has a bound of its own: `wait_for_room` bounds the writes, and the others have
    /// one item for each caller that waits.
    pub appends: mpsc::UnboundedSender<Queued>,
    pub mail: mpsc::UnboundedSender<Mail>,
    /// The [`Self::fold_bytes`] of the log that is committed but not yet folded.
    pub backlog_bytes: AtomicU64,
    /// The same on other nodes, of what this one has committed.
    pub unfolded: Mutex<Unfolded>,
    pub health: HealthCell,
    /// The shards that are placed on this node, and how far the fold is with them.
    held: Mutex<Arc<BTreeSet<ShardId>>>,
    pub progress: Mutex<Progress>,
    pub counts: Mutex<Counts>,
    pub unsettled: Mutex<Vec<Unsettled>>,
    pub gate: Gate,
    pub published: Published,
    /// The last that `follow` saw, so that an idle fold is left asleep.
    followed: Mutex<TablePulse>,
}

impl Body {
    /// Starts the table's tasks. They end when the set is dropped.
    pub fn start(node: Arc<Node>, record: &TableRecord) -> (Arc<Self>, JoinSet<()>) {
        let (appends, writes) = mpsc::unbounded_channel();
        let (mail, inbox) = mpsc::unbounded_channel();
        let body = Arc::new(Self {
            id: record.id,
            name: Mutex::new(record.name.clone()),
            shards: record.schema.shards,
            is_keyed: record.schema.is_keyed(),
            held: Mutex::new(Arc::new(match node.cluster {
                None => (0..record.schema.shards).map(ShardId).collect(),
                Some(_) => BTreeSet::new(),
            })),
            node,
            epochs: Arc::default(),
            appends,
            mail,
            backlog_bytes: AtomicU64::new(0),
            unfolded: Mutex::default(),
            progress: Mutex::default(),
            counts: Mutex::default(),
            unsettled: Mutex::default(),
            gate: Gate::default(),
            published: Published::default(),
            health: HealthCell::default(),
            followed: Mutex::default(),
        });
        body.epochs.observe(record.epoch);
        let mut tasks = JoinSet::new();
        tasks.spawn(log::append(body.clone(), writes));
        tasks.spawn(fold::run(body.clone(), inbox));
        (body, tasks)
    }

    pub fn name(&self) -> String {
        self.name.lock().clone()
    }

    pub fn new_files(&self) -> NewFiles {
        NewFiles::new(self.node.clone(), self.id, self.epochs.clone())
    }

    pub fn held(&self) -> Arc<BTreeSet<ShardId>> {
        self.held.lock().clone()
    }

    /// Has the fold load these shards, and drop any others.
    pub fn hold(&self, shards: BTreeSet<ShardId>) {
        let shards = Arc::new(shards);
        if std::mem::replace(&mut *self.held.lock(), shards.clone()) != shards {
            let _ = self.mail.send(Mail::Wake);
        }
    }

    /// Another table may have its name by now.
    pub fn closed(&self) -> Error {
        let cause = format!("table {:?} was dropped, or the server is stopping", self.name());
        Error::new(ErrorKind::Outdated, cause)
    }

    /// Puts that in the place of the catalog's word that the table is gone.
    pub fn explain(&self, error: Error) -> Error {
        if error.kind == ErrorKind::NotFound { self.closed() } else { error }
    }

    /// Tells the fold of commits and checkpoints that nobody else will: another node's, or one that
    /// landed after its process died.
    pub async fn follow(&self, pulse: TablePulse) -> Result<()> {
        let last = *self.followed.lock();
        self.epochs.observe(pulse.epoch);
        self.published.observe_flushed(pulse.flushed);
        if pulse.head != last.head {
            let _ = self.mail.send(Mail::Head(pulse.head));
        }
        if pulse.checkpoints != last.checkpoints && !self.held().is_empty() {
            self.look_for_checkpoints().await?;
        }
        *self.followed.lock() = pulse;
        Ok(())
    }

    pub async fn look_for_checkpoints(&self) -> Result<()> {
        let state = self.node.world.catalog.table_state(self.id).await?;
        self.published.observe(state.checkpoints, &self.held());
        let _ = self.mail.send(Mail::Head(state.head.position));
        Ok(())
    }

    /// Where the log ends: no earlier than any write acknowledged before this call.
    pub async fn head(&self) -> Result<Position> {
        self.node.world.catalog.head(self.id).await.map_err(|error| self.explain(error))
    }

    /// Has the fold answer the request that `mail` sends.
    pub async fn ask<T>(
        &self,
        request: impl Fn(oneshot::Sender<Result<T>>) -> Request,
        mail: impl Fn(Request) -> Mail,
    ) -> Result<T> {
        loop {
            let (reply, answer) = oneshot::channel();
            self.mail.send(mail(request(reply))).map_err(|_| self.closed())?;
            // A fold that fails drops its requests with its state, and tells the next ones why.
            if let Ok(answer) = answer.await {
                return answer;
            }
        }
    }
}
