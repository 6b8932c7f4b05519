//! Tables, views, sources, replications and users, and the placement.

use std::sync::Arc;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{ColumnId, FULL, Result, Schema, SourceId, TableId};

use super::sources::source_cursor;
use super::transaction::{Head, Tx, column, number, record};
use super::{checkpoints, idempotency, mirrors, replications};
use crate::model::{
    CatalogChange, CounterStep, Definitions, ExportedSource, Objects, ReplicationCursor,
    SourceCursor, SourceRecord, SourceState, TableRecord, draft_owner,
};

/// Must be called before the transaction writes anything.
pub fn read(tx: &Tx) -> Result<Definitions> {
    let revision = tx.root()?.revision;
    let all = || tx.rows("SELECT id FROM tables", [], |row| number(row, 0).map(TableId));
    let tables = tx.known_tables().refresh(all, |id| read_table(tx, id))?;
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
    let placement = Arc::new(tx.record("SELECT record FROM placement", [])?.unwrap_or_default());
    let (views, replications) = (views.into_iter().collect(), replications::read(tx)?);
    let sql = "SELECT name, record FROM users";
    let users = tx.rows(sql, [], |row| Ok((column(row, 0)?, record(row, 1)?)))?;
    let users = users.into_iter().collect();
    let mut objects = Objects::default();
    if tx.is_past_format_1() {
        tx.rows("SELECT name, record FROM objects", [], |row| {
            objects.insert(column(row, 0)?, record(row, 1)?);
            Ok(())
        })?;
    }
    let mirrors = mirrors::read(tx)?;
    Ok(Definitions {
        revision,
        tables,
        views,
        objects,
        sources,
        replications,
        mirrors,
        users,
        placement,
    })
}

pub fn change(tx: &Tx, change: CatalogChange) -> Result<()> {
    read(tx)?.check_change(&change)?;
    write(tx, change)?;
    tx.update_root(|root| root.revision += 1).map(drop)
}

/// Writes a change that has been checked.
pub fn write(tx: &Tx, change: CatalogChange) -> Result<()> {
    match change {
        CatalogChange::CreateTable { name, schema } => drop(create_table(tx, name, &schema)?),
        CatalogChange::CreateReplication { name, table, schema, definition, state } => {
            let (table, id) = (create_table(tx, table, &schema)?, new_id(tx)?);
            let record = tx.encode(&(definition, state))?;
            let cursor = tx.encode(&ReplicationCursor::default())?;
            let sql = "INSERT INTO replications VALUES (?, ?, ?, 0, ?, ?)";
            tx.execute(sql, (id, name, table, record, cursor))?;
        }
        CatalogChange::AlterReplication(replication) => replications::alter(tx, &replication)?,
        CatalogChange::TakeOver { replication, name, replaces } => {
            replaces.into_iter().try_for_each(|id| drop_table(tx, id))?;
            rename(tx, vec![(replication.table, String::new(), name)])?;
            replications::alter(tx, &replication)?;
        }
        CatalogChange::EndReplication { replication, next, sources, is_dropped } => {
            for ExportedSource { name, definition, cursor, list } in sources {
                let record = tx.encode(&(definition, SourceState::Paused))?;
                let id = create_source(tx, &name, replication.table, record, &cursor)?;
                let sql = "INSERT INTO source_files SELECT ?, path, length FROM carried_files
                    WHERE replication_id = ? AND list = ?";
                tx.execute(sql, (id, replication.id.0 as i64, list))?;
            }
            replications::end(tx, &replication, &next, is_dropped)?;
        }
        CatalogChange::RenameTables(renames) => rename(tx, renames)?,
        CatalogChange::CreateView { name, view, .. } => {
            tx.execute("REPLACE INTO views VALUES (?, ?)", (name, tx.encode(&view)?))?;
        }
        CatalogChange::SetObject { kind, name, next: Some(object), .. } => {
            tx.execute(
                "REPLACE INTO objects VALUES (?, ?, ?)",
                (kind.name(), name, tx.encode(&object)?),
            )?;
        }
        CatalogChange::SetObject { kind, name, next: None, .. } => {
            tx.execute("DELETE FROM objects WHERE kind = ? AND name = ?", (kind.name(), name))?;
        }
        CatalogChange::DropView { name } => {
            tx.execute("DELETE FROM views WHERE name = ?", [name])?;
        }
        CatalogChange::DropTable { id, .. } => drop_table(tx, id)?,
        CatalogChange::CreateSource { name, table, definition, state, cursor } => {
            create_source(tx, &name, table, tx.encode(&(definition, state))?, &cursor)?;
        }
        CatalogChange::AlterSource(source, reset) => {
            let sql = "UPDATE sources SET record = ?, generation = generation + 1 WHERE name = ?";
            tx.execute(sql, (tx.encode(&source.stored_part())?, &source.name))?;
            if let Some(reset) = reset {
                let (id, mut cursor) =
                    (source.id.0 as i64, source_cursor(tx, source.id)?.unwrap_or_default());
                if reset.forgets_files {
                    tx.execute("DELETE FROM source_files WHERE source_id = ?", [id])?;
                }
                if let Some(skipped) = cursor.reset(reset)? {
                    let file = (id, skipped, cursor.files as i64);
                    tx.execute("INSERT INTO source_files VALUES (?, ?, ?)", file)?;
                }
                tx.execute(
                    "UPDATE sources SET cursor = ? WHERE id = ?",
                    (tx.encode(&cursor)?, id),
                )?;
            }
        }
        CatalogChange::RewindSource(source, cursor) => {
            let (id, sql) = (
                source.id.0 as i64,
                "UPDATE sources SET record = ?, cursor = ?, generation = generation + 1 WHERE id = ?",
            );
            tx.execute(sql, (tx.encode(&source.stored_part())?, tx.encode(&cursor)?, id))?;
            tx.execute(
                "DELETE FROM source_files WHERE source_id = ? AND length > ?",
                (id, cursor.files as i64),
            )?;
        }
        CatalogChange::DropSource { name, .. } => {
            tx.execute("DELETE FROM sources WHERE name = ?", [name])?;
        }
        CatalogChange::SetUser { name, next: Some(user), .. } => {
            tx.execute("REPLACE INTO users VALUES (?, ?)", (name, tx.encode(&user)?))?;
        }
        CatalogChange::SetUser { name, next: None, .. } => {
            tx.execute("DELETE FROM users WHERE name = ?", [name])?;
        }
        CatalogChange::SetMirror(mirror) => mirrors::set(tx, &mirror)?,
        CatalogChange::DropMirror(mirror) => {
            tx.execute("DELETE FROM mirrors WHERE id = ?", [mirror.id.0 as i64])?;
        }
        CatalogChange::Reshard(step) => checkpoints::reshard(tx, &step)?,
        CatalogChange::Place(placement) => {
            let sql = "REPLACE INTO placement (rowid, record) VALUES (1, ?)";
            tx.execute(sql, [tx.encode(&placement)?])?;
        }
        CatalogChange::ForgetNode(name) => {
            tx.execute("DELETE FROM nodes WHERE name = ?", [name])?;
        }
    }
    Ok(())
}

