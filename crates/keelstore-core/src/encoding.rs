//! The encodings that a column can have in a chunk or in a shard batch.
//!
//! - **Plain**: the Arrow type of its [`ColumnType`](crate::ColumnType). Key and version columns
//!   are always plain unless they are text.
//! - **Dictionary-encoded** text: see [`DictionaryText`].
//! - **Bit-width reduced** integers: an INT or BIGINT column with no negative value, in a smaller
//!   unsigned type. No plain column is unsigned, so the Arrow type identifies the encoding.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};

use arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, DataType, Int32Type, Int64Type, UInt8Type, UInt16Type,
    UInt32Type,
};

use crate::DictionaryText;
use crate::widen::widen;

/// Whether `array` is a valid encoding of a column whose plain type is `ty`.
pub fn is_encoding_of(array: &dyn Array, ty: &DataType) -> bool {
    use DataType::{Int32, Int64, UInt8, UInt16, UInt32, Utf8View};
    match (array.data_type(), ty) {
        (UInt8 | UInt16, Int32 | Int64) | (UInt32, Int64) => true,
        (own, _) => own == ty || *ty == Utf8View && DictionaryText::of(array).is_some(),
    }
}

/// Decodes a column in any encoding, or from before a widening, to its plain type `ty`.
pub fn plain(array: &ArrayRef, ty: &DataType) -> ArrayRef {
    match DictionaryText::of(array) {
        Some(encoded) => Arc::new(encoded.plain()),
        None if array.data_type() == ty => array.clone(),
        None => widen(array, ty),
    }
}

/// Converts integers to the smallest type that fits them. Other arrays are returned unchanged.
pub(crate) fn reduce_bit_width(array: ArrayRef) -> ArrayRef {
    let reduced = match array.data_type() {
        DataType::UInt16 => narrow::<UInt16Type>(&array),
        DataType::UInt32 => narrow::<UInt32Type>(&array),
        DataType::Int32 => narrow::<Int32Type>(&array),
        DataType::Int64 => narrow::<Int64Type>(&array),
        _ => None,
    };
    reduced.unwrap_or(array)
}

fn narrow<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &dyn Array) -> Option<ArrayRef> {
    fn to<T: ArrowPrimitiveType, N: ArrowPrimitiveType>(array: &PrimitiveArray<T>) -> ArrayRef {
        Arc::new(array.unary::<_, N>(|value| N::Native::usize_as(value.as_usize())))
    }
    let (array, mut bits) = (array.as_primitive::<T>(), 0);
    for block in array.values().chunks(1024) {
        bits |= block.iter().fold(0, |all, &value| all | value.into() as u64);
        if bits >> (4 * size_of::<T::Native>()) > 0 {
            return None;
        }
    }
    Some(match bits {
        ..=0xff => to::<T, UInt8Type>(array),
        0x100..=0xffff => to::<T, UInt16Type>(array),
        _ => to::<T, UInt32Type>(array),
    })
}
