//! Maps PostgreSQL's type names to column types.

use datafusion::sql::sqlparser::ast::{
    ArrayElemTypeDef, CharacterLength, DataType, ExactNumberInfo, TimezoneInfo,
};
use keelstore_core::{CHAR_LENGTH_MAX, ColumnType, Error, Modifier, Result, SqlState};

use super::Name;

const KNOWN: &str = "BOOLEAN, SMALLINT, INT, BIGINT, SERIAL, REAL, DOUBLE PRECISION, NUMERIC, DECIMAL(p,s), \
    TEXT, VARCHAR(n), CHAR(n), BYTEA, UUID, DATE, TIME, TIMESTAMP, TIMESTAMPTZ, INTERVAL, JSON, JSONB, enums, \
    and arrays of these";

/// The limit on a text type's declared length, as in PostgreSQL.
pub(crate) const LENGTH_MAX: u64 = 10 << 20;

pub(crate) struct DeclaredType {
    pub ty: ColumnType,
    pub modifier: Option<Modifier>,
    /// A name that is no built-in type. It must be an enum's.
    pub user_type: Option<Name>,
    pub is_serial: bool,
}

pub(crate) fn no_such_type(name: impl std::fmt::Display) -> Error {
    SqlState::UndefinedObject.error(format!("{name} is not a type; the types are {KNOWN}"))
}

impl DeclaredType {
    fn plain(ty: ColumnType) -> Self {
        Self { ty, modifier: None, user_type: None, is_serial: false }
    }

    fn text(length: &CharacterLength, most: u64, modifier: fn(u32) -> Modifier) -> Result<Self> {
        match *length {
            CharacterLength::IntegerLength { length, unit: None }
                if (1..=most).contains(&length) =>
            {
                Ok(Self {
                    modifier: Some(modifier(length as u32)),
                    ..Self::plain(ColumnType::Text)
                })
            }
            _ => Err(SqlState::InvalidParameterValue
                .error(format!("the length must be from 1 to {most}"))),
        }
    }

    fn time(ty: ColumnType, places: Option<u64>) -> Self {
        Self {
            modifier: places.filter(|&it| it < 6).map(|it| Modifier::Precision(it as u8)),
            ..Self::plain(ty)
        }
    }

    pub fn of(sql: &DataType) -> Result<Self> {
        use {ColumnType as T, DataType as S, ExactNumberInfo as Digits, TimezoneInfo as Zone};
        Ok(Self::plain(match sql {
            S::Bool | S::Boolean => T::Boolean,
            S::SmallInt(None) | S::Int2(None) => T::SmallInt,
            S::Int(None) | S::Integer(None) | S::Int4(None) => T::Int,
            S::BigInt(None) | S::Int8(None) => T::BigInt,
            S::Real | S::Float4 | S::Float(Digits::Precision(1..=24)) => T::Real,
            S::DoublePrecision
            | S::Float8
            | S::Double(Digits::None)
            | S::Float(Digits::None | Digits::Precision(25..=53)) => T::Double,
            S::Decimal(digits) | S::Numeric(digits) | S::Dec(digits) => match *digits {
                Digits::None => T::Numeric,
                Digits::Precision(precision @ 1..=38) => {
                    T::Decimal { precision: precision as u8, scale: 0 }
                }
                Digits::PrecisionAndScale(precision @ 1..=38, scale)
                    if (0..=precision as i64).contains(&scale) =>
                {
                    T::Decimal { precision: precision as u8, scale: scale as u8 }
                }
                _ => {
                    return Err(Error::invalid(
                        "DECIMAL(p,s) needs p from 1 to 38 and s from 0 to p; NUMERIC alone takes any digits",
                    ));
                }
            },
            S::Text | S::Varchar(None) | S::CharacterVarying(None) | S::CharVarying(None) => {
                T::Text
            }
            S::Varchar(Some(length))
            | S::CharacterVarying(Some(length))
            | S::CharVarying(Some(length)) => {
                return Self::text(length, LENGTH_MAX, Modifier::Varchar);
            }
            S::Char(length) | S::Character(length) => {
                let one = CharacterLength::IntegerLength { length: 1, unit: None };
                return Self::text(
                    length.as_ref().unwrap_or(&one),
                    CHAR_LENGTH_MAX.into(),
                    Modifier::Char,
                );
            }
            S::Bytea => T::Bytea,
            S::Uuid => T::Uuid,
            S::Date => T::Date,
            S::Time(places, Zone::None | Zone::WithoutTimeZone) => {
                return Ok(Self::time(T::Time, *places));
            }
            S::Timestamp(places, Zone::None | Zone::WithoutTimeZone) => {
                return Ok(Self::time(T::Timestamp, *places));
            }
            S::Timestamp(places, _) => return Ok(Self::time(T::TimestampTz, *places)),
            S::Interval { fields: None, precision: None | Some(6) } => T::Interval,
            S::Interval { .. } | S::Time(..) => {
                return Err(Error::unsupported(format!(
                    "a column of the type {sql} is not supported"
                )));
            }
            S::JSON => T::Json,
            S::JSONB => T::Jsonb,
            S::Array(ArrayElemTypeDef::SquareBracket(element, _)) => {
                let element = Self::of(element)?;
                return Ok(Self { ty: T::Array(Box::new(element.ty)), ..element });
            }
            S::Custom(name, sizes) if sizes.is_empty() => {
                let name = Name::of(name)?;
                let serial = |ty| Self { is_serial: true, ..Self::plain(ty) };
                return Ok(match (name.schema.as_deref(), name.own.as_str()) {
                    (None, "smallserial" | "serial2") => serial(T::SmallInt),
                    (None, "serial" | "serial4") => serial(T::Int),
                    (None, "bigserial" | "serial8") => serial(T::BigInt),
                    _ => Self { user_type: Some(name), ..Self::plain(T::Text) },
                });
            }
            _ => return Err(no_such_type(sql)),
        }))
    }
}

/// Reads a type that has no length, as a source's input column needs.
pub(crate) fn column_type(sql: &DataType) -> Result<ColumnType> {
    match DeclaredType::of(sql)? {
        DeclaredType { ty, modifier: None, user_type: None, is_serial: false } => Ok(ty),
        DeclaredType { user_type: Some(_), .. } => Err(no_such_type(sql)),
        DeclaredType { ty, .. } => {
            Err(Error::unsupported(format!("{sql} is not supported here; use {ty}")))
        }
    }
}
