//! Arithmetic operators. Each fails if its result does not fit its type.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type};
use keelstore_core::{Result, SqlState};

use super::{Call, Operand, Registry};
use crate::common::error::division_by_zero;
use crate::postgres_semantics::types::{DECIMAL_DIGITS_MAX, Datum, Type};

/// A result that could exceed 38 digits stays a `Decimal`, with an overflow check, if its scale is
/// at most this. That leaves 26 digits before the point, and keeps products of prices fast.
const CHECKED_PLACES_MAX: usize = 12;

pub(super) fn decimal_result(whole: usize, scale: usize) -> Type {
    match scale {
        ..=CHECKED_PLACES_MAX => {
            Type::decimal(whole.min(usize::from(DECIMAL_DIGITS_MAX) - scale), scale)
        }
        _ => Type::decimal(whole, scale),
    }
}

/// Returns the number of digits before and after the point for both arguments, if both are
/// decimals.
fn decimals(args: &[Type]) -> Option<[(usize, usize); 2]> {
    let digits =
        |ty: &Type| ty.digits().filter(|_| ty.is_numeric()).map(|(a, b)| (a.into(), b.into()));
    Some([digits(&args[0])?, digits(&args[1])?])
}

fn sum_type(args: &[Type], _: &[Option<i64>]) -> Option<Type> {
    decimals(args).map(|[a, b]| decimal_result(a.0.max(b.0) + 1, a.1.max(b.1)))
}

pub(super) fn same_type(args: &[Type], _: &[Option<i64>]) -> Option<Type> {
    Some(args[0].clone())
}

/// Checks a float result for overflow: it may be infinite only if an argument is not finite.
pub(super) fn checked_float(call: &Call, result: f64, args: &[Datum]) -> Result<Datum<'static>> {
    let narrowed = if call.result == Type::Real { f64::from(result as f32) } else { result };
    match narrowed.is_infinite() && args.iter().all(|arg| arg.float().is_finite()) {
        true => Err(call.result.out_of_range()),
        false => Ok(narrowed.into()),
    }
}

fn operate(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let name = call.function.name;
    let is_zero = matches!(args[1], Datum::Int(0) | Datum::Float(0.0));
    if is_zero
        && matches!(name, "/" | "%" | "mod")
        && !matches!(args[0], Datum::Float(a) if a.is_nan())
    {
        return Err(division_by_zero());
    }
    match (&args[0], &args[1]) {
        (&Datum::Int(a), &Datum::Int(b)) => {
            let result = match name {
                "+" => a.checked_add(b),
                "-" => a.checked_sub(b),
                "*" => a.checked_mul(b),
                "/" => a.checked_div(b),
                _ => Some(a.wrapping_rem(b)),
            };
            result.map(Datum::Int).ok_or_else(|| call.result.out_of_range())
        }
        (&Datum::Float(a), &Datum::Float(b)) => {
            let result = match name {
                "+" => a + b,
                "-" => a - b,
                "*" => a * b,
                "/" => a / b,
                _ => a % b,
            };
            checked_float(call, result, args)
        }
        (a, b) => Ok(Datum::Numeric(match (name, a.numeric(), b.numeric()) {
            ("+", a, b) => a.add(b),
            ("-", a, b) => a.subtract(b),
            ("*", a, b) => a.multiply(b),
            ("/", a, b) => a.divide(b)?,
            (_, a, b) => a.remainder(b)?,
        })),
    }
}

fn by_arrow(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    if let Some(result) = super::decimals::of_small(call, operands) {
        return Some(result);
    }
    let kernel = match call.function.name {
        _ if call.result == Type::Numeric => return None,
        "+" => numeric::add,
        "-" => numeric::sub,
        "*" => numeric::mul,
        "/" => numeric::div,
        _ => numeric::rem,
    };
    let result = kernel(&operands[0], &operands[1]).ok()?;
    let is_sound = match (result.data_type(), &call.result) {
        (DataType::Float32, _) => {
            result.as_primitive::<Float32Type>().iter().all(|it| it.is_none_or(f32::is_finite))
        }
        (DataType::Float64, _) => {
            let values = result.as_primitive::<Float64Type>();
            values.values().iter().fold(true, |all, value| all & value.is_finite())
                || values.iter().all(|it| it.is_none_or(f64::is_finite))
        }
        (DataType::Decimal128(_, made), &Type::Decimal { precision, scale }) => {
            let values = result.as_primitive::<Decimal128Type>();
            let fits = precision < DECIMAL_DIGITS_MAX
                || values.validate_decimal_precision(precision).is_ok();
            let typed = || Arc::new(values.clone().with_data_type(call.result.arrow())) as _;
            return (fits && *made == scale as i8).then(typed);
        }
        _ => true,
    };
    is_sound.then_some(result)
}

