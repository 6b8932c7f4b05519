//! How a rollup can answer each aggregate.

use arrow::datatypes::DataType;
use datafusion::logical_expr::expr::AggregateFunction;

use crate::exec::call::described;
use crate::exec::rollup::{Outcome, Wanted};
use crate::postgres_semantics::types::Type;

pub(super) enum Nature {
    /// It is computed from sums.
    Linear(Outcome),
    /// It ignores NULLs and repeated values, so it can run on a group's distinct values.
    OfValues(Wanted),
    /// It takes any row's value, so its argument must be a function of the keys.
    OfAnyRow,
}

/// Says why, if no rollup can answer a call.
pub(super) fn nature_of(call: &AggregateFunction, result: &DataType) -> Result<Nature, String> {
    let last = call.params.args.last().and_then(|last| last.as_literal());
    let folded = last
        .filter(|_| call.func.name() == "$fold")
        .and_then(|it| Some((described(it).ok()?, it.try_as_str()??)));
    let name = folded.as_ref().map_or(call.func.name(), |(call, _)| call.function.name);
    // Other types have another order in a key than in SQL.
    let is_in_order =
        folded.as_ref().is_none_or(|(call, _)| matches!(call.result, Type::Numeric | Type::Uuid));
    let refusal = || format!("{name} cannot take a row out again");
    Ok(match name {
        "approx_percentile_cont"
        | "approx_percentile_cont_with_weight"
        | "approx_median"
        | "median" => {
            return Err(format!("{}, unlike approx_percentile", refusal()));
        }
        "array_agg" => {
            let such = "array_agg, string_agg, an exact percentile or sum(DISTINCT …)";
            return Err(format!("it has an aggregate that needs all its values, such as {such}"));
        }
        _ if !call.params.order_by.is_empty() => return Err(refusal()),
        "$any_value" => Nature::OfAnyRow,
        "min" if is_in_order => Nature::OfValues(Wanted::Least),
        "max" if is_in_order => Nature::OfValues(Wanted::Greatest),
        "min" | "max" | "bit_and" | "bit_or" | "hll_merge" | "approx_distinct" => {
            Nature::OfValues(Wanted::All)
        }
        "count" if call.params.distinct => Nature::OfValues(Wanted::All),
        _ if call.params.distinct => return Err(refusal()),
        "count" => Nature::Linear(Outcome::Count),
        "sum" => Nature::Linear(Outcome::Sum),
        "$var_samp" | "$var_pop" => {
            Nature::Linear(Outcome::FloatVariance { is_of_sample: name == "$var_samp" })
        }
        "$tally" => Nature::Linear(last.and_then(Outcome::of).ok_or_else(refusal)?),
        _ => match folded.filter(|_| {
            (name.starts_with("var") || name.starts_with("stddev"))
                && *result == Type::Numeric.arrow()
        }) {
            Some((_, description)) => {
                Nature::Linear(Outcome::ExactVariance(description.to_owned()))
            }
            None => return Err(refusal()),
        },
    })
}
