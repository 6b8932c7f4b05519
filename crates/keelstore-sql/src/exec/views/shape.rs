//! The operators between one table's scan and an aggregation, as a list with no projections.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, TableScan};
use keelstore_core::{ColumnId, Schema};

use crate::exec::plan::{self, Barrier};
use crate::exec::rollup::{input_column, is_input};

/// Putting expressions in the place of their columns can double their size at each level.
const TERMS_MAX: u64 = 4096;

#[derive(Clone)]
pub(super) struct Step {
    /// An inner or a left join, with its other side. Without one, the step is a filter.
    pub join: Option<(JoinType, Arc<LogicalPlan>)>,
    pub terms: Vec<Expr>,
    /// Such a step has no join and no terms.
    pub is_barrier: bool,
}

impl Step {
    /// Whether a row that fails one of the terms is dropped.
    pub fn drops_rows(&self) -> bool {
        !matches!(self.join, Some((JoinType::Left, _)))
    }
}

/// Its expressions read the table's [inputs](input_column), and the columns of the joins' other sides.
pub(super) struct Shape {
    pub scan: TableScan,
    pub steps: Vec<Step>,
    /// What each column of the last operator is.
    columns: HashMap<Column, Expr>,
}

pub(super) fn reads_inputs(expr: &Expr) -> bool {
    expr.column_refs().into_iter().any(is_input)
}

pub(super) fn reads_only_inputs(expr: &Expr) -> bool {
    reads_inputs(expr) && expr.column_refs().into_iter().all(is_input)
}

impl Shape {
    /// Returns a shape for each scan that `ids_of` knows, unless an outer join can pad its rows with NULLs.
    #[recursive::recursive]
    pub fn all_in(
        plan: &LogicalPlan,
        ids_of: &dyn Fn(&TableScan) -> Option<Vec<ColumnId>>,
    ) -> Vec<Self> {
        let below = |input: &LogicalPlan| Self::all_in(input, ids_of).into_iter();
        match plan {
            LogicalPlan::TableScan(scan) => {
                let shape = |ids: Vec<ColumnId>| {
                    let inputs = ids.into_iter().map(|id| Expr::Column(input_column(id)));
                    Self {
                        scan: scan.clone(),
                        steps: Vec::new(),
                        columns: plan.schema().columns().into_iter().zip(inputs).collect(),
                    }
                };
                ids_of(scan).map(shape).into_iter().collect()
            }
            LogicalPlan::Projection(own) => {
                let project = |shape: Self| {
                    let exprs = own
                        .expr
                        .iter()
                        .map(|expr| shape.inline(expr))
                        .collect::<Option<Vec<_>>>()?;
                    Some(Self {
                        columns: own.schema.columns().into_iter().zip(exprs).collect(),
                        ..shape
                    })
                };
                below(&own.input).filter_map(project).collect()
            }
            LogicalPlan::Filter(own) => {
                below(&own.input).filter_map(|it| it.then(None, Some(&own.predicate))).collect()
            }
            LogicalPlan::Join(join) if join.on.is_empty() => {
                let sides = [
                    (&join.left, &join.right, JoinType::Left),
                    (&join.right, &join.left, JoinType::Right),
                ];
                let mut all = Vec::new();
                for (own, other, _) in
                    sides.into_iter().filter(|it| [JoinType::Inner, it.2].contains(&join.join_type))
                {
                    let kind = if join.join_type == JoinType::Inner {
                        JoinType::Inner
                    } else {
                        JoinType::Left
                    };
                    all.extend(below(own).filter_map(|it| {
                        it.then(Some((kind, other.clone())), join.filter.as_ref())
                    }));
                }
                all
            }
            _ if let Some(input) = Barrier::below(plan) => {
                let mut all = Self::all_in(input, ids_of);
                let barrier = Step { join: None, terms: Vec::new(), is_barrier: true };
                all.iter_mut().for_each(|shape| shape.steps.push(barrier.clone()));
                all
            }
            _ => Vec::new(),
        }
    }

    fn then(
        mut self,
        join: Option<(JoinType, Arc<LogicalPlan>)>,
        condition: Option<&Expr>,
    ) -> Option<Self> {
        let terms = condition.into_iter().flat_map(split_conjunction).map(|term| self.inline(term));
        self.steps.push(Step { join, terms: terms.collect::<Option<_>>()?, is_barrier: false });
        Some(self)
    }

    /// Rewrites an expression over the last operator. Returns `None` if it must be computed once for each row.
    pub fn inline(&self, expr: &Expr) -> Option<Expr> {
        let inlined = plan::replace(expr.clone().unalias(), |node| {
            self.columns.get(node.try_as_col()?).cloned()
        });
        let is_outer = |node: &Expr| matches!(node, Expr::OuterReferenceColumn(..));
        (!inlined.is_volatile()
            && !plan::contains(&inlined, is_outer)
            && plan::size(&inlined) <= TERMS_MAX)
            .then_some(inlined)
    }

    /// The terms that every row of the table must pass, over the names of its columns.
    pub fn own_terms(&self, table: &Schema) -> Vec<Expr> {
        let named = |node: &Expr| {
            let input = node.try_as_col()?;
            let column = table.columns.iter().find(|it| input_column(it.id) == *input)?;
            Some(Expr::Column(Column::from_name(&column.name)))
        };
        let terms = self.steps.iter().filter(|step| step.drops_rows()).flat_map(|step| &step.terms);
        terms
            .filter(|term| reads_only_inputs(term))
            .map(|term| plan::replace(term.clone(), named))
            .collect()
    }
}
