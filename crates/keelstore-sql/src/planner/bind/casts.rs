//! Casts and implicit type coercion.

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Cast, Expr};
use keelstore_core::{Result, SqlState};

use super::literal::constant;
use super::type_name::TypeName;
use super::{Binder, Shown, Typed, unsupported};
use crate::common::error::from_datafusion;
use crate::postgres_semantics::functions::cast::cast;
use crate::postgres_semantics::functions::dimensions_in_text;
use crate::postgres_semantics::functions::time::interval_from_text;
use crate::postgres_semantics::types::{Coercion, Datum, Reader, Type, common_type};

/// Adds an Arrow cast if the expression's Arrow type, `from`, is not the one that represents `ty`.
pub(super) fn conform(expr: Expr, from: &DataType, ty: Type) -> Typed {
    Typed::new(arrow_cast(expr, from, ty.arrow()), ty)
}

pub(super) fn arrow_cast(expr: Expr, from: &DataType, to: DataType) -> Expr {
    if *from == to { expr } else { Expr::Cast(Cast::new(expr.into(), to)) }
}

/// Returns the type `to` with the value's number of dimensions. An array's type name does not
/// specify its dimensions, so a cast keeps those of the value.
fn with_dimensions_of(value: &Typed, to: &Type) -> Type {
    let dimensions = match (&value.ty, value.constant_text()) {
        _ if to.element().is_none() => return to.clone(),
        (Type::Array(_), _) => value.ty.dimensions(),
        (Type::Unknown | Type::Text, Some(text)) => dimensions_in_text(text).max(to.dimensions()),
        _ => return to.clone(),
    };
    (0..dimensions).fold(to.innermost().clone(), |ty, _| ty.array())
}

/// Calls `look` with the value of a constant. Returns `None` if `value` is not a constant.
pub(super) fn with_datum<T>(
    value: &Typed,
    look: impl FnOnce(Datum) -> Result<T>,
) -> Result<Option<T>> {
    let Some(scalar) = value.constant() else { return Ok(None) };
    if let Some(integer) = value.constant_integer() {
        return look(integer.into()).map(Some);
    } else if let Some(text) = value.constant_text() {
        return look(text.into()).map(Some);
    }
    let array = scalar.to_array().map_err(from_datafusion)?;
    look(Reader::new(&array)?.get(0)).map(Some)
}

