//! Has a scan with no filter give the partial results of `count` and `sum` itself, a row for each
//! chunk. They pass over dead rows where those lie, so nothing is copied.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Int64Type, UInt8Type, UInt16Type, UInt32Type,
};
use datafusion::common::Result;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use keelstore_core::Part;

use super::exec::{Output, ScanExec};
use super::select::Selection;
use crate::exec::{PARTIAL_SUM, total};

#[derive(Clone, Copy)]
pub(super) enum Total {
    Rows,
    /// Of a column's cells that are not NULL.
    Count(usize),
    /// Of a BIGINT column.
    Sum(usize),
}

/// A scan in the place of the aggregate and its scan, if there is one that gives the same.
pub(super) fn by_totals(aggregate: &AggregateExec) -> Option<Arc<dyn ExecutionPlan>> {
    let scan = aggregate.input().downcast_ref::<ScanExec>().filter(|scan| !scan.has_filter())?;
    let is_plain = *aggregate.mode() == AggregateMode::Partial
        && aggregate.group_expr().is_true_no_grouping()
        && aggregate.filter_expr().iter().all(Option::is_none);
    let calls = aggregate.aggr_expr().iter().map(|call| Total::of(call, scan).filter(|_| is_plain));
    let totals = calls.collect::<Option<Vec<_>>>().filter(|totals| !totals.is_empty())?;
    Some(Arc::new(scan.with_totals(totals, aggregate.schema())))
}

impl Total {
    fn of(call: &AggregateFunctionExpr, scan: &ScanExec) -> Option<Self> {
        let [argument] = &call.expressions()[..] else { return None };
        (!call.is_distinct() && call.order_bys().is_empty()).then_some(())?;
        if let Some(literal) = argument.downcast_ref::<Literal>() {
            return (call.fun().name() == "count" && !literal.value().is_null())
                .then_some(Self::Rows);
        }
        let index = argument.downcast_ref::<Column>()?.index();
        let Output::Column(column) = scan.outputs()[index] else { return None };
        match (call.fun().name(), scan.schema().field(index).data_type()) {
            ("count", _) => Some(Self::Count(column)),
            ("sum", DataType::Int64) => Some(Self::Sum(column)),
            _ => None,
        }
    }

    pub fn of_each(self, parts: &[Part]) -> Result<ArrayRef> {
        let counted = |part: &Part, column| match part.chunk.column(column).nulls() {
            Some(nulls) => &part.visible() & nulls.inner(),
            None => part.visible(),
        };
        let counts = |count: &dyn Fn(&Part) -> usize| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values(parts.iter().map(|part| count(part) as i64)))
        };
        Ok(match self {
            Self::Rows => counts(&Part::visible_rows),
            Self::Count(column) => counts(&|part| counted(part, column).count_set_bits()),
            Self::Sum(column) => {
                let sums =
                    parts.iter().map(|part| sum(part.chunk.column(column), &counted(part, column)));
                Arc::new(sums.collect::<Result<Decimal128Array>>()?.with_data_type(PARTIAL_SUM))
            }
        })
    }
}

fn sum(array: &ArrayRef, rows: &BooleanBuffer) -> Result<Option<i128>> {
    if rows.set_indices().next().is_none() {
        return Ok(None);
    }
    Ok(Some(match array.data_type() {
        DataType::UInt8 => sum_narrow::<UInt8Type>(array, rows),
        DataType::UInt16 => sum_narrow::<UInt16Type>(array, rows),
        DataType::UInt32 => sum_narrow::<UInt32Type>(array, rows),
        _ => {
            let values = Selection::new(rows).of(array, &DataType::Int64)?;
            total(values.as_primitive::<Int64Type>().values().iter().copied())
        }
    }))
}

/// For each byte, its bits as masks.
static MASKS: [[u32; 8]; 256] = {
    let (mut table, mut cell) = ([[0; 8]; 256], 0);
    while cell < 256 * 8 {
        table[cell / 8][cell % 8] = u32::MAX * ((cell as u32 / 8) >> (cell % 8) & 1);
        cell += 1;
    }
    table
};

/// In eight lanes and two halves, which a chunk's rows cannot overflow, so that it is vectorised.
fn sum_narrow<T>(array: &ArrayRef, rows: &BooleanBuffer) -> i128
where
    T: ArrowPrimitiveType<Native: Into<u32>>,
{
    let (bytes, (eights, rest)) =
        (rows.sliced(), array.as_primitive::<T>().values().as_chunks::<8>());
    let (mut low, mut high) = ([0_u32; 8], [0_u32; 8]);
    let mut add = |values: &[T::Native; 8], byte: u8| {
        for lane in 0..8 {
            let value = values[lane].into() & MASKS[usize::from(byte)][lane];
            low[lane] += value & 0xffff;
            high[lane] += value >> 16;
        }
    };
    eights.iter().zip(bytes.iter()).for_each(|(values, &byte)| add(values, byte));
    if !rest.is_empty() {
        add(
            &std::array::from_fn(|nth| rest.get(nth).copied().unwrap_or_default()),
            bytes[eights.len()],
        );
    }
    (0..8).map(|lane| i128::from(low[lane]) + (i128::from(high[lane]) << 16)).sum()
}
