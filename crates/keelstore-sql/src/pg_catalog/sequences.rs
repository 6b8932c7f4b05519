//! The sequences of serial columns, as `nextval` and its relatives use them.

use keelstore_catalog::{CounterStep, Privilege};
use keelstore_core::{ColumnType, Error, Result, Sequence, SqlState};
use keelstore_engine::Table;

use super::Catalog;
use super::objects::{Entry, What, table_oid};
use crate::client::sequence_name;
use crate::parser::{Name, show_name};
use crate::postgres_semantics::functions::catalog::Step;
use crate::postgres_semantics::types::Object;

pub(super) fn not_used_yet() -> Error {
    SqlState::ObjectNotInPrerequisiteState
        .error("the sequence has not given this connection a value yet")
}

pub(super) fn highest_of(ty: &ColumnType) -> i64 {
    match ty {
        ColumnType::SmallInt => i16::MAX.into(),
        ColumnType::Int => i32::MAX.into(),
        _ => i64::MAX,
    }
}

impl Catalog {
    pub(super) fn sequence_of(&self, table: &Table, column: usize) -> Option<&Entry> {
        let entry =
            self.objects().get(self.stored_oid(Object::Class, &sequence_name(table, column))?)?;
        matches!(&entry.what, What::Sequence(_, Some((own, _))) if own.id() == table.id())
            .then_some(entry)
    }

    /// The query that stands for a sequence in FROM.
    pub(super) fn sequence_view(&self, schema: &str, name: &str) -> Option<String> {
        let oid = self.look_up(
            Object::Class,
            &Name { schema: Some(schema.to_owned()), own: name.to_owned() },
        )?;
        let What::Sequence(Sequence { start, .. }, _) = self.objects().get(oid)?.what else {
            return None;
        };
        Some(format!(
            "SELECT coalesce(value, {start}) AS last_value, 0::BIGINT AS log_cnt, value IS NOT NULL AS is_called \
             FROM (SELECT pg_sequence_last_value({oid}::regclass) AS value) AS own"
        ))
    }

    /// The highest value in a serial column. The counter may be behind it, such as after a restore.
    fn highest_stored(&self, sequence: i64, table: &Table, column: usize) -> Result<Option<i64>> {
        if let Some(known) = self.highest.lock().get(&sequence) {
            return Ok(*known);
        }
        let name =
            self.objects().get(table_oid(table)).map(|it| self.full_name(it)).unwrap_or_default();
        let query = format!(
            "SELECT max({})::BIGINT FROM {name}",
            show_name(&table.schema().columns[column].name)
        );
        let highest = self.wait(self.inventory.number(query))?;
        Ok(*self.highest.lock().entry(sequence).or_insert(highest))
    }

    pub(super) fn step(&self, oid: i64, step: Step) -> Result<Option<i64>> {
        let Some(Entry {
            name,
            what: What::Sequence(Sequence { start, increment, .. }, owner),
            ..
        }) = self.objects().get(oid)
        else {
            return Err(SqlState::WrongObjectType.error("it is not a sequence"));
        };
        let Some((table, index)) = owner else {
            let cause = format!(
                "the sequence {name:?} is not the DEFAULT of a column; a sequence can only count for one"
            );
            return if let Step::Last = step { Ok(None) } else { Err(Error::unsupported(cause)) };
        };
        let column = &table.schema().columns[*index];
        let count = |floor, resets, by| {
            self.wait(table.step_counter(column.id, CounterStep { floor, resets, by }))
        };
        let floor = || {
            Ok::<_, Error>(
                self.highest_stored(oid, table, *index)?
                    .unwrap_or(i64::MIN)
                    .max(start.saturating_sub(*increment)),
            )
        };
        let access = self.client.access(self.path.defined.clone());
        match step {
            Step::Next => access.require_some(table.name(), Privilege::Insert)?,
            Step::Set { .. } => {
                access.require_columns(table, Privilege::Update, [*index])?;
                access.require_unrestricted(table, "setval")?
            }
            // The last value is that of some row.
            Step::Last
                if access.is_restricted(table)
                    || !access.has_on(table, Privilege::Select, column) =>
            {
                return Ok(None);
            }
            Step::Last | Step::Own => {}
        }
        if self.only_reads && matches!(step, Step::Next | Step::Set { .. }) {
            return Err(SqlState::ReadOnlyTransaction
                .error("a read-only transaction cannot change a sequence"));
        }
        let value = match step {
            Step::Own => {
                return self
                    .client
                    .connection
                    .lock()
                    .serials
                    .by_column
                    .get(&(table.id(), column.id))
                    .map(|&it| Some(it))
                    .ok_or_else(not_used_yet);
            }
            Step::Last => {
                return Ok(
                    Some(count(i64::MIN, false, 0)?.max(floor()?)).filter(|last| last >= start)
                );
            }
            Step::Set { value, .. } if value > highest_of(&column.ty) => {
                return Err(SqlState::NumericValueOutOfRange
                    .error(format!("{value} is out of range for {}", column.ty)));
            }
            Step::Set { value, is_used: false } => {
                return count(value.saturating_sub(*increment), true, 0).map(|_| Some(value));
            }
            Step::Set { value, is_used: true } => count(value, true, 0)?,
            Step::Next => match count(floor()?, false, *increment)? {
                next if next > highest_of(&column.ty) || next == i64::MAX => {
                    return Err(SqlState::SequenceGeneratorLimitExceeded
                        .error(format!("{name:?} has used up the values of {}", column.ty)));
                }
                next => next,
            },
        };
        self.client.connection.lock().note_serial(table.id(), column.id, value);
        Ok(Some(value))
    }
}
