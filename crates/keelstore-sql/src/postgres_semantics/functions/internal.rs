//! Functions that only the binder calls. Their names start with `$`, so no statement can refer to
//! them. The binder supplies the type of each result.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, ListArray, StructArray};
use arrow::compute::cast;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{Float64Type, Int64Type};
use keelstore_core::{Result, SqlState};

use super::{Call, Operand, Registry};
use crate::postgres_semantics::types::{
    Datum, Rounding, Type, compare, float_key, float_of_key, sort_key,
};

/// The `$key` kernel for NUMERIC. A NUMERIC is encoded as its sort key followed by two bytes of
/// scale, so the key is a prefix.
fn numeric_keys(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let values = (call.args[0] == Type::Numeric).then(|| operands[0].array.as_binary::<i64>())?;
    let keys = values.iter().map(|value| value.map(|bytes| &bytes[..bytes.len() - 2]));
    Some(Arc::new(keys.collect::<BinaryViewArray>()))
}

fn key(call: &Call, value: &Datum) -> Result<Datum<'static>> {
    let mut key = Vec::new();
    match value {
        Datum::Numeric(number) => number.write_key(&mut key),
        _ => sort_key(value, &call.args[0], &mut key)?,
    }
    Ok(key.into())
}

/// Builds one sort key from several ORDER BY terms. Each term has three arguments: the value,
/// whether it is descending, and whether NULLs come first.
fn order_key(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let mut key = Vec::new();
    for (term, types) in args.chunks(3).zip(call.args.chunks(3)) {
        key.push(u8::from(term[0].is_null() != term[2].bool()));
        let start = key.len();
        sort_key(&term[0], &types[0], &mut key)?;
        if term[1].bool() {
            key[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }
    Ok(key.into())
}

/// Sorts `rows` by their first field, a sort key, and returns the given `field` of each. With
/// `is_distinct`, it keeps one row for each key.
fn arranged<'a>(rows: &'a [Datum], field: usize, is_distinct: bool) -> Datum<'a> {
    let mut rows: Vec<_> = rows.iter().map(Datum::list).collect();
    rows.sort_by_key(|row| row[0].bytes());
    if is_distinct {
        rows.dedup_by_key(|row| row[0].bytes().to_vec());
    }
    rows.iter().map(|row| row[field].borrowed()).collect()
}

fn rows(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let fields: Vec<_> =
        call.result.fields().iter().map(|(name, ty)| ty.nested_field(name)).collect();
    // Leave any type conversion to the builder. A join can repeat one long text in every row, and
    // only the builder limits the size of the copy.
    let columns = operands.iter().zip(&fields).map(|(operand, field)| {
        (operand.array.data_type() == field.data_type()).then(|| operand.array.clone())
    });
    let columns = columns.collect::<Option<_>>()?;
    Some(Arc::new(StructArray::try_new(fields.into(), columns, None).ok()?))
}

fn field(call: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let rows = operands[0].array.as_struct();
    let column = rows.column(operands[1].constant()?.int() as usize);
    let column = cast(column, &call.result.arrow()).ok()?;
    arrow::compute::nullif(&column, &arrow::compute::is_null(rows).ok()?).ok()
}

/// Implements `greatest` and `least`, which skip NULLs.
fn extreme<'a>(call: &Call, args: &'a [Datum]) -> Result<Datum<'a>> {
    let mut best = &Datum::Null;
    for value in args.iter().filter(|value| !value.is_null()) {
        let order = compare(value, best, &call.result)?;
        if best.is_null()
            || if call.function.name == "$least" { order.is_lt() } else { order.is_gt() }
        {
            best = value;
        }
    }
    Ok(best.borrowed())
}

/// The `$coalesce` kernel: returns the first non-NULL argument of each row. All arguments have
/// already been evaluated.
fn first_given(_: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let (first, rest) = operands.split_first().filter(|(first, _)| !first.is_constant)?;
    rest.iter().try_fold(first.array.clone(), |known, next| match known.null_count() {
        0 => Some(known),
        _ => zip(&arrow::compute::is_not_null(&known).ok()?, &known, next).ok(),
    })
}

