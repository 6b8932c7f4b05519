//! A segment's own key index, which never changes. `docs/format.md` defines its bytes.
//!
//! It maps a key's **tag**, the low 32 bits of its hash, to the numbers of the rows that may have that
//! key. The tags are divided into buckets of 16 to 32 keys, and the buckets into pages. Each page starts
//! with a Bloom filter on other bits of the hash, which turns away most keys in one memory access.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, UInt8Array};
use arrow::datatypes::UInt8Type;

use super::{Reader, Segment};
use crate::{ColumnId, Result};

const BUCKETS_PER_PAGE_BITS: u32 = 10;
const FILTER_BITS_PER_KEY: usize = 10;
/// An entry has the bits of the tag that its bucket does not imply, and then the row's number.
const ENTRY_BYTES: usize = 5;

/// How the keys of a segment are divided. It follows from their number.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    bucket_bits: u32,
    page_bits: u32,
}

impl Geometry {
    pub fn of(rows: usize) -> Self {
        let bucket_bits = (rows / 16).max(1).ilog2();
        Self { bucket_bits, page_bits: bucket_bits.saturating_sub(BUCKETS_PER_PAGE_BITS) }
    }

    pub fn pages(self) -> usize {
        1 << self.page_bits
    }

    fn buckets_per_page(self) -> usize {
        1 << (self.bucket_bits - self.page_bits)
    }

    fn row_bits(self) -> u32 {
        8 + self.bucket_bits
    }

    #[inline]
    fn page(self, tag: u32) -> usize {
        (u64::from(tag) << self.page_bits >> 32) as usize
    }

    #[inline]
    fn bucket(self, tag: u32) -> usize {
        (u64::from(tag) << self.bucket_bits >> 32) as usize
    }

    #[inline]
    fn rest(self, tag: u32) -> u64 {
        u64::from(tag & (u32::MAX >> self.bucket_bits))
    }

    /// The word of a page's filter that a hash belongs to, and its bits in that word.
    #[inline]
    fn filter_bits(self, hash: u64, words: usize) -> (usize, u64) {
        let word = (u64::from((hash as u32) << self.page_bits) * words as u64) >> 32;
        let bit = |shift: u32| 1 << (hash >> shift & 63);
        (word as usize, bit(32) | bit(38) | bit(44) | bit(50))
    }
}

fn filter_words(keys: usize) -> usize {
    keys * FILTER_BITS_PER_KEY / 64 + 1
}

/// Builds the pages from the hash of each row's key.
pub(crate) fn build(hashes: &[u64]) -> Vec<ArrayRef> {
    let geometry = Geometry::of(hashes.len());
    let mut starts = vec![0_u32; (1 << geometry.bucket_bits) + 1];
    hashes.iter().for_each(|&hash| starts[geometry.bucket(hash as u32) + 1] += 1);
    (1..starts.len()).for_each(|bucket| starts[bucket] += starts[bucket - 1]);
    let (mut next, mut sorted) = (starts.clone(), vec![(0, 0); hashes.len()]);
    for (row, &hash) in (0_u64..).zip(hashes) {
        let place = &mut next[geometry.bucket(hash as u32)];
        sorted[*place as usize] = (hash, row);
        *place += 1;
    }
    let page = |page: usize| -> ArrayRef {
        let buckets = geometry.buckets_per_page();
        let starts = &starts[page * buckets..=(page + 1) * buckets];
        let keys = &sorted[starts[0] as usize..starts[buckets] as usize];
        let mut filter = vec![0_u64; filter_words(keys.len())];
        for &(hash, _) in keys {
            let (word, bits) = geometry.filter_bits(hash, filter.len());
            filter[word] |= bits;
        }
        let mut bytes = Vec::with_capacity(4 * starts.len() + 8 * filter.len() + 5 * keys.len());
        bytes.extend(starts.iter().flat_map(|start| (start - starts[0]).to_le_bytes()));
        bytes.extend(filter.into_iter().flat_map(u64::to_le_bytes));
        for &(hash, row) in keys {
            let entry = geometry.rest(hash as u32) << geometry.row_bits() | row;
            bytes.extend_from_slice(&entry.to_le_bytes()[..ENTRY_BYTES]);
        }
        Arc::new(UInt8Array::from(bytes))
    };
    (0..geometry.pages()).map(page).collect()
}

struct Page<'a> {
    geometry: Geometry,
    starts: &'a [[u8; 4]],
    filter: &'a [[u8; 8]],
    entries: &'a [[u8; ENTRY_BYTES]],
}

impl<'a> Page<'a> {
    fn new(geometry: Geometry, block: &'a ArrayRef) -> Self {
        let bytes = block.as_primitive::<UInt8Type>().values();
        let (starts, rest) = bytes.split_at(4 * (geometry.buckets_per_page() + 1));
        let starts = starts.as_chunks().0;
        let keys = u32::from_le_bytes(starts[starts.len() - 1]) as usize;
        let (filter, entries) = rest.split_at(8 * filter_words(keys));
        Self { geometry, starts, filter: filter.as_chunks().0, entries: entries.as_chunks().0 }
    }

    #[inline]
    fn may_have(&self, hash: u64) -> bool {
        let (word, bits) = self.geometry.filter_bits(hash, self.filter.len());
        u64::from_le_bytes(self.filter[word]) & bits == bits
    }

