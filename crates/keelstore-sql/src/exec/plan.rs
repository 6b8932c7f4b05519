//! Builds and inspects DataFusion's logical plans, for the binder and the executor.
//!
//! Every column in a statement has a unique name. So a column can be resolved without a scope, and
//! a subquery refers to a column of an outer query by that same name.

mod apply;
mod barrier;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{
    Column, DFSchema, NullEquality, NullHandling, TableReference, UnnestOptions,
};
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::builder::unnest_with_options;
use datafusion::logical_expr::expr::{Case, WindowFunction};
use datafusion::logical_expr::{
    Aggregate, EmptyRelation, Expr, Filter, Join, JoinConstraint, JoinType, Limit, LogicalPlan,
    LogicalPlanBuilder, Projection, Sort, SortExpr, Union, Window, WindowFrame, lit,
};
use keelstore_core::Result;

pub(crate) use apply::{Apply, ApplyKind};
pub(crate) use barrier::Barrier;

use crate::common::error::from_datafusion;

type Built = Result<LogicalPlan>;

pub(crate) fn one_row() -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation {
        produce_one_row: true,
        schema: Arc::new(DFSchema::empty()),
    })
}

pub(crate) fn scan(qualifier: &str, table: Arc<dyn TableProvider>) -> Built {
    let scan =
        LogicalPlanBuilder::scan(TableReference::bare(qualifier), provider_as_source(table), None);
    scan.and_then(LogicalPlanBuilder::build).map_err(from_datafusion)
}

pub(crate) fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

pub(crate) fn has(plan: &LogicalPlan, column: &Column) -> bool {
    let is_it = |(table, field): (Option<&TableReference>, &Arc<Field>)| {
        *field.name() == column.name && table == column.relation.as_ref()
    };
    plan.schema().iter().any(is_it)
}

pub(crate) fn named(expr: Expr, column: &Column) -> Expr {
    match expr.try_as_col() {
        Some(own) if own == column => expr,
        _ => expr.alias_qualified(column.relation.clone(), &column.name),
    }
}

pub(crate) fn project(input: LogicalPlan, exprs: Vec<Expr>) -> Built {
    Projection::try_new(exprs, input.into()).map(LogicalPlan::Projection).map_err(from_datafusion)
}

/// Appends the columns `more` to the input's columns.
pub(crate) fn extend(input: LogicalPlan, more: Vec<Expr>) -> Built {
    if more.is_empty() {
        return Ok(input);
    }
    let exprs = columns(&input).into_iter().chain(more).collect();
    project(input, exprs)
}

pub(crate) fn filter(input: LogicalPlan, conditions: Vec<Expr>) -> Built {
    let Some(predicate) = balanced(conditions, Expr::and) else { return Ok(input) };
    Filter::try_new(predicate, input.into()).map(LogicalPlan::Filter).map_err(from_datafusion)
}

pub(crate) fn join(left: LogicalPlan, right: LogicalPlan, kind: JoinType, on: Vec<Expr>) -> Built {
    let (on, nulls) = (balanced(on, Expr::and), NullEquality::NullEqualsNothing);
    let join = Join::try_new(
        left.into(),
        right.into(),
        Vec::new(),
        on,
        kind,
        JoinConstraint::On,
        nulls,
        false,
    );
    join.map(LogicalPlan::Join).map_err(from_datafusion)
}

pub(crate) fn aggregate(input: LogicalPlan, groups: Vec<Expr>, calls: Vec<Expr>) -> Built {
    Aggregate::try_new(input.into(), groups, calls)
        .map(LogicalPlan::Aggregate)
        .map_err(from_datafusion)
}

/// Adds a window operator. All `calls` must have the same PARTITION BY and ORDER BY.
pub(crate) fn window(input: LogicalPlan, calls: Vec<Expr>) -> Built {
    Window::try_new(calls, input.into()).map(LogicalPlan::Window).map_err(from_datafusion)
}

/// Expands arrays side by side into one row per element. Shorter arrays are padded with NULL.
pub(crate) fn unnest(input: LogicalPlan, arrays: Vec<Column>) -> Built {
    let options = UnnestOptions { null_handling: NullHandling::Drop, recursions: Vec::new() };
    unnest_with_options(input, arrays, options).map_err(from_datafusion)
}

