//! What is known of a segment without reading a block: its fields, and the zone maps of its chunks.

mod batches;

use std::collections::{BTreeMap, HashMap};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};

use super::key_pages::{self, Geometry, Place};
use crate::chunk::index_builder::{IndexBuilder, PAGE_ENTRIES};
use crate::chunk::{Outline, Zone};
use crate::encoding::reduce_bit_width;
use crate::gather::{Pick, gather_blanked};
use crate::secondary::page::{PageOutline, StoredIndex};
use crate::{Chunk, ColumnId, IndexExpressions, Layout, Result, Schema, Value};

/// One field of one chunk.
#[derive(Clone, Debug, PartialEq)]
struct Block {
    /// Only the table's own columns have one.
    zone: Zone,
    /// The first field of the chunk that has the very same cells. Cell versions often do.
    same_as: u16,
    /// Whether the chunk has the field in a compact encoding.
    is_compact: bool,
}

#[derive(Debug)]
pub struct Summary {
    fields: SchemaRef,
    /// The ids of the table's columns, which are the first fields.
    columns: Vec<ColumnId>,
    chunks: Vec<Outline>,
    blocks: Vec<Block>,
    /// The number of each chunk's first row, and last the number of rows.
    starts: Vec<usize>,
    has_key: bool,
    indexes: Vec<StoredIndex>,
}

impl Summary {
    fn new(
        fields: SchemaRef,
        chunks: Vec<Outline>,
        blocks: Vec<Block>,
        has_key: bool,
        indexes: Vec<StoredIndex>,
    ) -> Self {
        let id = |name: &str| name.strip_prefix('c')?.parse().ok().map(ColumnId);
        let columns = fields.fields().iter().map_while(|field| id(field.name())).collect();
        let mut starts = vec![0];
        chunks.iter().for_each(|chunk| starts.push(starts[starts.len() - 1] + chunk.rows));
        Self { fields, columns, chunks, blocks, starts, has_key, indexes }
    }

    /// The summary of a file that has no rows, and only the pages of a run.
    pub(crate) fn of_pages(pages: Vec<PageOutline>) -> Self {
        // An Arrow batch needs a column.
        let fields = arrow::datatypes::Schema::new(vec![arrow::datatypes::Field::new(
            "none",
            DataType::Null,
            true,
        )]);
        Self::new(
            fields.into(),
            Vec::new(),
            Vec::new(),
            false,
            vec![StoredIndex { fingerprint: 0, pages }],
        )
    }

    pub(crate) fn only_pages(&self) -> &[PageOutline] {
        &self.indexes[0].pages
    }

    pub fn fields(&self) -> &SchemaRef {
        &self.fields
    }

    /// Makes the summary share its list of fields with another, if the two lists are equal.
    pub fn share_fields(&mut self, other: &SchemaRef) {
        if self.fields == *other {
            self.fields = other.clone();
        }
    }

    pub fn chunks(&self) -> usize {
        self.chunks.len()
    }

    pub fn rows(&self) -> usize {
        self.starts[self.chunks.len()]
    }

    /// The memory that the summary takes for each chunk.
    pub(crate) fn bytes_per_chunk(&self) -> usize {
        // The storage layer keeps about as much again for each block.
        let pages = self.indexes.iter().flat_map(|index| &index.pages);
        let pages: usize =
            pages.map(|it| 2 * size_of_val(it) + it.first.len() + it.last.len()).sum();
        size_of::<Outline>() + 2 * self.width() * size_of::<Block>() + pages / self.chunks.len()
    }

    pub(crate) fn outline(&self, chunk: usize) -> &Outline {
        &self.chunks[chunk]
    }

    pub fn chunk_rows(&self, chunk: usize) -> usize {
        self.chunks[chunk].rows
    }

    fn width(&self) -> usize {
        self.fields.fields().len()
    }

    /// The numbers of the key pages' blocks. They follow those of the chunks.
    pub fn key_pages(&self) -> Range<usize> {
        let pages = if self.has_key { Geometry::of(self.rows()).pages() } else { 0 };
        self.blocks.len()..self.blocks.len() + pages
    }

    /// The index with this fingerprint, and the numbers of its pages' blocks.
    pub(crate) fn index(&self, fingerprint: u64) -> Option<(&StoredIndex, Range<usize>)> {
        let nth = self.indexes.iter().position(|index| index.fingerprint == fingerprint)?;
        let before: usize = self.indexes[..nth].iter().map(|index| index.pages.len()).sum();
        let (index, start) = (&self.indexes[nth], self.key_pages().end + before);
        Some((index, start..start + index.pages.len()))
    }

    pub fn index_pages(&self, fingerprint: u64) -> Option<Range<usize>> {
        Some(self.index(fingerprint)?.1)
    }

    /// Whether another summary of the same rows has the same outline of an index.
    pub fn has_same_index(&self, other: &Self, fingerprint: u64) -> bool {
        self.index(fingerprint).map(|it| it.0) == other.index(fingerprint).map(|it| it.0)
    }

    /// The number of the block that has a chunk's field.
    pub(crate) fn block(&self, chunk: usize, field: usize) -> usize {
        chunk * self.width() + usize::from(self.blocks[chunk * self.width() + field].same_as)
    }

    /// The chunk and the field of a block, unless it is a page.
    pub fn owner(&self, block: usize) -> Option<(usize, usize)> {
        (block < self.blocks.len()).then(|| (block / self.width(), block % self.width()))
    }

    /// The blocks that make up a chunk, one for each field. Some may be the same.
    pub fn blocks_of(&self, chunk: usize) -> Vec<usize> {
        (0..self.width()).map(|field| self.block(chunk, field)).collect()
    }

