//! The identity of a row in a table without a key.
//!
//! Such a row never changes. It is deleted by a tombstone that has the row's id, and an UPDATE is a
//! delete and an insert. The id is the position and the ordinal of the event that made the row, so
//! it takes no space, and survives compaction. Only tombstones and copied rows store their ids.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryArray, new_null_array};
use arrow::buffer::Buffer;
use xxhash_rust::xxh3::xxh3_64;

use super::versions::CellVersions;
use super::{CHUNK_ROWS_MAX, Chunk, Delete, Deletes};
use crate::{Micros, Position, Schema};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId {
    /// How often the row has been copied from one log to another. It keeps the ids of copied rows
    /// apart from those that the table's own log gives out.
    copies: u32,
    position: u64,
    ordinal: u32,
}

/// In place of `copies`, this marks an id whose `position` counts back from the tombstone's entry.
const RELATIVE: u32 = u32::MAX;

impl RowId {
    /// Reads an array that [`Chunk::row_ids`] has made.
    pub fn all_in(array: &dyn Array) -> Vec<Self> {
        let ids = array.as_fixed_size_binary();
        (0..ids.len()).map(|row| Self::read(ids.value(row))).collect()
    }

    fn read(bytes: &[u8]) -> Self {
        Self::from_bits(u128::from_be_bytes(bytes.try_into().expect("an id has 16 bytes")))
    }

    pub fn from_bits(bits: u128) -> Self {
        Self { copies: (bits >> 96) as u32, position: (bits >> 32) as u64, ordinal: bits as u32 }
    }

    fn bytes(self) -> [u8; 16] {
        self.bits().to_be_bytes()
    }

    pub fn bits(self) -> u128 {
        let Self { copies, position, ordinal } = self;
        u128::from(copies) << 96 | u128::from(position) << 32 | u128::from(ordinal)
    }

    /// Returns those of the sorted `ids` that lie between two others, both included.
    pub(crate) fn within(ids: &[Self], (least, greatest): (Self, Self)) -> &[Self] {
        &ids[ids.partition_point(|id| *id < least)..ids.partition_point(|id| *id <= greatest)]
    }

    pub fn hash(self) -> u64 {
        xxh3_64(&self.bytes())
    }

    /// Whether the row was made by an entry of this table's log that comes after `position`.
    pub fn is_after(self, position: Position) -> bool {
        self.copies == 0 && self.position > position.0
    }

    /// Names the row by its distance from the entry at `position`. A transaction deletes its own
    /// rows that way, because only their commit decides their positions.
    pub fn relative_to(self, position: Position) -> Self {
        Self { copies: RELATIVE, position: position.0 - self.position, ..self }
    }

    /// The inverse of [`Self::relative_to`]. Any other id stays as it is.
    pub(crate) fn seen_from(self, position: Position) -> Self {
        match self.copies {
            RELATIVE => {
                Self { copies: 0, position: position.0.saturating_sub(self.position), ..self }
            }
            _ => self,
        }
    }
}

/// The ids of rows that store none, in the Arrow type of a UUID.
pub(crate) fn implied_ids(positions: &[u64], ordinals: &[u32]) -> ArrayRef {
    let id = |(&position, &ordinal)| RowId { copies: 0, position, ordinal };
    Arc::new(id_array(positions.iter().zip(ordinals).map(id)))
}

pub(crate) fn id_array(ids: impl Iterator<Item = RowId>) -> FixedSizeBinaryArray {
    FixedSizeBinaryArray::new(16, Buffer::from_vec(ids.flat_map(RowId::bytes).collect()), None)
}

impl Chunk {
    fn implied_id(&self, row: usize) -> RowId {
        RowId { copies: 0, position: self.positions[row], ordinal: self.ordinals[row] }
    }

    #[inline]
    pub(crate) fn row_id(&self, row: usize) -> RowId {
        self.ids.as_ref().map_or_else(|| self.implied_id(row), |ids| RowId::read(ids.value(row)))
    }

    /// The row's id, unless its position and its ordinal imply it.
    pub(crate) fn stored_id(&self, row: usize) -> Option<RowId> {
        Some(self.row_id(row)).filter(|id| *id != self.implied_id(row))
    }

    /// The ids of all rows, in the Arrow type of a UUID.
    pub fn row_ids(&self) -> ArrayRef {
        let implied = || implied_ids(&self.positions, &self.ordinals);
        self.ids.clone().map_or_else(implied, |ids| Arc::new(ids))
    }

    pub(crate) fn with_ids(self, change: impl Fn(RowId) -> RowId) -> Self {
        let ids = id_array((0..self.rows()).map(|row| change(self.row_id(row))));
        Self { ids: Some(ids), id_range: Default::default(), ..self }
    }

    /// Stores the rows' ids, so that they keep them when a `put` gives them new positions.
    pub fn with_copied_ids(self) -> Self {
        self.with_ids(|id| RowId { copies: id.copies.min(RELATIVE - 2) + 1, ..id })
    }

    /// Lets the rows take their ids from the positions that a `put` gives them.
    pub fn without_ids(self) -> Self {
        Self { ids: None, id_range: Default::default(), ..self }
    }

    pub(crate) fn id_range(&self) -> (RowId, RowId) {
        *self.id_range.get_or_init(|| {
            let all = (0..self.rows()).map(|row| self.row_id(row));
            all.fold((self.row_id(0), self.row_id(0)), |(least, greatest), id| {
                (least.min(id), greatest.max(id))
            })
        })
    }

    /// Makes the tombstones that delete these rows of a table without a key.
    pub fn tombstones(schema: &Schema, ids: &[RowId], now: Micros) -> Vec<Self> {
        let chunk = |ids: &[RowId]| {
            let nulls =
                schema.columns.iter().map(|column| new_null_array(&column.ty.arrow(), ids.len()));
            let delete = (true, Some(Delete { version: 0, committed_at: now }));
            let deletes = Deletes::collect(std::iter::repeat_n(delete, ids.len()));
            let (positions, ordinals) = (vec![0; ids.len()].into(), vec![0; ids.len()].into());
            let chunk = Self::new(
                schema,
                nulls.collect(),
                CellVersions::default(),
                positions,
                ordinals,
                deletes,
            );
            Self { ids: Some(id_array(ids.iter().copied())), ..chunk }
        };
        ids.chunks(CHUNK_ROWS_MAX).map(chunk).collect()
    }
}
