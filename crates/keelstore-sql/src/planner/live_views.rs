//! Decides whether a materialized view can be live, and computes the rollups of those that are.

use arrow::array::ArrayRef;
use datafusion::logical_expr::LogicalPlan;
use keelstore_core::{
    Column, ErrorKind, JoinedTable, LiveView, Result, Schema, Summarizers, TableDefinition, Tally,
};
use keelstore_engine::{LiveViewOf, Table};

use super::bind::{bind_alone, summarizer};
use super::index_keys::reads_time_from_text;
use super::query::Planner;
use super::transform::SqlTransforms;
use crate::client::SearchPath;
use crate::exec::{plan, views};
use crate::parser::{Named, bytes_of, obstacle_to_live, references};

/// The view with its owner, or why it cannot be live.
pub(crate) type Decision = Result<(std::sync::Arc<Table>, LiveView), String>;

fn joined<'a>(table: &TableDefinition, read: impl Iterator<Item = &'a Column>) -> JoinedTable {
    let bare = |it: &Column| Column {
        modifier: it.modifier.clone(),
        ..Column::new(it.id, &it.name, it.ty.clone())
    };
    JoinedTable { columns: read.map(bare).collect(), key: table.key.clone() }
}

/// `name` is the new view's stored name, and `query` must name its tables as a view's does. An error is the query's own.
pub(crate) fn decide(planner: &Planner, name: &str, query: &str) -> Result<Decision> {
    let mut binder = planner.binder();
    let (plan, survey) = binder.survey(name, query)?;
    let columns: Vec<_> =
        survey.tables.iter().flat_map(|it| it.table.schema().columns.clone()).collect();
    let path = SearchPath::of_views(planner.path().defined.clone());
    let names_an_enum = references(query)?
        .iter()
        .any(|it| it.kind == Named::Type && path.referred_to(it).is_some());
    let obstacles = [
        (binder.reads_clock, "it depends on the present time"),
        (binder.reads_session, "it depends on the session"),
        (plan::is_volatile(&plan), "it calls a volatile function"),
        (names_an_enum, "it casts to an enum"),
        (
            plan::any_expr(&plan, |expr| {
                plan::contains(expr, |node| reads_time_from_text(node, &columns))
            }),
            "it casts text to a time, and that text could be 'now'",
        ),
    ];
    if let Some(obstacle) =
        obstacle_to_live(query)?.or(obstacles.iter().find(|it| it.0).map(|it| it.1))
    {
        return Ok(Err(obstacle.to_owned()));
    } else if let Some(other) = survey.other {
        return Ok(Err(format!("it reads {other}, which is a view or a system table")));
    }
    let place = match views::owner_of(&plan) {
        Ok(qualifier) => {
            survey.tables.iter().position(|it| it.qualifier == qualifier).expect("it was surveyed")
        }
        Err(reason) => return Ok(Err(reason)),
    };
    let (owner, others) =
        (&survey.tables[place], survey.tables.iter().enumerate().filter(|it| it.0 != place));
    let view = LiveView {
        name: name.to_owned(),
        query: query.to_owned(),
        zone: planner.context.zone.name().to_owned(),
        place: place as u32,
        table_name: owner.table.name().to_owned(),
        table_span: bytes_of(query, owner.span),
        implied_alias: owner.implied_alias.clone(),
        inputs: survey.columns_of(owner).map(|it| (it.name.clone(), it.id)).collect(),
        joined: others.map(|(_, it)| joined(it.table.schema(), survey.columns_of(it))).collect(),
        has_rollup: plan::any_step(&plan, |step| matches!(step, LogicalPlan::Aggregate(_))),
        comments: Default::default(),
    };
    Ok(match bind_alone(&planner.names.statement.session, owner.table.schema(), &view, 0) {
        Err(error) if error.kind == ErrorKind::Cancelled => return Err(error),
        Err(error) => Err(error.message),
        Ok(_) if !owner.table.can_be_altered() => {
            Err(format!("table {:?} is read-only", owner.table.name()))
        }
        Ok(_) if !planner.names.access.owns(owner.table.name()) => {
            Err(format!("table {:?} belongs to another role", owner.table.name()))
        }
        Ok(_) => Ok((owner.table.clone(), view)),
    })
}

/// Fails if a live view no longer fits a column whose type an ALTER TABLE changes.
pub(crate) fn check_altered(
    planner: &Planner,
    before: &TableDefinition,
    after: &TableDefinition,
) -> Result<()> {
    let typed = |table: &TableDefinition, id| {
        table.columns.iter().find(|it| it.id == id).map(|it| (it.ty.clone(), it.modifier.clone()))
    };
    for view in after
        .views
        .iter()
        .filter(|view| view.inputs.iter().any(|it| typed(before, it.1) != typed(after, it.1)))
    {
        bind_alone(&planner.names.statement.session, after, view, 0).map_err(|mut error| {
            error.position = None;
            error.at(format_args!("materialized view {:?}", view.name))
        })?;
    }
    Ok(())
}

impl SqlTransforms {
    /// Fails as a reader would, if a live view no longer fits the tables that it joins.
    pub(crate) fn check_live_view(&self, path: &SearchPath, view: &LiveViewOf) -> Result<()> {
        let mut now =
            LiveView { joined: Vec::new(), has_rollup: false, ..view.definition().clone() };
        let tables = references(&now.query)?.into_iter().filter(|it| it.kind == Named::Relation);
        for (_, other) in (0..).zip(tables).filter(|it| it.0 != view.definition().place) {
            let table = path.table(&other.name)?;
            now.joined.push(joined(table.schema(), table.schema().columns.iter()));
        }
        bind_alone(&*self.session()?, view.table.schema(), &now, 0).map(drop)
    }
}

impl Summarizers for SqlTransforms {
    fn summarize(
        &self,
        table: &Schema,
        view: usize,
        inputs: Vec<ArrayRef>,
        rows: usize,
        sign: i128,
        tally: &mut Tally,
    ) -> Result<()> {
        summarizer(&*self.session()?, table, view)?.summarize(inputs, rows, sign, tally)
    }
}
