//! Finds the live rows of keys: first in the key index, and then in the key pages of cold segments.
//!
//! Both give only candidates, since they know a part of each hash. A candidate's chunk is loaded, and its
//! key is compared. All the candidates of a batch are loaded together, and none is waited for alone.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::Shard;
use super::slots::{Indexed, SegmentSlots};
use crate::gather::Pick;
use crate::index::{Address, Found};
use crate::segment::key_pages::{self, Sought};
use crate::snapshot::LOADS_AT_ONCE;
use crate::{Chunk, Keys, Part, Reader, Result};

/// The number of a key, and a row that may have it.
type Candidate = (u32, Found);

/// The keys to find.
pub(super) struct Wanted<'a> {
    pub keys: &'a Keys,
    /// The hash of each key, and its row in `keys`.
    pub hashes: &'a [u64],
    pub rows: &'a [u32],
    /// Whether the rows' cells are needed, and not only their addresses.
    pub with_cells: bool,
}

/// The rows of some keys, grouped by chunk, so that reading them in this order touches few pages at a
/// time. That matters because a TLB miss costs several cache misses. Keys that have no row come last.
#[derive(Default)]
pub(super) struct Located {
    /// Each key's number with its row.
    pub found: Vec<Candidate>,
    /// Where each of those rows is in `chunks`.
    pub picks: Vec<Pick>,
    pub chunks: Vec<Arc<Chunk>>,
    /// How many keys were searched for in key pages.
    pub cold_searches: usize,
}

fn address(candidate: &Candidate) -> Address {
    candidate.1.address().expect("a candidate has a row")
}

impl Shard {
    pub(super) async fn locate(&self, wanted: &Wanted<'_>) -> Result<Located> {
        let (hashes, mut located) = (wanted.hashes, Located::default());
        let (mut candidates, mut missing) = (Vec::with_capacity(hashes.len()), Vec::new());
        for (key, &hash) in (0..).zip(hashes) {
            self.index.prefetch(hashes, key as usize);
            match self.index.find(hash, |_| true) {
                found if found.address().is_some() => candidates.push((key, found)),
                _ => missing.push(key),
            }
        }
        let mut others = Vec::new();
        for (key, first) in self.compare(wanted, candidates, &mut located).await? {
            let all = self.index.find_all(hashes[key as usize]);
            others.extend(all.filter(|it| it.address() != first.address()).map(|it| (key, it)));
            missing.push(key);
        }
        if !missing.is_empty() && self.cold_segments().next().is_some() {
            let cold = self.search_cold(wanted, &missing).await?;
            // A row that is in the index too must be found there, so that its entry is updated.
            let is_new = |it: &Candidate| {
                let mut indexed = self.index.find_all(hashes[it.0 as usize]);
                indexed.all(|found| found.address() != it.1.address())
            };
            others.extend(cold.into_iter().filter(is_new));
            located.cold_searches = missing.len();
        }
        if !others.is_empty() {
            let (before, mut has_row) = (located.found.len(), vec![false; hashes.len()]);
            self.compare(wanted, others, &mut located).await?;
            located.found[before..].iter().for_each(|it| has_row[it.0 as usize] = true);
            missing.retain(|&key| !has_row[key as usize]);
        }
        located.found.extend(missing.into_iter().map(|key| (key, Found::NOTHING)));
        located.picks.resize(located.found.len(), Pick::NONE);
        Ok(located)
    }

    pub(super) fn cold_segments(&self) -> impl Iterator<Item = &SegmentSlots> {
        self.slots.segments.values().filter(|segment| segment.indexed != Indexed::All)
    }

    async fn search_cold(&self, wanted: &Wanted<'_>, keys: &[u32]) -> Result<Vec<Candidate>> {
        let sought = |&number: &u32| Sought {
            hash: wanted.hashes[number as usize],
            leading: wanted.keys.leading_integer(wanted.rows[number as usize] as usize),
            number,
        };
        let mut keys: Vec<_> = keys.iter().map(sought).collect();
        keys.sort_unstable_by_key(|key| key.hash as u32);
        let (keys, leading) = (&keys, self.schema.columns[self.schema.key_columns()[0]].id);
        let mut searches = Vec::new();
        for cold in self.cold_segments() {
            searches.push(async move {
                let places = key_pages::search(&cold.segment, leading, keys, &Reader::FOREGROUND);
                let rows = places.await?.into_iter().map(|(key, place)| (key, cold.address(place)));
                let live = rows.filter(|(_, address)| self.slots.is_live(*address));
                Ok(live.map(|(key, address)| (key, Found::cold(address))).collect::<Vec<_>>())
            });
        }
        stream::iter(searches).buffered(LOADS_AT_ONCE).try_concat().await
    }

