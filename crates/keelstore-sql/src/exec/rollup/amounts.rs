//! Splits values into integers whose sums are exact, and puts those sums together again.
//!
//! A measure has a slot for each of its **parts**. A number is split into **limbs**, and limb `n` counts `2^(16n)` times.
//! A float is the integer that it is in units of `2^-1074`. A value always has the same amounts, so subtracting it
//! leaves nothing behind.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use bigdecimal::num_bigint::{BigInt, BigUint, Sign};
use bigdecimal::{BigDecimal, ToPrimitive, Zero};
use keelstore_core::{Amount, Result};

use super::Measure;
use crate::postgres_semantics::types::{
    Datum, Interval, Numeric, Reader, Type, float_key, float_of_key,
};

/// A part's lowest two bits say what its other bits are.
const COUNTER: u64 = 0;
const SUM: u64 = 1;
const SQUARES: u64 = 2;
const BUCKET: u64 = 3;

/// In a rollup, this part counts the NULLs, of which there are mostly none. In a [`Total`] it counts the other values.
pub(super) const COUNT: u64 = 0;
const NAN: u64 = 1 << 2;
const INFINITY: u64 = 2 << 2;
const NEGATIVE_INFINITY: u64 = 3 << 2;
/// It counts the NUMERICs with no decimal places. The counters for more places follow.
const SCALES: u64 = 4 << 2;

const LIMB_BITS: u64 = 16;
const FLOAT_UNIT: i64 = -1074;
/// A bucket is a float without these low bits. So it is within 0.4% of each of its values.
const BUCKET_SHIFT: u32 = 45;

fn part(kind: u64, scale: u64, limb: u64) -> u64 {
    (scale << 16 | limb) << 2 | kind
}

/// Adds `words` times `2^shift`. Each amount is below `2^80`.
fn split(
    first: u64,
    words: impl Iterator<Item = u64>,
    shift: u64,
    is_negative: bool,
    add: &mut impl FnMut(u64, i128),
) {
    for (nth, word) in (0..).zip(words).filter(|it| it.1 != 0) {
        let amount = i128::from(word) << (shift % LIMB_BITS);
        add(
            first + ((shift / LIMB_BITS + nth * 64 / LIMB_BITS) << 2),
            if is_negative { -amount } else { amount },
        );
    }
}

fn words(number: u128) -> impl Iterator<Item = u64> {
    [number as u64, (number >> 64) as u64].into_iter()
}

fn of_float(value: f64, measure: Measure, add: &mut impl FnMut(u64, i128)) {
    let bits = float_of_key(float_key(value)).to_bits();
    if measure == Measure::Histogram {
        let nearest = (bits + (1 << (BUCKET_SHIFT - 1))) >> BUCKET_SHIFT;
        let fits = f64::from_bits(nearest << BUCKET_SHIFT).is_finite();
        return add(if fits { nearest } else { bits >> BUCKET_SHIFT } << 2 | BUCKET, 1);
    } else if !value.is_finite() {
        return add(
            if value.is_nan() {
                NAN
            } else if value > 0.0 {
                INFINITY
            } else {
                NEGATIVE_INFINITY
            },
            1,
        );
    }
    let exponent = bits >> 52 & 0x7ff;
    let digits = u128::from(bits & ((1 << 52) - 1) | u64::from(exponent > 0) << 52);
    split(SUM, words(digits), exponent.max(1) - 1, value < 0.0, add);
    if measure == Measure::SumAndSquares {
        split(SQUARES, words(digits * digits), 2 * (exponent.max(1) - 1), false, add);
    }
}

fn of_value(value: Datum, measure: Measure, add: &mut impl FnMut(u64, i128)) {
    let has_squares = measure == Measure::SumAndSquares;
    match value {
        Datum::Float(value) => of_float(value, measure, add),
        Datum::Int(value) => {
            add(SUM, value.into());
            if has_squares {
                split(SQUARES, words(u128::from(value.unsigned_abs()).pow(2)), 0, false, add);
            }
        }
        Datum::Numeric(Numeric::Finite(value)) => {
            let (digits, scale) = value.as_bigint_and_scale();
            add(SCALES + ((scale as u64) << 2), 1);
            split(
                part(SUM, scale as u64, 0),
                digits.iter_u64_digits(),
                0,
                digits.sign() == Sign::Minus,
                add,
            );
            if has_squares {
                split(
                    part(SQUARES, 2 * scale as u64, 0),
                    (&*digits * &*digits).iter_u64_digits(),
                    0,
                    false,
                    add,
                );
            }
        }
        Datum::Numeric(other) => of_float(other.to_float(), measure, add),
        Datum::Interval(Interval { months, days, micros }) => {
            (0..)
                .zip([months.into(), days.into(), micros.into()])
                .for_each(|(limb, own)| add(part(SUM, 0, limb), own));
        }
        _ => {}
    }
}

