//! Writes a Protobuf message as JSON. Unlike Protobuf's own mapping, it keeps the fields' names, and writes
//! numbers, bytes and times as our columns read them.

use std::fmt::{self, Display, Write};

use bigdecimal::BigDecimal;
use bigdecimal::num_bigint::BigInt;
use keelstore_core::limits::ROW_BYTES_MAX;
use prost_reflect::{DynamicMessage, Kind, MapKey, ReflectMessage, Value};

use crate::postgres::timestamp_text;

/// Printing a longer number takes quadratic time.
const DECIMAL_BYTES_MAX: usize = 1024;

struct Json(String);

/// Default values take no bytes in a message, so its JSON can be far longer.
impl Write for Json {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > ROW_BYTES_MAX { Err(fmt::Error) } else { Ok(()) }
    }
}

pub fn object(message: &DynamicMessage) -> Result<String, String> {
    let mut json = Json(String::new());
    json.fields(message)
        .map(|()| json.0)
        .map_err(|_| "with its default values, it is past the record limit of 16 MiB".to_owned())
}

impl Json {
    fn text(&mut self, text: &str) -> fmt::Result {
        self.write_str(&serde_json::to_string(text).map_err(|_| fmt::Error)?)
    }

    fn float(&mut self, value: impl Display + Into<f64> + Copy) -> fmt::Result {
        if value.into().is_finite() { write!(self, "{value}") } else { write!(self, "\"{value}\"") }
    }

    fn list<T>(
        &mut self,
        [open, close]: [char; 2],
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> fmt::Result,
    ) -> fmt::Result {
        self.write_char(open)?;
        for (nth, item) in items.into_iter().enumerate() {
            self.write_str(if nth == 0 { "" } else { "," })?;
            write(self, item)?;
        }
        self.write_char(close)
    }

    /// A field that is not set is left out if the message can tell that. Otherwise it has its default.
    fn fields(&mut self, message: &DynamicMessage) -> fmt::Result {
        let ty = message.descriptor();
        let given = ty.fields().filter(|field| {
            !field.supports_presence()
                || message.has_field(field)
                || field.field_descriptor_proto().default_value.is_some()
        });
        self.list(['{', '}'], given, |json, field| {
            write!(json, "\"{}\":", field.name())?;
            json.value(&message.get_field(&field), &field.kind())
        })
    }

    fn value(&mut self, value: &Value, kind: &Kind) -> fmt::Result {
        match value {
            Value::Bool(value) => write!(self, "{value}"),
            Value::I32(value) => write!(self, "{value}"),
            Value::I64(value) => write!(self, "{value}"),
            Value::U32(value) => write!(self, "{value}"),
            Value::U64(value) => write!(self, "{value}"),
            Value::F32(value) => self.float(*value),
            Value::F64(value) => self.float(*value),
            Value::String(text) => self.text(text),
            Value::Bytes(bytes) => write!(self, "\"\\\\x{}\"", hex::encode(bytes)),
            Value::EnumNumber(number) => {
                match kind.as_enum().and_then(|it| it.get_value(*number)) {
                    Some(label) if label.full_name() == "google.protobuf.NULL_VALUE" => {
                        self.write_str("null")
                    }
                    Some(label) => self.text(label.name()),
                    None => write!(self, "{number}"),
                }
            }
            Value::Message(message) => self.message(message),
            Value::List(items) => self.list(['[', ']'], items, |json, item| json.value(item, kind)),
            Value::Map(entries) => {
                let kind = kind.as_message().ok_or(fmt::Error)?.map_entry_value_field().kind();
                let mut entries = Vec::from_iter(entries);
                entries.sort_by_key(|it| it.0);
                self.list(['{', '}'], entries, |json, (key, value)| {
                    let quote = if matches!(key, MapKey::String(_)) { "" } else { "\"" };
                    json.write_str(quote)?;
                    json.value(&key.clone().into(), &kind)?;
                    write!(json, "{quote}:")?;
                    json.value(value, &kind)
                })
            }
        }
    }

    fn message(&mut self, message: &DynamicMessage) -> fmt::Result {
        let ty = message.descriptor();
        let number = |field| {
            message
                .get_field_by_number(field)
                .and_then(|it| it.as_i64().or(it.as_i32().map(i64::from)))
                .unwrap_or(0)
        };
        let wraps = ty.parent_file().name() == "google/protobuf/wrappers.proto";
        match ty.full_name() {
            "google.protobuf.Timestamp" => {
                let time = number(1)
                    .checked_mul(1_000_000)
                    .and_then(timestamp_text)
                    .filter(|_| (0..1_000_000_000).contains(&number(2)));
                match time {
                    Some(time) if number(2) == 0 => write!(self, "\"{time}Z\""),
                    Some(time) => write!(
                        self,
                        "\"{time}.{}Z\"",
                        format!("{:09}", number(2)).trim_end_matches('0')
                    ),
                    None => self.fields(message),
                }
            }
            "google.protobuf.Duration" => {
                let seconds = BigDecimal::new(
                    (i128::from(number(1)) * 1_000_000_000 + i128::from(number(2))).into(),
                    9,
                );
                write!(self, "\"{} seconds\"", seconds.normalized().to_plain_string())
            }
            "google.type.Date" => {
                write!(self, "\"{:04}-{:02}-{:02}\"", number(1), number(2), number(3))
            }
            "google.type.TimeOfDay" => write!(
                self,
                "\"{:02}:{:02}:{:02}.{:09}\"",
                number(1),
                number(2),
                number(3),
                number(4)
            ),
            "confluent.type.Decimal" => match message.get_field_by_number(1).as_deref() {
                Some(Value::Bytes(digits)) if digits.len() <= DECIMAL_BYTES_MAX => {
                    write!(
                        self,
                        "{}",
                        BigDecimal::new(BigInt::from_signed_bytes_be(digits), number(3))
                    )
                }
                _ => self.fields(message),
            },
            "google.protobuf.Value" => match message.fields().next() {
                Some((field, value)) => self.value(value, &field.kind()),
                None => self.write_str("null"),
            },
            name if wraps
                || ["google.protobuf.Struct", "google.protobuf.ListValue"].contains(&name) =>
            {
                let field = ty.get_field(1).ok_or(fmt::Error)?;
                self.value(&message.get_field(&field), &field.kind())
            }
            _ => self.fields(message),
        }
    }
}