    /// Adds the candidates that have their keys to `located`, and returns the others.
    async fn compare(
        &self,
        wanted: &Wanted<'_>,
        candidates: Vec<Candidate>,
        located: &mut Located,
    ) -> Result<Vec<Candidate>> {
        let candidates = self.by_slot(candidates);
        let groups = candidates.chunk_by(|a, b| address(a).slot() == address(b).slot());
        let (mut sources, mut loads) = (Vec::new(), Vec::new());
        for group in groups.clone() {
            let resident =
                self.slots.chunk(address(&group[0]).slot()).resident(&Reader::FOREGROUND);
            if resident.is_none() {
                loads.push(self.extract(group, wanted.with_cells));
            }
            sources.push(resident);
        }
        let loaded: Vec<_> = stream::iter(loads).buffered(LOADS_AT_ONCE).try_collect().await?;
        let (mut loaded, mut picks) = (loaded.into_iter(), Vec::with_capacity(candidates.len()));
        for (group, resident) in groups.zip(sources) {
            let (source, is_copy) = (located.chunks.len(), resident.is_none() && wanted.with_cells);
            let row = |(nth, it)| if is_copy { nth } else { address(it).row() };
            picks.extend(group.iter().enumerate().map(|it| Pick::new(source, row(it))));
            located.chunks.extend(resident.or_else(|| loaded.next()));
        }

        let (stored, mut wrong) = (|pick: &Pick| &located.chunks[pick.source()].keys, Vec::new());
        for (candidates, picks) in candidates.chunks(128).zip(picks.chunks(128)) {
            std::hint::black_box(picks.iter().fold(0, |all, it| all ^ stored(it).touch(it.row())));
            for (candidate, pick) in candidates.iter().zip(picks) {
                let row = wanted.rows[candidate.0 as usize] as usize;
                if wanted.keys.equal(row, stored(pick), pick.row()) {
                    located.found.push(*candidate);
                    located.picks.push(*pick);
                } else {
                    wrong.push(*candidate);
                }
            }
        }
        Ok(wrong)
    }

    /// Loads the chunk of some candidates. With cells, it returns a copy of only their rows, because the
    /// chunks of one batch may be larger than the cache.
    async fn extract(&self, group: &[Candidate], with_cells: bool) -> Result<Arc<Chunk>> {
        let chunk = self.slots.chunk(address(&group[0]).slot());
        if !with_cells {
            return chunk.identities(&Reader::FOREGROUND).await;
        }
        let whole = chunk.load(&Reader::FOREGROUND).await?;
        let picks: Vec<_> = group.iter().map(|it| Pick::new(0, address(it).row())).collect();
        Chunk::gather(&self.schema, &[&whole], &picks).map(Arc::new)
    }

    fn by_slot(&self, mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        if candidates.len() <= self.slots.end() {
            candidates.sort_by_key(|it| address(it).slot());
            return candidates;
        }
        let mut next = vec![0; self.slots.end() + 1];
        candidates.iter().for_each(|it| next[address(it).slot() + 1] += 1);
        (1..next.len()).for_each(|slot| next[slot] += next[slot - 1]);
        let mut sorted = candidates.clone();
        for candidate in candidates {
            let place = &mut next[address(&candidate).slot()];
            sorted[*place] = candidate;
            *place += 1;
        }
        sorted
    }

    /// Returns the current row of each of `keys` that this shard has, without duplicates. It scans
    /// nothing, and fails if a segment that it would read has been written to.
    pub async fn look_up(&self, keys: &Keys) -> Result<Vec<Part>> {
        let copy = |(chunk, rows): &(Arc<Chunk>, Vec<usize>)| {
            let picks: Vec<_> = rows.iter().map(|&row| Pick::new(0, row)).collect();
            Ok(Part::all_live(Chunk::gather(&self.schema, &[chunk], &picks)?.into()))
        };
        self.look_up_in_place(keys).await?.iter().map(copy).collect()
    }

    /// Like [`Self::look_up`], but copies nothing. It returns the rows' chunks, each with its rows in order.
    pub async fn look_up_in_place(&self, keys: &Keys) -> Result<Vec<(Arc<Chunk>, Vec<usize>)>> {
        let own = (0..).zip(keys.hashes()).filter(|(_, hash)| self.hashes.contains(*hash));
        let (rows, hashes): (Vec<u32>, Vec<_>) = own.unzip();
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let indexed = hashes.iter().flat_map(|&hash| self.index.find_all(hash));
        let slots = BTreeSet::from_iter(indexed.filter_map(|it| Some(it.address()?.slot())));
        let read = slots.into_iter().filter_map(|slot| self.slots.chunk(slot).stored());
        let mut read = read.map(|it| &it.segment).chain(self.cold_segments().map(|it| &it.segment));
        read.try_for_each(|segment| segment.check_unchanged())?;
        drop(read);

        let wanted = Wanted { keys, hashes: &hashes, rows: &rows, with_cells: true };
        let Located { found, picks, chunks, .. } = self.locate(&wanted).await?;
        let found = found.iter().zip(picks).filter_map(|(it, pick)| Some((it.1.address()?, pick)));
        let mut found: Vec<_> = found.collect();
        found.sort_by_key(|(address, _)| (address.slot(), address.row()));
        found.dedup_by_key(|(address, _)| *address);
        let of_chunk = |rows: &[(Address, Pick)]| {
            (chunks[rows[0].1.source()].clone(), rows.iter().map(|it| it.1.row()).collect())
        };
        Ok(found.chunk_by(|a, b| a.1.source() == b.1.source()).map(of_chunk).collect())
    }
}
