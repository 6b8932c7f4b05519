//! `$tally`, the aggregate that adds up [amounts](super::amounts). It takes either the totals that a rollup has for a
//! measure, or values, each of which stands for some number of rows.
//!
//! Its arguments are that input, the number of rows, a NULL of the result's type, and its [`Outcome`] as JSON. Without a
//! number of rows, the input is totals.

use std::sync::{Arc, LazyLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Decimal128Array, Int64Array,
};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, Expr, GroupsAccumulator, Signature,
    Volatility, lit,
};
use datafusion::physical_expr::expressions::Literal;
use keelstore_core::{Error, read_amounts, write_amount};
use serde::{Deserialize, Serialize};

use super::Measure;
use super::amounts::{self, COUNT, Total};
use crate::common::error::{from_datafusion, to_datafusion};
use crate::exec::call::described;
use crate::postgres_semantics::types::{Datum, Type, array_of};

pub(crate) static TALLY: LazyLock<Arc<AggregateUDF>> =
    LazyLock::new(|| Arc::new(Tally(Signature::any(4, Volatility::Immutable)).into()));

/// What is computed from a total.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Count,
    Sum,
    FloatVariance {
        is_of_sample: bool,
    },
    /// The registry's variance or standard deviation that has this description.
    ExactVariance(String),
    /// With `None`, it is NULL.
    Percentile(Option<f64>),
}

impl Outcome {
    pub fn measure(&self) -> Measure {
        match self {
            Self::Count => Measure::Count,
            Self::Sum => Measure::Sum,
            Self::FloatVariance { .. } | Self::ExactVariance(_) => Measure::SumAndSquares,
            Self::Percentile(_) => Measure::Histogram,
        }
    }

    /// Reads the last argument of a call.
    pub fn of(description: &ScalarValue) -> Option<Self> {
        serde_json::from_str(description.try_as_str()??).ok()
    }

    fn of_totals(&self, totals: &[Total], result: &DataType) -> Result<ArrayRef, Error> {
        let ty = match *result == Type::Numeric.arrow() {
            true => Type::Numeric,
            false => Type::of_field(&Field::new("", result.clone(), true)),
        };
        let each = |value: &dyn Fn(&Total) -> Result<Datum<'static>, Error>| {
            let values = totals
                .iter()
                .map(|total| if total.count == 0 { Ok(Datum::Null) } else { value(total) });
            array_of(&ty, values.collect::<Result<Vec<_>, _>>()?)
        };
        match (self, result) {
            (Self::Count, _) => {
                Ok(Arc::new(Int64Array::from_iter_values(totals.iter().map(|it| it.count))))
            }
            (Self::Sum, DataType::Decimal128(precision, _)) => {
                let limit = 10_u128.pow((*precision).into());
                let digits = |total: &Total| {
                    let digits = total
                        .digits()
                        .filter(|it| it.unsigned_abs() < limit)
                        .ok_or_else(|| ty.out_of_range());
                    (total.count > 0).then_some(digits).transpose()
                };
                let sums = totals.iter().map(digits).collect::<Result<Decimal128Array, _>>()?;
                Ok(Arc::new(sums.with_data_type(result.clone())))
            }
            (Self::Sum, DataType::Float64) => each(&|total| Ok(total.float().into())),
            (Self::Sum, DataType::Interval(_)) => {
                each(&|total| Ok(total.interval().ok_or_else(|| ty.out_of_range())?.into()))
            }
            (Self::Sum, _) => each(&|total| Ok(total.numeric(false).into())),
            (Self::FloatVariance { is_of_sample }, _) => {
                each(&|total| total.float_variance(*is_of_sample))
            }
            (Self::ExactVariance(description), _) => {
                let call = described(&description.as_str().into()).map_err(from_datafusion)?;
                each(&|total| {
                    call.finish(&[
                        total.count.into(),
                        total.numeric(false).into(),
                        total.numeric(true).into(),
                    ])
                })
            }
            (Self::Percentile(share), _) => {
                each(&|total| Ok(share.and_then(|share| total.percentile(share)).into()))
            }
        }
    }
}

/// Returns the arguments of a call. `rows` is `None` if `input` has totals.
pub(crate) fn tally_call(
    input: Expr,
    rows: Option<Expr>,
    result: &DataType,
    outcome: &Outcome,
) -> Vec<Expr> {
    let description = serde_json::to_string(outcome).expect("it has no map");
    let result = ScalarValue::try_new_null(result).expect("every type has a NULL");
    vec![
        input,
        rows.unwrap_or(lit(false)),
        lit(result),
        lit(ScalarValue::Utf8View(Some(description))),
    ]
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Tally(Signature);

impl AggregateUDFImpl for Tally {
    fn name(&self) -> &str {
        "$tally"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[2].clone())
    }

    fn return_field(&self, args: &[FieldRef]) -> Result<FieldRef> {
        let is_count = *args[2].data_type() == DataType::Int64;
        Ok(Field::new(self.name(), args[2].data_type().clone(), !is_count).into())
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Field::new(format!("{}[total]", args.name), DataType::Binary, true).into()])
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Totals::new(&args, 1)?))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.accumulator(args)
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Totals::new(&args, 0)?))
    }
}

