//! Joins.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, Operator, lit};
use datafusion::sql::sqlparser::ast::{JoinConstraint, JoinOperator};
use keelstore_core::{Result, SqlState};

use super::compare::all_of;
use super::condition::terms;
use super::expr::idents;
use super::from::{Source, joined_order};
use super::scope::{Place, Scope, find};
use super::steps::in_order;
use super::subquery::has_one_row;
use super::{Binder, Output, unsupported};
use crate::exec::inner_join_lateral;
use crate::exec::plan::{self, Apply, ApplyKind};
use crate::parser::identifier;

fn kind_of(operator: &JoinOperator) -> Result<(JoinType, &JoinConstraint)> {
    use JoinOperator as J;
    Ok(match operator {
        J::CrossJoin(on @ JoinConstraint::None) => (JoinType::Inner, on),
        J::Join(JoinConstraint::None) | J::Inner(JoinConstraint::None) => {
            (JoinType::Inner, &JoinConstraint::None)
        }
        J::Join(on) | J::Inner(on) => (JoinType::Inner, on),
        J::Left(on) | J::LeftOuter(on) => (JoinType::Left, on),
        J::Right(on) | J::RightOuter(on) => (JoinType::Right, on),
        J::FullOuter(on) => (JoinType::Full, on),
        J::Semi(on) | J::LeftSemi(on) => (JoinType::LeftSemi, on),
        J::Anti(on) | J::LeftAnti(on) => (JoinType::LeftAnti, on),
        J::RightSemi(on) => (JoinType::RightSemi, on),
        J::RightAnti(on) => (JoinType::RightAnti, on),
        J::CrossApply | J::OuterApply => return unsupported("APPLY, unlike LATERAL,"),
        J::AsOf { .. } => return unsupported("ASOF JOIN"),
        _ => return unsupported("this kind of JOIN"),
    })
}

/// The columns that USING names, or that the sides of a NATURAL join share.
fn shared_columns(
    left: &Scope,
    right: &Scope,
    constraint: &JoinConstraint,
) -> Result<Vec<[Output; 2]>> {
    let names: Vec<_> = match constraint {
        JoinConstraint::Using(names) => {
            names.iter().flat_map(|name| idents(name).pop()).map(|name| identifier(&name)).collect()
        }
        JoinConstraint::Natural => left
            .columns
            .iter()
            .map(|own| own.name.clone())
            .filter(|name| right.columns.iter().any(|other| other.name == *name))
            .collect(),
        _ => Vec::new(),
    };
    let (mut seen, mut pairs) = (HashSet::new(), Vec::new());
    for name in &names {
        let of = |scope: &Scope, side: &str| {
            let missing = || {
                SqlState::UndefinedColumn
                    .error(format!("column {name:?} of USING does not exist in the {side} table"))
            };
            find(scope.columns.iter(), name)?.cloned().ok_or_else(missing)
        };
        pairs.push([of(left, "left")?, of(right, "right")?]);
        if !seen.insert(name) {
            return Err(
                SqlState::DuplicateColumn.error(format!("USING names column {name:?} twice"))
            );
        }
    }
    Ok(pairs)
}

