//! The operators of a direct plan. Each takes all its rows as one batch.

use arrow::array::RecordBatch;
use arrow::compute::{SortColumn, SortOptions, lexsort_to_indices, take_arrays};
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, SkipType, SortExpr};

use super::aggregate::Aggregation;
use super::batches::{batch, nullable, passing};
use super::computed::{Computed, Values};
use crate::exec::short_circuit::{guard, guard_filter};

pub(super) enum Step {
    Filter(Computed),
    Project(Vec<Computed>, SchemaRef),
    Aggregate(Aggregation, SchemaRef),
    Sort(Vec<(Computed, SortOptions)>, Option<usize>),
    Limit { skip: usize, fetch: usize },
}

impl Step {
    pub fn new(step: &LogicalPlan) -> Option<Self> {
        let input = step.inputs().first()?.schema();
        let computed = |expr: &Expr| Computed::new(guard(expr.clone()), input);
        Some(match step {
            LogicalPlan::Filter(filter) => {
                Self::Filter(Computed::new(guard_filter(filter.predicate.clone()), input)?)
            }
            LogicalPlan::Projection(own) => Self::Project(
                own.expr.iter().map(computed).collect::<Option<_>>()?,
                nullable(&own.schema),
            ),
            LogicalPlan::Aggregate(own) => {
                Self::Aggregate(Aggregation::new(own)?, nullable(&own.schema))
            }
            LogicalPlan::Sort(sort) => {
                let key = |term: &SortExpr| {
                    Some((computed(&term.expr)?, SortOptions::new(!term.asc, term.nulls_first)))
                };
                Self::Sort(sort.expr.iter().map(key).collect::<Option<_>>()?, sort.fetch)
            }
            LogicalPlan::Limit(limit) => {
                match (limit.get_skip_type().ok()?, limit.get_fetch_type().ok()?) {
                    (SkipType::Literal(skip), FetchType::Literal(fetch)) => {
                        Self::Limit { skip, fetch: fetch.unwrap_or(usize::MAX) }
                    }
                    _ => return None,
                }
            }
            _ => return None,
        })
    }

    pub fn run(&self, rows: RecordBatch, values: &Values) -> Result<RecordBatch> {
        match self {
            Self::Filter(predicate) => {
                let passed = predicate.of(&rows, values)?;
                passing(rows, &passed)
            }
            Self::Project(outputs, schema) => {
                let columns = outputs.iter().map(|output| output.of(&rows, values));
                batch(schema, columns.collect::<Result<_>>()?, rows.num_rows())
            }
            Self::Aggregate(aggregation, schema) => {
                let (columns, groups) = aggregation.run(&rows, values)?;
                batch(schema, columns, groups)
            }
            Self::Sort(keys, fetch) => {
                let key = |(key, options): &(Computed, SortOptions)| {
                    Ok(SortColumn { values: key.of(&rows, values)?, options: Some(*options) })
                };
                let order =
                    lexsort_to_indices(&keys.iter().map(key).collect::<Result<Vec<_>>>()?, *fetch)?;
                batch(rows.schema_ref(), take_arrays(rows.columns(), &order, None)?, order.len())
            }
            Self::Limit { skip, fetch } => {
                let skip = rows.num_rows().min(*skip);
                Ok(rows.slice(skip, (rows.num_rows() - skip).min(*fetch)))
            }
        }
    }
}
