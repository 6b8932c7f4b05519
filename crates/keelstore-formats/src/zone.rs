//! Time zones: their names as PostgreSQL reads them, and their offsets.
//!
//! Times are microseconds since 1970, and offsets are seconds east of Greenwich.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use keelstore_core::{Result, SqlState};

const SECOND: i64 = 1_000_000;

/// The common abbreviations, each with PostgreSQL's default offset in minutes east of Greenwich.
#[rustfmt::skip]
const ABBREVIATIONS: [(&str, i32); 49] = [
    ("UTC", 0), ("UT", 0), ("UCT", 0), ("GMT", 0), ("Z", 0), ("ZULU", 0), ("WET", 0),
    ("BST", 60), ("CET", 60), ("MET", 60), ("MEZ", 60), ("WAT", 60), ("CEST", 120), ("MEST", 120),
    ("MESZ", 120), ("EET", 120), ("IST", 120), ("SAST", 120), ("EEST", 180), ("EAT", 180),
    ("MSD", 240), ("PKT", 300), ("ICT", 420), ("HKT", 480), ("AWST", 480),
    ("JST", 540), ("KST", 540), ("ACST", 570), ("AEST", 600), ("ACDT", 630), ("AEDT", 660),
    ("NZST", 720), ("NZDT", 780), ("NDT", -150), ("ADT", -180), ("BRT", -180), ("NST", -210),
    ("AST", -240), ("EDT", -240), ("EST", -300), ("CDT", -300), ("CST", -360), ("MDT", -360),
    ("MST", -420), ("PDT", -420), ("PST", -480), ("AKDT", -480), ("AKST", -540), ("HST", -600),
];

/// The abbreviations whose offset has changed over time, each with the zone whose rules decide the
/// offset.
const CHANGED_ABBREVIATIONS: [(&str, &str); 2] =
    [("MSK", "Europe/Moscow"), ("SGT", "Asia/Singapore")];

#[derive(Clone, Debug)]
pub struct Zone {
    name: Arc<str>,
    rules: Rules,
}

#[derive(Clone, Debug)]
enum Rules {
    Fixed {
        offset: i32,
        abbreviation: Arc<str>,
    },
    Named(TimeZone),
    /// One of [`CHANGED_ABBREVIATIONS`], which is the zone's name.
    Abbreviated(TimeZone),
}

impl Default for Zone {
    fn default() -> Self {
        Self::fixed("UTC", 0, "UTC")
    }
}

/// Reads `+2`, `-02:30` or `+02:30:15` as seconds.
fn hours(text: &str) -> Option<i32> {
    let (parts, mut seconds) = (text.strip_prefix(['+', '-']).unwrap_or(text).split(':'), 0);
    for (part, (unit, limit)) in parts.zip([(3600, 24), (60, 60), (1, 60)]) {
        seconds += unit * i32::from(part.parse::<u8>().ok().filter(|&count| count < limit)?);
    }
    (text.matches(':').count() < 3).then_some(if text.starts_with('-') {
        -seconds
    } else {
        seconds
    })
}

/// An offset as PostgreSQL writes it: `+02`, `-03:30` or `+00:53:28`.
pub fn offset_text(offset: i32) -> String {
    let (sign, seconds) = (if offset < 0 { '-' } else { '+' }, offset.abs());
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (hours, 0, 0) => format!("{sign}{hours:02}"),
        (hours, minutes, 0) => format!("{sign}{hours:02}:{minutes:02}"),
        (hours, minutes, seconds) => format!("{sign}{hours:02}:{minutes:02}:{seconds:02}"),
    }
}

/// Converts microseconds to the library's timestamp, clamped to its range. That range ends a day
/// before ours, but no zone changes its offset on that day.
fn instant(micros: i64) -> Timestamp {
    let (first, last) = (Timestamp::MIN.as_second(), Timestamp::MAX.as_second());
    Timestamp::from_second(micros.div_euclid(SECOND).clamp(first, last)).expect("it is in range")
}

fn offset_of_clock(rules: &TimeZone, local: i64) -> i32 {
    match rules.to_ambiguous_timestamp(Offset::UTC.to_datetime(instant(local))).offset() {
        AmbiguousOffset::Unambiguous { offset }
        | AmbiguousOffset::Gap { before: offset, .. }
        | AmbiguousOffset::Fold { after: offset, .. } => offset.seconds(),
    }
}

/// Returns the offset that an abbreviation last had in a zone as of `utc`, or else the first offset
/// that it had later. If the zone never uses the abbreviation, returns the zone's own offset.
fn abbreviation_offset(rules: &TimeZone, abbreviation: &str, utc: i64) -> i32 {
    let mut changes =
        rules.preceding(instant(utc.saturating_add(SECOND))).chain(rules.following(instant(utc)));
    let found = changes.find(|change| change.abbreviation() == abbreviation);
    found.map_or_else(|| rules.to_offset(instant(utc)), |change| change.offset()).seconds()
}

impl Zone {
    fn fixed(name: &str, offset: i32, abbreviation: &str) -> Self {
        Self {
            name: name.into(),
            rules: Rules::Fixed { offset, abbreviation: abbreviation.into() },
        }
    }

