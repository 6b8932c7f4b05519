//! The checks between decoding and the log. Every write passes them, whatever its format.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{interleave, take};

use super::{Events, Given, Op};
use crate::limits::ROW_BYTES_MAX;
use crate::{
    Column, ColumnBuilder, MergeRule, Result, Schema, Sketch, SqlState, Upsert, Violation,
    WriteTime,
};

/// Decoded events whose values have their columns' types, but which are not yet checked.
pub struct Draft {
    pub ops: Vec<Op>,
    /// One item for each column of the table; `None` where no event has the field.
    pub columns: Vec<Option<Given>>,
}

impl Draft {
    /// Keeps only the chosen events. Long values are still shared with the original: they are
    /// copied later, into log entries of bounded size.
    pub fn select(self, events: &[u32]) -> Result<Self> {
        let all = Events { ops: self.ops, columns: self.columns, now: WriteTime::default() };
        let Events { ops, columns, .. } = all.choose(events)?;
        Ok(Self { ops, columns })
    }

    /// Fills in defaults so that patches to a `full` table keep only the `unchanged` cells.
    ///
    /// A patch keeps the stored value of every absent field, so any other absent field must be set
    /// to its default. `unchanged` is a sorted list of (event, column) pairs.
    pub fn keep_only(
        &mut self,
        schema: &Schema,
        now: WriteTime,
        unchanged: &[(u32, usize)],
    ) -> Result<()> {
        if schema.upsert != Upsert::Full || !self.ops.contains(&Op::Patch) {
            return Ok(());
        }
        for (index, given) in self.columns.iter_mut().enumerate() {
            let is_present = |event| given.as_ref().is_some_and(|given| given.is_present(event));
            let wanted = BooleanBuffer::collect_bool(self.ops.len(), |event| {
                self.ops[event] == Op::Patch
                    && !is_present(event)
                    && unchanged.binary_search(&(event as u32, index)).is_err()
            });
            if wanted.count_set_bits() > 0 && !schema.identifies(index) {
                let present = BooleanBuffer::collect_bool(wanted.len(), is_present);
                let values = with_default(&schema.columns[index], given.as_ref(), now, &wanted)?;
                *given = Some(Given { values, present: Some(&present | &wanted) });
            }
        }
        Ok(())
    }

    /// Returns the valid events, and one violation for each invalid event, in order. `known`
    /// contains the violations that the decoder has already found.
    pub fn check(
        self,
        schema: &Schema,
        now: WriteTime,
        known: Vec<Violation>,
    ) -> Result<(Events, Vec<Violation>)> {
        assert_eq!(self.columns.len(), schema.columns.len());
        let mut events = Events { ops: self.ops, columns: self.columns, now };
        let mut found = BTreeMap::new();
        let mut add = |violation: Violation| {
            found.entry(violation.event).or_insert(violation);
        };
        known.into_iter().for_each(&mut add);
        if !schema.is_keyed() {
            for event in (0..events.len()).filter(|&event| events.ops[event] != Op::Upsert) {
                let cause = "a table without a PRIMARY KEY takes no deletes or patches";
                add(Violation::new(event, cause.to_owned()));
            }
        }
        for column in 0..schema.columns.len() {
            if let Some(given) = events.column(column) {
                assert_eq!(given.values.len(), events.len());
                assert_eq!(given.values.data_type(), &schema.columns[column].ty.arrow());
            }
            if let Some(given) = events.columns[column].as_mut() {
                let (values, violations) = schema.columns[column].modified(&given.values);
                given.values = values;
                violations.into_iter().for_each(&mut add);
            }
            check_generated(schema, &events, column, &mut add);
            if schema.identifies(column) {
                let values = identifying(schema, &events, column)?;
                events.columns[column] = Some(Given::everywhere(values));
            }
            check_nulls(schema, &events, column, &mut |event, message| {
                add(Violation { event, message, state: SqlState::NotNullViolation })
            });
            check_sketches(schema, &events, column, &mut |event, message| {
                add(Violation::new(event, message))
            });
        }
        if events.size_bound() > ROW_BYTES_MAX {
            for (event, size) in events.sizes().into_iter().enumerate() {
                if size > ROW_BYTES_MAX {
                    let message = format!("its {size} bytes are past the row limit of 16 MiB");
                    add(Violation { event, message, state: SqlState::ProgramLimitExceeded });
                }
            }
        }
        if !found.is_empty() {
            let good = (0..events.len()).filter(|event| !found.contains_key(event));
            events = events.choose(&good.map(|event| event as u32).collect::<Vec<_>>())?;
        }
        Ok((events, found.into_values().collect()))
    }
}

