//! `MERGE UNION` and `MERGE APPEND`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, UInt32Array, make_comparator};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, concat, take};
use arrow::datatypes::DataType;

use super::{Action, Work};
use crate::{MergeRule, Result};

/// A row's list, as ranges of one array that holds the old elements and then the given ones.
#[derive(Clone, Default)]
struct Pieces {
    ranges: Vec<Range<u32>>,
    /// Whether an event has added to the list. Until then, a list that UPDATE assigned stays
    /// exactly as written.
    merged: bool,
}

/// Returns only the elements that the list's rows use. The `values` of a sliced list contain more.
fn elements(list: &ListArray) -> ArrayRef {
    let offsets = list.value_offsets();
    list.values().slice(offsets[0] as usize, (offsets[list.len()] - offsets[0]) as usize)
}

fn range(list: &ListArray, row: usize, base: usize) -> Option<Range<u32>> {
    let at =
        |row: usize| (list.value_offsets()[row] - list.value_offsets()[0]) as u32 + base as u32;
    list.is_valid(row).then(|| at(row)..at(row + 1))
}

pub(super) fn merge(work: &Work, index: usize) -> Result<ArrayRef> {
    let (old, given) = work.old_and_given(index)?;
    let (given, old) = (given.as_list::<i32>(), old.as_list::<i32>());
    let old_elements = elements(old);
    let all = concat(&[&old_elements, &elements(given)])?;

    let only = |range: Option<Range<u32>>| Pieces { ranges: Vec::from_iter(range), merged: false };
    let mut rows: Vec<Pieces> = (0..old.len()).map(|row| only(range(old, row, 0))).collect();
    for step in &work.decided.steps {
        let row = &mut rows[step.row as usize];
        let added = range(given, step.event as usize, old_elements.len());
        if matches!(step.action, Action::Start | Action::Clear) {
            *row = Pieces::default();
        }
        match (step.action, added) {
            (Action::Assign, added) if work.is_present(index, step.event) => *row = only(added),
            (Action::Start | Action::Merge, Some(added)) => {
                row.ranges.push(added);
                row.merged = true;
            }
            _ => {}
        }
    }

    let is_union = work.schema.rule(index) == MergeRule::Union;
    let compare = make_comparator(&all, &all, SortOptions::default())?;
    let (mut picks, mut lengths, mut items) = (Vec::new(), Vec::new(), Vec::new());
    for row in &rows {
        items.extend(row.ranges.iter().cloned().flatten());
        if is_union && row.merged {
            items.retain(|&item| all.is_valid(item as usize));
            items.sort_by(|&a, &b| compare(a as usize, b as usize));
            items.dedup_by(|a, b| compare(*a as usize, *b as usize).is_eq());
        }
        lengths.push(items.len());
        picks.append(&mut items);
    }
    let DataType::List(field) = given.data_type() else { unreachable!("it is a list") };
    Ok(Arc::new(ListArray::try_new(
        field.clone(),
        OffsetBuffer::from_lengths(lengths),
        take(&all, &UInt32Array::from(picks), None)?,
        Some(rows.iter().map(|row| !row.ranges.is_empty()).collect()),
    )?))
}
