//! Dates and timestamps: ISO 8601 in its usual spellings, or a number in a declared unit.

use arrow::compute::kernels::cast_utils::string_to_datetime;
use chrono::{DateTime, NaiveDateTime, SecondsFormat, Utc};
use keelstore_core::{ColumnType, MICROS_PER_DAY, MICROS_RANGE, Value};

use super::Converted;
use super::number::scaled;
use crate::Epoch;

/// As milliseconds, smaller numbers are within about three years of 1970. As seconds, they reach the year 5138.
const DOUBTFUL_MICROS: u128 = 100_000_000_000_000;
const YEARS: &str = "it is outside the years 1 to 9999";

pub(super) fn convert(text: &str, ty: &ColumnType, epoch: Epoch) -> Converted<'static> {
    if text.as_bytes().get(4) != Some(&b'-') || text.as_bytes()[3].eq_ignore_ascii_case(&b'e') {
        let scale = match epoch {
            Epoch::Seconds => 6,
            Epoch::Unstated | Epoch::Millis => 3,
            Epoch::Micros => 0,
            Epoch::Nanos => -3,
        };
        if let Ok(number) = scaled(text, scale) {
            if *ty == ColumnType::Date {
                return Err("a number has no known unit here; write a date like 2026-03-04".into());
            }
            if epoch == Epoch::Unstated
                && (1..DOUBTFUL_MICROS).contains(&number.digits.unsigned_abs())
            {
                return Err("as milliseconds it lies near 1970, so it may be seconds; \
                 the option epoch = 's' or 'ms' says which, and in SQL to_timestamp() takes seconds"
                    .into());
            }
            let hint = |_| format!("{YEARS}; the option epoch sets a number's unit").into();
            return of_micros(number.digits, ty).map_err(hint);
        }
    }
    let time = parse(text).ok_or(match ty {
        ColumnType::Date => "expected ISO 8601, like 2026-03-04",
        _ => "expected ISO 8601, like 2026-03-04T12:30:00Z",
    })?;
    let rounding = i128::from(time.timestamp_subsec_nanos() % 1000 >= 500);
    of_micros(i128::from(time.timestamp_micros()) + rounding, ty)
}

pub(super) fn of_micros(micros: i128, ty: &ColumnType) -> Converted<'static> {
    let micros = i64::try_from(micros).ok().filter(|micros| MICROS_RANGE.contains(micros));
    match (micros.ok_or(YEARS)?, ty) {
        (micros, ColumnType::Date) if micros % MICROS_PER_DAY != 0 => {
            Err("it has a time of day".into())
        }
        (micros, ColumnType::Date) => Ok(Value::Integer(micros / MICROS_PER_DAY)),
        (micros, _) => Ok(Value::Integer(micros)),
    }
}

fn parse(text: &str) -> Option<DateTime<Utc>> {
    if let Ok(time) = string_to_datetime(&Utc, text) {
        return Some(time);
    }
    // Try the spellings that Arrow's parser does not accept: no seconds, a decimal comma, and no
    // separators.
    let text = text.replacen(',', ".", 1).replacen('T', " ", 1);
    let text = text.strip_suffix(" UTC").unwrap_or(&text);
    ["%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S%.f", "%Y%m%d %H%M%S%.f"].iter().find_map(|format| {
        // The parser takes a year of any length, which would read 03-04-26 as the year 3.
        if !text.get(..4)?.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let zoned = DateTime::parse_from_str(text, &format!("{format} %#z")).map(|t| t.to_utc());
        zoned.or_else(|_| NaiveDateTime::parse_from_str(text, format).map(|t| t.and_utc())).ok()
    })
}

pub(super) fn show(micros: i128) -> String {
    match i64::try_from(micros).ok().and_then(DateTime::from_timestamp_micros) {
        Some(time) => time.to_rfc3339_opts(SecondsFormat::AutoSi, true),
        None => format!("{micros} microseconds after 1970"),
    }
}
