//! Kafka Connect's and Debezium's logical types: what a number or a string stands for.

use std::collections::HashMap;

use keelstore_core::ColumnType;
use serde_json::Value as Json;

use crate::Epoch;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Logical {
    /// There is no schema.
    Unknown,
    /// The value has no logical type, and is read as it is.
    Plain,
    /// Bytes, which JSON carries as base64.
    Bytes,
    /// A decimal, whose unscaled digits are carried as bytes.
    Decimal {
        scale: i32,
    },
    Days,
    Timestamp(Epoch),
    TimeOfDay(Epoch),
    /// An interval, as an approximate number of microseconds.
    Duration,
    /// Text that a column of this type reads as it is.
    Typed(ColumnType),
    /// An Avro record or map that holds a decimal which the Avro library cannot read.
    Unreadable,
    Array(Box<Logical>),
}

impl Logical {
    pub fn named(name: &str) -> Option<Self> {
        let name = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."]
            .iter()
            .find_map(|start| name.strip_prefix(start));
        Some(match name? {
            "Date" => Self::Days,
            "Timestamp" => Self::Timestamp(Epoch::Millis),
            "MicroTimestamp" => Self::Timestamp(Epoch::Micros),
            "NanoTimestamp" => Self::Timestamp(Epoch::Nanos),
            "Time" => Self::TimeOfDay(Epoch::Millis),
            "MicroTime" => Self::TimeOfDay(Epoch::Micros),
            "NanoTime" => Self::TimeOfDay(Epoch::Nanos),
            "MicroDuration" | "NanoDuration" => Self::Duration,
            "ZonedTimestamp" => Self::Typed(ColumnType::TimestampTz),
            "Uuid" => Self::Typed(ColumnType::Uuid),
            "Json" => Self::Typed(ColumnType::Json),
            _ => return None,
        })
    }

    /// Returns the logical type of each field in a Kafka Connect schema: the row's fields for an
    /// envelope, or the key's fields for a key.
    pub fn of_connect_fields(schema: &Json) -> HashMap<String, Self> {
        fn fields(schema: &Json) -> impl Iterator<Item = (&str, &Json)> {
            let all = schema["fields"].as_array().into_iter().flatten();
            all.filter_map(|field| Some((field["field"].as_str()?, field)))
        }
        let after =
            fields(schema).find(|(name, field)| *name == "after" && field["type"] == "struct");
        let row = after.map_or(schema, |(_, after)| after);
        fields(row).map(|(name, field)| (name.to_owned(), Self::of_connect(field))).collect()
    }

    fn of_connect(schema: &Json) -> Self {
        let scale = schema["parameters"]["scale"].as_str().and_then(|scale| scale.parse().ok());
        match (schema["type"].as_str(), scale) {
            (Some("bytes"), Some(scale)) => Self::Decimal { scale },
            (Some("bytes"), None) => Self::Bytes,
            (Some("array"), _) => Self::Array(Box::new(Self::of_connect(&schema["items"]))),
            _ => schema["name"].as_str().and_then(Self::named).unwrap_or(Self::Plain),
        }
    }

    /// Whether the value is, or holds, a decimal that comes as bytes.
    pub fn hides_a_decimal(&self) -> bool {
        match self {
            Self::Array(items) => items.hides_a_decimal(),
            _ => matches!(self, Self::Decimal { .. } | Self::Unreadable),
        }
    }

    /// The type of a new column for such values, if the logical type decides it.
    pub fn column_type(&self) -> Option<ColumnType> {
        Some(match self {
            Self::Unknown | Self::Plain | Self::Decimal { .. } | Self::Duration => return None,
            Self::Bytes => ColumnType::Bytea,
            Self::Days => ColumnType::Date,
            Self::Timestamp(_) => ColumnType::Timestamp,
            Self::TimeOfDay(_) => ColumnType::Text,
            Self::Typed(ty) => ty.clone(),
            Self::Unreadable => ColumnType::Json,
            Self::Array(items) if items.hides_a_decimal() => {
                ColumnType::Array(Box::new(ColumnType::Text))
            }
            Self::Array(items) => ColumnType::Array(Box::new(items.column_type()?)),
        })
    }
}
