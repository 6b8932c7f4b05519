//! The rules that a plan goes through.
//!
//! Of DataFusion's own, only those are used that keep every answer. Its simplifier unwraps casts
//! and merges IN lists wrongly, and its rules for subqueries lose NULLs, counts and offsets. The
//! binder does that work. A rule is added here only while the differential tests hold with it.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::Case;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{
    BinaryExpr, Explain, Expr, LogicalPlan, Operator, PlanType, StringifiedPlan, lit,
};
use datafusion::optimizer::{self as rules, Optimizer};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use datafusion::physical_plan::ColumnarValue;
use keelstore_core::{Error, Result};

use super::call::{call_of, can_fail, invoke, portable};
use super::join_order::EliminateCrossJoin;
use super::push_down::PushDownFilter;
use super::{InitPlan, pushed};
use crate::error::{from_datafusion, to_datafusion};
use crate::plan;

static OPTIMIZER: LazyLock<Optimizer> = LazyLock::new(|| {
    Optimizer::with_rules(vec![
        Arc::new(rules::optimize_unions::OptimizeUnions::new()),
        Arc::new(rules::extract_equijoin_predicate::ExtractEquijoinPredicate::new()),
        Arc::new(rules::eliminate_filter::EliminateFilter::new()),
        Arc::new(EliminateCrossJoin::default()),
        Arc::new(rules::eliminate_limit::EliminateLimit::new()),
        Arc::new(rules::eliminate_outer_join::EliminateOuterJoin::new()),
        Arc::new(rules::push_down_limit::PushDownLimit::new()),
        Arc::new(PushDownFilter::default()),
        Arc::new(rules::common_subexpr_eliminate::CommonSubexprEliminate::new()),
        Arc::new(rules::optimize_projections::OptimizeProjections::new()),
    ])
});

pub(super) fn optimize(
    plan: LogicalPlan,
    session: &SessionState,
    is_in_cluster: bool,
) -> Result<LogicalPlan> {
    if let LogicalPlan::Explain(explain) = plan {
        let plan = optimize(Arc::unwrap_or_clone(explain.plan), session, is_in_cluster)?;
        let stringified_plans = vec![StringifiedPlan::new(
            PlanType::FinalLogicalPlan,
            with_subqueries(&plan, &mut HashSet::new()),
        )];
        return Ok(LogicalPlan::Explain(Explain {
            plan: plan.into(),
            stringified_plans,
            logical_optimization_succeeded: true,
            ..explain
        }));
    } else if let LogicalPlan::Analyze(_) = plan {
        let inner = |query| {
            optimize(query, session, is_in_cluster).map(Transformed::yes).map_err(to_datafusion)
        };
        return plan.map_children(inner).map(|it| it.data).map_err(from_datafusion);
    }
    pushed::check(&plan).map_err(from_datafusion)?;
    let plan = plan
        .transform_up(count_rows)
        .and_then(|it| OPTIMIZER.optimize(it.data, session, |_, _| {}));
    let finish = |step: LogicalPlan| {
        let is_filter = matches!(step, LogicalPlan::Filter(_));
        let finish = |expr| {
            let expr = if is_filter { guard_filter(expr) } else { guard(expr) };
            Ok(Transformed::yes(if is_in_cluster { plan::replace(expr, portable) } else { expr }))
        };
        // A scan computes no function.
        if let LogicalPlan::TableScan(_) = step {
            Ok(Transformed::no(step))
        } else {
            step.map_expressions(finish)
        }
    };
    plan.and_then(|plan| plan.transform_up(finish)).map(|it| it.data).map_err(from_datafusion)
}

/// The text of a plan, and then of each subquery that runs before it.
fn with_subqueries(plan: &LogicalPlan, seen: &mut HashSet<Expr>) -> String {
    let mut text = plan.display_indent().to_string();
    for call in InitPlan::all_in(plan, |_| true) {
        if let Some(init) = InitPlan::of(&call).filter(|_| seen.insert(call.clone())) {
            text += &format!("\n{call}:\n{}", with_subqueries(&init.plan, seen));
        }
    }
    text
}

/// DataFusion takes only literals for LIMIT and OFFSET.
fn count_rows(step: LogicalPlan) -> datafusion::common::Result<Transformed<LogicalPlan>> {
    let count = |expr: Expr| {
        evaluate_constant(&expr).map(|value| Transformed::yes(lit(value))).map_err(to_datafusion)
    };
    if let LogicalPlan::Limit(_) = step {
        step.map_expressions(count)
    } else {
        Ok(Transformed::no(step))
    }
}

