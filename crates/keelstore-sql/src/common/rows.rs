//! A statement's result.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use keelstore_core::{ColumnBuilder, ColumnType, Result, Value};

/// The rows that a statement returns. A statement with no result has no columns. Dropping `batches`
/// cancels the query.
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Rows {
    pub(crate) fn none() -> Self {
        Self { schema: Arc::new(Schema::empty()), batches: stream::empty().boxed() }
    }

    pub(crate) fn listed(columns: &[(&str, ColumnType)], rows: &[Vec<Value>]) -> Result<Self> {
        batch(columns, rows).map(Self::of)
    }

    pub fn of(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: stream::iter([Ok(batch)]).boxed() }
    }
}

pub(crate) type Columns = [(&'static str, ColumnType)];

pub(crate) fn schema(columns: &[(&str, ColumnType)]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(|(name, ty)| ty.field(name)).collect::<Vec<_>>()))
}

pub(crate) fn batch(columns: &[(&str, ColumnType)], rows: &[Vec<Value>]) -> Result<RecordBatch> {
    let column = |(index, (_, ty)): (usize, &(&str, ColumnType))| {
        ColumnBuilder::collect(ty, rows.iter().map(|row| row[index].clone()))
    };
    Ok(RecordBatch::try_new(schema(columns), columns.iter().enumerate().map(column).collect())?)
}

pub(crate) fn text(text: impl ToString) -> Value<'static> {
    Value::Text(text.to_string().into())
}

pub(crate) fn count(count: u64) -> Value<'static> {
    Value::Integer(count as i64)
}
