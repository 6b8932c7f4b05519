//! The types that an expression can have, and single values of those types.
//!
//! They are the column types and a few more. NUMERIC has two forms. If the binder knows the scale
//! of every value, the type is `Decimal`, which Arrow computes on quickly. Otherwise, for example
//! after a division, each value has its own scale, as in PostgreSQL.

mod coercion;
mod column;
mod datum;
pub(crate) mod json;
mod numeric;
mod order;
mod powers;

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit};
use keelstore_core::{Column, ColumnType, EnumType, Modifier};
use keelstore_formats::postgres;
use serde::{Deserialize, Serialize};

pub(crate) use crate::common::result_limit::check_size;
pub(crate) use coercion::{Category, Coercion, common_type};
pub(crate) use column::{Builder, Reader, array_of};
pub(crate) use datum::{Datum, Interval};
pub(crate) use numeric::{Numeric, Rounding};
pub(crate) use order::{compare, float_key, float_of_key, sort_key};

/// The most digits that a [`Type::Decimal`] has.
pub(crate) const DECIMAL_DIGITS_MAX: u8 = 38;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Type {
    /// A string literal, NULL or a parameter, until its context gives it a type.
    Unknown,
    Boolean,
    SmallInt,
    Int,
    BigInt,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Numeric,
    Real,
    Double,
    Text,
    /// `CHAR(n)`, whose trailing spaces do not count.
    Char,
    Bytea,
    Uuid,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
    /// JSON as it was written. It is still compared by value.
    Json,
    /// JSON with sorted keys and normalized spacing.
    Jsonb,
    /// The OID of a catalog object, which is displayed as the object's name.
    Reg(Object),
    /// Its values are its labels, as text.
    Enum(Arc<EnumType>),
    Array(Box<Type>),
    Record(Arc<[(String, Type)]>),
    /// A type that only DataFusion's built-in functions produce and accept, such as a map.
    #[serde(skip)]
    Foreign(DataType),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Object {
    Class,
    Namespace,
    Procedure,
    Type,
}

/// The plain types, each with the name that PostgreSQL displays and its wire protocol type.
static NAMED: [(Type, &str, postgres::Type); 23] = [
    (Type::Unknown, "unknown", postgres::Type::UNKNOWN),
    (Type::Boolean, "boolean", postgres::Type::BOOL),
    (Type::SmallInt, "smallint", postgres::Type::INT2),
    (Type::Int, "integer", postgres::Type::INT4),
    (Type::BigInt, "bigint", postgres::Type::INT8),
    (Type::Numeric, "numeric", postgres::Type::NUMERIC),
    (Type::Real, "real", postgres::Type::FLOAT4),
    (Type::Double, "double precision", postgres::Type::FLOAT8),
    (Type::Text, "text", postgres::Type::TEXT),
    (Type::Char, "character", postgres::Type::BPCHAR),
    (Type::Bytea, "bytea", postgres::Type::BYTEA),
    (Type::Uuid, "uuid", postgres::Type::UUID),
    (Type::Date, "date", postgres::Type::DATE),
    (Type::Time, "time without time zone", postgres::Type::TIME),
    (Type::Timestamp, "timestamp without time zone", postgres::Type::TIMESTAMP),
    (Type::TimestampTz, "timestamp with time zone", postgres::Type::TIMESTAMPTZ),
    (Type::Interval, "interval", postgres::Type::INTERVAL),
    (Type::Json, "json", postgres::Type::JSON),
    (Type::Jsonb, "jsonb", postgres::Type::JSONB),
    (Type::Reg(Object::Class), "regclass", postgres::Type::REGCLASS),
    (Type::Reg(Object::Namespace), "regnamespace", postgres::Type::REGNAMESPACE),
    (Type::Reg(Object::Procedure), "regproc", postgres::Type::REGPROC),
    (Type::Reg(Object::Type), "regtype", postgres::Type::REGTYPE),
];

impl Type {
    /// Finds a type by the name that PostgreSQL displays, or by its catalog name, such as `int4`.
    pub fn named(name: &str) -> Option<Self> {
        if let Some(element) = name.strip_suffix("[]").or_else(|| name.strip_prefix('_')) {
            return Self::named(element).map(Self::array);
        }
        let found = NAMED.iter().find(|(_, shown, wire)| *shown == name || wire.name() == name);
        found.map(|(ty, ..)| ty.clone()).or(match name {
            "int" | "oid" | "xid" => Some(Self::Int),
            "varchar" | "character varying" | "name" | "char" => Some(Self::Text),
            "aclitem" => Some(Self::Text),
            "int2vector" | "oidvector" => Some(Self::Int.array()),
            _ => None,
        })
    }

    pub fn of_oid(oid: u32) -> Option<Self> {
        let wire = postgres::Type::from_oid(oid)?;
        let ty = if wire == postgres::Type::OID { Self::BigInt } else { Self::named(wire.name())? };
        Some(ty).filter(|ty| *ty != Self::Unknown)
    }

    pub fn wire_type(&self) -> postgres::Type {
        match self {
            Self::Decimal { .. } => postgres::Type::NUMERIC,
            Self::Enum(_) => postgres::Type::TEXT,
            Self::Record(_) => postgres::Type::RECORD,
            Self::Foreign(_) => postgres::Type::JSON,
            Self::Array(_) => match self.innermost() {
                Self::Record(_) => postgres::Type::RECORD_ARRAY,
                other => {
                    postgres::array_of(&other.wire_type()).unwrap_or(postgres::Type::TEXT_ARRAY)
                }
            },
            _ => self.entry().2.clone(),
        }
    }

    fn entry(&self) -> &'static (Self, &'static str, postgres::Type) {
        NAMED.iter().find(|(ty, ..)| ty == self).expect("every plain type has a name")
    }

    pub fn array(self) -> Self {
        Self::Array(Box::new(self))
    }

    /// A row whose fields have PostgreSQL's names `f1`, `f2` and so on.
    pub fn row(fields: impl IntoIterator<Item = Self>) -> Self {
        Self::Record((1..).zip(fields).map(|(number, ty)| (format!("f{number}"), ty)).collect())
    }

    pub fn element(&self) -> Option<&Self> {
        if let Self::Array(element) = self { Some(element) } else { None }
    }

    pub fn fields(&self) -> &[(String, Self)] {
        if let Self::Record(fields) = self { fields } else { &[] }
    }

    /// Returns the element type of an array of any number of dimensions, or the type itself if it
    /// is not an array.
    pub fn innermost(&self) -> &Self {
        self.element().map_or(self, Self::innermost)
    }

    pub fn dimensions(&self) -> usize {
        self.element().map_or(0, |element| 1 + element.dimensions())
    }

    /// Returns the number of types in this type, counting itself and all nested types.
    pub fn size(&self) -> u64 {
        1 + self.element().map_or(0, Self::size)
            + self.fields().iter().map(|(_, ty)| ty.size()).sum::<u64>()
    }

    /// Replaces each nested type that is neither an array nor a row.
    pub fn map_leaves(&self, replace: &impl Fn(&Self) -> Self) -> Self {
        match self {
            Self::Array(element) => element.map_leaves(replace).array(),
            Self::Record(fields) => Self::Record(
                fields.iter().map(|(name, ty)| (name.clone(), ty.map_leaves(replace))).collect(),
            ),
            leaf => replace(leaf),
        }
    }

    pub fn has_leaf(&self, test: &impl Fn(&Self) -> bool) -> bool {
        match self {
            Self::Array(element) => element.has_leaf(test),
            Self::Record(fields) => fields.iter().any(|(_, ty)| ty.has_leaf(test)),
            leaf => test(leaf),
        }
    }

    /// Returns the type as PostgreSQL sees it, with every `Decimal` replaced by `Numeric`.
    pub fn unbounded(&self) -> Self {
        self.map_leaves(&|leaf| if leaf.is_numeric() { Self::Numeric } else { leaf.clone() })
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Self::SmallInt | Self::Int | Self::BigInt)
    }

    pub fn is_numeric(&self) -> bool {
        matches!(self, Self::Decimal { .. } | Self::Numeric)
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::Real | Self::Double)
    }

    pub fn is_json(&self) -> bool {
        matches!(self, Self::Json | Self::Jsonb)
    }

    /// Returns the number of digits before and after the point of an integer or `Decimal` type.
    pub fn digits(&self) -> Option<(u8, u8)> {
        match *self {
            Self::SmallInt => Some((5, 0)),
            Self::Int => Some((10, 0)),
            Self::BigInt => Some((19, 0)),
            Self::Decimal { precision, scale } => Some((precision - scale, scale)),
            _ => None,
        }
    }

    /// Returns the smallest type that fits `whole` digits before the point and `scale` digits after
    /// it.
    pub fn decimal(whole: usize, scale: usize) -> Self {
        match u8::try_from((whole + scale).max(1)) {
            Ok(precision @ ..=DECIMAL_DIGITS_MAX) => {
                Self::Decimal { precision, scale: scale as u8 }
            }
            _ => Self::Numeric,
        }
    }

    /// Whether Arrow orders or compares this type differently from PostgreSQL, so that a
    /// [`sort_key`] is needed.
    pub fn needs_key(&self) -> bool {
        use Type::{Array, Char, Enum, Interval, Json, Jsonb, Numeric, Record};
        matches!(self, Numeric | Char | Enum(_) | Interval | Json | Jsonb | Array(_) | Record(_))
    }

    pub fn column_type(&self) -> Option<ColumnType> {
        Some(match self {
            Self::Boolean => ColumnType::Boolean,
            Self::SmallInt => ColumnType::SmallInt,
            Self::Int | Self::Reg(_) => ColumnType::Int,
            Self::BigInt => ColumnType::BigInt,
            &Self::Decimal { precision, scale } => ColumnType::Decimal { precision, scale },
            Self::Real => ColumnType::Real,
            Self::Double => ColumnType::Double,
            Self::Unknown | Self::Text | Self::Char | Self::Enum(_) => ColumnType::Text,
            Self::Bytea => ColumnType::Bytea,
            Self::Uuid => ColumnType::Uuid,
            Self::Date => ColumnType::Date,
            Self::Timestamp => ColumnType::Timestamp,
            Self::TimestampTz => ColumnType::TimestampTz,
            Self::Json => ColumnType::Json,
            Self::Jsonb => ColumnType::Jsonb,
            Self::Array(element) => ColumnType::Array(Box::new(element.column_type()?)),
            _ => return None,
        })
    }

    pub fn arrow(&self) -> DataType {
        match self {
            // The values are the bytes that `Numeric::encode` writes.
            Self::Numeric => DataType::LargeBinary,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Array(element) => DataType::List(element.nested_field("item").into()),
            Self::Record(fields) => {
                DataType::Struct(fields.iter().map(|(name, ty)| ty.nested_field(name)).collect())
            }
            Self::Foreign(arrow) => arrow.clone(),
            stored => stored.column_type().expect("the others are those of columns").arrow(),
        }
    }

    /// Returns the Arrow field for this type inside an array or a row. There, as in a table's array
    /// columns, text and bytes do not use view types.
    pub fn nested_field(&self, name: &str) -> Field {
        let arrow = match self.arrow() {
            DataType::Utf8View => DataType::Utf8,
            DataType::BinaryView => DataType::Binary,
            other => other,
        };
        Field::new(name, arrow, true)
    }

    pub fn of_column(column: &Column) -> Self {
        Self::from(&column.ty).map_leaves(&|stored| match &column.modifier {
            Some(Modifier::Char(_)) => Self::Char,
            Some(Modifier::Enum(own)) => Self::Enum(own.clone()),
            _ => stored.clone(),
        })
    }

    /// Returns the type that can represent an Arrow field's values, possibly after an Arrow cast.
    pub fn of_field(field: &Field) -> Self {
        use DataType as A;
        match (field.data_type(), ColumnType::of_field(field)) {
            (A::Null, _) => Self::Text,
            (A::Time32(_) | A::Time64(_), _) => Self::Time,
            (A::Interval(_) | A::Duration(_), _) => Self::Interval,
            (A::Struct(fields), _) => Self::Record(
                fields.iter().map(|field| (field.name().clone(), Self::of_field(field))).collect(),
            ),
            (A::Decimal256(..), _) => Self::Foreign(field.data_type().clone()),
            (_, Some(stored)) => Self::from(&stored),
            (A::List(item) | A::LargeList(item) | A::FixedSizeList(item, _), _) => {
                Self::of_field(item).array()
            }
            (other, _) => Self::Foreign(other.clone()),
        }
    }
}

