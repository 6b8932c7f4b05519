//! PostgreSQL's order of each type's values, in which NULL comes last.

use std::cmp::Ordering;

use keelstore_core::Result;

use super::json::{Node, number};
use super::{Datum, Type};

/// Flips every bit except the sign bit if the number is negative. The function is its own inverse.
fn flip_negative(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

/// Returns an integer that sorts as the float does. Both zeros are equal, and NaN is the greatest.
pub(crate) fn float_key(value: f64) -> i64 {
    flip_negative(if value.is_nan() { f64::NAN } else { value + 0.0 }.to_bits() as i64)
}

pub(crate) fn float_of_key(key: i64) -> f64 {
    f64::from_bits(flip_negative(key) as u64)
}

/// Appends a sort key, whose bytes compare as the value does. No key is a prefix of another, so
/// keys can be concatenated.
pub(crate) fn sort_key(datum: &Datum, ty: &Type, out: &mut Vec<u8>) -> Result<()> {
    out.push(if datum.is_null() { 2 } else { 1 });
    match datum {
        Datum::Null => {}
        Datum::Bool(value) => out.push((*value).into()),
        Datum::Int(value) => out.extend((value ^ i64::MIN).to_be_bytes()),
        Datum::Float(value) => out.extend((float_key(*value) ^ i64::MIN).to_be_bytes()),
        Datum::Numeric(value) => value.write_key(out),
        Datum::Interval(value) => out.extend((value.length() ^ i128::MIN).to_be_bytes()),
        Datum::Text(label) if let Type::Enum(own) = ty => {
            out.extend((own.place_of(label)? as u32).to_be_bytes())
        }
        Datum::Text(text) if ty.is_json() => json_key(text, out)?,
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

/// Appends a sort key for JSONB's order: by kind, then by size, then by the members.
fn json_key(text: &str, out: &mut Vec<u8>) -> Result<()> {
    fn string(text: &str, out: &mut Vec<u8>) -> Result<()> {
        sort_key(&text.into(), &Type::Text, out)
    }
    fn write(node: Node, out: &mut Vec<u8>) -> Result<()> {
        let kinds = ["null", "string", "number", "boolean", "array", "object"];
        out.extend(
            (1..).zip(kinds).find(|(_, kind)| *kind == node.kind()).map(|(rank, _): (u8, _)| rank),
        );
        match node {
            Node::Null => {}
            Node::String(text) => string(&text, out)?,
            Node::Number(digits) => number(digits)?.write_key(out),
            Node::Bool(value) => out.push(value.into()),
            Node::Array(items) => {
                out.extend((items.len() as u32).to_be_bytes());
                items.iter().try_for_each(|item| write(Node::by_value(item)?, out))?;
            }
            Node::Object(members) => {
                out.extend((members.len() as u32).to_be_bytes());
                for (name, value) in &members {
                    string(name, out)?;
                    write(Node::by_value(value)?, out)?;
                }
            }
        }
        Ok(())
    }
    match Node::by_value(text)? {
        // PostgreSQL stores a scalar as a one-element array, so the empty array sorts before any
        // scalar.
        Node::Array(items) if items.is_empty() => out.push(0),
        node => write(node, out)?,
    }
    Ok(())
}
