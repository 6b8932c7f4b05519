//! Logarithms and powers of NUMERICs.
//!
//! They are computed in fixed-point arithmetic, on integers that count units of the last working
//! decimal place. There are enough spare places for the rounded result to be correct.

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, One, Signed, ToPrimitive, Zero};
use keelstore_core::{Result, SqlState};

use super::numeric::{
    INEXACT_PLACES_MAX, SIGNIFICANT_DIGITS, WHOLE_DIGITS_MAX, magnitude, power_of_ten,
    rounded_quotient,
};
use super::{Numeric, Rounding, Type};

const SPARE_PLACES: i64 = 30;
/// The natural logarithm of the greatest result of `exp`, as in PostgreSQL.
const EXPONENT_MAX: f64 = 6000.0;

fn units(value: &BigDecimal, places: i64) -> BigInt {
    value.with_scale(places).into_bigint_and_scale().0
}

/// Returns the natural logarithm of a positive fixed-point number, in which `one` represents 1. It
/// takes square roots until a series converges quickly.
fn ln_of_units(mut value: BigInt, one: &BigInt) -> BigInt {
    let mut halvings = 1;
    while (&value - one).abs() * 100 > *one {
        (value, halvings) = ((value * one).sqrt(), halvings + 1);
    }
    let ratio: BigInt = (&value - one) * one / (&value + one);
    let (square, mut power, mut sum) = (&ratio * &ratio / one, ratio, BigInt::zero());
    for divisor in (1_u32..).step_by(2) {
        if power.is_zero() {
            break;
        }
        sum += &power / divisor;
        power = power * &square / one;
    }
    sum << halvings
}

fn ln(value: &BigDecimal, places: i64) -> BigDecimal {
    let (working, tens) = (places + SPARE_PLACES, magnitude(value));
    let one = power_of_ten(working);
    let of_tens = if tens == 0 { BigInt::zero() } else { ln_of_units(&one * 10, &one) * tens };
    BigDecimal::new(ln_of_units(units(value, working - tens), &one) + of_tens, working)
}

/// Computes the exponential function with at least `digits` significant digits.
fn exp(value: &BigDecimal, digits: i64) -> BigDecimal {
    let working = digits.max(0) + SPARE_PLACES;
    let (one, halvings) = (power_of_ten(working), 20);
    let small: BigInt = units(&value.abs(), working) >> halvings;
    let (mut term, mut sum, mut count) = (one.clone(), BigInt::zero(), 0_u32);
    while !term.is_zero() {
        sum += &term;
        count += 1;
        term = term * &small / &one / count;
    }
    let mut result = BigDecimal::new(sum, working);
    for _ in 0..halvings {
        result = result.square().with_prec(working as u64);
    }
    if value.is_negative() { reciprocal(&result, working) } else { result }
}

fn reciprocal(value: &BigDecimal, digits: i64) -> BigDecimal {
    let (divisor, scale) = value.as_bigint_and_scale();
    let shift = digits + value.digits() as i64;
    BigDecimal::new(rounded_quotient(&power_of_ten(shift), &divisor), shift - scale)
}

/// Approximates the natural logarithm, even of a number outside the range of floats.
fn rough_ln(value: &BigDecimal) -> f64 {
    ln(value, SIGNIFICANT_DIGITS + value.fractional_digit_count().min(INEXACT_PLACES_MAX))
        .with_prec(20)
        .to_f64()
        .unwrap_or_default()
}

/// Returns the decimal exponent of the logarithm's first digit, as PostgreSQL estimates it.
fn ln_magnitude(value: &BigDecimal) -> i64 {
    let distance = value - BigDecimal::one();
    match distance.abs() * 10 <= 1 {
        true => magnitude(&distance),
        false => rough_ln(value).abs().log10() as i64,
    }
}

/// Returns the scale of a result whose first digit has the decimal exponent `magnitude`.
fn places_for(magnitude: i64, arguments: &[&Numeric]) -> i64 {
    let given = arguments.iter().map(|argument| argument.scale());
    given.fold(SIGNIFICANT_DIGITS - magnitude, i64::max).clamp(0, INEXACT_PLACES_MAX)
}

fn rounded(value: BigDecimal, places: i64) -> Numeric {
    Numeric::Finite(value).round(places, Rounding::HalfUp)
}

