//! Dispatches each form of expression to the module that binds it.

use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CastKind, CeilFloorKind, DataType, DateTimeField, Ident, ObjectName,
    Spanned, UnaryOperator, Value, ValueWithSpan,
};
use keelstore_core::{Result, SqlState};
use keelstore_formats::excerpt;

use super::compare::{Quantifier, comparison};
use super::labels::trim_function;
use super::literal::number;
use super::type_name::TypeName;
use super::{Binder, Shown, Size, Typed, located, unsupported};
use crate::exec::plan;
use crate::postgres_semantics::types::Type;

pub(super) fn unparenthesized(expr: &ast::Expr) -> &ast::Expr {
    if let ast::Expr::Nested(inner) = expr { unparenthesized(inner) } else { expr }
}

pub(super) fn idents(name: &ObjectName) -> Vec<Ident> {
    name.0.iter().filter_map(|part| part.as_ident().cloned()).collect()
}

pub(super) fn not(value: Typed, is_negated: bool) -> Typed {
    if is_negated { Typed::boolean(Expr::Not(value.expr.into())) } else { value }
}

pub(super) fn operator_name(op: &BinaryOperator) -> String {
    match op {
        BinaryOperator::PGCustomBinaryOperator(path) => path.last().cloned().unwrap_or_default(),
        _ => op.to_string(),
    }
}

