//! Links a hash join to the scans on its probe side, so that they skip the rows that it would drop.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::Plan;
use crate::exec::scan::{JoinKeys, JoinKeysSlot, with_join_keys};

/// How many operators may lie between a join and a scan.
const DEPTH_MAX: usize = 24;

/// Some keys of a join's build side, each with the slot that a scan reads.
#[derive(Clone, Default)]
pub(super) struct PushedKeys(Vec<(Arc<dyn PhysicalExpr>, JoinKeysSlot)>);

/// The column of `input` that an expression is. An integer may have been widened.
fn column_of(expr: &Arc<dyn PhysicalExpr>, input: &Plan) -> Option<usize> {
    let Some(cast) = expr.downcast_ref::<CastExpr>() else {
        return Some(expr.downcast_ref::<Column>()?.index());
    };
    let column = cast.expr.downcast_ref::<Column>()?.index();
    (cast.cast_type().is_integer() && input.schema().field(column).data_type().is_integer())
        .then_some(column)
}

/// Returns the input and its column that an output column comes from, if dropping the input's rows with
/// some values only drops the output's rows with those values.
fn origin(step: &Plan, column: usize) -> Option<(usize, usize)> {
    let children = step.children();
    if step.fetch().is_some() {
        None
    } else if let Some(projection) = step.downcast_ref::<ProjectionExec>() {
        Some((0, column_of(&projection.expr()[column].expr, children[0])?))
    } else if let Some(filter) = step.downcast_ref::<FilterExec>() {
        Some((0, filter.projection().as_ref().map_or(column, |kept| kept[column])))
    } else if let Some(aggregate) = step.downcast_ref::<AggregateExec>() {
        let groups = Some(aggregate.group_expr())
            .filter(|it| it.is_single() && aggregate.limit_options().is_none())?;
        Some((0, column_of(&groups.expr().get(column)?.0, children[0])?))
    } else if let Some(join) = step.downcast_ref::<HashJoinExec>().filter(|join| !join.null_aware) {
        use JoinType::{
            Inner, Left, LeftAnti, LeftMark, LeftSemi, Right, RightAnti, RightMark, RightSemi,
        };
        let column = join.projection.as_ref().map_or(column, |kept| kept[column]);
        let [left, right] = [0, 1].map(|side| children[side].schema().fields().len());
        match join.join_type {
            Inner | Left | LeftSemi | LeftAnti | LeftMark if column < left => Some((0, column)),
            Inner | Right if column >= left => Some((1, column - left)),
            RightSemi | RightAnti | RightMark if column < right => Some((1, column)),
            _ => None,
        }
    } else {
        (step.is::<RepartitionExec>() || step.is::<CoalescePartitionsExec>()).then_some((0, column))
    }
}

fn linked(step: &Plan, column: usize, slot: &JoinKeysSlot, depth: usize) -> Option<Plan> {
    if step.children().is_empty() {
        return with_join_keys(step, column, slot);
    }
    let (input, column) = origin(step, column).filter(|_| depth < DEPTH_MAX)?;
    let mut children: Vec<_> = step.children().into_iter().cloned().collect();
    children[input] = linked(&children[input], column, slot, depth + 1)?;
    replace_children_if_necessary(step.clone(), children).ok()
}

impl PushedKeys {
    /// Returns the step with its scans linked, if it is a join that drops unmatched rows of its probe side.
    pub fn link(step: Plan) -> Result<(Plan, Self)> {
        use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, RightSemi};
        let join = step.downcast_ref::<HashJoinExec>().filter(|join| {
            join.mode == PartitionMode::CollectLeft
                && join.null_equality == NullEquality::NullEqualsNothing
                && !join.null_aware
                && matches!(
                    join.join_type,
                    Inner | Left | LeftSemi | LeftAnti | LeftMark | RightSemi
                )
        });
        let (Some(join), mut keys) = (join, Self::default()) else {
            return Ok((step, Self::default()));
        };
        let mut right = join.right.clone();
        for (own, theirs) in &join.on {
            let slot = JoinKeysSlot::default();
            if let Some(with_slot) =
                column_of(theirs, &right).and_then(|it| linked(&right, it, &slot, 0))
            {
                right = with_slot;
                keys.0.push((own.clone(), slot));
            }
        }
        Ok((replace_children_if_necessary(step.clone(), vec![join.left.clone(), right])?, keys))
    }

    /// `batches` is the whole build side, or `None` if that does not fit in memory.
    pub fn publish(&self, batches: Option<&[RecordBatch]>, input: &dyn ExecutionPlan) {
        for (key, slot) in &self.0 {
            // If a key fails, so does the join.
            let keys = |batches: &[RecordBatch]| {
                let each =
                    batches.iter().map(|batch| key.evaluate(batch)?.into_array(batch.num_rows()));
                JoinKeys::of(
                    &each.collect::<Result<Vec<_>>>().ok()?,
                    &key.data_type(&input.schema()).ok()?,
                )
                .ok()
            };
            *slot.lock() = batches.and_then(keys).map(Arc::new);
        }
    }
}
