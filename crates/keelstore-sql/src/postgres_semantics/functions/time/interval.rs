//! Arithmetic on intervals. A fraction of a month becomes days, at 30 days per month, and a
//! fraction of a day becomes hours.

use keelstore_core::Result;

use super::calendar::{DAY, HOUR, MINUTE};
use super::micros_of;
use crate::common::error::division_by_zero;
use crate::postgres_semantics::functions::Registry;
use crate::postgres_semantics::types::{Datum, Interval, Type};

pub(super) fn checked(months: i64, days: i64, micros: i128) -> Result<Interval> {
    let interval = || {
        Some(Interval {
            months: months.try_into().ok()?,
            days: days.try_into().ok()?,
            micros: micros.try_into().ok()?,
        })
    };
    interval().ok_or_else(|| Type::Interval.out_of_range())
}

pub(in crate::postgres_semantics::functions) fn add_intervals(
    a: Interval,
    b: Interval,
) -> Result<Interval> {
    let sum = |a: i32, b: i32| i64::from(a) + i64::from(b);
    checked(
        sum(a.months, b.months),
        sum(a.days, b.days),
        i128::from(a.micros) + i128::from(b.micros),
    )
}

pub(in crate::postgres_semantics::functions) fn negated(it: Interval) -> Result<Interval> {
    checked(-i64::from(it.months), -i64::from(it.days), -i128::from(it.micros))
}

/// Multiplies or divides an interval. `scale` applies the operation to one field.
pub(in crate::postgres_semantics::functions) fn scaled(
    it: Interval,
    scale: impl Fn(f64) -> f64,
) -> Result<Interval> {
    let to_micros = |value: f64| (value * 1e6).round_ties_even() / 1e6;
    let (months, days) = (scale(it.months.into()), scale(it.days.into()));
    let month_days = to_micros(months.fract() * 30.0);
    let seconds = to_micros((days.fract() + month_days.fract()) * 86_400.0);
    let micros = (scale(it.micros as f64) + seconds % 86_400.0 * 1e6).round_ties_even();
    if !micros.is_finite() {
        return Err(Type::Interval.out_of_range());
    }
    let days = days.trunc() + month_days.trunc() + (seconds / 86_400.0).trunc();
    checked(months as i64, days as i64, micros as i128)
}

/// Carries whole units from a field into the next larger field, and gives both the same sign.
fn carry(greater: i64, lesser: i64, unit: i64) -> (i64, i64) {
    let all = i128::from(greater) * i128::from(unit) + i128::from(lesser);
    ((all / i128::from(unit)) as i64, (all % i128::from(unit)) as i64)
}

fn justify(name: &str, it: Interval) -> Result<Interval> {
    let (mut months, mut days, mut micros) = (it.months.into(), it.days.into(), it.micros);
    if name == "justify_interval" {
        (months, days) = (0, months * 30 + days);
    }
    if name != "justify_days" {
        (days, micros) = carry(days, micros, DAY);
    }
    if name != "justify_hours" {
        (months, days) = carry(months, days, 30);
    }
    checked(months, days, micros.into())
}

fn make_interval(args: &[Datum]) -> Result<Interval> {
    let int = |nth: usize| args[nth].int();
    let micros = i128::from(int(4) * HOUR)
        + i128::from(int(5) * MINUTE)
        + i128::from(micros_of(args[6].float())?);
    checked(int(0) * 12 + int(1), int(2) * 7 + int(3), micros)
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Intervals");
    r.add("+ -(interval, interval) -> interval", "Field by field.", |c, a| {
        let other = if c.function.name == "-" { negated(a[1].interval())? } else { a[1].interval() };
        Ok(add_intervals(a[0].interval(), other)?.into())
    });
    r.add("-(interval) -> interval", "Negation.", |_, a| Ok(negated(a[0].interval())?.into()));
    r.add("*(interval, float8) -> interval; *(float8, interval) -> interval", "A multiple.", |c, a| {
        let at = usize::from(c.args[1] == Type::Interval);
        Ok(scaled(a[at].interval(), |field| field * a[1 - at].float())?.into())
    });
    r.add("/(interval, float8) -> interval", "A part.", |_, a| match a[1].float() {
        0.0 => Err(division_by_zero()),
        divisor => Ok(scaled(a[0].interval(), |field| field / divisor)?.into()),
    });
    r.add("justify_hours justify_days justify_interval(interval) -> interval",
        "With 24 hours as a day, 30 days as a month, or both.", |c, a| Ok(justify(c.function.name, a[0].interval())?.into()));
    r.add("make_interval(years int = 0, months int = 0, weeks int = 0, days int = 0, hours int = 0, mins int = 0, \
        secs float8 = 0) -> interval", "From its fields, as in `make_interval(days => 3)`.", |_, a| Ok(make_interval(a)?.into()));
}
