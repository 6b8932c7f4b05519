//! An entry's events or rows as bytes: for each shard that has some, one seal.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{
    Chunk, Error, Events, HashRange, Numbered, Result, Schema, ShardId, WriteTime, route_rows,
};

use super::{Action, LogEntry, PayloadRange};
use crate::batches::{
    self, Author, EVENTS, ROWS, decode_chunk, encode_chunks, seal_batches, unseal_batches,
};
use crate::body::Body;

/// What an entry has for one shard.
pub(crate) enum Share {
    Events(Numbered),
    Rows(Vec<Chunk>),
}

pub(crate) type Shares = Vec<(ShardId, Share)>;

/// Fewer bytes than this are encoded where they are: handing them to the pool would take longer.
pub(super) const SMALL_BYTES: u64 = 16 << 10;
/// And fewer than this by one thread.
const PARALLEL_BYTES_MIN: u64 = 1 << 20;

const READS_AT_ONCE: usize = 8;

/// An entry's payload, split by shard.
#[derive(Default)]
pub(super) struct Encoded {
    pub shares: Shares,
    pub pieces: Vec<Bytes>,
    pub ranges: Vec<PayloadRange>,
    /// Before any compression.
    pub bytes: u64,
}

impl Encoded {
    /// `bytes` is about the size of the events. A keyless table's go to the shard that owns `id`.
    pub async fn new(
        table: &Body,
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
        let compresses = compresses(table, bytes);
        let encode = move |routes: Vec<(ShardId, Vec<u32>)>| {
            let (schema, events) = &*input;
            let encode_one = |(shard, ordinals)| {
                let numbered = events.share(schema, ordinals)?;
                let batch = batches::encode(&numbered.to_batch(schema)?)?;
                let bytes = len(&batch);
                let pieces = seal_batches(EVENTS, batch, compresses)?;
                Ok((shard, Share::Events(numbered), pieces, bytes))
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

    /// Likewise for stored rows.
    pub async fn of_rows(
        table: &Body,
        schema: &Arc<Schema>,
        chunks: Vec<Chunk>,
        id: u64,
        bytes: u64,
    ) -> Result<Self> {
        let (schema, compresses) = (schema.clone(), compresses(table, bytes));
        let encode = move || {
            let mut encoded = Vec::new();
            for (shard, chunks) in route_rows(&schema, chunks, id)? {
                let batches = encode_chunks(&schema, &chunks)?;
                let bytes = len(&batches);
                let pieces = seal_batches(ROWS, batches, compresses)?;
                encoded.push((shard, Share::Rows(chunks), pieces, bytes));
            }
            Ok(Self::join(&schema, encoded))
        };
        table.node.world.pool.run(encode).await
    }

    fn join(schema: &Schema, encoded: Vec<(ShardId, Share, Vec<Bytes>, u64)>) -> Self {
        let mut all = Self::default();
        for (shard, share, pieces, bytes) in encoded {
            let start = all.ranges.last().map_or(0, |last| last.bytes.end);
            let hashes = HashRange::of_shard(shard, schema.shards);
            all.ranges.push(PayloadRange { hashes, bytes: start..start + len(&pieces) });
            all.bytes += bytes;
            all.pieces.extend(pieces);
            all.shares.push((shard, share));
        }
        all
    }
}

/// It is faster than a network and an object store, but not than a local disk.
fn compresses(table: &Body, bytes: u64) -> bool {
    table.node.cluster.is_some() && bytes >= SMALL_BYTES
}

fn len(pieces: &[Bytes]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

/// Reads one range of a payload.
pub fn decode_share(schema: &Schema, sealed: &Bytes, now: WriteTime) -> Result<Numbered> {
    match &unseal_batches(EVENTS, sealed, Author::Own)?[..] {
        [batch] => Numbered::from_batch(schema, batch, now),
        _ => Err(Error::corrupt("it does not hold one batch")),
    }
}

fn decode_rows(schema: &Schema, sealed: &Bytes) -> Result<Vec<Chunk>> {
    let batches = unseal_batches(ROWS, sealed, Author::Own)?;
    batches.into_iter().map(|batch| decode_chunk(schema, batch)).collect()
}

/// Reads an entry's payload back, for the shards that are `wanted`.
pub(crate) async fn read_shares(
    table: &Body,
    schema: &Arc<Schema>,
    placed: &LogEntry,
    wanted: impl Fn(ShardId) -> bool,
) -> Result<Shares> {
    let Some(payload) = placed.entry.payload() else { return Ok(Shares::new()) };
    let has_rows = matches!(placed.entry.action, Action::Put(_));
    let place = match payload.file {
        Some(file) => file.to_string(),
        None => format!("{}: log entry {}", table.node.world.catalog.name(), placed.position),
    };
    let read = async |range: &PayloadRange| {
        let (schema, now, world) = (schema.clone(), payload.write_time(), &table.node.world);
        let decode = move |sealed: Bytes| match has_rows {
            true => decode_rows(&schema, &sealed).map(Share::Rows),
            false => decode_share(&schema, &sealed, now).map(Share::Events),
        };
        let share = if payload.file.is_some() {
            let sealed = world.store.get(&place, Some(range.bytes.clone())).await?;
            world.pool.run(move || decode(sealed)).await
        } else {
            let inline = &placed.entry.inline;
            let sealed = inline.get(range.bytes.start as usize..range.bytes.end as usize);
            decode(sealed.map_or_else(Bytes::new, |sealed| inline.slice_ref(sealed)))
        };
        share.map_err(|error| error.at(&place))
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
