//! Decorrelation: rewrites a plan that references outer columns into one that takes the outer rows
//! as an input.
//!
//! The outer rows are joined in at the bottom of the subquery, and pass up through its operators.
//! An operator that works on many rows, such as an aggregate or a limit, must then process the rows
//! of each outer row separately. That requires numbered outer rows, which only `apply` provides.

use std::cell::Cell;
use std::collections::BTreeSet;

use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, FetchType, Join, JoinType, Limit, LogicalPlan, Operator, SkipType,
    lit,
};
use keelstore_core::Result;

use super::can_fail;
use super::plan::{self, Apply};
use crate::common::error::from_datafusion;

type Rewritten = Result<Option<LogicalPlan>>;

/// Returns `Ok(None)` from the enclosing function if a part of the plan could not be rewritten.
macro_rules! or_give_up {
    ($rewritten:expr) => {
        match $rewritten {
            Some(plan) => plan,
            None => return Ok(None),
        }
    };
}

/// Joins each outer row with each row that `inner` returns for it. Returns `None` if plain joins
/// cannot do that. The names of new columns start with `prefix`.
pub(crate) fn inner_join_lateral(
    outer: &LogicalPlan,
    inner: &LogicalPlan,
    prefix: &str,
) -> Rewritten {
    Rewriter { outer, id: None, prefix, made: Cell::new(0) }.join(inner)
}

/// Like [`inner_join_lateral`], for outer rows that are numbered by the column `id` and are cheap
/// to read again.
pub(super) fn join_numbered(outer: &LogicalPlan, id: &Column, inner: &LogicalPlan) -> Rewritten {
    Rewriter { outer, id: Some(id), prefix: &id.name, made: Cell::new(0) }.join(inner)
}

struct Rewriter<'a> {
    outer: &'a LogicalPlan,
    id: Option<&'a Column>,
    prefix: &'a str,
    made: Cell<usize>,
}

