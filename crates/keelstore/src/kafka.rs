//! Apache Kafka as the engine's streams, through librdkafka.
//!
//! No consumer group holds our place: partitions are assigned by hand at the catalog's offsets,
//! and nothing is ever committed to the broker.

mod allowed;
mod client;
mod reader;
mod registry;
mod settings;
mod topic_id;

use std::sync::Arc;

use async_trait::async_trait;
use keelstore_core::{Error, Micros, Result};
use keelstore_engine::world::{
    Offsets, PartitionBounds, Registry, Streams, Topic, TopicAddress, TopicReader, TopicState,
};
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::{Offset, TopicPartitionList};

use client::{Client, REQUEST_TIMEOUT};

use crate::blocking::blocking;
use crate::files::Folder;
use crate::tls::Trust;

pub struct Kafka {
    /// Where certificates may lie.
    folder: Folder,
    registries: registry::Client,
}

impl Kafka {
    pub fn new(folder: Folder, trust: Trust) -> Self {
        Self { folder, registries: registry::Client::new(trust) }
    }
}

#[async_trait]
impl Streams for Kafka {
    fn check(&self, address: &TopicAddress, registry: &Registry) -> Result<()> {
        registry::check(registry)?;
        // With no broker it connects to none, and still reads its certificates.
        let alone = TopicAddress { brokers: String::new(), ..address.clone() };
        Client::new(&alone, &self.folder).map(drop).map_err(|error| Error::invalid(error.message))
    }

    async fn avro_schema(&self, registry: &Registry, id: u32) -> Result<String> {
        self.registries.schema(registry, id).await
    }

    fn topic(&self, address: &TopicAddress) -> Arc<dyn Topic> {
        Arc::new(KafkaTopic {
            address: address.clone(),
            folder: self.folder.clone(),
            asker: Mutex::default(),
        })
    }
}

struct KafkaTopic {
    address: TopicAddress,
    folder: Folder,
    /// Questions have a client of their own. A broker answers a connection's requests in order, so
    /// on the reader's they would wait behind its long fetches.
    asker: Mutex<Option<Arc<Client>>>,
}

impl KafkaTopic {
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let client = match &mut *self.asker.lock() {
            Some(client) => client.clone(),
            none => none.insert(Arc::new(Client::new(&self.address, &self.folder)?)).clone(),
        };
        let answer = blocking(move || {
            client.take_news();
            question(&client).map_err(|error| match client.take_news() {
                Some(cause) => Error::unavailable(format!("{error}; {cause}")),
                None => error,
            })
        });
        // What a client has cached may be the cause, say of a topic that was recreated.
        answer.await.inspect_err(|_| *self.asker.lock() = None)
    }
}

fn partitions(client: &Client) -> Result<Vec<i32>> {
    let metadata = client
        .fetch_metadata(Some(client.topic()), REQUEST_TIMEOUT)
        .map_err(|e| client.outage(e))?;
    let topic =
        metadata.topics().first().ok_or_else(|| client.outage("the broker did not describe it"))?;
    match topic.error() {
        Some(error) => Err(client.outage(rdkafka::types::RDKafkaErrorCode::from(error))),
        None => Ok(topic.partitions().iter().map(|partition| partition.id()).collect()),
    }
}

/// Asks where each partition stands at `when`: its beginning, its end, or a time in milliseconds.
/// A partition with nothing at or after that time is left out.
fn offsets(client: &Client, partitions: &[i32], when: Offset) -> Result<Offsets> {
    let mut list = TopicPartitionList::new();
    for &partition in partitions {
        list.add_partition_offset(client.topic(), partition, when).map_err(|e| client.outage(e))?;
    }
    let mut offsets = Offsets::new();
    for found in
        client.offsets_for_times(list, REQUEST_TIMEOUT).map_err(|e| client.outage(e))?.elements()
    {
        found.error().map_err(|e| client.outage(e))?;
        if let Offset::Offset(offset) = found.offset() {
            offsets.insert(found.partition(), offset);
        }
    }
    Ok(offsets)
}

#[async_trait]
impl Topic for KafkaTopic {
    async fn id(&self) -> Result<Option<String>> {
        self.ask(topic_id::topic_id).await
    }

    async fn state(&self) -> Result<TopicState> {
        self.ask(|client| {
            let partitions = partitions(client)?;
            let earliest = offsets(client, &partitions, Offset::Beginning)?;
            let ends = offsets(client, &partitions, Offset::End)?;
            let bounds = |partition: i32| match (earliest.get(&partition), ends.get(&partition)) {
                (Some(&earliest), Some(&end)) => Ok((partition, PartitionBounds { earliest, end })),
                _ => Err(client.outage(format!("partition {partition} has no offsets yet"))),
            };
            let partitions = partitions.into_iter().map(bounds).collect::<Result<_, Error>>()?;
            // Last, so that offsets of a recreated topic never come with the old one's id.
            Ok(TopicState { partitions, id: topic_id::topic_id(client)? })
        })
        .await
    }

    async fn offsets_at(&self, time: Micros) -> Result<Offsets> {
        let millis = (time.0.max(0) as u64).div_ceil(1000) as i64;
        self.ask(move |client| {
            let partitions = partitions(client)?;
            // The ends first: a record that arrives between the two questions is then not missed.
            let mut found = offsets(client, &partitions, Offset::End)?;
            for (partition, offset) in offsets(client, &partitions, Offset::Offset(millis))? {
                found.entry(partition).and_modify(|end| *end = offset.min(*end));
            }
            Ok(found)
        })
        .await
    }

    async fn read(&self, from: &Offsets) -> Result<Box<dyn TopicReader>> {
        let (address, folder, from) = (self.address.clone(), self.folder.clone(), from.clone());
        Ok(Box::new(
            blocking(move || reader::Reader::new(Client::new(&address, &folder)?, &from)).await?,
        ))
    }
}
