//! Binds the queries of materialized views.
//!
//! A live view's query is bound in three ways. CREATE **surveys** it, to see what it reads. A reader binds it with the
//! view's owner in the place of one of its tables. And the owner's shards bind it **alone**, from nothing but their own
//! definition, to learn what its rollup keeps.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, LazyLock};

use arrow::datatypes::Schema as ArrowSchema;
use datafusion::catalog::TableProvider;
use datafusion::catalog::empty::EmptyTable;
use datafusion::common::{Column as PlanColumn, DFSchema};
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use datafusion::sql::sqlparser::ast::{ObjectName, Spanned, TableAlias};
use datafusion::sql::sqlparser::tokenizer::Span;
use hashlink::LruCache;
use keelstore_catalog::PUBLIC;
use keelstore_core::{
    Column, ColumnId, Error, ErrorKind, LiveView, Materialization, Result, Schema, TableDefinition,
};
use keelstore_engine::{LiveViewOf, Table};
use keelstore_formats::Zone;
use parking_lot::Mutex;

use super::from::Source;
use super::scope::Range;
use super::{Binder, Output, Plan, Relation};
use crate::common::error::from_datafusion;
use crate::exec::rollup::{Summarizer, input_column};
use crate::exec::scan::{TableAtOnePosition, UsableView};
use crate::exec::views::spec_of;
use crate::parser::Name;
use crate::postgres_semantics::functions::Context;

const SUMMARIZERS_KEPT: usize = 4096;

/// What a name in a live view's FROM stands for, whatever has that name now.
pub(super) struct Given {
    rows: Arc<dyn TableProvider>,
    /// `None` while the view is bound alone.
    table: Option<Arc<Table>>,
    columns: Vec<Column>,
    key: Vec<ColumnId>,
    /// The columns that the query sees, under the names that it has for them.
    seen: Vec<(String, ColumnId)>,
}

impl Given {
    fn without_rows(columns: Vec<Column>, key: &[ColumnId], seen: Vec<(String, ColumnId)>) -> Self {
        let fields: Vec<_> = columns.iter().map(|column| column.ty.field(&column.name)).collect();
        Self {
            rows: Arc::new(EmptyTable::new(Arc::new(ArrowSchema::new(fields)))),
            table: None,
            columns,
            key: key.to_vec(),
            seen,
        }
    }
}

#[derive(Default)]
pub(crate) struct Survey {
    /// In the order of FROM.
    pub tables: Vec<Surveyed>,
    /// The name of something in FROM that is no table of a user.
    pub other: Option<String>,
    pub(super) read: HashSet<PlanColumn>,
}

pub(crate) struct Surveyed {
    pub table: Arc<Table>,
    /// That of its scan.
    pub qualifier: String,
    pub span: Span,
    pub implied_alias: Option<String>,
    outputs: Vec<Output>,
    has_renamed_columns: bool,
}

impl Survey {
    /// The columns of a table that the query needs.
    pub fn columns_of<'a>(&'a self, own: &'a Surveyed) -> impl Iterator<Item = &'a Column> {
        let is_read = |output: &Output| {
            output.value.expr.try_as_col().is_none_or(|it| self.read.contains(it))
        };
        let all = own.table.schema().columns.iter().zip(&own.outputs);
        all.filter(move |(_, output)| own.has_renamed_columns || is_read(output)).map(|it| it.0)
    }

    pub(super) fn add(
        &mut self,
        name: &ObjectName,
        alias: Option<&TableAlias>,
        source: Option<&Source>,
    ) {
        let mut leaf = source.map(|source| &source.plan);
        while let Some(LogicalPlan::Projection(own)) = leaf {
            leaf = Some(&own.input);
        }
        let scan = if let Some(LogicalPlan::TableScan(scan)) = leaf { Some(scan) } else { None };
        let (Some(source), Some(scan), Some(rows)) =
            (source, scan, scan.and_then(TableAtOnePosition::of))
        else {
            self.other.get_or_insert_with(|| name.to_string());
            return;
        };
        self.tables.push(Surveyed {
            table: rows.table,
            qualifier: scan.table_name.table().to_owned(),
            span: name.span(),
            implied_alias: Name::of(name).ok().filter(|_| alias.is_none()).map(|it| it.own),
            outputs: source.scope.columns.clone(),
            has_renamed_columns: alias.is_some_and(|it| !it.columns.is_empty()),
        });
    }
}

