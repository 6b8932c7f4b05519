//! The functions whose types are mended.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::catalog::{TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use keelstore_core::ColumnType;

use super::operands::beside;

pub(super) fn register(state: &mut SessionState) -> Result<()> {
    let now = ScalarUDF::from(Now(Signature::nullary(Volatility::Stable)));
    state.register_udf(Arc::new(now.with_aliases(["current_timestamp"])))?;
    for name in ["coalesce", "nvl", "nullif", "greatest", "least"] {
        let signature = Signature::user_defined(Volatility::Immutable);
        state.register_udf(Arc::new(Choosing { inner: state.udf(name)?, signature }.into()))?;
    }
    Ok(())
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

/// A function that gives one of its arguments, which meet in the type that [`beside`] says.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Choosing {
    inner: Arc<ScalarUDF>,
    signature: Signature,
}

impl ScalarUDFImpl for Choosing {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn aliases(&self) -> &[String] {
        self.inner.aliases()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let field = |own: &DataType| {
            let met = types.iter().find_map(|peer| beside(own, peer));
            Arc::new(Field::new("", met.unwrap_or_else(|| own.clone()), true))
        };
        let coerced =
            fields_with_udf(&types.iter().map(field).collect::<Vec<_>>(), self.inner.as_ref())?;
        Ok(coerced.iter().map(|field| field.data_type().clone()).collect())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.inner.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.inner.return_field_from_args(args)
    }

    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        self.inner.simplify(args, context)
    }

    fn short_circuits(&self) -> bool {
        self.inner.short_circuits()
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.inner.invoke_with_args(call)
    }
}

/// `generate_series` and `range` as tables, which take timestamps only in nanoseconds.
pub(super) fn series(name: &str, inner: &TableFunction) -> Arc<TableFunction> {
    Arc::new(TableFunction::new(name.to_owned(), Arc::new(Series(inner.function().clone()))))
}

#[derive(Debug)]
struct Series(Arc<dyn TableFunctionImpl>);

impl TableFunctionImpl for Series {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let in_nanos = |expr: &Expr| match expr.as_literal() {
            Some(time @ ScalarValue::TimestampMicrosecond(_, zone)) => {
                time.cast_to(&DataType::Timestamp(TimeUnit::Nanosecond, zone.clone())).map(lit)
            }
            _ => Ok(expr.clone()),
        };
        let exprs = args.exprs().iter().map(in_nanos).collect::<Result<Vec<_>>>()?;
        self.0.call_with_args(TableFunctionArgs::new(&exprs, args.session()))
    }
}
