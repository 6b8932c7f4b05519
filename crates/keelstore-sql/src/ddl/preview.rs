//! The result of PREVIEW SOURCE.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use keelstore_core::{ColumnBuilder, ColumnType, Op, Result, Value};
use keelstore_engine::{Preview, PreviewRow};

use crate::common::rows::{Rows, text};

/// Converts a preview to rows. A field that an event lacks is shown as NULL.
pub(crate) fn rows(preview: Preview) -> Result<Rows> {
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    let mut add = |name: &str, ty: &ColumnType, cell: &dyn Fn(&PreviewRow) -> Option<Value>| {
        fields.push(ty.field(name));
        columns.push(ColumnBuilder::collect(
            ty,
            preview.rows.iter().map(|row| cell(row).unwrap_or(Value::Null)),
        ));
    };
    let word = |op: Op| text(if op.removes() { "delete" } else { "upsert" });
    add("_origin", &ColumnType::Text, &|row| Some(text(&row.origin)));
    add("_op", &ColumnType::Text, &|row| Some(word(row.event.as_ref().ok()?.ops()[0])));
    for (index, column) in preview.schema.columns.iter().enumerate() {
        add(&column.name, &column.ty, &|row| {
            Some(Value::at(&row.event.as_ref().ok()?.column(index)?.values, 0))
        });
    }
    add("_error", &ColumnType::Text, &|row| row.event.as_ref().err().map(text));
    Ok(Rows::of(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?))
}
