//! Cuts an input of any size into requests, each a whole number of records.

mod split;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, Write};

use arrow::array::RecordBatchReader;
use arrow::ipc::reader::{FileReader, StreamReader};
use arrow::ipc::writer::StreamWriter;
use keelstore_core::limits::ROW_BYTES_MAX;
use keelstore_core::{Error, Result};
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::csv::Layout;
use crate::detect::{open, peek};
use crate::guard::guarded;
use crate::json_lines::is_not_in_lines;
use crate::parquet::{BATCH_ROWS, open_parquet};
use crate::plain_size::Allowance;
use crate::{Format, InputOptions};

/// What is known of a file before it is opened.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cutting {
    /// The file's format. If `None`, it is detected from the file's name and first bytes.
    pub format: Option<Format>,
    pub options: InputOptions,
    /// The table's column names, which are used to find a CSV header.
    pub columns: Vec<String>,
}

/// The body of one request. Its text is UTF-8, whatever the file's was.
#[derive(Clone)]
pub struct Piece {
    pub format: Format,
    pub bytes: Vec<u8>,
}

type Sink<'a> = &'a mut dyn FnMut(Piece) -> Result<()>;

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::invalid(error.to_string())
}

/// Cuts the input into pieces of about `piece_bytes`, and passes each to `sink`. Formats that are
/// read from their end are first copied to the empty file that `scratch` opens.
pub fn cut(
    name: &str,
    input: impl Read,
    cutting: &Cutting,
    piece_bytes: usize,
    scratch: impl FnOnce() -> io::Result<File>,
    sink: Sink,
) -> Result<()> {
    let (format, input) = open(name, input, cutting.format, cutting.options.encoding.as_deref())?;
    let (head, mut input) = peek(input)?;
    let mut start = Vec::new();
    fill(&mut input, &mut start, piece_bytes)?;
    let is_arrow_file = start.starts_with(b"ARROW1");
    // A small Parquet file can still be large after decompression.
    if start.len() < piece_bytes && format != Format::Parquet && format != Format::Arrow {
        return sink(Piece { format, bytes: start });
    }
    let input = Cursor::new(start).chain(input);
    match format {
        Format::Ndjson if !is_not_in_lines(&head) => cut_lines(None, input, piece_bytes, sink),
        Format::Csv => {
            let names = cutting.columns.iter().map(String::as_str);
            cut_lines(Some(Layout::find(&head, &cutting.options, names)), input, piece_bytes, sink)
        }
        Format::Json | Format::Ndjson => cut_json(BufReader::new(input), piece_bytes, sink),
        Format::Arrow if !is_arrow_file => {
            let reader = guarded("Arrow", || StreamReader::try_new_buffered(input, None))?;
            cut_batches("Arrow", reader, piece_bytes, sink)
        }
        Format::Arrow | Format::Parquet => {
            let file = copy(input, scratch)?;
            if is_arrow_file {
                let reader = guarded("Arrow", || FileReader::try_new_buffered(file, None))?;
                return cut_batches("Arrow", reader, piece_bytes, sink);
            }
            let open = || open_parquet(file)?.with_batch_size(BATCH_ROWS).build();
            cut_batches("Parquet", guarded("Parquet", open)?, piece_bytes, sink)
        }
    }
}

/// Copies the input to a scratch file. A disk failure is reported as `Unavailable`, because it is
/// not the input's fault.
fn copy(input: impl Read, scratch: impl FnOnce() -> io::Result<File>) -> Result<File> {
    let failed = |error| Error::unavailable(format!("cannot write a temporary file: {error}"));
    let (mut input, mut file) =
        (BufReader::with_capacity(1 << 20, input), scratch().map_err(failed)?);
    while let bytes @ [_, ..] = input.fill_buf().map_err(unreadable)? {
        let len = file.write_all(bytes).map(|()| bytes.len()).map_err(failed)?;
        input.consume(len);
    }
    file.rewind().map(|()| file).map_err(failed)
}

/// Reads until `buffer` has `len` bytes or the input ends.
fn fill(input: impl Read, buffer: &mut Vec<u8>, len: usize) -> Result<()> {
    input.take(len.saturating_sub(buffer.len()) as u64).read_to_end(buffer).map_err(unreadable)?;
    Ok(())
}

