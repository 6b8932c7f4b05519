//! Plans a source's SELECT, as expressions over one record's columns. `run` evaluates them.

mod run;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::catalog::empty::EmptyTable;
use datafusion::common::DFSchemaRef;
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{self, GroupByExpr, SetExpr, visit_expressions};
use keelstore_catalog::{InputColumn, Origin, SourceDefinition};
use keelstore_core::limits::COLUMNS_MAX;
use keelstore_core::{Column, ColumnId, Error, Micros, RESERVED_NAMES, Result, Schema, SqlState};
use keelstore_engine::Transforms;
use keelstore_formats::{Epoch, Inputs, Metadata, Transform};

use super::bind::{self, Binder, one_at_a_time};
use crate::common::error::from_datafusion;
use crate::exec::{call_of, plan, setup};
use crate::parser::{identifier, stored_query};
use crate::postgres_semantics::functions::{Call, Context};
use crate::postgres_semantics::types::Category;
use run::Compiled;

#[derive(Default)]
pub struct SqlTransforms(OnceLock<Result<Arc<SessionState>>>);

impl SqlTransforms {
    pub(super) fn session(&self) -> Result<Arc<SessionState>> {
        self.0.get_or_init(|| setup::bare().map(Arc::new).map_err(from_datafusion)).clone()
    }
}

/// What a transform computes.
struct Exprs<E> {
    op: Option<E>,
    filter: Option<E>,
    /// The expression for each column of the table, if the transform produces that column.
    outputs: Vec<Option<E>>,
}

struct Planned {
    declared: Declared,
    reads_clock: bool,
    table: Arc<Schema>,
    inputs: Inputs,
    /// The input columns and the metadata columns, as the expressions name them.
    schema: DFSchemaRef,
    exprs: Exprs<Expr>,
    /// The unit of a number that the transform produces for a timestamp column.
    epoch: Epoch,
}

#[async_trait]
impl Transforms for SqlTransforms {
    async fn compile(
        &self,
        source: &SourceDefinition,
        table: &Arc<Schema>,
    ) -> Result<Arc<dyn Transform>> {
        let session = self.session()?;
        let declared = source.transform.as_ref().expect("it has a transform");
        let query = stored_query(&declared.select)?;
        let mut inputs = inputs(&declared.columns, table)?;
        let mut fields: Vec<_> =
            inputs.columns.iter().map(|column| column.ty.field(&column.name)).collect();
        for (name, ty, which) in Metadata::ALL {
            // Not all of these names are reserved, and a column that has one comes first.
            let is_hidden = inputs.columns.iter().any(|column| column.name == name);
            if matches!(source.origin, Origin::Topic { .. }) && names(&query, name) && !is_hidden {
                inputs.metadata.push(which);
                fields.push(ty.field(name));
            }
        }
        let input = Arc::new(EmptyTable::new(Arc::new(arrow::datatypes::Schema::new(fields))));
        let own = Declared {
            session,
            select: plain_select(*query)?,
            input,
            columns: inputs.columns.clone(),
            table: table.clone(),
        };
        let (exprs, schema, reads_clock) = own.bind(Micros(0)).map_err(|mut error| {
            if declared.columns.is_empty() && error.state() == SqlState::UndefinedColumn {
                error.message.push_str(" (with no columns declared, it reads those of the table)");
            }
            // The position is relative to the SELECT, not to the statement that contains it.
            error.position = None;
            error
        })?;
        let epoch = source.input.epoch.unwrap_or_default();
        let all = || exprs.outputs.iter().chain([&exprs.op, &exprs.filter]).flatten();
        if !matches!(epoch, Epoch::Unstated | Epoch::Millis) && all().any(casts_number_to_time) {
            return Err(Error::invalid(
                "a cast reads a number as milliseconds, whatever the option epoch says; leave the \
                 cast out, or declare the column as a timestamp",
            ));
        }
        Ok(Arc::new(Compiled::new(Planned {
            declared: own,
            reads_clock,
            table: table.clone(),
            inputs,
            schema,
            exprs,
            epoch,
        })?))
    }
}