    /// The rest of each tag in a bucket, with its row.
    #[inline]
    fn bucket(&self, bucket: usize) -> impl Iterator<Item = (u64, usize)> {
        let start = |at: usize| u32::from_le_bytes(self.starts[at]) as usize;
        let (at, row_bits) = (bucket % (self.starts.len() - 1), self.geometry.row_bits());
        self.entries[start(at)..start(at + 1)].iter().map(move |&[a, b, c, d, e]| {
            let entry = u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]);
            (entry >> row_bits, (entry % (1 << row_bits)) as usize)
        })
    }
}

/// A key to search for.
#[derive(Clone, Copy)]
pub(crate) struct Sought {
    pub hash: u64,
    /// The key's first column, if it is a number. Segments whose zone maps exclude it are skipped.
    pub leading: Option<i64>,
    /// The caller's number for the key.
    pub number: u32,
}

/// A row of a segment: its chunk's index, and its number in that chunk.
pub(crate) type Place = (usize, usize);

/// Returns the rows, dead ones included, that may have these keys. `keys` must be sorted by tag, so
/// that each page is read once. `leading` is the key's first column.
pub(crate) async fn search(
    segment: &Arc<dyn Segment>,
    leading: ColumnId,
    keys: &[Sought],
    reader: &Reader,
) -> Result<Vec<(u32, Place)>> {
    let (summary, mut found) = (segment.summary(), Vec::new());
    let (geometry, range) = (Geometry::of(summary.rows()), summary.integer_range(leading));
    let is_possible = |key: &Sought| key.leading.is_none_or(|value| range.contains(&value));
    let (mut rest, mut wanted) = (keys, Vec::new());
    while let Some(first) = rest.first() {
        let (page, own);
        page = geometry.page(first.hash as u32);
        (own, rest) =
            rest.split_at(rest.partition_point(|key| geometry.page(key.hash as u32) == page));
        if own.iter().any(is_possible) {
            wanted.push((summary.key_pages().start + page, own));
        }
    }
    let blocks = segment.blocks(wanted.iter().map(|it| it.0).collect(), reader).await?;
    let mut passed = Vec::new();
    for (block, (_, keys)) in blocks.iter().zip(wanted) {
        let page = Page::new(geometry, block);
        passed.clear();
        passed.extend(keys.iter().filter(|key| page.may_have(key.hash)));
        for key in passed.iter().filter(|key| is_possible(key)) {
            let tag = key.hash as u32;
            let rows = page.bucket(geometry.bucket(tag)).filter(|it| it.0 == geometry.rest(tag));
            found.extend(rows.map(|(_, row)| (key.number, summary.place(row))));
        }
    }
    Ok(found)
}

/// Calls `visit` with each row of a segment and its tag, nearly in the order of the tags.
pub(crate) async fn for_each(
    segment: &Arc<dyn Segment>,
    mut visit: impl FnMut(u32, Place),
) -> Result<()> {
    let summary = segment.summary();
    let geometry = Geometry::of(summary.rows());
    let blocks = segment.blocks(summary.key_pages().collect(), &Reader::BACKGROUND).await?;
    for (number, block) in blocks.iter().enumerate() {
        for (tag, row) in entries(geometry, number, block) {
            visit(tag, summary.place(row));
        }
    }
    Ok(())
}

fn entries(
    geometry: Geometry,
    number: usize,
    block: &ArrayRef,
) -> impl Iterator<Item = (u32, usize)> {
    let (page, count) = (Page::new(geometry, block), geometry.buckets_per_page());
    let buckets: Range<usize> = number * count..(number + 1) * count;
    let mut all = Vec::with_capacity(page.entries.len());
    for bucket in buckets {
        let high = (bucket as u64) << 32 >> geometry.bucket_bits;
        all.extend(page.bucket(bucket).map(|(rest, row)| ((high | rest) as u32, row)));
    }
    all.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_have_every_key_and_turn_away_most_others() {
        for rows in [1, 15, 16, 31, 32, 1000, 32_767, 32_768, 150_000] {
            let mut random = fastrand::Rng::with_seed(rows as u64);
            let mut hashes: Vec<_> = (0..rows).map(|_| random.u64(..)).collect();
            (hashes[0], hashes[rows / 2]) = (0, u64::MAX);
            let (blocks, geometry) = (build(&hashes), Geometry::of(rows));
            let all = blocks.iter().enumerate().flat_map(|(n, block)| entries(geometry, n, block));
            let mut all: Vec<_> = all.map(|(tag, row)| (row, tag)).collect();
            all.sort_unstable();
            assert!(all.into_iter().eq(hashes.iter().map(|&hash| hash as u32).enumerate()));

            let page = |hash: u64| Page::new(geometry, &blocks[geometry.page(hash as u32)]);
            assert!(hashes.iter().all(|&hash| page(hash).may_have(hash)));
            let others = (0..10_000).map(|_| random.u64(..));
            assert!(others.filter(|&hash| page(hash).may_have(hash)).count() < 400, "{rows}");
            let bytes: usize = blocks.iter().map(|block| block.len()).sum();
            assert!(bytes <= rows * 13 / 2 + 16 * blocks.len() + 8, "{rows}");
        }
    }
}
