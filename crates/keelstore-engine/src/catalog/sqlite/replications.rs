//! Replications, their cursors and their staged splits.

use std::collections::BTreeMap;

use keelstore_core::{Result, SourceId, TableId};

use super::log::source_files;
use super::transaction::{Tx, column, number, record};
use crate::catalog::{
    Carried, Entry, ReplicationCursor, ReplicationRecord, Staging, cursor_moved,
    replication_dropped,
};
use crate::seal::seal_record;
use crate::{CarriedSource, FileName, SourceState};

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
    tx.execute(sql, (seal_record(&(&to.definition, &to.state))?, to.id.0 as i64)).map(drop)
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
    tx.execute("UPDATE replications SET cursor = ? WHERE id = ?", (seal_record(next)?, id))?;
    tx.execute("DELETE FROM staged WHERE replication_id = ?", [id]).map(drop)
}

/// Gives whether the commit's conditions held.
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
            Ok(tx.execute(sql, (id.0 as i64, split, seal_record(entry)?))? == 1)
        }
        Staging::Clear { next, .. } => clear(tx, id, next).map(|()| true),
    }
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

pub fn carried(tx: &Tx, table: TableId) -> Result<Carried> {
    let (head, id) = (tx.head(table)?.end.position, table.0 as i64);
    let sql = "SELECT id, name, record, cursor FROM sources WHERE table_id = ? ORDER BY id";
    let mut sources = tx.rows(sql, [id], |row| {
        let (definition, _): (_, SourceState) = record(row, 2)?;
        let files = source_files(tx, SourceId(number(row, 0)?))?;
        Ok(CarriedSource { name: column(row, 1)?, definition, cursor: record(row, 3)?, files })
    })?;
    let sql = "SELECT cursor FROM replications WHERE table_id = ?";
    let cursor: Option<ReplicationCursor> = tx.record(sql, [id])?;
    sources.extend(cursor.and_then(|cursor| cursor.shown).into_iter().flat_map(|it| it.sources));
    Ok(Carried { head, sources })
}
