//! Checkpoints, and the files that a table names.

use keelstore_core::{Micros, Position, Result, TableId};
use serde::Deserialize;

use super::connections::{Access, Connections};
use super::log::Blobs;
use super::{PostgresCatalog, answer, column, number, record};
use crate::catalog::{NamedFiles, Publish, TableState, published_first, stalled_checkpoint};
use crate::log::{Entry, LogEnd};
use crate::seal::seal_record;
use crate::{Checkpoint, FileName};

pub async fn table_state(catalog: &PostgresCatalog, table: TableId) -> Result<TableState> {
    let sql = "SELECT position, entry_id, committed_at, epoch, first_schema AS record, -1 AS shard
        FROM keelstore.tables WHERE id = $1
        UNION ALL SELECT 0, 0, 0, 0, record, shard FROM keelstore.checkpoints WHERE table_id = $1
        ORDER BY shard";
    let rows = catalog.connections.run(Access::Read, sql, &[&(table.0 as i64)]).await?;
    let Some((head, checkpoints)) = rows.split_first() else {
        return Err(catalog.missing(table).await);
    };
    Ok(TableState {
        head: LogEnd {
            position: Position(number(head, "position")?),
            id: number(head, "entry_id")?,
            committed_at: Micros(column(head, "committed_at")?),
        },
        epoch: number(head, "epoch")?,
        first_schema: record(head, "record")?,
        checkpoints: checkpoints.iter().map(|row| record(row, "record")).collect::<Result<_>>()?,
    })
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Flushed(Position),
    Overtaken,
    Stalled,
}

pub async fn publish(
    catalog: &PostgresCatalog,
    table: TableId,
    publish: &Publish,
) -> Result<Position> {
    let (next, mut blobs) = (&publish.checkpoint, Blobs::default());
    let [id, shard, sequence, position] =
        [table.0, next.shard.0.into(), next.sequence, next.state.position.0].map(|n| n as i64);
    let epoch = publish.new_files.iter().map(|file| file.epoch as i64).min();
    let (sealed, rejects) = (seal_record(next)?, blobs.rejects(&publish.rejects)?.to_string());
    let sql =
        "SELECT keelstore.publish($1, $2, $3, $4, $5, $6, $7::TEXT::JSONB, $8)::TEXT AS answer";
    let rows = catalog
        .connections
        .run(
            blobs.access(),
            sql,
            &[&id, &shard, &sequence, &position, &sealed, &epoch, &rejects, &blobs.slices()],
        )
        .await?;
    match answer(&rows)? {
        Some(Answer::Flushed(position)) => Ok(position),
        Some(Answer::Overtaken) => Err(published_first()),
        Some(Answer::Stalled) => Err(stalled_checkpoint()),
        None => Err(catalog.missing(table).await),
    }
}

pub async fn trim_log(
    connections: &Connections,
    table: TableId,
    through: Position,
) -> Result<Vec<FileName>> {
    let sql = "WITH gone AS (
            DELETE FROM keelstore.log WHERE table_id = $1
            AND position <= (SELECT least(flushed, $2) FROM keelstore.tables WHERE id = $1)
            RETURNING record, length(payload) AS inline
        ) SELECT record FROM gone WHERE inline = 0";
    let through = i64::try_from(through.0).unwrap_or(i64::MAX);
    let rows = connections.run(Access::Bulk, sql, &[&(table.0 as i64), &through]).await?;
    let file = |row| record::<Entry>(row, "record").map(|entry| entry.file()).transpose();
    rows.iter().filter_map(file).collect()
}

/// A commit that was checked against the old epoch holds the table's row, so it ends before the new
/// one is set, and the listing after that has its files.
pub async fn raise_epoch(
    catalog: &PostgresCatalog,
    table: TableId,
    epoch: u64,
) -> Result<NamedFiles> {
    let (connections, id) = (&catalog.connections, table.0 as i64);
    let sql = "UPDATE keelstore.tables SET epoch = $2 WHERE id = $1 AND epoch < $2";
    connections.run(Access::Write, sql, &[&id, &(epoch as i64)]).await?;
    let sql = "SELECT 0 AS kind, epoch, ''::BYTEA AS record FROM keelstore.tables WHERE id = $1
        UNION ALL SELECT 1, 0, record FROM keelstore.checkpoints WHERE table_id = $1
        UNION ALL SELECT 2, 0, record FROM keelstore.log WHERE table_id = $1 AND length(payload) = 0
        UNION ALL SELECT 2, 0, staged.record FROM keelstore.staged
        JOIN keelstore.replications ON id = replication_id WHERE table_id = $1
        ORDER BY kind";
    let rows = connections.run(Access::Read, sql, &[&id]).await?;
    let Some((head, rows)) = rows.split_first() else { return Err(catalog.missing(table).await) };
    let mut named = NamedFiles { epoch: number(head, "epoch")?, files: Default::default() };
    for row in rows {
        match column(row, "kind")? {
            1 => named.files.extend(record::<Checkpoint>(row, "record")?.files()),
            _ => named.files.extend(record::<Entry>(row, "record")?.file()),
        }
    }
    Ok(named)
}
