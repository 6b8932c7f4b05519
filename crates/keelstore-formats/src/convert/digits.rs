//! Which numeric types hold a number exactly.

use keelstore_core::ColumnType;

use super::number::{convert, scaled};

/// Numbers with more decimal places than this are taken for measurements (floats), not amounts
/// (decimals).
pub(crate) const DECIMAL_SCALE_MAX: usize = 9;
/// The most significant digits that a float is ever written with.
pub(crate) const FLOAT_DIGITS_MAX: usize = 17;
const BIGINT_DIGITS: usize = 19;
const PRECISION_MAX: usize = 38;

/// The size of a number, once its exponent is applied.
pub(crate) struct Digits<'a> {
    text: &'a str,
    whole: usize,
    scale: usize,
}

/// The digits of a number from its first nonzero one to its last.
fn significant(text: &str) -> impl Iterator<Item = u8> + Clone {
    let significand = text.split(['e', 'E']).next().unwrap_or_default();
    significand.trim_matches(['-', '+', '0', '.']).bytes().filter(|byte| *byte != b'.')
}

impl<'a> Digits<'a> {
    pub fn of(text: &'a str) -> Self {
        let (significand, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = significand.split_once('.').unwrap_or((significand, ""));
        let exponent = i64::from(exponent.parse().unwrap_or(i32::MAX));
        let count = |digits: i64| usize::try_from(digits).unwrap_or(0);
        let whole = count(whole.trim_start_matches(['-', '+', '0']).len() as i64 + exponent);
        Self { text, whole, scale: count(fraction.len() as i64 - exponent) }
    }

    pub fn is_measurement(&self) -> bool {
        self.scale > DECIMAL_SCALE_MAX
            || self.text.contains(|char: char| char.is_ascii_alphabetic())
    }

    /// BIGINT or a DECIMAL, with room for any BIGINT if the precision allows it.
    pub fn exact_type(&self) -> Option<ColumnType> {
        let precision = (self.whole.max(BIGINT_DIGITS) + self.scale).min(PRECISION_MAX);
        let decimal = ColumnType::Decimal {
            precision: precision as u8,
            scale: self.scale.min(precision) as u8,
        };
        let bigint = (self.scale == 0).then_some(ColumnType::BigInt);
        bigint.into_iter().chain([decimal]).find(|ty| is_exact(self.text, ty))
    }
}

/// Whether a number fits the numeric type `ty` without rounding. A float holds a number if it can
/// be written with the same digits again.
pub(crate) fn is_exact(text: &str, ty: &ColumnType) -> bool {
    fn is_written_as(value: impl std::fmt::LowerExp, text: &str) -> bool {
        let (digits, count) = (significant(text), significant(text).count());
        let is_same = |written: String| significant(&written).eq(digits.clone());
        count == 0
            || !text.contains(|char: char| char.is_ascii_digit())
            || is_same(format!("{value:e}"))
            || count <= FLOAT_DIGITS_MAX && is_same(format!("{value:.*e}", count - 1))
    }
    convert(text, ty, false).is_ok()
        && match ty {
            ColumnType::Real => text.parse::<f32>().is_ok_and(|value| is_written_as(value, text)),
            ColumnType::Double => text.parse::<f64>().is_ok_and(|value| is_written_as(value, text)),
            ColumnType::Decimal { scale, .. } => {
                scaled(text, (*scale).into()).is_ok_and(|it| it.exact)
            }
            _ => true,
        }
}
