//! Aggregates one batch, with DataFusion's own table of groups and its accumulators.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::filter;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Aggregate, EmitTo, Expr, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;

use super::batches::nullable;
use super::computed::{Computed, Values};
use crate::exec::evaluate::PROPERTIES;
use crate::exec::short_circuit::guard;

struct Call {
    function: Arc<AggregateFunctionExpr>,
    args: Vec<Computed>,
    filter: Option<Computed>,
}

pub(super) struct Aggregation {
    keys: Vec<Computed>,
    key_schema: SchemaRef,
    calls: Vec<Call>,
}

impl Aggregation {
    pub fn new(step: &Aggregate) -> Option<Self> {
        let input = step.input.schema();
        let computed = |expr: &Expr| Computed::new(guard(expr.clone()), input);
        let call = |named: &Expr| {
            let Expr::AggregateFunction(call) = named.clone().unalias() else { return None };
            let context = PhysicalPlanningContext::default();
            let lowered =
                LoweredAggregateBuilder::new(named, input, input.as_arrow(), &PROPERTIES, &context);
            Some(Call {
                function: lowered.build().ok().filter(|it| it.order_bys.is_empty())?.aggregate,
                args: call.params.args.iter().map(computed).collect::<Option<_>>()?,
                filter: call
                    .params
                    .filter
                    .as_deref()
                    .map(computed)
                    .map_or(Some(None), |it| it.map(Some))?,
            })
        };
        let is_plain = !step.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
        let keys = is_plain
            .then(|| step.group_expr.iter().map(computed).collect::<Option<Vec<_>>>())??;
        Some(Self {
            key_schema: nullable(&step.schema).project(&Vec::from_iter(0..keys.len())).ok()?.into(),
            calls: step.aggr_expr.iter().map(call).collect::<Option<_>>()?,
            keys,
        })
    }

    /// Returns the columns of the result, and its number of rows.
    pub fn run(&self, rows: &RecordBatch, values: &Values) -> Result<(Vec<ArrayRef>, usize)> {
        if self.keys.is_empty() {
            let columns = self.calls.iter().map(|call| call.of_all(rows, values));
            return Ok((columns.collect::<Result<_>>()?, 1));
        }
        let keys = self.keys.iter().map(|key| key.of(rows, values)).collect::<Result<Vec<_>>>()?;
        let (mut table, mut groups) =
            (new_group_values(self.key_schema.clone(), &GroupOrdering::None)?, Vec::new());
        table.intern(&keys, &mut groups)?;
        let count = table.len();
        let mut columns = if count == 0 { keys } else { table.emit(EmitTo::All)? };
        for call in &self.calls {
            columns.push(call.of_groups(rows, values, &groups, count)?);
        }
        Ok((columns, count))
    }
}

impl Call {
    fn inputs(
        &self,
        rows: &RecordBatch,
        values: &Values,
    ) -> Result<(Vec<ArrayRef>, Option<ArrayRef>)> {
        let args = self.args.iter().map(|arg| arg.of(rows, values)).collect::<Result<_>>()?;
        Ok((args, self.filter.as_ref().map(|it| it.of(rows, values)).transpose()?))
    }

    fn of_all(&self, rows: &RecordBatch, values: &Values) -> Result<ArrayRef> {
        let ((mut args, passed), mut state) =
            (self.inputs(rows, values)?, self.function.create_accumulator()?);
        if let Some(passed) = passed {
            args = args
                .iter()
                .map(|arg| filter(arg, passed.as_boolean()))
                .collect::<Result<_, _>>()?;
        }
        if rows.num_rows() > 0 {
            state.update_batch(&args)?;
        }
        state.evaluate()?.to_array()
    }

    fn of_groups(
        &self,
        rows: &RecordBatch,
        values: &Values,
        groups: &[usize],
        count: usize,
    ) -> Result<ArrayRef> {
        if count == 0 {
            return Ok(arrow::array::new_empty_array(self.function.field().data_type()));
        }
        let ((args, passed), function) = (self.inputs(rows, values)?, self.function.clone());
        let mut states: Box<dyn GroupsAccumulator> = match function.groups_accumulator_supported() {
            true => function.create_groups_accumulator()?,
            false => Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())),
        };
        states.update_batch(&args, groups, passed.as_ref().map(|it| it.as_boolean()), count)?;
        states.evaluate(EmitTo::All)
    }
}
