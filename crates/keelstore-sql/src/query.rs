//! Plans and runs the queries of one statement, which share one value of `now()`.

mod client_values;
mod column_names;
mod pushed;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DataFusionError, SchemaError};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::{self, LogicalPlan, Projection};
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::SQLOptions;
use datafusion::sql::parser::Statement as DataFusionStatement;
use datafusion::sql::sqlparser::ast::{self, Expr, Ident, SelectItem, SetExpr};
use futures::{StreamExt, TryStreamExt};
use keelstore_core::{Error, Micros, Result};

use crate::cluster::Cluster;
use crate::error::from_datafusion;
use crate::exact::mend_written;
use crate::names::Names;
use crate::parse::identifier;
use crate::{Rows, pg_catalog};
use column_names::ColumnNames;

/// Ends the name that a result shows, in an alias that had to be made unique. Statements cannot
/// hold this character.
const ALIAS_END: char = '\0';

pub(crate) struct Planner {
    pub names: Arc<Names>,
    state: SessionState,
}

impl Planner {
    pub fn new(names: Arc<Names>) -> Self {
        Self { state: names.state(), names }
    }

    pub fn now(&self) -> Micros {
        let started = self.state.execution_props().query_execution_start_time;
        Micros(started.map_or(0, |time| time.timestamp_micros()))
    }

    pub async fn plan(&self, mut statement: ast::Statement) -> Result<LogicalPlan> {
        client_values::fill_in(&mut statement, &self.names.client)?;
        mend_written(&mut statement, &self.state)?;
        let to_plan = |statement| {
            self.state.statement_to_plan(DataFusionStatement::Statement(Box::new(statement)))
        };
        let plan = match (to_plan(statement.clone()).await, &mut statement) {
            (Err(error), ast::Statement::Query(query)) if is_repeated_name(&error) => {
                make_names_unique(&mut query.body);
                to_plan(statement.clone()).await
            }
            (plan, _) => plan,
        };
        let plan = plan
            .map_err(|error| self.names.take_failure().unwrap_or_else(|| from_datafusion(error)))?;
        self.names.check_growth(&statement, &plan)?;
        // A query can hold more than a query: SELECT INTO, or INSERT inside WITH.
        let only_reads = SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false);
        only_reads
            .verify_plan(&plan)
            .map_err(|_| Error::invalid("a query cannot create or change anything"))?;
        pushed::check(&plan).map_err(from_datafusion)?;
        Ok(plan)
    }

    async fn plan_with_names(
        &self,
        mut statement: ast::Statement,
    ) -> Result<(LogicalPlan, ColumnNames)> {
        // First, as it gives some calls an alias.
        client_values::fill_in(&mut statement, &self.names.client)?;
        let names = ColumnNames::of(&statement);
        Ok((self.plan(statement).await?, names))
    }

    /// Other queries name a view's columns, so its plan must have the names that a result shows.
    pub async fn plan_view(&self, statement: ast::Statement) -> Result<LogicalPlan> {
        let (plan, names) = self.plan_with_names(statement).await?;
        let columns = plan.schema().columns();
        let (mut seen, mut exprs, mut is_renamed) = (HashSet::new(), Vec::new(), false);
        for (index, column) in columns.iter().enumerate() {
            let name = names.get(index, columns.len()).unwrap_or(column.name());
            if name.contains(ALIAS_END) || !seen.insert(name) {
                return Err(Error::invalid("each column of a view needs a name of its own"));
            }
            is_renamed |= name != column.name();
            exprs.push(logical_expr::Expr::Column(column.clone()).alias(name));
        }
        if !is_renamed {
            return Ok(plan);
        }
        Projection::try_new(exprs, Arc::new(plan))
            .map(LogicalPlan::Projection)
            .map_err(from_datafusion)
    }

    pub async fn execute(&self, plan: &LogicalPlan) -> Result<Rows> {
        let physical = self.state.create_physical_plan(plan).await.map_err(from_datafusion)?;
        let schema = shown(&physical.schema());
        let rows = |batches: SendableRecordBatchStream| Rows {
            schema,
            batches: batches.map_err(from_datafusion).boxed(),
        };
        let rows = match self.state.config().get_extension::<Cluster>() {
            None => execute_stream(physical, self.state.task_ctx()).map(rows),
            // The names hold the tables' pins.
            Some(cluster) => {
                cluster.execute(physical).await.map(|b| rows(b).holding(self.names.clone()))
            }
        };
        rows.map_err(from_datafusion)
    }

    pub async fn run(&self, mut statement: ast::Statement) -> Result<Rows> {
        if pg_catalog::is_asked(&statement, &self.names) {
            client_values::fill_in(&mut statement, &self.names.client)?;
            return pg_catalog::query(&self.names, &statement).await.map(Rows::of);
        }
        let (plan, names) = self.plan_with_names(statement).await?;
        let mut rows = self.execute(&plan).await?;
        rows.schema = renamed(&rows.schema, &names);
        Ok(rows)
    }

    /// The columns that running it would give. It reads no table.
    pub async fn describe(&self, statement: ast::Statement) -> Result<SchemaRef> {
        if pg_catalog::is_asked(&statement, &self.names) {
            return Ok(self.run(statement).await?.schema);
        }
        let ((plan, names), state) = (self.plan_with_names(statement).await?, &self.state);
        let analyzed = match plan {
            LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) => Ok(plan),
            _ => state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {}),
        };
        Ok(renamed(&shown(analyzed.map_err(from_datafusion)?.schema().as_arrow()), &names))
    }
}

