//! A stream's records, in JSON, Avro or Protobuf, bare or in Debezium's envelope.

use std::borrow::Cow;

use arrow::array::ArrayRef;
use keelstore_core::{ColumnBuilder, MICROS_RANGE, Micros, Result, Value};

use super::avro::{self, Records};
use super::debezium::Wrappers;
use super::fields::Target;
use super::json::Earlier;
use super::reading::Reading;
use super::rows::{Rows, as_text};
use super::schemas::{SchemaId, WriterSchemas};
use super::supplied::{Supplied, lost_field};
use super::{Decoder, Report};
use crate::MessageFormat;
use crate::convert::JsonReader;
use crate::text::utf8;
use crate::{KeyFormat, MessageOptions, Metadata, Raw, Transform};

/// Bounds the JSON of the Protobuf messages that are read at a time.
const JSON_BYTES_MAX: usize = 32 << 20;

/// A header's name and value.
pub type Header<'i> = (&'i [u8], Option<&'i [u8]>);

/// One message of a stream. A message with a key and no value is a delete.
#[derive(Clone, Copy, Default)]
pub struct Message<'i> {
    pub key: Option<&'i [u8]>,
    pub value: Option<&'i [u8]>,
    pub partition: i32,
    pub offset: i64,
    pub timestamp: Option<Micros>,
    pub topic: &'i str,
    pub headers: &'i [Header<'i>],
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
        let key = message.key.filter(|_| reads_key && self.keys_need_schemas());
        let value = message.value.filter(|_| self.format != MessageFormat::Json);
        [key.and_then(|key| SchemaId::of(key, true)), value.and_then(|it| SchemaId::of(it, false))]
            .into_iter()
            .flatten()
    }
}

