//! The items of FROM.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{
    self, ObjectName, Spanned, TableAlias, TableFactor, TableWithJoins,
};
use keelstore_catalog::{Privilege, stored_name};
use keelstore_core::{Error, Result, Schema};
use keelstore_engine::Table;
use keelstore_formats::excerpt;

use super::casts::conform;

use super::scope::Place;
use super::scope::{Range, Scope};
use super::subquery::has_one_row;
use super::{
    Binder, Output, Relation, Shown, SortTerm, TERMS_PER_STEP, located, refuse, unsupported,
};
use crate::client::typed_moment;
use crate::exec::plan;
use crate::parser::Name;
use crate::planner::names::Found;
use crate::postgres_semantics::types::Type;

/// An item of FROM, or a join of items.
pub(super) struct Source {
    pub plan: LogicalPlan,
    pub order: Vec<SortTerm>,
    pub scope: Scope,
}

impl Source {
    /// Makes a FROM item from a relation, whose outputs must be plain columns.
    pub fn of(relation: Relation, range: Range, alias: Option<&TableAlias>) -> Result<Self> {
        let scope = Scope::of(Range { columns: relation.outputs, ..range }.aliased(alias)?);
        Ok(Self { plan: relation.plan, order: relation.order, scope })
    }
}

/// Returns the row order of a join: the left side's order, and within each left row the right
/// side's.
pub(super) fn joined_order(
    left: &LogicalPlan,
    order: Vec<SortTerm>,
    right: Vec<SortTerm>,
) -> Vec<SortTerm> {
    if order.is_empty() && !has_one_row(left) { order } else { [order, right].concat() }
}