impl Binder<'_> {
    pub(super) fn join(
        &mut self,
        mut left: Source,
        mut right: Source,
        operator: &JoinOperator,
    ) -> Result<Source> {
        let (kind, constraint) = kind_of(operator)?;
        left.scope.check_apart_from(&right.scope)?;
        let (shared, mut merged, mut conditions) =
            (shared_columns(&left.scope, &right.scope, constraint)?, Vec::new(), Vec::new());
        for [own, other] in &shared {
            let both = vec![own.value.clone(), other.value.clone()];
            both.iter().try_for_each(|value| self.check_readable(value))?;
            self.column_types
                .extend(both.iter().filter_map(|value| {
                    Some((value.expr.try_as_col()?.clone(), value.ty.arrow()))
                }));
            if let Some(survey) = &mut self.survey {
                survey
                    .read
                    .extend(both.iter().filter_map(|value| value.expr.try_as_col().cloned()));
            }
            conditions.push(self.compare(Operator::Eq, own.value.clone(), other.value.clone())?);
            let (mut both, ..) = self.unify(both, "USING")?;
            let value = match kind {
                JoinType::Full => self.coalesce(both)?,
                _ => both.swap_remove(usize::from(kind == JoinType::Right)),
            };
            merged.push(Output { value, ..own.clone() });
        }
        if let JoinConstraint::On(condition) = constraint {
            let mut scopes =
                vec![std::mem::take(&mut left.scope), std::mem::take(&mut right.scope)];
            conditions.extend(
                self.seeing(&mut scopes, |this| this.clause(Some(condition), Place::plain("ON")))?,
            );
            (right.scope, left.scope) = (scopes.remove(1), scopes.remove(0));
        } else if *constraint == JoinConstraint::None && kind != JoinType::Inner {
            return Err(SqlState::SyntaxError.error("this JOIN needs ON or USING"));
        }
        for (side, is_optional) in [(&mut left, JoinType::Right), (&mut right, JoinType::Left)]
            .map(|(side, own)| (side, kind == own || kind == JoinType::Full))
        {
            if is_optional {
                self.mark_as_outer_joined(side)?;
            }
        }
        let order = if matches!(kind, JoinType::Inner | JoinType::Left) {
            joined_order(&left.plan, left.order, right.order)
        } else {
            Vec::new()
        };
        let mut plan = match kind {
            JoinType::Inner => self.inner_join(left.plan, right.plan, Some(all_of(conditions)))?,
            _ => self.outer_join(left.plan, right.plan, kind, all_of(conditions))?,
        };
        let scope = match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => left.scope,
            JoinType::RightSemi | JoinType::RightAnti => right.scope,
            _ => {
                self.materialize(&mut plan, merged.iter_mut().map(|output| &mut output.value))?;
                for (side, columns) in
                    [left.scope.columns, right.scope.columns].into_iter().enumerate()
                {
                    let is_shared = |column: &Output| {
                        shared.iter().any(|pair| {
                            pair[side].value == column.value && pair[side].name == column.name
                        })
                    };
                    merged.extend(columns.into_iter().filter(|column| !is_shared(column)));
                }
                left.scope.ranges.extend(right.scope.ranges);
                Scope { ranges: left.scope.ranges, columns: merged }
            }
        };
        self.spend(scope.columns.len() as u64 / 8)?;
        Ok(Source { plan, order, scope })
    }

    /// Gives the nullable side of an outer join a column that is NULL only where no row matched. A
    /// missing row is NULL as a whole, unlike a row whose columns are all NULL.
    fn mark_as_outer_joined(&mut self, side: &mut Source) -> Result<()> {
        let marker = self.fresh_column("found", DataType::Boolean);
        if side.scope.ranges.iter().any(|range| range.never_null.is_none()) {
            side.plan = plan::extend(
                std::mem::take(&mut side.plan),
                vec![plan::named(lit(true), &marker)],
            )?;
        }
        for range in &mut side.scope.ranges {
            range.is_outer_joined = true;
            range.never_null.get_or_insert_with(|| marker.clone());
        }
        Ok(())
    }

    pub(super) fn inner_join(
        &mut self,
        left: LogicalPlan,
        right: LogicalPlan,
        condition: Option<Expr>,
    ) -> Result<LogicalPlan> {
        let joined = if plan::depends_on(&right, &left) {
            inner_join_lateral(&left, &right, &self.fresh_name("key"))?
                .map_or_else(|| Apply::plan(left, right, ApplyKind::Inner), Ok)?
        } else if condition.as_ref().is_some_and(|condition| self.has_steps(condition)) {
            plan::join(left, right, JoinType::Inner, Vec::new())?
        } else {
            return self.plain_join(
                left,
                right,
                JoinType::Inner,
                condition.map(terms).unwrap_or_default(),
            );
        };
        self.filter(joined, condition)
    }

    fn plain_join(
        &mut self,
        left: LogicalPlan,
        right: LogicalPlan,
        kind: JoinType,
        on: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        self.spend(on.iter().map(plan::weight).sum())?;
        let on =
            on.into_iter().map(|term| self.with_outer_references(term, &[&left, &right])).collect();
        plan::join(left, right, kind, on)
    }

    /// Plans an outer, semi or anti join.
    fn outer_join(
        &mut self,
        mut left: LogicalPlan,
        mut right: LogicalPlan,
        kind: JoinType,
        condition: Expr,
    ) -> Result<LogicalPlan> {
        let on = terms(condition);
        if plan::depends_on(&right, &left) {
            return match kind {
                JoinType::Left => self.left_join_lateral(left, right, on),
                _ => Err(SqlState::InvalidColumnReference.error(
                    "a LATERAL item can name the other side only in an inner or a LEFT JOIN",
                )),
            };
        }
        // A subquery that refers to only one side becomes a column of that side.
        let mut sides = Vec::new();
        for step in on
            .iter()
            .flat_map(in_order)
            .map(|column| Expr::Column(column.clone()))
            .filter(|column| self.has_steps(column))
        {
            let read = self.columns_read(&step);
            match (
                [&left, &right].map(|side| read.iter().any(|column| plan::has(side, column))),
                kind,
            ) {
                ([true, true], JoinType::Left) => return self.left_join_lateral(left, right, on),
                ([true, true], JoinType::Right) => return self.left_join_lateral(right, left, on),
                ([true, true], _) => {
                    return unsupported(
                        "a subquery that names both sides in the ON of such a JOIN",
                    );
                }
                ([is_left, _], _) => sides.push((step, is_left)),
            }
        }
        for (step, is_left) in sides {
            self.attach(if is_left { &mut left } else { &mut right }, step)?;
        }
        self.plain_join(left, right, kind, on)
    }

    fn left_join_lateral(
        &mut self,
        left: LogicalPlan,
        right: LogicalPlan,
        on: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        if on.is_empty() && has_one_row(&right) {
            return self.inner_join(left, right, None);
        }
        let right = self.filter(right, Some(all_of(on)))?;
        match Self::joinable(&left, &right, None)? {
            Some((right, on)) => plan::join(left, right, JoinType::Left, on),
            None => Apply::plan(left, right, ApplyKind::Left),
        }
    }
}
