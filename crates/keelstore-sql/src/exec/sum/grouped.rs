//! A sum for each group, in a wider type than that of the values, without a widened copy of them.

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, AsArray, BooleanArray, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::compute::prep_null_mask_filter;
use arrow::datatypes::{ArrowPrimitiveType, DataType};
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};

use super::narrow;

/// Adds values of type `V` as `S`, which no number of rows can overflow.
pub(super) struct Sums<V, S: ArrowPrimitiveType> {
    sums: Vec<S::Native>,
    has_value: Vec<bool>,
    state: DataType,
    result: DataType,
    values: PhantomData<fn(V)>,
}

/// Returns a mask of the rows that are not NULL and pass the filter. `None` means all rows.
pub(crate) fn counted(values: &dyn Array, filter: Option<&BooleanArray>) -> Option<NullBuffer> {
    let passed = filter.map(|filter| match filter.nulls() {
        Some(_) => prep_null_mask_filter(filter).values().clone().into(),
        None => filter.values().clone().into(),
    });
    NullBuffer::union(values.nulls(), passed.as_ref())
}

impl<V, S: ArrowPrimitiveType> Sums<V, S> {
    pub fn new(state: DataType, result: DataType) -> Self {
        Self { sums: Vec::new(), has_value: Vec::new(), state, result, values: PhantomData }
    }

    fn add<T>(
        &mut self,
        values: &PrimitiveArray<T>,
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) where
        T: ArrowPrimitiveType<Native: Into<S::Native>>,
    {
        self.sums.resize(count, S::Native::ZERO);
        self.has_value.resize(count, false);
        let (sums, has_value) = (&mut self.sums[..], &mut self.has_value[..]);
        let mut add = |(&group, &value): (&usize, &T::Native)| {
            sums[group] = sums[group].add_wrapping(value.into());
            has_value[group] = true;
        };
        match counted(values, filter) {
            None => groups.iter().zip(values.values()).for_each(add),
            Some(rows) => {
                rows.valid_indices().for_each(|row| add((&groups[row], &values.values()[row])))
            }
        }
    }

    fn states(&self, sums: Vec<S::Native>, nulls: Option<NullBuffer>) -> Vec<ArrayRef> {
        vec![Arc::new(
            PrimitiveArray::<S>::new(sums.into(), nulls).with_data_type(self.state.clone()),
        )]
    }
}

impl<V, S> GroupsAccumulator for Sums<V, S>
where
    V: ArrowPrimitiveType<Native: Into<S::Native>>,
    S: ArrowPrimitiveType,
{
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.add(values[0].as_primitive::<V>(), groups, filter, count);
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.add(states[0].as_primitive::<S>(), groups, None, count);
        Ok(())
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let wide = values[0].as_primitive::<V>().values().iter().map(|&value| value.into());
        Ok(self.states(wide.collect(), counted(&values[0], filter)))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let (sums, has_value) =
            (emit.take_needed(&mut self.sums), emit.take_needed(&mut self.has_value));
        Ok(self.states(sums, has_value.contains(&false).then(|| has_value.into())))
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        narrow(&self.state(emit)?[0], &self.result)
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<S::Native>() + self.has_value.capacity()
    }
}
