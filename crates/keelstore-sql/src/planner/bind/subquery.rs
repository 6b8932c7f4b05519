//! Subqueries in expressions. An uncorrelated subquery runs once, before the statement.

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{self, Query};
use keelstore_core::{Result, SqlState};

use super::aggregate::Over;
use super::compare::{Quantifier, comparison, unknown_truth};
use super::condition::passing;
use super::expr::not;
use super::order::Limit;
use super::scope::Place;
use super::steps::{Step, in_order};
use super::{Binder, Output, Relation, Typed};
use crate::exec::{InitPlan, plan};
use crate::postgres_semantics::types::Type;

pub(super) fn has_one_row(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::EmptyRelation(empty) => empty.produce_one_row,
        LogicalPlan::Aggregate(step) => step.group_expr.is_empty(),
        LogicalPlan::Projection(_) | LogicalPlan::Window(_) | LogicalPlan::Sort(_) => {
            has_one_row(plan.inputs()[0])
        }
        _ => false,
    }
}

pub(super) fn is_correlated(plan: &LogicalPlan) -> bool {
    !plan::outer_columns(plan).is_empty()
}

fn names_outer_column(expr: &Expr) -> bool {
    plan::contains(expr, |node| matches!(node, Expr::OuterReferenceColumn(..)))
}

