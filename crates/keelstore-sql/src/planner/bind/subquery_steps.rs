//! Adds a correlated subquery to a plan: as a join where that returns the same rows, and otherwise
//! as an `Apply`, which can run any subquery.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, SubqueryAlias};
use keelstore_core::Result;

use super::order::Limit;
use super::steps::{Step, in_order};
use super::{Binder, TERMS_PER_STEP, Typed};
use crate::common::error::from_datafusion;
use crate::exec::plan::{self, Apply, ApplyKind};
use crate::exec::{inner_join_lateral, pull_up};

impl Binder<'_> {
    /// Adds a `column` that says whether the subquery has a row that passes the test. With a
    /// `condition`, the subquery runs only for the rows where that column is true.
    pub(super) fn with_exists(
        &mut self,
        mut plan: LogicalPlan,
        rows: LogicalPlan,
        test: Option<Expr>,
        condition: Option<Column>,
        column: &Column,
    ) -> Result<LogicalPlan> {
        let test = self.attach_test(&mut plan, &rows, test)?;
        if condition.is_none()
            && let Some((rows, on)) = Self::joinable(&plan, &rows, test.clone())?
            && on.iter().flat_map(in_order).any(|column| plan::has(&rows, column))
        {
            return self.marked(plan, rows, on, column);
        }
        let test = test.map(|test| self.with_outer_references(test, &[&rows]));
        let first = Limit::first(1).of(plan::filter(rows, Vec::from_iter(test))?, &[]);
        let count = self.fresh_column("count", DataType::Int64);
        let calls = vec![plan::named(plan::count_rows(), &count)];
        let counted = plan::aggregate(first, Vec::new(), calls)?;
        let found = plan::named(Expr::Column(count).gt(Typed::bigint(0).expr), column);
        Apply::plan(plan, plan::project(counted, vec![found])?, ApplyKind::Value(condition))
    }

    /// Extends each row of `plan` with the single row that the subquery `row` returns for it.
    pub(super) fn beside_each(
        &mut self,
        plan: LogicalPlan,
        row: LogicalPlan,
        condition: Option<Column>,
    ) -> Result<LogicalPlan> {
        if condition.is_none()
            && let Some(joined) = inner_join_lateral(&plan, &row, &self.fresh_name("key"))?
        {
            return Ok(joined);
        }
        Apply::plan(plan, row, ApplyKind::Value(condition))
    }

    fn attach_test(
        &mut self,
        plan: &mut LogicalPlan,
        rows: &LogicalPlan,
        test: Option<Expr>,
    ) -> Result<Option<Expr>> {
        let Some(test) = test else { return Ok(None) };
        self.spend(plan::weight(&test))?;
        self.attach_steps(plan, &test, &mut Vec::new())?;
        Ok(Some(self.with_outer_references(test, &[plan, rows])))
    }

    /// Decorrelates a subquery into the right side and the conditions of a join, if that is
    /// possible.
    pub(super) fn joinable(
        plan: &LogicalPlan,
        rows: &LogicalPlan,
        test: Option<Expr>,
    ) -> Result<Option<(LogicalPlan, Vec<Expr>)>> {
        Ok(pull_up(rows, plan)?.map(|(rows, conditions)| {
            let lowered = conditions
                .into_iter()
                .map(|condition| plan::lower(condition, |column| plan::has(plan, column)));
            (rows, lowered.chain(test).collect())
        }))
    }

    /// Plans a mark join whose result goes into `column`. DataFusion names that result `mark`, and
    /// qualifies it like the right side's columns.
    fn marked(
        &mut self,
        plan: LogicalPlan,
        rows: LogicalPlan,
        on: Vec<Expr>,
        column: &Column,
    ) -> Result<LogicalPlan> {
        let (alias, mut renamed) = (self.fresh_name("subquery"), Vec::<(Column, Column)>::new());
        for own in on
            .iter()
            .flat_map(in_order)
            .filter(|own| plan::has(&rows, own))
            .collect::<BTreeSet<_>>()
        {
            renamed.push((own.clone(), Column::from_name(self.fresh_name(&own.name))));
        }
        let rows = plan::project(
            rows,
            renamed.iter().map(|(own, new)| plan::named(Expr::Column(own.clone()), new)).collect(),
        )?;
        let rows = LogicalPlan::SubqueryAlias(
            SubqueryAlias::try_new(rows.into(), alias.as_str()).map_err(from_datafusion)?,
        );
        let qualified = |name: &str| Expr::Column(Column::new(Some(alias.as_str()), name));
        let rename = |node: &Expr| {
            renamed
                .iter()
                .find(|(own, _)| node.try_as_col() == Some(own))
                .map(|(_, new)| qualified(&new.name))
        };
        let on = on.iter().map(|condition| plan::replace(condition.clone(), rename)).collect();
        let exprs = [plan::columns(&plan), vec![plan::named(qualified("mark"), column)]].concat();
        plan::project(plan::join(plan, rows, JoinType::LeftMark, on)?, exprs)
    }

    /// Keeps the rows for which a condition is true. EXISTS and NOT EXISTS become a semi or an anti
    /// join where possible.
    pub(super) fn keep_where(
        &mut self,
        mut plan: LogicalPlan,
        condition: Expr,
    ) -> Result<LogicalPlan> {
        let (kind, found) = match &condition {
            Expr::Not(found) => (JoinType::LeftAnti, &**found),
            found => (JoinType::LeftSemi, found),
        };
        if let Some(Step::Exists(rows, test)) = found
            .try_as_col()
            .filter(|it| !plan::has(&plan, it))
            .and_then(|it| self.steps.of(it).cloned())
        {
            let test = self.attach_test(&mut plan, &rows, test)?;
            if let Some((rows, on)) = Self::joinable(&plan, &rows, test)? {
                self.spend(TERMS_PER_STEP)?;
                return plan::join(plan, rows, kind, on);
            }
        }
        let condition = self.attach(&mut plan, condition)?;
        plan::filter(plan, vec![condition])
    }
}
