//! How a cell is written, as text and as JSON.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, Float32Array, Float64Array, Int64Array,
    IntervalMonthDayNanoArray, RecordBatch, RecordBatchOptions, StringViewArray,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{CastOptions, cast, cast_with_options, take};
use arrow::datatypes::{DataType, Field, Fields, IntervalUnit, Schema, TimeUnit};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::{DateTime, FixedOffset, SecondsFormat};
use keelstore_core::{ColumnType, Error, MICROS_PER_DAY, Result};

use crate::Zone;

use crate::interval::interval_text;

/// A timestamp without a zone is in UTC, and RFC 3339 has no way to leave the zone out.
const FORMAT: FormatOptions = FormatOptions::new()
    .with_display_error(false)
    .with_timestamp_format(Some("%Y-%m-%dT%H:%M:%S%.fZ"));

/// A column of any Arrow type, ready to be written.
pub struct Shown {
    nulls: Option<NullBuffer>,
    cells: Cells,
}

enum Cells {
    Integer(Int64Array),
    Real(Float32Array),
    Double(Float64Array),
    Text(StringViewArray),
    Json(StringViewArray),
    Bytes(BinaryViewArray),
    Uuid(BinaryViewArray),
    Interval(IntervalMonthDayNanoArray),
    /// Times of day, in microseconds. Arrow cannot show 24:00.
    Time(Int64Array),
    /// A difference of timestamps, in microseconds.
    Duration(Int64Array),
    /// Timestamps. Arrow would parse its format again for each.
    Zoned(Int64Array, Zone),
    List {
        offsets: Vec<i64>,
        items: Box<Shown>,
    },
    Struct {
        fields: Fields,
        columns: Vec<Shown>,
    },
    Map {
        offsets: Vec<i32>,
        keys: Box<Shown>,
        values: Box<Shown>,
    },
    /// Written by Arrow's formatter: bare in JSON for booleans and numbers, else as a string.
    Other {
        array: ArrayRef,
        bare: bool,
    },
}

fn cannot_show(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("a value cannot be shown: {error}"))
}

impl Shown {
    /// Prepares a column for output. `is_json` says that its text is JSON.
    pub fn new(array: &ArrayRef, is_json: bool) -> Result<Self> {
        use DataType as A;
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let to = |ty: DataType| cast_with_options(array, &ty, &strict).map_err(cannot_show);
        let cells = match array.data_type() {
            A::Dictionary(..) | A::RunEndEncoded(..) => return Self::new(&unpack(array)?, is_json),
            A::Int8 | A::Int16 | A::Int32 | A::Int64 | A::UInt8 | A::UInt16 | A::UInt32 => {
                Cells::Integer(to(A::Int64)?.as_primitive().clone())
            }
            A::Float16 | A::Float32 => Cells::Real(to(A::Float32)?.as_primitive().clone()),
            A::Float64 => Cells::Double(array.as_primitive().clone()),
            A::Utf8 | A::LargeUtf8 | A::Utf8View => {
                let texts = to(A::Utf8View)?.as_string_view().clone();
                if is_json { Cells::Json(texts) } else { Cells::Text(texts) }
            }
            A::FixedSizeBinary(16) => Cells::Uuid(to(A::BinaryView)?.as_binary_view().clone()),
            A::Binary | A::LargeBinary | A::BinaryView | A::FixedSizeBinary(_) => {
                Cells::Bytes(to(A::BinaryView)?.as_binary_view().clone())
            }
            A::Time64(TimeUnit::Microsecond) => Cells::Time(to(A::Int64)?.as_primitive().clone()),
            A::Interval(_) => {
                Cells::Interval(to(A::Interval(IntervalUnit::MonthDayNano))?.as_primitive().clone())
            }
            A::Timestamp(TimeUnit::Microsecond, label) => {
                let zone = Zone::of_arrow(label.as_deref().unwrap_or("UTC"))?;
                Cells::Zoned(to(A::Int64)?.as_primitive().clone(), zone)
            }
            A::Duration(_) => {
                let micros = to(A::Duration(TimeUnit::Microsecond))?;
                let micros = cast_with_options(&micros, &A::Int64, &strict).map_err(cannot_show)?;
                Cells::Duration(micros.as_primitive().clone())
            }
            A::List(item)
            | A::LargeList(item)
            | A::FixedSizeList(item, _)
            | A::ListView(item)
            | A::LargeListView(item) => {
                let list = to(A::LargeList(item.clone()))?;
                let list = list.as_list::<i64>();
                let items = Box::new(Self::new(list.values(), is_json)?);
                Cells::List { offsets: list.value_offsets().to_vec(), items }
            }
            A::Struct(fields) => {
                let columns = fields.iter().zip(array.as_struct().columns());
                let columns = columns.map(|(field, column)| Self::of_field(field, column));
                Cells::Struct { fields: fields.clone(), columns: columns.collect::<Result<_>>()? }
            }
            A::Map(..) => Cells::Map {
                offsets: array.as_map().value_offsets().to_vec(),
                keys: Box::new(Self::new(array.as_map().keys(), false)?),
                values: Box::new(Self::new(array.as_map().values(), false)?),
            },
            _ => return Ok(Self::by_arrow(array)),
        };
        Ok(Self { nulls: array.logical_nulls(), cells })
    }