impl Binder<'_> {
    #[recursive::recursive]
    pub(super) fn expr(&mut self, expr: &ast::Expr) -> Result<Typed> {
        self.count(1)
            .and_then(|()| self.by_form(expr))
            .map_err(|error| located(error, || expr.span()))
    }

    pub(super) fn exprs<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e ast::Expr>,
    ) -> Result<Vec<Typed>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    /// Binds a boolean expression. `what` names the enclosing clause or operator in error messages.
    pub(super) fn predicate(&mut self, expr: &ast::Expr, what: &str) -> Result<Expr> {
        let value = self.expr(expr)?;
        self.coerce(value, &Type::Boolean, what)
            .map(|value| value.expr)
            .map_err(|error| located(error, || expr.span()))
    }

    fn call_on<'e>(
        &mut self,
        name: &str,
        args: impl IntoIterator<Item = &'e ast::Expr>,
    ) -> Result<Typed> {
        let args = self.exprs(args)?;
        self.call(name, args)
    }

    fn truth(&mut self, operand: &ast::Expr, test: fn(Expr) -> Expr) -> Result<Typed> {
        self.predicate(operand, "IS").map(test).map(Typed::boolean)
    }

    fn by_form(&mut self, expr: &ast::Expr) -> Result<Typed> {
        use ast::Expr as E;
        match expr {
            E::Identifier(name) => self.column(std::slice::from_ref(name)),
            E::CompoundIdentifier(parts) => self.column(parts),
            E::QualifiedWildcard(table, _) => self.whole_row(&idents(table)),
            E::Wildcard(_) => self.whole_row(&[]),
            E::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain),
            E::Nested(inner) => self.expr(inner),
            E::Value(value) => self.literal(&value.value),
            E::Interval(interval) => self.interval(interval),
            E::TypedString(typed) => {
                let value = self.literal(&typed.value.value)?;
                self.cast_as_written(value, &TypeName::of(&typed.data_type, self.path.as_ref())?)
            }
            E::Cast { kind, expr, data_type, array: false, format: None } => {
                self.cast_expr(kind, expr, data_type)
            }
            E::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or), .. } => {
                self.logical(expr, op)
            }
            E::BinaryOp { left, op: BinaryOperator::Overlaps, right } => self.overlaps(left, right),
            E::BinaryOp { left, op, right } => match operator_name(op) {
                name if comparison(&name).is_some() => self.compare_written(&name, left, right),
                name => self.call_on(&name, [&**left, right]),
            },
            E::UnaryOp { op, expr } => match (op, &**expr) {
                (UnaryOperator::Not, _) => {
                    Ok(not(Typed::boolean(self.predicate(expr, "NOT")?), true))
                }
                (
                    UnaryOperator::Minus,
                    E::Value(ValueWithSpan { value: Value::Number(digits, _), .. }),
                ) if !digits.starts_with('-') => number(&format!("-{digits}")),
                _ => self.call_on(&op.to_string(), [&**expr]),
            },
            E::IsNull(operand) => self.null_test(operand, Expr::is_null),
            E::IsNotNull(operand) => self.null_test(operand, Expr::is_not_null),
            E::IsTrue(operand) => self.truth(operand, Expr::is_true),
            E::IsNotTrue(operand) => self.truth(operand, Expr::is_not_true),
            E::IsFalse(operand) => self.truth(operand, Expr::is_false),
            E::IsNotFalse(operand) => self.truth(operand, Expr::is_not_false),
            E::IsUnknown(operand) => self.truth(operand, Expr::is_null),
            E::IsNotUnknown(operand) => self.truth(operand, Expr::is_not_null),
            E::Between { expr, negated, low, high } => {
                Ok(not(self.between(expr, low, high)?, *negated))
            }
            E::InList { expr, list, negated } => Ok(not(self.in_list(expr, list)?, *negated)),
            E::InSubquery { expr, subquery, negated } => {
                Ok(not(self.quantified_subquery(expr, "=", Quantifier::Any, subquery)?, *negated))
            }
            E::AnyOp { left, compare_op, right, .. } => {
                self.quantified(left, &operator_name(compare_op), Quantifier::Any, right)
            }
            E::AllOp { left, compare_op, right } => {
                self.quantified(left, &operator_name(compare_op), Quantifier::All, right)
            }
            E::Like { negated, any: false, expr, pattern, escape_char } => {
                self.matches("~~", expr, pattern, escape_char, *negated)
            }
            E::ILike { negated, any: false, expr, pattern, escape_char } => {
                self.matches("~~*", expr, pattern, escape_char, *negated)
            }
            E::SimilarTo { negated, expr, pattern, escape_char } => {
                self.matches("$similar", expr, pattern, escape_char, *negated)
            }
            E::AtTimeZone { timestamp, time_zone } => {
                self.call_on("timezone", [&**time_zone, timestamp])
            }
            E::Extract { field, expr, .. } => {
                let args = vec![
                    Typed::quoted(field.to_string().trim_matches(['\'', '"']).to_lowercase()),
                    self.expr(expr)?,
                ];
                self.call("extract", args)
            }
            E::Position { expr, r#in } => self.call_on("strpos", [&**r#in, expr]),
            E::Substring { expr, substring_from, substring_for, shorthand, .. } => {
                let mut args = self.exprs(
                    [Some(expr), substring_from.as_ref(), substring_for.as_ref()]
                        .into_iter()
                        .flatten()
                        .map(|it| &**it),
                )?;
                if substring_from.is_none() && substring_for.is_some() {
                    args.insert(1, Typed::int(1));
                }
                self.call(if *shorthand { "substr" } else { "substring" }, args)
            }
            E::Trim { trim_where, trim_what, expr, trim_characters } => {
                let characters =
                    trim_what.as_deref().into_iter().chain(trim_characters.iter().flatten());
                self.call_on(
                    trim_function(trim_where.as_ref()),
                    [&**expr].into_iter().chain(characters),
                )
            }
            E::Overlay { expr, overlay_what, overlay_from, overlay_for } => self.call_on(
                "overlay",
                [&**expr, overlay_what, overlay_from].into_iter().chain(overlay_for.as_deref()),
            ),
            E::Ceil { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call_on("ceil", [&**expr])
            }
            E::Floor { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call_on("floor", [&**expr])
            }
            E::Function(call) => self.function(call),
            E::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            E::Exists { subquery, negated } => Ok(not(self.exists(subquery)?, *negated)),
            E::Subquery(query) => self.scalar_subquery(query),
            E::Array(array) => self.array(&array.elem, None),
            E::Tuple(_) => self.row(expr),
            _ => unsupported(format!("the expression {}", excerpt(&expr.to_string()))),
        }
    }

    fn cast_expr(&mut self, kind: &CastKind, operand: &ast::Expr, to: &DataType) -> Result<Typed> {
        let name = TypeName::of(to, self.path.as_ref())?;
        let value = match (unparenthesized(operand), name.ty.element()) {
            (ast::Expr::Array(array), Some(element)) => self.array(&array.elem, Some(element))?,
            _ => self.expr(operand)?,
        };
        let spelled = to.to_string();
        if spelled.ends_with("\"char\"")
            && value.constant_text().is_none_or(|text| text.len() > 1)
            && !value.is_null()
            && value.ty != Type::Text
        {
            return unsupported("a cast to \"char\" of what is not one letter");
        }
        let shown = match (name.ty.innermost(), name.size) {
            (Type::Text | Type::Char, Some((length, _))) => {
                Shown::Sized(Size::Length(length as u32))
            }
            (Type::Time | Type::Timestamp | Type::TimestampTz, Some((places, _))) => {
                Shown::Sized(Size::Precision(places as u8))
            }
            (Type::Decimal { .. }, _) => Shown::Sized(Size::Digits),
            _ if spelled.starts_with("VARCHAR") || spelled.contains("VARYING") => Shown::Varchar,
            _ if spelled.ends_with("\"char\"") => Shown::Letter,
            _ if spelled.to_lowercase().trim_end_matches("[]").rsplit('.').next()
                == Some("oid") =>
            {
                Shown::Oid
            }
            _ => Shown::AsIs,
        };
        if let (Shown::Oid, Expr::Placeholder(param)) = (shown, &value.expr) {
            self.oid_params.extend(crate::parser::param_number(&param.id));
        }
        match kind {
            CastKind::Cast | CastKind::DoubleColon => {
                self.cast_as_written(value, &name).map(|value| Typed { shown, ..value })
            }
            CastKind::TryCast | CastKind::SafeCast => self.try_cast(value, &name),
        }
    }

    /// Binds a chain of ANDs, or a chain of ORs, as a balanced tree.
    fn logical(&mut self, mut chain: &ast::Expr, wanted: &BinaryOperator) -> Result<Typed> {
        let mut operands = Vec::new();
        while let ast::Expr::BinaryOp { left, op, right } = chain
            && op == wanted
        {
            operands.push(&**right);
            chain = left;
        }
        let (what, join): (_, fn(_, _) -> _) =
            if *wanted == BinaryOperator::And { ("AND", Expr::and) } else { ("OR", Expr::or) };
        let terms =
            operands.into_iter().chain([chain]).rev().map(|operand| self.predicate(operand, what));
        Ok(Typed::boolean(plan::balanced(terms.collect::<Result<_>>()?, join).unwrap_or(lit(true))))
    }

    fn matches(
        &mut self,
        name: &str,
        text: &ast::Expr,
        pattern: &ast::Expr,
        escape: &Option<ValueWithSpan>,
        is_negated: bool,
    ) -> Result<Typed> {
        let mut args = self.exprs([text, pattern])?;
        args.extend(escape.as_ref().map(|escape| self.literal(&escape.value)).transpose()?);
        Ok(not(self.call(name, args)?, is_negated))
    }

    /// Binds OVERLAPS. Each period is a start and an end, or a start and a length.
    fn overlaps(&mut self, left: &ast::Expr, right: &ast::Expr) -> Result<Typed> {
        let mut args = Vec::new();
        for period in [left, right] {
            let Ok([start, mut end]) = <[_; 2]>::try_from(self.operand(period)?) else {
                return Err(SqlState::SyntaxError.error("OVERLAPS takes two values on each side"));
            };
            if end.ty == Type::Interval {
                let sum = vec![self.again(&start)?, end];
                end = self.call("+", sum)?;
            }
            args.extend([start, end]);
        }
        self.call("overlaps", args)
    }
}
