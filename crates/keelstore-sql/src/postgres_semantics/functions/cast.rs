//! Casts, which include reading any value from text and writing it as text.

use std::borrow::Cow;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{Decimal128Type, Float64Type};
use keelstore_core::{ColumnType, Error, MICROS_PER_DAY, Result, SqlState};
use keelstore_formats::postgres::{
    float_text, interval_text, time_of_day_text, timestamp_text, zoned_text,
};
use keelstore_formats::{Epoch, Raw, convert_value, excerpt};

use super::{Call, Context, Operand, Registry, arrays, bytes, json, time};
use crate::postgres_semantics::types::{Datum, Interval, Numeric, Rounding, Type, check_size};

pub(crate) fn unreadable(text: &str, ty: &Type) -> Error {
    let cause = format!("{:?} is not a valid {ty}", excerpt(text));
    SqlState::InvalidTextRepresentation.error(cause)
}

/// Converts a value by the input rules, which also apply to files.
pub(super) fn as_input(raw: &Raw, ty: &ColumnType) -> Result<Datum<'static>> {
    Ok(Datum::of_value(convert_value(raw, ty, Epoch::default())?, 0).into_owned())
}

pub(crate) fn from_text<'a>(text: &'a str, to: &Type, context: &Context) -> Result<Datum<'a>> {
    let as_input = |text: &str| {
        as_input(&Raw::Text(text.into()), &to.column_type().expect("a column can have it"))
    };
    match to {
        Type::Unknown | Type::Text | Type::Char => Ok(text.into()),
        Type::Decimal { .. } | Type::Numeric => {
            Ok(Numeric::parse(text.trim_ascii()).ok_or_else(|| unreadable(text, to))??.into())
        }
        Type::Boolean => {
            let start = text.trim_ascii().to_ascii_lowercase();
            let is_it = |word: &&str| start.len() > 1 && word.starts_with(&start);
            as_input(["true", "false", "yes", "off"].into_iter().find(is_it).unwrap_or(text))
        }
        Type::Uuid => as_input(&text.replace(['-', '{', '}'], "")).or_else(|_| as_input(text)),
        Type::Enum(own) => own.place_of(text).map(|_| text.into()),
        Type::Bytea => Ok(bytes::from_text(text)?.into()),
        Type::Date | Type::Time | Type::Timestamp | Type::TimestampTz => {
            Ok(time::from_text(text, to, context)?.into())
        }
        Type::Interval => Ok(time::interval_from_text(text, None)?.into()),
        Type::Reg(object) => Ok(context.catalog().find(*object, text)?.into()),
        Type::Array(_) => arrays::from_text(text, to, context),
        Type::Record(_) | Type::Foreign(_) => {
            Err(Error::unsupported("reading a row from text is not supported"))
        }
        _ => as_input(text),
    }
}

/// Formats a non-NULL value as PostgreSQL does.
pub(crate) fn to_text<'a>(value: &'a Datum, ty: &Type, context: &Context) -> Result<Cow<'a, str>> {
    let timestamp = |micros| timestamp_text(micros).ok_or_else(|| ty.out_of_range());
    Ok(Cow::Owned(match (value, ty) {
        (Datum::Text(text), _) => return Ok(Cow::Borrowed(text)),
        (Datum::Null, _) => String::new(),
        (Datum::Bool(value), _) => return Ok(if *value { "t" } else { "f" }.into()),
        (Datum::Int(days), Type::Date) => timestamp(days * MICROS_PER_DAY)?[..10].to_owned(),
        (Datum::Int(micros), Type::Time) => time_of_day_text(*micros),
        (Datum::Int(micros), Type::Timestamp) => timestamp(*micros)?,
        (Datum::Int(micros), Type::TimestampTz) => {
            zoned_text(*micros, &context.zone).ok_or_else(|| ty.out_of_range())?
        }
        (Datum::Int(oid), Type::Reg(object)) => context.catalog().name(*object, *oid),
        (Datum::Int(value), _) => value.to_string(),
        (Datum::Float(value), Type::Real) => float_text(*value as f32, 6),
        (Datum::Float(value), _) => float_text(*value, 15),
        (Datum::Numeric(value), _) => value.to_string(),
        (Datum::Bytes(bytes), Type::Uuid) => {
            uuid::Uuid::from_slice(bytes).map_err(|_| ty.out_of_range())?.to_string()
        }
        (Datum::Bytes(bytes), _) => format!("\\x{}", hex::encode(bytes)),
        (Datum::Interval(value), _) => interval_text(value.months, value.days, value.micros),
        (Datum::List(items), Type::Array(element)) => arrays::to_text(items, element, context)?,
        (Datum::List(fields), _) => row_text(fields, ty, context)?,
    }))
}

