//! A segment's summary, with the place of each block in the store's file and in the cache's.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::{UInt8Type, UInt64Type};
use bytes::Bytes;
use keelstore_catalog::FormatVersion;
use keelstore_catalog::records::EnvelopeKind;
use keelstore_core::{
    Chunk, Error, IndexExpressions, Layout, Result, Schema, Summary, SummaryBuilder,
};

use xxhash_rust::xxh3::xxh3_64;

use crate::files::{
    Author, ROW_ENVELOPES, enclose_batches, encode_batch, open_batches, with_own_capacity,
};

/// A block's place in the cache starts at a multiple of this, and has at least this many bytes to spare.
/// So the block still fits if another version of Arrow encodes it a little differently.
const CACHE_ALIGNMENT: u64 = 64;
/// An envelope's header and the length of its batch come before the batch, and a checksum after it.
const BEFORE_BATCH: usize = 32;
const AFTER_BATCH: usize = 8;

/// A block in the store's file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredBlock {
    pub bytes: Range<u64>,
    /// The XXH3-64 of those bytes.
    pub checksum: u64,
}

#[derive(Debug)]
pub struct Contents {
    pub summary: Summary,
    /// It is empty for a segment that has no stored summary, and so can only be read whole.
    pub stored: Vec<StoredBlock>,
    /// Where each block starts in the cache's file, and last that file's length.
    offsets: Vec<u64>,
}

impl Contents {
    /// Lays out a file that has only pages. Also returns their blocks, and the file's bytes up to its summary.
    pub fn of_pages(
        summary: Summary,
        pages: Vec<ArrayRef>,
    ) -> Result<(Self, Vec<NewBlock>, Vec<u8>)> {
        let (mut offsets, mut stored, mut file) = (vec![0], Vec::new(), Vec::new());
        for page in &pages {
            let (start, page) = (file.len() as u64, page.as_primitive::<UInt8Type>().values());
            file.extend_from_slice(page);
            stored.push(StoredBlock { bytes: start..file.len() as u64, checksum: xxh3_64(page) });
        }
        let blocks = place(&mut offsets, pages.into_iter().map(Some).collect())?;
        Ok((Self { summary, stored, offsets }, blocks, file))
    }

    pub fn blocks(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn place_in_cache(&self, block: usize) -> Range<u64> {
        self.offsets[block]..self.offsets[block + 1]
    }

    pub fn cache_bytes(&self) -> u64 {
        self.offsets[self.blocks()]
    }

    pub fn encode(&self, version: FormatVersion) -> Result<Vec<u8>> {
        let column = |of: &dyn Fn(usize) -> u64| {
            Arc::new(UInt64Array::from_iter_values((0..self.blocks()).map(of))) as ArrayRef
        };
        let places = RecordBatch::try_from_iter([
            ("start", column(&|block| self.stored[block].bytes.start)),
            ("end", column(&|block| self.stored[block].bytes.end)),
            ("checksum", column(&|block| self.stored[block].checksum)),
            ("cached_end", column(&|block| self.offsets[block + 1])),
        ])?;
        let batches = self.summary.to_batches()?.into_iter().chain([places]);
        let batches = batches.map(|batch| encode_batch(&batch)).collect::<Result<Vec<_>>>()?;
        Ok(enclose_batches(ROW_ENVELOPES, version, batches.concat(), true)?.concat())
    }

    pub fn decode(envelope: &Bytes) -> Result<Self> {
        let damaged = || Error::corrupt("its summary cannot be read");
        let mut batches = open_batches(ROW_ENVELOPES, envelope, Author::Own)?;
        let places = batches.pop().ok_or_else(damaged)?;
        let column = |name| {
            let numbers =
                places.column_by_name(name).and_then(|it| it.as_primitive_opt::<UInt64Type>());
            numbers.map(|numbers| numbers.values().iter().copied()).ok_or_else(damaged)
        };
        let stored = column("start")?.zip(column("end")?).zip(column("checksum")?);
        let stored =
            stored.map(|((start, end), checksum)| StoredBlock { bytes: start..end, checksum });
        Ok(Self {
            summary: Summary::from_batches(&batches)?,
            stored: stored.collect(),
            offsets: [0].into_iter().chain(column("cached_end")?).collect(),
        })
    }
}

/// A block that a [`ContentsBuilder`] has made.
pub struct NewBlock {
    pub number: usize,
    pub array: ArrayRef,
    /// The block's offset in the cache's file, and its bytes there.
    pub cached: (u64, Vec<Bytes>),
}

pub struct ContentsBuilder {
    summary: SummaryBuilder,
    offsets: Vec<u64>,
}

fn place(offsets: &mut Vec<u64>, arrays: Vec<Option<ArrayRef>>) -> Result<Vec<NewBlock>> {
    let mut blocks = Vec::new();
    for array in arrays {
        let (number, mut end) = (offsets.len() - 1, offsets[offsets.len() - 1]);
        if let Some(array) = array {
            let (start, pieces) = (end, cached_block(&array)?);
            end += pieces.iter().map(|piece| piece.len() as u64).sum::<u64>() + CACHE_ALIGNMENT;
            blocks.push(NewBlock { number, array, cached: (start, pieces) });
        }
        offsets.push(end.next_multiple_of(CACHE_ALIGNMENT));
    }
    Ok(blocks)
}

impl ContentsBuilder {
    pub fn new(layout: Layout) -> Self {
        Self { summary: SummaryBuilder::new(layout), offsets: vec![0] }
    }

    pub fn layout(&self) -> &Layout {
        self.summary.layout()
    }

    pub fn cache_bytes(&self) -> u64 {
        self.offsets[self.offsets.len() - 1]
    }

    pub fn add(&mut self, schema: &Schema, chunk: &Chunk) -> Result<Vec<NewBlock>> {
        place(&mut self.offsets, self.summary.add(schema, chunk))
    }

    /// See [`SummaryBuilder::add_to_indexes`].
    pub fn add_to_indexes(
        &mut self,
        schema: &Schema,
        chunk: &Chunk,
        expressions: &dyn IndexExpressions,
    ) {
        self.summary.add_to_indexes(schema, chunk, expressions);
    }

    pub fn index_bytes(&self) -> u64 {
        self.summary.index_bytes()
    }

    /// Also returns the pages of the keys and of the indexes.
    pub fn finish(mut self) -> Result<(Contents, Vec<NewBlock>)> {
        let (summary, pages) = self.summary.finish();
        let pages = place(&mut self.offsets, pages.into_iter().map(Some).collect())?;
        Ok((Contents { summary, stored: Vec::new(), offsets: self.offsets }, pages))
    }
}

/// Encodes a block for the cache: an envelope with one batch of one column.
pub fn cached_block(array: &ArrayRef) -> Result<Vec<Bytes>> {
    let batch = RecordBatch::try_from_iter_with_nullable([("", array.clone(), true)])?;
    enclose_batches([EnvelopeKind::Cache; 2], FormatVersion::NEWEST, encode_batch(&batch)?, false)
}

/// Verifies the block that starts a place in the cache, and returns its cells without copying them.
pub fn open_cached_block(place: &Bytes) -> Option<ArrayRef> {
    let len = u128::from_le_bytes(*place.get(..BEFORE_BATCH)?.last_chunk()?);
    let len = usize::try_from(len).ok()?.checked_add(BEFORE_BATCH + AFTER_BATCH)?;
    let envelope = place.slice_ref(place.get(..len)?);
    let batch = open_batches([EnvelopeKind::Cache; 2], &envelope, Author::Own).ok()?.pop()?;
    Some(with_own_capacity(batch.column(0)))
}
