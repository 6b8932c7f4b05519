//! Maps PostgreSQL's type names to column types.

use datafusion::sql::sqlparser::ast::{ArrayElemTypeDef, DataType, ExactNumberInfo, TimezoneInfo};
use keelstore_core::{ColumnType, Error, Result};

const KNOWN: &str = "BOOLEAN, SMALLINT, INT, BIGINT, REAL, DOUBLE PRECISION, DECIMAL(p,s), TEXT, \
    BYTEA, UUID, DATE, TIMESTAMP, TIMESTAMPTZ, JSON, and arrays of these";

pub(crate) fn column_type(sql: &DataType) -> Result<ColumnType> {
    use {ColumnType as T, DataType as S, ExactNumberInfo as Digits};
    Ok(match sql {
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
            Digits::Precision(precision @ 1..=38) => {
                T::Decimal { precision: precision as u8, scale: 0 }
            }
            Digits::PrecisionAndScale(precision @ 1..=38, scale)
                if (0..=precision as i64).contains(&scale) =>
            {
                T::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            _ => return Err(Error::invalid("DECIMAL(p,s) needs p from 1 to 38 and s from 0 to p")),
        },
        S::Text | S::Varchar(None) | S::CharacterVarying(None) => T::Text,
        S::Varchar(_) | S::CharacterVarying(_) | S::Char(_) | S::Character(_) => {
            return Err(Error::unsupported(format!(
                "{sql} is not supported, as text has no declared length; use TEXT"
            )));
        }
        S::Bytea => T::Bytea,
        S::Uuid => T::Uuid,
        S::Date => T::Date,
        S::Timestamp(None | Some(6), TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            T::Timestamp
        }
        S::Timestamp(None | Some(6), _) => T::TimestampTz,
        S::JSON => T::Json,
        S::JSONB => T::Jsonb,
        S::Array(ArrayElemTypeDef::SquareBracket(element, _)) => {
            T::Array(Box::new(column_type(element)?))
        }
        _ => {
            return Err(keelstore_core::SqlState::UndefinedObject
                .error(format!("{sql} is not a type; the types are {KNOWN}")));
        }
    })
}
