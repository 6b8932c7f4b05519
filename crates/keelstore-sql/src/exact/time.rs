//! Every timestamp has microseconds. DataFusion reaches for nanoseconds wherever it must choose.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue, internal_err};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TryCast, Values, Volatility, cast, lit,
};
use keelstore_core::ColumnType;

/// The same type in microseconds, if it is a timestamp in nanoseconds.
fn in_micros(ty: &DataType) -> Option<DataType> {
    match ty {
        DataType::Timestamp(TimeUnit::Nanosecond, zone) => {
            Some(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
        }
        _ => None,
    }
}

fn mend_field(field: &mut FieldRef) -> bool {
    let Some(micros) = in_micros(field.data_type()) else { return false };
    Arc::make_mut(field).set_data_type(micros);
    true
}

pub(super) fn mend(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let mut changed = false;
    match &mut expr {
        Expr::Cast(Cast { field, .. })
        | Expr::TryCast(TryCast { field, .. })
        | Expr::OuterReferenceColumn(field, _) => {
            changed = mend_field(field);
        }
        // A function may insist on nanoseconds, as `date_bin` does for its origin.
        Expr::ScalarFunction(call) => {
            let fields = call
                .args
                .iter()
                .map(|arg| Ok(arg.to_field(schema)?.1))
                .collect::<Result<Vec<_>>>()?;
            if fields.iter().any(|field| matches!(field.data_type(), DataType::Timestamp(..))) {
                let wanted = fields_with_udf(&fields, call.func.as_ref())?;
                for ((arg, has), wants) in call.args.iter_mut().zip(&fields).zip(&wanted) {
                    if has.data_type() != wants.data_type() {
                        *arg = cast(std::mem::take(arg), wants.data_type().clone());
                        changed = true;
                    }
                }
            }
        }
        _ => {}
    }
    if matches!(expr, Expr::Literal(..) | Expr::ScalarFunction(_) | Expr::BinaryExpr(_))
        && let Some(micros) = expr.get_type(schema).ok().as_ref().and_then(in_micros)
    {
        return Ok(Transformed::yes(cast(expr, micros)));
    }
    Ok(Transformed::new_transformed(expr, changed))
}

pub(super) fn mend_values(mut values: Values) -> Result<Values> {
    let mut fields = values.schema.fields().to_vec();
    if fields.iter_mut().map(mend_field).filter(|&changed| changed).count() > 0 {
        values.schema = Arc::new(DFSchema::try_from(Schema::new(fields))?);
    }
    Ok(values)
}

pub(super) fn now() -> Arc<ScalarUDF> {
    let now = ScalarUDF::from(Now(Signature::nullary(Volatility::Stable)));
    Arc::new(now.with_aliases(["current_timestamp"]))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Now(Signature);

impl ScalarUDFImpl for Now {
    fn name(&self) -> &str {
        "now"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(ColumnType::TimestampTz.arrow())
    }

    fn return_field_from_args(&self, _: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(Field::new(self.name(), ColumnType::TimestampTz.arrow(), false).into())
    }

    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        let Some(started) = context.query_execution_start_time() else {
            return Ok(ExprSimplifyResult::Original(args));
        };
        let now =
            ScalarValue::TimestampMicrosecond(Some(started.timestamp_micros()), Some("UTC".into()));
        Ok(ExprSimplifyResult::Simplified(lit(now)))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        internal_err!("now() is replaced by its value when a statement is planned")
    }
}