impl Rewriter<'_> {
    fn new_column(&self) -> Column {
        Column::from_name(format!("{}_{}", self.prefix, self.made.replace(self.made.get() + 1)))
    }

    fn lower(&self, expr: &Expr) -> Expr {
        plan::lower(expr.clone(), |column| plan::has(self.outer, column))
    }

    fn lower_all(&self, exprs: &[Expr]) -> Vec<Expr> {
        exprs.iter().map(|expr| self.lower(expr)).collect()
    }

    /// Whether `inner` can return different rows for different outer rows.
    fn varies(&self, inner: &LogicalPlan) -> bool {
        plan::depends_on(inner, self.outer) || plan::is_volatile(inner)
    }

    /// Joins the outer rows with `inner`. The result has the columns of both.
    #[recursive::recursive]
    fn join(&self, inner: &LogicalPlan) -> Rewritten {
        if matches!(inner, LogicalPlan::EmptyRelation(empty) if empty.produce_one_row) {
            return Ok(Some(self.outer.clone()));
        } else if !self.varies(inner) && !matches!(inner, LogicalPlan::Sort(_)) {
            return plan::join(self.outer.clone(), inner.clone(), JoinType::Inner, Vec::new())
                .map(Some);
        }
        let id = self.id.cloned().map(Expr::Column);
        let joined = match (inner, id) {
            (LogicalPlan::Projection(step), _) => {
                let exprs = [plan::columns(self.outer), self.lower_all(&step.expr)].concat();
                plan::project(or_give_up!(self.join(&step.input)?), exprs)
            }
            (LogicalPlan::Filter(step), _) => plan::filter(
                or_give_up!(self.join(&step.input)?),
                vec![self.lower(&step.predicate)],
            ),
            (LogicalPlan::Unnest(step), _) => {
                plan::unnest(or_give_up!(self.join(&step.input)?), step.exec_columns.clone())
            }
            (LogicalPlan::Join(step), _) => return self.through_join(step),
            (LogicalPlan::Aggregate(step), None) => return self.by_equal_keys(step),
            (LogicalPlan::Aggregate(step), Some(id)) => return self.through_aggregate(step, id),
            (LogicalPlan::Limit(step), Some(id)) => return self.through_limit(step, id),
            (LogicalPlan::Sort(step), Some(id)) => {
                let order = [vec![id.sort(true, false)], step.expr.clone()].concat();
                Ok(plan::sort(or_give_up!(self.join(&step.input)?), &order))
            }
            (LogicalPlan::Window(step), Some(id)) => {
                let apart = |node: &Expr| {
                    let Expr::WindowFunction(mut call) = node.clone() else { return None };
                    call.params.partition_by.insert(0, id.clone());
                    Some(Expr::WindowFunction(call))
                };
                let calls =
                    step.window_expr.iter().map(|call| plan::replace(self.lower(call), apart));
                plan::window(or_give_up!(self.join(&step.input)?), calls.collect())
            }
            (LogicalPlan::Union(step), Some(_)) => {
                // A union's columns have no qualifier, so only the outer row's number passes
                // through the union. The outer columns are joined back afterwards.
                let (number, mut inputs) = (self.new_column(), Vec::new());
                for input in &step.inputs {
                    inputs.push(or_give_up!(self.numbered(input, &number)?));
                }
                plan::join(
                    self.outer.clone(),
                    plan::union(inputs)?,
                    JoinType::Inner,
                    self.is_same_row(number),
                )
            }
            _ => {
                let apply = or_give_up!(Apply::of(inner));
                Apply::plan(
                    or_give_up!(self.join(&apply.input)?),
                    apply.subquery.clone(),
                    apply.kind.clone(),
                )
            }
        };
        joined.map(Some)
    }

    /// Joins `inner` with the outer rows, and keeps only the inner columns and the outer row's
    /// number, renamed to `number`.
    fn numbered(&self, inner: &LogicalPlan, number: &Column) -> Rewritten {
        let id = plan::named(Expr::Column(or_give_up!(self.id).clone()), number);
        plan::project(or_give_up!(self.join(inner)?), [plan::columns(inner), vec![id]].concat())
            .map(Some)
    }

    fn is_same_row(&self, number: Column) -> Vec<Expr> {
        Vec::from_iter(self.id.map(|id| Expr::Column(id.clone()).eq(Expr::Column(number))))
    }

    fn through_join(&self, step: &Join) -> Rewritten {
        use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi};
        let (left, right, mut on) =
            (&*step.left, &*step.right, self.lower_all(step.filter.as_slice()));
        let (left, right) = match (step.join_type, self.varies(right)) {
            (Inner | Left | LeftSemi | LeftAnti | LeftMark, false) => {
                (or_give_up!(self.join(left)?), right.clone())
            }
            (Inner, true) if !self.varies(left) => (or_give_up!(self.join(right)?), left.clone()),
            (Inner | Left | LeftSemi | LeftAnti, true) => {
                let number = self.new_column();
                let right = or_give_up!(self.numbered(right, &number)?);
                on.extend(self.is_same_row(number));
                (or_give_up!(self.join(left)?), right)
            }
            _ => return Ok(None),
        };
        plan::join(left, right, step.join_type, on).map(Some)
    }

    fn through_aggregate(&self, step: &Aggregate, id: Expr) -> Rewritten {
        if step.group_expr.iter().any(|group| matches!(group, Expr::GroupingSet(_))) {
            return Ok(None);
        }
        let number = self.new_column();
        let groups = [vec![plan::named(id, &number)], self.lower_all(&step.group_expr)].concat();
        let grouped = plan::aggregate(
            or_give_up!(self.join(&step.input)?),
            groups,
            self.lower_all(&step.aggr_expr),
        )?;
        self.join_groups(step, grouped, self.is_same_row(number.clone()), number).map(Some)
    }

    /// Rewrites an aggregate whose input is filtered by `inner = outer` so that it is computed
    /// once, grouped by those keys. It then also reads rows that no outer row asks for, so none of
    /// its expressions may be able to fail.
    fn by_equal_keys(&self, step: &Aggregate) -> Rewritten {
        let own = || step.group_expr.iter().chain(&step.aggr_expr);
        let is_unfit = |expr: &Expr| {
            matches!(expr, Expr::GroupingSet(_))
                || can_fail(expr)
                || expr.is_volatile()
                || reads(expr, self.outer)
        };
        if own().any(is_unfit) {
            return Ok(None);
        }
        let (input, conditions) = or_give_up!(pull_up(&step.input, self.outer)?);
        let (mut groups, mut on, mut first_key) = (step.group_expr.clone(), Vec::new(), None);
        for condition in conditions {
            let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else {
                return Ok(None);
            };
            let (inner, outer) =
                if reads(&left, self.outer) { (*right, *left) } else { (*left, *right) };
            if is_unfit(&inner) || outer.any_column_refs() {
                return Ok(None);
            }
            let key = self.new_column();
            groups.push(plan::named(inner, &key));
            on.push(self.lower(&outer).eq(Expr::Column(first_key.insert(key).clone())));
        }
        let grouped = plan::aggregate(input, groups, step.aggr_expr.clone())?;
        self.join_groups(step, grouped, on, or_give_up!(first_key)).map(Some)
    }

    /// Joins the outer rows with their groups. Without GROUP BY, an outer row that has no group
    /// gets the aggregates' values for empty input. `key` is never NULL in a matching group, so a
    /// NULL there identifies such a row.
    fn join_groups(
        &self,
        step: &Aggregate,
        grouped: LogicalPlan,
        on: Vec<Expr>,
        key: Column,
    ) -> Result<LogicalPlan> {
        if !step.group_expr.is_empty() {
            return plan::join(self.outer.clone(), grouped, JoinType::Inner, on);
        }
        let mut exprs = plan::columns(self.outer);
        for ((call, column), field) in
            step.aggr_expr.iter().zip(step.schema.columns()).zip(step.schema.fields())
        {
            let of_no_rows = match call.clone().unalias() {
                Expr::AggregateFunction(call) => {
                    call.func.default_value(field.data_type()).map_err(from_datafusion)?
                }
                _ => ScalarValue::Null,
            };
            let mut value = Expr::Column(column.clone());
            if !of_no_rows.is_null() {
                value = plan::case(
                    vec![(Expr::Column(key.clone()).is_null(), lit(of_no_rows))],
                    Some(value),
                );
            }
            exprs.push(plan::named(value, &column));
        }
        plan::project(plan::join(self.outer.clone(), grouped, JoinType::Left, on)?, exprs)
    }

    fn through_limit(&self, step: &Limit, id: Expr) -> Rewritten {
        let (Ok(SkipType::Literal(skip)), Ok(FetchType::Literal(fetch))) =
            (step.get_skip_type(), step.get_fetch_type())
        else {
            return Ok(None);
        };
        let (input, order) = match &*step.input {
            LogicalPlan::Sort(sort) => (&*sort.input, sort.expr.clone()),
            input => (input, Vec::new()),
        };
        let number = self.new_column();
        let call = plan::named(plan::row_number(vec![id], order), &number);
        let (number, skip) = (Expr::Column(number), skip as u64);
        let last = fetch.map(|fetch| number.clone().lt_eq(lit(skip + fetch as u64)));
        let kept = last.into_iter().chain((skip > 0).then(|| number.gt(lit(skip)))).collect();
        plan::filter(plan::window(or_give_up!(self.join(input)?), vec![call])?, kept).map(Some)
    }
}

