//! Idempotency keys. A key holds for the table that it was used on, and for whichever table later
//! takes over the name that it was used under. So a retry is recognized after a SWAP.

use keelstore_core::{Result, TableId};

use super::transaction::{Head, Tx, record};
use crate::interface::ExpiryLimits;
use crate::model::{AppendOutcome, Commit, Receipt};

pub fn outcome(
    tx: &Tx,
    table: TableId,
    name: Option<&str>,
    key: &str,
    request: Option<u128>,
) -> Result<Option<AppendOutcome>> {
    let sql = "SELECT record FROM idempotency_keys WHERE table_id = ? AND key = ?";
    let mut uses: Vec<(u128, Receipt)> =
        tx.rows(sql, (table.0 as i64, key), |row| record(row, 0))?;
    if tx.is_past_format_1() {
        let sql =
            "SELECT record FROM idempotency_keys WHERE name = ? AND key = ? ORDER BY table_id";
        uses.extend(tx.rows(sql, (name, key), |row| record::<(u128, Receipt)>(row, 0))?);
    }
    let repeated = uses.iter().find(|(first, _)| request.is_none_or(|request| *first == request));
    let repeated = repeated.map(|(_, receipt)| AppendOutcome::Repeated(*receipt));
    Ok(repeated.or(uses.first().map(|_| AppendOutcome::KeyReused)))
}

pub fn add(
    tx: &Tx,
    commit: &Commit,
    head: &Head,
    key: &str,
    request: u128,
    receipt: Receipt,
) -> Result<()> {
    let (table, at, write) = (commit.table.0 as i64, commit.now.0, head.writes as i64);
    let record = tx.encode(&(request, receipt))?;
    if tx.is_past_format_1() {
        let sql = "INSERT INTO idempotency_keys VALUES (?, ?, ?, ?, ?, ?)";
        tx.execute(sql, (table, key, at, write, record, &head.name)).map(drop)
    } else {
        let sql = "INSERT INTO idempotency_keys VALUES (?, ?, ?, ?, ?)";
        tx.execute(sql, (table, key, at, write, record)).map(drop)
    }
}

/// Detaches the keys from a name, because a new table has none of the rows that they stand for.
pub fn free_name(tx: &Tx, name: &str) -> Result<()> {
    if tx.is_past_format_1() {
        tx.execute("UPDATE idempotency_keys SET name = NULL WHERE name = ?", [name])?;
    }
    Ok(())
}

pub fn expire(tx: &Tx, expire: ExpiryLimits) -> Result<()> {
    tx.execute("DELETE FROM idempotency_keys WHERE at < ?", [expire.keys_before.0])?;
    for (table, head) in tx.heads()? {
        let first_kept = head.writes.saturating_sub(expire.keys_writes) as i64;
        let sql = "DELETE FROM idempotency_keys WHERE table_id = ? AND write < ?";
        tx.execute(sql, (table.0 as i64, first_kept))?;
    }
    Ok(())
}
