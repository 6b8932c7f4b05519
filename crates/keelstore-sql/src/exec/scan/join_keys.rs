//! The keys of a join's build side, which a scan on its other side uses to skip rows that cannot match.
//!
//! The join fills the slot before it starts that side. An empty slot lets every row pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{Array, ArrayRef, AsArray, downcast_integer_array};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Date32Type, Int64Type, TimestampMicrosecondType};
use datafusion::common::Result;
use keelstore_core::{ColumnType, Part, Value};
use parking_lot::Mutex;

/// The most keys that are kept as they are, for a search in an index.
const LISTED_MAX: usize = 1 << 16;
/// The size of a filter in bits: at most, and for each key if it is hashed.
const BITS_MAX: u64 = 1 << 26;
const BITS_PER_KEY: u64 = 16;
/// A filter with one bit for each value of a range may be this much larger than a hashed one.
const EXACT_FACTOR: u64 = 1 << 12;
/// A filter is given up once it has tested this many rows, and has let three quarters of them pass.
const TRIAL_ROWS: usize = 1 << 16;

pub(crate) type JoinKeysSlot = Arc<Mutex<Option<Arc<JoinKeys>>>>;

pub(crate) struct JoinKeys {
    pub(super) listed: Option<ArrayRef>,
    filter: Option<IntegerFilter>,
    tested: AtomicUsize,
    passed: AtomicUsize,
}

/// A set of integers, which may also seem to have some others.
struct IntegerFilter {
    least: i64,
    greatest: i64,
    /// `None` if each value of the range has its own bit. Otherwise a hash is shifted by this.
    shift: Option<u32>,
    /// It ends with a byte of zeros.
    bits: Vec<u8>,
}

#[inline]
fn hashed(value: i64, shift: u32) -> usize {
    ((value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift) as usize
}

/// Packs one bit for each value.
#[inline]
fn test_each<T: Copy>(values: &[T], passes: impl Fn(T) -> u8) -> BooleanBuffer {
    let byte =
        |eight: &[T]| (0..).zip(eight).fold(0, |byte, (bit, &value)| byte | passes(value) << bit);
    let (whole, rest) = values.as_chunks::<8>();
    let bytes: Vec<u8> = whole.iter().map(|eight| byte(eight)).chain([byte(rest)]).collect();
    BooleanBuffer::new(Buffer::from_vec(bytes), 0, values.len())
}

impl IntegerFilter {
    fn of(keys: &[ArrayRef], count: u64) -> Result<Self> {
        let keys =
            keys.iter().map(|it| cast(it, &DataType::Int64)).collect::<Result<Vec<_>, _>>()?;
        let keys = || keys.iter().map(|it| it.as_primitive::<Int64Type>());
        let least = keys().filter_map(arrow::compute::min).min().unwrap_or(0);
        let greatest = keys().filter_map(arrow::compute::max).max().unwrap_or(0);
        let (span, hashed_bits) =
            (greatest.abs_diff(least), (count * BITS_PER_KEY).clamp(1 << 12, BITS_MAX));
        let is_exact = span < (hashed_bits * EXACT_FACTOR).min(BITS_MAX);
        let shift = (!is_exact).then(|| 64 - hashed_bits.ilog2());
        let mut bits = vec![0; (if is_exact { span } else { hashed_bits } / 8 + 2) as usize];
        for key in keys().flatten().flatten() {
            let bit = shift.map_or(key.abs_diff(least) as usize, |shift| hashed(key, shift));
            bits[bit / 8] |= 1 << (bit % 8);
        }
        Ok(Self { least, greatest, shift, bits })
    }

    fn test<T: Copy>(&self, values: &[T], widen: impl Fn(T) -> i64) -> BooleanBuffer {
        let (bits, last) = (&self.bits[..], self.bits.len() - 1);
        let has = |bit: usize| bits[(bit / 8).min(last)] >> (bit % 8) & 1;
        match self.shift {
            None => test_each(values, |value| has(widen(value).wrapping_sub(self.least) as usize)),
            Some(shift) => test_each(values, |value| has(hashed(widen(value), shift))),
        }
    }
}

impl JoinKeys {
    /// `keys` are those of each batch of the build side.
    pub fn of(keys: &[ArrayRef], ty: &DataType) -> Result<Self> {
        let count: usize = keys.iter().map(|it| it.len()).sum();
        let is_integer =
            ty.is_integer() || matches!(ty, DataType::Date32 | DataType::Timestamp(..));
        let arrays: Vec<_> = keys.iter().map(AsRef::as_ref).collect();
        Ok(Self {
            listed: (1..=LISTED_MAX).contains(&count).then(|| concat(&arrays)).transpose()?,
            filter: is_integer.then(|| IntegerFilter::of(keys, count as u64)).transpose()?,
            tested: AtomicUsize::new(0),
            passed: AtomicUsize::new(0),
        })
    }

    pub(super) fn may_be_in(&self, part: &Part, column: usize, ty: &ColumnType) -> bool {
        self.filter.as_ref().is_none_or(|filter| match part.chunk.zone(column, ty).bounds {
            [Value::Integer(low), Value::Integer(high)] => {
                low <= filter.greatest && filter.least <= high
            }
            _ => true,
        })
    }

    /// Returns the rows of a column, in any encoding, that may match. `None` means all.
    #[allow(clippy::unnecessary_cast, reason = "the macro repeats the cast for every integer type")]
    pub(super) fn passing(&self, cells: &dyn Array, ty: &DataType) -> Option<BooleanBuffer> {
        let (filter, tested) = (self.filter.as_ref()?, self.tested.load(Ordering::Relaxed));
        if tested > TRIAL_ROWS && self.passed.load(Ordering::Relaxed) > tested / 4 * 3 {
            return None;
        }
        let passed = downcast_integer_array! {
            cells => ty.is_integer().then(|| filter.test(cells.values(), |value| value as i64))?,
            own if own != ty => return None,
            DataType::Date32 => filter.test(cells.as_primitive::<Date32Type>().values(), i64::from),
            _ => filter.test(cells.as_primitive_opt::<TimestampMicrosecondType>()?.values(), |value| value),
        };
        self.tested.fetch_add(passed.len(), Ordering::Relaxed);
        self.passed.fetch_add(passed.count_set_bits(), Ordering::Relaxed);
        Some(passed)
    }
}
