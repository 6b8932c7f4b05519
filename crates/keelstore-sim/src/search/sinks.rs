//! Sinks of the table `a`, beside the run's other work. Their operator pauses and flushes them, and mends those
//! that have failed.

use std::time::Duration;

use keelstore_catalog::{
    IcebergTarget, KafkaTarget, ObjectKind, SinkRecord, SinkState, SinkTarget, TopicAddress,
};
use keelstore_core::{Result, SourceId};

use super::Search;
use crate::run::reach;
use crate::workload::pick;
use crate::world::sinks::LAKE;
use crate::{Client, Rare, eventually};

const NAMES: [&str; 2] = ["lake", "feed"];

fn find(client: &Client, name: &str) -> Option<SinkRecord> {
    client.process.sim.definitions().objects.sinks().find(|it| it.0 == name).map(|it| it.1.clone())
}

async fn create(client: &Client, name: &str) -> Result<()> {
    let (table, mut random) =
        (client.engine.table("a")?.id(), client.process.sim.random.lock().fork());
    let unique = format!("{table}-{}", random.u32(..));
    let target = if name == NAMES[0] {
        let keep = Duration::from_secs(pick(&mut random, &[0, 2]));
        SinkTarget::Iceberg(IcebergTarget {
            url: Some(format!("{LAKE}{unique}")),
            format_version: 2,
            keep,
            catalog: None,
        })
    } else {
        let address = TopicAddress { topic: format!("feed-{unique}"), ..TopicAddress::default() };
        SinkTarget::Kafka(KafkaTarget {
            address,
            is_debezium: random.bool(),
            ..KafkaTarget::default()
        })
    };
    let interval = Duration::from_millis(pick(&mut random, &[500, 2000]));
    let sink = SinkRecord {
        id: SourceId(0),
        table,
        view: None,
        target,
        interval,
        state: SinkState::Running,
        generation: 0,
        resyncs: 0,
        progress: None,
    };
    client.engine.create_sink(name, sink).await
}

async fn set_state(client: &Client, name: &str, state: SinkState, resyncs: u64) -> Result<()> {
    let set = |sink: &mut SinkRecord| {
        (sink.state, sink.resyncs) = (state, sink.resyncs + resyncs);
        Ok(())
    };
    client.engine.alter_sink(name, set).await
}

async fn drop_sink(client: &Client, name: &str) -> Result<()> {
    client.engine.refresh().await?;
    client.engine.transact(async |it| it.set_object(ObjectKind::Sink, name, None)).await
}

/// Takes one step towards a sink that runs, or else flushes it. Returns whether it has flushed it.
async fn advance(client: &Client, name: &str) -> Result<bool> {
    let Some(sink) = find(client, name) else { return create(client, name).await.map(|()| false) };
    match &sink.state {
        SinkState::Running => {
            let promised = client.process.sim.oracle.lock().table(sink.table).promised();
            client.engine.flush_sink(name).await?;
            let status =
                client.engine.sinks().await?.into_iter().find(|it| it.record.id == sink.id);
            return Ok(status.is_some_and(|it| it.position() >= Some(promised)));
        }
        SinkState::Paused => set_state(client, name, SinkState::Running, 0).await?,
        SinkState::Failed(cause) if cause.contains("without a tombstone") => {
            reach(Rare::SinkLostTrackOfDeletes);
            set_state(client, name, SinkState::Running, 1).await?
        }
        SinkState::Failed(cause) if cause.contains("dropped") => drop_sink(client, name).await?,
        SinkState::Failed(cause) => panic!("sink {name} fails: {cause}"),
    }
    Ok(false)
}

impl Search {
    pub(super) async fn run_with_sinks(&mut self) {
        for _ in 0..self.plan.steps {
            self.step().await;
            let (node, name, draw) =
                (self.choose_node(), pick(&mut self.random, &NAMES), self.random.u8(..60));
            let Some(client) = self.nodes[node].client().filter(|_| draw < 24) else { continue };
            self.nodes[node].serve(async move {
                let is_running =
                    find(&client, name).is_some_and(|it| it.state == SinkState::Running);
                let _ = match draw {
                    0..3 if is_running => set_state(&client, name, SinkState::Paused, 0).await,
                    3 if is_running => set_state(&client, name, SinkState::Running, 1).await,
                    _ => advance(&client, name).await.map(drop),
                };
            });
        }
        let client = self.stop_faults().await.remove(0);
        self.repair_tables(&client).await;
        for name in NAMES {
            eventually("the sink catches up", async || advance(&client, name).await == Ok(true))
                .await;
            eventually("the sink is dropped", async || drop_sink(&client, name).await.is_ok())
                .await;
        }
    }
}
