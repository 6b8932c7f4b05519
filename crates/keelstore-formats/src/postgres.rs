//! Values and rows as PostgreSQL's protocol carries them.
//!
//! Incoming values, in text or in binary, become text and are then converted to their column's type
//! like any other input.

mod binary;
mod cells;
mod copy;
mod copy_in;
mod numeric;
mod pgoutput;
#[cfg(test)]
mod tests;
mod text_rows;

use arrow::datatypes::{DataType, Field};
use keelstore_core::{Column, ColumnType, Modifier};
use postgres_types::Kind;
pub use postgres_types::Type;

pub use binary::binary_as_text;
pub use cells::Cells;
pub use cells::{float_text, timestamp_text, zoned_text};
pub use copy::{CopyFormat, CopyStyle};
pub use copy_in::CopyReader;
pub use pgoutput::{LoggedCell, LogicalMessage, RelationColumn, RowChange};
pub use text_rows::{Misfit, TextCell, TextRows, value_of_text};

pub use crate::interval::{interval_text, time_of_day_text};

/// The days from 1970 to 2000, which is PostgreSQL's epoch.
const EPOCH_DAYS: i64 = 10_957;
const EPOCH_MICROS: i64 = EPOCH_DAYS * keelstore_core::MICROS_PER_DAY;

const ANY_DECIMAL: ColumnType = ColumnType::Decimal { precision: 38, scale: 0 };

/// Each supported PostgreSQL type, with its array type and the matching column type. If several map
/// to one column type, query results use the first.
pub const TYPES: [(Type, Type, Option<ColumnType>); 22] = [
    (Type::BOOL, Type::BOOL_ARRAY, Some(ColumnType::Boolean)),
    (Type::INT2, Type::INT2_ARRAY, Some(ColumnType::SmallInt)),
    (Type::INT4, Type::INT4_ARRAY, Some(ColumnType::Int)),
    (Type::INT8, Type::INT8_ARRAY, Some(ColumnType::BigInt)),
    (Type::OID, Type::OID_ARRAY, Some(ColumnType::BigInt)),
    (Type::FLOAT4, Type::FLOAT4_ARRAY, Some(ColumnType::Real)),
    (Type::FLOAT8, Type::FLOAT8_ARRAY, Some(ColumnType::Double)),
    (Type::NUMERIC, Type::NUMERIC_ARRAY, Some(ANY_DECIMAL)),
    (Type::TEXT, Type::TEXT_ARRAY, Some(ColumnType::Text)),
    (Type::VARCHAR, Type::VARCHAR_ARRAY, Some(ColumnType::Text)),
    (Type::BPCHAR, Type::BPCHAR_ARRAY, Some(ColumnType::Text)),
    (Type::NAME, Type::NAME_ARRAY, Some(ColumnType::Text)),
    (Type::CHAR, Type::CHAR_ARRAY, Some(ColumnType::Text)),
    (Type::BYTEA, Type::BYTEA_ARRAY, Some(ColumnType::Bytea)),
    (Type::UUID, Type::UUID_ARRAY, Some(ColumnType::Uuid)),
    (Type::DATE, Type::DATE_ARRAY, Some(ColumnType::Date)),
    (Type::TIMESTAMP, Type::TIMESTAMP_ARRAY, Some(ColumnType::Timestamp)),
    (Type::TIMESTAMPTZ, Type::TIMESTAMPTZ_ARRAY, Some(ColumnType::TimestampTz)),
    (Type::JSON, Type::JSON_ARRAY, Some(ColumnType::Json)),
    (Type::JSONB, Type::JSONB_ARRAY, Some(ColumnType::Jsonb)),
    (Type::TIME, Type::TIME_ARRAY, None),
    (Type::INTERVAL, Type::INTERVAL_ARRAY, None),
];

pub fn array_of(element: &Type) -> Option<Type> {
    TYPES.iter().find(|(own, ..)| own == element).map(|(_, array, _)| array.clone())
}

fn element_of(ty: &Type) -> Option<&Type> {
    if let Kind::Array(element) = ty.kind() { Some(element) } else { None }
}

pub fn wire_type(ty: &ColumnType) -> Type {
    match ty {
        ColumnType::Decimal { .. } | ColumnType::Numeric => Type::NUMERIC,
        ColumnType::Time => Type::TIME,
        ColumnType::Interval => Type::INTERVAL,
        // Arrays have one dimension, so an array of arrays is sent as JSON.
        ColumnType::Array(element) => array_of(&wire_type(element))
            .filter(|_| !matches!(**element, ColumnType::Array(_)))
            .unwrap_or(Type::JSON),
        _ => {
            let found = TYPES.iter().find(|(.., own)| own.as_ref() == Some(ty));
            found.map_or(Type::TEXT, |(wire, ..)| wire.clone())
        }
    }
}

