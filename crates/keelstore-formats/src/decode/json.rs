//! JSON records: one a line, or in an array.

use jiter::{JiterError, Peek};
use keelstore_core::{Error, Result, Value};

use super::Decoder;
use super::fields::Target;
use super::rows::Rows;
use super::spellings::{Cell, Field, Spellings};
use crate::Raw;
use crate::convert::{JsonReader, describe_json_error};
use crate::text::utf8;

/// State carried over from earlier records, to read later ones faster.
#[derive(Default)]
pub(super) struct Earlier<'i> {
    records: usize,
    spellings: Spellings,
    /// A scratch buffer. Only its capacity is reused between records.
    cells: Vec<(usize, Cell<'i>)>,
}

/// Iterates over JSON records. The input is a sequence of single records or arrays of records.
pub(crate) struct JsonRecords<'i> {
    reader: JsonReader<'i>,
    len: usize,
    in_array: bool,
    count: u64,
}

impl<'i> JsonRecords<'i> {
    pub fn new(input: &'i [u8]) -> Result<Self> {
        let text = utf8(input).map_err(Error::invalid)?.trim_ascii_end();
        Ok(Self { reader: JsonReader::new(text), len: text.len(), in_array: false, count: 0 })
    }

    pub fn next_record(&mut self) -> Result<Option<&'i str>> {
        self.count += 1;
        let record = self.step().map_err(describe_json_error);
        record.map_err(|cause| Error::invalid(format!("record {}: {cause}", self.count)))
    }

    fn step(&mut self) -> Result<Option<&'i str>, JiterError> {
        let reader = &mut self.reader;
        loop {
            let peek = if self.in_array {
                reader.jiter.array_step()?
            } else if reader.jiter.current_index() == self.len {
                return Ok(None);
            } else {
                match reader.jiter.peek()? {
                    Peek::Array => reader.jiter.known_array()?,
                    peek => return reader.skip(peek).map(Some),
                }
            };
            self.in_array = peek.is_some();
            if let Some(peek) = peek {
                return reader.skip(peek).map(Some);
            }
        }
    }
}

impl<'s> Decoder<'s> {
    pub(super) fn read_ndjson(&mut self, input: &[u8]) -> Result<()> {
        let (mut rows, mut earlier) = (Rows::new(self), Earlier::default());
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', input).chain([input.len()]) {
            let line = input[start..end].trim_ascii();
            start = end + 1;
            let fill = |this: &mut Self, rows: &mut Rows| this.object(rows, &mut earlier, line);
            if !line.is_empty() && !self.add_record(&mut rows, line, fill)? {
                break;
            }
        }
        self.end_batch(rows)
    }

    pub(super) fn read_json(&mut self, input: &[u8]) -> Result<()> {
        let (mut rows, mut earlier) = (Rows::new(self), Earlier::default());
        let mut records = JsonRecords::new(input)?;
        while let Some(record) = records.next_record()? {
            let record = record.as_bytes();
            if !self.add_record(&mut rows, record, |this, rows| {
                this.object(rows, &mut earlier, record)
            })? {
                break;
            }
        }
        self.end_batch(rows)
    }

    #[inline]
    pub(super) fn object<'i>(
        &mut self,
        rows: &mut Rows,
        earlier: &mut Earlier<'i>,
        record: &'i [u8],
    ) -> Result<(), String> {
        let (text, Earlier { records, spellings, cells }) = (utf8(record)?, earlier);
        *records += 1;
        cells.clear();
        if spellings.read(self.columns.all, text, cells).is_none() {
            // Learn spellings only from the second record on, because a write of one record gains
            // nothing from them.
            return self.parse_object(rows, (*records > 1).then_some(spellings), text);
        }
        for (field, cell) in cells {
            let Field { name, target } = &spellings.fields[*field];
            match (*target, cell) {
                (Target::Ignored, _) => self.count_ignored(name),
                (Target::Column(column), Cell::Integer(value)) => {
                    rows.set_value(column, &Value::Integer(*value))?
                }
                (_, Cell::Other(raw)) => rows.set(*target, raw)?,
                (_, Cell::Integer(value)) => {
                    rows.set(*target, &Raw::Number(value.to_string().into()))?
                }
            }
        }
        Ok(())
    }

    fn parse_object(
        &mut self,
        rows: &mut Rows,
        mut spellings: Option<&mut Spellings>,
        text: &str,
    ) -> Result<(), String> {
        let mut reader = JsonReader::new(text);
        if reader.jiter.peek().map_err(describe_json_error)? != Peek::Object {
            return Err("a record must be a JSON object".to_owned());
        }
        let mut next = reader.jiter.known_object().map_err(describe_json_error)?;
        let (mut name, mut last_field, mut last_end) = (String::new(), None, 0);
        while let Some(field) = next {
            field.clone_into(&mut name);
            let target = self.fields.target(&name)?;
            if target == Target::Ignored {
                self.count_ignored(&name);
            }
            let peek = reader.jiter.peek().map_err(describe_json_error)?;
            if let Some(known) = &mut spellings {
                let lead = &text.as_bytes()[last_end..reader.jiter.current_index()];
                last_field = known.learn(last_field, lead, &name, target);
                spellings.take_if(|_| last_field.is_none());
            }
            let raw = reader.value(peek, target.json_type(self.columns.all));
            rows.set(target, &raw.map_err(describe_json_error)?)?;
            last_end = reader.jiter.current_index();
            next = reader.jiter.next_key().map_err(describe_json_error)?;
        }
        reader.jiter.finish().map_err(describe_json_error)
    }
}
