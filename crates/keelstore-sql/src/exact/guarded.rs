//! Functions that keep their types, but need care around each call: those that work in
//! nanoseconds, and those that make as much as a number asks for.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, AsArray, Int64Array, TimestampMicrosecondArray};
use arrow::compute::kernels::length::length;
use arrow::compute::{binary, cast};
use arrow::datatypes::{DataType, FieldRef, TimeUnit, TimestampMicrosecondType};
use datafusion::common::{Result, exec_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
use keelstore_core::MICROS_PER_DAY;

const CALENDAR_CYCLE: i64 = 146_097 * MICROS_PER_DAY;
/// For one batch. A function's result is outside the memory budget, and a failed allocation would
/// end the process.
const RESULT_BYTES_MAX: u64 = 256 << 20;

type Invoke = fn(&dyn ScalarUDFImpl, ScalarFunctionArgs) -> Result<ColumnarValue>;

pub(super) fn register(state: &mut SessionState) -> Result<()> {
    let growing =
        ["repeat", "lpad", "rpad", "array_repeat", "array_resize", "range", "generate_series"];
    let timed = [("date_trunc", date_trunc as Invoke), ("date_bin", date_bin)];
    for (name, invoke) in growing.map(|name| (name, bounded as Invoke)).into_iter().chain(timed) {
        state.register_udf(Arc::new(Guarded { inner: state.udf(name)?, invoke }.into()))?;
    }
    Ok(())
}

/// For any year. DataFusion's works in nanoseconds, which span under 600 years. The calendar
/// repeats every 400, weekdays included, so a time is moved into that span and back.
fn date_trunc(inner: &dyn ScalarUDFImpl, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (rows, DataType::Timestamp(TimeUnit::Microsecond, zone)) =
        (call.number_rows, call.args[1].data_type())
    else {
        return inner.invoke_with_args(call);
    };
    let given = call.args[1].to_array(rows)?;
    let given = given.as_primitive::<TimestampMicrosecondType>();
    let shift = |time: i64| {
        time.saturating_add(CALENDAR_CYCLE / 2)
            .div_euclid(CALENDAR_CYCLE)
            .wrapping_mul(CALENDAR_CYCLE)
    };
    let near: TimestampMicrosecondArray = given.unary(|time| time.wrapping_sub(shift(time)));
    // With no zone it takes a much faster path to the same answer as for UTC.
    call.args[1] = ColumnarValue::Array(Arc::new(
        near.with_timezone_opt(zone.clone().filter(|zone| &**zone != "UTC")),
    ));
    let cut = inner.invoke_with_args(call)?.into_array(rows)?;
    let cut = cut.as_primitive::<TimestampMicrosecondType>();
    let back: TimestampMicrosecondArray =
        binary(cut, given, |cut, time| cut.wrapping_add(shift(time)))?;
    Ok(ColumnarValue::Array(Arc::new(back.with_timezone_opt(zone))))
}

/// DataFusion's gives NULL for a time that nanoseconds cannot hold.
fn date_bin(inner: &dyn ScalarUDFImpl, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let given = call.args[1].to_array(call.number_rows)?;
    let binned = inner.invoke_with_args(call)?.into_array(given.len())?;
    if binned.logical_null_count() > given.logical_null_count() {
        return exec_err!("date_bin takes the years 1678 to 2261; date_trunc takes any");
    }
    Ok(ColumnarValue::Array(binned))
}

fn bounded(inner: &dyn ScalarUDFImpl, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let args =
        call.args.iter().map(|arg| arg.to_array(call.number_rows)).collect::<Result<Vec<_>>>()?;
    let as_numbers = |array| -> Option<Int64Array> {
        Some(cast(&array, &DataType::Int64).ok()?.as_primitive().clone())
    };
    let numbers: Vec<_> = args
        .iter()
        .map(|arg| arg.data_type().is_integer().then(|| as_numbers(arg.clone()))?)
        .collect();
    let lengths = args.first().and_then(|first| as_numbers(length(first).ok()?));
    let at = |numbers: Option<&Option<Int64Array>>, row| {
        numbers?.as_ref().filter(|numbers| numbers.is_valid(row)).map(|numbers| numbers.value(row))
    };
    let bytes = |row| {
        let [first, second, third] = [0, 1, 2].map(|arg| at(numbers.get(arg), row));
        let count = second.unwrap_or(0).max(0) as u64;
        let first_bytes = at(Some(&lengths), row).unwrap_or(0) as u64;
        match inner.name() {
            "repeat" => count.saturating_mul(first_bytes),
            "lpad" | "rpad" => count,
            "array_repeat" => count.saturating_mul(16 + first_bytes),
            "array_resize" => count.saturating_mul(16),
            _ => (first.unwrap_or(0).abs_diff(second.unwrap_or(0))
                / third.unwrap_or(1).unsigned_abs().max(1))
            .saturating_mul(8),
        }
    };
    if (0..call.number_rows).map(bytes).fold(0, u64::saturating_add) > RESULT_BYTES_MAX {
        return exec_err!("{} would pass the limit of 256 MiB for one batch of rows", inner.name());
    }
    inner.invoke_with_args(call)
}

#[derive(Debug)]
struct Guarded {
    inner: Arc<ScalarUDF>,
    /// Follows from the function.
    invoke: Invoke,
}

impl PartialEq for Guarded {
    fn eq(&self, other: &Self) -> bool {
        self.inner == other.inner
    }
}

impl Eq for Guarded {}

impl Hash for Guarded {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.inner.hash(state);
    }
}

impl ScalarUDFImpl for Guarded {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn aliases(&self) -> &[String] {
        self.inner.aliases()
    }

    fn signature(&self) -> &Signature {
        self.inner.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.inner.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.inner.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.inner.return_field_from_args(args)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        (self.invoke)(self.inner.inner().as_ref(), call)
    }
}
