//! CASE, and the functions that choose among their arguments.

use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, CaseWhen};
use keelstore_core::{Result, SqlState};

use super::compare::compared_as;
use super::scope::Place;
use super::type_name::TypeName;
use super::{Binder, Shown, Typed};
use crate::exec::{call_of, can_fail, plan};
use crate::postgres_semantics::types::Type;

impl Binder<'_> {
    /// Calls `bind` with set-returning functions disallowed. One in a branch would produce its rows
    /// whether or not the branch is taken.
    pub(super) fn in_branches<T>(
        &mut self,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outer = self.frame().place;
        let name = if outer.takes_aggregates && outer.takes_windows {
            "CASE or coalesce"
        } else {
            outer.name
        };
        self.in_place(Place { name, takes_sets: false, ..outer }, bind)
    }

    pub(super) fn case(
        &mut self,
        operand: Option<&ast::Expr>,
        branches: &[CaseWhen],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Typed> {
        self.in_branches(|this| {
            let operand = operand
                .map(|operand| this.expr(operand).and_then(|value| this.resolved(value)))
                .transpose()?;
            let (operand, mut conditions) = (operand.map(|value| this.once(value)), Vec::new());
            for CaseWhen { condition, .. } in branches {
                conditions.push(match &operand {
                    None => this.predicate(condition, "CASE")?,
                    Some(operand) => {
                        let (left, right) = (this.again(operand)?, this.expr(condition)?);
                        this.compare(Operator::Eq, left, right)?
                    }
                });
            }
            let otherwise = otherwise
                .map_or(Ok(Typed::null(Type::Unknown)), |otherwise| this.expr(otherwise))?;
            let results = this.exprs(branches.iter().map(|branch| &branch.result))?;
            this.choose(conditions, results, otherwise)
        })
    }

    pub(super) fn choose(
        &mut self,
        conditions: Vec<Expr>,
        results: Vec<Typed>,
        otherwise: Typed,
    ) -> Result<Typed> {
        // As in PostgreSQL, ELSE is considered first when the result type is chosen.
        let (mut results, ty, shown) = self.unify([vec![otherwise], results].concat(), "CASE")?;
        let otherwise =
            Some(results.remove(0)).filter(|value| !value.is_null()).map(|value| value.expr);
        let branches = conditions.into_iter().zip(results.into_iter().map(|value| value.expr));
        Ok(Typed { expr: plan::case(branches.collect(), otherwise), ty, shown })
    }

    pub(super) fn coalesce(&mut self, values: Vec<Typed>) -> Result<Typed> {
        let (mut values, ty, shown) = self.unify(values, "coalesce")?;
        if !matches!(ty, Type::Foreign(_))
            && values
                .iter()
                .skip(1)
                .all(|value| !can_fail(&value.expr) && !self.has_steps(&value.expr))
        {
            return Ok(Typed { shown, ..self.internal("$coalesce", values, ty) });
        }
        let (last, mut branches) = (values.pop().map(|value| value.expr), Vec::new());
        for value in values {
            let value = self.once(value);
            branches.push((self.again(&value)?.expr.is_not_null(), value.expr));
        }
        Ok(Typed {
            expr: if branches.is_empty() {
                last.expect("it has an argument")
            } else {
                plan::case(branches, last)
            },
            ty,
            shown,
        })
    }

    pub(super) fn null_if(&mut self, args: Vec<Typed>) -> Result<Typed> {
        let Ok([mut value, other]) = <[_; 2]>::try_from(args) else {
            return Err(SqlState::SyntaxError.error("nullif takes two arguments"));
        };
        // The result has the type that `=` coerces the first argument to. Integers and times of
        // different types are compared without coercion.
        let ty = compared_as(&value.ty, Operator::Eq, &other.ty)?;
        if value.ty == Type::Unknown || !value.ty.is_float() && ty.is_float() {
            value = self.cast(value, &ty)?;
        } else if value.ty.is_integer() && ty.is_numeric() {
            value = self.cast_as_written(value, &TypeName::plain(Type::Numeric))?;
        }
        let value = self.once(value);
        let copy = self.again(&value)?;
        let differs = self.compare(Operator::Eq, copy, other)?.is_not_true();
        Ok(Typed::new(plan::case(vec![(differs, value.expr)], None), value.ty))
    }

    /// Binds `greatest` or `least`.
    pub(super) fn extreme(&mut self, name: &str, values: Vec<Typed>) -> Result<Typed> {
        let (values, ty, shown) = self.unify(values, name)?;
        Ok(Typed { shown, ..self.internal(&format!("${name}"), values, ty) })
    }
}

/// Handles a CASE or a coalesce that is a NUMERIC only because its branches have different scales.
impl Binder<'_> {
    /// Returns the value as a decimal with the largest scale of any branch, and an expression for
    /// its actual scale.
    pub(super) fn as_decimal(&mut self, value: &Typed) -> Option<(Typed, Typed)> {
        let Shown::Places(scale) = value.shown else { return None };
        (value.ty == Type::Numeric && !value.expr.is_volatile()).then_some(())?;
        // A precision of 28 leaves ten digits of headroom for a sum.
        let ty = Type::Decimal { precision: 28_u8.max(scale), scale };
        let (digits, places) = self.decimal_branch(&value.expr, &ty)?;
        Some((Typed::new(digits, ty), Typed::new(places, Type::Int)))
    }

    fn decimal_branch(&mut self, expr: &Expr, ty: &Type) -> Option<(Expr, Expr)> {
        let own = match (expr, call_of(expr)) {
            (Expr::Case(case), _) => {
                let mut branches = (Vec::new(), Vec::new());
                for (when, then) in &case.when_then_expr {
                    let (digits, places) = self.decimal_branch(then, ty)?;
                    branches.0.push((*when.clone(), digits));
                    branches.1.push((*when.clone(), places));
                }
                let otherwise = case
                    .else_expr
                    .as_ref()
                    .map_or(Some(None), |it| self.decimal_branch(it, ty).map(Some))?
                    .unzip();
                return Some((
                    plan::case(branches.0, otherwise.0),
                    plan::case(branches.1, otherwise.1),
                ));
            }
            (_, Some((call, args))) if call.function.name == "$coalesce" => {
                let (digits, places): (Vec<_>, Vec<_>) =
                    args.iter().map(|arg| self.decimal_branch(arg, ty)).collect::<Option<_>>()?;
                let mut first = |all: Vec<Expr>, ty: &Type| {
                    self.internal(
                        "$coalesce",
                        all.into_iter().map(|expr| Typed::new(expr, ty.clone())).collect(),
                        ty.clone(),
                    )
                    .expr
                };
                return Some((first(digits, ty), first(places, &Type::Int)));
            }
            (_, Some((call, [arg]))) if call.function.name == "$cast" => {
                Typed::new(arg.clone(), call.args[0].clone())
            }
            (Expr::Literal(value, _), _) if value.is_null() => {
                return Some((Typed::null(ty.clone()).expr, Typed::null(Type::Int).expr));
            }
            (Expr::Literal(..), _) => self
                .cast_as_written(
                    Typed::new(expr.clone(), Type::Numeric),
                    &TypeName::plain(Type::Numeric),
                )
                .ok()?,
            _ => return None,
        };
        let (_, scale) =
            own.ty.digits().filter(|own| ty.digits().is_some_and(|wider| own.0 <= wider.0))?;
        let places =
            plan::case(vec![(own.expr.clone().is_not_null(), Typed::int(scale.into()).expr)], None);
        Some((self.cast(own, ty).ok()?.expr, places))
    }
}
