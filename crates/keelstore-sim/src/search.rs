//! The random run: clients, producers and an operator work while faults are injected.

mod cluster;
mod follower;
mod mirror;
mod operator;
mod recovery;
mod sinks;
mod upgrade;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::BoxFuture;
use keelstore_catalog::SourceState;
use keelstore_core::Result;
use tokio::time::{sleep, timeout};

use crate::faults::Fault;
use crate::plan::{Plan, TablePlan};
use crate::run::{note, reach};
use crate::workload::pick;
use crate::{Client, Cut, Files, Node, Rare, Request, Sim};
use operator::{alter, create, reset, set_read_only, set_state};

/// Without a cluster, frozen nodes run beside their successors. This limits their total number.
const NODES_MAX: usize = 3;

type Operation = BoxFuture<'static, Result<()>>;

struct Search {
    sim: Arc<Sim>,
    random: Rng,
    plan: Plan,
    nodes: Vec<Node>,
    /// The writes with an idempotency key, any of which may be sent again at any time.
    keyed: Vec<Arc<Request>>,
    /// How many node names have been handed out.
    names: u32,
}

/// Whether a seed runs a cluster. The other seeds run one machine.
pub fn is_a_cluster(seed: u64) -> bool {
    seed % 2 == 1
}

/// Whether a seed has a follower: a second deployment that replicates a table of the first.
pub fn has_a_follower(seed: u64) -> bool {
    (seed / 2).is_multiple_of(3)
}

/// Whether a seed has a mirror. These seeds have no follower, and start with the newest format.
fn has_a_mirror(seed: u64) -> bool {
    (seed / 2) % 6 == 1
}

/// Whether a seed has sinks. These seeds are like those with a mirror.
fn has_sinks(seed: u64) -> bool {
    (seed / 2) % 6 == 2
}

/// The script that every seed of the random search runs.
pub async fn search(sim: Arc<Sim>) {
    let mut random = sim.random.lock().fork();
    let plan = Plan::choose(&mut random, is_a_cluster(sim.seed));
    let mut search = Search::start(sim, random, plan).await;
    for table in &search.plan.tables {
        note(|| format!("table {}: {:?}", table.name, table.schema.definition()));
        create(search.nodes[0].connect().await, table).await.expect("no fault is on yet");
    }

    search.sim.set_faults(search.plan.faults.clone());
    if has_a_follower(search.sim.seed) {
        search.run_with_a_follower().await;
    } else if has_a_mirror(search.sim.seed) {
        search.run_with_a_mirror().await;
    } else if has_sinks(search.sim.seed) {
        search.run_with_sinks().await;
    } else {
        for _ in 0..search.plan.steps {
            search.step().await;
        }
    }
    search.recover().await;
}

impl Search {
    async fn start(sim: Arc<Sim>, random: Rng, plan: Plan) -> Self {
        note(|| format!("{:?}\n{:?}", plan.settings, plan.faults));
        let mut search = Self { sim, random, plan, nodes: Vec::new(), keyed: Vec::new(), names: 0 };
        for _ in 0..search.plan.nodes.unwrap_or(1) {
            search.add_node().connect().await;
        }
        search
    }

    /// Starts a node on a new machine.
    fn add_node(&mut self) -> &Node {
        let (sim, settings) = (&self.sim, self.plan.settings.clone());
        self.names += 1;
        self.nodes.push_mut(match self.plan.nodes {
            None => Node::start(sim, Arc::default(), settings),
            // The node whose name sorts first is the leader. A random first letter keeps that from
            // always being the oldest node.
            Some(_) => {
                let name = format!("{}{}", self.random.lowercase(), self.names);
                Node::join(sim, &name, Arc::default(), settings)
            }
        })
    }

    async fn step(&mut self) {
        let millis = pick(&mut self.random, &[0, 0, 0, 1, 1, 2, 4, 8, 20, 50, 300, 1100]);
        sleep(Duration::from_millis(millis)).await;
        self.advance_upgrade();
        self.supervise();
        if self.plan.nodes.is_some() {
            self.change_nodes();
        }
        let (node, table) = (self.choose_node(), self.random.usize(..self.plan.tables.len()));
        let Some(client) = self.nodes[node].client() else { return };
        if self.plan.tables[table].source.is_some() && self.random.u8(..3) == 0 {
            self.plan.tables[table].produce(&mut self.random, &self.sim.topics);
        }
        let operation = match self.plan.nodes.is_some() && self.random.u8(..10) == 0 {
            true => self.cluster_operation(client, table),
            false => self.operation(client, table),
        };
        // Now and then a client hangs up.
        let patience = if self.random.u8(..20) == 0 { self.random.u64(..8) } else { 1 << 30 };
        self.nodes[node].serve(timeout(Duration::from_millis(patience), operation).map(drop));
    }

