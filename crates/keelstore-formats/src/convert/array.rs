//! Converts a whole Arrow column. An Arrow kernel is used where its result is exactly that of
//! [`convert_value`]. Other columns, and columns with a value that does not fit, are converted one
//! cell at a time.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, new_null_array};
use arrow::compute::{CastOptions, cast, cast_with_options, max, min};
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type, Int64Type, TimeUnit};
use keelstore_core::{
    Column, ColumnBuilder, ColumnType, DAYS_RANGE, Error, Given, MICROS_PER_DAY, MICROS_RANGE,
    Result, Value, Violation,
};

use super::views::views_of;
use super::{Raw, convert_value};
use crate::shown::unpack;
use crate::{Epoch, Shown};

/// [`convert_array`] for a table's column, whose name the errors then carry.
pub fn convert_column(
    array: &ArrayRef,
    column: &Column,
    epoch: Epoch,
    from_sql: bool,
) -> Result<(Given, Vec<Violation>)> {
    let place = format!("column {:?}", column.name);
    let (values, mut violations) =
        convert_array(array, &column.ty, epoch, from_sql).map_err(|error| error.at(&place))?;
    for violation in &mut violations {
        violation.message = format!("{place}: {}", violation.message);
    }
    Ok((Given::everywhere(values), violations))
}

/// Converts the array to `ty`, with NULL and a violation for each value that does not fit.
/// `from_sql` lets fractions round to integers, as an assignment does in PostgreSQL.
pub fn convert_array(
    array: &ArrayRef,
    ty: &ColumnType,
    epoch: Epoch,
    from_sql: bool,
) -> Result<(ArrayRef, Vec<Violation>)> {
    let array = &unpack(array)?;
    if let Some(converted) = by_kernel(array, ty) {
        return Ok((converted, Vec::new()));
    }
    let cells = RawCells::new(array, from_sql)?;
    let (mut builder, mut violations) = (ColumnBuilder::new(ty), Vec::new());
    for event in 0..array.len() {
        let value = cells.at(event, ty).and_then(|raw| convert_value(&raw, ty, epoch));
        builder.push(&value.unwrap_or_else(|error| {
            violations.push(Violation::of_error(event, error));
            Value::Null
        }));
    }
    Ok((builder.finish(), violations))
}

pub(crate) fn by_kernel(array: &ArrayRef, ty: &ColumnType) -> Option<ArrayRef> {
    use {ColumnType as T, DataType as A};
    let target = ty.arrow();
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let cast_to = |array: &dyn Array, to: &DataType| cast_with_options(array, to, &strict).ok();
    let in_range = |range: RangeInclusive<i64>, factor: i64| {
        let values = cast_to(array, &A::Int64)?;
        let values = values.as_primitive::<Int64Type>();
        let fits =
            |value: i64| value.checked_mul(factor).is_some_and(|value| range.contains(&value));
        let scale = || values.unary::<_, Int64Type>(|value| value.wrapping_mul(factor));
        let scaled: Int64Array = if factor == 1 { values.clone() } else { scale() };
        (min(values).is_none_or(fits) && max(values).is_none_or(fits)).then_some(())?;
        cast_to(&scaled, &target)
    };
    match (array.data_type(), ty) {
        _ if array.logical_null_count() == array.len() => {
            Some(new_null_array(&target, array.len()))
        }
        (A::Boolean, T::Boolean) | (A::FixedSizeBinary(16), T::Uuid) => Some(array.clone()),
        (A::Utf8, T::Text) => Some(Arc::new(views_of(array.as_string()))),
        (A::LargeUtf8 | A::Utf8View, T::Text)
        | (A::Binary | A::LargeBinary | A::BinaryView, T::Bytea) => cast_to(array, &target),
        (from, _) if from.is_integer() && ty.is_integer() => cast_to(array, &target),
        (A::Float32, T::Real) => {
            let one_nan = |value: f32| if value.is_nan() { f32::NAN } else { value };
            Some(Arc::new(array.as_primitive::<Float32Type>().unary::<_, Float32Type>(one_nan)))
        }
        (A::Float32 | A::Float64, T::Double) => {
            let one_nan = |value: f64| if value.is_nan() { f64::NAN } else { value };
            let wide = cast_to(array, &target)?;
            Some(Arc::new(wide.as_primitive::<Float64Type>().unary::<_, Float64Type>(one_nan)))
        }
        (A::Decimal128(_, from), T::Decimal { precision, scale }) if *from == *scale as i8 => {
            let values = array.as_primitive::<Decimal128Type>();
            values.validate_decimal_precision(*precision).ok()?;
            Some(Arc::new(values.clone().with_data_type(target)))
        }
        (A::Date32, T::Date) => in_range(DAYS_RANGE, 1),
        (A::Timestamp(unit, _), T::Timestamp | T::TimestampTz) if *unit != TimeUnit::Nanosecond => {
            in_range(MICROS_RANGE, nanos_per(*unit) / 1000)
        }
        _ => None,
    }
}

