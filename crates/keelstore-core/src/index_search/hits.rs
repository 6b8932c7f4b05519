//! The rows that a search has found among some parts.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, new_empty_array};
use arrow::datatypes::DataType;
use futures::{StreamExt, TryStreamExt, stream};

use crate::gather::{Pick, gather_widened};
use crate::snapshot::LOADS_AT_ONCE;
use crate::{Chunk, ChunkRef, Part, Reader, Result, plain};

/// A part's number and a row of it.
pub(super) type Hit = (u32, u16);

#[derive(Clone, Debug, Default)]
pub struct Hits {
    /// Visible rows, in order and without duplicates.
    pub(super) rows: Vec<Hit>,
    /// The parts of which any row may be one, in order. None of `rows` is in these.
    pub(super) unindexed: Vec<u32>,
}

impl Hits {
    pub(super) fn new(mut rows: Vec<Hit>, mut unindexed: Vec<u32>) -> Self {
        unindexed.sort_unstable();
        unindexed.dedup();
        rows.retain(|(part, _)| unindexed.binary_search(part).is_err());
        rows.sort_unstable();
        rows.dedup();
        Self { rows, unindexed }
    }

    /// Makes parts of some chunks, and hits of those of their listed rows that are no tombstones.
    pub fn of_rows(found: Vec<(Arc<Chunk>, Vec<usize>)>) -> (Vec<Part>, Self) {
        let (mut parts, mut hits) = (Vec::new(), Vec::new());
        for (number, (chunk, rows)) in (0..).zip(found) {
            let visible = rows.into_iter().filter(|&row| !chunk.is_tombstone(row));
            hits.extend(visible.map(|row| (number, row as u16)));
            parts.push(Part::all_live(ChunkRef::Memory(chunk)));
        }
        (parts, Self::new(hits, Vec::new()))
    }

    /// Every row of the parts.
    pub fn all(parts: &[Part]) -> Self {
        Self { rows: Vec::new(), unindexed: (0..parts.len() as u32).collect() }
    }

    /// About `rows` visible rows of `bytes_max` bytes, evenly spaced in at most `chunks` evenly spaced parts.
    pub fn sample(parts: &[Part], chunks: usize, rows: usize, bytes_max: u64) -> Self {
        let step = parts.len().div_ceil(chunks).max(1);
        let chosen = || (0..).zip(parts).skip(step / 2).step_by(step);
        let all: usize = chosen().map(|(_, part)| part.chunk.rows()).sum();
        let bytes: u64 = chosen().map(|(_, part)| part.chunk.bytes()).sum();
        // An odd spacing is less likely to follow a pattern in the rows.
        let spacing = (all / rows).max((bytes / bytes_max) as usize) | 1;
        let mut rows = Vec::new();
        for (number, part) in chosen() {
            let visible = part.visible();
            let first_from = |start: usize| {
                (start..visible.len().min(start + spacing)).find(|&row| visible.value(row))
            };
            rows.extend(
                (0..visible.len())
                    .step_by(spacing)
                    .filter_map(first_from)
                    .map(|row| (number, row as u16)),
            );
        }
        Self { rows, unindexed: Vec::new() }
    }

    fn has(&self, hit: &Hit) -> bool {
        self.rows.binary_search(hit).is_ok() || self.unindexed.binary_search(&hit.0).is_ok()
    }

    pub(super) fn and(self, other: Self) -> Self {
        let rows = self.rows.iter().chain(&other.rows).filter(|it| self.has(it) && other.has(it));
        let unindexed =
            self.unindexed.iter().filter(|it| other.unindexed.binary_search(it).is_ok());
        Self::new(rows.copied().collect(), unindexed.copied().collect())
    }

    /// Leaves out the parts that lack the index.
    pub fn indexed(&self) -> Self {
        Self { rows: self.rows.clone(), unindexed: Vec::new() }
    }

    /// At least the number of rows.
    pub fn count(&self, parts: &[Part]) -> usize {
        self.rows.len()
            + self.unindexed.iter().map(|&it| parts[it as usize].live_rows).sum::<usize>()
    }

    /// An estimate of the size of the whole rows.
    pub fn bytes(&self, parts: &[Part]) -> u64 {
        let of_rows = |rows: &[Hit]| {
            let chunk = &parts[rows[0].0 as usize].chunk;
            chunk.bytes() * rows.len() as u64 / chunk.rows() as u64
        };
        let whole = self.unindexed.iter().map(|&part| parts[part as usize].chunk.bytes());
        self.by_part().map(of_rows).chain(whole).sum()
    }

    fn by_part(&self) -> impl Iterator<Item = &[Hit]> {
        self.rows.chunk_by(|a, b| a.0 == b.0)
    }

    /// The parts that have hits.
    pub fn parts<'a>(&self, parts: &'a [Part]) -> impl Iterator<Item = &'a Part> {
        let numbers = self.by_part().map(|rows| rows[0].0).chain(self.unindexed.iter().copied());
        numbers.map(|part| &parts[part as usize])
    }

    /// Returns those parts, with only the hits live.
    pub fn narrow(&self, parts: &[Part]) -> Vec<Part> {
        let narrow = |rows: &[Hit]| {
            let chunk = parts[rows[0].0 as usize].chunk.clone();
            let mut live = BooleanBufferBuilder::new(chunk.rows());
            live.append_n(chunk.rows(), false);
            rows.iter().for_each(|&(_, row)| live.set_bit(row.into(), true));
            Part { chunk, live: live.finish(), live_rows: rows.len() }
        };
        let whole = self.unindexed.iter().map(|&part| parts[part as usize].clone());
        self.by_part().map(narrow).chain(whole).collect()
    }

    /// Copies the hits' cells of some columns, in these plain types. Also returns the number of rows.
    pub async fn fetch(
        &self,
        parts: &[Part],
        columns: &[usize],
        types: &[&DataType],
        reader: &Reader,
    ) -> Result<(usize, Vec<ArrayRef>)> {
        let (mut picks, mut count) = (Vec::with_capacity(self.rows.len()), 0);
        for rows in self.by_part() {
            picks.extend(rows.iter().map(|&(_, row)| Pick::new(count, row.into())));
            count += 1;
        }
        for (source, &part) in (count..).zip(&self.unindexed) {
            picks.extend(
                parts[part as usize].visible().set_indices().map(|row| Pick::new(source, row)),
            );
        }
        if picks.is_empty() {
            return Ok((0, types.iter().map(|ty| new_empty_array(ty)).collect()));
        }
        let resident = self.parts(parts).map(|part| part.chunk.resident_columns(columns, reader));
        let sources: Vec<_> = match resident.collect() {
            Some(sources) => sources,
            None => {
                let loads = self.parts(parts).map(|part| part.chunk.load_columns(columns, reader));
                stream::iter(Vec::from_iter(loads))
                    .buffered(4 * LOADS_AT_ONCE)
                    .try_collect()
                    .await?
            }
        };
        let column = |(&column, ty): (&usize, &&DataType)| {
            let cells: Vec<_> = sources.iter().map(|source| source.get(column).as_ref()).collect();
            Ok(plain(&gather_widened(ty, &cells, &picks)?, ty))
        };
        Ok((picks.len(), columns.iter().zip(types).map(column).collect::<Result<_>>()?))
    }
}
