//! Mirrors, and their progress.

use keelstore_core::{Result, SourceId};

use super::transaction::{Tx, column, record};
use crate::model::{MirrorCommit, MirrorCursor, MirrorProgress, MirrorRecord};
use crate::rules::mirror_changed;

pub fn read(tx: &Tx) -> Result<Vec<MirrorRecord>> {
    if !tx.is_past_format_1() {
        return Ok(Vec::new());
    }
    tx.rows("SELECT record FROM mirrors ORDER BY id", [], |row| record(row, 0))
}

pub fn set(tx: &Tx, mirror: &MirrorRecord) -> Result<()> {
    let sql = "INSERT INTO mirrors VALUES (?1, ?2, ?3, ?4)
        ON CONFLICT DO UPDATE SET generation = ?2, record = ?3";
    let cursor = tx.encode(&MirrorCursor::default())?;
    tx.execute(sql, (mirror.id.0 as i64, mirror.generation as i64, tx.encode(mirror)?, cursor))
        .map(drop)
}

pub fn progress(tx: &Tx, id: SourceId) -> Result<MirrorProgress> {
    let cursor = tx.record("SELECT cursor FROM mirrors WHERE id = ?", [id.0 as i64])?;
    let sql = "SELECT schema_name, name, record FROM mirrored_tables WHERE mirror_id = ?";
    let tables = tx.rows(sql, [id.0 as i64], |row| {
        Ok(((column(row, 0)?, column(row, 1)?), record(row, 2)?))
    })?;
    Ok(MirrorProgress {
        cursor: cursor.ok_or_else(mirror_changed)?,
        tables: tables.into_iter().collect(),
    })
}

pub fn advance(
    tx: &Tx,
    MirrorCommit { id, generation, cursor, tables }: &MirrorCommit,
) -> Result<()> {
    let (id, sql) = (id.0 as i64, "SELECT cursor FROM mirrors WHERE id = ? AND generation = ?");
    let last = tx.record::<MirrorCursor>(sql, (id, *generation as i64))?;
    last.filter(|last| last.sequence + 1 == cursor.sequence).ok_or_else(mirror_changed)?;
    tx.execute("UPDATE mirrors SET cursor = ? WHERE id = ?", (tx.encode(cursor)?, id))?;
    for ((schema, name), table) in tables {
        let sql =
            "DELETE FROM mirrored_tables WHERE mirror_id = ? AND schema_name = ? AND name = ?";
        tx.execute(sql, (id, schema, name))?;
        if let Some(table) = table {
            tx.execute(
                "INSERT INTO mirrored_tables VALUES (?, ?, ?, ?)",
                (id, schema, name, tx.encode(table)?),
            )?;
        }
    }
    Ok(())
}
