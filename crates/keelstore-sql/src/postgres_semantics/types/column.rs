//! Reads the values of an Arrow array one at a time, and builds an array from such values.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryBuilder, BinaryViewArray, BinaryViewBuilder,
    BooleanArray, BooleanBuilder, Decimal128Array, FixedSizeBinaryArray, FixedSizeBinaryBuilder,
    Float32Array, Float64Array, GenericBinaryArray, IntervalMonthDayNanoArray, LargeBinaryBuilder,
    ListArray, NullBufferBuilder, PrimitiveArray, StringArray, StringBuilder, StringViewArray,
    StringViewBuilder, StructArray, make_array,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{DataType, Decimal128Type, IntervalMonthDayNano};
use keelstore_core::{DAYS_RANGE, Error, MICROS_RANGE, Result, SqlState};

use super::{Datum, Interval, Numeric, Type, check_size};

pub(crate) struct Reader<'a> {
    nulls: Option<&'a NullBuffer>,
    values: Values<'a>,
}

enum Values<'a> {
    Null,
    Bool(&'a BooleanArray),
    Int16(ScalarBuffer<i16>),
    Int32(ScalarBuffer<i32>),
    Int64(ScalarBuffer<i64>),
    Real(&'a Float32Array),
    Double(&'a Float64Array),
    Decimal(&'a Decimal128Array),
    Numeric(&'a GenericBinaryArray<i64>),
    Text(&'a StringArray),
    TextView(&'a StringViewArray),
    Bytes(&'a GenericBinaryArray<i32>),
    BytesView(&'a BinaryViewArray),
    Uuid(&'a FixedSizeBinaryArray),
    Interval(&'a IntervalMonthDayNanoArray),
    List(&'a [i32], Box<Reader<'a>>),
    Record(Vec<Reader<'a>>),
}

fn native<T: arrow::datatypes::ArrowNativeType>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

impl<'a> Reader<'a> {
    pub fn new(array: &'a dyn Array) -> Result<Self> {
        use DataType as A;
        let values = match array.data_type() {
            A::Null => Values::Null,
            A::Boolean => Values::Bool(array.as_boolean()),
            A::Int16 => Values::Int16(native(array)),
            A::Int32 | A::Date32 => Values::Int32(native(array)),
            A::Int64 | A::Time64(_) | A::Timestamp(..) => Values::Int64(native(array)),
            A::Float32 => Values::Real(array.as_primitive()),
            A::Float64 => Values::Double(array.as_primitive()),
            A::Decimal128(..) => Values::Decimal(array.as_primitive()),
            A::LargeBinary => Values::Numeric(array.as_binary()),
            A::Utf8 => Values::Text(array.as_string()),
            A::Utf8View => Values::TextView(array.as_string_view()),
            A::Binary => Values::Bytes(array.as_binary()),
            A::BinaryView => Values::BytesView(array.as_binary_view()),
            A::FixedSizeBinary(_) => Values::Uuid(array.as_fixed_size_binary()),
            A::Interval(_) => Values::Interval(array.as_primitive()),
            A::List(_) => {
                let list = array.as_list::<i32>();
                Values::List(list.value_offsets(), Box::new(Self::new(list.values())?))
            }
            A::Struct(_) => {
                let fields = array.as_struct().columns().iter().map(|field| Self::new(field));
                Values::Record(fields.collect::<Result<_>>()?)
            }
            other => return Err(not_supported(other)),
        };
        Ok(Self { nulls: array.nulls(), values })
    }

    pub fn get(&self, row: usize) -> Datum<'a> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return Datum::Null;
        }
        match &self.values {
            Values::Null => Datum::Null,
            Values::Bool(array) => array.value(row).into(),
            Values::Int16(values) => Datum::Int(values[row].into()),
            Values::Int32(values) => values[row].into(),
            Values::Int64(values) => values[row].into(),
            Values::Real(array) => Datum::Float(array.value(row).into()),
            Values::Double(array) => array.value(row).into(),
            Values::Decimal(array) => {
                Numeric::of_decimal(array.value(row), array.scale() as u8).into()
            }
            Values::Numeric(array) => Numeric::decode(array.value(row)).into(),
            &Values::Text(array) => array.value(row).into(),
            &Values::TextView(array) => array.value(row).into(),
            &Values::Bytes(array) => array.value(row).into(),
            &Values::BytesView(array) => array.value(row).into(),
            &Values::Uuid(array) => array.value(row).into(),
            Values::Interval(array) => {
                let IntervalMonthDayNano { months, days, nanoseconds } = array.value(row);
                Interval { months, days, micros: nanoseconds / 1000 }.into()
            }
            Values::List(offsets, items) => {
                (offsets[row]..offsets[row + 1]).map(|item| items.get(item as usize)).collect()
            }
            Values::Record(fields) => fields.iter().map(|field| field.get(row)).collect(),
        }
    }
}

fn not_supported(arrow: &DataType) -> Error {
    Error::unsupported(format!("a value of the type {arrow} is not supported here"))
}

/// Builds an Arrow array from values. It rejects a value that is out of its type's range, so
/// functions need not check their results.
pub(crate) struct Builder {
    ty: Type,
    nulls: NullBufferBuilder,
    cells: Cells,
}

enum Cells {
    Bool(BooleanBuilder),
    Int(Vec<i64>, std::ops::RangeInclusive<i64>),
    Float(Vec<f64>),
    Decimal(Vec<i128>),
    Numeric(LargeBinaryBuilder, Vec<u8>),
    Text(StringBuilder),
    TextView(StringViewBuilder),
    Bytes(BinaryBuilder),
    BytesView(BinaryViewBuilder),
    Uuid(FixedSizeBinaryBuilder),
    Interval(Vec<IntervalMonthDayNano>),
    List(Vec<usize>, Box<Builder>),
    Record(Vec<Builder>),
}

impl Type {
    pub fn out_of_range(&self) -> Error {
        match self {
            Self::Date | Self::Timestamp | Self::TimestampTz => SqlState::DatetimeFieldOverflow
                .error(format!("the {self} is outside the years 1 to 9999")),
            Self::Interval => SqlState::DatetimeFieldOverflow.error("the interval is out of range"),
            _ => {
                let name = self.column_type().map_or(self.to_string(), |ty| ty.to_string());
                let cause = format!("overflow: the value is out of range for {name}");
                SqlState::NumericValueOutOfRange.error(cause)
            }
        }
    }
}

impl Builder {
    pub fn new(ty: &Type) -> Result<Self> {
        Self::of(ty, false)
    }

    fn of(ty: &Type, is_nested: bool) -> Result<Self> {
        let cells = match ty {
            Type::Boolean => Cells::Bool(BooleanBuilder::with_capacity(0)),
            Type::SmallInt => Cells::Int(Vec::new(), i16::MIN.into()..=i16::MAX.into()),
            Type::Int | Type::Reg(_) => Cells::Int(Vec::new(), i32::MIN.into()..=i32::MAX.into()),
            Type::BigInt | Type::Time => Cells::Int(Vec::new(), i64::MIN..=i64::MAX),
            Type::Date => Cells::Int(Vec::new(), DAYS_RANGE),
            Type::Timestamp | Type::TimestampTz => Cells::Int(Vec::new(), MICROS_RANGE),
            Type::Real | Type::Double => Cells::Float(Vec::new()),
            Type::Decimal { .. } => Cells::Decimal(Vec::new()),
            Type::Numeric => Cells::Numeric(LargeBinaryBuilder::with_capacity(0, 0), Vec::new()),
            Type::Bytea if is_nested => Cells::Bytes(BinaryBuilder::with_capacity(0, 0)),
            Type::Bytea => Cells::BytesView(BinaryViewBuilder::with_capacity(0)),
            Type::Uuid => Cells::Uuid(FixedSizeBinaryBuilder::with_capacity(0, 16)),
            Type::Interval => Cells::Interval(Vec::new()),
            Type::Array(element) => Cells::List(Vec::new(), Box::new(Self::of(element, true)?)),
            Type::Record(fields) => Cells::Record(
                fields.iter().map(|(_, ty)| Self::of(ty, true)).collect::<Result<_>>()?,
            ),
            Type::Foreign(arrow) => return Err(not_supported(arrow)),
            _ if is_nested => Cells::Text(StringBuilder::with_capacity(0, 0)),
            _ => Cells::TextView(StringViewBuilder::with_capacity(0)),
        };
        Ok(Self { ty: ty.clone(), nulls: NullBufferBuilder::new(0), cells })
    }

    /// Appends a value. `bytes` is the running size of all values appended, which is checked
    /// against the result limit.
    pub fn push(&mut self, datum: &Datum, bytes: &mut usize) -> Result<()> {
        let given = datum.given();
        self.nulls.append(given.is_some());
        *bytes += match datum {
            Datum::Text(text) => 4 + text.len(),
            Datum::Bytes(value) => 4 + value.len(),
            _ => 8,
        };
        check_size(*bytes)?;
        match &mut self.cells {
            Cells::Bool(cells) => cells.append_option(given.map(Datum::bool)),
            Cells::Int(cells, range) => {
                let value = Some(given.map_or(0, Datum::int)).filter(|value| range.contains(value));
                cells.push(value.ok_or_else(|| self.ty.out_of_range())?);
            }
            // Store every NaN as the positive NaN, which sorts last.
            Cells::Float(cells) => cells.push(match given.map_or(0.0, Datum::float) {
                value if value.is_nan() => f64::NAN,
                value => value,
            }),
            Cells::Decimal(cells) => {
                let (whole, scale) = self.ty.digits().expect("it is a decimal");
                let digits =
                    given.map_or(Some(0), |it| it.numeric().to_decimal(whole + scale, scale));
                cells.push(digits.ok_or_else(|| self.ty.out_of_range())?);
            }
            Cells::Numeric(cells, scratch) => {
                scratch.clear();
                given.map_or(Ok(()), |it| it.numeric().encode(scratch))?;
                *bytes += scratch.len();
                cells.append_option(given.map(|_| scratch));
            }
            Cells::Text(cells) => cells.append_option(given.map(Datum::text)),
            Cells::TextView(cells) => cells.append_option(given.map(Datum::text)),
            Cells::Bytes(cells) => cells.append_option(given.map(Datum::bytes)),
            Cells::BytesView(cells) => cells.append_option(given.map(Datum::bytes)),
            Cells::Uuid(cells) => match given {
                Some(uuid) => cells.append_value(uuid.bytes())?,
                None => cells.append_null(),
            },
            Cells::Interval(cells) => {
                let Interval { months, days, micros } =
                    given.map(Datum::interval).unwrap_or_default();
                let nanos = micros.checked_mul(1000).ok_or_else(|| self.ty.out_of_range())?;
                cells.push(IntervalMonthDayNano::new(months, days, nanos));
            }
            Cells::List(lengths, items) => {
                let list = given.map_or(&[][..], Datum::list);
                lengths.push(list.len());
                list.iter().try_for_each(|item| items.push(item, bytes))?;
            }
            Cells::Record(fields) => {
                for (index, field) in fields.iter_mut().enumerate() {
                    field.push(given.map_or(&Datum::Null, |row| &row.list()[index]), bytes)?;
                }
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<ArrayRef> {
        let (rows, nulls, arrow) = (self.nulls.len(), self.nulls.finish(), self.ty.arrow());
        let primitive = |values: Buffer| -> Result<ArrayRef> {
            let data = ArrayData::builder(arrow.clone()).len(rows).add_buffer(values);
            Ok(make_array(data.nulls(nulls.clone()).build()?))
        };
        Ok(match self.cells {
            Cells::Bool(mut cells) => Arc::new(cells.finish()),
            Cells::Int(cells, _) => primitive(match arrow.primitive_width() {
                Some(2) => cells.iter().map(|&value| value as i16).collect(),
                Some(4) => cells.iter().map(|&value| value as i32).collect(),
                _ => Buffer::from_vec(cells),
            })?,
            Cells::Float(cells) if self.ty == Type::Real => {
                primitive(cells.iter().map(|&value| value as f32).collect())?
            }
            Cells::Float(cells) => primitive(Buffer::from_vec(cells))?,
            Cells::Decimal(cells) => Arc::new(
                PrimitiveArray::<Decimal128Type>::new(cells.into(), nulls).with_data_type(arrow),
            ),
            Cells::Interval(cells) => primitive(Buffer::from_vec(cells))?,
            Cells::Numeric(mut cells, _) => Arc::new(cells.finish()),
            Cells::Text(mut cells) => Arc::new(cells.finish()),
            Cells::TextView(mut cells) => Arc::new(cells.finish()),
            Cells::Bytes(mut cells) => Arc::new(cells.finish()),
            Cells::BytesView(mut cells) => Arc::new(cells.finish()),
            Cells::Uuid(mut cells) => Arc::new(cells.finish()),
            Cells::List(lengths, items) => {
                let (item, offsets) =
                    (items.ty.nested_field("item"), OffsetBuffer::from_lengths(lengths));
                Arc::new(ListArray::try_new(item.into(), offsets, items.finish()?, nulls)?)
            }
            Cells::Record(fields) => {
                let names = self.ty.fields().iter().map(|(name, ty)| ty.nested_field(name));
                let columns = fields.into_iter().map(Self::finish).collect::<Result<_>>()?;
                Arc::new(StructArray::try_new_with_length(names.collect(), columns, nulls, rows)?)
            }
        })
    }
}

pub(crate) fn array_of<'a>(
    ty: &Type,
    values: impl IntoIterator<Item = Datum<'a>>,
) -> Result<ArrayRef> {
    let (mut builder, mut bytes) = (Builder::new(ty)?, 0);
    values.into_iter().try_for_each(|value| builder.push(&value, &mut bytes))?;
    builder.finish()
}
