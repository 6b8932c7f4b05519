//! Records as Avro, in a schema registry's framing. Every field is optional, so that each schema can follow the last
//! when a column is added or dropped.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use arrow_avro::schema::SCHEMA_METADATA_KEY;
use arrow_avro::writer::format::AvroBinaryFormat;
use arrow_avro::writer::{EncodedRows, WriterBuilder};
use keelstore_core::{ColumnType, Error, Result};
use serde_json::{Value, json};

use super::{Change, Encoding, Envelope, RowChanges};
use crate::avro_bytes::AvroBytes;
use crate::shown::Shown;

/// Returns a type in Avro, and the field that the encoder wants for it.
fn mapped(name: &str, ty: &ColumnType) -> (Value, Field) {
    use ColumnType as T;
    let logical = |ty: &str, logical: &str| json!({"type": ty, "logicalType": logical});
    let (avro, arrow) = match ty {
        T::Boolean => (json!("boolean"), ty.arrow()),
        T::SmallInt | T::Int => (json!("int"), DataType::Int32),
        T::BigInt => (json!("long"), ty.arrow()),
        T::Real => (json!("float"), ty.arrow()),
        T::Double => (json!("double"), ty.arrow()),
        T::Decimal { precision, scale } => (
            json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale}),
            ty.arrow(),
        ),
        T::Text | T::Json | T::Jsonb | T::Numeric | T::Time | T::Interval => {
            (json!("string"), DataType::Utf8)
        }
        T::Bytea => (json!("bytes"), DataType::Binary),
        T::Uuid => {
            let mark = HashMap::from([("logicalType".to_owned(), "uuid".to_owned())]);
            return (
                logical("string", "uuid"),
                Field::new(name, ty.arrow(), true).with_metadata(mark),
            );
        }
        T::Date => (logical("int", "date"), ty.arrow()),
        T::Timestamp => (logical("long", "local-timestamp-micros"), ty.arrow()),
        T::TimestampTz => (logical("long", "timestamp-micros"), ty.arrow()),
        T::Array(element) => {
            let (items, field) = mapped("item", element);
            (json!({"type": "array", "items": ["null", items]}), DataType::List(Arc::new(field)))
        }
    };
    (avro, Field::new(name, arrow, true))
}

/// Returns a record's schema, and its fields. Avro's names have only letters, digits and underscores.
fn record(name: &str, rows: &RecordBatch) -> (Value, Vec<Field>) {
    let (mut taken, mut declared, mut fields) = (BTreeSet::new(), Vec::new(), Vec::new());
    for field in rows.schema_ref().fields() {
        let escape = |char: char| match char.is_ascii_alphanumeric() || char == '_' {
            true => char.to_string(),
            false => format!("_x{:X}", u32::from(char)),
        };
        let mut name: String = field.name().chars().map(escape).collect();
        if name.starts_with(|char: char| char.is_ascii_digit()) {
            name.insert(0, '_');
        }
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        let (ty, field) = mapped(&name, &ColumnType::of_field(field).unwrap_or(ColumnType::Text));
        declared.push(json!({"name": name, "type": ["null", ty], "default": null}));
        fields.push(field);
    }
    (json!({"type": "record", "name": name, "namespace": "keelstore", "fields": declared}), fields)
}

pub(super) fn schemas(changes: &RowChanges, is_enveloped: bool) -> [String; 2] {
    let mut value = record("Value", &changes.rows).0;
    if is_enveloped {
        let source = [("connector", "string"), ("table", "string"), ("position", "long")]
            .map(|(name, ty)| json!({"name": name, "type": ty}));
        value = json!({"type": "record", "name": "Envelope", "namespace": "keelstore", "fields": [
            {"name": "before", "type": ["null", value], "default": null},
            {"name": "after", "type": ["null", "keelstore.Value"], "default": null},
            {"name": "op", "type": "string"},
            {"name": "source", "type": {"type": "record", "name": "Source", "fields": source}},
            {"name": "ts_ms", "type": "long"},
        ]});
    }
    [record("Key", &changes.keys).0.to_string(), value.to_string()]
}

/// Returns `None` for rows that have no column.
fn encode(rows: &RecordBatch) -> Result<Option<EncodedRows>> {
    let (avro, fields) = record("Value", rows);
    if fields.is_empty() {
        return Ok(None);
    }
    let mut arrays = Vec::<ArrayRef>::new();
    for ((own, array), field) in rows.schema_ref().fields().iter().zip(rows.columns()).zip(&fields)
    {
        arrays.push(if ColumnType::of_field(own).is_some() {
            cast(array, field.data_type())?
        } else {
            let shown = Shown::of_field(own, array)?;
            let text = |row| (!shown.is_null(row)).then(|| shown.text(row)).transpose();
            Arc::new((0..rows.num_rows()).map(text).collect::<Result<StringArray>>()?)
        });
    }
    let schema = Schema::new_with_metadata(
        fields,
        [(SCHEMA_METADATA_KEY.to_owned(), avro.to_string())].into(),
    );
    let unwritable = |error| Error::invalid(format!("the rows cannot be written as Avro: {error}"));
    let mut encoder =
        WriterBuilder::new(schema).build_encoder::<AvroBinaryFormat>().map_err(unwritable)?;
    encoder.encode(&RecordBatch::try_new(encoder.schema(), arrays)?).map_err(unwritable)?;
    Ok(Some(encoder.flush()))
}

fn put_row(rows: &Option<EncodedRows>, row: usize, out: &mut Vec<u8>) {
    if let Some(rows) = rows {
        out.extend_from_slice(&rows.bytes()[rows.offsets()[row]..rows.offsets()[row + 1]]);
    }
}

fn put_frame(schema_id: u32, out: &mut Vec<u8>) {
    out.push(0);
    out.extend(schema_id.to_be_bytes());
}

pub(super) struct Avro {
    ids: [u32; 2],
    keys: Option<EncodedRows>,
    rows: Option<EncodedRows>,
}

impl Avro {
    pub fn new(changes: &RowChanges, ids: [u32; 2]) -> Result<Self> {
        Ok(Self { ids, keys: encode(&changes.keys)?, rows: encode(&changes.rows)? })
    }
}

impl Encoding for Avro {
    fn key(&mut self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        put_frame(self.ids[0], out);
        put_row(&self.keys, row, out);
        Ok(())
    }

    fn value(&mut self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        put_frame(self.ids[1], out);
        put_row(&self.rows, row, out);
        Ok(())
    }

    fn enveloped(
        &mut self,
        (before, after): Change,
        op: &str,
        envelope: &Envelope,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        put_frame(self.ids[1], out);
        for row in [before, after] {
            out.long(row.is_some().into());
            row.into_iter().for_each(|row| put_row(&self.rows, row, out));
        }
        [op, "keelstore", &envelope.table].into_iter().for_each(|text| out.counted(text));
        out.long(envelope.position.0 as i64);
        out.long(envelope.at.0 / 1000);
        Ok(())
    }
}
