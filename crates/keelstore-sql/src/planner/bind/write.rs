//! Binds the queries that feed a write, and the RETURNING that follows one.

use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::catalog::TableProvider;
use datafusion::catalog::empty::EmptyTable;
use datafusion::common::DFSchemaRef;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{self, Query, SelectItem, TableAlias};
use keelstore_core::{Column, ColumnId, ColumnType, Error, Result, Schema, SqlState};
use keelstore_engine::Table;

use super::from::Source;
use super::scope::{Place, Range};
use super::{Binder, Output, Plan, Relation, SortTerm, Test, Typed};
use crate::common::presentation::Presentation;
use crate::exec::plan;
use crate::postgres_semantics::types::{Coercion, Type};

/// A table that a statement writes to.
#[derive(Clone)]
pub(crate) struct Target {
    /// The table's schema and its name there.
    pub name: (String, String),
    pub table: Arc<Table>,
    /// What a row must pass to be among those that the statement sees.
    pub tests: Vec<Test>,
    /// The rows may have one more column than the table. No expression can name that one.
    pub rows: Arc<dyn TableProvider>,
}

impl Binder<'_> {
    /// Binds the scan of a target. Also returns its additional column.
    pub(super) fn target(
        &mut self,
        target: Target,
        alias: Option<&TableAlias>,
    ) -> Result<(Source, Option<Typed>)> {
        let Target { name: (schema, name), table, tests, rows } = target;
        let columns = &table.schema().columns;
        let mut relation = self.scanned(rows, &name, columns)?;
        let hidden = relation.outputs.drain(columns.len()..).next().map(|output| output.value);
        self.materialize_columns(&mut relation)?;
        if !tests.is_empty() {
            self.restrict(&mut relation, (&table, columns), &tests)?;
        }
        self.deny_columns(&relation.outputs, (&table, columns));
        Ok((
            Source::of(relation, Range { name, schema: Some(schema), ..Range::default() }, alias)?,
            hidden,
        ))
    }

    pub fn type_named(&self, name: &ast::DataType) -> Result<Type> {
        Ok(super::type_name::TypeName::of(name, self.path.as_ref())?.ty)
    }

    pub(super) fn for_columns(
        &mut self,
        mut relation: Relation,
        columns: &[&ColumnType],
    ) -> Result<Plan> {
        let mut cells = Vec::new();
        for (output, column) in std::mem::take(&mut relation.outputs).into_iter().zip(columns) {
            let value = self.assigned(output.value, column)?;
            cells.push((value.expr, Field::new(output.label, value.ty.arrow(), true)));
        }
        Self::plan_of(&relation, cells)
    }

    /// Plans the rows of INSERT … SELECT. `columns` returns the target columns' types for a given
    /// number of values.
    pub fn inserted<'c>(
        &mut self,
        query: &Query,
        columns: impl FnOnce(usize) -> Result<Vec<&'c ColumnType>>,
    ) -> Result<Plan> {
        let relation = self.query(query)?;
        let columns = columns(relation.outputs.len())?;
        self.for_columns(relation, &columns)
    }

    /// Plans the rows of CREATE TABLE … AS, and returns the new table's columns.
    pub fn table_of(&mut self, query: &Query) -> Result<(Vec<Column>, Plan)> {
        self.query(query).and_then(|relation| self.table_with(relation))
    }

    pub(super) fn table_with(&mut self, relation: Relation) -> Result<(Vec<Column>, Plan)> {
        let columns = (1..)
            .zip(&relation.outputs)
            .map(|(id, output)| output.value.column(ColumnId(id), &output.name));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let plan = self
            .for_columns(relation, &columns.iter().map(|column| &column.ty).collect::<Vec<_>>())?;
        Ok((columns, plan))
    }

    /// Plans one row of `values`.
    pub fn cells(&mut self, values: &[(&ast::Expr, &ColumnType)]) -> Result<Plan> {
        let relation = self.in_frame(Place::plain("VALUES"), |this| {
            let (mut plan, mut outputs) = (plan::one_row(), Vec::new());
            for value in this.exprs(values.iter().map(|(value, _)| *value))? {
                outputs.push(Output::new(
                    "",
                    value.with_expr(this.attach(&mut plan, value.expr.clone())?),
                ));
            }
            Ok(Relation { plan, outputs, order: Vec::new() })
        })?;
        self.for_columns(relation, &values.iter().map(|(_, column)| *column).collect::<Vec<_>>())
    }

    /// Binds the items of RETURNING in the current frame, and adds what they need to the relation.
    pub(super) fn returned(
        &mut self,
        relation: &mut Relation,
        items: &[SelectItem],
        presentation: Presentation,
    ) -> Result<Vec<(Expr, Field)>> {
        let mut columns = Vec::new();
        for mut output in
            self.in_place(Place::plain("RETURNING"), |this| this.select_list(items))?.outputs
        {
            output.value.expr = self.attach(&mut relation.plan, output.value.expr)?;
            columns.push(self.present(output, presentation)?);
        }
        Ok(columns)
    }

    /// Plans the RETURNING of an INSERT. The additional column of the rows gives their order.
    pub fn returning(
        &mut self,
        written: Target,
        alias: Option<&TableAlias>,
        items: &[SelectItem],
        presentation: Presentation,
    ) -> Result<Plan> {
        self.in_frame(Place::plain("RETURNING"), |this| {
            let (Source { plan, scope, .. }, number) = this.target(written, alias)?;
            this.frame().scopes.push(scope);
            let order = number.into_iter().map(SortTerm::ascending).collect();
            let mut relation = Relation { plan, outputs: Vec::new(), order };
            let columns = this.returned(&mut relation, items, presentation)?;
            Self::plan_of(&relation, columns)
        })
    }

    /// Binds an expression over a batch of stored cells. The binder must have no tables.
    fn over_stored_rows(
        &mut self,
        (name, columns): (&str, &[Column]),
        expr: &ast::Expr,
        place: &'static str,
    ) -> Result<(Typed, DFSchemaRef)> {
        let fields = columns.iter().map(|column| Field::new(&column.name, column.ty.arrow(), true));
        let rows = Arc::new(EmptyTable::new(Arc::new(arrow::datatypes::Schema::new(
            fields.collect::<Vec<_>>(),
        ))));
        let bound = self.in_frame(Place::plain(place), |this| {
            let relation = this.scanned(rows, name, columns)?;
            let source =
                Source::of(relation, Range { name: name.to_owned(), ..Range::default() }, None)?;
            this.frame().scopes.push(source.scope);
            Ok((this.expr(expr)?, source.plan.schema().clone()))
        });
        bound.map_err(|error| match error.message == super::one_at_a_time().message {
            true => Error::unsupported(format!("a subquery is not supported in {place}")),
            false => error,
        })
    }

    /// Binds what a comparison of an expression compares, which is what an index keeps.
    pub fn index_key(
        &mut self,
        inputs: &[Column],
        expr: &ast::Expr,
    ) -> Result<(Expr, DFSchemaRef)> {
        let (value, input) = self.over_stored_rows(("indexed", inputs), expr, "an index")?;
        let value = self.resolved(value)?;
        let key = self.key(value);
        if key.ty != Type::Time
            && key.ty.column_type().is_none_or(|ty| ty.arrow() != key.ty.arrow())
        {
            return super::unsupported(format!("an index on a value of type {}", key.ty));
        }
        Ok((key.expr, input))
    }

    /// Binds the new values of a column whose type changes, as an expression over a batch of the
    /// table's stored rows. The binder must have no tables.
    pub fn conversion(
        &mut self,
        (name, table): (&str, &Schema),
        using: &ast::Expr,
        to: &Column,
    ) -> Result<(Expr, DFSchemaRef)> {
        let (value, input) = self.over_stored_rows((name, &table.columns), using, "USING")?;
        let ty = Type::of_column(to);
        if value.ty.coercion_to(&ty).is_none_or(|needed| needed == Coercion::Explicit) {
            let cause = format!(
                "column {:?} cannot go from {} to {ty} by itself; add USING with a cast",
                to.name, value.ty
            );
            return Err(SqlState::DatatypeMismatch.error(cause));
        }
        let value = self.cast(value, &ty)?;
        Ok((self.assigned(value, &to.ty)?.expr, input))
    }
}
