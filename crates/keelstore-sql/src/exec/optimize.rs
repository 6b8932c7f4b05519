//! Turns a bound plan into the one that DataFusion runs: applies `rules`, orders the `joins`, and then applies
//! `short_circuit`.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Analyze, Explain, Expr, LogicalPlan, PlanType, StringifiedPlan};

use super::call::portable;
use super::rules::apply_rules;
use super::short_circuit::{guard, guard_filter};
use super::{InitPlan, joins, plan, scan};

/// Also returns the most rows that any join is expected to build, if there is a join.
pub(super) async fn optimize(
    plan: &LogicalPlan,
    session: &SessionState,
    is_in_cluster: bool,
) -> Result<(LogicalPlan, Option<f64>)> {
    let query = match plan {
        LogicalPlan::Explain(Explain { plan: query, .. })
        | LogicalPlan::Analyze(Analyze { input: query, .. }) => query,
        _ => plan,
    };
    let (query, largest_build) =
        joins::arrange(apply_rules(query.clone(), session)?, session).await?;
    let query = plan::Barrier::remove_all(query)?;
    let query = finish(query.transform_up(scan::tell_scans)?.data, is_in_cluster)?;
    let plan = match plan {
        LogicalPlan::Explain(explain) => {
            // DataFusion adds the query's own plan after these.
            let mut stringified_plans = Vec::new();
            describe_init_plans(&query, &mut HashSet::new(), &mut stringified_plans);
            LogicalPlan::Explain(Explain {
                plan: query.into(),
                stringified_plans,
                logical_optimization_succeeded: true,
                ..explain.clone()
            })
        }
        LogicalPlan::Analyze(analyze) => {
            LogicalPlan::Analyze(Analyze { input: Arc::new(query), ..analyze.clone() })
        }
        _ => query,
    };
    Ok((plan, largest_build))
}

fn finish(plan: LogicalPlan, is_in_cluster: bool) -> Result<LogicalPlan> {
    let finish = |step: LogicalPlan| {
        let is_filter = matches!(step, LogicalPlan::Filter(_));
        let finish = |expr| {
            let expr = if is_filter { guard_filter(expr) } else { guard(expr) };
            Ok(Transformed::yes(if is_in_cluster { plan::replace(expr, portable) } else { expr }))
        };
        // A scan evaluates no function calls, so its filters need no rewriting.
        if let LogicalPlan::TableScan(_) = step {
            Ok(Transformed::no(step))
        } else {
            step.map_expressions(finish)
        }
    };
    Ok(plan.transform_up(finish)?.data)
}

/// Adds the text of each init plan that runs before a plan, in the order in which they run.
fn describe_init_plans(
    plan: &LogicalPlan,
    seen: &mut HashSet<Expr>,
    texts: &mut Vec<StringifiedPlan>,
) {
    for call in InitPlan::all_in(plan, |_| true) {
        if let Some(init) = InitPlan::of(&call).filter(|_| seen.insert(call.clone())) {
            describe_init_plans(&init.plan, seen, texts);
            let text = format!("{call}:\n{}", init.plan.display_indent());
            texts.push(StringifiedPlan::new(PlanType::FinalLogicalPlan, text));
        }
    }
}
