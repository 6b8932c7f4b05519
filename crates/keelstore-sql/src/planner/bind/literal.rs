//! Literals, and parameters that have no value yet.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::sqlparser::ast::{self, Value};
use keelstore_core::{Result, SqlState};

use super::type_name::TypeName;
use super::{Binder, Typed, unsupported};
use crate::common::error::from_datafusion;
use crate::exec::direct::parameter;
use crate::parser::param_number;
use crate::postgres_semantics::functions::cast::unreadable;
use crate::postgres_semantics::functions::time::Unit;
use crate::postgres_semantics::types::{Datum, Numeric, Type, array_of};

pub(super) fn constant(value: Datum, ty: Type) -> Result<Typed> {
    let scalar = match (&value, &ty) {
        (&Datum::Int(value), Type::BigInt) => value.into(),
        (Datum::Text(text), Type::Text) => ScalarValue::Utf8View(Some(text.to_string())),
        _ => ScalarValue::try_from_array(&array_of(&ty, [value])?, 0).map_err(from_datafusion)?,
    };
    Ok(Typed::new(lit(scalar), ty))
}

/// Binds a numeric literal as the first type that it fits: INT, BIGINT, or a decimal.
pub(super) fn number(digits: &str) -> Result<Typed> {
    if let Ok(whole) = digits.parse::<i64>() {
        return Ok(i32::try_from(whole).map_or(Typed::bigint(whole), Typed::int));
    }
    let value = Numeric::parse(digits).ok_or_else(|| unreadable(digits, &Type::Numeric))??;
    let ty = value.own_type();
    constant(value.into(), ty)
}

impl Binder<'_> {
    pub(super) fn literal(&mut self, value: &Value) -> Result<Typed> {
        Ok(match value {
            Value::Number(digits, _) => number(digits)?,
            Value::SingleQuotedString(text)
            | Value::EscapedStringLiteral(text)
            | Value::UnicodeStringLiteral(text)
            | Value::NationalStringLiteral(text) => Typed::quoted(text),
            Value::DollarQuotedString(text) => Typed::quoted(&text.value),
            Value::Boolean(value) => Typed::boolean(lit(*value)),
            Value::Null => Typed::null(Type::Unknown),
            Value::Placeholder(name) if self.is_generic => {
                Typed::new(parameter(name), Type::Unknown)
            }
            Value::Placeholder(name) => match self.param(name)? {
                Some(ty) => Typed::null(ty.clone()),
                None => Typed::new(
                    Expr::Placeholder(Placeholder::new_with_field(name.clone(), None)),
                    Type::Unknown,
                ),
            },
            _ => {
                return Err(keelstore_core::Error::unsupported(
                    "bit strings are not supported; write bytes as '\\x00ff'::BYTEA",
                ));
            }
        })
    }

    pub(super) fn param(&mut self, name: &str) -> Result<&mut Option<Type>> {
        let found = param_number(name).and_then(|index| self.params.get_mut(index));
        found.ok_or_else(|| {
            SqlState::UndefinedParameter.error(format!("there is no parameter {name}"))
        })
    }

    pub(super) fn interval(&mut self, interval: &ast::Interval) -> Result<Typed> {
        let unit = |field: &ast::DateTimeField| {
            Unit::named(&field.to_string())
                .map_or_else(|| unsupported(format!("INTERVAL … {field}")), Ok)
        };
        let (first, last) = (interval.leading_field.as_ref(), interval.last_field.as_ref());
        let fields = first
            .map(|first| unit(first).and_then(|from| Ok((from, unit(last.unwrap_or(first))?))))
            .transpose()?;
        let places = interval.fractional_seconds_precision.or(interval.leading_precision);
        let name = TypeName {
            ty: Type::Interval,
            size: places.map(|places| (places.min(6) as i64, 0)),
            fields,
        };
        let mut value = self.expr(&interval.value)?;
        if let Some(count) = value.constant_integer() {
            value = Typed::quoted(count.to_string());
        }
        self.cast_as_written(value, &name)
    }
}
