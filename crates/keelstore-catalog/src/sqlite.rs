//! The catalog on SQLite, in write-ahead mode with a sync at every commit.

mod checkpoints;
mod database;
mod definitions;
mod history;
mod idempotency;
mod known_tables;
mod log;
mod migrate;
mod mirrors;
mod rejects;
mod replications;
mod sources;
#[cfg(test)]
mod tests;
mod transaction;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use keelstore_core::{ColumnId, ErrorKind, Pool, Position, Result, SourceId, TableId};
use parking_lot::Mutex;

use crate::interface::{Catalog, CatalogHeads, ExpiryLimits, NewCatalog};
use crate::model::{
    AppendOutcome, CatalogChange, CatalogTransaction, CheckpointCommit, Commit, CommitMark,
    CommitResult, CounterStep, Definitions, Entry, FileName, HistoryChange, HistoryFilter,
    HistoryPage, LogEntry, MirrorProgress, NodeRecord, ReferencedFiles, RejectRecord,
    ReplicationCursor, SourceCursor, SourcesAtHead, TableState, TransactionOutcome,
};
use crate::rules::source_dropped;
use crate::version::FormatVersion;
use database::Database;
use transaction::{Tx, record};

pub struct SqliteCatalog {
    database: Arc<Mutex<Database>>,
    /// A cache of the ends of some tables' logs, so that a read need not wait for a commit's sync.
    /// It stays valid because no other process has the file open. It changes only while `database`
    /// is locked.
    heads: Arc<Mutex<BTreeMap<TableId, Position>>>,
    /// A copy of the database's write version, which can be read while a commit has `database`
    /// locked.
    write_version: Arc<Mutex<FormatVersion>>,
    pool: Arc<dyn Pool>,
    identity: u64,
    name: String,
}

impl SqliteCatalog {
    /// Opens the file, or with no path a catalog in memory.
    pub fn open(path: Option<&Path>, pool: Arc<dyn Pool>, new: NewCatalog) -> Result<Self> {
        let name = path.map_or("the catalog".to_owned(), |path| path.display().to_string());
        let (database, identity) = Database::open(path, new).map_err(|error| error.at(&name))?;
        let write_version = Arc::new(Mutex::new(database.write_version));
        let database = Arc::new(Mutex::new(database));
        Ok(Self { database, heads: Arc::default(), write_version, pool, identity, name })
    }

    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.database.clone();
        self.pool.run(move || job(&mut database.lock())).await.map_err(|error| {
            let is_the_files = error.kind == ErrorKind::Corrupt || error.is_retryable();
            if is_the_files { error.at(&self.name) } else { error }
        })
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(|database| database.read(work)).await
    }

    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(|database| database.write(work)).await
    }
}

