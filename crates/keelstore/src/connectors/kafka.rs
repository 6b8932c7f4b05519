//! Apache Kafka as the engine's streams, through librdkafka.
//!
//! No consumer group tracks the read position. Partitions are assigned explicitly at the offsets in
//! the catalog, and nothing is ever committed to the broker.

mod allowed;
mod client;
mod describe;
mod reader;
mod registry;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use keelstore_catalog::{Offsets, Registry, TopicAddress};
use keelstore_core::{Error, Micros, Result};
use keelstore_engine::{PartitionBounds, Streams, Topic, TopicReader, TopicState};
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::{Offset, TopicPartitionList};

use super::files::Folder;
use crate::platform::blocking::blocking;
use crate::platform::tls::Trust;
use client::{Access, Client, REQUEST_TIMEOUT};

pub struct Kafka {
    access: Access,
    registries: registry::Client,
}

impl Kafka {
    pub fn new(folder: Folder, trust: Trust, memory_bytes: u64) -> Self {
        // librdkafka decompresses a whole answer at once, and records can shrink several hundredfold.
        let fetch_bytes = (memory_bytes / 2048).clamp(64 << 10, 16 << 20);
        Self {
            registries: registry::Client::new(trust.clone()),
            access: Access { folder, trust, fetch_bytes },
        }
    }
}

#[async_trait]
impl Streams for Kafka {
    fn check(&self, address: &TopicAddress, registry: &Registry) -> Result<()> {
        registry::check(registry)?;
        // A client without brokers connects to nothing, but still reads its certificates.
        let alone = TopicAddress { brokers: String::new(), ..address.clone() };
        Client::new(&alone, &self.access, false)
            .map(drop)
            .map_err(|error| Error::invalid(error.message))
    }

    async fn avro_schema(&self, registry: &Registry, subject: &str, id: u32) -> Result<String> {
        self.registries.schema(registry, subject, id).await
    }

    fn topic(&self, address: &TopicAddress) -> Arc<dyn Topic> {
        Arc::new(KafkaTopic {
            address: address.clone(),
            access: self.access.clone(),
            askers: Default::default(),
        })
    }
}

struct KafkaTopic {
    address: TopicAddress,
    access: Access,
    /// Separate clients for metadata and offset requests. A broker answers a connection's requests
    /// in order, so on the reader's connection they would wait behind its long fetches. The second
    /// one sees uncommitted records.
    askers: [Mutex<Option<Arc<Client>>>; 2],
}

impl KafkaTopic {
    async fn ask<T: Send + 'static>(
        &self,
        sees_uncommitted: bool,
        question: impl FnOnce(&Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let asker = &self.askers[usize::from(sees_uncommitted)];
        let client = match &mut *asker.lock() {
            Some(client) => client.clone(),
            none => none
                .insert(Arc::new(Client::new(&self.address, &self.access, sees_uncommitted)?))
                .clone(),
        };
        let answer = blocking(move || {
            client.take_news();
            question(&client).map_err(|error| match client.take_news() {
                Some(cause) => Error::unavailable(format!("{error}; {cause}")),
                None => error,
            })
        });
        // Discard the client after an error. Its cached metadata may be the cause, for example if
        // the topic was recreated.
        answer.await.inspect_err(|_| *asker.lock() = None)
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

/// Returns each partition's offset at `when`: its beginning, its end, or a time in milliseconds. A
/// partition with nothing at or after that time is left out.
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
        self.ask(false, describe::topic_id).await
    }

    async fn state(&self) -> Result<TopicState> {
        let committed = self.ask(false, |client| {
            let partitions = partitions(client)?;
            let earliest = offsets(client, &partitions, Offset::Beginning)?;
            Ok((offsets(client, &partitions, Offset::End)?, earliest, partitions))
        });
        let (ends, earliest, partitions) = committed.await?;
        self.ask(true, move |client| {
            let marks = offsets(client, &partitions, Offset::End)?;
            let bounds =
                |partition: i32| match [&earliest, &ends, &marks].map(|all| all.get(&partition)) {
                    [Some(&earliest), Some(&end), Some(&high_watermark)] => {
                        Ok((partition, PartitionBounds { earliest, end, high_watermark }))
                    }
                    _ => Err(client.outage(format!("partition {partition} has no offsets yet"))),
                };
            let partitions = partitions.into_iter().map(bounds).collect::<Result<_, Error>>()?;
            // Fetch the id last, so that a recreated topic's offsets never come with the old
            // topic's id.
            Ok(TopicState { partitions, id: describe::topic_id(client)? })
        })
        .await
    }

    async fn tombstone_retention(&self) -> Result<Option<Duration>> {
        self.ask(false, describe::tombstone_retention).await
    }

    async fn offsets_at(&self, time: Micros) -> Result<Offsets> {
        let millis = (time.0.max(0) as u64).div_ceil(1000) as i64;
        self.ask(true, move |client| {
            let partitions = partitions(client)?;
            // Fetch the end offsets first, so that a record which arrives between the two requests
            // is not missed.
            let mut found = offsets(client, &partitions, Offset::End)?;
            for (partition, offset) in offsets(client, &partitions, Offset::Offset(millis))? {
                found.entry(partition).and_modify(|end| *end = offset.min(*end));
            }
            Ok(found)
        })
        .await
    }

    async fn read(&self, from: &Offsets) -> Result<Box<dyn TopicReader>> {
        let (address, access, from) = (self.address.clone(), self.access.clone(), from.clone());
        Ok(Box::new(
            blocking(move || reader::Reader::new(Client::new(&address, &access, false)?, &from))
                .await?,
        ))
    }
}
