//! Makes events from values as PostgreSQL prints them, for a mirror. No value is rounded or left out.

use std::collections::BTreeSet;

use arrow::array::BooleanBufferBuilder;
use keelstore_core::{
    ColumnBuilder, ColumnType, DAYS_RANGE, Draft, Events, Given, MICROS_RANGE, Op, Result, Schema,
    Value, WriteTime,
};

use super::copy_in::unescape;
use crate::{Epoch, Raw, convert};

#[derive(Clone, Copy)]
pub enum TextCell<'a> {
    Absent,
    Null,
    Text(&'a str),
    Value(&'a Value<'a>),
}

/// Why some rows do not fit their table.
#[derive(Debug, Default)]
pub struct Misfit {
    /// The columns whose types cannot hold one of their values. It is empty for any other cause.
    pub columns: BTreeSet<usize>,
    pub cause: String,
}

/// With `clamps_infinity`, an infinite date or timestamp becomes the first or the last that a column can hold.
#[inline]
pub fn value_of_text<'a>(
    text: &'a str,
    ty: &ColumnType,
    clamps_infinity: bool,
) -> Result<Value<'a>, String> {
    let range = if *ty == ColumnType::Date { DAYS_RANGE } else { MICROS_RANGE };
    match (ty, text) {
        (ColumnType::Text, _) => Ok(Value::Text(text.into())),
        (_, "infinity") if clamps_infinity && ty.is_time() => Ok(Value::Integer(*range.end())),
        (_, "-infinity") if clamps_infinity && ty.is_time() => Ok(Value::Integer(*range.start())),
        _ => convert(&Raw::Text(text.into()), ty, Epoch::default()),
    }
}

pub struct TextRows<'s> {
    schema: &'s Schema,
    clamps_infinity: bool,
    ops: Vec<Op>,
    /// For each column, its values and the events that lack it.
    columns: Vec<(ColumnBuilder, Vec<usize>)>,
    misfit: Option<Misfit>,
}

impl<'s> TextRows<'s> {
    pub fn new(schema: &'s Schema, clamps_infinity: bool) -> Self {
        let columns =
            schema.columns.iter().map(|it| (ColumnBuilder::new(&it.ty), Vec::new())).collect();
        Self { schema, clamps_infinity, ops: Vec::new(), columns, misfit: None }
    }

    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    #[inline]
    fn set(&mut self, column: usize, cell: TextCell) {
        let (values, absent) = &mut self.columns[column];
        match cell {
            TextCell::Absent => {
                absent.push(self.ops.len());
                values.push_null();
            }
            TextCell::Null => values.push_null(),
            TextCell::Value(value) => values.push(value),
            TextCell::Text(text) => {
                match value_of_text(text, &self.schema.columns[column].ty, self.clamps_infinity) {
                    Ok(value) => values.push(&value),
                    Err(cause) => {
                        let cause =
                            format!("column {:?}: {cause}", self.schema.columns[column].name);
                        self.misfit
                            .get_or_insert(Misfit { cause, ..Misfit::default() })
                            .columns
                            .insert(column);
                    }
                }
            }
        }
    }

    /// Adds an event. `cell` gives its value for each of the table's columns.
    pub fn push<'a>(&mut self, op: Op, mut cell: impl FnMut(usize) -> TextCell<'a>) {
        (0..self.columns.len()).for_each(|column| self.set(column, cell(column)));
        self.ops.push(op);
    }

    /// Adds an upsert for each of these whole lines in COPY's text format.
    pub fn push_lines(&mut self, lines: &[u8]) {
        if self.read_lines(lines).is_none() {
            self.misfit = Some(Misfit {
                cause: "it has a row that cannot be read, such as text that is not UTF-8"
                    .to_owned(),
                ..Misfit::default()
            });
        }
    }

    fn read_lines(&mut self, bytes: &[u8]) -> Option<()> {
        let (lines, last) = (str::from_utf8(bytes).ok()?, self.columns.len() - 1);
        let (mut start, mut column, mut is_escaped) = (0, 0, false);
        // PostgreSQL writes a tab or a line end within a value as a backslash and a letter.
        for end in memchr::memchr3_iter(b'\t', b'\n', b'\\', bytes) {
            if bytes[end] == b'\\' {
                is_escaped = true;
                continue;
            } else if (bytes[end] == b'\n') != (column == last) {
                return None;
            }
            match &lines[start..end] {
                text if !is_escaped => self.set(column, TextCell::Text(text)),
                "\\N" => self.set(column, TextCell::Null),
                text => self
                    .set(column, TextCell::Text(str::from_utf8(&unescape(text.as_bytes())).ok()?)),
            }
            (start, column, is_escaped) = (end + 1, column + 1, false);
            if column > last {
                self.ops.push(Op::Upsert);
                column = 0;
            }
        }
        (start == bytes.len() && column == 0).then_some(())
    }

    /// Returns the events so far, and starts afresh.
    pub fn finish(&mut self) -> Result<Result<Events, Misfit>> {
        let Self { schema, ops, columns, misfit, .. } =
            std::mem::replace(self, Self::new(self.schema, self.clamps_infinity));
        if let Some(misfit) = misfit {
            return Ok(Err(misfit));
        }
        let given = |(values, absent): (ColumnBuilder, Vec<usize>)| {
            let present = (!absent.is_empty()).then(|| {
                let mut present = BooleanBufferBuilder::new(ops.len());
                present.append_n(ops.len(), true);
                absent.into_iter().for_each(|event| present.set_bit(event, false));
                present.finish()
            });
            Some(Given { values: values.finish(), present })
        };
        let columns = columns.into_iter().map(given).collect();
        let (events, violations) =
            Draft { ops, columns }.check(schema, WriteTime::default(), Vec::new())?;
        Ok(violations.into_iter().next().map_or(Ok(events), |first| {
            Err(Misfit {
                cause: format!("a row does not fit: {}", first.message),
                ..Misfit::default()
            })
        }))
    }
}
