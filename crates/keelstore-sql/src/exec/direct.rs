//! Runs a small query of one table on its caller's thread, without DataFusion's operators or any task.
//!
//! A [`DirectPlan`] is made once, from a plan whose WHERE has parameters, and runs with any values. A query
//! is small if the key or an index leads to a few rows, or if the table or a live view has only a few. Each run finds
//! that out anew. A run that meets too many rows, or any error, returns nothing, and its caller then plans
//! the query as usual. So every error has the planner's words.

mod aggregate;
mod batches;
mod computed;
mod rollup_source;
mod source;
mod steps;

use arrow::array::RecordBatch;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use keelstore_engine::{LocalRows, Table};

pub(crate) use computed::{Values, parameter, setting};

use super::scan::first_rows;
use super::views::{self, Rewritten};
use super::{InitPlan, plan, rules};
use rollup_source::RollupSource;
use source::Source;
use steps::Step;

enum Input {
    Rows(Box<Source>),
    Rollup(Box<RollupSource>),
}

/// One way to compute the result.
struct Pipeline {
    input: Input,
    steps: Vec<Step>,
}

/// The pipelines are tried in order: those that read a rollup, and last the one that reads the rows.
pub(crate) struct DirectPlan(Vec<Pipeline>);

impl DirectPlan {
    /// Returns `None` for a plan with anything but one scan, filters, projections, plain aggregates, sorts and
    /// limits.
    pub fn new(bound: LogicalPlan, session: &SessionState) -> Option<Self> {
        use LogicalPlan::{Aggregate, Filter, Limit, Projection, Sort, TableScan};
        let is_other = |step: &LogicalPlan| {
            !matches!(
                step,
                TableScan(_) | Filter(_) | Projection(_) | Aggregate(_) | Sort(_) | Limit(_)
            )
        };
        // No error of a run is shown, so none can show a hidden row.
        let bound = plan::Barrier::remove_all(bound).ok()?;
        if plan::any_step(&bound, is_other)
            || plan::is_volatile(&bound)
            || !InitPlan::all_in(&bound, |_| true).is_empty()
        {
            return None;
        }
        let mut all = views::alternatives(&bound);
        all.push(Rewritten { plan: bound, assumed: Vec::new() });
        let all: Vec<_> = all.into_iter().filter_map(|it| Pipeline::new(it, session)).collect();
        (!all.is_empty()).then_some(Self(all))
    }

    pub fn table(&self) -> &Table {
        match &self.0[0].input {
            Input::Rows(source) => &source.table,
            Input::Rollup(source) => &source.rollup.table.table,
        }
    }

    /// `note_read` is told of the rows that the result is made from.
    pub async fn run(
        &self,
        values: &Values<'_>,
        note_read: impl Fn(&LocalRows),
    ) -> Option<RecordBatch> {
        for Pipeline { input, steps } in &self.0 {
            let rows = match input {
                Input::Rows(source) => source.read(values, &note_read).await,
                Input::Rollup(source) => source.read(values, &note_read).await,
            };
            if let Some(rows) = rows {
                let run = || steps.iter().try_fold(rows, |rows, step| step.run(rows, values));
                return keelstore_formats::catching(run).ok()?.ok();
            }
        }
        None
    }
}

impl Pipeline {
    fn new(Rewritten { plan, assumed }: Rewritten, session: &SessionState) -> Option<Self> {
        use LogicalPlan::{Filter, Sort, TableScan};
        let plan = rules::apply_rules(plan, session).ok()?;
        let (mut step, mut steps, mut first, mut terms) = (&plan, Vec::new(), None, Vec::new());
        let scan = loop {
            match step {
                TableScan(scan) => break scan,
                Filter(filter) if matches!(*filter.input, TableScan(_)) => {
                    terms.push(&filter.predicate)
                }
                _ => {
                    match step {
                        Sort(sort) => first = first_rows(sort, true),
                        // The source would not know how many of its rows pass.
                        Filter(_) => first = None,
                        _ => {}
                    }
                    steps.push(Step::new(step)?);
                }
            }
            step = step.inputs().first()?;
        };
        steps.reverse();
        let input = match RollupSource::new(scan, terms.clone()) {
            Some(mut source) => {
                source.assumed = assumed;
                Input::Rollup(Box::new(source))
            }
            None => Input::Rows(Box::new(Source::new(scan, terms, first)?)),
        };
        Some(Self { input, steps })
    }
}
