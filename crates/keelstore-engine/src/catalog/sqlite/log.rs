//! The log, and the cursors that commit with it.

use std::collections::BTreeSet;

use keelstore_core::{ErrorKind, Position, Result, SourceId, TableId};

use super::transaction::{Head, Tx, column, number, record};
use super::{definitions, rejects, replications};
use crate::catalog::{
    Append, Commit, Committed, Cursor, Forget, Outcome, Pulse, Receipt, SourceCursor, TablePulse,
    overtaken, refused_together,
};
use crate::log::{Action, LogEntry};
use crate::seal::seal_record;

/// Also gives where the log now ends.
pub fn commit(tx: &Tx, commit: &Commit) -> Result<(Committed, Position)> {
    let (table, writer) = (commit.table.0 as i64, commit.writer as i64);
    let mut head = tx.head(commit.table)?;
    let sql = "SELECT record FROM writers WHERE table_id = ? AND writer = ?";
    match tx.record::<(u64, Committed)>(sql, (table, writer))? {
        Some((last, answer)) if last == commit.sequence => return Ok((answer, head.end.position)),
        Some((last, _)) if last > commit.sequence => return Err(overtaken()),
        _ => {}
    }
    let mut committed = Committed { outcomes: Vec::new(), before: head.end, epoch: head.epoch };
    for append in &commit.appends {
        let receipt = Receipt {
            position: Position(head.end.position.0 + append.entries.len() as u64),
            rows: append.entries.iter().map(|entry| entry.events()).sum(),
            rejected: append.rejects.len() as u64,
        };
        let outcome = admit(tx, commit, &head, append, receipt)?;
        if outcome == Outcome::Applied(receipt) {
            rejects::add(tx, commit.table, &append.rejects)?;
            head.end.position = receipt.position;
            head.writes += 1;
            for entry in &append.entries {
                if let Action::Alter(schema) = &entry.action {
                    head.revision = schema.revision;
                    definitions::alter(tx, commit.table, schema)?;
                }
            }
        }
        committed.outcomes.push(outcome);
    }
    for placed in commit.entries(&committed) {
        let row =
            (table, placed.position.0 as i64, seal_record(&placed)?, &placed.entry.inline[..]);
        tx.execute("INSERT INTO log VALUES (?, ?, ?, ?)", row)?;
        head.end = placed.end();
    }
    tx.set_head(commit.table, &head)?;
    let sql =
        "INSERT INTO writers VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record";
    tx.execute(sql, (table, writer, seal_record(&(commit.sequence, &committed))?))?;
    Ok((committed, head.end.position))
}

/// An error rolls the transaction back.
pub fn commit_together(tx: &Tx, commits: &[Commit]) -> Result<Vec<Committed>> {
    let is_applied = |outcome: &Outcome| matches!(outcome, Outcome::Applied(_));
    let one = |each| match commit(tx, each) {
        Ok((committed, _)) if committed.outcomes.iter().all(is_applied) => Ok(committed),
        Err(error) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {
            Err(error)
        }
        _ => Err(refused_together()),
    };
    commits.iter().map(one).collect()
}

/// Checks one write's conditions, and advances its cursor if they hold.
fn admit(
    tx: &Tx,
    commit: &Commit,
    head: &Head,
    append: &Append,
    receipt: Receipt,
) -> Result<Outcome> {
    let table = commit.table.0 as i64;
    if let Cursor::Key { key, request } = &append.cursor
        && let Some(known) = known_key(tx, commit.table, key, *request)?
    {
        return Ok(known);
    }
    if append.revision != head.revision
        || append.name.as_ref().is_some_and(|name| *name != head.name)
    {
        return Ok(Outcome::Outdated);
    }
    if append.new_files().any(|file| !file.is_recent(head.epoch)) {
        return Ok(Outcome::Stalled);
    }
    match &append.cursor {
        Cursor::None => {}
        Cursor::Key { key, request } => {
            let row =
                (table, key, commit.now.0, head.writes as i64, seal_record(&(request, receipt))?);
            tx.execute("INSERT INTO idempotency_keys VALUES (?, ?, ?, ?, ?)", row)?;
        }
        Cursor::Replication { id, generation, sequence, staging } => {
            if !replications::stage(tx, *id, *generation, *sequence, staging)? {
                return Ok(Outcome::Fenced);
            }
        }
        Cursor::Source { id, generation, next, finished } => {
            let follows =
                source_cursor(tx, *id)?.is_some_and(|last| last.sequence + 1 == next.sequence);
            let sql = "UPDATE sources SET cursor = ? WHERE id = ? AND generation = ?";
            if !follows
                || tx.execute(sql, (seal_record(next)?, id.0 as i64, *generation as i64))? == 0
            {
                return Ok(Outcome::Fenced);
            }
            if let Some(path) = finished {
                let file = (id.0 as i64, path, next.files as i64);
                tx.execute("INSERT INTO source_files VALUES (?, ?, ?)", file)?;
            }
        }
    }
    Ok(Outcome::Applied(receipt))
}

pub fn known_key(tx: &Tx, table: TableId, key: &str, request: u128) -> Result<Option<Outcome>> {
    let sql = "SELECT record FROM idempotency_keys WHERE table_id = ? AND key = ?";
    let first = tx.record::<(u128, Receipt)>(sql, (table.0 as i64, key))?;
    Ok(first.map(
        |(first, receipt)| {
            if first == request { Outcome::Repeated(receipt) } else { Outcome::KeyReused }
        },
    ))
}

pub fn source_cursor(tx: &Tx, source: SourceId) -> Result<Option<SourceCursor>> {
    tx.record("SELECT cursor FROM sources WHERE id = ?", [source.0 as i64])
}

pub fn source_files(tx: &Tx, source: SourceId) -> Result<BTreeSet<String>> {
    let sql = "SELECT path FROM source_files WHERE source_id = ?";
    Ok(tx.rows(sql, [source.0 as i64], |row| column(row, 0))?.into_iter().collect())
}

pub fn read(tx: &Tx, table: TableId, after: Position) -> Result<Vec<LogEntry>> {
    let sql = "SELECT record, payload FROM log WHERE table_id = ? AND position > ?
        ORDER BY position LIMIT 4096";
    tx.page(sql, (table.0 as i64, after.0 as i64), |row| {
        let mut placed: LogEntry = record(row, 0)?;
        placed.entry.inline = column::<Vec<u8>>(row, 1)?.into();
        let bytes = placed.entry.payload_bytes() as usize;
        Ok((placed, bytes))
    })
}

fn heads(tx: &Tx) -> Result<Vec<(TableId, Head)>> {
    let sql = "SELECT table_id, record FROM heads";
    tx.rows(sql, [], |row| Ok((TableId(number(row, 0)?), record(row, 1)?)))
}

pub fn pulse(tx: &Tx) -> Result<Pulse> {
    let tables =
        heads(tx)?.into_iter().map(|(id, Head { end, epoch, checkpoints, flushed, .. })| {
            (id, TablePulse { head: end.position, epoch, checkpoints, flushed })
        });
    Ok(Pulse { revision: tx.root()?.revision, tables: tables.collect() })
}

pub fn forget(tx: &Tx, forget: Forget) -> Result<()> {
    for (table, head) in heads(tx)? {
        let first_kept = head.writes.saturating_sub(forget.keys_writes) as i64;
        let sql = "DELETE FROM idempotency_keys WHERE table_id = ? AND (at < ? OR write < ?)";
        tx.execute(sql, (table.0 as i64, forget.keys_before.0, first_kept))?;
    }
    Ok(())
}
