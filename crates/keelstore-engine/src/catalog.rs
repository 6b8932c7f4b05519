//! The catalog: the one place where order is decided. Each call is one transaction.
//!
//! An error of kind `OutcomeUnknown` leaves open whether the call took effect; any other means
//! that it did not. Commits and `publish` may be sent again, and then take effect once.

mod commit;
mod definitions;
mod postgres;
mod replications;
mod sources;
mod sqlite;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use keelstore_core::{
    Error, ErrorKind, Micros, Position, Result, Schema, ShardId, SourceId, TableId,
};
use serde::{Deserialize, Serialize};

pub use commit::{Append, Commit, Committed, Cursor, Outcome, Receipt};
pub use definitions::{Change, Definitions, TableRecord};
pub use postgres::PostgresCatalog;
pub use replications::{Carried, FileLists, ReplicationCursor, ReplicationRecord, Shown, Staging};
pub use sources::{FileProgress, Reset, SourceCursor, SourceRecord};
pub use sqlite::SqliteCatalog;

pub use crate::log::{Entry, LogEnd, LogEntry};
use crate::{Checkpoint, FileName, NodeRecord};

#[async_trait]
pub trait Catalog: Send + Sync {
    /// Chosen at random when the catalog was made. It ties a store to its catalog.
    fn identity(&self) -> u64;
    /// What an error calls it.
    fn name(&self) -> &str;

    /// All that is defined, and its placement, unless the revision is still the `known` one.
    async fn definitions(&self, known: Option<u64>) -> Result<Option<Definitions>>;
    async fn change(&self, change: Change) -> Result<()>;

    async fn commit(&self, commit: Arc<Commit>) -> Result<Committed>;
    /// Commits to several tables, in the order of their ids. Either every append is applied, or
    /// this fails as outdated and none is.
    async fn commit_together(&self, commits: Arc<[Commit]>) -> Result<Vec<Committed>>;
    /// Where a table's log ends, whichever process wrote it. Every read asks, so it is quick.
    async fn head(&self, table: TableId) -> Result<Position>;
    /// Enough of every table to tell whether it has changed.
    async fn pulse(&self) -> Result<Pulse>;
    /// The entries after a position, in order: a bounded number, and fewer if they are large.
    async fn read_log(&self, table: TableId, after: Position) -> Result<Vec<LogEntry>>;
    /// What a commit with this idempotency key would get, if the key has been used.
    async fn known_key(
        &self,
        table: TableId,
        key: String,
        request: u128,
    ) -> Result<Option<Outcome>>;
    async fn source_cursor(&self, source: SourceId) -> Result<SourceCursor>;
    /// The paths of the files that a source has read to their ends.
    async fn source_files(&self, source: SourceId) -> Result<BTreeSet<String>>;
    /// Where a table's log ends, and how far its sources had read at that position.
    async fn carried(&self, table: TableId) -> Result<Carried>;
    /// The files by which a list of one of those sources grew from one length to another.
    async fn carried_files(
        &self,
        table: TableId,
        list: &str,
        from: u64,
        to: u64,
    ) -> Result<BTreeSet<String>>;
    /// Also gives how many splits are staged.
    async fn replication_cursor(&self, replication: SourceId) -> Result<(ReplicationCursor, u64)>;
    /// The entry of each split that is staged.
    async fn staged(&self, replication: SourceId) -> Result<BTreeMap<u32, Entry>>;

    async fn table_state(&self, table: TableId) -> Result<TableState>;
    /// Replaces a shard's checkpoint, if the present one is its predecessor. Gives the position
    /// that every shard's has reached.
    async fn publish(&self, table: TableId, publish: Arc<Publish>) -> Result<Position>;
    /// Removes the log up to a position, as far as every shard's checkpoint has passed it. Gives
    /// that log's files.
    async fn trim_log(&self, table: TableId, through: Position) -> Result<Vec<FileName>>;

    /// Raises the table's epoch to at least `epoch`, then lists the files that it names.
    async fn raise_epoch(&self, table: TableId, epoch: u64) -> Result<NamedFiles>;
    /// Removes what is kept only for a time.
    async fn forget(&self, forget: Forget) -> Result<()>;
    /// Leaves no trace in its own pages of anything that has been removed. With `rejects_of`, that
    /// table's rejects are removed first.
    async fn scrub(&self, rejects_of: Option<TableId>) -> Result<()>;
    /// A bounded number of rejects, in order, each with the number to pass to get the next ones.
    async fn rejects(&self, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>>;

    /// Replaces a node's record. Gives every node's, by name.
    async fn beat(&self, node: Arc<NodeRecord>) -> Result<Vec<NodeRecord>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pulse {
    /// Of the definitions.
    pub revision: u64,
    pub tables: BTreeMap<TableId, TablePulse>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TablePulse {
    pub head: Position,
    pub epoch: u64,
    /// How many have been published.
    pub checkpoints: u64,
    /// What every shard's checkpoint has reached.
    pub flushed: Position,
}

fn dropped() -> Error {
    Error::new(ErrorKind::NotFound, "the table was dropped")
}

/// Each change to a source starts another list of files, since a reset may have emptied it. The
/// queries of `carried_files` spell this too.
fn file_list(catalog: u64, source: u64, generation: u64) -> String {
    format!("{catalog}-{source}-{generation}")
}

fn source_dropped() -> Error {
    Error::conflict("the source was dropped")
}

fn replication_dropped() -> Error {
    Error::conflict("the replication was dropped")
}

fn cursor_moved() -> Error {
    Error::conflict("the replication has moved on meanwhile")
}

fn overtaken() -> Error {
    Error::conflict("a later commit of this writer has landed")
}

fn refused_together() -> Error {
    let cause = "a table was altered or dropped meanwhile, or the writes were held for too long";
    Error::new(ErrorKind::Outdated, format!("nothing was written: {cause}; try again"))
}

fn published_first() -> Error {
    Error::conflict("another checkpoint was published first")
}

fn stalled_checkpoint() -> Error {
    Error::conflict("the checkpoint took so long that its files may be gone")
}

#[derive(Clone, Debug)]
pub struct TableState {
    pub head: LogEnd,
    pub epoch: u64,
    /// The one that it was created with.
    pub first_schema: Arc<Schema>,
    /// Of the shards that have one.
    pub checkpoints: Vec<Checkpoint>,
}

impl TableState {
    pub(crate) fn checkpoint(&self, shard: ShardId) -> Checkpoint {
        let stored = self.checkpoints.iter().find(|checkpoint| checkpoint.shard == shard);
        stored.cloned().unwrap_or_else(|| Checkpoint::empty(shard, self.first_schema.clone()))
    }
}

#[derive(Debug)]
pub struct Publish {
    pub checkpoint: Checkpoint,
    /// The checkpoint's files that its predecessor did not name.
    pub new_files: Vec<FileName>,
    /// The events that the fold rejected since the predecessor. A replay would find them again,
    /// so they commit with the position that ends that.
    pub rejects: Vec<RejectRecord>,
}

#[derive(Clone, Debug)]
pub struct NamedFiles {
    pub epoch: u64,
    pub files: BTreeSet<FileName>,
}

impl NamedFiles {
    pub(crate) fn can_never_name(&self, file: FileName) -> bool {
        !file.is_recent(self.epoch) && !self.files.contains(&file)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Forget {
    pub rejects_before: Micros,
    pub keys_before: Micros,
    /// An idempotency key also goes once its table has taken this many later writes.
    pub keys_writes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RejectRecord {
    pub origin: String,
    pub at: Micros,
    pub error: String,
    pub record: String,
}