/// Cuts NDJSON or CSV at record boundaries. Each piece of CSV repeats the start of the file, up to
/// and including the header.
fn cut_lines(
    csv: Option<Layout>,
    mut input: impl Read,
    piece_bytes: usize,
    sink: Sink,
) -> Result<()> {
    let format = if csv.is_some() { Format::Csv } else { Format::Ndjson };
    let (mut bytes, mut wanted) = (Vec::new(), piece_bytes);
    loop {
        fill(&mut input, &mut bytes, wanted)?;
        if bytes.len() < wanted {
            return sink(Piece { format, bytes });
        }
        let (mut header_end, mut end) = (0, 0);
        if let Some(layout) = csv {
            let mut records = layout.records(&bytes);
            header_end = records.offset();
            // A record that reaches the end of the buffer may go on in the input.
            while records.next_record().is_some() && records.offset() < bytes.len() {
                end = records.offset();
            }
        } else {
            end = memchr::memrchr2(b'\n', b'\r', &bytes).map_or(0, |at| at + 1);
        }
        if end == 0 && (bytes.len() - header_end).max(header_end) <= ROW_BYTES_MAX + 2 {
            wanted *= 2;
            continue;
        } else if end == 0 {
            return Err(Error::too_large(
                "a record is past the limit of 16 MiB, or a quote is open",
            ));
        }
        let next = [&bytes[..header_end], &bytes[end..]].concat();
        bytes.truncate(end);
        wanted = piece_bytes;
        sink(Piece { format, bytes: std::mem::replace(&mut bytes, next) })?;
    }
}

/// Collects JSON records into pieces.
struct JsonPieces<'a> {
    bytes: Vec<u8>,
    piece_bytes: usize,
    sink: Sink<'a>,
    /// The sink's own error, which cannot pass through the parser.
    failure: Option<Error>,
}

impl JsonPieces<'_> {
    fn add<E: de::Error>(&mut self, record: &RawValue) -> Result<(), E> {
        self.bytes.push(if self.bytes.is_empty() { b'[' } else { b',' });
        self.bytes.extend(record.get().as_bytes());
        if self.bytes.len() >= self.piece_bytes {
            self.failure = self.send().err();
        }
        self.failure.as_ref().map_or(Ok(()), |error| Err(E::custom(error)))
    }

    fn send(&mut self) -> Result<()> {
        let mut bytes = std::mem::take(&mut self.bytes);
        if bytes.is_empty() {
            return Ok(());
        }
        bytes.push(b']');
        (self.sink)(Piece { format: Format::Json, bytes })
    }
}

impl<'de> Visitor<'de> for &mut JsonPieces<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array of records")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut records: A) -> Result<(), A::Error> {
        while let Some(record) = records.next_element::<Box<RawValue>>()? {
            self.add(&record)?;
        }
        Ok(())
    }
}

fn cut_json(mut input: impl BufRead, piece_bytes: usize, sink: Sink) -> Result<()> {
    let is_array = input.fill_buf().map_err(unreadable)?.trim_ascii_start().starts_with(b"[");
    let mut pieces = JsonPieces { bytes: Vec::new(), piece_bytes, sink, failure: None };
    let mut parser = serde_json::Deserializer::from_reader(input);
    let mut parsed = Ok(());
    while parsed.is_ok() && parser.end().is_err() {
        parsed = match is_array {
            true => parser.deserialize_seq(&mut pieces),
            false => {
                Box::<RawValue>::deserialize(&mut parser).and_then(|record| pieces.add(&record))
            }
        };
    }
    let malformed = |error| unreadable(error).at("malformed JSON");
    parsed.map_err(|error| pieces.failure.take().unwrap_or_else(|| malformed(error)))?;
    pieces.send()
}

fn cut_batches(
    name: &str,
    mut batches: impl RecordBatchReader,
    piece_bytes: usize,
    sink: Sink,
) -> Result<()> {
    let (mut open, mut plain_bytes) = (None::<StreamWriter<Vec<u8>>>, 0);
    while let Some(batch) = guarded(name, || batches.next().transpose())? {
        let row_bytes = batch.get_array_memory_size() / batch.num_rows().max(1);
        let (mut start, mut step) = (0, (piece_bytes / 8 / row_bytes.max(1)).max(1));
        while start < batch.num_rows() {
            // The server counts a dictionary's values as often as they are used.
            let (slice, most) =
                (batch.slice(start, step.min(batch.num_rows() - start)), piece_bytes as u64 / 8);
            let mut allowance = Allowance(most);
            let fits = allowance.spend_rows(&slice).is_some();
            if !fits && slice.num_rows() > 1 {
                step = slice.num_rows() / 2;
                continue;
            }
            let is_full = |writer: &mut StreamWriter<Vec<u8>>| {
                writer.get_ref().len().max(plain_bytes) >= piece_bytes
            };
            if let Some(full) = open.take_if(is_full) {
                sink(Piece { format: Format::Arrow, bytes: full.into_inner()? })?;
                plain_bytes = 0;
            }
            let writer = match &mut open {
                Some(writer) => writer,
                None => open.insert(StreamWriter::try_new(Vec::new(), batch.schema_ref())?),
            };
            writer.write(&slice)?;
            plain_bytes += if fits { most - allowance.0 } else { most } as usize;
            start += slice.num_rows();
        }
    }
    // A file with no rows still has a schema.
    let last = open.map_or_else(|| StreamWriter::try_new(Vec::new(), &batches.schema()), Ok)?;
    let bytes = last.into_inner()?;
    sink(Piece { format: Format::Arrow, bytes })
}
