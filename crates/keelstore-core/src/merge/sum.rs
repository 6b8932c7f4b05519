//! `MERGE SUM`. Nothing wraps around: a step that would overflow refuses the batch.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{
    ArrowPrimitiveType, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
};

use super::{Action, Refusal, Work};
use crate::{ColumnBuilder, ColumnType, SqlState, WriteTime};

/// Adds two floats, or returns `None` on overflow, which is when finite inputs have an infinite
/// sum. Every NaN is stored as the same NaN, because processors disagree on the sign of a NaN that
/// they produce.
macro_rules! add_floats {
    ($float:ty) => {
        |a: $float, b: $float| {
            let sum = a + b;
            let overflow = sum.is_infinite() && a.is_finite() && b.is_finite();
            (!overflow).then_some(if sum.is_nan() { <$float>::NAN } else { sum })
        }
    };
}

pub(super) fn merge(work: &Work, index: usize) -> Result<ArrayRef, Refusal> {
    match work.schema.columns[index].ty {
        ColumnType::SmallInt => sum::<Int16Type>(work, index, i16::checked_add),
        ColumnType::Int => sum::<Int32Type>(work, index, i32::checked_add),
        ColumnType::BigInt => sum::<Int64Type>(work, index, i64::checked_add),
        ColumnType::Real => sum::<Float32Type>(work, index, add_floats!(f32)),
        ColumnType::Double => sum::<Float64Type>(work, index, add_floats!(f64)),
        ColumnType::Decimal { precision, .. } => {
            let limit = 10_u128.pow(precision.into());
            let add = |a: i128, b| a.checked_add(b).filter(|sum| sum.unsigned_abs() < limit);
            sum::<Decimal128Type>(work, index, add)
        }
        ref other => unreachable!("the schema allows no SUM of {other}"),
    }
}

fn sum<T: ArrowPrimitiveType>(
    work: &Work,
    index: usize,
    add: impl Fn(T::Native, T::Native) -> Option<T::Native>,
) -> Result<ArrayRef, Refusal> {
    let column = &work.schema.columns[index];
    let (old, given) = work.old_and_given(index)?;
    let given = given.as_primitive::<T>();
    let start = ColumnBuilder::collect(&column.ty, [column.default_value(WriteTime::default())]);
    let start = start.as_primitive::<T>().iter().next().flatten();
    let mut sums = old.as_primitive::<T>().values().to_vec();
    let mut is_set = vec![true; sums.len()];
    if let Some(nulls) = old.nulls() {
        is_set = nulls.iter().collect();
    }
    let overflow = || {
        let cause = format!("column {:?}: the SUM would overflow {}", column.name, column.ty);
        Refusal::Limit(SqlState::NumericValueOutOfRange.error(cause))
    };
    for step in &work.decided.steps {
        let (row, event) = (step.row as usize, step.event as usize);
        let value = given.is_valid(event).then(|| given.value(event));
        let before = match step.action {
            Action::Merge if value.is_none() => continue,
            Action::Start => start,
            _ => is_set[row].then_some(sums[row]),
        };
        let sum = match (step.action, before, value) {
            (Action::Clear, ..) => None,
            (Action::Assign, ..) if work.is_present(index, step.event) => value,
            (_, Some(sum), Some(value)) => Some(add(sum, value).ok_or_else(overflow)?),
            (_, sum, value) => sum.or(value),
        };
        (sums[row], is_set[row]) = (sum.unwrap_or_default(), sum.is_some());
    }
    let nulls = is_set.contains(&false).then(|| is_set.into());
    Ok(Arc::new(
        PrimitiveArray::<T>::new(sums.into(), nulls).with_data_type(given.data_type().clone()),
    ))
}
