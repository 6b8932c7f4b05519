//! Gathers values of a fixed width, also from integers of several widths.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, DataType, Int32Type, Int64Type, UInt8Type, UInt16Type,
    UInt32Type,
};

use super::{Pick, nulls};

fn has_values(array: &dyn Array) -> bool {
    array.null_count() < array.len()
}

/// Every source must be of type `T`, or all NULL.
pub(super) fn gather<T: ArrowPrimitiveType>(
    ty: &DataType,
    sources: &[&dyn Array],
    picks: &[Pick],
) -> ArrayRef {
    // For each source: its values and a row mask. For an all-NULL source, the mask maps every row
    // to a single zero.
    let zero = (&[T::Native::default()][..], 0);
    let values = sources.iter().map(|array| match has_values(*array) {
        true => (&array.as_primitive::<T>().values()[..], usize::MAX),
        false => zero,
    });
    let values: Vec<_> = values.chain([zero]).collect();
    // The loads are independent of each other, so their cache misses overlap.
    let value = |pick: &Pick| {
        let (values, mask) = pick.of(&values);
        values[pick.row() & mask]
    };
    let array = PrimitiveArray::<T>::new(picks.iter().map(value).collect(), nulls(sources, picks));
    Arc::new(array.with_data_type(ty.clone()))
}

/// Gathers integers into the widest type among the sources, or into `ty` if no source has a value.
pub(super) fn integers(ty: &DataType, sources: &[&dyn Array], picks: &[Pick]) -> ArrayRef {
    let forms = sources.iter().filter(|array| has_values(**array)).map(|array| array.data_type());
    match forms.max_by_key(|form| form.primitive_width()).unwrap_or(ty) {
        DataType::UInt8 => widen::<UInt8Type>(sources, picks),
        DataType::UInt16 => widen::<UInt16Type>(sources, picks),
        DataType::UInt32 => widen::<UInt32Type>(sources, picks),
        DataType::Int32 => widen::<Int32Type>(sources, picks),
        _ => widen::<Int64Type>(sources, picks),
    }
}

#[derive(Clone, Copy)]
enum Source<'a, T> {
    Nulls,
    Bytes(&'a [u8]),
    Halves(&'a [u16]),
    Words(&'a [u32]),
    Widest(&'a [T]),
}

fn widen<T: ArrowPrimitiveType>(sources: &[&dyn Array], picks: &[Pick]) -> ArrayRef {
    if sources.iter().all(|array| *array.data_type() == T::DATA_TYPE || !has_values(*array)) {
        return gather::<T>(&T::DATA_TYPE, sources, picks);
    }
    let typed = sources.iter().map(|array| match array.data_type() {
        _ if !has_values(*array) => Source::Nulls,
        DataType::UInt8 => Source::Bytes(array.as_primitive::<UInt8Type>().values()),
        DataType::UInt16 => Source::Halves(array.as_primitive::<UInt16Type>().values()),
        DataType::UInt32 => Source::Words(array.as_primitive::<UInt32Type>().values()),
        _ => Source::Widest(&array.as_primitive::<T>().values()[..]),
    });
    let typed: Vec<_> = typed.chain([Source::Nulls]).collect();
    let value = |pick: &Pick| match *pick.of(&typed) {
        Source::Nulls => T::Native::default(),
        Source::Bytes(values) => T::Native::usize_as(values[pick.row()].into()),
        Source::Halves(values) => T::Native::usize_as(values[pick.row()].into()),
        Source::Words(values) => T::Native::usize_as(values[pick.row()] as usize),
        Source::Widest(values) => values[pick.row()],
    };
    Arc::new(PrimitiveArray::<T>::new(picks.iter().map(value).collect(), nulls(sources, picks)))
}
