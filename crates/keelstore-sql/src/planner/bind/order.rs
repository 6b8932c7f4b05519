//! ORDER BY, LIMIT and OFFSET.

use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, lit};
use datafusion::sql::sqlparser::ast::{self, LimitClause, OrderByExpr, OrderByOptions};
use keelstore_core::Result;

use super::scope::Place;
use super::{Binder, Relation, Typed, check_width, refuse, unsupported};
use crate::exec::{evaluate_constant, plan};
use crate::postgres_semantics::types::Type;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct SortTerm {
    pub value: Typed,
    pub is_descending: bool,
    pub nulls_first: bool,
}

#[derive(Clone, Default)]
pub(super) struct Limit {
    skip: Option<Expr>,
    fetch: Option<Expr>,
}

impl SortTerm {
    /// Creates a sort term. NULL sorts as greater than any value, unless the options say otherwise.
    pub fn new(value: Typed, options: OrderByOptions) -> Self {
        let is_descending = options.asc == Some(false);
        Self { value, is_descending, nulls_first: options.nulls_first.unwrap_or(is_descending) }
    }

    pub fn ascending(value: Typed) -> Self {
        Self::new(value, OrderByOptions::default())
    }

    pub fn sort_expr(&self) -> SortExpr {
        self.value.expr.clone().sort(!self.is_descending, self.nulls_first)
    }
}

pub(super) fn sorted(plan: LogicalPlan, order: &[SortTerm]) -> LogicalPlan {
    plan::sort(plan, &order.iter().map(SortTerm::sort_expr).collect::<Vec<_>>())
}

impl Limit {
    pub fn first(rows: i64) -> Self {
        Self { skip: None, fetch: Some(lit(rows)) }
    }

    pub fn of(&self, plan: LogicalPlan, order: &[SortTerm]) -> LogicalPlan {
        match self {
            Self { skip: None, fetch: None } => plan,
            Self { skip, fetch } => plan::limit(sorted(plan, order), skip.clone(), fetch.clone()),
        }
    }
}

impl Relation {
    pub fn sorted(&self) -> LogicalPlan {
        sorted(self.plan.clone(), &self.order)
    }
}

impl Binder<'_> {
    /// Binds the ORDER BY of an aggregate or a window, where a name or a number never refers to an
    /// output column.
    pub(super) fn sort_terms(&mut self, order: &[OrderByExpr]) -> Result<Vec<SortTerm>> {
        check_width(order.len())?;
        let term = |term: &OrderByExpr| {
            let value = self.expr(&term.expr)?;
            Ok(SortTerm::new(self.resolved(value)?, term.options))
        };
        order.iter().map(term).collect()
    }

    /// Returns the key to sort a value by. Floats need their own, because Arrow sorts them by their
    /// bits and would put -0 before 0.
    pub(super) fn sort_key(&mut self, value: Typed) -> Typed {
        if value.ty.is_float() {
            self.internal("$ordered", vec![value], Type::BigInt)
        } else {
            self.key(value)
        }
    }

    pub(super) fn keyed(&mut self, term: SortTerm) -> SortTerm {
        SortTerm { value: self.sort_key(term.value), ..term }
    }

    /// Makes each term a column that Arrow can sort by, and drops constant and repeated terms.
    pub(super) fn sortable(
        &mut self,
        plan: &mut LogicalPlan,
        terms: Vec<SortTerm>,
    ) -> Result<Vec<SortTerm>> {
        let mut terms: Vec<_> = terms
            .into_iter()
            .filter(|term| term.value.constant().is_none())
            .map(|term| self.keyed(term))
            .collect();
        self.materialize(plan, terms.iter_mut().map(|term| &mut term.value))?;
        let mut seen = std::collections::HashSet::new();
        terms.retain(|term| seen.insert(term.value.expr.clone()));
        Ok(terms)
    }

    pub(super) fn limit(&mut self, clause: Option<&LimitClause>) -> Result<Limit> {
        let (fetch, skip) = match clause {
            None => return Ok(Limit::default()),
            Some(LimitClause::LimitOffset { limit, offset, limit_by }) => {
                refuse(&[(!limit_by.is_empty(), "LIMIT BY")])?;
                (limit.as_ref(), offset.as_ref().map(|offset| &offset.value))
            }
            Some(LimitClause::OffsetCommaLimit { offset, limit }) => (Some(limit), Some(offset)),
        };
        Ok(Limit { skip: self.row_count(skip, "OFFSET")?, fetch: self.row_count(fetch, "LIMIT")? })
    }

    /// Binds the count of a LIMIT or an OFFSET. A NULL count is the same as omitting the clause.
    fn row_count(
        &mut self,
        count: Option<&ast::Expr>,
        clause: &'static str,
    ) -> Result<Option<Expr>> {
        let Some(count) = count else { return Ok(None) };
        let count = self.in_frame(Place::plain(clause), |this| this.expr(count))?;
        let count = self.coerce(count, &Type::BigInt, clause)?;
        let is_constant = count.constant().is_some();
        let count = self.internal(
            "$row_count",
            vec![count, Typed::boolean(lit(clause == "OFFSET"))],
            Type::BigInt,
        );
        if self.has_steps(&count.expr) {
            return unsupported(format!("a correlated subquery in {clause}"));
        } else if is_constant {
            return Ok(Some(evaluate_constant(&count.expr)?)
                .filter(|count| !count.is_null())
                .map(lit));
        }
        self.attach(&mut plan::one_row(), count.expr).map(Some)
    }
}