    /// Leaves the text to Arrow's formatter.
    pub(crate) fn by_arrow(array: &ArrayRef) -> Self {
        let bare = matches!(array.data_type(), DataType::Boolean | DataType::UInt64);
        Self { nulls: array.logical_nulls(), cells: Cells::Other { array: array.clone(), bare } }
    }

    pub fn of_field(field: &Field, array: &ArrayRef) -> Result<Self> {
        let is_json = match ColumnType::of_field(field) {
            Some(ColumnType::Array(element)) => element.is_json(),
            ty => ty.is_some_and(|ty| ty.is_json()),
        };
        Self::new(array, is_json)
    }

    pub fn columns(schema: &Schema, batch: &RecordBatch) -> Result<Vec<Self>> {
        let columns = schema.fields().iter().zip(batch.columns());
        columns.map(|(field, array)| Self::of_field(field, array)).collect()
    }

    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    pub(crate) fn is_uuid(&self) -> bool {
        matches!(self.cells, Cells::Uuid(_))
    }

    /// Formats a non-NULL cell, in a spelling that the input conversion accepts.
    pub fn text(&self, row: usize) -> Result<String> {
        Ok(match &self.cells {
            Cells::Integer(values) => values.value(row).to_string(),
            Cells::Real(values) => float_text(format!("{:?}", values.value(row))),
            Cells::Double(values) => float_text(format!("{:?}", values.value(row))),
            Cells::Text(texts) | Cells::Json(texts) => texts.value(row).to_owned(),
            Cells::Bytes(bytes) => format!("\\x{}", hex::encode(bytes.value(row))),
            Cells::Uuid(bytes) => {
                uuid::Uuid::from_slice(bytes.value(row)).map_err(cannot_show)?.to_string()
            }
            Cells::Time(values) => crate::interval::time_of_day_text(values.value(row)),
            Cells::Interval(values) => {
                let parts = values.value(row);
                interval_text(parts.months, parts.days, parts.nanoseconds / 1000)
            }
            Cells::Zoned(values, zone) => {
                // Drop the offset's seconds, which RFC 3339 cannot express. Only historical local
                // times have them.
                let offset = FixedOffset::east_opt(zone.offset_at(values.value(row)) / 60 * 60);
                let time = DateTime::from_timestamp_micros(values.value(row)).zip(offset);
                let (time, offset) = time.ok_or_else(|| cannot_show("its year"))?;
                time.with_timezone(&offset).to_rfc3339_opts(SecondsFormat::AutoSi, true)
            }
            Cells::Duration(values) => {
                let micros = values.value(row);
                interval_text(0, (micros / MICROS_PER_DAY) as i32, micros % MICROS_PER_DAY)
            }
            Cells::Other { array, .. } => ArrayFormatter::try_new(array, &FORMAT)
                .and_then(|formatter| formatter.value(row).try_to_string())
                .map_err(cannot_show)?,
            Cells::List { .. } | Cells::Struct { .. } | Cells::Map { .. } => {
                let mut json = String::new();
                self.write_json(row, &mut json)?;
                json
            }
        })
    }

