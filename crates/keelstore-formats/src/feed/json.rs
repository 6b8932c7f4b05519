//! Records as JSON. A row is written as a query's NDJSON has it.

use arrow::array::RecordBatch;
use keelstore_core::Result;

use super::{Change, Encoding, Envelope, RowChanges};
use crate::shown::{Shown, write_string};

/// Each column, after the text that comes before its value.
struct Object(Vec<(String, Shown)>);

impl Object {
    fn new(rows: &RecordBatch) -> Result<Self> {
        let starts = rows.schema_ref().fields().iter().enumerate().map(|(nth, field)| {
            let mut start = String::from(if nth > 0 { "," } else { "" });
            write_string(field.name(), &mut start);
            start + ":"
        });
        Ok(Self(starts.zip(Shown::columns(rows.schema_ref(), rows)?).collect()))
    }

    fn write(&self, row: usize, text: &mut String, out: &mut Vec<u8>) -> Result<()> {
        text.clear();
        text.push('{');
        for (start, column) in &self.0 {
            text.push_str(start);
            column.write_json(row, text)?;
        }
        text.push('}');
        out.extend_from_slice(text.as_bytes());
        Ok(())
    }
}

pub(super) struct Json {
    keys: Object,
    rows: Object,
    scratch: String,
    /// The end of the envelope, which is the same for all records.
    ending: Option<String>,
}

impl Json {
    pub fn new(changes: &RowChanges) -> Result<Self> {
        Ok(Self {
            keys: Object::new(&changes.keys)?,
            rows: Object::new(&changes.rows)?,
            scratch: String::new(),
            ending: None,
        })
    }
}

impl Encoding for Json {
    fn key(&mut self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        self.keys.write(row, &mut self.scratch, out)
    }

    fn value(&mut self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        self.rows.write(row, &mut self.scratch, out)
    }

    fn enveloped(
        &mut self,
        (before, after): Change,
        op: &str,
        envelope: &Envelope,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        for (start, row) in [(r#"{"before":"#, before), (r#","after":"#, after)] {
            out.extend_from_slice(start.as_bytes());
            match row {
                Some(row) => self.value(row, out)?,
                None => out.extend_from_slice(b"null"),
            }
        }
        let ending = self.ending.get_or_insert_with(|| {
            let source = serde_json::json!({"connector": "keelstore", "table": envelope.table, "position": envelope.position.0});
            format!(r#"","source":{source},"ts_ms":{}}}"#, envelope.at.0 / 1000)
        });
        [r#","op":""#, op, ending].iter().for_each(|text| out.extend_from_slice(text.as_bytes()));
        Ok(())
    }
}
