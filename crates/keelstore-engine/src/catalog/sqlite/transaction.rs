//! A SQLite transaction whose errors are ours.

use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Position, Result, Schema, TableId};
use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, Row, TransactionBehavior};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::catalog::dropped;
use crate::log::LogEnd;
use crate::seal::{seal_record, unseal_record};

pub struct Tx<'a>(rusqlite::Transaction<'a>);

/// The catalog's record of itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Root {
    pub identity: u64,
    /// Of a table, a source or a replication.
    pub last_id: u64,
    /// Raised by every change to a definition.
    pub revision: u64,
    /// Those that changed anything.
    pub transactions: u64,
}

/// What every commit and checkpoint of a table is checked against.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    pub end: LogEnd,
    pub name: String,
    /// Of its schema.
    pub revision: u64,
    pub epoch: u64,
    pub shards: u32,
    pub writes: u64,
    pub checkpoints: u64,
    pub flushed: Position,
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
    behavior: TransactionBehavior,
    work: impl FnOnce(&Tx) -> Result<T>,
) -> Result<T> {
    let tx = Tx(connection.transaction_with_behavior(behavior).map_err(failed)?);
    let value = work(&tx)?;
    tx.0.commit().map_err(|error| match error.sqlite_error_code() {
        // The commit's last frame was not written.
        Some(ErrorCode::DiskFull) => failed(error),
        // It may be on disk although its sync failed.
        _ => Error::new(ErrorKind::OutcomeUnknown, failed(error).message),
    })?;
    Ok(value)
}

impl Tx<'_> {
    pub fn script(&self, sql: &str) -> Result<()> {
        self.0.execute_batch(sql).map_err(failed)
    }

    /// Gives the number of rows changed.
    pub fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.0
            .prepare_cached(sql)
            .and_then(|mut statement| statement.execute(params))
            .map_err(failed)
    }

    /// The first column of the first row.
    pub fn value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        let mut statement = self.0.prepare_cached(sql).map_err(failed)?;
        statement.query_row(params, |row| row.get(0)).optional().map_err(failed)
    }

    /// The record in the first column of the first row.
    pub fn record<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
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

    /// Rows until there are 16 MiB of them. `read` gives each with its size.
    pub fn page<T>(
        &self,
        sql: &str,
        params: impl Params,
        mut read: impl FnMut(&Row) -> Result<(T, usize)>,
    ) -> Result<Vec<T>> {
        let mut statement = self.0.prepare_cached(sql).map_err(failed)?;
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
        self.0.total_changes()
    }

    pub fn root(&self) -> Result<Root> {
        self.record("SELECT record FROM root", [])?.ok_or_else(|| Error::corrupt("it has no root"))
    }

    pub fn set_root(&self, root: &Root) -> Result<()> {
        self.execute("REPLACE INTO root (rowid, record) VALUES (1, ?)", [seal_record(root)?])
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

    /// The table's first schema and its present one.
    pub fn schemas(&self, table: TableId) -> Result<[Arc<Schema>; 2]> {
        let schemas = self.record("SELECT record FROM tables WHERE id = ?", [table.0 as i64])?;
        schemas.ok_or_else(dropped)
    }

    pub fn set_head(&self, table: TableId, head: &Head) -> Result<()> {
        let sql =
            "INSERT INTO heads VALUES (?, ?) ON CONFLICT DO UPDATE SET record = excluded.record";
        self.execute(sql, (table.0 as i64, seal_record(head)?)).map(drop)
    }
}

pub fn column<T: FromSql>(row: &Row, index: usize) -> Result<T> {
    row.get(index).map_err(failed)
}

/// SQLite's integers are signed; ours keep their bits.
pub fn number(row: &Row, index: usize) -> Result<u64> {
    column::<i64>(row, index).map(|number| number as u64)
}

pub fn record<T: DeserializeOwned>(row: &Row, index: usize) -> Result<T> {
    unseal_record(&column::<Vec<u8>>(row, index)?).map_err(|error| error.at("a record"))
}
