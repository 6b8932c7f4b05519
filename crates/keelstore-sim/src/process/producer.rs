//! A sink's transactional producer, as one process sees it.

use std::sync::Arc;

use async_trait::async_trait;
use keelstore_core::ErrorKind::Unavailable;
use keelstore_core::{Error, Result};
use keelstore_engine::Producer;
use keelstore_formats::Records;

use super::Process;
use crate::run::reach;
use crate::world::sinks::SinkTopic;
use crate::{Call, Rare, Sim};

pub(super) struct Connection {
    process: Arc<Process>,
    topic: String,
    epoch: u64,
}

impl Connection {
    pub async fn open(process: Arc<Process>, topic: &str) -> Result<Self> {
        let own = topic.to_owned();
        let fence = move |sim: &Sim| Ok(sim.sink_topics.lock().entry(own).or_default().fence());
        let epoch = process.call(Call::Produce, Unavailable, topic.to_owned(), fence).await?;
        Ok(Self { process, topic: topic.to_owned(), epoch })
    }

    async fn call<T: Send + 'static>(
        &self,
        effect: impl FnOnce(&Sim, &str, &mut SinkTopic) -> T + Send + 'static,
    ) -> Result<T> {
        let (name, epoch) = (self.topic.clone(), self.epoch);
        let effect = move |sim: &Sim| match sim
            .sink_topics
            .lock()
            .get_mut(&name)
            .filter(|it| it.epoch == epoch)
        {
            Some(topic) => Ok(effect(sim, &name, topic)),
            None => {
                reach(Rare::SinkFenced);
                Err(Error::unavailable("the producer is fenced"))
            }
        };
        self.process.call(Call::Produce, Unavailable, self.topic.clone(), effect).await
    }
}

#[async_trait]
impl Producer for Connection {
    async fn marker(&mut self) -> Result<Option<String>> {
        self.call(|_, _, topic| topic.marker.clone()).await
    }

    async fn send(&mut self, records: Records) -> Result<()> {
        self.call(|_, _, topic| topic.open.push(records)).await
    }

    async fn commit(&mut self, marker: String) -> Result<()> {
        self.call(|sim, name, topic| topic.commit(sim, name, marker)).await
    }
}
