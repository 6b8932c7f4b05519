//! What `operands` does for expressions, for the columns that meet in unions, joins and subqueries.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DFSchema, Result};
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, Projection, Subquery, Union, cast,
};

use super::operands::{beside, common_number, unify};

pub(super) fn mend(mut plan: LogicalPlan, schema: &DFSchema) -> Result<Transformed<LogicalPlan>> {
    let mut changed = false;
    match &mut plan {
        LogicalPlan::Union(union) => {
            let schemas: Vec<_> = union.inputs.iter().map(|input| input.schema().clone()).collect();
            let peers =
                |column: usize| schemas.iter().map(move |schema| schema.field(column).data_type());
            for input in &mut union.inputs {
                changed |= cast_columns(input, |column, own| match own.is_numeric() {
                    true => common_number(peers(column)).filter(|common| common != own),
                    false => peers(column).find_map(|peer| beside(own, peer)),
                })?;
            }
            let mended = Union::try_new_with_loose_types(std::mem::take(&mut union.inputs))?;
            changed |= mended.schema != union.schema;
            *union = mended;
        }
        LogicalPlan::Join(join) => {
            for (left, right) in &mut join.on {
                changed |= unify(vec![left, right], schema);
            }
        }
        _ => {}
    }
    Ok(Transformed::new_transformed(plan, changed))
}

/// For `value IN (subquery)` and its kin.
pub(super) fn unify_with_subquery(
    value: &mut Expr,
    subquery: &mut Subquery,
    schema: &DFSchema,
) -> Result<bool> {
    let (Ok(own), Some(peer)) =
        (value.get_type(schema), subquery.subquery.schema().fields().first())
    else {
        return Ok(false);
    };
    if let Some(to) = beside(&own, peer.data_type()) {
        *value = cast(std::mem::take(value), to);
        return Ok(true);
    }
    cast_columns(&mut subquery.subquery, |_, column| beside(column, &own))
}

/// Puts a projection over a plan, if `target` gives a type for any of its columns.
fn cast_columns(
    plan: &mut Arc<LogicalPlan>,
    target: impl Fn(usize, &DataType) -> Option<DataType>,
) -> Result<bool> {
    let (mut exprs, mut changed) = (Vec::new(), false);
    for (index, (table, field)) in plan.schema().iter().enumerate() {
        let column = Expr::Column(Column::from((table, field)));
        let to = target(index, field.data_type());
        changed |= to.is_some();
        exprs.push(match to {
            Some(to) => cast(column, to).alias_qualified(table.cloned(), field.name()),
            None => column,
        });
    }
    if changed {
        *plan = Arc::new(LogicalPlan::Projection(Projection::try_new(exprs, plan.clone())?));
    }
    Ok(changed)
}
