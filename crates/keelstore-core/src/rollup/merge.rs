//! Reads some runs as one, by adding up the entries that have the same key.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::UInt8Type;
use futures::future::try_join_all;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::page::PageReader;
use super::{Amount, Pages, Run};
use crate::{Digest, KeyRange, Reader, Result};

/// A cursor that keeps reading on loads more and more pages at a time, up to this many.
const PAGES_AHEAD_MAX: usize = 32;

struct Cursor {
    run: Arc<Run>,
    page: PageReader,
    /// The piece and the page that follow the open page.
    next: (usize, usize),
    /// The pages from `next` on that are loaded.
    ahead: VecDeque<ArrayRef>,
    pages_at_once: usize,
    /// `None` until the first seek.
    has_entry: Option<bool>,
}

impl Cursor {
    async fn open_next_page(&mut self, reader: &Reader) -> Result<bool> {
        if self.run.pages_in(self.next.0) == Some(self.next.1) {
            self.next = (self.next.0 + 1, 0);
        }
        let (piece, page) = self.next;
        let Some(count) = self.run.pages_in(piece) else { return Ok(false) };
        if self.ahead.is_empty() {
            let pages = page..count.min(page + self.pages_at_once);
            self.ahead = self.run.load(piece, pages, reader).await?.into();
            self.pages_at_once = PAGES_AHEAD_MAX.min(2 * self.pages_at_once);
        }
        let block = self.ahead.pop_front().expect("it was loaded");
        self.page.open(block.as_primitive::<UInt8Type>().values().clone());
        self.next.1 += 1;
        Ok(true)
    }

    async fn seek(&mut self, target: &[u8], reader: &Reader) -> Result<()> {
        if self.has_entry.is_some_and(|has_entry| !has_entry || *self.page.key >= *target) {
            return Ok(());
        }
        let (place, mut is_open) = (self.run.place_of(target), true);
        if place > self.next {
            (self.next, self.pages_at_once) = (place, 1);
            self.ahead.clear();
        }
        if place == self.next {
            is_open = self.open_next_page(reader).await?;
        }
        while is_open && !self.page.advance_to(target) {
            is_open = self.open_next_page(reader).await?;
        }
        self.has_entry = Some(is_open);
        Ok(())
    }
}

pub struct Merge {
    cursors: Vec<Cursor>,
    reader: Reader,
    key: Vec<u8>,
    amounts: Vec<Amount>,
}

impl Merge {
    /// Call [`Self::seek`] first.
    pub fn new(runs: &[Arc<Run>], reader: Reader) -> Self {
        let cursor = |run: &Arc<Run>| {
            let (page, next, ahead, has_entry) = Default::default();
            Cursor { run: run.clone(), page, next, ahead, pages_at_once: 1, has_entry }
        };
        Self {
            cursors: runs.iter().map(cursor).collect(),
            reader,
            key: Vec::new(),
            amounts: Vec::new(),
        }
    }

    /// Skips the entries whose keys are below `target`. It never goes back.
    pub async fn seek(&mut self, target: &[u8]) -> Result<()> {
        let seeks = self.cursors.iter_mut().map(|cursor| cursor.seek(target, &self.reader));
        try_join_all(seeks.collect::<Vec<_>>()).await.map(drop)
    }

    /// Returns the next entry, unless it is past `range`. Its amounts are in the order of their slots.
    pub async fn next(&mut self, range: &KeyRange) -> Result<Option<(&[u8], &[Amount])>> {
        self.amounts.clear();
        while self.amounts.is_empty() {
            let open = self.cursors.iter().filter(|cursor| cursor.has_entry == Some(true));
            let least = open.map(|cursor| &cursor.page.key).min();
            let Some(key) = least.filter(|key| !range.is_below(key)) else { return Ok(None) };
            self.key.clone_from(key);
            for cursor in self.cursors.iter_mut().filter(|it| it.has_entry == Some(true)) {
                if cursor.page.key != self.key {
                    continue;
                }
                self.amounts.extend(cursor.page.amounts());
                if !cursor.page.advance() {
                    cursor.has_entry =
                        Some(cursor.open_next_page(&self.reader).await? && cursor.page.advance());
                }
            }
            self.amounts.sort_unstable_by_key(|amount| amount.0);
            self.amounts.dedup_by(|later, first| {
                first.1 += if later.0 == first.0 { later.1 } else { 0 };
                later.0 == first.0
            });
            self.amounts.retain(|amount| amount.1 != 0);
        }
        Ok(Some((&self.key, &self.amounts)))
    }

    /// Copies entries until `pages` has `bytes_max` bytes. Returns whether it has stopped for that reason.
    pub async fn copy_to(&mut self, pages: &mut Pages, bytes_max: u64) -> Result<bool> {
        self.seek(&[]).await?;
        while pages.bytes() < bytes_max {
            let Some((key, amounts)) = self.next(&KeyRange::ALL).await? else { return Ok(false) };
            pages.push(key, amounts);
        }
        Ok(true)
    }

    /// A checksum of all the entries. That of a sum of runs is the sum of theirs.
    pub async fn digest(mut self) -> Result<Digest> {
        let mut digest = Digest::default();
        self.seek(&[]).await?;
        while let Some((key, amounts)) = self.next(&KeyRange::ALL).await? {
            let each = |&(slot, amount): &Amount| {
                Digest((xxh3_64_with_seed(key, slot) | 1).wrapping_mul(amount as u64))
            };
            digest = digest + amounts.iter().map(each).sum();
        }
        Ok(digest)
    }
}
