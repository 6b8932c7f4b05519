//! Tracks each key's value in the `partition_by` column from event to event, to find the events
//! whose merged row would be before the retention cut-off. This logic must agree with the modules
//! that implement the merge rules.

use arrow::array::{Array, Int64Array};

use super::{Action, Batch, ExistingRows};
use crate::bucket::micros;
use crate::gather::{Pick, gather};
use crate::{ColumnBuilder, MergeRule, Result, Schema, WriteTime};

#[derive(Clone, Copy, Default)]
struct Cell {
    time: Option<i64>,
    version: Option<i64>,
}

pub(super) struct Times<'a> {
    batch: &'a Batch<'a>,
    column: usize,
    rule: MergeRule,
    /// False if the time column is in the key or is the version, which UPDATE cannot assign.
    is_assignable: bool,
    cut_off: i64,
    given: Option<Int64Array>,
    /// The column's default value for each log entry.
    defaults: Int64Array,
    cells: Vec<Cell>,
}

fn at(array: &Int64Array, row: usize) -> Option<i64> {
    array.is_valid(row).then(|| array.value(row))
}

impl<'a> Times<'a> {
    /// Returns `None` if no event has a time before the cut-off. No stored row has such a time, so
    /// there is then nothing to check.
    pub fn new(
        schema: &Schema,
        batch: &'a Batch<'a>,
        existing: &ExistingRows,
    ) -> Result<Option<Self>> {
        let cut_off = existing.state.cut_offs.retained_from.0;
        let Some(column) = schema.time_column().filter(|_| cut_off > i64::MIN) else {
            return Ok(None);
        };
        let (declared, nows) = (&schema.columns[column], batch.entries.iter());
        let default = |now: WriteTime| declared.default_value(now);
        let defaults = nows.map(|entry| default(entry.numbered.events.now()));
        let defaults = micros(&ColumnBuilder::collect(&declared.ty, defaults));
        let given = batch.events.column(column).map(|given| micros(&given.values));
        if given.iter().chain([&defaults]).flatten().flatten().all(|time| time >= cut_off) {
            return Ok(None);
        }

        let times =
            micros(&gather(&declared.ty.arrow(), &existing.sources(column), &existing.rows)?);
        let version = |row: &Pick| {
            let versions = &existing.chunks.get(row.source())?.versions;
            at(versions.of(schema.cell_versions_of(column)?), row.row())
        };
        let cells = times.iter().zip(&existing.rows);
        let cells = cells.map(|(time, row)| Cell { time, version: version(row) }).collect();
        let is_assignable = !schema.identifies(column);
        let (rule, defaults) = match is_assignable {
            true => (schema.rule(column), defaults),
            // The events already have the defaults of key and version columns filled in.
            false => (MergeRule::Max, Int64Array::new_null(defaults.len())),
        };
        Ok(Some(Self { batch, column, rule, is_assignable, cut_off, given, defaults, cells }))
    }

    /// Records the step and returns true, unless its row would then be before the cut-off.
    pub fn admit(&mut self, key: usize, event: usize, action: Action, version: i64) -> bool {
        let old = match action {
            Action::Clear => return true,
            Action::Start => Cell {
                time: at(&self.defaults, self.batch.entry_of[event] as usize),
                version: None,
            },
            Action::Merge | Action::Assign => self.cells[key],
        };
        let given = self.batch.events.column(self.column);
        let is_present = given.is_some_and(|given| given.is_present(event));
        let time = self.given.as_ref().and_then(|given| at(given, event));
        let mut version = Some(version);
        let wins = match self.rule {
            _ if action == Action::Assign => {
                version.take_if(|_| self.rule == MergeRule::First);
                is_present && self.is_assignable
            }
            MergeRule::Last => is_present && version >= old.version,
            _ if time.is_none() => false,
            MergeRule::LastNonNull => version >= old.version,
            _ if old.time.is_none() => true,
            MergeRule::First => version < old.version,
            MergeRule::Min => time < old.time,
            _ => time > old.time,
        };
        let new = if wins { Cell { time, version } } else { old };
        let is_kept = new.time.is_none_or(|time| time >= self.cut_off);
        if is_kept {
            self.cells[key] = new;
        }
        is_kept
    }
}
