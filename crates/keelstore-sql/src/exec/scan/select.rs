//! Copies the selected rows of a chunk for a scan.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, PrimitiveArray, UInt16Array, downcast_primitive_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::take;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Int32Type, Int64Type, UInt8Type, UInt16Type, UInt32Type,
};
use datafusion::common::Result;
use keelstore_core::{DictionaryText, is_encoding_of, plain};

pub(super) enum Selection {
    /// All rows. The value is the row count.
    All(usize),
    /// The indexes of the selected rows. A chunk is small enough for 16-bit indexes.
    Some(UInt16Array),
}

/// For each byte value, the indexes of its set bits.
static SET_BITS: [[u16; 8]; 256] = {
    let (mut table, mut cell) = ([[0; 8]; 256], 0_usize);
    while cell < 256 * 8 {
        let (byte, bit) = (cell / 8, cell % 8);
        if byte >> bit & 1 == 1 {
            table[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] = bit as u16;
        }
        cell += 1;
    }
    table
};

/// Returns the indexes of the set bits. It works a byte at a time and does not branch on single
/// bits, because dead rows occur at random.
fn set_bits(bits: &BooleanBuffer, count: usize) -> Vec<u16> {
    let (mut rows, mut len) = (vec![0; count + 8], 0);
    for (start, word) in (0..).step_by(64).zip(bits.bit_chunks().iter_padded()) {
        if word == 0 {
            continue;
        }
        // Count the set bits in each byte. Baseline x86-64 has no instruction for that.
        let pairs = word - (word >> 1 & 0x5555_5555_5555_5555);
        let nibbles = (pairs & 0x3333_3333_3333_3333) + (pairs >> 2 & 0x3333_3333_3333_3333);
        let counts = (nibbles + (nibbles >> 4)) & 0x0f0f_0f0f_0f0f_0f0f;
        for nth in 0..8 {
            let (byte, first) = (word.to_le_bytes()[nth], start + 8 * nth as u16);
            rows[len..len + 8].copy_from_slice(&SET_BITS[usize::from(byte)].map(|bit| first + bit));
            len += usize::from(counts.to_le_bytes()[nth]);
        }
    }
    rows.truncate(count);
    rows
}

impl Selection {
    pub fn new(wanted: &BooleanBuffer) -> Self {
        match wanted.count_set_bits() {
            count if count == wanted.len() => Self::All(count),
            count => Self::Some(set_bits(wanted, count).into()),
        }
    }

    /// Returns the subset of the selection for which `kept` is set. `kept` has one bit for each
    /// selected row.
    pub fn narrow(&self, kept: &BooleanBuffer) -> Self {
        match self {
            Self::All(_) => Self::new(kept),
            Self::Some(rows) => Self::Some(Self::new(kept).of_fixed(rows)),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::All(len) => *len,
            Self::Some(rows) => rows.len(),
        }
    }

    /// Returns the selected rows of a fixed-width array. It copies nothing if every row is
    /// selected.
    pub fn of_fixed<T: ArrowPrimitiveType>(&self, array: &PrimitiveArray<T>) -> PrimitiveArray<T> {
        match self {
            Self::All(_) => array.clone(),
            Self::Some(_) => {
                self.map(array, |value| value).with_data_type(array.data_type().clone())
            }
        }
    }

    fn map<T: ArrowPrimitiveType, U: ArrowPrimitiveType>(
        &self,
        array: &PrimitiveArray<T>,
        convert: impl Fn(T::Native) -> U::Native,
    ) -> PrimitiveArray<U> {
        let Self::Some(rows) = self else { return array.unary(convert) };
        let (rows, values) = (&rows.values()[..], &array.values()[..]);
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0).map(|nulls| {
            NullBuffer::new(BooleanBuffer::collect_bool(rows.len(), |nth| {
                nulls.is_valid(rows[nth].into())
            }))
        });
        PrimitiveArray::new(
            rows.iter().map(|&row| convert(values[usize::from(row)])).collect(),
            nulls,
        )
    }

    /// Returns the selected rows of a column in any encoding, decoded to its plain type `ty`.
    pub fn of(&self, array: &ArrayRef, ty: &DataType) -> Result<ArrayRef> {
        use DataType::{Int32, UInt8, UInt16, UInt32};
        if let Some(DictionaryText { codes, values }) = DictionaryText::of(array) {
            return Ok(Arc::new(DictionaryText { codes: &self.of_fixed(codes), values }.plain()));
        }
        if !is_encoding_of(array, ty) {
            // The column was widened after this chunk was made.
            let narrow = match self {
                Self::All(_) => array.clone(),
                Self::Some(rows) => take(array, rows, None)?,
            };
            return Ok(plain(&narrow, ty));
        }
        macro_rules! widen {
            ($narrow:ty, $wide:ty) => {
                Arc::new(self.map::<$narrow, $wide>(array.as_primitive(), Into::into))
            };
        }
        Ok(match (array.data_type(), ty, self) {
            (UInt8, Int32, _) => widen!(UInt8Type, Int32Type),
            (UInt16, Int32, _) => widen!(UInt16Type, Int32Type),
            (UInt8, ..) => widen!(UInt8Type, Int64Type),
            (UInt16, ..) => widen!(UInt16Type, Int64Type),
            (UInt32, ..) => widen!(UInt32Type, Int64Type),
            (.., Self::All(_)) => array.clone(),
            (.., Self::Some(rows)) => {
                let array = array.as_ref();
                downcast_primitive_array! {
                    array => Arc::new(self.of_fixed(array)),
                    _ => take(array, rows, None)?,
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_bits_are_those_that_arrow_finds() {
        let bits = BooleanBuffer::collect_bool(1 << 15, |at| (at / 8 % 257) >> (at % 8) & 1 == 1);
        for (offset, len) in [(0, 1 << 15), (3, 5000), (64, 1), (8, 64), (0, 0)] {
            let bits = bits.slice(offset, len);
            let found = set_bits(&bits, bits.count_set_bits());
            assert!(found.into_iter().map(usize::from).eq(bits.set_indices()));
        }
    }
}
