//! Checkpoints, and the files that a table refers to.

use keelstore_core::{Position, Result, TableId};

use super::rejects;
use super::replications::staged_files;
use super::transaction::{Head, Tx, record};
use crate::model::{
    Checkpoint, CheckpointCommit, FileName, HistoryFilter, LogEntry, ReferencedFiles, Reshard,
    TableState,
};
use crate::rules::{published_first, resharded_first, stalled_checkpoint};

pub fn table_state(tx: &Tx, table: TableId) -> Result<TableState> {
    let head = tx.head(table)?;
    let sql = "SELECT record FROM checkpoints WHERE table_id = ? ORDER BY shard";
    let checkpoints = tx.rows(sql, [table.0 as i64], |row| record(row, 0))?;
    let (first_schema, _) = tx.schemas(table)?;
    Ok(TableState {
        head: head.end,
        epoch: head.epoch,
        first_schema,
        sharding: head.sharding(),
        checkpoints,
    })
}

pub fn publish(tx: &Tx, table: TableId, publish: &CheckpointCommit) -> Result<Position> {
    let (head, next, id) = (tx.head(table)?, &publish.checkpoint, table.0 as i64);
    let sql = "SELECT record FROM checkpoints WHERE table_id = ? AND shard = ?";
    let last: Option<Checkpoint> = tx.record(sql, (id, next.shard.0))?;
    if last.as_ref() == Some(next) {
        return Ok(head.flushed);
    }
    // A table that has all its checkpoints takes no first one: it would be that of a shard that is gone.
    let sql = "SELECT count(*) FROM checkpoints WHERE table_id = ?";
    let is_gone = last.is_none() && tx.value::<u32>(sql, [id])? >= Some(head.shards);
    if is_gone || last.map_or(0, |last| last.sequence) + 1 != next.sequence {
        return Err(published_first());
    }
    if publish.new_files.iter().any(|file| !file.is_recent(head.epoch)) {
        return Err(stalled_checkpoint());
    }
    store(tx, table, next)?;
    rejects::add(tx, table, &publish.rejects)?;
    note_checkpoints(tx, table, head)
}

pub fn reshard(tx: &Tx, step: &Reshard) -> Result<()> {
    let (head, state, table) = (tx.head(step.table)?, table_state(tx, step.table)?, step.table);
    let shards = step.next.sets().map(|set| set.count).sum();
    let next = Head { shards, sharding: Some(step.next), ..head };
    tx.encode(&next)?;
    if step.unchanged.iter().any(|&(shard, sequence)| state.checkpoint(shard).sequence != sequence)
    {
        return Err(resharded_first());
    } else if step.new_files.iter().any(|file| !file.is_recent(next.epoch)) {
        return Err(stalled_checkpoint());
    }
    for gone in state.checkpoints.iter().filter(|it| step.next.hashes(it.shard).is_none()) {
        let sql = "DELETE FROM checkpoints WHERE table_id = ? AND shard = ?";
        tx.execute(sql, (table.0 as i64, gone.shard.0))?;
    }
    step.checkpoints.iter().try_for_each(|checkpoint| store(tx, table, checkpoint))?;
    note_checkpoints(tx, table, next).map(drop)
}

fn store(tx: &Tx, table: TableId, checkpoint: &Checkpoint) -> Result<()> {
    let sql = "INSERT INTO checkpoints VALUES (?, ?, ?, ?)
        ON CONFLICT DO UPDATE SET position = excluded.position, record = excluded.record";
    let position = checkpoint.state.position.0 as i64;
    tx.execute(sql, (table.0 as i64, checkpoint.shard.0, position, tx.encode(checkpoint)?))
        .map(drop)
}

/// Records that checkpoints have changed, and returns the position that all of them have reached.
fn note_checkpoints(tx: &Tx, table: TableId, mut head: Head) -> Result<Position> {
    let sql = "SELECT iif(count(*) = ?, min(position), 0) FROM checkpoints WHERE table_id = ?";
    head.flushed =
        Position(tx.value::<i64>(sql, (head.shards, table.0 as i64))?.unwrap_or(0) as u64);
    head.checkpoints += 1;
    tx.set_head(table, &head).map(|()| head.flushed)
}

pub fn trim_log(tx: &Tx, table: TableId, through: Position) -> Result<Vec<FileName>> {
    let (id, passed) = (table.0 as i64, tx.head(table)?.flushed.min(through).0 as i64);
    let files = log_files(tx, table, passed)?;
    tx.execute("DELETE FROM log WHERE table_id = ? AND position <= ?", (id, passed))?;
    Ok(files)
}

fn log_files(tx: &Tx, table: TableId, through: i64) -> Result<Vec<FileName>> {
    let sql = "SELECT record FROM log WHERE table_id = ? AND position <= ? AND length(payload) = 0";
    let entries: Vec<LogEntry> = tx.rows(sql, (table.0 as i64, through), |row| record(row, 0))?;
    Ok(entries.iter().filter_map(|logged| logged.entry.file()).collect())
}

pub fn raise_epoch(tx: &Tx, table: TableId, epoch: u64) -> Result<ReferencedFiles> {
    let mut head = tx.head(table)?;
    if head.epoch < epoch {
        head.epoch = epoch;
        tx.set_head(table, &head)?;
    }
    let checkpoints = table_state(tx, table)?.checkpoints;
    let files =
        checkpoints.iter().flat_map(Checkpoint::files).chain(log_files(tx, table, i64::MAX)?);
    let kept = super::history::read(tx, table, HistoryFilter::After(0))?
        .pieces
        .into_iter()
        .flat_map(|it| it.1.files());
    Ok(ReferencedFiles {
        epoch: head.epoch,
        files: files.chain(staged_files(tx, table)?).chain(kept).collect(),
    })
}