impl Events {
    /// Every column of the rows that these events would make, if each were its key's first.
    pub fn with_defaults(&self, schema: &Schema) -> Result<Vec<ArrayRef>> {
        let filled = |(index, column)| {
            let given = self.column(index);
            let is_absent = BooleanBuffer::collect_bool(self.len(), |event| {
                !given.is_some_and(|it| it.is_present(event))
            });
            with_default(column, given, self.now, &is_absent)
        };
        schema.columns.iter().enumerate().map(filled).collect()
    }

    fn choose(&self, events: &[u32]) -> Result<Self> {
        let indices = UInt32Array::from(events.to_vec());
        self.select(events, |array| Ok(take(array, &indices, None)?))
    }
}

/// Returns a key or version column with its defaults filled in, because routing and ordering need
/// them. Other columns get their defaults in the applier, which knows whether the row is new.
fn identifying(schema: &Schema, events: &Events, index: usize) -> Result<ArrayRef> {
    let (column, given) = (&schema.columns[index], events.column(index));
    if let Some(given) = given.filter(|g| column.default.is_none() || g.values.null_count() == 0) {
        return Ok(given.values.clone());
    }
    let wanted = BooleanBuffer::collect_bool(events.len(), |event| {
        !given.is_some_and(|given| given.is_present(event))
            && (events.ops[event].is_upsert() || schema.version_column() != Some(index))
    });
    with_default(column, given, events.now, &wanted)
}

fn with_default(
    column: &Column,
    given: Option<&Given>,
    now: WriteTime,
    wanted: &BooleanBuffer,
) -> Result<ArrayRef> {
    let absent = || new_null_array(&column.ty.arrow(), wanted.len());
    let values = given.map_or_else(absent, |given| given.values.clone());
    let default = ColumnBuilder::collect(&column.ty, [column.default_value(now)]);
    let pick = |(event, is_wanted)| if is_wanted { (1, 0) } else { (0, event) };
    Ok(interleave(&[&values, &default], &wanted.iter().enumerate().map(pick).collect::<Vec<_>>())?)
}

fn check_generated(
    schema: &Schema,
    events: &Events,
    index: usize,
    report: &mut impl FnMut(Violation),
) {
    let (column, given) = (&schema.columns[index], events.column(index));
    for (event, &op) in events.ops.iter().enumerate().take_while(|_| column.is_generated()) {
        if op == Op::Upsert && !given.is_some_and(|given| given.is_present(event)) {
            let cause =
                "the field is missing, and only INSERT, MERGE and COPY can compute its DEFAULT";
            report(Violation::new(event, format!("column {:?}: {cause}", column.name)));
        }
    }
}

fn check_sketches(
    schema: &Schema,
    events: &Events,
    index: usize,
    report: &mut impl FnMut(usize, String),
) {
    let column = &schema.columns[index];
    let Some(given) = events.column(index).filter(|_| column.merge == Some(MergeRule::Hll)) else {
        return;
    };
    for (event, bytes) in given.values.as_binary_view().iter().enumerate() {
        if let Some(Err(cause)) = bytes.map(Sketch::parse) {
            report(event, format!("column {:?}: {cause}", column.name));
        }
    }
}

fn check_nulls(
    schema: &Schema,
    events: &Events,
    index: usize,
    report: &mut impl FnMut(usize, String),
) {
    let column = &schema.columns[index];
    let given = events.column(index);
    if !(column.not_null || schema.identifies(index))
        || given.is_some_and(|given| given.values.null_count() == 0)
    {
        return;
    }
    for (event, &op) in events.ops.iter().enumerate() {
        if given.is_some_and(|given| given.values.is_valid(event)) {
            continue;
        }
        let problem = if schema.key_columns().contains(&index) {
            (column.not_null || !schema.nulls_not_distinct).then_some("the key is missing or NULL")
        } else if schema.version_column() == Some(index) {
            op.is_upsert().then_some("the version is missing or NULL")
        } else if given.is_some_and(|given| given.is_present(event)) {
            let stored =
                op == Op::Assign || op.is_upsert() && schema.rule(index) == MergeRule::Last;
            stored.then_some("it is NOT NULL, and the value is NULL")
        } else {
            let needed = op == Op::Upsert && column.default.is_none();
            needed.then_some("it is NOT NULL with no DEFAULT, and the field is missing")
        };
        if let Some(problem) = problem {
            report(event, format!("column {:?}: {problem}", column.name));
        }
    }
}
