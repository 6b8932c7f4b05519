//! A stream's records, in JSON or Avro, bare or in Debezium's envelope.

use std::borrow::Cow;

use arrow::array::ArrayRef;
use keelstore_core::{ColumnBuilder, MICROS_RANGE, Micros, Result, Value};

use super::avro::{self, AvroSchemas, Records, SchemaId};
use super::debezium::Wrappers;
use super::fields::Target;
use super::json::Earlier;
use super::reading::Reading;
use super::rows::{Rows, as_text};
use super::supplied::{Supplied, lost_field};
use super::{Decoder, Report};
use crate::convert::JsonReader;
use crate::text::utf8;
use crate::{KeyFormat, MessageOptions, Metadata, Raw, Transform};

/// One message of a stream. A message with a key and no value is a delete.
#[derive(Clone, Copy, Default)]
pub struct Message<'i> {
    pub key: Option<&'i [u8]>,
    pub value: Option<&'i [u8]>,
    pub partition: i32,
    pub offset: i64,
    pub timestamp: Option<Micros>,
}

impl MessageOptions {
    /// The schemas that reading this message needs.
    pub fn schema_ids(
        self,
        message: Message,
        transform: Option<&dyn Transform>,
    ) -> impl Iterator<Item = SchemaId> + use<> {
        let reads_key = message.value.is_none() && !self.ignores_deletes
            || transform.is_some_and(|it| it.inputs().metadata.contains(&Metadata::Key));
        let key = message.key.filter(|_| reads_key && self.key_format() == KeyFormat::Avro);
        let value = message.value.filter(|_| self.is_avro);
        [key.and_then(|key| SchemaId::of(key, true)), value.and_then(|it| SchemaId::of(it, false))]
            .into_iter()
            .flatten()
    }
}

