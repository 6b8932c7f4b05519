//! Array functions. Subscripts start at 1, and a multidimensional array is an array of arrays.

mod text;

use keelstore_core::{Error, Result, SqlState};

pub(crate) use text::dimensions_in_text;
pub(super) use text::{from_text, to_text};

use super::text::joined;
use super::{Call, Registry};
use crate::common::error::invalid_argument;
use crate::postgres_semantics::types::{Datum, Numeric, Type, check_size, compare, sort_key};

/// Returns the length of each dimension. An empty array has no dimensions.
fn lengths(mut array: &Datum, ty: &Type) -> Vec<usize> {
    let mut lengths = Vec::new();
    while let (true, Datum::List(items)) = (lengths.len() < ty.dimensions(), array) {
        lengths.push(items.len());
        array = items.first().unwrap_or(&Datum::Null);
    }
    if lengths.contains(&0) { Vec::new() } else { lengths }
}

fn length_of(call: &Call, args: &[Datum]) -> Option<usize> {
    lengths(&args[0], &call.args[0]).get(usize::try_from(args[1].int() - 1).ok()?).copied()
}

/// Returns the array's elements, flattened across all dimensions.
fn elements<'a>(array: &'a Datum<'a>, ty: &Type) -> Vec<&'a Datum<'a>> {
    match (array, ty) {
        (Datum::List(items), Type::Array(inner)) if inner.element().is_some() => {
            items.iter().flat_map(|item| elements(item, inner)).collect()
        }
        (Datum::List(items), _) => items.iter().collect(),
        _ => Vec::new(),
    }
}

fn items<'a>(array: &'a Datum) -> impl Iterator<Item = Datum<'a>> {
    array.given().into_iter().flat_map(Datum::list).map(Datum::borrowed)
}

/// Returns the subscripts at which a value occurs. NULL equals NULL here.
fn places(call: &Call, args: &[Datum]) -> Result<Vec<usize>> {
    let mut places = Vec::new();
    for (place, item) in (1..).zip(args[0].list()) {
        places.extend(compare(item, &args[1], &call.args[1])?.is_eq().then_some(place));
    }
    Ok(places)
}

fn replace<'a>(call: &Call, args: &'a [Datum]) -> Result<Datum<'a>> {
    if args[0].is_null() {
        return Ok(Datum::Null);
    }
    let places = places(call, args)?;
    let each = |(place, item)| match places.binary_search(&place) {
        Ok(_) => args.get(2).map(Datum::borrowed),
        Err(_) => Some(item),
    };
    Ok((1..).zip(items(&args[0])).filter_map(each).collect())
}

/// Returns, for each element of `wanted`, whether `all` contains it. A NULL is never found.
fn found(call: &Call, all: &Datum, wanted: &Datum) -> Result<Vec<bool>> {
    let key = |item: &Datum| {
        let mut key = Vec::new();
        sort_key(item, call.args[0].innermost(), &mut key).map(|()| key)
    };
    let mut keys =
        all.list().iter().filter_map(Datum::given).map(key).collect::<Result<Vec<_>>>()?;
    keys.sort_unstable();
    wanted.list().iter().map(|item| Ok(keys.binary_search(&key(item)?).is_ok())).collect()
}

/// Evaluates `x op ANY (array)`. The third argument encodes `op` as a mask of the orderings that
/// satisfy it: from the lowest bit, less, equal and greater. ALL is the negation of ANY with the
/// other orderings.
fn any(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let Some(array) = args[1].given() else { return Ok(Datum::Null) };
    let mut answer = Some(false);
    for item in elements(array, &call.args[1]) {
        if item.is_null() || args[0].is_null() {
            answer = None;
        } else if args[2].int() >> (compare(&args[0], item, &call.args[0])? as i8 + 1) & 1 == 1 {
            return Ok(true.into());
        }
    }
    Ok(answer.into())
}

/// Evaluates `ARRAY[…]`. Nested arrays must all have the same dimensions, or all be empty.
fn build<'a>(items: &'a [Datum], ty: &Type) -> Result<Datum<'a>> {
    let inner = ty.element().expect("it is an array");
    let first = items.first().map(|item| lengths(item, inner)).unwrap_or_default();
    if items.iter().any(|item| lengths(item, inner) != first) {
        return Err(
            SqlState::ArraySubscriptError.error("the arrays in an array must have one length")
        );
    }
    let is_empty = inner.element().is_some() && first.is_empty();
    Ok(items.iter().filter(|_| !is_empty).map(Datum::borrowed).collect())
}

