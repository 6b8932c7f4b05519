//! Records that could not be applied.

use keelstore_core::{Result, TableId};

use super::transaction::{Tx, number, record};
use crate::interface::ExpiryLimits;
use crate::model::RejectRecord;

pub fn add(tx: &Tx, table: TableId, rejects: &[RejectRecord]) -> Result<()> {
    for reject in rejects {
        let sql = "INSERT INTO rejects (table_id, at, record) VALUES (?, ?, ?)";
        tx.execute(sql, (table.0 as i64, reject.at.0, tx.encode(reject)?))?;
    }
    Ok(())
}

pub fn read(tx: &Tx, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>> {
    let sql =
        "SELECT number, table_id, record FROM rejects WHERE number > ? ORDER BY number LIMIT 8192";
    tx.page(sql, [after as i64], |row| {
        let reject: RejectRecord = record(row, 2)?;
        let bytes = reject.record.len();
        Ok(((number(row, 0)?, TableId(number(row, 1)?), reject), bytes))
    })
}

pub fn expire(tx: &Tx, expire: ExpiryLimits) -> Result<()> {
    tx.execute("DELETE FROM rejects WHERE at < ?", [expire.rejects_before.0]).map(drop)
}

pub fn remove(tx: &Tx, table: TableId) -> Result<()> {
    tx.execute("DELETE FROM rejects WHERE table_id = ?", [table.0 as i64]).map(drop)
}
