//! Makes queries read the rollups of live views.
//!
//! Reading a live view runs its query, so one rewrite serves the view and the queries of its table alike. It replaces the
//! table's scan below an aggregation with a scan of a rollup, whose entries each stand for many rows. The joins above the
//! scan stay as they are, so they always see the other tables' present rows.
//!
//! `shape` flattens what is below an aggregation, and `matcher` expresses that by a rollup's entries. The same matcher
//! decides what a new view's rollup keeps. `owner` decides which table's rows it keeps.

mod calls;
mod matcher;
mod owner;
mod shape;
mod times;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, TableScan};
use futures::FutureExt;
use futures::future::BoxFuture;
use keelstore_core::ColumnId;

pub(crate) use owner::owner_of;

use super::plan;
use super::rollup::RollupSpec;
use super::scan::{RollupAtOnePosition, TableAtOnePosition, UsableView};
use crate::common::error::to_datafusion;
use matcher::{Matched, Matcher};
use shape::Shape;

/// Reading this many entries takes too little time to be worth comparing.
const FEW_ENTRIES: u64 = 4096;
/// About how many rows a scan reads in the time that one entry takes.
const ROWS_PER_ENTRY: u64 = 8;

/// The aggregation that is nearest to the tables of a view's query.
fn lowest_aggregate(plan: &LogicalPlan) -> Option<&Aggregate> {
    let own = if let LogicalPlan::Aggregate(own) = plan { Some(own) } else { None };
    match plan.inputs()[..] {
        [input] => lowest_aggregate(input).or(own),
        _ => None,
    }
}

/// Decides what the rollup of a view's query keeps, or says why it can have none. `ids_of` returns the ids of the
/// columns of the owner's scan, and `input` has those columns.
pub(crate) fn spec_of(
    plan: &LogicalPlan,
    ids_of: &dyn Fn(&TableScan) -> Option<Vec<ColumnId>>,
    input: &DFSchema,
) -> Result<RollupSpec, String> {
    let aggregate = lowest_aggregate(plan).ok_or("it joins after it groups")?;
    let shape =
        Shape::all_in(&aggregate.input, ids_of).pop().ok_or("its query is too intricate")?;
    Matcher::grow(aggregate, &shape, input)
}

/// An aggregation that a view can answer.
struct Candidate {
    view: UsableView,
    matched: Matched,
    rollup: RollupAtOnePosition,
    /// Whether the key or an index would lead a scan to the rows.
    can_seek_rows: bool,
}

fn has_views(plan: &LogicalPlan) -> bool {
    plan::any_step(
        plan,
        |step| matches!(step, LogicalPlan::TableScan(scan) if TableAtOnePosition::of(scan).is_some_and(|it| !it.views.is_empty())),
    )
}

/// Those that are named come first, and then those with the fewest keys.
fn candidates(aggregate: &Aggregate) -> Vec<Candidate> {
    let ids_of = |scan: &TableScan| {
        let table = TableAtOnePosition::of(scan).filter(|it| !it.views.is_empty())?;
        Some(table.table.schema().columns.iter().map(|it| it.id).collect())
    };
    let mut all = Vec::new();
    for shape in Shape::all_in(&aggregate.input, &ids_of) {
        let table = TableAtOnePosition::of(&shape.scan).expect("it has views");
        for view in table.views.iter() {
            let Some(mut matched) = Matcher::matching(aggregate, &shape, &view.spec) else {
                continue;
            };
            matched.read.view.clone_from(&view.name);
            let (read, can_seek_rows) =
                (matched.read.clone(), table.can_seek(&shape.own_terms(table.table.schema())));
            let rollup = RollupAtOnePosition {
                table: table.clone(),
                schema: read.schema(&view.spec),
                read,
                entries: 0,
            };
            all.push(Candidate { view: view.clone(), matched, rollup, can_seek_rows });
        }
    }
    all.sort_by_key(|it| (!it.view.is_named, it.view.spec.keys.len()));
    all
}

async fn choose(aggregate: &Aggregate, session: &SessionState) -> Result<Option<LogicalPlan>> {
    for Candidate { view, matched, rollup, can_seek_rows } in candidates(aggregate) {
        let read = rollup.read_for(&matched.terms_on_keys());
        let Some((entries, rows)) = rollup.catch_up(&read, session).await? else { continue };
        let is_cheaper = entries * ROWS_PER_ENTRY <= rows && (read.is_narrowed() || !can_seek_rows);
        if (view.is_named || entries <= FEW_ENTRIES || is_cheaper)
            && let Ok(plan) =
                matched.plan(RollupAtOnePosition { entries: entries as usize, ..rollup })
        {
            return Ok(Some(plan));
        }
    }
    Ok(None)
}

fn rewrite<'a>(
    plan: &'a LogicalPlan,
    session: &'a SessionState,
) -> BoxFuture<'a, Result<Option<LogicalPlan>>> {
    async move {
        crate::common::stop::check().map_err(to_datafusion)?;
        let (mut inputs, mut changed) = (Vec::new(), None);
        for input in plan.inputs() {
            inputs.push(rewrite(input, session).await?);
        }
        if inputs.iter().any(Option::is_some) {
            let mut inputs = inputs.into_iter();
            let replace =
                |own| Ok(inputs.next().flatten().map_or(Transformed::no(own), Transformed::yes));
            changed = Some(plan.clone().map_children(replace)?.data);
        }
        match changed.as_ref().unwrap_or(plan) {
            LogicalPlan::Aggregate(aggregate) => Ok(choose(aggregate, session).await?.or(changed)),
            _ => Ok(changed),
        }
    }
    .boxed()
}

/// Rewrites each aggregation for which a rollup is ready, and is named or cheaper than the table.
pub(super) async fn read_rollups(plan: LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
    Ok(if has_views(&plan) { rewrite(&plan, session).await?.unwrap_or(plan) } else { plan })
}

/// A plan with parameters that reads a rollup.
pub(super) struct Rewritten {
    pub plan: LogicalPlan,
    /// Terms of the query, each with the view's term that it must equal once its parameters have values.
    pub assumed: Vec<(Expr, Expr)>,
}

/// Rewrites the plan of a small query in each way that the views of its only table allow.
pub(super) fn alternatives(plan: &LogicalPlan) -> Vec<Rewritten> {
    let Some(aggregate) = lowest_aggregate(plan) else { return Vec::new() };
    let rewritten = |Candidate { matched, rollup, .. }| {
        let (assumed, mut new) = (matched.assumed.clone(), Some(matched.plan(rollup).ok()?));
        let replace = |step| {
            let new = new.take_if(|_| matches!(step, LogicalPlan::Aggregate(_)));
            Ok(new.map_or(Transformed::no(step), Transformed::yes))
        };
        Some(Rewritten { plan: plan.clone().transform_up(replace).ok()?.data, assumed })
    };
    candidates(aggregate).into_iter().filter_map(rewritten).collect()
}
