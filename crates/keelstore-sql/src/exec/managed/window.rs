//! Window functions that need whole partitions.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, NullArray, RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::compute::{cast, concat_batches, take_record_batch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::utils::evaluate_partition_ranges;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Accumulator;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::window::PlainAggregateWindowExpr;
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::windows::WindowAggExec;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_formats::plain_bytes;

use super::collecting::{collected_bytes, collects};
use super::feed::{self, Feed};
use super::workspace::{Input, Workspace};
use super::{Batches, Plan, pace};

/// An operator keeps its batches and their concatenation, and adds its results.
const COPIES: usize = 3;

/// Runs a window on as many whole partitions at a time as fit in memory. The input is sorted by partition.
pub(super) async fn by_partitions(
    space: Workspace,
    window: Plan,
    input: Batches,
) -> Result<Batches> {
    let (schema, input) = (window.schema(), space.input(input));
    let next = move |input: Option<Input>| {
        let (space, window) = (space.clone(), window.clone());
        async move {
            let Some(mut input) = input else { return Result::<_>::Ok(None) };
            let own = window.downcast_ref::<WindowAggExec>().expect("its kind says so");
            let is_collecting = own.window_expr().iter().any(collects);
            let mut block = match is_collecting {
                true => space.fill_little(&mut input).await?,
                false => space.fill(&mut input, COPIES).await?,
            };
            if !block.is_last || is_collecting && !block.batches.is_empty() {
                let rows = concat_batches(&input.schema, &std::mem::take(&mut block.batches))?;
                let keys = own.partition_by_sort_keys()?;
                // The last partition may go on.
                let mut whole = partitions(&rows, &keys)?;
                whole.truncate(whole.len() - usize::from(!block.is_last));
                let mut end = whole.last().map_or(0, |last| last.end);
                if is_collecting {
                    end = end_of_small_results(&space, own, &rows, whole)?;
                }
                if end == 0 {
                    input.put_back(rows);
                    drop(block);
                    let output = large_partition(&space, &window, &keys, &mut input).await?;
                    return Ok(Some((output, Some(input))));
                }
                if end < rows.num_rows() {
                    // A copy does not keep the other rows in memory.
                    let rest = UInt64Array::from_iter_values(end as u64..rows.num_rows() as u64);
                    input.put_back(take_record_batch(&rows, &rest)?);
                    block.is_last = false;
                }
                block.batches.push(rows.slice(0, end));
            }
            let rows = Feed::one_of(
                window.children()[0],
                feed::listed(input.schema.clone(), block.batches),
            );
            let output = space.run(&feed::fed(&window, vec![rows])?, space.partition, 1)?;
            Ok(Some((feed::holding(output, block.memory), (!block.is_last).then_some(input))))
        }
    };
    Ok(feed::batches(schema, stream::try_unfold(Some(input), next).try_flatten()))
}

/// Returns the end of as many partitions as have results that fit in a batch.
fn end_of_small_results(
    space: &Workspace,
    window: &WindowAggExec,
    rows: &RecordBatch,
    partitions: Vec<Range<usize>>,
) -> Result<usize> {
    let row_bytes = collected_bytes(window.window_expr(), rows)?.div_ceil(rows.num_rows());
    let mut bytes = 0;
    let fitting = partitions.into_iter().take_while(|rows| {
        bytes += rows.len() * rows.len() * row_bytes;
        bytes <= 4 * space.batch_bytes()
    });
    Ok(fitting.last().map_or(0, |last| last.end))
}

fn partitions(rows: &RecordBatch, keys: &[PhysicalSortExpr]) -> Result<Vec<Range<usize>>> {
    let keys = keys.iter().map(|key| key.evaluate_to_sort_column(rows));
    evaluate_partition_ranges(rows.num_rows(), &keys.collect::<Result<Vec<_>>>()?)
}

/// Whether an aggregate has a FILTER. DataFusion shows that in no other way.
fn has_filter(call: &Arc<dyn WindowExpr>) -> bool {
    format!("{call:?}").contains("filter: Some(")
}

/// Returns an accumulator if the call has one result for the whole partition.
fn accumulator(call: &Arc<dyn WindowExpr>) -> Result<Option<Box<dyn Accumulator>>> {
    let frame = call.get_window_frame();
    let is_whole = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    let aggregate = call.as_any().downcast_ref::<PlainAggregateWindowExpr>();
    let aggregate = aggregate.filter(|_| is_whole && !has_filter(call));
    aggregate.map(|it| it.get_aggregate_expr().create_accumulator()).transpose()
}

