//! The progress of mirrors.

use keelstore_core::{Result, SourceId};
use serde_json::{Value, json};

use super::connections::{Access, Connections};
use super::log::Blobs;
use super::{column, record};
use crate::model::{MirrorCommit, MirrorProgress};
use crate::rules::mirror_changed;

pub async fn progress(connections: &Connections, id: SourceId) -> Result<MirrorProgress> {
    let sql = "SELECT * FROM (
            SELECT NULL AS schema_name, NULL AS name, cursor AS record FROM keelstore.mirrors WHERE id = $1
            UNION ALL
            SELECT schema_name, name, record FROM keelstore.mirrored_tables WHERE mirror_id = $1
        ) every ORDER BY name NULLS FIRST";
    let rows = connections.run(Access::Read, sql, &[&(id.0 as i64)]).await?;
    let (cursor, tables) = rows.split_first().ok_or_else(mirror_changed)?;
    let table =
        |row| Ok(((column(row, "schema_name")?, column(row, "name")?), record(row, "record")?));
    Ok(MirrorProgress {
        cursor: record(cursor, "record")?,
        tables: tables.iter().map(table).collect::<Result<_>>()?,
    })
}

pub fn describe(
    MirrorCommit { id, generation, cursor, tables }: &MirrorCommit,
    blobs: &mut Blobs,
) -> Result<Value> {
    let mut changed = Vec::new();
    for ((schema, name), table) in tables {
        let record = table.as_ref().map(|table| blobs.add_record(table)).transpose()?;
        changed.push(json!({"schema_name": schema, "name": name, "record": record}));
    }
    Ok(json!({
        "id": id, "generation": generation, "sequence": cursor.sequence,
        "cursor": blobs.add_record(cursor)?, "tables": changed,
    }))
}