impl Decoder<'_> {
    /// `has_other_partitions` says that the stream has, or may get, more than one partition.
    pub fn decode_messages(
        mut self,
        messages: &[Message],
        has_other_partitions: bool,
        options: MessageOptions,
        schemas: &WriterSchemas,
    ) -> Result<Report> {
        self.has_other_partitions = has_other_partitions;
        if options.is_debezium {
            self.supplied = Supplied::new(self.columns.all, &self.report.conventions.supplied);
        }
        let wanted = self.transform.map_or(&[][..], |transform| &transform.inputs().metadata);
        let keys = (options.keys_need_schemas() && wanted.contains(&Metadata::Key))
            .then(|| key_texts(messages, options, schemas));
        let keys = keys.as_deref();
        self.metadata = wanted.iter().map(|&wanted| metadata(wanted, messages, keys)).collect();
        let mut done = 0;
        while done < messages.len() && !self.has_stopped() {
            let (rest, keys) = (&messages[done..], keys.map(|keys| &keys[done..]));
            let as_json = protobuf_as_json(rest, options, schemas);
            let some = &rest[..as_json.as_ref().map_or(rest.len(), Vec::len)];
            self.read_messages(
                some,
                keys,
                as_json.as_deref().unwrap_or_default(),
                options,
                schemas,
            )?;
            done += some.len();
        }
        self.report.conventions.supplied = self.supplied.names(self.columns.all);
        Ok(self.finish())
    }

    /// Each message has its place in `keys`, and in `as_json` unless that is empty.
    fn read_messages(
        &mut self,
        messages: &[Message],
        keys: Option<&[Converted]>,
        as_json: &[Converted],
        options: MessageOptions,
        schemas: &WriterSchemas,
    ) -> Result<()> {
        let (has_avro_values, has_avro_keys) =
            (options.format == MessageFormat::Avro, options.key_format() == KeyFormat::Avro);
        let mut rows = Rows::new(self);
        let (mut earlier, mut wrappers) =
            (Earlier::default(), [Wrappers::default(), Wrappers::default()]);
        let mut rest = messages;
        'all: while !rest.is_empty() {
            let (first, some, as_avro);
            first = messages.len() - rest.len();
            // Whether the message's payload is Avro. The payload is the value, or else the key.
            let payload = |message: &Message<'_>| match message.value {
                Some(_) => has_avro_values,
                None => has_avro_keys,
            };
            let payloads = rest
                .iter()
                .map(|m| Some((m.value.or(m.key).filter(|_| payload(m))?, m.value.is_none())));
            as_avro =
                (has_avro_values || has_avro_keys).then(|| Records::decode(schemas, payloads));
            (some, rest) = rest.split_at(as_avro.as_ref().map_or(rest.len(), Records::len));
            let mut avro = as_avro.as_ref().map(avro::Reader::new);
            for (nth, message) in some.iter().enumerate() {
                let json = as_json.get(first + nth).unwrap_or(&Ok(None));
                let message = &match (json, message.value) {
                    (Ok(Some(json)), Some(_)) => {
                        Message { value: Some(json.as_bytes()), ..*message }
                    }
                    (Ok(Some(json)), None) => Message { key: Some(json.as_bytes()), ..*message },
                    _ => *message,
                };
                let mut read = |this: &mut Self, rows: &mut Rows| {
                    json.as_ref()?;
                    if let Some(Err(cause)) = keys.map(|keys| &keys[first + nth])
                        && (message.value.is_some() || !options.ignores_deletes)
                    {
                        return Err(unreadable_key(cause));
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
        self.end_batch(rows)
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

/// The text of a key or a value, if it has one, or why it cannot be read.
type Converted = Result<Option<String>, String>;

/// Converts the Protobuf payloads of a prefix of the messages. Returns `None` if the options allow no Protobuf.
fn protobuf_as_json(
    messages: &[Message],
    options: MessageOptions,
    schemas: &WriterSchemas,
) -> Option<Vec<Converted>> {
    let in_values = options.format == MessageFormat::Protobuf;
    let in_keys = options.key_format() == KeyFormat::Protobuf && !options.ignores_deletes;
    let mut bytes = 0;
    let convert = |message: &Message| {
        (bytes < JSON_BYTES_MAX).then_some(())?;
        let json = match (message.value, message.key) {
            (Some(value), _) if in_values => schemas.protobuf_as_json(value, false).map(Some),
            (None, Some(key)) if in_keys => {
                schemas.protobuf_as_json(key, true).map(Some).map_err(unreadable_key)
            }
            _ => Ok(None),
        };
        bytes += json.iter().flatten().map(String::len).sum::<usize>();
        Some(json)
    };
    (in_values || in_keys).then(|| messages.iter().map_while(convert).collect())
}

fn unreadable_key(cause: impl std::fmt::Display) -> String {
    format!("its key: {cause}; key_format says how keys are read")
}

fn key_texts(
    messages: &[Message],
    options: MessageOptions,
    schemas: &WriterSchemas,
) -> Vec<Converted> {
    if options.key_format() == KeyFormat::Protobuf {
        return messages
            .iter()
            .map(|it| it.key.map(|key| schemas.protobuf_as_json(key, true)).transpose())
            .collect();
    }
    let mut texts = Vec::new();
    while let rest @ [_, ..] = &messages[texts.len()..] {
        let keys = Records::decode(schemas, rest.iter().map(|message| Some((message.key?, true))));
        texts.extend(
            (0..keys.len()).map(|nth| rest[nth].key.map_or(Ok(None), |_| keys.as_text(nth))),
        );
    }
    texts
}

/// Of several headers with one name, the last counts. Bytes that are not text are written in hexadecimal.
fn headers_as_json(headers: &[Header]) -> Option<Value<'static>> {
    let text = |bytes: &[u8]| match str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => text.to_owned(),
        _ => format!("\\x{}", hex::encode(bytes)),
    };
    let object = serde_json::Value::from_iter(
        headers.iter().map(|(name, value)| (text(name), value.map(text))),
    );
    crate::convert(
        &Raw::Json(object.to_string().into()),
        &keelstore_core::ColumnType::Jsonb,
        Default::default(),
    )
    .ok()
    .map(Value::into_owned)
}

fn metadata(wanted: Metadata, messages: &[Message], keys: Option<&[Converted]>) -> ArrayRef {
    let value = |(nth, message): (usize, &Message)| match wanted {
        Metadata::Key => {
            let text = match keys {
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
        Metadata::Topic => Some(Value::Text(message.topic.to_owned().into())),
        Metadata::Headers => headers_as_json(message.headers),
    };
    let (_, ty, _) =
        Metadata::ALL.into_iter().find(|(.., which)| *which == wanted).expect("it is listed");
    ColumnBuilder::collect(
        &ty,
        messages.iter().enumerate().map(value).map(|value| value.unwrap_or(Value::Null)),
    )
}
