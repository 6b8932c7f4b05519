//! Binary values from a client.

use std::borrow::Cow;
use std::error::Error;

use keelstore_core::MICROS_PER_DAY;
use postgres_protocol::types as wire;

use super::cells::timestamp_text;
use super::{EPOCH_DAYS, EPOCH_MICROS, Type, array_text, element_of, numeric};
use crate::interval::time_of_day_text;

type Read<'a> = Result<Cow<'a, str>, Box<dyn Error + Send + Sync>>;

/// Converts a binary value to text, in a spelling that the input conversion accepts.
pub fn binary_as_text<'a>(ty: &Type, bytes: &'a [u8]) -> Result<Cow<'a, str>, String> {
    read(ty, bytes).map_err(|cause| format!("it is not a valid {} in binary: {cause}", ty.name()))
}

fn read<'a>(ty: &Type, bytes: &'a [u8]) -> Read<'a> {
    let years = "it is outside the years 1 to 9999";
    Ok(Cow::Owned(match *ty {
        Type::BOOL => wire::bool_from_sql(bytes)?.to_string(),
        Type::INT2 => wire::int2_from_sql(bytes)?.to_string(),
        Type::INT4 => wire::int4_from_sql(bytes)?.to_string(),
        Type::INT8 => wire::int8_from_sql(bytes)?.to_string(),
        Type::OID => wire::oid_from_sql(bytes)?.to_string(),
        Type::FLOAT4 => format!("{:?}", wire::float4_from_sql(bytes)?),
        Type::FLOAT8 => format!("{:?}", wire::float8_from_sql(bytes)?),
        Type::NUMERIC => numeric::read(bytes).ok_or("it is malformed, or has too many digits")?,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::JSON => {
            return Ok(wire::text_from_sql(bytes)?.into());
        }
        Type::JSONB => return read(&Type::JSON, bytes.strip_prefix(&[1]).ok_or("its version")?),
        Type::BYTEA => format!("\\x{}", hex::encode(bytes)),
        Type::UUID => uuid::Uuid::from_bytes(wire::uuid_from_sql(bytes)?).to_string(),
        Type::DATE => {
            let days = i64::from(wire::date_from_sql(bytes)?) + EPOCH_DAYS;
            let micros = days.checked_mul(MICROS_PER_DAY);
            micros.and_then(timestamp_text).ok_or(years)?[..10].to_owned()
        }
        Type::TIMESTAMP | Type::TIMESTAMPTZ => {
            let micros = wire::timestamp_from_sql(bytes)?.checked_add(EPOCH_MICROS);
            let zone = if *ty == Type::TIMESTAMPTZ { "+00" } else { "" };
            micros.and_then(timestamp_text).ok_or(years)? + zone
        }
        Type::TIME => time_of_day_text(wire::time_from_sql(bytes)?),
        Type::INTERVAL => {
            let (micros, rest) = bytes.split_at_checked(8).ok_or("it is too short")?;
            let (days, months) = rest.split_at_checked(4).ok_or("it is too short")?;
            let (months, days) = (wire::int4_from_sql(months)?, wire::int4_from_sql(days)?);
            format!("{months} months {days} days {} microseconds", wire::int8_from_sql(micros)?)
        }
        _ => return array(element_of(ty).ok_or("the type is not supported")?, bytes),
    }))
}

fn array<'a>(element: &Type, mut bytes: &[u8]) -> Read<'a> {
    fn number(bytes: &mut &[u8]) -> Result<i32, &'static str> {
        let (first, rest) = bytes.split_first_chunk().ok_or("it is too short")?;
        *bytes = rest;
        Ok(i32::from_be_bytes(*first))
    }
    let [dimensions, _has_nulls, oid] = [(); 3].map(|()| number(&mut bytes));
    let count = match dimensions? {
        0 => 0,
        1 => number(&mut bytes).and_then(|count| number(&mut bytes).and(Ok(count)))?,
        _ => return Err("arrays have one dimension".into()),
    };
    let element = Type::from_oid(oid? as u32)
        .filter(|own| element_of(own).is_none())
        .unwrap_or(element.clone());
    let (mut items, mut text_bytes) = (Vec::new(), 0);
    for _ in 0..count {
        let item = match usize::try_from(number(&mut bytes)?) {
            Ok(len) => Some(read(&element, bytes.split_off(..len).ok_or("it is too short")?)?),
            Err(_) => None,
        };
        text_bytes += item.as_ref().map_or(0, |item| item.len()) + 8;
        if text_bytes > 2 * keelstore_core::limits::ROW_BYTES_MAX {
            return Err("it is past the limit of 16 MiB".into());
        }
        items.push(item);
    }
    if bytes.is_empty() { Ok(array_text(items).into()) } else { Err("it is too long".into()) }
}
