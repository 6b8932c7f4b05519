//! Moves rows to other chunks: into a checkpoint's segments, or from many small chunks into one.
//!
//! A checkpoint's copy of a row is dead if anything has happened to that row since the checkpoint's
//! position. A matching key, version or file offset says nothing, because the key may have been written
//! again with the same version.

use std::sync::Arc;

use super::Shard;
use super::locate::Wanted;
use super::remove::Removal;
use super::slots::Indexed;
use crate::index::Address;
use crate::segment::key_pages;
use crate::{Error, Keys, Part, Position, Result, Rewrite, Schema, SegmentId};

/// The row limits of two size tiers. Chunks below a limit are packed together once there are
/// [`SMALL_CHUNKS_MAX`] of them. Two tiers keep a stream of single-row writes from copying a large
/// chunk again and again.
const SMALL_CHUNK_ROWS: [usize; 2] = [64, 4096];
const SMALL_CHUNKS_MAX: usize = 16;
const SMALL_CHUNK_BYTES: u64 = 2 << 20;

impl Shard {
    /// Switches to a checkpoint at `position`, which this shard has reached or passed. `listed`
    /// names all the checkpoint's segments, and `added` contains the chunks of the new ones, in the
    /// checkpoint's `schema`. Returns how many added rows have changed since the checkpoint, and so
    /// are dead from the start. It reads no segment that the checkpoint has dropped.
    pub async fn adopt(
        &mut self,
        position: Position,
        schema: &Schema,
        listed: &[SegmentId],
        added: Vec<Part>,
    ) -> Result<u64> {
        assert!(position <= self.state.position);
        self.removals.retain(|(at, _)| *at > position);
        let added_rows: u64 = added.iter().map(|part| part.live_rows as u64).sum();
        // After a TRUNCATE, the schema may be one that the old rows do not fit.
        if self.state.truncated_at > position {
            return Ok(added_rows);
        }
        let added = added.into_iter().map(|part| part.altered(schema, &self.schema));
        let mut copies = Self::load(self.with_parts(added.collect()));
        self.catch_up(&mut copies, position).await?;

        // The originals are the rows of the dropped segments, and the older ones in memory.
        let live_before = self.slots.sizes.live_rows;
        let mut dropped: Vec<_> = self.slots.segments.keys().copied().collect();
        dropped.retain(|id| !listed.contains(id));
        let in_memory = self.slots.in_memory();
        for slot in copies.slots.in_use() {
            let slot = self.slots.add(copies.slots.part(slot));
            self.slots.note_expiry(slot, self.state.cut_offs.expired_before, None);
        }
        if self.schema.is_keyed() {
            let ids: Vec<_> = copies.slots.segments.keys().copied().collect();
            self.repoint_index(position, &dropped, &ids).await?;
        }
        dropped.into_iter().for_each(|id| self.slots.remove_segment(id));
        for slot in in_memory {
            let part = self.slots.part(slot);
            let positions = &part.chunk.in_memory().expect("it is listed").positions;
            let rows = part.live.set_indices().filter(|&row| positions[row] <= position.0);
            rows.for_each(|row| self.slots.kill(Address::new(slot, row)));
        }
        if self.slots.sizes.live_rows != live_before {
            return Err(Error::bug("a checkpoint does not have the rows that it replaces"));
        }
        self.oldest_delete = self.slots.oldest_delete();
        Ok(added_rows - copies.slots.sizes.live_rows)
    }

    /// Kills the `copies` whose rows this shard has replaced or removed after `position`.
    async fn catch_up(&mut self, copies: &mut Self, position: Position) -> Result<()> {
        let mut deleted = Vec::new();
        for (at, removal) in &self.removals {
            match removal {
                Removal::Before(cut_off) => copies.retain(*at, *cut_off).await?,
                Removal::Expired(before) => copies.expire(*at, *before).await?,
                Removal::Deleted(ids) => deleted.extend_from_slice(ids),
                Removal::Keys(keys, _) => {
                    copies.kill_keys(keys, (0..keys.len() as u32).collect()).await?;
                }
            }
        }
        deleted.sort_unstable();
        copies.kill_ids(&deleted).await?;
        for slot in if self.schema.is_keyed() { self.slots.in_memory() } else { Vec::new() } {
            let part = self.slots.part(slot);
            let chunk = part.chunk.in_memory().expect("it is listed");
            let newer = part.live.set_indices().filter(|&row| chunk.positions[row] > position.0);
            let newer = newer.map(|row| row as u32).collect();
            copies.kill_keys(&chunk.keys, newer).await?;
        }
        Ok(())
    }

