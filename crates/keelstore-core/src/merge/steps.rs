//! Decides what each event does to its row. Versions, ties and deletes are settled here.
//!
//! A table without a version treats every event as version 0: all are ties, so the log decides.

use arrow::array::{Array, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};

use super::{Batch, Held};
use crate::chunk::Delete;
use crate::gather::Pick;
use crate::{Late, Op, Result, Schema, Upsert};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Begin a row that inherits nothing, then merge the event into it.
    Start,
    Merge,
    Assign,
    /// Leave a tombstone.
    Clear,
}

/// An event that has an effect.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub event: u32,
    /// The new row that it works on.
    pub row: u32,
    pub action: Action,
    /// The version of the cells that it sets.
    pub version: i64,
}

/// A key's state, besides its cells.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub key: u32,
    pub old: Option<Pick>,
    /// `None` when there is no row, or only a tombstone.
    pub version: Option<i64>,
    pub delete: Option<Delete>,
    pub last_event: u32,
}

enum Verdict {
    Do(Action, i64),
    Drop,
    Nothing,
}

fn widen(versions: &dyn Array) -> Result<Int64Array> {
    Ok(cast(versions, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// Gives the steps in log order, the final state of each key that changed, and the number of
/// dropped events.
pub(super) fn decide(
    schema: &Schema,
    batch: &Batch,
    held: &Held,
) -> Result<(Vec<Step>, Vec<Row>, u64)> {
    let (mut given, mut stored) = (None, None);
    if let Some(column) = schema.version_column() {
        let values = &batch.events.column(column).expect("checked events have it").values;
        given = Some(widen(values)?);
        stored =
            Some(widen(&held.gather(column, values.data_type(), held.rows.iter().copied())?)?);
    }
    let before = |key: u32| {
        let old = held.rows[key as usize];
        let mut row = Row { key, old, version: None, delete: None, last_event: 0 };
        if let Some((chunk, at)) = old {
            let chunk = held.chunks[chunk];
            let version = stored.as_ref().map_or(0, |stored| stored.value(key as usize));
            row.version = (!chunk.is_tombstone(at)).then_some(version);
            row.delete =
                chunk.delete(at).filter(|delete| delete.committed_at >= held.expired_before);
        }
        row
    };

    const UNCHANGED: u32 = u32::MAX;
    let mut row_of = vec![UNCHANGED; held.rows.len()];
    let mut rows: Vec<Row> = Vec::with_capacity(held.rows.len());
    let mut steps = Vec::with_capacity(batch.events.len());
    let mut dropped = 0;
    for (event, (&op, &key)) in (0..).zip(batch.events.ops().iter().zip(&held.key_of)) {
        let number = &mut row_of[key as usize];
        let mut row = if *number == UNCHANGED { before(key) } else { rows[*number as usize] };
        let version = given.as_ref().filter(|given| given.is_valid(event as usize));
        let version = version.map(|given| given.value(event as usize));
        let (action, version) = match judge(schema, &row, op, version) {
            Verdict::Do(action, version) => (action, version),
            Verdict::Drop => {
                dropped += 1;
                continue;
            }
            Verdict::Nothing => continue,
        };
        row.last_event = event;
        row.version = row.version.max(Some(version));
        if action == Action::Clear {
            row.version = None;
            row.delete = Some(Delete { version, committed_at: batch.entry(event).committed_at });
        }
        if *number == UNCHANGED {
            *number = rows.len() as u32;
            rows.push(row);
        } else {
            rows[*number as usize] = row;
        }
        steps.push(Step { event, row: *number, action, version });
    }
    Ok((steps, rows, dropped))
}

#[inline]
fn judge(schema: &Schema, row: &Row, op: Op, version: Option<i64>) -> Verdict {
    let version = match op {
        Op::Upsert => Some(version.unwrap_or(0)),
        Op::Delete => version.or(row.version),
        Op::Assign => row.version,
    };
    let Some(version) = version else { return Verdict::Nothing };
    if row.delete.is_some_and(|delete| version < delete.version) {
        return Verdict::Drop;
    }
    let late = Some(version) < row.version;
    let action = match (op, schema.upsert) {
        (Op::Assign, _) => Action::Assign,
        (Op::Delete, _) if !late => Action::Clear,
        (Op::Upsert, _) if row.version.is_none() => Action::Start,
        (Op::Upsert, Upsert::Full) if !late => Action::Start,
        (Op::Upsert, Upsert::Partial) if !late || schema.late == Late::Merge => Action::Merge,
        _ => return Verdict::Drop,
    };
    Verdict::Do(action, version)
}