    pub fn write_json(&self, row: usize, out: &mut String) -> Result<()> {
        if self.is_null(row) {
            out.push_str("null");
            return Ok(());
        }
        match &self.cells {
            Cells::Integer(values) => write!(out, "{}", values.value(row)).map_err(cannot_show)?,
            Cells::Real(values) if values.value(row).is_finite() => out.push_str(&self.text(row)?),
            Cells::Double(values) if values.value(row).is_finite() => {
                write!(out, "{:?}", values.value(row)).map_err(cannot_show)?
            }
            Cells::Other { bare: true, .. } => out.push_str(&self.text(row)?),
            // An expression can carry the JSON mark over to text that is not JSON.
            Cells::Json(texts) if is_json(texts.value(row)) => {
                out.push_str(&texts.value(row).replace(['\n', '\r'], " "));
            }
            Cells::Text(texts) => write_string(texts.value(row), out),
            Cells::List { offsets, items } => {
                let range = offsets[row] as usize..offsets[row + 1] as usize;
                write_list(range.map(|item| (&**items, item)), out)?;
            }
            Cells::Struct { fields, columns } => write_object(fields, columns, row, out)?,
            Cells::Map { offsets, keys, values } => {
                out.push('{');
                for entry in offsets[row] as usize..offsets[row + 1] as usize {
                    out.push_str(if entry > offsets[row] as usize { "," } else { "" });
                    write_string(&keys.text(entry)?, out);
                    out.push(':');
                    values.write_json(entry, out)?;
                }
                out.push('}');
            }
            _ => write_string(&self.text(row)?, out),
        }
        Ok(())
    }
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<&serde_json::value::RawValue>(text).is_ok()
}

fn float_text(text: String) -> String {
    if text.ends_with("inf") { text.replace("inf", "Infinity") } else { text }
}

pub(crate) fn write_string(text: &str, out: &mut String) {
    match text.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\') {
        true => out.extend(["\"", text, "\""]),
        false => out.push_str(&serde_json::to_string(text).expect("text is always JSON")),
    }
}

pub(crate) fn write_list<'a>(
    cells: impl Iterator<Item = (&'a Shown, usize)>,
    out: &mut String,
) -> Result<()> {
    out.push('[');
    for (index, (column, row)) in cells.enumerate() {
        out.push_str(if index > 0 { "," } else { "" });
        column.write_json(row, out)?;
    }
    out.push(']');
    Ok(())
}

pub(crate) fn write_object(
    fields: &Fields,
    columns: &[Shown],
    row: usize,
    out: &mut String,
) -> Result<()> {
    out.push('{');
    for (index, (field, column)) in fields.iter().zip(columns).enumerate() {
        out.push_str(if index > 0 { "," } else { "" });
        write_string(field.name(), out);
        out.push(':');
        column.write_json(row, out)?;
    }
    out.push('}');
    Ok(())
}

/// Drops the bytes that no view refers to. A filtered column of views still contains the bytes of
/// the rows that were filtered out, deleted rows included, and Arrow's writer would send them.
pub fn without_unused_views(array: &ArrayRef) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        DataType::Utf8View => Arc::new(array.as_string_view().gc()),
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        nested if nested.is_nested() => {
            let data = array.to_data();
            let trimmed = |child: &_| {
                Ok(without_unused_views(&arrow::array::make_array(Clone::clone(child)))?.to_data())
            };
            let children = data.child_data().iter().map(trimmed).collect::<Result<_>>()?;
            arrow::array::make_array(data.into_builder().child_data(children).build()?)
        }
        _ => array.clone(),
    })
}

pub(crate) fn without_unused_bytes(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(without_unused_views).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)
}

/// Undoes dictionary and run-end encoding. Text becomes views, which share the repeated bytes.
pub(crate) fn unpack(array: &ArrayRef) -> Result<ArrayRef> {
    let values = match array.data_type() {
        DataType::Dictionary(_, values) => values.as_ref(),
        DataType::RunEndEncoded(_, values) => values.data_type(),
        _ => return Ok(array.clone()),
    };
    let plain = match values {
        DataType::Utf8 | DataType::LargeUtf8 => &DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => &DataType::BinaryView,
        other => other,
    };
    // Arrow's cast of a dictionary to views would lose the NULLs among its values.
    let unpacked = match array.as_any_dictionary_opt() {
        Some(dictionary) => cast(dictionary.values(), plain)
            .and_then(|values| take(&values, dictionary.keys(), None)),
        None => cast(array, plain),
    };
    unpacked.map_err(|error| Error::invalid(error.to_string()))
}
