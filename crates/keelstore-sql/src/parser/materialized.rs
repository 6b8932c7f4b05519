//! CREATE and REFRESH MATERIALIZED VIEW, and what in a query's text keeps such a view from being live.

use std::ops::{ControlFlow, Range};

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArguments, Query, SetExpr, TableFactor, Visit, Visitor,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use keelstore_core::Result;

use super::offsets::Offsets;
use super::statement::{CreateMaterialized, Statement};
use super::{Words, stored_query};

impl Words<'_> {
    pub(super) fn materialized_statement(&mut self) -> Result<Option<Statement>> {
        if self.take("REFRESH MATERIALIZED VIEW") {
            // No refresh makes a reader wait.
            self.take("CONCURRENTLY");
            return Ok(Some(Statement::Refresh {
                name: self.table()?,
                is_without_rows: self.is_without_rows(),
            }));
        } else if !self.take("CREATE MATERIALIZED VIEW") {
            return Ok(None);
        }
        let (if_not_exists, name, columns) =
            (self.take("IF NOT EXISTS"), self.table()?, self.view_columns()?);
        let options = self.with()?;
        let (query, start) = self.view_query(&columns)?;
        let is_without_rows = self.is_without_rows();
        let create =
            CreateMaterialized { name, if_not_exists, options, query, start, is_without_rows };
        Ok(Some(Statement::CreateMaterialized(Box::new(create))))
    }

    fn is_without_rows(&mut self) -> bool {
        !self.take("WITH DATA") && self.take("WITH NO DATA")
    }
}

/// The bytes of a text that a span covers.
pub(crate) fn bytes_of(text: &str, span: Span) -> Range<u64> {
    let mut offsets = Offsets::new(text);
    offsets.of(span.start) as u64..offsets.of(span.end) as u64
}

struct Obstacles;

impl Visitor for Obstacles {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<&'static str> {
        ControlFlow::Break(match *query.body {
            _ if query.with.is_some() => "it has a WITH query",
            _ if query.limit_clause.is_some() => "it has a LIMIT or an OFFSET",
            SetExpr::SetOperation { .. } => "it has a UNION, an INTERSECT or an EXCEPT",
            _ => return ControlFlow::Continue(()),
        })
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<&'static str> {
        match factor {
            TableFactor::Table { args: None, .. }
            | TableFactor::Derived { lateral: false, .. }
            | TableFactor::NestedJoin { .. } => ControlFlow::Continue(()),
            _ => ControlFlow::Break("it has a function or a LATERAL item in FROM"),
        }
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<&'static str> {
        ControlFlow::Break(match expr {
            Expr::Function(call) if call.over.is_some() => "it has a window function",
            Expr::Function(call) if matches!(call.args, FunctionArguments::Subquery(_)) => {
                "it has a subquery"
            }
            Expr::Subquery(_) | Expr::Exists { .. } | Expr::InSubquery { .. } => {
                "it has a subquery"
            }
            _ => return ControlFlow::Continue(()),
        })
    }
}

/// Says why a view of this query cannot be live, if its text alone shows that.
pub(crate) fn obstacle_to_live(query: &str) -> Result<Option<&'static str>> {
    Ok(stored_query(query)?.visit(&mut Obstacles).break_value())
}
