//! A node with one table, `t`, and a script that drives it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use keelstore_catalog::{Catalog, Checkpoint, Receipt};
use keelstore_core::{
    Column, ColumnId, ColumnType, Digest, MergeRule, Op, Position, Result, TableDefinition, Upsert,
    Value,
};
use keelstore_engine::{ReplicaState, ReplicaStatus, Settings, Table, TableSnapshot};
use keelstore_sim::{Client, Event, Node, Request, Row, Sim, eventually, load, rows_of, simulate};
use keelstore_storage::checkpoint::CheckResult;

pub struct Harness {
    pub sim: Arc<Sim>,
    pub node: Node,
    pub client: Client,
    pub table: Arc<Table>,
}

pub fn scripted(script: impl AsyncFn(Arc<Sim>)) {
    with_seeds(1, script);
}

/// Runs a script once for each seed. The seed varies the delays of the calls that the script does
/// not pause with a breakpoint.
pub fn with_seeds(seeds: u64, script: impl AsyncFn(Arc<Sim>)) {
    for seed in 0..seeds {
        if let Some(failure) = simulate(seed, false, &script).failure {
            panic!("{}\n{failure}", simulate(seed, true, &script).trace.join("\n"));
        }
    }
}

pub fn quick() -> Settings {
    Settings { sweep_interval: Duration::from_secs(2), ..Settings::default() }
}

/// `k BIGINT PRIMARY KEY, n BIGINT MERGE SUM, notes TEXT[] MERGE APPEND`, in one shard.
pub fn counters() -> TableDefinition {
    let column = |id, name, ty, merge| Column { merge, ..Column::new(ColumnId(id), name, ty) };
    let columns = vec![
        column(1, "k", ColumnType::BigInt, None),
        column(2, "n", ColumnType::BigInt, Some(MergeRule::Sum)),
        column(3, "notes", ColumnType::Array(Box::new(ColumnType::Text)), Some(MergeRule::Append)),
    ];
    TableDefinition {
        key: vec![ColumnId(1)],
        upsert: Upsert::Partial,
        shards: 1,
        tombstone_ttl: Duration::from_hours(1),
        ..TableDefinition::new(columns)
    }
}

/// The columns of [`counters`], without a key and so without merge rules.
pub fn keyless() -> TableDefinition {
    let columns = counters().columns.into_iter().map(|column| Column { merge: None, ..column });
    TableDefinition { shards: 1, ..TableDefinition::new(columns.collect()) }
}

/// Returns an event that adds 1 to a key of [`counters`].
pub fn bump(key: i64) -> Event {
    Event { op: Op::Upsert, fields: vec![Some(Value::Integer(key)), Some(Value::Integer(1)), None] }
}

pub fn request(events: &[Event], key: Option<(&str, u128)>) -> Arc<Request> {
    let key = key.map(|(key, hash)| (key.to_owned(), hash));
    Arc::new(Request {
        table: "t".to_owned(),
        events: events.to_vec(),
        shape: None,
        batch_events: usize::MAX,
        key,
        rejects: 0,
        skips: true,
    })
}

impl Harness {
    pub async fn new(sim: &Arc<Sim>, definition: TableDefinition, settings: Settings) -> Self {
        let node = Node::start(sim, Arc::default(), settings);
        node.connect().await.engine.create_table("t", definition).await.unwrap();
        let harness = Self::on(sim, node).await;
        harness.table.wait_for_admission().await.unwrap();
        harness
    }

    /// Starts a cluster with these nodes, and waits until they all serve their replicas.
    pub async fn cluster<const N: usize>(
        sim: &Arc<Sim>,
        definition: TableDefinition,
        names: [&str; N],
    ) -> [Self; N] {
        let nodes = names.map(|name| Node::join(sim, name, Arc::default(), quick()));
        let clients = join_all(nodes.iter().map(Node::connect)).await;
        clients[0].engine.create_table("t", definition).await.unwrap();
        for client in &clients {
            client.engine.refresh().await.unwrap();
        }
        let harnesses = join_all(nodes.map(|node| Self::on(sim, node))).await;
        harnesses[0].settled().await;
        harnesses.try_into().ok().unwrap()
    }

    /// Waits until no replica is loading or leaving, and returns the node of each replica.
    pub async fn settled(&self) -> Vec<String> {
        let replicas = async || self.client.engine.replicas().await.unwrap();
        let stays =
            |replica: &ReplicaStatus| replica.state == ReplicaState::Serving && !replica.is_leaving;
        eventually("the replicas serve", async || replicas().await.iter().all(stays)).await;
        replicas().await.into_iter().map(|replica| replica.node).collect()
    }

    pub async fn on(sim: &Arc<Sim>, node: Node) -> Self {
        let client = node.connect().await;
        Self { sim: sim.clone(), table: client.engine.table("t").unwrap(), client, node }
    }

    /// Starts a node on another machine, and leaves this node as it is.
    pub fn successor(&self) -> Node {
        Node::start(&self.sim, Arc::default(), self.client.engine.settings().clone())
    }

    /// Crashes the node, and starts it again on the same machine.
    pub async fn restart(&mut self) {
        self.node.process.crash();
        let settings = self.client.engine.settings().clone();
        let node = Node::start(&self.sim, self.node.process.cache.clone(), settings);
        *self = Self::on(&self.sim, node).await;
    }

    pub async fn write(&self, events: &[Event]) -> Result<Receipt> {
        self.client.write(request(events, None)).await
    }

    /// Reads a snapshot without the oracle's check, because the model knows nothing of damage.
    pub async fn snapshot(&self) -> Result<Arc<TableSnapshot>> {
        Ok(self.table.read(None).await?.own().expect("this node holds every shard"))
    }

    pub async fn rows(&self) -> Result<Vec<Row>> {
        self.rows_in(&*self.snapshot().await?).await
    }

    pub async fn rows_in(&self, snapshot: &TableSnapshot) -> Result<Vec<Row>> {
        let parts = try_join_all(snapshot.parts().map(load)).await?;
        Ok(rows_of(self.table.schema(), parts.iter()))
    }

    /// Returns the rows, after the oracle has checked them against the model and every digest seen
    /// so far.
    pub async fn judged_rows(&self) -> Vec<Row> {
        rows_of(self.table.schema(), self.client.read("t", &[]).await.unwrap().parts())
    }

    pub async fn checks(&self) -> Vec<CheckResult> {
        let checks = self.table.check().await.unwrap();
        checks.into_iter().map(|check| check.contents.expect("it serves")).collect()
    }

    /// The table's digest, once every shard has passed its check.
    pub async fn digest(&self) -> Digest {
        let checks = self.checks().await;
        checks.iter().for_each(|check| assert_eq!(check.problem, None));
        checks.iter().map(|check| check.digest).sum()
    }

    pub async fn checkpoints(&self) -> Vec<Checkpoint> {
        self.sim.catalog.table_state(self.table.id()).await.unwrap().checkpoints
    }

    /// Flushes, then waits until the store and the cache hold the checkpoints' files and no other.
    pub async fn expect_no_garbage(&self) {
        self.table.flush().await.unwrap();
        let log = async || self.sim.catalog.read_log(self.table.id(), Position(0)).await.unwrap();
        eventually("the log is gone", async || log().await.is_empty()).await;
        eventually("no orphan file is left", async || self.node.has_no_orphans()).await;
    }
}
