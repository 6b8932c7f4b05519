//! JSON records: one a line, in an array, or as a stream's messages.

use jiter::{JiterError, Peek};
use keelstore_core::{ColumnType, Error, Op, Result};

use super::fields::Target;
use super::rows::{Rows, utf8};
use super::{Decoder, Report};
use crate::convert::{JsonReader, describe_json_error};
use crate::{KeyFormat, Raw};

/// A stream's record. One with a key and no value is a delete.
#[derive(Clone, Copy)]
pub struct Message<'i> {
    pub key: Option<&'i [u8]>,
    pub value: Option<&'i [u8]>,
}

/// The last record's fields. Records mostly repeat them in order, which saves the look-up.
type LastFields = Vec<(String, Target)>;

impl<'s> Decoder<'s> {
    pub(super) fn read_ndjson(&mut self, input: &[u8]) -> Result<()> {
        let (mut rows, mut last) = (Rows::new(self.schema, self.options.epoch), LastFields::new());
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', input).chain([input.len()]) {
            let line = input[start..end].trim_ascii();
            start = end + 1;
            let fill = |this: &mut Self, rows: &mut Rows| this.object(rows, &mut last, line);
            if !line.is_empty() && !self.add_record(&mut rows, line, fill)? {
                break;
            }
        }
        self.end_batch(rows)
    }

    /// Reads an array of objects, one object, or several of either in a row.
    pub(super) fn read_json(&mut self, input: &[u8]) -> Result<()> {
        let text = utf8(input).map_err(Error::invalid)?.trim_ascii_end();
        let (mut rows, mut last) = (Rows::new(self.schema, self.options.epoch), LastFields::new());
        let mut reader = JsonReader::new(text);
        let (mut in_array, mut count) = (false, 0_u64);
        let mut next_record = || -> Result<Option<&str>, JiterError> {
            loop {
                let peek = if in_array {
                    reader.jiter.array_step()?
                } else if reader.jiter.current_index() == text.len() {
                    return Ok(None);
                } else {
                    match reader.jiter.peek()? {
                        Peek::Array => reader.jiter.known_array()?,
                        peek => return reader.skip(peek).map(Some),
                    }
                };
                in_array = peek.is_some();
                if let Some(peek) = peek {
                    return reader.skip(peek).map(Some);
                }
            }
        };
        loop {
            count += 1;
            let unreadable =
                |e| Error::invalid(format!("record {count}: {}", describe_json_error(e)));
            let Some(record) = next_record().map_err(unreadable)? else { break };
            let record = record.as_bytes();
            if !self
                .add_record(&mut rows, record, |this, rows| this.object(rows, &mut last, record))?
            {
                break;
            }
        }
        self.end_batch(rows)
    }

    pub fn decode_messages<'i>(
        mut self,
        messages: impl Iterator<Item = Message<'i>>,
        key_format: KeyFormat,
    ) -> Result<Report> {
        let (mut rows, mut last) = (Rows::new(self.schema, self.options.epoch), LastFields::new());
        for message in messages {
            let fill = |this: &mut Self, rows: &mut Rows| match (message.value, message.key) {
                (Some(value), _) => this.object(rows, &mut last, value),
                (None, Some(key)) => this.tombstone(rows, key, key_format),
                (None, None) => Err("the record has neither a key nor a value".to_owned()),
            };
            let record = message.value.or(message.key).unwrap_or_default();
            if !self.add_record(&mut rows, record, fill)? {
                break;
            }
        }
        self.end_batch(rows)?;
        Ok(self.finish())
    }

    fn tombstone(&mut self, rows: &mut Rows, key: &[u8], format: KeyFormat) -> Result<(), String> {
        match (self.schema.key_columns(), format) {
            ([], _) => {
                let advice = "the option deletes = 'ignore' passes over them";
                return Err(format!("a table without a PRIMARY KEY takes no deletes; {advice}"));
            }
            (_, KeyFormat::Json) if key.trim_ascii_start().starts_with(b"{") => {
                self.object(rows, &mut LastFields::new(), key)?;
            }
            (&[column], KeyFormat::Text) => {
                rows.set(Target::Column(column), &Raw::Text(utf8(key)?.into()))?;
            }
            (&[column], KeyFormat::Json) => {
                let mut reader = JsonReader::new(utf8(key)?);
                let raw = (reader.jiter.peek())
                    .and_then(|peek| reader.value(peek, &self.schema.columns[column].ty))
                    .and_then(|raw| reader.jiter.finish().map(|()| raw))
                    .map_err(
                        |_| "the delete's key is not JSON; key_format = 'text' reads plain keys",
                    )?;
                rows.set(Target::Column(column), &raw)?;
            }
            _ => {
                return Err(
                    "a delete's key must be a JSON object with the key's columns".to_owned()
                );
            }
        }
        rows.set_op(Op::Delete);
        Ok(())
    }

    fn object(
        &mut self,
        rows: &mut Rows,
        last: &mut LastFields,
        record: &[u8],
    ) -> Result<(), String> {
        let mut reader = JsonReader::new(utf8(record)?);
        if reader.jiter.peek().map_err(describe_json_error)? != Peek::Object {
            return Err("a record must be a JSON object".to_owned());
        }
        let mut name = reader.jiter.known_object().map_err(describe_json_error)?;
        let mut nth = 0;
        while let Some(field) = name {
            if last.get(nth).is_none_or(|(known, _)| known != field) {
                let target = self.fields.target(field)?;
                if nth == last.len() {
                    last.push((String::new(), target));
                }
                field.clone_into(&mut last[nth].0);
                last[nth].1 = target;
            }
            let target = last[nth].1;
            let ty = match target {
                Target::Column(column) => &self.schema.columns[column].ty,
                Target::Op => &ColumnType::Text,
                Target::Ignored => {
                    self.fields.count_ignored(field);
                    &ColumnType::Json
                }
            };
            let raw = reader.jiter.peek().and_then(|peek| reader.value(peek, ty));
            rows.set(target, &raw.map_err(describe_json_error)?)?;
            name = reader.jiter.next_key().map_err(describe_json_error)?;
            nth += 1;
        }
        reader.jiter.finish().map_err(describe_json_error)
    }
}
