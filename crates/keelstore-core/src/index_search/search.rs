//! Finds the rows of a snapshot that have some keys.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::hits::{Hit, Hits};
use crate::IndexExpressions;
use crate::secondary::key::KeyRange;
use crate::secondary::page::{Page, StoredIndex};
use crate::segment::key_pages::{self, Sought};
use crate::snapshot::LOADS_AT_ONCE;
use crate::{Chunk, Keys, Part, Reader, Result, Schema, Segment};

/// Looking for a range in one segment or chunk takes about as long as reading this many hits.
const HITS_PER_SEARCH: usize = 4;
const ENTRIES_PER_ROW: usize = 8;
/// How many pages are searched side by side.
const PAGES_AT_ONCE: usize = 32;

/// What a row's keys must be. Indexes are named by their places in the schema.
#[derive(Clone, Debug, PartialEq)]
pub enum IndexCondition {
    Ranges { index: usize, ranges: Vec<KeyRange> },
    All(Vec<Self>),
    Any(Vec<Self>),
}

/// The rows that share an index.
#[derive(Debug)]
pub(super) enum Source {
    Memory(u32),
    /// A segment, and the part of each of its chunks.
    Segment(Arc<dyn Segment>, Vec<Option<u32>>),
}

/// Parts, grouped by the indexes that they share.
#[derive(Debug, Default)]
pub struct IndexedParts {
    pub parts: Vec<Part>,
    pub live_rows: usize,
    /// The segments come first.
    pub(super) sources: Vec<Source>,
}

impl IndexedParts {
    pub fn new(parts: Vec<Part>) -> Self {
        let (mut segments, mut in_memory) = (Vec::<(_, Vec<Option<u32>>)>::new(), Vec::new());
        let mut latest = HashMap::new();
        for (number, part) in (0..).zip(&parts) {
            let Some(stored) = part.chunk.stored() else {
                in_memory.push(Source::Memory(number));
                continue;
            };
            // Shards that were split share a segment, each with its own bitmaps.
            let known = latest.get(&stored.segment.id()).copied();
            let known = known.filter(|&nth: &usize| segments[nth].1[stored.index].is_none());
            let nth = known.unwrap_or_else(|| {
                segments
                    .push((stored.segment.clone(), vec![None; stored.segment.summary().chunks()]));
                latest.insert(stored.segment.id(), segments.len() - 1);
                segments.len() - 1
            });
            segments[nth].1[stored.index] = Some(number);
        }
        let sources = segments.into_iter().map(|(segment, parts)| Source::Segment(segment, parts));
        let live_rows = parts.iter().map(|part| part.live_rows).sum();
        Self { sources: sources.chain(in_memory).collect(), parts, live_rows }
    }

    /// Fails if anything else has written to the cached blocks of a segment.
    pub fn check_segments(&self) -> Result<()> {
        self.sources.iter().try_for_each(|source| match source {
            Source::Segment(segment, _) => segment.check_unchanged(),
            Source::Memory(_) => Ok(()),
        })
    }

    fn in_memory(&self) -> impl Iterator<Item = &Arc<Chunk>> {
        self.sources.iter().rev().map_while(|source| match source {
            Source::Memory(part) => self.parts[*part as usize].chunk.in_memory(),
            Source::Segment(..) => None,
        })
    }

    /// The rows in memory for which a search would first have to build this index.
    pub fn rows_to_index(&self, index: usize) -> usize {
        self.in_memory()
            .filter(|chunk| !chunk.has_built_index(index))
            .map(|chunk| chunk.rows())
            .sum()
    }
}

/// One index of one source.
pub(super) enum Opened<'a> {
    Missing,
    Memory(&'a ArrayRef),
    /// It comes with the number of its first block.
    Stored(&'a Arc<dyn Segment>, &'a StoredIndex, usize),
}

impl Source {
    pub(super) fn parts(&self) -> Vec<u32> {
        match self {
            Self::Memory(part) => vec![*part],
            Self::Segment(_, parts) => parts.iter().flatten().copied().collect(),
        }
    }
}

pub struct IndexSearch<'a> {
    pub schema: &'a Schema,
    pub rows: &'a IndexedParts,
    pub expressions: &'a dyn IndexExpressions,
    pub reader: &'a Reader,
}

