//! Replications: each keeps a replica table in step with a table of another deployment, or fills a
//! table from a backup.
//!
//! - One commit makes a whole delta visible, and moves the cursor. So the replica table is always
//!   in a state that its source once had, however often either side dies, and even if two nodes run
//!   the replication at the same time.
//! - A split is finished by the transaction that records its staged rows.
//! - A table that is to replace another, or is being restored, has a temporary name until it is
//!   complete.
//!
//! On the source, `export` makes snapshot deltas, and `serve` sends them to other deployments. A
//! `backup` keeps them as files, listed in a `manifest` of its `folder`. On the replica, `upstream` fetches
//! deltas from either, and `install` commits them.

mod backup;
mod database;
mod end;
mod export;
mod folder;
mod inspect;
mod install;
mod manifest;
mod protocol;
mod serve;
mod upstream;

use std::sync::Arc;

use keelstore_catalog::{
    CatalogChange, ExportedSource, ReplicationRecord, ReplicationState, Upstream,
};
use keelstore_core::{ErrorKind, Micros, Position, Result};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub use backup::BackupSummary;
pub(crate) use backup::back_up;
pub(crate) use database::back_up_database;
pub(crate) use end::ending;
pub(crate) use folder::Backup;
pub use inspect::{CheckedBackup, KeptBackup};
pub(crate) use inspect::{check_backup, list_backups};
pub(crate) use manifest::{BackedUpTable, DatabaseBackup, subfolder};
pub(crate) use serve::serve_request;
pub(crate) use upstream::describe;

use crate::runtime::NodeContext;
use crate::table::Table;
use upstream::UpstreamClient;

#[derive(Clone, Debug)]
pub struct ReplicationStatus {
    pub name: String,
    pub table: String,
    pub upstream: Upstream,
    pub state: ReplicationState,
    /// Whether the replication is working on a delta that contains the whole table.
    pub is_copying: bool,
    /// The node that runs the replication.
    pub node: Option<String>,
    /// The error that the replication is retrying, if any.
    pub outage: Option<String>,
    /// The position reached in the source's log. `None` until the first delta is visible.
    pub source_position: Option<Position>,
    /// The replica table has every write that its source had acknowledged by this time.
    pub current_at: Option<Micros>,
    /// The finished and the total number of splits in the delta that is being staged.
    pub splits: Option<(u64, u64)>,
    pub fresh_copies: u64,
    pub fresh_copy_cause: Option<String>,
    pub sources: Vec<ExportedSource>,
}

impl ReplicationStatus {
    /// The replication lag. `None` until the first delta is visible, and after promotion.
    pub fn lag_seconds(&self, now: Micros) -> Option<f64> {
        let at = self.current_at.filter(|_| self.state != ReplicationState::Promoted)?;
        Some((now.0.saturating_sub(at.0).max(0) / 1000) as f64 / 1000.0)
    }
}

/// One generation of a replication, under one schema of its table.
pub(crate) struct Replication {
    pub record: ReplicationRecord,
    pub table: Arc<Table>,
    /// The node that runs the replication. `None` unless it is running and has been placed.
    runs_on: Option<String>,
    outage: Mutex<Option<String>>,
    /// When the source last had nothing new. Empty deltas are not always committed, so this can be
    /// later than the time in the cursor.
    current_at: Mutex<Option<Micros>>,
}

impl Replication {
    /// Starts the replication's task, if it is placed on this node. The task ends when the returned
    /// set is dropped.
    pub fn start(
        record: ReplicationRecord,
        table: Arc<Table>,
        runs_on: Option<String>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let (outage, current_at, mut tasks) = (Mutex::default(), Mutex::default(), JoinSet::new());
        let replication = Arc::new(Self { record, table, runs_on, outage, current_at });
        if replication.runs_on.as_deref() == Some(replication.node().name()) {
            tasks.spawn(replication.clone().run());
        }
        (replication, tasks)
    }

    pub fn is_as(&self, record: &ReplicationRecord, table: &Table, node: &Option<String>) -> bool {
        self.record.generation == record.generation
            && self.table.schema == table.schema
            && self.runs_on == *node
    }

    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    pub fn current_at(&self) -> Option<Micros> {
        *self.current_at.lock()
    }