/// Returns the input's schema, in which the columns that none of `calls` reads have the type NULL.
pub(super) fn read_by<'a>(
    calls: impl Iterator<Item = &'a Arc<dyn WindowExpr>>,
    input: &Schema,
    with_order: bool,
) -> SchemaRef {
    let unread = Arc::new(Field::new("", DataType::Null, true));
    let mut fields = vec![unread; input.fields().len()];
    for call in calls {
        if has_filter(call) {
            return Arc::new(input.clone());
        }
        let exprs = call.all_expressions();
        for column in exprs
            .args
            .iter()
            .chain(exprs.order_by_exprs.iter().filter(|_| with_order))
            .flat_map(collect_columns)
        {
            fields[column.index()] = input.fields()[column.index()].clone();
        }
    }
    Arc::new(Schema::new(fields))
}

/// Converts a batch to a schema that [`read_by`] has made.
pub(super) fn narrowed(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let column = |(column, field): (&ArrayRef, &FieldRef)| match field.data_type() {
        DataType::Null => Ok(Arc::new(NullArray::new(column.len())) as _),
        other => cast(column, other),
    };
    let columns =
        batch.columns().iter().zip(schema.fields()).map(column).collect::<Result<_, _>>()?;
    with_columns(schema, columns, batch.num_rows())
}

pub(super) fn with_columns(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

enum Outcome {
    Constant(ScalarValue),
    EachRow(ArrayRef),
}

/// Spills the input's next partition, and returns it with the calls' results. An aggregate of the whole
/// partition needs only its state in memory. Any other call needs the columns that it reads.
async fn large_partition(
    space: &Workspace,
    window: &Plan,
    keys: &[PhysicalSortExpr],
    input: &mut Input,
) -> Result<Batches> {
    let calls = window.downcast_ref::<WindowAggExec>().expect("its kind says so").window_expr();
    let mut accumulators = calls.iter().map(accumulator).collect::<Result<Vec<_>>>()?;
    let others: Vec<_> = calls
        .iter()
        .zip(&accumulators)
        .filter(|it| it.1.is_none())
        .map(|it| it.0.clone())
        .collect();
    let (narrow, memory) =
        (read_by(others.iter(), &input.schema, true), space.reservation("a window", false));
    let mut writer = space.spool_writer(input.schema.clone())?;
    let (mut first, mut kept, mut kept_bytes) = (None, Vec::new(), 0);
    let (mut all_rows, mut collected) = (0_usize, 0);
    while let Some((batch, _)) = input.next().await? {
        let first = first.get_or_insert_with(|| batch.slice(0, 1));
        let rows =
            partitions(&concat_batches(&input.schema, [&*first, &batch])?, keys)?[0].len() - 1;
        let own = batch.slice(0, rows);
        writer.write(&own)?;
        for (call, accumulator) in calls.iter().zip(&mut accumulators) {
            accumulator
                .iter_mut()
                .try_for_each(|it| it.update_batch(&call.evaluate_args(&own)?))?;
        }
        if !others.is_empty() {
            let read = kept.push_mut(narrowed(&own, &narrow)?);
            kept_bytes += 2 * plain_bytes(read) + others.len() * rows * size_of::<ScalarValue>();
            (all_rows, collected) = (all_rows + rows, collected + collected_bytes(&others, &own)?);
        }
        memory.try_resize(
            kept_bytes
                + 2 * all_rows * collected
                + accumulators.iter().flatten().map(|it| it.size()).sum::<usize>(),
        )?;
        if rows < batch.num_rows() {
            input.put_back(batch.slice(rows, batch.num_rows() - rows));
            break;
        }
        tokio::task::yield_now().await;
    }
    let kept = concat_batches(&narrow, &{ kept })?;
    let outcome = |(call, accumulator): (&Arc<dyn WindowExpr>, Option<Box<dyn Accumulator>>)| {
        match accumulator {
            Some(mut accumulator) => accumulator.evaluate().map(Outcome::Constant),
            None => call.evaluate(&kept).map(Outcome::EachRow),
        }
    };
    let outcomes = calls.iter().zip(accumulators).map(outcome).collect::<Result<Vec<_>>>()?;
    // Each row gets a copy of each constant.
    let size = |it: &Outcome| if let Outcome::Constant(value) = it { value.size() } else { 0 };
    let rows_max = (space.batch_bytes() / outcomes.iter().map(size).sum::<usize>().max(1)).max(1);
    let rows = pace::sliced(writer.finish()?.read()?, move || rows_max);
    let (schema, mut start) = (window.schema(), 0);
    let extend = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        let (mut columns, rows) = (batch.columns().to_vec(), batch.num_rows());
        for outcome in &outcomes {
            columns.push(match outcome {
                Outcome::Constant(value) => value.to_array_of_size(rows)?,
                Outcome::EachRow(values) => values.slice(start, rows),
            });
        }
        start += rows;
        with_columns(&schema, columns, rows)
    };
    Ok(feed::holding(feed::batches(window.schema(), rows.map(extend)), memory))
}
