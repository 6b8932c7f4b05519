//! Mends what DataFusion's defaults get wrong for a database that must be exact.
//!
//! Before DataFusion plans, `written` and `sizes` deal with the words that it would pass over.
//!
//! Before DataFusion settles the types of expressions:
//!
//! - `operands` and `relations` decide where two types meet and it would choose the lossy one.
//!
//! After that, and before it folds constants:
//!
//! - `arithmetic` and `aggregate` fail where integers and decimals would wrap around;
//! - `time` keeps timestamps in microseconds, since nanoseconds end in 2262;
//! - `casts` gives casts the rules of input.
//!
//! `functions` and `guarded` replace the few functions that need it.

mod aggregate;
mod arithmetic;
mod casts;
mod functions;
mod guarded;
mod kernel;
mod operands;
mod relations;
mod sizes;
mod time;
mod written;

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan, ScalarUDF, Union};
use datafusion::optimizer::{Analyzer, AnalyzerRule};

pub(crate) use aggregate::{PARTIAL_SUM, total};
pub(crate) use casts::casts_number_to_time;
pub(crate) use operands::is_comparison;
pub(crate) use written::mend_written;

pub(crate) fn build(mut builder: SessionStateBuilder) -> Result<SessionState> {
    builder.expr_planners().get_or_insert_default().insert(0, Arc::new(operands::Operators));
    for (name, function) in builder.table_functions().iter_mut().flatten() {
        *function = functions::series(name, function);
    }
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(Pass::Before));
    rules.push(Arc::new(Pass::After));
    let mut state =
        builder.with_type_planner(Arc::new(casts::Types)).with_analyzer_rules(rules).build();
    datafusion_functions_json::register_all(&mut state)?;
    functions::register(&mut state)?;
    guarded::register(&mut state)?;
    for name in ["sum", "avg"] {
        state.register_udaf(aggregate::checked(state.udaf(name)?))?;
    }
    Ok(state)
}

/// The functions that the mends insert, for a node that reads them by name in another's plan. Each
/// takes the type of its result from the call.
pub(crate) fn inserted_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    let kernels = casts::kernels().chain([time::nanoseconds_kernel()]);
    arithmetic::functions().chain(kernels).map(Arc::new).chain([guarded::join(DataType::Null)])
}

#[derive(Debug)]
enum Pass {
    Before,
    After,
}

impl Pass {
    fn mend(&self, expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
        match self {
            Self::Before => operands::mend(expr, schema),
            Self::After => time::mend(expr, schema)?
                .transform_data(|expr| casts::mend(expr, schema))?
                .transform_data(|expr| arithmetic::mend(expr, schema))?
                .transform_data(|expr| guarded::mend(expr, schema)),
        }
    }

    fn with_new_schema(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        match (self, plan) {
            // These two would keep the schema that they have.
            (Self::After, LogicalPlan::Union(union)) => {
                Union::try_new_with_loose_types(union.inputs).map(LogicalPlan::Union)
            }
            (Self::After, LogicalPlan::Values(values)) => {
                time::mend_values(values).map(LogicalPlan::Values)
            }
            (_, plan) => plan.recompute_schema(),
        }
    }
}

impl AnalyzerRule for Pass {
    fn name(&self) -> &str {
        "exact"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        // Once a node has changed, the columns of those above it may have other types.
        let mut changed = false;
        // The two terms of a recursive query must keep the types that they have.
        let is_recursive = plan.apply_with_subqueries(|node| {
            Ok(match node {
                LogicalPlan::RecursiveQuery(_) => TreeNodeRecursion::Stop,
                _ => TreeNodeRecursion::Continue,
            })
        })? == TreeNodeRecursion::Stop;
        let mend_node = |plan: LogicalPlan| {
            let schema = input_schema(&plan)?;
            let names = NamePreserver::new(&plan);
            let mend_named = |expr: Expr| {
                let name = names.save(&expr);
                let mended = expr.transform_up(|expr| self.mend(expr, &schema))?;
                Ok(mended.update_data(|expr| name.restore(expr)))
            };
            let mut mended = plan.map_expressions(|expr| match expr {
                // It has no name of its own: each of its expressions is a column.
                Expr::GroupingSet(_) => expr.map_children(mend_named),
                _ => mend_named(expr),
            })?;
            if let Self::Before = self {
                mended = mended.transform_data(|plan| relations::mend(plan, &schema))?;
                if !is_recursive {
                    mended =
                        mended.transform_data(|plan| guarded::share_constants(plan, &schema))?;
                }
            }
            changed |= mended.transformed;
            if changed { mended.map_data(|plan| self.with_new_schema(plan)) } else { Ok(mended) }
        };
        plan.transform_up_with_subqueries(mend_node).data()
    }
}

/// The columns that a node's expressions can name.
fn input_schema(plan: &LogicalPlan) -> Result<DFSchema> {
    match plan {
        LogicalPlan::TableScan(scan) => {
            DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())
        }
        _ => Ok(merge_schema(&plan.inputs())),
    }
}
