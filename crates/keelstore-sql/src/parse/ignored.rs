//! Refuses the clauses that the parser reads and DataFusion would pass over in silence.
//!
//! `exact::written` has those that a query of `pg_catalog` may use, or that depend on a function.

use std::ops::ControlFlow::{self, Break, Continue};

use datafusion::sql::sqlparser::ast::{
    Expr, Function, NamedWindowExpr, Query, Select, TableFactor, Visitor, WindowSpec, WindowType,
};

pub(super) struct Ignored;

impl Visitor for Ignored {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Self::Break> {
        if !query.locks.is_empty() {
            return Break("FOR UPDATE and FOR SHARE are not supported, as no row is ever locked");
        } else if query.for_clause.is_some() {
            return Break("FOR XML, FOR JSON and FOR BROWSE are not supported");
        }
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Self::Break> {
        if select.into.is_some() {
            return Break("a query cannot create or change anything");
        } else if !select.connect_by.is_empty() {
            return Break("CONNECT BY and START WITH are not supported; use WITH RECURSIVE");
        }
        for window in &select.named_window {
            if let NamedWindowExpr::WindowSpec(window) = &window.1 {
                check_window(window)?;
            }
        }
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Self::Break> {
        match factor {
            TableFactor::Table { sample: Some(_), .. }
            | TableFactor::Derived { sample: Some(_), .. } => {
                Break("TABLESAMPLE is not supported; filter on random()")
            }
            TableFactor::Table { with_hints, .. } if !with_hints.is_empty() => {
                Break("table hints, as in WITH (NOLOCK), are not supported")
            }
            _ => Continue(()),
        }
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Self::Break> {
        match expr {
            Expr::Function(Function { over: Some(WindowType::WindowSpec(window)), .. }) => {
                check_window(window)
            }
            _ => Continue(()),
        }
    }
}

/// DataFusion would leave out all that the named window says.
fn check_window(window: &WindowSpec) -> ControlFlow<&'static str> {
    match window.window_name {
        Some(_) => Break(
            "a window that builds on another is not supported; write it out, or use OVER name \
             with no parentheses",
        ),
        None => Continue(()),
    }
}
