//! Operators and constructors for dates, times and intervals.
//!
//! Calendar calculations work on a *clock*, a local wall-clock time: the microseconds that a
//! TIMESTAMP would have for the same day and time of day.

mod calendar;
mod fields;
mod interval;

mod parse;
mod pattern;
mod to_char;
mod to_timestamp;

use chrono::Datelike;
use keelstore_core::{Error, MICROS_RANGE, Result};
use keelstore_formats::Zone;

pub(crate) use fields::extracted_type;
pub(super) use interval::{add_intervals, negated, scaled};
pub(crate) use keelstore_formats::{Unit, interval_from_text};
pub(super) use parse::from_text;
pub(super) use to_char::{ordinal_suffix, roman};

use super::arrays::series;
use super::{Call, Registry};
use crate::common::error::invalid_argument;
use crate::postgres_semantics::types::{Datum, Interval, Type};
use calendar::{DAY, SECOND, add_months, date_of, make_date, make_time, midnight, month_number};

/// PostgreSQL's epoch, the start of the year 2000, in microseconds since 1970.
pub(super) const YEAR_2000: i64 = 10_957 * DAY;

pub(super) fn local_clock(value: i64, ty: &Type, zone: &Zone) -> i64 {
    match ty {
        Type::Date => value * DAY,
        Type::TimestampTz => zone.to_local(value),
        _ => value,
    }
}

fn of_clock(clock: i64, ty: &Type, zone: &Zone) -> i64 {
    if *ty == Type::TimestampTz { zone.to_utc(clock) } else { clock }
}

/// Adds an interval to a time. Months and days are added in local time, so a day can have 23 hours.
fn shifted(mut time: i64, by: Interval, ty: &Type, zone: &Zone) -> Result<i64> {
    if by.months != 0 {
        time = of_clock(add_months(local_clock(time, ty, zone), by.months)?, ty, zone);
    }
    if by.days != 0 {
        let days = i64::from(by.days).saturating_mul(DAY);
        time = of_clock(local_clock(time, ty, zone).saturating_add(days), ty, zone);
    }
    time.checked_add(by.micros)
        .filter(|time| MICROS_RANGE.contains(time))
        .ok_or_else(|| ty.out_of_range())
}

fn add_interval(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let at = usize::from(call.args[0] == Type::Interval);
    let (time, by) = (args[at].int(), args[1 - at].interval());
    let by = if call.function.name == "-" { negated(by)? } else { by };
    Ok(Datum::Int(match &call.args[at] {
        Type::Time => (time + by.micros % DAY).rem_euclid(DAY),
        Type::Date => shifted(time * DAY, by, &call.result, call.zone())?,
        ty => shifted(time, by, ty, call.zone())?,
    }))
}

fn difference(micros: i64) -> Datum<'static> {
    Interval { months: 0, days: (micros / DAY) as i32, micros: micros % DAY }.into()
}

/// Returns the difference of two clocks in years, months and days. Days are borrowed using the
/// length of the earlier clock's month.
fn age(later: i64, earlier: i64) -> Result<Interval> {
    if later < earlier {
        return negated(age(earlier, later)?);
    }
    let (to, from) = (date_of(later)?, date_of(earlier)?);
    let micros = later.rem_euclid(DAY) - earlier.rem_euclid(DAY);
    let mut days = to.day() as i32 - from.day() as i32 - i32::from(micros < 0);
    let mut months = month_number(to) - month_number(from);
    while days < 0 {
        (days, months) = (days + i32::from(from.num_days_in_month()), months - 1);
    }
    Ok(Interval { months, days, micros: micros.rem_euclid(DAY) })
}

fn clock_now(call: &Call) -> i64 {
    call.zone().to_local(call.context.now)
}

fn zone_named(call: &Call, name: &str) -> Result<std::sync::Arc<Zone>> {
    call.compiled(name, || Zone::of_argument(name))
}

fn at_time_zone(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let zone = match &args[0] {
        Datum::Interval(Interval { months: 0, days: 0, micros }) if micros.abs() < DAY => {
            Zone::of_offset((micros / SECOND) as i32).into()
        }
        Datum::Interval(_) => {
            return Err(invalid_argument("a zone's offset must be less than a day"));
        }
        name => zone_named(call, name.text())?,
    };
    let time = args[1].int();
    Ok(if call.result == Type::Timestamp { zone.to_local(time) } else { zone.to_utc(time) }.into())
}

fn micros_of(seconds: f64) -> Result<i64> {
    let micros = (seconds * 1e6).round_ties_even();
    (micros.abs() < 9e18).then_some(micros as i64).ok_or_else(|| Type::Timestamp.out_of_range())
}

fn make_timestamp(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let date = make_date(args[0].int(), args[1].int(), args[2].int())?;
    let clock =
        midnight(date) + make_time(args[3].int(), args[4].int(), micros_of(args[5].float())?)?;
    Ok(Datum::Int(match args.get(6).map(Datum::text) {
        Some(name) => parse::zone_in_literal(name)?.to_utc(clock),
        None => of_clock(clock, &call.result, call.zone()),
    }))
}

fn date_bin(args: &[Datum]) -> Result<Datum<'static>> {
    let (stride, time, origin) = (args[0].interval(), args[1].int(), args[2].int());
    if stride.length() <= 0 {
        return Err(calendar::field_overflow("the stride of date_bin"));
    } else if stride.months == 0 {
        let past = i128::from(time - origin).rem_euclid(stride.length());
        return Ok(i64::try_from(i128::from(time) - past).unwrap_or(i64::MIN).into());
    } else if (stride.days, stride.micros) != (0, 0) {
        return Err(Error::unsupported("a stride of both months and days is not supported"));
    }
    let months = month_number(date_of(time)?) - month_number(date_of(origin)?);
    let months = months - months.rem_euclid(stride.months);
    let start = add_months(origin, months)?;
    Ok(if start > time { add_months(origin, months - stride.months)? } else { start }.into())
}

