//! The digest: a sum of one hash per row, hidden state included.
//!
//! A sum does not depend on the order or location of rows. So a flush does not change the digest,
//! and a checkpoint can subtract the rows that died instead of reading all live rows. The digest is
//! part of the storage format: `docs/format.md` defines it.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};

use arrow::array::{Array, ArrayData, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{ArrowNativeType, DataType};
use futures::TryStreamExt;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Chunk, DictionaryText, Part, Result, Schema, plain};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(pub u64);

/// SplitMix64's finaliser.
#[inline]
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

impl Digest {
    /// Computes the digest of the parts' live rows.
    pub async fn of_parts(schema: &Schema, parts: Vec<Part>) -> Result<Self> {
        let (mut loads, mut digest) = (Part::load_each(parts), Self::default());
        while let Some((part, chunk)) = loads.try_next().await? {
            digest = digest + Self::of(schema, &chunk, &part.live);
        }
        Ok(digest)
    }
    /// Computes the digest of the chunk's rows whose bits are set in `rows`.
    pub fn of(schema: &Schema, chunk: &Chunk, rows: &BooleanBuffer) -> Self {
        let rows: Vec<usize> = rows.set_indices().collect();
        let identity = |&row: &usize| {
            let mut hash = mix(mix(chunk.positions[row]) ^ u64::from(chunk.ordinals[row]));
            if let Some(id) = chunk.ids.as_ref().and_then(|_| chunk.stored_id(row)) {
                hash = mix(hash ^ id.hash());
            }
            let Some(delete) = chunk.delete(row) else { return hash };
            let hash = mix(mix(hash ^ delete.version as u64) ^ delete.committed_at.0 as u64);
            hash ^ u64::from(chunk.is_tombstone(row))
        };
        let mut hashes: Vec<u64> = rows.iter().map(identity).collect();
        let mut add = |array: &dyn Array, label: u64| {
            let salt = mix(label);
            visit_words(array, &rows, &mut |index, word| {
                hashes[index] = hashes[index].wrapping_add(mix(word ^ salt));
            });
        };
        for (index, column) in schema.columns.iter().enumerate() {
            let cells = &chunk.columns[index];
            let widened = chunk.has_narrow_columns.then(|| plain(cells, &column.ty.arrow()));
            add(widened.as_ref().unwrap_or(cells), u64::from(column.id.0) * 2 + 1);
            if let Some(versioned) = schema.cell_versions_of(index) {
                add(chunk.versions.of(versioned), u64::from(column.id.0) * 2 + 2);
            }
        }
        hashes.into_iter().map(|hash| Self(mix(hash))).sum()
    }
}

/// Calls `visit` for each non-NULL cell in `rows`, with its index in `rows` and a 64-bit word that
/// represents its value.
fn visit_words(array: &dyn Array, rows: &[usize], visit: &mut impl FnMut(usize, u64)) {
    macro_rules! each {
        (|$row:ident| $word:expr) => {{
            let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
            for (index, &$row) in rows.iter().enumerate() {
                if nulls.is_none_or(|nulls| nulls.is_valid($row)) {
                    visit(index, $word);
                }
            }
        }};
    }
    macro_rules! bytes {
        ($typed:expr) => {{
            let typed = $typed;
            each!(|row| xxh3_64(typed.value(row).as_ref()))
        }};
    }
    fn native<T: ArrowNativeType>(data: &ArrayData) -> &[T] {
        data.buffer(0)
    }
    match array.data_type() {
        DataType::Boolean => each!(|row| u64::from(array.as_boolean().value(row))),
        DataType::Utf8View => bytes!(array.as_string_view()),
        DataType::Dictionary(..) => {
            let encoded = DictionaryText::of(array).expect("only text is dictionary-encoded");
            let words = encoded.table(|code| xxh3_64(encoded.values.value(code).as_bytes()));
            each!(|row| words[usize::from(encoded.codes.value(row))]);
        }
        DataType::BinaryView => bytes!(array.as_binary_view()),
        DataType::Utf8 => bytes!(array.as_string::<i32>()),
        DataType::Binary => bytes!(array.as_binary::<i32>()),
        DataType::FixedSizeBinary(_) => bytes!(array.as_fixed_size_binary()),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            each!(|row| list_word(&list.value(row)));
        }
        fixed => {
            let data = array.to_data();
            match fixed.primitive_width() {
                Some(1) => {
                    let values = native::<u8>(&data);
                    each!(|row| u64::from(values[row]));
                }
                Some(2) => {
                    let values = native::<u16>(&data);
                    each!(|row| u64::from(values[row]));
                }
                Some(4) => {
                    let values = native::<u32>(&data);
                    each!(|row| u64::from(values[row]));
                }
                Some(8) => {
                    let values = native::<u64>(&data);
                    each!(|row| values[row]);
                }
                _ => {
                    let values = native::<i128>(&data);
                    each!(|row| xxh3_64(&values[row].to_le_bytes()));
                }
            }
        }
    }
}

fn list_word(items: &dyn Array) -> u64 {
    let mut hash = items.len() as u64;
    let mut add = |index: usize, word: u64| hash = mix(mix(hash ^ index as u64) ^ word);
    // Through `dyn`, so that the two functions do not instantiate each other without end.
    let mut add: &mut dyn FnMut(usize, u64) = &mut add;
    visit_words(items, &(0..items.len()).collect::<Vec<_>>(), &mut add);
    hash
}

impl Add for Digest {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl Sub for Digest {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0))
    }
}

impl Sum for Digest {
    fn sum<I: Iterator<Item = Self>>(digests: I) -> Self {
        digests.fold(Self::default(), Add::add)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
