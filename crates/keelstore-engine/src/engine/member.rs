//! What a node does for being in a cluster: it beats, answers the others, and moves shards.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelstore_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep, timeout};

use super::{Engine, Inner};
use crate::catalog::Change;
use crate::cluster::{Cluster, Demand, Liveness, Seen, moves, plan};
use crate::read::About;
use crate::{
    Answer, Ask, Move, NodeRecord, Placement, Progress, ReplicationState, SourceState, read,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Each lost race is another node's plan that was made.
const PLANS_MAX: u32 = 8;
/// A node that has been dead for this long is no longer listed.
const FORGOTTEN_AFTER: Duration = Duration::from_hours(24);

/// What an operator wants beyond the usual.
#[derive(Clone, Copy, Default)]
pub(super) struct Order<'a> {
    /// A node, and whether it is to drain.
    pub drain: Option<(&'a str, bool)>,
    /// Do not wait for dead nodes to come back.
    pub gives_up_on_the_dead: bool,
    pub is_dry_run: bool,
}

impl Engine {
    /// Serves another node's [`Peers::ask`](crate::world::Peers::ask).
    pub async fn answer(&self, ask: Ask) -> Result<Answer> {
        if ask.node != self.inner.node.name() {
            return Err(Error::unavailable("another node has its address"));
        }
        let (table, revision, pin, question) = match ask.about {
            About::Table { table, revision, pin, question } => (table, revision, pin, question),
            About::Node(question) => return Ok(self.answer_for_node(question)),
        };
        if self.inner.running.lock().revision < Some(revision) {
            self.inner.reconcile().await?;
        }
        let table = self.inner.running.lock().tables.get(&table).map(|(body, _)| body.clone());
        let is_stopping = || self.inner.running.lock().is_stopped;
        let answer = match table {
            Some(table) => read::answer(&table, pin, question).await,
            None => Err(Error::outdated()),
        };
        answer.map_err(
            |error| if is_stopping() { Error::unavailable("it is stopping") } else { error },
        )
    }

    /// Whether some live node runs another version of the program.
    pub fn is_being_upgraded(&self) -> bool {
        let view = self.inner.node.view();
        view.is_some_and(|view| view.live_nodes().any(|node| node.version != VERSION))
    }

    /// Returns once one of these nodes is taken for dead; on one machine, never.
    pub async fn lost(&self, nodes: &BTreeSet<String>) -> Error {
        match &self.inner.node.cluster {
            Some(cluster) => cluster.lost(nodes).await,
            None => std::future::pending().await,
        }
    }
}

impl Inner {
    fn cluster(&self) -> &Cluster {
        self.node.cluster.as_ref().expect("only a cluster's node gets here")
    }

    pub(super) fn record(&self, beat: u64) -> NodeRecord {
        let (node, running) = (&self.node, self.running.lock());
        let progress = running.tables.iter().map(|(id, (table, _))| {
            (*id, Progress { epoch_max: table.epochs.next(), ..table.progress.lock().clone() })
        });
        let outages =
            running.sources.iter().filter_map(|(id, (source, _))| Some((*id, source.outage()?)));
        let copies =
            || running.replications.iter().map(|(id, (replication, _))| (*id, replication));
        let outages = outages.chain(copies().filter_map(|(id, it)| Some((id, it.outage()?))));
        let cluster = node.cluster.as_ref();
        NodeRecord {
            name: node.name().to_owned(),
            address: cluster.map(|cluster| cluster.member.address.clone()).unwrap_or_default(),
            version: VERSION.to_owned(),
            process: cluster.map_or(0, |cluster| cluster.process),
            beat,
            at: node.world.clock.now(),
            tables: progress.collect(),
            outages: outages.collect(),
            current_at: copies().filter_map(|(id, it)| Some((id, it.current_at()?))).collect(),
            pins: node.pins.opened(),
            reads_files: node.file_pins.try_write().is_err(),
            is_busy: node.memory.is_full_of_rows(),
            spare_keys: node.memory.spare_keys(),
            spare_disk_bytes: node.spare_disk_bytes(),
        }
    }

    /// Writes this node's record, and reads the others'.
    pub(super) async fn beat(&self) -> Result<()> {
        let (node, cluster, asked) = (&self.node, self.cluster(), self.beats.lock());
        // Behind others that wait out an outage, each in turn, the wait would have no bound.
        let mut beats =
            timeout(node.settings.lease(), asked).await.map_err(|_| node.catalog_is_silent())?;
        *beats += 1;
        let records = node.world.catalog.beat(Arc::new(self.record(*beats))).await;
        // Whether it landed or not, nothing depends on it.
        let records = records.map_err(|error| match error.kind {
            ErrorKind::OutcomeUnknown => Error::unavailable(error.message),
            _ => error,
        })?;
        cluster.see(records, node.world.clock.now(), &node.settings);
        let view = cluster.view();
        self.tables().iter().for_each(|table| table.see(&view));
        node.pins.expire(&view, 2 * node.settings.lease());
        node.memory.wake();
        Ok(())
    }

    pub(super) async fn keep_beating(self: Arc<Self>) {
        let tick = self.node.settings.tick;
        loop {
            sleep(tick / 20).await;
            let _ = timeout(tick / 2 - tick / 20, self.cluster().news.notified()).await;
            // `follow_catalog` reports an outage.
            let _ = self.beat().await;
        }
    }

    pub(super) async fn keep_placing(self: Arc<Self>) {
        let (cluster, settings) = (self.cluster(), &self.node.settings);
        // Until then it cannot tell which nodes are dead, and which are starting as it is.
        let started = Instant::now();
        loop {
            sleep(settings.tick / 2).await;
            if started.elapsed() < settings.lease() || !cluster.is_steward() {
                continue;
            }
            let mut result = self.place(Order::default()).await.map(drop);
            for (name, seen) in &cluster.view().nodes {
                if seen.silence > FORGOTTEN_AFTER {
                    result = self.node.world.catalog.change(Change::ForgetNode(name.clone())).await;
                }
            }
            if let Some(error) = result.err().filter(|error| !error.is_retryable()) {
                tracing::warn!(error = error.message, "cannot place the shards");
            }
        }
    }

    /// A release that is lost does no harm: the pin expires.
    pub(super) async fn send_releases(self: Arc<Self>) {
        let (peers, tick) = (&self.cluster().member.peers, self.node.settings.tick);
        let send = |(address, ask): (String, Ask)| async move {
            let _ = timeout(tick, peers.ask(&address, ask)).await;
        };
        let mut sending = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = sending.next() => {}
                releases = self.node.pins.next_releases() => sending.extend(releases.into_iter().map(send)),
            }
        }
    }

    /// Takes the placement a step towards what it should be. Gives the moves that are then under
    /// way.
    pub(super) async fn place(&self, order: Order<'_>) -> Result<Vec<Move>> {
        for _ in 0..PLANS_MAX {
            match self.plan_once(order).await {
                Err(error) if error.kind == ErrorKind::Conflict => self.reconcile().await?,
                done => return done,
            }
        }
        Err(Error::unavailable("other nodes keep changing the placement; try again"))
    }

    async fn plan_once(&self, order: Order<'_>) -> Result<Vec<Move>> {
        let (cluster, settings) = (self.cluster(), &self.node.settings);
        // The placement comes with the definitions that it is of, and before the records, so that
        // it names no node that those lack.
        let (before, tables, sources) = {
            let running = self.running.lock();
            let tables = running.names.tables.values();
            let mut tables: Vec<_> = tables
                .map(|t| (t.id(), t.schema.shards as usize, t.schema.replicas as usize))
                .collect();
            tables.sort();
            let sources = running.sources.values().map(|(source, _)| &source.record);
            let sources = sources.filter(|record| record.state == SourceState::Running);
            let copies = running.replications.values().map(|(replication, _)| &replication.record);
            let copies = copies.filter(|record| record.state == ReplicationState::Running);
            let ids = sources.map(|record| record.id).chain(copies.map(|record| record.id));
            (cluster.view().placement.clone(), tables, ids.collect())
        };
        self.beat().await?;
        let view = cluster.view();
        let liveness = |seen: &Seen| match seen.is_live {
            true => Liveness::Live,
            false if order.gives_up_on_the_dead || seen.silence >= settings.absence_max => {
                Liveness::Gone
            }
            false => Liveness::Silent,
        };
        let nodes = view.nodes.iter().map(|(name, seen)| (name.clone(), liveness(seen))).collect();

        let (next, moves) = {
            let serves = |node: &str, table, shard| view.serves(node, table, shard);
            let (demand, mut asked) =
                (Demand { tables, sources, nodes, serves: &serves }, (*before).clone());
            if let Some((node, drains)) = order.drain {
                asked.set_draining(node, drains, &demand)?;
            }
            let next = plan(&asked, &demand);
            let moves = moves(&before, &next, &demand);
            (next, moves)
        };
        if next != *before && !order.is_dry_run {
            let next = Placement { revision: next.revision + 1, ..next };
            self.node.world.catalog.change(Change::Place(next)).await?;
            tracing::info!(moves = moves.len(), "the placement has changed");
            self.reconcile()
                .await
                .map_err(|error| Error { kind: ErrorKind::OutcomeUnknown, ..error })?;
        }
        Ok(moves)
    }
}
