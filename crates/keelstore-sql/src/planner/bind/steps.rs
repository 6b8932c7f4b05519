//! Subexpressions that need their own plan node, called a step. Each is represented by a
//! placeholder column, and its step is added when an expression that refers to the column is
//! attached to a plan.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};
use keelstore_core::{Result, SqlState};

use super::casts::conform;
use super::compare::all_of;
use super::window::with_ties_settled;
use super::{Binder, TERMS_PER_STEP, Typed};
use crate::exec::{can_fail, plan};
use crate::postgres_semantics::types::Type;

#[derive(Clone)]
pub(super) enum Step {
    /// A value that must be computed into a column, such as a volatile value that is used twice.
    Compute(Expr),
    Window(Expr),
    /// A set-returning function: one row for each element of an array.
    Set(Expr),
    /// A correlated subquery that returns one row. This one step produces all of its columns.
    Value(LogicalPlan),
    /// Whether a subquery has a row that passes the test. The test can refer to the columns of both
    /// the subquery and the outer query.
    Exists(LogicalPlan, Option<Expr>),
}

#[derive(Default)]
pub(super) struct Steps {
    all: Vec<(Step, Column)>,
    by_column: HashMap<Column, usize>,
    /// The steps that are used in several places, so that no single place determines the rows for
    /// which they run.
    copied: HashSet<usize>,
}

impl Step {
    pub fn expr(&mut self) -> Option<&mut Expr> {
        match self {
            Self::Compute(expr) | Self::Window(expr) | Self::Set(expr) => Some(expr),
            Self::Exists(_, test) => test.as_mut(),
            Self::Value(_) => None,
        }
    }

    pub fn subquery(&self) -> Option<&LogicalPlan> {
        if let Self::Value(plan) | Self::Exists(plan, _) = self { Some(plan) } else { None }
    }

    fn named_columns(&self) -> Vec<&Column> {
        match self {
            Self::Compute(expr)
            | Self::Window(expr)
            | Self::Set(expr)
            | Self::Exists(_, Some(expr)) => in_order(expr),
            _ => Vec::new(),
        }
    }
}

/// Returns the expression's columns in sorted order, so that a statement gets the same plan each
/// time.
pub(super) fn in_order(expr: &Expr) -> Vec<&Column> {
    BTreeSet::from_iter(expr.column_refs()).into_iter().collect()
}

impl Steps {
    pub fn add(&mut self, step: Step, columns: Vec<Column>) {
        self.by_column.extend(columns.iter().map(|column| (column.clone(), self.all.len())));
        self.all.extend(columns.into_iter().next().map(|column| (step, column)));
    }

    pub fn of(&mut self, column: &Column) -> Option<&mut Step> {
        self.by_column.get(column).map(|&index| &mut self.all[index].0)
    }

    pub fn note_copy(&mut self, expr: &Expr) {
        if !self.all.is_empty() {
            self.copied.extend(
                expr.column_refs().into_iter().filter_map(|column| self.by_column.get(column)),
            );
        }
    }

    /// Adds to `found` the steps that `columns` need and the plan lacks, each after the steps that
    /// it depends on.
    fn add_pending(&self, plan: &LogicalPlan, columns: Vec<&Column>, found: &mut Vec<usize>) {
        for column in columns {
            if let Some(&index) = self
                .by_column
                .get(column)
                .filter(|index| !found.contains(index) && !plan::has(plan, column))
            {
                self.add_pending(plan, self.all[index].0.named_columns(), found);
                found.push(index);
            }
        }
    }

    fn pending<'e>(
        &self,
        plan: &LogicalPlan,
        exprs: impl IntoIterator<Item = &'e Expr>,
    ) -> Vec<usize> {
        let mut found = Vec::new();
        if !self.all.is_empty() {
            exprs.into_iter().for_each(|expr| self.add_pending(plan, in_order(expr), &mut found));
        }
        found
    }

    fn is_set(&self, index: usize) -> bool {
        matches!(self.all[index].0, Step::Set(_))
    }
}