fn shown(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| {
        let name = field.name().split(ALIAS_END).next().unwrap_or_default();
        field.as_ref().clone().with_name(name).with_nullable(true)
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

fn renamed(schema: &Schema, names: &ColumnNames) -> SchemaRef {
    let fields = schema.fields().iter().enumerate().map(|(index, field)| {
        let name = names.get(index, schema.fields().len()).unwrap_or(field.name().as_str());
        field.as_ref().clone().with_name(name)
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

fn is_repeated_name(error: &DataFusionError) -> bool {
    match error.find_root() {
        DataFusionError::Plan(message) => message.contains("require unique expression names"),
        DataFusionError::SchemaError(error, _) => matches!(
            **error,
            SchemaError::DuplicateQualifiedField { .. }
                | SchemaError::DuplicateUnqualifiedField { .. }
                | SchemaError::AmbiguousReference { .. }
        ),
        _ => false,
    }
}

/// PostgreSQL lets a result have two columns of one name; DataFusion does not.
fn make_names_unique(body: &mut SetExpr) {
    let select = match body {
        SetExpr::Select(select) => select,
        SetExpr::Query(query) => return make_names_unique(&mut query.body),
        SetExpr::SetOperation { left, right, .. } => {
            make_names_unique(left);
            return make_names_unique(right);
        }
        _ => return,
    };
    let is_wildcard =
        |item: &_| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..));
    let has_wildcard = select.projection.iter().any(is_wildcard);
    let mut seen = Vec::new();
    for (index, item) in select.projection.iter_mut().enumerate() {
        let (expr, name, may_clash) = match item {
            SelectItem::ExprWithAlias { expr, alias } => (expr, identifier(alias), false),
            SelectItem::UnnamedExpr(expr) => {
                // DataFusion's own names for two different expressions can be alike too.
                let (name, is_column) = (
                    name_of(expr),
                    matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_)),
                );
                (expr, name, has_wildcard || !is_column)
            }
            _ => continue,
        };
        if may_clash || seen.contains(&name) {
            let alias = Ident::with_quote('"', format!("{name}{ALIAS_END}{index}"));
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
        seen.push(name);
    }
}

/// A cast keeps the name of what it casts.
fn name_of(expr: &Expr) -> String {
    match expr {
        Expr::Identifier(name) => identifier(name),
        Expr::CompoundIdentifier(parts) => parts.last().map(identifier).unwrap_or_default(),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => name_of(expr),
        Expr::TypedString(typed) => typed.value.to_string(),
        Expr::Function(_) => expr.to_string().to_lowercase(),
        _ => expr.to_string(),
    }
}
