//! Questions about a topic. The topics of a pattern are shown as one, with the partitions of all.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use keelstore_catalog::{Offsets, TopicAddress};
use keelstore_core::{Error, Micros, Result};
use keelstore_engine::{PartitionBounds, Topic, TopicReader, TopicState};
use parking_lot::Mutex;
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::types::RDKafkaErrorCode;
use regex::Regex;

use super::client::{Access, Client, REQUEST_TIMEOUT};
use super::oauth::{TokenSource, Tokens};
use super::{describe, reader};
use crate::platform::blocking::blocking;

pub struct KafkaTopic {
    address: TopicAddress,
    access: Access,
    tokens: Arc<TokenSource>,
    /// Separate clients for metadata and offset requests. A broker answers a connection's requests
    /// in order, so on the reader's connection they would wait behind its long fetches. The second
    /// one sees uncommitted records.
    askers: [Mutex<Option<Arc<Client>>>; 2],
}

/// Compiles a pattern, which must match the whole of a topic's name.
pub fn pattern_of(address: &TopicAddress) -> Result<Option<Regex>> {
    let compile = |_| {
        Regex::new(&address.topic).and_then(|_| Regex::new(&format!("^(?:{})$", address.topic)))
    };
    address.matched.as_ref().map(compile).transpose().map_err(|error| {
        Error::invalid(format!("topic_pattern is not a regular expression: {error}"))
    })
}

impl KafkaTopic {
    pub fn new(address: &TopicAddress, access: &Access) -> Self {
        Self {
            address: address.clone(),
            access: access.clone(),
            tokens: Arc::new(TokenSource {
                http: access.http.clone(),
                tokens: Tokens::of(address),
            }),
            askers: Default::default(),
        }
    }

    /// Leaves out the partitions of a pattern's topics that have been deleted.
    async fn existing(&self, offsets: &Offsets) -> Result<Offsets> {
        let mut offsets = offsets.clone();
        if self.address.matched.is_some() {
            let existing =
                std::collections::BTreeSet::from_iter(self.ask(false, partitions).await?.0);
            offsets.retain(|number, _| existing.contains(number));
        }
        Ok(offsets)
    }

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
        client.use_token(self.tokens.current().await?)?;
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

/// Returns the partitions of the address's topics, and the topics that only its pattern matches.
fn partitions(client: &Client) -> Result<(Vec<i32>, Vec<String>)> {
    let (pattern, mut partitions, mut new) = (pattern_of(&client.address)?, Vec::new(), Vec::new());
    let only = pattern.is_none().then_some(client.address.topic.as_str());
    let metadata = client.fetch_metadata(only, REQUEST_TIMEOUT).map_err(|e| client.outage(e))?;
    for topic in metadata.topics() {
        let (name, own) = (topic.name(), topic.partitions());
        match topic.error() {
            // Kafka's own topics have names that start like this.
            _ if !client.has(name) => new.extend(
                pattern
                    .as_ref()
                    .filter(|it| it.is_match(name) && !name.starts_with("__"))
                    .map(|_| name.to_owned()),
            ),
            Some(error) => return Err(client.outage(RDKafkaErrorCode::from(error))),
            None if pattern.is_some() && own.len() > TopicAddress::PARTITIONS_MAX as usize => {
                return Err(Error::past_limit(format!(
                    "under a pattern, a topic has at most {} partitions",
                    TopicAddress::PARTITIONS_MAX
                )));
            }
            None => partitions.extend(own.iter().map(|it| client.number(name, it.id()))),
        }
    }
    new.sort();
    if partitions.is_empty() && new.is_empty() {
        Err(client.outage("the broker has no such topic"))
    } else {
        Ok((partitions, new))
    }
}

/// Returns each partition's offset at `when`: its beginning, its end, or a time in milliseconds. A
/// partition with nothing at or after that time is left out.
fn offsets(client: &Client, partitions: &[i32], when: Offset) -> Result<Offsets> {
    let (list, mut offsets) =
        (client.list(partitions.iter().map(|&it| (it, when)))?, Offsets::new());
    if partitions.is_empty() {
        return Ok(offsets);
    }
    for found in
        client.offsets_for_times(list, REQUEST_TIMEOUT).map_err(|e| client.outage(e))?.elements()
    {
        found.error().map_err(|e| client.outage(e))?;
        if let Offset::Offset(offset) = found.offset() {
            offsets.insert(client.number(found.topic(), found.partition()), offset);
        }
    }
    Ok(offsets)
}

#[async_trait]
impl Topic for KafkaTopic {
    async fn id(&self) -> Result<Option<String>> {
        self.ask(false, describe::topic_ids).await
    }

    async fn state(&self) -> Result<TopicState> {
        let committed = self.ask(false, |client| {
            let (partitions, new_topics) = partitions(client)?;
            let earliest = offsets(client, &partitions, Offset::Beginning)?;
            Ok((offsets(client, &partitions, Offset::End)?, earliest, partitions, new_topics))
        });
        let (ends, earliest, partitions, new_topics) = committed.await?;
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
            Ok(TopicState { partitions, id: describe::topic_ids(client)?, new_topics })
        })
        .await
    }

    async fn tombstone_retention(&self) -> Result<Option<Duration>> {
        self.ask(false, |client| {
            let all = client
                .address
                .topics()
                .iter()
                .map(|topic| describe::tombstone_retention(client, topic));
            Ok(all.collect::<Result<Vec<_>>>()?.into_iter().flatten().min())
        })
        .await
    }

    async fn offsets_at(&self, time: Micros) -> Result<Offsets> {
        let millis = (time.0.max(0) as u64).div_ceil(1000) as i64;
        self.ask(true, move |client| {
            let (partitions, _) = partitions(client)?;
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

    async fn read(&self, from: &Offsets, with_headers: bool) -> Result<Box<dyn TopicReader>> {
        let (address, access, tokens) =
            (self.address.clone(), self.access.clone(), self.tokens.clone());
        let from = self.existing(from).await?;
        Ok(Box::new(
            blocking(move || {
                reader::Reader::new(
                    Client::new(&address, &access, false)?,
                    tokens,
                    &from,
                    with_headers,
                )
            })
            .await?,
        ))
    }

    async fn report(&self, offsets: &Offsets) -> Result<()> {
        let offsets = self.existing(offsets).await?;
        if offsets.is_empty() {
            return Ok(());
        }
        self.ask(false, move |client| {
            let list = client.list(
                offsets.into_iter().map(|(number, offset)| (number, Offset::Offset(offset))),
            )?;
            client
                .commit(&list, CommitMode::Sync)
                .map_err(|error| Error::unavailable(error.to_string()))
        })
        .await
    }
}
