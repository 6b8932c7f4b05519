//! A node's duties in a cluster: it sends heartbeats, answers other nodes, and moves shards.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelstore_catalog::{
    CatalogChange, MirrorState, NodeRecord, Placement, ReplicaProgress, ReplicationState,
    SinkState, SourceState, TableRecord,
};
use keelstore_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep, timeout};

use super::{Engine, EngineState};
use crate::cluster::{
    Liveness, PlacedShards, PlacementInput, ReplicaMove, moves, plan, set_draining,
};
use crate::read::{PeerRequest, PeerResponse, RequestTarget, respond};
use crate::runtime::{Membership, ObservedNode, PeerReply};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The most attempts to change the placement. Each conflict means that another node's plan was
/// committed.
const PLANS_MAX: u32 = 8;
/// A node that has been dead for this long is no longer listed.
const FORGOTTEN_AFTER: Duration = Duration::from_hours(24);

/// An operator's instructions for one change of the placement.
#[derive(Clone, Copy, Default)]
pub(super) struct PlacementOrder<'a> {
    /// The name of a node, and whether it should start or stop draining.
    pub drain: Option<(&'a str, bool)>,
    /// Do not wait for dead nodes to come back.
    pub gives_up_on_the_dead: bool,
    pub is_dry_run: bool,
}

impl Engine {
    /// Answers a request that another node sent with [`Peers::ask`](crate::Peers::ask).
    pub async fn serve_peer(&self, request: &[u8]) -> PeerReply {
        PeerReply::of(async { self.respond_to(PeerRequest::decode(request)?).await }.await)
    }

    async fn respond_to(&self, ask: PeerRequest) -> Result<PeerResponse> {
        if ask.node != self.inner.node.name() {
            return Err(Error::unavailable("another node has its address"));
        }
        let (table, revision, pin, request) = match ask.target {
            RequestTarget::Table { table, revision, pin, request } => {
                (table, revision, pin, request)
            }
            RequestTarget::Node(request) => return Ok(self.answer_for_node(request)),
        };
        if self.inner.running.lock().revision < Some(revision) {
            self.inner.reconcile().await?;
        }
        let table = self.inner.running.lock().tables.get(&table).map(|(handle, _)| handle.clone());
        let is_stopping = || self.inner.running.lock().is_stopped;
        let answer = match table {
            Some(table) => respond(&table, pin, request).await,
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

    /// Returns once one of these nodes is considered dead. On one machine, it never returns.
    pub async fn lost(&self, nodes: &BTreeSet<String>) -> Error {
        match &self.inner.node.cluster {
            Some(cluster) => cluster.lost(nodes).await,
            None => std::future::pending().await,
        }
    }
}

impl EngineState {
    fn cluster(&self) -> &Membership {
        self.node.cluster.as_ref().expect("only a cluster's node gets here")
    }

    pub(super) fn record(&self, heartbeat: u64) -> NodeRecord {
        let (node, running) = (&self.node, self.running.lock());
        let progress = running.tables.iter().map(|(id, (table, _))| {
            (
                *id,
                ReplicaProgress {
                    epoch_max: table.storage.epochs.next(),
                    ..table.progress.lock().clone()
                },
            )
        });
        let outages =
            running.sources.iter().filter_map(|(id, (source, _))| Some((*id, source.outage()?)));
        let copies =
            || running.replications.iter().map(|(id, (replication, _))| (*id, replication));
        let outages = outages.chain(copies().filter_map(|(id, it)| Some((id, it.outage()?))));
        let outages = outages
            .chain(running.mirrors.iter().filter_map(|(id, (it, _))| Some((*id, it.outage()?))));
        let cluster = node.cluster.as_ref();
        NodeRecord {
            name: node.name().to_owned(),
            address: cluster.map(|cluster| cluster.member.address.clone()).unwrap_or_default(),
            version: VERSION.to_owned(),
            newest_format: node.settings.newest_format,
            process: cluster.map_or(0, |cluster| cluster.process),
            heartbeat,
            at: node.world.clock.now(),
            tables: progress.collect(),
            outages: outages.collect(),
            current_at: copies().filter_map(|(id, it)| Some((id, it.current_at()?))).collect(),
            pins: self.registries.pins.opened(),
            reads_files: node.storage.file_pins.try_write().is_err(),
            is_busy: node.memory.is_full_of_rows(),
            spare_keys: u64::MAX,
            spare_disk_bytes: node.storage.spare_disk_bytes(),
        }
    }

    /// Writes this node's record, and reads the others'.
    pub(super) async fn heartbeat(&self) -> Result<()> {
        let (node, cluster, asked) = (&self.node, self.cluster(), self.heartbeats.lock());
        // The wait for the lock needs a timeout: during an outage, each earlier caller would keep
        // the lock until its own attempt failed.
        let mut heartbeats = timeout(node.settings.failure_timeout(), asked)
            .await
            .map_err(|_| node.catalog_is_silent())?;
        *heartbeats += 1;
        let records = node.world.catalog.heartbeat(Arc::new(self.record(*heartbeats))).await;
        // Nothing depends on whether the heartbeat was stored, so an unknown outcome is an outage.
        let records = records.map_err(|error| match error.kind {
            ErrorKind::OutcomeUnknown => Error::unavailable(error.message),
            _ => error,
        })?;
        cluster.observe(records, node.world.clock.now(), &node.settings);
        let view = cluster.view();
        self.tables().iter().for_each(|table| table.observe(&view));
        self.registries.pins.expire(&view, 2 * node.settings.failure_timeout());
        node.memory.wake();
        Ok(())
    }

    pub(super) async fn send_heartbeats(self: Arc<Self>) {
        let tick = self.node.settings.tick;
        loop {
            sleep(tick / 20).await;
            let _ = timeout(tick / 2 - tick / 20, self.cluster().news.notified()).await;
            // `follow_catalog` reports an outage.
            let _ = self.heartbeat().await;
        }
    }

    pub(super) async fn keep_placing(self: Arc<Self>) {
        let (cluster, settings) = (self.cluster(), &self.node.settings);
        // For one failure timeout after it starts, this node cannot tell dead nodes from nodes that
        // are also starting.
        let started = Instant::now();
        loop {
            sleep(settings.tick / 2).await;
            if started.elapsed() < settings.failure_timeout() || !cluster.is_leader() {
                continue;
            }
            let mut result = self.place(PlacementOrder::default()).await.map(drop);
            for (name, seen) in &cluster.view().nodes {
                if seen.silence > FORGOTTEN_AFTER {
                    result = self
                        .node
                        .world
                        .catalog
                        .change(CatalogChange::ForgetNode(name.clone()))
                        .await;
                }
            }
            if let Some(error) = result.err().filter(|error| !error.is_retryable()) {
                tracing::warn!(error = error.message, "cannot place the shards");
            }
        }
    }

    /// Tells other nodes to release the pins of finished reads. A lost message does no harm,
    /// because the pin expires.
    pub(super) async fn send_releases(self: Arc<Self>) {
        let (peers, tick) = (&self.cluster().member.peers, self.node.settings.tick);
        let send = |(address, ask): (String, PeerRequest)| async move {
            let _ = timeout(tick, ask.send(&**peers, &address)).await;
        };
        let mut sending = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = sending.next() => {}
                releases = self.registries.pins.next_releases() => sending.extend(releases.into_iter().map(send)),
            }
        }
    }

