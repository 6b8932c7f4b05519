//! The types that are stored as text. Each value gets the spelling that PostgreSQL shows for it.

use keelstore_core::{MICROS_PER_DAY, SqlState, Value};

use super::{Cause, Converted, jsonb};
use crate::interval::{interval_from_text, interval_text, seconds, time_of_day_text};

/// Even with an exponent, so many digits stay within what a NUMERIC can compute with.
const DIGITS_MAX: usize = 15_000;

pub(super) fn numeric(text: &str) -> Converted<'static> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let sign = if text.starts_with('-') { "-" } else { "" };
    if text.eq_ignore_ascii_case("nan") {
        return Ok(Value::Text("NaN".into()));
    } else if unsigned.eq_ignore_ascii_case("inf") || unsigned.eq_ignore_ascii_case("infinity") {
        return Ok(Value::Text(format!("{sign}Infinity").into()));
    }
    let (significand, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = significand.split_once('.').unwrap_or((significand, ""));
    let is_number = whole.len() + fraction.len() > 0
        && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
        && exponent.parse::<i64>().is_ok();
    if !is_number {
        return Err("expected a number".into());
    } else if significand.len() > DIGITS_MAX {
        return Err(Cause::new(SqlState::NumericValueOutOfRange, "it has too many digits"));
    }
    let (whole, point) =
        (whole.trim_start_matches('0'), if fraction.is_empty() { "" } else { "." });
    let mut out = String::new();
    jsonb::write_number(&format!("{sign}{whole:0>1}{point}{fraction}e{exponent}"), &mut out)?;
    Ok(Value::Text(out.into()))
}

pub(super) fn time_of_day(text: &str) -> Converted<'static> {
    let read = || {
        let text = text.to_ascii_lowercase();
        let half = [("am", 0), ("pm", 12)].into_iter().find(|(word, _)| text.ends_with(word));
        let mut parts = text[..text.len() - half.map_or(0, |_| 2)].trim_end().splitn(3, ':');
        let (mut hour, minute): (u8, u8) =
            (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        if let Some((_, start)) = half {
            hour = (hour <= 12).then_some(hour % 12 + start)?;
        }
        let micros = parts.next().map_or(Some(0), seconds)?;
        let time = (i64::from(hour) * 60 + i64::from(minute)) * 60_000_000 + micros;
        (minute < 60 && micros <= 60_000_000 && time <= MICROS_PER_DAY).then_some(time)
    };
    Ok(Value::Text(time_of_day_text(read().ok_or("expected a time of day, like 13:30:00")?).into()))
}

pub(super) fn interval(text: &str) -> Converted<'static> {
    let it = interval_from_text(text, None)
        .map_err(|_| "expected an interval, like 1 day 02:30:00 or P1DT2H")?;
    // A query computes with nanoseconds.
    it.micros.checked_mul(1000).ok_or("its hours amount to over 292 years")?;
    Ok(Value::Text(interval_text(it.months, it.days, it.micros).into()))
}
