//! The reference model of a table. It applies one event at a time, and shares no merge code with
//! the engine.

mod cell;

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{
    Column, ColumnType, Late, MICROS_PER_DAY, MergeRule, Micros, Op, Schema, Upsert, Value,
    WriteTime,
};

use crate::Rare;
use crate::run::reach_if;
use cell::Cell;

pub type Row = Vec<Value<'static>>;

#[derive(Clone, Debug)]
pub struct Event {
    pub op: Op,
    /// One field for each column. `None` is an absent field.
    pub fields: Vec<Option<Value<'static>>>,
}

impl Event {
    /// Converts an event from the columns of `from` to those of `to`. Like a decoder, it matches
    /// the columns by name.
    pub(crate) fn onto(&self, from: &Schema, to: &Schema) -> Self {
        let field = |column: &Column| self.fields[from.column_named(&column.name)?].clone();
        Self { op: self.op, fields: to.columns.iter().map(field).collect() }
    }

    /// Like [`Self::onto`], but a field also feeds the column that had its name, as in a source.
    pub(crate) fn as_a_source_reads(&self, from: &Schema, to: &Schema) -> Self {
        let mut event = self.onto(from, to);
        for (name, id) in to.former_names.iter().filter(|(name, _)| to.column_named(name).is_none())
        {
            if let Some((column, field)) =
                to.columns.iter().position(|it| it.id == *id).zip(from.column_named(name))
            {
                event.fields[column] = event.fields[column].take().or(self.fields[field].clone());
            }
        }
        event
    }
}

#[derive(Clone, Debug)]
struct Live {
    version: i64,
    cells: Vec<Cell>,
}

#[derive(Clone, Debug, Default)]
struct Key {
    row: Option<Live>,
    /// The highest version of any delete of this key, and when that delete was committed.
    delete: Option<(i64, Micros)>,
}

#[derive(Clone)]
pub struct Model {
    pub schema: Arc<Schema>,
    keys: BTreeMap<String, Key>,
    events: u64,
    cut_off: Option<Micros>,
    pub dropped: u64,
    pub rejected: u64,
}

impl Model {
    pub fn new(schema: Arc<Schema>) -> Self {
        Self { schema, keys: BTreeMap::new(), events: 0, cut_off: None, dropped: 0, rejected: 0 }
    }

    /// Replaces this model's contents with those of `source`, which must have the same columns.
    pub(crate) fn copy(&mut self, source: &Self) {
        (self.keys, self.events, self.cut_off) =
            (source.keys.clone(), source.events, source.cut_off);
    }

    pub fn truncate(&mut self) {
        self.keys.clear();
    }

    /// Deletes one row that has these values from a table without a key.
    pub(crate) fn remove(&mut self, row: &Row) {
        let wanted = format!("{:?}", Some(row));
        let is_it = |key: &Key| {
            key.row
                .as_ref()
                .is_some_and(|own| format!("{:?}", evaluate(&self.schema, own)) == wanted)
        };
        let name = self.keys.iter().find(|(_, key)| is_it(key)).map(|(name, _)| name.clone());
        self.keys
            .remove(&name.unwrap_or_else(|| panic!("{row:?} is deleted, and is not in the table")));
    }

    pub fn alter(&mut self, schema: Arc<Schema>) {
        for row in self.keys.values_mut().filter_map(|key| key.row.as_mut()) {
            let cell = |column: &Column| match self
                .schema
                .columns
                .iter()
                .position(|old| old.id == column.id)
            {
                Some(old) => row.cells[old].clone(),
                None => Cell::new(column.earlier.clone().expect("the column was added")),
            };
            row.cells = schema.columns.iter().map(cell).collect();
        }
        self.cut_off.take_if(|_| schema.retention != self.schema.retention);
        self.schema = schema;
    }

    pub fn retain(&mut self, from: Micros) {
        self.cut_off = self.cut_off.max(Some(from));
        reach_if(self.has_rows_before(from), Rare::RowsOutlivedTheRetention);
        self.keys.retain(|_, key| {
            !key.row.as_ref().is_some_and(|row| is_before(&self.schema, row, from))
        });
    }

    pub fn has_rows_before(&self, time: Micros) -> bool {
        self.keys.values().flat_map(|key| &key.row).any(|row| is_before(&self.schema, row, time))
    }

    /// Expires the tombstones that were committed before this time.
    pub fn expire(&mut self, before: Micros) {
        for key in self.keys.values_mut() {
            key.delete.take_if(|(_, at)| *at < before);
        }
    }

    pub fn has_deletes(&self) -> bool {
        self.keys.values().any(|key| key.delete.is_some())
    }

