//! Resolves the names in an expression.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{Ident, TableAlias};
use datafusion::sql::sqlparser::tokenizer::Span;
use keelstore_core::{Error, Result, SqlState};

use super::hint::with_hint;
use super::window::NamedWindow;
use super::{Binder, Output, SortTerm, Typed};
use crate::exec::plan;
use crate::parser::{DATABASE, identifier};

/// An item of FROM that has a name.
#[derive(Clone, Default)]
pub(super) struct Range {
    pub name: String,
    /// The table's schema. It is set only for a table with no alias.
    pub schema: Option<String>,
    pub columns: Vec<Output>,
    /// The table's own column names, if an alias renames them. A whole-row value keeps these as its
    /// field names.
    pub field_names: Vec<String>,
    /// The columns of the table's primary key.
    pub key: Vec<Column>,
    /// A column that is NULL only where an outer join has found no matching row of this item.
    pub never_null: Option<Column>,
    pub is_outer_joined: bool,
    /// Whether the item is a function that returns a single column. The item's name then refers to
    /// that column's value.
    pub is_scalar: bool,
}

/// The names that an item of FROM, or a join of items, brings into scope. Each refers to a column
/// of a plan.
#[derive(Clone, Default)]
pub(super) struct Scope {
    pub ranges: Vec<Range>,
    /// The columns that can be named without a qualifier, in the order in which `*` lists them.
    pub columns: Vec<Output>,
}

/// The clause that is being bound.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub name: &'static str,
    pub takes_aggregates: bool,
    pub takes_windows: bool,
    pub takes_sets: bool,
}

impl Place {
    pub const SELECT: Self =
        Self { name: "SELECT", takes_aggregates: true, takes_windows: true, takes_sets: true };

    pub const fn plain(name: &'static str) -> Self {
        Self { name, takes_aggregates: false, takes_windows: false, takes_sets: false }
    }
}

/// A SELECT that is being bound.
pub(super) struct Frame {
    pub scopes: Vec<Scope>,
    pub place: Place,
    /// The number of references to this frame's columns. An aggregate belongs to the innermost
    /// frame that it reads.
    pub reads: u64,
    /// The select list. Later clauses can refer to its outputs by a name that matches nothing else.
    pub aliases: Vec<Output>,
    /// The row order of the FROM clause.
    pub order: Vec<SortTerm>,
    pub aggregates: Vec<(Expr, Column)>,
    /// The calls of `grouping`.
    pub groupings: Vec<(Vec<Expr>, Column)>,
    pub windows: HashMap<String, NamedWindow>,
    /// The placeholder columns of window functions and set-returning functions, so that each is
    /// computed once.
    pub computed: HashMap<(Expr, DataType), Column>,
    /// Where each column is first named outside an aggregate, for the error if it is not grouped.
    pub mentions: HashMap<Column, Span>,
}

impl Scope {
    pub fn of(range: Range) -> Self {
        Self {
            columns: range.columns.clone(),
            ranges: Vec::from_iter(Some(range).filter(|range| !range.name.is_empty())),
        }
    }

    pub fn check_apart_from(&self, other: &Self) -> Result<()> {
        let clash = |a: &Range, b: &Range| {
            a.name == b.name && a.schema.as_ref().zip(b.schema.as_ref()).is_none_or(|(a, b)| a == b)
        };
        match self.ranges.iter().find(|own| other.ranges.iter().any(|range| clash(own, range))) {
            Some(range) => Err(SqlState::DuplicateAlias
                .error(format!("table name {:?} is given twice; give one an alias", range.name))),
            None => Ok(()),
        }
    }
}

impl Range {
    pub fn aliased(mut self, alias: Option<&TableAlias>) -> Result<Self> {
        if let Some(alias) = alias {
            if self.schema.is_some() && !alias.columns.is_empty() {
                self.field_names = self.columns.iter().map(|column| column.name.clone()).collect();
            }
            (self.name, self.schema) = (identifier(&alias.name), None);
            rename(&mut self.columns, alias)?;
        }
        Ok(self)
    }
}

/// Gives the first columns the names that an alias lists.
pub(super) fn rename(columns: &mut [Output], alias: &TableAlias) -> Result<()> {
    if alias.columns.len() > columns.len() {
        let (name, has, named) = (identifier(&alias.name), columns.len(), alias.columns.len());
        return Err(SqlState::InvalidColumnReference
            .error(format!("{name:?} has {has} columns, and {named} are named")));
    } else if alias.columns.iter().any(|column| column.data_type.is_some()) {
        return Err(SqlState::SyntaxError
            .error("only a function that returns records takes types for its columns"));
    }
    for (column, given) in columns.iter_mut().zip(&alias.columns) {
        *column = Output::new(identifier(&given.name), column.value.clone());
    }
    Ok(())
}