impl Numeric {
    fn check_logarithm(&self) -> Result<()> {
        let of = match self.sign() {
            0.0 => "zero",
            ..0.0 => "a negative number",
            _ => return Ok(()),
        };
        Err(SqlState::InvalidArgumentForLogarithm
            .error(format!("cannot take the logarithm of {of}")))
    }

    pub fn ln(&self) -> Result<Self> {
        self.check_logarithm()?;
        let Self::Finite(value) = self else { return Ok(self.clone()) };
        let places = places_for(ln_magnitude(value), &[self]);
        Ok(rounded(ln(value, places), places))
    }

    pub fn log(&self, base: &Self) -> Result<Self> {
        self.check_logarithm().and(base.check_logarithm())?;
        let (Self::Finite(value), Self::Finite(of_base)) = (self, base) else {
            return self.ln()?.divide(&base.ln()?);
        };
        let (above, below) = (ln_magnitude(value), ln_magnitude(of_base));
        let places = places_for(above - below, &[self, base]);
        let working = places + above.abs() + 2 * below.abs();
        Self::Finite(ln(value, working)).divide_to(&Self::Finite(ln(of_base, working)), places)
    }

    pub fn exp(&self) -> Result<Self> {
        let (value, rough) = match self {
            Self::Finite(value) => (value, self.to_float()),
            Self::NegativeInfinity => return Ok(0.into()),
            _ => return Ok(self.clone()),
        };
        let magnitude = (rough * std::f64::consts::LOG10_E).clamp(-2e4, 2e4) as i64;
        let places = places_for(magnitude, &[self]);
        match rough {
            EXPONENT_MAX.. => Err(Type::Numeric.out_of_range()),
            _ if rough <= -EXPONENT_MAX => Ok(rounded(BigDecimal::zero(), places)),
            _ => Ok(rounded(exp(value, magnitude + places), places)),
        }
    }

    pub fn power(&self, exponent: &Self) -> Result<Self> {
        let refuse = |cause| Err(SqlState::InvalidArgumentForPower.error(cause));
        if self.sign() == 0.0 && exponent.sign() < 0.0 {
            return refuse("zero raised to a negative power is undefined");
        } else if self.sign() < 0.0 && exponent.finite().is_some() && !exponent.is_whole() {
            return refuse("a negative number raised to a fraction has no real result");
        }
        let (Self::Finite(base), Self::Finite(power)) = (self, exponent) else {
            return Ok(Self::of_float(self.to_float().powf(exponent.to_float()), 1));
        };
        let small =
            exponent.to_integer().filter(|&it| exponent.is_whole() && i32::try_from(it).is_ok());
        if base.is_zero() || power.is_zero() {
            return Ok(rounded(u8::from(power.is_zero()).into(), places_for(0, &[self])));
        }
        let rough = rough_ln(&base.abs()) * exponent.to_float();
        let magnitude = (rough * std::f64::consts::LOG10_E).clamp(-1e9, 1e9) as i64;
        let places = match small {
            Some(_) => places_for(0, &[self]),
            None => places_for(magnitude, &[self, exponent]),
        };
        if magnitude >= WHOLE_DIGITS_MAX || small.is_none() && rough >= EXPONENT_MAX {
            return Err(Type::Numeric.out_of_range());
        } else if magnitude < -places - 1 {
            return Ok(rounded(BigDecimal::zero(), places));
        }
        let digits = magnitude + places + SPARE_PLACES;
        if let Some(count) = small {
            return Ok(rounded(whole_power(base, count, digits), places));
        }
        let size = exp(
            &(ln(&base.abs(), digits + super::numeric::magnitude(power).max(0)) * power),
            digits,
        );
        let is_odd = self.sign() < 0.0 && !(units(power, 0) % 2_u8).is_zero();
        Ok(rounded(if is_odd { -size } else { size }, places))
    }
}

/// Raises `base` to an integer power by repeated squaring, with at least `digits` significant
/// digits.
fn whole_power(base: &BigDecimal, count: i64, digits: i64) -> BigDecimal {
    let shortened = |value: BigDecimal| match value.digits() > digits as u64 {
        true => value.with_prec(digits as u64),
        false => value,
    };
    let mut result = BigDecimal::one();
    for bit in (0..=count.unsigned_abs().ilog2()).rev() {
        result = shortened(result.square());
        if count.unsigned_abs() >> bit & 1 == 1 {
            result = shortened(result * base);
        }
    }
    if count < 0 { reciprocal(&result, digits) } else { result }
}
