//! Decides what each event does to its row. Versions, ties and deletes are settled here.
//!
//! A table without a version treats every event as version 0: all are ties, so the log decides.

use arrow::array::{Array, AsArray, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};

use super::times::Times;
use super::{Action, Batch, ExistingRows, Refusal};
use crate::chunk::{Delete, Deletes};
use crate::gather::{Pick, gather};
use crate::{Late, Op, Result, Schema, SqlState, Upsert};

/// An event that has an effect.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub event: u32,
    /// The index of the new row that the event changes.
    pub row: u32,
    pub action: Action,
    /// Whether the event's version is below the row's.
    pub is_late: bool,
}

/// A key's state, besides its cells and its delete.
#[derive(Clone, Copy)]
struct State {
    version: i64,
    /// False if the key has no row, or only a tombstone.
    exists: bool,
    /// The last event that changed the key, or `UNCHANGED`.
    last_event: u32,
}

const UNCHANGED: u32 = u32::MAX;
const NO_ROW: &str = "it leaves out an unchanged value, and there is no stored row that has it; \
 PostgreSQL sends every value of a table with REPLICA IDENTITY FULL";

pub(super) struct Decided {
    /// The events that have an effect, in log order.
    pub steps: Vec<Step>,
    /// For each event that is a step, the version of the cells that it sets.
    pub event_versions: ScalarBuffer<i64>,
    pub dropped: u64,

    /// The numbers of the keys that changed. Each gets one new row, and this field and those after
    /// it have one item for each new row.
    pub keys: Vec<u32>,
    pub old: Vec<Pick>,
    pub last_events: Vec<Pick>,
    /// The version of each new row, or NULL for a tombstone.
    pub versions: Int64Array,
    pub deletes: Option<Deletes>,
}

enum Verdict {
    Do(Action, i64),
    Drop,
    Reject,
    Nothing,
}