pub(super) fn negate(call: &Call, value: &Datum) -> Result<Datum<'static>> {
    Ok(match value {
        Datum::Int(value) => value.checked_neg().ok_or_else(|| call.result.out_of_range())?.into(),
        Datum::Float(value) => (-value).into(),
        other => other.numeric().negated().into(),
    })
}

fn power(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let refuse = |cause| Err(SqlState::InvalidArgumentForPower.error(cause));
    match (&args[0], &args[1]) {
        (Datum::Float(0.0), Datum::Float(..0.0)) => {
            refuse("zero raised to a negative power is undefined")
        }
        (Datum::Float(..0.0), Datum::Float(b)) if b.is_finite() && b.fract() != 0.0 => {
            refuse("a negative number raised to a fraction has no real result")
        }
        (Datum::Float(a), Datum::Float(b)) => checked_float(call, a.powf(*b), args),
        (a, b) => Ok(a.numeric().power(b.numeric())?.into()),
    }
}

/// Implements `<<` and `>>`. Bits shifted out of the type are lost. The count is taken modulo 64
/// for BIGINT, and modulo 32 otherwise.
fn shift(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let (value, count) = (args[0].int(), args[1].int() as u32);
    let count = count % if call.result == Type::BigInt { 64 } else { 32 };
    let shifted = if call.function.name == "<<" { value << count } else { value >> count };
    Ok(Datum::Int(match call.result {
        Type::SmallInt => (shifted as i16).into(),
        Type::Int => (shifted as i32).into(),
        _ => shifted,
    }))
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Operators of numbers");
    r.add("+ -(T, T) -> T for int2, int4, int8, numeric, float4, float8",
        "Sum and difference.", |c, a| operate(c, a)).kernel(by_arrow).refine(sum_type);
    r.add("*(T, T) -> T for int2, int4, int8, numeric, float4, float8",
        "Product.", |c, a| operate(c, a)).kernel(by_arrow)
        .refine(|args, _| decimals(args).map(|[a, b]| decimal_result(a.0 + b.0, a.1 + b.1)));
    r.add("/(T, T) -> T for int2, int4, int8, numeric, float4, float8",
        "Quotient. That of integers loses its fraction; that of NUMERICs has at least 16 digits.",
        |c, a| operate(c, a)).kernel(by_arrow);
    r.add("% mod(T, T) -> T for int2, int4, int8, numeric, float8",
        "Remainder.", |c, a| operate(c, a)).kernel(by_arrow).refine(sum_type).extension_for(Type::Double);
    r.add("-(T) -> T for int2, int4, int8, numeric, float4, float8",
        "Negation.", |c, a| negate(c, &a[0])).refine(same_type)
        .kernel(|c, a| numeric::neg(&a[0].array).ok().filter(|_| !c.result.is_float()));
    r.add("+(T) -> T for int2, int4, int8, numeric, float4, float8",
        "The number itself.", |_, a| Ok(a[0].clone())).refine(same_type);
    r.add("^ power pow(T, T) -> T for numeric, float8", "Power.", |c, a| power(c, a));
    r.add("&(T, T) -> T for int2, int4, int8", "Bitwise AND.", |_, a| Ok((a[0].int() & a[1].int()).into())).total();
    r.add("|(T, T) -> T for int2, int4, int8", "Bitwise OR.", |_, a| Ok((a[0].int() | a[1].int()).into())).total();
    r.add("#(T, T) -> T for int2, int4, int8", "Bitwise exclusive OR.",
        |_, a| Ok((a[0].int() ^ a[1].int()).into())).total();
    r.add("~(T) -> T for int2, int4, int8", "Bitwise NOT.", |_, a| Ok((!a[0].int()).into())).total();
    r.add("<< >>(T, int) -> T for int2, int4, int8", "Shifts.", |c, a| shift(c, a)).total();
}
