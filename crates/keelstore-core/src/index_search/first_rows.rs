//! Finds how much of an index has the first rows of an order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::search::{IndexSearch, Opened, Source};
use crate::Result;
use crate::secondary::key::{KeyRange, first_values};
use crate::secondary::page::Page;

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

/// A key, ordered as a walk through the index meets it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Met {
    Ascending(Vec<u8>),
    Descending(Reverse<Vec<u8>>),
}

impl Met {
    fn key(&self) -> &[u8] {
        let (Self::Ascending(key) | Self::Descending(Reverse(key))) = self;
        key
    }
}

/// The first keys so far, with the last on top.
struct First {
    keys: BinaryHeap<Met>,
    count: usize,
    is_descending: bool,
}

impl First {
    fn would_take(&self, key: &[u8]) -> bool {
        let last = self.keys.peek().filter(|_| self.keys.len() == self.count).map(Met::key);
        last.is_none_or(|last| if self.is_descending { key > last } else { key < last })
    }
}

/// The numbers of a range, forwards or backwards.
fn walk(range: std::ops::Range<usize>, is_descending: bool) -> impl Iterator<Item = usize> {
    (0..range.len())
        .map(move |nth| if is_descending { range.end - 1 - nth } else { range.start + nth })
}

impl IndexSearch<'_> {
    /// Returns the ranges that have the first `count` visible rows and all that tie with them, or `None` if
    /// there are fewer rows. It leaves out the rows that lack the index.
    pub async fn first_ranges(
        &self,
        order: &IndexOrder,
        mut count: usize,
    ) -> Result<Option<Vec<KeyRange>>> {
        for (nth, range) in order.ranges.iter().enumerate() {
            let first = self.first_keys(order, range, count).await?;
            if let Some(last) = first.peek().filter(|_| first.len() == count) {
                let mut ranges = order.ranges[..=nth].to_vec();
                let KeyRange { low, high } = &mut ranges[nth];
                *if order.is_descending { low } else { high } =
                    first_values(last.key(), order.parts);
                return Ok(Some(ranges));
            }
            count -= first.len();
        }
        Ok(None)
    }

    async fn first_keys(
        &self,
        order: &IndexOrder,
        range: &KeyRange,
        count: usize,
    ) -> Result<BinaryHeap<Met>> {
        let is_descending = order.is_descending;
        let (mut first, mut key) =
            (First { keys: BinaryHeap::new(), count, is_descending }, Vec::new());
        // Returns whether the next page may have more.
        let mut take = |first: &mut First, source: &Source, page: Page| {
            for entry in walk(page.entries_in(range), is_descending) {
                page.key(entry, &mut key);
                if !first.would_take(&key) {
                    return false;
                } else if self.visible(source, page.row(entry)).is_some() {
                    if first.keys.len() == count {
                        first.keys.pop();
                    }
                    first.keys.push(match is_descending {
                        true => Met::Descending(Reverse(key.clone())),
                        false => Met::Ascending(key.clone()),
                    });
                }
            }
            true
        };
        // Later rows tend to have greater keys.
        for nth in walk(0..self.rows.sources.len(), is_descending) {
            let source = &self.rows.sources[nth];
            match self.open(source, order.index) {
                Opened::Missing => {}
                Opened::Memory(block) => drop(take(&mut first, source, Page::new(block))),
                Opened::Stored(segment, stored, start) => {
                    for number in walk(stored.pages_of(range), is_descending) {
                        let outline = &stored.pages[number];
                        if !first.would_take(if is_descending {
                            &outline.last
                        } else {
                            &outline.first
                        }) {
                            break;
                        }
                        let blocks = segment.blocks(vec![start + number], self.reader).await?;
                        if !take(&mut first, source, Page::new(&blocks[0])) {
                            break;
                        }
                    }
                }
            }
        }
        Ok(first.keys)
    }
}
