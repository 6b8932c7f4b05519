//! Creates and migrates the catalog's tables. The write version is SQLite's `user_version`.

use keelstore_core::Result;
use rusqlite::{Connection, TransactionBehavior};

use super::transaction::{Tx, column, failed, transact};
use crate::version::FormatVersion;

/// The statements that lead to a version from the one before it. A released script is never
/// changed.
fn script(version: FormatVersion) -> &'static str {
    match version {
        FormatVersion::V1 => include_str!("migrations/1.sql"),
        FormatVersion::V2 => include_str!("migrations/2.sql"),
    }
}

/// Migrates the tables to a later version, in the caller's transaction. `from` is `None` for an
/// empty file.
pub(super) fn migrate(tx: &Tx, from: Option<FormatVersion>, to: FormatVersion) -> Result<()> {
    for version in FormatVersion::ALL.into_iter().filter(|&it| from < Some(it) && it <= to) {
        tx.script(script(version))?;
    }
    tx.script(&format!("PRAGMA user_version = {to}"))
}

/// Describes every table's columns, indexes and foreign keys, however their statements were
/// spelled.
pub(super) fn structure(tx: &Tx) -> Result<Vec<String>> {
    let sql = "WITH own AS (SELECT * FROM sqlite_schema WHERE name NOT LIKE 'sqlite_stat%')
        SELECT json_array(type, name, tbl_name) FROM own
        UNION ALL SELECT json_array(t.name, t.type, t.wr, t.strict)
        FROM own, pragma_table_list(own.name) t
        UNION ALL SELECT json_array(own.name, c.cid, c.name, c.type, c.\"notnull\", c.pk, c.hidden)
        FROM own, pragma_table_xinfo(own.name) c
        UNION ALL SELECT json_array(own.name, i.name, i.\"unique\", c.seqno, c.cid, c.\"desc\", c.coll)
        FROM own, pragma_index_list(own.name) i, pragma_index_xinfo(i.name) c
        UNION ALL SELECT json_array(own.name, k.\"table\", k.\"from\", k.\"to\", k.on_delete)
        FROM own, pragma_foreign_key_list(own.name) k
        ORDER BY 1";
    tx.rows(sql, [], |row| column(row, 0))
}

/// The [`structure`] that a sound catalog of this version has.
pub(super) fn expected_structure(version: FormatVersion) -> Result<Vec<String>> {
    let mut fresh = Connection::open_in_memory().map_err(failed)?;
    transact(&mut fresh, &Default::default(), TransactionBehavior::Deferred, version, |tx| {
        migrate(tx, None, version)?;
        structure(tx)
    })
}