fn widen(versions: &dyn Array) -> Result<Int64Array> {
    Ok(cast(versions, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// Returns each key's state and highest delete before the batch. The list of deletes is empty if no
/// delete can affect the result.
fn stored(
    schema: &Schema,
    batch: &Batch,
    existing: &ExistingRows,
) -> Result<(Vec<State>, Vec<Option<Delete>>)> {
    let versions = match schema.version_column() {
        Some(column) => {
            let ty = schema.columns[column].ty.arrow();
            widen(&gather(&ty, &existing.sources(column), &existing.rows)?)?.values().clone()
        }
        None => vec![0; existing.rows.len()].into(),
    };
    let state =
        |(&old, &version)| State { version, exists: old != Pick::NONE, last_event: UNCHANGED };
    let mut states: Vec<_> = existing.rows.iter().zip(&versions).map(state).collect();
    let mut deletes = Vec::new();
    if batch.events.ops().iter().any(|op| op.removes())
        || existing.chunks.iter().any(|chunk| chunk.has_deletes())
    {
        for (state, old) in states.iter_mut().zip(&existing.rows) {
            let chunk = existing.chunks.get(old.source());
            state.exists &= !chunk.is_some_and(|chunk| chunk.is_tombstone(old.row()));
            let delete = chunk.and_then(|chunk| chunk.delete(old.row()));
            deletes
                .push(delete.filter(|delete| {
                    delete.committed_at >= existing.state.cut_offs.expired_before
                }));
        }
    }
    Ok((states, deletes))
}

pub(super) fn decide(
    schema: &Schema,
    batch: &Batch,
    existing: &ExistingRows,
) -> Result<Decided, Refusal> {
    let given =
        |column| widen(&batch.events.column(column).expect("checked events have it").values);
    let given = schema.version_column().map(given).transpose()?;
    let (mut states, mut deletes) = stored(schema, batch, existing)?;
    let (mut steps, mut dropped) = (Vec::with_capacity(batch.events.len()), 0);
    let mut times = Times::new(schema, batch, existing)?;
    let mut event_versions = vec![0; batch.events.len()];
    for (event, (&op, &key)) in batch.events.ops().iter().zip(&existing.key_of).enumerate() {
        let state = &mut states[key as usize];
        let (row, delete) = (state.exists.then_some(state.version), deletes.get_mut(key as usize));
        let version = given.as_ref().filter(|given| given.is_valid(event));
        let version = version.map(|given| given.value(event));
        let deleted = delete.as_ref().and_then(|delete| Some(delete.as_ref()?.version));
        let (action, version) = match judge(schema, row, deleted, op, version) {
            Verdict::Do(action, version)
                if times.as_mut().is_none_or(|t| t.admit(key as usize, event, action, version)) =>
            {
                (action, version)
            }
            Verdict::Reject => return Err(Refusal::Limit(SqlState::DataException.error(NO_ROW))),
            Verdict::Drop | Verdict::Do(..) => {
                dropped += 1;
                continue;
            }
            Verdict::Nothing => continue,
        };
        let exists = action != Action::Clear;
        if !exists {
            let committed_at = batch.entry(event).committed_at;
            *delete.expect("the batch has deletes") = Some(Delete { version, committed_at });
        }
        let last_event = event as u32;
        *state = State { version: row.map_or(version, |row| row.max(version)), exists, last_event };
        event_versions[event] = version;
        steps.push(Step { event: last_event, row: key, action, is_late: Some(version) < row });
    }

    let mut keys: Vec<u32> = (0..states.len() as u32).collect();
    keys.retain(|&key| states[key as usize].last_event != UNCHANGED);
    if keys.len() < states.len() {
        let mut row_of = vec![0; states.len()];
        (0..).zip(&keys).for_each(|(row, &key)| row_of[key as usize] = row);
        steps.iter_mut().for_each(|step| step.row = row_of[step.row as usize]);
    }
    let rows = keys.iter().map(|&key| states[key as usize]);
    let with_delete = |&key: &u32| (!states[key as usize].exists, deletes[key as usize]);
    let deletes =
        (!deletes.is_empty()).then(|| Deletes::collect(keys.iter().map(with_delete))).flatten();
    let nulls = deletes.as_ref().map(|deletes| (!&deletes.tombstones).into());
    Ok(Decided {
        steps,
        event_versions: event_versions.into(),
        dropped,
        old: keys.iter().map(|&key| existing.rows[key as usize]).collect(),
        last_events: rows.clone().map(|row| Pick::new(0, row.last_event as usize)).collect(),
        versions: Int64Array::new(rows.map(|row| row.version).collect(), nulls),
        deletes,
        keys,
    })
}

/// Decides what one event does. `row` is the version of the key's row, and `deleted` is the version
/// of its highest delete.
#[inline]
fn judge(
    schema: &Schema,
    row: Option<i64>,
    deleted: Option<i64>,
    op: Op,
    version: Option<i64>,
) -> Verdict {
    let version = match op {
        Op::Upsert | Op::Patch => Some(version.unwrap_or(0)),
        // The tombstone records that the row was removed. It has the lowest version, so it blocks
        // no later event.
        Op::Purge if row.or(deleted).is_some() => return Verdict::Do(Action::Clear, i64::MIN),
        Op::Purge => None,
        Op::Delete => version.or(row),
        Op::Assign => row,
    };
    let Some(version) = version else { return Verdict::Nothing };
    if Some(version) < deleted {
        return Verdict::Drop;
    }
    let late = Some(version) < row;
    let action = match (op, schema.upsert) {
        (Op::Assign, _) => Action::Assign,
        (Op::Delete, _) if !late => Action::Clear,
        (Op::Upsert, _) if row.is_none() => Action::Start,
        (Op::Patch, _) if row.is_none() => return Verdict::Reject,
        (Op::Upsert, Upsert::Full) if !late => Action::Start,
        (Op::Patch, Upsert::Full) if !late => Action::Merge,
        (Op::Upsert | Op::Patch, Upsert::Partial) if !late || schema.late == Late::Merge => {
            Action::Merge
        }
        _ => return Verdict::Drop,
    };
    Verdict::Do(action, version)
}
