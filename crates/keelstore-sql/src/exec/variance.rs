//! The variance of floats, for whole groups. The registry's aggregate returns the same result, but
//! is far slower.
//!
//! Both use the method of Youngs and Cramer, as PostgreSQL does. DataFusion's own variance uses
//! Welford's method, which loses digits that PostgreSQL keeps, and it skips NaN values.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};

use super::sum::counted;
use crate::common::error::to_datafusion;
use crate::postgres_semantics::types::Type;

pub(crate) static SAMPLE_VARIANCE: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| function(true));
pub(crate) static POPULATION_VARIANCE: LazyLock<Arc<AggregateUDF>> =
    LazyLock::new(|| function(false));

fn function(is_of_sample: bool) -> Arc<AggregateUDF> {
    let signature = Signature::exact(vec![DataType::Float64], Volatility::Immutable);
    Arc::new(Variance { signature, is_of_sample }.into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Variance {
    signature: Signature,
    is_of_sample: bool,
}

impl AggregateUDFImpl for Variance {
    fn name(&self) -> &str {
        if self.is_of_sample { "$var_samp" } else { "$var_pop" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |part| Field::new(format!("{}[{part}]", args.name), DataType::Float64, true);
        Ok(["count", "sum", "squares"].map(|part| field(part).into()).into())
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup { moments: Moments::default(), is_of_sample: self.is_of_sample }))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Groups { moments: Vec::new(), is_of_sample: self.is_of_sample }))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    count: f64,
    sum: f64,
    /// The sum of the squared deviations from the mean. It is NaN once a value is not finite.
    squares: f64,
}

impl Moments {
    fn add(&mut self, value: f64) {
        let before = self.count;
        (self.count, self.sum) = (before + 1.0, self.sum + value);
        let deviation = value * self.count - self.sum;
        self.squares += deviation * deviation / (self.count * before).max(1.0);
    }

    fn merge(&mut self, other: Self) {
        if self.count > 0.0 && other.count > 0.0 {
            let distance = self.sum / self.count - other.sum / other.count;
            self.squares +=
                self.count * other.count * distance * distance / (self.count + other.count);
        }
        self.count += other.count;
        self.sum += other.sum;
        self.squares += other.squares;
    }

    fn variance(self, is_of_sample: bool) -> Result<Option<f64>> {
        if self.squares.is_infinite() {
            return Err(to_datafusion(Type::Double.out_of_range()));
        }
        let divisor = self.count - f64::from(u8::from(is_of_sample));
        Ok((divisor > 0.0).then(|| self.squares / divisor))
    }

    fn parts(self) -> [f64; 3] {
        [self.count, self.sum, self.squares]
    }

    fn to_columns(all: &[Self]) -> Vec<ArrayRef> {
        let column = |part: usize| all.iter().map(move |moments| moments.parts()[part]);
        (0..3).map(|part| Arc::new(Float64Array::from_iter_values(column(part))) as _).collect()
    }

    fn from_columns(states: &[ArrayRef]) -> impl Iterator<Item = Self> {
        let at = |part: usize, row| states[part].as_primitive::<Float64Type>().value(row);
        (0..states[0].len()).map(move |row| Self {
            count: at(0, row),
            sum: at(1, row),
            squares: at(2, row),
        })
    }
}

#[derive(Debug)]
struct OneGroup {
    moments: Moments,
    is_of_sample: bool,
}

impl Accumulator for OneGroup {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let values = values[0].as_primitive::<Float64Type>();
        values.iter().flatten().for_each(|value| self.moments.add(value));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        Moments::from_columns(states).for_each(|other| self.moments.merge(other));
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(self.moments.parts().map(ScalarValue::from).into())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.moments.variance(self.is_of_sample)?.into())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

struct Groups {
    moments: Vec<Moments>,
    is_of_sample: bool,
}

/// Calls `take` with each row that is not NULL and passes the filter, and its value.
fn each_value(values: &ArrayRef, filter: Option<&BooleanArray>, mut take: impl FnMut(usize, f64)) {
    let floats = values.as_primitive::<Float64Type>().values();
    match counted(values, filter) {
        None => floats.iter().enumerate().for_each(|(row, &value)| take(row, value)),
        Some(rows) => rows.valid_indices().for_each(|row| take(row, floats[row])),
    }
}

impl GroupsAccumulator for Groups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.moments.resize(count, Moments::default());
        each_value(&values[0], filter, |row, value| self.moments[groups[row]].add(value));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.moments.resize(count, Moments::default());
        for (&group, other) in groups.iter().zip(Moments::from_columns(states)) {
            self.moments[group].merge(other);
        }
        Ok(())
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let mut rows = vec![Moments::default(); values[0].len()];
        each_value(&values[0], filter, |row, value| rows[row].add(value));
        Ok(Moments::to_columns(&rows))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(Moments::to_columns(&emit.take_needed(&mut self.moments)))
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let groups = emit.take_needed(&mut self.moments).into_iter();
        let variances = groups.map(|moments| moments.variance(self.is_of_sample));
        Ok(Arc::new(variances.collect::<Result<Float64Array>>()?))
    }

    fn size(&self) -> usize {
        self.moments.capacity() * size_of::<Moments>()
    }
}
