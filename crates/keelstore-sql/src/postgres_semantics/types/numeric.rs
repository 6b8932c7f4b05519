//! Arbitrary-precision NUMERIC. Each value has its own scale (number of decimal places), and each
//! operation returns the same scale as in PostgreSQL.

use std::fmt;

use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, Signed, ToPrimitive, Zero};
use keelstore_core::{Result, SqlState};

pub(crate) use bigdecimal::RoundingMode as Rounding;

use super::Type;
use crate::common::error::division_by_zero;

/// PostgreSQL's limits on the number of digits before and after the point.
pub(super) const WHOLE_DIGITS_MAX: i64 = 131_072;
const PLACES_MAX: i64 = 16_383;
/// An inexact result has at least this many significant digits, and at most `INEXACT_PLACES_MAX`
/// decimal places.
pub(super) const SIGNIFICANT_DIGITS: i64 = 16;
pub(super) const INEXACT_PLACES_MAX: i64 = 1000;

/// A NUMERIC value. The variants are declared in sort order. The scale is never negative.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Numeric {
    NegativeInfinity,
    Finite(BigDecimal),
    Infinity,
    NaN,
}

pub(super) fn power_of_ten(exponent: i64) -> BigInt {
    BigInt::from(10).pow(exponent as u32)
}

/// Divides two integers, and rounds halves away from zero.
pub(super) fn rounded_quotient(dividend: &BigInt, divisor: &BigInt) -> BigInt {
    let nearest: BigInt = (dividend.abs() * 2 + divisor.abs()) / (divisor.abs() * 2);
    if dividend.is_negative() == divisor.is_negative() { nearest } else { -nearest }
}

/// Returns the decimal exponent of the first digit.
pub(super) fn magnitude(value: &BigDecimal) -> i64 {
    match small(value) {
        Some((0, _)) => 0,
        Some((digits, scale)) => i64::from(digits.unsigned_abs().ilog10()) - scale,
        None => value.digits() as i64 - value.fractional_digit_count() - 1,
    }
}

/// Returns the weight and the value of the first digit in base 10,000, the base that PostgreSQL
/// uses.
fn leading_group(value: &BigDecimal) -> (i64, u128) {
    let weight = magnitude(value).div_euclid(4);
    let group = match small(value) {
        Some((digits, scale)) if scale + 4 * weight >= 0 => {
            digits.unsigned_abs() / 10_u128.saturating_pow((scale + 4 * weight) as u32)
        }
        _ => {
            let (digits, _) = value.with_scale(-4 * weight).into_bigint_and_scale();
            digits.magnitude().to_u128().expect("it has four digits")
        }
    };
    (weight, group)
}

/// Returns the digits and the scale if the digits fit in 128 bits. Arithmetic on those needs no
/// allocation.
fn small(value: &BigDecimal) -> Option<(i128, i64)> {
    let (digits, scale) = value.as_bigint_and_scale();
    Some((digits.to_i128()?, scale))
}

/// Returns `digits * 10^exponent`, or `None` if that overflows or the exponent is negative.
fn times_power_of_ten(digits: i128, exponent: i64) -> Option<i128> {
    digits.checked_mul(10_i128.checked_pow(exponent.try_into().ok()?)?)
}

fn small_sum(a: &BigDecimal, b: &BigDecimal) -> Option<BigDecimal> {
    let ((a, a_scale), (b, b_scale)) = (small(a)?, small(b)?);
    let scale = a_scale.max(b_scale);
    let (a, b) = (times_power_of_ten(a, scale - a_scale)?, times_power_of_ten(b, scale - b_scale)?);
    Some(BigDecimal::new(a.checked_add(b)?.into(), scale))
}

/// Divides in 128 bits to `places` decimal places, and rounds halves away from zero. The divisor
/// must not be zero.
fn small_quotient(a: &BigDecimal, b: &BigDecimal, places: i64) -> Option<BigDecimal> {
    let ((a, a_scale), (b, b_scale)) = (small(a)?, small(b)?);
    let dividend = times_power_of_ten(a, places + b_scale - a_scale)?.unsigned_abs();
    let nearest = i128::try_from((dividend + b.unsigned_abs() / 2) / b.unsigned_abs()).ok()?;
    Some(BigDecimal::new(if (a < 0) == (b < 0) { nearest } else { -nearest }.into(), places))
}

