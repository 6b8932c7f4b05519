//! Binds a query with any kind of body, and VALUES.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{Expr, LogicalPlan, Values};
use datafusion::sql::sqlparser::ast::{self, OrderByExpr, OrderByKind, Query, SetExpr};
use keelstore_core::{Error, Result, SqlState};

use super::order::Limit;
use super::scope::{Place, Range, Scope};
use super::select::Terms;
use super::{Binder, Output, Relation, TERMS_PER_STEP, Typed, check_width, refuse, unsupported};
use crate::common::error::from_datafusion;
use crate::exec::plan;

impl Binder<'_> {
    #[recursive::recursive]
    pub(super) fn query(&mut self, query: &Query) -> Result<Relation> {
        if self.names.is_none() && self.given.is_none() {
            return Err(super::one_at_a_time());
        }
        refuse(&[
            (!query.locks.is_empty(), "FOR UPDATE or FOR SHARE, as no row is ever locked,"),
            (query.for_clause.is_some(), "FOR XML, FOR JSON or FOR BROWSE"),
            (query.fetch.is_some(), "this form of FETCH"),
            (
                query.settings.is_some()
                    || query.format_clause.is_some()
                    || !query.pipe_operators.is_empty(),
                "SETTINGS, FORMAT or a pipe",
            ),
        ])?;
        let order = match query.order_by.as_ref().map(|order| &order.kind) {
            None => &[][..],
            Some(OrderByKind::Expressions(terms)) => terms,
            Some(OrderByKind::All(_)) => return unsupported("ORDER BY ALL"),
        };
        self.count(TERMS_PER_STEP)?;
        let defined = self.definitions.len();
        query.with.iter().try_for_each(|with| self.define(with, query))?;
        let limit = self.limit(query.limit_clause.as_ref())?;
        let relation = self.body(&query.body, order, &limit);
        self.definitions.truncate(defined);
        relation
    }

    #[recursive::recursive]
    pub(super) fn body(
        &mut self,
        body: &SetExpr,
        order: &[OrderByExpr],
        limit: &Limit,
    ) -> Result<Relation> {
        let relation = match body {
            SetExpr::Select(select) => {
                return self
                    .in_frame(Place::plain("FROM"), |this| this.select(select, order, limit));
            }
            // `(SELECT …) ORDER BY x` is the same as without the parentheses.
            SetExpr::Query(inner)
                if inner.order_by.is_none()
                    && inner.limit_clause.is_none()
                    && inner.with.is_none()
                    && inner.locks.is_empty() =>
            {
                return self.body(&inner.body, order, limit);
            }
            SetExpr::Query(inner) => self.query(inner)?,
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                self.set_operation(left, *op, *set_quantifier, right)?
            }
            SetExpr::Values(values) => {
                self.in_frame(Place::plain("VALUES"), |this| this.values(values))?
            }
            _ => {
                return Err(Error::unsupported(
                    "WITH before a write, or a write inside WITH, is not supported; use a subquery",
                ));
            }
        };
        if order.is_empty() {
            return Ok(Relation { plan: limit.of(relation.plan, &relation.order), ..relation });
        }
        let Relation { plan, outputs, .. } = self.projected(relation)?;
        self.in_frame(Place::plain("the ORDER BY of a UNION or of VALUES"), |this| {
            this.frame()
                .scopes
                .push(Scope::of(Range { columns: outputs.clone(), ..Range::default() }));
            let mut terms = Terms::of(outputs);
            let orderings = this.orderings(order, &mut terms)?;
            this.finish(plan, terms, &orderings, Vec::new(), &[], limit)
        })
    }

    /// Adds a projection that makes each output and each sort term a new column.
    pub(super) fn projected(
        &mut self,
        Relation { plan, mut outputs, mut order }: Relation,
    ) -> Result<Relation> {
        let mut exprs = Vec::new();
        let values = outputs.iter_mut().map(|output| (output.name.as_str(), &mut output.value));
        for (hint, value) in values.chain(order.iter_mut().map(|term| ("order", &mut term.value))) {
            *value = self.resolved(value.clone())?;
            let column = self.fresh_column(hint, value.ty.arrow());
            exprs.push(plan::named(
                std::mem::replace(&mut value.expr, Expr::Column(column.clone())),
                &column,
            ));
        }
        self.spend(exprs.len() as u64)?;
        Ok(Relation { plan: plan::project(plan, exprs)?, outputs, order })
    }

    fn values(&mut self, values: &ast::Values) -> Result<Relation> {
        let mut columns: Vec<Vec<Typed>> =
            vec![Vec::new(); values.rows.first().map_or(0, |row| row.content.len())];
        check_width(columns.len())?;
        for row in &values.rows {
            if row.content.len() != columns.len() {
                return Err(SqlState::SyntaxError
                    .error("the lists of VALUES must all have the same length"));
            }
            columns
                .iter_mut()
                .zip(self.exprs(&row.content)?)
                .for_each(|(column, cell)| column.push(cell));
        }
        let (mut outputs, mut lists) = (Vec::new(), Vec::new());
        for (number, cells) in (1..).zip(columns) {
            let (cells, ty, shown) = self.unify(cells, "VALUES")?;
            let column = self.fresh_column("column", ty.arrow());
            outputs.push(Output::new(
                format!("column{number}"),
                Typed { expr: Expr::Column(column), ty, shown },
            ));
            lists.push(cells);
        }
        if lists.iter().flatten().all(|cell| cell.constant().is_some()) {
            return Ok(Relation {
                plan: constant_rows(&outputs, lists, values.rows.len())?,
                outputs,
                order: Vec::new(),
            });
        }
        // Build an array for each column, and unnest all the arrays side by side.
        self.frame().place.takes_sets = true;
        for (output, cells) in outputs.iter_mut().zip(lists) {
            let list = self.internal("$list", cells, output.value.ty.clone().array());
            output.value.expr = self.set("column", list)?.expr;
        }
        let mut plan = plan::one_row();
        self.attach_sets(
            &mut plan,
            &outputs.iter().map(|output| &output.value.expr).collect::<Vec<_>>(),
            false,
        )?;
        Ok(Relation { plan, outputs, order: Vec::new() })
    }
}

fn constant_rows(outputs: &[Output], columns: Vec<Vec<Typed>>, rows: usize) -> Result<LogicalPlan> {
    let field = |output: &Output| {
        output
            .value
            .expr
            .try_as_col()
            .map(|Column { name, .. }| Field::new(name, output.value.ty.arrow(), true))
    };
    let schema =
        DFSchema::try_from(Schema::new(outputs.iter().filter_map(field).collect::<Vec<_>>()))
            .map_err(from_datafusion)?;
    let mut values = vec![Vec::new(); rows];
    for column in columns {
        values.iter_mut().zip(column).for_each(|(row, cell)| row.push(cell.expr));
    }
    Ok(LogicalPlan::Values(Values { schema: Arc::new(schema), values }))
}
