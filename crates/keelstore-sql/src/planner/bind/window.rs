//! Window function calls: those with OVER.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::{
    Expr, SortExpr, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, lit,
};
use datafusion::sql::sqlparser::ast::{
    self, NamedWindowDefinition, NamedWindowExpr, WindowSpec, WindowType,
};
use keelstore_core::{Error, Result, SqlState};

use super::aggregate::Over;
use super::call::{Written, no_function};
use super::casts::{arrow_cast, conform, with_datum};
use super::compare::compared_as;
use super::scope::Place;
use super::steps::Step;
use super::{Binder, SortTerm, Typed, check_width, unsupported};
use crate::exec::plan;
use crate::parser::identifier;
use crate::postgres_semantics::types::{Datum, Type};

/// A named window's specification, including everything that it inherits from another window.
pub(super) type NamedWindow = WindowSpec;

#[derive(Clone)]
pub(super) struct Window {
    partition: Vec<Expr>,
    order: Vec<SortExpr>,
    frame: WindowFrame,
}

impl Window {
    pub fn slides(&self) -> bool {
        !self.frame.start_bound.is_unbounded()
    }
}

fn invalid_window(cause: impl Into<String>) -> Error {
    SqlState::WindowingError.error(cause)
}

/// For a ROWS frame, extends the window's ORDER BY with the row order of FROM, to break ties.
pub(super) fn with_ties_settled(mut call: Expr, order: &[SortTerm]) -> Expr {
    if let Expr::WindowFunction(own) = &mut call
        && own.params.window_frame.units == WindowFrameUnits::Rows
        && !matches!(own.fun.name(), "rank" | "dense_rank" | "percent_rank" | "cume_dist")
    {
        let is_new =
            |term: &SortExpr| own.params.order_by.iter().all(|known| known.expr != term.expr);
        let more: Vec<_> = order.iter().map(SortTerm::sort_expr).filter(is_new).collect();
        own.params.order_by.extend(more);
    }
    call
}

/// Ranks a frame bound, so that earlier bounds have lower ranks.
fn rank_of(bound: &ast::WindowFrameBound) -> u8 {
    use ast::WindowFrameBound::{CurrentRow, Following, Preceding};
    match bound {
        Preceding(offset) => u8::from(offset.is_some()),
        CurrentRow => 2,
        Following(offset) => 3 + u8::from(offset.is_none()),
    }
}

fn offset_of(bound: &ast::WindowFrameBound) -> Option<&ast::Expr> {
    use ast::WindowFrameBound::{CurrentRow, Following, Preceding};
    match bound {
        Preceding(offset) | Following(offset) => offset.as_deref(),
        CurrentRow => None,
    }
}

