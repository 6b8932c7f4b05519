//! UNION, INTERSECT and EXCEPT.

use arrow::datatypes::DataType;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{SetExpr, SetOperator, SetQuantifier};
use keelstore_core::{Result, SqlState};

use super::casts::arrow_cast;
use super::order::Limit;
use super::scope::Place;
use super::{Binder, Output, Relation, Shown, SortTerm, TERMS_PER_STEP, Typed, unsupported};
use crate::exec::plan;
use crate::postgres_semantics::types::Type;

/// Whether the plan returns so few rows that the cost of sorting them is negligible.
fn is_small(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Aggregate(step) if step.group_expr.is_empty() => true,
        LogicalPlan::Limit(step) if step.fetch.is_some() => true,
        LogicalPlan::TableScan(_) | LogicalPlan::RecursiveQuery(_) => false,
        _ => plan.inputs().into_iter().all(is_small),
    }
}

pub(super) fn keeps_repeats(quantifier: SetQuantifier) -> Result<bool> {
    match quantifier {
        SetQuantifier::All => Ok(true),
        SetQuantifier::Distinct | SetQuantifier::None => Ok(false),
        _ => unsupported("BY NAME"),
    }
}

impl Binder<'_> {
    pub(super) fn branch(&mut self, body: &SetExpr) -> Result<Relation> {
        self.count(TERMS_PER_STEP)?;
        self.body(body, &[], &Limit::default())
    }

    pub(super) fn set_operation(
        &mut self,
        mut left: &SetExpr,
        op: SetOperator,
        quantifier: SetQuantifier,
        right: &SetExpr,
    ) -> Result<Relation> {
        let (is_all, mut bodies) = (keeps_repeats(quantifier)?, vec![right]);
        while let SetExpr::SetOperation {
            left: first,
            op: SetOperator::Union,
            set_quantifier,
            right,
        } = left
            && op == SetOperator::Union
            && keeps_repeats(*set_quantifier)? == is_all
        {
            bodies.push(right);
            left = first;
        }
        let branches = bodies
            .into_iter()
            .chain([left])
            .rev()
            .map(|body| self.branch(body))
            .collect::<Result<Vec<_>>>()?;
        let mut outputs =
            self.common_outputs(&branches.iter().collect::<Vec<_>>(), &op.to_string())?;
        // Users expect the rows of one branch after those of another, as PostgreSQL returns them.
        let is_ordered = is_all
            && (branches.iter().all(|it| is_small(&it.plan))
                || branches.iter().any(|it| !it.order.is_empty()));
        let [side, row] =
            ["branch", "row"].map(|hint| Expr::Column(self.fresh_column(hint, DataType::Int64)));
        let mut inputs = Vec::new();
        for (nth, mut branch) in (0..).zip(branches) {
            let mut number = Typed::bigint(0).expr;
            if op == SetOperator::Union && is_ordered && !super::subquery::has_one_row(&branch.plan)
            {
                let column = self.fresh_column("row_number", DataType::UInt64);
                let call = plan::row_number(
                    Vec::new(),
                    branch.order.iter().map(SortTerm::sort_expr).collect(),
                );
                branch.plan = plan::window(branch.plan, vec![plan::named(call, &column)])?;
                number = arrow_cast(Expr::Column(column), &DataType::UInt64, DataType::Int64);
            }
            inputs.push(self.as_outputs(
                branch,
                &outputs,
                &[(Typed::bigint(nth).expr, &side), (number, &row)],
            )?);
        }
        let (mut plan, mut order) = (plan::union(inputs)?, Vec::new());
        match (op, is_all) {
            (SetOperator::Union, true) if is_ordered => {
                order =
                    [side, row].map(|it| SortTerm::ascending(Typed::new(it, Type::BigInt))).into()
            }
            (SetOperator::Union, true) => {}
            (SetOperator::Union, false) => {
                plan = self.distinct(
                    plan,
                    outputs.iter_mut().map(|output| &mut output.value).collect(),
                    Vec::new(),
                )?
            }
            _ => {
                plan =
                    self.by_counts(plan, &mut outputs, side, op == SetOperator::Intersect, is_all)?
            }
        }
        Ok(Relation { plan, outputs, order })
    }

    /// Creates the output columns, with the first branch's names and the common types of all
    /// branches.
    pub(super) fn common_outputs(
        &mut self,
        branches: &[&Relation],
        what: &str,
    ) -> Result<Vec<Output>> {
        if branches.iter().any(|branch| branch.outputs.len() != branches[0].outputs.len()) {
            return Err(SqlState::SyntaxError
                .error(format!("each query of a {what} must have the same number of columns")));
        }
        let mut outputs = Vec::new();
        for (nth, first) in branches[0].outputs.iter().enumerate() {
            let values = branches.iter().map(|branch| &branch.outputs[nth].value);
            let (ty, mut shown) = Self::common_type(values.clone(), what)?;
            if ty.is_numeric()
                && values.into_iter().all(|value| {
                    value.shown == Shown::BigInt || value.ty.is_integer() || value.is_null()
                })
            {
                shown = Shown::BigInt;
            }
            let expr = Expr::Column(self.fresh_column(&first.name, ty.arrow()));
            outputs.push(Output {
                value: Typed { expr, ty, shown },
                name: first.name.clone(),
                label: first.label.clone(),
            });
        }
        Ok(outputs)
    }

    /// Projects a branch's rows into the columns of `outputs`, followed by the extra columns in
    /// `more`.
    pub(super) fn as_outputs(
        &mut self,
        branch: Relation,
        outputs: &[Output],
        more: &[(Expr, &Expr)],
    ) -> Result<LogicalPlan> {
        let mut pairs = Vec::new();
        for (own, common) in branch.outputs.into_iter().zip(outputs) {
            pairs.push((self.cast(own.value, &common.value.ty)?.expr, &common.value.expr));
        }
        let named = |(expr, column): (Expr, &Expr)| {
            plan::named(expr, column.try_as_col().expect("it is one"))
        };
        plan::project(
            branch.plan,
            pairs.into_iter().chain(more.iter().cloned()).map(named).collect(),
        )
    }

    /// Plans INTERSECT or EXCEPT by counting how often each row occurs on each side.
    fn by_counts(
        &mut self,
        plan: LogicalPlan,
        outputs: &mut [Output],
        side: Expr,
        intersects: bool,
        is_all: bool,
    ) -> Result<LogicalPlan> {
        let columns = ["left", "right"].map(|hint| self.fresh_column(hint, DataType::Int64));
        let count = |(nth, column)| {
            let own =
                plan::case(vec![(side.clone().eq(Typed::bigint(nth).expr), side.clone())], None);
            plan::named(count_udaf().call(vec![own]), column)
        };
        let calls = (0..).zip(&columns).map(count).collect();
        let mut plan = self.distinct(
            plan,
            outputs.iter_mut().map(|output| &mut output.value).collect(),
            calls,
        )?;
        let (counts, zero) = (
            columns.map(|column| Typed::new(Expr::Column(column), Type::BigInt)),
            Typed::bigint(0).expr,
        );
        if !intersects && !is_all {
            return plan::filter(plan, vec![counts[1].expr.clone().eq(zero)]);
        }
        let times = self.call(if intersects { "least" } else { "-" }, counts.into())?;
        if !is_all {
            return plan::filter(plan, vec![times.expr.gt(zero)]);
        }
        self.in_frame(Place::SELECT, |this| {
            let repeats = this.call("generate_series", vec![Typed::bigint(1), times])?;
            this.attach(&mut plan, repeats.expr)
        })?;
        Ok(plan)
    }
}
