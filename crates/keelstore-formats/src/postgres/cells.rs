//! A result's cells, in text as PostgreSQL writes it or in binary.

use std::borrow::Cow;
use std::fmt::{Display, LowerExp};

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, IntervalMonthDayNanoArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, IntervalUnit, Schema, TimeUnit};
use bytes::{BufMut, BytesMut};
use chrono::DateTime;
use keelstore_core::{ColumnType, Error, MICROS_PER_DAY, MICROS_RANGE, Result, Value};

use super::{
    EPOCH_DAYS, EPOCH_MICROS, Type, array_text, column_type, element_of, field_type, numeric,
};
use crate::interval::{interval_text, time_of_day_text};
use crate::shown::unpack;
use crate::{Epoch, Shown, Zone, convert_array, offset_text};

/// A column of any Arrow type, ready to be written as its [`field_type`].
pub struct Cells {
    nulls: Option<NullBuffer>,
    ty: Type,
    kind: Kind,
    /// The zone in which a TIMESTAMPTZ is written.
    zone: Zone,
}

enum Kind {
    /// Values in a representation that a table could store.
    Stored(ArrayRef),
    /// Decimals, and whatever travels as text.
    Shown(Shown),
    Time(Int64Array),
    Interval(IntervalMonthDayNanoArray),
    List {
        offsets: Vec<i64>,
        items: Box<Cells>,
    },
}

fn cannot_send(cause: impl Display) -> Error {
    Error::invalid(format!("a value cannot be sent: {cause}"))
}

impl Cells {
    pub fn columns(schema: &Schema, batch: &RecordBatch) -> Result<Vec<Self>> {
        let columns = schema.fields().iter().zip(batch.columns());
        columns.map(|(field, array)| Self::new(field, array, field_type(field))).collect()
    }

    fn new(field: &Field, array: &ArrayRef, ty: Type) -> Result<Self> {
        use DataType as A;
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let to = |array: &ArrayRef, ty| cast_with_options(array, &ty, &strict).map_err(cannot_send);
        let kind = match (element_of(&ty), column_type(&ty), array.data_type()) {
            (_, _, A::Dictionary(..)) => return Self::new(field, &unpack(array)?, ty),
            (Some(element), _, A::List(item) | A::LargeList(item) | A::FixedSizeList(item, _)) => {
                let list = to(array, A::LargeList(item.clone()))?;
                let list = list.as_list::<i64>();
                let items = Box::new(Self::new(item, list.values(), element.clone())?);
                Kind::List { offsets: list.value_offsets().to_vec(), items }
            }
            _ if ty == Type::TIME => {
                let micros = to(&to(array, A::Time64(TimeUnit::Microsecond))?, A::Int64)?;
                Kind::Time(micros.as_primitive().clone())
            }

            _ if ty == Type::INTERVAL => {
                let parts = to(array, A::Interval(IntervalUnit::MonthDayNano))?;
                Kind::Interval(parts.as_primitive().clone())
            }
            (_, _, A::Utf8 | A::Utf8View | A::Timestamp(TimeUnit::Microsecond, _)) => {
                Kind::Stored(array.clone())
            }
            (
                _,
                None
                | Some(
                    ColumnType::Decimal { .. }
                    | ColumnType::Text
                    | ColumnType::Json
                    | ColumnType::Jsonb,
                ),
                _,
            ) => Kind::Shown(Shown::of_field(field, array)?),
            (_, Some(ours), _) => {
                let (stored, violations) = convert_array(array, &ours, Epoch::Millis, true)?;
                violations.first().map_or(Ok(()), |bad| Err(cannot_send(&bad.message)))?;
                Kind::Stored(stored)
            }
        };
        let zone = match array.data_type() {
            A::Timestamp(_, Some(label)) => Zone::of_arrow(label)?,
            _ => Zone::default(),
        };
        Ok(Self { nulls: array.logical_nulls(), ty, kind, zone })
    }