    /// Chooses a random node, usually one that is not frozen if there is any.
    fn choose_node(&mut self) -> usize {
        let mut nodes: Vec<_> = (0..self.nodes.len()).collect();
        self.random.shuffle(&mut nodes);
        let any = self.random.u8(..8) == 0;
        let runs = |&&node: &&usize| any || self.nodes[node].process.frozen_until().is_none();
        *nodes.iter().find(runs).unwrap_or(&nodes[0])
    }

    /// Restarts crashed nodes, and starts a successor for a frozen node.
    fn supervise(&mut self) {
        let Self { sim, random, plan, nodes, .. } = self;
        // A process can also crash or freeze between calls.
        for fault in [Fault::Crash, Fault::Freeze, Fault::Partition] {
            if plan.faults.on.contains(&fault) && random.u8(..60) == 0 {
                let process = &nodes[random.usize(..nodes.len())].process;
                let span = Duration::from_secs(random.u64(1..6));
                match fault {
                    Fault::Crash => process.crash(),
                    Fault::Freeze => process.freeze(span),
                    _ => process.partition(Cut::choose(random), span),
                }
            }
        }
        if plan.nodes.is_some() {
            return self.replace_the_dead();
        }
        let dead = nodes.extract_if(.., |node| node.process.is_dead());
        let cache = dead.map(|node| node.process.cache.clone()).last();
        let all_frozen = nodes.iter().all(|node| node.process.frozen_until().is_some());
        if all_frozen && nodes.len() < NODES_MAX {
            let cache = cache.inspect(|cache| tear(cache, random)).unwrap_or_default();
            nodes.push(Node::start(sim, cache, plan.settings.clone()));
        }
    }

    fn write(&mut self, client: Client, table: usize, events: usize) -> Operation {
        let table = &mut self.plan.tables[table];
        let key = (self.keyed.len().to_string(), 0);
        let request = Arc::new(Request {
            table: table.name.clone(),
            events: table.events(events),
            shape: Some(table.shape.clone()),
            batch_events: pick(&mut self.random, &[10, 1000]),
            key: self.random.bool().then_some(key),
            rejects: u64::from(self.random.u8(..8) == 0),
            skips: self.random.u8(..4) > 0,
        });
        self.keyed.extend(request.key.as_ref().map(|_| request.clone()));
        Box::pin(async move { client.write(request).await.map(drop) })
    }

    /// A transaction on all the tables.
    fn transaction(&mut self, client: Client) -> Operation {
        let request = |table: &mut TablePlan| Request {
            table: table.name.clone(),
            events: table.events(self.random.usize(1..4)),
            shape: Some(table.shape.clone()),
            batch_events: 1000,
            key: None,
            rejects: 0,
            skips: false,
        };
        let (requests, is_repeatable) =
            (self.plan.tables.iter_mut().map(request).collect(), self.random.bool());
        Box::pin(async move { client.transact(requests, is_repeatable).await })
    }

