//! Rewrites `count(DISTINCT x)` as a grouping by `x`. A set of values is faster, but only a grouping can
//! spill.
//!
//! The input is read once, because a second reading may give other rows. Each row is repeated with a tag:
//! one for each distinct count, and 0 for all the other aggregates.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue};
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, EmptyRelation, Expr, JoinType, LogicalPlan, lit};
use keelstore_core::Result;

use super::plan;
use crate::common::error::{from_datafusion, to_datafusion};

/// Returns `None` if the plan has no such count that can be rewritten.
pub(super) fn spill_distinct_counts(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let rewrite = |step: LogicalPlan| {
        if let LogicalPlan::Aggregate(own) = &step
            && !own.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_)))
            && let Some(calls) = own.aggr_expr.iter().map(call_in).collect::<Option<Vec<_>>>()
            && calls.iter().any(is_distinct_count)
        {
            return in_two_steps(own, calls).map(Transformed::yes).map_err(to_datafusion);
        }
        Ok(Transformed::no(step))
    };
    let rewritten = plan.clone().transform_up(rewrite).map_err(from_datafusion)?;
    Ok(rewritten.transformed.then_some(rewritten.data))
}

fn call_in(named: &Expr) -> Option<AggregateFunction> {
    if let Expr::AggregateFunction(call) = named.clone().unalias() { Some(call) } else { None }
}

fn is_distinct_count(call: &AggregateFunction) -> bool {
    call.func.name() == "count" && call.params.distinct && call.params.args.len() == 1
}

fn in_two_steps(step: &Aggregate, calls: Vec<AggregateFunction>) -> Result<LogicalPlan> {
    let outputs = step.schema.columns();
    let (key_outputs, call_outputs) = outputs.split_at(step.group_expr.len());
    let own =
        |part: &str, nth: usize| Column::from_name(format!("{}.{part}{nth}", call_outputs[0].name));
    let (tag, keys) =
        (own("tag", 0), Vec::from_iter((0..key_outputs.len()).map(|nth| own("key", nth))));
    let has_tag = |number: usize| Expr::Column(tag.clone()).eq(lit(number as i32));

    let mut inner_keys: Vec<_> = keys.iter().chain([&tag]).cloned().map(Expr::Column).collect();
    let (mut tags, mut inner_calls, mut outer_calls, mut of_no_rows) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut results: Vec<_> = key_outputs.iter().cloned().map(Expr::Column).collect();
    for (nth, (mut call, output)) in (1..).zip(calls.into_iter().zip(call_outputs)) {
        let (value, mut result) = (own("value", nth), Expr::Column(own("result", nth)));
        let (unchanged, number) =
            (Expr::AggregateFunction(call.clone()), if is_distinct_count(&call) { nth } else { 0 });
        let is_taken = call
            .params
            .filter
            .take()
            .into_iter()
            .fold(has_tag(number), |tagged, filter| tagged.and(*filter));
        if number > 0 {
            let counted = std::mem::replace(&mut call.params.args[0], Expr::Column(value.clone()));
            inner_keys.push(plan::named(plan::case(vec![(is_taken, counted)], None), &value));
            call.params.distinct = false;
        } else {
            call.params.filter = Some(is_taken.into());
            inner_calls.push(plan::named(Expr::AggregateFunction(call), &value));
            call = AggregateFunction::new_udf(
                first_value_udaf(),
                vec![Expr::Column(value)],
                false,
                Some(has_tag(0).into()),
                Vec::new(),
                None,
            );
            if keys.is_empty() {
                of_no_rows.push(plan::named(unchanged, &own("empty", nth)));
                let has_rows = Expr::Column(own("rows", 0)).gt(lit(0_i64));
                result =
                    plan::case(vec![(has_rows, result)], Some(Expr::Column(own("empty", nth))));
            }
        }
        outer_calls.push(plan::named(Expr::AggregateFunction(call), &own("result", nth)));
        results.push(plan::named(result, output));
        let number = ScalarValue::Int32(Some(number as i32));
        if !tags.contains(&number) {
            tags.push(number);
        }
    }

    let mut computed: Vec<_> = step
        .group_expr
        .iter()
        .zip(&keys)
        .map(|(key, name)| plan::named(key.clone().unalias(), name))
        .collect();
    computed.push(plan::named(
        lit(ScalarValue::List(ScalarValue::new_list_nullable(&tags, &DataType::Int32))),
        &tag,
    ));
    let repeated =
        plan::unnest(plan::extend(LogicalPlan::clone(&step.input), computed)?, vec![tag.clone()])?;
    let values = plan::aggregate(repeated, inner_keys, inner_calls)?;
    let outer_keys =
        keys.into_iter().zip(key_outputs).map(|(key, name)| plan::named(Expr::Column(key), name));
    outer_calls.push(plan::named(plan::count_rows(), &own("rows", 0)));
    let mut counted = plan::aggregate(values, outer_keys.collect(), outer_calls)?;
    // Without keys there is a result even for no rows, which the first step cannot give.
    if !of_no_rows.is_empty() {
        let no_rows =
            EmptyRelation { produce_one_row: false, schema: Arc::clone(step.input.schema()) };
        let empty = plan::aggregate(LogicalPlan::EmptyRelation(no_rows), Vec::new(), of_no_rows)?;
        counted = plan::join(empty, counted, JoinType::Inner, Vec::new())?;
    }
    plan::project(counted, results)
}