/// Slices an array. `bounds` has a lower and an upper bound for each of the leading dimensions.
fn slice<'a>(array: &'a Datum, bounds: &[Datum]) -> Datum<'a> {
    let [low, high, rest @ ..] = bounds else { return array.borrowed() };
    let kept =
        array.list().iter().take(high.int().max(0) as usize).skip((low.int() - 1).max(0) as usize);
    let kept = kept.map(|item| slice(item, rest));
    kept.filter(|item| rest.is_empty() || !item.list().is_empty()).collect()
}

/// The approximate memory that one element takes while its array is being built.
const ELEMENT_BYTES: usize = size_of::<Datum>();

/// Generates the values from `start` up to and including `end`. `direction` is the sign of the
/// step.
pub(super) fn series<T: PartialOrd + Into<Datum<'static>>>(
    (start, end): (T, T),
    direction: i8,
    next: impl Fn(&T) -> Option<T>,
) -> Result<Datum<'static>> {
    if direction == 0 {
        return Err(invalid_argument("the step of a series must not be zero"));
    }
    let (mut values, mut current) = (Vec::new(), Some(start));
    while let Some(value) = current.filter(|it| if direction > 0 { *it <= end } else { *it >= end })
    {
        current = next(&value);
        values.push(value.into());
        check_size(values.len() * ELEMENT_BYTES)?;
    }
    Ok(Datum::List(values))
}

fn numbers(args: &[Datum]) -> Result<Datum<'static>> {
    if let [Datum::Int(start), Datum::Int(end), Datum::Int(step)] = *args {
        return series((start, end), step.signum() as i8, |value| value.checked_add(step));
    } else if args.iter().any(|arg| arg.numeric().finite().is_none()) {
        return Err(invalid_argument("the bounds and the step of a series must be finite"));
    }
    let (ends, step): ((Numeric, _), _) =
        ((args[0].numeric().clone(), args[1].numeric().clone()), args[2].numeric());
    series(ends, step.sign() as i8, |value| Some(value.add(step)))
}

fn fill<'a>(args: &'a [Datum]) -> Result<Datum<'a>> {
    let Some([Datum::Int(length @ 0..)]) = args[1].given().map(Datum::list) else {
        return Err(Error::unsupported("array_fill is not supported but with one length"));
    };
    check_size(*length as usize * ELEMENT_BYTES)?;
    Ok(Datum::List(vec![args[0].borrowed(); *length as usize]))
}

