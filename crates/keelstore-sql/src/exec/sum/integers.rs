//! The commonest case, `sum` of BIGINT, without a widened copy of its input.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::sum;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Accumulator;

pub(crate) const PARTIAL_SUM: DataType = DataType::Decimal128(38, 0);

pub(crate) fn total(values: impl Iterator<Item = i64>) -> i128 {
    // Sum the low and high 32 bits separately. Neither sum can overflow 64 bits in one batch, so
    // the loop can be vectorised.
    let (mut low, mut high, mut count) = (0_u64, 0_u64, 0_u64);
    for biased in values.map(|value| (value ^ i64::MIN) as u64) {
        (low, high, count) = (low + (biased & 0xffff_ffff), high + (biased >> 32), count + 1);
    }
    (i128::from(high) << 32) + i128::from(low) + i128::from(count) * i128::from(i64::MIN)
}

#[derive(Debug, Default)]
pub(super) struct Sum(Option<i128>);

impl Accumulator for Sum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let values = values[0].as_primitive::<Int64Type>();
        if values.null_count() < values.len() {
            *self.0.get_or_insert(0) += match values.nulls() {
                None => total(values.values().iter().copied()),
                Some(nulls) => total(nulls.valid_indices().map(|row| values.value(row))),
            };
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        if let Some(more) = sum(states[0].as_primitive::<Decimal128Type>()) {
            *self.0.get_or_insert(0) += more;
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::Decimal128(self.0, 38, 0))
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
