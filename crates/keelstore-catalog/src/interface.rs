//! The catalog: the one place where order is decided. Each call is one transaction.
//!
//! After an error of kind `OutcomeUnknown`, the call may or may not have taken effect. Any other
//! error means that it did not. Commits and `publish` may be sent again, and take effect only once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use keelstore_core::{ColumnId, ErrorKind, Micros, Position, Result, SourceId, TableId};

use crate::model::{
    AppendOutcome, CatalogChange, CatalogTransaction, CheckpointCommit, Commit, CommitMark,
    CommitResult, CounterStep, Definitions, Entry, FileName, HistoryChange, HistoryFilter,
    HistoryPage, LogEntry, MirrorProgress, NodeRecord, ReferencedFiles, RejectRecord,
    ReplicationCursor, SourceCursor, SourcesAtHead, TableState, TransactionOutcome,
};
use crate::version::FormatVersion;

/// The initial values for a catalog, used only if opening it creates it.
#[derive(Clone, Copy, Debug)]
pub struct NewCatalog {
    /// A random number that identifies the catalog.
    pub identity: u64,
    pub version: FormatVersion,
}

impl NewCatalog {
    /// A catalog in the newest format.
    pub fn new(identity: u64) -> Self {
        Self { identity, version: FormatVersion::NEWEST }
    }
}

#[async_trait]
pub trait Catalog: Send + Sync {
    /// The random id that was chosen when the catalog was created. It ties a store to its catalog.
    fn identity(&self) -> u64;
    /// The catalog's name in error messages.
    fn name(&self) -> &str;

    /// The format in which everything must be written, as of the last call of `definitions`. It
    /// only ever rises, so writing in an out-of-date version is safe.
    fn write_version(&self) -> FormatVersion;
    /// Migrates the catalog's tables and raises the write version, in one transaction for each
    /// version. Does nothing if the write version is that high already.
    async fn upgrade(&self, to: FormatVersion) -> Result<()>;

    /// Returns all definitions and the placement, or `None` if the revision is still `known`.
    async fn definitions(&self, known: Option<u64>) -> Result<Option<Definitions>>;
    async fn change(&self, change: CatalogChange) -> Result<()>;

    async fn commit(&self, commit: Arc<Commit>) -> Result<CommitResult>;
    /// Applies commits and changes atomically. See [`CatalogTransaction::can_be_sent_again`].
    async fn transact(&self, transaction: Arc<CatalogTransaction>) -> Result<TransactionOutcome>;

    /// Returns the end of a table's log, whichever process wrote it. Every read calls this, so it
    /// must be fast.
    async fn head(&self, table: TableId) -> Result<Position>;
    /// Returns the ends of several logs at one moment, in the order of `tables`.
    async fn heads_of(&self, tables: &[TableId]) -> Result<Vec<Position>>;

    /// Returns each writer's last commit to a table, with the position at which it ended.
    async fn last_commits(&self, table: TableId) -> Result<Vec<(CommitMark, Position)>>;

    /// Returns a short summary of every table, enough to tell whether it has changed.
    async fn heads(&self) -> Result<CatalogHeads>;
    /// The entries after a position, in order: a bounded number, and fewer if they are large.
    async fn read_log(&self, table: TableId, after: Position) -> Result<Vec<LogEntry>>;
    /// Returns the outcome that a commit with this idempotency key would get, or `None` if the key
    /// has been used neither on the table nor under the table's name. A `request` of
    /// `None` matches any.
    async fn idempotent_outcome(
        &self,
        table: TableId,
        key: String,
        request: Option<u128>,
    ) -> Result<Option<AppendOutcome>>;
    async fn source_cursor(&self, source: SourceId) -> Result<SourceCursor>;
    /// The paths of the files that a source has read to their ends.
    async fn source_files(&self, source: SourceId) -> Result<BTreeSet<String>>;
    /// Where these logs end at one moment, and how far their sources had read then, in the order of `tables`.
    async fn exported_sources(&self, tables: &[TableId]) -> Result<Vec<SourcesAtHead>>;
    /// Returns the paths that were added to a source's list of finished files while its length grew
    /// from `from` to `to`.
    async fn exported_files(
        &self,
        table: TableId,
        list: &str,
        from: u64,
        to: u64,
    ) -> Result<BTreeSet<String>>;
    /// Returns a replication's cursor, and the number of its staged splits.
    async fn replication_cursor(&self, replication: SourceId) -> Result<(ReplicationCursor, u64)>;
    /// The entry of each split that is staged.
    async fn staged(&self, replication: SourceId) -> Result<BTreeMap<u32, Entry>>;

