//! Keys: their encoding, their hash, and the shard that owns each hash.
//!
//! The encoding and the hash are part of the storage format. Each column is the byte 0 for NULL; or
//! the byte 1, then the value in little-endian order: 8 bytes for a boolean, integer, date or
//! timestamp; 16 for a decimal; a 4-byte length and the bytes for text, BYTEA and UUID.

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, FixedSizeBinaryArray};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Int16Type, Int32Type, Int64Type, TimestampMicrosecondType,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::DictionaryText;

/// The key columns of some rows, typed once so that comparing two rows needs no downcast.
#[derive(Clone, Debug)]
pub struct Keys {
    columns: Vec<KeyColumn>,
    /// The null bitmap of each column. The list is empty if no column has a NULL.
    nulls: Vec<Option<NullBuffer>>,
    len: usize,
}

#[derive(Clone, Debug)]
enum KeyColumn {
    Boolean(BooleanBuffer),
    Int16(ScalarBuffer<i16>),
    Int32(ScalarBuffer<i32>),
    Int64(ScalarBuffer<i64>),
    Decimal(ScalarBuffer<i128>),
    Bytes(Texts),
    Uuid(FixedSizeBinaryArray),
}

/// A key column of bytes or text. Text may be dictionary-encoded.
#[derive(Clone, Debug)]
struct Texts {
    values: BinaryViewArray,
    codes: Option<ScalarBuffer<u8>>,
}

impl Texts {
    fn new(array: &dyn Array) -> Self {
        let (values, codes): (&dyn Array, _) = match DictionaryText::of(array) {
            Some(DictionaryText { codes, values }) => (values, Some(codes.values().clone())),
            None => (array, None),
        };
        let text = values.as_string_view_opt().map(|text| text.clone().to_binary_view());
        Self { values: text.unwrap_or_else(|| values.as_binary_view().clone()), codes }
    }

    #[inline]
    fn value(&self, row: usize) -> &[u8] {
        self.values.value(self.codes.as_ref().map_or(row, |codes| codes[row].into()))
    }
}

impl KeyColumn {
    fn new(array: &dyn Array) -> Self {
        match array.data_type() {
            DataType::Boolean => Self::Boolean(array.as_boolean().values().clone()),
            DataType::Int16 => Self::Int16(array.as_primitive::<Int16Type>().values().clone()),
            DataType::Int32 => Self::Int32(array.as_primitive::<Int32Type>().values().clone()),
            DataType::Date32 => Self::Int32(array.as_primitive::<Date32Type>().values().clone()),
            DataType::Int64 => Self::Int64(array.as_primitive::<Int64Type>().values().clone()),
            DataType::Timestamp(..) => {
                Self::Int64(array.as_primitive::<TimestampMicrosecondType>().values().clone())
            }
            DataType::Decimal128(..) => {
                Self::Decimal(array.as_primitive::<Decimal128Type>().values().clone())
            }
            DataType::Utf8View | DataType::BinaryView | DataType::Dictionary(..) => {
                Self::Bytes(Texts::new(array))
            }
            DataType::FixedSizeBinary(_) => Self::Uuid(array.as_fixed_size_binary().clone()),
            other => unreachable!("{other} is not a key type"),
        }
    }

    fn integer(&self, row: usize) -> i64 {
        match self {
            Self::Int16(values) => values[row].into(),
            Self::Int32(values) => values[row].into(),
            Self::Int64(values) => values[row],
            _ => unreachable!("keys of different tables"),
        }
    }

    fn encode(&self, row: usize, out: &mut Vec<u8>) {
        fn prefixed(bytes: &[u8], out: &mut Vec<u8>) {
            out.extend((bytes.len() as u32).to_le_bytes());
            out.extend_from_slice(bytes);
        }
        out.push(1);
        match self {
            Self::Boolean(values) => out.extend(i64::from(values.value(row)).to_le_bytes()),
            Self::Int16(values) => out.extend(i64::from(values[row]).to_le_bytes()),
            Self::Int32(values) => out.extend(i64::from(values[row]).to_le_bytes()),
            Self::Int64(values) => out.extend(values[row].to_le_bytes()),
            Self::Decimal(values) => out.extend(values[row].to_le_bytes()),
            Self::Bytes(values) => prefixed(values.value(row), out),
            Self::Uuid(values) => prefixed(values.value(row), out),
        }
    }
}

impl Keys {
    /// Takes the key's columns in the key's order.
    pub fn new<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> Self {
        let arrays: Vec<_> = columns.into_iter().collect();
        let mut nulls = Vec::new();
        if arrays.iter().any(|array| array.null_count() > 0) {
            nulls.extend(arrays.iter().map(|array| array.nulls().cloned()));
        }
        let columns = arrays.iter().map(|array| KeyColumn::new(array)).collect();
        Self { columns, nulls, len: arrays.first().map_or(0, |array| array.len()) }
    }

