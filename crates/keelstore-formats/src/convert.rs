//! Converts an input value to its column's type, or says why it does not fit. No value is
//! truncated, guessed or replaced with NULL.

mod array;
mod digits;
mod json;
mod jsonb;
mod list;
mod local;
mod number;
mod spelled;
#[cfg(test)]
mod tests;
mod time;
mod views;

use std::borrow::Cow;
use std::fmt;

use keelstore_core::{ColumnType, Error, MICROS_PER_DAY, SqlState, Value};

pub(crate) use array::by_kernel;
pub use array::{RawCells, convert_array, convert_column, nanos_per};
pub(crate) use digits::{DECIMAL_SCALE_MAX, Digits, FLOAT_DIGITS_MAX, is_exact};
pub(crate) use json::{JsonReader, describe_json_error, is_json};
pub use jsonb::jsonb_text;
pub(crate) use list::json_items;
pub(crate) use local::{Local, Marks, has_two_meanings, iso_time, plain_number};

use crate::{Epoch, excerpt};

/// A value as the input spelled it.
#[derive(Clone, Debug, PartialEq)]
pub enum Raw<'a> {
    Null,
    Boolean(bool),
    /// A number as its original digits, so that no precision is lost by going through a float.
    Number(Cow<'a, str>),
    /// A number from SQL. For an integer column its fraction is rounded, whereas a fraction from a
    /// file is refused.
    SqlNumber(Cow<'a, str>),
    Text(Cow<'a, str>),
    Bytes(&'a [u8]),
    /// The text of a JSON value.
    Json(Cow<'a, str>),
    /// Microseconds since 1970, from a format that has dates or timestamps.
    Time(i128),
    List(Vec<Raw<'a>>),
}

type Converted<'a> = Result<Value<'a>, Cause>;

/// Why a value does not fit.
pub(crate) struct Cause {
    pub text: Cow<'static, str>,
    /// The SQLSTATE code. `None` means that the value cannot be parsed at all.
    state: Option<SqlState>,
}

impl Cause {
    const fn new(state: SqlState, text: &'static str) -> Self {
        Self { text: Cow::Borrowed(text), state: Some(state) }
    }
}

impl<T: Into<Cow<'static, str>>> From<T> for Cause {
    fn from(text: T) -> Self {
        Self { text: text.into(), state: None }
    }
}

/// [`convert`], with an error that has its SQLSTATE.
pub fn convert_value<'a>(raw: &Raw<'a>, ty: &ColumnType, epoch: Epoch) -> Result<Value<'a>, Error> {
    to_type(raw, ty, epoch).map_err(|cause| {
        let unreadable = match ty.is_time() || matches!(ty, ColumnType::Time | ColumnType::Interval)
        {
            true => SqlState::InvalidDatetimeFormat,
            false => SqlState::InvalidTextRepresentation,
        };
        cause.state.unwrap_or(unreadable).error(describe(raw, ty, &cause.text))
    })
}

/// Converts an input value to the type `ty`. The error names the value, the type and the cause.
#[inline]
pub fn convert<'a>(raw: &Raw<'a>, ty: &ColumnType, epoch: Epoch) -> Result<Value<'a>, String> {
    to_type(raw, ty, epoch).map_err(|cause| describe(raw, ty, &cause.text))
}

#[cold]
pub(crate) fn describe(raw: &Raw, ty: &ColumnType, cause: &str) -> String {
    format!("{raw} is not a valid {ty}: {cause}")
}

