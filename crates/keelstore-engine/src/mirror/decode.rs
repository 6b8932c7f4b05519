//! Turns one table's part of the log into the steps that change its rows.

use std::sync::Arc;

use keelstore_core::{Events, Op, Result, Schema, Value};
use keelstore_formats::postgres::{LoggedCell, Misfit, RowChange, TextCell, TextRows};

use super::layout::Layout;

pub(super) enum Change {
    Row(Arc<Layout>, RowChange),
    Truncate,
}

pub(super) enum Step {
    Events(Events),
    Truncate,
    /// A row gets another key, and keeps values that the log lacks. These are a delete and an assignment.
    Move(Events),
    /// For each of these rows, a table without a key loses the oldest one with the same identity.
    Remove(Events),
}

struct Decoder<'a> {
    schema: &'a Schema,
    /// Whether each column is among those that identify a row.
    identifies: Vec<bool>,
    rows: TextRows<'a>,
    removed: TextRows<'a>,
    steps: Vec<Step>,
    misfit: Option<Misfit>,
}

/// `identity` lists the columns that identify a row.
pub(super) fn decode(
    schema: &Schema,
    identity: &[u32],
    clamps_infinity: bool,
    changes: &[Change],
) -> Result<Result<Vec<Step>, Misfit>> {
    let identifies = (0..schema.columns.len() as u32).map(|it| identity.contains(&it)).collect();
    let [rows, removed] = [(); 2].map(|()| TextRows::new(schema, clamps_infinity));
    let mut decoder =
        Decoder { schema, identifies, rows, removed, steps: Vec::new(), misfit: None };
    let (mut old, mut new) = (Vec::new(), Vec::new());
    for change in changes {
        match change {
            Change::Truncate => {
                decoder.end_step(Step::Events)?;
                decoder.steps = vec![Step::Truncate];
            }
            Change::Row(layout, change) => match change.read(layout.width, &mut old, &mut new) {
                Ok(()) => decoder.add(layout, change.is_insert(), &old, &mut new)?,
                Err(_) => decoder.give_up(
                    "the log has a row that cannot be read, such as text that is not UTF-8",
                )?,
            },
        }
    }
    decoder.end_step(Step::Events)?;
    Ok(decoder.misfit.map_or(Ok(decoder.steps), Err))
}

impl<'a> Decoder<'a> {
    fn end_step(&mut self, step: fn(Events) -> Step) -> Result<()> {
        for (rows, step) in [(&mut self.rows, step), (&mut self.removed, Step::Remove)] {
            match (!rows.is_empty()).then(|| rows.finish()).transpose()? {
                Some(Ok(events)) => self.steps.push(step(events)),
                Some(Err(misfit)) => drop(self.misfit.get_or_insert(misfit)),
                None => {}
            }
        }
        Ok(())
    }

    fn give_up(&mut self, cause: &str) -> Result<()> {
        self.misfit.get_or_insert_with(|| Misfit { cause: cause.to_owned(), ..Misfit::default() });
        Ok(())
    }

    fn add<'c>(
        &mut self,
        layout: &Layout,
        is_insert: bool,
        old: &[LoggedCell<'c>],
        new: &mut [LoggedCell<'c>],
    ) -> Result<()> {
        let schema = self.schema;
        let identity =
            || layout.places.iter().zip(&self.identifies).filter(|it| *it.1).filter_map(|it| *it.0);
        if !is_insert && identity().any(|place| !layout.identifies[place]) {
            return self.give_up("it had another replica identity for a while");
        }
        for ((cell, old), identifies) in new.iter_mut().zip(old).zip(&layout.identifies) {
            if *cell == LoggedCell::Unchanged && *identifies {
                *cell = *old;
            }
        }
        let (new, before) = (&*new, if old.is_empty() { &*new } else { old });
        let removes = !is_insert
            && (new.is_empty() || !schema.is_keyed() || identity().any(|it| before[it] != new[it]));
        let is_partial = new.contains(&LoggedCell::Unchanged);
        if is_partial && !schema.is_keyed() {
            return self.give_up("an update has left a large value out of the log, which REPLICA IDENTITY FULL prevents");
        } else if is_partial && removes {
            self.end_step(Step::Events)?;
        }
        let cell = |row: &[LoggedCell<'c>], column: usize| match layout.places[column]
            .map(|place| row[place])
        {
            Some(LoggedCell::Text(text)) => TextCell::Text(text),
            Some(LoggedCell::Null) => TextCell::Null,
            Some(LoggedCell::Unchanged) => TextCell::Absent,
            None => {
                TextCell::Value(schema.columns[column].earlier.as_ref().unwrap_or(&Value::Null))
            }
        };
        if removes {
            let (rows, op) = if schema.is_keyed() {
                (&mut self.rows, Op::Delete)
            } else {
                (&mut self.removed, Op::Upsert)
            };
            rows.push(op, |column| {
                if self.identifies[column] { cell(before, column) } else { TextCell::Absent }
            });
        }
        if !new.is_empty() {
            self.rows
                .push(if is_partial { Op::Assign } else { Op::Upsert }, |column| cell(new, column));
        }
        if is_partial && removes { self.end_step(Step::Move) } else { Ok(()) }
    }
}
