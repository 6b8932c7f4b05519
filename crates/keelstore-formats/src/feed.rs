//! Changed rows as the records of a topic. `changes` pairs the rows, and `json` and `avro` encode them.

mod avro;
mod changes;
mod json;

use std::ops::Range;

use keelstore_core::{Micros, Position, Result};

pub use changes::{RowChanges, ViewRows};

/// Keys and values. A record without a value is a tombstone.
#[derive(Debug, Default)]
pub struct Records {
    bytes: Vec<u8>,
    spans: Vec<(Range<usize>, Option<Range<usize>>)>,
}

impl Records {
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.spans
            .iter()
            .map(|(key, value)| (&self.bytes[key.clone()], value.clone().map(|it| &self.bytes[it])))
    }

    pub fn memory_bytes(&self) -> u64 {
        (self.bytes.capacity() + size_of_val(&self.spans[..])) as u64
    }

    fn span(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Range<usize>> {
        let start = self.bytes.len();
        write(&mut self.bytes).map(|()| start..self.bytes.len())
    }
}

/// What Debezium's envelope says of a change, besides its rows.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub table: String,
    pub position: Position,
    pub at: Micros,
    /// Whether a row that comes without an earlier one is known to be new.
    pub knows_before: bool,
}

/// A key's rows before and after, by their places in a batch.
type Change = (Option<usize>, Option<usize>);

trait Encoding {
    fn key(&mut self, row: usize, out: &mut Vec<u8>) -> Result<()>;
    fn value(&mut self, row: usize, out: &mut Vec<u8>) -> Result<()>;
    fn enveloped(
        &mut self,
        change: Change,
        op: &str,
        envelope: &Envelope,
        out: &mut Vec<u8>,
    ) -> Result<()>;
}

impl RowChanges {
    /// The Avro schemas of the keys and of the values.
    pub fn avro_schemas(&self, is_enveloped: bool) -> [String; 2] {
        avro::schemas(self, is_enveloped)
    }

    /// With the registry's ids of [those](Self::avro_schemas), the records are Avro, and otherwise JSON.
    pub fn encode(
        &self,
        schema_ids: Option<[u32; 2]>,
        envelope: Option<&Envelope>,
    ) -> Result<Records> {
        match schema_ids {
            Some(ids) => self.records(avro::Avro::new(self, ids)?, envelope),
            None => self.records(json::Json::new(self)?, envelope),
        }
    }

    fn records(&self, mut encoding: impl Encoding, envelope: Option<&Envelope>) -> Result<Records> {
        let mut records = Records::default();
        for &(before, after) in &self.changes {
            let key = records
                .span(|out| encoding.key(after.or(before).expect("a change has a row"), out))?;
            let value = match (envelope, after) {
                (Some(envelope), _) => {
                    let op = match (before, after) {
                        (_, None) => "d",
                        (Some(_), _) => "u",
                        _ if envelope.knows_before => "c",
                        _ => "r",
                    };
                    Some(
                        records
                            .span(|out| encoding.enveloped((before, after), op, envelope, out))?,
                    )
                }
                (None, Some(row)) => Some(records.span(|out| encoding.value(row, out))?),
                (None, None) => None,
            };
            records.spans.extend(value.map(|value| (key.clone(), Some(value))));
            records.spans.extend(after.is_none().then_some((key, None)));
        }
        Ok(records)
    }
}