#[inline]
fn to_type<'a>(raw: &Raw<'a>, ty: &ColumnType, epoch: Epoch) -> Converted<'a> {
    use ColumnType as T;
    match (raw, ty) {
        (Raw::Null, _) => Ok(Value::Null),
        (Raw::Text(text) | Raw::Number(text) | Raw::SqlNumber(text), T::Text) => {
            Ok(Value::Text(text.clone()))
        }
        (Raw::Text(text) | Raw::Number(text) | Raw::SqlNumber(text), _) if ty.is_number() => {
            number::convert(text.trim_ascii(), ty, matches!(raw, Raw::SqlNumber(_)))
        }
        (Raw::Text(text) | Raw::Number(text) | Raw::SqlNumber(text), _) if ty.is_time() => {
            time::convert(text.trim_ascii(), ty, epoch)
        }
        (Raw::Text(text), T::Time) => spelled::time_of_day(text.trim_ascii()),
        (Raw::Text(text), T::Interval) => spelled::interval(text),
        (Raw::Time(micros), _) if ty.is_time() => time::of_micros(*micros, ty),
        (Raw::Time(micros), T::Text) => Ok(Value::Text(time::show(*micros).into())),
        (Raw::Boolean(value), T::Boolean) => Ok(Value::Boolean(*value)),
        (Raw::Text(text) | Raw::Number(text) | Raw::SqlNumber(text), T::Boolean) => boolean(text),
        (Raw::Boolean(value), T::Text | T::Json | T::Jsonb) => {
            Ok(Value::Text(value.to_string().into()))
        }
        (Raw::Json(text), T::Text) => Ok(Value::Text(text.clone())),
        (Raw::Text(text) | Raw::Json(text) | Raw::Number(text) | Raw::SqlNumber(text), T::Json) => {
            Ok(json::validate(text).map(|()| Value::Text(text.clone()))?)
        }
        (
            Raw::Text(text) | Raw::Json(text) | Raw::Number(text) | Raw::SqlNumber(text),
            T::Jsonb,
        ) => Ok(Value::Text(jsonb::normalize(text)?.into())),
        (Raw::Bytes(bytes), T::Text | T::Json | T::Jsonb) => {
            let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?;
            to_type(&Raw::Text(text.into()), ty, epoch)
        }
        (Raw::Bytes(bytes), T::Bytea) => Ok(Value::Bytes((*bytes).into())),
        (Raw::Text(text), T::Bytea) => Ok(Value::Bytes(match text.strip_prefix("\\x") {
            Some(digits) => hex::decode(digits).map_err(|error| error.to_string())?.into(),
            None => text.as_bytes().to_vec().into(),
        })),
        (Raw::Bytes(bytes), T::Uuid) if bytes.len() == 16 => Ok(Value::Bytes((*bytes).into())),
        (Raw::Text(text), T::Uuid) => match uuid::Uuid::try_parse(text.trim_ascii()) {
            Ok(uuid) => Ok(Value::Bytes(uuid.as_bytes().to_vec().into())),
            Err(_) => Err("expected 32 hexadecimal digits".into()),
        },
        (Raw::List(items), T::Array(element)) => list::of_items(items, element, epoch),
        (Raw::Text(text) | Raw::Json(text), T::Array(element)) => list::parse(text, element, epoch),
        _ => Err("it is of another kind".into()),
    }
}

fn boolean(text: &str) -> Converted<'static> {
    match text.trim_ascii().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" | "1.0" => Ok(Value::Boolean(true)),
        "false" | "f" | "no" | "n" | "off" | "0" | "0.0" => Ok(Value::Boolean(false)),
        _ => Err("expected true or false".into()),
    }
}

impl fmt::Display for Raw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Boolean(value) => value.fmt(f),
            Self::Number(text) | Self::SqlNumber(text) => excerpt(text).fmt(f),
            Self::Json(text) => excerpt(text).replace(char::is_control, " ").fmt(f),
            Self::Text(text) => write!(f, "{:?}", excerpt(text)),
            Self::Bytes(bytes) => {
                write!(f, "\\x{}", excerpt(&hex::encode(&bytes[..bytes.len().min(41)])))
            }
            Self::Time(micros) if micros % i128::from(MICROS_PER_DAY) == 0 => {
                time::show(*micros).trim_end_matches("T00:00:00Z").fmt(f)
            }
            Self::Time(micros) => time::show(*micros).fmt(f),
            Self::List(items) => write!(f, "an array of {} elements", items.len()),
        }
    }
}
