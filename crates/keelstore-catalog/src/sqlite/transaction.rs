//! A SQLite transaction that converts SQLite's errors into Keelstore's.

use std::cell::{RefCell, RefMut};
use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Position, Result, Schema, TableId};
use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, Row, TransactionBehavior};

use super::known_tables::KnownTables;
use crate::model::{LogEnd, Sharding};
use crate::record_structs;
use crate::records::{Record, decode_record, encode_record, is_default};
use crate::rules::dropped;
use crate::version::FormatVersion;

pub struct Tx<'a> {
    inner: rusqlite::Transaction<'a>,
    known_tables: &'a RefCell<KnownTables>,
    write_version: FormatVersion,
}

/// The catalog's record of itself.
#[derive(Clone, Copy, Debug)]
pub struct Root {
    pub identity: u64,
    /// The last id that was allocated to a table, a source or a replication.
    pub last_id: u64,
    /// Raised by every change to a definition.
    pub revision: u64,
    /// The number of transactions that changed anything.
    pub transactions: u64,
}

/// What every commit and checkpoint of a table is checked against.
#[derive(Clone, Debug, Default)]
pub struct Head {
    pub end: LogEnd,
    pub name: String,
    /// The revision of the table's schema.
    pub revision: u64,
    pub epoch: u64,
    /// The number of checkpoints that the table has once each of its shards has one.
    pub shards: u32,
    /// `None` until the number of shards is first changed.
    pub sharding: Option<Sharding>,
    pub writes: u64,
    pub checkpoints: u64,
    pub flushed: Position,
    /// See [`MergeChecks`](crate::MergeChecks).
    pub headroom: u64,
}

impl Head {
    pub fn sharding(&self) -> Sharding {
        self.sharding.unwrap_or(Sharding::new(self.shards))
    }
}

record_structs! {
    Root {
        identity: u64 = "identity",
        last_id: u64 = "last_id",
        revision: u64 = "revision",
        transactions: u64 = "transactions",
    }

    Head {
        end: LogEnd = "end",
        name: String = "name",
        revision: u64 = "revision",
        epoch: u64 = "epoch",
        shards: u32 = "shards",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sharding: Option<Sharding> = "sharding" since V2 as "changing the number of shards",
        writes: u64 = "writes",
        checkpoints: u64 = "checkpoints",
        flushed: Position = "flushed",
        #[serde(default, skip_serializing_if = "is_default")]
        headroom: u64 = "headroom" since V2 as "a table's headroom",
    }
}

pub fn failed(error: rusqlite::Error) -> Error {
    let kind = match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => ErrorKind::Corrupt,
        Some(_) => ErrorKind::Unavailable,
    };
    Error::new(kind, error.to_string())
}

pub fn transact<T>(
    connection: &mut Connection,
    known_tables: &RefCell<KnownTables>,
    behavior: TransactionBehavior,
    write_version: FormatVersion,
    work: impl FnOnce(&Tx) -> Result<T>,
) -> Result<T> {
    let inner = connection.transaction_with_behavior(behavior).map_err(failed)?;
    let tx = Tx { inner, known_tables, write_version };
    let value = work(&tx)?;
    tx.inner.commit().map_err(|error| match error.sqlite_error_code() {
        // The commit's last frame was not written, so the commit certainly failed.
        Some(ErrorCode::DiskFull) => failed(error),
        // The commit may be on disk although its sync failed.
        _ => Error::new(ErrorKind::OutcomeUnknown, failed(error).message),
    })?;
    Ok(value)
}

