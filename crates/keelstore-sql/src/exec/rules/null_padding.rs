//! Keeps DataFusion from trusting facts about columns that a later step pads with NULLs.
//!
//! DataFusion tracks which columns are constant, equal or sorted, and uses that to omit sorts and to
//! group rows as they arrive. It wrongly carries those facts through outer joins and grouping sets.
//! In `a LEFT JOIN (SELECT 1 AS flag …) b`, it would take `flag` for a constant.
//!
//! This rule runs first. It passes such columns through an expression that returns them unchanged,
//! but about which DataFusion can deduce nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::functions::math::random;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{Column, binary, case, lit};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

type Step = Arc<dyn ExecutionPlan>;

#[derive(Debug)]
pub(super) struct HidePaddedColumns;

impl PhysicalOptimizerRule for HidePaddedColumns {
    fn name(&self) -> &str {
        "hide_padded_columns"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Step, config: &ConfigOptions) -> Result<Step> {
        plan.transform_up(|step| {
            let mut hidden = columns_to_hide(&step).into_iter();
            step.map_children(|input| match hidden.next().filter(|columns| !columns.is_empty()) {
                Some(columns) => hide(input, &columns, config).map(Transformed::yes),
                None => Ok(Transformed::no(input)),
            })
        })
        .data()
    }
}

/// Returns the indexes of the columns to hide, for each input of the step.
fn columns_to_hide(step: &Step) -> Vec<BTreeSet<usize>> {
    if let Some(aggregate) = step.downcast_ref::<AggregateExec>()
        && aggregate.mode().input_mode() == AggregateInputMode::Raw
        && aggregate.group_expr().groups().iter().flatten().any(|&is_null| is_null)
    {
        return vec![columns_in(aggregate.group_expr().expr().iter().map(|(key, _)| key))];
    }
    let is_padded = match join_type(step) {
        Some(JoinType::Left) => [false, true],
        Some(JoinType::Right) => [true, false],
        Some(JoinType::Full) => [true, true],
        _ => return Vec::new(),
    };
    let of_input = |(input, is_padded): (&Step, bool)| {
        // Plain columns that are equal stay equal, because they are all padded together.
        let classes =
            input.equivalence_properties().eq_group().iter().filter(|class| {
                class.iter().any(|member| member.downcast_ref::<Column>().is_none())
            });
        let constants = input.equivalence_properties().constants();
        let exprs = classes.flat_map(|class| class.iter());
        let exprs = exprs.chain(constants.iter().map(|constant| &constant.expr));
        columns_in(exprs.filter(|_| is_padded))
    };
    step.children().into_iter().zip(is_padded).map(of_input).collect()
}

fn join_type(step: &Step) -> Option<JoinType> {
    let hashed = step.downcast_ref::<HashJoinExec>().map(|join| *join.join_type());
    hashed
        .or_else(|| step.downcast_ref::<NestedLoopJoinExec>().map(|join| *join.join_type()))
        .or_else(|| step.downcast_ref::<SortMergeJoinExec>().map(|join| join.join_type()))
}

fn columns_in<'a>(exprs: impl Iterator<Item = &'a Arc<dyn PhysicalExpr>>) -> BTreeSet<usize> {
    exprs.flat_map(collect_columns).map(|column| column.index()).collect()
}

/// Replaces each of the columns by `CASE WHEN random() < n THEN column ELSE column END`. Each has its
/// own `n`, so that equal columns no longer look equal. These are DataFusion's own expressions, so
/// the plan can still be sent to another node.
fn hide(input: Step, columns: &BTreeSet<usize>, config: &ConfigOptions) -> Result<Step> {
    let schema = input.schema();
    let random = ScalarFunctionExpr::try_new(random(), vec![], &schema, Arc::new(config.clone()))?;
    let random = Arc::new(random);
    let mut outputs = Vec::new();
    for (index, field) in schema.fields().iter().enumerate() {
        let mut expr: Arc<dyn PhysicalExpr> = Arc::new(Column::new(field.name(), index));
        if columns.contains(&index) {
            let always = binary(random.clone(), Operator::Lt, lit(index as f64 + 1.0), &schema)?;
            expr = case(None, vec![(always, expr.clone())], Some(expr))?;
        }
        outputs.push((expr, field.name().clone()));
    }
    Ok(Arc::new(ProjectionExec::try_new(outputs, input)?))
}