/// Returns the column type for a PostgreSQL type. A DECIMAL's precision and scale in the result are
/// only placeholders.
pub fn column_type(ty: &Type) -> Option<ColumnType> {
    match element_of(ty) {
        Some(element) => Some(ColumnType::Array(Box::new(column_type(element)?))),
        None => TYPES.iter().find(|(wire, ..)| wire == ty)?.2.clone(),
    }
}

/// The field metadata key for the OID of a PostgreSQL type that Arrow has no counterpart for.
const WIRE_TYPE: &str = "keelstore:postgres_type";

/// Marks a result column with a PostgreSQL type that its Arrow type does not imply.
pub fn with_wire_type(mut field: Field, ty: &Type) -> Field {
    field.metadata_mut().insert(WIRE_TYPE.to_owned(), ty.oid().to_string());
    field
}

pub(crate) fn marked_type(field: &Field) -> Option<Type> {
    Type::from_oid(field.metadata().get(WIRE_TYPE)?.parse().ok()?)
}

/// Returns the PostgreSQL type of a result column.
pub fn field_type(field: &Field) -> Type {
    use DataType as A;
    if let Some(marked) = marked_type(field) {
        return marked;
    }
    match (ColumnType::of_field(field), field.data_type()) {
        (Some(ty), _) => wire_type(&ty),
        (None, A::Interval(_) | A::Duration(_)) => Type::INTERVAL,
        (None, A::Time32(_) | A::Time64(_)) => Type::TIME,
        (None, A::List(item) | A::LargeList(item) | A::FixedSizeList(item, _))
            if !item.data_type().is_nested() =>
        {
            array_of(&field_type(item)).unwrap_or(Type::JSON)
        }
        (None, other) if other.is_nested() => Type::JSON,
        (None, other) if other.is_numeric() => Type::NUMERIC,
        (None, _) => Type::TEXT,
    }
}

/// Returns the size in bytes of the type's binary values, or -1 if it varies.
pub fn type_length(ty: &Type) -> i16 {
    match *ty {
        Type::BOOL | Type::CHAR => 1,
        Type::INT2 => 2,
        Type::INT4 | Type::OID | Type::FLOAT4 | Type::DATE => 4,
        Type::INT8 | Type::FLOAT8 | Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ => 8,
        Type::UUID | Type::INTERVAL => 16,
        _ => -1,
    }
}

/// Returns the PostgreSQL type of a table's column, and its modifier as `pg_attribute` has it. An enum
/// counts as text.
pub fn declared_type(column: &Column) -> (Type, i32) {
    let (scalar, modifier) = match (&column.modifier, column.ty.scalar()) {
        (&Some(Modifier::Varchar(length)), _) => (Type::VARCHAR, length as i32 + 4),
        (&Some(Modifier::Char(length)), _) => (Type::BPCHAR, length as i32 + 4),
        (&Some(Modifier::Precision(places)), ty) => (wire_type(ty), places.into()),
        (_, &ColumnType::Decimal { precision, scale }) => {
            (Type::NUMERIC, (i32::from(precision) << 16 | i32::from(scale)) + 4)
        }
        (_, ty) => (wire_type(ty), -1),
    };
    let array = array_of(&scalar).filter(|_| column.ty != *column.ty.scalar());
    (array.unwrap_or(scalar), modifier)
}

/// The field metadata key for a result column's type modifier.
const MODIFIER: &str = "keelstore:postgres_modifier";

/// Marks a result column with the type and the modifier of the column or the cast that it comes from.
pub fn with_declared_type(field: Field, column: &Column) -> Field {
    let (ty, modifier) = declared_type(column);
    let mut field = with_wire_type(field, &ty);
    field.metadata_mut().insert(MODIFIER.to_owned(), modifier.to_string());
    field
}

/// Returns PostgreSQL's type modifier for a result column, or -1 if it has none.
pub fn type_modifier(field: &Field) -> i32 {
    let marked = field.metadata().get(MODIFIER).and_then(|text| text.parse().ok());
    let of_type = |ty| declared_type(&Column::new(Default::default(), "", ty)).1;
    marked.or_else(|| ColumnType::of_field(field).map(of_type)).unwrap_or(-1)
}

/// Formats an array in PostgreSQL's text form. An item that is `None` is written as NULL.
pub fn array_text<T: AsRef<str>>(items: impl IntoIterator<Item = Option<T>>) -> String {
    let mut out = String::from("{");
    for (index, item) in items.into_iter().enumerate() {
        out.push_str(if index > 0 { "," } else { "" });
        let is_special = |c: char| c.is_ascii_whitespace() || "{},\"\\\x0b".contains(c);
        match item.as_ref().map(AsRef::as_ref) {
            None => out.push_str("NULL"),
            Some(text)
                if text.is_empty()
                    || text.eq_ignore_ascii_case("null")
                    || text.contains(is_special) =>
            {
                out.extend(["\"", &text.replace('\\', "\\\\").replace('"', "\\\""), "\""]);
            }
            Some(text) => out.push_str(text),
        }
    }
    out + "}"
}