fn all_ordered(_: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let values = cast(&operands[0].array, &Type::Double.arrow()).ok()?;
    Some(Arc::new(values.as_primitive::<Float64Type>().unary::<_, Int64Type>(float_key)))
}

/// The `$ordinals` kernel. It reads only the arrays' lengths, so it works for any element type.
fn ordinals(_: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let length = |row: usize| {
        let lengths = operands.iter().map(|operand| {
            (operand.array.as_list::<i32>(), if operand.is_constant { 0 } else { row })
        });
        lengths
            .filter(|(lists, row)| lists.is_valid(*row))
            .map(|(lists, row)| lists.value_length(row))
            .max()
            .unwrap_or(0)
    };
    let rows = operands.iter().map(|operand| operand.array.len()).max()?;
    Some(Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(
        (0..rows).map(|row| Some((1..=length(row).into()).map(Some))),
    )))
}

fn only_row<'a>(value: &'a Datum, rows: &Datum) -> Result<Datum<'a>> {
    match rows {
        Datum::Int(2..) => Err(SqlState::CardinalityViolation
            .error("a subquery that is used as a value has given more than one row")),
        _ => Ok(value.borrowed()),
    }
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("$key(any) -> bytea", "", |c, a| key(c, &a[0])).kernel(numeric_keys).total();
    r.add("$order_key(variadic any) -> bytea", "", |c, a| order_key(c, a)).takes_nulls().total();
    r.add("$arranged(array, int, bool) -> any", "", |_, a| Ok(arranged(a[0].list(), a[1].int() as usize, a[2].bool())));
    r.add("$row(variadic any) -> any", "", |_, a| Ok(a.iter().map(Datum::borrowed).collect()))
        .takes_nulls().kernel(rows).total();
    r.add("$field(any, int) -> any", "", |_, a| Ok(a[0].list()[a[1].int() as usize].borrowed())).kernel(field).total();
    r.add("$greatest $least(variadic any) -> any", "", extreme).takes_nulls().total();
    r.add("$only_row(any, int8) -> any", "", |_, a| only_row(&a[0], &a[1])).takes_nulls();
    r.add("$rescale(numeric, int) -> numeric", "", |_, a| Ok(a[0].numeric().round(a[1].int(), Rounding::Down).into()));
    // `$ordinals` numbers the rows of sets that are expanded side by side.
    r.add("$ordinals(variadic array) -> int8[]", "", |_, a| {
        Ok((1..=a.iter().filter_map(Datum::given).map(|it| it.list().len()).max().unwrap_or(0)).collect())
    }).takes_nulls().kernel(ordinals).total();
    r.add("$coalesce(variadic any) -> any", "", |_, a| Ok(a.iter().find_map(Datum::given).map(Datum::borrowed).into()))
        .takes_nulls().kernel(first_given).total();
    // Unlike `$array`, `$list` may contain arrays of different lengths.
    r.add("$list(variadic any) -> any", "", |_, a| Ok(a.iter().map(Datum::borrowed).collect())).takes_nulls().total();
    r.add("$ordered(float8) -> int8", "", |_, a| Ok(float_key(a[0].float()).into())).kernel(all_ordered).total();
    r.add("$unordered(int8) -> float8", "", |_, a| Ok(float_of_key(a[0].int()).into())).total();
    r.add("$row_count(int8, bool) -> int8", "", |_, a| match (a[0].int(), a[1].bool()) {
        (..0, true) => Err(SqlState::InvalidRowCountInOffset.error("OFFSET must not be negative")),
        (..0, false) => Err(SqlState::InvalidRowCountInLimit.error("LIMIT must not be negative")),
        (count, _) => Ok(count.into()),
    });
}
