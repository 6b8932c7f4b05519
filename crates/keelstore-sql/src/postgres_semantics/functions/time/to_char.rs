//! Formats a time or an interval with a pattern.

use std::fmt::Write;

use chrono::format::{Item as Strftime, StrftimeItems};
use chrono::{DateTime, Datelike, FixedOffset, NaiveDate};
use keelstore_core::{Result, SqlState};
use keelstore_formats::offset_text;

use super::calendar::{
    DAY, HOUR, JULIAN_1970, MINUTE, MONTHS, SECOND, WEEKDAYS, date_of, midnight,
};
use super::local_clock;
use super::pattern::{self, Case, Field, Item};
use crate::common::error::invalid_argument;
use crate::postgres_semantics::functions::{Call, Registry};
use crate::postgres_semantics::types::{Datum, Type};

pub(in crate::postgres_semantics::functions) fn roman(mut number: i64) -> String {
    let values = [1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1];
    let mut out = String::new();
    for (value, letters) in values.into_iter().zip("M CM D CD C XC L XL X IX V IV I".split(' ')) {
        out += &letters.repeat((number / value) as usize);
        number %= value;
    }
    out
}

pub(in crate::postgres_semantics::functions) fn ordinal_suffix(
    number: i64,
    is_upper: bool,
) -> String {
    let suffix = match (number.abs() % 10, number.abs() / 10 % 10) {
        (1, tens) if tens != 1 => "st",
        (2, tens) if tens != 1 => "nd",
        (3, tens) if tens != 1 => "rd",
        _ => "th",
    };
    if is_upper { suffix.to_uppercase() } else { suffix.to_owned() }
}

struct Parts {
    year: i64,
    month: i64,
    day: i64,
    micros: i64,
    /// The date, or `None` for an interval.
    date: Option<NaiveDate>,
    offset: i32,
    zone: String,
}

impl Parts {
    /// Returns a numeric field and the width that it is padded to. Returns `None` if the field is
    /// not numeric, or needs a date and there is none.
    fn number(&self, name: &str) -> Option<(i64, usize)> {
        let Self { year, month, day, micros, date, .. } = *self;
        let iso_year = || date.map(|date| i64::from(date.iso_week().year()));
        let iso_day = || date.map(|date| i64::from(date.weekday().number_from_monday()));
        let iso_week = || date.map(|date| i64::from(date.iso_week().week()));
        let day_of_year = date.map_or((year * 12 + month) * 30 + day, |date| date.ordinal().into());
        let last_digits = |year: i64| (year % 10_i64.pow(name.len() as u32), name.len());
        Some(match name {
            "HH" | "HH12" => (Some(micros / HOUR % 12).filter(|&hour| hour != 0).unwrap_or(12), 2),
            "HH24" => (micros / HOUR, 2),
            "MI" => (micros / MINUTE % 60, 2),
            "SS" => (micros / SECOND % 60, 2),
            "SSSS" | "SSSSS" => (micros / SECOND, 1),
            "YYYY" => (year, 4),
            "YYY" | "YY" | "Y" => last_digits(year),
            "IYYY" | "IYY" | "IY" | "I" => last_digits(iso_year()?),
            "CC" => (if date.is_some() { (year + 99) / 100 } else { year / 100 }, 2),
            "Q" => ((month - 1) / 3 + 1, 1),
            "MM" => (month, 2),
            "DD" => (day, 2),
            "DDD" => (day_of_year, 3),
            "IDDD" => ((iso_week()? - 1) * 7 + iso_day()?, 3),
            "D" => (iso_day()? % 7 + 1, 1),
            "ID" => (iso_day()?, 1),
            "W" => ((day - 1) / 7 + 1, 1),
            "WW" => ((day_of_year - 1) / 7 + 1, 2),
            "IW" => (iso_week()?, 2),
            "J" => (midnight(date?) / DAY + JULIAN_1970, 1),
            _ => return None,
        })
    }

