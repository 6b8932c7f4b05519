//! Parses an interval: `1 year 2 mons`, `3 04:05:06`, `1-2`, `@ 2 hours ago` or `P1DT2H`.

use keelstore_core::{Result, SqlState};

use super::{DAY, HOUR, Interval, MINUTE, SECOND, Unit};
use crate::excerpt;

/// Parses seconds with an optional fraction into microseconds.
pub fn seconds(text: &str) -> Option<i64> {
    let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    let fraction: f64 =
        format!("0.{fraction}0").parse().ok().filter(|_| !fraction.contains(['e', 'E']))?;
    let whole =
        whole.parse::<i32>().ok().filter(|_| whole.starts_with(|c: char| c.is_ascii_digit()))?;
    Some(i64::from(whole) * SECOND + (fraction * 1e6).round_ties_even() as i64)
}

#[derive(Default)]
struct Sum {
    months: i64,
    days: i64,
    micros: i128,
    /// The units seen so far. No unit may be given twice.
    units: Vec<Unit>,
}

impl Sum {
    /// Adds `number` of `unit`. A fraction carries into the smaller units, except that a fraction
    /// of a year is rounded to months.
    fn add(&mut self, number: &str, unit: Unit) -> Option<()> {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let whole: i64 = if ["", "+", "-"].contains(&whole) && !fraction.is_empty() {
            0
        } else {
            whole.parse().ok()?
        };
        let sign = if number.starts_with('-') { "-" } else { "" };
        let fraction: f64 = format!("{sign}0.{fraction}0").parse().ok()?;
        (!self.units.contains(&unit)).then(|| self.units.push(unit))?;
        let days = match (unit, unit.micros(), unit.months()) {
            (Unit::Day | Unit::Week, ..) => {
                let length = if unit == Unit::Week { 7 } else { 1 };
                self.days = self.days.saturating_add(whole.saturating_mul(length));
                fraction * length as f64
            }
            (_, Some(length), _) => {
                self.micros += i128::from(whole) * i128::from(length)
                    + (fraction * length as f64).round() as i128;
                0.0
            }
            (.., length) => {
                self.months = self.months.saturating_add(whole.saturating_mul(length?));
                if unit == Unit::Month {
                    fraction * 30.0
                } else {
                    self.months = self
                        .months
                        .saturating_add((fraction * length? as f64).round_ties_even() as i64);
                    0.0
                }
            }
        };
        self.days = self.days.saturating_add(days as i64);
        self.micros += (days.fract() * DAY as f64).round() as i128;
        Some(())
    }

    fn add_time(&mut self, text: &str, is_minutes: bool) -> Option<()> {
        let number = |text: &str| text.parse::<u64>().ok().map(i128::from);
        let (hours, minutes, micros) =
            match text.trim_start_matches(['+', '-']).split(':').collect::<Vec<_>>()[..] {
                [minutes, second] if is_minutes || second.contains('.') => {
                    (0, number(minutes)?, seconds(second)?)
                }
                [hours, minutes] => (number(hours)?, number(minutes)?, 0),
                [hours, minutes, second] => (number(hours)?, number(minutes)?, seconds(second)?),
                _ => return None,
            };
        (minutes < 60 && micros <= MINUTE && !self.units.contains(&Unit::Hour)).then_some(())?;
        self.units.extend([Unit::Hour, Unit::Minute, Unit::Second]);
        let all = hours * i128::from(HOUR) + minutes * i128::from(MINUTE) + i128::from(micros);
        self.micros += if text.starts_with('-') { -all } else { all };
        Some(())
    }

    fn read_iso(&mut self, text: &str) -> Option<()> {
        let (date, time) = text.split_once('T').unwrap_or((text, ""));
        for (part, is_time) in [(date, false), (time, true)] {
            for field in part.split_inclusive(|c: char| c.is_ascii_uppercase()) {
                let (number, letter) = field.split_at_checked(field.len() - 1)?;
                let unit =
                    if letter == "M" && !is_time { Unit::Month } else { Unit::named(letter)? };
                self.add(number, Some(unit).filter(|&unit| (unit < Unit::Day) == is_time)?)?;
            }
        }
        (!self.units.is_empty()).then_some(())
    }

    /// Parses the words from last to first, because the word after a number determines its unit.
    fn read(&mut self, words: &[String], (first, last): (Unit, Unit)) -> Option<()> {
        let mut unit = Some(last);
        for word in words.iter().rev() {
            let years =
                word.get(1..).and_then(|rest| rest.find('-')).map(|at| word.split_at(at + 1));
            if word.starts_with(char::is_alphabetic) {
                unit = Some(Unit::named(word)?);
            } else if word.contains(':') {
                self.add_time(word, (first, last) == (Unit::Minute, Unit::Second))?;
                unit = Some(Unit::Day);
            } else if let Some((years, months)) = years {
                months[1..].parse::<u8>().ok().filter(|&months| months < 12)?;
                self.add(years, Unit::Year)?;
                self.add(if word.starts_with('-') { months } else { &months[1..] }, Unit::Month)?;
            } else {
                self.add(word, unit?)?;
                unit = unit.filter(|&unit| unit == Unit::Hour).map(|_| Unit::Day);
            }
        }
        (!self.units.is_empty()).then_some(())
    }
}

/// Splits the text into numbers and units, which need no space between them. A sign belongs to the
/// number after it.
fn words(text: &str) -> Vec<String> {
    let (mut words, mut last) = (Vec::<String>::new(), None);
    for letter in text.chars() {
        let kind =
            (!letter.is_whitespace() && !"@,".contains(letter)).then(|| letter.is_alphabetic());
        match words.last_mut() {
            _ if kind.is_none() => {}
            Some(word) if kind == last || word == "-" || word == "+" => word.push(letter),
            _ => words.push(letter.to_string()),
        }
        last = kind;
    }
    words
}

/// Parses an interval. `fields` are the first and last unit of a qualifier, as in
/// `INTERVAL '1 2' DAY TO HOUR`. The last is the unit of a bare number, and smaller units are
/// truncated.
pub fn interval_from_text(text: &str, fields: Option<(Unit, Unit)>) -> Result<Interval> {
    let (mut sum, mut words) = (Sum::default(), words(text));
    let is_ago = words.pop_if(|last| last.eq_ignore_ascii_case("ago")).is_some();
    let (first, last) = fields.unwrap_or((Unit::Year, Unit::Second));
    let read = match text.trim_ascii().strip_prefix('P') {
        Some(iso) => sum.read_iso(iso),
        None => sum.read(&words, (first, last)),
    };
    read.ok_or_else(|| {
        let cause =
            format!("{:?} is not a valid interval; write it like '1 day 2 hours'", excerpt(text));
        SqlState::InvalidDatetimeFormat.error(cause)
    })?;
    match (last.micros(), last.months()) {
        _ if last == Unit::Second => {}
        (Some(DAY), _) => sum.micros = 0,
        (Some(length), _) => sum.micros -= sum.micros % i128::from(length),
        (_, Some(length)) => {
            (sum.months, sum.days, sum.micros) = (sum.months - sum.months % length, 0, 0)
        }
        _ => {}
    }
    let sign = if is_ago { -1 } else { 1 };
    let interval = || {
        Some(Interval {
            months: sum.months.checked_mul(sign)?.try_into().ok()?,
            days: sum.days.checked_mul(sign)?.try_into().ok()?,
            micros: (sum.micros * i128::from(sign)).try_into().ok()?,
        })
    };
    interval().ok_or_else(|| SqlState::DatetimeFieldOverflow.error("the interval is out of range"))
}
