//! One cell, for the places that handle values singly: decoders, defaults and tests.

use std::borrow::Cow;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, TimestampMicrosecondType, UInt8Type, UInt16Type, UInt32Type,
};

use crate::DictionaryText;

/// A value that fits its column's type. The column says what the number means.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    /// An integer, a date's days or a timestamp's microseconds.
    Integer(i64),
    Float(f64),
    /// The digits, without the decimal point.
    Decimal(i128),
    /// Text or JSON.
    Text(Cow<'a, str>),
    /// BYTEA, or a UUID's 16 bytes.
    Bytes(Cow<'a, [u8]>),
    List(Vec<Value<'a>>),
}

impl<'a> Value<'a> {
    /// Reads a cell of a column, in any encoding.
    pub fn at(array: &'a dyn Array, row: usize) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        match array.data_type() {
            DataType::Boolean => Self::Boolean(array.as_boolean().value(row)),
            DataType::Int16 => Self::Integer(array.as_primitive::<Int16Type>().value(row).into()),
            DataType::Int32 => Self::Integer(array.as_primitive::<Int32Type>().value(row).into()),
            DataType::Int64 => Self::Integer(array.as_primitive::<Int64Type>().value(row)),
            DataType::UInt8 => Self::Integer(array.as_primitive::<UInt8Type>().value(row).into()),
            DataType::UInt16 => Self::Integer(array.as_primitive::<UInt16Type>().value(row).into()),
            DataType::UInt32 => Self::Integer(array.as_primitive::<UInt32Type>().value(row).into()),
            DataType::Date32 => Self::Integer(array.as_primitive::<Date32Type>().value(row).into()),
            DataType::Timestamp(..) => {
                Self::Integer(array.as_primitive::<TimestampMicrosecondType>().value(row))
            }
            DataType::Float32 => Self::Float(array.as_primitive::<Float32Type>().value(row).into()),
            DataType::Float64 => Self::Float(array.as_primitive::<Float64Type>().value(row)),
            DataType::Decimal128(..) => {
                Self::Decimal(array.as_primitive::<Decimal128Type>().value(row))
            }
            DataType::Utf8View => Self::Text(array.as_string_view().value(row).into()),
            DataType::Dictionary(..) => {
                let DictionaryText { codes, values } =
                    DictionaryText::of(array).expect("only text is dictionary-encoded");
                Self::Text(values.value(codes.value(row).into()).into())
            }
            DataType::Utf8 => Self::Text(array.as_string::<i32>().value(row).into()),
            DataType::BinaryView => Self::Bytes(array.as_binary_view().value(row).into()),
            DataType::Binary => Self::Bytes(array.as_binary::<i32>().value(row).into()),
            DataType::FixedSizeBinary(_) => {
                Self::Bytes(array.as_fixed_size_binary().value(row).into())
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                let items = list.value_offsets()[row]..list.value_offsets()[row + 1];
                Self::List(items.map(|item| Self::at(list.values(), item as usize)).collect())
            }
            other => unreachable!("{other} is not a stored type"),
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Boolean(value) => Value::Boolean(value),
            Self::Integer(value) => Value::Integer(value),
            Self::Float(value) => Value::Float(value),
            Self::Decimal(value) => Value::Decimal(value),
            Self::Text(value) => Value::Text(value.into_owned().into()),
            Self::Bytes(value) => Value::Bytes(value.into_owned().into()),
            Self::List(items) => Value::List(items.into_iter().map(Self::into_owned).collect()),
        }
    }
}
