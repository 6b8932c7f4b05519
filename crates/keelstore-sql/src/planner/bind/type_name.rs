//! Resolves the type name in a cast.

use datafusion::sql::sqlparser::ast::{
    ArrayElemTypeDef, CharacterLength, DataType, ExactNumberInfo, TimezoneInfo,
};
use keelstore_core::{Result, SqlState};
use keelstore_formats::postgres;

use super::unsupported;
use crate::client::{BUILT_IN_SCHEMAS, SearchPath};
use crate::common::error::invalid_argument;
use crate::parser::{LENGTH_MAX, Name, column_type};
use crate::postgres_semantics::functions::time::Unit;
use crate::postgres_semantics::types::{DECIMAL_DIGITS_MAX, Object, Type};

const PRECISION_MAX: u64 = 1000;

pub(super) struct TypeName {
    pub ty: Type,
    /// The type modifiers in parentheses, such as a length or a precision, unless `ty` already
    /// includes them.
    pub size: Option<(i64, i64)>,
    /// An interval's first and last field.
    pub fields: Option<(Unit, Unit)>,
}

impl TypeName {
    pub fn plain(ty: Type) -> Self {
        Self { ty, size: None, fields: None }
    }

    fn text(ty: Type, length: Option<&CharacterLength>) -> Result<Self> {
        match length {
            None => Ok(Self::plain(ty)),
            Some(&CharacterLength::IntegerLength {
                length: length @ 1..=LENGTH_MAX,
                unit: None,
            }) => Ok(Self { size: Some((length as i64, 0)), ..Self::plain(ty) }),
            Some(_) => Err(invalid_argument(format!(
                "the length of a type of text must be from 1 to {LENGTH_MAX}"
            ))),
        }
    }

    fn time(ty: Type, places: Option<u64>) -> Self {
        Self {
            size: places.filter(|&places| places < 6).map(|places| (places as i64, 0)),
            ..Self::plain(ty)
        }
    }

    fn numeric(precision: u64, scale: i64) -> Result<Self> {
        if !(1..=PRECISION_MAX).contains(&precision) || scale.unsigned_abs() > PRECISION_MAX {
            return Err(invalid_argument(format!(
                "NUMERIC(p,s) needs p from 1 to {PRECISION_MAX}, and s no larger"
            )));
        } else if precision <= DECIMAL_DIGITS_MAX.into() && (0..=precision as i64).contains(&scale)
        {
            return Ok(Self::plain(Type::Decimal {
                precision: precision as u8,
                scale: scale as u8,
            }));
        }
        Ok(Self { size: Some((precision as i64, scale)), ..Self::plain(Type::Numeric) })
    }

    /// Enums are looked up in `path`.
    pub fn of(sql: &DataType, path: Option<&SearchPath>) -> Result<Self> {
        use {DataType as S, TimezoneInfo as Zone};
        Ok(match sql {
            S::Array(ArrayElemTypeDef::SquareBracket(element, _)) => {
                let element = Self::of(element, path)?;
                Self { ty: element.ty.innermost().clone().array(), ..element }
            }
            S::Decimal(digits) | S::Numeric(digits) | S::Dec(digits) => match *digits {
                ExactNumberInfo::None => Self::plain(Type::Numeric),
                ExactNumberInfo::Precision(precision) => Self::numeric(precision, 0)?,
                ExactNumberInfo::PrecisionAndScale(precision, scale) => {
                    Self::numeric(precision, scale)?
                }
            },
            S::Varchar(length) | S::CharacterVarying(length) | S::CharVarying(length) => {
                Self::text(Type::Text, length.as_ref())?
            }
            S::Char(None) | S::Character(None) => {
                Self { size: Some((1, 0)), ..Self::plain(Type::Char) }
            }
            S::Char(length) | S::Character(length) => Self::text(Type::Char, length.as_ref())?,
            S::Timestamp(places, Zone::None | Zone::WithoutTimeZone) => {
                Self::time(Type::Timestamp, *places)
            }
            S::Timestamp(places, _) => Self::time(Type::TimestampTz, *places),
            S::Time(places, Zone::None | Zone::WithoutTimeZone) => Self::time(Type::Time, *places),
            S::Interval { fields, precision } => {
                let words = fields.as_ref().map(ToString::to_string).unwrap_or_default();
                let unit = |word: Option<&str>| Unit::named(word?);
                Self {
                    fields: unit(words.split(' ').next()).zip(unit(words.rsplit(' ').next())),
                    ..Self::time(Type::Interval, *precision)
                }
            }
            S::JSONB => Self::plain(Type::Jsonb),
            S::Regclass => Self::plain(Type::Reg(Object::Class)),
            S::Custom(name, sizes) => {
                let name = Name::of(name)?;
                let built_in = Type::named(&name.own).filter(|_| {
                    name.schema.as_ref().is_none_or(|it| BUILT_IN_SCHEMAS.contains(&&**it))
                });
                let (ty, own) =
                    (built_in.or_else(|| path?.enum_type(&name).map(Type::Enum)), name.own);
                match (ty, sizes.is_empty()) {
                    (Some(ty), true) => Self::plain(ty),
                    (Some(_), false) => {
                        return unsupported(format!("this spelling of the type {sql}"));
                    }
                    _ if (0..6200)
                        .filter_map(postgres::Type::from_oid)
                        .any(|ty| ty.name() == own) =>
                    {
                        return unsupported(format!("the type {own}"));
                    }
                    _ => {
                        return Err(
                            SqlState::UndefinedObject.error(format!("type {own:?} does not exist"))
                        );
                    }
                }
            }
            _ => Self::plain(Type::from(
                &column_type(sql).or_else(|_| unsupported(format!("the type {sql}")))?,
            )),
        })
    }
}
