//! A chunk: up to 32,768 stored rows in columns, never changed once made.

pub(crate) mod index_builder;
mod outline;
mod row_id;
mod stored;
pub(crate) mod versions;

use std::collections::HashMap;
use std::sync::OnceLock;

use arrow::array::{Array, ArrayRef, FixedSizeBinaryArray, Int64Array};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::{max, min};

pub(crate) use outline::Outline;
pub use outline::Zone;
pub use row_id::RowId;
pub(crate) use row_id::{id_array, implied_ids};
pub use stored::Layout;
pub(crate) use stored::{POSITION, Shape};

use crate::bucket::micros;
use crate::gather::{Pick, gather_widened};
use crate::{
    ColumnType, IndexExpressions, Keys, Micros, Position, Result, Schema, is_encoding_of, size,
};
use index_builder::IndexBuilder;
use versions::CellVersions;

pub(crate) const CHUNK_ROW_BITS: u32 = 15;
pub(crate) const CHUNK_ROWS_MAX: usize = 1 << CHUNK_ROW_BITS;
/// The limit on the sum of a chunk's row sizes. It is far below what Arrow's 32-bit offsets can
/// address.
pub(crate) const CHUNK_BYTES_MAX: usize = 64 << 20;
/// If a chunk's `size_bound` is at most this, the bound is used as the size of every row, so that
/// no row has to be measured.
const SMALL_ROW_BYTES: usize = CHUNK_BYTES_MAX / CHUNK_ROWS_MAX / 2;

/// What an index is expected to take, once a query has built it.
const INDEX_BYTES_PER_ROW: usize = 8;

/// The delete with the highest version that a row's key has received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Delete {
    pub version: i64,
    pub committed_at: Micros,
}

/// The hidden columns of a chunk in which some key has been deleted.
#[derive(Clone, Debug)]
pub(crate) struct Deletes {
    /// A bit is set if the key has not been written again since its delete, so the row is a
    /// tombstone.
    pub tombstones: BooleanBuffer,
    pub versions: Int64Array,
    pub times: Int64Array,
}

impl Deletes {
    /// Builds the columns from each row's tombstone flag and highest delete. Returns `None` if no
    /// row has a delete.
    pub fn collect(rows: impl Iterator<Item = (bool, Option<Delete>)> + Clone) -> Option<Self> {
        rows.clone().any(|(_, delete)| delete.is_some()).then(|| Self {
            tombstones: rows.clone().map(|(tombstone, _)| tombstone).collect(),
            versions: rows.clone().map(|(_, delete)| Some(delete?.version)).collect(),
            times: rows.map(|(_, delete)| Some(delete?.committed_at.0)).collect(),
        })
    }

    fn none(len: usize) -> Self {
        let nulls = Int64Array::new_null(len);
        Self { tombstones: BooleanBuffer::new_unset(len), versions: nulls.clone(), times: nulls }
    }
}

#[derive(Clone, Debug)]
pub struct Chunk {
    pub(crate) columns: Vec<ArrayRef>,
    pub(crate) versions: CellVersions,
    /// The log position of the event that last changed each row. A position and an ordinal together
    /// identify that event, and so the row.
    pub(crate) positions: ScalarBuffer<u64>,
    pub(crate) ordinals: ScalarBuffer<u32>,
    pub(crate) deletes: Option<Deletes>,
    /// In a table without a key, each row's [`RowId`]. `None` if the positions and ordinals imply them.
    pub(crate) ids: Option<FixedSizeBinaryArray>,
    id_range: OnceLock<(RowId, RowId)>,
    pub(crate) keys: Keys,
    /// An upper bound on the size of any row in the chunk.
    pub(crate) size_bound: usize,
    /// Whether some column's cells are still in the type that it had before it was widened.
    pub(crate) has_narrow_columns: bool,
    zones: Vec<OnceLock<Box<Zone>>>,
    /// The only page of each of the schema's indexes, or `None` if its expression has failed.
    indexes: Vec<OnceLock<Option<ArrayRef>>>,
    position_range: OnceLock<(Position, Position)>,
}