    fn text(&self, field: &Field) -> Option<String> {
        let padded = |text: &str, width: usize| {
            format!("{:1$}", field.case.of(text), if field.is_compact { 0 } else { width })
        };
        let month = || self.date.map(|date| MONTHS[date.month0() as usize]);
        let weekday =
            || self.date.map(|date| WEEKDAYS[date.weekday().num_days_from_sunday() as usize]);
        let (is_afternoon, offset) =
            (self.micros / HOUR % 24 >= 12, self.date.map(|_| self.offset));
        let fraction =
            |digits: usize| format!("{:06}", self.micros.abs() % SECOND)[..digits].to_owned();
        Some(match field.name {
            "AM" | "PM" => field.case.of(if is_afternoon { "PM" } else { "AM" }),
            "A.M." | "P.M." => field.case.of(if is_afternoon { "P.M." } else { "A.M." }),
            "AD" | "BC" => self.date.map(|_| field.case.of("AD"))?,
            "A.D." | "B.C." => self.date.map(|_| field.case.of("A.D."))?,
            "MONTH" => padded(month()?, 9),
            "MON" => padded(&month()?[..3], 0),
            "DAY" => padded(weekday()?, 9),
            "DY" => padded(&weekday()?[..3], 0),
            "RM" if (self.year, self.month) == (0, 0) => String::new(),
            "RM" if self.month == 0 && self.year < 0 => padded("I", 4),
            "RM" => padded(
                &roman(if self.month > 0 { self.month } else { 12 + (self.month + 1).min(0) }),
                4,
            ),
            "MS" => fraction(3),
            "US" => fraction(6),
            "Y,YYY" => format!("{},{:03}", self.year / 1000, self.year % 1000),
            "TZ" => offset.map(|_| field.case.of(&self.zone))?,
            "OF" => offset_text(offset? / 60 * 60),
            "TZH" => offset_text(offset?)[..3].to_owned(),
            "TZM" => format!("{:02}", offset?.abs() / 60 % 60),
            "FX" => String::new(),
            name => fraction(name.strip_prefix("FF")?.parse().ok()?),
        })
    }

    fn write(&self, items: &[Item]) -> Result<String> {
        let mut out = String::new();
        for item in items {
            let field = match item {
                Item::Field(field) => field,
                Item::Literal(letter) => {
                    out.push(*letter);
                    continue;
                }
            };
            let number = self.number(field.name);
            out += &match number {
                Some((number, _)) if field.is_compact => number.to_string(),
                Some((number, width)) => format!("{number:00$}", width + usize::from(number < 0)),
                None => self.text(field).ok_or_else(|| {
                    SqlState::InvalidDatetimeFormat
                        .error(format!("an interval has no {}", field.name))
                })?,
            };
            let number = number.map(|it| it.0).or((field.name == "Y,YYY").then_some(self.year));
            out.extend(
                number.zip(field.ordinal).map(|(it, case)| ordinal_suffix(it, case == Case::Upper)),
            );
        }
        Ok(out)
    }
}

/// Whether `pattern` is in the style of C's `strftime`, such as `%Y-%m-%d`.
pub(super) fn is_strftime(pattern: &str) -> bool {
    let starts_field = |rest: &str| {
        rest.trim_start_matches(['-', '.', ':', '_']).starts_with(char::is_alphanumeric)
    };
    pattern.split('"').step_by(2).any(|unquoted| unquoted.split('%').skip(1).any(starts_field))
        && !StrftimeItems::new(pattern).any(|it| it == Strftime::Error)
}

fn to_char(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let (text, ty) = (args[1].text(), &call.args[0]);
    let items = call.compiled(text, || Ok((!is_strftime(text)).then(|| pattern::read(text))))?;
    let (mut offset, mut zone) = (0, String::new());
    if *ty == Type::TimestampTz {
        (offset, zone) =
            (call.zone().offset_at(args[0].int()), call.zone().abbreviation_at(args[0].int()));
    }
    let parts = match (&args[0], &*items) {
        _ if text.is_empty() => return Ok(Datum::Null),
        (&Datum::Interval(it), _) => {
            let (year, month) = (i64::from(it.months / 12), i64::from(it.months % 12));
            Parts { year, month, day: it.days.into(), micros: it.micros, date: None, offset, zone }
        }
        (time, _) => {
            let clock = local_clock(time.int(), ty, call.zone());
            let (date, micros) = (date_of(clock)?, clock.rem_euclid(DAY));
            let (year, month, day) = (date.year().into(), date.month().into(), date.day().into());
            Parts { year, month, day, micros, date: Some(date), offset, zone }
        }
    };
    let Some(items) = &*items else { return strftime(&parts, text) };
    Ok(parts.write(items)?.into())
}

fn strftime(parts: &Parts, pattern: &str) -> Result<Datum<'static>> {
    let utc = parts.date.map_or(0, midnight) + parts.micros - i64::from(parts.offset) * SECOND;
    let (time, mut out) = (
        DateTime::from_timestamp_micros(utc).zip(FixedOffset::east_opt(parts.offset)),
        String::new(),
    );
    let pattern = pattern.replace("%Z", &parts.zone);
    let written = time.and_then(|(time, offset)| {
        write!(out, "{}", time.with_timezone(&offset).format(&pattern)).ok()
    });
    written
        .map(|()| out.into())
        .ok_or_else(|| invalid_argument("the value lacks a field of that pattern"))
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("to_char date_format(T, pattern text) -> text for timestamp, timestamptz, interval",
        "Writes it by a pattern such as `'YYYY-MM-DD HH24:MI'`, or such as `'%Y-%m-%d'`.", |c, a| to_char(c, a));
}
