//! Replications, their cursors and their staged splits.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{Result, SourceId, TableId};

use super::transaction::{Tx, column, number, record};
use crate::model::{
    Entry, ExportedFiles, ExportedSource, FileLists, FileName, ReplicationCursor,
    ReplicationRecord, SourceState, SourcesAtHead, Staging, file_list,
};
use crate::rules::{cursor_moved, replication_dropped};

pub fn read(tx: &Tx) -> Result<Vec<ReplicationRecord>> {
    let sql = "SELECT id, name, table_id, generation, record FROM replications ORDER BY id";
    tx.rows(sql, [], |row| {
        let (id, table) = (SourceId(number(row, 0)?), TableId(number(row, 2)?));
        let ((definition, state), generation) = (record(row, 4)?, number(row, 3)?);
        Ok(ReplicationRecord { id, name: column(row, 1)?, table, definition, state, generation })
    })
}

pub fn alter(tx: &Tx, to: &ReplicationRecord) -> Result<()> {
    let sql = "UPDATE replications SET record = ?, generation = generation + 1 WHERE id = ?";
    tx.execute(sql, (tx.encode(&to.stored_part())?, to.id.0 as i64)).map(drop)
}

pub fn end(
    tx: &Tx,
    to: &ReplicationRecord,
    next: &ReplicationCursor,
    is_dropped: bool,
) -> Result<()> {
    if cursor(tx, to.id)?.0.sequence + 1 != next.sequence {
        Err(cursor_moved())
    } else if is_dropped {
        tx.execute("DELETE FROM replications WHERE id = ?", [to.id.0 as i64]).map(drop)
    } else {
        tx.execute("DELETE FROM carried_files WHERE replication_id = ?", [to.id.0 as i64])?;
        alter(tx, to).and_then(|()| clear(tx, to.id, next))
    }
}

pub fn cursor(tx: &Tx, id: SourceId) -> Result<(ReplicationCursor, u64)> {
    let sql = "SELECT cursor, (SELECT count(*) FROM staged WHERE replication_id = id)
        FROM replications WHERE id = ?";
    let mut found = tx.rows(sql, [id.0 as i64], |row| Ok((record(row, 0)?, number(row, 1)?)))?;
    found.pop().ok_or_else(replication_dropped)
}

fn clear(tx: &Tx, id: SourceId, next: &ReplicationCursor) -> Result<()> {
    let id = id.0 as i64;
    tx.execute("UPDATE replications SET cursor = ? WHERE id = ?", (tx.encode(next)?, id))?;
    tx.execute("DELETE FROM staged WHERE replication_id = ?", [id]).map(drop)
}

/// Applies a commit's `staging` to a replication. Returns whether the commit's conditions were met.
pub fn stage(
    tx: &Tx,
    id: SourceId,
    generation: u64,
    sequence: u64,
    staging: &Staging,
) -> Result<bool> {
    let sql = "SELECT cursor FROM replications WHERE id = ? AND generation = ?";
    let cursor: Option<ReplicationCursor> = tx.record(sql, (id.0 as i64, generation as i64))?;
    match staging {
        _ if cursor.is_none_or(|cursor| cursor.sequence != sequence) => Ok(false),
        Staging::Add { split, entry } => {
            let sql = "INSERT INTO staged VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
            Ok(tx.execute(sql, (id.0 as i64, split, tx.encode(entry)?))? == 1)
        }
        Staging::Clear { next, lists, .. } => {
            change_lists(tx, id, lists)?;
            clear(tx, id, next).map(|()| true)
        }
    }
}

fn change_lists(tx: &Tx, id: SourceId, lists: &FileLists) -> Result<()> {
    for list in &lists.ended {
        let sql = "DELETE FROM carried_files WHERE replication_id = ? AND list = ?";
        tx.execute(sql, (id.0 as i64, list))?;
    }
    for ExportedFiles { list, length, paths } in &lists.grown {
        for path in paths {
            let sql = "INSERT INTO carried_files VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
            tx.execute(sql, (id.0 as i64, list, path, *length as i64))?;
        }
    }
    Ok(())
}

pub fn staged(tx: &Tx, id: SourceId) -> Result<BTreeMap<u32, Entry>> {
    let sql = "SELECT split, record FROM staged WHERE replication_id = ?";
    let splits = tx.rows(sql, [id.0 as i64], |row| Ok((column(row, 0)?, record(row, 1)?)))?;
    Ok(splits.into_iter().collect())
}

pub fn staged_files(tx: &Tx, table: TableId) -> Result<Vec<FileName>> {
    let sql = "SELECT staged.record FROM staged JOIN replications ON id = replication_id
        WHERE table_id = ?";
    let entries: Vec<Entry> = tx.rows(sql, [table.0 as i64], |row| record(row, 0))?;
    Ok(entries.iter().filter_map(Entry::file).collect())
}

pub fn exported_sources(tx: &Tx, catalog: u64, table: TableId) -> Result<SourcesAtHead> {
    let (head, id) = (tx.head(table)?.end.position, table.0 as i64);
    let sql =
        "SELECT id, name, record, cursor, generation FROM sources WHERE table_id = ? ORDER BY id";
    let mut sources = tx.rows(sql, [id], |row| {
        let (definition, _): (_, SourceState) = record(row, 2)?;
        let list = file_list(catalog, number(row, 0)?, number(row, 4)?);
        Ok(ExportedSource { name: column(row, 1)?, definition, cursor: record(row, 3)?, list })
    })?;
    let sql = "SELECT cursor FROM replications WHERE table_id = ?";
    let cursor: Option<ReplicationCursor> = tx.record(sql, [id])?;
    sources.extend(cursor.and_then(|cursor| cursor.applied).into_iter().flat_map(|it| it.sources));
    Ok(SourcesAtHead { head, sources })
}

pub fn exported_files(
    tx: &Tx,
    catalog: u64,
    table: TableId,
    list: &str,
    from: u64,
    to: u64,
) -> Result<BTreeSet<String>> {
    let sql = "SELECT path FROM sources JOIN source_files ON source_id = id
        WHERE table_id = ?1 AND concat_ws('-', ?5, id, generation) = ?2 AND length > ?3 AND length <= ?4
        UNION ALL SELECT path FROM replications JOIN carried_files ON replication_id = id
        WHERE table_id = ?1 AND list = ?2 AND length > ?3 AND length <= ?4";
    let values = (table.0 as i64, list, from as i64, to as i64, catalog.to_string());
    Ok(tx.rows(sql, values, |row| column(row, 0))?.into_iter().collect())
}
