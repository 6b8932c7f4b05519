//! The catalog on SQLite, in write-ahead mode with a sync at every commit.

mod checkpoints;
mod definitions;
mod log;
mod rejects;
mod transaction;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use keelstore_core::{Error, Position, Result, SourceId, TableId};
use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};

use super::{
    Catalog, Change, Commit, Committed, Definitions, Forget, LogEntry, NamedFiles, Outcome,
    Publish, RejectRecord, SourceCursor, TableState,
};
use crate::FileName;
use crate::seal::{FORMAT_VERSION, check_version};
use crate::world::Pool;
use transaction::{Tx, failed, transact};

pub struct SqliteCatalog {
    connection: Arc<Mutex<Connection>>,
    pool: Arc<dyn Pool>,
    identity: u64,
}

impl SqliteCatalog {
    /// Opens the file, or with no path a catalog in memory. A new one gets `new_identity`.
    pub fn open(path: Option<&Path>, pool: Arc<dyn Pool>, new_identity: u64) -> Result<Self> {
        let open = || {
            let mut connection =
                path.map_or_else(Connection::open_in_memory, Connection::open).map_err(failed)?;
            connection.set_prepared_statement_cache_capacity(64);
            // Exclusive locking also spares SQLite its shared-memory file, and a lock at each call.
            let pragmas = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = 8192;
                PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
                PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 67108864;";
            connection.execute_batch(pragmas).map_err(failed)?;
            let prepare = |tx: &Tx| prepare(tx, new_identity);
            let identity = transact(&mut connection, TransactionBehavior::Immediate, prepare)?;
            Ok(Self { connection: Arc::new(Mutex::new(connection)), pool, identity })
        };
        open().map_err(|error: Error| match path {
            Some(path) => error.at(path.display()),
            None => error,
        })
    }

    async fn run<T: Send + 'static>(
        &self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Tx) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.connection.clone();
        self.pool.run(move || transact(&mut connection.lock(), behavior, work)).await
    }
}

/// Creates the catalog's tables if they are not there, and gives its identity.
fn prepare(tx: &Tx, new_identity: u64) -> Result<u64> {
    let version: i64 = tx.value("PRAGMA user_version", [])?.unwrap_or(0);
    check_version(version as u64)?;
    if version == 0 {
        tx.script(include_str!("sqlite/tables.sql"))?;
        tx.script(&format!("PRAGMA user_version = {FORMAT_VERSION}"))?;
        tx.execute("INSERT INTO catalog VALUES (?, 0, 0)", [new_identity as i64])?;
    }
    let identity: Option<i64> = tx.value("SELECT identity FROM catalog", [])?;
    Ok(identity.ok_or_else(|| Error::corrupt("the catalog has no identity"))? as u64)
}

const READ: TransactionBehavior = TransactionBehavior::Deferred;
const WRITE: TransactionBehavior = TransactionBehavior::Immediate;

#[async_trait]
impl Catalog for SqliteCatalog {
    fn identity(&self) -> u64 {
        self.identity
    }

    async fn definitions(&self, known: Option<u64>) -> Result<Option<Definitions>> {
        self.run(READ, move |tx| definitions::read(tx, known)).await
    }

    async fn change(&self, change: Change) -> Result<()> {
        self.run(WRITE, move |tx| definitions::change(tx, change)).await
    }

    async fn commit(&self, commit: Arc<Commit>) -> Result<Committed> {
        self.run(WRITE, move |tx| log::commit(tx, &commit)).await
    }

    async fn read_log(&self, table: TableId, after: Position) -> Result<Vec<LogEntry>> {
        self.run(READ, move |tx| log::read(tx, table, after)).await
    }

    async fn known_key(
        &self,
        table: TableId,
        key: String,
        request: u128,
    ) -> Result<Option<Outcome>> {
        self.run(READ, move |tx| log::known_key(tx, table, &key, request)).await
    }

    async fn source_cursor(&self, source: SourceId) -> Result<SourceCursor> {
        let cursor = self.run(READ, move |tx| log::source_cursor(tx, source)).await?;
        cursor.ok_or_else(|| Error::conflict("the source was dropped"))
    }

    async fn table_state(&self, table: TableId) -> Result<TableState> {
        self.run(READ, move |tx| checkpoints::table_state(tx, table)).await
    }

    async fn publish(&self, table: TableId, publish: Arc<Publish>) -> Result<Vec<FileName>> {
        self.run(WRITE, move |tx| checkpoints::publish(tx, table, &publish)).await
    }

    async fn raise_epoch(&self, table: TableId, epoch: u64) -> Result<NamedFiles> {
        self.run(WRITE, move |tx| checkpoints::raise_epoch(tx, table, epoch)).await
    }

    async fn forget(&self, forget: Forget) -> Result<()> {
        let work =
            move |tx: &Tx| log::forget(tx, forget).and_then(|()| rejects::forget(tx, forget));
        self.run(WRITE, work).await
    }

    async fn rejects(&self, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>> {
        self.run(READ, move |tx| rejects::read(tx, after)).await
    }
}
