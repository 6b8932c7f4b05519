//! The rules that choose a value by its age: `LAST`, `LAST_NON_NULL` and `FIRST`.
//!
//! They only decide where each cell comes from, once for all the columns that the same events set
//! and that share their cell versions. A gather then copies each column's winners.
//!
//! A NULL cell version means that no event set the cell. Under `LAST`, such a cell contains its
//! default or NULL, and any event replaces it. Under `FIRST`, such a cell with a value was assigned
//! by UPDATE, and only another UPDATE replaces it.

use std::hint::select_unpredictable;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;

use super::steps::Step;
use super::{Action, Work};
use crate::chunk::versions::{CellVersions, Groups};
use crate::gather::{Pick, gather};
use crate::{ColumnBuilder, MergeRule, Op, Result};

/// Merges the columns that have one of these rules. Returns them by column index, with their cell
/// versions.
pub(super) fn merge(work: &Work) -> Result<(Vec<Option<ArrayRef>>, CellVersions)> {
    let (schema, ops) = (work.schema, work.batch.events.ops());
    let columns = schema.columns_by_age();
    let assigns = BooleanBuffer::collect_bool(ops.len(), |event| ops[event] == Op::Assign);
    let setters: Vec<_> = columns.iter().map(|&column| setters(work, column, &assigns)).collect();
    let stored =
        Groups::common(schema, work.existing.chunks.iter().map(|chunk| &chunk.versions.groups));
    let is_versioned = !schema.versioned_columns().is_empty();
    let groups = Groups::by(columns.iter().enumerate().map(|(nth, &column)| {
        // The outcome of FIRST depends on the column's own values, so each such column is a group
        // of its own.
        let alone = (schema.rule(column) == MergeRule::First).then_some(nth);
        (alone, is_versioned.then(|| stored.of(nth)), &setters[nth])
    }));

    let (mut merged, mut versions) = (vec![None; schema.columns.len()], Vec::new());
    for members in groups.members() {
        let (nth, column) = (members[0], columns[members[0]]);
        let is_first = schema.rule(column) == MergeRule::First;
        let given = work.decided.event_versions.clone();
        let given = Int64Array::new(given, is_first.then(|| NullBuffer::new(!&assigns)));
        let mut ages: Vec<&Int64Array> = Vec::new();
        if is_versioned {
            ages.extend(work.existing.chunks.iter().map(|chunk| chunk.versions.of(nth)));
            ages.push(&given);
        }
        let age = |pick: Pick| {
            let ages = ages.get(pick.source()).filter(|ages| ages.is_valid(pick.row()));
            ages.map(|ages| ages.value(pick.row()))
        };
        let version = |step: &Step| Some(given.values()[step.event as usize]);
        let picks = if is_first {
            let (old, new) = (work.existing.sources(column), work.given(column));
            let sources = [&old[..], &[&new]].concat();
            let is_set =
                |pick: Pick| sources.get(pick.source()).is_some_and(|s| s.is_valid(pick.row()));
            choose(work, &setters[nth], |step, cell| {
                step.action == Action::Assign || !is_set(cell) || version(step) < age(cell)
            })
        } else {
            // No cell is newer than its row, so only a late event needs to compare cell versions.
            choose(work, &setters[nth], |step, cell| !step.is_late || version(step) >= age(cell))
        };

        let from_defaults = work.existing.chunks.len() + 1;
        let without_defaults =
            |&pick: &Pick| if pick.source() == from_defaults { Pick::NONE } else { pick };
        let plain_picks: Vec<_> = picks.iter().map(without_defaults).collect();
        for index in members.into_iter().map(|nth| columns[nth]) {
            merged[index] = Some(copy(work, index, &picks, &plain_picks)?);
        }
        if is_versioned {
            let ages: Vec<&dyn Array> = ages.iter().map(|ages| *ages as _).collect();
            versions.push(gather(&DataType::Int64, &ages, &plain_picks)?);
        }
    }
    Ok((
        merged,
        if is_versioned { CellVersions::new(&groups, versions) } else { Default::default() },
    ))
}

/// A bit for each event that would set the column's cell.
fn setters(work: &Work, column: usize, assigns: &BooleanBuffer) -> Vec<u64> {
    let Some(given) = work.batch.events.column(column) else {
        return vec![0; assigns.len().div_ceil(64)];
    };
    let present = given.present.clone().unwrap_or_else(|| BooleanBuffer::new_set(assigns.len()));
    let bits = match given.values.nulls() {
        Some(nulls) if work.schema.rule(column) != MergeRule::Last => {
            nulls.inner() | &(&present & assigns)
        }
        _ => present,
    };
    bits.bit_chunks().iter_padded().take(bits.len().div_ceil(64)).collect()
}

/// Picks the winning cell for each new row. The sources are the existing chunks, then the events,
/// then one default for each log entry. `beats` says whether a step that sets a cell replaces the
/// current one.
fn choose(work: &Work, setters: &[u64], beats: impl Fn(&Step, Pick) -> bool) -> Vec<Pick> {
    let from_events = work.existing.chunks.len();
    let mut picks = work.decided.old.clone();
    for step in &work.decided.steps {
        let (cell, event) = (&mut picks[step.row as usize], step.event as usize);
        match step.action {
            Action::Start => {
                *cell = Pick::new(from_events + 1, work.batch.entry_of[event] as usize)
            }
            Action::Clear => {
                *cell = Pick::NONE;
                continue;
            }
            Action::Merge | Action::Assign => {}
        }
        let wins = (setters[event / 64] >> (event % 64) & 1 == 1) & beats(step, *cell);
        *cell = select_unpredictable(wins, Pick::new(from_events, event), *cell);
    }
    picks
}

/// Gathers a column's winning cells. `plain_picks` is `picks` with NULL in place of each default.
fn copy(work: &Work, index: usize, picks: &[Pick], plain_picks: &[Pick]) -> Result<ArrayRef> {
    let (column, given) = (&work.schema.columns[index], work.given(index));
    let mut sources = work.existing.sources(index);
    sources.push(&given);
    if column.default.is_none() {
        return gather(&column.ty.arrow(), &sources, plain_picks);
    }
    // Each write has its own now().
    let nows = work.batch.entries.iter().map(|entry| entry.numbered.events.now());
    let defaults = ColumnBuilder::collect(&column.ty, nows.map(|now| column.default_value(now)));
    sources.push(&defaults);
    gather(&column.ty.arrow(), &sources, picks)
}