impl From<i64> for Numeric {
    fn from(value: i64) -> Self {
        Self::Finite(value.into())
    }
}

impl Numeric {
    pub fn of_decimal(digits: i128, scale: u8) -> Self {
        Self::Finite(BigDecimal::new(digits.into(), scale.into()))
    }

    pub(super) fn of_parts(digits: BigInt, scale: i64) -> Self {
        Self::Finite(BigDecimal::new(digits, scale).with_scale(scale.max(0)))
    }

    /// Returns the value's digits as a DECIMAL(precision, scale), if it fits after rounding.
    pub fn to_decimal(&self, precision: u8, scale: u8) -> Option<i128> {
        let Self::Finite(value) = self else { return None };
        let digits = match value.as_bigint_and_scale() {
            (digits, own) if own == i64::from(scale) => digits.to_i128(),
            _ => value
                .with_scale_round(scale.into(), Rounding::HalfUp)
                .as_bigint_and_scale()
                .0
                .to_i128(),
        };
        digits.filter(|digits| digits.unsigned_abs() < 10_u128.pow(precision.into()))
    }

    /// Parses a number. Returns `None` if the text is not a number.
    pub fn parse(text: &str) -> Option<Result<Self>> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        if text.eq_ignore_ascii_case("nan") {
            return Some(Ok(Self::NaN));
        } else if ["inf", "infinity"].iter().any(|word| unsigned.eq_ignore_ascii_case(word)) {
            return Some(Ok(Self::of_float(
                if text.starts_with('-') { -1.0 } else { 1.0 } / 0.0,
                1,
            )));
        }
        let (significand, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = significand.split_once('.').unwrap_or((significand, ""));
        let (digits, exponent) = ([whole, fraction].concat(), exponent.parse::<i32>().ok()?);
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let scale = fraction.len() as i64 - i64::from(exponent);
        if scale > PLACES_MAX || digits.len() as i64 - scale > WHOLE_DIGITS_MAX {
            return Some(Err(Type::Numeric.out_of_range()));
        }
        let digits: BigInt = digits.parse().ok()?;
        Some(Ok(Self::of_parts(if text.starts_with('-') { -digits } else { digits }, scale)))
    }

    /// Converts a float, keeping `digits` significant digits. A cast keeps 15, or 6 for a REAL.
    pub fn of_float(value: f64, digits: usize) -> Self {
        match format!("{value:.*e}", digits - 1).parse::<BigDecimal>() {
            Ok(finite) if value.is_finite() => Self::Finite(finite).trimmed(),
            _ if value.is_nan() => Self::NaN,
            _ if value > 0.0 => Self::Infinity,
            _ => Self::NegativeInfinity,
        }
    }

    pub fn to_float(&self) -> f64 {
        self.to_string().parse().expect("a float is written likewise")
    }

    /// Rounds to an integer, with halves away from zero. Returns `None` if it does not fit.
    pub fn to_integer(&self) -> Option<i64> {
        self.to_decimal(19, 0)?.try_into().ok()
    }

    pub fn finite(&self) -> Option<&BigDecimal> {
        if let Self::Finite(value) = self { Some(value) } else { None }
    }

    /// Returns the number of decimal places, which is 0 unless the value is finite.
    pub fn scale(&self) -> i64 {
        self.finite().map_or(0, BigDecimal::fractional_digit_count)
    }

    /// Returns the smallest type that can represent the value.
    pub fn own_type(&self) -> Type {
        let Self::Finite(value) = self else { return Type::Numeric };
        Type::decimal((magnitude(value) + 1).max(0) as usize, self.scale() as usize)
    }

