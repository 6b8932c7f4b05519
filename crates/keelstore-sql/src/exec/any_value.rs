//! An aggregate that returns the value shared by all rows of a group.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, BooleanArray, UInt32Array, new_empty_array};
use arrow::compute::{concat, take};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use keelstore_formats::without_unused_views;

use crate::common::error::to_datafusion;

/// The `$any_value` aggregate. It does not support a FILTER clause.
pub(crate) static ANY_VALUE: LazyLock<Arc<AggregateUDF>> =
    LazyLock::new(|| Arc::new(AnyValue(Signature::any(1, Volatility::Immutable)).into()));

#[derive(Debug, PartialEq, Eq, Hash)]
struct AnyValue(Signature);

impl AggregateUDFImpl for AnyValue {
    fn name(&self) -> &str {
        "$any_value"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![
            Field::new(format!("{}[value]", args.name), args.return_type().clone(), true).into(),
        ])
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Single(ScalarValue::try_new_null(args.return_type())?)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Firsts {
            pieces: vec![new_empty_array(args.return_type())],
            groups: 0,
            bytes: 0,
        }))
    }
}

/// The accumulator for a single group. A partition with no rows produces NULL, so any non-NULL
/// value replaces a NULL.
#[derive(Debug)]
struct Single(ScalarValue);

impl Accumulator for Single {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        if self.0.is_null()
            && let Some(row) = (0..values[0].len()).find(|&row| values[0].is_valid(row))
        {
            self.0 = ScalarValue::try_from_array(&values[0], row)?.compacted();
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.0.clone()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0.clone())
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

/// The first value of each group, in the order of the groups.
struct Firsts {
    pieces: Vec<ArrayRef>,
    groups: usize,
    bytes: usize,
}

impl GroupsAccumulator for Firsts {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        _: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        let mut rows = vec![None; count - self.groups];
        for (row, new) in (0..).zip(groups.iter().map(|group| group.checked_sub(self.groups))) {
            new.into_iter().for_each(|new| _ = rows[new].get_or_insert(row));
        }
        if !rows.is_empty() {
            let piece = without_unused_views(&take(&values[0], &UInt32Array::from(rows), None)?)
                .map_err(to_datafusion)?;
            (self.groups, self.bytes) = (count, self.bytes + piece.get_array_memory_size());
            self.pieces.push(piece);
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.update_batch(states, groups, None, count)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        _: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        Ok(values.to_vec())
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let all = concat(&self.pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        let emitted = if let EmitTo::First(count) = emit { count } else { all.len() };
        self.groups = all.len() - emitted;
        self.bytes = self.bytes / all.len().max(1) * self.groups;
        let rest = if self.groups == 0 {
            new_empty_array(all.data_type())
        } else {
            all.slice(emitted, self.groups)
        };
        self.pieces = vec![rest];
        Ok(all.slice(0, emitted))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit)?])
    }

    fn size(&self) -> usize {
        self.bytes
    }
}