/// An expression that is computed outside any plan.
pub(crate) fn for_one_batch(expr: Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
    static PROPERTIES: LazyLock<ExecutionProps> = LazyLock::new(|| {
        let mut properties = ExecutionProps::new();
        properties.mark_start_execution(crate::session::config().options().clone());
        properties
    });
    create_physical_expr(&guard(expr), schema, &PROPERTIES, &PhysicalPlanningContext::default())
        .map_err(from_datafusion)
}

/// The value of an expression that names no column.
pub(crate) fn evaluate_constant(expr: &Expr) -> Result<ScalarValue> {
    let literal = |arg: &Expr| arg.as_literal().cloned().map(ColumnarValue::Scalar);
    let of_literals = call_of(expr)
        .and_then(|(call, args)| Some((call, args.iter().map(literal).collect::<Option<_>>()?)));
    let value = match (expr.as_literal(), of_literals) {
        (Some(value), _) => return Ok(value.clone()),
        (_, Some((call, args))) => invoke(call, args, 1),
        _ => {
            let (schema, options) =
                (DFSchema::empty(), RecordBatchOptions::new().with_row_count(Some(1)));
            let row =
                RecordBatch::try_new_with_options(schema.inner().clone(), Vec::new(), &options)?;
            let physical = for_one_batch(expr.clone(), &schema)?;
            keelstore_formats::catching(|| physical.evaluate(&row)).map_err(Error::invalid)?
        }
    };
    match value.map_err(from_datafusion)? {
        ColumnarValue::Scalar(value) => Ok(value),
        ColumnarValue::Array(array) => {
            ScalarValue::try_from_array(&array, 0).map_err(from_datafusion)
        }
    }
}

/// Computes the parts that have become constant. One that fails stays, and fails if a row needs it.
pub(super) fn fold_constants(expr: Expr) -> Expr {
    let fold = |node: Expr| {
        let is_foldable = match (&node, call_of(&node)) {
            (_, Some((call, args))) => {
                !call.function.is_volatile && args.iter().all(|arg| arg.as_literal().is_some())
            }
            (Expr::BinaryExpr(BinaryExpr { left, right, .. }), _) => {
                left.as_literal().and(right.as_literal()).is_some()
            }
            (Expr::Cast(cast), _) => cast.expr.as_literal().is_some(),
            _ => false,
        };
        let value = is_foldable.then(|| evaluate_constant(&node).ok()).flatten();
        Ok(value.map_or(Transformed::no(node), |value| Transformed::yes(lit(value))))
    };
    expr.transform_up(fold).expect("it keeps what fails").data
}

/// A term that can fail is computed only for the rows that have passed the terms before it.
fn guard_filter(predicate: Expr) -> Expr {
    let (fallible, safe): (Vec<_>, _) =
        split_conjunction_owned(predicate).into_iter().map(guard).map(opaque).partition(can_fail);
    let then = |passed: Expr, next: Expr| plan::case(vec![(passed, next)], Some(lit(false)));
    let terms = plan::balanced(safe, Expr::and).into_iter().chain(fallible).collect();
    plan::balanced(terms, then).expect("a filter has a term")
}

/// DataFusion takes the sides of a filter's `=` for one value from there on. Where one is computed
/// from the other, it then no longer knows the order of what it has sorted.
fn opaque(term: Expr) -> Expr {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = &term else { return term };
    if left.column_refs().is_disjoint(&right.column_refs()) { term } else { term.is_true() }
}

/// DataFusion computes both sides of AND and OR for every row, and `n <> 0 AND 1 / n > 0` would fail.
fn guard(expr: Expr) -> Expr {
    let guard = |node: Expr| {
        let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) =
            node
        else {
            return Ok(Transformed::no(node));
        };
        let (decides, joined) =
            (op == Operator::Or, |a, b| Expr::BinaryExpr(BinaryExpr::new(a, op, b)));
        if !can_fail(&right) {
            return Ok(Transformed::yes(joined(left, right)));
        }
        // One side is written twice. That is the smaller one, so that nesting does not double it all.
        Ok(Transformed::yes(if plan::size(&left) <= plan::size(&right) && !left.is_volatile() {
            let is_open =
                if decides { left.clone().is_not_true() } else { left.clone().is_not_false() };
            joined(left, plan::case(vec![(is_open, *right)], None).into())
        } else {
            let branches = vec![
                (lit(decides).into(), lit(decides).into()),
                (lit(!decides).into(), right.clone()),
            ];
            let if_null = joined(lit(ScalarValue::Boolean(None)).into(), right);
            Expr::Case(Case::new(Some(left), branches, Some(if_null.into())))
        }))
    };
    expr.transform_up(guard).expect("it cannot fail").data
}
