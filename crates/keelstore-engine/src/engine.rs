//! The engine: the tables, views, sources and replications of one catalog, running in this process.
//!
//! The catalog says what exists. Each change goes there first, and `reconcile` then starts and
//! stops tasks to match. That also follows each pulse, so another node's change, or one
//! whose caller went away or whose outcome was unknown, still takes effect.

mod copies;
mod member;
mod nodes;
mod sources;
mod statements;
mod tables;
mod tasks;
mod users;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Error, ErrorKind, Micros, Result, SourceId, SqlState, TableId};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::body::Body;
use crate::catalog::{Change, RejectRecord};
use crate::health::Health;
use crate::node::Node;
use crate::replication::Replication;
use crate::source::Source;
use crate::{Memory, Reading, Settings, Table, Users, World};
pub use copies::CopyOptions;
pub use nodes::{NodeState, NodeStatus, ReplicaState, ReplicaStatus};

/// Of a statement or a write whose table is altered each time.
const ATTEMPTS_MAX: u32 = 16;

#[derive(Default)]
pub struct Names {
    pub tables: BTreeMap<String, Arc<Table>>,
    /// Each one's query.
    pub views: BTreeMap<String, String>,
}

/// Of one statement or write.
pub struct Attempts {
    count: u32,
    /// Of the definitions that the last one knew.
    revision: Option<u64>,
}

impl Attempts {
    /// For a statement that changes definitions as it goes, and so would always seem worth redoing.
    pub fn make_this_the_last(&mut self) {
        self.count = ATTEMPTS_MAX;
    }
}

/// Dropping it stops every task at once. That loses nothing: it is what a crash does.
pub struct Engine {
    inner: Arc<Inner>,
    background: Mutex<JoinSet<()>>,
}

struct Inner {
    node: Arc<Node>,
    running: Mutex<Running>,
    sweep_is_wanted: AtomicBool,
    /// How often this process has written its record. One writes at a time, so they land in order.
    beats: tokio::sync::Mutex<u64>,
}

#[derive(Default)]
struct Running {
    revision: Option<u64>,
    is_stopped: bool,
    names: Arc<Names>,
    users: Arc<Users>,
    tables: BTreeMap<TableId, (Arc<Body>, JoinSet<()>)>,
    sources: BTreeMap<SourceId, (Arc<Source>, JoinSet<()>)>,
    replications: BTreeMap<SourceId, (Arc<Replication>, JoinSet<()>)>,
}

impl Engine {
    /// Returns before the tables have loaded; a read or a write waits for its own.
    pub async fn open(world: World, settings: Settings) -> Result<Self> {
        claim_store(&world).await?;
        let node = Node::new(world, settings);
        let inner = Arc::new(Inner {
            node,
            running: Mutex::default(),
            sweep_is_wanted: true.into(),
            beats: 0.into(),
        });
        inner.reconcile().await?;
        let mut background = JoinSet::new();
        if inner.node.cluster.is_some() {
            inner.beat().await?;
            background.spawn(inner.clone().keep_beating());
            background.spawn(inner.clone().keep_placing());
            background.spawn(inner.clone().send_releases());
        }
        background.spawn(inner.clone().follow_catalog());
        background.spawn(inner.clone().collect());
        Ok(Self { inner, background: Mutex::new(background) })
    }

    /// Stops every task, and waits until they have ended.
    pub async fn stop(&self) {
        // With no users, anyone could do anything.
        let stopped = Running { is_stopped: true, users: self.users(), ..Running::default() };
        let Running { tables, sources, replications, .. } =
            std::mem::replace(&mut *self.inner.running.lock(), stopped);
        let background = std::mem::take(&mut *self.background.lock());
        let sets = sources
            .into_values()
            .map(|(_, tasks)| tasks)
            .chain(replications.into_values().map(|(_, tasks)| tasks))
            .chain(tables.into_values().map(|(_, tasks)| tasks));
        for mut tasks in sets.chain([background]).collect::<Vec<_>>() {
            tasks.shutdown().await;
        }
    }

    pub fn world(&self) -> &World {
        &self.inner.node.world
    }

    pub fn settings(&self) -> &Settings {
        &self.inner.node.settings
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.inner.node.memory
    }

    /// Background work slows down until this is dropped.
    pub fn running_query(&self) -> impl Send + use<> {
        self.inner.node.queries.clone()
    }

    pub fn now(&self) -> Micros {
        self.world().clock.now()
    }

