//! Aggregates that DataFusion lacks, or computes differently from PostgreSQL. The binder uses
//! DataFusion's faster aggregates for `count`, and for `sum`, `avg`, `min` and `max` of the common
//! types.

use keelstore_core::{Result, SqlState};

use super::arithmetic::same_type;
use super::{Call, Fold, Kind, Registry, time};
use crate::postgres_semantics::types::{Datum, Numeric, Type, check_size, compare, sort_key};

/// Defines an aggregate whose state is a single value of the argument's type.
fn of_one_value(
    merge: fn(&Call, &mut [Datum<'static>], Vec<Datum<'static>>) -> Result<()>,
) -> Kind {
    let start = |row: &[Datum]| vec![row[0].clone().into_owned()];
    Kind::Fold(Fold { state: |call| vec![call.result.clone()], start, merge })
}

fn add(call: &Call, state: &mut [Datum<'static>], more: Vec<Datum<'static>>) -> Result<()> {
    for (sum, value) in state.iter_mut().zip(more) {
        *sum = match (&*sum, value) {
            (Datum::Int(a), Datum::Int(b)) => (a + b).into(),
            (Datum::Float(a), Datum::Float(b)) => {
                super::arithmetic::checked_float(call, a + b, &[(*a).into(), b.into()])?
            }
            (Datum::Interval(a), Datum::Interval(b)) => time::add_intervals(*a, b)?.into(),
            (a, b) => a.numeric().add(b.numeric()).into(),
        };
    }
    Ok(())
}

fn keep_extreme(
    call: &Call,
    state: &mut [Datum<'static>],
    mut more: Vec<Datum<'static>>,
) -> Result<()> {
    let order = compare(&more[0], &state[0], &call.result)?;
    if if call.function.name == "min" { order.is_le() } else { order.is_ge() } {
        state[0] = more.remove(0);
    }
    Ok(())
}

fn combine_bits(
    call: &Call,
    state: &mut [Datum<'static>],
    more: Vec<Datum<'static>>,
) -> Result<()> {
    let (a, b) = (state[0].int(), more[0].int());
    state[0] = Datum::Int(match call.function.name {
        "bit_and" => a & b,
        "bit_or" => a | b,
        _ => a ^ b,
    });
    Ok(())
}

/// The state for the variance of integers and NUMERICs: the count, the sum and the sum of squares.
const EXACT_MOMENTS: Fold = Fold {
    state: |_| vec![Type::BigInt, Type::Numeric, Type::Numeric],
    start: |row| {
        let value =
            if let Datum::Int(value) = row[0] { value.into() } else { row[0].numeric().clone() };
        vec![1.into(), value.clone().into(), value.multiply(&value).into()]
    },
    merge: add,
};

fn exact_variance(call: &Call, state: &[Datum]) -> Result<Datum<'static>> {
    let (name, count, sum) = (call.function.name, state[0].int(), state[1].numeric());
    let others = if name.ends_with("_pop") { count } else { count - 1 };
    let spread = state[2].numeric().multiply(&count.into()).subtract(&sum.multiply(sum));
    if others == 0 {
        return Ok(Datum::Null);
    } else if spread.sign() <= 0.0 {
        return Ok(Numeric::from(0).into());
    }
    let variance = spread.divide(&Numeric::from(count).multiply(&others.into()))?;
    Ok(if name.starts_with("stddev") { variance.sqrt_to(variance.scale())? } else { variance }
        .into())
}

/// The state for float statistics over pairs (y, x). A single argument serves as both y and x. The
/// state is the count, the sums of x and y, and the sums xx, yy and xy of the products of their
/// deviations from the means.
const FLOAT_MOMENTS: Fold = Fold {
    state: |_| vec![Type::Double; 6],
    start: |row| {
        let (y, x) = (row[0].float(), row[row.len() - 1].float());
        // The deviations of a single row are zero, or NaN if the value is not finite.
        let (xx, yy) = (0.0 * x.abs(), 0.0 * y.abs());
        [1.0, x, y, xx, yy, xx + yy].map(Datum::Float).into()
    },
    merge: |_, state, more| {
        let (a, b) = (moments(state), moments(&more));
        let count = a[0] + b[0];
        // Use the Youngs and Cramer formula to add one value, and Chan's to merge two groups.
        let (dx, dy, weight) = match b[0] {
            1.0 => {
                (b[1] * count - (a[1] + b[1]), b[2] * count - (a[2] + b[2]), 1.0 / (count * a[0]))
            }
            _ => (a[1] / a[0] - b[1] / b[0], a[2] / a[0] - b[2] / b[0], a[0] * b[0] / count),
        };
        let added = [0.0, 0.0, 0.0, dx * dx * weight, dy * dy * weight, dx * dy * weight];
        for (nth, moment) in state.iter_mut().enumerate() {
            *moment = Datum::Float(a[nth] + b[nth] + added[nth]);
        }
        Ok(())
    },
};

fn moments(state: &[Datum]) -> [f64; 6] {
    std::array::from_fn(|nth| state[nth].float())
}

fn float_statistic(call: &Call, state: &[Datum]) -> Datum<'static> {
    let [count, x, y, xx, yy, xy] = moments(state);
    let of_sample = |moment: f64| (count > 1.0).then(|| moment / (count - 1.0));
    let result = match call.function.name {
        "var_pop" => Some(xx / count),
        "stddev_pop" => Some((xx / count).sqrt()),
        "variance" | "var_samp" => of_sample(xx),
        "stddev" | "stddev_samp" => of_sample(xx).map(f64::sqrt),
        "covar_pop" => Some(xy / count),
        "covar_samp" => of_sample(xy),
        "corr" => (xx != 0.0 && yy != 0.0).then(|| xy / (xx * yy).sqrt()),
        "regr_avgx" => Some(x / count),
        "regr_avgy" => Some(y / count),
        "regr_sxx" => Some(xx),
        "regr_syy" => Some(yy),
        "regr_sxy" => Some(xy),
        _ if xx == 0.0 => None,
        "regr_slope" => Some(xy / xx),
        "regr_intercept" => Some((y - x * xy / xx) / count),
        _ => Some(if yy == 0.0 { 1.0 } else { xy * xy / (xx * yy) }),
    };
    result.into()
}

fn string_agg(args: &[Datum]) -> Result<Datum<'static>> {
    let bytes = |it: &'_ Datum| match it {
        Datum::Text(text) => text.as_bytes().to_vec(),
        Datum::Bytes(bytes) => bytes.to_vec(),
        _ => Vec::new(),
    };
    let (mut joined, mut last) = (Vec::new(), None);
    for (value, separator) in args[0].list().iter().zip(args[1].list()).filter(|it| !it.0.is_null())
    {
        if last.replace(value).is_some() {
            joined.extend(bytes(separator));
        }
        joined.extend(bytes(value));
        check_size(joined.len())?;
    }
    Ok(match last {
        Some(Datum::Text(_)) => String::from_utf8(joined).expect("it is made of text").into(),
        Some(_) => joined.into(),
        None => Datum::Null,
    })
}

