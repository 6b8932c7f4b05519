//! The step that runs a correlated subquery, whatever it holds, for each row of its input.

mod rounds;

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Column, DFSchemaRef, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, Extension, JoinType, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore,
    build_join_schema,
};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use keelstore_core::Error;

use crate::error::{from_datafusion, to_datafusion};
use crate::names::Names;
use crate::plan;
use rounds::Rounds;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ApplyKind {
    /// The subquery gives one row. It runs only for the input rows in which the column is true, if
    /// there is one, and the others get NULLs.
    Value(Option<Column>),
    Inner,
    /// An input row for which the subquery gives no row gets NULLs.
    Left,
}

/// It has the input's columns, and then the subquery's. The optimizer does not see the subquery,
/// which is planned when the values of its parameters are known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Apply {
    pub input: LogicalPlan,
    pub subquery: LogicalPlan,
    pub kind: ApplyKind,
    /// The input's columns that the subquery reads.
    parameters: Vec<Column>,
    /// Those that it reads of queries further out.
    pub outer_columns: BTreeSet<Column>,
    schema: DFSchemaRef,
}

impl Apply {
    pub fn plan(
        input: LogicalPlan,
        subquery: LogicalPlan,
        kind: ApplyKind,
    ) -> Result<LogicalPlan, Error> {
        let (parameters, outer_columns): (Vec<_>, _) = plan::outer_columns(&subquery)
            .into_iter()
            .partition(|column| plan::has(&input, column));
        let schema = Self::schema_of(&input, &subquery).map_err(from_datafusion)?;
        let apply = Self {
            input,
            subquery,
            kind,
            parameters,
            outer_columns: outer_columns.into_iter().collect(),
            schema,
        };
        Ok(LogicalPlan::Extension(Extension { node: Arc::new(apply) }))
    }

    fn schema_of(input: &LogicalPlan, subquery: &LogicalPlan) -> Result<DFSchemaRef> {
        build_join_schema(input.schema(), subquery.schema(), &JoinType::Full).map(Arc::new)
    }

    pub fn of(step: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::Extension(own) = step { own.node.as_any().downcast_ref() } else { None }
    }

    fn condition(&self) -> Option<&Column> {
        if let ApplyKind::Value(condition) = &self.kind { condition.as_ref() } else { None }
    }
}

/// No plan is ever sorted.
impl PartialOrd for Apply {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Apply {
    fn name(&self) -> &str {
        "Apply"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.parameters.iter().chain(self.condition()).cloned().map(Expr::Column).collect()
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        self.subquery.schema().fields().iter().map(|field| field.name().clone()).collect()
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![
            output
                .iter()
                .copied()
                .filter(|&index| index < self.input.schema().fields().len())
                .collect(),
        ])
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let subquery = self.subquery.display_indent().to_string();
        let steps: Vec<_> = subquery.lines().map(str::trim_start).collect();
        write!(f, "Apply: [{}]", steps.join("; "))
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        let input = inputs.remove(0);
        Ok(Self { schema: Self::schema_of(&input, &self.subquery)?, input, ..self.clone() })
    }
}

pub(super) fn planner(names: &Arc<Names>) -> Arc<dyn ExtensionPlanner + Send + Sync> {
    Arc::new(ApplyPlanner(names.clone()))
}

struct ApplyPlanner(Arc<Names>);

#[async_trait]
impl ExtensionPlanner for ApplyPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(apply) = node.as_any().downcast_ref::<Apply>() else { return Ok(None) };
        Ok(Some(ApplyExec::over(
            inputs[0].clone(),
            Arc::new(Rounds::new(self.0.clone(), apply.clone())?),
        )))
    }
}

struct ApplyExec {
    input: Arc<dyn ExecutionPlan>,
    rounds: Arc<Rounds>,
    properties: Arc<PlanProperties>,
}

impl ApplyExec {
    fn over(input: Arc<dyn ExecutionPlan>, rounds: Arc<Rounds>) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(rounds.apply.schema.inner().clone()),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Arc::new(Self { input, rounds, properties: Arc::new(properties) })
    }
}

impl fmt::Debug for ApplyExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for ApplyExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for ApplyExec {
    fn name(&self) -> &str {
        "ApplyExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(children.remove(0), self.rounds.clone()))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (input, rounds) = (self.input.execute(partition, task)?, self.rounds.clone());
        let mut output = RecordBatchReceiverStream::builder(self.schema(), 1);
        let sender = output.tx();
        output.spawn(async move { rounds.run(input, sender).await.map_err(to_datafusion) });
        Ok(output.build())
    }
}
