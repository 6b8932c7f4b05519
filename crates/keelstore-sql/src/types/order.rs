//! PostgreSQL's order of each type's values, in which NULL comes last.

use std::cmp::Ordering;

use keelstore_core::Result;

use super::{Datum, Type};
use crate::functions::json;

/// Flips all but the sign of a negative number. It is its own inverse.
fn flip_negative(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

/// An integer that is ordered as the float is. Zero has no sign, and NaN is the greatest.
pub(crate) fn float_key(value: f64) -> i64 {
    flip_negative(if value.is_nan() { f64::NAN } else { value + 0.0 }.to_bits() as i64)
}

pub(crate) fn float_of_key(key: i64) -> f64 {
    f64::from_bits(flip_negative(key) as u64)
}

/// Adds bytes that compare as the value does. No key is the start of another, so keys can be joined.
pub(crate) fn sort_key(datum: &Datum, ty: &Type, out: &mut Vec<u8>) -> Result<()> {
    out.push(if datum.is_null() { 2 } else { 1 });
    match datum {
        Datum::Null => {}
        Datum::Bool(value) => out.push((*value).into()),
        Datum::Int(value) => out.extend((value ^ i64::MIN).to_be_bytes()),
        Datum::Float(value) => out.extend((float_key(*value) ^ i64::MIN).to_be_bytes()),
        Datum::Numeric(value) => value.write_key(out),
        Datum::Interval(value) => out.extend((value.length() ^ i128::MIN).to_be_bytes()),
        Datum::Text(text) if ty.is_json() => json::sort_key(text, out)?,
        Datum::Text(text) if *ty == Type::Char => {
            bytes_key(text.trim_end_matches(' ').as_bytes(), out)
        }
        Datum::Text(text) => bytes_key(text.as_bytes(), out),
        Datum::Bytes(bytes) => bytes_key(bytes, out),
        Datum::List(items) => {
            for (index, item) in items.iter().enumerate() {
                sort_key(item, ty.element().unwrap_or_else(|| &ty.fields()[index].1), out)?;
            }
            out.push(0);
        }
    }
    Ok(())
}

fn bytes_key(bytes: &[u8], out: &mut Vec<u8>) {
    for &byte in bytes {
        match byte {
            0 | 1 => out.extend([1, byte + 1]),
            _ => out.push(byte),
        }
    }
    out.push(0);
}

pub(crate) fn compare(a: &Datum, b: &Datum, ty: &Type) -> Result<Ordering> {
    Ok(match (a, b) {
        (Datum::Int(a), Datum::Int(b)) => a.cmp(b),
        (Datum::Float(a), Datum::Float(b)) => float_key(*a).cmp(&float_key(*b)),
        (Datum::Numeric(a), Datum::Numeric(b)) => a.cmp(b),
        (Datum::Interval(a), Datum::Interval(b)) => a.length().cmp(&b.length()),
        (Datum::Text(a), Datum::Text(b)) if *ty == Type::Text => a.cmp(b),
        _ => {
            let (mut left, mut right) = (Vec::new(), Vec::new());
            sort_key(a, ty, &mut left)?;
            sort_key(b, ty, &mut right)?;
            left.cmp(&right)
        }
    })
}