/// Calls `add` with a row, a part and an amount, for all the amounts of the values that are not NULL.
pub(super) fn for_each(
    values: &dyn Array,
    measure: Measure,
    mut add: impl FnMut(usize, u64, i128),
) -> Result<()> {
    let rows = (0..values.len()).filter({
        let nulls = values.nulls();
        move |&row| nulls.is_none_or(|nulls| nulls.is_valid(row))
    });
    match (measure, values.data_type()) {
        (Measure::Count, _) => {}
        (Measure::Sum, DataType::Int64) => {
            let values = values.as_primitive::<Int64Type>().values();
            rows.for_each(|row| add(row, SUM, values[row].into()));
        }
        // The type has the scale.
        (Measure::Sum, DataType::Decimal128(..)) => {
            let values = values.as_primitive::<Decimal128Type>().values();
            rows.for_each(|row| {
                split(
                    SUM,
                    words(values[row].unsigned_abs()),
                    0,
                    values[row] < 0,
                    &mut |part, own| add(row, part, own),
                );
            });
        }
        _ => {
            let reader = Reader::new(values)?;
            rows.for_each(|row| {
                of_value(reader.get(row), measure, &mut |part, amount| add(row, part, amount))
            });
        }
    }
    Ok(())
}

/// The sums of one measure's parts. The two commonest need no allocation.
#[derive(Clone, Debug, Default)]
pub(super) struct Total {
    pub count: i64,
    first_limb: i128,
    /// In the order of the parts.
    others: Vec<Amount>,
}

/// Returns the float nearest to `dividend / divisor * 2^exponent`.
fn nearest_float(dividend: &BigInt, divisor: &BigUint, exponent: i64) -> f64 {
    let (sign, magnitude) = (dividend.sign(), dividend.magnitude());
    let shift = 100 + divisor.bits() as i64 - magnitude.bits() as i64;
    let (dividend, divisor) = (magnitude << shift.max(0), divisor << (-shift).max(0));
    // The last bit tells a quotient that is a little above a tie from the tie itself.
    let quotient = (&dividend / &divisor).to_u128().expect("it has about 100 bits")
        | u128::from(!(dividend % divisor).is_zero());
    let exponent = (exponent - shift).clamp(-2000, 2000) as i32;
    let size = quotient as f64 * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2);
    if sign == Sign::Minus { -size } else { size }
}

impl Total {
    #[inline]
    pub fn add(&mut self, part: u64, amount: i128) {
        match part {
            COUNT => self.count += amount as i64,
            SUM => self.first_limb += amount,
            _ => match self.others.binary_search_by_key(&part, |it| it.0) {
                Ok(place) => self.others[place].1 += amount,
                Err(place) => self.others.insert(place, (part, amount)),
            },
        }
    }

    pub fn amounts(&self) -> impl Iterator<Item = Amount> {
        let first = [(COUNT, self.count.into()), (SUM, self.first_limb)];
        first.into_iter().chain(self.others.iter().copied()).filter(|it| it.1 != 0)
    }

    pub fn heap_bytes(&self) -> usize {
        self.others.capacity() * size_of::<Amount>()
    }

    fn of_kind(&self, kind: u64) -> impl Iterator<Item = Amount> {
        self.amounts().filter(move |it| it.0 & 3 == kind).map(|(part, amount)| (part >> 2, amount))
    }

    fn of(&self, part: u64) -> i128 {
        self.amounts().find(|it| it.0 == part).map_or(0, |it| it.1)
    }

    /// The sum, if some value is not finite.
    fn not_finite(&self) -> Option<f64> {
        let all =
            [(NAN, f64::NAN), (INFINITY, f64::INFINITY), (NEGATIVE_INFINITY, f64::NEG_INFINITY)];
        all.into_iter().filter(|it| self.of(it.0) > 0).map(|it| it.1).reduce(|a, b| a + b)
    }

    /// The sum of the values or of the squares that have no scale, as a multiple of a power of two.
    fn binary(&self, kind: u64) -> (BigInt, u64) {
        let least = self.of_kind(kind).map(|it| it.0).min().unwrap_or(0);
        let limbs = self
            .of_kind(kind)
            .map(|(limb, amount)| BigInt::from(amount) << (LIMB_BITS * (limb - least)));
        (limbs.sum(), LIMB_BITS * least)
    }

    /// The sum of integers, or of the digits of decimals, if it fits.
    pub fn digits(&self) -> Option<i128> {
        if self.others.is_empty() {
            return Some(self.first_limb);
        }
        let (digits, shift) = self.binary(SUM);
        (digits << shift).to_i128()
    }

