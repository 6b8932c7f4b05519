//! Applies the limit on a function's result to DataFusion's built-in functions.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::kernels::length::length;
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use crate::common::error::to_datafusion;
use crate::common::{result_limit, stop};

/// Comparing two texts takes the product of their lengths in steps. So many take about 50 ms.
const LEVENSHTEIN_STEPS_MAX: f64 = 25e6;

/// The size of an argument's value in one row. The fields are floats so that no estimate overflows.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: f64,
    /// An integer's value, a list's length, or a text's length in bytes. It is NaN for NULL, which
    /// makes the estimate NaN too.
    count: f64,
}

/// Estimates the maximum size in bytes of the result for one row's arguments, or for `levenshtein` its steps.
type Estimate = fn(&[Size]) -> f64;

fn estimate_for(function: &str) -> Option<Estimate> {
    fn nth(args: &[Size], nth: usize) -> Size {
        args.get(nth).copied().unwrap_or_default()
    }
    fn all(args: &[Size]) -> f64 {
        args.iter().map(|arg| arg.bytes).sum()
    }
    Some(match function {
        "make_array" | "array_concat" | "array_append" | "array_prepend" | "string_to_array" => all,
        // These copy their arguments, which a join may have repeated in every row.
        "json_as_text" | "json_get" | "json_get_array" | "json_get_json" | "json_get_str"
        | "json_object_keys" | "substr_index" => all,
        "levenshtein" => |a| nth(a, 0).count * nth(a, 1).count,
        "array_repeat" => |a| (16.0 + nth(a, 0).bytes) * nth(a, 1).count,
        "array_resize" => |a| (16.0 + nth(a, 2).bytes) * nth(a, 1).count,
        "array_to_string" => |a| all(a) + nth(a, 0).count * (nth(a, 1).bytes + nth(a, 2).bytes),
        // Assume that every fourth element matches. Assuming that all match would reject too many
        // calls whose results are small.
        "array_replace_all" | "array_replace_n" => {
            |a| all(a) + nth(a, 0).count / 4.0 * nth(a, 2).bytes
        }
        "range" | "generate_series" => |a| match a {
            [stop] => 8.0 * stop.count,
            _ => {
                8.0 * (nth(a, 1).count - nth(a, 0).count) / a.get(2).map_or(1.0, |step| step.count)
            }
        },
        _ => return None,
    })
}

struct Argument {
    counts: Option<Int64Array>,
    /// The average size of a value, or `None` if `counts` already contains the sizes in bytes.
    bytes: Option<f64>,
}

impl Argument {
    fn new(value: &ColumnarValue) -> Result<Self> {
        let array = match value {
            ColumnarValue::Array(array) => array.clone(),
            ColumnarValue::Scalar(scalar) => scalar.to_array()?,
        };
        let (ty, lengths) = (array.data_type(), length(&array).ok());
        let is_text = lengths.is_some() && !ty.is_nested();
        let counts = if ty.is_integer() { Some(array.clone()) } else { lengths };
        let counts = counts.and_then(|counts| cast(&counts, &DataType::Int64).ok());
        let total = if is_text { None } else { Some(array.to_data().get_slice_memory_size()?) };
        Ok(Self {
            counts: counts.map(|counts| counts.as_primitive().clone()),
            bytes: total.map(|total| total as f64 / array.len().max(1) as f64),
        })
    }

    fn at(&self, row: usize) -> Size {
        let count = self.counts.as_ref().and_then(|counts| {
            let row = row.min(counts.len() - 1);
            counts.is_valid(row).then(|| counts.value(row) as f64)
        });
        Size { count: count.unwrap_or(f64::NAN), bytes: self.bytes.or(count).unwrap_or(0.0) }
    }
}

/// Calls `function`, and fails if its result would exceed the limit. An estimate can be far too
/// high. So a batch that might exceed the limit is split into slices that cannot, and the actual
/// sizes of their results are added up.
fn invoke(
    function: &dyn ScalarUDFImpl,
    estimate: Estimate,
    call: ScalarFunctionArgs,
) -> Result<ColumnarValue> {
    let too_large = || Err(to_datafusion(result_limit::passed_by(function.name())));
    let (bytes_max, is_in_steps) =
        (result_limit::bytes_max() as f64, function.name() == "levenshtein");
    let cost_max = if is_in_steps { LEVENSHTEIN_STEPS_MAX } else { bytes_max };
    let arguments = call.args.iter().map(Argument::new).collect::<Result<Vec<_>>>()?;
    let (mut starts, mut bytes, mut sizes) = (vec![0], 0.0, Vec::new());
    for row in 0..call.number_rows {
        sizes.clear();
        sizes.extend(arguments.iter().map(|argument| argument.at(row)));
        // A step of zero makes the estimate non-finite. Ignore it, so that the function reports the
        // error itself.
        let more = Some(estimate(&sizes)).filter(|more| more.is_finite()).unwrap_or(0.0).max(0.0);
        if more > cost_max && is_in_steps {
            let cause = "levenshtein takes texts whose lengths multiply to at most 25 million";
            return Err(to_datafusion(keelstore_core::Error::past_limit(cause)));
        } else if more > cost_max {
            return too_large();
        }
        bytes += more;
        if bytes > cost_max {
            starts.push(row);
            bytes = more;
        }
    }
    if starts.len() == 1 {
        return function.invoke_with_args(call);
    }
    starts.push(call.number_rows);
    let (mut results, mut made) = (Vec::<ArrayRef>::new(), 0);
    for &[start, end] in starts.array_windows() {
        stop::check().map_err(to_datafusion)?;
        let slice = |value: &ColumnarValue| match value {
            ColumnarValue::Array(array) => ColumnarValue::Array(array.slice(start, end - start)),
            scalar => scalar.clone(),
        };
        let args = call.args.iter().map(slice).collect();
        let run = ScalarFunctionArgs { args, number_rows: end - start, ..call.clone() };
        let result = function.invoke_with_args(run)?.into_array(end - start)?;
        made += result.get_buffer_memory_size();
        if made as f64 > bytes_max {
            return too_large();
        }
        results.push(result);
    }
    Ok(ColumnarValue::Array(concat(&results.iter().map(AsRef::as_ref).collect::<Vec<_>>())?))
}

pub(super) fn register(state: &mut SessionState) -> Result<()> {
    let needs_guard = |name: &str| estimate_for(name).is_some() || name.starts_with("to_timestamp");
    let all: Vec<_> =
        state.scalar_functions().values().filter(|it| needs_guard(it.name())).cloned().collect();
    all.into_iter()
        .try_for_each(|inner| state.register_udf(Arc::new(Bounded(inner).into())).map(drop))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded(Arc<ScalarUDF>);

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(args)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let promised = call.return_field.data_type().clone();
        match estimate_for(self.name()) {
            Some(estimate) => invoke(self.0.inner().as_ref(), estimate, call),
            // For a text column, `to_timestamp` omits the time zone of its declared return type.
            None => self.0.invoke_with_args(call)?.cast_to(&promised, None),
        }
    }
}
