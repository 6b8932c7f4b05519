//! Binds an aggregate call: its arguments and clauses, the query that it belongs to, and which
//! aggregate it names. The module `aggregate` plans its computation.

use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{FunctionArg, FunctionArgExpr};
use keelstore_core::{Result, SqlState};

use super::aggregate::Over;
use super::call::{Arguments, Written, no_function};
use super::scope::Place;
use super::{Binder, Typed, unsupported};
use crate::exec::plan;
use crate::postgres_semantics::functions::{Kind, REGISTRY};
use crate::postgres_semantics::types::Type;

fn kind_of(name: &str) -> Option<&'static Kind> {
    REGISTRY.named(name).next().map(|function| &function.kind)
}

impl Binder<'_> {
    pub(super) fn is_aggregate(&self, name: &str) -> bool {
        match kind_of(name) {
            Some(kind) => !matches!(kind, Kind::Scalar | Kind::Set(_)),
            None => {
                matches!(name, "every" | "approx_percentile")
                    || self.library_aggregate(name).is_some()
            }
        }
    }

    /// Binds a call's arguments and clauses. The expressions of WITHIN GROUP become the last
    /// arguments.
    pub(super) fn aggregate_arguments(&mut self, written: &Written) -> Result<(Arguments, Over)> {
        let call = written.call;
        let mut args = match written.args {
            [] | [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] if written.name == "count" => {
                vec![Typed::bigint(1)].into()
            }
            args => self.arguments(args)?,
        };
        let order = self.sort_terms(if call.within_group.is_empty() {
            written.order
        } else {
            &call.within_group
        })?;
        if !call.within_group.is_empty() {
            if written.is_distinct || !written.order.is_empty() {
                return Err(SqlState::SyntaxError
                    .error("WITHIN GROUP takes no DISTINCT, and no other ORDER BY"));
            }
            args.values.extend(order.iter().map(|term| term.value.clone()));
            args.names.resize(args.values.len(), None);
        } else if written.is_distinct
            && !order.iter().all(|term| args.values.iter().any(|arg| arg.expr == term.value.expr))
        {
            return Err(SqlState::InvalidColumnReference
                .error("an aggregate with DISTINCT can be ordered only by its arguments"));
        }
        let filter =
            call.filter.as_ref().map(|filter| self.predicate(filter, "FILTER")).transpose()?;
        Ok((
            args,
            Over {
                filter,
                is_distinct: written.is_distinct,
                order,
                ignores_nulls: written.ignores_nulls,
                ..Over::default()
            },
        ))
    }

    pub(super) fn aggregate_call(&mut self, written: &Written) -> Result<Typed> {
        let reads: Vec<_> = self.frames.iter().map(|frame| frame.reads).collect();
        let aliases = std::mem::take(&mut self.frame().aliases);
        let (args, mut over) = self.in_place(Place::plain("an aggregate's arguments"), |this| {
            this.aggregate_arguments(written)
        })?;
        self.frame().aliases = aliases;
        let innermost_read =
            self.frames.iter().zip(reads).rposition(|(frame, before)| frame.reads != before);
        over.level = innermost_read.unwrap_or(self.frames.len() - 1);
        let frame = &self.frames[over.level];
        if !frame.place.takes_aggregates {
            return Err(SqlState::GroupingError
                .error(format!("an aggregate is not allowed in {}", frame.place.name)));
        } else if args.values.iter().any(|arg| self.has_aggregate(over.level, &arg.expr)) {
            return Err(SqlState::GroupingError.error("aggregates cannot be nested"));
        }
        if over.order.is_empty() && !over.is_distinct {
            over.order.clone_from(&frame.order);
        }
        self.aggregate(written, args, &over)
    }

    pub(super) fn has_aggregate(&self, level: usize, expr: &Expr) -> bool {
        let frame = &self.frames[level];
        let own = || {
            frame.aggregates.iter().map(|it| &it.1).chain(frame.groupings.iter().map(|it| &it.1))
        };
        own().next().is_some()
            && self.columns_read(expr).iter().any(|column| own().any(|own| own == column))
    }

    pub(super) fn aggregate(
        &mut self,
        written: &Written,
        args: Arguments,
        over: &Over,
    ) -> Result<Typed> {
        let (name, is_within_group) =
            (written.name.as_str(), !written.call.within_group.is_empty());
        let is_ordered_set = matches!(kind_of(name), Some(Kind::OrderedSet));
        let of_library = self
            .library_aggregate(name)
            .filter(|_| kind_of(name).is_none() || is_ordered_set && !is_within_group);
        if is_within_group
            && !is_ordered_set
            && !of_library.as_ref().is_some_and(|it| it.supports_within_group_clause())
        {
            return Err(SqlState::WrongObjectType.error(format!("{name} takes no WITHIN GROUP")));
        } else if over.ignores_nulls && !matches!(name, "array_agg" | "first_value" | "last_value")
        {
            return unsupported(format!("IGNORE NULLS with {name}"));
        }
        match (name, &args.values[..]) {
            ("count", [value]) => return self.count_of(value.clone(), over),
            ("sum", [value]) => return self.sum(name, value.clone(), over),
            ("avg" | "mean", [value]) => return self.average(value.clone(), over),
            ("min" | "max", [value]) => return self.extreme_of(name, value.clone(), over),
            ("bool_and" | "every" | "bool_or", [value])
                if value.ty.is_implicitly(&Type::Boolean) =>
            {
                let value = self.cast(value.clone(), &Type::Boolean)?;
                return self.extreme_of(if name == "bool_or" { "max" } else { "min" }, value, over);
            }
            ("approx_percentile", [value, share]) => {
                return self.approx_percentile(value.clone(), share.clone(), over);
            }
            ("array_agg", [value]) => return self.array_agg(value.clone(), over),
            (
                "count" | "sum" | "avg" | "mean" | "bool_and" | "every" | "bool_or" | "array_agg"
                | "approx_percentile",
                _,
            ) => {
                return Err(no_function(name, &args.values));
            }
            _ => {}
        }
        if let Some(function) = of_library {
            return self.library_aggregate_call(function, args.values, over, is_within_group);
        } else if is_ordered_set && !is_within_group {
            return Err(
                SqlState::WrongObjectType.error(format!("{name} needs WITHIN GROUP (ORDER BY …)"))
            );
        }
        let chosen = self.choose_function(name, args)?;
        match chosen.function.kind {
            Kind::Fold(_) if name == "regr_count" => {
                let row = self.row_of(chosen.args.clone())?;
                let pair = super::compare::all_of(
                    chosen.args.into_iter().map(|arg| arg.expr.is_not_null()).collect(),
                );
                self.count_of(Typed::new(plan::case(vec![(pair, row.expr)], None), row.ty), over)
            }
            Kind::Fold(_)
                if chosen.result == Type::Double
                    && chosen.args.len() == 1
                    && !over.is_distinct
                    && over.window.is_none() =>
            {
                self.float_variance(name, chosen.args.into_iter().next().expect("it has one"), over)
            }
            Kind::Fold(_) => self.fold(chosen, over),
            Kind::OrderedSet => self.ordered_set(chosen, over),
            _ => self.of_gathered(chosen, over),
        }
    }
}
