//! Writes a checkpoint's segments, each to the store and to the cache.

use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use keelstore_catalog::{FileName, FormatVersion, SegmentRecord};
use keelstore_core::{ChunkRef, Digest, IndexExpressions, Part, Result, Rewrite};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::CachedFile;
use crate::context::{StorageSettings, TableStorage};
use crate::open::register;
use crate::segment::{ContentsBuilder, NewBlock, SegmentWriter};

/// A segment that is being written.
struct Encoder {
    rewrite: Rewrite,
    parquet: SegmentWriter,
    contents: ContentsBuilder,
    cached: Arc<CachedFile>,
    rows: usize,
    digest: Digest,
}

fn cache(file: &CachedFile, blocks: Vec<NewBlock>) {
    file.write(blocks.into_iter().map(|block| (block.number, block.cached)).collect());
}

impl Encoder {
    async fn add_chunk(mut self, expressions: Arc<dyn IndexExpressions>) -> Result<Self> {
        let chunk = self.rewrite.next_chunk().await?.expect("the rewrite is not done");
        let schema = self.rewrite.schema();
        self.parquet.write(&chunk.to_batch(self.contents.layout())?)?;
        cache(&self.cached, self.contents.add(schema, &chunk)?);
        self.contents.add_to_indexes(schema, &chunk, &*expressions);
        self.rows += chunk.rows();
        self.digest =
            self.digest + Digest::of(schema, &chunk, &BooleanBuffer::new_set(chunk.rows()));
        Ok(self)
    }

    fn is_full(&self, settings: &StorageSettings) -> bool {
        self.rows >= settings.segment_rows_max
            || self.contents.cache_bytes() + self.contents.index_bytes()
                >= settings.segment_bytes_max
    }
}

/// Writes the next segment of an unfinished rewrite. Returns the segment's record and chunks, and
/// the rewrite.
pub(super) async fn write_segment(
    table: &TableStorage,
    file: FileName,
    rewrite: Rewrite,
) -> Result<(SegmentRecord, Vec<Part>, Rewrite)> {
    let (storage, backends) = (&table.storage, &table.storage.backends);
    let (version, in_use) = (storage.write_version(), storage.open.begin_use(file));
    let (cached, fields) = (CachedFile::new(&storage.cache, file), table.last_fields.clone());
    let start = move || {
        let layout = rewrite.layout();
        let (parquet, contents) =
            (SegmentWriter::new(&layout.schema, version)?, ContentsBuilder::new(layout));
        Ok(Encoder { rewrite, parquet, contents, cached, rows: 0, digest: Digest::default() })
    };
    let mut encoder = backends.pool.run(start).await?;
    loop {
        let started = Instant::now();
        encoder = backends.pool.drive(encoder.add_chunk(backends.expressions.clone())).await?;
        if encoder.rewrite.is_done() || encoder.is_full(&storage.settings) {
            break;
        }
        storage.yield_to_queries(started.elapsed()).await;
    }

    let Encoder { rewrite, parquet, contents, cached, rows, digest } = encoder;
    let indexes = rewrite.schema().index_fingerprints().to_vec();
    let indexing_bytes = contents.index_bytes();
    let finish = move || {
        let (mut contents, pages) = contents.finish()?;
        let (bytes, summary) = parquet.finish(&mut contents, &pages, version)?;
        let record = SegmentRecord {
            file,
            bytes: bytes.len() as u64,
            checksum: xxh3_64(&bytes),
            cache_bytes: contents.cache_bytes(),
            rows: rows as u64,
            live_rows: rows as u64,
            digest,
            has_dropped_columns: false,
            summary: (version > FormatVersion::V1).then_some(summary),
            indexes,
            indexing_bytes,
        };
        cache(&cached, pages);
        fields.share(&mut contents.summary);
        let blocks: Vec<_> =
            (0..contents.blocks()).filter(|&it| contents.summary.is_distinct(it)).collect();
        cached.complete(contents);
        // The rows were in memory, so the next query or merge should not have to wait for them.
        cached.open(&blocks);
        Ok((record, bytes, cached))
    };
    let (record, bytes, cached) = backends.pool.run(finish).await?;
    backends.store.put(&file.to_string(), vec![bytes]).await?;
    let segment = register(storage.clone(), cached, None, in_use);
    let parts = ChunkRef::all_of(&segment, rewrite.schema()).map(Part::all_live).collect();
    Ok((record, parts, rewrite))
}
