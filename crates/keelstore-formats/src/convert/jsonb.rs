//! The canonical text of a JSONB value, as in PostgreSQL: an object keeps the last member of each
//! name, shorter names come first, numbers have no exponent, and spacing is normalized.

use std::iter::repeat_n;

use jiter::{Jiter, JiterError, Peek};
use keelstore_core::limits::NESTING_MAX;
use keelstore_core::{Error, SqlState};

use super::json::TOO_DEEP;
use super::{Cause, describe_json_error};
use crate::shown::write_string;

/// The largest exponent allowed. Numbers are written out in full, so without a limit a few bytes of
/// input could become very many.
const EXPONENT_MAX: i64 = 1000;
const EXPONENT_TOO_LARGE: &str = "a number's exponent is past the limit of 1,000";

struct Refusal(Cause);

impl From<JiterError> for Refusal {
    fn from(error: JiterError) -> Self {
        Self(describe_json_error(error).into())
    }
}

/// Rewrites JSON as JSONB shows it.
pub fn jsonb_text(json: &str) -> Result<String, Error> {
    normalize(json).map_err(|cause| {
        let state = cause.state.unwrap_or(SqlState::InvalidTextRepresentation);
        state.error(format!("the JSON cannot be read: {}", cause.text))
    })
}

pub(super) fn normalize(json: &str) -> Result<String, Cause> {
    let mut out = String::with_capacity(json.len());
    write_document(Jiter::new(json.as_bytes()), &mut out).map_err(|Refusal(cause)| cause)?;
    Ok(out)
}

fn write_document(mut reader: Jiter, out: &mut String) -> Result<(), Refusal> {
    let first = reader.peek()?;
    write_value(&mut reader, first, 0, out)?;
    Ok(reader.finish()?)
}

fn write_value(
    reader: &mut Jiter,
    at: Peek,
    depth: usize,
    out: &mut String,
) -> Result<(), Refusal> {
    match at {
        Peek::Array | Peek::Object if depth == NESTING_MAX => {
            return Err(Refusal(Cause::new(SqlState::ProgramLimitExceeded, TOO_DEEP)));
        }
        Peek::Null => out.push_str(reader.known_null().map(|()| "null")?),
        Peek::True | Peek::False => {
            out.push_str(if reader.known_bool(at)? { "true" } else { "false" })
        }
        Peek::String => write_string(reader.known_str()?, out),
        Peek::Array => {
            out.push('[');
            let mut next = reader.known_array()?;
            while let Some(item) = next {
                write_value(reader, item, depth + 1, out)?;
                next = reader.array_step()?;
                out.push_str(if next.is_some() { ", " } else { "" });
            }
            out.push(']');
        }
        Peek::Object => write_object(reader, depth, out)?,
        _ => {
            let number = reader.known_number_bytes(at)?;
            write_number(str::from_utf8(number).expect("a number is ASCII"), out)
                .map_err(Refusal)?;
        }
    }
    Ok(())
}

fn write_object(reader: &mut Jiter, depth: usize, out: &mut String) -> Result<(), Refusal> {
    let (mut members, mut values) = (Vec::new(), String::new());
    let mut next = reader.known_object()?.map(str::to_owned);
    while let Some(name) = next {
        let (value, start) = (reader.peek()?, values.len());
        write_value(reader, value, depth + 1, &mut values)?;
        members.push((name, start..values.len()));
        next = reader.next_key()?.map(str::to_owned);
    }
    // The sort is stable, so the member that was written last is the one that stays.
    members.reverse();
    members.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    members.dedup_by(|(a, _), (b, _)| a == b);
    out.push('{');
    for (index, (name, value)) in members.into_iter().enumerate() {
        out.push_str(if index > 0 { ", " } else { "" });
        write_string(&name, out);
        out.extend([": ", &values[value]]);
    }
    out.push('}');
    Ok(())
}

/// Writes a number without its exponent, by moving the decimal point. Every digit that ends up
/// after the point is kept.
pub(super) fn write_number(number: &str, out: &mut String) -> Result<(), Cause> {
    let unsigned = number.trim_start_matches('-');
    let (significand, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let exponent = exponent.parse().ok().filter(|it| (-EXPONENT_MAX..=EXPONENT_MAX).contains(it));
    let Some(exponent) = exponent else {
        return Err(Cause::new(SqlState::NumericValueOutOfRange, EXPONENT_TOO_LARGE));
    };
    if number.starts_with('-') && significand.contains(|digit| !matches!(digit, '0' | '.')) {
        out.push('-');
    }
    if exponent == 0 {
        out.push_str(significand);
        return Ok(());
    }
    let (whole, fraction) = significand.split_once('.').unwrap_or((significand, ""));
    let zeros = |count: i64| repeat_n('0', count.max(0) as usize);
    let digits = zeros(-exponent).chain(whole.chars()).chain(fraction.chars());
    let digits: String = digits.chain(zeros(exponent - fraction.len() as i64)).collect();
    let (whole, fraction) = digits.split_at(whole.len() + exponent.max(0) as usize);
    out.push_str(&whole[whole.find(|digit| digit != '0').unwrap_or(whole.len() - 1)..]);
    if !fraction.is_empty() {
        out.extend([".", fraction]);
    }
    Ok(())
}
