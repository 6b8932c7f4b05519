//! The streams, as one process sees them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use keelstore_catalog::{Offsets, Registry, TopicAddress};
use keelstore_core::ErrorKind::Unavailable;
use keelstore_core::{Micros, Result};
use keelstore_engine::{Fetched, Producer, Streams, Topic, TopicReader, TopicState};

use super::Process;
use crate::{Call, Sim};
use keelstore_formats::{ProtoFiles, RegisteredSchema};

/// How long a fetch waits when there is no record.
const FETCH_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct Connection {
    process: Arc<Process>,
    topic: String,
}

#[async_trait]
impl Streams for Process {
    fn check(&self, _: &TopicAddress, _: &Registry) -> Result<()> {
        Ok(())
    }

    async fn proto_files(&self, _: &str) -> Result<ProtoFiles> {
        unreachable!("simulated records are JSON")
    }

    async fn schema(&self, _: &Registry, _: &str, _: u32) -> Result<RegisteredSchema> {
        unreachable!("simulated records are JSON")
    }

    async fn register(&self, _: &Registry, _: &str, _: &str) -> Result<u32> {
        unreachable!("simulated records are JSON")
    }

    async fn producer(&self, address: &TopicAddress, _: &str) -> Result<Box<dyn Producer>> {
        Ok(Box::new(super::producer::Connection::open(self.this(), &address.topic).await?))
    }

    fn topic(&self, address: &TopicAddress) -> Arc<dyn Topic> {
        Arc::new(Connection { process: self.this(), topic: address.topic.clone() })
    }
}

impl Connection {
    async fn call<T: Send + 'static>(
        &self,
        call: Call,
        ask: impl FnOnce(&Sim, &str) -> T + Send + 'static,
    ) -> Result<T> {
        let topic = self.topic.clone();
        self.process.call(call, Unavailable, topic.clone(), move |sim| Ok(ask(sim, &topic))).await
    }
}

#[async_trait]
impl Topic for Connection {
    async fn id(&self) -> Result<Option<String>> {
        Ok(self.state().await?.id)
    }

    async fn state(&self) -> Result<TopicState> {
        self.call(Call::AskBroker, |sim, topic| sim.topics.state(topic)).await
    }

    async fn tombstone_retention(&self) -> Result<Option<Duration>> {
        Ok(None)
    }

    async fn offsets_at(&self, _: Micros) -> Result<Offsets> {
        unreachable!("simulated records have no time")
    }

    async fn report(&self, _: &Offsets) -> Result<()> {
        unreachable!("simulated sources have no consumer group")
    }

    async fn read(&self, from: &Offsets, _: bool) -> Result<Box<dyn TopicReader>> {
        let partitions: Vec<_> = from.keys().copied().collect();
        let order = self.call(Call::AskBroker, |sim, topic| sim.topics.order(topic, partitions));
        Ok(Box::new(Reader { connection: self.clone(), order: order.await?, at: from.clone() }))
    }
}

struct Reader {
    connection: Connection,
    order: Vec<i32>,
    at: Offsets,
}

#[async_trait]
impl TopicReader for Reader {
    async fn fetch(&mut self) -> Result<Fetched> {
        let (order, at) = (self.order.clone(), self.at.clone());
        let fetch = move |sim: &Sim, topic: &str| sim.topics.fetch(topic, &order, at);
        let fetched = self.connection.call(Call::Fetch, fetch).await?;
        if fetched.offsets == self.at {
            self.connection.process.sim.topics.wait_for_records(FETCH_WAIT).await;
        }
        self.at = fetched.offsets.clone();
        Ok(fetched)
    }
}
