//! How each aggregate is computed, over a group or over a window's frame.
//!
//! DataFusion computes counts, sums, minimums, maximums and `array_agg`. The other aggregates are
//! built from those, or are `Kind::Fold` functions in the registry.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::array_agg::array_agg_udaf;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{AggregateUDF, Expr, lit};
use keelstore_core::{Result, SqlState};

use super::call::{Chosen, no_function};
use super::casts::{arrow_cast, conform};
use super::window::Window;
use super::{Binder, Shown, SortTerm, Typed, unsupported};
use crate::common::error::from_datafusion;
use crate::exec::rollup::{Outcome, TALLY, tally_call};
use crate::exec::{ANY_VALUE, POPULATION_VARIANCE, SAMPLE_VARIANCE, SUM, fold_call};
use crate::postgres_semantics::functions::{Call, Kind};
use crate::postgres_semantics::types::Type;

/// Which rows an aggregate takes, and in what order.
#[derive(Clone, Default)]
pub(super) struct Over {
    /// The index of the SELECT frame whose groups are aggregated. It does not apply if there is a
    /// `window`.
    pub level: usize,
    pub window: Option<Window>,
    pub filter: Option<Expr>,
    pub is_distinct: bool,
    pub order: Vec<SortTerm>,
    pub ignores_nulls: bool,
}

impl Over {
    /// Whether the start of the window frame moves. Rows then leave the frame, and not every
    /// aggregate can retract them.
    fn slides(&self) -> bool {
        self.window.as_ref().is_some_and(Window::slides)
    }

    fn whole(&self) -> Self {
        Self { is_distinct: false, ..self.clone() }
    }
}