    pub fn float(&self) -> f64 {
        let (digits, shift) = self.binary(SUM);
        self.not_finite()
            .unwrap_or_else(|| nearest_float(&digits, &1_u8.into(), shift as i64 + FLOAT_UNIT))
    }

    pub fn float_variance(&self, is_of_sample: bool) -> Result<Datum<'static>> {
        let others = self.count - i64::from(is_of_sample);
        if others == 0 || self.not_finite().is_some() {
            return Ok((others > 0).then_some(f64::NAN).into());
        }
        let ((sum, shift), (squares, squares_shift)) = (self.binary(SUM), self.binary(SQUARES));
        let least = squares_shift.min(2 * shift);
        let spread = ((squares * self.count) << (squares_shift - least))
            - ((&sum * &sum) << (2 * shift - least));
        let divisor = BigUint::from(self.count as u128 * others as u128);
        match nearest_float(&spread, &divisor, least as i64 + 2 * FLOAT_UNIT) {
            variance if variance.is_finite() => Ok(variance.into()),
            _ => Err(Type::Double.out_of_range()),
        }
    }

    /// The sum of integers or NUMERICs, or that of their squares, with the scale that adding them one by one gives.
    pub fn numeric(&self, of_squares: bool) -> Numeric {
        if let Some(sum) = self.not_finite() {
            return Numeric::of_float(if of_squares { sum * sum } else { sum }, 1);
        }
        let mut by_scale = BTreeMap::<_, BigInt>::new();
        for (place, amount) in self.of_kind(if of_squares { SQUARES } else { SUM }) {
            *by_scale.entry(place >> 16).or_default() +=
                BigInt::from(amount) << (LIMB_BITS * (place & 0xffff));
        }
        let sum: BigDecimal =
            by_scale.into_iter().map(|(scale, digits)| BigDecimal::new(digits, scale as i64)).sum();
        let scale =
            self.of_kind(COUNTER).filter_map(|it| it.0.checked_sub(SCALES >> 2)).max().unwrap_or(0);
        Numeric::Finite(sum.with_scale((scale << u8::from(of_squares)) as i64))
    }

    pub fn interval(&self) -> Option<Interval> {
        let [months, days, micros] = [0, 1, 2].map(|limb| self.of(part(SUM, 0, limb)));
        Some(Interval {
            months: months.try_into().ok()?,
            days: days.try_into().ok()?,
            micros: micros.try_into().ok()?,
        })
    }

    /// The first bucket at or below which this share of the values lies.
    pub fn percentile(&self, share: f64) -> Option<f64> {
        let buckets = self
            .of_kind(BUCKET)
            .map(|(bits, count)| (float_key(f64::from_bits(bits << BUCKET_SHIFT)), count));
        let mut left = ((share * self.count as f64).ceil() as i128).max(1);
        BTreeMap::from_iter(buckets).into_iter().find_map(|(key, count)| {
            left -= count;
            (left <= 0).then(|| float_of_key(key))
        })
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::Float64Array;

    use super::*;

    fn total(values: &[(f64, i128)]) -> Total {
        let mut total =
            Total { count: values.iter().map(|it| it.1 as i64).sum(), ..Total::default() };
        let array = Float64Array::from_iter_values(values.iter().map(|it| it.0));
        for_each(&array, Measure::SumAndSquares, |row, part, amount| {
            total.add(part, amount * values[row].1)
        })
        .unwrap();
        total
    }

    #[test]
    fn a_sum_of_floats_is_rounded_once_whatever_has_come_and_gone() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut float = || loop {
            let exponent = random.choice([0, 1, 1000, 1023, 1024, 1060, 2046]).unwrap();
            let value = f64::from_bits(random.u64(..) & !(0x7ff << 52) | exponent << 52);
            if value != 0.0 {
                return value;
            }
        };
        for _ in 0..5000 {
            let (a, b, gone) = (float(), float(), float());
            assert_eq!(
                total(&[(a, 1), (gone, 1), (b, 1), (f64::NAN, 1), (gone, -1), (f64::NAN, -1)])
                    .float(),
                a + b
            );
        }
        assert_eq!(total(&[(1e300, 1), (1.0, 1), (-1e300, 1)]).float(), 1.0);
        assert!(total(&[(f64::INFINITY, 1), (f64::NEG_INFINITY, 1)]).float().is_nan());
    }

    #[test]
    fn a_variance_of_floats_loses_no_digits_to_a_large_mean() {
        let variance =
            total(&[(1e15 + 1.0, 1), (1e15 + 2.0, 1), (1e15 + 6.0, 1)]).float_variance(true);
        assert_eq!(variance.unwrap().float(), 7.0);
    }
}