fn create_table(tx: &Tx, name: String, schema: &Arc<Schema>) -> Result<i64> {
    let id = new_id(tx)?;
    tx.execute(
        "INSERT INTO tables VALUES (?, ?, ?)",
        (id, &name, tx.encode(&(schema.clone(), schema.clone()))?),
    )?;
    let (shards, revision) = (schema.shards, schema.revision);
    let headroom = if tx.is_past_format_1() { FULL - 1 } else { 0 };
    idempotency::free_name(tx, &name)?;
    tx.set_head(TableId(id as u64), &Head { name, shards, revision, headroom, ..Head::default() })?;
    Ok(id)
}

fn drop_table(tx: &Tx, id: TableId) -> Result<()> {
    tx.known_tables().mark_stale(id);
    tx.execute("DELETE FROM tables WHERE id = ?", [id.0 as i64]).map(drop)
}

fn create_source(
    tx: &Tx,
    name: &str,
    table: TableId,
    record: Vec<u8>,
    cursor: &SourceCursor,
) -> Result<i64> {
    let (id, sql) = (new_id(tx)?, "INSERT INTO sources VALUES (?, ?, ?, 0, ?, ?)");
    tx.execute(sql, (id, name, table.0 as i64, record, tx.encode(cursor)?)).map(|_| id)
}

/// Stores a table's new schema, in the transaction that appends the ALTER entry to its log.
pub fn alter(tx: &Tx, table: TableId, schema: &Arc<Schema>) -> Result<()> {
    let (first, _) = tx.schemas(table)?;
    let sql = "UPDATE tables SET record = ? WHERE id = ?";
    tx.execute(sql, (tx.encode(&(first, schema.clone()))?, table.0 as i64))?;
    tx.update_root(|root| root.revision += 1).map(drop)
}

fn rename(tx: &Tx, renames: Vec<(TableId, String, String)>) -> Result<()> {
    // First move each table to a temporary name that no table can have, so that names can be
    // swapped.
    for (id, ..) in &renames {
        let aside = format!("{id:-<width$}", id = id.0, width = NAME_BYTES_MAX + 1);
        tx.execute("UPDATE tables SET name = ? WHERE id = ?", (aside, id.0 as i64))?;
    }
    for (id, from, name) in renames {
        if draft_owner(&from).is_some() {
            idempotency::free_name(tx, &name)?;
        }
        tx.execute("UPDATE tables SET name = ? WHERE id = ?", (&name, id.0 as i64))?;
        tx.set_head(id, &Head { name, ..tx.head(id)? })?;
    }
    Ok(())
}

pub fn step_counter(tx: &Tx, table: TableId, column: ColumnId, step: CounterStep) -> Result<i64> {
    tx.head(table)?;
    let (table, sql) =
        (table.0 as i64, "SELECT record FROM counters WHERE table_id = ? AND column_id = ?");
    let last =
        tx.record::<i64>(sql, (table, column.0))?.filter(|last| !step.resets && *last > step.floor);
    let last = last.unwrap_or(step.floor).saturating_add(step.by);
    tx.execute("REPLACE INTO counters VALUES (?, ?, ?)", (table, column.0, tx.encode(&last)?))
        .map(|_| last)
}

fn new_id(tx: &Tx) -> Result<i64> {
    Ok(tx.update_root(|root| root.last_id += 1)?.last_id as i64)
}

fn read_table(tx: &Tx, id: TableId) -> Result<Option<TableRecord>> {
    let mut found =
        tx.rows("SELECT name, record FROM tables WHERE id = ?", [id.0 as i64], |row| {
            let ((_, schema), head): ((Arc<Schema>, _), _) = (record(row, 1)?, tx.head(id)?);
            let (name, sharding, epoch) = (column(row, 0)?, head.sharding(), head.epoch);
            Ok(TableRecord { id, name, schema, sharding, epoch })
        })?;
    Ok(found.pop())
}
