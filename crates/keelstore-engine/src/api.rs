//! The engine: the tables, views, sources and replications of one catalog, running in this process.
//!
//! The catalog defines what exists. Each change is written there first, and `reconcile` then starts
//! and stops tasks to match. `reconcile` also runs when a poll of the catalog heads finds a new
//! revision. So a change takes effect even if another node made it, its caller went away, or its
//! outcome was unknown.

mod backups;
mod drafts;
mod dropped;
mod member;
mod mirrors;
mod names;
mod nodes;
mod passwords;
mod replications;
mod restore;
mod shards;
mod sinks;
mod sources;
mod statements;
mod tables;
mod tasks;
mod transaction;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use keelstore_catalog::{CatalogChange, Definitions, RejectRecord, Users};
use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Error, ErrorKind, Micros, Result, SourceId, TableId};
use keelstore_storage::CacheMetrics;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

pub use backups::{BackupOptions, BackupStatus};
pub use drafts::TemporarySchema;
pub use dropped::DroppedTable;
pub use names::{LiveViewOf, Names};
pub use nodes::{NodeState, NodeStatus, ReplicaState, ReplicaStatus};
pub use replications::ReplicationOptions;
pub use sinks::SinkStatus;
pub use tables::Vacuumed;
pub use transaction::{Savepoint, Transaction};

use crate::apply::TableSnapshot;
use crate::mirror::Mirror;
use crate::read::{NodeRegistries, TableHandle};
use crate::replication::Replication;
use crate::runtime::{Health, Memory, NodeContext, Settings, Statements, World};
use crate::sink::Sink;
use crate::source::Source;
use crate::table::Table;
use crate::wal::TransactionWriter;

/// The most attempts at a statement or a write whose table is altered during each attempt.
const ATTEMPTS_MAX: u32 = 16;

/// Tracks the attempts at one statement or write.
pub struct Attempts {
    count: u32,
    /// The revision of the definitions that the last attempt saw.
    revision: Option<u64>,
}

impl Attempts {
    /// Prevents further retries. A statement that changes definitions as it runs needs this,
    /// because its own changes would always make a retry seem worthwhile.
    pub fn make_this_the_last(&mut self) {
        self.count = ATTEMPTS_MAX;
    }
}

/// The running database. Dropping it stops every task at once, as a crash would, and loses no data.
pub struct Engine {
    inner: Arc<EngineState>,
    background: Mutex<JoinSet<()>>,
}

struct EngineState {
    node: Arc<NodeContext>,
    registries: NodeRegistries,
    statements: Arc<Statements>,
    transactions: TransactionWriter,
    /// The runtime for the tasks of tables and sources, even if the statement that created them ran
    /// on another runtime.
    runtime: tokio::runtime::Handle,
    running: Mutex<Running>,
    sweep_is_wanted: AtomicBool,
    resharding_is_due: Notify,
    /// The number of heartbeats that this process has sent. The lock allows one at a time, so they
    /// reach the catalog in order.
    heartbeats: tokio::sync::Mutex<u64>,
}

#[derive(Default)]
struct Running {
    revision: Option<u64>,
    is_stopped: bool,
    /// The committed definitions, with their passwords decrypted.
    definitions: Arc<Definitions>,
    names: Arc<Names>,
    users: Arc<Users>,
    tables: BTreeMap<TableId, (Arc<TableHandle>, JoinSet<()>)>,
    /// The tables that do not have the number of shards that they should.
    resharding: BTreeSet<TableId>,
    sources: BTreeMap<SourceId, (Arc<Source>, JoinSet<()>)>,
    replications: BTreeMap<SourceId, (Arc<Replication>, JoinSet<()>)>,
    mirrors: BTreeMap<SourceId, (Arc<Mirror>, JoinSet<()>)>,
    sinks: BTreeMap<SourceId, (Arc<Sink>, JoinSet<()>)>,
}

impl Engine {
    /// Starts the engine. Returns before the tables have loaded: a read or a write waits for the
    /// table that it uses.
    pub async fn open(world: World, settings: Settings) -> Result<Self> {
        claim_store(&world).await?;
        upgrade::migrate_at_start(&world, &settings).await?;
        let node = NodeContext::new(world, settings);
        if let Err(error) = passwords::protect(&node).await? {
            tracing::warn!(
                error = error.message,
                "cannot erase old passwords; the next start tries again"
            );
        }
        let inner = Arc::new(EngineState {
            node,
            registries: NodeRegistries::default(),
            statements: Arc::default(),
            transactions: TransactionWriter::default(),
            runtime: tokio::runtime::Handle::current(),
            running: Mutex::default(),
            sweep_is_wanted: true.into(),
            resharding_is_due: Notify::new(),
            heartbeats: 0.into(),
        });
        inner.reconcile().await?;
        let mut background = JoinSet::new();
        if inner.node.cluster.is_some() {
            inner.heartbeat().await?;
            background.spawn(inner.clone().send_heartbeats());
            background.spawn(inner.clone().keep_placing());
            background.spawn(inner.clone().send_releases());
        }
        background.spawn(inner.clone().follow_catalog());
        background.spawn(inner.clone().collect());
        background.spawn(inner.clone().keep_backing_up());
        background.spawn(inner.clone().keep_resharding());
        Ok(Self { inner, background: Mutex::new(background) })
    }

