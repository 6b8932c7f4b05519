//! Avro in Confluent's framing: a zero byte, a four-byte schema id, and the record.
//!
//! Each record is read with its writer's schema, and its fields then match columns by name, like
//! JSON's. The records of each schema are decoded together, into columns.

mod reader;

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow_avro::reader::ReaderBuilder;
use arrow_avro::schema::{Fingerprint, FingerprintAlgorithm, SchemaStore};
use keelstore_core::limits::ROW_BYTES_MAX;

pub(super) use reader::Reader;

use super::avro_schema::AvroSchema;
use super::logical::Logical;
use super::schemas::{SchemaId, WriterSchemas};
use crate::Shown;
use crate::guard::guarded;
use crate::output::row_as_json;

/// Bounds the cells that are decoded at a time, and so the memory.
const CELLS_MAX: u64 = 32 << 20;

/// Some messages' payloads, decoded.
pub(super) struct Records<'a> {
    batches: Vec<(&'a AvroSchema, RecordBatch)>,
    /// For each message, its batch and its row there.
    places: Vec<Result<(usize, usize), String>>,
}

impl<'a> Records<'a> {
    /// Decodes a prefix of the payloads: at least one, and more until `CELLS_MAX` is reached.
    /// Each payload comes with whether it is a key.
    pub fn decode<'i>(
        schemas: &'a WriterSchemas,
        payloads: impl Iterator<Item = Option<(&'i [u8], bool)>>,
    ) -> Self {
        let (mut records, mut cells) = (Self { batches: Vec::new(), places: Vec::new() }, 0);
        let mut groups = BTreeMap::<SchemaId, (&AvroSchema, Vec<_>)>::new();
        for payload in payloads {
            let mut join = |(payload, is_key): (&'i [u8], bool)| {
                let id = SchemaId::of(payload, is_key)
                    .ok_or("it is not Avro that starts with the id of its schema")?;
                let schema = schemas.avro(id)?;
                let most = schema.cells_max(payload.len());
                if payload.len() > ROW_BYTES_MAX || most > 8 * CELLS_MAX {
                    return Err("it is too large for a record of its schema".to_owned());
                }
                cells += most;
                groups
                    .entry(id)
                    .or_insert((schema, Vec::new()))
                    .1
                    .push((records.places.len(), payload));
                Ok((0, 0))
            };
            let place = payload.map_or(Err(String::new()), &mut join);
            records.places.push(place);
            if cells >= CELLS_MAX {
                break;
            }
        }
        groups.into_values().for_each(|(schema, payloads)| records.add(schema, &payloads));
        records
    }

    /// Decodes payloads that share a schema. On an error, each half is retried with a new decoder
    /// to find the bad records, because a failed decoder still contains a partial row.
    fn add(&mut self, schema: &'a AvroSchema, payloads: &[(usize, &[u8])]) {
        match (guarded("Avro", || decode_all(schema, payloads)), payloads) {
            (Ok((batch, nulls)), _) => {
                for (row, (nth, _)) in payloads.iter().enumerate() {
                    self.places[*nth] = match nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
                    {
                        true => Err("it is Avro's null, and not a record".to_owned()),
                        false => Ok((self.batches.len(), row)),
                    };
                }
                self.batches.push((schema, batch));
            }
            (Err(error), [(nth, _)]) => self.places[*nth] = Err(error.message),
            (Err(_), _) => {
                payloads.chunks(payloads.len().div_ceil(2)).for_each(|half| self.add(schema, half))
            }
        }
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// Formats the `nth` value as text: a record as JSON, and any other value as plain text.
    pub fn as_text(&self, nth: usize) -> Result<Option<String>, String> {
        let (batch, row) = self.places[nth].clone()?;
        let (schema, batch) = &self.batches[batch];
        if schema.logicals.values().any(Logical::hides_a_decimal) {
            return Err(
                "a decimal of over 38 digits, or with a negative scale, cannot be read as text"
                    .to_owned(),
            );
        } else if schema.is_record {
            return Ok(Some(row_as_json(batch, row)));
        }
        let shown = Shown::new(&batch.column(0).slice(row, 1), false);
        let text = shown.and_then(|shown| (!shown.is_null(0)).then(|| shown.text(0)).transpose());
        text.map_err(|error| error.message)
    }
}

/// Also returns which records are null, for a schema that allows it.
fn decode_all(
    schema: &AvroSchema,
    payloads: &[(usize, &[u8])],
) -> Result<(RecordBatch, Option<NullBuffer>), Box<dyn std::error::Error>> {
    let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
    store.set(Fingerprint::Id(schema.id), schema.for_library.clone())?;
    let builder = ReaderBuilder::new().with_writer_schema_store(store);
    let mut decoder = builder.with_batch_size(payloads.len() + 1).build_decoder()?;
    for (_, payload) in payloads {
        let room = decoder.capacity();
        if decoder.decode(payload)? != payload.len() || decoder.capacity() + 1 != room {
            return Err("it is shorter or longer than its schema says".into());
        }
    }
    let batch = decoder.flush()?.ok_or("it is empty")?;
    let Some(inner) = batch.columns().first().filter(|_| schema.is_in_union) else {
        return Ok((batch, None));
    };
    let inner = inner.as_struct_opt().ok_or("it is not a record")?;
    let columns = inner
        .fields()
        .iter()
        .zip(inner.columns())
        .map(|(field, array)| (field.name(), array.clone(), true));
    Ok((RecordBatch::try_from_iter_with_nullable(columns)?, inner.nulls().cloned()))
}