    /// Applies one event. `now` is the value of `DEFAULT now()`.
    pub fn apply(&mut self, event: &Event, now: Micros, committed_at: Micros) {
        let schema = self.schema.clone();
        self.events += 1;
        let part = |&column: &usize| event.fields[column].as_ref().unwrap_or(&Value::Null);
        let name = match schema.upsert {
            Upsert::None => self.events.to_string(),
            _ => format!("{:?}", schema.key_columns().iter().map(part).collect::<Vec<_>>()),
        };
        if event.op == Op::Purge {
            let purged = self.keys.remove(&name);
            return reach_if(purged.is_some_and(|key| key.delete.is_some()), Rare::DeletePurged);
        }
        let is_upsert = matches!(event.op, Op::Upsert | Op::Patch);
        let given = schema.version_column().and_then(|column| match event.fields[column] {
            Some(Value::Integer(version)) => Some(version),
            _ => None,
        });
        let key = self.keys.entry(name).or_default();
        let stored = key.row.as_ref().map(|row| row.version);
        let version = match (event.op, given, stored) {
            (Op::Upsert | Op::Patch, given, _) => given.unwrap_or(0),
            (Op::Delete, Some(given), _) => given,
            (_, _, Some(stored)) => stored,
            (_, _, None) => return,
        };
        let is_late = stored.is_some_and(|stored| version < stored);
        let merges_late =
            is_upsert && schema.upsert == Upsert::Partial && schema.late == Late::Merge;
        let is_repeat = is_upsert && schema.upsert == Upsert::First && stored.is_some();
        if key.delete.is_some_and(|(deleted, _)| version < deleted)
            || is_late && !merges_late
            || is_repeat
        {
            self.dropped += 1;
            return;
        }
        if event.op == Op::Delete {
            *key = Key { row: None, delete: Some((version, committed_at)) };
            return;
        } else if event.op == Op::Patch && stored.is_none() {
            self.rejected += 1;
            return;
        }

        let fresh = |column: &Column| Cell::new(column.default_value(WriteTime::utc(now)));
        let inherited =
            key.row.clone().filter(|_| event.op != Op::Upsert || schema.upsert == Upsert::Partial);
        let mut row = inherited
            .unwrap_or_else(|| Live { version, cells: schema.columns.iter().map(fresh).collect() });
        row.version = row.version.max(version);
        for (cell, field) in row.cells.iter_mut().zip(&event.fields) {
            match (event.op, field.clone()) {
                (_, None) => {}
                (Op::Assign, Some(base)) => {
                    *cell = Cell { base, base_version: Some(version), updates: Vec::new() }
                }
                (_, Some(value)) => cell.updates.push((version, value)),
            }
        }
        let is_too_old = self.cut_off.is_some_and(|cut_off| is_before(&schema, &row, cut_off));
        reach_if(is_too_old && stored.is_some(), Rare::UpdateDroppedAsTooOld);
        match evaluate(&schema, &row) {
            _ if is_too_old => self.dropped += 1,
            Some(_) => key.row = Some(row),
            None => self.rejected += 1,
        }
    }

    /// Returns the live rows, in no particular order.
    pub fn rows(&self) -> Vec<Row> {
        let rows = self.keys.values().filter_map(|key| key.row.as_ref());
        rows.map(|row| evaluate(&self.schema, row).expect("it was checked when it changed"))
            .collect()
    }
}

/// Computes a row's values from its cells. Returns `None` if a SUM overflows, or if the row's text
/// alone is past the limit of a row.
fn evaluate(schema: &Schema, row: &Live) -> Option<Row> {
    fn text_bytes(value: &Value) -> usize {
        match value {
            Value::Text(text) => text.len(),
            Value::List(items) => items.iter().map(text_bytes).sum(),
            _ => 0,
        }
    }
    let values = (0..schema.columns.len()).map(|index| evaluate_column(schema, row, index));
    let fits = |values: &Row| {
        values.iter().map(text_bytes).sum::<usize>() <= keelstore_core::limits::ROW_BYTES_MAX
    };
    values.collect::<Option<_>>().filter(fits)
}

fn evaluate_column(schema: &Schema, row: &Live, index: usize) -> Option<Value<'static>> {
    let (column, cell) = (&schema.columns[index], &row.cells[index]);
    match schema.upsert {
        _ if schema.version_column() == Some(index) => Some(Value::Integer(row.version)),
        Upsert::Partial => {
            cell::evaluate(column.merge.unwrap_or(MergeRule::LastNonNull), &column.ty, cell)
        }
        _ => Some(cell.updates.last().map_or(&cell.base, |(_, value)| value).clone()),
    }
}

fn is_before(schema: &Schema, row: &Live, cut_off: Micros) -> bool {
    let column = schema.time_column().expect("retention needs partition_by");
    let unit = if schema.columns[column].ty == ColumnType::Date { MICROS_PER_DAY } else { 1 };
    matches!(evaluate_column(schema, row, column), Some(Value::Integer(time)) if time * unit < cut_off.0)
}
