//! Chooses the table that a live view belongs to: the one to which all the others are joined on their keys.

use std::collections::{BTreeSet, HashMap};

use datafusion::common::Column;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, JoinType, LogicalPlan, Operator, TableScan};

use super::shape::Shape;
use crate::exec::plan;
use crate::exec::scan::TableAtOnePosition;

type Columns = BTreeSet<Column>;

/// Returns the qualifier of the owner's scan, or says why the view cannot be live.
pub(crate) fn owner_of(plan: &LogicalPlan) -> Result<String, String> {
    let (mut steps, mut body) = (Vec::new(), plan);
    plan::visit_steps(plan, &mut |step| steps.push(step.clone()));
    while let [input] = body.inputs()[..] {
        body = input;
    }
    // The scans' columns that each computed column is made from.
    let mut sources = HashMap::<Column, Columns>::new();
    let read = |sources: &HashMap<Column, Columns>, expr: &Expr| -> Columns {
        let each = |column: &Column| {
            sources.get(column).cloned().unwrap_or_else(|| [column.clone()].into())
        };
        expr.column_refs().into_iter().flat_map(each).collect()
    };
    let (mut scans, mut equalities) = (Vec::new(), Vec::new());
    for step in steps.iter().rev() {
        let condition = match step {
            LogicalPlan::TableScan(scan) => {
                scans.push(scan);
                None
            }
            LogicalPlan::Projection(own) => {
                let all = Vec::from_iter(own.expr.iter().map(|expr| read(&sources, expr)));
                sources.extend(own.schema.columns().into_iter().zip(all));
                None
            }
            LogicalPlan::Filter(own) => Some(&own.predicate),
            LogicalPlan::Join(own)
                if [JoinType::Inner, JoinType::Left, JoinType::Right].contains(&own.join_type) =>
            {
                own.filter.as_ref()
            }
            LogicalPlan::Join(_) => {
                return Err("it has a join that is neither inner nor left".to_owned());
            }
            LogicalPlan::Aggregate(_) | LogicalPlan::Sort(_) => None,
            LogicalPlan::EmptyRelation(_) => {
                return Err("it has a SELECT that reads no table".to_owned());
            }
            _ => return Err("it does more than filter, join and group rows".to_owned()),
        };
        for term in condition.into_iter().flat_map(split_conjunction) {
            if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = term {
                let (left, right) = (read(&sources, left), read(&sources, right));
                equalities.extend([(left.clone(), right.clone()), (right, left)]);
            }
        }
    }
    let preserved = Shape::all_in(body, &|_| Some(Vec::new()));
    let owner =
        preserved.iter().map(|it| &it.scan).find(|scan| determines(scan, &scans, &equalities));
    let refusal = "a table is joined on something other than its whole key, or after a grouping";
    owner.map(|scan| scan.table_name.table().to_owned()).ok_or_else(|| refusal.to_owned())
}

/// Whether a row of `owner` joins at most one row of each other table.
fn determines(owner: &TableScan, scans: &[&TableScan], equalities: &[(Columns, Columns)]) -> bool {
    let mut known = vec![&owner.table_name];
    while let Some(next) =
        scans.iter().filter(|scan| !known.contains(&&scan.table_name)).find(|scan| {
            let Some(table) = TableAtOnePosition::of(scan).map(|it| it.table) else { return false };
            let is_known = |column: &Column| {
                column.relation.as_ref().is_some_and(|table| known.contains(&table))
            };
            let is_fixed = |&place: &usize| {
                let key = Columns::from([Column::new(
                    Some(scan.table_name.clone()),
                    &table.schema().columns[place].name,
                )]);
                equalities.iter().any(|(own, other)| *own == key && other.iter().all(is_known))
            };
            table.schema().is_keyed() && table.schema().key_columns().iter().all(is_fixed)
        })
    {
        known.push(&next.table_name);
    }
    known.len() == scans.len()
}