impl Tx<'_> {
    pub fn encode(&self, record: &impl Record) -> Result<Vec<u8>> {
        encode_record(record, self.write_version)
    }

    /// Whether the catalog keeps headrooms, and the names that idempotency keys were used under.
    pub fn is_past_format_1(&self) -> bool {
        self.write_version > FormatVersion::V1
    }

    pub fn known_tables(&self) -> RefMut<'_, KnownTables> {
        self.known_tables.borrow_mut()
    }

    pub fn script(&self, sql: &str) -> Result<()> {
        self.inner.execute_batch(sql).map_err(failed)
    }

    /// Runs a statement, and returns the number of rows changed.
    pub fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.inner
            .prepare_cached(sql)
            .and_then(|mut statement| statement.execute(params))
            .map_err(failed)
    }

    /// The first column of the first row.
    pub fn value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        let mut statement = self.inner.prepare_cached(sql).map_err(failed)?;
        statement.query_row(params, |row| row.get(0)).optional().map_err(failed)
    }

    /// The record in the first column of the first row.
    pub fn record<T: Record>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.rows(sql, params, |row| record(row, 0))?.pop())
    }

    pub fn rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        mut read: impl FnMut(&Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.page(sql, params, |row| Ok((read(row)?, 0)))
    }

    /// Reads rows until they add up to 16 MiB. `read` returns each item with its size in bytes.
    pub fn page<T>(
        &self,
        sql: &str,
        params: impl Params,
        mut read: impl FnMut(&Row) -> Result<(T, usize)>,
    ) -> Result<Vec<T>> {
        let mut statement = self.inner.prepare_cached(sql).map_err(failed)?;
        let mut rows = statement.query(params).map_err(failed)?;
        let (mut page, mut page_bytes) = (Vec::new(), 0);
        while page_bytes < 16 << 20
            && let Some(row) = rows.next().map_err(failed)?
        {
            let (item, bytes) = read(row)?;
            page.push(item);
            page_bytes += bytes;
        }
        Ok(page)
    }

    /// How many rows the connection has changed so far.
    pub fn changes(&self) -> u64 {
        self.inner.total_changes()
    }

    pub fn root(&self) -> Result<Root> {
        self.record("SELECT record FROM root", [])?.ok_or_else(|| Error::corrupt("it has no root"))
    }

    pub fn set_root(&self, root: &Root) -> Result<()> {
        self.execute("REPLACE INTO root (rowid, record) VALUES (1, ?)", [self.encode(root)?])
            .map(drop)
    }

    pub fn update_root(&self, update: impl FnOnce(&mut Root)) -> Result<Root> {
        let mut root = self.root()?;
        update(&mut root);
        self.set_root(&root).map(|()| root)
    }

    pub fn head(&self, table: TableId) -> Result<Head> {
        let head = self.record("SELECT record FROM heads WHERE table_id = ?", [table.0 as i64])?;
        head.ok_or_else(dropped)
    }

    pub fn heads(&self) -> Result<Vec<(TableId, Head)>> {
        let sql = "SELECT table_id, record FROM heads";
        self.rows(sql, [], |row| Ok((TableId(number(row, 0)?), record(row, 1)?)))
    }

    /// The table's first schema and its present one.
    pub fn schemas(&self, table: TableId) -> Result<(Arc<Schema>, Arc<Schema>)> {
        let schemas = self.record("SELECT record FROM tables WHERE id = ?", [table.0 as i64])?;
        schemas.ok_or_else(dropped)
    }

    /// Every change of a table's definition, except a drop, also changes its head.
    pub fn set_head(&self, table: TableId, head: &Head) -> Result<()> {
        self.known_tables().mark_stale(table);
        let sql =
            "INSERT INTO heads VALUES (?, ?) ON CONFLICT DO UPDATE SET record = excluded.record";
        self.execute(sql, (table.0 as i64, self.encode(head)?)).map(drop)
    }
}

pub fn column<T: FromSql>(row: &Row, index: usize) -> Result<T> {
    row.get(index).map_err(failed)
}

/// Reads a `u64`. SQLite's integers are signed, so it is stored as the `i64` with the same bits.
pub fn number(row: &Row, index: usize) -> Result<u64> {
    column::<i64>(row, index).map(|number| number as u64)
}

pub fn record<T: Record>(row: &Row, index: usize) -> Result<T> {
    decode_record(&column::<Vec<u8>>(row, index)?).map_err(|error| error.at("a record"))
}
