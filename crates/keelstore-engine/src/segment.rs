//! Segments. The durable form is a Parquet file, with a row group for each chunk. Merges and scans
//! read a copy in the cache, which is rebuilt from that file whenever it is missing or damaged.

mod cached;
mod durable;

use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use keelstore_core::{Chunk, Digest, ErrorKind, Home, Layout, Part, Result, Rewrite, Schema};
use xxhash_rust::xxh3::xxh3_64;

use crate::body::Body;
use crate::world::Cache;
use crate::{FileName, SegmentRecord, Settings};

/// A segment in the making.
struct Encoder {
    rewrite: Rewrite,
    layout: Layout,
    parquet: durable::Writer,
    copy: cached::Writer,
    rows: usize,
    digest: Digest,
}

impl Encoder {
    fn new(cache: &dyn Cache, file: FileName, rewrite: Rewrite) -> Result<Self> {
        let layout = rewrite.layout();
        let (parquet, copy) =
            (durable::Writer::new(&layout.schema)?, cached::Writer::new(cache, file)?);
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

    fn is_full(&self, settings: &Settings) -> bool {
        self.rows >= settings.segment_rows_max || self.copy.bytes() >= settings.segment_bytes_max()
    }
}

/// Writes the next segment of a rewrite that is not done, and gives the rewrite back.
pub(crate) async fn write(
    table: &Body,
    file: FileName,
    rewrite: Rewrite,
) -> Result<(SegmentRecord, Vec<Part>, Rewrite)> {
    let (node, world) = (&table.node, &table.node.world);
    let (cache, schema) = (world.cache.clone(), rewrite.schema().clone());
    let mut encoder = world.pool.run(move || Encoder::new(&*cache, file, rewrite)).await?;
    loop {
        let schema = schema.clone();
        encoder = world.pool.run(move || encoder.add_chunk(&schema)).await?;
        if encoder.rewrite.is_done() || encoder.is_full(&node.settings) {
            break;
        }
        node.give_way_to_queries().await;
    }

    let Encoder { rewrite, parquet, copy, rows, digest, .. } = encoder;
    let cache = world.cache.clone();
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
        Ok((record, bytes, cached::open(&*cache, file, &schema)?))
    };
    let (record, bytes, chunks) = world.pool.run(finish).await?;
    world.store.put(&file.to_string(), vec![bytes]).await?;
    let id = record.id();
    let part = |(index, chunk)| Part::all_live(chunk, Home::Segment { id, index });
    Ok((record, chunks.into_iter().enumerate().map(part).collect(), rewrite))
}

/// A segment's chunks, backed by the cache.
pub(crate) async fn open(
    table: &Body,
    schema: &Arc<Schema>,
    record: &SegmentRecord,
) -> Result<Vec<Arc<Chunk>>> {
    let (world, file) = (&table.node.world, record.file);
    let (cache, own) = (world.cache.clone(), schema.clone());
    match world.pool.run(move || cached::open(&*cache, file, &own)).await {
        Ok(chunks) => return Ok(chunks),
        Err(error) => {
            // A cluster's node gets every other node's segments in this way.
            let is_usual = table.node.cluster.is_some() && error.kind != ErrorKind::Corrupt;
            if !is_usual {
                tracing::info!(cause = error.message, "rebuilding a segment's cached copy");
            }
        }
    }
    let _turn = table.node.download_turns.acquire().await;
    let bytes = world.store.get(&file.to_string(), None).await?;
    let (cache, schema, record) = (world.cache.clone(), schema.clone(), record.clone());
    let rebuild = move || {
        let chunks = durable::read(bytes, &record, &schema)?;
        let mut copy = cached::Writer::new(&*cache, file)?;
        for chunk in chunks {
            copy.write(&schema, &chunk?)?;
        }
        copy.finish()?;
        cached::open(&*cache, file, &schema)
    };
    world.pool.run(rebuild).await
}

/// A segment's chunks, read from the store into memory.
pub(crate) async fn read(
    table: &Body,
    schema: &Arc<Schema>,
    record: &SegmentRecord,
) -> Result<Vec<Arc<Chunk>>> {
    let world = &table.node.world;
    let bytes = world.store.get(&record.file.to_string(), None).await?;
    let (schema, record) = (schema.clone(), record.clone());
    let decode =
        move || durable::read(bytes, &record, &schema)?.map(|chunk| chunk.map(Arc::new)).collect();
    world.pool.run(decode).await
}