fn overlaps(args: &[Datum]) -> Datum<'static> {
    // If one end of a period is NULL, the other end is its start.
    let period =
        |ends: &[Datum]| match (ends[0].given().map(Datum::int), ends[1].given().map(Datum::int)) {
            (Some(a), Some(b)) => Some((a.min(b), Some(a.max(b)))),
            (a, b) => a.or(b).map(|start| (start, None)),
        };
    let answer = period(&args[..2]).zip(period(&args[2..])).and_then(|(a, b)| {
        let (first, second) = if a.0 <= b.0 { (a, b) } else { (b, a) };
        let is_inside = first.0 < second.0 && second.0 < first.1?;
        if is_inside { Some(true) } else { second.1.map(|_| first.0 == second.0) }
    });
    answer.into()
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Dates and times");
    r.add("+(date, int) -> date; +(int, date) -> date; -(date, int) -> date; -(date, date) -> int", "In days.",
        |c, a| Ok((a[0].int() + if c.function.name == "+" { a[1].int() } else { -a[1].int() }).into()));
    r.add("+ -(T, interval) -> T for timestamp, timestamptz, time; +(interval, T) -> T for timestamp, timestamptz, time; \
        + -(date, interval) -> timestamp; +(interval, date) -> timestamp",
        "Months and days are those of the session's zone.", |c, a| add_interval(c, a));
    r.add("+(date, time) -> timestamp", "That time on that day.", |_, a| Ok((a[0].int() * DAY + a[1].int()).into()));
    r.add("-(T, T) -> interval for timestamp, timestamptz, time", "In days and a time.",
        |_, a| Ok(difference(a[0].int() - a[1].int()))).total();
    r.add("age(T, T) -> interval for timestamp, timestamptz; age(T) -> interval for timestamp, timestamptz",
        "In years, months and days; with one argument, up to today.", |c, a| {
        let clock = |time: &Datum| local_clock(time.int(), &c.args[0], c.zone());
        let later = if a.len() == 2 { clock(&a[0]) } else { clock_now(c).div_euclid(DAY) * DAY };
        Ok(age(later, clock(&a[a.len() - 1]))?.into())
    }).reads_clock();
    r.add("now current_timestamp transaction_timestamp statement_timestamp() -> timestamptz",
        "When the statement began.", |c, _| Ok(c.context.now.into())).reads_clock();
    r.add("localtimestamp() -> timestamp", "Likewise on the session's clock.", |c, _| Ok(clock_now(c).into())).reads_clock();
    r.add("current_date today() -> date", "Its day.", |c, _| Ok(clock_now(c).div_euclid(DAY).into())).reads_clock();
    r.add("localtime current_time() -> time", "Its time of day.", |c, _| Ok(clock_now(c).rem_euclid(DAY).into())).reads_clock();
    r.add("clock_timestamp() -> timestamptz", "The present moment.",
        |_, _| Ok(chrono::Utc::now().timestamp_micros().into())).volatile();
    r.add("timezone(zone T, timestamptz) -> timestamp for text, interval; \
        timezone(zone T, timestamp) -> timestamptz for text, interval",
        "Also written `value AT TIME ZONE zone`.", |c, a| at_time_zone(c, a));
    r.add("make_date(year int, month int, day int) -> date", "From its fields.",
        |_, a| Ok((midnight(make_date(a[0].int(), a[1].int(), a[2].int())?) / DAY).into()));
    r.add("make_time(hour int, min int, sec float8) -> time", "Likewise.",
        |_, a| Ok(make_time(a[0].int(), a[1].int(), micros_of(a[2].float())?)?.into()));
    r.add("make_timestamp(year int, month int, mday int, hour int, min int, sec float8) -> timestamp; \
        make_timestamptz(year int, month int, mday int, hour int, min int, sec float8) -> timestamptz; \
        make_timestamptz(year int, month int, mday int, hour int, min int, sec float8, timezone text) -> timestamptz",
        "Likewise.", |c, a| make_timestamp(c, a));
    r.add("to_timestamp(float8) -> timestamptz", "From seconds since 1970.", |_, a| {
        let since_2000 = micros_of(a[0].float() - (YEAR_2000 / SECOND) as f64)?;
        Ok(since_2000.saturating_add(YEAR_2000).into())
    });
    r.add("date_bin(stride interval, T, origin T = 1970-01-01 00:00+00) -> T for timestamp, timestamptz",
        "The start of its bin.", |_, a| date_bin(a));
    r.add("overlaps(T, T, T, T) -> bool for timestamp, timestamptz, time",
        "Also written `(start, end) OVERLAPS (start, end)`.", |_, a| Ok(overlaps(a))).takes_nulls();
    r.add("isfinite(T) -> bool for date, timestamp, timestamptz, interval", "Always true.", |_, _| Ok(true.into()));
    r.add("generate_series(start T, stop T, step interval) -> setof T for timestamp, timestamptz",
        "The times up to and with `stop`.", |c, a| {
        let step = a[2].interval();
        series((a[0].int(), a[1].int()), step.length().signum() as i8, |&time| shifted(time, step, &c.args[0], c.zone()).ok())
    });
    fields::register(r);
    to_char::register(r);
    to_timestamp::register(r);
    interval::register(r);
}