    /// Returns the sign as -1, 0 or 1, or NaN if the value is NaN.
    pub fn sign(&self) -> f64 {
        match self {
            Self::NaN => f64::NAN,
            Self::Finite(value) if value.is_zero() => 0.0,
            Self::Finite(value) if value.is_negative() => -1.0,
            Self::NegativeInfinity => -1.0,
            _ => 1.0,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.finite().is_some_and(BigDecimal::is_integer)
    }

    /// Returns the value without trailing zeros in its fraction.
    pub fn trimmed(&self) -> Self {
        let Self::Finite(value) = self else { return self.clone() };
        let (digits, scale) = value.normalized().into_bigint_and_scale();
        Self::of_parts(digits, scale)
    }

    pub fn round(&self, places: i64, rounding: Rounding) -> Self {
        let Self::Finite(value) = self else { return self.clone() };
        let places = places.clamp(-WHOLE_DIGITS_MAX, PLACES_MAX);
        let (digits, scale) = value.with_scale_round(places, rounding).into_bigint_and_scale();
        Self::of_parts(digits, scale)
    }

    pub fn negated(&self) -> Self {
        match self {
            Self::Finite(value) => Self::Finite(-value),
            Self::Infinity => Self::NegativeInfinity,
            Self::NegativeInfinity => Self::Infinity,
            Self::NaN => Self::NaN,
        }
    }

    pub fn abs(&self) -> Self {
        if self.sign() < 0.0 { self.negated() } else { self.clone() }
    }

    /// Computes an operation that involves NaN or an infinity. The result is the same as for
    /// floats.
    fn as_floats(&self, other: &Self, operation: fn(f64, f64) -> f64) -> Self {
        let float = |it: &Self| if it.finite().is_some() { it.sign() } else { it.sign() / 0.0 };
        Self::of_float(operation(float(self), float(other)), 1)
    }

    /// Returns the digits of both numbers at the greater of their scales, and that scale.
    fn aligned(&self, other: &Self) -> Option<(BigInt, BigInt, i64)> {
        let scale = self.scale().max(other.scale());
        let digits = |it: &Self| Some(it.finite()?.with_scale(scale).into_bigint_and_scale().0);
        Some((digits(self)?, digits(other)?, scale))
    }

    pub fn add(&self, other: &Self) -> Self {
        if let Some(sum) = self.finite().zip(other.finite()).and_then(|(a, b)| small_sum(a, b)) {
            return Self::Finite(sum);
        }
        match self.aligned(other) {
            Some((a, b, scale)) => Self::Finite(BigDecimal::new(a + b, scale)),
            None => self.as_floats(other, |a, b| a + b),
        }
    }

    pub fn subtract(&self, other: &Self) -> Self {
        self.add(&other.negated())
    }

    pub fn multiply(&self, other: &Self) -> Self {
        let (Self::Finite(a), Self::Finite(b)) = (self, other) else {
            return self.as_floats(other, |a, b| a * b);
        };
        let (a, b) = (a.as_bigint_and_scale(), b.as_bigint_and_scale());
        let product = Self::Finite(BigDecimal::new(&*a.0 * &*b.0, a.1 + b.1));
        if a.1 + b.1 > PLACES_MAX { product.round(PLACES_MAX, Rounding::HalfUp) } else { product }
    }

    pub fn divide(&self, other: &Self) -> Result<Self> {
        let (Self::Finite(a), Self::Finite(b)) = (self, other) else {
            return self.divide_to(other, 0);
        };
        let (a, b) = (leading_group(a), leading_group(b));
        let weight = a.0 - b.0 - i64::from(a.1 <= b.1);
        let places = (SIGNIFICANT_DIGITS - 4 * weight).max(self.scale()).max(other.scale());
        self.divide_to(other, places.min(INEXACT_PLACES_MAX))
    }

    /// Returns the quotient rounded to `places` decimal places.
    pub fn divide_to(&self, other: &Self, places: i64) -> Result<Self> {
        self.check_divisor(other)?;
        let finite = self.finite().zip(other.finite());
        if let Some(quotient) = finite.and_then(|(a, b)| small_quotient(a, b, places)) {
            return Ok(Self::Finite(quotient));
        }
        Ok(match self.aligned(other) {
            Some((a, b, _)) => {
                Self::of_parts(rounded_quotient(&(a * power_of_ten(places)), &b), places)
            }
            None => self.as_floats(other, |a, b| a / b),
        })
    }

    fn check_divisor(&self, divisor: &Self) -> Result<()> {
        if divisor.sign() == 0.0 && *self != Self::NaN { Err(division_by_zero()) } else { Ok(()) }
    }

    /// The quotient without its fraction.
    pub fn divide_whole(&self, other: &Self) -> Result<Self> {
        self.check_divisor(other)?;
        match self.aligned(other) {
            Some((a, b, _)) => Ok(Self::of_parts(a / b, 0)),
            None => self.divide_to(other, 0),
        }
    }

    pub fn remainder(&self, other: &Self) -> Result<Self> {
        self.check_divisor(other)?;
        Ok(match self.aligned(other) {
            Some((a, b, scale)) => Self::of_parts(a % b, scale),
            None if self.finite().is_some() && *other != Self::NaN => self.clone(),
            None => Self::NaN,
        })
    }

    pub fn sqrt(&self) -> Result<Self> {
        let weight = self.finite().map_or(0, |value| magnitude(value).div_euclid(4));
        let places = (SIGNIFICANT_DIGITS - (2 * weight + 1)).max(self.scale());
        self.sqrt_to(places.min(INEXACT_PLACES_MAX))
    }

    pub fn sqrt_to(&self, places: i64) -> Result<Self> {
        match self {
            _ if self.sign() < 0.0 => Err(SqlState::InvalidArgumentForPower
                .error("cannot take the square root of a negative number")),
            Self::Finite(value) => {
                let root = value.with_scale(2 * (places + 1)).into_bigint_and_scale().0.sqrt();
                Ok(Self::of_parts(root, places + 1).round(places, Rounding::HalfUp))
            }
            _ => Ok(self.clone()),
        }
    }

    /// Appends a sort key, whose bytes compare as the values do. It is a class byte, followed by
    /// the magnitude and the digits, whose bits are flipped for a negative number.
    pub fn write_key(&self, out: &mut Vec<u8>) {
        let value = match self {
            Self::NegativeInfinity => return out.push(1),
            Self::Finite(value) if value.is_zero() => return out.push(3),
            Self::Finite(value) => value,
            Self::Infinity => return out.push(5),
            Self::NaN => return out.push(6),
        };
        let (digits, scale) = value.as_bigint_and_scale();
        let text = match digits.magnitude().to_u128() {
            Some(small) => small.to_string(),
            None => digits.magnitude().to_string(),
        };
        out.push(if digits.sign() == Sign::Minus { 2 } else { 4 });
        let start = out.len();
        out.extend(((text.len() as i64 - scale) as i32 ^ i32::MIN).to_be_bytes());
        out.extend(text.trim_end_matches('0').bytes().chain([0]));
        if digits.sign() == Sign::Minus {
            out[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }

    /// Appends the value's encoding for an Arrow array: its sort key, followed by its scale.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        let is_long = |value: &BigDecimal| value.as_bigint_and_scale().0.bits() > 1 << 18;
        if self.finite().is_some_and(|value| is_long(value) && magnitude(value) >= WHOLE_DIGITS_MAX)
        {
            return Err(Type::Numeric.out_of_range());
        }
        self.write_key(out);
        out.extend((self.scale() as u16).to_be_bytes());
        Ok(())
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let (key, scale) = bytes.split_last_chunk().expect("it ends with its scale");
        let scale = i64::from(u16::from_be_bytes(*scale));
        let flip = match key[0] {
            1 => return Self::NegativeInfinity,
            2 => 0xff,
            3 => return Self::of_parts(BigInt::zero(), scale),
            4 => 0,
            5 => return Self::Infinity,
            _ => return Self::NaN,
        };
        let whole = i32::from_be_bytes(std::array::from_fn(|nth| key[1 + nth] ^ flip)) ^ i32::MIN;
        let digits = key[5..key.len() - 1].iter().map(|byte| (byte ^ flip) - b'0');
        let digits = digits.chain(std::iter::repeat(0)).take((i64::from(whole) + scale) as usize);
        let digits = match i64::from(whole) + scale {
            ..=38 => digits.fold(0, |all: u128, digit| all * 10 + u128::from(digit)).into(),
            _ => BigInt::from_radix_be(Sign::Plus, &digits.collect::<Vec<_>>(), 10)
                .unwrap_or_default(),
        };
        Self::Finite(BigDecimal::new(if flip == 0 { digits } else { -digits }, scale))
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finite(value) => f.write_str(&value.to_plain_string()),
            Self::Infinity => f.write_str("Infinity"),
            Self::NegativeInfinity => f.write_str("-Infinity"),
            Self::NaN => f.write_str("NaN"),
        }
    }
}
