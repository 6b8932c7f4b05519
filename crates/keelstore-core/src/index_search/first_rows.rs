//! Finds the first rows of an order that an index has.

use std::ops::Range;

use super::hits::{Hit, Hits};
use super::search::{IndexSearch, Opened, Source};
use crate::Result;
use crate::secondary::key::{KeyRange, keep_first_values};
use crate::secondary::page::Page;

/// A range with no more pages of a segment is searched without asking whether they can matter.
const FEW_PAGES: usize = 2;

/// An order of rows that an index has.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexOrder {
    pub index: usize,
    /// The ranges in the order of their rows. They do not overlap.
    pub ranges: Vec<KeyRange>,
    pub is_descending: bool,
    /// How many of the index's parts agree with the order. Rows that are equal in those may be in any order.
    pub parts: usize,
}

/// The first `count` rows so far, and all that tie with the last of them.
struct First<'a> {
    order: &'a IndexOrder,
    count: usize,
    rows_max: usize,
    /// Each row comes with its key's first values. They are in order after each [`Self::settle`].
    rows: Vec<(Range<usize>, Hit)>,
    keys: Vec<u8>,
    /// No row after this key is needed.
    last: Option<Vec<u8>>,
    key: Vec<u8>,
    settled_rows: usize,
}

/// The numbers of a range, forwards or backwards.
fn walk(range: Range<usize>, is_descending: bool) -> impl Iterator<Item = usize> {
    (0..range.len())
        .map(move |nth| if is_descending { range.end - 1 - nth } else { range.start + nth })
}

impl First<'_> {
    /// Whether rows with the key in `self.key` may be needed.
    fn needs_key(&mut self) -> bool {
        keep_first_values(&mut self.key, self.order.parts);
        let is_needed = |last: &Vec<u8>| {
            if self.order.is_descending { self.key >= *last } else { self.key <= *last }
        };
        self.settled_rows <= self.rows_max && self.last.as_ref().is_none_or(is_needed)
    }

    /// Takes the visible rows of some entries. Returns whether the next page may have more.
    fn take(
        &mut self,
        page: &Page,
        entries: Range<usize>,
        visible: impl Fn(usize) -> Option<Hit>,
    ) -> bool {
        for entry in walk(entries, self.order.is_descending) {
            page.key(entry, &mut self.key);
            if !self.needs_key() {
                return false;
            } else if let Some(hit) = visible(page.row(entry)) {
                self.keys.extend_from_slice(&self.key);
                self.rows.push((self.keys.len() - self.key.len()..self.keys.len(), hit));
                if self.rows.len() >= self.count.max(2 * self.settled_rows) {
                    self.settle();
                }
            }
        }
        true
    }

    /// Drops the rows that have turned out not to be needed.
    fn settle(&mut self) {
        let (keys, is_descending) = (&self.keys, self.order.is_descending);
        let key = |row: &(Range<usize>, Hit)| &keys[row.0.clone()];
        let rows = &mut self.rows;
        rows.sort_unstable_by(
            |a, b| if is_descending { key(b).cmp(key(a)) } else { key(a).cmp(key(b)) },
        );
        if let Some(last) = rows.get(self.count - 1).map(key) {
            let ties = rows[self.count..].iter().take_while(|row| key(row) == last).count();
            self.last = Some(last.to_vec());
            self.rows.truncate(self.count + ties);
        }
        self.settled_rows = self.rows.len();
    }
}

impl IndexSearch<'_> {
    /// Returns the first `count` visible rows, all that tie with them, and all that lack the index. With them
    /// comes whether they are all the rows of the order's ranges. Returns `None` if there are more than
    /// `rows_max`.
    pub async fn first_rows(
        &self,
        order: &IndexOrder,
        count: usize,
        rows_max: usize,
    ) -> Result<Option<(Hits, bool)>> {
        let (mut rows, mut unindexed) = (Vec::new(), Vec::new());
        for range in &order.ranges {
            let mut first = First {
                order,
                count: count - rows.len(),
                rows_max: rows_max.saturating_sub(rows.len()),
                rows: Vec::with_capacity(64),
                keys: Vec::with_capacity(1024),
                last: None,
                key: Vec::with_capacity(32),
                settled_rows: 0,
            };
            self.walk_many_pages(&mut first, range).await?;
            let visit = |source: &Source, page: &Page, entries| {
                first.take(page, entries, |row| self.visible(source, row));
            };
            let skip = |source: &Source| unindexed.extend(source.parts());
            self.for_each_page((order.index, std::slice::from_ref(range)), FEW_PAGES, visit, skip)
                .await?;
            if first.settled_rows > first.rows_max {
                return Ok(None);
            }
            first.settle();
            rows.extend(first.rows.into_iter().map(|(_, hit)| hit));
            if rows.len() >= count {
                return Ok(Some((Hits::new(rows, unindexed), false)));
            }
        }
        Ok(Some((Hits::new(rows, unindexed), true)))
    }

    /// Reads the segments in which a range has many pages, each only as far as its rows can be among the first.
    async fn walk_many_pages(&self, first: &mut First<'_>, range: &KeyRange) -> Result<()> {
        let IndexOrder { index, is_descending, .. } = *first.order;
        let segments = self.rows.sources.partition_point(|it| matches!(it, Source::Segment(..)));
        // Later rows tend to have greater keys.
        for source in walk(0..segments, is_descending).map(|nth| &self.rows.sources[nth]) {
            let Opened::Stored(segment, stored, start) = self.open(source, index) else { continue };
            let pages = Some(stored.pages_of(range)).filter(|pages| pages.len() > FEW_PAGES);
            for number in walk(pages.unwrap_or_default(), is_descending) {
                let outline = &stored.pages[number];
                first.key.clear();
                first.key.extend_from_slice(if is_descending {
                    &outline.last
                } else {
                    &outline.first
                });
                if !first.needs_key() {
                    break;
                }
                let blocks = segment.blocks(vec![start + number], self.reader).await?;
                let page = Page::new(&blocks[0]);
                if !first.take(&page, page.entries_in(range), |row| self.visible(source, row)) {
                    break;
                }
            }
        }
        Ok(())
    }
}