    /// Stops every task, and waits until they have ended.
    pub async fn stop(&self) {
        // Keep the users: an empty list would turn authentication off.
        let names = Arc::new(Names::of_a_stopped_engine());
        let stopped =
            Running { is_stopped: true, names, users: self.users(), ..Running::default() };
        let Running { tables, sources, replications, mirrors, sinks, .. } =
            std::mem::replace(&mut *self.inner.running.lock(), stopped);
        let background = std::mem::take(&mut *self.background.lock());
        let sets = sources
            .into_values()
            .map(|(_, tasks)| tasks)
            .chain(replications.into_values().map(|(_, tasks)| tasks))
            .chain(mirrors.into_values().map(|(_, tasks)| tasks))
            .chain(sinks.into_values().map(|(_, tasks)| tasks))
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

    pub fn cache(&self) -> CacheMetrics {
        self.inner.node.storage.cache_metrics()
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.inner.node.memory
    }

    /// Marks a query as running. Background work slows down until the returned guard is dropped.
    pub fn running_query(&self) -> impl Send + use<> {
        self.inner.node.queries.clone()
    }

    /// Whether this node does the work that only one node of a cluster should do. For a moment, two may think so.
    pub fn is_leader(&self) -> bool {
        self.inner.node.is_leader()
    }

    pub fn node_name(&self) -> &str {
        self.inner.node.name()
    }

    pub fn now(&self) -> Micros {
        self.world().clock.now()
    }

    /// Checks that this node can serve requests. On one machine, no table may still be recovering,
    /// though one may have failed. A cluster node can read from other nodes, so it only needs the
    /// catalog.
    pub fn check_ready(&self) -> Result<()> {
        let node = &self.inner.node;
        match node.view().map(|view| view.observed_at) {
            None if self
                .inner
                .tables()
                .iter()
                .any(|table| table.health.get() == Health::Loading) =>
            {
                Err(Error::unavailable("tables are still being recovered"))
            }
            Some(observed_at)
                if observed_at.is_none_or(|at| at.elapsed() > node.settings.failure_timeout()) =>
            {
                Err(node.catalog_is_silent())
            }
            _ => Ok(()),
        }
    }

    /// The snapshots that this node keeps under a read's pin.
    pub fn pinned(&self, pin: u64) -> Result<Arc<TableSnapshot>> {
        self.inner.registries.pins.get(pin)
    }

    /// The number of pins and export leases for which this node keeps snapshots.
    pub fn pins_kept(&self) -> usize {
        self.inner.registries.pins.kept() + self.inner.registries.leases.kept()
    }

    /// Loads the definitions of all tables, views and sources that other nodes have created so far.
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

    /// Finds a table that any client may name. The name of one in `public` may start with that schema.
    pub fn table(&self, name: &str) -> Result<Arc<Table>> {
        let names = self.names();
        let own = name.strip_prefix("public.").filter(|own| {
            !names.has_relation(name) && names.objects.split(own).0 == keelstore_catalog::PUBLIC
        });
        match names.temporary.contains_key(name) {
            true => Err(Error::not_found("table", name)),
            false => names.table(own.unwrap_or(name)),
        }
    }

    pub fn attempts(&self) -> Attempts {
        Attempts { count: 0, revision: self.inner.running.lock().revision }
    }

    /// Whether the caller should look its tables up again and retry after this error. In a cluster,
    /// a table or a column that seems to be missing may just have been added on another node.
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

    /// Returns a page of rejects, oldest first. Pass 0 for the first page, then the number of the
    /// last reject returned, until a page is empty.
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

impl EngineState {
    async fn change(&self, change: CatalogChange) -> Result<()> {
        self.follow(self.node.change(change).await).await
    }

    async fn follow(&self, changed: Result<()>) -> Result<()> {
        // Reconcile even if the change failed: a conflict means that this process is behind.
        let reconciled = self.reconcile().await;
        changed?;
        reconciled.map_err(|error| Error { kind: ErrorKind::OutcomeUnknown, ..error })?;
        // Placing shards here only saves time. If it fails, the leader places them.
        if self.node.cluster.is_some() {
            let _ = self.place(member::PlacementOrder::default()).await;
        }
        Ok(())
    }

    fn tables(&self) -> Vec<Arc<TableHandle>> {
        self.running.lock().tables.values().map(|(handle, _)| handle.clone()).collect()
    }
}
