//! A write whose rows come in batches: COPY … FROM STDIN, and Flight's bulk ingest.

use std::sync::Arc;

use arrow::array::{AsArray, LargeStringArray, RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use keelstore_catalog::Privilege;
use keelstore_core::{Column, Result, Schema};
use keelstore_engine::Table;
use keelstore_formats::{Decoder, InputOptions};
use tokio::sync::OwnedMutexGuard;

use super::columns_named;
use super::generate::Generator;
use super::guard::Guard;
use crate::client::{Running, Transaction};
use crate::planner::query::Planner;
use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::functions::cast::{from_text, to_text};
use crate::postgres_semantics::types::Type;

/// A bulk load in progress. It is atomic: either all of its rows are written, or none.
pub struct Load {
    running: Running,
    transaction: OwnedMutexGuard<Transaction>,
    table: Arc<Table>,
    context: Context,
    generator: Generator,
    guard: Option<Guard>,
    /// Whether the rows come from COPY rather than from Flight.
    is_copy: bool,
    records: u64,
}

impl Load {
    pub(crate) async fn begin(
        running: Running,
        mut transaction: OwnedMutexGuard<Transaction>,
        planner: &Planner,
        table: Arc<Table>,
        is_copy: bool,
    ) -> Result<Self> {
        let context = planner.context.clone();
        planner.names.access.require_some(table.name(), Privilege::Insert).or_else(|error| {
            planner.names.access.require(table.name(), Privilege::Delete).map_err(|_| error)
        })?;
        running.unless_stopped(transaction.open(&table, &context)).await?;
        let generator = Generator::new(planner, &table, &transaction);
        let guard = Guard::new(planner, &table, &transaction);
        Ok(Self { running, transaction, table, context, generator, guard, is_copy, records: 0 })
    }

    /// Returns the named columns, or all of the table's columns if `names` is empty.
    pub(crate) fn columns(&self, names: &[String]) -> Result<Vec<&Column>> {
        let all = &self.table.schema().columns;
        let named = columns_named(&self.table, names.iter().cloned())?;
        Ok(if named.is_empty() {
            all.iter().collect()
        } else {
            named.iter().map(|&c| &all[c]).collect()
        })
    }

    /// Waits for more input, unless the statement is stopped first.
    pub async fn wait<T>(&self, input: impl Future<Output = Result<T>>) -> Result<T> {
        self.noted(self.running.unless_stopped(input).await)
    }

    fn noted<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.running.record.end(Some(error)))
    }

    /// Adds a batch of rows. Its fields are matched to the table's columns by name, as in any
    /// input.
    pub async fn push(&mut self, batch: RecordBatch) -> Result<()> {
        self.running.record.count_batch(&batch);
        let pushed = self.try_to_push(batch).await;
        self.noted(pushed)
    }

    async fn try_to_push(&mut self, batch: RecordBatch) -> Result<()> {
        let Self { running, transaction, table, context, generator, guard, is_copy, records } =
            self;
        let given = batch.num_columns();
        let batch = running.unless_stopped(generator.complete(batch)).await?;
        let added = batch.schema_ref().fields()[given..].iter();
        let generated =
            Vec::from_iter(added.filter_map(|it| table.schema().column_named(it.name())));
        let (schema, now) = (table.schema().clone(), transaction.now);
        let (context, is_copy) = (context.clone(), *is_copy);
        let decode = move || {
            let batch = in_utc(batch, &schema, &context, is_copy)?;
            let (options, mut batches) = (InputOptions::default(), Vec::new());
            let mut sink = |events| {
                batches.push(events);
                Ok(())
            };
            let report = Decoder::new(&schema, &options, now, &mut sink).decode_batch(&batch)?;
            Ok((report, batches))
        };
        let push = async {
            let (report, batches) = running.client.engine.world().pool.run(decode).await?;
            if let Some(bad) = report.rejects.first() {
                let number = *records + bad.index + 1;
                return Err(bad.state.error(&bad.error).at(format_args!("record {number}")));
            }
            *records += report.records;
            for events in &batches {
                if let Some(guard) = guard {
                    guard.note(transaction, events, &generated, false).await?;
                }
            }
            transaction.push(table, batches, None).await
        };
        running.unless_stopped(push).await
    }

    /// Ends the load, and returns the number of rows written.
    pub async fn finish(mut self) -> Result<u64> {
        let Self { running, transaction, guard, .. } = &mut self;
        let finish = async {
            if let Some(guard) = guard.take() {
                running.unless_stopped(guard.finish(transaction, false)).await?;
            }
            running.finish(transaction).await
        };
        let finished = finish.await;
        self.running.record.end(finished.as_ref().err());
        finished.map(|()| self.records)
    }
}

/// Whether something like `+05` or `Z` follows the date.
fn has_offset(text: &str) -> bool {
    text.bytes().skip(10).any(|byte| matches!(byte, b'+' | b'-' | b'Z'))
}

/// Rewrites timestamp text so that the input decoder reads it as SQL does. The decoder reads a time
/// with no offset as UTC, but in a session it means the session's time zone. Also, COPY ignores the
/// offset of a TIMESTAMP, as INSERT does. Text that cannot be parsed is left for the decoder to
/// report.
fn in_utc(
    batch: RecordBatch,
    schema: &Schema,
    context: &Context,
    is_copy: bool,
) -> Result<RecordBatch> {
    let (mut columns, utc) = (batch.columns().to_vec(), Context::default());
    for (array, field) in columns.iter_mut().zip(batch.schema_ref().fields()) {
        let column = schema.column_named(field.name()).filter(|_| field.data_type().is_string());
        let Some(ty) = column.map(|column| Type::from(&schema.columns[column].ty)) else {
            continue;
        };
        let texts = match ty.innermost() {
            Type::TimestampTz if context.zone.fixed_offset() != Some(0) => {
                cast(array, &DataType::LargeUtf8)?
            }
            Type::Timestamp if is_copy => cast(array, &DataType::LargeUtf8)?,
            _ => continue,
        };
        if ty == Type::Timestamp && !texts.as_string::<i64>().iter().flatten().any(has_offset) {
            continue;
        }
        let rewritten = |text: &str| {
            Some(to_text(&from_text(text, &ty, context).ok()?, &ty, &utc).ok()?.into_owned())
        };
        let texts = texts
            .as_string::<i64>()
            .iter()
            .map(|text| text.map(|text| rewritten(text).unwrap_or_else(|| text.to_owned())));
        *array = cast(&texts.collect::<LargeStringArray>(), field.data_type())?;
    }
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)
}
