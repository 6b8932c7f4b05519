//! Chooses the order of a plan's joins, and which side of each is built into a hash table.
//!
//! Each scan is sampled as the query is planned, so no statistics are stored, and none can be stale.
//! `estimate` carries the samples' figures up through the other operators, and `order` rebuilds each tree of
//! inner joins. DataFusion builds a join's left input, so the smaller input goes there.

mod estimate;
mod order;

use std::collections::{HashMap, HashSet};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result, TableReference};
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection, TableScan};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::rules::{AFTER_JOIN_ORDER, apply_rules};
use super::scan::TableAtOnePosition;
use super::shared::SharedRows;
use crate::common::error::to_datafusion;
use crate::common::stop;
use estimate::Estimate;

/// Below this many rows the sides of a join stay as they were written, which keeps small results in order.
const ROWS_WORTH_A_SWAP: f64 = 1000.0;

/// A scan, and the predicate of the filter directly above it.
type ScanKey = (TableReference, Vec<Expr>, Option<Expr>);

fn key_of(scan: &TableScan, above: Option<&Expr>) -> ScanKey {
    (scan.table_name.clone(), scan.filters.clone(), above.cloned())
}

fn as_scan(step: &LogicalPlan) -> Option<(&TableScan, Option<&Expr>)> {
    match step {
        LogicalPlan::TableScan(scan) => Some((scan, None)),
        LogicalPlan::Filter(filter) if let LogicalPlan::TableScan(scan) = &*filter.input => {
            Some((scan, Some(&filter.predicate)))
        }
        _ => None,
    }
}

struct JoinPlanner {
    scans: HashMap<ScanKey, Estimate>,
    /// The most rows that any join is expected to build.
    largest_build: f64,
}

/// Also returns the most rows that any join is expected to build, if there is a join.
pub(super) async fn arrange(
    plan: LogicalPlan,
    session: &SessionState,
) -> Result<(LogicalPlan, Option<f64>)> {
    if !plan.exists(|step| Ok(matches!(step, LogicalPlan::Join(_))))? {
        return Ok((plan, None));
    }
    let mut planner = JoinPlanner::for_plan(&plan, session).await?;
    let (plan, _) = planner.arranged(plan)?;
    Ok((AFTER_JOIN_ORDER.optimize(plan, session, |_, _| {})?, Some(planner.largest_build)))
}

impl JoinPlanner {
    fn for_plan<'a>(
        plan: &'a LogicalPlan,
        session: &'a SessionState,
    ) -> BoxFuture<'a, Result<Self>> {
        async move {
            let (mut wanted, mut scans) = (HashSet::<Column>::new(), Vec::new());
            plan.apply(|step| {
                let keys: Vec<_> = match step {
                    LogicalPlan::Join(join) => join.on.iter().flat_map(|(a, b)| [a, b]).collect(),
                    LogicalPlan::Aggregate(own) => own.group_expr.iter().collect(),
                    LogicalPlan::Projection(own) => {
                        let outputs = own.expr.iter().zip(own.schema.columns());
                        outputs
                            .filter(|(_, output)| wanted.contains(output))
                            .map(|it| it.0)
                            .collect()
                    }
                    _ => Vec::new(),
                };
                wanted.extend(keys.into_iter().flat_map(Expr::column_refs).cloned());
                scans.extend(as_scan(step));
                Ok(if as_scan(step).is_some() {
                    TreeNodeRecursion::Jump
                } else {
                    TreeNodeRecursion::Continue
                })
            })?;
            let mut planner = Self { scans: HashMap::new(), largest_build: 0.0 };
            for (scan, above) in scans {
                stop::check().map_err(to_datafusion)?;
                let estimate = if let Some(table) = TableAtOnePosition::of(scan) {
                    let terms = scan.filters.iter().chain(above).flat_map(split_conjunction);
                    let terms: Vec<_> = terms.cloned().map(unnormalize_col).collect();
                    let mut columns = scan.projected_schema.columns();
                    columns.retain(|column| wanted.contains(column));
                    Estimate::of_sample(table.sample(&terms, &columns, session).await?, columns)
                } else if let Some(inner) = SharedRows::plan_of(scan) {
                    let inner = apply_rules(inner, session)?;
                    Estimate::of_rows(
                        Self::for_plan(&inner, session).await?.arranged(inner)?.1.rows,
                    )
                } else {
                    Estimate::of_other(scan)
                };
                planner.scans.insert(key_of(scan, above), estimate);
            }
            Ok(planner)
        }
        .boxed()
    }

    #[recursive::recursive]
    fn arranged(&mut self, step: LogicalPlan) -> Result<(LogicalPlan, Estimate)> {
        stop::check().map_err(to_datafusion)?;
        if let Some((scan, above)) = as_scan(&step) {
            let estimate = self.scans[&key_of(scan, above)].clone();
            return Ok((step, estimate));
        } else if order::is_reorderable(&step) {
            let columns = step.schema().columns();
            let (inputs, conditions) = order::flatten(step);
            let inputs =
                inputs.into_iter().map(|input| self.arranged(input)).collect::<Result<_>>()?;
            let (joined, estimate) = order::join_all(inputs, conditions, &mut self.largest_build)?;
            return Ok((with_columns(joined, columns)?, estimate));
        }
        let mut inputs = Vec::new();
        let step = step.map_children(|input| {
            let (input, estimate) = self.arranged(input)?;
            inputs.push(estimate);
            Ok(Transformed::yes(input))
        })?;
        let estimate = Estimate::of_step(&step.data, &inputs);
        let LogicalPlan::Join(join) = step.data else { return Ok((step.data, estimate)) };
        let is_swapped = !join.null_aware && should_swap(&inputs[0], &inputs[1]);
        self.largest_build = self.largest_build.max(inputs[usize::from(is_swapped)].rows);
        if !is_swapped {
            return Ok((LogicalPlan::Join(join), estimate));
        }
        let Join {
            left, right, on, filter, join_type, join_constraint, schema, null_equality, ..
        } = join;
        let on = on.into_iter().map(|(left, right)| (right, left)).collect();
        let swapped = Join::try_new(
            right,
            left,
            on,
            filter,
            join_type.swap(),
            join_constraint,
            null_equality,
            false,
        )?;
        Ok((with_columns(LogicalPlan::Join(swapped), schema.columns())?, estimate))
    }
}

fn should_swap(left: &Estimate, right: &Estimate) -> bool {
    left.rows > right.rows.max(ROWS_WORTH_A_SWAP)
}

fn with_columns(plan: LogicalPlan, columns: Vec<Column>) -> Result<LogicalPlan> {
    if plan.schema().columns() == columns {
        return Ok(plan);
    }
    Projection::try_new(columns.into_iter().map(Expr::Column).collect(), plan.into())
        .map(LogicalPlan::Projection)
}