impl Chunk {
    pub(crate) fn new(
        schema: &Schema,
        columns: Vec<ArrayRef>,
        versions: CellVersions,
        positions: ScalarBuffer<u64>,
        ordinals: ScalarBuffer<u32>,
        deletes: Option<Deletes>,
    ) -> Self {
        assert!((1..=CHUNK_ROWS_MAX).contains(&positions.len()));
        Self {
            keys: Keys::new(schema.key_columns().iter().map(|&column| &columns[column])),
            size_bound: size::row_size_bound(columns.iter().map(AsRef::as_ref), 0..positions.len()),
            has_narrow_columns: false,
            ids: None,
            id_range: OnceLock::new(),
            zones: vec![OnceLock::new(); schema.columns.len()],
            indexes: vec![OnceLock::new(); schema.indexes.len()],
            position_range: OnceLock::new(),
            columns,
            versions,
            positions,
            ordinals,
            deletes,
        }
    }

    /// Finishes a chunk whose columns may be from an earlier schema.
    fn noting_narrow_columns(self, schema: &Schema) -> Self {
        let mut columns = self.columns.iter().zip(&schema.columns);
        let has_narrow_columns = columns.any(|(cells, of)| !is_encoding_of(cells, &of.ty.arrow()));
        Self { has_narrow_columns, ..self }
    }

    /// Copies one column's cells of some rows, in the column's present type.
    pub(crate) fn gather_column(
        schema: &Schema,
        column: usize,
        chunks: &[impl std::ops::Deref<Target = Self>],
        picks: &[Pick],
    ) -> Result<ArrayRef> {
        let ty = schema.columns[column].ty.arrow();
        let sources: Vec<_> = chunks.iter().map(|it| it.columns[column].as_ref()).collect();
        gather_widened(&ty, &sources, picks)
    }

    /// Copies rows of other chunks, hidden state included.
    pub(crate) fn gather(schema: &Schema, chunks: &[&Self], picks: &[Pick]) -> Result<Self> {
        let column = |column: usize| {
            Ok(schema.reduce_bit_width(column, Self::gather_column(schema, column, chunks, picks)?))
        };
        let versions: Vec<_> = chunks.iter().map(|chunk| &chunk.versions).collect();
        let rows = picks.iter().map(|pick| (chunks[pick.source()], pick.row()));
        let deletes = rows.clone().map(|(chunk, row)| (chunk.is_tombstone(row), chunk.delete(row)));
        let has_ids = chunks.iter().any(|chunk| chunk.ids.is_some());
        let ids =
            has_ids.then(|| row_id::id_array(rows.clone().map(|(chunk, row)| chunk.row_id(row))));
        let gathered = Self::new(
            schema,
            (0..schema.columns.len()).map(column).collect::<Result<_>>()?,
            CellVersions::gather(schema, &versions, picks)?,
            rows.clone().map(|(chunk, row)| chunk.positions[row]).collect(),
            rows.map(|(chunk, row)| chunk.ordinals[row]).collect(),
            chunks
                .iter()
                .any(|chunk| chunk.has_deletes())
                .then(|| Deletes::collect(deletes))
                .flatten(),
        );
        Ok(Self { ids, ..gathered })
    }

    /// Returns a copy of the chunk in the most compact encodings. It shares no memory with `self`.
    pub fn repacked(&self, schema: &Schema) -> Result<Self> {
        Self::gather(
            schema,
            &[self],
            &(0..self.rows()).map(|row| Pick::new(0, row)).collect::<Vec<_>>(),
        )
    }

    /// Returns the chunk under the later schema `to`. No row is copied.
    pub(crate) fn altered(&self, from: &Schema, to: &Schema) -> Self {
        let old: HashMap<_, _> = from.columns.iter().map(|c| c.id).zip(&self.columns).collect();
        let column = |index: usize| match old.get(&to.columns[index].id) {
            Some(&array) => array.clone(),
            None => to.earlier(index, self.rows()).expect("the column was added"),
        };
        let altered = self.with_columns(from, to, (0..to.columns.len()).map(column).collect());
        altered.noting_narrow_columns(to)
    }

    /// Returns a chunk that has this one's hidden state, and these columns of the schema `to`.
    pub(crate) fn with_columns(&self, from: &Schema, to: &Schema, columns: Vec<ArrayRef>) -> Self {
        let chunk = Self::new(
            to,
            columns,
            self.versions.altered(from, to, self.rows()),
            self.positions.clone(),
            self.ordinals.clone(),
            self.deletes.clone(),
        );
        Self { ids: self.ids.clone(), ..chunk }
    }

    pub fn key_hashes(&self) -> Vec<u64> {
        self.keys.hashes()
    }

    /// Returns the hash of each row's key, or of its id if the table has no key.
    pub(crate) fn identity_hashes(&self, rows: impl Iterator<Item = usize>) -> Vec<u64> {
        match self.keys.has_columns() {
            true => self.keys.hashes_of(rows),
            false => rows.map(|row| self.row_id(row).hash()).collect(),
        }
    }

