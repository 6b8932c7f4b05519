//! Runs the registry's aggregates that keep a small state (`Kind::Fold`) as one DataFusion
//! aggregate.
//!
//! DataFusion asks for the result and state types when it knows only the argument types. So three
//! extra arguments follow the call's own: a NULL of the result type, a NULL of the state type, and
//! the call's description.

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature, Volatility, lit,
};
use datafusion::physical_expr::expressions::Literal;
use keelstore_core::Error;

use super::call::{describe_without_catalog, described};
use crate::common::error::{from_datafusion, to_datafusion};
use crate::postgres_semantics::functions::Call;
use crate::postgres_semantics::types::{Datum, Reader, Type, array_of};

pub(super) static FOLD: LazyLock<Arc<AggregateUDF>> =
    LazyLock::new(|| Arc::new(Fold(Signature::variadic_any(Volatility::Immutable)).into()));

fn state_type(call: &Call) -> Type {
    Type::row((call.fold().state)(call))
}

/// Returns the DataFusion aggregate for `call` and its arguments, including the three extra ones.
pub(crate) fn fold_call(
    call: &Call,
    mut args: Vec<Expr>,
) -> Result<(Arc<AggregateUDF>, Vec<Expr>), Error> {
    let refusal =
        || Error::unsupported(format!("{} of that type is not supported", call.function.name));
    let description = describe_without_catalog(call).ok_or_else(refusal)?;
    for ty in [&call.result, &state_type(call)] {
        args.push(lit(ScalarValue::try_new_null(&ty.arrow()).map_err(from_datafusion)?));
    }
    args.push(description);
    Ok((FOLD.clone(), args))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Fold(Signature);

impl AggregateUDFImpl for Fold {
    fn name(&self) -> &str {
        "$fold"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[types.len() - 3].clone())
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let ty = args.input_fields[args.input_fields.len() - 2].data_type().clone();
        Ok(vec![Field::new(format!("{}[state]", args.name), ty, true).into()])
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let Some(description) = args.exprs.last().and_then(|last| last.downcast_ref::<Literal>())
        else {
            return internal_err!("an aggregate lacks its description");
        };
        Ok(Box::new(Folding { call: described(description.value())?, state: Vec::new() }))
    }
}

struct Folding {
    call: Call,
    state: Vec<Datum<'static>>,
}

impl fmt::Debug for Folding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.fmt(f)
    }
}

fn scalar(ty: &Type, value: Datum) -> Result<ScalarValue> {
    ScalarValue::try_from_array(&array_of(ty, [value]).map_err(to_datafusion)?, 0)
}

impl Accumulator for Folding {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let readers = values[..self.call.args.len()].iter().map(|array| Reader::new(array));
        let (readers, mut args) =
            (readers.collect::<Result<Vec<_>, _>>().map_err(to_datafusion)?, Vec::new());
        for row in 0..values[0].len() {
            args.clear();
            args.extend(readers.iter().map(|reader| reader.get(row)));
            self.call.fold_row(&mut self.state, &args).map_err(to_datafusion)?;
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let reader = Reader::new(&states[0]).map_err(to_datafusion)?;
        for row in 0..states[0].len() {
            if let Datum::List(more) = reader.get(row).into_owned() {
                self.call.merge(&mut self.state, more).map_err(to_datafusion)?;
            }
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let state = (!self.state.is_empty()).then(|| Datum::List(self.state.clone()));
        Ok(vec![scalar(&state_type(&self.call), state.into())?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        scalar(&self.call.result, self.call.finish(&self.state).map_err(to_datafusion)?)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + 64 + self.state.iter().map(Datum::memory_bytes).sum::<usize>()
    }
}
