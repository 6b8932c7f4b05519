//! Segments. The durable form is a Parquet file, with a row group for each chunk. Merges and scans
//! read a copy in the cache, which is rebuilt from that file whenever it is missing or damaged.

mod cached;
mod durable;

use std::sync::Arc;

use keelstore_core::{Chunk, Digest, Home, Part, Result, Rewrite, SegmentId};
use xxhash_rust::xxh3::xxh3_64;

use crate::{FileName, SegmentRecord, Table};

/// Writes the next segment of a rewrite that is not done, and gives the rewrite back.
pub(crate) async fn write(
    table: &Table,
    file: FileName,
    mut rewrite: Rewrite,
) -> Result<(SegmentRecord, Vec<Part>, Rewrite)> {
    let (node, schema) = (table.node.clone(), table.schema().clone());
    let encode = move || {
        let (cache, settings) = (&*node.world.cache, &node.settings);
        let stored = Chunk::stored_schema(&schema, rewrite.has_deletes());
        let mut parquet = durable::Writer::new(&stored)?;
        let mut copy = cached::Writer::new(cache, file, &stored)?;
        let (mut rows, mut digest) = (0, Digest::default());
        while rows < settings.segment_rows_max
            && (rows == 0 || copy.bytes() < settings.segment_bytes_max())
            && let Some(chunk) = rewrite.next_chunk()?
        {
            let batch = chunk.to_batch(&stored)?;
            parquet.write(&batch)?;
            copy.write(&batch)?;
            rows += chunk.rows();
            let part = Part::all_live(Arc::new(chunk), Home::Memory);
            digest = digest + Digest::of(&schema, &part.chunk, &part.live);
        }
        let (bytes, cache_bytes) = (parquet.finish()?, copy.finish()?);
        let record = SegmentRecord {
            file,
            bytes: bytes.len() as u64,
            checksum: xxh3_64(&bytes),
            cache_bytes,
            rows: rows as u64,
            live_rows: rows as u64,
            digest,
        };
        Ok((record, bytes, cached::open(cache, file, &schema)?, rewrite))
    };
    let world = &table.node.world;
    let (record, bytes, chunks, rewrite) = match table.node.memory.is_short() {
        // Writers are about to wait for it.
        true => world.pool.run(encode).await?,
        false => world.pool.run_background(encode).await?,
    };
    world.store.put(&file.to_string(), vec![bytes]).await?;
    let id = SegmentId(file.unique);
    let part = |(index, chunk)| Part::all_live(chunk, Home::Segment { id, index });
    Ok((record, chunks.into_iter().enumerate().map(part).collect(), rewrite))
}

/// A segment's chunks, backed by the cache.
pub(crate) async fn open(table: &Table, record: &SegmentRecord) -> Result<Vec<Arc<Chunk>>> {
    let (world, file) = (&table.node.world, record.file);
    let (cache, schema) = (world.cache.clone(), table.schema().clone());
    match world.pool.run(move || cached::open(&*cache, file, &schema)).await {
        Ok(chunks) => return Ok(chunks),
        Err(error) => tracing::info!(cause = ?error.message, "rebuilding a segment's cached copy"),
    }
    let bytes = world.store.get(&file.to_string(), None).await?;
    let (cache, schema, record) = (world.cache.clone(), table.schema().clone(), record.clone());
    let rebuild = move || {
        let (stored, batches) = durable::read(bytes, &record)?;
        let mut copy = cached::Writer::new(&*cache, file, &stored)?;
        for batch in batches {
            copy.write(&batch?)?;
        }
        copy.finish()?;
        cached::open(&*cache, file, &schema)
    };
    world.pool.run(rebuild).await
}

/// A segment's chunks, read from the store into memory.
pub(crate) async fn read(table: &Table, record: &SegmentRecord) -> Result<Vec<Arc<Chunk>>> {
    let world = &table.node.world;
    let bytes = world.store.get(&record.file.to_string(), None).await?;
    let (schema, record) = (table.schema().clone(), record.clone());
    let decode = move || {
        let chunk =
            |batch| Chunk::from_batch(&schema, &batch).map_err(|error| error.at(record.file));
        durable::read(bytes, &record)?.1.map(|batch| chunk(batch?).map(Arc::new)).collect()
    };
    world.pool.run(decode).await
}