pub fn nanos_per(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1_000_000_000,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1_000,
        TimeUnit::Nanosecond => 1,
    }
}

/// Reads the cells of a column of any Arrow type as input values.
pub struct RawCells {
    shown: Shown,
    kind: Kind,
}

enum Kind {
    Boolean,
    Number {
        from_sql: bool,
    },
    Text(ArrayRef),
    Bytes(ArrayRef),
    Time {
        ticks: Int64Array,
        nanos_per_tick: i64,
    },
    List {
        offsets: Vec<i64>,
        items: Box<RawCells>,
    },
    /// Structs and maps, which are read as JSON.
    Nested,
    /// A file's times of day, in microseconds. They have the same text as in any other unit, and not the
    /// one that queries show.
    TimeOfDay(Int64Array),
    /// Other times of day, intervals and the like, which are read as their text.
    Other,
}

impl RawCells {
    pub fn new(array: &ArrayRef, from_sql: bool) -> Result<Self> {
        use DataType as A;
        let array = unpack(array)?;
        let to =
            |ty: DataType| cast(&array, &ty).map_err(|error| Error::invalid(error.to_string()));
        let time = |nanos_per_tick| -> Result<Kind> {
            Ok(Kind::Time { ticks: to(A::Int64)?.as_primitive().clone(), nanos_per_tick })
        };
        let kind = match array.data_type() {
            A::Boolean => Kind::Boolean,
            number if number.is_numeric() => Kind::Number { from_sql },
            A::Utf8 | A::LargeUtf8 | A::Utf8View => Kind::Text(to(A::Utf8View)?),
            A::Binary | A::LargeBinary | A::BinaryView | A::FixedSizeBinary(_) => {
                Kind::Bytes(to(A::BinaryView)?)
            }
            A::Date32 => time(MICROS_PER_DAY * 1000)?,
            A::Date64 => time(nanos_per(TimeUnit::Millisecond))?,
            A::Timestamp(unit, _) => time(nanos_per(*unit))?,
            A::List(item)
            | A::LargeList(item)
            | A::FixedSizeList(item, _)
            | A::ListView(item)
            | A::LargeListView(item) => {
                let list = to(A::LargeList(item.clone()))?;
                let list = list.as_list::<i64>();
                let items = Box::new(Self::new(list.values(), from_sql)?);
                Kind::List { offsets: list.value_offsets().to_vec(), items }
            }
            A::Struct(_) | A::Map(..) => Kind::Nested,
            A::Time64(TimeUnit::Microsecond) if !from_sql => {
                Kind::TimeOfDay(to(A::Int64)?.as_primitive().clone())
            }
            _ => Kind::Other,
        };
        let shown = match kind {
            Kind::TimeOfDay(_) => Shown::by_arrow(&array),
            _ => Shown::new(&array, false)?,
        };
        Ok(Self { shown, kind })
    }

    /// The cell at `row`, for a column of type `ty`.
    pub fn at(&self, row: usize, ty: &ColumnType) -> Result<Raw<'_>> {
        if self.shown.is_null(row) {
            return Ok(Raw::Null);
        }
        Ok(match (&self.kind, ty) {
            (Kind::Boolean, _) => Raw::Boolean(self.shown.text(row)? == "true"),
            (Kind::Number { from_sql: true }, _) => Raw::SqlNumber(self.shown.text(row)?.into()),
            (Kind::Number { from_sql: false }, _) => Raw::Number(self.shown.text(row)?.into()),
            (Kind::Text(texts), _) => Raw::Text(texts.as_string_view().value(row).into()),
            // Arrow's formatter refuses the end of the day, which TIME has.
            (Kind::TimeOfDay(micros), _) if micros.value(row) == MICROS_PER_DAY => {
                Raw::Text("24:00:00".into())
            }
            (Kind::Time { .. }, ColumnType::Text) | (Kind::TimeOfDay(_) | Kind::Other, _) => {
                Raw::Text(self.shown.text(row)?.into())
            }
            (Kind::Bytes(_), ColumnType::Text) if self.shown.is_uuid() => {
                Raw::Text(self.shown.text(row)?.into())
            }
            (Kind::Bytes(bytes), _) => Raw::Bytes(bytes.as_binary_view().value(row)),
            (Kind::Time { ticks, nanos_per_tick }, _) => {
                let nanos = i128::from(ticks.value(row)) * i128::from(*nanos_per_tick);
                Raw::Time((nanos + 500).div_euclid(1000))
            }
            (Kind::List { offsets, items }, ColumnType::Array(element)) => {
                let range = offsets[row] as usize..offsets[row + 1] as usize;
                Raw::List(range.map(|item| items.at(item, element)).collect::<Result<_>>()?)
            }
            (Kind::List { .. } | Kind::Nested, _) => {
                let mut json = String::new();
                self.shown.write_json(row, &mut json)?;
                Raw::Json(json.into())
            }
        })
    }
}
