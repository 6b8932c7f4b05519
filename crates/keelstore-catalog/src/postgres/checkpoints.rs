//! Checkpoints, and the files that a table refers to.

use std::sync::Arc;

use keelstore_core::{Micros, Position, Result, Schema, TableId};
use serde::Deserialize;
use tokio_postgres::types::ToSql;

use super::connections::Access;
use super::log::Blobs;
use super::migrate::tagged;
use super::{PostgresCatalog, answer, column, number, record};
use crate::interface::Catalog;
use crate::model::{
    Checkpoint, CheckpointCommit, Entry, FileName, HistoryPiece, LogEnd, ReferencedFiles, Reshard,
    Sharding, TableState,
};
use crate::rules::{oldest_epoch, published_first, resharded_first, stalled_checkpoint};
use crate::version::FormatVersion;

pub async fn table_state(catalog: &PostgresCatalog, table: TableId) -> Result<TableState> {
    let sql = "SELECT position, entry_id, committed_at, epoch, first_schema AS record, -2 AS shard
        FROM keelstore.tables WHERE id = $1
        UNION ALL SELECT 0, 0, 0, 0, record, -1 FROM keelstore.shardings_TAG($1)
        UNION ALL SELECT 0, 0, 0, 0, record, shard FROM keelstore.checkpoints WHERE table_id = $1
        ORDER BY shard";
    let rows = catalog.connections.run(Access::Read, &tagged(sql), &[&(table.0 as i64)]).await?;
    let Some((head, mut checkpoints)) = rows.split_first() else {
        return Err(catalog.missing(table).await);
    };
    let first_schema: Arc<Schema> = record(head, "record")?;
    let mut sharding = Sharding::new(first_schema.shards);
    if let Some((row, rest)) = checkpoints.split_first()
        && column::<i64>(row, "shard")? == -1
    {
        (sharding, checkpoints) = (record(row, "record")?, rest);
    }
    Ok(TableState {
        head: LogEnd {
            position: Position(number(head, "position")?),
            id: number(head, "entry_id")?,
            committed_at: Micros(column(head, "committed_at")?),
        },
        epoch: number(head, "epoch")?,
        first_schema,
        sharding,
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
    publish: &CheckpointCommit,
) -> Result<Position> {
    let (next, mut blobs) = (&publish.checkpoint, Blobs::new(catalog));
    let [id, shard, sequence, position] =
        [table.0, next.shard.0.into(), next.sequence, next.state.position.0].map(|n| n as i64);
    let epoch = oldest_epoch(publish.new_files.iter().copied()).map(|epoch| epoch as i64);
    let (envelope, rejects) = (catalog.encode(next)?, blobs.rejects(&publish.rejects)?.to_string());
    let sql = &tagged(
        "SELECT keelstore.publish_TAG($1, $2, $3, $4, $5, $6, $7::TEXT::JSONB, $8)::TEXT AS answer",
    );
    let rows = catalog
        .connections
        .run(
            blobs.access(),
            sql,
            &[&id, &shard, &sequence, &position, &envelope, &epoch, &rejects, &blobs.slices()],
        )
        .await?;
    match answer(&rows)? {
        Some(Answer::Flushed(position)) => Ok(position),
        Some(Answer::Overtaken) => Err(published_first()),
        Some(Answer::Stalled) => Err(stalled_checkpoint()),
        None => Err(catalog.missing(table).await),
    }
}

/// Returns whether the definitions were still at `revision`.
pub async fn reshard(catalog: &PostgresCatalog, revision: i64, step: &Reshard) -> Result<bool> {
    catalog.write_version().require(FormatVersion::V2, "changing the number of shards")?;
    let (table, sharding) = (step.table.0 as i64, catalog.encode(&step.next)?);
    let kept: Vec<i64> = step.next.sets().flat_map(|set| set.ids()).map(|id| id.0.into()).collect();
    let epoch = oldest_epoch(step.new_files.iter().copied()).map(|epoch| epoch as i64);
    let unchanged = step.unchanged.iter().map(|&(shard, nth)| (i64::from(shard.0), nth as i64));
    let (unchanged, sequences): (Vec<_>, Vec<_>) = unchanged.unzip();
    let each = |of: fn(&Checkpoint) -> u64| {
        Vec::from_iter(step.checkpoints.iter().map(|it| of(it) as i64))
    };
    let new =
        [each(|it| it.shard.0.into()), each(|it| it.sequence), each(|it| it.state.position.0)];
    let records =
        step.checkpoints.iter().map(|it| catalog.encode(it)).collect::<Result<Vec<_>>>()?;
    let sql = "SELECT keelstore.reshard_TAG($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)::TEXT AS answer";
    let params: [&(dyn ToSql + Sync); _] = [
        &revision, &table, &sharding, &kept, &epoch, &unchanged, &sequences, &new[0], &new[1],
        &new[2], &records,
    ];
    match answer(&catalog.connections.run(Access::Bulk, &tagged(sql), &params).await?)? {
        Some(Answer::Flushed(_)) => Ok(true),
        Some(Answer::Overtaken) => Err(resharded_first()),
        Some(Answer::Stalled) => Err(stalled_checkpoint()),
        None => Ok(false),
    }
}

pub async fn trim_log(
    catalog: &PostgresCatalog,
    table: TableId,
    through: Position,
) -> Result<Vec<FileName>> {
    let sql = "WITH gone AS (
            DELETE FROM keelstore.log WHERE table_id = $1
            AND position <= (SELECT least(flushed, $2) FROM keelstore.tables WHERE id = $1)
            RETURNING record, length(payload) AS inline
        ) SELECT record FROM keelstore.tables LEFT JOIN gone ON inline = 0 WHERE id = $1";
    let through = i64::try_from(through.0).unwrap_or(i64::MAX);
    let rows = catalog.connections.run(Access::Bulk, sql, &[&(table.0 as i64), &through]).await?;
    if rows.is_empty() {
        return Err(catalog.missing(table).await);
    }
    let mut files = Vec::new();
    for row in &rows {
        if column::<Option<&[u8]>>(row, "record")?.is_some() {
            files.extend(record::<Entry>(row, "record")?.file());
        }
    }
    Ok(files)
}

/// Raises the epoch, and then lists the table's files. A commit that was checked against the old
/// epoch locks the table's row, so it ends before the new epoch is set, and the listing includes
/// its files.
pub async fn raise_epoch(
    catalog: &PostgresCatalog,
    table: TableId,
    epoch: u64,
) -> Result<ReferencedFiles> {
    let (connections, id) = (&catalog.connections, table.0 as i64);
    let sql = "UPDATE keelstore.tables SET epoch = $2 WHERE id = $1 AND epoch < $2";
    connections.run(Access::Write, sql, &[&id, &(epoch as i64)]).await?;
    let sql = "SELECT 0 AS kind, epoch, ''::BYTEA AS record FROM keelstore.tables WHERE id = $1
        UNION ALL SELECT 1, 0, record FROM keelstore.checkpoints WHERE table_id = $1
        UNION ALL SELECT 2, 0, record FROM keelstore.log WHERE table_id = $1 AND length(payload) = 0
        UNION ALL SELECT 2, 0, staged.record FROM keelstore.staged
        JOIN keelstore.replications ON id = replication_id WHERE table_id = $1
        UNION ALL
        SELECT 3, 0, record FROM keelstore.history_TAG($1, 0, false) WHERE record IS NOT NULL
        ORDER BY kind";
    let rows = connections.run(Access::Read, &tagged(sql), &[&id]).await?;
    let Some((head, rows)) = rows.split_first() else { return Err(catalog.missing(table).await) };
    let mut named = ReferencedFiles { epoch: number(head, "epoch")?, files: Default::default() };
    for row in rows {
        match column(row, "kind")? {
            1 => named.files.extend(record::<Checkpoint>(row, "record")?.files()),
            3 => named.files.extend(record::<HistoryPiece>(row, "record")?.files()),
            _ => named.files.extend(record::<Entry>(row, "record")?.file()),
        }
    }
    Ok(named)
}
