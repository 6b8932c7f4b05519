//! Opens the catalog's file, and refuses one that is damaged.
//!
//! SQLite keeps no checksum of its pages. So every value that matters is either in a sealed record
//! or stored twice, and at each start SQLite's own check compares the copies and walks the trees.

use std::path::Path;

use keelstore_core::{Error, Result};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, TransactionBehavior};

use super::transaction::{Root, Tx, column, failed, transact};
use super::witness::Witness;
use crate::seal::{FORMAT_VERSION, check_version};

const TABLES: &str = include_str!("tables.sql");

pub struct Database {
    connection: Connection,
    witness: Option<Witness>,
}

impl Database {
    /// Gives its identity too, which for a new one is `new_identity`.
    pub fn open(path: Option<&Path>, new_identity: u64) -> Result<(Self, u64)> {
        let witness = path.map(Witness::open).transpose()?;
        let mut connection =
            path.map_or_else(Connection::open_in_memory, Connection::open).map_err(failed)?;
        // Closing would move the write-ahead log into the file. Damaged files stay as they are.
        let keep_files = DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
        connection.set_db_config(keep_files, true).map_err(failed)?;
        connection.set_prepared_statement_cache_capacity(64);
        // Exclusive locking also spares SQLite its shared-memory file, and a lock at each call.
        let pragmas = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = 8192;
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
            PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 67108864;";
        connection.execute_batch(pragmas).map_err(failed)?;
        let root = transact(&mut connection, TransactionBehavior::Immediate, |tx| {
            let root = check(tx)?;
            witness.iter().try_for_each(|witness| witness.confirm(root.as_ref()))?;
            root.map_or_else(|| create(tx, new_identity), Ok)
        })?;
        connection.set_db_config(keep_files, false).map_err(failed)?;
        witness.iter().for_each(|witness| witness.reset(root.transactions));
        Ok((Self { connection, witness }, root.identity))
    }

    pub fn read<T>(&mut self, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        transact(&mut self.connection, TransactionBehavior::Deferred, work)
    }

    pub fn write<T>(&mut self, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        let counted = |tx: &Tx| {
            let before = tx.changes();
            let value = work(tx)?;
            let count = || tx.update_root(|root| root.transactions += 1);
            Ok((value, (tx.changes() > before).then(count).transpose()?))
        };
        let (value, root) =
            transact(&mut self.connection, TransactionBehavior::Immediate, counted)?;
        if let Some((witness, root)) = self.witness.as_ref().zip(root) {
            witness.record(root.transactions);
        }
        Ok(value)
    }

    /// Builds the file anew from what it still holds, and empties the write-ahead log. Having
    /// SQLite zero each page as it is freed would instead write every inline payload twice more.
    pub fn scrub(&mut self) -> Result<()> {
        self.connection.execute_batch("VACUUM").map_err(failed)?;
        let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
        match self.connection.query_row(checkpoint, [], |row| row.get(0)).map_err(failed)? {
            0 => Ok(()),
            _ => Err(Error::unavailable("its write-ahead log is in use")),
        }
    }
}

fn create(tx: &Tx, identity: u64) -> Result<Root> {
    tx.script(TABLES)?;
    tx.script(&format!("PRAGMA user_version = {FORMAT_VERSION}"))?;
    let root = Root { identity, last_id: 0, revision: 0, transactions: 1 };
    tx.set_root(&root).map(|()| root)
}

fn definitions(tx: &Tx) -> Result<Vec<String>> {
    let sql = "SELECT concat_ws(' ', type, name, tbl_name, sql) FROM sqlite_schema
        WHERE name NOT LIKE 'sqlite_stat%' ORDER BY name";
    tx.rows(sql, [], |row| column(row, 0))
}

/// Gives `None` for a file that holds nothing yet.
fn check(tx: &Tx) -> Result<Option<Root>> {
    let version: i64 = tx.value("PRAGMA user_version", [])?.unwrap_or(0);
    check_version(version as u64)?;
    let found = definitions(tx)?;
    if found.is_empty() {
        return Ok(None);
    }
    let damaged = |cause: &str| Err(Error::corrupt(format!("it is damaged: {cause}")));
    let mut fresh = Connection::open_in_memory().map_err(failed)?;
    let expected = |tx: &Tx| tx.script(TABLES).and_then(|()| definitions(tx));
    if version == 0 || found != transact(&mut fresh, TransactionBehavior::Deferred, expected)? {
        return damaged("its tables are not those of a catalog");
    }
    if let Some(cause) = tx.value::<String>("PRAGMA integrity_check(1)", [])?.filter(|c| c != "ok")
    {
        return damaged(cause.lines().last().unwrap_or_default());
    }
    let headless = "SELECT 'heads' FROM tables WHERE id NOT IN (SELECT table_id FROM heads)";
    for sql in ["PRAGMA foreign_key_check", headless] {
        if let Some(table) = tx.value::<String>(sql, [])? {
            return damaged(&format!("its {table} do not match its tables"));
        }
    }
    tx.root().map(Some)
}