impl Binder<'_> {
    /// Registers an aggregate call, and returns the placeholder column for its result.
    pub(super) fn accumulate(
        &mut self,
        function: Arc<AggregateUDF>,
        args: Vec<Expr>,
        result: DataType,
        over: &Over,
    ) -> Expr {
        let mut call = AggregateFunction::new_udf(
            function,
            args,
            over.is_distinct,
            over.filter.clone().map(Box::new),
            Vec::new(),
            None,
        );
        call.params.null_treatment = over.ignores_nulls.then_some(NullTreatment::IgnoreNulls);
        self.register(call, result, over)
    }

    fn register(&mut self, call: AggregateFunction, result: DataType, over: &Over) -> Expr {
        if let Some(window) = &over.window {
            let ty = Type::of_field(&Field::new("", result.clone(), true));
            let column =
                self.over_window(call.func.clone().into(), call.params.args, result, window, over);
            // DataFusion assumes that a count, minimum or maximum over a moving frame is already in
            // order, and would skip a sort by it. Wrapping it in a function prevents that, because
            // DataFusion knows nothing about a function's result.
            let is_taken_for_sorted = matches!(call.func.name(), "count" | "min" | "max" | "sum")
                && !matches!(ty, Type::Foreign(_));
            return if is_taken_for_sorted {
                self.internal("$coalesce", vec![Typed::new(column, ty.clone())], ty).expr
            } else {
                column
            };
        }
        let (hint, call) = (call.func.name().to_owned(), Expr::AggregateFunction(call));
        let known = self.frames[over.level]
            .aggregates
            .iter()
            .find(|(own, _)| *own == call && !call.is_volatile());
        Expr::Column(known.map(|(_, column)| column.clone()).unwrap_or_else(|| {
            let column = self.fresh_column(&hint, result);
            self.frames[over.level].aggregates.push((call, column.clone()));
            column
        }))
    }

    pub(super) fn any_value(&mut self, value: Typed, over: &Over) -> Typed {
        let column =
            self.accumulate(ANY_VALUE.clone(), vec![value.expr.clone()], value.ty.arrow(), over);
        value.with_expr(column)
    }

    pub(super) fn count_of(&mut self, value: Typed, over: &Over) -> Result<Typed> {
        let value = self.resolved(value)?;
        let value = if over.is_distinct { self.sort_key(value) } else { value };
        Ok(Typed::new(
            self.accumulate(count_udaf(), vec![value.expr], DataType::Int64, over),
            Type::BigInt,
        ))
    }

    pub(super) fn sum(&mut self, name: &str, value: Typed, over: &Over) -> Result<Typed> {
        let value = if value.ty == Type::Time { self.cast(value, &Type::Interval)? } else { value };
        let (own, is_whole) = (value.ty.clone(), value.shown == Shown::BigInt);
        let added_as = match &own {
            Type::SmallInt | Type::Int | Type::BigInt if over.window.is_some() => {
                Type::decimal(19, 0)
            }
            Type::SmallInt | Type::Int | Type::BigInt => Type::BigInt,
            Type::Real | Type::Double => Type::Double,
            Type::Decimal { .. } | Type::Numeric | Type::Interval => own.clone(),
            _ => return Err(no_function(name, &[value])),
        };
        let mut sum = if let Some(sum) = self.sum_of_branches(&value, over)? {
            sum
        } else if over.is_distinct
            || added_as.needs_key()
            || added_as == Type::Double && over.slides()
        {
            let shown = value.shown;
            let value =
                self.cast(value, &if own.digits().is_some() { Type::Numeric } else { added_as })?;
            let chosen = self.choose_function("sum", vec![value].into())?;
            let sum = self.fold(Chosen { result: chosen.args[0].ty.clone(), ..chosen }, over)?;
            match own.digits() {
                Some((_, scale)) => self.cast(sum, &Type::Decimal { precision: 38, scale })?,
                None => Typed { shown, ..sum },
            }
        } else {
            let result = SUM.return_type(&[added_as.arrow()]).map_err(from_datafusion)?;
            let (ty, value) = (
                Type::of_field(&Field::new("", result.clone(), true)),
                self.cast(value, &added_as)?,
            );
            Typed::new(self.accumulate(SUM.clone(), vec![value.expr], result, over), ty)
        };
        match own {
            Type::SmallInt | Type::Int => sum = self.cast(sum, &Type::BigInt)?,
            _ if own == Type::BigInt || is_whole => sum.shown = Shown::BigInt,
            _ => {}
        }
        Ok(sum)
    }

    /// Sums an expression like `CASE WHEN … THEN price ELSE 0 END`, which is a NUMERIC because its
    /// scale differs from row to row. The sum is computed on decimals, and gets the largest scale
    /// that any row has.
    fn sum_of_branches(&mut self, value: &Typed, over: &Over) -> Result<Option<Typed>> {
        let Some((digits, places)) = self.as_decimal(value).filter(|_| !over.is_distinct) else {
            return Ok(None);
        };
        let (sum, places) = (self.sum("sum", digits, over)?, self.extreme_of("max", places, over)?);
        let sum = self.cast(sum, &Type::Numeric)?;
        Ok(Some(Typed {
            shown: value.shown,
            ..self.internal("$rescale", vec![sum, places], Type::Numeric)
        }))
    }

    pub(super) fn average(&mut self, value: Typed, over: &Over) -> Result<Typed> {
        let value = self.once(value);
        let counted = match self.as_decimal(&value) {
            Some((digits, _)) => digits,
            None => self.again(&value)?,
        };
        let (mut sum, count) = (self.sum("avg", value, over)?, self.count_of(counted, over)?);
        if sum.ty.is_integer() {
            sum = self.cast(sum, &Type::decimal(19, 0))?;
        }
        self.call("/", vec![sum, count])
    }

    pub(super) fn extreme_of(&mut self, name: &str, value: Typed, over: &Over) -> Result<Typed> {
        let (value, over) = (self.resolved(value)?, &over.whole());
        let (ty, shown, function) =
            (value.ty.clone(), value.shown, if name == "min" { min_udaf() } else { max_udaf() });
        let extreme = if ty.needs_key() || ty == Type::Uuid {
            let chosen = self.choose_function(name, vec![value].into())?;
            self.fold(chosen, over)?
        } else if ty.is_float() {
            // DataFusion skips NaN, which PostgreSQL treats as the greatest value.
            let ordered = self.internal("$ordered", vec![value], Type::BigInt);
            let extreme = Typed::new(
                self.accumulate(function, vec![ordered.expr], DataType::Int64, over),
                Type::BigInt,
            );
            self.internal("$unordered", vec![extreme], ty)
        } else {
            Typed::new(self.accumulate(function, vec![value.expr], ty.arrow(), over), ty)
        };
        Ok(Typed { shown, ..extreme })
    }

    pub(super) fn array_agg(&mut self, value: Typed, over: &Over) -> Result<Typed> {
        let (value, mut over) = (self.resolved(value)?, over.clone());
        Self::check_element(&value.ty)?;
        if std::mem::take(&mut over.ignores_nulls) {
            over.filter = over
                .filter
                .into_iter()
                .chain([self.again(&value)?.expr.is_not_null()])
                .reduce(Expr::and);
        }
        let (shown, array) = (value.shown, self.gather(vec![value], &over)?.remove(0));
        let ty = array.ty.clone();
        Ok(if ty.dimensions() > 1 {
            self.internal("$stack", vec![array], ty)
        } else {
            Typed { shown, ..array }
        })
    }

    fn collect(&mut self, value: Typed, over: &Over) -> Typed {
        let element = arrow_cast(
            value.expr,
            &value.ty.arrow(),
            value.ty.nested_field("").data_type().clone(),
        );
        let ty = value.ty.array();
        Typed::new(self.accumulate(array_agg_udaf(), vec![element], ty.arrow(), &over.whole()), ty)
    }

    /// Collects each of `values` into one array per group. The array is NULL if there are no rows.
    fn gather(&mut self, values: Vec<Typed>, over: &Over) -> Result<Vec<Typed>> {
        if over.order.is_empty() && !over.is_distinct {
            return Ok(values.into_iter().map(|value| self.collect(value, over)).collect());
        }
        let ascending = values
            .iter()
            .filter(|_| over.is_distinct)
            .map(|value| SortTerm::ascending(value.clone()));
        let terms = over.order.iter().cloned().chain(ascending);
        let flag = |value: bool| Typed::boolean(lit(value));
        let terms: Vec<_> = terms
            .flat_map(|term| [term.value, flag(term.is_descending), flag(term.nulls_first)])
            .collect();
        let (types, key): (Vec<_>, _) =
            (values.iter().map(|value| value.ty.clone()).collect(), self.copies(&terms)?);
        let key = self.internal("$order_key", key, Type::Bytea);
        let rows = self.row_of([vec![key], values].concat()).map(|row| self.collect(row, over))?;
        let arranged = |(field, ty): (i32, Type)| {
            self.internal(
                "$arranged",
                vec![rows.clone(), Typed::int(field), flag(over.is_distinct)],
                ty.array(),
            )
        };
        Ok((1..).zip(types).map(arranged).collect())
    }

    pub(super) fn of_gathered(
        &mut self,
        Chosen { function, args, result }: Chosen,
        over: &Over,
    ) -> Result<Typed> {
        let own = args.iter().map(|arg| arg.ty.clone()).collect();
        let (gathered, arrays) =
            self.gather(args, over)?.into_iter().map(|array| (array.ty, array.expr)).unzip();
        // A `Kind::Fold` function is given the types of one row's arguments, not those of the
        // arrays.
        Ok(self.apply_as(
            function,
            if let Kind::Fold(_) = function.kind { own } else { gathered },
            arrays,
            result,
        ))
    }

    pub(super) fn fold(&mut self, chosen: Chosen, over: &Over) -> Result<Typed> {
        if over.is_distinct || over.slides() {
            return self.of_gathered(chosen, over);
        }
        let (types, args) = chosen.args.into_iter().map(|arg| (arg.ty, arg.expr)).unzip();
        let (function, args) = fold_call(
            &Call::new(chosen.function, types, chosen.result.clone(), self.context.clone()),
            args,
        )?;
        Ok(Typed::new(self.accumulate(function, args, chosen.result.arrow(), over), chosen.result))
    }

    pub(super) fn float_variance(
        &mut self,
        name: &str,
        value: Typed,
        over: &Over,
    ) -> Result<Typed> {
        let function = if name.ends_with("_pop") { &POPULATION_VARIANCE } else { &SAMPLE_VARIANCE };
        let column =
            self.accumulate(Arc::clone(function), vec![value.expr], DataType::Float64, over);
        let variance = Typed::new(column, Type::Double);
        if name.starts_with("stddev") { self.call("sqrt", vec![variance]) } else { Ok(variance) }
    }

    pub(super) fn approx_percentile(
        &mut self,
        value: Typed,
        share: Typed,
        over: &Over,
    ) -> Result<Typed> {
        if ![&value, &share].iter().all(|it| it.ty.is_implicitly(&Type::Double)) {
            return Err(no_function("approx_percentile", &[value, share]));
        }
        let (value, share) = (self.cast(value, &Type::Double)?, self.cast(share, &Type::Double)?);
        let share = match share.constant() {
            _ if over.is_distinct => return unsupported("DISTINCT with approx_percentile"),
            Some(ScalarValue::Float64(share))
                if share.is_none_or(|it| (0.0..=1.0).contains(&it)) =>
            {
                *share
            }
            Some(share) => {
                return Err(SqlState::NumericValueOutOfRange
                    .error(format!("the percentile {share} is not between 0 and 1")));
            }
            None if self.is_describing => None,
            None => return unsupported("approx_percentile of a share that is not a constant"),
        };
        let args = tally_call(
            value.expr,
            Some(lit(1_i64)),
            &DataType::Float64,
            &Outcome::Percentile(share),
        );
        Ok(Typed::new(self.accumulate(TALLY.clone(), args, DataType::Float64, over), Type::Double))
    }

    pub(super) fn ordered_set(
        &mut self,
        Chosen { function, mut args, result }: Chosen,
        over: &Over,
    ) -> Result<Typed> {
        let [term] = &over.order[..] else { return Err(no_function(function.name, &args)) };
        if over.window.is_some() {
            return unsupported(format!("OVER with {}", function.name));
        }
        let values = args.pop().map(|value| self.collect(value, over));
        args.extend(values.into_iter().chain([Typed::boolean(lit(term.is_descending))]));
        Ok(self.apply(Chosen { function, args, result }))
    }

    pub(super) fn library_aggregate_call(
        &mut self,
        function: Arc<AggregateUDF>,
        mut values: Vec<Typed>,
        over: &Over,
        is_within_group: bool,
    ) -> Result<Typed> {
        if is_within_group {
            values.rotate_right(1);
        }
        let (args, result) = self.library_arguments(&function, values)?;
        let is_ordered = is_within_group
            || !function.order_sensitivity().is_insensitive()
                && function.supports_null_handling_clause()
            || function.name() == "nth_value";
        let order = over
            .order
            .iter()
            .filter(|_| is_ordered)
            .map(|term| self.keyed(term.clone()).sort_expr())
            .collect();
        let nulls = over.ignores_nulls.then_some(NullTreatment::IgnoreNulls);
        let call = AggregateFunction::new_udf(
            function,
            args,
            over.is_distinct,
            over.filter.clone().map(Box::new),
            order,
            nulls,
        );
        let column = self.register(call, result.data_type().clone(), over);
        Ok(conform(column, result.data_type(), Type::of_field(&result)))
    }
}
