//! The columns that a source must add or widen, so that its table holds each value exactly.

use std::collections::BTreeMap;

use keelstore_core::{
    Column, ColumnType, Error, MICROS_PER_DAY, Result, Schema, TableDefinition, WriteTime,
};

use crate::Raw;
use crate::convert::{Digits, is_exact, is_json};

/// The most columns that sources add to one table.
const INFERRED_COLUMNS_MAX: usize = 256;

/// What some values ask of a new column.
#[derive(Clone, Debug)]
pub(super) struct Wanted {
    /// A type that holds them all exactly.
    exact: ColumnType,
    all_fit_double: bool,
    /// Whether any looks like a measurement, and not like an amount.
    has_float: bool,
}

impl Wanted {
    pub fn declared(mut exact: ColumnType) -> Self {
        // An array cannot be widened, so its elements get a type that rounds nothing.
        if let ColumnType::Array(element) = &mut exact {
            match **element {
                ColumnType::Real => **element = ColumnType::Double,
                ColumnType::Decimal { .. } => **element = ColumnType::Text,
                _ if element.is_integer() => **element = ColumnType::BigInt,
                _ => {}
            }
        }
        Self { exact, all_fit_double: false, has_float: false }
    }

    /// Returns `None` for NULL, which has no type.
    pub fn of(raw: &Raw) -> Option<Self> {
        Some(Self::declared(match raw {
            Raw::Null => return None,
            Raw::Number(text) | Raw::SqlNumber(text) => {
                let (digits, all_fit_double) =
                    (Digits::of(text), is_exact(text, &ColumnType::Double));
                let inexact = if all_fit_double { ColumnType::Double } else { ColumnType::Text };
                let exact = digits.exact_type().unwrap_or(inexact);
                return Some(Self { exact, all_fit_double, has_float: digits.is_measurement() });
            }
            Raw::Boolean(_) => ColumnType::Boolean,
            Raw::Text(_) => ColumnType::Text,
            Raw::Bytes(_) => ColumnType::Bytea,
            Raw::Json(_) | Raw::List(_) => ColumnType::Json,
            Raw::Time(micros) if micros % i128::from(MICROS_PER_DAY) == 0 => ColumnType::Date,
            Raw::Time(_) => ColumnType::Timestamp,
        }))
    }

    fn join(&mut self, other: Self) {
        self.exact = self.exact.widened_for(&other.exact).unwrap_or(ColumnType::Text);
        self.all_fit_double &= other.all_fit_double;
        self.has_float |= other.has_float;
    }

    fn ty(&self) -> ColumnType {
        if self.has_float && self.all_fit_double { ColumnType::Double } else { self.exact.clone() }
    }
}

/// The type that a column of type `ty` must be widened to for this value. It is `None` if the value
/// fits as it is, or if no widening would help.
pub(super) fn wider_for(raw: &Raw, ty: &ColumnType) -> Option<ColumnType> {
    let own = match (raw, ty) {
        (_, ColumnType::Text) | (Raw::Boolean(_) | Raw::Number(_), ColumnType::Json) => {
            return None;
        }
        (Raw::Text(text), ColumnType::Json) if is_json(text) => return None,
        (Raw::Number(text), _) if ty.is_number() && is_exact(text, ty) => return None,
        (Raw::Number(text), ColumnType::Real) if is_exact(text, &ColumnType::Double) => {
            ColumnType::Double
        }
        (Raw::Number(_), ColumnType::Real | ColumnType::Double) => ColumnType::Text,
        _ => Wanted::of(raw)?.exact,
    };
    ty.widened_for(&own).filter(|wide| wide != ty)
}

/// What one record needs.
pub(super) enum Need {
    /// A column for the new field with this number.
    Column(usize, Wanted),
    /// A wider type for the column with this index.
    Wider(usize, ColumnType),
}

/// If there are any changes, the decoded events lack values. They must be dropped, and decoded
/// again for the changed table.
#[derive(Debug, Default)]
pub struct Changes {
    added: BTreeMap<usize, (String, Wanted)>,
    widened: BTreeMap<usize, ColumnType>,
}

impl Changes {
    pub(super) fn add(&mut self, need: Need, new_names: &[String]) {
        match need {
            Need::Column(field, wanted) => match self.added.get_mut(&field) {
                Some((_, known)) => known.join(wanted),
                None => drop(self.added.insert(field, (new_names[field].clone(), wanted))),
            },
            Need::Wider(column, ty) => {
                let known = self.widened.entry(column).or_insert(ty.clone());
                *known = known.widened_for(&ty).unwrap_or(ty);
            }
        }
    }

    /// Returns the changed definition, or `None` if the table can stay as it is.
    pub fn apply_to(&self, table: &Schema) -> Result<Option<TableDefinition>> {
        if self.added.is_empty() && self.widened.is_empty() {
            return Ok(None);
        }
        let room = INFERRED_COLUMNS_MAX
            .saturating_sub(table.columns.iter().filter(|it| it.is_inferred).count());
        if let Some((name, _)) = self.added.values().nth(room) {
            return Err(Error::invalid(format!(
                "field {name:?} matches no column, and sources add at most {INFERRED_COLUMNS_MAX} columns \
                 to a table. Add the columns that you need, and set unknown_fields = 'ignore'"
            )));
        }
        let mut definition = TableDefinition::clone(table);
        for (column, ty) in &self.widened {
            definition.widen_column(&table.columns[*column].name, ty.clone())?;
        }
        for (name, wanted) in self.added.values() {
            let column =
                Column { is_inferred: true, ..Column::new(Default::default(), name, wanted.ty()) };
            definition.add_column(column, WriteTime::default())?;
        }
        Ok(Some(definition))
    }
}