pub(crate) fn union(inputs: Vec<LogicalPlan>) -> Built {
    let union = Union::try_new_with_loose_types(inputs.into_iter().map(Arc::new).collect());
    union.map(LogicalPlan::Union).map_err(from_datafusion)
}

pub(crate) fn sort(input: LogicalPlan, order: &[SortExpr]) -> LogicalPlan {
    if order.is_empty() || is_sorted(&input, order) {
        return input;
    }
    LogicalPlan::Sort(Sort { expr: order.to_vec(), input: input.into(), fetch: None })
}

fn is_sorted(plan: &LogicalPlan, order: &[SortExpr]) -> bool {
    match plan {
        LogicalPlan::Projection(Projection { input, .. })
        | LogicalPlan::Limit(Limit { input, .. }) => is_sorted(input, order),
        LogicalPlan::Sort(sort) => sort.expr == order,
        _ => false,
    }
}

pub(crate) fn limit(input: LogicalPlan, skip: Option<Expr>, fetch: Option<Expr>) -> LogicalPlan {
    LogicalPlan::Limit(Limit {
        skip: skip.map(Box::new),
        fetch: fetch.map(Box::new),
        input: input.into(),
    })
}

pub(crate) fn count_rows() -> Expr {
    count_udaf().call(vec![lit(1_i64)])
}

pub(crate) fn row_number(partition: Vec<Expr>, order: Vec<SortExpr>) -> Expr {
    let mut call = WindowFunction::new(row_number_udwf(), Vec::new());
    call.params.window_frame = WindowFrame::new(Some(true));
    (call.params.partition_by, call.params.order_by) = (partition, order);
    call.into()
}

pub(crate) fn case(branches: Vec<(Expr, Expr)>, otherwise: Option<Expr>) -> Expr {
    let branches = branches.into_iter().map(|(when, then)| (Box::new(when), Box::new(then)));
    Expr::Case(Case::new(None, branches.collect(), otherwise.map(Box::new)))
}

/// Combines the terms with `join`, in order, into a balanced tree so that the expression stays
/// shallow.
pub(crate) fn balanced(mut terms: Vec<Expr>, join: fn(Expr, Expr) -> Expr) -> Option<Expr> {
    if terms.len() < 2 {
        return terms.pop();
    }
    let rest = terms.split_off(terms.len().div_ceil(2));
    Some(join(balanced(terms, join)?, balanced(rest, join)?))
}

pub(crate) fn outer_reference(column: Column, ty: DataType) -> Expr {
    Expr::OuterReferenceColumn(Field::new(&column.name, ty, true).into(), column)
}

pub(crate) fn visit(expr: &Expr, mut each: impl FnMut(&Expr)) {
    let _ = expr.apply(|node| {
        each(node);
        Ok(TreeNodeRecursion::Continue)
    });
}

pub(crate) fn contains(expr: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    expr.exists(|node| Ok(test(node))).unwrap_or(true)
}

pub(crate) fn size(expr: &Expr) -> u64 {
    let mut nodes = 0;
    visit(expr, |_| nodes += 1);
    nodes
}

/// Estimates DataFusion's cost of planning an expression. DataFusion visits each operand of a CASE
/// or a cast twice, for its type and for its nullability, so each level of nesting doubles the
/// work.
#[recursive::recursive]
pub(crate) fn weight(expr: &Expr) -> u64 {
    let mut total = 1_u64;
    let _ = expr.apply_children(|child| {
        let is_chained = matches!((expr, child), (Expr::Case(case), Expr::Case(_)) if case.else_expr.as_deref().is_some_and(|it| std::ptr::eq(it, child)));
        let is_asked_twice = matches!(expr, Expr::Case(_) | Expr::Cast(_)) && !is_chained && !matches!(child, Expr::Column(_) | Expr::Literal(..));
        total = total.saturating_add(weight(child).saturating_mul(1 + u64::from(is_asked_twice)));
        Ok(TreeNodeRecursion::Continue)
    });
    total
}

