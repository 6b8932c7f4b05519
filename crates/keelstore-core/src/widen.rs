//! Lossless widening of a column's type.
//!
//! Widening rewrites no row. A chunk keeps its cells in the type that it was made with, and they
//! are converted whenever they are read or copied. The result does not depend on the types that the
//! column had in between, so all replicas agree, whenever each of them compacts.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::{ColumnType, Value};

const DIGITS_MAX: u8 = 38;

impl ColumnType {
    /// The digits before and after the decimal point that an exact number of this type can have.
    pub fn digits(&self) -> Option<(u8, u8)> {
        match *self {
            Self::SmallInt => Some((5, 0)),
            Self::Int => Some((10, 0)),
            Self::BigInt => Some((19, 0)),
            Self::Decimal { precision, scale } => Some((precision.checked_sub(scale)?, scale)),
            _ => None,
        }
    }

    /// Whether `to` is this type, or one that can hold each of its values exactly.
    pub fn widens_to(&self, to: &Self) -> bool {
        match (self, to) {
            (Self::SmallInt, Self::Int | Self::BigInt | Self::Double)
            | (Self::Int, Self::BigInt | Self::Double)
            | (Self::Real, Self::Double)
            | (Self::Date, Self::Timestamp)
            | (Self::Boolean | Self::Json, Self::Text) => true,
            (_, Self::Text) if self.is_number() => true,
            // With a scale, the value would lose the zeros at its end.
            (_, Self::Numeric) if self.digits().is_some_and(|(_, scale)| scale == 0) => true,
            (_, Self::Decimal { .. }) => {
                self.digits().zip(to.digits()).is_some_and(|(a, b)| a.0 <= b.0 && a.1 <= b.1)
            }
            _ => self == to,
        }
    }

    /// Whether a key's or a version's column can widen to `to`: every value keeps its hash and its order.
    pub fn widens_in_a_key_to(&self, to: &Self) -> bool {
        let is_alike = match (self, to) {
            (Self::Decimal { scale, .. }, Self::Decimal { scale: other, .. }) => scale == other,
            _ => self == to || self.is_integer() && to.is_integer(),
        };
        is_alike && self.widens_to(to)
    }

    /// A type that both types widen to, if there is one. It is TEXT only as a last resort.
    pub fn widened_for(&self, other: &Self) -> Option<Self> {
        let digits = self.digits().zip(other.digits()).map(|(a, b)| (a.0.max(b.0), a.1.max(b.1)));
        let digits = digits.filter(|(whole, scale)| whole + scale <= DIGITS_MAX);
        let decimal =
            digits.map(|(whole, scale)| Self::Decimal { precision: whole + scale, scale });
        let all = [Some(self.clone()), Some(other.clone()), decimal, Some(Self::Double)];
        let mut all = all.into_iter().flatten().chain([Self::Text]);
        all.find(|wide| self.widens_to(wide) && other.widens_to(wide))
    }
}

/// Whether `array` can be a column of the plain type `ty` from before a widening.
pub(crate) fn is_narrower(array: &dyn Array, ty: &DataType) -> bool {
    let own = match array.data_type() {
        DataType::UInt8 | DataType::UInt16 | DataType::UInt32 => Some(ColumnType::Int),
        own => ColumnType::of_arrow(own).filter(|stored| stored.arrow() == *own),
    };
    let fits = own.zip(ColumnType::of_arrow(ty)).is_some_and(|(own, ty)| own.widens_to(&ty));
    fits && !(*array.data_type() == DataType::UInt32 && *ty == DataType::Int32)
}

/// Converts cells of a narrower type to the plain type `ty`.
pub(crate) fn widen(array: &dyn Array, ty: &DataType) -> ArrayRef {
    if *ty != DataType::Utf8View {
        return cast(array, ty).expect("a widening cannot fail");
    }
    let scale = if let DataType::Decimal128(_, scale) = array.data_type() { *scale } else { 0 };
    let text = |row| match Value::at(array, row) {
        Value::Boolean(value) => Some(value.to_string()),
        Value::Integer(value) => Some(value.to_string()),
        Value::Float(value) => Some(value.to_string().replace("inf", "Infinity")),
        Value::Decimal(digits) => Some(decimal_text(digits, scale as usize)),
        _ => None,
    };
    Arc::new((0..array.len()).map(text).collect::<StringViewArray>())
}

/// Formats a decimal without trailing zeros, which an earlier widening may have added.
fn decimal_text(digits: i128, scale: usize) -> String {
    let padded = format!("{:0>width$}", digits.unsigned_abs(), width = scale + 1);
    let (whole, fraction) = padded.split_at(padded.len() - scale);
    let text = format!("{}{whole}.{fraction}", if digits < 0 { "-" } else { "" });
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ColumnBuilder;
    use crate::encoding::reduce_bit_width;
    use ColumnType::{BigInt, Boolean, Date, Decimal, Double, Int, Real, SmallInt, Text};

    #[test]
    fn the_result_does_not_depend_on_the_steps() {
        let decimal = |precision, scale| Decimal { precision, scale };
        let samples = [
            (SmallInt, Value::Integer(-32_768)),
            (Int, Value::Integer(2_000_000_000)),
            (BigInt, Value::Integer(100)),
            (BigInt, Value::Integer(i64::MIN)),
            (decimal(4, 2), Value::Decimal(-50)),
            (decimal(12, 2), Value::Decimal(0)),
            (decimal(38, 19), Value::Decimal(10_i128.pow(37) + 1)),
            (Real, Value::Float(0.1_f32.into())),
            (Double, Value::Float(f64::NEG_INFINITY)),
            (Boolean, Value::Boolean(true)),
            (Text, Value::Null),
        ];
        let mut chains = 0;
        for (from, value) in &samples {
            let stored = reduce_bit_width(ColumnBuilder::collect(from, [value.clone()]));
            for (via, _) in samples.iter().filter(|(via, _)| via != from && from.widens_to(via)) {
                for (to, _) in samples.iter().filter(|(to, _)| to != via && via.widens_to(to)) {
                    assert!(from.widens_to(to) && is_narrower(&stored, &to.arrow()));
                    let direct = widen(&stored, &to.arrow());
                    assert_eq!(direct.null_count(), 0, "{from} to {to}");
                    assert_eq!(&widen(&widen(&stored, &via.arrow()), &to.arrow()), &direct);
                    chains += 1;
                }
            }
        }
        assert!(chains > 20);
    }

    #[test]
    fn text_is_the_last_resort() {
        let cents = Decimal { precision: 3, scale: 2 };
        assert_eq!(BigInt.widened_for(&cents), Some(Decimal { precision: 21, scale: 2 }));
        assert_eq!(Int.widened_for(&Real), Some(Double));
        assert_eq!(BigInt.widened_for(&Double), Some(Text));
        assert_eq!(BigInt.widened_for(&Decimal { precision: 20, scale: 20 }), Some(Text));
        assert_eq!(Date.widened_for(&BigInt), None);
    }
}