impl From<&ColumnType> for Type {
    fn from(stored: &ColumnType) -> Self {
        match stored {
            ColumnType::Boolean => Self::Boolean,
            ColumnType::SmallInt => Self::SmallInt,
            ColumnType::Int => Self::Int,
            ColumnType::BigInt => Self::BigInt,
            ColumnType::Real => Self::Real,
            ColumnType::Double => Self::Double,
            &ColumnType::Decimal { precision, scale } => Self::Decimal { precision, scale },
            ColumnType::Text => Self::Text,
            ColumnType::Bytea => Self::Bytea,
            ColumnType::Uuid => Self::Uuid,
            ColumnType::Date => Self::Date,
            ColumnType::Timestamp => Self::Timestamp,
            ColumnType::TimestampTz => Self::TimestampTz,
            ColumnType::Json => Self::Json,
            ColumnType::Jsonb => Self::Jsonb,
            ColumnType::Numeric => Self::Numeric,
            ColumnType::Time => Self::Time,
            ColumnType::Interval => Self::Interval,
            ColumnType::Array(element) => Self::from(&**element).array(),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { .. } => f.write_str("numeric"),
            Self::Array(_) => write!(f, "{}[]", self.innermost()),
            Self::Enum(own) => f.write_str(&own.name),
            Self::Record(_) => f.write_str("record"),
            Self::Foreign(arrow) => arrow.fmt(f),
            _ => f.write_str(self.entry().1),
        }
    }
}