/// Returns the size of a plan: the number of expression nodes, plus 16 for each operator.
pub(crate) fn plan_size(plan: &LogicalPlan) -> u64 {
    let mut nodes = 0;
    visit_steps(plan, &mut |step| {
        nodes += 16;
        let _ = step.apply_expressions(|expr| {
            nodes += size(expr);
            Ok(TreeNodeRecursion::Continue)
        });
    });
    nodes
}

/// Replaces the outermost subexpressions for which `replacement` returns `Some`.
pub(crate) fn replace(expr: Expr, mut replacement: impl FnMut(&Expr) -> Option<Expr>) -> Expr {
    let replaced = expr.transform_down(|node| {
        Ok(match replacement(&node) {
            Some(new) => Transformed::new(new, true, TreeNodeRecursion::Jump),
            None => Transformed::no(node),
        })
    });
    replaced.expect("no replacement fails").data
}

/// Turns the outer references that satisfy `is_local` into plain column references.
pub(crate) fn lower(expr: Expr, is_local: impl Fn(&Column) -> bool) -> Expr {
    replace(expr, |node| match node {
        Expr::OuterReferenceColumn(_, column) if is_local(column) => {
            Some(Expr::Column(column.clone()))
        }
        _ => None,
    })
}

/// Visits every operator of the plan, including those of correlated subqueries.
pub(crate) fn visit_steps(plan: &LogicalPlan, each: &mut impl FnMut(&LogicalPlan)) {
    let _ = plan.apply(|step| {
        each(step);
        Apply::of(step).into_iter().for_each(|apply| visit_steps(&apply.subquery, each));
        Ok(TreeNodeRecursion::Continue)
    });
}

pub(crate) fn any_step(plan: &LogicalPlan, test: impl Fn(&LogicalPlan) -> bool) -> bool {
    let mut is_found = false;
    visit_steps(plan, &mut |step| is_found = is_found || test(step));
    is_found
}

pub(crate) fn any_expr(plan: &LogicalPlan, test: impl Fn(&Expr) -> bool) -> bool {
    let stop = |expr: &Expr| {
        Ok(if test(expr) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    any_step(plan, |step| matches!(step.apply_expressions(stop), Ok(TreeNodeRecursion::Stop)))
}

pub(crate) fn is_volatile(plan: &LogicalPlan) -> bool {
    any_expr(plan, Expr::is_volatile)
}

pub(crate) fn add_outer_columns(expr: &Expr, found: &mut BTreeSet<Column>) {
    visit(expr, |node| {
        if let Expr::OuterReferenceColumn(_, column) = node {
            found.insert(column.clone());
        }
    });
}

/// The columns of outer queries that the plan reads.
pub(crate) fn outer_columns(plan: &LogicalPlan) -> BTreeSet<Column> {
    let mut found = BTreeSet::new();
    let _ = plan.apply(|step| {
        found.extend(Apply::of(step).into_iter().flat_map(|apply| apply.outer_columns.clone()));
        step.apply_expressions(|expr| {
            add_outer_columns(expr, &mut found);
            Ok(TreeNodeRecursion::Continue)
        })
    });
    found
}

/// Whether `inner` reads a column of `outer`.
pub(crate) fn depends_on(inner: &LogicalPlan, outer: &LogicalPlan) -> bool {
    outer_columns(inner).iter().any(|column| has(outer, column))
}

/// Applies `change` to every expression, including those in correlated subqueries. `change` must
/// preserve types.
pub(crate) fn map_exprs(plan: LogicalPlan, change: &impl Fn(Expr) -> Expr) -> Built {
    let changed = plan.transform_up(|step| match Apply::of(&step) {
        Some(apply) => {
            let subquery = map_exprs(apply.subquery.clone(), change);
            let apply =
                subquery.and_then(|it| Apply::plan(apply.input.clone(), it, apply.kind.clone()));
            apply.map(Transformed::yes).map_err(crate::common::error::to_datafusion)
        }
        None => step.map_expressions(|expr| Ok(Transformed::yes(change(expr)))),
    });
    changed.map(|it| it.data).map_err(from_datafusion)
}
