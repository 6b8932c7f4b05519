//! Times of day and intervals, in PostgreSQL's text forms.

mod parse;
mod unit;

use keelstore_core::MICROS_PER_DAY;

pub use parse::{interval_from_text, seconds};
pub use unit::Unit;

const SECOND: i64 = 1_000_000;
const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = MICROS_PER_DAY;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

impl Interval {
    /// Returns the length in microseconds, at 30 days per month. Intervals are compared by this
    /// length.
    pub fn length(self) -> i128 {
        let days = i128::from(self.months) * 30 + i128::from(self.days);
        days * i128::from(MICROS_PER_DAY) + i128::from(self.micros)
    }
}

pub fn time_of_day_text(micros: i64) -> String {
    let (sign, micros) = (if micros < 0 { "-" } else { "" }, micros.unsigned_abs());
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    let text = format!("{sign}{hours:02}:{minutes:02}:{:02}.{fraction:06}", seconds % 60);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

pub fn interval_text(months: i32, days: i32, micros: i64) -> String {
    // After a negative part, a positive one shows its sign.
    let (mut parts, mut plus) = (Vec::new(), "");
    for (count, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")] {
        if count != 0 {
            let (sign, plural) =
                (if count > 0 { plus } else { "" }, if count == 1 { "" } else { "s" });
            parts.push(format!("{sign}{count} {unit}{plural}"));
            plus = if count < 0 { "+" } else { "" };
        }
    }
    if micros != 0 || parts.is_empty() {
        parts.push(format!("{}{}", if micros > 0 { plus } else { "" }, time_of_day_text(micros)));
    }
    parts.join(" ")
}
