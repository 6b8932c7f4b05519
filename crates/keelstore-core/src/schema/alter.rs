//! Changes to a table's columns. Stored rows name columns by id, so none is rewritten.

use arrow::array::ArrayRef;

use super::{Column, ColumnDefault, Schema, TableDefinition};
use crate::gather::{Pick, gather};
use crate::{
    ColumnBuilder, ColumnId, ColumnType, Error, Result, SqlState, Value, WriteTime, plain, size,
};

/// The maximum size of a new column's default. Every stored row gets the value at once, and no row
/// can be refused for becoming too large.
const EARLIER_BYTES_MAX: usize = 1024;
/// The maximum number of elements in a new column's default. Rows share the bytes of a text value,
/// but each row has its own copy of an array's elements.
const EARLIER_ELEMENTS_MAX: usize = 16;

impl TableDefinition {
    pub fn id_of(&self, name: &str) -> Result<ColumnId> {
        let column = self.columns.iter().find(|column| column.name == name);
        column.map(|column| column.id).ok_or_else(|| Error::not_found("column", name))
    }

    /// Returns the highest id that any column has ever had.
    fn last_id(&self) -> ColumnId {
        self.columns.iter().map(|column| column.id).fold(self.dropped_id_max, Ord::max)
    }

    fn check_free(&self, name: &str) -> Result<()> {
        self.id_of(name).map_or(Ok(()), |_| Err(Error::already_exists("column", name)))
    }

    /// Adds a column under a new id. Existing rows get its default, evaluated at `now`.
    pub fn add_column(&mut self, mut column: Column, now: WriteTime) -> Result<()> {
        self.check_free(&column.name)?;
        let earlier = column.default_value(now);
        let array = ColumnBuilder::collect(&column.ty, [earlier.clone()]);
        if column.not_null && earlier == Value::Null && !column.is_generated() {
            return Err(Error::invalid(
                "a new NOT NULL column needs a DEFAULT, for the rows there are",
            ));
        } else if size::total([array.as_ref()].into_iter()) > EARLIER_BYTES_MAX {
            return Err(SqlState::ProgramLimitExceeded
                .error("a new column's DEFAULT is past the limit of 1 KiB"));
        } else if matches!(&earlier, Value::List(all) if all.len() > EARLIER_ELEMENTS_MAX) {
            return Err(SqlState::ProgramLimitExceeded.error(format!(
                "a new column's DEFAULT is past the limit of {EARLIER_ELEMENTS_MAX} elements"
            )));
        }
        (column.id, column.earlier) = (ColumnId(self.last_id().0 + 1), Some(earlier));
        self.columns.push(column);
        Ok(())
    }

