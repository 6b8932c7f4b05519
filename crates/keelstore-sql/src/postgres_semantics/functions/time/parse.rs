//! Parses dates and times as PostgreSQL does with `DateStyle = 'ISO, MDY'`.

use chrono::NaiveDate;
use keelstore_core::{ColumnType, Error, Result, SqlState};
use keelstore_formats::{Raw, Zone, excerpt, seconds};

use super::calendar::{
    DAY, JULIAN_1970, MONTHS, WEEKDAYS, make_date, make_time, midnight, with_century,
};
use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::functions::cast::as_input;
use crate::postgres_semantics::types::Type;

/// Parses the zone in a time literal. There, `+02` means east of Greenwich.
pub(super) fn zone_in_literal(text: &str) -> Result<Zone> {
    let Some(digits) = text.strip_prefix(['+', '-']) else { return Zone::of_argument(text) };
    match digits.len().checked_sub(2).filter(|_| !digits.contains(':') && digits.is_ascii()) {
        Some(hours @ 1..) => Zone::of_arrow(&format!("{}:{}", &text[..=hours], &digits[hours..])),
        _ => Zone::of_arrow(text),
    }
}

fn number(text: &str) -> Option<i64> {
    text.parse::<i32>()
        .ok()
        .filter(|_| text.starts_with(|c: char| c.is_ascii_digit()))
        .map(i64::from)
}

fn is_start_of(name: &str, word: &str) -> bool {
    word.len() >= 3 && name.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
}

#[derive(Default)]
struct Fields<'a> {
    /// The numbers of the date, in the order in which they were written.
    numbers: Vec<&'a str>,
    month: Option<i64>,
    /// Midnight of the date, if the date was given as a single word.
    day: Option<i64>,
    /// The hour, the minute and the microseconds.
    time: Option<(i64, i64, i64)>,
    is_afternoon: Option<bool>,
    zone: Option<Result<Zone>>,
}

impl<'a> Fields<'a> {
    fn has_date(&self) -> bool {
        self.day.is_some() || self.numbers.len() + usize::from(self.month.is_some()) >= 3
    }

    /// Adds a word, or one part of a date between its separators.
    fn add_part(&mut self, part: &'a str, today: i64) -> Option<()> {
        let month = MONTHS.iter().position(|name| is_start_of(name, part));
        match part.to_ascii_lowercase().as_str() {
            _ if number(part).is_some() => self.numbers.push(part),
            _ if month.is_some() && self.month.is_none() => {
                self.month = month.map(|it| it as i64 + 1)
            }
            _ if WEEKDAYS.iter().any(|name| is_start_of(name, part)) => {}
            "at" | "on" | "ad" | "t" => {}
            half @ ("am" | "pm") => self.is_afternoon = Some(half == "pm"),
            "today" => self.day = Some(today),
            "tomorrow" => self.day = Some(today + DAY),
            "yesterday" => self.day = Some(today - DAY),
            "epoch" => (self.day, self.zone) = (Some(0), Some(Ok(Zone::default()))),
            "allballs" => self.time = Some((0, 0, 0)),
            julian => {
                self.day =
                    Some((number(julian.strip_prefix('j')?)? - JULIAN_1970).checked_mul(DAY)?)
            }
        }
        Some(())
    }

    /// Adds a time of day, and any suffix attached to it, such as a zone or `pm`.
    fn add_time(&mut self, word: &'a str, today: i64) -> Option<()> {
        let end =
            word.find(|c: char| !c.is_ascii_digit() && !":.,".contains(c)).unwrap_or(word.len());
        let (time, rest) = word.split_at(end);
        let parts = match time.split(':').collect::<Vec<_>>()[..] {
            [hour, minute] if !minute.contains('.') => (number(hour)?, number(minute)?, 0),
            [minute, second] => (0, number(minute)?, seconds(second)?),
            [hour, minute, second] => (number(hour)?, number(minute)?, seconds(second)?),
            _ if time.len() <= 2 && !rest.is_empty() => (number(time)?, 0, 0),
            _ if time.len() == 4 => (number(&time[..2])?, number(&time[2..])?, 0),
            _ => (number(time.get(..2)?)?, number(time.get(2..4)?)?, seconds(time.get(4..)?)?),
        };
        self.time.replace(parts).is_none().then_some(())?;
        if rest.is_empty() { Some(()) } else { self.add(rest, today, false) }
    }

