//! Parses a time with a pattern.

use std::collections::HashMap;

use chrono::format::{Parsed, StrftimeItems};
use chrono::{NaiveDate, Weekday};
use keelstore_core::{Error, Result, SqlState};
use keelstore_formats::excerpt;

use super::calendar::{
    DAY, HOUR, JULIAN_1970, MINUTE, MONTHS, SECOND, WEEKDAYS, field_overflow, make_date, make_time,
    midnight, with_century,
};
use super::pattern::{self, Field, Item};
use super::to_char::{is_strftime, roman};
use crate::postgres_semantics::functions::{Call, Registry};
use crate::postgres_semantics::types::{Datum, Type};

/// The parsed values, keyed by the name of each field's longest form.
type Values = HashMap<&'static str, i64>;

fn mismatch(text: &str, what: &str) -> Error {
    SqlState::InvalidDatetimeFormat
        .error(format!("{:?} does not fit the pattern's {what}", excerpt(text)))
}

/// Consumes the longest of `names` that the text starts with, and returns its position, counted
/// from 1.
fn name(rest: &mut &str, names: impl Iterator<Item = impl AsRef<str>>) -> Option<i64> {
    let is_next =
        |name: &str| rest.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name));
    let found = (1..).zip(names).filter(|(_, name)| is_next(name.as_ref()));
    let (place, length) =
        found.map(|(place, name)| (place, name.as_ref().len())).max_by_key(|it| it.1)?;
    *rest = &rest[length..];
    Some(place)
}

/// Consumes an integer of at most `width` digits. Returns its value and its number of digits.
fn number(rest: &mut &str, width: usize) -> Option<(i64, usize)> {
    let sign = usize::from(rest.starts_with(['+', '-']));
    let digits = rest[sign..].bytes().take(width).take_while(u8::is_ascii_digit).count();
    let value = rest[..sign + digits].parse::<i32>().ok()?;
    *rest = &rest[sign + digits..];
    Some((value.into(), digits))
}

/// Parses one field. `is_tight` means that another number follows immediately, so this field takes
/// no more than its own width.
fn field(rest: &mut &str, field: &Field, is_tight: bool) -> Option<(&'static str, i64)> {
    let mut digits =
        |width: usize| number(rest, if is_tight && !field.is_compact { width } else { usize::MAX });
    let short = |name: &&'static str| &name[..3];
    Some(match field.name {
        "AM" | "PM" | "A.M." | "P.M." => {
            ("PM", (name(rest, ["AM", "PM", "A.M.", "P.M."].iter())? - 1) % 2)
        }
        "AD" | "BC" | "A.D." | "B.C." => {
            ("BC", (name(rest, ["AD", "BC", "A.D.", "B.C."].iter())? - 1) % 2)
        }
        "MONTH" => ("MM", name(rest, MONTHS.iter())?),
        "MON" => ("MM", name(rest, MONTHS.iter().map(short))?),
        "RM" => ("MM", name(rest, (1..=12).map(roman))?),
        "DAY" => ("D", name(rest, WEEKDAYS.iter())?),
        "DY" => ("D", name(rest, WEEKDAYS.iter().map(short))?),
        "ID" => ("D", digits(1)?.0 % 7 + 1),
        "HH" | "HH12" => ("HH12", digits(2)?.0),
        "SSSS" | "SSSSS" => ("SSSS", digits(5)?.0),
        "Y,YYY" => {
            let thousands = number(rest, usize::MAX)?.0;
            *rest = rest.strip_prefix(',')?;
            ("YYYY", thousands * 1000 + number(rest, 3)?.0)
        }
        year @ ("YYYY" | "IYYY") => (year, digits(4)?.0),
        year @ ("YYY" | "YY" | "Y" | "IYY" | "IY" | "I") => {
            let year_given = match digits(year.len())? {
                (whole, 4..) => whole,
                (last @ ..100, _) => with_century(last),
                (last, _) => last + if last < 520 { 2000 } else { 1000 },
            };
            (if year.starts_with('I') { "IYYY" } else { "YYYY" }, year_given)
        }
        fraction if ["MS", "US"].contains(&fraction) || fraction.starts_with("FF") => {
            let width = fraction[2..].parse().unwrap_or(if fraction == "MS" { 3 } else { 6 });
            let (value, count) = digits(width)?;
            let unit = if fraction == "MS" { 1 } else { 10_i64.pow(6 - width as u32) };
            let micros = value * 10_i64.pow(6_u32.checked_sub(count as u32)?);
            ("US", (micros + unit / 2) / unit * unit)
        }
        own @ ("DDD" | "IDDD") => (own, digits(3)?.0),
        own @ ("D" | "W" | "Q") => (own, digits(1)?.0),
        "J" => ("J", digits(7)?.0),
        own => (own, digits(2)?.0),
    })
}

