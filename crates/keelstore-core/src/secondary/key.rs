//! An index's keys: bytes that sort as the values do. `docs/format.md` defines them.
//!
//! A key counts as if it went on with zeros. It may be cut short, so unequal values can have equal keys,
//! but a lesser value never has a greater key.

use std::cmp::Ordering;

use crate::Value;

const KEY_BYTES_MAX: usize = 128;

/// The byte before each value. It tells the value's length.
const ONE_BYTE: u8 = 1;
const EIGHT_BYTES: u8 = 2;
const SIXTEEN_BYTES: u8 = 3;
const UNTIL_ZERO: u8 = 4;
const NULL: u8 = 5;

#[inline]
pub(crate) fn append_integer(out: &mut Vec<u8>, value: i64) {
    let mut bytes = [EIGHT_BYTES; 9];
    bytes[1..].copy_from_slice(&(value ^ i64::MIN).to_be_bytes());
    out.extend_from_slice(&bytes);
}

fn append_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(UNTIL_ZERO);
    for &byte in bytes.iter().take(KEY_BYTES_MAX) {
        match byte {
            0 | 1 => out.extend([1, byte + 1]),
            _ => out.push(byte),
        }
    }
}

pub(crate) fn append(out: &mut Vec<u8>, value: &Value) {
    match value {
        // No index has whole arrays.
        Value::Null | Value::List(_) => out.push(NULL),
        Value::Boolean(value) => out.extend([ONE_BYTE, (*value).into()]),
        Value::Integer(value) => append_integer(out, *value),
        Value::Float(value) => {
            // Both zeros are equal, and NaN is the greatest.
            let bits = if value.is_nan() { f64::NAN } else { value + 0.0 }.to_bits() as i64;
            append_integer(out, bits ^ ((bits >> 63) as u64 >> 1) as i64);
        }
        Value::Decimal(digits) => {
            out.push(SIXTEEN_BYTES);
            out.extend((digits ^ i128::MIN).to_be_bytes());
        }
        Value::Text(text) => append(out, &Value::Bytes(text.as_bytes().into())),
        Value::Bytes(bytes) => {
            append_bytes(out, bytes);
            out.push(0);
        }
    }
}

/// Cuts the key that starts at `start` to the longest length.
#[inline]
pub(crate) fn cut(out: &mut Vec<u8>, start: usize) {
    out.truncate(start + KEY_BYTES_MAX);
}

/// Keeps a key's first `count` values, without the zeros at their end. Such keys compare as plain bytes.
pub(crate) fn keep_first_values(key: &mut Vec<u8>, count: usize) {
    let mut end = 0;
    for _ in 0..count {
        end += match key.get(end) {
            None => break,
            Some(&ONE_BYTE) => 2,
            Some(&EIGHT_BYTES) => 9,
            Some(&SIXTEEN_BYTES) => 17,
            Some(&UNTIL_ZERO) => 1 + key[end..].iter().take_while(|&&byte| byte != 0).count(),
            Some(_) => 1,
        };
    }
    key.truncate(end);
    while key.pop_if(|byte| *byte == 0).is_some() {}
}

/// Compares a key with a bound, as far as the bound goes.
#[inline]
pub(crate) fn compare(key: &[u8], bound: &[u8]) -> Ordering {
    // Keys are short, and differ early.
    for (at, byte) in bound.iter().enumerate() {
        let own = key.get(at).unwrap_or(&0);
        if own != byte {
            return own.cmp(byte);
        }
    }
    Ordering::Equal
}

/// The values of an index's first parts.
#[derive(Clone, Debug, Default)]
pub struct IndexKey(Vec<u8>);

/// The keys from those that start with `low` to those that start with `high`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyRange {
    pub low: Vec<u8>,
    pub high: Vec<u8>,
}

impl IndexKey {
    fn with(&self, more: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.len() + 17);
        bytes.extend_from_slice(&self.0);
        more(&mut bytes);
        cut(&mut bytes, 0);
        bytes
    }

    pub fn then(&self, value: &Value) -> Self {
        Self(self.with(|bytes| append(bytes, value)))
    }

    /// All the keys that start with this one.
    pub fn range(self) -> KeyRange {
        KeyRange { low: self.0.clone(), high: self.0 }
    }

    /// Those whose next value is not NULL, and is between the bounds or equal to one.
    pub fn between(&self, low: Option<&Value>, high: Option<&Value>) -> KeyRange {
        let bound = |value: Option<&Value>, open: u8| match value {
            Some(value) => self.then(value).0,
            None => self.with(|bytes| bytes.push(open)),
        };
        KeyRange { low: bound(low, ONE_BYTE), high: bound(high, UNTIL_ZERO) }
    }

    /// Those whose next value is a text that starts with `start`.
    pub fn starting_with(&self, start: &str) -> KeyRange {
        Self(self.with(|bytes| append_bytes(bytes, start.as_bytes()))).range()
    }
}

impl KeyRange {
    pub const ALL: Self = Self { low: Vec::new(), high: Vec::new() };

    #[inline]
    pub(crate) fn is_above(&self, key: &[u8]) -> bool {
        compare(key, &self.low).is_lt()
    }

    #[inline]
    pub(crate) fn is_below(&self, key: &[u8]) -> bool {
        compare(key, &self.high).is_gt()
    }
}
