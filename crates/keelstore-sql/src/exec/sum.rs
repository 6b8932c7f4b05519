//! `sum` that cannot wrap around.
//!
//! DataFusion's own accumulators do the work, on values widened to a type that no number of rows
//! can overflow. The result is narrowed back, or fails. So an answer does not depend on the order
//! of the rows: a sum that passes the limit on the way and comes back is still right.

mod grouped;
mod integers;

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Int64Type, i256,
};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, ReversedUDAF, Signature,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;

pub(super) use grouped::counted;
pub(crate) use integers::{PARTIAL_SUM, total};

use crate::common::error::to_datafusion;
use crate::postgres_semantics::types::Type;
use grouped::Sums;
use integers::Sum;

/// The `sum` aggregate. For BIGINT input it returns a [`PARTIAL_SUM`], and does not support window
/// frames.
pub(crate) static SUM: LazyLock<Arc<AggregateUDF>> =
    LazyLock::new(|| Arc::new(Checked { inner: sum_udaf() }.into()));

/// Returns a wider type to sum in, if summing in `ty` could overflow.
fn wide(ty: &DataType) -> Option<DataType> {
    if let DataType::Decimal128(19.., scale) = ty {
        Some(DataType::Decimal256(76, *scale))
    } else {
        None
    }
}

fn widen(values: &[ArrayRef]) -> [ArrayRef; 1] {
    let ty = wide(values[0].data_type()).expect("only such types are wrapped");
    let values = values[0].as_primitive::<Decimal128Type>();
    [Arc::new(values.unary::<_, Decimal256Type>(i256::from_i128).with_data_type(ty))]
}

fn narrow(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let overflow =
        |_| to_datafusion(Type::of_field(&Field::new("", to.clone(), true)).out_of_range());
    cast_with_options(array, to, &strict).map_err(overflow)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    inner: Arc<AggregateUDF>,
}

impl Checked {
    fn is_integer_sum(&self, args: &AccumulatorArgs) -> bool {
        *args.expr_fields[0].data_type() == DataType::Int64
    }

    /// Returns the argument and result fields for the inner function, if `input` must be widened.
    fn wide_fields(&self, input: &Field, result: &Field) -> Option<(FieldRef, FieldRef)> {
        let input = input.clone().with_data_type(wide(input.data_type())?);
        let result = result.clone().with_data_type(match result.data_type() {
            DataType::Decimal128(_, scale) => DataType::Decimal256(76, *scale),
            _ => input.data_type().clone(),
        });
        Some((input.into(), result.into()))
    }

    /// Calls `make` with the arguments for the inner function, and the type to narrow back to.
    fn with_inner<T>(
        &self,
        args: AccumulatorArgs,
        make: impl FnOnce(AccumulatorArgs, Option<DataType>) -> T,
    ) -> T {
        let Some((input, return_field)) =
            self.wide_fields(&args.expr_fields[0], &args.return_field)
        else {
            return make(args, None);
        };
        let schema = arrow::datatypes::Schema::new([input.clone()]);
        let exprs: [Arc<dyn PhysicalExpr>; 1] = [Arc::new(Column::new(input.name(), 0))];
        let result = args.return_field.data_type().clone();
        make(
            AccumulatorArgs {
                return_field,
                schema: &schema,
                exprs: &exprs,
                expr_fields: &[input],
                ..args
            },
            Some(result),
        )
    }
}

fn wrap(inner: Box<dyn Accumulator>, result: Option<DataType>) -> Box<dyn Accumulator> {
    match result {
        Some(result) => Box::new(Widened { inner, result }),
        None => inner,
    }
}

impl AggregateUDFImpl for Checked {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn aliases(&self) -> &[String] {
        self.inner.aliases()
    }

    fn signature(&self) -> &Signature {
        self.inner.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.inner.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        if types[0] == DataType::Int64 { Ok(PARTIAL_SUM) } else { self.inner.return_type(types) }
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        match self.wide_fields(&args.input_fields[0], &args.return_field) {
            Some((input, return_field)) => self.inner.state_fields(StateFieldsArgs {
                input_fields: &[input],
                return_field,
                ..args
            }),
            None => self.inner.state_fields(args),
        }
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if self.is_integer_sum(&args) {
            return Ok(Box::new(Sum::default()));
        }
        self.with_inner(args, |args, result| Ok(wrap(self.inner.accumulator(args)?, result)))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.with_inner(args, |args, result| {
            Ok(wrap(self.inner.create_sliding_accumulator(args)?, result))
        })
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        self.is_integer_sum(&args)
            || self.with_inner(args, |args, _| self.inner.groups_accumulator_supported(args))
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        let result = args.return_field.data_type().clone();
        match wide(args.expr_fields[0].data_type()) {
            _ if self.is_integer_sum(&args) => {
                Ok(Box::new(Sums::<Int64Type, Decimal128Type>::new(PARTIAL_SUM, result)))
            }
            Some(state) => Ok(Box::new(Sums::<Decimal128Type, Decimal256Type>::new(state, result))),
            None => self.inner.create_groups_accumulator(args),
        }
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

#[derive(Debug)]
struct Widened {
    inner: Box<dyn Accumulator>,
    result: DataType,
}

impl Accumulator for Widened {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.inner.update_batch(&widen(values))
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.inner.retract_batch(&widen(values))
    }

    fn supports_retract_batch(&self) -> bool {
        self.inner.supports_retract_batch()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&narrow(&self.inner.evaluate()?.to_array()?, &self.result)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.inner.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.inner.merge_batch(states)
    }

    fn size(&self) -> usize {
        self.inner.size()
    }
}