fn row_text(fields: &[Datum], ty: &Type, context: &Context) -> Result<String> {
    let mut texts = Vec::new();
    for (field, (_, ty)) in fields.iter().zip(ty.fields()) {
        let text = to_text(field, ty, context)?;
        let is_special = |c: char| c.is_ascii_whitespace() || "(),\"\\".contains(c);
        // Each level of nesting doubles the quotes.
        check_size(2 * text.len())?;
        texts.push(match !field.is_null() && text.is_empty() || text.contains(is_special) {
            true => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\"\"")),
            false => text.into_owned(),
        });
    }
    Ok(format!("({})", texts.join(",")))
}

/// Casts one value. The binder has checked that the cast exists, and the result's `Builder` checks
/// the range.
pub(crate) fn cast<'a>(
    value: &'a Datum,
    from: &Type,
    to: &Type,
    context: &Context,
) -> Result<Datum<'a>> {
    use Type as T;
    let zone = &context.zone;
    Ok(match (value, from, to) {
        (Datum::Null, ..) => Datum::Null,
        _ if from == to => value.borrowed(),
        (Datum::Text(text), T::Char, T::Text) => text.trim_end_matches(' ').into(),
        (Datum::Bool(value), _, T::Text | T::Char) => value.to_string().into(),
        (_, _, T::Text | T::Char) => to_text(value, from, context)?.into(),
        (Datum::Text(text), T::Json | T::Jsonb, _) if !to.is_json() => {
            let scalar = json::scalar(text, to)?;
            let own = if *to == T::Boolean { T::Boolean } else { T::Numeric };
            cast(&scalar, &own, to, context)?.into_owned()
        }
        (Datum::Text(text), ..) => from_text(text, to, context)?,
        (Datum::List(items), T::Array(from), T::Array(to)) => {
            items.iter().map(|item| cast(item, from, to, context)).collect::<Result<_>>()?
        }
        (Datum::List(fields), ..) => {
            let types = from.fields().iter().zip(to.fields());
            let fields = fields.iter().zip(types).map(|(it, (a, b))| cast(it, &a.1, &b.1, context));
            fields.collect::<Result<_>>()?
        }
        (Datum::Bool(value), ..) => Datum::Int((*value).into()),
        (Datum::Int(value), _, T::Boolean) => (*value != 0).into(),
        (&Datum::Int(micros), T::Time, _) => Interval { micros, ..Interval::default() }.into(),
        (Datum::Interval(value), ..) => value.micros.rem_euclid(MICROS_PER_DAY).into(),
        (&Datum::Int(value), T::Date | T::Timestamp | T::TimestampTz, _) => {
            let local = time::local_clock(value, from, zone);
            Datum::Int(match to {
                T::Date => local.div_euclid(MICROS_PER_DAY),
                T::Time => local.rem_euclid(MICROS_PER_DAY),
                T::Timestamp => local,
                _ => zone.to_utc(local),
            })
        }
        (_, _, T::Timestamp | T::TimestampTz) => {
            as_input(&Raw::SqlNumber(to_text(value, from, context)?), &ColumnType::Timestamp)?
        }
        _ => number(value, from, to)?,
    })
}

