//! The log, and the cursors that commit with it.

use keelstore_core::{ErrorKind, Position, Result, TableId};

use super::sources::source_cursor;
use super::transaction::{Head, Tx, column, number, record};
use super::{definitions, rejects, replications};
use crate::interface::{CatalogHeads, ExpiryLimits, TableHead};
use crate::model::{
    Append, AppendOutcome, Commit, CommitResult, LogEntry, Receipt, WriterCursor, is_recent_epoch,
};
use crate::rules::{AppendSummary, overtaken, refused_together};

/// Applies a commit. Returns its result, and the new end of the log.
pub fn commit(tx: &Tx, commit: &Commit) -> Result<(CommitResult, Position)> {
    let (table, writer) = (commit.table.0 as i64, commit.writer as i64);
    let mut head = tx.head(commit.table)?;
    let sql = "SELECT record FROM writers WHERE table_id = ? AND writer = ?";
    match tx.record::<(u64, CommitResult)>(sql, (table, writer))? {
        Some((last, answer)) if last == commit.sequence => return Ok((answer, head.end.position)),
        Some((last, _)) if last > commit.sequence => return Err(overtaken()),
        _ => {}
    }
    let mut committed = CommitResult { outcomes: Vec::new(), before: head.end, epoch: head.epoch };
    for append in &commit.appends {
        let summary = AppendSummary::of(append);
        let receipt = Receipt {
            position: Position(head.end.position.0 + append.entries.len() as u64),
            rows: summary.rows,
            rejected: append.rejects.len() as u64,
        };
        let outcome = admit(tx, commit, &head, append, summary.oldest_epoch, receipt)?;
        if outcome == AppendOutcome::Applied(receipt) {
            rejects::add(tx, commit.table, &append.rejects)?;
            head.end.position = receipt.position;
            head.writes += 1;
            if let Some(schema) = summary.new_schema {
                head.revision = schema.revision;
                definitions::alter(tx, commit.table, schema)?;
            }
        }
        committed.outcomes.push(outcome);
    }
    for logged in commit.entries(&committed) {
        let row = (table, logged.position.0 as i64, tx.encode(&logged)?, &logged.entry.inline[..]);
        tx.execute("INSERT INTO log VALUES (?, ?, ?, ?)", row)?;
        head.end = logged.end();
    }
    tx.set_head(commit.table, &head)?;
    let sql =
        "INSERT INTO writers VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record";
    tx.execute(sql, (table, writer, tx.encode(&(commit.sequence, committed.clone()))?))?;
    Ok((committed, head.end.position))
}

/// Applies commits to several tables. If any write is refused, the error rolls the whole
/// transaction back.
pub fn commit_together(tx: &Tx, commits: &[Commit]) -> Result<Vec<CommitResult>> {
    let is_applied = |outcome: &AppendOutcome| matches!(outcome, AppendOutcome::Applied(_));
    let one = |each| match commit(tx, each) {
        Ok((committed, _)) if committed.outcomes.iter().all(is_applied) => Ok(committed),
        Err(error) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {
            Err(error)
        }
        _ => Err(refused_together()),
    };
    commits.iter().map(one).collect()
}

/// Checks one write's conditions, and advances its cursor if they are met.
fn admit(
    tx: &Tx,
    commit: &Commit,
    head: &Head,
    append: &Append,
    oldest_epoch: Option<u64>,
    receipt: Receipt,
) -> Result<AppendOutcome> {
    let table = commit.table.0 as i64;
    if let WriterCursor::Key { key, request } = &append.cursor
        && let Some(known) = idempotent_outcome(tx, commit.table, key, *request)?
    {
        return Ok(known);
    }
    if append.revision != head.revision
        || append.name.as_ref().is_some_and(|name| *name != head.name)
    {
        return Ok(AppendOutcome::Outdated);
    }
    if oldest_epoch.is_some_and(|epoch| !is_recent_epoch(epoch, head.epoch)) {
        return Ok(AppendOutcome::StaleEpoch);
    }
    match &append.cursor {
        WriterCursor::None => {}
        WriterCursor::Key { key, request } => {
            let row =
                (table, key, commit.now.0, head.writes as i64, tx.encode(&(*request, receipt))?);
            tx.execute("INSERT INTO idempotency_keys VALUES (?, ?, ?, ?, ?)", row)?;
        }
        WriterCursor::Replication { id, generation, sequence, staging } => {
            if !replications::stage(tx, *id, *generation, *sequence, staging)? {
                return Ok(AppendOutcome::Fenced);
            }
        }
        WriterCursor::Source { id, generation, next, finished } => {
            let follows =
                source_cursor(tx, *id)?.is_some_and(|last| last.sequence + 1 == next.sequence);
            let sql = "UPDATE sources SET cursor = ? WHERE id = ? AND generation = ?";
            if !follows
                || tx.execute(sql, (tx.encode(next)?, id.0 as i64, *generation as i64))? == 0
            {
                return Ok(AppendOutcome::Fenced);
            }
            if let Some(path) = finished {
                let file = (id.0 as i64, path, next.files as i64);
                tx.execute("INSERT INTO source_files VALUES (?, ?, ?)", file)?;
            }
        }
    }
    Ok(AppendOutcome::Applied(receipt))
}

pub fn idempotent_outcome(
    tx: &Tx,
    table: TableId,
    key: &str,
    request: u128,
) -> Result<Option<AppendOutcome>> {
    let sql = "SELECT record FROM idempotency_keys WHERE table_id = ? AND key = ?";
    let first = tx.record::<(u128, Receipt)>(sql, (table.0 as i64, key))?;
    Ok(first.map(|(first, receipt)| {
        if first == request { AppendOutcome::Repeated(receipt) } else { AppendOutcome::KeyReused }
    }))
}

pub fn read(tx: &Tx, table: TableId, after: Position) -> Result<Vec<LogEntry>> {
    let sql = "SELECT record, payload FROM log WHERE table_id = ? AND position > ?
        ORDER BY position LIMIT 4096";
    tx.page(sql, (table.0 as i64, after.0 as i64), |row| {
        let mut logged: LogEntry = record(row, 0)?;
        logged.entry.inline = column::<Vec<u8>>(row, 1)?.into();
        let bytes = logged.entry.payload_bytes() as usize;
        Ok((logged, bytes))
    })
}

fn heads(tx: &Tx) -> Result<Vec<(TableId, Head)>> {
    let sql = "SELECT table_id, record FROM heads";
    tx.rows(sql, [], |row| Ok((TableId(number(row, 0)?), record(row, 1)?)))
}

pub fn catalog_heads(tx: &Tx) -> Result<CatalogHeads> {
    let tables =
        heads(tx)?.into_iter().map(|(id, Head { end, epoch, checkpoints, flushed, .. })| {
            (id, TableHead { head: end.position, epoch, checkpoints, flushed })
        });
    Ok(CatalogHeads { revision: tx.root()?.revision, tables: tables.collect() })
}

pub fn expire(tx: &Tx, expire: ExpiryLimits) -> Result<()> {
    for (table, head) in heads(tx)? {
        let first_kept = head.writes.saturating_sub(expire.keys_writes) as i64;
        let sql = "DELETE FROM idempotency_keys WHERE table_id = ? AND (at < ? OR write < ?)";
        tx.execute(sql, (table.0 as i64, expire.keys_before.0, first_kept))?;
    }
    Ok(())
}