fn inputs(declared: &[InputColumn], table: &Schema) -> Result<Inputs> {
    let mut seen: BTreeSet<_> = Metadata::ALL
        .iter()
        .map(|(name, ..)| *name)
        .filter(|name| RESERVED_NAMES.contains(name))
        .chain(["_op"])
        .collect();
    if let Some(column) = declared.iter().find(|column| !seen.insert(&column.name)) {
        return Err(Error::invalid(format!(
            "column {:?} is declared twice, or is reserved",
            column.name
        )));
    } else if declared.len() > COLUMNS_MAX {
        return Err(Error::invalid(format!("a source has at most {COLUMNS_MAX} columns")));
    }
    let column = |input: &InputColumn| Column::new(ColumnId(0), &input.name, input.ty.clone());
    Ok(Inputs {
        columns: if declared.is_empty() {
            table.columns.clone()
        } else {
            declared.iter().map(column).collect()
        },
        epochs: declared.iter().map(|column| column.epoch).collect(),
        key: Vec::new(),
        deciding: Vec::new(),
        metadata: Vec::new(),
    })
}

fn names(query: &ast::Statement, wanted: &str) -> bool {
    let found = visit_expressions(query, |expr| match expr {
        ast::Expr::Identifier(name) if identifier(name) == wanted => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

/// Returns the statement's SELECT, or an error if it has any clause other than WHERE.
fn plain_select(statement: ast::Statement) -> Result<Box<ast::Select>> {
    let ast::Statement::Query(query) = statement else { return Err(one_at_a_time()) };
    let has_more = query.with.is_some()
        || query.order_by.is_some()
        || query.limit_clause.is_some()
        || !query.locks.is_empty();
    let SetExpr::Select(select) = *query.body else { return Err(one_at_a_time()) };
    let is_grouped = select.group_by != GroupByExpr::Expressions(Vec::new(), Vec::new())
        || select.having.is_some();
    let needs_more =
        !select.from.is_empty() || select.distinct.is_some() || select.qualify.is_some();
    if has_more || is_grouped || needs_more { Err(one_at_a_time()) } else { Ok(select) }
}

/// A transform's SELECT, which is bound again for each batch of records if it reads the clock.
struct Declared {
    session: Arc<SessionState>,
    select: Box<ast::Select>,
    input: Arc<EmptyTable>,
    columns: Vec<Column>,
    table: Arc<Schema>,
}

impl Declared {
    /// Binds the SELECT. Returns its expressions, their input schema, and whether they depend on
    /// `now`.
    fn bind(&self, now: Micros) -> Result<(Exprs<Expr>, DFSchemaRef, bool)> {
        let mut binder =
            Binder::new(&self.session, None, Context { now: now.0, ..Context::default() });
        let column =
            |name: &str| self.table.column_named(name).map(|column| &self.table.columns[column].ty);
        let bound = binder.transform(&self.select, (self.input.clone(), &self.columns), column)?;
        let input = bound.input.clone();
        Ok((exprs(bound, &self.table)?, input, binder.reads_clock))
    }
}

fn casts_number_to_time(expr: &Expr) -> bool {
    let is_one = |call: &Call| {
        call.args.first().is_some_and(|from| from.category() == Category::Number)
            && call.result.category() == Category::Time
    };
    plan::contains(expr, |node| {
        call_of(node).is_some_and(|(call, _)| call.function.name.ends_with("cast") && is_one(call))
    })
}

fn exprs(bound: bind::Transform, table: &Schema) -> Result<Exprs<Expr>> {
    let mut exprs =
        Exprs { op: None, filter: bound.filter, outputs: vec![None; table.columns.len()] };
    for (name, expr) in bound.outputs {
        let name = name.as_str();
        let place = match table.column_named(name) {
            Some(column) => &mut exprs.outputs[column],
            None if name == "_op" => &mut exprs.op,
            // `*` also expands to the metadata columns, which are skipped.
            None if Metadata::ALL.iter().any(|(reserved, ..)| *reserved == name) => continue,
            None => {
                return Err(SqlState::UndefinedColumn
                    .error(format!("the table has no column {name:?}; name each result with AS")));
            }
        };
        if place.replace(expr).is_some() {
            return Err(Error::invalid(format!("column {name:?} is given twice")));
        }
    }
    let is_missing = |&column: &usize| table.identifies(column) && exprs.outputs[column].is_none();
    let needed =
        (0..table.columns.len()).filter(is_missing).map(|column| (column, &table.columns[column]));
    let is_optional = |index, column: &Column| {
        column.default.is_some()
            || table.nulls_not_distinct && table.version_column() != Some(index)
    };
    if let Some((_, column)) =
        needed.into_iter().find(|(index, column)| !is_optional(*index, column))
    {
        return Err(Error::invalid(format!(
            "the source must give column {:?}, as every event needs it",
            column.name
        )));
    }
    Ok(exprs)
}
