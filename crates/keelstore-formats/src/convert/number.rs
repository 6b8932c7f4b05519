//! Numbers, read from their digits.

use keelstore_core::{ColumnType, SqlState, Value};

use super::{Cause, Converted};

const NOT_A_NUMBER: &str = "expected a number";
const OUT_OF_RANGE: Cause = Cause::new(SqlState::NumericValueOutOfRange, "it is out of range");

#[inline]
pub(super) fn convert(text: &str, ty: &ColumnType, round_to_integer: bool) -> Converted<'static> {
    let (least, greatest) = match *ty {
        ColumnType::Real => return float(text, text.parse::<f32>().map(f64::from).ok()),
        ColumnType::Double => return float(text, text.parse().ok()),
        ColumnType::Decimal { precision, scale } => {
            let digits = scaled(text, scale.into())?.digits;
            let fits = digits.unsigned_abs() < 10_u128.pow(precision.into());
            return if fits { Ok(Value::Decimal(digits)) } else { Err(OUT_OF_RANGE) };
        }
        ColumnType::Numeric => return super::spelled::numeric(text),
        ColumnType::SmallInt => (i16::MIN.into(), i16::MAX.into()),
        ColumnType::Int => (i32::MIN.into(), i32::MAX.into()),
        _ => (i64::MIN, i64::MAX),
    };
    let value = match text.parse::<i64>() {
        Ok(value) => value,
        Err(_) => match scaled(text, 0)? {
            Scaled { exact: false, .. } if !round_to_integer => {
                return Err("it has a fraction".into());
            }
            Scaled { digits, .. } => i64::try_from(digits).map_err(|_| OUT_OF_RANGE)?,
        },
    };
    if (least..=greatest).contains(&value) { Ok(Value::Integer(value)) } else { Err(OUT_OF_RANGE) }
}

fn float(text: &str, parsed: Option<f64>) -> Converted<'static> {
    let value = parsed.ok_or(NOT_A_NUMBER)?;
    if value.is_nan() {
        // Store every NaN as the positive NaN, which sorts last.
        return Ok(Value::Float(f64::NAN));
    }
    // The parser returns infinity or zero for a number that is out of the type's range.
    let significand = text.bytes().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e'));
    if (value.is_infinite() || value == 0.0)
        && significand.clone().any(|b| matches!(b, b'1'..=b'9'))
    {
        return Err(OUT_OF_RANGE);
    }
    Ok(Value::Float(value))
}

pub(super) struct Scaled {
    pub digits: i128,
    /// Whether no nonzero digit was lost to rounding.
    pub exact: bool,
}

/// The number times 10 to the power of `scale`, with a half rounded away from zero.
pub(super) fn scaled(text: &str, scale: i64) -> Result<Scaled, Cause> {
    let (significand, exponent) = match text.split_once(['e', 'E']) {
        Some((significand, exponent)) => {
            (significand, exponent.parse::<i32>().map_err(|_| NOT_A_NUMBER)?)
        }
        None => (text, 0),
    };
    let unsigned = significand.strip_prefix(['-', '+']).unwrap_or(significand);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let all = || whole.bytes().chain(fraction.bytes());
    if whole.len() + fraction.len() == 0 || !all().all(|byte| byte.is_ascii_digit()) {
        return Err(NOT_A_NUMBER.into());
    }
    // How many of the digits lie before the decimal point once it has moved.
    let kept = whole.len() as i64 + i64::from(exponent) + scale;
    let (mut digits, mut exact, mut round_up) = (0_i128, true, false);
    for (place, digit) in (0..).zip(all().map(|byte| byte - b'0')) {
        if place < kept {
            let next = digits.checked_mul(10).and_then(|digits| digits.checked_add(digit.into()));
            digits = next.ok_or(OUT_OF_RANGE)?;
        } else {
            round_up |= place == kept && digit >= 5;
            exact &= digit == 0;
        }
    }
    let zeros = kept - (whole.len() + fraction.len()) as i64;
    if zeros > 0 && digits != 0 {
        let factor = u32::try_from(zeros).ok().and_then(|zeros| 10_i128.checked_pow(zeros));
        digits = factor.and_then(|factor| digits.checked_mul(factor)).ok_or(OUT_OF_RANGE)?;
    }
    digits = digits.checked_add(round_up.into()).ok_or(OUT_OF_RANGE)?;
    Ok(Scaled { digits: if significand.starts_with('-') { -digits } else { digits }, exact })
}
