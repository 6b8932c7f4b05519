//! Sums, differences and products of decimals whose digits fit in 64 bits, as nearly all do.
//!
//! No such result reaches 38 digits, so one test of a whole batch replaces a check of each result.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::Decimal128Type;

use super::{Call, Operand};
use crate::postgres_semantics::types::Type;

/// Returns `None` unless every value fits in 64 bits.
#[inline]
fn each(
    operands: &[Operand],
    [a, b]: [&[i128]; 2],
    operate: impl Fn(i64, i64) -> i128,
) -> Option<Vec<i128>> {
    let mut excess = 0;
    let mut of = |a: i128, b: i128| {
        excess |= ((a >> 64) as i64 ^ a as i64 >> 63) | ((b >> 64) as i64 ^ b as i64 >> 63);
        operate(a as i64, b as i64)
    };
    let results = match (operands[0].is_constant, operands[1].is_constant) {
        (true, false) => b.iter().map(|&b| of(a[0], b)).collect(),
        (false, true) => a.iter().map(|&a| of(a, b[0])).collect(),
        _ => a.iter().zip(b).map(|(&a, &b)| of(a, b)).collect(),
    };
    (excess == 0).then_some(results)
}

pub(super) fn of_small(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let Type::Decimal { scale, .. } = call.result else { return None };
    let [a, b] = [0, 1].map(|nth| operands[nth].array.as_primitive_opt::<Decimal128Type>());
    let (a, b, scale) = (a?, b?, scale as i8);
    if operands.iter().any(|it| it.is_constant && it.array.null_count() > 0) {
        return None;
    }
    let factor = |own: i8| 10_i64.checked_pow(u32::try_from(scale - own).ok()?).map(i128::from);
    let values = [&a.values()[..], &b.values()[..]];
    let results = match call.function.name {
        "*" if a.scale() + b.scale() == scale => {
            each(operands, values, |a, b| i128::from(a) * i128::from(b))
        }
        name @ ("+" | "-") => {
            let (x, y) =
                (factor(a.scale())?, factor(b.scale())? * if name == "-" { -1 } else { 1 });
            let (x, y) = (x as i64, y as i64);
            each(operands, values, |a, b| {
                i128::from(a) * i128::from(x) + i128::from(b) * i128::from(y)
            })
        }
        _ => None,
    }?;
    let nulls = NullBuffer::union(
        a.nulls().filter(|_| !operands[0].is_constant),
        b.nulls().filter(|_| !operands[1].is_constant),
    );
    Some(Arc::new(Decimal128Array::new(results.into(), nulls).with_data_type(call.result.arrow())))
}