impl<'a> IndexSearch<'a> {
    pub(super) fn open(&self, source: &'a Source, index: usize) -> Opened<'a> {
        let opened = match source {
            Source::Memory(part) => {
                let chunk =
                    self.rows.parts[*part as usize].chunk.in_memory().expect("it is listed");
                chunk.index(self.schema, index, self.expressions).map(Opened::Memory)
            }
            Source::Segment(segment, _) => {
                let found = segment.summary().index(self.schema.index_fingerprints()[index]);
                found.map(|(stored, blocks)| Opened::Stored(segment, stored, blocks.start))
            }
        };
        opened.unwrap_or(Opened::Missing)
    }

    /// Builds an index for each chunk in memory that lacks it, one chunk for each item.
    pub fn build_in_memory(&self, index: usize) -> impl Iterator<Item = ()> {
        let unbuilt = self.rows.in_memory().filter(move |chunk| !chunk.has_built_index(index));
        unbuilt.map(move |chunk| {
            chunk.index(self.schema, index, self.expressions);
        })
    }

    /// Returns where a row of a source is, if a query sees it.
    #[inline]
    pub(super) fn visible(&self, source: &Source, row: usize) -> Option<Hit> {
        let (number, row) = match source {
            Source::Memory(part) => (*part, row),
            Source::Segment(segment, parts) => {
                let (chunk, row) = segment.summary().place(row);
                (parts[chunk]?, row)
            }
        };
        self.visible_in(number, row)
    }

    #[inline]
    fn visible_in(&self, number: u32, row: usize) -> Option<Hit> {
        let part = &self.rows.parts[number as usize];
        let is_tombstone = || part.chunk.tombstones().is_some_and(|all| all.value(row));
        (part.live.value(row) && !is_tombstone()).then_some((number, row as u16))
    }

    /// Calls `visit` for each page that may have keys of a range, with its entries in that range, and `skip`
    /// for each source that lacks the index. It leaves out a segment's range of more than `pages_max` pages.
    /// Pages that have to be loaded are loaded side by side.
    pub(super) async fn for_each_page(
        &self,
        (index, ranges): (usize, &[KeyRange]),
        pages_max: usize,
        mut visit: impl FnMut(&Source, &Page, Range<usize>),
        mut skip: impl FnMut(&Source),
    ) -> Result<()> {
        let mut waiting = Vec::<(&Source, Cow<ArrayRef>, &KeyRange)>::with_capacity(PAGES_AT_ONCE);
        let mut add = |next: Option<_>| {
            let is_last = next.is_none();
            waiting.extend(next);
            if is_last || waiting.len() == PAGES_AT_ONCE {
                let pages = Vec::from_iter(waiting.iter().map(|it| (Page::new(&it.1), it.2)));
                for (nth, entries) in Page::entries_of_each(&pages).enumerate() {
                    visit(waiting[nth].0, &pages[nth].0, entries);
                }
                waiting.clear();
            }
        };
        let (mut loads, mut blocks, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for source in &self.rows.sources {
            match self.open(source, index) {
                Opened::Missing => skip(source),
                Opened::Memory(block) => {
                    ranges
                        .iter()
                        .for_each(|range| add(Some((source, Cow::Borrowed(block), range))));
                }
                Opened::Stored(segment, stored, first) => {
                    blocks.clear();
                    wanted.clear();
                    for range in ranges {
                        let pages = Some(stored.pages_of(range)).filter(|it| it.len() <= pages_max);
                        blocks.extend(pages.into_iter().flatten().map(|page| first + page));
                        wanted.resize(blocks.len(), range);
                    }
                    if blocks.is_empty() {
                        continue;
                    } else if let Some(pages) = segment.resident(&blocks, self.reader) {
                        for (page, &range) in pages.into_iter().zip(&wanted) {
                            add(Some((source, Cow::Owned(page), range)));
                        }
                    } else {
                        let (blocks, wanted) = (blocks.clone(), wanted.clone());
                        loads.push(async move {
                            segment.blocks(blocks, self.reader).await.map(|it| (source, it, wanted))
                        });
                    }
                }
            }
        }
        let mut loaded = stream::iter(loads).buffered(4 * LOADS_AT_ONCE);
        while let Some((source, pages, wanted)) = loaded.try_next().await? {
            for (page, range) in pages.into_iter().zip(wanted) {
                add(Some((source, Cow::Owned(page), range)));
            }
        }
        add(None);
        Ok(())
    }

    /// The work of reading some ranges, in entries, as far as the summaries tell it. It builds and loads nothing.
    fn least_work(&self, index: usize, ranges: &[KeyRange]) -> usize {
        let mut work = self.rows.sources.len() * ranges.len().saturating_sub(1) * HITS_PER_SEARCH;
        for source in self.rows.sources.iter().take_while(|it| matches!(it, Source::Segment(..))) {
            let Opened::Stored(_, stored, _) = self.open(source, index) else { continue };
            for pages in ranges.iter().map(|range| stored.pages_of(range)).filter(|it| it.len() > 2)
            {
                let inner = &stored.pages[pages.start + 1..pages.end - 1];
                work += inner.iter().map(|page| page.entries as usize).sum::<usize>();
            }
        }
        work
    }

    /// Finds the rows that may have some keys of the table, in the segments' key pages. The rows in memory
    /// count as unindexed.
    pub async fn find_keys(&self, keys: &Keys) -> Result<Hits> {
        let sought = |(row, hash): (usize, u64)| Sought {
            hash,
            leading: keys.leading_integer(row),
            number: 0,
        };
        let mut sought: Vec<_> = keys.hashes().into_iter().enumerate().map(sought).collect();
        sought.sort_unstable_by_key(|key| key.hash as u32);
        let (sought, leading) = (&sought, self.schema.columns[self.schema.key_columns()[0]].id);
        let (mut searches, mut unindexed) = (Vec::new(), Vec::new());
        for source in &self.rows.sources {
            match source {
                Source::Memory(part) => unindexed.push(*part),
                Source::Segment(segment, parts) => searches.push(async move {
                    let places =
                        key_pages::search(segment, leading, sought, self.reader).await?.into_iter();
                    Ok::<_, crate::Error>(Vec::from_iter(
                        places.filter_map(|(_, (chunk, row))| self.visible_in(parts[chunk]?, row)),
                    ))
                }),
            }
        }
        Ok(Hits::new(stream::iter(searches).buffered(LOADS_AT_ONCE).try_concat().await?, unindexed))
    }

    /// Returns `None` as soon as a range or a union has more than `entries_max` entries.
    pub fn find<'b>(
        &'b self,
        condition: &'b IndexCondition,
        entries_max: usize,
    ) -> BoxFuture<'b, Result<Option<Hits>>> {
        async move {
            let (mut rows, mut unindexed) = (Vec::new(), Vec::new());
            match condition {
                IndexCondition::Ranges { index, ranges } => {
                    if self.least_work(*index, ranges) > entries_max {
                        return Ok(None);
                    }
                    let mut count = 0;
                    let visit = |source: &Source, page: &Page, entries: Range<usize>| {
                        count += entries.len();
                        if count <= entries_max {
                            rows.extend(
                                entries.filter_map(|it| self.visible(source, page.row(it))),
                            );
                        }
                    };
                    let skip = |source: &Source| unindexed.extend(source.parts());
                    self.for_each_page((*index, ranges), usize::MAX, visit, skip).await?;
                    if count > entries_max {
                        return Ok(None);
                    }
                }
                IndexCondition::Any(all) => {
                    for each in all {
                        match self.find(each, entries_max).await? {
                            Some(hits) if rows.len() + hits.rows.len() <= entries_max => {
                                rows.extend(hits.rows);
                                unindexed.extend(hits.unindexed);
                            }
                            _ => return Ok(None),
                        }
                    }
                }
                IndexCondition::All(all) => {
                    let mut found: Option<Hits> = None;
                    for each in all {
                        // Reading an entry takes a fraction of the time that its row would.
                        let worth = found
                            .as_ref()
                            .map_or(entries_max, |it| ENTRIES_PER_ROW * it.count(&self.rows.parts));
                        found = match (found, self.find(each, worth.min(entries_max)).await?) {
                            (Some(before), Some(hits)) => Some(before.and(hits)),
                            (before, hits) => before.or(hits),
                        };
                    }
                    return Ok(found);
                }
            }
            Ok(Some(Hits::new(rows, unindexed)))
        }
        .boxed()
    }
}