    /// Whether a block is ever read, and not only the earlier one that it equals.
    pub fn is_distinct(&self, block: usize) -> bool {
        self.owner(block).is_none_or(|(chunk, field)| self.block(chunk, field) == block)
    }

    /// Returns `None` for a column that was added after the segment was written.
    pub(crate) fn field_of(&self, column: ColumnId) -> Option<usize> {
        self.columns.iter().position(|id| *id == column)
    }

    pub(crate) fn hidden_field(&self, name: &str) -> Option<usize> {
        self.fields.fields().iter().rposition(|field| field.name() == name)
    }

    pub(crate) fn zone(&self, chunk: usize, field: usize) -> &Zone {
        &self.blocks[chunk * self.width() + field].zone
    }

    #[inline]
    pub(crate) fn place(&self, row: usize) -> Place {
        let chunk = self.starts.partition_point(|&start| start <= row) - 1;
        (chunk, row - self.starts[chunk])
    }

    /// A range that has all values of a column, if those are integers.
    pub(crate) fn integer_range(&self, column: ColumnId) -> RangeInclusive<i64> {
        let (mut least, mut greatest) = (i64::MAX, i64::MIN);
        for chunk in 0..self.chunks.len() {
            match self.field_of(column).map(|field| &self.zone(chunk, field).bounds) {
                Some(&[Value::Integer(low), Value::Integer(high)]) => {
                    (least, greatest) = (least.min(low), greatest.max(high));
                }
                _ => return i64::MIN..=i64::MAX,
            }
        }
        least..=greatest
    }

    /// Gives a field that was read from Parquet the encoding that it had in its chunk.
    pub fn encoded(&self, block: usize, plain: ArrayRef) -> Result<ArrayRef> {
        let (ty, is_compact) = (plain.data_type(), self.blocks[block].is_compact);
        // Decoded text points into Parquet's pages, and has other bytes between its values.
        if !is_compact && !matches!(ty, DataType::Utf8View | DataType::BinaryView) {
            return Ok(plain);
        }
        let picks: Vec<_> = (0..plain.len()).map(|row| Pick::new(0, row)).collect();
        Ok(reduce_bit_width(gather_blanked(ty, &[&plain], &picks)?))
    }

    /// Makes a chunk from the arrays of [`Self::blocks_of`].
    pub fn assemble(&self, schema: &Schema, arrays: Vec<ArrayRef>) -> Result<Chunk> {
        let named = self.fields.fields().iter().zip(arrays);
        let named = named.map(|(field, array)| (field.name(), array, true));
        Chunk::from_batch(schema, &RecordBatch::try_from_iter_with_nullable(named)?)
    }
}

/// Makes a segment's summary and its blocks, one chunk at a time.
pub struct SummaryBuilder {
    layout: Layout,
    chunks: Vec<Outline>,
    blocks: Vec<Block>,
    hashes: Vec<u64>,
    /// The indexes so far, by fingerprint. One whose expression fails for any row is left out.
    indexes: BTreeMap<u64, IndexBuilder>,
}

impl SummaryBuilder {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            chunks: Vec::new(),
            blocks: Vec::new(),
            hashes: Vec::new(),
            indexes: BTreeMap::new(),
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Returns the chunk's blocks, with `None` for each that equals an earlier one.
    pub fn add(&mut self, schema: &Schema, chunk: &Chunk) -> Vec<Option<ArrayRef>> {
        let (mut firsts, mut distinct) = (HashMap::new(), Vec::new());
        let fields = self.layout.schema.fields().iter();
        for (number, (array, field)) in chunk.fields(&self.layout).iter().zip(fields).enumerate() {
            let (mut same_as, mut zone) = (number, Zone::UNKNOWN);
            match schema.columns.get(number) {
                Some(column) => zone = chunk.zone(number, &column.ty).clone(),
                None => same_as = *firsts.entry(Arc::as_ptr(array).addr()).or_insert(number),
            }
            let is_compact = array.data_type() != field.data_type();
            self.blocks.push(Block { zone, same_as: same_as as u16, is_compact });
            distinct.push((same_as == number).then(|| array.clone()));
        }
        self.chunks.push(Outline::of(schema, chunk));
        self.hashes.extend(chunk.keys.hashes());
        distinct
    }

    /// Adds the last chunk to the schema's indexes. Call it after every [`Self::add`], or never.
    pub fn add_to_indexes(
        &mut self,
        schema: &Schema,
        chunk: &Chunk,
        expressions: &dyn IndexExpressions,
    ) {
        let definitions =
            BTreeMap::from_iter(schema.index_fingerprints().iter().zip(&schema.indexes));
        if self.chunks.len() == 1 {
            self.indexes = definitions.keys().map(|&&it| (it, IndexBuilder::default())).collect();
        }
        self.indexes
            .retain(|it, builder| builder.add(definitions[it], schema, chunk, expressions).is_ok());
    }

    /// The memory that building the indexes takes.
    pub fn index_bytes(&self) -> u64 {
        self.indexes.values().map(IndexBuilder::bytes).sum()
    }

    /// Returns the summary, and the blocks of all pages.
    pub fn finish(self) -> (Summary, Vec<ArrayRef>) {
        let has_key = !self.hashes.is_empty();
        let mut pages = if has_key { key_pages::build(&self.hashes) } else { Vec::new() };
        let mut indexes = Vec::new();
        for (fingerprint, builder) in self.indexes {
            let (outlines, blocks): (_, Vec<_>) = builder.finish(PAGE_ENTRIES).into_iter().unzip();
            indexes.push(StoredIndex { fingerprint, pages: outlines });
            pages.extend(blocks);
        }
        (Summary::new(self.layout.schema, self.chunks, self.blocks, has_key, indexes), pages)
    }
}