/// Returns the non-NULL values of WITHIN GROUP, sorted. The last argument says whether the order is
/// descending.
fn sorted<'a>(call: &Call, args: &'a [Datum<'a>]) -> Result<Vec<&'a Datum<'a>>> {
    let (values, ty) = (&args[args.len() - 2], &call.args[args.len() - 2]);
    let ty = ty.element().expect("it has been gathered");
    let mut values: Vec<_> = values.list().iter().filter_map(Datum::given).collect();
    if ty.is_json() {
        values.iter().try_for_each(|value| sort_key(value, ty, &mut Vec::new()))?;
    }
    values.sort_unstable_by(|a, b| compare(a, b, ty).expect("only JSON can fail"));
    if args[args.len() - 1].bool() {
        values.reverse();
    }
    Ok(values)
}

fn percentile<'a>(call: &Call, fraction: &Datum, values: &[&'a Datum]) -> Result<Datum<'a>> {
    let fraction = match fraction {
        Datum::List(all) => return all.iter().map(|it| percentile(call, it, values)).collect(),
        Datum::Float(fraction @ 0.0..=1.0) => *fraction,
        Datum::Null => return Ok(Datum::Null),
        other => {
            let cause = format!("the percentile {} is not between 0 and 1", other.float());
            return Err(SqlState::NumericValueOutOfRange.error(cause));
        }
    };
    if call.function.name == "percentile_disc" {
        return Ok(values[((fraction * values.len() as f64).ceil() as usize).max(1) - 1].borrowed());
    }
    let place = fraction * (values.len() - 1) as f64;
    Ok(match (values[place.floor() as usize], values[place.ceil() as usize]) {
        (low, _) if place.fract() == 0.0 => low.borrowed(),
        (Datum::Float(low), Datum::Float(high)) => (low + place.fract() * (high - low)).into(),
        (low, high) => {
            let distance = time::add_intervals(high.interval(), time::negated(low.interval())?)?;
            time::add_intervals(low.interval(), time::scaled(distance, |it| it * place.fract())?)?
                .into()
        }
    })
}