/// Binds a live view alone. Returns `None` if it has no rollup.
pub(crate) fn bind_alone(
    session: &SessionState,
    table: &TableDefinition,
    view: &LiveView,
    fingerprint: u64,
) -> Result<Option<Summarizer>> {
    let input = |(name, id): &(String, ColumnId)| {
        let place = table.place_of(*id).ok_or_else(|| Error::not_found("column", name))?;
        Ok(Column { name: input_column(*id).name, ..table.columns[place].clone() })
    };
    let owner = Given::without_rows(
        view.inputs.iter().map(input).collect::<Result<_>>()?,
        &table.key,
        view.inputs.clone(),
    );
    let rows = owner.rows.clone();
    let joined = view.joined.iter().map(|it| {
        let seen = it.columns.iter().map(|column| (column.name.clone(), column.id)).collect();
        Some(Given::without_rows(it.columns.clone(), &it.key, seen))
    });
    let mut given: VecDeque<_> = joined.collect();
    given.insert(given.len().min(view.place as usize), Some(owner));
    let mut binder = Binder::new(session, None, Context::default());
    let plan = binder.materialized(&view.name, &view.query, &view.zone, given)?.plan;
    if !view.has_rollup {
        return Ok(None);
    }
    let ids_of = |scan: &TableScan| {
        let is_owner = source_as_provider(&scan.source).is_ok_and(|own| Arc::ptr_eq(&own, &rows));
        is_owner.then(|| view.inputs.iter().map(|it| it.1).collect())
    };
    let input = DFSchema::try_from(rows.schema()).map_err(from_datafusion)?;
    let mut spec = spec_of(&plan, &ids_of, &input).map_err(Error::unsupported)?;
    spec.fingerprint = fingerprint;
    Summarizer::new(spec, &input).map(Some)
}

/// [`bind_alone`] for one of a table's rollups. Each is bound once.
pub(crate) fn summarizer(
    session: &SessionState,
    table: &Schema,
    view: usize,
) -> Result<Arc<Summarizer>> {
    static KNOWN: LazyLock<Mutex<LruCache<u64, Result<Arc<Summarizer>>>>> =
        LazyLock::new(|| Mutex::new(LruCache::new(SUMMARIZERS_KEPT)));
    let fingerprint = table.view_fingerprint(view);
    if let Some(known) = KNOWN.lock().get(&fingerprint) {
        return known.clone();
    }
    let bound = bind_alone(session, table, &table.views[view], fingerprint);
    let bound =
        bound.and_then(|it| it.map(Arc::new).ok_or_else(|| Error::bug("the view has no rollup")));
    if !bound.as_ref().is_err_and(|error| error.kind == ErrorKind::Cancelled) {
        KNOWN.lock().insert(fingerprint, bound.clone());
    }
    bound
}

