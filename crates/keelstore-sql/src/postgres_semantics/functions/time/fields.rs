//! `extract`, `date_part` and `date_trunc`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array};
use arrow::datatypes::{Date32Type, Decimal128Type, TimestampMicrosecondType};
use chrono::Datelike;
use keelstore_core::{Error, MICROS_RANGE, Result};
use keelstore_formats::Zone;

use super::Unit;
use super::calendar::{DAY, HOUR, JULIAN_1970, MINUTE, SECOND, date_of, make_date, midnight};
use super::{local_clock, zone_named};
use crate::common::error::invalid_argument;
use crate::postgres_semantics::functions::{Call, Operand, Registry};
use crate::postgres_semantics::types::{Datum, Interval, Numeric, Type};

fn given_unit(name: &Datum) -> Result<Unit> {
    let unknown = || invalid_argument(format!("{:?} is no unit of time", name.text()));
    Unit::named(name.text()).ok_or_else(unknown)
}

/// Returns the number of decimal places in `extract`'s result for this unit.
fn places(unit: Unit, of: &Type) -> u8 {
    match unit {
        Unit::Second | Unit::Epoch if *of != Type::Date => 6,
        Unit::Millisecond => 3,
        _ => 0,
    }
}

/// The result type of `extract` with a constant unit.
pub(crate) fn extracted_type(unit: Unit, of: &Type) -> Type {
    match unit {
        Unit::Julian if *of != Type::Date => Type::Numeric,
        Unit::Epoch => Type::decimal(17, places(unit, of).into()),
        _ => Type::decimal(9, places(unit, of).into()),
    }
}

fn lacks(ty: &Type, unit: &Datum) -> Error {
    Error::unsupported(format!("the unit {:?} is not supported for the type {ty}", unit.text()))
}

/// Extracts a field from a date or time. Like `field_of_interval`, it returns the digits of a
/// decimal whose scale is `Unit::places`.
fn field_of_time(unit: Unit, value: i64, ty: &Type, zone: &Zone) -> Option<i128> {
    let clock = local_clock(value, ty, zone);
    let (time, offset) =
        (clock.rem_euclid(DAY), (*ty == Type::TimestampTz).then(|| (clock - value) / SECOND));
    let field = match unit {
        Unit::Epoch if *ty == Type::Date => clock / SECOND,
        Unit::Epoch => value,
        _ if unit < Unit::Day && *ty == Type::Date => return None,
        Unit::Microsecond | Unit::Millisecond | Unit::Second => time % MINUTE,
        Unit::Minute => time / MINUTE % 60,
        Unit::Hour => {
            if *ty == Type::Time {
                value / HOUR
            } else {
                time / HOUR
            }
        }
        Unit::Offset => offset?,
        Unit::OffsetHour => offset? / 3600,
        Unit::OffsetMinute => offset? / 60 % 60,
        _ if *ty == Type::Time => return None,
        Unit::Julian => clock.div_euclid(DAY) + JULIAN_1970,
        _ => {
            let date = date_of(clock).ok()?;
            i64::from(match unit {
                Unit::Day => date.day() as i32,
                Unit::Week => date.iso_week().week() as i32,
                Unit::Month => date.month() as i32,
                Unit::Quarter => date.quarter() as i32,
                Unit::Year => date.year(),
                Unit::Decade => date.year() / 10,
                Unit::Century => (date.year() + 99) / 100,
                Unit::Millennium => (date.year() + 999) / 1000,
                Unit::Weekday => date.weekday().num_days_from_sunday() as i32,
                Unit::IsoWeekday => date.weekday().number_from_monday() as i32,
                Unit::DayOfYear => date.ordinal() as i32,
                _ => date.iso_week().year(),
            })
        }
    };
    Some(field.into())
}

fn field_of_interval(unit: Unit, Interval { months, days, micros }: Interval) -> Option<i128> {
    let (months, days) = (i64::from(months), i64::from(days));
    Some(i128::from(match unit {
        // A year has 365.25 days here, so count in quarters of a day.
        Unit::Epoch => {
            let quarters = months / 12 * 1461 + 4 * (months % 12 * 30 + days);
            return Some(i128::from(quarters) * i128::from(DAY / 4) + i128::from(micros));
        }
        Unit::Microsecond | Unit::Millisecond | Unit::Second => micros % MINUTE,
        Unit::Minute => micros / MINUTE % 60,
        Unit::Hour => micros / HOUR,
        Unit::Day => days,
        Unit::Month => months % 12,
        Unit::Quarter => months % 12 / 3 + 1,
        _ => months / unit.months()?,
    }))
}