    /// Says why the column's type and presence are fixed, if they are.
    fn role_of(&self, id: ColumnId) -> Option<&'static str> {
        let roles = [
            (self.key.contains(&id), "in the key"),
            (self.version == Some(id), "the version"),
            (self.partition_by.is_some_and(|by| by.column == id), "in partition_by"),
        ];
        roles.into_iter().find_map(|(has_it, role)| has_it.then_some(role))
    }

    pub fn drop_column(&mut self, name: &str) -> Result<()> {
        let id = self.id_of(name)?;
        if let Some(role) = self.role_of(id).or(self.sort_by.contains(&id).then_some("in sort_by"))
        {
            return Err(Error::invalid(format!("column {name:?} cannot be dropped: it is {role}")));
        }
        let view = self.views.iter().find(|view| view.inputs.iter().any(|it| it.1 == id));
        let policy = self.row_security.policies.iter().find(|it| it.reads(id));
        let reader = view
            .map(|it| ("materialized view", &it.name))
            .or(policy.map(|it| ("policy", &it.name)));
        if let Some((kind, reader)) = reader {
            let cause = format!("column {name:?} cannot be dropped: {kind} {reader:?} reads it");
            return Err(SqlState::DependentObjectsStillExist.error(cause));
        }
        self.columns.retain(|column| column.id != id);
        self.indexes.retain(|index| !index.reads(id));
        self.dropped_id_max = self.dropped_id_max.max(id);
        self.former_names.insert(name.to_owned(), id);
        Ok(())
    }

    pub fn rename_column(&mut self, name: &str, to: &str) -> Result<()> {
        let id = self.id_of(name)?;
        self.check_free(to)?;
        self.columns
            .iter_mut()
            .filter(|column| column.id == id)
            .for_each(|c| c.name = to.to_owned());
        self.former_names.insert(name.to_owned(), id);
        Ok(())
    }

    pub fn column_mut(&mut self, name: &str) -> Result<&mut Column> {
        let found = self.columns.iter_mut().find(|column| column.name == name);
        found.ok_or_else(|| Error::not_found("column", name))
    }

    /// Whether the column can get the type `to` while its stored cells stay as they are.
    pub fn can_widen(&self, column: &Column, to: &ColumnType) -> bool {
        match self.role_of(column.id) {
            Some(_) => column.ty.widens_in_a_key_to(to),
            None => column.ty.widens_to(to),
        }
    }

    /// Changes a column's type to one that it [can widen to](Self::can_widen).
    pub fn widen_column(&mut self, name: &str, to: ColumnType) -> Result<()> {
        let old = self.column_mut(name)?.clone();
        if !self.can_widen(&old, &to) {
            return Err(Error::unsupported(format!(
                "column {name:?} cannot widen from {} to {to}",
                old.ty
            )));
        }
        let column = self.column_mut(name)?;
        let default = match &mut column.default {
            Some(ColumnDefault::Constant(value)) => Some(value),
            _ => None,
        };
        for value in column.earlier.iter_mut().chain(default) {
            let cell = plain(&ColumnBuilder::collect(&column.ty, [value.clone()]), &to.arrow());
            *value = Value::at(&cell, 0).into_owned();
        }
        column.ty = to;
        Ok(())
    }

    /// Returns a definition for a new, writable table like this one, with no views and no history of
    /// alterations.
    pub fn afresh(&self) -> Self {
        let columns = self.columns.iter().map(|column| Column { earlier: None, ..column.clone() });
        let (views, materializes) = Default::default();
        Self {
            columns: columns.collect(),
            read_only: false,
            revision: 0,
            views,
            materializes,
            mirrored: None,
            ..self.clone()
        }
    }
}

impl Schema {
    /// Whether `later` could result from altering this schema, so that rows stored under this
    /// schema are valid under `later`.
    pub fn leads_to(&self, later: &Self) -> bool {
        let fixed = |s: &Self| {
            (s.key.clone(), s.version, s.upsert, s.late, s.nulls_not_distinct, s.partition_by)
        };
        let last = self.last_id();
        let follows = |column: &Column| match self.columns.iter().find(|old| old.id == column.id) {
            Some(old) => {
                self.can_widen(old, &column.ty)
                    && (old.merge, old.earlier.is_some())
                        == (column.merge, column.earlier.is_some())
            }
            None => column.id > last && column.earlier.is_some(),
        };
        fixed(self) == fixed(later) && later.columns.iter().all(follows)
    }

    /// Returns the column's cells for `rows` rows that were stored before the column was added.
    /// Returns `None` if the column has always existed.
    pub(crate) fn earlier(&self, index: usize, rows: usize) -> Option<ArrayRef> {
        let column = &self.columns[index];
        let (value, mut all) = (column.earlier.as_ref()?, self.earlier.lock().ok()?);
        if all.get(&index).is_none_or(|array| array.len() < rows) {
            let one =
                self.reduce_bit_width(index, ColumnBuilder::collect(&column.ty, [value.clone()]));
            let picks = vec![Pick::new(0, 0); rows.next_power_of_two()];
            all.insert(index, gather(one.data_type(), &[&one], &picks).ok()?);
        }
        Some(all[&index].slice(0, rows))
    }
}
