//! Makes an unfiltered scan compute the partial results of `count` and `sum` itself, one row for
//! each chunk. Dead rows are skipped in place, so nothing is copied.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};

use super::exec::{Output, ScanExec};
use super::total::Total;

/// Returns a scan that replaces the aggregate and its input scan, if one can produce the same
/// result.
pub(super) fn by_totals(aggregate: &AggregateExec) -> Option<Arc<dyn ExecutionPlan>> {
    let scan = aggregate.input().downcast_ref::<ScanExec>().filter(|scan| !scan.has_filter())?;
    let is_plain = *aggregate.mode() == AggregateMode::Partial
        && aggregate.group_expr().is_true_no_grouping()
        && aggregate.filter_expr().iter().all(Option::is_none);
    let calls = aggregate.aggr_expr().iter().map(|call| total_for(call, scan).filter(|_| is_plain));
    let totals = calls.collect::<Option<Vec<_>>>().filter(|totals| !totals.is_empty())?;
    Some(Arc::new(scan.with_totals(totals, aggregate.schema())))
}

/// The total that computes `call` over the scan, if the scan can compute it.
fn total_for(call: &AggregateFunctionExpr, scan: &ScanExec) -> Option<Total> {
    let [argument] = &call.expressions()[..] else { return None };
    (!call.is_distinct() && call.order_bys().is_empty()).then_some(())?;
    if let Some(literal) = argument.downcast_ref::<Literal>() {
        return (call.fun().name() == "count" && !literal.value().is_null()).then_some(Total::Rows);
    }
    let index = argument.downcast_ref::<Column>()?.index();
    let Output::Column(column) = scan.outputs()[index] else { return None };
    match (call.fun().name(), scan.schema().field(index).data_type()) {
        ("count", _) => Some(Total::Count(column)),
        ("sum", DataType::Int64) => Some(Total::Sum(column)),
        _ => None,
    }
}