    /// On one machine no table may still be recovering, though one may have failed. A cluster's
    /// node can ask the others, so it only needs the catalog.
    pub fn check_ready(&self) -> Result<()> {
        let node = &self.inner.node;
        match node.view().map(|view| view.seen_at) {
            None if self
                .inner
                .tables()
                .iter()
                .any(|table| table.health.get() == Health::Loading) =>
            {
                Err(Error::unavailable("tables are still being recovered"))
            }
            Some(seen_at) if seen_at.is_none_or(|at| at.elapsed() > node.settings.lease()) => {
                Err(node.catalog_is_silent())
            }
            _ => Ok(()),
        }
    }

    /// The snapshots that this node keeps under a read's pin.
    pub fn pinned(&self, pin: u64) -> Result<Arc<Reading>> {
        self.inner.node.pins.get(pin)
    }

    /// How many reads and copies it keeps snapshots for.
    pub fn pins_kept(&self) -> usize {
        self.inner.node.pins.kept() + self.inner.node.offers.kept()
    }

    /// Learns of every table, view and source that another node has defined so far.
    pub async fn refresh(&self) -> Result<()> {
        if self.inner.node.cluster.is_some() { self.inner.reconcile().await } else { Ok(()) }
    }

    /// The tables and views, all as they were at one moment.
    pub fn names(&self) -> Arc<Names> {
        self.inner.running.lock().names.clone()
    }

    pub fn users(&self) -> Arc<Users> {
        self.inner.running.lock().users.clone()
    }

    pub fn table(&self, name: &str) -> Result<Arc<Table>> {
        let running = self.inner.running.lock();
        match running.names.tables.get(name) {
            Some(table) => Ok(table.clone()),
            None if running.is_stopped => Err(Error::unavailable("the server is stopping")),
            None if running.names.views.contains_key(name) => {
                Err(SqlState::WrongObjectType.error(format!("{name:?} is a view, not a table")))
            }
            None => Err(Error::not_found("table", name)),
        }
    }

    pub fn attempts(&self) -> Attempts {
        Attempts { count: 0, revision: self.inner.running.lock().revision }
    }

    /// Whether to look the tables up again and start over, after this error. In a cluster, a table
    /// or a column that seems to be missing may just have been added elsewhere.
    pub async fn should_redo(&self, error: &Error, attempts: &mut Attempts) -> bool {
        let is_outdated = error.kind == ErrorKind::Outdated;
        let may_be_new = self.inner.node.cluster.is_some()
            && matches!(error.kind, ErrorKind::NotFound | ErrorKind::Invalid);
        attempts.count += 1;
        if !(is_outdated || may_be_new)
            || attempts.count >= ATTEMPTS_MAX
            || self.inner.reconcile().await.is_err()
        {
            return false;
        }
        let running = self.inner.running.lock();
        let known = std::mem::replace(&mut attempts.revision, running.revision);
        !running.is_stopped && (is_outdated || known != running.revision)
    }

    async fn change(&self, change: Change) -> Result<()> {
        self.follow(self.world().catalog.change(change).await).await
    }

    async fn follow(&self, changed: Result<()>) -> Result<()> {
        // Also after a conflict, which means that this process is behind.
        let reconciled = self.inner.reconcile().await;
        changed?;
        reconciled.map_err(|error| Error { kind: ErrorKind::OutcomeUnknown, ..error })?;
        // Only to be quick: if it fails, the steward does it.
        if self.inner.node.cluster.is_some() {
            let _ = self.inner.place(member::Order::default()).await;
        }
        Ok(())
    }

    /// A page of rejects, oldest first. Pass 0, then the last one's number, until none come.
    pub async fn rejects(&self, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>> {
        self.world().catalog.rejects(after).await
    }
}

fn check_name(name: &str) -> Result<()> {
    if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
        return Err(Error::invalid(format!("a name has 1 to {NAME_BYTES_MAX} bytes")));
    }
    Ok(())
}

/// Ties the store to the catalog. With another catalog, say a new one after the old was lost,
/// every file would look like an orphan and be deleted.
async fn claim_store(world: &World) -> Result<()> {
    let own = format!("catalog/{:016x}", world.catalog.identity());
    match &world.store.list("catalog").await?[..] {
        [] => world.store.put(&own, Vec::new()).await,
        claims if claims.contains(&own) => Ok(()),
        [other, ..] => {
            let advice = match world.member {
                None => "if the catalog's file was lost or replaced, put the right one back",
                Some(_) => "give --catalog and --store as the cluster's other nodes have them",
            };
            Err(Error::corrupt(format!(
                "the store belongs to {other}, and this is {own}; {advice}"
            )))
        }
    }
}

impl Inner {
    fn tables(&self) -> Vec<Arc<Body>> {
        self.running.lock().tables.values().map(|(body, _)| body.clone()).collect()
    }
}
