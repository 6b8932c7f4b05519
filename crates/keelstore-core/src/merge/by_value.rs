//! `MERGE MIN` and `MERGE MAX`.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, make_comparator};
use arrow::compute::SortOptions;

use super::{Action, Work};
use crate::gather::{Pick, gather};
use crate::{MergeRule, Result};

pub(super) fn merge(work: &Work, index: usize) -> Result<ArrayRef> {
    const OLD: usize = 0;
    const GIVEN: usize = 1;
    let better = match work.schema.rule(index) {
        MergeRule::Min => Ordering::Less,
        _ => Ordering::Greater,
    };
    let (old, given) = work.old_and_given(index)?;
    let sources: [&dyn Array; 2] = [&old, &given];
    let compare = |other: &dyn Array| make_comparator(&given, other, SortOptions::default());
    let comparators = [compare(&old)?, compare(&given)?];

    let mut picks: Vec<Pick> = (0..old.len()).map(|row| Pick::new(OLD, row)).collect();
    for step in &work.decided.steps {
        let (pick, event) = (&mut picks[step.row as usize], step.event as usize);
        if matches!(step.action, Action::Start | Action::Clear) {
            *pick = Pick::NONE;
        }
        let is_beaten = || {
            *pick == Pick::NONE
                || sources[pick.source()].is_null(pick.row())
                || comparators[pick.source()](event, pick.row()) == better
        };
        let wins = match step.action {
            Action::Clear => false,
            Action::Assign => work.is_present(index, step.event),
            Action::Start | Action::Merge => given.is_valid(event) && is_beaten(),
        };
        if wins {
            *pick = Pick::new(GIVEN, event);
        }
    }
    gather(given.data_type(), &sources, &picks)
}