    /// Kills the cold rows that have the distinct keys in these rows of `keys`.
    async fn kill_keys(&mut self, keys: &Keys, rows: Vec<u32>) -> Result<()> {
        let hashes = keys.hashes_of(rows.iter().map(|&row| row as usize));
        let wanted = Wanted { keys, hashes: &hashes, rows: &rows, with_cells: false };
        let found = self.locate(&wanted).await?.found;
        found.iter().filter_map(|it| it.1.address()).for_each(|address| self.slots.kill(address));
        Ok(())
    }

    /// Points the originals' entries at the live rows of the `added` segments. Entries with one tag are
    /// interchangeable, so no key is compared.
    async fn repoint_index(
        &mut self,
        position: Position,
        dropped: &[SegmentId],
        added: &[SegmentId],
    ) -> Result<()> {
        let (slots, index) = (&self.slots, &mut self.index);
        // For each slot, whether all its rows are originals. `None` if only some are.
        let mut are_originals = vec![Some(false); slots.end()];
        for segment in dropped.iter().map(|id| &slots.segments[id]) {
            let has_entries = segment.indexed != Indexed::None;
            segment.slots.iter().for_each(|&slot| are_originals[slot] = Some(has_entries));
        }
        for slot in slots.in_memory() {
            let (oldest, newest) = slots.chunk(slot).position_range();
            are_originals[slot] = Some(newest <= position).filter(|&all| all || oldest > position);
        }
        if are_originals.iter().all(|it| *it == Some(false)) {
            return Ok(());
        }
        let is_original = |at: Address| {
            are_originals[at.slot()].unwrap_or_else(|| {
                let chunk = slots.chunk(at.slot()).in_memory().expect("only such a slot is mixed");
                chunk.positions[at.row()] <= position.0
            })
        };
        let mut indexed = Vec::new();
        for segment in added.iter().map(|id| &slots.segments[id]) {
            let (mut has_hot, mut has_cold) = (false, false);
            let repoint = |tag: u32, place| {
                let address = segment.address(place);
                if slots.is_live(address) {
                    let is_hot = index.repoint(tag.into(), is_original, address).is_some();
                    (has_hot, has_cold) = (has_hot || is_hot, has_cold || !is_hot);
                }
            };
            key_pages::for_each(&segment.segment, repoint).await?;
            indexed.push(match (has_hot, has_cold) {
                (_, false) => Indexed::All,
                (true, true) => Indexed::Some,
                (false, true) => Indexed::None,
            });
        }
        for (id, indexed) in added.iter().zip(indexed) {
            self.slots.segments.get_mut(id).expect("it was added").indexed = indexed;
        }
        Ok(())
    }

    /// Keeps the number of chunks in proportion to the rows, however small the writes are.
    pub(super) async fn pack_small_chunks(&mut self) -> Result<()> {
        for rows_max in SMALL_CHUNK_ROWS {
            let mut small = self.slots.in_memory();
            small.retain(|&slot| self.slots.chunk(slot).rows() < rows_max);
            if small.len() >= SMALL_CHUNKS_MAX {
                small.retain(|&slot| self.slots.chunk(slot).bytes() < SMALL_CHUNK_BYTES);
            }
            if small.len() < SMALL_CHUNKS_MAX {
                continue;
            }
            let mut rewrite = Rewrite::new(Arc::clone(&self.schema), self.slots.parts_of(&small));
            while let Some(chunk) = rewrite.next_chunk().await? {
                let hashes = chunk.keys.hashes();
                let slot = self.slots.add(Part::all_live(chunk.into()));
                for (row, &hash) in hashes.iter().enumerate() {
                    self.index.prefetch(&hashes, row);
                    let is_original = |at: Address| small.binary_search(&at.slot()).is_ok();
                    let original = self.index.repoint(hash, is_original, Address::new(slot, row));
                    assert!(original.is_some(), "a row in memory is indexed");
                }
            }
            small.into_iter().for_each(|slot| self.slots.remove(slot));
        }
        Ok(())
    }
}
