//! Encodes an entry's events or rows as bytes, with one envelope for each shard that has any.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{LogAction, LogEntry, PayloadRange};
use keelstore_core::{
    Chunk, Error, Events, HashRange, Result, Schema, ShardEvents, ShardId, WriteTime, route_rows,
};
use keelstore_storage::{
    Author, EVENT_ENVELOPES, ROW_ENVELOPES, decode_chunk, enclose_batches, encode_batch,
    encode_chunks, open_batches,
};

use crate::runtime::TableContext;

/// One shard's part of an entry.
pub(crate) enum ShardBatch {
    Events(ShardEvents),
    Rows(Vec<Chunk>),
}

pub(crate) type ShardBatches = Vec<(ShardId, ShardBatch)>;

/// Payloads smaller than this are encoded on the calling task: the pool would take longer.
pub(super) const SMALL_BYTES: u64 = 16 << 10;
/// Payloads smaller than this are encoded by a single thread.
const PARALLEL_BYTES_MIN: u64 = 1 << 20;

const READS_AT_ONCE: usize = 8;

/// An entry's payload, split by shard.
#[derive(Default)]
pub(super) struct EncodedPayload {
    pub batches: ShardBatches,
    pub pieces: Vec<Bytes>,
    pub ranges: Vec<PayloadRange>,
    /// The size before any compression.
    pub bytes: u64,
}

impl EncodedPayload {
    /// Routes events to their shards and encodes them. `bytes` is their approximate size. In a
    /// table without a key, all events go to the shard that owns `id`.
    pub async fn new(
        table: &TableContext,
        schema: &Arc<Schema>,
        events: Events,
        id: u64,
        bytes: u64,
    ) -> Result<Self> {
        let (pool, input) = (&table.node.world.pool, Arc::new((schema.clone(), events)));
        let route = {
            let input = input.clone();
            move || Ok(input.1.route(&input.0, id))
        };
        let (compresses, version) = (compresses(table, bytes), table.node.write_version());
        let encode = move |routes: Vec<(ShardId, Vec<u32>)>| {
            let (schema, events) = &*input;
            let encode_one = |(shard, ordinals)| {
                let shard_events = events.shard_events(schema, ordinals)?;
                let batch = encode_batch(&shard_events.to_batch(schema)?)?;
                let bytes = len(&batch);
                let pieces = enclose_batches(EVENT_ENVELOPES, version, batch, compresses)?;
                Ok((shard, ShardBatch::Events(shard_events), pieces, bytes))
            };
            routes.into_iter().map(encode_one).collect::<Result<Vec<_>>>()
        };
        let mut encoded = Vec::new();
        if bytes < SMALL_BYTES {
            encoded = encode(route()?)?;
        } else if bytes < PARALLEL_BYTES_MIN {
            encoded = pool.run(move || encode(route()?)).await?;
        } else {
            let mut routes = pool.run(route).await?;
            let (per_job, mut jobs) = (routes.len().div_ceil(pool.parallelism()), Vec::new());
            while !routes.is_empty() {
                let (some, encode) =
                    (routes.drain(..per_job.min(routes.len())).collect(), encode.clone());
                jobs.push(pool.run(move || encode(some)));
            }
            for job in jobs {
                encoded.extend(job.await?);
            }
        }
        Ok(Self::join(schema, encoded))
    }

    /// Routes stored rows to their shards and encodes them, as [`Self::new`] does for events.
    pub async fn of_rows(
        table: &TableContext,
        schema: &Arc<Schema>,
        chunks: Vec<Chunk>,
        id: u64,
        bytes: u64,
    ) -> Result<Self> {
        let (schema, compresses) = (schema.clone(), compresses(table, bytes));
        let version = table.node.write_version();
        let encode = move || {
            let mut encoded = Vec::new();
            for (shard, chunks) in route_rows(&schema, chunks, id)? {
                let batches = encode_chunks(&schema, &chunks)?;
                let bytes = len(&batches);
                let pieces = enclose_batches(ROW_ENVELOPES, version, batches, compresses)?;
                encoded.push((shard, ShardBatch::Rows(chunks), pieces, bytes));
            }
            Ok(Self::join(&schema, encoded))
        };
        table.node.world.pool.run(encode).await
    }

    fn join(schema: &Schema, encoded: Vec<(ShardId, ShardBatch, Vec<Bytes>, u64)>) -> Self {
        let mut all = Self::default();
        for (shard, batch, pieces, bytes) in encoded {
            let start = all.ranges.last().map_or(0, |last| last.bytes.end);
            let hashes = HashRange::of_shard(shard, schema.shards);
            all.ranges.push(PayloadRange { hashes, bytes: start..start + len(&pieces) });
            all.bytes += bytes;
            all.pieces.extend(pieces);
            all.batches.push((shard, batch));
        }
        all
    }
}

/// Whether to compress a payload. Compression is faster than a network and an object store, but not
/// faster than a local disk.
fn compresses(table: &TableContext, bytes: u64) -> bool {
    table.node.cluster.is_some() && bytes >= SMALL_BYTES
}

fn len(pieces: &[Bytes]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

/// Reads one range of a payload.
pub fn decode_shard_events(
    schema: &Schema,
    envelope: &Bytes,
    now: WriteTime,
) -> Result<ShardEvents> {
    match &open_batches(EVENT_ENVELOPES, envelope, Author::Own)?[..] {
        [batch] => ShardEvents::from_batch(schema, batch, now),
        _ => Err(Error::corrupt("it does not hold one batch")),
    }
}

pub fn decode_shard_rows(schema: &Schema, envelope: &Bytes) -> Result<Vec<Chunk>> {
    let batches = open_batches(ROW_ENVELOPES, envelope, Author::Own)?;
    batches.into_iter().map(|batch| decode_chunk(schema, batch)).collect()
}

/// Reads an entry's payload back, for the shards that are `wanted`.
pub(crate) async fn read_shard_batches(
    table: &TableContext,
    schema: &Arc<Schema>,
    logged: &LogEntry,
    wanted: impl Fn(ShardId) -> bool,
) -> Result<ShardBatches> {
    let Some(payload) = logged.entry.payload() else { return Ok(ShardBatches::new()) };
    let has_rows = matches!(logged.entry.action, LogAction::Put(_));
    let place = match payload.file {
        Some(file) => file.to_string(),
        None => format!("{}: log entry {}", table.node.world.catalog.name(), logged.position),
    };
    let read = async |range: &PayloadRange| {
        let (schema, now, world) = (schema.clone(), payload.write_time(), &table.node.world);
        let decode = move |envelope: Bytes| match has_rows {
            true => decode_shard_rows(&schema, &envelope).map(ShardBatch::Rows),
            false => decode_shard_events(&schema, &envelope, now).map(ShardBatch::Events),
        };
        let batch = if payload.file.is_some() {
            let envelope = world.store.get(&place, Some(range.bytes.clone())).await?;
            world.pool.run(move || decode(envelope)).await
        } else {
            let inline = &logged.entry.inline;
            let envelope = inline.get(range.bytes.start as usize..range.bytes.end as usize);
            decode(envelope.map_or_else(Bytes::new, |envelope| inline.slice_ref(envelope)))
        };
        batch.map_err(|error| error.at(&place))
    };
    let (mut shards, mut reads) = (Vec::new(), Vec::new());
    for range in &payload.ranges {
        let shard = HashRange::shard_of(range.hashes.first, schema.shards);
        if wanted(shard) {
            shards.push(shard);
            reads.push(read(range));
        }
    }
    let read: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(shards.into_iter().zip(read).collect())
}
