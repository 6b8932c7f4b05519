//! The rules that choose one of the values given: `LAST`, `LAST_NON_NULL`, `FIRST`, `MIN`, `MAX`.
//!
//! They only decide where each cell comes from. One gather then copies the winners.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, make_comparator, new_null_array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Int64Type};

use super::Work;
use super::steps::Action;
use crate::gather::{Pick, gather};
use crate::{ColumnBuilder, MergeRule, Result};

/// Gives the column, and its cell versions if it has them.
///
/// A NULL cell version means that no event set the cell. Any event beats such a `LAST` cell, which
/// holds its default or nothing. None beats such a `FIRST` cell with a value: UPDATE assigned it.
pub(super) fn merge_by_age(work: &Work, index: usize) -> Result<(ArrayRef, Option<ArrayRef>)> {
    let column = &work.schema.columns[index];
    let rule = work.schema.rule(index);
    let given = work.given(index);
    let nulls = given.nulls();
    // One default for each entry, since each write has its own now().
    let defaults = column.default.as_ref().map(|_| {
        let nows = work.batch.entries.iter().map(|entry| entry.numbered.events.now());
        ColumnBuilder::collect(&column.ty, nows.map(|now| column.default_value(now)))
    });
    let null = new_null_array(given.data_type(), 1);

    let mut sources = work.held.sources(index);
    let from_events = sources.len();
    sources.push(&given);
    sources.extend(defaults.as_deref());
    let empty: Pick = (sources.len(), 0);
    let fresh = |event: u32| match defaults {
        Some(_) => (from_events + 1, work.batch.entry_of[event as usize] as usize),
        None => empty,
    };

    let mut picks: Vec<Pick> = work.rows.iter().map(|row| row.old.unwrap_or(empty)).collect();
    let mut versions: Option<Vec<Option<i64>>> = match work.schema.cell_versions_of(index) {
        Some(at) => {
            Some(work.old(at, &DataType::Int64)?.as_primitive::<Int64Type>().iter().collect())
        }
        None => None,
    };
    for step in &work.steps {
        let (row, event) = (step.row as usize, step.event as usize);
        let mut version = versions.as_ref().and_then(|versions| versions[row]);
        match step.action {
            Action::Start => (picks[row], version) = (fresh(step.event), None),
            Action::Clear => (picks[row], version) = (empty, None),
            Action::Merge | Action::Assign => {}
        }
        let has_value = nulls.is_none_or(|nulls| nulls.is_valid(event));
        let wins = match (step.action, rule) {
            (Action::Clear, _) => false,
            (Action::Assign, _) => work.is_present(index, step.event),
            (_, MergeRule::First) => {
                let (source, at) = picks[row];
                let unset = picks[row] == empty || sources[source].is_null(at);
                has_value && (unset || Some(step.version) < version)
            }
            (_, MergeRule::Last) => {
                work.is_present(index, step.event) && Some(step.version) >= version
            }
            _ => has_value && Some(step.version) >= version,
        };
        if wins {
            picks[row] = (from_events, event);
            let pinned = step.action == Action::Assign && rule == MergeRule::First;
            version = (!pinned).then_some(step.version);
        }
        if let Some(versions) = &mut versions {
            versions[row] = version;
        }
    }
    if picks.contains(&empty) {
        sources.push(&null);
    }
    let versions = versions.map(|versions| Arc::new(Int64Array::from(versions)) as ArrayRef);
    Ok((gather(&sources, &picks)?, versions))
}

pub(super) fn merge_by_value(work: &Work, index: usize) -> Result<ArrayRef> {
    const OLD: usize = 0;
    const GIVEN: usize = 1;
    const EMPTY: Pick = (2, 0);
    let better = match work.schema.rule(index) {
        MergeRule::Min => Ordering::Less,
        _ => Ordering::Greater,
    };
    let given = work.given(index);
    let old = work.old(index, given.data_type())?;
    let null = new_null_array(given.data_type(), 1);
    let sources: [&dyn Array; 3] = [&old, &given, &null];
    let compare = |other: &dyn Array| make_comparator(&given, other, SortOptions::default());
    let comparators = [compare(&old)?, compare(&given)?];

    let mut picks: Vec<Pick> = (0..work.rows.len()).map(|row| (OLD, row)).collect();
    for step in &work.steps {
        let (pick, event) = (&mut picks[step.row as usize], step.event as usize);
        if matches!(step.action, Action::Start | Action::Clear) {
            *pick = EMPTY;
        }
        let (source, at) = *pick;
        let wins = match step.action {
            Action::Clear => false,
            Action::Assign => work.is_present(index, step.event),
            Action::Start | Action::Merge => {
                given.is_valid(event)
                    && (sources[source].is_null(at) || comparators[source](event, at) == better)
            }
        };
        if wins {
            *pick = (GIVEN, event);
        }
    }
    gather(&sources, &picks)
}