fn reads(expr: &Expr, outer: &LogicalPlan) -> bool {
    plan::contains(
        expr,
        |node| matches!(node, Expr::OuterReferenceColumn(_, column) if plan::has(outer, column)),
    )
}

/// Removes the correlated conditions from `inner` and returns them, so that a join can test them.
/// Returns `None` if outer columns are referenced anywhere else, or if the rows that are no longer
/// filtered out could make the plan fail.
#[recursive::recursive]
pub(crate) fn pull_up(
    inner: &LogicalPlan,
    outer: &LogicalPlan,
) -> Result<Option<(LogicalPlan, Vec<Expr>)>> {
    if !plan::depends_on(inner, outer) {
        return Ok((!plan::is_volatile(inner)).then(|| (inner.clone(), Vec::new())));
    }
    let is_safe = |expr: &Expr| !can_fail(expr) && !expr.is_volatile();
    let split = |predicate: Option<&Expr>| -> (Vec<Expr>, Vec<Expr>) {
        predicate
            .into_iter()
            .flat_map(split_conjunction)
            .cloned()
            .partition(|term| reads(term, outer))
    };
    Ok(Some(match inner {
        LogicalPlan::Filter(step) => {
            let ((input, below), (pulled, kept)) =
                (or_give_up!(pull_up(&step.input, outer)?), split(Some(&step.predicate)));
            or_give_up!(kept.iter().all(is_safe).then_some(()));
            (plan::filter(input, kept)?, [below, pulled].concat())
        }
        LogicalPlan::Projection(step)
            if step.expr.iter().all(|expr| is_safe(expr) && !reads(expr, outer)) =>
        {
            let (input, pulled) = or_give_up!(pull_up(&step.input, outer)?);
            let needed: BTreeSet<_> = pulled
                .iter()
                .flat_map(Expr::column_refs)
                .filter(|it| !plan::has(inner, it))
                .collect();
            let exprs = step
                .expr
                .iter()
                .cloned()
                .chain(needed.into_iter().cloned().map(Expr::Column))
                .collect();
            (plan::project(input, exprs)?, pulled)
        }
        LogicalPlan::Join(step) if step.join_type == JoinType::Inner => {
            let (left, of_left) = or_give_up!(pull_up(&step.left, outer)?);
            let (right, of_right) = or_give_up!(pull_up(&step.right, outer)?);
            let (pulled, kept) = split(step.filter.as_ref());
            or_give_up!(kept.iter().all(is_safe).then_some(()));
            (plan::join(left, right, JoinType::Inner, kept)?, [of_left, of_right, pulled].concat())
        }
        _ => return Ok(None),
    }))
}
