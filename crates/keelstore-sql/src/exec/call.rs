//! Wraps a call of a registry function as a DataFusion expression.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::new_empty_array;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err, internal_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use keelstore_formats::Zone;
use serde::{Deserialize, Serialize};

use super::plan;
use crate::common::error::to_datafusion;
use crate::postgres_semantics::functions::{Call, Context, Operand, REGISTRY};
use crate::postgres_semantics::types::Type;

pub(crate) fn call_expr(call: Call, args: Vec<Expr>) -> Expr {
    let volatility =
        if call.function.is_volatile { Volatility::Volatile } else { Volatility::Immutable };
    let signature = if args.is_empty() {
        Signature::nullary(volatility)
    } else {
        Signature::variadic_any(volatility)
    };
    let name = match call.function.name {
        // A plan names a join key by its text, so casts to different digits must differ in it.
        "$cast" if let Type::Enum(own) = &call.result => format!("as {}", own.name),
        "$cast" => format!("as {:?}", call.result),
        name => name.trim_start_matches('$').to_owned(),
    };
    ScalarUDF::from(Bound { result: call.result.arrow(), name, call, signature }).call(args)
}

pub(crate) fn call_of(expr: &Expr) -> Option<(&Call, &[Expr])> {
    let Expr::ScalarFunction(own) = expr else { return None };
    Some((&own.func.inner().downcast_ref::<Bound>()?.call, &own.args))
}

/// Whether `expr` can raise an error, and so must be evaluated only for the rows that need it.
pub(crate) fn can_fail(expr: &Expr) -> bool {
    plan::contains(expr, is_fallible)
}

/// Whether the outermost call of `node` can raise an error.
pub(super) fn is_fallible(node: &Expr) -> bool {
    match call_of(node) {
        Some((call, _)) if call.function.name == "$cast" => {
            !always_fits(&call.args[0], &call.result)
        }
        Some((call, _)) => !call.function.is_total,
        None => matches!(node, Expr::ScalarFunction(_)),
    }
}

fn always_fits(from: &Type, to: &Type) -> bool {
    match (from.digits(), to.digits()) {
        (Some(from), Some(to)) if from.1 > to.1 => from.0 < to.0,
        (Some(own), Some(other)) => own.0 < other.0 || own.0 == other.0 && to.is_numeric(),
        (Some(_), None) => to.is_float() || matches!(to, Type::Numeric | Type::Text),
        _ => matches!(
            (from, to),
            (Type::Real, Type::Double) | (Type::Date, Type::Timestamp) | (Type::Char, Type::Text)
        ),
    }
}

struct Bound {
    call: Call,
    /// The function's name as EXPLAIN shows it.
    name: String,
    result: DataType,
    signature: Signature,
}

impl fmt::Debug for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Bound {
    /// What two calls must share to be the same. They all have one `now()`, but a live view has its own time zone.
    fn identity(&self) -> (usize, &[Type], &Type, Option<&str>) {
        let Call { function, args, result, .. } = &self.call;
        (function.id, args, result, self.call.reads_zone().then(|| self.call.zone().name()))
    }
}