    fn node(&self) -> &NodeContext {
        &self.table.handle.node
    }

    /// Runs the replication. Each step starts from the catalog's cursor, so no state survives an
    /// error.
    async fn run(self: Arc<Self>) {
        let (node, name) = (self.node(), &self.record.name);
        let upstream = UpstreamClient::new(&node.world, &self.record.definition);
        loop {
            let (started, tick) = (Instant::now(), node.settings.tick);
            let Err(error) = self.step(&upstream).await else {
                *self.outage.lock() = None;
                sleep_until(started + upstream.interval(tick)).await;
                continue;
            };
            match error.kind {
                // The replication or its table has changed, or an earlier commit of ours succeeded.
                ErrorKind::Conflict | ErrorKind::Outdated | ErrorKind::NotFound => {
                    node.definitions_changed.notify_one()
                }
                ErrorKind::Invalid | ErrorKind::AlreadyExists | ErrorKind::Bug => {
                    tracing::error!(
                        replication = name,
                        error = error.message,
                        "a replication has failed"
                    );
                    let state = ReplicationState::Failed(error.message);
                    // If this change is lost, the next step fails in the same way and repeats it.
                    let failed = ReplicationRecord { state, ..self.record.clone() };
                    let _ = self.change(CatalogChange::AlterReplication(failed)).await;
                }
                _ => {
                    if self.outage.lock().replace(error.message.clone()).is_none() {
                        tracing::warn!(
                            replication = name,
                            error = error.message,
                            "a replication is retrying"
                        );
                    }
                }
            }
            sleep_until(Instant::now() + tick / 2).await;
        }
    }

    async fn step(&self, upstream: &UpstreamClient<'_>) -> Result<()> {
        let catalog = &*self.node().world.catalog;
        let (cursor, _) = catalog.replication_cursor(self.record.id).await?;
        let is_restore = matches!(self.record.definition.upstream, Upstream::Backup { .. });
        let is_whole =
            cursor.applied.as_ref().is_some_and(|applied| applied.is_last || !is_restore);
        if is_whole && self.record.definition.takeover.is_some() {
            // Wait for the applier now, so that readers need not wait once the table has its name.
            self.table.inspect().await?;
            self.change(end::takeover(catalog, &self.record).await?).await
        } else if is_whole && is_restore {
            self.change(ending(catalog, &self.record, true).await?).await
        } else {
            self.copy(upstream, cursor).await
        }
    }

    async fn change(&self, change: CatalogChange) -> Result<()> {
        let changed = self.node().change(change).await;
        self.node().definitions_changed.notify_one();
        changed
    }

    pub async fn status(&self) -> Result<ReplicationStatus> {
        let (node, id) = (self.node(), self.record.id);
        let (cursor, staged) = node.world.catalog.replication_cursor(id).await?;
        let view = node.view();
        let elsewhere = self.runs_on.as_ref().filter(|name| *name != node.name());
        let elsewhere = elsewhere.and_then(|name| view.as_ref()?.live(name));
        let current_at =
            self.current_at().or(elsewhere.and_then(|it| it.current_at.get(&id).copied()));
        let (applied, staging) = (cursor.applied, cursor.staging);
        Ok(ReplicationStatus {
            name: self.record.name.clone(),
            table: self.table.handle.name(),
            upstream: self.record.definition.upstream.clone(),
            state: self.record.state.clone(),
            is_copying: applied.is_none()
                || self.record.definition.takeover.is_some()
                || staging.as_ref().is_some_and(|delta| delta.is_whole()),
            node: self.runs_on.clone(),
            outage: self.outage().or_else(|| elsewhere?.outages.get(&id).cloned()),
            source_position: applied.as_ref().map(|applied| applied.position),
            current_at: current_at.max(applied.as_ref().map(|applied| applied.asked_at)),
            splits: staging.map(|delta| (staged, delta.splits.len() as u64)),
            fresh_copies: cursor.fresh_copies,
            fresh_copy_cause: cursor.fresh_copy_cause,
            sources: applied.map(|applied| applied.sources).unwrap_or_default(),
        })
    }
}
