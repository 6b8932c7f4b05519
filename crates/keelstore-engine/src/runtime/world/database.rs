//! The PostgreSQL databases that mirrors follow. An outage is a retryable error.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use keelstore_catalog::{Lsn, MirrorRecord, UpstreamName, UpstreamTables, Visibility};
use keelstore_core::Result;

#[async_trait]
pub trait Databases: Send + Sync {
    async fn connect(&self, mirror: &MirrorRecord) -> Result<Box<dyn Database>>;
}

/// One mirror's view of its source: only its own tables, slot and publication.
#[async_trait]
pub trait Database: Send + Sync {
    /// Fails, and names all that is missing, unless the mirror can start. Otherwise returns the chosen
    /// tables. It will have to leave out those with a problem. It changes nothing.
    async fn check(&self) -> Result<UpstreamTables>;

    /// Describes the tables as they are now. It first brings the mirror's own publication up to date.
    async fn survey(&self) -> Result<Survey>;

    /// Returns a position after every transaction that has committed so far, once the log is durable up to it.
    async fn horizon(&self) -> Result<Lsn>;

    /// Counts the rows of one partition of a table.
    async fn count(&self, table: &UpstreamName, partition: u32) -> Result<(i64, Visibility)>;

    async fn slot(&self) -> Result<SlotStatus>;

    /// Creates the slot, in place of any earlier one. Returns the position at which it starts.
    async fn create_slot(&self) -> Result<Lsn>;

    /// Drops the slot and the mirror's own publication, if they exist.
    async fn remove(&self) -> Result<()>;

    /// Takes the slot from any other reader, and reads the log from the position that was last confirmed.
    async fn stream(&self, piece_bytes: usize) -> Result<Box<dyn LogStream>>;

    /// Takes a snapshot, once the transactions that are now writing to these relations have ended. They may
    /// have written before the relations were published.
    async fn snapshot(&self, relations: Vec<u32>) -> Result<Box<dyn DatabaseSnapshot>>;
}

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// While nothing changes, later surveys share this.
    pub tables: Arc<UpstreamTables>,
    pub seen: Visibility,
    /// The end of the durable log.
    pub flushed: Lsn,
}

#[derive(Clone, Copy, Debug)]
pub struct SlotStatus {
    /// The end of the durable log.
    pub flushed: Lsn,
    /// `None` if there is no slot, or the server has removed log that it needs.
    pub confirmed: Option<Lsn>,
    /// How much log the server keeps for the slot.
    pub retained_bytes: u64,
}

/// A server, and the history of its log.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    pub system: u64,
    pub timeline: u32,
    /// Where the server has left each earlier timeline.
    pub forks: BTreeMap<u32, Lsn>,
}

#[async_trait]
pub trait LogStream: Send + Sync {
    fn lineage(&self) -> &Lineage;

    /// Returns what has arrived, after a short wait if that is nothing.
    async fn next(&mut self) -> Result<LogPiece>;

    /// Lets the server forget the log before a position. It may take effect later, or never.
    fn confirm(&self, position: Lsn);
}

#[derive(Debug, Default)]
pub struct LogPiece {
    /// In the format of `pgoutput`.
    pub messages: Vec<Bytes>,
    /// Every transaction before this position has arrived, and no other. It is `None` within a transaction.
    pub position: Option<Lsn>,
}

/// The database at one moment. It holds no lock between reads, so DDL can spoil it: a read is right only if
/// the table's description is still the same afterwards.
#[async_trait]
pub trait DatabaseSnapshot: Send + Sync {
    fn survey(&self) -> &Survey;

    /// Divides a table's blocks into ranges that can each be read in a moment.
    async fn ranges(&self, table: &UpstreamName) -> Result<Vec<Range<u32>>>;

    /// Reads the rows in some blocks, as pieces of whole lines in COPY's text format. With `since`, it may
    /// leave out the rows that were written by earlier transactions than that one.
    fn read(
        &self,
        table: &UpstreamName,
        blocks: Range<u32>,
        since: Option<u32>,
        piece_bytes: usize,
    ) -> BoxStream<'_, Result<Bytes>>;
}
