//! A page of an index: keys in order, each with the number of its row. `docs/format.md` defines its bytes.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, UInt8Array};
use arrow::datatypes::UInt8Type;

use super::key::{KeyRange, compare};

const ROW_BYTES: usize = 3;

/// What a segment's summary knows of a page.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PageOutline {
    pub first: Box<[u8]>,
    pub last: Box<[u8]>,
    pub entries: u32,
}

/// One index of a segment.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StoredIndex {
    pub fingerprint: u64,
    /// There is at least one. Their blocks follow each other.
    pub pages: Vec<PageOutline>,
}

impl StoredIndex {
    /// The pages that may have keys of a range.
    pub(crate) fn pages_of(&self, range: &KeyRange) -> Range<usize> {
        let start = self.pages.partition_point(|page| range.is_above(&page.last));
        let count = match self.pages.get(start + 1) {
            Some(next) if !range.is_below(&next.first) => {
                self.pages[start..].partition_point(|page| !range.is_below(&page.first))
            }
            _ => self.pages.get(start).is_some_and(|page| !range.is_below(&page.first)).into(),
        };
        start..start + count
    }
}

/// Encodes entries that are sorted by key.
pub(crate) fn encode(entries: &[(&[u8], u32)]) -> (PageOutline, ArrayRef) {
    let [first, last] = [entries.first(), entries.last()].map(|it| it.map_or(&[][..], |it| it.0));
    let shared = first.iter().zip(last).take_while(|(a, b)| a == b).count();
    let width = entries.iter().map(|(key, _)| key.len()).max().unwrap_or(0) - shared;
    let mut bytes = vec![0; 2 + shared + entries.len() * (width + ROW_BYTES)];
    (bytes[0], bytes[1]) = (shared as u8, width as u8);
    bytes[2..2 + shared].copy_from_slice(&first[..shared]);
    for (place, (key, row)) in bytes[2 + shared..].chunks_mut(width + ROW_BYTES).zip(entries) {
        assert!(*row < 1 << (8 * ROW_BYTES), "a segment has far fewer rows");
        let rest = key.get(shared..).unwrap_or_default();
        place[..rest.len()].copy_from_slice(rest);
        place[width..].copy_from_slice(&row.to_le_bytes()[..ROW_BYTES]);
    }
    let outline =
        PageOutline { first: first.into(), last: last.into(), entries: entries.len() as u32 };
    (outline, Arc::new(UInt8Array::from(bytes)))
}

pub(crate) struct Page<'a> {
    /// The start of every key.
    shared: &'a [u8],
    /// The length of the rest of each key.
    width: usize,
    entries: &'a [u8],
    len: usize,
}

impl<'a> Page<'a> {
    pub fn new(block: &'a ArrayRef) -> Self {
        let bytes = block.as_primitive::<UInt8Type>().values();
        let ((shared, entries), width) = (bytes[2..].split_at(bytes[0].into()), bytes[1].into());
        Self { shared, width, entries, len: entries.len() / (width + ROW_BYTES) }
    }

    #[inline]
    fn rest(&self, entry: usize) -> &'a [u8] {
        &self.entries[entry * (self.width + ROW_BYTES)..][..self.width]
    }

    #[inline]
    pub fn row(&self, entry: usize) -> usize {
        let bytes = &self.entries[entry * (self.width + ROW_BYTES) + self.width..];
        u32::from_le_bytes([bytes[0], bytes[1], bytes[2], 0]) as usize
    }

    /// Replaces `out` with an entry's key, without the zeros at its end.
    pub fn key(&self, entry: usize, out: &mut Vec<u8>) {
        out.clear();
        out.extend_from_slice(self.shared);
        out.extend_from_slice(self.rest(entry));
        while out.pop_if(|byte| *byte == 0).is_some() {}
    }

    /// The first entry from `start` on whose order against `bound` is not `is_before`. With `is_near`, it
    /// looks close to `start` first.
    fn boundary(
        &self,
        bound: &[u8],
        is_before: fn(Ordering) -> bool,
        start: usize,
        is_near: bool,
    ) -> usize {
        let (head, tail) = bound.split_at(bound.len().min(self.shared.len()));
        if let order @ (Ordering::Less | Ordering::Greater) = compare(self.shared, head) {
            return if is_before(order) { self.len } else { start };
        }
        let passes = |entry| is_before(compare(self.rest(entry), tail));
        let (mut low, mut high, mut step) = (start, self.len, 1);
        while is_near && low + step <= high {
            match passes(low + step - 1) {
                true => (low, step) = (low + step, 2 * step),
                false => high = low + step - 1,
            }
        }
        while low < high {
            let middle = low.midpoint(high);
            if passes(middle) { low = middle + 1 } else { high = middle }
        }
        low
    }

    pub fn entries_in(&self, range: &KeyRange) -> Range<usize> {
        let start = self.boundary(&range.low, Ordering::is_lt, 0, false);
        start..self.boundary(&range.high, Ordering::is_le, start, true)
    }
}
