//! The units of time that intervals and date functions name.

use super::{DAY, HOUR, MINUTE, SECOND};

/// A unit or field of a time. The units that are durations come first, from the shortest to the
/// longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    Epoch,
    Weekday,
    IsoWeekday,
    DayOfYear,
    IsoYear,
    Julian,
    Offset,
    OffsetHour,
    OffsetMinute,
}

impl Unit {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.to_ascii_lowercase().as_str() {
            "microsecond" | "microseconds" | "us" | "usec" | "usecs" | "usecond" | "useconds" => {
                Self::Microsecond
            }
            "millisecond" | "milliseconds" | "ms" | "msec" | "msecs" | "msecond" | "mseconds" => {
                Self::Millisecond
            }
            "second" | "seconds" | "s" | "sec" | "secs" => Self::Second,
            "minute" | "minutes" | "m" | "min" | "mins" => Self::Minute,
            "hour" | "hours" | "h" | "hr" | "hrs" => Self::Hour,
            "day" | "days" | "d" => Self::Day,
            "week" | "weeks" | "w" => Self::Week,
            "month" | "months" | "mon" | "mons" => Self::Month,
            "quarter" | "qtr" => Self::Quarter,
            "year" | "years" | "y" | "yr" | "yrs" => Self::Year,
            "decade" | "decades" | "dec" | "decs" => Self::Decade,
            "century" | "centuries" | "c" | "cent" => Self::Century,
            "millennium" | "millenniums" | "millennia" | "mil" | "mils" => Self::Millennium,
            "epoch" => Self::Epoch,
            "dow" => Self::Weekday,
            "isodow" => Self::IsoWeekday,
            "doy" => Self::DayOfYear,
            "isoyear" => Self::IsoYear,
            "julian" => Self::Julian,
            "timezone" => Self::Offset,
            "timezone_hour" | "timezone_h" => Self::OffsetHour,
            "timezone_minute" | "timezone_m" => Self::OffsetMinute,
            _ => return None,
        })
    }

    /// Returns the unit's length in microseconds, for units up to a day.
    pub fn micros(self) -> Option<i64> {
        [1, 1000, SECOND, MINUTE, HOUR, DAY].get(self as usize).copied()
    }

    /// Returns the unit's length in months, for a month and longer units.
    pub fn months(self) -> Option<i64> {
        [1, 3, 12, 120, 1200, 12_000]
            .get((self as usize).checked_sub(Self::Month as usize)?)
            .copied()
    }
}
