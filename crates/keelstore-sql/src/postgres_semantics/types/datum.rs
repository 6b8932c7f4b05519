//! One value of any type.

use std::borrow::Cow;

use keelstore_core::Value;
pub(crate) use keelstore_formats::Interval;

use super::Numeric;

/// A value, whose meaning depends on its SQL type. The accessors panic on the wrong variant, which
/// the binder's type checks rule out.
#[derive(Clone, Debug, Default)]
pub(crate) enum Datum<'a> {
    #[default]
    Null,
    Bool(bool),
    /// An integer, a date's days since 1970, or the microseconds of a time or a timestamp.
    Int(i64),
    Float(f64),
    Numeric(Numeric),
    /// Text or JSON.
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Interval(Interval),
    /// An array's elements, or a row's fields.
    List(Vec<Datum<'a>>),
}

macro_rules! accessors {
    ($($name:ident: $variant:ident($value:ident) -> $ty:ty = $result:expr;)+) => {
        $(pub fn $name(&self) -> $ty {
            match self {
                Self::$variant($value) => $result,
                other => unreachable!("{other:?} is no {}", stringify!($variant)),
            }
        })+
    };
}

impl<'a> Datum<'a> {
    accessors! {
        bool: Bool(value) -> bool = *value;
        int: Int(value) -> i64 = *value;
        float: Float(value) -> f64 = *value;
        numeric: Numeric(value) -> &Numeric = value;
        text: Text(value) -> &str = value;
        bytes: Bytes(value) -> &[u8] = value;
        interval: Interval(value) -> Interval = *value;
        list: List(value) -> &[Self] = value;
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// Returns the value, or `None` if it is NULL.
    pub fn given(&self) -> Option<&Self> {
        Some(self).filter(|datum| !datum.is_null())
    }

    /// Returns the value without copying its text or bytes.
    pub fn borrowed(&self) -> Datum<'_> {
        match self {
            Self::Text(text) => Datum::Text(Cow::Borrowed(text)),
            Self::Bytes(bytes) => Datum::Bytes(Cow::Borrowed(bytes)),
            Self::List(items) => Datum::List(items.iter().map(Self::borrowed).collect()),
            other => other.clone(),
        }
    }

    pub fn into_owned(self) -> Datum<'static> {
        match self {
            Self::Null => Datum::Null,
            Self::Bool(value) => Datum::Bool(value),
            Self::Int(value) => Datum::Int(value),
            Self::Float(value) => Datum::Float(value),
            Self::Numeric(value) => Datum::Numeric(value),
            Self::Text(text) => Datum::Text(text.into_owned().into()),
            Self::Bytes(bytes) => Datum::Bytes(bytes.into_owned().into()),
            Self::Interval(value) => Datum::Interval(value),
            Self::List(items) => Datum::List(items.into_iter().map(Self::into_owned).collect()),
        }
    }

    /// Returns the value's approximate size in memory.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Text(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                Self::Numeric(number) => number
                    .finite()
                    .map_or(0, |finite| finite.as_bigint_and_scale().0.bits() as usize / 8),
                Self::List(items) => items.iter().map(Self::memory_bytes).sum(),
                _ => 0,
            }
    }

    /// Converts a value that input parsing has produced. `scale` is the scale to use for a decimal.
    pub fn of_value(value: Value<'a>, scale: u8) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Boolean(value) => Self::Bool(value),
            Value::Integer(value) => Self::Int(value),
            Value::Float(value) => Self::Float(value),
            Value::Decimal(digits) => Self::Numeric(Numeric::of_decimal(digits, scale)),
            Value::Text(text) => Self::Text(text),
            Value::Bytes(bytes) => Self::Bytes(bytes),
            Value::List(items) => {
                items.into_iter().map(|item| Self::of_value(item, scale)).collect()
            }
        }
    }
}

macro_rules! conversions {
    ($($ty:ty => $variant:ident,)+) => {
        $(impl<'a> From<$ty> for Datum<'a> {
            fn from(value: $ty) -> Self {
                Self::$variant(value.into())
            }
        })+
    };
}

conversions! {
    bool => Bool,
    i32 => Int,
    i64 => Int,
    f64 => Float,
    Numeric => Numeric,
    String => Text,
    &'a str => Text,
    Cow<'a, str> => Text,
    Vec<u8> => Bytes,
    &'a [u8] => Bytes,
    Interval => Interval,
}

impl From<usize> for Datum<'_> {
    fn from(count: usize) -> Self {
        Self::Int(count as i64)
    }
}

impl<'a, T: Into<Datum<'a>>> From<Option<T>> for Datum<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<'a, T: Into<Datum<'a>>> FromIterator<T> for Datum<'a> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
