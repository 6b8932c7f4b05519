//! Opens the catalog's file, and refuses one that is damaged.
//!
//! SQLite keeps no checksum of its pages. So every value that matters is either in a checksummed
//! envelope or stored twice. At each start, SQLite's integrity check compares the copies and walks
//! the trees.

use std::cell::RefCell;
use std::path::Path;

use keelstore_core::{Error, Result};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, TransactionBehavior};

use super::known_tables::KnownTables;
use super::migrate::{expected_structure, migrate, structure};
use super::transaction::{Root, Tx, failed, transact};
use super::witness::Witness;
use crate::interface::NewCatalog;
use crate::version::FormatVersion;

pub struct Database {
    connection: Connection,
    known_tables: RefCell<KnownTables>,
    witness: Option<Witness>,
    pub write_version: FormatVersion,
}

impl Database {
    /// Opens or creates the database. Also returns the catalog's identity.
    pub fn open(path: Option<&Path>, new: NewCatalog) -> Result<(Self, u64)> {
        let witness = path.map(Witness::open).transpose()?;
        let mut connection =
            path.map_or_else(Connection::open_in_memory, Connection::open).map_err(failed)?;
        // Closing would move the write-ahead log into the file. Turn that off until the checks have
        // passed, so that damaged files stay unchanged.
        let keep_files = DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
        connection.set_db_config(keep_files, true).map_err(failed)?;
        connection.set_prepared_statement_cache_capacity(64);
        // Exclusive locking also spares SQLite its shared-memory file, and a lock at each call.
        let pragmas = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = 8192;
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
            PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 67108864;";
        connection.execute_batch(pragmas).map_err(failed)?;
        let known_tables = RefCell::default();
        let (root, write_version) = transact(
            &mut connection,
            &known_tables,
            TransactionBehavior::Immediate,
            new.version,
            |tx| {
                let found = check(tx)?;
                witness.iter().try_for_each(|witness| {
                    witness.confirm(found.as_ref().map(|(root, _)| root))
                })?;
                found.map_or_else(|| Ok((create(tx, new)?, new.version)), Ok)
            },
        )?;
        connection.set_db_config(keep_files, false).map_err(failed)?;
        witness.iter().for_each(|witness| witness.reset(root.transactions, write_version));
        Ok((Self { connection, known_tables, witness, write_version }, root.identity))
    }

    pub fn read<T>(&mut self, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        transact(
            &mut self.connection,
            &self.known_tables,
            TransactionBehavior::Deferred,
            self.write_version,
            work,
        )
    }

    pub fn write<T>(&mut self, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        self.write_as(self.write_version, work)
    }

    /// Migrates in place and in one transaction, so a crash leaves one version or the other, and no
    /// copy of the old catalog stays behind.
    pub fn upgrade(&mut self, to: FormatVersion) -> Result<()> {
        if self.write_version < to {
            self.write_as(to, |tx| {
                // An earlier attempt may have committed although it reported an error.
                migrate(tx, stored_version(tx)?, to)?;
                tx.update_root(|root| root.revision += 1)
            })?;
            self.write_version = to;
        }
        Ok(())
    }

    fn write_as<T>(
        &mut self,
        version: FormatVersion,
        work: impl FnOnce(&Tx) -> Result<T>,
    ) -> Result<T> {
        let counted = |tx: &Tx| {
            let before = tx.changes();
            let value = work(tx)?;
            let count = || tx.update_root(|root| root.transactions += 1);
            Ok((value, (tx.changes() > before).then(count).transpose()?))
        };
        let (value, root) = transact(
            &mut self.connection,
            &self.known_tables,
            TransactionBehavior::Immediate,
            version,
            counted,
        )?;
        if let Some((witness, root)) = self.witness.as_ref().zip(root) {
            witness.record(root.transactions, version);
        }
        Ok(value)
    }

    /// Rebuilds the file from its live data, and empties the write-ahead log. The alternative,
    /// having SQLite zero each page as it is freed, would write every inline payload twice more.
    pub fn scrub(&mut self) -> Result<()> {
        self.connection.execute_batch("VACUUM").map_err(failed)?;
        let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
        match self.connection.query_row(checkpoint, [], |row| row.get(0)).map_err(failed)? {
            0 => Ok(()),
            _ => Err(Error::unavailable("its write-ahead log is in use")),
        }
    }
}

fn create(tx: &Tx, new: NewCatalog) -> Result<Root> {
    migrate(tx, None, new.version)?;
    let root = Root { identity: new.identity, last_id: 0, revision: 0, transactions: 1 };
    tx.set_root(&root).map(|()| root)
}

fn stored_version(tx: &Tx) -> Result<Option<FormatVersion>> {
    let number = tx.value::<i64>("PRAGMA user_version", [])?.filter(|&number| number != 0);
    number.map(|number| FormatVersion::of_number(number as u64)).transpose()
}

/// Refuses a damaged catalog. Returns `None` for a file that contains nothing yet.
fn check(tx: &Tx) -> Result<Option<(Root, FormatVersion)>> {
    let (version, found) = (stored_version(tx)?, structure(tx)?);
    if found.is_empty() {
        return Ok(None);
    }
    let damaged = |cause: &str| Err(Error::corrupt(format!("it is damaged: {cause}")));
    let version = match version {
        Some(version) if found == expected_structure(version)? => version,
        _ => return damaged("its tables are not those of a catalog"),
    };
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
    Ok(Some((tx.root()?, version)))
}
