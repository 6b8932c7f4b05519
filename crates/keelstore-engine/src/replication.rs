//! Replications: each keeps a table as a copy of another deployment's, or fills it from a backup.
//!
//! - One commit makes a whole round visible, and moves the cursor. So the copy is always a state
//!   that its source once had, however often either side dies, and even if two nodes copy at a
//!   time.
//! - A split is finished by the transaction that records its staged rows.
//! - A table that is to replace another, or is being restored, has a name of its own until it is
//!   whole.
//!
//! The `link` gives rounds, and `copy` applies them.

mod copy;
mod end;
mod link;

use std::sync::Arc;

use keelstore_core::{ErrorKind, Micros, Position, Result, TableId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub(crate) use end::ending;
pub(crate) use link::describe;

use crate::catalog::{Change, ReplicationRecord};
use crate::node::Node;
use crate::world::Server;
use crate::{CarriedSource, Lineage, Table};
use link::Link;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicationDefinition {
    pub upstream: Upstream,
    pub lineage: Lineage,
    /// Random. The source keeps one round for it.
    pub reader: u64,
    /// `None` once its table has its name.
    pub takeover: Option<Takeover>,
    /// It is not to make its table writable: a restore was asked so, or PROMOTE has done that once.
    pub stays_read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Upstream {
    Table { server: Server, table: String },
    Backup { url: String },
}

/// The name that a table gets once it is whole, and the table that is then dropped, if it has that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Takeover {
    pub name: String,
    pub replaces: Option<TableId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicationState {
    Running,
    Paused,
    Failed(String),
    Promoted,
}

#[derive(Clone, Debug)]
pub struct ReplicationStatus {
    pub name: String,
    pub table: String,
    pub upstream: Upstream,
    pub state: ReplicationState,
    /// It is working on a round that has the whole table.
    pub is_copying: bool,
    /// Where it is running.
    pub node: Option<String>,
    /// What it is waiting out.
    pub outage: Option<String>,
    /// `None` until the first round is visible.
    pub source_position: Option<Position>,
    /// The copy has all that its source had acknowledged by then.
    pub current_at: Option<Micros>,
    /// Of the round that is being staged: how many are finished, and how many it has.
    pub splits: Option<(u64, u64)>,
    pub fresh_copies: u64,
    pub fresh_copy_cause: Option<String>,
    pub sources: Vec<CarriedSource>,
}

impl ReplicationStatus {
    /// `None` until the first round is visible, and once it is promoted.
    pub fn lag_seconds(&self, now: Micros) -> Option<f64> {
        let at = self.current_at.filter(|_| self.state != ReplicationState::Promoted)?;
        Some((now.0.saturating_sub(at.0).max(0) / 1000) as f64 / 1000.0)
    }
}

/// One generation of a replication, under one schema of its table.
pub(crate) struct Replication {
    pub record: ReplicationRecord,
    pub table: Arc<Table>,
    /// `None` unless it is running, and has been placed.
    runs_on: Option<String>,
    outage: Mutex<Option<String>>,
    /// Later than the cursor's, when rounds have brought nothing.
    current_at: Mutex<Option<Micros>>,
}

impl Replication {
    /// Starts copying, if it is running here. That ends when the set is dropped.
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

    fn node(&self) -> &Node {
        &self.table.body.node
    }

    /// Each step starts from the catalog's cursor, so nothing outlives an error.
    async fn run(self: Arc<Self>) {
        let (node, name) = (self.node(), &self.record.name);
        let link = Link::new(&node.world, &self.record.definition);
        loop {
            let (started, tick) = (Instant::now(), node.settings.tick);
            let Err(error) = self.step(&link).await else {
                *self.outage.lock() = None;
                sleep_until(started + link.interval(tick)).await;
                continue;
            };
            match error.kind {
                // It or its table has changed, or an earlier commit of ours has landed.
                ErrorKind::Conflict | ErrorKind::Outdated | ErrorKind::NotFound => {
                    node.changed.notify_one()
                }
                ErrorKind::Invalid | ErrorKind::AlreadyExists | ErrorKind::Bug => {
                    tracing::error!(
                        replication = name,
                        error = error.message,
                        "a replication has failed"
                    );
                    let state = ReplicationState::Failed(error.message);
                    // If this is lost, the next step ends in the same way.
                    let failed = ReplicationRecord { state, ..self.record.clone() };
                    let _ = self.change(Change::AlterReplication(failed)).await;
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

    async fn step(&self, link: &Link<'_>) -> Result<()> {
        let catalog = &*self.node().world.catalog;
        let (cursor, _) = catalog.replication_cursor(self.record.id).await?;
        let is_restore = matches!(self.record.definition.upstream, Upstream::Backup { .. });
        let is_whole = cursor.shown.as_ref().is_some_and(|shown| shown.is_last || !is_restore);
        if is_whole && self.record.definition.takeover.is_some() {
            // Readers of that name should not have to wait for the fold.
            self.table.inspect().await?;
            self.change(end::takeover(catalog, &self.record).await?).await
        } else if is_whole && is_restore {
            self.change(ending(catalog, &self.record, true).await?).await
        } else {
            self.copy(link, cursor).await
        }
    }

    async fn change(&self, change: Change) -> Result<()> {
        let changed = self.node().world.catalog.change(change).await;
        self.node().changed.notify_one();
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
        let (shown, staging) = (cursor.shown, cursor.staging);
        Ok(ReplicationStatus {
            name: self.record.name.clone(),
            table: self.table.body.name(),
            upstream: self.record.definition.upstream.clone(),
            state: self.record.state.clone(),
            is_copying: shown.is_none()
                || self.record.definition.takeover.is_some()
                || staging.as_ref().is_some_and(|round| round.is_whole()),
            node: self.runs_on.clone(),
            outage: self.outage().or_else(|| elsewhere?.outages.get(&id).cloned()),
            source_position: shown.as_ref().map(|shown| shown.position),
            current_at: current_at.max(shown.as_ref().map(|shown| shown.asked_at)),
            splits: staging.map(|round| (staged, round.splits.len() as u64)),
            fresh_copies: cursor.fresh_copies,
            fresh_copy_cause: cursor.fresh_copy_cause,
            sources: shown.map(|shown| shown.sources).unwrap_or_default(),
        })
    }
}
