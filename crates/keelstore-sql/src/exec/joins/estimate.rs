//! Estimates how many rows an operator returns.

use std::collections::HashMap;

use datafusion::common::Column;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, FetchType, Join, JoinType, LogicalPlan, TableScan};

use crate::exec::scan::{Distinct, Sample};

/// What is assumed where nothing is known.
const ROWS: f64 = 1000.0;
pub(super) const PASSING_SHARE: f64 = 0.25;
const ELEMENTS: f64 = 10.0;

#[derive(Clone, Debug)]
pub(super) struct Estimate {
    pub rows: f64,
    /// The rows before any filter.
    all_rows: f64,
    /// The distinct values that some columns had before any filter. A filter on one side of a join then
    /// removes its share of the other side's rows.
    columns: HashMap<Column, Distinct>,
}

impl Estimate {
    pub fn of_rows(rows: f64) -> Self {
        let rows = rows.clamp(1.0, 1e30);
        Self { rows, all_rows: rows, columns: HashMap::new() }
    }

    pub fn of_sample(sample: Sample, columns: Vec<Column>) -> Self {
        let columns = columns.into_iter().zip(sample.distinct).collect();
        Self { columns, ..Self::of_rows(sample.all_rows).with_rows(sample.passing_rows) }
    }

    /// For a scan of anything but a user's table.
    pub fn of_other(scan: &TableScan) -> Self {
        let known = source_as_provider(&scan.source)
            .ok()
            .and_then(|it| it.statistics()?.num_rows.get_value().copied());
        Self::of_rows(known.map_or(ROWS, |rows| rows as f64))
    }

    pub fn with_rows(self, rows: f64) -> Self {
        Self { rows: rows.clamp(1.0, 1e30), ..self }
    }

    /// The estimate of a join that has this many rows.
    pub fn joined(mut self, other: Self, rows: f64) -> Self {
        self.columns.extend(other.columns);
        Self { all_rows: self.all_rows.max(other.all_rows), ..self.with_rows(rows) }
    }

    fn distinct(&self, expr: &Expr) -> Option<Distinct> {
        let [column] = Vec::from_iter(expr.column_refs())[..] else { return None };
        self.columns.get(column).copied()
    }

    /// Of all pairs of rows, one in this many has equal keys.
    pub fn pairs_per_match(&self, other: &Self, keys: &[(&Expr, &Expr)]) -> f64 {
        let fewer_rows = self.all_rows.min(other.all_rows);
        let of_key =
            |(own, theirs): &(&Expr, &Expr)| match (self.distinct(own), other.distinct(theirs)) {
                // The other side's values are taken to refer to a table's key.
                (Some(a), Some(b)) if a.is_key != b.is_key => {
                    if a.is_key {
                        a.values
                    } else {
                        b.values
                    }
                }
                (Some(a), Some(b)) => a.values.max(b.values),
                (a, b) => a.or(b).map_or(fewer_rows, |known| known.values),
            };
        let each: Vec<_> = keys.iter().map(of_key).collect();
        // Several columns are rarely independent, and often are a key together.
        each.iter().product::<f64>().min(each.iter().copied().fold(fewer_rows, f64::max)).max(1.0)
    }

    fn of_join(join: &Join, left: &Self, right: &Self) -> Self {
        let keys: Vec<_> = join.on.iter().map(|(left, right)| (left, right)).collect();
        let share = if join.filter.is_some() { PASSING_SHARE } else { 1.0 };
        let (a, b) = (left.rows, right.rows);
        let pairs = a * b / left.pairs_per_match(right, &keys) * share;
        let rows = match join.join_type {
            JoinType::Inner => pairs,
            JoinType::Left => pairs.max(a),
            JoinType::Right => pairs.max(b),
            JoinType::Full => pairs.max(a + b),
            JoinType::LeftSemi => pairs.min(a),
            JoinType::RightSemi => pairs.min(b),
            JoinType::LeftAnti => (a - pairs).max(a * PASSING_SHARE),
            JoinType::RightAnti => (b - pairs).max(b * PASSING_SHARE),
            JoinType::LeftMark => a,
            JoinType::RightMark => b,
        };
        left.clone().joined(right.clone(), rows)
    }

    /// The same rows, with columns that are computed from the present ones.
    fn computing(&self, exprs: &[Expr], outputs: Vec<Column>) -> Self {
        let known = outputs
            .into_iter()
            .zip(exprs)
            .filter_map(|(column, expr)| Some((column, self.distinct(expr)?)));
        Self { columns: known.collect(), ..*self }
    }

    pub fn of_step(step: &LogicalPlan, inputs: &[Self]) -> Self {
        let at_most =
            |input: &Self, rows: usize| input.clone().with_rows(input.rows.min(rows as f64));
        match (step, inputs) {
            (LogicalPlan::Join(join), [left, right]) => Self::of_join(join, left, right),
            (LogicalPlan::Projection(own), [input]) => {
                input.computing(&own.expr, own.schema.columns())
            }
            (LogicalPlan::Aggregate(own), [input]) => {
                let values = |key| input.distinct(key).map_or(input.rows.sqrt(), |it| it.values);
                let groups: f64 = own.group_expr.iter().map(values).product();
                let all_rows = groups.min(input.all_rows);
                Self { all_rows, ..input.computing(&own.group_expr, own.schema.columns()) }
                    .with_rows(groups.min(input.rows))
            }
            (LogicalPlan::Filter(own), [input]) => {
                let terms = split_conjunction(&own.predicate).len().min(2);
                input.clone().with_rows(input.rows * PASSING_SHARE.powi(terms as i32))
            }
            (LogicalPlan::Sort(sort), [input]) => at_most(input, sort.fetch.unwrap_or(usize::MAX)),
            (LogicalPlan::Limit(limit), [input])
                if let Ok(FetchType::Literal(Some(rows))) = limit.get_fetch_type() =>
            {
                at_most(input, rows)
            }
            (LogicalPlan::Unnest(_), [input]) => {
                input.clone().with_rows((input.rows * ELEMENTS).max(ROWS))
            }
            (LogicalPlan::Values(own), _) => Self::of_rows(own.values.len() as f64),
            (LogicalPlan::RecursiveQuery(_), _) => Self::of_rows(inputs[0].rows.max(ROWS)),
            (_, [input]) => input.clone(),
            _ => Self::of_rows(inputs.iter().map(|input| input.rows).sum()),
        }
    }
}