    /// Relabels rows from another table as rows of the log entry at `position`, with ordinals that
    /// start at `ordinal`.
    pub(crate) fn placed_at(self, position: Position, ordinal: u32) -> Self {
        Self {
            positions: vec![position.0; self.rows()].into(),
            ordinals: (ordinal..ordinal + self.rows() as u32).collect(),
            position_range: (position, position).into(),
            id_range: OnceLock::new(),
            ..self
        }
    }

    /// Returns a bitmap of the rows whose time is before the retention cut-off. Tombstones have no
    /// time, so they are never included.
    pub(crate) fn rows_before(&self, schema: &Schema, cut_off: Micros) -> BooleanBuffer {
        let column = schema.time_column().expect("retention needs partition_by");
        let is_before = |time: Option<i64>| time.is_some_and(|time| time < cut_off.0);

        let times = micros(&self.columns[column]);
        times
            .iter()
            .enumerate()
            .map(|(row, time)| is_before(time) && !self.is_tombstone(row))
            .collect()
    }

    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    /// Returns a column, which may have any encoding or a narrower type. [`crate::plain`] decodes it.
    pub fn column(&self, column: usize) -> &ArrayRef {
        &self.columns[column]
    }

    /// Returns, for each row, the position of the log entry that last changed it.
    pub fn positions(&self) -> &[u64] {
        &self.positions
    }

    /// The lowest and the highest position of a row.
    pub(crate) fn position_range(&self) -> (Position, Position) {
        *self.position_range.get_or_init(|| {
            let all = self.positions.iter().copied();
            (Position(all.clone().fold(u64::MAX, u64::min)), Position(all.fold(0, u64::max)))
        })
    }

    /// The commit times of the earliest and the latest delete.
    pub(crate) fn delete_times(&self) -> Option<(Micros, Micros)> {
        let times = &self.deletes.as_ref()?.times;
        Some((Micros(min(times)?), Micros(max(times)?)))
    }

    pub fn has_deletes(&self) -> bool {
        self.deletes.is_some()
    }

    #[inline]
    pub fn is_tombstone(&self, row: usize) -> bool {
        self.deletes.as_ref().is_some_and(|deletes| deletes.tombstones.value(row))
    }

    #[inline]
    pub(crate) fn delete(&self, row: usize) -> Option<Delete> {
        let deletes = self.deletes.as_ref().filter(|deletes| deletes.versions.is_valid(row))?;
        let committed_at = Micros(deletes.times.value(row));
        Some(Delete { version: deletes.versions.value(row), committed_at })
    }

    /// Returns an upper bound on the row's size. The bound is exact if the chunk may contain rows
    /// large enough to matter.
    #[inline]
    pub(crate) fn row_size_bound(&self, row: usize) -> usize {
        if self.size_bound <= SMALL_ROW_BYTES {
            return self.size_bound;
        }
        size::row_size_bound(self.columns.iter().map(AsRef::as_ref), row..row + 1)
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        let hidden = self.rows()
            * (12 + 16 * (usize::from(self.has_deletes()) + usize::from(self.ids.is_some())));
        let columns: usize = self.columns.iter().map(Array::get_array_memory_size).sum();
        let versions: usize = self.versions.arrays.iter().map(Array::get_array_memory_size).sum();
        (size_of::<Self>()
            + hidden
            + columns
            + versions
            + self.rows() * self.indexes.len() * INDEX_BYTES_PER_ROW) as u64
    }

    /// Returns one of the schema's indexes. It is built on first use, so it costs a write nothing.
    pub(crate) fn index(
        &self,
        schema: &Schema,
        index: usize,
        expressions: &dyn IndexExpressions,
    ) -> Option<&ArrayRef> {
        let build = || {
            let mut builder = IndexBuilder::default();
            builder.add(&schema.indexes[index], schema, self, expressions).ok()?;
            Some(builder.finish(usize::MAX).remove(0).1)
        };
        self.indexes[index].get_or_init(build).as_ref()
    }

    pub(crate) fn has_built_index(&self, index: usize) -> bool {
        self.indexes[index].get().is_some()
    }

    /// Returns the zone map of a column whose present type is `ty`. It is computed on first use, so
    /// columns that no query filters on cost nothing until they are flushed.
    pub(crate) fn zone(&self, column: usize, ty: &ColumnType) -> &Zone {
        self.zones[column].get_or_init(|| Box::new(Zone::of(&self.columns[column], ty)))
    }
}
