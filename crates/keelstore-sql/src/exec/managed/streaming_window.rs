//! Window functions that emit rows as they read them.
//!
//! DataFusion's operator charges no memory. It also appends each batch to the rows that it still needs, and
//! with text views that keeps the text of all earlier batches. So it gets only the columns that it reads,
//! with plain text for its keys, and the whole rows wait beside it.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_formats::plain_bytes;
use parking_lot::Mutex;

use super::collecting::{Results, collected_bytes, collects};
use super::feed::{self, Feed};
use super::window::{narrowed, read_by, with_columns};
use super::workspace::Workspace;
use super::{Batches, Plan, pace};

/// The input's schema as the operator should see it.
fn narrow_schema(window: &BoundedWindowAggExec) -> Schema {
    let (calls, input) = (window.window_expr(), window.input().schema());
    let mut fields = read_by(calls.iter(), &input, false).fields().to_vec();
    let keys = calls.iter().flat_map(|call| {
        call.partition_by().iter().chain(call.order_by().iter().map(|key| &key.expr))
    });
    let (bare, computed): (Vec<_>, Vec<_>) = keys.partition(|key| key.is::<Column>());
    for column in computed.into_iter().flat_map(collect_columns) {
        fields[column.index()] = input.fields()[column.index()].clone();
    }
    for column in bare.into_iter().flat_map(collect_columns) {
        if fields[column.index()].data_type().is_null() {
            let field = input.field(column.index()).clone();
            fields[column.index()] = Arc::new(match field.data_type() {
                DataType::Utf8View => field.with_data_type(DataType::LargeUtf8),
                DataType::BinaryView => field.with_data_type(DataType::LargeBinary),
                _ => field,
            });
        }
    }
    Schema::new(fields)
}

pub(super) async fn run(space: Workspace, window: Plan, mut input: Batches) -> Result<Batches> {
    let own = window.downcast_ref::<BoundedWindowAggExec>().expect("its kind says so");
    let (calls, narrow) = (own.window_expr(), Arc::new(narrow_schema(own)));
    let memory = Arc::new(space.reservation("a window", false));
    // The rows that have entered and have no results yet, with what each batch was charged.
    let waiting = Arc::new(Mutex::new(VecDeque::<(RecordBatch, usize)>::new()));
    let large = calls.iter().any(collects).then(|| {
        Arc::new(Mutex::new(Results::new(
            space.reservation("a window", false),
            space.batch_bytes(),
        )))
    });
    if let Some(large) = large.clone() {
        input = pace::sliced(input, move || large.lock().next_rows());
    }
    let entering = large.clone().map(|large| (large, calls.to_vec()));
    let (charged, queue, schema) = (memory.clone(), waiting.clone(), narrow.clone());
    let enter = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        let bytes = 2 * plain_bytes(&batch);
        charged.try_grow(bytes)?;
        if let Some((large, calls)) = &entering {
            large.lock().enter(batch.num_rows(), collected_bytes(calls, &batch)?)?;
        }
        narrowed(&queue.lock().push_back_mut((batch, bytes)).0, &schema)
    };

    // The rows of a partition are adjacent as far as the mode says. Their direction does not matter.
    let (keys, mode) = (calls[0].partition_by(), own.input_order_mode.clone());
    let adjacent = match &mode {
        InputOrderMode::Sorted => keys.to_vec(),
        InputOrderMode::PartiallySorted(some) => {
            some.iter().map(|&nth| keys[nth].clone()).collect()
        }
        InputOrderMode::Linear => Vec::new(),
    };
    let orders = adjacent.into_iter().map(|key| [PhysicalSortExpr::new_default(key)]);
    let order = EquivalenceProperties::new_with_orderings(narrow.clone(), orders);
    let input = Feed::ordered(vec![feed::batches(narrow.clone(), input.map(enter))], order);
    let operator: Plan =
        Arc::new(BoundedWindowAggExec::try_new(calls.to_vec(), input, mode, false)?);

    let (schema, width) = (window.schema(), narrow.fields().len());
    let leave = move |results: RecordBatch| {
        let (mut waiting, mut done, mut output) = (waiting.lock(), 0, Vec::new());
        if let Some(large) = &large {
            let computed = Vec::from_iter(width..results.num_columns());
            large.lock().leave(&results.project(&computed).expect("they are its columns"));
        }
        while done < results.num_rows() {
            let (batch, bytes) = waiting.pop_front().expect("each result has its row");
            let rows = batch.num_rows().min(results.num_rows() - done);
            let (given, computed) = (batch.slice(0, rows), results.slice(done, rows));
            output.push(with_columns(
                &schema,
                [given.columns(), &computed.columns()[width..]].concat(),
                rows,
            ));
            match batch.num_rows() - rows {
                0 => memory.shrink(bytes),
                rest => waiting.push_front((batch.slice(rows, rest), bytes)),
            }
            done += rows;
        }
        stream::iter(output)
    };
    Ok(feed::batches(window.schema(), space.run(&operator, 0, 1)?.map_ok(leave).try_flatten()))
}
