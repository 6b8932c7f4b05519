//! The logical operator that runs a correlated subquery for each row of its input.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use datafusion::common::{Column, DFSchemaRef, Result};
use datafusion::logical_expr::{
    Expr, Extension, JoinType, LogicalPlan, UserDefinedLogicalNodeCore, build_join_schema,
};
use keelstore_core::Error;

use crate::common::error::from_datafusion;
use crate::exec::plan;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ApplyKind {
    /// The subquery returns one row. If a condition column is given, the subquery runs only for the
    /// input rows in which that column is true, and the other rows get NULLs.
    Value(Option<Column>),
    Inner,
    /// An input row for which the subquery returns no row gets NULLs.
    Left,
}

/// The apply operator. Its output has the input's columns, followed by the subquery's. The
/// optimizer does not see the subquery, which is planned when the values of its parameters are
/// known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Apply {
    pub input: LogicalPlan,
    pub subquery: LogicalPlan,
    pub kind: ApplyKind,
    /// The input's columns that the subquery reads.
    pub parameters: Vec<Column>,
    /// The columns that the subquery reads from queries further out than the input.
    pub outer_columns: BTreeSet<Column>,
    pub schema: DFSchemaRef,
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

    pub fn condition(&self) -> Option<&Column> {
        if let ApplyKind::Value(condition) = &self.kind { condition.as_ref() } else { None }
    }
}

/// DataFusion requires this trait, but plans are never sorted, so only equality is defined.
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
