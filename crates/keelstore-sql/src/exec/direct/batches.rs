//! Makes the batches that go from step to step.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{DFSchema, Result, internal_datafusion_err};

pub(super) fn nullable(schema: &DFSchema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| Field::clone(field).with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

pub(super) fn batch(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

pub(super) fn passing(rows: RecordBatch, passed: &ArrayRef) -> Result<RecordBatch> {
    let passed =
        passed.as_boolean_opt().ok_or_else(|| internal_datafusion_err!("a filter has no type"))?;
    Ok(if passed.true_count() == rows.num_rows() {
        rows
    } else {
        filter_record_batch(&rows, passed)?
    })
}
