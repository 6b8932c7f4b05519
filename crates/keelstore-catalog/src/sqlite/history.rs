//! The tables' histories.

use keelstore_core::{Result, TableId};

use super::transaction::{Tx, number, record};
use crate::model::{Checkpoint, HistoryChange, HistoryFilter, HistoryPage};
use crate::rules::{history_changed, stalled_checkpoint};

pub fn read(tx: &Tx, table: TableId, filter: HistoryFilter) -> Result<HistoryPage> {
    if !tx.is_past_format_1() {
        return Ok(HistoryPage::default());
    }
    let (id, (after, only_bases)) = (
        table.0 as i64,
        if let HistoryFilter::After(after) = filter { (after as i64, false) } else { (0, true) },
    );
    let first =
        tx.value::<i64>("SELECT coalesce(min(number), 0) FROM history WHERE table_id = ?", [id])?;
    let sql = "SELECT number, record FROM history WHERE table_id = ? AND number > ? AND is_base >= ? ORDER BY number";
    let pieces =
        tx.rows(sql, (id, after, only_bases), |row| Ok((number(row, 0)?, record(row, 1)?)))?;
    Ok(HistoryPage { first: first.unwrap_or(0) as u64, pieces })
}

pub fn change(tx: &Tx, change: &HistoryChange) -> Result<()> {
    let (head, id) = (tx.head(change.table)?, change.table.0 as i64);
    let mut last = tx
        .value::<i64>("SELECT coalesce(max(number), 0) FROM history WHERE table_id = ?", [id])?
        .unwrap_or(0);
    let mut holds = change.last.is_none_or(|expected| expected == last as u64);
    for (shard, sequence) in &change.unchanged {
        let now = tx.record::<Checkpoint>(
            "SELECT record FROM checkpoints WHERE table_id = ? AND shard = ?",
            (id, shard.0),
        )?;
        holds &= now.map_or(0, |it| it.sequence) == *sequence;
    }
    if !holds {
        return Err(history_changed());
    } else if change.new_file().is_some_and(|file| !file.is_recent(head.epoch)) {
        return Err(stalled_checkpoint());
    }
    if let Some(piece) = &change.add {
        last += 1;
        tx.execute(
            "INSERT INTO history VALUES (?, ?, ?, ?)",
            (id, last, change.adds_a_base(), tx.encode(piece)?),
        )?;
    }
    tx.execute(
        "DELETE FROM history WHERE table_id = ? AND number < ?",
        (id, change.remove_before.min(last as u64) as i64),
    )?;
    let trimmed = head.flushed.min(change.trim_through).0 as i64;
    tx.execute("DELETE FROM log WHERE table_id = ? AND position <= ?", (id, trimmed)).map(drop)
}