    fn is_null(&self, column: usize, row: usize) -> bool {
        matches!(self.nulls.get(column), Some(Some(nulls)) if nulls.is_null(row))
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Returns the first column of a row's key, if it is an integer, a date or a timestamp.
    #[inline]
    pub(crate) fn leading_integer(&self, row: usize) -> Option<i64> {
        use KeyColumn::{Int16, Int32, Int64};
        let first = &self.columns[0];
        (matches!(first, Int16(_) | Int32(_) | Int64(_)) && !self.is_null(0, row))
            .then(|| first.integer(row))
    }

    pub(crate) fn has_columns(&self) -> bool {
        !self.columns.is_empty()
    }

    pub fn hashes(&self) -> Vec<u64> {
        self.hashes_of(0..self.len)
    }

    pub(crate) fn hashes_of(&self, rows: impl Iterator<Item = usize>) -> Vec<u64> {
        if let ([KeyColumn::Int64(values)], []) = (&self.columns[..], &self.nulls[..]) {
            // This hashes the same bytes as the general path below, but the fixed length lets the
            // hash be inlined.
            let hash = |row: usize| {
                let mut encoded = [1; 9];
                encoded[1..].copy_from_slice(&values[row].to_le_bytes());
                xxh3_64(&encoded)
            };
            return rows.map(hash).collect();
        }
        let mut encoded = Vec::new();
        let hash = |row| {
            encoded.clear();
            for (nth, column) in self.columns.iter().enumerate() {
                match self.is_null(nth, row) {
                    true => encoded.push(0),
                    false => column.encode(row, &mut encoded),
                }
            }
            xxh3_64(&encoded)
        };
        rows.map(hash).collect()
    }

    /// Reads part of a row's key, to prefetch it into the CPU cache before it is compared.
    #[inline]
    pub(crate) fn touch(&self, row: usize) -> u64 {
        match &self.columns[0] {
            KeyColumn::Int64(values) => values[row] as u64,
            KeyColumn::Int32(values) => values[row] as u64,
            KeyColumn::Uuid(values) => values.value(row)[0].into(),
            KeyColumn::Bytes(Texts { values, codes: None }) => values.views()[row] as u64,
            _ => 0,
        }
    }

    #[inline]
    pub(crate) fn equal(&self, row: usize, other: &Self, other_row: usize) -> bool {
        match (&self.columns[..], &other.columns[..]) {
            ([KeyColumn::Int64(a)], [KeyColumn::Int64(b)])
                if self.nulls.len() + other.nulls.len() == 0 =>
            {
                a[row] == b[other_row]
            }
            _ => self.equal_by_column(row, other, other_row),
        }
    }

    fn equal_by_column(&self, row: usize, other: &Self, other_row: usize) -> bool {
        use KeyColumn as C;
        self.columns.iter().zip(&other.columns).enumerate().all(|(nth, pair)| match pair {
            _ if self.is_null(nth, row) => other.is_null(nth, other_row),
            _ if other.is_null(nth, other_row) => false,
            (C::Int64(a), C::Int64(b)) => a[row] == b[other_row],
            (C::Int32(a), C::Int32(b)) => a[row] == b[other_row],
            (C::Int16(a), C::Int16(b)) => a[row] == b[other_row],
            (C::Decimal(a), C::Decimal(b)) => a[row] == b[other_row],
            (C::Boolean(a), C::Boolean(b)) => a.value(row) == b.value(other_row),
            (C::Bytes(a), C::Bytes(b)) => a.value(row) == b.value(other_row),
            (C::Uuid(a), C::Uuid(b)) => a.value(row) == b.value(other_row),
            // One side is from before the column was widened.
            (a, b) => a.integer(row) == b.integer(other_row),
        })
    }
}

/// The key hashes that one shard owns, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HashRange {
    pub first: u64,
    pub last: u64,
}

impl HashRange {
    pub fn contains(self, hash: u64) -> bool {
        (self.first..=self.last).contains(&hash)
    }

    pub fn covers(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    /// Divides the hashes evenly into `count` ranges, and returns one of them.
    pub fn nth(index: u32, count: u32) -> Self {
        let start = |index: u32| (u128::from(index) << 64).div_ceil(count.into());
        Self { first: start(index) as u64, last: (start(index + 1) - 1) as u64 }
    }

    /// The index of the range, among `count`, that has a hash.
    pub fn index_of(hash: u64, count: u32) -> usize {
        ((u128::from(hash) * u128::from(count)) >> 64) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ColumnBuilder, ColumnType, Value};

    fn hash(key: &[(ColumnType, Value<'static>)]) -> u64 {
        let columns: Vec<_> =
            key.iter().map(|(ty, value)| ColumnBuilder::collect(ty, [value.clone()])).collect();
        Keys::new(&columns).hashes()[0]
    }

    #[test]
    fn the_encoding_is_the_stored_format() {
        use ColumnType::*;
        let minus_two = xxh3_64(b"\x01\xfe\xff\xff\xff\xff\xff\xff\xff");
        for ty in [SmallInt, Int, BigInt, Date, Timestamp, TimestampTz] {
            assert_eq!(hash(&[(ty, Value::Integer(-2))]), minus_two);
        }
        let composite = [
            (Text, Value::Text("ab".into())),
            (Boolean, Value::Boolean(true)),
            (Decimal { precision: 5, scale: 2 }, Value::Decimal(258)),
            (Uuid, Value::Bytes(b"0123456789abcdef".into())),
        ];
        let encoded = b"\x01\x02\0\0\0ab\x01\x01\0\0\0\0\0\0\0\
            \x01\x02\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x10\0\0\x000123456789abcdef";
        assert_eq!(hash(&composite), xxh3_64(encoded));
        assert_eq!(hash(&[(BigInt, Value::Null)]), xxh3_64(b"\0"));
        assert_eq!(xxh3_64(b""), 0x2d06_8005_38d3_94c2, "XXH3-64 with seed 0");
    }

    #[test]
    fn ranges_cover_every_hash_once() {
        for shards in [1, 3, 4, 7, 256] {
            let mut next = 0;
            for shard in 0..shards {
                let range = HashRange::nth(shard, shards);
                assert_eq!(range.first, next);
                assert_eq!(HashRange::index_of(range.first, shards), shard as usize);
                assert_eq!(HashRange::index_of(range.last, shards), shard as usize);
                next = range.last.wrapping_add(1);
            }
            assert_eq!(next, 0);
        }
    }
}
