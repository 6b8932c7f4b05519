//! The Gregorian calendar, for clocks that count microseconds since 1970.

use chrono::{Datelike, NaiveDate};
use keelstore_core::{MICROS_PER_DAY, Result, SqlState};

use crate::postgres_semantics::types::Type;

pub(super) const SECOND: i64 = 1_000_000;
pub(super) const MINUTE: i64 = 60 * SECOND;
pub(super) const HOUR: i64 = 60 * MINUTE;
pub(super) const DAY: i64 = MICROS_PER_DAY;
/// The Julian day of the first of January 1970.
pub(super) const JULIAN_1970: i64 = 2_440_588;

pub(super) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub(super) const WEEKDAYS: [&str; 7] =
    ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];

pub(super) fn date_of(clock: i64) -> Result<NaiveDate> {
    let date = i32::try_from(clock.div_euclid(DAY)).ok().and_then(NaiveDate::from_epoch_days);
    date.ok_or_else(|| Type::Timestamp.out_of_range())
}

pub(super) fn midnight(date: NaiveDate) -> i64 {
    i64::from(date.to_epoch_days()) * DAY
}

pub(super) fn field_overflow(what: impl std::fmt::Display) -> keelstore_core::Error {
    SqlState::DatetimeFieldOverflow.error(format!("{what} has a field that is out of range"))
}

pub(super) fn make_date(year: i64, month: i64, day: i64) -> Result<NaiveDate> {
    let date = || {
        NaiveDate::from_ymd_opt(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?)
    };
    date().ok_or_else(|| field_overflow(format_args!("the date {year}-{month:02}-{day:02}")))
}

/// Returns a time of day in microseconds. A leap second and 24:00 are allowed.
pub(super) fn make_time(hour: i64, minute: i64, micros: i64) -> Result<i64> {
    let is_sound =
        (0..=24).contains(&hour) && (0..60).contains(&minute) && (0..=MINUTE).contains(&micros);
    let time = is_sound.then(|| hour * HOUR + minute * MINUTE + micros).filter(|&time| time <= DAY);
    time.ok_or_else(|| {
        field_overflow(format_args!("the time {hour}:{minute:02}:{:02}", micros / SECOND))
    })
}

/// Adds months to a clock. The day of the month is kept, or becomes the last day of a shorter
/// month.
pub(super) fn add_months(clock: i64, months: i32) -> Result<i64> {
    let (date, count) = (date_of(clock)?, chrono::Months::new(months.unsigned_abs()));
    let moved =
        if months < 0 { date.checked_sub_months(count) } else { date.checked_add_months(count) };
    Ok(midnight(moved.ok_or_else(|| Type::Timestamp.out_of_range())?) + clock.rem_euclid(DAY))
}

/// Returns the number of months since the year 0.
pub(super) fn month_number(date: NaiveDate) -> i32 {
    date.year() * 12 + date.month0() as i32
}

/// Expands a two-digit year to the year nearest to 2020.
pub(super) fn with_century(year: i64) -> i64 {
    year + if year < 70 { 2000 } else { 1900 }
}
