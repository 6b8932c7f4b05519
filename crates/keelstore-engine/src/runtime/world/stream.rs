//! Partitioned streams of records, as Kafka has them. An outage is a retryable error.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use keelstore_catalog::{Offsets, Registry, TopicAddress};
use keelstore_core::{Micros, Result};
use keelstore_formats::{ProtoFiles, RegisteredSchema};

use super::targets::Producer;

#[async_trait]
pub trait Streams: Send + Sync {
    /// Checks that the topic's address and the registry are allowed, without connecting to them.
    fn check(&self, address: &TopicAddress, registry: &Registry) -> Result<()>;
    /// Returns the complete schema with this id. `subject` tells the registry which of its
    /// contexts to look in. If it has no such schema, the error is [`NotFound`](keelstore_core::ErrorKind).
    async fn schema(&self, registry: &Registry, subject: &str, id: u32)
    -> Result<RegisteredSchema>;

    /// Reads a `.proto` file, and those that it imports.
    async fn proto_files(&self, path: &str) -> Result<ProtoFiles>;
    /// Returns a handle to the topic, without connecting yet. The topics of a pattern act as one.
    fn topic(&self, address: &TopicAddress) -> Arc<dyn Topic>;

    /// Opens a producer, and fences every earlier one of this name.
    async fn producer(&self, address: &TopicAddress, name: &str) -> Result<Box<dyn Producer>>;
    /// Registers an Avro schema, and returns its id.
    async fn register(&self, registry: &Registry, subject: &str, schema: &str) -> Result<u32>;
}

#[async_trait]
pub trait Topic: Send + Sync {
    /// Returns the topic's id, which changes when the topic is deleted and created again. Old
    /// brokers have no such id.
    async fn id(&self) -> Result<Option<String>>;
    async fn state(&self) -> Result<TopicState>;
    /// How long the topic keeps a tombstone, or `None` if it is not compacted.
    async fn tombstone_retention(&self) -> Result<Option<Duration>>;

    /// Returns the offset of each partition's first record at or after `time`, or else its high
    /// watermark. The records of open transactions count.
    async fn offsets_at(&self, time: Micros) -> Result<Offsets>;
    /// Reads the committed records of these partitions, from these offsets.
    async fn read(&self, from: &Offsets, with_headers: bool) -> Result<Box<dyn TopicReader>>;

    /// Commits offsets to the address's consumer group. Nothing ever reads them back.
    async fn report(&self, offsets: &Offsets) -> Result<()>;
}

#[async_trait]
pub trait TopicReader: Send {
    /// Waits briefly for records, and returns a bounded number of them.
    async fn fetch(&mut self) -> Result<Fetched>;
}

#[derive(Clone, Debug)]
pub struct TopicState {
    pub id: Option<String>,
    pub partitions: BTreeMap<i32, PartitionBounds>,
    /// The topics that match the pattern, and that the address does not have yet.
    pub new_topics: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct PartitionBounds {
    pub earliest: i64,
    /// The last stable offset: nothing from here on is known to be committed.
    pub end: i64,
    /// The offset that the next record will get. It is past `end` while a transaction is open.
    pub high_watermark: i64,
}

#[derive(Debug, Default)]
pub struct Fetched {
    /// The records, in order within each partition.
    pub records: Vec<TopicRecord>,
    /// The records' keys, values and headers.
    pub bytes: Vec<u8>,
    /// The next offsets to read. An offset can be further on than the last record, when transaction
    /// markers or aborted records follow it.
    pub offsets: Offsets,
}

#[derive(Clone, Debug)]
pub struct TopicRecord {
    pub partition: i32,
    pub offset: i64,
    pub leader_epoch: Option<i32>,
    pub timestamp: Option<Micros>,
    pub key: Option<Range<usize>>,
    pub value: Option<Range<usize>>,
    pub headers: Vec<(Range<usize>, Option<Range<usize>>)>,
}
