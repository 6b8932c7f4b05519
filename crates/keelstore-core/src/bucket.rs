//! Time buckets, in UTC.

use arrow::array::{Array, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Date32Type, Int64Type};
use chrono::{DateTime, Datelike};

use crate::{ColumnId, MICROS_PER_DAY, MICROS_RANGE, Micros};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grain {
    Hour,
    Day,
    Month,
    Year,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionBy {
    pub grain: Grain,
    pub column: ColumnId,
}

impl Grain {
    pub const BY_NAME: [(&str, Self); 4] =
        [("hour", Self::Hour), ("day", Self::Day), ("month", Self::Month), ("year", Self::Year)];

    /// Returns the start of the bucket that contains `time`.
    pub fn start(self, time: Micros) -> Micros {
        let time = time.0.clamp(*MICROS_RANGE.start(), *MICROS_RANGE.end());
        let date = || DateTime::from_timestamp_micros(time).expect("it is in range");
        let days_before = match self {
            Self::Hour => return Micros(time - time.rem_euclid(MICROS_PER_DAY / 24)),
            Self::Day => 0,
            Self::Month => date().day0(),
            Self::Year => date().ordinal0(),
        };
        Micros((time.div_euclid(MICROS_PER_DAY) - i64::from(days_before)) * MICROS_PER_DAY)
    }

    /// Returns the start of the bucket after the one that contains `time`.
    pub fn end(self, time: Micros) -> Micros {
        let longest = match self {
            Self::Hour => MICROS_PER_DAY / 24,
            Self::Day => MICROS_PER_DAY,
            Self::Month => 31 * MICROS_PER_DAY,
            Self::Year => 366 * MICROS_PER_DAY,
        };
        match self.start(time).0 + longest {
            later if later > *MICROS_RANGE.end() => Micros(MICROS_RANGE.end() + 1),
            later => self.start(Micros(later)),
        }
    }
}

/// Converts a column of dates or timestamps to microseconds since 1970.
pub(crate) fn micros(times: &dyn Array) -> Int64Array {
    match times.as_primitive_opt::<Date32Type>() {
        Some(days) => days.unary(|days| i64::from(days).wrapping_mul(MICROS_PER_DAY)),
        None => {
            let micros = cast(times, &DataType::Int64).expect("a timestamp is a number");
            micros.as_primitive::<Int64Type>().clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_begin_where_the_calendar_says() {
        let at =
            |text: &str| Micros(DateTime::parse_from_rfc3339(text).unwrap().timestamp_micros());
        for (time, starts) in [
            (
                "2024-02-29T13:59:59.9Z",
                ["2024-02-29T13", "2024-02-29T00", "2024-02-01T00", "2024-01-01T00"],
            ),
            (
                "1969-12-31T23:30:00Z",
                ["1969-12-31T23", "1969-12-31T00", "1969-12-01T00", "1969-01-01T00"],
            ),
        ] {
            for ((_, grain), start) in Grain::BY_NAME.into_iter().zip(starts) {
                assert_eq!(grain.start(at(time)), at(&format!("{start}:00:00Z")));
                let end = grain.end(at(time));
                assert_eq!(
                    [grain.start(Micros(end.0 - 1)), grain.start(end)],
                    [grain.start(at(time)), end]
                );
            }
        }
    }
}