    fn add(&mut self, word: &'a str, today: i64, wants_time: bool) -> Option<()> {
        let is_digit = |c: char| c.is_ascii_digit();
        let joint = word.match_indices(['T', 't']).map(|(at, _)| at).find(|&at| {
            (at == 0 || word[..at].ends_with(is_digit)) && word[at + 1..].starts_with(is_digit)
        });
        let is_time = word.split(['+', '-']).next()?.contains(':')
            || self.has_date()
            || wants_time && !word.contains(['-', '/']);
        match joint {
            Some(at) => {
                (at == 0 || self.add(&word[..at], today, false).is_some()).then_some(())?;
                self.add_time(&word[at + 1..], today)
            }
            _ if word.starts_with(is_digit) && is_time => self.add_time(word, today),
            _ if word.starts_with(is_digit)
                && matches!(word.len(), 6 | 8)
                && number(word).is_some() =>
            {
                let (year, rest) = word.split_at(word.len() - 4);
                let year =
                    number(year).map(|it| if year.len() == 2 { with_century(it) } else { it })?;
                self.day =
                    Some(midnight(make_date(year, number(&rest[..2])?, number(&rest[2..])?).ok()?));
                Some(())
            }
            _ => {
                let (mut parts, known) = (word.split(['-', '/', '.']), self.numbers.len());
                if !word.starts_with(['+', '-'])
                    && parts.all(|part| self.add_part(part, today).is_some())
                {
                    return Some(());
                }
                self.numbers.truncate(known);
                let is_name = word.contains('/') && !word.starts_with(is_digit);
                let zone = Some(zone_in_literal(word)).filter(|zone| zone.is_ok() || is_name)?;
                self.zone.replace(zone).is_none().then_some(())
            }
        }
    }

    /// Returns midnight of the date, or `None` if the fields do not form a date.
    fn date(&self) -> Option<Result<i64>> {
        let year =
            |text: &str| number(text).map(|it| if text.len() <= 2 { with_century(it) } else { it });
        let (year, month, day) = match (self.day, self.month, &self.numbers[..]) {
            (Some(day), None, []) => return Some(Ok(day)),
            (None, Some(month), [first, day]) if first.len() > 2 => {
                (year(first)?, month, number(day)?)
            }
            (None, Some(month), [day, last]) => (year(last)?, month, number(day)?),
            (None, None, [first, month, day]) if first.len() > 2 => {
                (year(first)?, number(month)?, number(day)?)
            }
            (None, None, [month, day, last]) => (year(last)?, number(month)?, number(day)?),
            (None, None, [first, day]) if first.len() == 4 && day.len() == 3 => {
                return NaiveDate::from_yo_opt(year(first)? as i32, number(day)? as u32)
                    .map(|it| Ok(midnight(it)));
            }
            _ => return None,
        };
        Some(make_date(year, month, day).map(midnight))
    }

    fn time(&self) -> Result<i64> {
        let (hour, minute, micros) = self.time.unwrap_or_default();
        let hour = match self.is_afternoon {
            Some(_) if hour > 12 => -hour,
            Some(is_afternoon) => hour % 12 + 12 * i64::from(is_afternoon),
            None => hour,
        };
        make_time(hour, minute, micros)
    }
}

/// Parses a value of the date or time type `ty`. DATE and TIMESTAMP ignore a zone in the text, and
/// DATE also ignores a time of day.
pub(in crate::postgres_semantics::functions) fn from_text(
    text: &str,
    ty: &Type,
    context: &Context,
) -> Result<i64> {
    let (text, now) = (text.trim_ascii(), context.zone.to_local(context.now));
    let lower = text.get(text.len().saturating_sub(8)..).unwrap_or_default().to_ascii_lowercase();
    if lower == "infinity" || lower.ends_with(" bc") {
        let what = if lower == "infinity" { "an infinite time" } else { "a year BC" };
        return Err(Error::unsupported(format!(
            "{what} is not supported, only the years 1 to 9999"
        )));
    }
    let (mut fields, today) = (Fields::default(), now - now.rem_euclid(DAY));
    let mut words =
        text.split(|c: char| c.is_ascii_whitespace()).flat_map(|word| match word.contains(':') {
            true => vec![word.trim_end_matches(',')],
            false => word.split(',').collect(),
        });
    let is_read =
        words.all(|word| word.is_empty() || fields.add(word, today, *ty == Type::Time).is_some());
    let clock = match (fields.date(), ty) {
        _ if lower == "now" && *ty == Type::TimestampTz => return Ok(context.now),
        _ if lower == "now" && *ty == Type::Time => return Ok(now - today),
        _ if lower == "now" => now,
        (_, Type::Time) if is_read && fields.time.is_some() => return fields.time(),
        (Some(day), Type::Date) if is_read => fields.time().and(day)?,
        (Some(day), Type::Timestamp | Type::TimestampTz) if is_read => day? + fields.time()?,
        // As in all other input, a number means milliseconds since 1970.
        (_, Type::Timestamp | Type::TimestampTz) if text.parse::<f64>().is_ok() => {
            return Ok(as_input(&Raw::Text(text.into()), &ColumnType::Timestamp)?.int());
        }
        _ => {
            let cause = format!(
                "{:?} is not a valid {ty}; write it like 2026-03-04 12:30:00",
                excerpt(text)
            );
            return Err(SqlState::InvalidDatetimeFormat.error(cause));
        }
    };
    let zone = fields.zone.transpose()?;
    Ok(match ty {
        Type::Date => clock.div_euclid(DAY),
        Type::Timestamp => clock,
        _ => zone.as_ref().unwrap_or(&context.zone).to_utc(clock),
    })
}
