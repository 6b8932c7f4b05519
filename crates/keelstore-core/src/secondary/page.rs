//! A page of an index: keys in order, each with the number of its row. `docs/format.md` defines its bytes.

use std::cmp::Ordering;
use std::hint::black_box;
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

#[derive(Clone, Copy)]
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

    /// Replaces `out` with an entry's key.
    pub fn key(&self, entry: usize, out: &mut Vec<u8>) {
        out.clear();
        out.extend_from_slice(self.shared);
        out.extend_from_slice(self.rest(entry));
    }

    /// Begins a search for the first entry from `start` on whose order against `bound` is not `is_before`.
    fn search<'b>(
        &self,
        bound: &'b [u8],
        is_before: fn(Ordering) -> bool,
        start: usize,
    ) -> Bisection<'b> {
        let (head, tail) = bound.split_at(bound.len().min(self.shared.len()));
        let left = match compare(self.shared, head) {
            Ordering::Equal if !tail.is_empty() => start..self.len,
            order if is_before(order) => self.len..self.len,
            _ => start..start,
        };
        Bisection { tail, is_before, left }
    }

    /// Returns each page's entries that are in its range. The searches take their steps in turns, so that
    /// their cache misses overlap.
    pub fn entries_of_each(pages: &[(Self, &KeyRange)]) -> impl Iterator<Item = Range<usize>> {
        let starts = pages.iter().map(|(page, range)| page.search(&range.low, Ordering::is_lt, 0));
        let mut starts: Vec<_> = starts.collect();
        while starts.iter().any(|start| !start.left.is_empty()) {
            let open = pages.iter().zip(&starts).filter(|(_, start)| !start.left.is_empty());
            black_box(open.fold(0, |all, ((page, _), start)| {
                all ^ page.entries[start.middle() * (page.width + ROW_BYTES)]
            }));
            for ((page, _), start) in
                pages.iter().zip(&mut starts).filter(|it| !it.1.left.is_empty())
            {
                start.split_at(page, start.middle());
            }
        }
        pages.iter().zip(starts).map(|((page, range), start)| {
            // Most ranges are short, so their ends are looked for close to their starts first.
            let (mut end, mut step) =
                (page.search(&range.high, Ordering::is_le, start.left.start), 1);
            while !end.left.is_empty() {
                end.split_at(page, end.middle().min(end.left.start + step - 1));
                step *= 2;
            }
            start.left.start..end.left.start
        })
    }

    pub fn entries_in(self, range: &KeyRange) -> Range<usize> {
        Self::entries_of_each(&[(self, range)]).next().expect("there is one page")
    }
}

/// A binary search of a page.
struct Bisection<'a> {
    /// What the bound has after the page's shared bytes.
    tail: &'a [u8],
    is_before: fn(Ordering) -> bool,
    /// The entries that are not known to be on either side. Once it is empty, its start is the result.
    left: Range<usize>,
}

impl Bisection<'_> {
    #[inline]
    fn middle(&self) -> usize {
        self.left.start.midpoint(self.left.end)
    }

    #[inline]
    fn split_at(&mut self, page: &Page, entry: usize) {
        match (self.is_before)(compare(page.rest(entry), self.tail)) {
            true => self.left.start = entry + 1,
            false => self.left.end = entry,
        }
    }
}
