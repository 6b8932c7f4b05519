//! Tells a scan that only the first rows of an order are needed, so that it can use an index.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, LogicalPlan, Sort, TableScan};

use super::TableAtOnePosition;
use super::indexes::FirstRows;
use crate::exec::plan;

/// Returns the order of a sort with a limit, in the columns of the scan that it reads. Only projections may lie
/// between the two, and filters if `passes_filters` is set.
pub(crate) fn first_rows(sort: &Sort, passes_filters: bool) -> Option<FirstRows> {
    let (count, mut order, mut step) = (sort.fetch?, sort.expr.clone(), &*sort.input);
    loop {
        step = match step {
            LogicalPlan::TableScan(_) => break,
            LogicalPlan::Filter(filter) if passes_filters => &filter.input,
            LogicalPlan::Projection(projection) => {
                let computed = |node: &Expr| {
                    let index = projection.schema.maybe_index_of_column(node.try_as_col()?)?;
                    Some(projection.expr[index].clone().unalias())
                };
                order
                    .iter_mut()
                    .for_each(|term| term.expr = plan::replace(term.expr.clone(), computed));
                &projection.input
            }
            _ => return None,
        };
    }
    order.iter_mut().for_each(|term| term.expr = unnormalize_col(term.expr.clone()));
    Some(FirstRows { order, count })
}

pub(crate) fn tell_scans(step: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Sort(sort) = &step else { return Ok(Transformed::no(step)) };
    let Some(first) = first_rows(sort, false) else { return Ok(Transformed::no(step)) };
    let tell = |step: LogicalPlan| match &step {
        LogicalPlan::TableScan(scan) if let Some(table) = TableAtOnePosition::of(scan) => {
            let source = provider_as_source(Arc::new(TableAtOnePosition {
                first: Some(first.clone()),
                ..table
            }));
            let told = LogicalPlan::TableScan(TableScan { source, ..scan.clone() });
            Ok(Transformed::new(told, true, TreeNodeRecursion::Stop))
        }
        _ => Ok(Transformed::no(step)),
    };
    step.transform_down(tell).map(|it| Transformed::yes(it.data))
}