    fn operation(&mut self, client: Client, table: usize) -> Operation {
        if let Some(operation) = self.follower_operation(&client) {
            return operation;
        }
        let plan = &mut self.plan.tables[table];
        let (name, has_source, probes) = (plan.name.clone(), plan.source.is_some(), plan.events(3));
        if client.engine.table(&name).is_err() {
            return create(client, plan);
        }
        let reader = (client.clone(), name.clone());
        let read = async move { reader.0.read(&reader.1, &probes).await.map(drop) };
        let is_read_only = client.engine.table(&name).is_ok_and(|table| table.schema().read_only);
        let is_keyless = client.engine.table(&name).is_ok_and(|table| !table.schema().is_keyed());
        let has_format_2 =
            client.engine.world().catalog.write_version() > keelstore_catalog::FormatVersion::V1;
        let has_history =
            client.engine.table(&name).is_ok_and(|table| !table.schema().history.is_zero());
        match self.random.u8(..255) {
            135..143 if has_format_2 && (!has_history || self.random.u8(..4) == 0) => {
                let history =
                    Duration::from_secs(pick(&mut self.random, &[0, 3, 3, 100_000, 100_000]));
                Box::pin(async move {
                    client
                        .alter(&name, |table| keelstore_core::TableDefinition {
                            history,
                            ..table.definition().clone()
                        })
                        .await
                })
            }
            135..150 | 185..200 if has_history => {
                let (back, by_time) = (self.random.u64(..40), self.random.bool());
                Box::pin(async move { client.read_past(&name, back, by_time).await })
            }
            235.. => self.transaction(client),
            220..224 => Box::pin(async move { client.vacuum(&name).await }),
            224..234 if self.sim.upstream.is_none() => {
                Box::pin(async move { client.back_up(&name).await })
            }
            234 => Box::pin(set_read_only(client, name, true)),
            150..200 if is_read_only => Box::pin(set_read_only(client, name, false)),
            0..30 => Box::pin(read),
            30..44 => Box::pin(async move { client.flush(&name, false).await }),
            44..52 => Box::pin(async move { client.flush(&name, true).await }),
            52..58 => Box::pin(async move { client.check(&name).await }),
            58..60 => Box::pin(async move { client.truncate(&name).await }),
            60 => Box::pin(async move {
                client.told(
                    "DROP TABLE",
                    client.engine.transact(async |it| it.purge_table(&name, true)).await,
                )
            }),
            61..64 if has_source => Box::pin(set_state(client, name, SourceState::Paused)),
            64..74 if has_source => Box::pin(set_state(client, name, SourceState::Running)),
            74..82 if has_source && !plan.reads_files() => {
                Box::pin(async move { client.look_at_source(&name).await.and(read.await) })
            }
            82..100 if !self.keyed.is_empty() => {
                let recent = &self.keyed[self.keyed.len().saturating_sub(4)..];
                let request = pick(&mut self.random, recent);
                Box::pin(async move { client.write(request).await.and(read.await) })
            }
            // Write enough single events in a row that the engine packs their chunks.
            100 => {
                let writes: Vec<_> =
                    (0..20).map(|_| self.write(client.clone(), table, 1)).collect();
                Box::pin(async move {
                    for write in writes {
                        write.await?;
                    }
                    Ok(())
                })
            }
            200..212 if plan.is_altered() => alter(client, plan, self.random.fork()),
            212..216 if has_source => reset(client, plan, &mut self.random),
            101 if has_source => Box::pin(async move {
                client.told(
                    "DROP SOURCE",
                    client.engine.transact(async |it| it.drop_source(&name).await).await,
                )
            }),
            102..106 if has_source => create(client, plan),
            106..110 if has_format_2 => Box::pin(async move { client.rewrite(&name).await }),
            110..130 if has_format_2 && is_keyless => {
                let salt = self.random.u8(..);
                Box::pin(async move { client.delete_some(&name, salt).await })
            }
            130..135 if has_format_2 => {
                let count = pick(&mut self.random, &[1, 2, 3, 4, 7]);
                Box::pin(async move { client.set_shards(&name, count).await })
            }
            210..220 if self.plan.swaps => Box::pin(async move {
                client
                    .told("SWAP", client.engine.transact(async |it| it.swap_tables("a", "b")).await)
            }),
            _ => {
                let events_max = pick(&mut self.random, &[1, 3, 3, 3, 12, 12, 30, 120]);
                let events = self.random.usize(1..=events_max);
                self.write(client, table, events)
            }
        }
    }
}

/// Damages a cache as a crash can. The cache is never synced, so any of its files may be missing,
/// truncated or corrupt afterwards.
fn tear(cache: &Files, random: &mut Rng) {
    cache.lock().retain(|_, bytes| {
        let (at, mut garbled) = (random.usize(..=bytes.len()), bytes.to_vec());
        match random.u8(..10) {
            0 => return false,
            1 => garbled.truncate(at),
            2 => garbled[at..].iter_mut().take(8).for_each(|byte| *byte = !*byte),
            _ => return true,
        }
        reach(Rare::CacheTorn);
        *bytes = garbled.into();
        true
    });
}
