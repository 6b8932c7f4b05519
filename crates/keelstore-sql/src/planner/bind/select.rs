//! One SELECT, with the ORDER BY and the LIMIT that follow it.

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast::{
    self, Distinct, OrderByExpr, Select, SelectItem, SelectItemQualifiedWildcardKind, Spanned,
    UnaryOperator, Value,
};
use keelstore_core::{Result, SqlState};

use super::containers::expanded;
use super::expr::{idents, unparenthesized};
use super::order::Limit;
use super::scope::Place;
use super::{
    Binder, Output, Relation, SortTerm, Typed, check_width, labels, located, refuse, unsupported,
};
use crate::exec::plan;
use crate::parser::identifier;

/// The select list, followed by the expressions that only ORDER BY and DISTINCT ON need.
#[derive(Default)]
pub(super) struct Terms<'a> {
    pub outputs: Vec<Output>,
    /// Each output's original expression, or `None` if it came from `*`.
    written: Vec<Option<&'a ast::Expr>>,
    shown: usize,
    /// The indexes of the outputs that GROUP BY refers to.
    keys: Vec<usize>,
}

impl<'a> Terms<'a> {
    pub fn of(outputs: Vec<Output>) -> Self {
        Self { written: vec![None; outputs.len()], shown: outputs.len(), outputs, keys: Vec::new() }
    }

    /// Whether GROUP BY refers to two outputs that have the same value. PostgreSQL treats them as
    /// two separate keys.
    pub fn has_twin_keys(&self) -> bool {
        self.keys.iter().any(|&a| {
            self.keys.iter().any(|&b| a != b && self.outputs[a].value == self.outputs[b].value)
        })
    }

    fn push(&mut self, output: Output, written: Option<&'a ast::Expr>) -> Result<()> {
        self.outputs.push(output);
        self.written.push(written.map(unparenthesized));
        check_width(self.outputs.len())
    }

    /// Returns the index of the output that a bare name, a position or a repeated expression refers
    /// to.
    fn referred_to(
        &self,
        expr: &ast::Expr,
        clause: &str,
        takes_names: bool,
    ) -> Result<Option<usize>> {
        let (digits, is_negative) = match unparenthesized(expr) {
            ast::Expr::Identifier(name) if takes_names => {
                return self.named(&identifier(name), clause);
            }
            ast::Expr::Value(value) => (&value.value, false),
            ast::Expr::UnaryOp { op: UnaryOperator::Minus, expr }
                if let ast::Expr::Value(value) = &**expr =>
            {
                (&value.value, true)
            }
            other => return Ok(self.written.iter().position(|written| *written == Some(other))),
        };
        match digits {
            Value::Placeholder(_) => Ok(None),
            Value::Number(digits, _) if digits.parse::<i32>().is_ok() => match digits.parse() {
                Ok(position @ 1..) if position <= self.shown && !is_negative => {
                    Ok(Some(position - 1))
                }
                _ => Err(SqlState::InvalidColumnReference
                    .error(format!("{clause} position {expr} is not in the select list"))),
            },
            // Other constants are not errors: a parameter is a constant too, and tools write
            // `ORDER BY NULL`.
            _ => {
                Ok(self.written.iter().position(|written| *written == Some(unparenthesized(expr))))
            }
        }
    }

    fn named(&self, name: &str, clause: &str) -> Result<Option<usize>> {
        let having = |name_of: fn(&Output) -> &str| {
            (0..self.shown).filter(|&nth| name_of(&self.outputs[nth]) == name).collect::<Vec<_>>()
        };
        let found = Some(having(|output| &output.label))
            .filter(|found| !found.is_empty())
            .unwrap_or_else(|| having(|output| &output.name));
        if found.iter().any(|&nth| self.outputs[nth].value != self.outputs[found[0]].value) {
            return Err(SqlState::AmbiguousColumn.error(format!("{clause} {name:?} is ambiguous")));
        }
        Ok(found.first().copied())
    }
}

/// A term of ORDER BY: its index in [`Terms`], and its sort options.
pub(super) type Ordering = (usize, ast::OrderByOptions);