impl Binder<'_> {
    /// Casts a constant at planning time. Returns `None` if `value` is not a constant.
    pub(super) fn convert_constant(&self, value: &Typed, to: &Type) -> Result<Option<Typed>> {
        with_datum(value, |datum| constant(cast(&datum, &value.ty, to, &self.context)?, to.clone()))
    }

    /// Casts `value` to the type `to`. The caller must know that such a cast exists.
    pub(super) fn cast(&mut self, value: Typed, to: &Type) -> Result<Typed> {
        if value.ty == *to {
            return Ok(value);
        } else if let Expr::Placeholder(param) = &value.expr {
            self.param(&param.id)?.get_or_insert(to.unbounded());
            return Ok(Typed::null(to.clone()));
        } else if to.has_leaf(&|leaf| matches!(leaf, Type::Reg(_)))
            && self.context.catalog.is_none()
        {
            return unsupported(format!("a cast to {to} in a transform"));
        } else if value.is_null() {
            return Ok(Typed::null(to.clone()));
        } else if value.shown == Shown::Vector && *to == Type::Text {
            return self.call("array_to_string", vec![value, Typed::quoted(" ")]);
        }
        // Literals such as `'now'` and `'today'` also read the clock.
        let is_word = |text: &str| text.trim_start().starts_with(char::is_alphabetic);
        self.reads_clock |=
            matches!(to, Type::Date | Type::Time | Type::Timestamp | Type::TimestampTz)
                && value.constant_text().is_some_and(is_word);
        match self.convert_constant(&value, to) {
            Ok(Some(converted)) => return Ok(converted),
            Err(error) if value.ty == Type::Unknown => return Err(error),
            // The cast is left for run time, where it fails only if a row needs its value.
            Ok(None) | Err(_) => {}
        }
        Ok(match (&value.ty, to) {
            (Type::Unknown | Type::Text, Type::Text | Type::Char)
            | (Type::Enum(_), Type::Text)
            | (Type::Jsonb, Type::Json)
            | (Type::Reg(_), Type::Int) => Typed::new(value.expr, to.clone()),
            (from, _)
                if (from.is_integer() || matches!(from, Type::Reg(_)))
                    && to.is_integer()
                    && from.is_implicitly(to) =>
            {
                conform(value.expr, &from.arrow(), to.clone())
            }
            _ => self.internal("$cast", vec![value], to.clone()),
        })
    }

    /// Resolves an untyped literal to text, which is its type when the context determines none.
    pub(super) fn resolved(&mut self, value: Typed) -> Result<Typed> {
        if value.ty == Type::Unknown { self.cast(value, &Type::Text) } else { Ok(value) }
    }

    /// Coerces a value for a context that requires one specific type, such as WHERE or LIMIT.
    pub(super) fn coerce(&mut self, value: Typed, to: &Type, what: &str) -> Result<Typed> {
        if value.ty.coercion_to(to).is_none_or(|needed| needed > Coercion::Assignment) {
            return Err(SqlState::DatatypeMismatch
                .error(format!("the argument of {what} must be of type {to}, not {}", value.ty)));
        }
        self.cast(value, to)
    }

    /// Returns the common type of values that share one column, such as the branches of a CASE.
    pub(super) fn common_type<'v>(
        values: impl Iterator<Item = &'v Typed> + Clone,
        what: &str,
    ) -> Result<(Type, Shown)> {
        let ty = common_type(values.clone().map(|value| &value.ty), what)?;
        let given = || values.clone().filter(|value| !value.is_null());
        let has_literal = given().any(|value| value.ty == Type::Unknown);
        let ty = match ty {
            Type::Unknown => Type::Text,
            // An untyped literal next to a decimal keeps its own scale.
            _ if has_literal => ty.unbounded(),
            _ => ty,
        };
        let places = |value: &Typed| match value.shown {
            Shown::Places(places) => Some(places),
            _ => value.ty.digits().map(|digits| digits.1),
        };
        let places =
            given().map(places).collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
        let first = given()
            .next()
            .map(|value| value.shown)
            .filter(|first| matches!(first, Shown::Oid | Shown::Letter));
        let shared =
            first.filter(|first| given().all(|value| value.shown == *first)).unwrap_or(Shown::AsIs);
        Ok((ty.clone(), places.filter(|_| ty == Type::Numeric).map_or(shared, Shown::Places)))
    }

    /// Casts all the values to their [`Self::common_type`].
    pub(super) fn unify(
        &mut self,
        values: Vec<Typed>,
        what: &str,
    ) -> Result<(Vec<Typed>, Type, Shown)> {
        let (ty, shown) = Self::common_type(values.iter(), what)?;
        let values =
            values.into_iter().map(|value| self.cast(value, &ty)).collect::<Result<_>>()?;
        Ok((values, ty, shown))
    }

    fn check_cast(value: &Typed, to: &Type) -> Result<()> {
        let refusal =
            || SqlState::CannotCoerce.error(format!("cannot cast type {} to {to}", value.ty));
        value.ty.coercion_to(to).map(|_| ()).ok_or_else(refusal)
    }

    pub(super) fn cast_as_written(&mut self, mut value: Typed, name: &TypeName) -> Result<Typed> {
        let mut to = with_dimensions_of(&value, &name.ty);
        if let (Type::Foreign(arrow), Some(_)) = (&value.ty, to.column_type()) {
            return Ok(conform(value.expr, arrow, to));
        }
        Self::check_cast(&value, &to)?;
        match (name.fields, value.constant_text()) {
            (Some(_), Some(text)) if to == Type::Interval => {
                value = constant(interval_from_text(text, name.fields)?.into(), to.clone())?
            }
            (Some(_), _) if !value.is_null() => {
                return unsupported("a cast to an INTERVAL with fields, other than of a literal,");
            }
            _ => {}
        }
        if let (Type::Numeric, None, Some((whole, scale))) = (&to, name.size, value.ty.digits()) {
            to = Type::decimal(whole.into(), scale.into());
        }
        value = self.cast(value, &to)?;
        if let Some((size, scale)) = name.size {
            value = self.internal(
                "$modify",
                vec![value, Typed::bigint(size), Typed::bigint(scale)],
                to.clone(),
            );
        }
        if to == Type::Numeric && !value.is_null() {
            let narrowest =
                |number: Datum| constant(number.borrowed(), number.numeric().own_type());
            value = with_datum(&value, narrowest)?.unwrap_or(value);
        }
        Ok(Typed::new(value.expr, value.ty))
    }

    /// Casts a value as TRY_CAST does: the result is NULL where the cast fails.
    pub(super) fn try_cast(&mut self, value: Typed, name: &TypeName) -> Result<Typed> {
        let (value, to) = (self.resolved(value)?, &name.ty);
        Self::check_cast(&value, to)?;
        if to.has_leaf(&|leaf| matches!(leaf, Type::Reg(_))) {
            return unsupported(format!("TRY_CAST to {to}"));
        }
        let value = self.internal("$try_cast", vec![value], to.clone());
        self.cast_as_written(value, name)
    }
}
