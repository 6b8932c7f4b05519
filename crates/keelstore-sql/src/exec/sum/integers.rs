//! The commonest case, `sum` of BIGINT, without a widened copy of its input.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::compute::{prep_null_mask_filter, sum};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Int64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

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

/// The accumulator for a grouped `sum`, with one sum for each group.
#[derive(Default)]
pub(super) struct Sums {
    sums: Vec<i128>,
    has_value: Vec<bool>,
}

/// Returns a mask of the rows that are not NULL and pass the filter. `None` means all rows.
pub(crate) fn counted(values: &dyn Array, filter: Option<&BooleanArray>) -> Option<NullBuffer> {
    let passed = filter.map(|filter| match filter.nulls() {
        Some(_) => prep_null_mask_filter(filter).values().clone().into(),
        None => filter.values().clone().into(),
    });
    NullBuffer::union(values.nulls(), passed.as_ref())
}

impl Sums {
    fn add<T>(
        &mut self,
        values: &PrimitiveArray<T>,
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) where
        T: ArrowPrimitiveType<Native: Into<i128>>,
    {
        self.sums.resize(count, 0);
        self.has_value.resize(count, false);
        let (sums, has_value) = (&mut self.sums[..], &mut self.has_value[..]);
        let mut add = |(&group, &value): (&usize, &T::Native)| {
            sums[group] += value.into();
            has_value[group] = true;
        };
        match counted(values, filter) {
            None => groups.iter().zip(values.values()).for_each(add),
            Some(rows) => {
                rows.valid_indices().for_each(|row| add((&groups[row], &values.values()[row])))
            }
        }
    }

    fn take(&mut self, emit: EmitTo) -> (Vec<i128>, Option<NullBuffer>) {
        let has_value = emit.take_needed(&mut self.has_value);
        (emit.take_needed(&mut self.sums), has_value.contains(&false).then(|| has_value.into()))
    }
}

impl GroupsAccumulator for Sums {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.add(values[0].as_primitive::<Int64Type>(), groups, filter, count);
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.add(states[0].as_primitive::<Decimal128Type>(), groups, None, count);
        Ok(())
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let wide =
            values[0].as_primitive::<Int64Type>().values().iter().map(|&value| i128::from(value));
        let states = Decimal128Array::new(wide.collect(), counted(&values[0], filter));
        Ok(vec![Arc::new(states.with_data_type(PARTIAL_SUM))])
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit)?])
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let (sums, nulls) = self.take(emit);
        Ok(Arc::new(Decimal128Array::new(sums.into(), nulls).with_data_type(PARTIAL_SUM)))
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<i128>() + self.has_value.capacity()
    }
}
