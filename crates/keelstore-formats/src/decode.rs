//! Reads records into batches of checked events.
//!
//! Each record becomes one event or one reject, unless a filter or an option skips it. With
//! `on_error = 'stop'` decoding ends at the first reject, and the sink has then received exactly
//! the events before it.

mod avro;
mod avro_schema;
mod changes;
mod columnar;
mod csv;
mod debezium;
mod emit;
mod fields;
mod folders;
mod ignored;
mod ipc;
mod json;
mod logical;
mod messages;
mod protobuf;
mod reading;
mod rows;
mod schemas;
mod spellings;
mod supplied;
#[cfg(test)]
mod tests;

use arrow::array::{ArrayRef, RecordBatch};
use bytes::Bytes;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, Events, Result, Schema, SqlState, WriteTime};

pub use changes::Changes;
pub(crate) use columnar::declared_type;
pub use fields::op_named;
pub(crate) use folders::fields_in;
pub use ignored::IgnoredFields;
pub use ipc::{IpcReader, declared_bytes};
pub(crate) use json::JsonRecords;
pub use messages::{Header, Message};
pub use protobuf::ProtoFiles;
pub use schemas::{RegisteredSchema, SchemaId, WriterSchemas};

use crate::convert::Local;
use crate::json_lines::is_not_in_lines;
use crate::{Conventions, Format, InputOptions, OnError, Transform, text, unpack_parquet};
use fields::{Columns, Fields, Target};
use supplied::Supplied;

/// The most events in one batch.
const BATCH_EVENTS_MAX: usize = 65_536;
/// Rejects commit with their write, in one transaction, so their number and size need a bound.
const REJECTS_MAX: usize = 1_000_000;

/// A record that cannot be written.
#[derive(Clone, Debug)]
pub struct Reject {
    /// The number of records before it in the input.
    pub index: u64,
    pub error: String,
    pub state: SqlState,
    pub record: String,
    /// Whether a source must stop here whatever `on_error` says, because all later records have the same fault.
    pub is_fatal: bool,
}

#[derive(Debug, Default)]
pub struct Report {
    pub records: u64,
    pub events: u64,
    /// The index of each event's record, if the decoder is [for a source](Decoder::for_source).
    pub origins: Vec<u64>,
    /// The number of batches before the last record that truncates the table, if there is such a
    /// record.
    pub truncated_after: Option<usize>,
    pub rejects: Vec<Reject>,
    /// The fields that a source has ignored.
    pub unknown_fields: IgnoredFields,
    pub changes: Changes,
    pub conventions: Conventions,
    /// Whether decoding stopped at [`Decoder::with_rejects_max`], and so may have left records
    /// unread.
    pub is_cut_short: bool,
    reject_bytes: usize,
}

impl Report {
    fn add_reject(&mut self, reject: Reject) -> Result<()> {
        self.reject_bytes += reject.error.len() + reject.record.len();
        self.rejects.push(reject);
        if self.rejects.len() > REJECTS_MAX || self.reject_bytes > 2 * REQUEST_BYTES_MAX {
            return Err(Error::too_large(format!(
                "one write may skip at most {REJECTS_MAX} records, of 512 MiB in all; \
                 the first fails because {}",
                self.rejects[0].error
            )));
        }
        Ok(())
    }

    /// Adds the report for the next part of the same input.
    pub fn append(&mut self, next: Self) -> Result<()> {
        let before = self.records;
        self.records += next.records;
        self.events += next.events;
        self.conventions.append(next.conventions)?;
        let mut rejects = next.rejects.into_iter();
        rejects.try_for_each(|reject| {
            self.add_reject(Reject { index: before + reject.index, ..reject })
        })
    }
}

/// Cuts an input into at most `count` parts that can be decoded in parallel.
pub fn parts(format: Format, options: &InputOptions, mut input: Bytes, count: usize) -> Vec<Bytes> {
    const PART_BYTES_MIN: usize = 256 << 10;
    let (count, mut parts) = (count.min(input.len() / PART_BYTES_MIN), Vec::new());
    let is_in_lines = format == Format::Ndjson
        && text::is_utf8(&input, options.encoding.as_deref())
        && !is_not_in_lines(input.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&input));
    while is_in_lines && parts.len() + 1 < count {
        let at = input.len() / (count - parts.len());
        let Some(end) = memchr::memmem::find(&input[at..], b"\n{\"") else { break };
        parts.push(input.split_to(at + end + 1));
    }
    parts.push(input);
    parts
}

