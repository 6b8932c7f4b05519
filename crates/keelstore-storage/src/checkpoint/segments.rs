//! Writes a checkpoint's segments, each to the store and to the cache, and reads them back.

use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use keelstore_catalog::{FileName, FormatVersion, SegmentRecord};
use keelstore_core::{Chunk, Digest, Home, Layout, Part, Result, Rewrite, Schema};
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::{CachedCopyWriter, open_cached_copy};
use crate::context::{StorageSettings, TableStorage};
use crate::files::Cache;
use crate::segment::{SegmentWriter, decode_segment};

/// A segment that is being written.
struct Encoder {
    rewrite: Rewrite,
    layout: Layout,
    parquet: SegmentWriter,
    copy: CachedCopyWriter,
    rows: usize,
    digest: Digest,
}

impl Encoder {
    fn new(
        cache: &dyn Cache,
        file: FileName,
        rewrite: Rewrite,
        version: FormatVersion,
    ) -> Result<Self> {
        let layout = rewrite.layout();
        let (parquet, copy) = (
            SegmentWriter::new(&layout.schema, version)?,
            CachedCopyWriter::new(cache, file, version)?,
        );
        Ok(Self { rewrite, layout, parquet, copy, rows: 0, digest: Digest::default() })
    }

    fn add_chunk(mut self, schema: &Schema) -> Result<Self> {
        let chunk = self.rewrite.next_chunk()?.expect("the rewrite is not done");
        self.parquet.write(&chunk.to_batch(&self.layout)?)?;
        self.copy.write(schema, &chunk)?;
        self.rows += chunk.rows();
        self.digest =
            self.digest + Digest::of(schema, &chunk, &BooleanBuffer::new_set(chunk.rows()));
        Ok(self)
    }

    fn is_full(&self, settings: &StorageSettings) -> bool {
        self.rows >= settings.segment_rows_max || self.copy.bytes() >= settings.segment_bytes_max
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
    let (cache, schema) = (backends.cache.clone(), rewrite.schema().clone());
    let version = storage.write_version();
    let mut encoder =
        backends.pool.run(move || Encoder::new(&*cache, file, rewrite, version)).await?;
    loop {
        let schema = schema.clone();
        encoder = backends.pool.run(move || encoder.add_chunk(&schema)).await?;
        if encoder.rewrite.is_done() || encoder.is_full(&storage.settings) {
            break;
        }
        storage.yield_to_queries().await;
    }

    let Encoder { rewrite, parquet, copy, rows, digest, .. } = encoder;
    let cache = backends.cache.clone();
    let finish = move || {
        let (bytes, cache_bytes, rows) = (parquet.finish()?, copy.finish()?, rows as u64);
        let (size, checksum) = (bytes.len() as u64, xxh3_64(&bytes));
        let record = SegmentRecord {
            file,
            bytes: size,
            checksum,
            cache_bytes,
            rows,
            live_rows: rows,
            digest,
            has_dropped_columns: false,
        };
        Ok((record, bytes, open_cached_copy(&*cache, file, &schema)?))
    };
    let (record, bytes, chunks) = backends.pool.run(finish).await?;
    backends.store.put(&file.to_string(), vec![bytes]).await?;
    let id = record.id();
    let part = |(index, chunk)| Part::all_live(chunk, Home::Segment { id, index });
    Ok((record, chunks.into_iter().enumerate().map(part).collect(), rewrite))
}

/// A segment's chunks, read from the store into memory.
pub(super) async fn read_stored_segment(
    table: &TableStorage,
    schema: &Arc<Schema>,
    record: &SegmentRecord,
) -> Result<Vec<Arc<Chunk>>> {
    let backends = &table.storage.backends;
    let bytes = backends.store.get(&record.file.to_string(), None).await?;
    let (schema, record) = (schema.clone(), record.clone());
    let decode =
        move || decode_segment(bytes, &record, &schema)?.map(|chunk| chunk.map(Arc::new)).collect();
    backends.pool.run(decode).await
}
