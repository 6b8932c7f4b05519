//! Runs a small query of one table on its caller's thread, without DataFusion's operators or any task.
//!
//! A [`DirectPlan`] is made once, from a plan whose WHERE has parameters, and runs with any values. A query
//! is small if the key or an index leads to a few rows, or if the table has only a few. Each run finds
//! that out anew. A run that meets too many rows, or any error, returns nothing, and its caller then plans
//! the query as usual. So every error has the planner's words.

mod aggregate;
mod batches;
mod computed;
mod source;
mod steps;

use arrow::array::RecordBatch;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use keelstore_engine::{LocalRows, Table};

pub(crate) use computed::{Values, parameter};

use super::scan::first_rows;
use super::{InitPlan, plan, rules};
use source::Source;
use steps::Step;

pub(crate) struct DirectPlan {
    source: Source,
    steps: Vec<Step>,
}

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
        if plan::any_step(&bound, is_other)
            || plan::is_volatile(&bound)
            || !InitPlan::all_in(&bound, |_| true).is_empty()
        {
            return None;
        }
        let plan = rules::apply_rules(bound, session).ok()?;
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
        Some(Self { source: Source::new(scan, terms, first)?, steps })
    }

    pub fn table(&self) -> &Table {
        &self.source.table
    }

    /// `note_read` is told of the rows that the result is made from.
    pub async fn run(
        &self,
        values: &Values<'_>,
        note_read: impl FnOnce(&LocalRows),
    ) -> Option<RecordBatch> {
        let rows = self.source.read(values, note_read).await?;
        let run = || self.steps.iter().try_fold(rows, |rows, step| step.run(rows, values));
        keelstore_formats::catching(run).ok()?.ok()
    }
}
