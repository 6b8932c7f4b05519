//! Mathematical functions.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::Decimal128Type;
use keelstore_core::{Result, SqlState};

use super::arithmetic::{checked_float, decimal_result, negate, same_type};
use super::{Call, Operand, Registry};
use crate::common::error::invalid_argument;
use crate::postgres_semantics::types::{
    DECIMAL_DIGITS_MAX, Datum, Numeric, Rounding, Type, compare,
};

fn rounding(call: &Call) -> Rounding {
    match call.function.name {
        "round" => Rounding::HalfUp,
        "trunc" => Rounding::Down,
        "floor" => Rounding::Floor,
        _ => Rounding::Ceiling,
    }
}

fn round(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let places = args.get(1).map(Datum::int);
    Ok(match (&args[0], places, rounding(call)) {
        (Datum::Float(value), None, Rounding::HalfUp) => value.round_ties_even().into(),
        (Datum::Float(value), None, Rounding::Down) => value.trunc().into(),
        (Datum::Float(value), None, Rounding::Floor) => value.floor().into(),
        (Datum::Float(value), None, _) => value.ceil().into(),
        (Datum::Float(value), Some(places), rounding) => {
            let exact = Numeric::parse(&value.to_string()).expect("a float is a number")?;
            exact.round(places.min(exact.scale()), rounding).to_float().into()
        }
        (value, _, rounding) => value.numeric().round(places.unwrap_or(0), rounding).into(),
    })
}

fn rounded_type(args: &[Type], constants: &[Option<i64>]) -> Option<Type> {
    let places = constants.get(1).map_or(Some(0), |&places| places)?;
    let (whole, _) = args[0].digits().filter(|_| places <= DECIMAL_DIGITS_MAX.into())?;
    Some(decimal_result(usize::from(whole) + 1, places.max(0) as usize))
}

fn round_decimals(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let ((_, from), (whole, to)) = (call.args[0].digits()?, call.result.digits()?);
    let places = operands.get(1).map_or(Some(0), |places| Some(places.constant()?.int()))?;
    let unit = 10_i128.pow(from.checked_sub(to).filter(|_| places >= 0)?.into());
    let values = operands[0].array.as_primitive::<Decimal128Type>();
    let rounded = match rounding(call) {
        Rounding::HalfUp => values.unary::<_, Decimal128Type>(|value| {
            value / unit
                + value.signum() * i128::from((value % unit).unsigned_abs() * 2 >= unit as u128)
        }),
        Rounding::Down => values.unary(|value| value / unit),
        Rounding::Floor => values.unary(|value| value.div_euclid(unit)),
        _ => values.unary(|value| value.wrapping_neg().div_euclid(unit).wrapping_neg()),
    };
    rounded.validate_decimal_precision(whole + to).ok()?;
    Some(Arc::new(rounded.with_data_type(call.result.arrow())))
}

fn abs(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    match &args[0] {
        Datum::Int(..0) => negate(call, &args[0]),
        Datum::Int(value) => Ok((*value).into()),
        Datum::Float(value) => Ok(value.abs().into()),
        other => Ok(other.numeric().abs().into()),
    }
}

fn sign(args: &[Datum]) -> Datum<'static> {
    match &args[0] {
        Datum::Float(value) if *value == 0.0 || value.is_nan() => 0.0.into(),
        Datum::Float(value) => value.signum().into(),
        other => Numeric::of_float(other.numeric().sign(), 1).into(),
    }
}

fn of_numeric(call: &Call, value: &Numeric) -> Result<Numeric> {
    match call.function.name {
        "sqrt" => value.sqrt(),
        "exp" => value.exp(),
        "ln" => value.ln(),
        _ => value.log(&10.into()),
    }
}