impl PartialEq for Bound {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Bound {}

/// DataFusion treats two calls as identical if their names, arguments and hashes are equal.
impl Hash for Bound {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl ScalarUDFImpl for Bound {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.result.clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        invoke(&self.call, args.args, args.number_rows)
    }
}

pub(super) fn invoke(call: &Call, args: Vec<ColumnarValue>, rows: usize) -> Result<ColumnarValue> {
    if rows == 0 {
        return Ok(ColumnarValue::Array(new_empty_array(&call.result.arrow())));
    }
    let operand = |arg| match arg {
        ColumnarValue::Array(array) => Ok(Operand { array, is_constant: false }),
        ColumnarValue::Scalar(scalar) => {
            scalar.to_array().map(|array| Operand { array, is_constant: true })
        }
    };
    let operands = args.into_iter().map(operand).collect::<Result<Vec<_>>>()?;
    // The optimizer evaluates filters on untyped NULLs, and treats an error as "result unknown".
    if operands.iter().any(|operand| operand.array.data_type().is_null()) {
        return internal_err!("an argument of {} has no type", call.function.name);
    } else if call.function.is_volatile || operands.iter().any(|operand| !operand.is_constant) {
        return call.evaluate(&operands, rows).map(ColumnarValue::Array).map_err(to_datafusion);
    }
    let value = call.evaluate(&operands, 1).map_err(to_datafusion)?;
    ScalarValue::try_from_array(&value, 0).map(ColumnarValue::Scalar)
}

/// The serialized form of a call, for another node. A plan carries only the names of its functions,
/// so the description is passed as an extra last argument. Nodes of different versions exchange
/// only scans, whose filters contain no such call.
#[derive(Serialize, Deserialize)]
struct Description {
    function: usize,
    args: Vec<Type>,
    result: Type,
    zone: String,
    now: i64,
}

/// Returns the call's [`Description`] as a literal, or `None` if only this node can evaluate the
/// call.
pub(super) fn describe(call: &Call) -> Option<Expr> {
    let is_object = |ty: &Type| ty.has_leaf(&|leaf| matches!(leaf, Type::Reg(_)));
    if call.function.reads_catalog || call.args.iter().chain([&call.result]).any(is_object) {
        return None;
    }
    describe_without_catalog(call)
}

pub(super) fn describe_without_catalog(call: &Call) -> Option<Expr> {
    let Call { function, args, result, context, .. } = call;
    let (args, result, zone) = (args.clone(), result.clone(), context.zone.name().to_owned());
    let text = serde_json::to_string(&Description {
        function: function.id,
        args,
        result,
        zone,
        now: context.now,
    });
    Some(lit(ScalarValue::Utf8View(Some(text.ok()?))))
}

pub(super) fn described(value: &ScalarValue) -> Result<Call> {
    let read = || {
        let Description { function, args, result, zone, now } =
            serde_json::from_str(value.try_as_str()??).ok()?;
        let context = Context { zone: Zone::of_setting(&zone).ok()?, now, catalog: None };
        Some(Call::new(REGISTRY.get(function)?, args, result, context))
    };
    read().ok_or_else(|| internal_datafusion_err!("a call cannot be read: {value}"))
}

pub(crate) fn portable_function() -> Arc<ScalarUDF> {
    // Declared volatile so that the optimizer never moves a call or merges it with another.
    static FUNCTION: LazyLock<Arc<ScalarUDF>> =
        LazyLock::new(|| Arc::new(Portable(Signature::variadic_any(Volatility::Volatile)).into()));
    FUNCTION.clone()
}

/// Rewrites a call so that it can be sent to other nodes. A call that cannot be sent is renamed, so
/// that other nodes do not mistake it for the DataFusion function of the same name.
pub(super) fn portable(expr: &Expr) -> Option<Expr> {
    let (call, args) = call_of(expr)?;
    let mut args: Vec<_> = args.iter().map(|arg| plan::replace(arg.clone(), portable)).collect();
    let Some(description) = describe(call) else {
        let Expr::ScalarFunction(own) = expr else { return None };
        let (signature, name) = (own.func.signature().clone(), format!("{} (local)", own.name()));
        let call =
            Call::new(call.function, call.args.clone(), call.result.clone(), call.context.clone());
        return Some(
            ScalarUDF::from(Bound { result: call.result.arrow(), name, call, signature })
                .call(args),
        );
    };
    args.push(description);
    Some(portable_function().call(args))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Portable(Signature);

impl ScalarUDFImpl for Portable {
    fn name(&self) -> &str {
        "$call"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type of a call is in its last argument")
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let Some(Some(description)) = args.scalar_arguments.last() else {
            return internal_err!("a call lacks its description");
        };
        Ok(Field::new(self.name(), described(description)?.result.arrow(), true).into())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match call.args.pop() {
            Some(ColumnarValue::Scalar(description)) => {
                invoke(&described(&description)?, call.args, call.number_rows)
            }
            _ => internal_err!("a call lacks its description"),
        }
    }
}
