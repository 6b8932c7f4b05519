//! Dates with slashes, dots or the month's name, and times with AM and PM.

use chrono::{Datelike, NaiveDate, NaiveTime, Weekday};

use crate::DateOrder::{self, DayFirst, MonthFirst};

/// Date formats in which the day and the month cannot be confused. `/` stands for any separator. A
/// year must have four digits.
const YEAR_FIRST_OR_NAMED: [&str; 6] =
    ["%Y/%m/%d", "%Y/%B/%d", "%d/%B/%Y", "%d %B, %Y", "%B %d, %Y", "%B/%d/%Y"];
const TIMES: [&str; 5] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M", "%H.%M.%S%.f"];
const BYTES_MAX: usize = 80;

/// Whether the text is a date without separators, like 20260304 or 20260304123000.
#[inline]
pub(super) fn is_compact(text: &str) -> bool {
    compact(text).is_some()
}

fn compact(text: &str) -> Option<NaiveDate> {
    let is_shaped = matches!(text.len(), 8 | 14)
        && matches!(text.as_bytes(), [b'1', b'9', ..] | [b'2', b'0', ..])
        && text.bytes().all(|byte| byte.is_ascii_digit());
    is_shaped.then(|| NaiveDate::parse_from_str(&text[..8], "%Y%m%d").ok())?
}

fn date<'t>(text: &'t str, format: &str) -> Option<(NaiveDate, &'t str)> {
    ["/", "-", ". ", " "].into_iter().find_map(|mark| {
        let (date, rest) = NaiveDate::parse_and_remainder(text, &format.replace('/', mark)).ok()?;
        let is_whole = !rest.starts_with(|next: char| next.is_ascii_digit());
        // A space in a format also matches none, and digits must not run together.
        let is_parted = mark != " " || format.contains("%B");
        (date.year() >= 1000 && is_whole && is_parted).then_some((date, rest))
    })
}

/// Rewrites a date or timestamp in one of these spellings as ISO 8601. Returns `None` for other
/// text. If no `order` is given, it also returns the one that the date proves, if any.
pub(crate) fn iso_time(
    text: &str,
    order: Option<DateOrder>,
) -> Result<Option<(String, Option<DateOrder>)>, &'static str> {
    if text.len() > BYTES_MAX {
        return Ok(None);
    } else if let Some(date) = compact(text).filter(|_| text.len() == 8) {
        return Ok(Some((date.to_string(), None)));
    }
    let text = text.replace(['\u{a0}', '\u{202f}'], " ");
    let (weekday, text) = match text.split_once([',', ' ']) {
        Some((word, rest)) if word.parse::<Weekday>().is_ok() => (word.parse().ok(), rest.trim()),
        _ => (None::<Weekday>, text.as_str()),
    };
    let known = YEAR_FIRST_OR_NAMED.iter().find_map(|format| date(text, format));
    let (day_first, month_first) = (date(text, "%d/%m/%Y"), date(text, "%m/%d/%Y"));
    let proven = match (known, day_first, month_first, order) {
        (None, Some(_), None, None) => Some(DayFirst),
        (None, None, Some(_), None) => Some(MonthFirst),
        _ => None,
    };
    let found = match (known, day_first, month_first, order) {
        (Some(found), ..) => found,
        (_, Some(found), _, Some(DayFirst)) | (_, _, Some(found), Some(MonthFirst)) => found,
        (_, Some(one), Some(other), _) if one != other => {
            return Err(
                "either number may be the day; the option date_order = 'dmy' or 'mdy' says which",
            );
        }
        (_, Some(found), _, None) | (_, _, Some(found), None) => found,
        (_, Some(_), ..) | (_, _, Some(_), _) => {
            return Err("its day and month are not in the order of the option date_order");
        }
        _ if has_a_short_year(text) => return Err("its year needs all four digits"),
        _ => return Ok(None),
    };
    match found {
        (date, _) if weekday.is_some_and(|day| day != date.weekday()) => {
            Err("its weekday is wrong")
        }
        (date, "") => Ok(Some((date.to_string(), proven))),
        (date, rest) => Ok(time(rest).map(|time| (format!("{date}T{time}"), proven))),
    }
}

fn has_a_short_year(text: &str) -> bool {
    let formats = ["%d/%m/%y", "%m/%d/%y", "%d/%B/%y"];
    let date = text.split(' ').next().unwrap_or_default().replace(['.', '-'], "/");
    formats.iter().any(|format| NaiveDate::parse_from_str(&date, format).is_ok())
}

/// Rewrites the time of day as ISO 8601. Its zone is passed on for the standard parser to validate.
fn time(text: &str) -> Option<String> {
    let text = text.strip_prefix([' ', ',', 'T', ':'])?.trim_start();
    let text = text.strip_prefix("at ").unwrap_or(text);
    let (time, zone) = TIMES.iter().find_map(|format| {
        let (time, rest) = NaiveTime::parse_and_remainder(text, format).ok()?;
        // Do not take the start of a zone such as `America/Lima` for AM.
        (!format.ends_with("%p") || !rest.starts_with(char::is_alphabetic)).then_some((time, rest))
    })?;
    let zone = zone.trim().trim_end_matches(" UTC");
    let zone = ["UTC", "GMT"].iter().find_map(|name| zone.strip_prefix(name)).unwrap_or(zone);
    let zone = match zone.as_bytes() {
        [sign @ (b'+' | b'-'), hour] => format!("{}0{}", *sign as char, *hour as char),
        [] | [b'Z'] | [b'+' | b'-', ..] => zone.to_owned(),
        // Accept only full zone names, because an abbreviation such as CST can mean several zones.
        _ if zone.contains('/') => format!(" {zone}"),
        _ => return None,
    };
    Some(format!("{time}{zone}"))
}
