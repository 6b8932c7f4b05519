//! Tables, views, sources, replications and users, and the placement.

use std::sync::Arc;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Result, Schema, SourceId, TableId};

use super::log::source_cursor;
use super::replications;
use super::transaction::{Head, Tx, column, number, record};
use crate::catalog::{
    Change, Definitions, ReplicationCursor, SourceCursor, SourceRecord, TableRecord,
};
use crate::seal::seal_record;
use crate::{CarriedSource, SourceState};

pub fn read(tx: &Tx) -> Result<Definitions> {
    let revision = tx.root()?.revision;
    let tables = tx.rows("SELECT id, name, record FROM tables ORDER BY id", [], |row| {
        let id = TableId(number(row, 0)?);
        let [_, schema] = record(row, 2)?;
        Ok(TableRecord { id, name: column(row, 1)?, schema, epoch: tx.head(id)?.epoch })
    })?;
    let sql = "SELECT name, record FROM views";
    let views = tx.rows(sql, [], |row| Ok((column(row, 0)?, record(row, 1)?)))?;
    let sql = "SELECT id, name, table_id, generation, record FROM sources ORDER BY id";
    let sources = tx.rows(sql, [], |row| {
        let (definition, state) = record(row, 4)?;
        Ok(SourceRecord {
            id: SourceId(number(row, 0)?),
            name: column(row, 1)?,
            table: TableId(number(row, 2)?),
            generation: number(row, 3)?,
            definition,
            state,
        })
    })?;
    let placement = tx.record("SELECT record FROM placement", [])?.unwrap_or_default();
    let (views, replications) = (views.into_iter().collect(), replications::read(tx)?);
    let sql = "SELECT name, record FROM users";
    let users = tx.rows(sql, [], |row| Ok((column(row, 0)?, record(row, 1)?)))?;
    let users = users.into_iter().collect();
    Ok(Definitions { revision, tables, views, sources, replications, users, placement })
}

pub fn change(tx: &Tx, change: Change) -> Result<()> {
    read(tx)?.admit(&change)?;
    match change {
        Change::CreateTable { name, schema } => drop(create_table(tx, name, &schema)?),
        Change::CreateReplication { name, table, schema, definition, state } => {
            let (table, id) = (create_table(tx, table, &schema)?, new_id(tx)?);
            let record = seal_record(&(definition, state))?;
            let cursor = seal_record(&ReplicationCursor::default())?;
            let sql = "INSERT INTO replications VALUES (?, ?, ?, 0, ?, ?)";
            tx.execute(sql, (id, name, table, record, cursor))?;
        }
        Change::AlterReplication(replication) => replications::alter(tx, &replication)?,
        Change::TakeOver { replication, name, replaces } => {
            tx.execute("DELETE FROM tables WHERE id = ?", [replaces.map(|id| id.0 as i64)])?;
            rename(tx, vec![(replication.table, String::new(), name)])?;
            replications::alter(tx, &replication)?;
        }
        Change::EndReplication { replication, next, sources, is_dropped } => {
            for CarriedSource { name, definition, cursor, list } in sources {
                let record = seal_record(&(definition, SourceState::Paused))?;
                let id = create_source(tx, &name, replication.table, record, &cursor)?;
                let sql = "INSERT INTO source_files SELECT ?, path, length FROM carried_files
                    WHERE replication_id = ? AND list = ?";
                tx.execute(sql, (id, replication.id.0 as i64, list))?;
            }
            replications::end(tx, &replication, &next, is_dropped)?;
        }
        Change::RenameTables(renames) => rename(tx, renames)?,
        Change::CreateView { name, query, .. } => {
            tx.execute("REPLACE INTO views VALUES (?, ?)", (name, seal_record(&query)?))?;
        }
        Change::DropView { name } => {
            tx.execute("DELETE FROM views WHERE name = ?", [name])?;
        }
        Change::DropTable { id, .. } => {
            tx.execute("DELETE FROM tables WHERE id = ?", [id.0 as i64])?;
        }
        Change::CreateSource { name, table, definition, state, cursor } => {
            create_source(tx, &name, table, seal_record(&(definition, state))?, &cursor)?;
        }
        Change::AlterSource(source, reset) => {
            let sql = "UPDATE sources SET record = ?, generation = generation + 1 WHERE id = ?";
            tx.execute(
                sql,
                (seal_record(&(source.definition, source.state))?, source.id.0 as i64),
            )?;
            if let Some(reset) = reset {
                let (id, mut cursor) =
                    (source.id.0 as i64, source_cursor(tx, source.id)?.unwrap_or_default());
                if reset.forgets_files {
                    tx.execute("DELETE FROM source_files WHERE source_id = ?", [id])?;
                } else if let Some(file) = &cursor.file {
                    let passed = (id, &file.path, cursor.files as i64 + 1);
                    tx.execute("INSERT INTO source_files VALUES (?, ?, ?)", passed)?;
                }
                cursor.reset(reset)?;
                tx.execute(
                    "UPDATE sources SET cursor = ? WHERE id = ?",
                    (seal_record(&cursor)?, id),
                )?;
            }
        }
        Change::DropSource { id } => {
            tx.execute("DELETE FROM sources WHERE id = ?", [id.0 as i64])?;
        }
        Change::SetUser { name, next: Some(user), .. } => {
            tx.execute("REPLACE INTO users VALUES (?, ?)", (name, seal_record(&user)?))?;
        }
        Change::SetUser { name, next: None, .. } => {
            tx.execute("DELETE FROM users WHERE name = ?", [name])?;
        }
        Change::Place(placement) => {
            let sql = "REPLACE INTO placement (rowid, record) VALUES (1, ?)";
            tx.execute(sql, [seal_record(&placement)?])?;
        }
        Change::ForgetNode(name) => {
            tx.execute("DELETE FROM nodes WHERE name = ?", [name])?;
        }
    }
    tx.update_root(|root| root.revision += 1).map(drop)
}