fn ambiguous(name: &str) -> Error {
    SqlState::AmbiguousColumn.error(format!("column reference {name:?} is ambiguous"))
}

/// Finds the one column that has this name, or failing that this label.
pub(super) fn find<'a>(
    columns: impl Iterator<Item = &'a Output> + Clone,
    name: &str,
) -> Result<Option<&'a Output>> {
    let mut found: Vec<_> = columns.clone().filter(|column| column.name == name).collect();
    // `SELECT count(*), 1 AS count` shows only one column by this name.
    if found.len() != 1 && columns.clone().any(|column| column.label == name) {
        found = columns.filter(|column| column.label == name).collect();
    }
    if found.len() > 1 { Err(ambiguous(name)) } else { Ok(found.pop()) }
}

fn no_column<'a>(written: &str, name: &str, known: impl Iterator<Item = &'a Output>) -> Error {
    let error = SqlState::UndefinedColumn.error(format!("column {written:?} does not exist"));
    with_hint(error, name, known.map(|column| column.label.as_str()))
}

impl Binder<'_> {
    pub(super) fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("an expression is bound in a frame")
    }

    pub(super) fn in_frame<T>(
        &mut self,
        place: Place,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.frames.push(Frame {
            scopes: Vec::new(),
            place,
            reads: 0,
            aliases: Vec::new(),
            order: Vec::new(),
            aggregates: Vec::new(),
            groupings: Vec::new(),
            windows: HashMap::new(),
            computed: HashMap::new(),
            mentions: HashMap::new(),
        });
        let bound = bind(self);
        self.frames.pop();
        bound
    }

    pub(super) fn in_place<T>(
        &mut self,
        place: Place,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outer = std::mem::replace(&mut self.frame().place, place);
        let bound = bind(self);
        self.frame().place = outer;
        bound
    }

    /// Calls `bind` with `scopes` visible instead of the current frame's own.
    pub(super) fn seeing<T>(
        &mut self,
        scopes: &mut Vec<Scope>,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        std::mem::swap(&mut self.frame().scopes, scopes);
        let bound = bind(self);
        std::mem::swap(&mut self.frame().scopes, scopes);
        bound
    }

    fn read(&mut self, level: usize, value: Typed) -> Result<Typed> {
        self.check_readable(&value)?;
        self.frames[level].reads += 1;
        if let Some(column) = value.expr.try_as_col() {
            self.column_types.entry(column.clone()).or_insert_with(|| value.ty.arrow());
            self.survey.iter_mut().for_each(|survey| _ = survey.read.insert(column.clone()));
        }
        Ok(value)
    }

    /// Finds a column in the FROM clause of the frame at `level`.
    pub(super) fn input_named(&self, level: usize, name: &str) -> Result<Option<&Output>> {
        find(self.frames[level].scopes.iter().flat_map(|scope| &scope.columns), name)
    }

    /// Finds the FROM item that `path` names, and the level of the frame that has it.
    fn range_named(&self, path: &[String]) -> Result<Option<(usize, &Range)>> {
        let (schema, name) = match path {
            [name] => (None, name),
            [schema, name] => (Some(schema), name),
            [database, schema, name] if database == DATABASE => (Some(schema), name),
            _ => return Ok(None),
        };
        let is_it = |range: &&Range| {
            range.name == *name && schema.is_none_or(|schema| range.schema.as_ref() == Some(schema))
        };
        for (level, frame) in self.frames.iter().enumerate().rev() {
            match frame
                .scopes
                .iter()
                .flat_map(|scope| &scope.ranges)
                .filter(is_it)
                .collect::<Vec<_>>()[..]
            {
                [] => {}
                [range] => return Ok(Some((level, range))),
                _ => {
                    return Err(SqlState::AmbiguousColumn
                        .error(format!("table reference {name:?} is ambiguous")));
                }
            }
        }
        Ok(None)
    }

    fn no_range(&self, path: &[String]) -> Error {
        let name = path.join(".");
        let ranges =
            self.frames.iter().flat_map(|frame| &frame.scopes).flat_map(|scope| &scope.ranges);
        let error = SqlState::UndefinedTable
            .error(format!("table {name:?} is not in FROM, or cannot be named from here"));
        with_hint(error, &name, ranges.map(|range| range.name.as_str()))
    }

    /// Expands `*` or `table.*` to its columns.
    pub(super) fn all_columns(&mut self, path: &[Ident]) -> Result<Vec<Output>> {
        let path: Vec<_> = path.iter().map(identifier).collect();
        let (level, columns) = match self.range_named(&path)? {
            Some((level, range)) => (level, range.columns.clone()),
            None if !path.is_empty() => return Err(self.no_range(&path)),
            None if self.frames.last().is_none_or(|frame| frame.scopes.is_empty()) => {
                return Err(SqlState::SyntaxError.error("SELECT * needs a FROM"));
            }
            None => (
                self.frames.len() - 1,
                self.frame().scopes.iter().flat_map(|scope| scope.columns.clone()).collect(),
            ),
        };
        self.spend(columns.len() as u64)?;
        columns
            .into_iter()
            .map(|column| Ok(Output { value: self.read(level, column.value)?, ..column }))
            .collect()
    }

    /// Binds a table's whole row as one value.
    pub(super) fn whole_row(&mut self, path: &[Ident]) -> Result<Typed> {
        let mut columns = self.all_columns(path)?;
        let Some((level, range)) = self
            .range_named(&path.iter().map(identifier).collect::<Vec<_>>())?
            .map(|(level, range)| (level, range.clone()))
        else {
            return Err(
                SqlState::SyntaxError.error("* stands only in a select list, or in count(*)")
            );
        };
        if range.is_scalar {
            return Ok(columns.remove(0).value);
        }
        let is_it = |column: &&Output| column.value.expr.try_as_col() == range.never_null.as_ref();
        let marker = range.never_null.clone().filter(|_| range.is_outer_joined).map(|marker| {
            range
                .columns
                .iter()
                .find(is_it)
                .map_or_else(|| Typed::boolean(Expr::Column(marker)), |column| column.value.clone())
        });
        columns.iter_mut().zip(range.field_names).for_each(|(column, name)| column.name = name);
        let row =
            self.record(columns.into_iter().map(|column| (column.name, column.value)).collect())?;
        let Some(marker) = marker.map(|marker| self.read(level, marker)).transpose()? else {
            return Ok(row);
        };
        Ok(Typed::new(plan::case(vec![(marker.expr.is_not_null(), row.expr)], None), row.ty))
    }

    /// Notes which FROM item has a column that a new policy names in a subquery.
    fn note_range(&mut self, ident: &Ident, level: usize, value: &Typed) {
        let is_own_text = self.open_views.is_empty() && self.open_policies.is_empty();
        if let Some(noted) =
            self.column_ranges.as_mut().filter(|_| is_own_text && self.frames.len() > 1)
        {
            let mut ranges = self.frames[level].scopes.iter().flat_map(|scope| &scope.ranges);
            let range = ranges.find(|it| it.columns.iter().any(|own| own.value.expr == value.expr));
            noted.extend(
                range
                    .filter(|it| !it.name.is_empty())
                    .map(|it| (ident.span.start, it.name.clone())),
            );
        }
    }

    fn unqualified(&mut self, ident: &Ident) -> Result<Typed> {
        let name = identifier(ident);
        let is_range =
            self.range_named(std::slice::from_ref(&name)).is_ok_and(|found| found.is_some());
        for level in (0..self.frames.len()).rev() {
            if let Some(value) = self
                .input_named(level, &name)?
                .filter(|column| column.name == name || !is_range)
                .map(|column| column.value.clone())
            {
                self.note_range(ident, level, &value);
                return self.read(level, value);
            }
        }
        if is_range {
            return self.whole_row(std::slice::from_ref(ident));
        } else if let Some(value) =
            find(self.frame().aliases.iter(), &name)?.map(|alias| alias.value.clone())
        {
            return self.again(&value);
        } else if ident.quote_style.is_none()
            && matches!(name.as_str(), "current_schema" | "current_role")
        {
            return self.call(&name, Vec::new());
        }
        let scopes = self.frames.iter().flat_map(|frame| &frame.scopes);
        Err(no_column(&name, &name, scopes.flat_map(|scope| &scope.columns)))
    }

    pub(super) fn column(&mut self, parts: &[Ident]) -> Result<Typed> {
        let (value, frame) = (self.look_up_column(parts)?, self.frame());
        if let Some(column) = value.expr.try_as_col().filter(|_| frame.place.takes_aggregates) {
            frame.mentions.entry(column.clone()).or_insert(parts[0].span);
        }
        Ok(value)
    }

    fn look_up_column(&mut self, parts: &[Ident]) -> Result<Typed> {
        let [first, rest @ ..] = parts else { return Err(Error::bug("a name has no part")) };
        let path: Vec<_> = parts.iter().map(identifier).collect();
        let Some((name, table)) = path.split_last().filter(|_| !rest.is_empty()) else {
            return self.unqualified(first);
        };
        match self.range_named(table)? {
            Some((level, range)) => match find(range.columns.iter(), name)? {
                Some(column) => self.read(level, column.value.clone()),
                None => Err(no_column(&path.join("."), name, range.columns.iter())),
            },
            // No table has this name, so try it as a field of a column that has a row type.
            None => match self.column(&parts[..table.len()]) {
                Ok(row) if !row.ty.fields().is_empty() => self.field_named(row, name),
                _ => Err(self.no_range(table)),
            },
        }
    }
}