#[async_trait]
impl Catalog for SqliteCatalog {
    fn identity(&self) -> u64 {
        self.identity
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn write_version(&self) -> FormatVersion {
        *self.write_version.lock()
    }

    async fn upgrade(&self, to: FormatVersion) -> Result<()> {
        let copy = self.write_version.clone();
        self.run(move |database| {
            database.upgrade(to)?;
            *copy.lock() = database.write_version;
            Ok(())
        })
        .await
    }

    async fn definitions(&self, known: Option<u64>) -> Result<Option<Definitions>> {
        let read = move |tx: &Tx| {
            (known != Some(tx.root()?.revision)).then(|| definitions::read(tx)).transpose()
        };
        self.read(read).await
    }

    async fn change(&self, change: CatalogChange) -> Result<()> {
        let heads = self.heads.clone();
        self.run(move |database| {
            if let CatalogChange::DropTable { id, .. }
            | CatalogChange::TakeOver { replaces: Some(id), .. } = change
            {
                heads.lock().remove(&id);
            }
            database.write(|tx| definitions::change(tx, change))
        })
        .await
    }

    async fn commit(&self, commit: Arc<Commit>) -> Result<CommitResult> {
        let heads = self.heads.clone();
        self.run(move |database| {
            let result =
                database.write(|tx| log::commit(tx, &commit, keelstore_core::Micros::default()));
            match &result {
                Ok((_, head)) => heads.lock().insert(commit.table, *head),
                Err(_) => heads.lock().remove(&commit.table),
            };
            Ok(result?.0)
        })
        .await
    }

    async fn transact(&self, transaction: Arc<CatalogTransaction>) -> Result<TransactionOutcome> {
        let heads = self.heads.clone();
        self.run(move |database| {
            let result = database.write(|tx| log::transact(tx, &transaction));
            let CatalogTransaction { commits, changes, .. } = &*transaction;
            let is_current =
                |table| changes.is_empty() && commits.iter().all(|it| it.table != table);
            heads.lock().retain(|&table, _| is_current(table));
            result
        })
        .await
    }

    async fn head(&self, table: TableId) -> Result<Position> {
        if let Some(&head) = self.heads.lock().get(&table) {
            return Ok(head);
        }
        Ok(self.heads_of(&[table]).await?[0])
    }

    async fn heads_of(&self, tables: &[TableId]) -> Result<Vec<Position>> {
        let cached =
            |heads: &BTreeMap<_, _>| tables.iter().map(|it| heads.get(it).copied()).collect();
        if let Some(cached) = cached(&self.heads.lock()) {
            return Ok(cached);
        }
        let (heads, tables) = (self.heads.clone(), tables.to_vec());
        self.run(move |database| {
            let read = |tx: &Tx| tables.iter().map(|&it| Ok(tx.head(it)?.end.position)).collect();
            let found: Vec<_> = database.read(read)?;
            heads.lock().extend(tables.into_iter().zip(found.iter().copied()));
            Ok(found)
        })
        .await
    }

    async fn last_commits(&self, table: TableId) -> Result<Vec<(CommitMark, Position)>> {
        self.read(move |tx| log::last_commits(tx, table)).await
    }

    async fn heads(&self) -> Result<CatalogHeads> {
        self.read(log::catalog_heads).await
    }

    async fn read_log(&self, table: TableId, after: Position) -> Result<Vec<LogEntry>> {
        self.read(move |tx| log::read(tx, table, after)).await
    }

    async fn idempotent_outcome(
        &self,
        table: TableId,
        key: String,
        request: Option<u128>,
    ) -> Result<Option<AppendOutcome>> {
        self.read(move |tx| {
            let name =
                tx.value::<String>("SELECT name FROM tables WHERE id = ?", [table.0 as i64])?;
            idempotency::outcome(tx, table, name.as_deref(), &key, request)
        })
        .await
    }

    async fn source_cursor(&self, source: SourceId) -> Result<SourceCursor> {
        let cursor = self.read(move |tx| sources::source_cursor(tx, source)).await?;
        cursor.ok_or_else(source_dropped)
    }

    async fn source_files(&self, source: SourceId) -> Result<BTreeSet<String>> {
        self.read(move |tx| sources::source_files(tx, source)).await
    }

    async fn exported_sources(&self, tables: &[TableId]) -> Result<Vec<SourcesAtHead>> {
        let (catalog, tables) = (self.identity(), tables.to_vec());
        self.read(move |tx| {
            tables.iter().map(|table| replications::exported_sources(tx, catalog, *table)).collect()
        })
        .await
    }

    async fn exported_files(
        &self,
        table: TableId,
        list: &str,
        from: u64,
        to: u64,
    ) -> Result<BTreeSet<String>> {
        let (catalog, list) = (self.identity(), list.to_owned());
        self.read(move |tx| replications::exported_files(tx, catalog, table, &list, from, to)).await
    }

    async fn replication_cursor(&self, replication: SourceId) -> Result<(ReplicationCursor, u64)> {
        self.read(move |tx| replications::cursor(tx, replication)).await
    }

    async fn staged(&self, replication: SourceId) -> Result<BTreeMap<u32, Entry>> {
        self.read(move |tx| replications::staged(tx, replication)).await
    }

    async fn mirror_progress(&self, mirror: SourceId) -> Result<MirrorProgress> {
        self.read(move |tx| mirrors::progress(tx, mirror)).await
    }

    async fn step_counter(
        &self,
        table: TableId,
        column: ColumnId,
        step: CounterStep,
    ) -> Result<i64> {
        self.write(move |tx| definitions::step_counter(tx, table, column, step)).await
    }

    async fn table_state(&self, table: TableId) -> Result<TableState> {
        self.read(move |tx| checkpoints::table_state(tx, table)).await
    }

    async fn publish(&self, table: TableId, publish: Arc<CheckpointCommit>) -> Result<Position> {
        self.write(move |tx| checkpoints::publish(tx, table, &publish)).await
    }

    async fn trim_log(&self, table: TableId, through: Position) -> Result<Vec<FileName>> {
        self.write(move |tx| checkpoints::trim_log(tx, table, through)).await
    }

    async fn history(&self, table: TableId, filter: HistoryFilter) -> Result<HistoryPage> {
        self.read(move |tx| history::read(tx, table, filter)).await
    }

    async fn change_history(&self, change: Arc<HistoryChange>) -> Result<()> {
        self.write(move |tx| history::change(tx, &change)).await
    }

    async fn raise_epoch(&self, table: TableId, epoch: u64) -> Result<ReferencedFiles> {
        self.write(move |tx| checkpoints::raise_epoch(tx, table, epoch)).await
    }

    async fn expire(&self, expire: ExpiryLimits) -> Result<()> {
        let work = move |tx: &Tx| {
            idempotency::expire(tx, expire).and_then(|()| rejects::expire(tx, expire))
        };
        self.write(work).await
    }

    async fn scrub(&self, rejects_of: Option<TableId>) -> Result<()> {
        if let Some(table) = rejects_of {
            self.write(move |tx| rejects::remove(tx, table)).await?;
        }
        self.run(Database::scrub).await
    }

    async fn scrub_passwords(&self, is_forced: bool) -> Result<()> {
        self.run(move |database| {
            let mark = database.read(|tx| tx.value::<i64>("SELECT one FROM unscrubbed", []))?;
            if is_forced || mark.is_some() {
                database.scrub()?;
                database.write(|tx| tx.execute("DELETE FROM unscrubbed", []))?;
            }
            Ok(())
        })
        .await
    }

    async fn rejects(&self, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>> {
        self.read(move |tx| rejects::read(tx, after)).await
    }

    async fn heartbeat(&self, node: Arc<NodeRecord>) -> Result<Vec<NodeRecord>> {
        let heartbeat = move |tx: &Tx| {
            tx.execute("REPLACE INTO nodes VALUES (?, ?)", (&node.name, tx.encode(&node)?))?;
            tx.rows("SELECT record FROM nodes ORDER BY name", [], |row| record(row, 0))
        };
        self.write(heartbeat).await
    }
}