    async fn mirror_progress(&self, mirror: SourceId) -> Result<MirrorProgress>;

    /// Changes a serial column's counter, and returns its new value. A counter starts at its first floor.
    async fn step_counter(
        &self,
        table: TableId,
        column: ColumnId,
        step: CounterStep,
    ) -> Result<i64>;

    async fn table_state(&self, table: TableId) -> Result<TableState>;
    /// Replaces a shard's checkpoint, if the current one is its predecessor. Returns the position
    /// that the checkpoints of all shards have reached.
    async fn publish(&self, table: TableId, publish: Arc<CheckpointCommit>) -> Result<Position>;
    /// Removes the log up to a position, but only as far as every shard's checkpoint covers it.
    /// Returns the payload files of the removed entries.
    async fn trim_log(&self, table: TableId, through: Position) -> Result<Vec<FileName>>;

    /// A table that does not exist has an empty history.
    async fn history(&self, table: TableId, filter: HistoryFilter) -> Result<HistoryPage>;

    /// It needs format 2.
    async fn change_history(&self, change: Arc<HistoryChange>) -> Result<()>;

    /// Raises the table's epoch to at least `epoch`, then lists the files that the table refers to.
    async fn raise_epoch(&self, table: TableId, epoch: u64) -> Result<ReferencedFiles>;
    /// Removes old rejects and idempotency keys.
    async fn expire(&self, expire: ExpiryLimits) -> Result<()>;
    /// Erases all removed data from the catalog's own pages. With `rejects_of`, that table's
    /// rejects are removed first.
    async fn scrub(&self, rejects_of: Option<TableId>) -> Result<()>;
    /// Erases replaced passwords from the catalog's own pages. Unless `is_forced`, it does so only
    /// if they have not been erased since the upgrade from format 1.
    async fn scrub_passwords(&self, is_forced: bool) -> Result<()>;

    /// A bounded number of rejects, in order, each with the number to pass to get the next ones.
    async fn rejects(&self, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>>;

    /// Replaces a node's record. Returns the records of all nodes, sorted by name.
    async fn heartbeat(&self, node: Arc<NodeRecord>) -> Result<Vec<NodeRecord>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CatalogHeads {
    /// The revision of the definitions.
    pub revision: u64,
    pub tables: BTreeMap<TableId, TableHead>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableHead {
    pub head: Position,
    pub epoch: u64,
    /// The number of checkpoints that have been published.
    pub checkpoints: u64,
    /// The position that the checkpoints of all shards have reached.
    pub flushed: Position,
}

#[derive(Clone, Copy, Debug)]
pub struct ExpiryLimits {
    pub rejects_before: Micros,
    pub keys_before: Micros,
    /// An idempotency key also expires once its table has had this many later writes.
    pub keys_writes: u64,
}

/// Sends a catalog transaction until its outcome is known. It must be harmless to repeat.
///
/// Once an attempt's outcome is unknown, neither a later failure nor a look-up proves anything,
/// because the first attempt may still commit. Only an answer from the catalog settles it.
pub async fn until_settled<T, F>(pause: Duration, mut send: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut in_doubt = false;
    loop {
        match send().await {
            Err(error)
                if error.kind == ErrorKind::OutcomeUnknown || in_doubt && error.is_retryable() =>
            {
                if !std::mem::replace(&mut in_doubt, true) {
                    tracing::warn!(
                        error = error.message,
                        "a commit's outcome is unknown; sending it again"
                    );
                }
                tokio::time::sleep(pause).await;
            }
            Err(mut error) if in_doubt && error.kind != ErrorKind::Conflict => {
                error.kind = ErrorKind::OutcomeUnknown;
                return Err(error);
            }
            settled => return settled,
        }
    }
}