    /// Returns a cell in PostgreSQL's text format, or `None` for NULL.
    pub(super) fn text(&self, row: usize) -> Result<Option<Cow<'_, str>>> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(None);
        }
        let time = |micros| timestamp_text(micros).ok_or_else(|| cannot_send("its year"));
        Ok(Some(Cow::Owned(match &self.kind {
            Kind::Stored(array) => match (Value::at(array, row), &self.ty) {
                (Value::Text(text), _) => return Ok(Some(text)),
                (Value::Boolean(value), _) => {
                    return Ok(Some(if value { "t" } else { "f" }.into()));
                }
                (Value::Integer(days), &Type::DATE) => {
                    time(days * MICROS_PER_DAY)?[..10].to_owned()
                }
                (Value::Integer(micros), &Type::TIMESTAMP) => time(micros)?,
                (Value::Integer(micros), &Type::TIMESTAMPTZ) => {
                    zoned_text(micros, &self.zone).ok_or_else(|| cannot_send("its year"))?
                }
                (Value::Integer(value), _) => value.to_string(),
                (Value::Float(value), &Type::FLOAT4) => float_text(value as f32, 6),
                (Value::Float(value), _) => float_text(value, 15),
                (Value::Bytes(bytes), &Type::UUID) => {
                    uuid::Uuid::from_slice(&bytes).map_err(cannot_send)?.to_string()
                }
                (Value::Bytes(bytes), _) => format!("\\x{}", hex::encode(bytes)),
                (other, _) => return Err(Error::bug(format!("{other:?} is no stored cell"))),
            },
            Kind::Shown(shown) => shown.text(row)?,
            Kind::Time(micros) => time_of_day_text(micros.value(row)),
            Kind::Interval(values) => {
                let parts = values.value(row);
                interval_text(parts.months, parts.days, parts.nanoseconds / 1000)
            }
            Kind::List { offsets, items } => {
                let each = (offsets[row]..offsets[row + 1]).map(|item| items.text(item as usize));
                array_text(each.collect::<Result<Vec<_>>>()?)
            }
        })))
    }

    /// Writes a cell's length, or -1 for NULL, and then the cell.
    pub fn write(&self, row: usize, is_binary: bool, out: &mut BytesMut) -> Result<()> {
        let start = out.len();
        out.put_i32(-1);
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(());
        } else if is_binary {
            self.write_binary(row, out)?;
        } else {
            out.put_slice(self.text(row)?.unwrap_or_default().as_bytes());
        }
        let len = i32::try_from(out.len() - start - 4).map_err(cannot_send)?;
        out[start..start + 4].copy_from_slice(&len.to_be_bytes());
        Ok(())
    }

    fn write_binary(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        match &self.kind {
            Kind::Stored(array) => match (Value::at(array, row), &self.ty) {
                (Value::Text(text), &Type::NUMERIC) => numeric::write(&text, out),
                (Value::Text(text), &Type::JSONB) => {
                    out.put_u8(1);
                    out.put_slice(text.as_bytes());
                }
                (Value::Text(_), ty) if *ty == Type::RECORD || element_of(ty).is_some() => {
                    return Err(Error::unsupported(
                        "the binary format is not supported for rows and nested arrays; cast them to text",
                    ));
                }
                (Value::Text(text), _) => out.put_slice(text.as_bytes()),
                (Value::Bytes(bytes), _) => out.put_slice(&bytes),
                (Value::Boolean(value), _) => out.put_u8(value.into()),
                (Value::Integer(value), &Type::INT2) => out.put_i16(value as i16),
                (Value::Integer(value), &Type::INT4 | &Type::OID) => out.put_i32(value as i32),
                (Value::Integer(value), &Type::INT8) => out.put_i64(value),
                (Value::Integer(days), &Type::DATE) => out.put_i32((days - EPOCH_DAYS) as i32),
                (Value::Integer(micros), _) => out.put_i64(micros - EPOCH_MICROS),
                (Value::Float(value), &Type::FLOAT4) => out.put_f32(value as f32),
                (Value::Float(value), _) => out.put_f64(value),
                (other, _) => return Err(Error::bug(format!("{other:?} is no stored cell"))),
            },
            Kind::Shown(shown) if self.ty == Type::NUMERIC => {
                numeric::write(&shown.text(row)?, out)
            }
            Kind::Shown(shown) => out.put_slice(shown.text(row)?.as_bytes()),
            Kind::Time(micros) => out.put_i64(micros.value(row)),
            Kind::Interval(values) => {
                let parts = values.value(row);
                out.put_i64(parts.nanoseconds / 1000);
                out.put_i32(parts.days);
                out.put_i32(parts.months);
            }
            Kind::List { offsets, items } => {
                let mut rows = offsets[row] as usize..offsets[row + 1] as usize;
                let is_null = |item| items.nulls.as_ref().is_some_and(|nulls| nulls.is_null(item));
                out.put_i32((!rows.is_empty()).into());
                out.put_i32(rows.clone().any(is_null).into());
                out.put_u32(items.ty.oid());
                if !rows.is_empty() {
                    out.put_i32(rows.len() as i32);
                    out.put_i32(1);
                }
                rows.try_for_each(|item| items.write(item, true, out))?;
            }
        }
        Ok(())
    }
}

/// Returns the shortest text that parses back to the same float. It uses an exponent if the
/// exponent is below -4 or at least `digits`.
pub fn float_text(value: impl Display + LowerExp, digits: i32) -> String {
    let scientific = format!("{value:e}");
    match scientific.split_once('e').map(|(left, right)| (left, right.parse::<i32>())) {
        Some((left, Ok(exponent))) if !(-4..digits).contains(&exponent) => {
            format!("{left}e{exponent:+03}")
        }
        Some(_) => value.to_string(),
        None => scientific.replace("inf", "Infinity"),
    }
}

/// Formats a timestamp without a zone. Returns `None` outside the years 1 to 9999.
pub fn timestamp_text(micros: i64) -> Option<String> {
    let time =
        DateTime::from_timestamp_micros(micros).filter(|_| MICROS_RANGE.contains(&micros))?;
    Some(format!("{} {}", time.date_naive(), time_of_day_text(micros.rem_euclid(MICROS_PER_DAY))))
}

/// Formats a timestamp as local time in `zone`, with its offset. Returns `None` if the local time
/// is outside the years 1 to 9999.
pub fn zoned_text(micros: i64, zone: &Zone) -> Option<String> {
    Some(timestamp_text(zone.to_local(micros))? + &offset_text(zone.offset_at(micros)))
}
