//! Column types, and the Arrow type that holds each.

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};

pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// The years 1 to 9999, as days since 1970.
pub const DAYS_RANGE: RangeInclusive<i64> = -719_162..=2_932_896;
/// The years 1 to 9999, as microseconds since 1970.
pub const MICROS_RANGE: RangeInclusive<i64> =
    *DAYS_RANGE.start() * MICROS_PER_DAY..=(*DAYS_RANGE.end() + 1) * MICROS_PER_DAY - 1;

const EXTENSION: &str = "ARROW:extension:name";
const ELEMENT_EXTENSION: &str = "keelstore:element";
const JSON_EXTENSION: &str = "arrow.json";
/// Arrow has one extension type for all JSON. A field with this key holds JSONB.
const JSONB_MARK: &str = "keelstore:jsonb";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ColumnType {
    Boolean,
    SmallInt,
    Int,
    BigInt,
    Real,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Text,
    Bytea,
    Uuid,
    Date,
    Timestamp,
    TimestampTz,
    /// JSON as it was written.
    Json,
    /// JSON with sorted keys and normalized spacing.
    Jsonb,
    /// A decimal number with any digits and its own scale. Like the next two types, it is
    /// [stored as text](Self::is_stored_as_text).
    Numeric,
    Time,
    Interval,
    Array(Box<ColumnType>),
}

impl ColumnType {
    pub fn arrow(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::SmallInt => DataType::Int16,
            Self::Int => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Real => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::Text | Self::Json | Self::Jsonb | Self::Numeric | Self::Time | Self::Interval => {
                DataType::Utf8View
            }
            Self::Bytea => DataType::BinaryView,
            Self::Uuid => DataType::FixedSizeBinary(16),
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Array(element) => {
                // Elements are not views, because a gathered list of views would keep its sources'
                // buffers alive.
                let element = match element.arrow() {
                    DataType::Utf8View => DataType::Utf8,
                    DataType::BinaryView => DataType::Binary,
                    other => other,
                };
                // The field name is stored in files, so it must not change with Arrow's default.
                DataType::List(Arc::new(Field::new("item", element, true)))
            }
        }
    }

    /// A nullable field of this type. Its metadata distinguishes JSON from text.
    pub fn field(&self, name: &str) -> Field {
        let field = Field::new(name, self.arrow(), true);
        let (key, json) = match self {
            Self::Array(element) if element.is_json() => (ELEMENT_EXTENSION, &**element),
            _ if self.is_json() => (EXTENSION, self),
            _ => return field,
        };
        let mut metadata = HashMap::from([(key.to_owned(), JSON_EXTENSION.to_owned())]);
        if *json == Self::Jsonb {
            metadata.insert(JSONB_MARK.to_owned(), "true".to_owned());
        }
        field.with_metadata(metadata)
    }

    /// The type that a field's values are shown as, if it is one of ours.
    pub fn of_field(field: &Field) -> Option<Self> {
        let marked = |key: &str| field.metadata().get(key).is_some_and(|v| v == JSON_EXTENSION);
        let json = if field.metadata().contains_key(JSONB_MARK) { Self::Jsonb } else { Self::Json };
        Some(match Self::of_arrow(field.data_type())? {
            Self::Text if marked(EXTENSION) => json,
            Self::Array(element) if *element == Self::Text && marked(ELEMENT_EXTENSION) => {
                Self::Array(Box::new(json))
            }
            other => other,
        })
    }

    pub fn of_arrow(arrow: &DataType) -> Option<Self> {
        use DataType as A;
        Some(match arrow {
            A::Boolean => Self::Boolean,
            A::Int8 | A::UInt8 | A::Int16 => Self::SmallInt,
            A::UInt16 | A::Int32 => Self::Int,
            A::UInt32 | A::UInt64 | A::Int64 => Self::BigInt,
            A::Float16 | A::Float32 => Self::Real,
            A::Float64 => Self::Double,
            A::Decimal32(precision, scale)
            | A::Decimal64(precision, scale)
            | A::Decimal128(precision, scale)
            | A::Decimal256(precision, scale) => {
                Self::Decimal { precision: *precision, scale: u8::try_from(*scale).ok()? }
            }
            A::Utf8 | A::LargeUtf8 | A::Utf8View => Self::Text,
            A::FixedSizeBinary(16) => Self::Uuid,
            A::Binary | A::LargeBinary | A::BinaryView | A::FixedSizeBinary(_) => Self::Bytea,
            A::Date32 | A::Date64 => Self::Date,
            A::Timestamp(_, None) => Self::Timestamp,
            A::Timestamp(_, Some(_)) => Self::TimestampTz,
            A::List(item)
            | A::LargeList(item)
            | A::FixedSizeList(item, _)
            | A::ListView(item)
            | A::LargeListView(item) => Self::Array(Box::new(Self::of_arrow(item.data_type())?)),
            A::Dictionary(_, values) => return Self::of_arrow(values),
            A::RunEndEncoded(_, values) => return Self::of_arrow(values.data_type()),
            _ => return None,
        })
    }

    /// The type of an array's elements, or the type itself if it is no array.
    pub fn scalar(&self) -> &Self {
        if let Self::Array(element) = self { element } else { self }
    }

    /// Whether values are stored as the text that PostgreSQL shows for them. Parquet has no type for
    /// every such value. A query parses the text, so neither zone maps nor merges can compare it.
    pub fn is_stored_as_text(&self) -> bool {
        matches!(self.scalar(), Self::Numeric | Self::Time | Self::Interval)
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Self::SmallInt | Self::Int | Self::BigInt)
    }

    pub fn is_number(&self) -> bool {
        self.is_integer()
            || matches!(self, Self::Real | Self::Double | Self::Decimal { .. } | Self::Numeric)
    }

    /// Whether equal values always have the same stored form, and that form has the values' order.
    pub fn has_order(&self) -> bool {
        !matches!(self, Self::Json | Self::Jsonb | Self::Numeric | Self::Interval | Self::Array(_))
    }

    pub fn can_be_in_a_key(&self) -> bool {
        self.has_order() && !matches!(self, Self::Real | Self::Double)
    }

    pub fn is_json(&self) -> bool {
        matches!(self, Self::Json | Self::Jsonb)
    }

    pub fn is_time(&self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::TimestampTz)
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "BOOLEAN",
            Self::SmallInt => "SMALLINT",
            Self::Int => "INT",
            Self::BigInt => "BIGINT",
            Self::Real => "REAL",
            Self::Double => "DOUBLE PRECISION",
            Self::Decimal { precision, scale } => return write!(f, "DECIMAL({precision},{scale})"),
            Self::Text => "TEXT",
            Self::Bytea => "BYTEA",
            Self::Uuid => "UUID",
            Self::Date => "DATE",
            Self::Timestamp => "TIMESTAMP",
            Self::TimestampTz => "TIMESTAMPTZ",
            Self::Json => "JSON",
            Self::Jsonb => "JSONB",
            Self::Numeric => "NUMERIC",
            Self::Time => "TIME",
            Self::Interval => "INTERVAL",
            Self::Array(element) => return write!(f, "{element}[]"),
        })
    }
}
