//! The log, and the cursors that commit with it.

use keelstore_core::{ErrorKind, Micros, Position, Result, TableId};

use super::sources::source_cursor;
use super::transaction::{Head, Tx, column, number, record};
use super::{definitions, idempotency, mirrors, rejects, replications};
use crate::interface::{CatalogHeads, TableHead};
use crate::model::{
    Append, AppendOutcome, CatalogTransaction, Commit, CommitMark, CommitResult, LogEnd, LogEntry,
    MergeChecks, Receipt, TransactionOutcome, WriterCursor, is_recent_epoch,
};
use crate::rules::{AppendSummary, overtaken};

/// Applies a commit. Returns its result, and the new end of the log. Its time is at least `not_before`.
pub fn commit(tx: &Tx, commit: &Commit, not_before: Micros) -> Result<(CommitResult, Position)> {
    let (table, writer) = (commit.table.0 as i64, commit.writer as i64);
    let mut head = tx.head(commit.table)?;
    let sql = "SELECT record FROM writers WHERE table_id = ? AND writer = ?";
    match tx.record::<(u64, CommitResult)>(sql, (table, writer))? {
        Some((last, answer)) if last == commit.sequence => return Ok((answer, head.end.position)),
        Some((last, _)) if last > commit.sequence => return Err(overtaken()),
        _ => {}
    }
    let before = LogEnd { committed_at: head.end.committed_at.max(not_before), ..head.end };
    let mut committed = CommitResult { outcomes: Vec::new(), before, epoch: head.epoch };
    let mut has_refused = false;
    for append in &commit.appends {
        let summary = AppendSummary::of(append);
        let receipt = Receipt {
            position: Position(head.end.position.0 + append.entries.len() as u64),
            rows: summary.rows,
            rejected: append.rejects.len() as u64,
            is_repeat: false,
        };
        let outcome = admit(tx, commit, &head, append, summary.oldest_epoch, receipt, has_refused)?;
        has_refused |= outcome != AppendOutcome::Applied(receipt);
        if outcome == AppendOutcome::Applied(receipt) {
            rejects::add(tx, commit.table, &append.rejects)?;
            head.end.position = receipt.position;
            head.writes += 1;
            let MergeChecks { growth, headroom, .. } = append.checks;
            head.headroom = match summary.voids_headroom || !tx.is_past_format_1() {
                true => 0,
                false => headroom.unwrap_or(head.headroom).saturating_sub(growth),
            };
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
    record_answer(tx, commit, &committed)?;
    Ok((committed, head.end.position))
}

/// Applies a transaction's commits, and then its changes.
pub fn transact(tx: &Tx, transaction: &CatalogTransaction) -> Result<TransactionOutcome> {
    let CatalogTransaction { commits, changes, mirror } = transaction;
    if !changes.is_empty() {
        let mut all = definitions::read(tx)?;
        changes.iter().try_for_each(|change| all.apply(change))?;
    }
    tx.script("SAVEPOINT commits")?;
    mirror.iter().try_for_each(|mirror| mirrors::advance(tx, mirror))?;
    // All the commits get the same time, so that a read of the past sees all of them or none.
    let times = commits
        .iter()
        .filter_map(|each| tx.head(each.table).ok())
        .map(|head| head.end.committed_at);
    let (latest, mut results) = (times.max().unwrap_or_default(), Vec::new());
    for each in commits {
        let (committed, _) = match commit(tx, each, latest) {
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {
                tx.script("ROLLBACK TO commits")?;
                return Ok(TransactionOutcome::Refused(each.table, AppendOutcome::Outdated));
            }
            committed => committed?,
        };
        if let Some(refusal) = committed.refusal() {
            tx.script("ROLLBACK TO commits")?;
            record_answer(tx, each, &committed)?;
            return Ok(TransactionOutcome::Refused(each.table, refusal));
        }
        results.push(committed);
    }
    changes.iter().try_for_each(|change| definitions::write(tx, change.clone()))?;
    if !changes.is_empty() {
        tx.update_root(|root| root.revision += 1)?;
    }
    Ok(TransactionOutcome::Committed(results))
}

fn record_answer(tx: &Tx, commit: &Commit, committed: &CommitResult) -> Result<()> {
    let sql =
        "INSERT INTO writers VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record";
    let record = tx.encode(&(commit.sequence, committed.clone()))?;
    tx.execute(sql, (commit.table.0 as i64, commit.writer as i64, record)).map(drop)
}

pub fn last_commits(tx: &Tx, table: TableId) -> Result<Vec<(CommitMark, Position)>> {
    let sql = "SELECT writer, record FROM writers WHERE table_id = ? ORDER BY writer";
    tx.rows(sql, [table.0 as i64], |row| {
        let (sequence, answer): (u64, CommitResult) = record(row, 1)?;
        Ok((CommitMark { writer: number(row, 0)?, sequence }, answer.end()))
    })
}

/// Checks one write's conditions, and advances its cursor if they are met.
fn admit(
    tx: &Tx,
    commit: &Commit,
    head: &Head,
    append: &Append,
    oldest_epoch: Option<u64>,
    receipt: Receipt,
    follows_a_refusal: bool,
) -> Result<AppendOutcome> {
    if let WriterCursor::Key { key, request } = &append.cursor
        && let Some(known) =
            idempotency::outcome(tx, commit.table, append.name.as_deref(), key, Some(*request))?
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
    let is_proven = match append.checks.checked_at {
        Some(position) => position == head.end.position && !follows_a_refusal,
        None => append.checks.growth <= head.headroom || !tx.is_past_format_1(),
    };
    if !is_proven {
        return Ok(AppendOutcome::Unproven);
    }
    match &append.cursor {
        WriterCursor::None => {}
        WriterCursor::Key { key, request } => {
            idempotency::add(tx, commit, head, key, *request, receipt)?;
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

pub fn catalog_heads(tx: &Tx) -> Result<CatalogHeads> {
    let tables =
        tx.heads()?.into_iter().map(|(id, Head { end, epoch, checkpoints, flushed, .. })| {
            (id, TableHead { head: end.position, epoch, checkpoints, flushed })
        });
    Ok(CatalogHeads { revision: tx.root()?.revision, tables: tables.collect() })
}