impl Binder<'_> {
    pub(super) fn select_list<'a>(&mut self, items: &'a [SelectItem]) -> Result<Terms<'a>> {
        let mut terms = Terms::default();
        for item in items {
            let all = match item {
                SelectItem::UnnamedExpr(expr) if let Some((root, steps)) = expanded(expr) => {
                    self.access(root, steps).and_then(|row| self.fields(row))
                }
                SelectItem::UnnamedExpr(expr) => {
                    let (value, label) = (self.expr(expr)?, labels::label(expr));
                    terms.push(
                        Output {
                            name: labels::name(expr).unwrap_or_else(|| label.clone()),
                            label,
                            value,
                        },
                        Some(expr),
                    )?;
                    continue;
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    terms.push(Output::new(identifier(alias), self.expr(expr)?), Some(expr))?;
                    continue;
                }
                SelectItem::Wildcard(_) => self.all_columns(&[]),
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(table),
                    _,
                ) => self.all_columns(&idents(table)),
                _ => unsupported(format!("{item} in a select list")),
            };
            all.map_err(|error| located(error, || item.span()))?
                .into_iter()
                .try_for_each(|output| terms.push(output, None))?;
        }
        Ok(Terms { shown: terms.outputs.len(), ..terms })
    }

    /// Binds a term of ORDER BY or DISTINCT ON, where a bare name is looked up among the outputs
    /// first.
    fn order_term<'a>(
        &mut self,
        expr: &'a ast::Expr,
        clause: &str,
        terms: &mut Terms<'a>,
    ) -> Result<usize> {
        let place = match terms
            .referred_to(expr, clause, true)
            .map_err(|error| located(error, || expr.span()))?
        {
            Some(place) => place,
            None => {
                let value = self.expr(expr)?;
                match terms
                    .outputs
                    .iter()
                    .position(|it| it.value.expr == value.expr && it.value.ty == value.ty)
                {
                    Some(place) => place,
                    None => terms
                        .push(Output::new("", value), Some(expr))
                        .map(|()| terms.outputs.len() - 1)?,
                }
            }
        };
        terms.outputs[place].value = self.resolved(terms.outputs[place].value.clone())?;
        Ok(place)
    }

    pub(super) fn orderings<'a>(
        &mut self,
        order: &'a [OrderByExpr],
        terms: &mut Terms<'a>,
    ) -> Result<Vec<Ordering>> {
        check_width(order.len())?;
        order
            .iter()
            .map(|term| Ok((self.order_term(&term.expr, "ORDER BY", terms)?, term.options)))
            .collect()
    }

    /// Binds a term of GROUP BY, where a bare name is looked up among the FROM columns first.
    pub(super) fn group_term(&mut self, expr: &ast::Expr, terms: &mut Terms) -> Result<Typed> {
        let is_input = matches!(unparenthesized(expr), ast::Expr::Identifier(name) if self.input_named(self.frames.len() - 1, &identifier(name))?.is_some());
        match terms
            .referred_to(expr, "GROUP BY", !is_input)
            .map_err(|error| located(error, || expr.span()))?
        {
            Some(place) => {
                terms.outputs[place].value = self.resolved(terms.outputs[place].value.clone())?;
                terms.keys.extend(Some(place).filter(|place| !terms.keys.contains(place)));
                Ok(terms.outputs[place].value.clone())
            }
            None => self.expr(expr).and_then(|value| self.resolved(value)),
        }
    }

    pub(super) fn clause(
        &mut self,
        condition: Option<&ast::Expr>,
        place: Place,
    ) -> Result<Option<Expr>> {
        condition
            .map(|condition| self.in_place(place, |this| this.predicate(condition, place.name)))
            .transpose()
    }

    pub(super) fn check_clauses(select: &Select) -> Result<()> {
        refuse(&[
            (select.into.is_some(), "SELECT INTO"),
            (select.top.is_some(), "TOP, unlike LIMIT,"),
            (!select.connect_by.is_empty(), "CONNECT BY, unlike WITH RECURSIVE,"),
            (!select.lateral_views.is_empty(), "LATERAL VIEW"),
            (select.prewhere.is_some(), "PREWHERE"),
            (select.exclude.is_some(), "EXCLUDE"),
            (
                !select.cluster_by.is_empty()
                    || !select.distribute_by.is_empty()
                    || !select.sort_by.is_empty(),
                "CLUSTER BY, DISTRIBUTE BY or SORT BY",
            ),
            (
                select.value_table_mode.is_some() || select.select_modifiers.is_some(),
                "this form of SELECT",
            ),
        ])
    }

    /// Binds a SELECT. The caller must have opened its frame.
    pub(super) fn select(
        &mut self,
        select: &Select,
        order: &[OrderByExpr],
        limit: &Limit,
    ) -> Result<Relation> {
        Self::check_clauses(select)?;
        let mut plan = self.from(&select.from)?;
        self.define_windows(&select.named_window)?;
        self.frame().place = Place::SELECT;
        let mut terms = self.select_list(&select.projection)?;
        let condition = self.clause(select.selection.as_ref(), Place::plain("WHERE"))?;
        if select.having.is_some()
            || select.qualify.is_some()
            || !order.is_empty()
            || select.group_by != ast::GroupByExpr::Expressions(Vec::new(), Vec::new())
        {
            self.frame().aliases.clone_from(&terms.outputs);
        }
        let mut having = self.clause(
            select.having.as_ref(),
            Place { takes_aggregates: true, ..Place::plain("HAVING") },
        )?;
        let mut qualify = self.clause(
            select.qualify.as_ref(),
            Place { name: "QUALIFY", takes_sets: false, ..Place::SELECT },
        )?;
        if having.as_ref().is_some_and(|having| self.has_window(having)) {
            return Err(
                SqlState::WindowingError.error("a window function is not allowed in HAVING")
            );
        }
        let orderings = self.orderings(order, &mut terms)?;
        let distinct_on = match &select.distinct {
            Some(Distinct::On(exprs)) => exprs
                .iter()
                .map(|expr| self.order_term(expr, "DISTINCT ON", &mut terms))
                .collect::<Result<_>>()?,
            _ => Vec::new(),
        };
        let grouping = self.grouping_clause(&select.group_by, &mut terms)?;

        plan = self.filter(plan, condition)?;
        let frame = self.frame();
        if grouping.is_written
            || having.is_some()
            || !frame.aggregates.is_empty()
            || !frame.groupings.is_empty()
        {
            frame.order.clear();
            let exprs = terms
                .outputs
                .iter_mut()
                .map(|output| &mut output.value.expr)
                .chain(&mut having)
                .chain(&mut qualify);
            plan = self.group(plan, grouping, exprs.collect())?;
            plan = self.filter(plan, having)?;
        }
        let exprs: Vec<_> = terms.outputs.iter().map(|output| &output.value.expr).collect();
        self.attach_windows(&mut plan, &exprs.iter().copied().chain(&qualify).collect::<Vec<_>>())?;
        plan = self.filter(plan, qualify)?;
        let is_ordered = !orderings.is_empty() || !self.frame().order.is_empty();
        // DISTINCT ON picks its rows before set-returning functions multiply them, unless it or
        // ORDER BY refers to such a function.
        let is_set = |place: &usize| self.has_set(exprs[*place]);
        let is_postponed = !distinct_on.is_empty()
            && !orderings.is_empty()
            && !distinct_on.iter().chain(orderings.iter().map(|it| &it.0)).any(is_set);
        let mut ties: Vec<_> = self
            .attach_sets(&mut plan, if is_postponed { &[] } else { &exprs }, is_ordered)?
            .into_iter()
            .map(SortTerm::ascending)
            .collect();
        if orderings.is_empty() {
            ties = [std::mem::take(&mut self.frame().order), ties].concat();
        }
        if select.distinct == Some(Distinct::Distinct) {
            if terms.outputs.len() > terms.shown {
                return Err(SqlState::InvalidColumnReference.error(
                    "with SELECT DISTINCT, what ORDER BY names must be in the select list",
                ));
            }
            plan = self.distinct(
                plan,
                terms.outputs.iter_mut().map(|output| &mut output.value).collect(),
                Vec::new(),
            )?;
            ties.clear();
        }
        self.finish(plan, terms, &orderings, ties, &distinct_on, limit)
    }

    /// Orders and limits the rows. Outputs that no clause needs are computed only after that.
    pub(super) fn finish(
        &mut self,
        mut plan: LogicalPlan,
        mut terms: Terms,
        orderings: &[Ordering],
        ties: Vec<SortTerm>,
        distinct_on: &[usize],
        limit: &Limit,
    ) -> Result<Relation> {
        let is_key = |nth: usize| {
            orderings.iter().any(|(place, _)| *place == nth) || distinct_on.contains(&nth)
        };
        let keys = terms
            .outputs
            .iter_mut()
            .enumerate()
            .filter(|(nth, output)| is_key(*nth) && output.value.constant().is_none());
        self.materialize(&mut plan, keys.map(|(_, output)| &mut output.value))?;
        let term = |&(place, options): &Ordering| {
            SortTerm::new(terms.outputs[place].value.clone(), options)
        };
        let mut order =
            self.sortable(&mut plan, orderings.iter().map(term).chain(ties).collect())?;
        if !distinct_on.is_empty() {
            let leading = orderings
                .iter()
                .take_while(|(place, _)| distinct_on.contains(place))
                .collect::<Vec<_>>();
            if leading.len() < orderings.len()
                && !distinct_on.iter().all(|key| leading.iter().any(|(place, _)| place == key))
            {
                return Err(SqlState::InvalidColumnReference
                    .error("ORDER BY must start with the expressions of DISTINCT ON"));
            }
            let keys = distinct_on
                .iter()
                .map(|&place| terms.outputs[place].value.clone())
                .filter(|key| key.constant().is_none());
            let partition = keys.map(|key| self.sort_key(key).expr).collect();
            let number = self.fresh_column("row_number", DataType::UInt64);
            let call = plan::named(
                plan::row_number(partition, order.iter().map(SortTerm::sort_expr).collect()),
                &number,
            );
            plan = plan::filter(
                plan::window(plan, vec![call])?,
                vec![Expr::Column(number).eq(lit(1_u64))],
            )?;
            let exprs: Vec<_> = terms.outputs.iter().map(|output| &output.value.expr).collect();
            order.extend(
                self.attach_sets(&mut plan, &exprs, true)?.into_iter().map(SortTerm::ascending),
            );
        }
        plan = limit.of(plan, &order);
        terms.outputs.truncate(terms.shown);
        for output in &mut terms.outputs {
            output.value.expr = self.attach(&mut plan, output.value.expr.clone())?;
        }
        Ok(Relation { plan, outputs: terms.outputs, order })
    }
}
