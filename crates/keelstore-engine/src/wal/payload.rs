//! Encodes an entry's events or rows as bytes, with one envelope for each shard that has any.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{FormatVersion, LogAction, LogEntry, PayloadRange};
use keelstore_core::{
    Chunk, Error, Events, HashRange, Position, Result, Schema, ShardEvents, ShardRows, WriteTime,
    route_rows,
};
use keelstore_storage::{
    Author, EVENT_ENVELOPES, ROW_ENVELOPES, decode_chunk, enclose_batches, encode_batch,
    encode_chunks, open_batches,
};

use crate::runtime::TableContext;

/// The part of an entry for one hash range. That was a shard's when the entry was written.
#[derive(Clone)]
pub(crate) enum ShardBatch {
    Events(ShardEvents),
    Rows(ShardRows),
}

pub(crate) type ShardBatches = Vec<(HashRange, ShardBatch)>;

/// One shard's events or rows of an entry.
pub(crate) enum OwnBatch {
    Events(ShardEvents),
    Rows(Vec<Chunk>),
}

impl ShardBatch {
    /// Returns what a shard with the hashes `to` takes from the batch for `from`, in the entry at `position`.
    pub fn recut(
        self,
        schema: &Schema,
        position: Position,
        from: HashRange,
        to: HashRange,
    ) -> Result<Option<OwnBatch>> {
        Ok(match self {
            Self::Events(events) => events.recut(schema, from, to)?.map(OwnBatch::Events),
            Self::Rows(rows) => Some(OwnBatch::Rows(rows.recut(schema, position, from, to)?)),
        })
    }
}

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
            let (input, shards) = (input.clone(), table.shards().count);
            move || Ok(input.1.route(&input.0, shards, id))
        };
        let (compresses, version) = (compresses(table, bytes), table.node.write_version());
        let encode = move |routes: Vec<(HashRange, Vec<u32>)>| {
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
        Ok(Self::join(encoded))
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
        let (version, shards) = (table.node.write_version(), table.shards().count);
        let encode = async move {
            let (mut encoded, mut first_ordinal) = (Vec::new(), 0);
            for (shard, chunks) in route_rows(&schema, shards, chunks, id).await? {
                let batches = encode_chunks(&schema, &chunks)?;
                let bytes = len(&batches);
                let pieces = enclose_batches(ROW_ENVELOPES, version, batches, compresses)?;
                let rows = chunks.iter().map(Chunk::rows).sum::<usize>() as u32;
                encoded.push((
                    shard,
                    ShardBatch::Rows(ShardRows { chunks, first_ordinal }),
                    pieces,
                    bytes,
                ));
                // A position and an ordinal must still name one row after shards have merged. Without a key,
                // only one range has new rows.
                first_ordinal +=
                    if schema.is_keyed() && version > FormatVersion::V1 { rows } else { 0 };
            }
            Ok(Self::join(encoded))
        };
        table.node.world.pool.drive(encode).await
    }

    fn join(encoded: Vec<(HashRange, ShardBatch, Vec<Bytes>, u64)>) -> Self {
        let mut all = Self::default();
        for (hashes, batch, pieces, bytes) in encoded {
            let start = all.ranges.last().map_or(0, |last| last.bytes.end);
            let first_ordinal =
                if let ShardBatch::Rows(rows) = &batch { rows.first_ordinal } else { 0 };
            all.ranges.push(PayloadRange {
                hashes,
                bytes: start..start + len(&pieces),
                first_ordinal,
            });
            all.bytes += bytes;
            all.pieces.extend(pieces);
            all.batches.push((hashes, batch));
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

/// Reads an entry's payload back, for the hash ranges that are `wanted`.
pub(crate) async fn read_shard_batches(
    table: &TableContext,
    schema: &Arc<Schema>,
    logged: &LogEntry,
    wanted: impl Fn(HashRange) -> bool,
) -> Result<ShardBatches> {
    let Some(payload) = logged.entry.payload() else { return Ok(ShardBatches::new()) };
    let has_rows = matches!(logged.entry.action, LogAction::Put(_));
    let place = match payload.file {
        Some(file) => file.to_string(),
        None => format!("{}: log entry {}", table.node.world.catalog.name(), logged.position),
    };
    let read = async |range: &PayloadRange| {
        let (schema, now, world) = (schema.clone(), payload.write_time(), &table.node.world);
        let first_ordinal = range.first_ordinal;
        let decode = move |envelope: Bytes| match has_rows {
            true => decode_shard_rows(&schema, &envelope)
                .map(|chunks| ShardBatch::Rows(ShardRows { chunks, first_ordinal })),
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
        if wanted(range.hashes) {
            shards.push(range.hashes);
            reads.push(read(range));
        }
    }
    let read: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(shards.into_iter().zip(read).collect())
}