#[derive(Debug)]
struct Totals {
    outcome: Outcome,
    result: DataType,
    totals: Vec<Total>,
    heap_bytes: usize,
}

fn to_states(totals: &[Total]) -> Vec<ArrayRef> {
    let bytes = |total: &Total| {
        let mut bytes = Vec::new();
        total.amounts().for_each(|amount| write_amount(&mut bytes, amount));
        bytes
    };
    vec![Arc::new(BinaryArray::from_iter_values(totals.iter().map(bytes)))]
}

impl Totals {
    fn new(args: &AccumulatorArgs, groups: usize) -> Result<Self> {
        let outcome =
            args.exprs[3].downcast_ref::<Literal>().and_then(|it| Outcome::of(it.value()));
        let outcome = outcome
            .ok_or_else(|| internal_datafusion_err!("an aggregate lacks its description"))?;
        Ok(Self {
            outcome,
            result: args.return_type().clone(),
            totals: vec![Total::default(); groups],
            heap_bytes: 0,
        })
    }

    fn add(&mut self, group: usize, part: u64, amount: i128) {
        let total = &mut self.totals[group];
        self.heap_bytes -= total.heap_bytes();
        total.add(part, amount);
        self.heap_bytes += total.heap_bytes();
    }

    /// `group_of` returns `None` for a row that does not count.
    fn add_rows(
        &mut self,
        args: &[ArrayRef],
        sign: i64,
        group_of: impl Fn(usize) -> Option<usize>,
    ) -> Result<()> {
        let Some(rows) = args.get(1).and_then(|rows| rows.as_primitive_opt::<Int64Type>()) else {
            for (row, total) in args[0].as_binary::<i32>().iter().enumerate() {
                if let (Some(total), Some(group)) = (total, group_of(row)) {
                    read_amounts(total).for_each(|(part, amount)| self.add(group, part, amount));
                }
            }
            return Ok(());
        };
        let (measure, nulls) = (self.outcome.measure(), args[0].logical_nulls());
        let mut add = |row: usize, part: u64, amount: i128| {
            if let Some(group) = group_of(row).filter(|_| rows.is_valid(row)) {
                self.add(group, part, amount * i128::from(sign * rows.value(row)));
            }
        };
        let given = (0..rows.len()).filter(|&row| nulls.as_ref().is_none_or(|it| it.is_valid(row)));
        given.for_each(|row| add(row, COUNT, 1));
        amounts::for_each(&args[0], measure, add).map_err(to_datafusion)
    }

    fn take(&mut self, emit: EmitTo) -> Vec<Total> {
        let taken = emit.take_needed(&mut self.totals);
        self.heap_bytes -= taken.iter().map(Total::heap_bytes).sum::<usize>();
        taken
    }
}

impl GroupsAccumulator for Totals {
    fn update_batch(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.totals.resize(count, Total::default());
        self.add_rows(args, 1, |row| {
            filter.is_none_or(|it| it.is_valid(row) && it.value(row)).then(|| groups[row])
        })
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        GroupsAccumulator::update_batch(self, states, groups, None, count)
    }

    fn convert_to_state(
        &self,
        args: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        if filter.is_none() && *args[1].data_type() == DataType::Boolean {
            return Ok(vec![args[0].clone()]);
        }
        let (outcome, result, rows) = (self.outcome.clone(), self.result.clone(), args[0].len());
        let mut each = Self { outcome, result, totals: Vec::new(), heap_bytes: 0 };
        GroupsAccumulator::update_batch(&mut each, args, &Vec::from_iter(0..rows), filter, rows)?;
        Ok(to_states(&each.totals))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(to_states(&self.take(emit)))
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let totals = self.take(emit);
        self.outcome.of_totals(&totals, &self.result).map_err(to_datafusion)
    }

    fn size(&self) -> usize {
        self.totals.capacity() * size_of::<Total>() + self.heap_bytes
    }
}

impl Accumulator for Totals {
    fn update_batch(&mut self, args: &[ArrayRef]) -> Result<()> {
        self.add_rows(args, 1, |_| Some(0))
    }

    fn retract_batch(&mut self, args: &[ArrayRef]) -> Result<()> {
        self.add_rows(args, -1, |_| Some(0))
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        Accumulator::update_batch(self, states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::try_from_array(&to_states(&self.totals)[0], 0)?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(
            &self.outcome.of_totals(&self.totals, &self.result).map_err(to_datafusion)?,
            0,
        )
    }

    fn size(&self) -> usize {
        GroupsAccumulator::size(self)
    }
}
