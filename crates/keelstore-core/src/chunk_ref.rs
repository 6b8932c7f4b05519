//! A chunk that is either in memory or in a segment.
//!
//! Its outline and its zone maps are always at hand. Its cells may first have to be loaded, and a caller
//! should keep them only while it works on them, because the cache cannot evict what is in use.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, NullArray, UInt64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{UInt32Type, UInt64Type};

use crate::bucket::micros;
use crate::chunk::versions::Groups;
use crate::chunk::{Outline, POSITION, Shape, Zone, implied_ids};
use crate::{
    Chunk, ColumnBuilder, ColumnType, Error, Micros, Position, ROW_ID, Reader, Result, RowId,
    Schema, Segment, SegmentId, Summary, Value, size,
};

#[derive(Clone, Debug)]
pub enum ChunkRef {
    Memory(Arc<Chunk>),
    Stored(Arc<StoredChunk>),
}

/// A segment's chunk, read under a schema that may be later than the segment's.
#[derive(Debug)]
pub struct StoredChunk {
    pub segment: Arc<dyn Segment>,
    pub index: usize,
    schema: Arc<Schema>,
}

/// Some columns of a chunk, by their indexes in the table. After the table's own columns come two more:
/// the rows' ids, and their positions.
pub struct Columns {
    pub rows: usize,
    arrays: Vec<(usize, ArrayRef)>,
}

impl Columns {
    /// Returns a column that was asked for. It may have any encoding, or a narrower type.
    pub fn get(&self, column: usize) -> &ArrayRef {
        &self.arrays.iter().find(|it| it.0 == column).expect("it was asked for").1
    }
}

impl StoredChunk {
    fn summary(&self) -> &Summary {
        self.segment.summary()
    }

    fn outline(&self) -> &Outline {
        self.summary().outline(self.index)
    }

    fn field_of(&self, column: usize) -> Option<usize> {
        self.summary().field_of(self.schema.columns[column].id)
    }

    fn earlier(&self, column: usize, rows: usize) -> Result<ArrayRef> {
        let missing = || Error::corrupt(format!("{:?} lacks a column of its table", self.segment));
        self.schema.earlier(column, rows).ok_or_else(missing)
    }

    /// The fields that a column is made from.
    fn fields_for(&self, column: usize) -> Range<usize> {
        let hidden = |name| self.summary().hidden_field(name);
        let (first, count) = match column.checked_sub(self.schema.columns.len()) {
            None => (self.field_of(column), 1),
            Some(0) if hidden(ROW_ID).is_some() => (hidden(ROW_ID), 1),
            Some(0) => (hidden(POSITION), 2),
            Some(_) => (hidden(POSITION), 1),
        };
        first.map_or(0..0, |first| first..first + count)
    }

    fn blocks_for(&self, columns: &[usize]) -> Vec<usize> {
        let fields = columns.iter().flat_map(|&column| self.fields_for(column));
        fields.map(|field| self.summary().block(self.index, field)).collect()
    }

    /// Makes columns from the arrays of [`Self::blocks_for`].
    fn columns_from(&self, columns: &[usize], mut blocks: &[ArrayRef]) -> Result<Columns> {
        let (rows, mut arrays) = (self.outline().rows, Vec::with_capacity(columns.len()));
        for &column in columns {
            let own;
            (own, blocks) = blocks.split_at(self.fields_for(column).len());
            let array = match own {
                [] => self.earlier(column, rows)?,
                [array] => array.clone(),
                [positions, ordinals, ..] => implied_ids(
                    positions.as_primitive::<UInt64Type>().values(),
                    ordinals.as_primitive::<UInt32Type>().values(),
                ),
            };
            arrays.push((column, array));
        }
        Ok(Columns { rows, arrays })
    }

    /// See [`ChunkRef::identities`].
    async fn identities(&self, reader: &Reader) -> Result<Arc<Chunk>> {
        let (summary, schema, rows) = (self.summary(), &self.schema, self.outline().rows);
        let wanted = schema.key_columns().iter().copied().chain(schema.time_column());
        let wanted: Vec<_> = wanted.collect();
        let first = summary.hidden_field(POSITION).expect("every segment has it");
        let hidden = &summary.fields().fields()[first..];
        let mut blocks = self.blocks_for(&wanted);
        blocks.extend((first..first + hidden.len()).map(|field| summary.block(self.index, field)));
        let mut arrays = self.segment.blocks(blocks, reader).await?;
        let state = arrays.split_off(arrays.len() - hidden.len());
        let mut columns = vec![Arc::new(NullArray::new(rows)) as ArrayRef; schema.columns.len()];
        for (column, array) in self.columns_from(&wanted, &arrays)?.arrays {
            columns[column] = array;
        }
        let named = hidden.iter().map(|field| field.name().as_str()).zip(&state).collect();
        let chunk = Chunk::with_hidden_state(schema, columns, Default::default(), &named);
        chunk.map(Arc::new).ok_or_else(|| Error::corrupt("its hidden columns cannot be read"))
    }
}