impl Binder<'_> {
    /// Returns a value that can be used several times with the same result. A volatile expression
    /// is computed once, into a column.
    pub(super) fn once(&mut self, value: Typed) -> Typed {
        if !value.expr.is_volatile() || self.names.is_none() {
            return value;
        }
        let column = self.fresh_column("value", value.ty.arrow());
        self.steps.add(Step::Compute(value.expr.clone()), vec![column.clone()]);
        value.with_expr(Expr::Column(column))
    }

    /// Returns the placeholder column for a step. A SELECT that repeats a window function or a
    /// set-returning function computes it once.
    pub(super) fn computed_once(
        &mut self,
        hint: &str,
        expr: Expr,
        ty: DataType,
        step: fn(Expr) -> Step,
    ) -> Expr {
        let key = (expr.clone(), ty.clone());
        if let Some(column) = self.frame().computed.get(&key).filter(|_| !expr.is_volatile()) {
            return Expr::Column(column.clone());
        }
        let column = self.fresh_column(hint, ty);
        self.frame().computed.insert(key, column.clone());
        self.steps.add(step(expr), vec![column.clone()]);
        Expr::Column(column)
    }

    /// Expands the elements of an array into rows, for the set-returning function `name`.
    pub(super) fn set(&mut self, name: &str, array: Typed) -> Result<Typed> {
        let place = self.frame().place;
        if !place.takes_sets {
            return Err(SqlState::FeatureNotSupported
                .error(format!("{name} returns a set, which is not supported in {}", place.name)));
        }
        let ty = array.ty.element().expect("it is an array").clone();
        let nested = ty.nested_field("").data_type().clone();
        Ok(conform(self.computed_once(name, array.expr, nested.clone(), Step::Set), &nested, ty))
    }

    pub(super) fn has_steps(&self, expr: &Expr) -> bool {
        !self.steps.all.is_empty()
            && plan::contains(expr, |node| {
                node.try_as_col().is_some_and(|it| self.steps.by_column.contains_key(it))
            })
    }

    pub(super) fn has_window(&self, expr: &Expr) -> bool {
        self.steps
            .pending(&plan::one_row(), [expr])
            .iter()
            .any(|&index| matches!(self.steps.all[index].0, Step::Window(_)))
    }

    pub(super) fn has_set(&self, expr: &Expr) -> bool {
        self.steps
            .pending(&plan::one_row(), [expr])
            .into_iter()
            .any(|index| self.steps.is_set(index))
    }

    /// Returns the columns that the expression reads, including those that its steps read.
    pub(super) fn columns_read(&self, expr: &Expr) -> BTreeSet<Column> {
        let mut columns: BTreeSet<_> = expr.column_refs().into_iter().cloned().collect();
        for (step, _) in self
            .steps
            .pending(&plan::one_row(), [expr])
            .into_iter()
            .map(|index| &self.steps.all[index])
        {
            columns.extend(step.named_columns().into_iter().cloned());
            columns.extend(step.subquery().into_iter().flat_map(plan::outer_columns));
        }
        columns
    }

    /// Adds the steps that the expression needs to `plan`, and returns the expression to evaluate
    /// on that plan.
    pub(super) fn attach(&mut self, plan: &mut LogicalPlan, expr: Expr) -> Result<Expr> {
        self.spend(plan::weight(&expr))?;
        self.attach_steps(plan, &expr, &mut Vec::new())?;
        Ok(self.with_outer_references(expr, &[plan]))
    }

    /// Turns each column that none of `plans` has into a reference to an outer query.
    pub(super) fn with_outer_references(&self, expr: Expr, plans: &[&LogicalPlan]) -> Expr {
        plan::replace(expr, |node| {
            let column = node
                .try_as_col()
                .filter(|column| !plans.iter().any(|plan| plan::has(plan, column)))?;
            Some(plan::outer_reference(column.clone(), self.column_types.get(column)?.clone()))
        })
    }

    /// Computes each value into a column of `plan`. Equal values share a column.
    pub(super) fn materialize<'v>(
        &mut self,
        plan: &mut LogicalPlan,
        values: impl Iterator<Item = &'v mut Typed>,
    ) -> Result<()> {
        let mut computed = Vec::<(Expr, Column)>::new();
        for value in values {
            let expr = self.attach(plan, value.expr.clone())?;
            if expr.try_as_col().is_none() {
                let known = computed
                    .iter()
                    .find(|(own, _)| *own == expr && !expr.is_volatile())
                    .map(|(_, column)| column.clone());
                let column = known.unwrap_or_else(|| {
                    computed.push((expr, self.fresh_column("value", value.ty.arrow())));
                    computed[computed.len() - 1].1.clone()
                });
                value.expr = Expr::Column(column);
            }
        }
        *plan = plan::extend(
            take(plan),
            computed.into_iter().map(|(expr, column)| plan::named(expr, &column)).collect(),
        )?;
        Ok(())
    }

    /// Adds the steps that `expr` needs to `plan`. `guard` lists the conditions under which `expr`
    /// is evaluated at all.
    #[recursive::recursive]
    pub(super) fn attach_steps(
        &mut self,
        plan: &mut LogicalPlan,
        expr: &Expr,
        guard: &mut Vec<Expr>,
    ) -> Result<()> {
        if !self.has_steps(expr) {
            return Ok(());
        }
        let outer = guard.len();
        match expr {
            Expr::Column(column) if plan::has(plan, column) => {}
            Expr::Column(column) => self.attach_step(plan, self.steps.by_column[column], guard)?,
            Expr::Case(case) => {
                for (when, then) in &case.when_then_expr {
                    self.attach_steps(plan, when, guard)?;
                    guard.push(when.clone().is_true());
                    self.attach_steps(plan, then, guard)?;
                    *guard.last_mut().expect("it was pushed") = when.clone().is_not_true();
                }
                case.else_expr
                    .iter()
                    .try_for_each(|otherwise| self.attach_steps(plan, otherwise, guard))?;
            }
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::And | Operator::Or),
                right,
            }) => {
                self.attach_steps(plan, left, guard)?;
                guard.push(if *op == Operator::And {
                    left.clone().is_not_false()
                } else {
                    left.clone().is_not_true()
                });
                self.attach_steps(plan, right, guard)?;
            }
            _ => {
                let mut children = Vec::new();
                let _ = expr.apply_children(|child| {
                    children.push(child);
                    Ok(TreeNodeRecursion::Continue)
                });
                children.into_iter().try_for_each(|child| self.attach_steps(plan, child, guard))?;
            }
        }
        guard.truncate(outer);
        Ok(())
    }

    fn attach_step(&mut self, plan: &mut LogicalPlan, index: usize, guard: &[Expr]) -> Result<()> {
        self.spend(TERMS_PER_STEP + plan.schema().fields().len() as u64)?;
        let (step, column) = self.steps.all[index].clone();
        let needs_guard = !guard.is_empty()
            && !self.steps.copied.contains(&index)
            && !guard.iter().any(Expr::is_volatile)
            && step.subquery().is_some_and(|subquery| plan::any_expr(subquery, can_fail));
        let mut condition = needs_guard.then(|| Typed::boolean(all_of(guard.to_vec())));
        self.materialize(plan, condition.iter_mut())?;
        let condition = condition.and_then(|it| it.expr.try_as_col().cloned());
        *plan = match step {
            Step::Compute(expr) => {
                let expr = self.attach(plan, expr)?;
                plan::extend(take(plan), vec![plan::named(expr, &column)])?
            }
            Step::Window(call) => {
                let call = with_ties_settled(call, &self.frame().order);
                let call = self.attach(plan, call)?;
                plan::window(take(plan), vec![plan::named(call, &column)])?
            }
            Step::Set(_) => {
                return self.attach_sets(plan, &[&Expr::Column(column)], false).map(|_| ());
            }
            Step::Value(row) => self.beside_each(take(plan), row, condition)?,
            Step::Exists(rows, test) => {
                self.with_exists(take(plan), rows, test, condition, &column)?
            }
        };
        Ok(())
    }

    /// Adds the window steps. A window function sees all the rows of its SELECT, so it comes before
    /// set-returning functions and LIMIT.
    pub(super) fn attach_windows(&mut self, plan: &mut LogicalPlan, exprs: &[&Expr]) -> Result<()> {
        for index in self.steps.pending(plan, exprs.iter().copied()) {
            if matches!(self.steps.all[index].0, Step::Window(_)) {
                self.attach_step(plan, index, &[])?;
            }
        }
        Ok(())
    }

    /// Adds the steps of set-returning functions. They produce their rows side by side, except
    /// where one is nested in the arguments of another. With `is_numbered`, returns a row number
    /// column for each level of nesting.
    pub(super) fn attach_sets(
        &mut self,
        plan: &mut LogicalPlan,
        exprs: &[&Expr],
        is_numbered: bool,
    ) -> Result<Vec<Typed>> {
        let mut numbers = Vec::new();
        loop {
            let steps = &self.steps;
            let sets = steps
                .pending(plan, exprs.iter().copied())
                .into_iter()
                .filter(|&index| steps.is_set(index));
            let arrays = sets.filter_map(|index| {
                if let (Step::Set(array), column) = &steps.all[index] {
                    Some((array, column))
                } else {
                    None
                }
            });
            let ready = arrays.filter(|(array, _)| {
                !steps.pending(plan, [*array]).into_iter().any(|index| steps.is_set(index))
            });
            let (arrays, mut columns): (Vec<_>, Vec<_>) =
                ready.map(|(array, column)| (array.clone(), column.clone())).unzip();
            if arrays.is_empty() {
                return Ok(numbers);
            }
            let arrays = arrays
                .into_iter()
                .zip(&columns)
                .map(|(array, column)| Ok(plan::named(self.attach(plan, array)?, column)));
            let arrays = arrays.collect::<Result<_>>()?;
            *plan = plan::extend(take(plan), arrays)?;
            if is_numbered {
                // `$ordinals` uses only the arrays' lengths, so their declared type does not
                // matter.
                let arrays = columns
                    .iter()
                    .map(|column| Typed::new(Expr::Column(column.clone()), Type::Text.array()))
                    .collect();
                let (ordinals, column) = (
                    self.internal("$ordinals", arrays, Type::BigInt.array()),
                    self.fresh_column("ordinality", DataType::Int64),
                );
                *plan = plan::extend(take(plan), vec![plan::named(ordinals.expr, &column)])?;
                numbers.push(Typed::new(Expr::Column(column.clone()), Type::BigInt));
                columns.push(column);
            }
            *plan = plan::unnest(take(plan), columns)?;
        }
    }
}
