//! Writes a query's result, a batch at a time.

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, SchemaRef};
use arrow::ipc::writer::StreamWriter;
use keelstore_core::{ColumnType, Events, Result, Schema};

use crate::shown::{self, Shown, without_unused_bytes, write_string};

use crate::Format;
use crate::plain_size::Allowance;
use crate::postgres::{Type, marked_type};

const STEP_BYTES_MAX: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputFormat {
    Json,
    Ndjson,
    Csv,
    Arrow,
}

impl OutputFormat {
    pub const ALL: [Self; 4] = [Self::Json, Self::Ndjson, Self::Csv, Self::Arrow];

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Json => Format::Json,
            Self::Ndjson => Format::Ndjson,
            Self::Csv => Format::Csv,
            Self::Arrow => Format::Arrow,
        }
        .content_type()
    }
}

/// The SQL name of a result column's type.
pub fn type_name(field: &Field) -> String {
    match marked_type(field) {
        Some(Type::NUMERIC) => return "DECIMAL".to_owned(),
        Some(Type::NUMERIC_ARRAY) => return "DECIMAL[]".to_owned(),
        _ => {}
    }
    match (ColumnType::of_field(field), field.data_type()) {
        (Some(ty), _) => ty.to_string(),
        (None, DataType::Null) => "TEXT".to_owned(),
        (None, DataType::Interval(_) | DataType::Duration(_)) => "INTERVAL".to_owned(),
        (None, DataType::Time32(_) | DataType::Time64(_)) => "TIME".to_owned(),
        (None, DataType::Struct(_) | DataType::Map(..)) => "JSON".to_owned(),
        (None, DataType::List(item) | DataType::LargeList(item)) => type_name(item) + "[]",
        (None, decimal) if decimal.is_numeric() => "DECIMAL".to_owned(),
        (None, other) => other.to_string(),
    }
}

/// Returns how many of a batch's rows to write at once. Rows can share bytes in memory, and so be
/// far larger once they are written out.
fn first_step(batch: &RecordBatch) -> usize {
    let mut rows = batch.num_rows();
    while rows > 1 && Allowance(STEP_BYTES_MAX).spend_rows(&batch.slice(0, rows)).is_none() {
        rows /= 2;
    }
    rows
}

/// Cuts a batch into slices whose size is bounded once they are written out.
pub fn steps(mut batch: RecordBatch) -> impl Iterator<Item = RecordBatch> {
    std::iter::from_fn(move || {
        let rows = Some(first_step(&batch)).filter(|&rows| rows > 0)?;
        let step = batch.slice(0, rows);
        batch = batch.slice(rows, batch.num_rows() - rows);
        Some(step)
    })
}

pub struct Encoder {
    format: OutputFormat,
    schema: SchemaRef,
    text: String,
    arrow: Option<StreamWriter<Vec<u8>>>,
    has_rows: bool,
}

impl Encoder {
    pub fn new(format: OutputFormat, schema: SchemaRef) -> Result<Self> {
        let (mut text, mut arrow) = (String::new(), None);
        match format {
            OutputFormat::Json => {
                let column =
                    |f: &Field| serde_json::json!({"name": f.name(), "type": type_name(f)});
                let columns: serde_json::Value =
                    schema.fields().iter().map(|f| column(f)).collect();
                text = format!("{{\"columns\":{columns},\"rows\":[");
            }
            OutputFormat::Csv if !schema.fields().is_empty() => {
                write_csv_row(
                    schema.fields().iter().map(|field| Ok(Some(field.name().clone()))),
                    &mut text,
                )?;
            }
            OutputFormat::Arrow => arrow = Some(StreamWriter::try_new(Vec::new(), &schema)?),
            OutputFormat::Csv | OutputFormat::Ndjson => {}
        }
        Ok(Self { format, schema, text, arrow, has_rows: false })
    }

    /// Writes the first rows of a batch, and returns the rest.
    pub fn write_some(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let rows = first_step(batch);
        self.write(&batch.slice(0, rows))?;
        Ok(batch.slice(rows, batch.num_rows() - rows))
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if let Some(writer) = &mut self.arrow {
            return Ok(writer.write(&without_unused_bytes(batch)?)?);
        }
        let columns = Shown::columns(&self.schema, batch)?;
        let out = &mut self.text;
        for row in 0..batch.num_rows() {
            match self.format {
                OutputFormat::Csv => {
                    let cell = |c: &Shown| (!c.is_null(row)).then(|| c.text(row)).transpose();
                    write_csv_row(columns.iter().map(cell), out)?;
                }
                OutputFormat::Ndjson => {
                    shown::write_object(self.schema.fields(), &columns, row, out)?;
                    out.push('\n');
                }
                _ => {
                    out.push_str(if self.has_rows { "," } else { "" });
                    shown::write_list(columns.iter().map(|column| (column, row)), out)?;
                }
            }
            self.has_rows = true;
        }
        Ok(())
    }

    /// How many bytes wait to be taken.
    pub fn pending_bytes(&self) -> usize {
        self.arrow.as_ref().map_or(self.text.len(), |writer| writer.get_ref().len())
    }

    pub fn take(&mut self) -> Vec<u8> {
        match &mut self.arrow {
            Some(writer) => std::mem::take(writer.get_mut()),
            None => std::mem::take(&mut self.text).into_bytes(),
        }
    }

    /// Returns the remaining bytes, including the end marker if the format has one.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        if let Some(writer) = &mut self.arrow {
            writer.finish()?;
        } else if self.format == OutputFormat::Json {
            self.text.push_str("]}\n");
        }
        Ok(self.take())
    }
}

/// Writes one CSV row. As on input, NULL is an empty cell and empty text is `""`.
fn write_csv_row(
    cells: impl Iterator<Item = Result<Option<String>>>,
    out: &mut String,
) -> Result<()> {
    for (index, cell) in cells.enumerate() {
        out.push_str(if index > 0 { "," } else { "" });
        match cell? {
            None => {}
            Some(text) if text.is_empty() || text.contains(['"', ',', '\n', '\r']) => {
                out.extend(["\"", &text.replace('"', "\"\""), "\""]);
            }
            Some(text) => out.push_str(&text),
        }
    }
    out.push('\n');
    Ok(())
}

/// A rejected row of a columnar input, for `system.rejects`.
pub(crate) fn row_as_json(batch: &RecordBatch, row: usize) -> String {
    let (batch, mut out) = (batch.slice(row, 1), String::new());
    Shown::columns(batch.schema_ref(), &batch)
        .and_then(|columns| shown::write_object(batch.schema_ref().fields(), &columns, 0, &mut out))
        .map_or_else(|error| format!("(it cannot be shown: {error})"), |()| out)
}

/// The first of these events as a JSON record, for `system.rejects`.
pub fn event_as_json(schema: &Schema, events: &Events) -> Result<String> {
    let mut out = String::from("{");
    for (index, column) in schema.columns.iter().enumerate() {
        if let Some(given) = events.column(index).filter(|given| given.is_present(0)) {
            out.push_str(if out.len() > 1 { "," } else { "" });
            write_string(&column.name, &mut out);
            out.push(':');
            let values = keelstore_core::plain(&given.values, &column.ty.arrow());
            Shown::of_field(&column.ty.field(""), &values)?.write_json(0, &mut out)?;
        }
    }
    Ok(out + "}")
}