fn percentiles<'a>(call: &Call, args: &'a [Datum<'a>]) -> Result<Datum<'a>> {
    match &sorted(call, args)?[..] {
        [] => Ok(Datum::Null),
        values => percentile(call, &args[0], values),
    }
}

fn mode<'a>(call: &Call, args: &'a [Datum<'a>]) -> Result<Datum<'a>> {
    let values = sorted(call, args)?;
    let runs = values.chunk_by(|a, b| compare(a, b, &call.result).is_ok_and(|order| order.is_eq()));
    // If several values are equally common, return the first.
    Ok(runs.rev().max_by_key(|run| run.len()).map(|run| run[0].borrowed()).into())
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Aggregates");
    r.add("sum(T) -> T for numeric, float8, interval", "", |_, state| Ok(state[0].clone())).kind(of_one_value(add));
    r.add("min max(any) -> any", "", |_, state| Ok(state[0].clone())).kind(of_one_value(keep_extreme))
        .refine(same_type);
    r.add("bit_and bit_or bit_xor(T) -> T for int2, int4, int8", "Bitwise, of all values.",
        |_, state| Ok(state[0].clone())).kind(of_one_value(combine_bits));
    r.add("variance var_samp var_pop stddev stddev_samp stddev_pop(T) -> numeric for int2, int4, int8, numeric",
        "Variance and standard deviation, of a sample unless `_pop`.", |c, state| exact_variance(c, state))
        .kind(Kind::Fold(EXACT_MOMENTS));
    r.add("variance var_samp var_pop stddev stddev_samp stddev_pop(float8) -> float8", "Likewise for floats.",
        |c, state| Ok(float_statistic(c, state))).kind(Kind::Fold(FLOAT_MOMENTS));
    r.add("corr covar_pop covar_samp(y float8, x float8) -> float8", "Correlation and covariance.",
        |c, state| Ok(float_statistic(c, state))).kind(Kind::Fold(FLOAT_MOMENTS));
    r.add("regr_slope regr_intercept regr_r2 regr_avgx regr_avgy regr_sxx regr_syy regr_sxy(y float8, x float8) -> float8",
        "Linear regression.", |c, state| Ok(float_statistic(c, state))).kind(Kind::Fold(FLOAT_MOMENTS));
    r.add("regr_count(y float8, x float8) -> int8", "The pairs with no NULL.",
        |_, state| Ok(Datum::Int(state.first().map_or(0.0, Datum::float) as i64)))
        .kind(Kind::Fold(FLOAT_MOMENTS)).takes_nulls();
    r.add("string_agg(T, separator T) -> T for text, bytea", "Joins the values.", |_, a| string_agg(a))
        .kind(Kind::Gather);
    r.add("percentile_cont(float8, T) -> T for float8, interval; percentile_cont(float8[], T) -> T[] for float8, interval",
        "Percentiles, between values if need be. The last argument is that of `WITHIN GROUP (ORDER BY …)`.",
        percentiles).kind(Kind::OrderedSet);
    r.add("percentile_disc(float8, anyelement) -> anyelement; percentile_disc(float8[], anyelement) -> anyarray",
        "Likewise, but always one of the values.", percentiles).kind(Kind::OrderedSet);
    r.add("mode(anyelement) -> anyelement", "The commonest value of `WITHIN GROUP (ORDER BY …)`.", mode)
        .kind(Kind::OrderedSet);
}
