//! Builds a column from single values.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryBuilder, BinaryViewBuilder, BooleanBuilder, Date32Builder, Decimal128Builder,
    FixedSizeBinaryBuilder, Float32Builder, Float64Builder, Int16Builder, Int32Builder,
    Int64Builder, ListArray, NullBufferBuilder, StringBuilder, StringViewBuilder,
    TimestampMicrosecondBuilder,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, FieldRef};

use crate::{ColumnType, Value};

pub struct ColumnBuilder(Typed);

enum Typed {
    Boolean(BooleanBuilder),
    Int16(Int16Builder),
    Int32(Int32Builder),
    Int64(Int64Builder),
    Float32(Float32Builder),
    Float64(Float64Builder),
    Decimal(Decimal128Builder),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
    TextView(StringViewBuilder),
    Text(StringBuilder),
    BytesView(BinaryViewBuilder),
    Bytes(BinaryBuilder),
    Uuid(FixedSizeBinaryBuilder),
    List(Box<ListParts>),
}

struct ListParts {
    field: FieldRef,
    lengths: Vec<usize>,
    nulls: NullBufferBuilder,
    items: ColumnBuilder,
}

/// Runs `$scalar` on whichever Arrow builder this is, or `$list` on a list's parts.
macro_rules! each {
    ($typed:expr, $builder:ident => $scalar:expr, $parts:ident => $list:expr) => {
        match $typed {
            Typed::Boolean($builder) => $scalar,
            Typed::Int16($builder) => $scalar,
            Typed::Int32($builder) => $scalar,
            Typed::Int64($builder) => $scalar,
            Typed::Float32($builder) => $scalar,
            Typed::Float64($builder) => $scalar,
            Typed::Decimal($builder) => $scalar,
            Typed::Date($builder) => $scalar,
            Typed::Timestamp($builder) => $scalar,
            Typed::TextView($builder) => $scalar,
            Typed::Text($builder) => $scalar,
            Typed::BytesView($builder) => $scalar,
            Typed::Bytes($builder) => $scalar,
            Typed::Uuid($builder) => $scalar,
            Typed::List($parts) => $list,
        }
    };
}

impl ColumnBuilder {
    pub fn new(ty: &ColumnType) -> Self {
        Self::of_arrow(ty.arrow())
    }

    /// Builds a whole column from `values`.
    pub fn collect<'a>(ty: &ColumnType, values: impl IntoIterator<Item = Value<'a>>) -> ArrayRef {
        let mut builder = Self::new(ty);
        for value in values {
            builder.push(&value);
        }
        builder.finish()
    }

    fn of_arrow(arrow: DataType) -> Self {
        Self(match arrow {
            DataType::Boolean => Typed::Boolean(BooleanBuilder::with_capacity(0)),
            DataType::Int16 => Typed::Int16(Int16Builder::with_capacity(0)),
            DataType::Int32 => Typed::Int32(Int32Builder::with_capacity(0)),
            DataType::Int64 => Typed::Int64(Int64Builder::with_capacity(0)),
            DataType::Float32 => Typed::Float32(Float32Builder::with_capacity(0)),
            DataType::Float64 => Typed::Float64(Float64Builder::with_capacity(0)),
            DataType::Decimal128(..) => {
                Typed::Decimal(Decimal128Builder::with_capacity(0).with_data_type(arrow))
            }
            DataType::Date32 => Typed::Date(Date32Builder::with_capacity(0)),
            DataType::Timestamp(..) => Typed::Timestamp(
                TimestampMicrosecondBuilder::with_capacity(0).with_data_type(arrow),
            ),
            DataType::Utf8View => Typed::TextView(StringViewBuilder::with_capacity(0)),
            DataType::Utf8 => Typed::Text(StringBuilder::with_capacity(0, 0)),
            DataType::BinaryView => Typed::BytesView(BinaryViewBuilder::with_capacity(0)),
            DataType::Binary => Typed::Bytes(BinaryBuilder::with_capacity(0, 0)),
            DataType::FixedSizeBinary(width) => {
                Typed::Uuid(FixedSizeBinaryBuilder::with_capacity(0, width))
            }
            DataType::List(field) => Typed::List(Box::new(ListParts {
                items: Self::of_arrow(field.data_type().clone()),
                field,
                lengths: Vec::new(),
                nulls: NullBufferBuilder::new(0),
            })),
            other => unreachable!("{other} is not a stored type"),
        })
    }

    /// Appends a value, which must be of this column's type and within its range.
    #[inline]
    pub fn push(&mut self, value: &Value<'_>) {
        match (&mut self.0, value) {
            (_, Value::Null) => self.push_null(),
            (Typed::Boolean(builder), Value::Boolean(value)) => builder.append_value(*value),
            (Typed::Int16(builder), Value::Integer(value)) => builder.append_value(*value as i16),
            (Typed::Int32(builder), Value::Integer(value)) => builder.append_value(*value as i32),
            (Typed::Int64(builder), Value::Integer(value)) => builder.append_value(*value),
            (Typed::Date(builder), Value::Integer(value)) => builder.append_value(*value as i32),
            (Typed::Timestamp(builder), Value::Integer(value)) => builder.append_value(*value),
            (Typed::Float32(builder), Value::Float(value)) => builder.append_value(*value as f32),
            (Typed::Float64(builder), Value::Float(value)) => builder.append_value(*value),
            (Typed::Decimal(builder), Value::Decimal(value)) => builder.append_value(*value),
            (Typed::TextView(builder), Value::Text(value)) => builder.append_value(value),
            (Typed::Text(builder), Value::Text(value)) => builder.append_value(value),
            (Typed::BytesView(builder), Value::Bytes(value)) => builder.append_value(value),
            (Typed::Bytes(builder), Value::Bytes(value)) => builder.append_value(value),
            (Typed::Uuid(builder), Value::Bytes(value)) => {
                builder.append_value(value).expect("a UUID has 16 bytes");
            }
            (Typed::List(list), Value::List(items)) => {
                list.lengths.push(items.len());
                list.nulls.append_non_null();
                items.iter().for_each(|item| list.items.push(item));
            }
            (_, value) => unreachable!("{value:?} is not of the column's type"),
        }
    }

    pub fn push_null(&mut self) {
        each!(&mut self.0, builder => builder.append_null(), list => {
            list.lengths.push(0);
            list.nulls.append_null();
        })
    }

    pub fn finish(self) -> ArrayRef {
        let mut typed = self.0;
        each!(&mut typed, builder => Arc::new(builder.finish()) as ArrayRef, list => {
            let empty = Self::of_arrow(list.field.data_type().clone());
            Arc::new(ListArray::new(
                list.field.clone(),
                OffsetBuffer::from_lengths(list.lengths.iter().copied()),
                std::mem::replace(&mut list.items, empty).finish(),
                list.nulls.finish(),
            ))
        })
    }
}