impl Binder<'_> {
    pub(super) fn define_windows(&mut self, definitions: &[NamedWindowDefinition]) -> Result<()> {
        for NamedWindowDefinition(name, definition) in definitions {
            let window = match definition {
                NamedWindowExpr::NamedWindow(other) => self.window_named(other)?,
                NamedWindowExpr::WindowSpec(spec) => self.completed(spec)?,
            };
            if self.frame().windows.insert(identifier(name), window).is_some() {
                return Err(invalid_window(format!(
                    "window {:?} is defined twice",
                    identifier(name)
                )));
            }
        }
        Ok(())
    }

    fn window_named(&mut self, name: &ast::Ident) -> Result<NamedWindow> {
        let name = identifier(name);
        self.frame().windows.get(&name).cloned().ok_or_else(|| {
            SqlState::UndefinedObject.error(format!("window {name:?} does not exist"))
        })
    }

    fn completed(&mut self, spec: &WindowSpec) -> Result<NamedWindow> {
        let Some(name) = &spec.window_name else { return Ok(spec.clone()) };
        let base = self.window_named(name)?;
        if !spec.partition_by.is_empty()
            || !spec.order_by.is_empty() && !base.order_by.is_empty()
            || base.window_frame.is_some()
        {
            return Err(invalid_window(format!(
                "a window that builds on {name} can only add an ORDER BY or a frame that it lacks"
            )));
        }
        Ok(WindowSpec {
            order_by: [base.order_by, spec.order_by.clone()].concat(),
            window_frame: spec.window_frame.clone(),
            ..base
        })
    }

    pub(super) fn window_call(&mut self, written: &Written) -> Result<Typed> {
        let (name, place) = (written.name.as_str(), self.frame().place);
        if !place.takes_windows {
            return Err(invalid_window(format!(
                "a window function is not allowed in {}",
                place.name
            )));
        } else if written.is_distinct && name != "count" || !written.order.is_empty() {
            return unsupported("DISTINCT or ORDER BY in the arguments of a window function");
        }
        let spec = match written.call.over.as_ref().expect("it has OVER") {
            WindowType::NamedWindow(name) => self.window_named(name)?,
            WindowType::WindowSpec(spec) => self.completed(spec)?,
        };
        let inside =
            Place { name: "a window function", takes_windows: false, takes_sets: false, ..place };
        let ((args, over), window) = self.in_place(inside, |this| {
            Ok((this.aggregate_arguments(written)?, this.window(&spec)?))
        })?;
        if self.session.window_functions().contains_key(name) {
            if written.has_aggregate_clause() {
                return unsupported(format!("FILTER or WITHIN GROUP with {name}"));
            }
            return self.window_function(name, args.values, window, &over);
        } else if !self.is_aggregate(name) {
            self.call_with(name, args)?;
            return Err(SqlState::WrongObjectType.error(format!(
                "{name} is neither a window function nor an aggregate, so it takes no OVER"
            )));
        }
        self.aggregate(written, args, &Over { window: Some(window), ..over })
    }

    fn window(&mut self, spec: &WindowSpec) -> Result<Window> {
        check_width(spec.partition_by.len())?;
        let partition = self
            .exprs(&spec.partition_by)?
            .into_iter()
            .map(|value| self.resolved(value))
            .collect::<Result<Vec<_>>>()?;
        let partition = partition
            .into_iter()
            .filter(|value| value.constant().is_none())
            .map(|value| {
                let key = self.sort_key(value);
                self.window_key(key).expr
            })
            .collect();
        let mut order = self.sort_terms(&spec.order_by)?;
        let mut frame =
            spec.window_frame.as_ref().map_or(Ok(WindowFrame::new(Some(false))), |frame| {
                self.window_frame(frame, &mut order)
            })?;
        let has_offset = |bound: &WindowFrameBound| {
            !bound.is_unbounded() && *bound != WindowFrameBound::CurrentRow
        };
        let has_offset = has_offset(&frame.start_bound) || has_offset(&frame.end_bound);
        if !has_offset {
            order.retain(|term| term.value.constant().is_none());
        }
        // With no ORDER BY, all rows are peers, so the frame is the whole partition.
        if order.is_empty() && frame.units != WindowFrameUnits::Rows {
            frame = WindowFrame::new(None);
        }
        let is_measured = has_offset && frame.units == WindowFrameUnits::Range;
        let order = order.into_iter().map(|term| {
            let term = if is_measured { term } else { self.keyed(term) };
            SortTerm { value: self.window_key(term.value), ..term }.sort_expr()
        });
        Ok(Window { partition, order: order.collect(), frame })
    }

    /// Computes a window's key into a column. DataFusion tracks orderings by columns, but loses
    /// track of some orderings by expressions.
    fn window_key(&mut self, key: Typed) -> Typed {
        if key.expr.try_as_col().is_some() {
            return key;
        }
        key.with_expr(self.computed_once("key", key.expr.clone(), key.ty.arrow(), Step::Compute))
    }

    fn window_frame(
        &mut self,
        frame: &ast::WindowFrame,
        order: &mut [SortTerm],
    ) -> Result<WindowFrame> {
        use ast::WindowFrameBound::{CurrentRow, Following, Preceding};
        let (units, bounds) = (
            WindowFrameUnits::from(frame.units),
            [&frame.start_bound, frame.end_bound.as_ref().unwrap_or(&CurrentRow)],
        );
        let [start, end] = bounds.map(rank_of);
        if start > end || start == 4 || end == 0 {
            return Err(invalid_window("a window's frame cannot end before it starts"));
        } else if units == WindowFrameUnits::Groups && order.is_empty() {
            return Err(invalid_window("a frame of GROUPS needs an ORDER BY"));
        }
        let mut offsets = self.in_place(Place::plain("a window's frame"), |this| {
            this.exprs(bounds.into_iter().filter_map(offset_of))
        })?;
        let ty = match order {
            _ if units != WindowFrameUnits::Range || offsets.is_empty() => Type::BigInt,
            [term] => self.range_type(term, &mut offsets)?,
            _ => return Err(invalid_window("RANGE with an offset needs an ORDER BY of one value")),
        };
        let mut offsets = offsets.into_iter();
        let mut bound = |bound: &ast::WindowFrameBound| -> Result<WindowFrameBound> {
            let offset = match offset_of(bound).and_then(|_| offsets.next()) {
                Some(offset) => self.frame_offset(offset, &ty, units)?,
                None => ScalarValue::UInt64(None),
            };
            Ok(match bound {
                Preceding(_) => WindowFrameBound::Preceding(offset),
                CurrentRow => WindowFrameBound::CurrentRow,
                Following(_) => WindowFrameBound::Following(offset),
            })
        };
        match (bound(bounds[0])?, bound(bounds[1])?) {
            (WindowFrameBound::Preceding(less), WindowFrameBound::Preceding(more))
            | (WindowFrameBound::Following(more), WindowFrameBound::Following(less))
                if !less.is_null() && !more.is_null() && less < more =>
            {
                unsupported("a window's frame that is always empty")
            }
            (start, end) => Ok(WindowFrame::new_bounds(units, start, end)),
        }
    }

    /// Returns the type of a RANGE frame's offsets, and casts the ORDER BY value to match them.
    fn range_type(&mut self, term: &mut SortTerm, offsets: &mut [Typed]) -> Result<Type> {
        let own = term.value.ty.clone();
        let refusal = || {
            Error::unsupported(format!(
                "RANGE with such an offset is not supported for the type {own}"
            ))
        };
        let (ordered_as, ty) = match own {
            Type::Date | Type::Timestamp => (Type::Timestamp, Type::Interval),
            Type::TimestampTz => (Type::TimestampTz, Type::Interval),
            Type::Real | Type::Double => (Type::Double, Type::Double),
            Type::SmallInt | Type::Int | Type::BigInt => (Type::BigInt, Type::BigInt),
            Type::Decimal { .. } => {
                let widen = |ty: Type, offset: &Typed| {
                    compared_as(&ty, datafusion::logical_expr::Operator::Eq, &offset.ty)
                };
                let common = offsets
                    .iter()
                    .filter(|offset| offset.ty != Type::Unknown)
                    .try_fold(own.clone(), widen)?;
                let (whole, scale) = common
                    .digits()
                    .filter(|(whole, scale)| whole + scale < 38)
                    .ok_or_else(refusal)?;
                let ty = Type::decimal(usize::from(whole) + 1, scale.into());
                (ty.clone(), ty)
            }
            _ => return Err(refusal()),
        };
        for offset in offsets {
            if !offset.ty.is_implicitly(&ty) {
                return Err(refusal());
            }
            *offset = self.cast(offset.clone(), &ty)?;
            let has_days = |value: Datum| {
                Ok(matches!(value, Datum::Interval(it) if it.days != 0 || it.months != 0))
            };
            // Arrow would add the days in UTC, not in the session's time zone.
            if own == Type::TimestampTz
                && self.context.zone.fixed_offset() != Some(0)
                && with_datum(offset, has_days)? == Some(true)
            {
                return unsupported(
                    "RANGE with days or months over a TIMESTAMPTZ, in a session's zone other than UTC,",
                );
            }
        }
        term.value = self.cast(term.value.clone(), &ordered_as)?;
        Ok(ty)
    }

    fn frame_offset(
        &mut self,
        offset: Typed,
        ty: &Type,
        units: WindowFrameUnits,
    ) -> Result<ScalarValue> {
        let offset = self.coerce(offset, ty, "a window's frame")?;
        let Some(value) = offset.constant() else {
            return unsupported("an offset of a window's frame that is no constant");
        };
        let is_negative = |value: Datum| {
            Ok(match value {
                Datum::Int(value) => value < 0,
                Datum::Float(value) => value < 0.0 || !value.is_finite(),
                Datum::Numeric(value) => value.sign() < 0.0,
                Datum::Interval(value) => value.length() < 0,
                // NULL is invalid, except while describing, when it stands for a parameter with no
                // value yet.
                _ => !self.is_describing,
            })
        };
        if with_datum(&offset, is_negative)? == Some(true) {
            return Err(SqlState::InvalidPrecedingOrFollowingSize.error(
                "the offset of a window's frame must be finite, and neither NULL nor negative",
            ));
        }
        Ok(match units {
            WindowFrameUnits::Range => value.clone(),
            _ => ScalarValue::UInt64(Some(
                offset.constant_integer().unwrap_or(0).min(i64::MAX / 2) as u64,
            )),
        })
    }

    pub(super) fn over_window(
        &mut self,
        function: WindowFunctionDefinition,
        mut args: Vec<Expr>,
        result: DataType,
        window: &Window,
        over: &Over,
    ) -> Expr {
        // DataFusion's operator keeps the text behind every view that it has seen, so it is given none.
        let (name, is_unfiltered) = (function.name(), over.filter.is_none() && !over.is_distinct);
        let returns_argument =
            name.ends_with("_value") || matches!(name, "lag" | "lead" | "min" | "max");
        let plain = match result {
            DataType::Utf8View => Some(DataType::LargeUtf8),
            DataType::BinaryView => Some(DataType::LargeBinary),
            _ => None,
        };
        if let Some(plain) =
            plain.filter(|_| returns_argument && is_unfiltered && name != "any_value")
        {
            let value = arrow_cast(args[0].clone(), &result, plain.clone());
            args[0] = self.computed_once("value", value, plain.clone(), Step::Compute);
            let call = self.over_window(function, args, plain.clone(), window, over);
            return arrow_cast(call, &plain, result);
        } else if name == "count"
            && is_unfiltered
            && args.first().is_some_and(|it| it.as_literal().is_none())
        {
            let is_set = plan::case(vec![(args[0].clone().is_not_null(), lit(true))], None);
            args[0] = self.computed_once("value", is_set, DataType::Boolean, Step::Compute);
        }
        let (hint, mut call) = (function.name().to_owned(), WindowFunction::new(function, args));
        let params = &mut call.params;
        (params.partition_by, params.order_by, params.window_frame) =
            (window.partition.clone(), window.order.clone(), window.frame.clone());
        (params.filter, params.distinct) = (over.filter.clone().map(Box::new), over.is_distinct);
        params.null_treatment = over.ignores_nulls.then_some(NullTreatment::IgnoreNulls);
        self.computed_once(&hint, call.into(), result, Step::Window)
    }

    /// Returns the value of a constant integer argument, or `None` if it is NULL.
    fn constant_argument(&mut self, name: &str, value: &Typed) -> Result<Option<i64>> {
        if !value.ty.is_implicitly(&Type::BigInt) {
            return Err(no_function(name, std::slice::from_ref(value)));
        }
        let value = self.cast(
            value.clone(),
            if value.ty == Type::BigInt { &Type::BigInt } else { &Type::Int },
        )?;
        value.constant().map_or_else(
            || unsupported(format!("{name} with a number that is no constant")),
            |_| Ok(value.constant_integer()),
        )
    }

    fn window_function(
        &mut self,
        name: &str,
        args: Vec<Typed>,
        mut window: Window,
        over: &Over,
    ) -> Result<Typed> {
        let function =
            WindowFunctionDefinition::from(self.session.window_functions()[name].clone());
        if !name.ends_with("_value") {
            window.frame = WindowFrame::new(Some(true));
        }
        let call = |this: &mut Self, args, result: DataType| {
            this.over_window(function.clone(), args, result, &window, over)
        };
        let counted = |this: &mut Self, args, ty| {
            conform(call(this, args, DataType::UInt64), &DataType::UInt64, ty)
        };
        Ok(match (name, &args[..]) {
            ("row_number" | "rank" | "dense_rank", []) => counted(self, Vec::new(), Type::BigInt),
            ("percent_rank" | "cume_dist", []) => {
                Typed::new(call(self, Vec::new(), DataType::Float64), Type::Double)
            }
            ("ntile", [buckets]) => match self.constant_argument(name, buckets)? {
                None => Typed::null(Type::Int),
                Some(..1) => {
                    return Err(SqlState::InvalidArgumentForNtile
                        .error("the argument of ntile must be greater than zero"));
                }
                Some(buckets) => counted(self, vec![lit(buckets)], Type::Int),
            },
            ("first_value" | "last_value", [value]) => {
                let value = self.resolved(value.clone())?;
                value.with_expr(call(self, vec![value.expr.clone()], value.ty.arrow()))
            }
            ("nth_value", [value, nth]) => {
                match (self.resolved(value.clone())?, self.constant_argument(name, nth)?) {
                    (value, None) => Typed::null(value.ty),
                    (_, Some(..1)) => {
                        return Err(SqlState::InvalidArgumentForNthValue
                            .error("the argument of nth_value must be greater than zero"));
                    }
                    (value, Some(nth)) => value.with_expr(call(
                        self,
                        vec![value.expr.clone(), lit(nth)],
                        value.ty.arrow(),
                    )),
                }
            }
            ("lag" | "lead", [value, rest @ ..]) if rest.len() <= 2 => {
                let offset = rest
                    .first()
                    .map_or(Ok(Some(1)), |offset| self.constant_argument(name, offset))?;
                let default = rest.get(1).cloned().unwrap_or(Typed::null(Type::Unknown));
                let (mut both, ty, shown) = self.unify(vec![value.clone(), default], name)?;
                let (value, default) = (both.remove(0), both.remove(0));
                let Some(offset) =
                    offset.map(|offset| lit(offset.clamp(i32::MIN.into(), i32::MAX.into())))
                else {
                    return Ok(Typed::null(ty));
                };
                let shifted = call(self, vec![value.expr.clone(), offset.clone()], ty.arrow());
                if default.is_null() {
                    return Ok(value.with_expr(shifted));
                }
                let has_row = if over.ignores_nulls {
                    shifted.clone()
                } else {
                    call(self, vec![lit(true), offset], DataType::Boolean)
                };
                Typed {
                    expr: plan::case(vec![(has_row.is_not_null(), shifted)], Some(default.expr)),
                    ty,
                    shown,
                }
            }
            _ => return Err(no_function(name, &args)),
        })
    }
}
