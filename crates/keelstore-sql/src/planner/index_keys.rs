//! Binds and computes the expressions of indexes.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::DFSchemaRef;
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, ExprSchemable, Volatility};
use keelstore_core::{
    Column, Error, IndexDefinition, IndexExpression, IndexExpressions, IndexSource, Result,
    SqlState, TableDefinition,
};

use super::bind::Binder;
use super::transform::SqlTransforms;
use crate::common::error::from_datafusion;
use crate::exec::scan::{Index, Indexes, Subject};
use crate::exec::{call_of, for_one_batch, plan};
use crate::parser::stored_expr;
use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::types::Category;

/// Whether a node casts text to a time. Such a text may be `now`. `inputs` are the columns that it can read.
pub(super) fn reads_time_from_text(node: &Expr, inputs: &[Column]) -> bool {
    let Some((call, [operand, ..])) = call_of(node) else { return false };
    // A TIME is stored as text, which is read in one way only.
    let named = operand.try_as_col().and_then(|own| inputs.iter().find(|it| it.name == own.name));
    let from = call.args[0].innermost();
    call.function.name.ends_with("cast")
        && !named.is_some_and(|column| column.ty.is_stored_as_text())
        && from.category() != Category::Time
        && from.digits().is_none()
        && call.result.innermost().category() == Category::Time
}

/// Whether an expression's value can depend on anything but its operands, such as the time zone.
fn is_mutable(node: &Expr, inputs: &[Column]) -> bool {
    match call_of(node) {
        Some((call, _)) => {
            call.function.is_volatile || call.reads_zone() || reads_time_from_text(node, inputs)
        }
        None => {
            matches!(node, Expr::ScalarFunction(it) if it.func.signature().volatility != Volatility::Immutable)
        }
    }
}

/// Binds the key that an index keeps of an expression, over a batch of the expression's inputs.
pub(crate) fn bind_key(
    session: &SessionState,
    table: &TableDefinition,
    expression: &IndexExpression,
) -> Result<(Expr, DFSchemaRef)> {
    let input = |(name, id): &(String, _)| {
        let place = table.place_of(*id).ok_or_else(|| Error::not_found("column", name))?;
        Ok(Column { name: name.clone(), ..table.columns[place].clone() })
    };
    let inputs = expression.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
    let mut binder = Binder::new(session, None, Context::default());
    let (key, input) = binder.index_key(&inputs, &stored_expr(&expression.text)?)?;
    if binder.reads_clock || plan::contains(&key, |node| is_mutable(node, &inputs)) {
        return Err(SqlState::InvalidObjectDefinition.error(
            "an index's expression must depend only on its row, and not on the time, the time zone or chance",
        ));
    }
    Ok((key, input))
}

/// Describes a table's indexes for its scans.
pub(crate) fn indexes(session: &SessionState, table: &TableDefinition) -> Indexes {
    let subject = |source: &IndexSource| {
        let expression = match source {
            IndexSource::Column(id) => {
                return Some(Subject::column(&table.columns[table.place_of(*id)?]));
            }
            IndexSource::Expression(expression) => expression,
        };
        let (key, input) = bind_key(session, table, expression).ok()?;
        let renamed = |node: &Expr| {
            let (_, id) = expression
                .inputs
                .iter()
                .find(|it| node.try_as_col().is_some_and(|own| own.name == it.0))?;
            Some(Subject::column(&table.columns[table.place_of(*id)?]).expr)
        };
        Some(Subject {
            ty: key.get_type(&input).ok()?,
            expr: plan::replace(unnormalize_col(key), renamed),
        })
    };
    let index = |index: &IndexDefinition| Index {
        parts: index.parts.iter().map_while(|part| subject(&part.source)).collect(),
        is_of_elements: index.is_of_elements,
    };
    Indexes(table.indexes.iter().map(index).collect())
}

impl IndexExpressions for SqlTransforms {
    fn evaluate(
        &self,
        table: &TableDefinition,
        expression: &IndexExpression,
        inputs: Vec<ArrayRef>,
    ) -> Result<ArrayRef> {
        let (key, input) = bind_key(&*self.session()?, table, expression)?;
        let (key, rows) =
            (for_one_batch(key, &input)?, RecordBatch::try_new(Arc::clone(input.inner()), inputs)?);
        let compute = || key.evaluate(&rows)?.into_array(rows.num_rows());
        keelstore_formats::catching(compute).map_err(Error::invalid)?.map_err(from_datafusion)
    }
}