fn of_float(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let Datum::Float(x) = args[0] else { return Ok(of_numeric(call, args[0].numeric())?.into()) };
    let result = match call.function.name {
        // The NUMERIC functions reject the same arguments, so reuse their errors.
        "sqrt" | "|/" if x < 0.0 => return Numeric::from(-1).sqrt().map(Datum::from),
        "ln" | "log" | "log10" if x <= 0.0 => return Numeric::of_float(x, 1).ln().map(Datum::from),
        "sqrt" | "|/" => x.sqrt(),
        "cbrt" | "||/" => x.cbrt(),
        "exp" => x.exp(),
        "ln" => x.ln(),
        "log" | "log10" => x.log10(),
        "degrees" => x / (std::f64::consts::PI / 180.0),
        "radians" => x * (std::f64::consts::PI / 180.0),
        "sin" => x.sin(),
        "cos" => x.cos(),
        "tan" => x.tan(),
        "asin" => x.asin(),
        "acos" => x.acos(),
        "atan" => x.atan(),
        "tanh" => x.tanh(),
        "asinh" => x.asinh(),
        "acosh" => x.acosh(),
        "cot" => return Ok((1.0 / x.tan()).into()),
        "sinh" => return Ok(x.sinh().into()),
        "cosh" => return Ok(x.cosh().into()),
        _ if x.abs() == 1.0 => return Ok((x * f64::INFINITY).into()),
        _ => x.atanh(),
    };
    if result.is_nan() && !x.is_nan() {
        let cause = format!("the input of {} is out of range", call.function.name);
        return Err(SqlState::NumericValueOutOfRange.error(cause));
    }
    checked_float(call, result, args)
}

fn as_numeric(datum: &Datum) -> Numeric {
    if let Datum::Int(value) = datum { (*value).into() } else { datum.numeric().clone() }
}

fn divisors(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let (a, b) = (as_numeric(&args[0]).abs(), as_numeric(&args[1]).abs());
    if a.finite().is_none() || b.finite().is_none() {
        return Ok(Numeric::NaN.into());
    }
    let (mut result, mut rest) = (a.clone(), b.clone());
    while rest.sign() != 0.0 {
        (rest, result) = (result.remainder(&rest)?, rest);
    }
    if call.function.name == "lcm" && result.sign() != 0.0 {
        result = a.divide_whole(&result)?.multiply(&b);
    }
    match call.result.is_integer() {
        true => result.to_integer().map(Datum::Int).ok_or_else(|| call.result.out_of_range()),
        false => Ok(result.round(a.scale().max(b.scale()), Rounding::Down).into()),
    }
}

fn factorial(count: i64) -> Result<Datum<'static>> {
    match count {
        ..0 => Err(SqlState::NumericValueOutOfRange.error("a negative number has no factorial")),
        32_178.. => Err(Type::Numeric.out_of_range()),
        _ => Ok((2..=count).fold(Numeric::from(1), |all, next| all.multiply(&next.into())).into()),
    }
}

fn bucket_among(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let bounds = args[1].list();
    if bounds.iter().any(Datum::is_null) {
        return Err(SqlState::NullValueNotAllowed.error("the bounds of width_bucket hold a NULL"));
    }
    let (mut low, mut high) = (0, bounds.len());
    while low < high {
        let middle = low.midpoint(high);
        match compare(&args[0], &bounds[middle], &call.args[0])?.is_lt() {
            true => high = middle,
            false => low = middle + 1,
        }
    }
    Ok(low.into())
}

fn width_bucket(args: &[Datum]) -> Result<Datum<'static>> {
    let float =
        |it: &Datum| if let Datum::Float(value) = it { *value } else { it.numeric().to_float() };
    let (value, low, high, count) =
        (float(&args[0]), float(&args[1]), float(&args[2]), args[3].int());
    if count <= 0 || value.is_nan() || !low.is_finite() || !high.is_finite() || low == high {
        return Err(SqlState::InvalidArgumentForWidthBucket.error(
            "width_bucket takes a number, two different finite bounds and a positive count",
        ));
    }
    let bucket = match args {
        [Datum::Numeric(value), Datum::Numeric(low), Datum::Numeric(high), _] => {
            let (past, width) = (value.subtract(low), high.subtract(low));
            let whole = past.multiply(&count.into()).divide_whole(&width)?.to_integer();
            if past.sign() * width.sign() < 0.0 { -1 } else { whole.unwrap_or(count) }
        }
        _ => (count as f64 * (value - low) / (high - low)).floor() as i64,
    };
    Ok((bucket.clamp(-1, count) + 1).into())
}