fn create_table(tx: &Tx, name: String, schema: &Schema) -> Result<i64> {
    let id = new_id(tx)?;
    tx.execute("INSERT INTO tables VALUES (?, ?, ?)", (id, &name, seal_record(&[schema; 2])?))?;
    let (shards, revision) = (schema.shards, schema.revision);
    tx.set_head(TableId(id as u64), &Head { name, shards, revision, ..Head::default() })?;
    Ok(id)
}

fn create_source(
    tx: &Tx,
    name: &str,
    table: TableId,
    record: Vec<u8>,
    cursor: &SourceCursor,
) -> Result<i64> {
    let (id, sql) = (new_id(tx)?, "INSERT INTO sources VALUES (?, ?, ?, 0, ?, ?)");
    tx.execute(sql, (id, name, table.0 as i64, record, seal_record(cursor)?)).map(|_| id)
}

/// Comes with the log entry that says so.
pub fn alter(tx: &Tx, table: TableId, schema: &Arc<Schema>) -> Result<()> {
    let [first, _] = tx.schemas(table)?;
    let sql = "UPDATE tables SET record = ? WHERE id = ?";
    tx.execute(sql, (seal_record(&[&first, schema])?, table.0 as i64))?;
    tx.update_root(|root| root.revision += 1).map(drop)
}

fn rename(tx: &Tx, renames: Vec<(TableId, String, String)>) -> Result<()> {
    // First each gives its name up, for one that no table can have.
    for (id, ..) in &renames {
        let aside = format!("{id:-<width$}", id = id.0, width = NAME_BYTES_MAX + 1);
        tx.execute("UPDATE tables SET name = ? WHERE id = ?", (aside, id.0 as i64))?;
    }
    for (id, _, name) in renames {
        tx.execute("UPDATE tables SET name = ? WHERE id = ?", (&name, id.0 as i64))?;
        tx.set_head(id, &Head { name, ..tx.head(id)? })?;
    }
    Ok(())
}

fn new_id(tx: &Tx) -> Result<i64> {
    Ok(tx.update_root(|root| root.last_id += 1)?.last_id as i64)
}
