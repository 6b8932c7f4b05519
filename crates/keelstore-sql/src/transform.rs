//! Plans a source's SELECT, as expressions over one record's columns. `run` evaluates them.

mod run;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::catalog::empty::EmptyTable;
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider};
use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, SetExpr, visit_expressions};
use keelstore_core::limits::COLUMNS_MAX;
use keelstore_core::{Column, ColumnId, Error, Result, Schema};
use keelstore_engine::world::Transforms;
use keelstore_engine::{InputColumn, Origin, SourceDefinition};
use keelstore_formats::{Epoch, Inputs, Metadata, Transform};

use crate::error::from_datafusion;
use crate::exact::{casts_number_to_time, mend_written};
use crate::parse::{identifier, stored_query, template};
use crate::session;
use run::Compiled;

#[derive(Default)]
pub struct SqlTransforms(OnceLock<Result<Arc<SessionState>>>);

/// What a transform computes.
struct Exprs<E> {
    op: Option<E>,
    filter: Option<E>,
    /// For each column of the table.
    outputs: Vec<Option<E>>,
}

struct Planned {
    session: Arc<SessionState>,
    table: Arc<Schema>,
    inputs: Inputs,
    /// The inputs and the metadata, as the expressions name them.
    schema: DFSchemaRef,
    exprs: Exprs<Expr>,
    /// The unit of a number that it gives for a timestamp.
    epoch: Epoch,
}

fn one_at_a_time() -> Error {
    Error::invalid(
        "a transform works on one record at a time, so it is a SELECT with at most a WHERE: no FROM, \
         subquery, aggregate, window, DISTINCT, ORDER BY or LIMIT",
    )
}

#[async_trait]
impl Transforms for SqlTransforms {
    async fn compile(
        &self,
        source: &SourceDefinition,
        table: &Arc<Schema>,
    ) -> Result<Arc<dyn Transform>> {
        let session = self
            .0
            .get_or_init(|| session::bare().map(Arc::new).map_err(from_datafusion))
            .clone()?;
        let declared = source.transform.as_ref().expect("it has a transform");
        let mut query = stored_query(&declared.select)?;
        let mut inputs = inputs(&declared.columns, table)?;
        let mut fields: Vec<_> =
            inputs.columns.iter().map(|column| column.ty.field(&column.name)).collect();
        for (name, ty, which) in Metadata::ALL {
            if matches!(source.origin, Origin::Topic { .. }) && names(&query, name) {
                inputs.metadata.push(which);
                fields.push(ty.field(name));
            }
        }
        read_from_input(&session, &mut query)?;
        mend_written(&mut query, &session)?;
        let plan = plan(&session, arrow::datatypes::Schema::new(fields), *query).await.map_err(
            |error| {
                let advice = "with no columns declared, it reads those of the table";
                if declared.columns.is_empty() {
                    Error::invalid(format!("{error} ({advice})"))
                } else {
                    error
                }
            },
        )?;
        let LogicalPlan::Projection(projection) = plan else { return Err(one_at_a_time()) };
        let (schema, exprs) = (projection.input.schema().clone(), exprs(projection, table)?);
        let epoch = source.input.epoch.unwrap_or_default();
        let all = || exprs.outputs.iter().chain([&exprs.op, &exprs.filter]).flatten();
        if epoch != Epoch::Millis && all().any(|expr| casts_number_to_time(expr, &schema)) {
            return Err(Error::invalid(
                "a cast reads a number as milliseconds, whatever the option epoch says; leave the \
                 cast out, or declare the column as a timestamp",
            ));
        }
        Ok(Arc::new(Compiled::new(Planned {
            session,
            table: table.clone(),
            inputs,
            schema,
            exprs,
            epoch,
        })?))
    }
}

fn inputs(declared: &[InputColumn], table: &Schema) -> Result<Inputs> {
    let mut seen: BTreeSet<_> =
        Metadata::ALL.iter().map(|(name, ..)| *name).chain(["_op"]).collect();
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

fn read_from_input(session: &SessionState, statement: &mut ast::Statement) -> Result<()> {
    use ast::Expr::{Exists, Function, InSubquery, Subquery};
    let is_aggregate =
        |name: String| session.aggregate_functions().contains_key(&name.to_lowercase());
    let needs_more = visit_expressions(statement, |expr| match expr {
        Subquery(_) | InSubquery { .. } | Exists { .. } => ControlFlow::Break(()),
        Function(call) if is_aggregate(call.name.to_string()) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    if needs_more.is_break() {
        return Err(one_at_a_time());
    }
    let ast::Statement::Query(query) = statement else { return Err(one_at_a_time()) };
    match (&mut *query.body, *template("SELECT 1 FROM input").body) {
        (SetExpr::Select(select), SetExpr::Select(like)) if select.from.is_empty() => {
            select.from = like.from
        }
        _ => return Err(one_at_a_time()),
    }
    Ok(())
}

async fn plan(
    session: &SessionState,
    input: arrow::datatypes::Schema,
    query: ast::Statement,
) -> Result<LogicalPlan> {
    let planned = async {
        let tables = MemorySchemaProvider::new();
        tables.register_table("input".to_owned(), Arc::new(EmptyTable::new(Arc::new(input))))?;
        let state = session::for_statement(session, vec![("public", Arc::new(tables))]);
        let plan = state.statement_to_plan(Statement::Statement(Box::new(query))).await?;
        state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})
    };
    planned.await.map_err(from_datafusion)
}

fn exprs(projection: Projection, table: &Schema) -> Result<Exprs<Expr>> {
    let (filter, scan) = match &*projection.input {
        LogicalPlan::Filter(filter) => (Some(filter.predicate.clone()), &*filter.input),
        scan => (None, scan),
    };
    let is_query = |expr: &Expr| {
        Ok(matches!(
            expr,
            Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
                | Expr::SetComparison(_)
        ))
    };
    let has_query =
        projection.expr.iter().chain(&filter).any(|expr| expr.exists(is_query).unwrap_or(true));
    if has_query || !matches!(scan, LogicalPlan::TableScan(_)) {
        return Err(one_at_a_time());
    }
    let mut exprs = Exprs { op: None, filter, outputs: vec![None; table.columns.len()] };
    for (expr, field) in projection.expr.into_iter().zip(projection.schema.fields()) {
        let name = field.name().as_str();
        let place = match table.column_named(name) {
            Some(column) => &mut exprs.outputs[column],
            None if name == "_op" => &mut exprs.op,
            // `*` gives those too.
            None if Metadata::ALL.iter().any(|(reserved, ..)| *reserved == name) => continue,
            None => {
                return Err(Error::invalid(format!(
                    "the table has no column {name:?}; name each result with AS"
                )));
            }
        };
        if place.replace(expr.unalias_nested().data).is_some() {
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