    pub fn of_offset(offset: i32) -> Self {
        let text = offset_text(offset);
        Self::fixed(&format!("<{text}>{}", offset_text(-offset)), offset, &text)
    }

    fn named(name: &str) -> Option<Self> {
        if name.eq_ignore_ascii_case("UTC") {
            return Some(Self::default());
        }
        let rules = TimeZone::get(name).ok()?;
        Some(Self { name: rules.iana_name()?.into(), rules: Rules::Named(rules) })
    }

    /// Parses a POSIX zone such as `UTC+2` or `+02:00`, in which a positive offset is west of
    /// Greenwich.
    fn posix(text: &str) -> Option<Self> {
        let (abbreviation, rest) = match text.strip_prefix('<') {
            Some(rest) => rest.split_once('>')?,
            None => text.split_at(text.find(|c: char| !c.is_ascii_alphabetic())?),
        };
        let name = text.to_ascii_uppercase();
        Some(Self::fixed(&name, -hours(rest)?, &abbreviation.to_ascii_uppercase()))
    }

    fn or_unknown(found: Option<Self>, text: &str) -> Result<Self> {
        found.ok_or_else(|| {
            let (name, advice) = (crate::excerpt(text), "write it like 'Europe/Paris'");
            SqlState::InvalidParameterValue
                .error(format!("time zone {name:?} is unknown; {advice}"))
        })
    }

    /// The zone of `AT TIME ZONE`, where an abbreviation has one offset all year.
    pub fn of_argument(text: &str) -> Result<Self> {
        let short = ABBREVIATIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        let short = short.map(|(name, minutes)| Self::fixed(name, minutes * 60, name));
        let short = short.or_else(|| {
            let (name, zone) =
                CHANGED_ABBREVIATIONS.iter().find(|it| it.0.eq_ignore_ascii_case(text))?;
            Some(Self {
                name: (*name).into(),
                rules: Rules::Abbreviated(TimeZone::get(zone).ok()?),
            })
        });
        Self::or_unknown(short.or_else(|| Self::named(text)).or_else(|| Self::posix(text)), text)
    }

    /// The zone of `SET TIME ZONE`, where a number is hours east of Greenwich.
    pub fn of_setting(text: &str) -> Result<Self> {
        let found = match text.parse::<f64>() {
            Ok(hours) if hours.abs() < 24.0 => Some(Self::of_offset((hours * 60.0) as i32 * 60)),
            _ if text.eq_ignore_ascii_case("z") => Some(Self::default()),
            _ => Self::named(text).or_else(|| Self::posix(text)),
        };
        Self::or_unknown(found, text)
    }

    /// The zone that an Arrow timestamp is labelled with.
    pub fn of_arrow(label: &str) -> Result<Self> {
        Self::or_unknown(hours(label).map(Self::of_offset).or_else(|| Self::named(label)), label)
    }

    /// Returns the name that `SHOW TIME ZONE` shows. [`Self::of_setting`] reads it back.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn arrow_label(&self) -> Arc<str> {
        match self.fixed_offset() {
            None => self.name.clone(),
            Some(0) => "UTC".into(),
            Some(offset) if offset % 3600 == 0 => (offset_text(offset) + ":00").into(),
            Some(offset) => offset_text(offset).into(),
        }
    }

    /// Returns the zone's constant offset, or `None` if the offset depends on the date.
    pub fn fixed_offset(&self) -> Option<i32> {
        if let Rules::Fixed { offset, .. } = self.rules { Some(offset) } else { None }
    }

    pub fn offset_at(&self, utc: i64) -> i32 {
        match &self.rules {
            Rules::Fixed { offset, .. } => *offset,
            Rules::Named(rules) => rules.to_offset(instant(utc)).seconds(),
            Rules::Abbreviated(rules) => abbreviation_offset(rules, &self.name, utc),
        }
    }

    pub fn abbreviation_at(&self, utc: i64) -> String {
        match &self.rules {
            Rules::Fixed { abbreviation, .. } => abbreviation.to_string(),
            Rules::Named(rules) => rules.to_offset_info(instant(utc)).abbreviation().to_owned(),
            Rules::Abbreviated(_) => self.name.to_string(),
        }
    }

    pub fn to_local(&self, utc: i64) -> i64 {
        utc.saturating_add(i64::from(self.offset_at(utc)) * SECOND)
    }

    /// Converts a local time to UTC. As in PostgreSQL, a time that the clocks skipped has the
    /// offset from before the change, and a time that they showed twice has the offset from after
    /// it.
    pub fn to_utc(&self, local: i64) -> i64 {
        let offset = match &self.rules {
            Rules::Fixed { offset, .. } => *offset,
            Rules::Named(rules) => offset_of_clock(rules, local),
            Rules::Abbreviated(rules) => self
                .offset_at(local.saturating_sub(i64::from(offset_of_clock(rules, local)) * SECOND)),
        };
        local.saturating_sub(i64::from(offset) * SECOND)
    }
}