/// Parses the fields of `text`. Spaces are skipped, and a separator in the pattern matches any one
/// separator in the text.
fn values(text: &str, items: &[Item]) -> Result<Values> {
    // `extra` is how many more spaces and separators the text has had than the pattern since the
    // last field.
    let (mut rest, mut values, mut extra) = (text, Values::new(), 0);
    let skip_spaces = |rest: &mut &str| {
        let before = std::mem::replace(rest, rest.trim_start());
        (before.len() - rest.len()) as i64
    };
    for (index, item) in items.iter().enumerate() {
        let is_separator = |letter: char| !letter.is_alphanumeric();
        match (item, rest.chars().next()) {
            (_, None) => break,
            (&Item::Literal(own), Some(next))
                if if is_separator(own) { is_separator(next) } else { extra <= 0 } =>
            {
                rest = &rest[next.len_utf8()..];
            }
            (Item::Literal(_), _) => extra -= 1,
            (Item::Field(Field { name: "FX", .. }), _) => {}
            (Item::Field(Field { name: name @ ("TZ" | "OF"), .. }), _) => {
                return Err(Error::unsupported(format!(
                    "reading {name} is not supported; use TZH:TZM"
                )));
            }
            (Item::Field(own), _) => {
                extra += skip_spaces(&mut rest);
                let is_tight = match items.get(index + 1) {
                    Some(Item::Field(next)) => {
                        !next.name.starts_with(['A', 'P', 'B']) && !next.name.starts_with("MON")
                    }
                    Some(Item::Literal(next)) => next.is_ascii_digit(),
                    None => false,
                };
                if own.name == "TZH" {
                    let is_west = rest.starts_with('-')
                        || !rest.starts_with('+')
                            && extra > 0
                            && text[..text.len() - rest.len()].ends_with('-');
                    values.insert("sign", if is_west { -1 } else { 1 });
                }
                let (name, value) =
                    field(&mut rest, own, is_tight).ok_or_else(|| mismatch(text, own.name))?;
                if values.insert(name, value).is_some_and(|earlier| earlier != value) {
                    return Err(mismatch(text, &format!("two fields {name}")));
                }
                rest = if own.ordinal.is_some() { rest.get(2..).unwrap_or_default() } else { rest };
                extra = skip_spaces(&mut rest);
            }
        }
    }
    Ok(values)
}

fn day_of(values: &Values) -> Result<i64> {
    let get = |name: &str| values.get(name).copied();
    let year = match (get("YYYY").or(get("IYYY")), get("CC")) {
        _ if get("BC") == Some(1) => return Err(Type::Date.out_of_range()),
        (Some(year), Some(century)) => (century - 1) * 100 + (year - 1) % 100 + 1,
        (None, Some(century)) => (century - 1) * 100 + 1,
        (year, _) => year.unwrap_or(0),
    };
    let in_iso_year = |days: i64| {
        let first = NaiveDate::from_isoywd_opt(year as i32, 1, Weekday::Mon);
        first.map(|first| midnight(first) + days.clamp(0, 1000) * DAY)
    };
    let in_year = |day: i64| NaiveDate::from_yo_opt(year as i32, day as u32).map(midnight);
    let day =
        match (get("J"), get("IW"), get("IDDD"), get("DDD").or(get("WW").map(|week| week * 7 - 6)))
        {
            (Some(julian), ..) => (julian - JULIAN_1970).checked_mul(DAY),
            (_, Some(week), ..) => {
                in_iso_year((week - 1) * 7 + get("D").map_or(0, |day| (day + 5) % 7))
            }
            (_, _, Some(day), _) => in_iso_year(day - 1),
            (.., Some(day)) => in_year(day),
            _ => {
                let day = get("DD").or(get("W").map(|week| week * 7 - 6));
                let given = |value: Option<i64>| value.filter(|&value| value != 0).unwrap_or(1);
                Some(midnight(make_date(year, given(get("MM")), given(day))?))
            }
        };
    day.ok_or_else(|| field_overflow("the date"))
}

/// Returns the parsed clock, and its UTC offset if the text has one.
fn by_pattern(text: &str, items: &[Item]) -> Result<(i64, Option<i64>)> {
    let values = values(text, items)?;
    let get = |name: &str| values.get(name).copied().unwrap_or(0);
    let hour = match values.get("HH12").or(values.get("HH24").filter(|_| values.contains_key("PM")))
    {
        Some(hour @ 1..=12) => hour % 12 + 12 * get("PM"),
        Some(_) => return Err(mismatch(text, "clock of 12 hours; HH24 has 24")),
        None => get("HH24"),
    };
    let time = make_time(hour, get("MI"), get("SS") * SECOND)? + get("SSSS") * SECOND + get("US");
    if time >= DAY || get("SS") >= 60 || get("TZH").abs() > 15 || get("TZM") >= 60 {
        return Err(field_overflow("the time"));
    }
    let offset = values
        .get("sign")
        .or(values.get("TZM").map(|_| &1))
        .map(|sign| sign * (get("TZH").abs() * HOUR + get("TZM") * MINUTE));
    Ok((day_of(&values)? + time, offset))
}

fn by_strftime(text: &str, pattern: &str) -> Result<(i64, Option<i64>)> {
    let (mut parsed, failed) = (Parsed::new(), |_| mismatch(text, "fields"));
    chrono::format::parse(&mut parsed, text, StrftimeItems::new(pattern)).map_err(failed)?;
    let offset = parsed.offset().or(parsed.timestamp().map(|_| 0));
    let clock = match parsed.to_naive_datetime_with_offset(offset.unwrap_or(0)) {
        Ok(clock) => clock.and_utc().timestamp_micros(),
        Err(_) => midnight(parsed.to_naive_date().map_err(failed)?),
    };
    Ok((clock, offset.map(|offset| i64::from(offset) * SECOND)))
}

fn read(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let (text, pattern) = (args[0].text(), args[1].text());
    let (clock, offset) = match &*call
        .compiled(pattern, || Ok((!is_strftime(pattern)).then(|| pattern::read(pattern))))?
    {
        Some(items) => by_pattern(text, items)?,
        None => by_strftime(text, pattern)?,
    };
    Ok(Datum::Int(match offset {
        _ if call.result == Type::Date => clock.div_euclid(DAY),
        Some(offset) => clock - offset,
        None => call.zone().to_utc(clock),
    }))
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("to_date(text, pattern text) -> date; to_timestamp(text, pattern text) -> timestamptz",
        "Reads it by such a pattern.", |c, a| read(c, a));
}