impl Binder<'_> {
    fn only_output(&mut self, relation: &mut Relation) -> Result<Typed> {
        match relation.outputs.pop().filter(|_| relation.outputs.is_empty()) {
            Some(output) => self.resolved(output.value),
            None => Err(SqlState::SyntaxError
                .error("a subquery that is used as a value must give one column")),
        }
    }

    /// Returns `value`, which is computed on the one-row plan `row`, as an expression of the
    /// enclosing query.
    fn of_one_row(&mut self, row: LogicalPlan, value: Typed) -> Result<Typed> {
        if !is_correlated(&row) && !names_outer_column(&value.expr) && value.constant().is_none() {
            let name = self.fresh_name("subquery");
            return Ok(value.with_expr(InitPlan::expr(
                name.clone(),
                plan::project(row, vec![value.expr.clone().alias(name)])?,
            )));
        }
        let columns: Vec<_> = in_order(&value.expr).into_iter().cloned().collect();
        for (column, field) in row.schema().columns().into_iter().zip(row.schema().fields()) {
            self.column_types.insert(column, field.data_type().clone());
        }
        self.steps.add(Step::Value(row), columns);
        Ok(value.with_expr(plan::lower(value.expr.clone(), |_| true)))
    }

    /// Returns the value that `compute` builds from aggregates over all of `rows`.
    fn summary(
        &mut self,
        rows: LogicalPlan,
        compute: impl FnOnce(&mut Self, &Over) -> Result<Typed>,
    ) -> Result<Typed> {
        let (row, value) = self.in_frame(Place::SELECT, |this| {
            let value = compute(this, &Over { level: this.frames.len() - 1, ..Over::default() })?;
            let calls = std::mem::take(&mut this.frame().aggregates);
            let calls =
                calls.into_iter().map(|(call, column)| plan::named(call, &column)).collect();
            Ok((plan::aggregate(rows, Vec::new(), calls)?, value))
        })?;
        self.of_one_row(row, value)
    }

    fn only_row(&mut self, mut relation: Relation, value: Typed) -> Result<Typed> {
        if has_one_row(&relation.plan) {
            return self.of_one_row(relation.plan, value);
        } else if !is_correlated(&relation.plan) {
            relation.plan = Limit::first(2).of(relation.plan, &[]);
        }
        self.summary(relation.plan, |this, all| {
            let (any, count) = (this.any_value(value, all), this.count_of(Typed::bigint(1), all)?);
            Ok(any.with_expr(
                this.internal("$only_row", vec![any.clone(), count], any.ty.clone()).expr,
            ))
        })
    }

    pub(super) fn scalar_subquery(&mut self, query: &Query) -> Result<Typed> {
        let mut relation = self.query(query)?;
        let value = self.only_output(&mut relation)?;
        self.only_row(relation, value)
    }

    /// Binds a subquery that returns one row, and returns that row's values.
    pub(super) fn row_subquery(&mut self, query: &Query) -> Result<Vec<Typed>> {
        let relation = self.query(query)?;
        let row =
            self.row_of(relation.outputs.iter().map(|output| output.value.clone()).collect())?;
        let row = self.only_row(relation, row)?;
        Ok(self.fields(row)?.into_iter().map(|field| field.value).collect())
    }

    pub(super) fn array_subquery(&mut self, query: &Query) -> Result<Typed> {
        let mut relation = self.query(query)?;
        let (value, order) = (self.only_output(&mut relation)?, relation.order);
        let array = self.summary(relation.plan, |this, all| {
            this.array_agg(value, &Over { order, ..all.clone() })
        })?;
        let empty = self.cast(Typed::quoted("{}"), &array.ty)?;
        Ok(array.with_expr(
            self.internal("$coalesce", vec![array.clone(), empty], array.ty.clone()).expr,
        ))
    }

    pub(super) fn exists(&mut self, query: &Query) -> Result<Typed> {
        let rows = match self.query(query)?.plan {
            LogicalPlan::Limit(limit)
                if limit.skip.is_none()
                    && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(Some(1..)))) =>
            {
                match &*limit.input {
                    LogicalPlan::Sort(sort) => (*sort.input).clone(),
                    input => input.clone(),
                }
            }
            rows => rows,
        };
        self.exists_where(rows, None).map(Typed::boolean)
    }

    fn exists_where(&mut self, rows: LogicalPlan, test: Option<Expr>) -> Result<Expr> {
        if is_correlated(&rows)
            || test.iter().flat_map(in_order).any(|column| !plan::has(&rows, column))
        {
            let column = self.fresh_column("exists", DataType::Boolean);
            self.steps.add(Step::Exists(rows, test), vec![column.clone()]);
            return Ok(Expr::Column(column));
        }
        let first = Limit::first(1).of(plan::filter(rows, Vec::from_iter(test))?, &[]);
        let has_row = |this: &mut Self, all: &Over| {
            Ok(Typed::boolean(this.count_of(Typed::bigint(1), all)?.expr.gt(Typed::bigint(0).expr)))
        };
        Ok(self.summary(first, has_row)?.expr)
    }

    pub(super) fn quantified_subquery(
        &mut self,
        left: &ast::Expr,
        name: &str,
        quantifier: Quantifier,
        query: &Query,
    ) -> Result<Typed> {
        let (left, relation) = (self.operand(left)?, self.query(query)?);
        self.quantified_rows(left, name, quantifier, relation)
    }

    /// Binds ANY or ALL of an array for an operator that is not a comparison, as in
    /// `LIKE ANY (patterns)`.
    pub(super) fn quantified_elements(
        &mut self,
        left: Typed,
        name: &str,
        quantifier: Quantifier,
        array: Typed,
    ) -> Result<Typed> {
        let array = self.once(array);
        let copy = self.again(&array)?;
        let elements = self.in_frame(Place::SELECT, |this| {
            let (mut plan, mut element) = (plan::one_row(), this.call("unnest", vec![copy])?);
            element.expr = this.attach(&mut plan, element.expr)?;
            Ok(Relation { plan, outputs: vec![Output::new("element", element)], order: Vec::new() })
        })?;
        let result = self.quantified_rows(vec![left], name, quantifier, elements)?;
        Ok(Typed::boolean(plan::case(vec![(array.expr.is_not_null(), result.expr)], None)))
    }

    /// Binds ANY or ALL over a relation. ANY is true if some row passes the test, and otherwise
    /// NULL if the test is NULL for some row. ALL is the negation of ANY with the opposite test.
    fn quantified_rows(
        &mut self,
        left: Vec<Typed>,
        name: &str,
        quantifier: Quantifier,
        relation: Relation,
    ) -> Result<Typed> {
        let (mut relation, is_all) = (
            self.projected(Relation { order: Vec::new(), ..relation })?,
            quantifier == Quantifier::All,
        );
        let is_fixed = !is_correlated(&relation.plan);
        if is_fixed && plan::is_volatile(&relation.plan) {
            relation = self.shared(relation)?;
        }
        let left: Vec<_> = left.into_iter().map(|value| self.once(value)).collect();
        let (rows, right): (_, Vec<_>) =
            (relation.plan, relation.outputs.into_iter().map(|output| output.value).collect());
        self.spend(plan::plan_size(&rows))?;
        let copies = self.copies(&left)?;
        let test = self.test(name, copies, right.clone())?;
        let op = comparison(name).and_then(|op| if is_all { op.negate() } else { Some(op) });
        let (found, is_unknown) = match (op, &left[..], &right[..]) {
            (Some(op), [left], [right]) if is_fixed => {
                let found = match op {
                    Operator::Eq => self.exists_where(rows.clone(), Some(passing(test, is_all)))?,
                    _ => self.passes_an_extreme(left, op, right, &rows)?,
                };
                (found, self.meets_a_null(left, right, rows)?)
            }
            _ => (
                self.exists_where(rows.clone(), Some(passing(test.clone(), is_all)))?,
                self.exists_where(rows, Some(test.is_null()))?,
            ),
        };
        Ok(not(Typed::boolean(found.or(is_unknown.and(unknown_truth()))), is_all))
    }

    /// Evaluates ANY against the minimum or maximum of `rows`. For example, a value is less than
    /// some row if it is less than the maximum.
    fn passes_an_extreme(
        &mut self,
        left: &Typed,
        op: Operator,
        right: &Typed,
        rows: &LogicalPlan,
    ) -> Result<Expr> {
        let extremes: &[_] = match op {
            Operator::Lt | Operator::LtEq => &["max"],
            Operator::Gt | Operator::GtEq => &["min"],
            _ => &["min", "max"],
        };
        let mut terms = Vec::new();
        for name in extremes {
            let (left, extreme) = (
                self.again(left)?,
                self.summary(rows.clone(), |this, all| this.extreme_of(name, right.clone(), all))?,
            );
            terms.push(self.compare(op, left, extreme)?.is_true());
        }
        Ok(super::compare::any_of(terms))
    }

    /// Whether some comparison of the value with a row has a NULL on either side.
    fn meets_a_null(&mut self, left: &Typed, right: &Typed, rows: LogicalPlan) -> Result<Expr> {
        // `has_null` is NULL if the subquery has no rows.
        let has_null = self
            .summary(rows, |this, all| {
                this.extreme_of("max", Typed::boolean(right.expr.clone().is_null()), all)
            })?
            .expr;
        let left = self.again(left)?;
        let is_null = if left.ty == Type::Unknown {
            datafusion::logical_expr::lit(left.is_null())
        } else {
            left.expr.is_null()
        };
        Ok(has_null.clone().is_not_null().and(has_null.or(is_null)))
    }
}