    /// Moves the placement one step towards its goal. Returns the replica moves that are then in
    /// progress.
    pub(super) async fn place(&self, order: PlacementOrder<'_>) -> Result<Vec<ReplicaMove>> {
        for _ in 0..PLANS_MAX {
            match self.plan_once(order).await {
                Err(error) if error.kind == ErrorKind::Conflict => self.reconcile().await?,
                done => return done,
            }
        }
        Err(Error::unavailable("other nodes keep changing the placement; try again"))
    }

    async fn plan_once(&self, order: PlacementOrder<'_>) -> Result<Vec<ReplicaMove>> {
        let (cluster, settings) = (self.cluster(), &self.node.settings);
        // Read the placement together with the definitions that it belongs to. Read it before the
        // node records, so that it names no node that is missing from them.
        let (before, tables, sources) = {
            let running = self.running.lock();
            let mut tables = Vec::new();
            for TableRecord { id, schema, sharding, .. } in running.definitions.tables.iter() {
                let (replicas, bytes) =
                    (schema.replicas as usize, running.tables[id].0.shard_bytes());
                tables.extend(sharding.placed().map(|shards| PlacedShards {
                    table: *id,
                    shards,
                    replicas,
                    bytes,
                }));
            }
            let sources = running.sources.values().map(|(source, _)| &source.record);
            let sources = sources.filter(|record| record.state == SourceState::Running);
            let copies = running.replications.values().map(|(replication, _)| &replication.record);
            let copies = copies.filter(|record| record.state == ReplicationState::Running);
            let ids = sources.map(|record| record.id).chain(copies.map(|record| record.id));
            let mirrors =
                running.definitions.mirrors.iter().filter(|it| it.state == MirrorState::Running);
            let sinks =
                running.definitions.objects.sinks().filter(|it| it.1.state == SinkState::Running);
            let ids = ids.chain(mirrors.map(|it| it.id)).chain(sinks.map(|it| it.1.id));
            (cluster.view().placement.clone(), tables, ids.collect())
        };
        self.heartbeat().await?;
        let view = cluster.view();
        let liveness = |seen: &ObservedNode| match seen.is_live {
            true => Liveness::Live,
            false if order.gives_up_on_the_dead || seen.silence >= settings.absence_max => {
                Liveness::Gone
            }
            false => Liveness::Silent,
        };
        let nodes = view.nodes.iter().map(|(name, seen)| (name.clone(), liveness(seen))).collect();

        let (next, moves) = {
            let serves = |node: &str, table, shard| view.serves(node, table, shard);
            let (input, mut asked) =
                (PlacementInput { tables, sources, nodes, serves: &serves }, (*before).clone());
            if let Some((node, drains)) = order.drain {
                set_draining(&mut asked, node, drains, &input)?;
            }
            let next = plan(&asked, &input);
            let moves = moves(&before, &next, &input);
            (next, moves)
        };
        if next != *before && !order.is_dry_run {
            let next = Placement { revision: next.revision + 1, ..next };
            self.node.world.catalog.change(CatalogChange::Place(next)).await?;
            tracing::info!(moves = moves.len(), "the placement has changed");
            self.reconcile()
                .await
                .map_err(|error| Error { kind: ErrorKind::OutcomeUnknown, ..error })?;
        }
        Ok(moves)
    }
}