impl Decoder<'_> {
    pub fn decode_messages(
        mut self,
        messages: &[Message],
        partitions: usize,
        options: MessageOptions,
        schemas: &AvroSchemas,
    ) -> Result<Report> {
        self.partitions = partitions;
        if options.is_debezium {
            self.supplied = Supplied::new(self.columns.all, &self.report.conventions.supplied);
        }
        let has_avro_keys = options.key_format() == KeyFormat::Avro;
        let wanted = self.transform.map_or(&[][..], |transform| &transform.inputs().metadata);
        let reads_avro_keys = has_avro_keys && wanted.contains(&Metadata::Key);
        let keys = reads_avro_keys.then(|| avro_keys(messages, schemas));
        let keys = keys.as_deref();
        self.metadata = wanted.iter().map(|&wanted| metadata(wanted, messages, keys)).collect();

        let mut rows = Rows::new(&self);
        let (mut earlier, mut wrappers) =
            (Earlier::default(), [Wrappers::default(), Wrappers::default()]);
        let mut rest = messages;
        'all: while !rest.is_empty() {
            let (first, some, as_avro);
            first = messages.len() - rest.len();
            // Whether the message's payload is Avro. The payload is the value, or else the key.
            let payload = |message: &Message<'_>| match message.value {
                Some(_) => options.is_avro,
                None => has_avro_keys,
            };
            let payloads = rest
                .iter()
                .map(|m| Some((m.value.or(m.key).filter(|_| payload(m))?, m.value.is_none())));
            as_avro = options.needs_registry().then(|| Records::decode(schemas, payloads));
            (some, rest) = rest.split_at(as_avro.as_ref().map_or(rest.len(), Records::len));
            let mut avro = as_avro.as_ref().map(avro::Reader::new);
            for (nth, message) in some.iter().enumerate() {
                let mut read = |this: &mut Self, rows: &mut Rows| {
                    if let Some(Err(cause)) = keys.map(|keys| &keys[first + nth])
                        && (message.value.is_some() || !options.ignores_deletes)
                    {
                        return Err(format!("its key: {cause}; key_format says how keys are read"));
                    }
                    let avro = avro.as_mut().filter(|_| payload(message));
                    match (message.value, message.key, avro) {
                        (Some(_), _, Some(avro)) => avro.value(this, rows, nth, options),
                        (Some(value), ..) if options.is_debezium => {
                            this.debezium_value(rows, &mut wrappers[0], utf8(value)?, options)
                        }
                        (Some(value), ..) => this.object(rows, &mut earlier, value),
                        (None, ..) if options.ignores_deletes => {
                            rows.pass_over();
                            Ok(())
                        }
                        // Debezium sends this empty tombstone after deleting a row that has no
                        // primary key.
                        (None, None, _) if options.is_debezium => {
                            rows.pass_over();
                            Ok(())
                        }
                        (None, None, _) => {
                            Err("the record has neither a key nor a value".to_owned())
                        }
                        (None, Some(key), avro) => {
                            this.check_takes_deletes()?;
                            match avro {
                                Some(avro) => avro.key(this, rows, nth, options)?,
                                None => this.key(rows, &mut wrappers[1], utf8(key)?, options)?,
                            }
                            // If the key is incomplete, skip the tombstone: Debezium has already
                            // sent the delete, with the whole old row.
                            match options.is_debezium && !rows.has_key() {
                                true => rows.pass_over(),
                                false => rows.set_bare_delete(),
                            }
                            Ok(())
                        }
                    }
                };
                let fill = |this: &mut Self, rows: &mut Rows| {
                    if !options.is_debezium {
                        return read(this, rows);
                    }
                    this.supplied.start_row();
                    read(this, rows)?;
                    let Some(lost) = this.supplied.end_row(message.partition) else {
                        return Ok(());
                    };
                    rows.set_fatal();
                    Err(lost_field(&this.columns.all[lost].name, this.transform.is_some()))
                };
                if !self.add_record(
                    &mut rows,
                    message.value.or(message.key).unwrap_or_default(),
                    fill,
                )? {
                    break 'all;
                }
            }
        }
        self.end_batch(rows)?;
        self.report.conventions.supplied = self.supplied.names(self.columns.all);
        Ok(self.finish())
    }

    pub(super) fn check_takes_deletes(&self) -> Result<(), String> {
        if self.table.is_keyed() {
            return Ok(());
        }
        let advice = "the option deletes = 'ignore' skips them";
        Err(format!("a table without a PRIMARY KEY takes no deletes; {advice}"))
    }

    /// Returns the table's only key column, for a message key that is a single value.
    pub(super) fn only_key_column(&self) -> Result<usize, String> {
        match self.columns.key {
            &[column] => Ok(column),
            _ => Err("a delete's key must be a record with the key's columns".to_owned()),
        }
    }

    fn key(
        &mut self,
        rows: &mut Rows,
        wrappers: &mut Wrappers,
        key: &str,
        options: MessageOptions,
    ) -> Result<(), String> {
        // There may be no key columns to fill, because a transform can compute the table's key from
        // the message's key.
        if self.columns.key.is_empty() {
            return Ok(());
        }
        if options.key_format() == KeyFormat::Text {
            return rows.set(Target::Column(self.only_key_column()?), &Raw::Text(key.into()));
        }
        if key.trim_ascii_start().starts_with('{') && options.is_debezium {
            let (logicals, key) = wrappers.unwrap(key)?;
            return self.debezium_row(rows, logicals, key, Reading::key(options));
        } else if key.trim_ascii_start().starts_with('{') {
            return self.object(rows, &mut Earlier::default(), key.as_bytes());
        }
        let (column, mut reader) = (self.only_key_column()?, JsonReader::new(key));
        let raw = (reader.jiter.peek())
            .and_then(|peek| reader.value(peek, &self.columns.all[column].ty))
            .and_then(|raw| reader.jiter.finish().map(|()| raw))
            .map_err(|_| "the delete's key is not JSON; key_format = 'text' reads plain keys")?;
        rows.set(Target::Column(column), &raw)
    }
}

type KeyText = Result<Option<String>, String>;

fn avro_keys(messages: &[Message], schemas: &AvroSchemas) -> Vec<KeyText> {
    let mut texts = Vec::new();
    while let rest @ [_, ..] = &messages[texts.len()..] {
        let keys = Records::decode(schemas, rest.iter().map(|message| Some((message.key?, true))));
        texts.extend(
            (0..keys.len()).map(|nth| rest[nth].key.map_or(Ok(None), |_| keys.as_text(nth))),
        );
    }
    texts
}

fn metadata(wanted: Metadata, messages: &[Message], avro_keys: Option<&[KeyText]>) -> ArrayRef {
    let value = |(nth, message): (usize, &Message)| match wanted {
        Metadata::Key => {
            let text = match avro_keys {
                Some(keys) => keys[nth].clone().ok().flatten(),
                None => message.key.map(as_text),
            };
            text.map(|text| Value::Text(Cow::Owned(text)))
        }
        Metadata::Timestamp => message
            .timestamp
            .filter(|time| MICROS_RANGE.contains(&time.0))
            .map(|time| Value::Integer(time.0)),
        Metadata::Partition => Some(Value::Integer(message.partition.into())),
        Metadata::Offset => Some(Value::Integer(message.offset)),
    };
    let (_, ty, _) =
        Metadata::ALL.into_iter().find(|(.., which)| *which == wanted).expect("it is listed");
    ColumnBuilder::collect(
        &ty,
        messages.iter().enumerate().map(value).map(|value| value.unwrap_or(Value::Null)),
    )
}
