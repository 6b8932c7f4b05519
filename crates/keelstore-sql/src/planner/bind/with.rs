//! Named queries: WITH queries and views.

use std::collections::{HashSet, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{
    self, Cte, Query, SetExpr, SetOperator, Visit, With, visit_relations,
};
use keelstore_core::{Error, Result, SqlState};

use super::expr::idents;
use super::materialized::Given;
use super::scope::rename;
use super::set_operation::keeps_repeats;
use super::subquery::is_correlated;
use super::{Binder, Output, Relation, Shown, located, refuse, unsupported};
use crate::client::SearchPath;
use crate::common::error::from_datafusion;
use crate::exec::{plan, shared_rows};
use crate::parser::{identifier, stored_query};

const VIEW_DEPTH_MAX: usize = 32;

/// A query that is bound once, and inlined wherever it is referenced.
#[derive(Clone)]
pub(super) struct Reusable {
    relation: Relation,
    terms: u64,
    /// How many of those are behind the scans of shared queries. The planner visits them at each use too.
    hidden_terms: u64,
}

pub(super) struct Definition {
    name: String,
    /// `None` while binding the part of a recursive query that must not refer to the query itself.
    query: Option<Reusable>,
    uses: usize,
}

/// Returns the unqualified table names in `tree`, once for each reference.
fn tables_named(tree: &impl Visit) -> Vec<String> {
    let mut names = Vec::new();
    let _ = visit_relations(tree, |table| {
        names.extend(<[_; 1]>::try_from(idents(table)).map(|[own]| identifier(&own)));
        ControlFlow::<()>::Continue(())
    });
    names
}

fn times_named(tree: &impl Visit, name: &str) -> usize {
    tables_named(tree).iter().filter(|own| *own == name).count()
}

/// Orders the WITH queries so that each follows those it refers to. Under RECURSIVE, a query can
/// refer to one that is written after it.
fn in_order_of_need(with: &With) -> Result<Vec<&Cte>> {
    if !with.recursive {
        return Ok(with.cte_tables.iter().collect());
    }
    let mut open: Vec<_> = with
        .cte_tables
        .iter()
        .map(|cte| (cte, identifier(&cte.alias.name), tables_named(&cte.query)))
        .collect();
    let (mut undefined, mut ordered): (HashSet<_>, _) =
        (open.iter().map(|it| it.1.clone()).collect(), Vec::new());
    while !open.is_empty() {
        let ready = open.iter().position(|(_, own, named)| {
            named.iter().all(|name| name == own || !undefined.contains(name))
        });
        let (cte, name, _) = open
            .remove(ready.map_or_else(|| unsupported("recursion between two WITH queries"), Ok)?);
        undefined.remove(&name);
        ordered.push(cte);
    }
    Ok(ordered)
}

fn invalid_recursion(name: &str, cause: &str) -> Error {
    SqlState::InvalidRecursion.error(format!("the recursive query {name:?} {cause}"))
}

impl Binder<'_> {
    fn reusable(&mut self, bind: impl FnOnce(&mut Self) -> Result<Relation>) -> Result<Reusable> {
        let outer = std::mem::take(&mut self.hidden_terms);
        let relation = bind(self).and_then(|relation| self.projected(relation))?;
        let hidden_terms = std::mem::replace(&mut self.hidden_terms, outer);
        Ok(Reusable {
            terms: plan::plan_size(&relation.plan) + hidden_terms,
            hidden_terms,
            relation,
        })
    }

    fn reuse(&mut self, query: Reusable, is_first_use: bool) -> Result<Relation> {
        let mut relation = query.relation;
        self.hidden_terms += query.hidden_terms;
        if !is_first_use {
            self.spend(query.terms)?;
            // The plan's inner columns have the same names as in the first use, so decorrelation
            // must not pull anything out of it. An empty LIMIT prevents that.
            if is_correlated(&relation.plan) {
                relation.plan = plan::limit(relation.plan, None, None);
            }
        }
        self.projected(relation)
    }

    /// Materializes a [`Self::projected`] query, so that its rows are computed once however often
    /// they are read.
    pub(super) fn shared(&mut self, mut relation: Relation) -> Result<Relation> {
        let rows = shared_rows(&self.names.expect("it is no transform").statement, relation.plan)?;
        relation.plan = plan::scan(&self.fresh_name("shared"), rows)?;
        let values = relation
            .outputs
            .iter_mut()
            .map(|output| &mut output.value)
            .chain(relation.order.iter_mut().map(|term| &mut term.value));
        values.zip(plan::columns(&relation.plan)).for_each(|(value, column)| value.expr = column);
        self.projected(relation)
    }

    /// Binds the queries of a WITH clause. `query` is the query that the clause belongs to.
    pub(super) fn define(&mut self, with: &With, query: &Query) -> Result<()> {
        let first = self.definitions.len();
        for cte in in_order_of_need(with)? {
            let name = identifier(&cte.alias.name);
            let at_name = |error| located(error, || cte.alias.name.span);
            if self.definitions[first..].iter().any(|known| known.name == name) {
                return Err(at_name(
                    SqlState::DuplicateAlias.error(format!("WITH defines {name:?} twice")),
                ));
            }
            let is_recursive = with.recursive && times_named(&cte.query, &name) > 0;
            let mut defined = self
                .reusable(|this| {
                    if is_recursive { this.recursive(&name, cte) } else { this.query(&cte.query) }
                })
                .map_err(at_name)?;
            rename(&mut defined.relation.outputs, &cte.alias).map_err(at_name)?;
            // A query that is volatile or has a LIMIT could return different rows if it ran again.
            let plan = &defined.relation.plan;
            let (is_volatile, is_limited) = (
                plan::is_volatile(plan),
                plan::any_step(plan, |step| matches!(step, LogicalPlan::Limit(_))),
            );
            // Reading a table again costs no more than reading a copy, and can use its indexes.
            let computes = |step: &LogicalPlan| {
                !matches!(
                    step,
                    LogicalPlan::TableScan(_)
                        | LogicalPlan::Filter(_)
                        | LogicalPlan::Projection(_)
                        | LogicalPlan::Union(_)
                        | LogicalPlan::Values(_)
                        | LogicalPlan::EmptyRelation(_)
                )
            };
            let is_costly = match cte.materialized {
                Some(ref asked) => *asked == ast::CteAsMaterialized::Materialized,
                None => plan::any_step(plan, computes),
            };
            let is_repeated = (is_volatile || is_limited || is_costly && self.can_share(plan))
                && times_named(query, &name) > 1 + usize::from(is_recursive);
            match is_correlated(plan) {
                false if is_volatile || is_repeated => {
                    defined.relation = self.shared(defined.relation)?;
                    defined.hidden_terms = defined.terms;
                }
                true if is_volatile && is_repeated => {
                    return unsupported(
                        "naming a WITH query twice that is both volatile and correlated",
                    );
                }
                _ => {}
            }
            self.definitions.push(Definition { name, query: Some(defined), uses: 0 });
        }
        Ok(())
    }

    /// Whether a plan can run by itself. One that reads the last round of a recursive query cannot.
    fn can_share(&self, plan: &LogicalPlan) -> bool {
        let is_work_table = |step: &LogicalPlan| matches!(step, LogicalPlan::TableScan(scan) if source_as_provider(&scan.source).is_ok_and(|it| it.is::<CteWorkTable>()));
        self.names.is_some() && !plan::any_step(plan, is_work_table)
    }

    /// The WITH query of this name, if there is one.
    pub(super) fn defined(&mut self, name: &str) -> Result<Option<Relation>> {
        let Some(definition) =
            self.definitions.iter_mut().rfind(|definition| definition.name == name)
        else {
            return Ok(None);
        };
        definition.uses += 1;
        let query = definition
            .query
            .clone()
            .ok_or_else(|| invalid_recursion(name, "can name itself only after its UNION"))?;
        let is_first_use = definition.uses == 1;
        self.reuse(query, is_first_use).map(Some)
    }

    fn recursive(&mut self, name: &str, cte: &Cte) -> Result<Relation> {
        let mut query = &*cte.query;
        while let (SetExpr::Query(inner), None, None, None) =
            (&*query.body, &query.with, &query.order_by, &query.limit_clause)
        {
            query = inner;
        }
        let defined = self.definitions.len();
        self.definitions.push(Definition { name: name.to_owned(), query: None, uses: 0 });
        let relation = match &*query.body {
            SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right }
                if times_named(&query.with, name) == 0 =>
            {
                refuse(&[(
                    query.order_by.is_some()
                        || query.limit_clause.is_some()
                        || !query.locks.is_empty(),
                    "ORDER BY, LIMIT or FOR UPDATE in a recursive query",
                )])?;
                query.with.iter().try_for_each(|with| self.define(with, query))?;
                self.rounds(defined, cte, left, right, !keeps_repeats(*set_quantifier)?)
            }
            // The query may not be recursive after all, because an inner WITH can shadow the name.
            _ => self.query(&cte.query),
        };
        self.definitions.truncate(defined);
        relation
    }

    /// Plans a recursive query. Each iteration of `step` reads the rows of the previous iteration,
    /// and the first reads those of `start`.
    fn rounds(
        &mut self,
        definition: usize,
        cte: &Cte,
        start: &SetExpr,
        step: &SetExpr,
        is_distinct: bool,
    ) -> Result<Relation> {
        let (start, table, earns_terms) =
            (self.branch(start)?, self.fresh_name("round"), self.earns_terms);
        let mut outputs = self.common_outputs(&[&start], "UNION")?;
        // Bind the step again for as long as it returns a wider type than it reads.
        let step = loop {
            let rows = self.last_round(&table, &outputs, cte)?;
            self.definitions[definition] = Definition {
                name: identifier(&cte.alias.name),
                query: Some(Reusable { relation: rows.clone(), terms: 0, hidden_terms: 0 }),
                uses: 0,
            };
            let step = self.branch(step)?;
            let (common, mut is_settled) = (self.common_outputs(&[&rows, &step], "UNION")?, true);
            for (own, common) in outputs
                .iter_mut()
                .zip(common)
                .filter(|(own, common)| own.value.ty != common.value.ty)
            {
                (own.value.ty, is_settled) = (common.value.ty.unbounded(), false);
            }
            if is_settled {
                break step;
            }
            self.earns_terms = false;
        };
        self.earns_terms = earns_terms;
        for output in
            outputs.iter_mut().filter(|it| !matches!(it.value.shown, Shown::Oid | Shown::Letter))
        {
            output.value.shown = Shown::AsIs;
        }
        let (start, step) =
            (self.as_outputs(start, &outputs, &[])?, self.as_outputs(step, &outputs, &[])?);
        let Definition { name, uses, .. } = &self.definitions[definition];
        let mut scans = 0;
        let _ = step.apply(|node| {
            scans += usize::from(
                matches!(node, LogicalPlan::TableScan(scan) if scan.table_name.table() == table),
            );
            Ok(TreeNodeRecursion::Continue)
        });
        let mut plan = match (*uses, scans) {
            (0, _) => plan::union(vec![start, step])?,
            (1, 1) => LogicalPlanBuilder::from(start)
                .to_recursive_query(table, step, is_distinct)
                .and_then(LogicalPlanBuilder::build)
                .map_err(from_datafusion)?,
            _ => {
                return Err(invalid_recursion(
                    name,
                    "must name itself once, and not in a subquery",
                ));
            }
        };
        // DataFusion compares rows by their bytes, so types whose equal values can differ need a
        // DISTINCT of their own.
        if is_distinct && (scans == 0 || outputs.iter().any(|output| output.value.ty.needs_key())) {
            plan = self.distinct(
                plan,
                outputs.iter_mut().map(|output| &mut output.value).collect(),
                Vec::new(),
            )?;
        }
        Ok(Relation { plan, outputs, order: Vec::new() })
    }

    fn last_round(&mut self, table: &str, outputs: &[Output], cte: &Cte) -> Result<Relation> {
        let field = |output: &Output| {
            output
                .value
                .expr
                .try_as_col()
                .map(|it| arrow::datatypes::Field::new(&it.name, output.value.ty.arrow(), true))
        };
        let schema =
            arrow::datatypes::Schema::new(outputs.iter().filter_map(field).collect::<Vec<_>>());
        let plan = plan::scan(table, Arc::new(CteWorkTable::new(table, Arc::new(schema))))?;
        let read = |(output, column): (&Output, Expr)| Output {
            value: super::Typed::new(column, output.value.ty.clone()),
            ..output.clone()
        };
        let mut outputs: Vec<_> = outputs.iter().zip(plan::columns(&plan)).map(read).collect();
        rename(&mut outputs, &cte.alias)?;
        Ok(Relation { plan, outputs, order: Vec::new() })
    }

    pub(super) fn view(&mut self, name: &str, text: &str) -> Result<Relation> {
        match self.names.and_then(|names| names.path.defined.live_views.get(name)) {
            Some(view) => self.live_view(name, view),
            None => self.named_query(name, text, None),
        }
    }

    /// Binds the text of a view. `given` is set for a materialized one.
    pub(super) fn named_query(
        &mut self,
        name: &str,
        text: &str,
        given: Option<VecDeque<Option<Given>>>,
    ) -> Result<Relation> {
        if let Some(known) = self.views.get(name).cloned() {
            return self.reuse(known, false);
        } else if self.open_views.iter().any(|outer| outer == name) {
            return Err(SqlState::InvalidRecursion.error("it depends on itself"));
        } else if self.open_views.len() == VIEW_DEPTH_MAX {
            return Err(Error::past_limit(format!(
                "views nest past the limit of {VIEW_DEPTH_MAX}"
            )));
        }
        let ast::Statement::Query(query) = *stored_query(text)? else {
            return Err(Error::bug("a view is no query"));
        };
        // A view cannot see the enclosing statement's columns or WITH queries.
        let outer = (std::mem::take(&mut self.frames), std::mem::take(&mut self.definitions));
        self.open_views.push(name.to_owned());
        let of_views = self.path.as_ref().map(|path| SearchPath::of_views(path.defined.clone()));
        let path = std::mem::replace(&mut self.path, of_views);
        let (is_materialized, outer_given) =
            (given.is_some(), std::mem::replace(&mut self.given, given));
        let view = self.reusable(|this| this.query(&query));
        self.open_views.pop();
        (self.path, self.given) = (path, outer_given);
        (self.frames, self.definitions) = outer;
        let mut view = view?;
        for output in view.relation.outputs.iter_mut().filter(|_| is_materialized) {
            output.label.clone_from(&output.name);
        }
        let mut labels = HashSet::new();
        if !view.relation.outputs.iter().all(|output| labels.insert(&output.label)) {
            return Err(
                SqlState::DuplicateColumn.error("each column of a view needs a name of its own")
            );
        }
        self.views.insert(name.to_owned(), view.clone());
        self.reuse(view, true)
    }
}