impl Binder<'_> {
    /// Binds a FROM clause, and stores its items' names and its row order in the current frame.
    pub(super) fn from(&mut self, items: &[TableWithJoins]) -> Result<LogicalPlan> {
        let mut rows: Option<(LogicalPlan, Vec<SortTerm>)> = None;
        for item in items {
            let Source { plan, order, scope } = self.joined(item)?;
            self.frame().scopes.iter().try_for_each(|earlier| earlier.check_apart_from(&scope))?;
            self.frame().scopes.push(scope);
            rows = Some(match rows {
                None => (plan, order),
                Some((left, first)) => {
                    let order = joined_order(&left, first, order);
                    (self.inner_join(left, plan, None)?, order)
                }
            });
        }
        let plan;
        (plan, self.frame().order) = rows.unwrap_or_else(|| (plan::one_row(), Vec::new()));
        Ok(plan)
    }

    #[recursive::recursive]
    fn joined(&mut self, item: &TableWithJoins) -> Result<Source> {
        let mut left = self.factor(&item.relation)?;
        for join in &item.joins {
            // A LATERAL item can refer to the items before it.
            self.frame().scopes.push(std::mem::take(&mut left.scope));
            let right = self.factor(&join.relation)?;
            left.scope = self.frame().scopes.pop().expect("it was pushed");
            left = self
                .join(left, right, &join.join_operator)
                .map_err(|error| located(error, || join.span()))?;
        }
        Ok(left)
    }

    fn factor(&mut self, factor: &TableFactor) -> Result<Source> {
        self.count(TERMS_PER_STEP)
            .and_then(|()| self.by_kind(factor))
            .map_err(|error| located(error, || factor.span()))
    }

    fn by_kind(&mut self, factor: &TableFactor) -> Result<Source> {
        match factor {
            TableFactor::Table { sample: Some(_), .. }
            | TableFactor::Derived { sample: Some(_), .. } => {
                unsupported("TABLESAMPLE, unlike a filter on random(),")
            }
            TableFactor::Table {
                name,
                alias,
                args,
                with_hints,
                version,
                with_ordinality,
                partitions,
                json_path,
                index_hints,
                ..
            } => {
                refuse(&[
                    (
                        !with_hints.is_empty() || !index_hints.is_empty(),
                        "a table hint, as in WITH (NOLOCK),",
                    ),
                    (
                        version.as_ref().is_some_and(|it| {
                            args.is_some() || !matches!(it, ast::TableVersion::ForSystemTimeAsOf(_))
                        }) || !partitions.is_empty()
                            || json_path.is_some(),
                        "this form of a table's name",
                    ),
                    (*with_ordinality && args.is_none(), "WITH ORDINALITY after a table"),
                ])?;
                match args {
                    Some(args) => {
                        self.table_function(name, &args.args, *with_ordinality, alias.as_ref())
                    }
                    None if let Some(ast::TableVersion::ForSystemTimeAsOf(moment)) = version => {
                        self.past_table(name, moment, alias.as_ref())
                    }
                    None => self.table(name, alias.as_ref()),
                }
            }
            TableFactor::Function { name, args, with_ordinality, alias, .. } => {
                self.table_function(name, args, *with_ordinality, alias.as_ref())
            }
            TableFactor::UNNEST {
                alias, array_exprs, with_offset: false, with_ordinality, ..
            } => self.unnest(array_exprs, *with_ordinality, alias.as_ref()),
            TableFactor::Derived { lateral, subquery, alias, .. } => {
                let relation = if *lateral {
                    self.query(subquery)
                } else {
                    self.seeing(&mut Vec::new(), |this| this.query(subquery))
                }?;
                Source::of(self.projected(relation)?, Range::default(), alias.as_ref())
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                self.joined(table_with_joins)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let Source { plan, order, scope } = self.joined(table_with_joins)?;
                Source::of(
                    Relation { plan, outputs: scope.columns, order },
                    Range::default(),
                    alias.as_ref(),
                )
            }
            _ => unsupported(format!("{} in FROM", excerpt(&factor.to_string()))),
        }
    }

    fn past_table(
        &mut self,
        name: &ObjectName,
        moment: &ast::Expr,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        let (name, (names, path)) =
            (Name::of(name)?, self.names.zip(self.path.clone()).expect("a transform has no FROM"));
        refuse(&[
            (self.target.is_some(), "changing a table's past"),
            (
                !self.open_views.is_empty() || self.survey.is_some() || self.given.is_some(),
                "FOR SYSTEM_TIME in a view",
            ),
            (
                name.schema.is_none() && self.defined(&name.own)?.is_some(),
                "FOR SYSTEM_TIME after the name of a WITH query",
            ),
        ])?;
        let present = path.table(&name)?;
        let mut table = present.clone();
        // A statement that is only described may lack its moment. It then has the present columns.
        let (value, ty) = typed_moment(moment);
        let lacks_moment = self.is_describing && {
            let value = self.in_frame(Place::plain("AS OF"), |this| this.expr(value))?;
            !self.params.is_empty() || self.cast(value, &Type::from(ty))?.is_null()
        };
        if !lacks_moment {
            names.access.require_some(table.name(), Privilege::Select)?;
            table = names.past.get(&table, moment)?;
        }
        let schema = Some(path.defined.objects.split(table.name()).0.to_owned());
        self.scan(
            names.statement.open(&table),
            Range { name: name.own, schema, ..Range::default() },
            Some((&present, table.schema())),
            alias,
        )
    }

    fn table(&mut self, name: &ObjectName, alias: Option<&TableAlias>) -> Result<Source> {
        if let Some(target) = self.target.take() {
            let source;
            (source, self.row_id) = self.target(target, alias)?;
            return Ok(source);
        } else if let Some(Some(given)) = self.given.as_mut().and_then(|all| all.pop_front()) {
            return self.given_table(given, name, alias);
        }
        let (written, name) = (name, Name::of(name)?);
        let range = |schema| Range { name: name.own.clone(), schema, ..Range::default() };
        if name.schema.is_none()
            && let Some(relation) = self.defined(&name.own)?
        {
            return Source::of(relation, range(None), alias);
        }
        let (names, path) = self.names.zip(self.path.as_ref()).expect("a transform has no FROM");
        let found = names.find(path, &name)?;
        let is_table = matches!(found.1, Found::Table { .. });
        let source = match found {
            (schema, Found::Table { rows, table }) => {
                if schema == "system" {
                    self.check_system_table(&name.own)?;
                }
                let declared = table.as_deref().map(|it| (it, &**it.schema()));
                self.scan(self.with_rollups(rows), range(Some(schema)), declared, alias)
            }
            (schema, Found::Catalog { rows, types }) => {
                let mut relation = self.scanned(rows, &name.own, &[])?;
                for (output, name) in relation.outputs.iter_mut().zip(types) {
                    output.value.ty =
                        Type::named(name).expect("the catalog declares only known types");
                    output.value.shown = Shown::of_catalog_type(name);
                }
                self.materialize_columns(&mut relation)?;
                // Drivers expect a table's columns in their order, even if they do not ask for that.
                let by = relation
                    .outputs
                    .iter()
                    .filter(|it| ["attrelid", "attnum"].contains(&&*it.name));
                relation.order = by.map(|it| SortTerm::ascending(it.value.clone())).collect();
                Source::of(relation, range(Some(schema)), alias)
            }
            (schema, Found::View(text)) => {
                let name = stored_name(&schema, &name.own);
                // The position is relative to the view's text, not to the statement's.
                let in_view = |mut error: Error| {
                    error.position = None;
                    error.at(format_args!("view {name:?}"))
                };
                let view = match names.path.defined.views.contains_key(&name) {
                    true => self.owned_view(&name, &text, in_view),
                    false => self.view(&name, &text).map_err(in_view),
                };
                Source::of(view?, range(Some(schema)), alias)
            }
        }?;
        self.survey
            .iter_mut()
            .for_each(|survey| survey.add(written, alias, is_table.then_some(&source)));
        Ok(source)
    }

    /// Returns a qualifier for a scan that is unique within the statement.
    fn qualifier(&mut self, name: &str) -> String {
        let mut qualifier = name.to_owned();
        while !self.qualifiers.insert(qualifier.clone()) {
            self.made += 1;
            qualifier = format!("{name}_{}", self.made);
        }
        qualifier
    }

    /// Binds a scan of a table. A user's table comes with the schema that these rows have.
    pub(super) fn scan(
        &mut self,
        rows: Arc<dyn TableProvider>,
        mut range: Range,
        declared: Option<(&Table, &Schema)>,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        let mut relation =
            self.scanned(rows, &range.name, declared.map_or(&[], |it| &it.1.columns))?;
        if let Some((table, schema)) = declared {
            self.secure(&mut relation, (table, &schema.columns))?;
        }
        self.materialize_columns(&mut relation)?;
        if let Some(table) = declared
            .map(|it| it.1)
            .filter(|it| !it.nulls_not_distinct && it.columns.len() == relation.outputs.len())
        {
            range.key = table
                .key_columns()
                .iter()
                .filter_map(|&place| relation.outputs[place].value.expr.try_as_col().cloned())
                .collect();
        }
        range.never_null = range.key.first().cloned();
        Source::of(relation, range, alias)
    }

    /// Returns a scan with an output for each column. An output may convert its column.
    pub(super) fn scanned(
        &mut self,
        rows: Arc<dyn TableProvider>,
        name: &str,
        declared: &[keelstore_core::Column],
    ) -> Result<Relation> {
        let plan = plan::scan(&self.qualifier(name), rows)?;
        let (columns, fields) = (plan.schema().columns(), plan.schema().fields().clone());
        self.count(columns.len() as u64 / 8)?;
        // A table's own columns come in their order, perhaps after others.
        let (mut declared, mut outputs) = (declared.iter().peekable(), Vec::new());
        for (column, field) in columns.into_iter().zip(&fields) {
            let value = match declared.next_if(|it| it.name == *field.name()) {
                Some(own) => self.of_stored(Expr::Column(column), own),
                None => conform(Expr::Column(column), field.data_type(), Type::of_field(field)),
            };
            outputs.push(Output::new(field.name(), value));
        }
        Ok(Relation { plan, outputs, order: Vec::new() })
    }

    /// Makes each output of a scan a plain column.
    pub(super) fn materialize_columns(&mut self, relation: &mut Relation) -> Result<()> {
        let values = relation.outputs.iter_mut().map(|it| &mut it.value);
        self.materialize(&mut relation.plan, values.filter(|it| it.expr.try_as_col().is_none()))
    }
}