fn number(value: &Datum, from: &Type, to: &Type) -> Result<Datum<'static>> {
    let float = |result: f64, is_finite: bool, is_zero: bool| {
        let result = if *to == Type::Real { f64::from(result as f32) } else { result };
        let is_lost = is_finite && result.is_infinite() || !is_zero && result == 0.0;
        (!is_lost).then_some(Datum::Float(result))
    };
    let result = match value {
        &Datum::Int(value) if *to == Type::Real => Some(f64::from(value as f32).into()),
        &Datum::Int(value) if *to == Type::Double => Some((value as f64).into()),
        &Datum::Int(value) if to.is_numeric() => Some(Numeric::from(value).into()),
        &Datum::Int(value) => Some(value.into()),
        &Datum::Float(value) if to.is_float() => float(value, value.is_finite(), value == 0.0),
        &Datum::Float(value) if to.is_numeric() => {
            Some(Numeric::of_float(value, if *from == Type::Real { 6 } else { 15 }).into())
        }
        &Datum::Float(value) => Some(value.round_ties_even())
            .filter(|whole| (i64::MIN as f64..-(i64::MIN as f64)).contains(whole))
            .map(|whole| Datum::Int(whole as i64)),
        Datum::Numeric(value) if to.is_float() => {
            float(value.to_float(), value.finite().is_some(), value.sign() == 0.0)
        }
        Datum::Numeric(value) if to.is_numeric() => Some(value.clone().into()),
        other => other.numeric().to_integer().map(Datum::Int),
    };
    result.ok_or_else(|| to.out_of_range())
}

/// The kernel for the numeric casts in which Arrow returns the same result as [`cast`].
fn by_arrow(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let (from, to, array) = (&call.args[0], &call.result, &operands[0].array);
    let (_, scale) = from.digits()?;
    if from.is_numeric() && *to == Type::Double {
        // The digits and the power of ten are both exact as floats, so their quotient is correctly
        // rounded.
        let (values, unit) = (array.as_primitive::<Decimal128Type>(), 10_f64.powi(scale.into()));
        let is_small = scale <= 22 && values.values().iter().all(|it| it.unsigned_abs() < 1 << 53);
        let floats = || values.unary::<_, Float64Type>(|digits| digits as i64 as f64 / unit);
        return is_small.then(|| std::sync::Arc::new(floats()) as _);
    }
    let is_same = match to {
        Type::Decimal { .. } => true,
        _ => (to.is_integer() && scale == 0) || (to.is_float() && from.is_integer()),
    };
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    is_same.then(|| cast_with_options(array, &to.arrow(), &strict).ok())?
}

/// Applies a type modifier, as in `VARCHAR(3)` or `TIMESTAMP(0)`.
fn modify<'a>(value: &'a Datum, ty: &Type, size: i64, scale: i64) -> Result<Datum<'a>> {
    // PostgreSQL counts timestamps from the year 2000, and rounds halves away from that origin.
    let rounded = |micros: i64, origin: i64| {
        let (unit, since) = (10_i64.pow(6 - size.min(6) as u32), micros - origin);
        origin + (since + since.signum() * unit / 2) / unit * unit
    };
    Ok(match (value, ty) {
        (Datum::List(items), Type::Array(element)) => {
            items.iter().map(|item| modify(item, element, size, scale)).collect::<Result<_>>()?
        }
        (Datum::Text(text), _) => match text.char_indices().nth(size as usize) {
            Some((end, _)) => text[..end].into(),
            None if *ty == Type::Char => {
                format!("{text}{}", " ".repeat(size as usize - text.chars().count())).into()
            }
            None => value.borrowed(),
        },
        (Datum::Numeric(number), _) => {
            let (number, limit) =
                (number.round(scale, Rounding::HalfUp), format!("1e{}", size - scale));
            match number != Numeric::NaN
                && number.abs() >= Numeric::parse(&limit).expect("it is one")?
            {
                true => return Err(ty.out_of_range()),
                false => number.into(),
            }
        }
        (&Datum::Int(micros), Type::Time) => rounded(micros, 0).into(),
        (&Datum::Int(micros), _) => rounded(micros, time::YEAR_2000).into(),
        (&Datum::Interval(it), _) => Interval { micros: rounded(it.micros, 0), ..it }.into(),
        _ => Datum::Null,
    })
}

/// Casts a value, and returns NULL if the cast fails.
fn try_cast<'a>(call: &Call, value: &'a Datum) -> Datum<'a> {
    let result = cast(value, &call.args[0], &call.result, &call.context).unwrap_or_default();
    let fits =
        crate::postgres_semantics::types::array_of(&call.result, [result.borrowed()]).is_ok();
    if fits { result } else { Datum::Null }
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("$cast(any) -> any", "", |c, a| cast(&a[0], &c.args[0], &c.result, &c.context)).kernel(by_arrow);
    r.add("$try_cast(any) -> any", "", |c, a| Ok(try_cast(c, &a[0])));
    r.add("$modify(any, int8, int8) -> any", "", |c, a| modify(&a[0], &c.result, a[1].int(), a[2].int()));
}