impl Binder<'_> {
    /// Binds a query in its own time zone. Its columns get PostgreSQL's names, as those of a table would.
    fn materialized(
        &mut self,
        name: &str,
        text: &str,
        zone: &str,
        given: VecDeque<Option<Given>>,
    ) -> Result<Relation> {
        let outer = std::mem::replace(&mut self.context.zone, Zone::of_setting(zone)?);
        let relation = self.named_query(name, text, Some(given));
        self.context.zone = outer;
        relation
    }

    pub(super) fn live_view(&mut self, name: &str, view: &LiveViewOf) -> Result<Relation> {
        let (names, own, schema) =
            (self.names.expect("it has found the view"), view.definition(), view.table.schema());
        let spec =
            own.has_rollup.then(|| summarizer(self.session, schema, view.nth).ok()).flatten();
        let usable = spec.map(|it| UsableView {
            name: name.to_owned(),
            spec: it.spec.clone(),
            is_named: true,
        });
        let rows = Arc::new(names.statement.open(&view.table).with_views(Vec::from_iter(usable)));
        let owner = Given {
            rows,
            table: Some(view.table.clone()),
            columns: schema.columns.clone(),
            key: schema.key.clone(),
            seen: own.inputs.clone(),
        };
        let given = (0..own.place).map(|_| None).chain([Some(owner)]);
        self.materialized(name, &own.query, &own.zone, given.collect())
    }

    /// Returns the names of a live view's columns. Also returns those of its grouping columns, if it shows them all.
    pub fn columns_and_key(
        &mut self,
        name: &str,
        view: &LiveViewOf,
    ) -> Result<(Vec<String>, Option<Vec<String>>)> {
        let Relation { plan, outputs, .. } = self.live_view(name, view)?;
        let column_of = |expr: &Expr| expr.clone().unalias().try_as_col().cloned();
        let (mut step, mut sources) =
            (&plan, Vec::from_iter(outputs.iter().map(|it| column_of(&it.value.expr))));
        let key = loop {
            match (step, &step.inputs()[..]) {
                (LogicalPlan::Aggregate(own), _) => {
                    let shown = |group| {
                        Some(
                            outputs[sources.iter().position(|it| it.as_ref() == Some(group))?]
                                .name
                                .clone(),
                        )
                    };
                    break own.schema.columns()[..own.group_expr.len()].iter().map(shown).collect();
                }
                (LogicalPlan::Projection(own), _) => {
                    for source in &mut sources {
                        *source = source.take().and_then(|it| {
                            column_of(&own.expr[own.schema.maybe_index_of_column(&it)?])
                        });
                    }
                    step = &own.input;
                }
                (_, &[input]) => step = input,
                _ => break None,
            }
        };
        Ok((outputs.iter().map(|it| it.name.clone()).collect(), key))
    }

    /// Lets the queries of a user's table read its rollups, unless the client has turned that off.
    pub(super) fn with_rollups(&self, rows: Arc<dyn TableProvider>) -> Arc<dyn TableProvider> {
        let own = rows
            .downcast_ref::<TableAtOnePosition>()
            .filter(|it| !it.table.schema().views.is_empty());
        let Some(own) =
            own.filter(|_| self.names.is_some_and(|it| it.client.settings.lock().uses_views()))
        else {
            return rows;
        };
        let schema = own.table.schema();
        let usable = |(nth, _)| {
            let spec = summarizer(self.session, schema, nth).ok()?.spec.clone();
            Some(UsableView { name: schema.views[nth].name.clone(), spec, is_named: false })
        };
        Arc::new(own.with_views(schema.rollups().filter_map(usable).collect()))
    }

    pub(super) fn given_table(
        &mut self,
        given: Given,
        name: &ObjectName,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        let Name { schema, own } = Name::of(name)?;
        let mut relation = self.scanned(given.rows, &own, &given.columns)?;
        if let Some(table) = &given.table {
            self.secure(&mut relation, (table, &given.columns))?;
        }
        let all = std::mem::take(&mut relation.outputs);
        for (name, id) in &given.seen {
            let place = given
                .columns
                .iter()
                .position(|it| it.id == *id)
                .ok_or_else(|| Error::not_found("column", name))?;
            relation.outputs.push(Output::new(name, all[place].value.clone()));
        }
        self.materialize_columns(&mut relation)?;
        let column = |id: &ColumnId| {
            relation.outputs[given.seen.iter().position(|it| it.1 == *id)?]
                .value
                .expr
                .try_as_col()
                .cloned()
        };
        let key = given.key.iter().map(column).collect::<Option<_>>().unwrap_or_default();
        let schema = schema.or_else(|| Some(PUBLIC.to_owned()));
        Source::of(relation, Range { name: own, schema, key, ..Range::default() }, alias)
    }

    /// Binds the query of a new view, and returns its plan with what it reads.
    pub fn survey(&mut self, name: &str, text: &str) -> Result<(LogicalPlan, Survey)> {
        (self.survey, self.stores_result) = (Some(Survey::default()), true);
        let zone = self.context.zone.name().to_owned();
        let Relation { plan, .. } = self.materialized(name, text, &zone, VecDeque::new())?;
        Ok((plan, self.survey.take().expect("it was set")))
    }

    fn stored_rows(&mut self, name: &str, view: &Materialization) -> Result<Relation> {
        self.stores_result = true;
        self.materialized(name, &view.query, &view.zone, VecDeque::new())
    }

    /// Returns the columns that a new refreshed view should have, and plans its rows.
    pub fn first_refresh(
        &mut self,
        name: &str,
        view: &Materialization,
    ) -> Result<(Vec<Column>, Plan)> {
        let relation = self.stored_rows(name, view)?;
        self.table_with(relation)
    }

    /// Plans the rows of a refreshed view that has these columns.
    pub fn refresh(
        &mut self,
        name: &str,
        view: &Materialization,
        columns: &[Column],
    ) -> Result<Plan> {
        let mut relation = self.stored_rows(name, view)?;
        let output = |column: &Column| {
            let own = relation.outputs.iter().find(|it| it.name == column.name).cloned();
            let own = own.ok_or_else(|| {
                Error::not_found("column", &column.name).at(format_args!("view {name:?}"))
            })?;
            // A cast to the stored type could round.
            match own.value.column(column.id, &column.name)?.ty == column.ty {
                true => Ok(own),
                false => Err(Error::invalid(format!(
                    "column {:?} of view {name:?} has changed its type; drop the view, and create it again",
                    column.name
                ))),
            }
        };
        relation.outputs = columns.iter().map(output).collect::<Result<_>>()?;
        self.for_columns(relation, &Vec::from_iter(columns.iter().map(|it| &it.ty)))
    }
}
