//! Comparisons: of values and of rows, with BETWEEN and IN, and with ANY and ALL of an array.

use datafusion::logical_expr::{Expr, Operator, binary_expr, lit};
use datafusion::sql::sqlparser::ast;
use keelstore_core::{Error, Result, SqlState};

use super::casts::with_datum;
use super::expr::{not, unparenthesized};
use super::literal::constant;
use super::{Binder, Shown, Typed};
use crate::exec::plan;
use crate::postgres_semantics::types::{Datum, Type, common_type, compare};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quantifier {
    Any,
    All,
}

pub(super) fn comparison(name: &str) -> Option<Operator> {
    Some(match name {
        "=" => Operator::Eq,
        "<>" | "!=" => Operator::NotEq,
        "<" => Operator::Lt,
        "<=" => Operator::LtEq,
        ">" => Operator::Gt,
        ">=" => Operator::GtEq,
        "IS DISTINCT FROM" => Operator::IsDistinctFrom,
        "IS NOT DISTINCT FROM" | "<=>" => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

fn no_comparison(left: &Type, op: Operator, right: &Type) -> Error {
    let op = if op == Operator::NotEq { "<>".to_owned() } else { op.to_string() };
    SqlState::UndefinedFunction
        .error(format!("operator does not exist: {left} {op} {right}; cast one side"))
}

pub(super) fn unknown_truth() -> Expr {
    Typed::null(Type::Boolean).expr
}

pub(super) fn any_of(terms: Vec<Expr>) -> Expr {
    plan::balanced(terms, Expr::or).unwrap_or(lit(false))
}

pub(super) fn all_of(terms: Vec<Expr>) -> Expr {
    plan::balanced(terms, Expr::and).unwrap_or(lit(true))
}

/// The type in which two values are compared.
pub(super) fn compared_as(left: &Type, op: Operator, right: &Type) -> Result<Type> {
    // Clients are told that an enum is text, and so send its labels as text.
    let is_label =
        matches!((left, right), (Type::Enum(_), Type::Text) | (Type::Text, Type::Enum(_)));
    if is_label && matches!(op, Operator::Eq | Operator::NotEq) {
        return Ok(Type::Text);
    }
    let common = common_type([left, right], "").map_err(|_| no_comparison(left, op, right))?;
    let has_literal = *left == Type::Unknown || *right == Type::Unknown;
    Ok(match (left.digits(), right.digits(), common) {
        (Some(a), Some(b), common) if !common.is_integer() => {
            Type::decimal(a.0.max(b.0).into(), a.1.max(b.1).into())
        }
        (.., Type::Unknown) => Type::Text,
        (.., Type::Char) if *right == Type::Text => Type::Text,
        (.., common) if has_literal => common.unbounded(),
        (.., Type::Real) if left != right => Type::Double,
        (.., Type::Jsonb) if left != right => Type::Json,
        (.., common) => common,
    })
}

impl Binder<'_> {
    /// Returns a key that Arrow orders, groups and joins in the way that PostgreSQL does the value.
    pub(super) fn key(&mut self, value: Typed) -> Typed {
        if value.ty.needs_key() { self.internal("$key", vec![value], Type::Bytea) } else { value }
    }

    /// A key that only tells equal values from others. An enum's label is one, and a scan can test it.
    fn equality_key(&mut self, value: Typed) -> Typed {
        if matches!(value.ty, Type::Enum(_)) { value } else { self.key(value) }
    }

    /// Converts a constant to the type that it is compared with, if that is lossless. A scan can
    /// then test the column without a cast.
    fn narrowed(&self, value: &Typed, to: &Type) -> Option<Typed> {
        let keeps_order = match (to, &value.ty) {
            (Type::Real, Type::Double) | (Type::Date, Type::Timestamp | Type::TimestampTz) => true,
            (Type::Timestamp, Type::TimestampTz) => self.context.zone.fixed_offset().is_some(),
            (own, wide) => {
                own != wide && own.digits().is_some() && (wide.is_integer() || wide.is_numeric())
            }
        };
        let narrow = keeps_order.then(|| self.convert_constant(value, to).ok())???;
        let back = self.convert_constant(&narrow, &value.ty).ok()??;
        let is_same =
            with_datum(value, |own| with_datum(&back, |back| compare(&own, &back, &value.ty)));
        is_same.ok()???.is_eq().then_some(narrow)
    }

    /// Casts a value to the type in which it is compared with one of type `other`.
    fn toward(&mut self, value: Typed, op: Operator, other: &Type) -> Result<Typed> {
        let ty = compared_as(other, op, &value.ty)?;
        let value = self.cast(value, &ty)?;
        Ok(self.narrowed(&value, other).unwrap_or(value))
    }

    /// A VARCHAR that meets a CHAR is compared as one, without the spaces at its end. TEXT is not.
    fn beside(&mut self, value: Typed, other: &Type) -> Result<Typed> {
        let is_varchar =
            value.ty == Type::Text && matches!(value.shown, Shown::Varchar | Shown::Sized(_));
        if is_varchar && *other == Type::Char { self.cast(value, other) } else { Ok(value) }
    }

    pub(super) fn compare(&mut self, op: Operator, left: Typed, right: Typed) -> Result<Expr> {
        let mut left = self.beside(left, &right.ty)?;
        let mut right = self.beside(right, &left.ty)?;
        compared_as(&left.ty, op, &right.ty)?;
        if left.constant().is_some() && right.constant().is_none() {
            left = self.toward(left, op, &right.ty)?;
            right = self.cast(right, &left.ty)?;
        } else {
            right = self.toward(right, op, &left.ty)?;
            left = self.cast(left, &right.ty)?;
        }
        let is_distinction = matches!(op, Operator::IsDistinctFrom | Operator::IsNotDistinctFrom);
        if left.is_null() {
            std::mem::swap(&mut left, &mut right);
        }
        Ok(match op {
            Operator::IsDistinctFrom if right.is_null() => left.expr.is_not_null(),
            _ if right.is_null() && is_distinction => left.expr.is_null(),
            _ if is_distinction || matches!(op, Operator::Eq | Operator::NotEq) => {
                binary_expr(self.equality_key(left).expr, op, self.equality_key(right).expr)
            }
            _ => binary_expr(self.key(left).expr, op, self.key(right).expr),
        })
    }

    /// Compares two rows field by field, up to the first field that decides the result. A single
    /// value counts as a row with one field.
    pub(super) fn compare_rows(
        &mut self,
        op: Operator,
        left: Vec<Typed>,
        right: Vec<Typed>,
    ) -> Result<Expr> {
        let (mut left, mut right) = (left, right);
        if left.len() != right.len() {
            // A row constructor can be compared with a single value of a row type.
            match (&left[..], &right[..]) {
                ([row], _) if row.ty.fields().len() == right.len() => {
                    right = vec![self.row_of(right)?]
                }
                (_, [row]) if row.ty.fields().len() == left.len() => {
                    left = vec![self.row_of(left)?]
                }
                _ => {
                    return Err(SqlState::SyntaxError
                        .error("the two sides of a comparison have different numbers of values"));
                }
            }
        }
        let mut pairs = left.into_iter().zip(right);
        let strict = match op {
            Operator::Lt | Operator::LtEq => Operator::Lt,
            Operator::Gt | Operator::GtEq => Operator::Gt,
            _ => {
                let terms = pairs
                    .map(|(left, right)| self.compare(op, left, right))
                    .collect::<Result<_>>()?;
                return Ok(if matches!(op, Operator::Eq | Operator::IsNotDistinctFrom) {
                    all_of(terms)
                } else {
                    any_of(terms)
                });
            }
        };
        let (left, right) = pairs
            .next_back()
            .ok_or_else(|| Error::unsupported("rows with no fields cannot be compared"))?;
        let mut rest = self.compare(op, left, right)?;
        for (left, right) in pairs.rev() {
            let (left, right) = (self.once(left), self.once(right));
            let copies = (self.again(&left)?, self.again(&right)?);
            rest = self
                .compare(strict, copies.0, copies.1)?
                .or(self.compare(Operator::Eq, left, right)?.and(rest));
        }
        Ok(rest)
    }

    pub(super) fn compare_written(
        &mut self,
        name: &str,
        left: &ast::Expr,
        right: &ast::Expr,
    ) -> Result<Typed> {
        let (op, left) = (comparison(name).expect("it is one"), self.operand(left)?);
        let right = match unparenthesized(right) {
            ast::Expr::Subquery(query) if left.len() > 1 => self.row_subquery(query)?,
            _ => self.operand(right)?,
        };
        self.compare_rows(op, left, right).map(Typed::boolean)
    }

    /// Binds IS NULL or IS NOT NULL. A row IS NULL if all its fields are NULL, and IS NOT NULL if
    /// none is.
    pub(super) fn null_test(
        &mut self,
        operand: &ast::Expr,
        test: fn(Expr) -> Expr,
    ) -> Result<Typed> {
        let mut values = self.operand(operand)?;
        if matches!(&values[..], [row] if matches!(row.ty, Type::Record(_))) {
            values = self.fields(values.remove(0))?.into_iter().map(|field| field.value).collect();
        }
        let terms = values.into_iter().map(|value| Ok(test(self.resolved(value)?.expr)));
        terms.collect::<Result<_>>().map(all_of).map(Typed::boolean)
    }

    /// Binds an operand that is used several times, and must have the same value each time.
    fn shared_operand(&mut self, operand: &ast::Expr) -> Result<Vec<Typed>> {
        Ok(self.operand(operand)?.into_iter().map(|value| self.once(value)).collect())
    }

    pub(super) fn copies(&mut self, values: &[Typed]) -> Result<Vec<Typed>> {
        values.iter().map(|value| self.again(value)).collect()
    }

    pub(super) fn between(
        &mut self,
        operand: &ast::Expr,
        low: &ast::Expr,
        high: &ast::Expr,
    ) -> Result<Typed> {
        // The parser marks SYMMETRIC as a prefix of the lower bound.
        let (low, is_symmetric) = if let ast::Expr::Prefixed { value, .. } = low {
            (&**value, true)
        } else {
            (low, false)
        };
        let (value, low, high) =
            (self.shared_operand(operand)?, self.shared_operand(low)?, self.shared_operand(high)?);
        let mut within = |low: &[Typed], high: &[Typed]| -> Result<Expr> {
            let copies =
                (self.copies(&value)?, self.copies(low)?, self.copies(&value)?, self.copies(high)?);
            Ok(self.compare_rows(Operator::GtEq, copies.0, copies.1)?.and(self.compare_rows(
                Operator::LtEq,
                copies.2,
                copies.3,
            )?))
        };
        let ascending = within(&low, &high)?;
        Ok(Typed::boolean(if is_symmetric {
            ascending.or(within(&high, &low)?)
        } else {
            ascending
        }))
    }

    pub(super) fn in_list(&mut self, operand: &ast::Expr, list: &[ast::Expr]) -> Result<Typed> {
        let mut left = self.shared_operand(operand)?;
        if left.len() != 1 {
            let mut terms = Vec::new();
            for item in list {
                let (left, right) = (self.copies(&left)?, self.operand(item)?);
                terms.push(self.compare_rows(Operator::Eq, left, right)?);
            }
            return Ok(Typed::boolean(any_of(terms)));
        }
        let (mut left, mut items) = (left.remove(0), self.exprs(list)?);
        // With several items, find the common type of all the values first. It decides the type of
        // untyped literals.
        let common = common_type([&left].into_iter().chain(&items).map(|value| &value.ty), "")
            .ok()
            .filter(|_| items.len() > 1);
        if let Some(common) = common.map(|ty| ty.unbounded()).filter(|ty| *ty != Type::Unknown) {
            let mut meet = |value: Typed| {
                if value.ty == Type::Unknown
                    || common.is_float()
                    || matches!(common, Type::Char | Type::Text) && value.constant().is_some()
                {
                    self.cast(value, &common)
                } else {
                    Ok(value)
                }
            };
            (left, items) = (meet(left)?, items.into_iter().map(meet).collect::<Result<_>>()?);
        }
        self.is_among(left, items)
    }

    fn is_among(&mut self, left: Typed, items: Vec<Typed>) -> Result<Typed> {
        // `lists` groups the constant items by the type in which they are compared.
        let (mut lists, mut terms, mut has_null) =
            (Vec::<(Type, Vec<Expr>)>::new(), Vec::new(), false);
        for item in items {
            if item.constant().is_none()
                || (left.ty == Type::Char) != (item.ty == Type::Char) && item.ty != Type::Unknown
            {
                let left = self.again(&left)?;
                terms.push(self.compare(Operator::Eq, left, item)?);
                continue;
            }
            let item = self.toward(item, Operator::Eq, &left.ty)?;
            let (ty, key) = (item.ty.clone(), self.equality_key(item));
            match lists.iter_mut().find(|list| list.0 == ty) {
                _ if key.is_null() => has_null = true,
                Some(list) => list.1.push(key.expr),
                None => lists.push((ty, vec![key.expr])),
            }
        }
        for (ty, mut list) in lists {
            let left = self.again(&left).and_then(|left| self.cast(left, &ty))?;
            // An IN list compares floats by their bits, which differ between 0.0 and -0.0.
            let zeros = ty.is_float().then(|| {
                [0.0, -0.0].map(|zero| constant(Datum::Float(zero), ty.clone()).map(|it| it.expr))
            });
            let zeros = zeros.into_iter().flatten().collect::<Result<Vec<_>>>()?;
            if zeros.iter().any(|zero| list.contains(zero)) {
                list.extend(zeros);
            }
            let key = self.equality_key(left).expr;
            terms.push(if list.len() == 1 {
                key.eq(list.remove(0))
            } else {
                key.in_list(list, false)
            });
        }
        terms.extend(has_null.then(unknown_truth));
        Ok(Typed::boolean(any_of(terms)))
    }

    /// Applies any operator that returns a boolean to two rows or values.
    pub(super) fn test(&mut self, name: &str, left: Vec<Typed>, right: Vec<Typed>) -> Result<Expr> {
        if let Some(op) = comparison(name) {
            return self.compare_rows(op, left, right);
        }
        let result = self.call(name, [left, right].concat())?;
        Ok(self.coerce(result, &Type::Boolean, "ANY or ALL")?.expr)
    }

    pub(super) fn quantified(
        &mut self,
        left: &ast::Expr,
        name: &str,
        quantifier: Quantifier,
        right: &ast::Expr,
    ) -> Result<Typed> {
        if let ast::Expr::Subquery(query) = right {
            return self.quantified_subquery(left, name, quantifier, query);
        }
        let left = self.expr(left)?;
        let is_quoted = |item: &ast::Expr| matches!(item, ast::Expr::Value(it) if matches!(it.value, ast::Value::SingleQuotedString(_) | ast::Value::Null));
        let mut array = match right {
            // A parameter that is a JSON array of strings has this form. Its elements take the type
            // of the left side.
            ast::Expr::Array(array)
                if left.ty != Type::Unknown && array.elem.iter().all(is_quoted) =>
            {
                self.array(&array.elem, Some(&left.ty.unbounded()))?
            }
            _ => self.expr(right)?,
        };
        if array.ty == Type::Unknown {
            let element =
                if left.ty == Type::Unknown { Type::Text } else { left.ty.innermost().unbounded() };
            array =
                self.cast_as_written(array, &super::type_name::TypeName::plain(element.array()))?;
        }
        if array.ty.element().is_none() {
            return Err(SqlState::WrongObjectType
                .error(format!("ANY and ALL take an array or a subquery, not {}", array.ty)));
        }
        let (is_all, element, left) =
            (quantifier == Quantifier::All, array.ty.innermost().clone(), self.once(left));
        // `x <> ALL (a)` is `NOT x = ANY (a)`.
        let op = comparison(name).map(|op| if is_all { op.negate().unwrap_or(op) } else { op });
        let each = |items: Datum| {
            items
                .list()
                .iter()
                .map(|item| constant(item.borrowed(), element.clone()))
                .collect::<Result<Vec<_>>>()
        };
        let is_listed = !array.is_null()
            && array.ty.dimensions() == 1
            && op.is_none_or(|op| op == Operator::Eq);
        let items = if is_listed { with_datum(&array, each)? } else { None };
        self.count(items.as_ref().map_or(0, Vec::len) as u64)?;
        match (op, items) {
            (Some(_), Some(items)) => {
                let ty = compared_as(&left.ty, Operator::Eq, &element)?;
                let left = if left.ty == Type::Unknown { self.cast(left, &ty)? } else { left };
                Ok(not(self.is_among(left, items)?, is_all))
            }
            (Some(op), None) => Ok(not(self.any_element(left, op, array)?, is_all)),
            (None, Some(items)) => {
                let terms = items.into_iter().map(|item| {
                    self.again(&left).and_then(|left| self.test(name, vec![left], vec![item]))
                });
                Ok(Typed::boolean(terms.collect::<Result<_>>().map(if is_all {
                    all_of
                } else {
                    any_of
                })?))
            }
            (None, None) => self.quantified_elements(left, name, quantifier, array),
        }
    }

    fn any_element(&mut self, left: Typed, op: Operator, array: Typed) -> Result<Typed> {
        let ty = compared_as(&left.ty, op, array.ty.innermost())?;
        let array_type = (0..array.ty.dimensions()).fold(ty.clone(), |ty, _| ty.array());
        // A mask of the orderings that pass: one bit each for less, equal and greater.
        let orders = match op {
            Operator::Lt => 0b001,
            Operator::LtEq => 0b011,
            Operator::Eq => 0b010,
            Operator::NotEq => 0b101,
            Operator::GtEq => 0b110,
            Operator::Gt => 0b100,
            _ => return super::unsupported(format!("{op} with ANY or ALL")),
        };
        let args = vec![self.cast(left, &ty)?, self.cast(array, &array_type)?, Typed::int(orders)];
        Ok(self.internal("$any", args, Type::Boolean))
    }
}