fn to_string(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let Some(separator) = args[0].given().and(args[1].given()) else { return Ok(Datum::Null) };
    let (ty, null) = (call.args[0].innermost(), args.get(2).unwrap_or(&Datum::Null));
    let values = elements(&args[0], &call.args[0]).into_iter();
    joined(call, values.map(|item| (item.given().unwrap_or(null), ty)), separator.text())
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Arrays");
    r.add("$array(variadic any) -> any", "", |c, a| build(a, &c.result)).takes_nulls();
    r.add("$stack(array) -> any", "", |c, a| build(a[0].list(), &c.result));
    r.add("$any(any, array, int) -> bool", "", |c, a| any(c, a)).takes_nulls().total();
    r.add("$slice(array, variadic int) -> any", "", |_, a| Ok(slice(&a[0], &a[1..]))).total();
    r.add("$element(array, variadic int) -> any", "", |_, a| {
        let item = a[1..].iter().try_fold(&a[0], |array, index| {
            array.given()?.list().get(usize::try_from(index.int() - 1).ok()?)
        });
        Ok(item.map(Datum::borrowed).into())
    }).total();
    r.add("|| array_cat(anyarray, anyarray) -> anyarray", "Joins two arrays.", |_, a| {
        Ok(a[0].given().or(a[1].given()).map(|_| items(&a[0]).chain(items(&a[1])).collect::<Datum>()).into())
    }).takes_nulls();
    r.add("|| array_append(anyarray, anyelement) -> anyarray", "Adds an element at the end.",
        |_, a| Ok(items(&a[0]).chain([a[1].borrowed()]).collect())).takes_nulls();
    r.add("|| array_prepend(anyelement, anyarray) -> anyarray", "Adds one at the start.",
        |_, a| Ok([a[0].borrowed()].into_iter().chain(items(&a[1])).collect())).takes_nulls();
    r.add("@>(anyarray, anyarray) -> bool", "Whether the first has every element of the second.",
        |c, a| Ok((!found(c, &a[0], &a[1])?.contains(&false)).into())).total();
    r.add("<@(anyarray, anyarray) -> bool", "The reverse.",
        |c, a| Ok((!found(c, &a[1], &a[0])?.contains(&false)).into())).total();
    r.add("&&(anyarray, anyarray) -> bool", "Whether they share an element.",
        |c, a| Ok(found(c, &a[0], &a[1])?.contains(&true).into())).total();
    r.add("cardinality(array) -> int", "The number of elements.",
        |c, a| Ok(elements(&a[0], &c.args[0]).len().into())).total();
    r.add("array_length array_upper(array, dimension int = 1) -> int", "The length; NULL for an empty array.",
        |c, a| Ok(length_of(c, a).into())).total();
    r.add("array_lower(array, dimension int) -> int", "1; NULL for an empty array.",
        |c, a| Ok(length_of(c, a).map(|_| 1).into())).total();
    r.add("array_ndims(array) -> int", "The number of dimensions.",
        |c, a| Ok(Some(lengths(&a[0], &c.args[0]).len()).filter(|&count| count > 0).into()));
    r.add("array_dims(array) -> text", "The bounds, as `[1:3]`.", |c, a| {
        let bounds: String = lengths(&a[0], &c.args[0]).iter().map(|length| format!("[1:{length}]")).collect();
        Ok(Some(bounds).filter(|bounds| !bounds.is_empty()).into())
    });
    r.add("array_position(anyarray, anyelement, start int = 1) -> int", "Where a value first stands.", |c, a| {
        let start = a[0].given().and(a[2].given()).map(Datum::int);
        let first = |start| places(c, a).map(|all| all.into_iter().find(|&place| place as i64 >= start));
        Ok(start.map(first).transpose()?.into())
    }).takes_nulls();
    r.add("array_positions(anyarray, anyelement) -> int[]", "Everywhere that it stands.",
        |c, a| Ok(a[0].given().map(|_| places(c, a).map(Datum::from_iter)).transpose()?.into())).takes_nulls();
    r.add("array_remove(anyarray, anyelement) -> anyarray; array_replace(anyarray, anyelement, anyelement) -> anyarray",
        "Removes or replaces every occurrence.", replace).takes_nulls();
    r.add("trim_array(array, int) -> array", "Without so many of its last elements.", |_, a| {
        let kept = usize::try_from(a[1].int()).ok().and_then(|count| a[0].list().len().checked_sub(count));
        let refusal = || SqlState::ArraySubscriptError.error("the array has not so many elements to trim");
        Ok(items(&a[0]).take(kept.ok_or_else(refusal)?).collect())
    });
    r.add("array_fill(anyelement, lengths int[]) -> anyarray", "One value, repeated.", |_, a| fill(a)).takes_nulls();
    r.add("array_to_string(array, separator text) -> text; array_to_string(array, separator text, null text) -> text",
        "Joins the elements.", |c, a| to_string(c, a)).takes_nulls();
    r.add("unnest(array) -> setof any", "A row for each element.",
        |c, a| Ok(elements(&a[0], &c.args[0]).into_iter().map(Datum::borrowed).collect()))
        .refine(|args, _| Some(args[0].innermost().clone()))
        .kernel(|c, a| (c.args[0] == c.result).then(|| a[0].array.clone()));
    r.add("generate_subscripts(array, dimension int) -> setof int", "A row for each subscript.",
        |c, a| Ok((1..=length_of(c, a).unwrap_or(0)).collect()));
    r.add("generate_series(start T, stop T, step T = 1) -> setof T for int4, int8, numeric",
        "The numbers up to and with `stop`.", |_, a| numbers(a));
    r.add("num_nulls num_nonnulls(variadic any) -> int", "Counts its arguments.", |c, a| {
        Ok(a.iter().filter(|it| it.is_null() == (c.function.name == "num_nulls")).count().into())
    }).takes_nulls();
}