impl From<Chunk> for ChunkRef {
    fn from(chunk: Chunk) -> Self {
        Self::Memory(Arc::new(chunk))
    }
}

impl ChunkRef {
    /// All the chunks of a segment.
    pub fn all_of(segment: &Arc<dyn Segment>, schema: &Arc<Schema>) -> impl Iterator<Item = Self> {
        (0..segment.summary().chunks()).map(|index| {
            let (segment, schema) = (segment.clone(), schema.clone());
            Self::Stored(Arc::new(StoredChunk { segment, index, schema }))
        })
    }

    /// Returns `None` for a chunk in a segment.
    #[inline]
    pub fn in_memory(&self) -> Option<&Arc<Chunk>> {
        if let Self::Memory(chunk) = self { Some(chunk) } else { None }
    }

    pub fn stored(&self) -> Option<&StoredChunk> {
        if let Self::Stored(stored) = self { Some(stored) } else { None }
    }

    pub fn segment_id(&self) -> Option<SegmentId> {
        Some(self.stored()?.segment.id())
    }

    fn either<'a, T>(
        &'a self,
        in_memory: impl FnOnce(&'a Chunk) -> T,
        stored: impl FnOnce(&'a Outline) -> T,
    ) -> T {
        match self {
            Self::Memory(chunk) => in_memory(chunk),
            Self::Stored(chunk) => stored(chunk.outline()),
        }
    }

    pub fn rows(&self) -> usize {
        self.either(Chunk::rows, |it| it.rows)
    }

    /// The size of the cells in memory.
    pub fn bytes(&self) -> u64 {
        self.either(Chunk::memory_bytes, |it| it.bytes)
    }

    /// A bit is set for each tombstone. Returns `None` if no row has a delete.
    pub fn tombstones(&self) -> Option<&BooleanBuffer> {
        self.either(|it| Some(&it.deletes.as_ref()?.tombstones), |it| it.tombstones.as_ref())
    }

    pub(crate) fn delete_times(&self) -> Option<(Micros, Micros)> {
        self.either(Chunk::delete_times, |it| it.delete_times)
    }

    /// The lowest and the highest position of a row.
    pub fn position_range(&self) -> (Position, Position) {
        self.either(Chunk::position_range, |it| (it.oldest, it.newest))
    }

    /// The position and the ordinal of the first row.
    pub(crate) fn first(&self) -> (u64, u32) {
        self.either(|it| (it.positions[0], it.ordinals[0]), |it| it.first)
    }

    pub(crate) fn id_range(&self) -> (RowId, RowId) {
        self.either(Chunk::id_range, |it| it.ids)
    }

    /// An upper bound on the size of any row.
    pub(crate) fn size_bound(&self) -> usize {
        let Self::Stored(stored) = self else { return self.either(|it| it.size_bound, |_| 0) };
        let columns = stored.schema.columns.iter().enumerate();
        let added =
            columns.filter(|(at, it)| it.earlier.is_some() && stored.field_of(*at).is_none());
        let added: Vec<_> = added.filter_map(|(at, _)| stored.schema.earlier(at, 1)).collect();
        stored.outline().size_bound + size::total(added.iter().map(AsRef::as_ref))
    }

    /// Returns the zone map of a column whose present type is `ty`.
    pub fn zone(&self, column: usize, ty: &ColumnType) -> Zone {
        let stored = match self {
            Self::Memory(chunk) => return chunk.zone(column, ty).clone(),
            Self::Stored(stored) => stored,
        };
        let Some(field) = stored.field_of(column) else {
            let zone = stored.earlier(column, 1).map_or(Zone::UNKNOWN, |one| Zone::of(&one, ty));
            return Zone { nulls: zone.nulls * self.rows() as u32, ..zone };
        };
        let zone = stored.summary().zone(stored.index, field);
        let written_as = stored.summary().fields().field(field).data_type();
        match ColumnType::of_arrow(written_as).filter(|_| *written_as != ty.arrow()) {
            None => zone.clone(),
            // Numbers have another order as text.
            Some(_) if ty.arrow() == ColumnType::Text.arrow() => {
                Zone { nulls: zone.nulls, ..Zone::UNKNOWN }
            }
            Some(narrow) => {
                let bounds = ColumnBuilder::collect(&narrow, zone.bounds.clone());
                Zone { nulls: zone.nulls, ..Zone::of(&bounds, ty) }
            }
        }
    }

    /// Whether any row's time may be before a retention cut-off.
    pub(crate) fn may_have_rows_before(&self, schema: &Schema, cut_off: Micros) -> bool {
        let column = schema.time_column().expect("retention needs partition_by");
        let ty = &schema.columns[column].ty;
        let [least, _] = self.zone(column, ty).bounds;
        least != Value::Null && micros(&ColumnBuilder::collect(ty, [least])).value(0) < cut_off.0
    }

    /// What decides the hidden columns that are needed to store the chunk's rows.
    pub(crate) fn shape(&self, schema: &Schema) -> Shape {
        let Self::Stored(stored) = self else {
            return self.either(Chunk::shape, |_| unreachable!());
        };
        let summary = stored.summary();
        let block_of = |field| summary.block(stored.index, field);
        Shape {
            groups: Groups::of_fields(schema, summary.fields(), block_of),
            has_deletes: self.tombstones().is_some(),
            has_ids: summary.hidden_field(ROW_ID).is_some(),
        }
    }

    /// Returns the chunk under the later schema `to`. No row is copied or loaded.
    pub(crate) fn altered(&self, from: &Schema, to: &Arc<Schema>) -> Self {
        match self {
            Self::Memory(_) if from == &**to => self.clone(),
            Self::Memory(chunk) => chunk.altered(from, to).into(),
            Self::Stored(stored) => {
                let (segment, schema) = (stored.segment.clone(), to.clone());
                Self::Stored(Arc::new(StoredChunk { segment, index: stored.index, schema }))
            }
        }
    }

    /// Returns all the cells, if that needs no waiting.
    #[inline]
    pub fn resident(&self, reader: &Reader) -> Option<Arc<Chunk>> {
        match self {
            Self::Memory(chunk) => Some(chunk.clone()),
            Self::Stored(it) => it.segment.resident_chunk(it.index, &it.schema, reader),
        }
    }

    /// Loads all the cells.
    pub async fn load(&self, reader: &Reader) -> Result<Arc<Chunk>> {
        if let Some(chunk) = self.resident(reader) {
            return Ok(chunk);
        }
        let StoredChunk { segment, index, schema } = self.stored().expect("it is not in memory");
        let arrays = segment.blocks(segment.summary().blocks_of(*index), reader).await?;
        let chunk = segment.summary().assemble(schema, arrays);
        chunk.map(Arc::new).map_err(|error| error.at(format_args!("{segment:?}")))
    }

    /// Loads what identifies each row: its key, its time, its position, its id and its delete. The other
    /// columns of the result must not be read.
    pub(crate) async fn identities(&self, reader: &Reader) -> Result<Arc<Chunk>> {
        match self {
            Self::Memory(chunk) => Ok(chunk.clone()),
            Self::Stored(stored) => stored.identities(reader).await,
        }
    }

    /// Returns some [`Columns`], if that needs no waiting.
    pub fn resident_columns(&self, columns: &[usize], reader: &Reader) -> Option<Columns> {
        let chunk = match self {
            Self::Memory(chunk) => chunk,
            Self::Stored(stored) => {
                let blocks = stored.segment.resident(&stored.blocks_for(columns), reader)?;
                return stored.columns_from(columns, &blocks).ok();
            }
        };
        let array = |column: usize| match column.checked_sub(chunk.columns.len()) {
            None => chunk.columns[column].clone(),
            Some(0) => chunk.row_ids(),
            Some(_) => Arc::new(UInt64Array::new(chunk.positions.clone(), None)),
        };
        let arrays = columns.iter().map(|&column| (column, array(column))).collect();
        Some(Columns { rows: chunk.rows(), arrays })
    }

    pub async fn load_columns(&self, columns: &[usize], reader: &Reader) -> Result<Columns> {
        let Self::Stored(stored) = self else {
            return Ok(self.resident_columns(columns, reader).expect("it is in memory"));
        };
        let blocks = stored.segment.blocks(stored.blocks_for(columns), reader).await?;
        stored.columns_from(columns, &blocks)
    }
}
