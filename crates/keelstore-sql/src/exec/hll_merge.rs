//! The aggregate `hll_merge`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF, Volatility, create_udaf};
use keelstore_core::Sketch;

use crate::common::error::to_datafusion;
use crate::postgres_semantics::functions::parse_sketch;

pub(super) fn function() -> Arc<AggregateUDF> {
    const BYTES: DataType = DataType::BinaryView;
    let union = Arc::new(|_: AccumulatorArgs| Ok(Box::new(Union(None)) as Box<dyn Accumulator>));
    Arc::new(create_udaf(
        "hll_merge",
        vec![BYTES],
        Arc::new(BYTES),
        Volatility::Immutable,
        union,
        Arc::new(vec![BYTES]),
    ))
}

#[derive(Debug)]
struct Union(Option<Sketch>);

impl Accumulator for Union {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for bytes in values[0].as_binary_view().iter().flatten() {
            match (&mut self.0, parse_sketch(bytes).map_err(to_datafusion)?) {
                (Some(union), sketch) => union.add(&sketch),
                (none, sketch) => *none = Some(sketch),
            }
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::BinaryView(self.0.as_ref().map(Sketch::to_bytes)))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.0.as_ref().map_or(0, Sketch::memory_bytes)
    }
}