pub struct Decoder<'a> {
    table: &'a Schema,
    transform: Option<&'a dyn Transform>,
    /// The columns that records are read into: the transform's inputs, or else the table's columns.
    columns: Columns<'a>,
    options: &'a InputOptions,
    now: WriteTime,
    sink: &'a mut dyn FnMut(Events) -> Result<()>,
    fields: Fields<'a>,
    /// The message metadata that the transform reads, as one array per item that covers all
    /// records.
    metadata: Vec<ArrayRef>,
    skipped: u64,
    rejects_max: usize,
    /// The fields that the file's path gives, each with its text.
    folders: Vec<(Target, Option<String>)>,
    supplied: Supplied,
    /// Whether the records come from one of several partitions, which have no order among them.
    has_other_partitions: bool,
    /// The index of the record that is being read.
    record: u64,
    batches: usize,
    report: Report,
}

impl<'a> Decoder<'a> {
    /// `now` is the value of `DEFAULT now()`. `sink` gets each batch as soon as it is checked.
    pub fn new(
        table: &'a Schema,
        options: &'a InputOptions,
        now: WriteTime,
        sink: &'a mut dyn FnMut(Events) -> Result<()>,
    ) -> Self {
        Self::with_transform(table, None, options, now, sink)
    }

    pub fn with_transform(
        table: &'a Schema,
        transform: Option<&'a dyn Transform>,
        options: &'a InputOptions,
        now: WriteTime,
        sink: &'a mut dyn FnMut(Events) -> Result<()>,
    ) -> Self {
        let (all, epochs, key) = match transform.map(Transform::inputs) {
            Some(inputs) => (&inputs.columns[..], &inputs.epochs[..], &inputs.key[..]),
            None => (&table.columns[..], &[][..], table.key_columns()),
        };
        let local =
            Local { decimal: options.decimal, date_order: options.date_order, finds_commas: false };
        Self {
            table,
            transform,
            columns: Columns {
                all,
                epochs,
                epoch: options.epoch,
                local,
                key,
                is_for_source: false,
            },
            options,
            now,
            sink,
            fields: Fields::new(all, options.unknown_fields),
            metadata: Vec::new(),
            skipped: 0,
            rejects_max: usize::MAX,
            folders: Vec::new(),
            supplied: Supplied::default(),
            has_other_partitions: false,
            record: 0,
            batches: 0,
            report: Report::default(),
        }
    }

    /// Skips the first `records` records of the input, valid or not.
    pub fn skipping(self, records: u64) -> Self {
        Self { skipped: records, ..self }
    }

    /// Stops decoding after the batch in which the number of rejects reaches `rejects_max`.
    pub fn with_rejects_max(self, rejects_max: usize) -> Self {
        Self { rejects_max, ..self }
    }

    /// Holds the input to what its earlier parts have shown.
    pub fn continuing(mut self, conventions: Conventions) -> Self {
        self.report.conventions = conventions;
        self
    }

    /// Also reports what only a source needs: origins, ignored fields, and changes to the table.
    pub fn for_source(mut self, conventions: Conventions) -> Self {
        self.columns.is_for_source = true;
        if self.transform.is_none() {
            self.fields.follow_renames(self.table);
        }
        self.continuing(conventions)
    }

    fn count_ignored(&mut self, name: &str) {
        if self.columns.is_for_source && self.record >= self.skipped {
            self.report.unknown_fields.add(name, self.record..self.record + 1);
        }
    }

    /// Decodes a whole input. An error means that the input as a whole is unreadable, whatever
    /// `on_error` says.
    ///
    /// A server must not pass Parquet here, because a damaged file can abort the process. It must
    /// call [`unpack_parquet`] in a separate process instead.
    pub fn decode(mut self, format: Format, input: &Bytes) -> Result<Report> {
        let options = self.options;
        let text = || text::of(input, options.encoding.as_deref());
        match format {
            Format::Ndjson => match text()? {
                text if is_not_in_lines(&text) => self.read_json(&text),
                text => self.read_ndjson(&text),
            },
            Format::Json => self.read_json(&text()?),
            Format::Csv => self.read_csv(&text()?),
            Format::Arrow => self.read_ipc(input),
            Format::Parquet => {
                let mut stream = Vec::new();
                unpack_parquet(input.clone(), &mut stream)?;
                self.read_ipc(&stream.into())
            }
        }?;
        Ok(self.finish())
    }

    pub fn decode_batch(mut self, batch: &RecordBatch) -> Result<Report> {
        self.add_batch(batch)?;
        Ok(self.finish())
    }

    fn finish(mut self) -> Report {
        self.report.is_cut_short = self.report.rejects.len() >= self.rejects_max;
        self.report
    }

    fn has_stopped(&self) -> bool {
        self.options.on_error == OnError::Stop && !self.report.rejects.is_empty()
            || self.report.rejects.last().is_some_and(|reject| reject.is_fatal)
            || self.report.rejects.len() >= self.rejects_max
    }
}