fn extract(call: &Call, args: &[Datum]) -> Result<Numeric> {
    let (unit, ty) = (given_unit(&args[0])?, &call.args[1]);
    let digits = match args[1] {
        Datum::Interval(interval) => field_of_interval(unit, interval),
        _ => field_of_time(unit, args[1].int(), ty, call.zone()),
    };
    let field = Numeric::of_decimal(digits.ok_or_else(|| lacks(ty, &args[0]))?, places(unit, ty));
    if unit != Unit::Julian || *ty == Type::Date {
        return Ok(field);
    }
    let time = local_clock(args[1].int(), ty, call.zone()).rem_euclid(DAY);
    Ok(field.add(&Numeric::from(time).divide(&DAY.into())?))
}

fn extract_all(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let (unit, ty) = (given_unit(&operands[0].constant()?).ok()?, &call.args[1]);
    let field = |value: i64| field_of_time(unit, value, ty, call.zone()).ok_or(());
    let fields: Decimal128Array = match (call.result.digits().map(|_| ty)?, &operands[1].array) {
        (Type::Date, days) => {
            days.as_primitive::<Date32Type>().try_unary(|days| field(days.into()))
        }
        (_, times) => times
            .as_primitive_opt::<TimestampMicrosecondType>()?
            .try_unary::<_, Decimal128Type, _>(field),
    }
    .ok()?;
    Some(Arc::new(fields.with_data_type(call.result.arrow())))
}

fn truncated_clock(unit: Unit, clock: i64) -> Option<i64> {
    if let Some(length) = unit.micros() {
        return Some(clock - clock.rem_euclid(length));
    }
    let date = date_of(clock).ok()?;
    let (year, month) = (i64::from(date.year()), i64::from(date.month0()));
    let (year, month) = match unit {
        Unit::Week => {
            return Some(midnight(date) - i64::from(date.weekday().num_days_from_monday()) * DAY);
        }
        Unit::Month | Unit::Quarter => (year, month - month % unit.months()?),
        Unit::Year | Unit::Decade => (year - year % (unit.months()? / 12), 0),
        _ => (year - (year - 1) % (unit.months()? / 12), 0),
    };
    make_date(year, month + 1, 1).ok().map(midnight)
}

/// Truncates a time to `unit`. Units shorter than a day keep the UTC offset, so that the two
/// occurrences of a repeated hour stay separate when clocks go back.
fn truncated(unit: Unit, time: i64, ty: &Type, zone: &Zone) -> Option<i64> {
    let clock = local_clock(time, ty, zone);
    let start = truncated_clock(unit, clock)?;
    Some(if unit >= Unit::Day && *ty == Type::TimestampTz {
        zone.to_utc(start)
    } else {
        start - (clock - time)
    })
}

fn date_trunc(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let (unit, ty) = (given_unit(&args[0])?, &call.args[1]);
    let zone = args.get(2).map(|name| zone_named(call, name.text())).transpose()?;
    let result =
        match (&args[1], unit.micros(), unit.months()) {
            (&Datum::Interval(it), _, Some(months)) => Some(
                Interval { months: it.months - it.months % months as i32, ..Interval::default() }
                    .into(),
            ),
            (&Datum::Interval(it), Some(DAY), _) => Some(Interval { micros: 0, ..it }.into()),
            (&Datum::Interval(it), length, _) => length
                .map(|length| Interval { micros: it.micros - it.micros % length, ..it }.into()),
            (time, ..) => truncated(unit, time.int(), ty, zone.as_deref().unwrap_or(call.zone()))
                .map(Datum::Int),
        };
    result.ok_or_else(|| lacks(ty, &args[0]))
}

fn date_trunc_all(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let (unit, ty) = (given_unit(&operands[0].constant()?).ok()?, &call.args[1]);
    let zone = match operands.get(2) {
        Some(name) => Zone::of_argument(name.constant()?.text()).ok()?,
        None => call.zone().clone(),
    };
    let times = operands[1].array.as_primitive_opt::<TimestampMicrosecondType>()?;
    let start =
        |time| truncated(unit, time, ty, &zone).filter(|start| MICROS_RANGE.contains(start));
    let starts =
        times.try_unary::<_, TimestampMicrosecondType, _>(|time| start(time).ok_or(())).ok()?;
    Some(Arc::new(starts.with_data_type(ty.arrow())))
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("extract(unit text, T) -> numeric for date, time, timestamp, timestamptz, interval",
        "Written `extract(unit FROM value)`, with a unit such as `year`, `week`, `dow` or `epoch`.",
        |c, a| Ok(extract(c, a)?.into())).kernel(extract_all);
    r.add("date_part datepart(unit text, T) -> float8 for time, timestamp, timestamptz, interval",
        "Likewise, as a float.", |c, a| Ok(extract(c, a)?.to_float().into()));
    r.add("date_trunc datetrunc(unit text, T) -> T for timestamp, timestamptz, interval; \
        date_trunc(unit text, timestamptz, zone text) -> timestamptz",
        "The start of its hour, day or other unit, in the session's zone or the one given.",
        |c, a| date_trunc(c, a)).kernel(date_trunc_all);
}
