//! Sees a statement just before DataFusion does, for what its planner would lose.

use std::ops::ControlFlow::{self, Break, Continue};

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArguments, Query, Statement, TableAlias, TableFactor, VisitMut,
    VisitorMut,
};
use keelstore_core::{Error, Result};

use super::sizes;
use crate::parse::identifier;

pub(crate) fn mend_written(statement: &mut Statement, state: &SessionState) -> Result<()> {
    let refusal = statement.visit(&mut Mender(state)).break_value();
    refusal.map_or(Ok(()), |cause| Err(Error::invalid(cause)))
}

struct Mender<'a>(&'a SessionState);

impl VisitorMut for Mender<'_> {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        let mut defined = query.with.iter().flat_map(|with| &with.cte_tables);
        defined.try_for_each(|defined| check_alias(&defined.alias))
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        use TableFactor as F;
        match factor {
            F::Table { with_ordinality: true, .. } | F::Function { with_ordinality: true, .. } => {
                Break("WITH ORDINALITY is not supported; use row_number()")
            }
            F::Table { alias: Some(alias), .. }
            | F::Function { alias: Some(alias), .. }
            | F::Derived { alias: Some(alias), .. }
            | F::NestedJoin { alias: Some(alias), .. }
            | F::UNNEST { alias: Some(alias), .. } => check_alias(alias),
            _ => Continue(()),
        }
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        if let Expr::Function(call) = expr
            && has_clauses(call)
            && let Some(name) = call.name.0.last().and_then(|part| part.as_ident())
            && self.0.scalar_functions().contains_key(&identifier(name))
        {
            return Break(
                "DISTINCT, ORDER BY, FILTER, WITHIN GROUP, IGNORE NULLS and OVER are not supported \
                 in a call that is neither an aggregate nor a window function",
            );
        }
        sizes::mend(expr)
    }
}

fn check_alias(alias: &TableAlias) -> ControlFlow<&'static str> {
    match alias.columns.iter().any(|column| column.data_type.is_some()) {
        true => Break("types in the columns of an alias are not supported; use casts"),
        false => Continue(()),
    }
}

fn has_clauses(call: &Function) -> bool {
    let has_some_inside = matches!(&call.args, FunctionArguments::List(list)
        if list.duplicate_treatment.is_some() || !list.clauses.is_empty());
    has_some_inside
        || call.filter.is_some()
        || call.null_treatment.is_some()
        || call.over.is_some()
        || !call.within_group.is_empty()
}