fn random_uuid() -> Result<Datum<'static>> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    let bytes = bytes.map_err(|_| invalid_argument("the system has no random numbers"))?.expose();
    Ok(uuid::Builder::from_random_bytes(bytes).into_uuid().as_bytes().to_vec().into())
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Mathematics");
    r.add("abs @(T) -> T for int2, int4, int8, numeric, float4, float8", "Absolute value.", |c, a| abs(c, a))
        .refine(same_type);
    r.add("sign(T) -> T for numeric, float8", "-1, 0 or 1.", |_, a| Ok(sign(a))).total();
    r.add("round trunc floor ceil ceiling(T) -> T for numeric, float8",
        "To a whole number. `round` takes a half away from zero, but a float's to the even number.",
        |c, a| round(c, a)).refine(rounded_type).kernel(round_decimals);
    r.add("round trunc(T, int) -> T for numeric, float8", "To so many places.", |c, a| round(c, a)).extension_for(Type::Double)
        .refine(rounded_type).kernel(round_decimals);
    r.add("sqrt exp ln log log10(T) -> T for numeric, float8", "`log` is to the base 10.", |c, a| of_float(c, a));
    r.add("log(base numeric, numeric) -> numeric; log(base float8, float8) -> float8", "Logarithm.",
        |_, a| match a {
            [Datum::Float(base), Datum::Float(value)] => {
                Ok(Numeric::of_float(*value, 17).log(&Numeric::of_float(*base, 17))?.to_float().into())
            }
            _ => Ok(a[1].numeric().log(a[0].numeric())?.into()),
        }).extension_for(Type::Double);
    r.add("|/ ||/ cbrt(float8) -> float8", "Square root and cube root.", |c, a| of_float(c, a));
    r.add("sin cos tan cot asin acos atan sinh cosh tanh asinh acosh atanh degrees radians(float8) -> float8",
        "Trigonometry, in radians.", |c, a| of_float(c, a));
    r.add("atan2(y float8, x float8) -> float8", "The angle of a point.",
        |_, a| Ok(a[0].float().atan2(a[1].float()).into()));
    r.add("pi() -> float8", "π.", |_, _| Ok(std::f64::consts::PI.into()));
    r.add("div(numeric, numeric) -> numeric", "The quotient without its fraction.",
        |_, a| Ok(a[0].numeric().divide_whole(a[1].numeric())?.into()));
    r.add("gcd lcm(T, T) -> T for int4, int8, numeric", "Greatest common divisor, least common multiple.",
        |c, a| divisors(c, a));
    r.add("factorial(int8) -> numeric", "Factorial.", |_, a| factorial(a[0].int()));
    r.add("scale(numeric) -> int", "The number of places.",
        |_, a| Ok(a[0].numeric().finite().map(|_| a[0].numeric().scale()).into()));
    r.add("min_scale(numeric) -> int", "The number of places that the value needs.",
        |_, a| Ok(a[0].numeric().finite().map(|_| a[0].numeric().trimmed().scale()).into()));
    r.add("trim_scale(numeric) -> numeric", "Without zeros at the end of the fraction.",
        |_, a| Ok(a[0].numeric().trimmed().into()));
    r.add("width_bucket(T, low T, high T, count int) -> int for numeric, float8",
        "The number of a histogram's bucket.", |_, a| width_bucket(a));
    r.add("width_bucket(anyelement, bounds anyarray) -> int",
        "The number of the ascending bounds that the value has reached.", |c, a| bucket_among(c, a));
    r.add("random() -> float8", "From 0 up to 1.", |_, _| Ok(fastrand::f64().into())).volatile().total();
    r.add("gen_random_uuid() -> uuid", "A UUID of version 4.", |_, _| random_uuid()).volatile();
}
