//! Mends what DataFusion's defaults get wrong for a database that must be exact.
//!
//! - Integers and decimals wrap around in silence: see `arithmetic` and `aggregate`.
//! - Timestamps are nanoseconds, which end in 2262: see `time`.
//! - There is no UUID or JSON, and casts from text have other rules than input: see `types`.
//!
//! Each is a rewrite of expressions, applied after DataFusion has settled their types and before
//! it folds constants.

mod aggregate;
mod arithmetic;
mod time;
mod types;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan, Union};
use datafusion::optimizer::AnalyzerRule;

pub(crate) fn build(mut builder: SessionStateBuilder) -> Result<SessionState> {
    builder.expr_planners().get_or_insert_default().insert(0, Arc::new(types::Operators));
    let mut state = builder
        .with_type_planner(Arc::new(types::Types))
        .with_analyzer_rule(Arc::new(Exact))
        .build();
    datafusion_functions_json::register_all(&mut state)?;
    state.register_function_rewrite(Arc::new(types::Operators))?;
    state.register_udf(time::now())?;
    for name in ["sum", "avg"] {
        state.register_udaf(aggregate::checked(state.udaf(name)?))?;
    }
    Ok(state)
}

#[derive(Debug)]
struct Exact;

impl AnalyzerRule for Exact {
    fn name(&self) -> &str {
        "exact"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        // Once a node has changed, the columns of those above it may have other types.
        let mut changed = false;
        let mend_node = |plan: LogicalPlan| {
            let schema = input_schema(&plan)?;
            let names = NamePreserver::new(&plan);
            let mended = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr
                    .transform_up(|expr| mend(expr, &schema))?
                    .update_data(|expr| name.restore(expr)))
            })?;
            changed |= mended.transformed;
            if changed { mended.map_data(with_new_schema) } else { Ok(mended) }
        };
        plan.transform_up_with_subqueries(mend_node).data()
    }
}

fn mend(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    time::mend(expr, schema)?
        .transform_data(|expr| types::mend(expr, schema))?
        .transform_data(|expr| arithmetic::mend(expr, schema))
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

fn with_new_schema(plan: LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        // These two would keep the schema that they have.
        LogicalPlan::Union(union) => {
            Union::try_new_with_loose_types(union.inputs).map(LogicalPlan::Union)
        }
        LogicalPlan::Values(values) => time::mend_values(values).map(LogicalPlan::Values),
        plan => plan.recompute_schema(),
    }
}
