//! The segments that this node has open. Each loads its blocks from the cache, or else from the store.
//!
//! A segment is open for as long as a replica or a snapshot has one of its chunks. No node deletes its file
//! meanwhile, unless VACUUM erases it or this node is taken for dead.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::ArrayRef;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use keelstore_catalog::{Checkpoint, FileName, RunFile, SegmentRecord};
use keelstore_core::{
    Chunk, Error, ErrorKind, Reader, Result, Schema, Segment, SegmentId, SqlState, Summary,
};
use tokio::task::JoinSet;

use crate::cache::CachedFile;
use crate::context::{SegmentUse, Storage, TableStorage};
use crate::segment::{
    Contents, ContentsBuilder, NewBlock, cached_block, decode_block, decode_segment,
};

/// Two blocks are fetched in one request if no more than this lies between them.
const GAP_BYTES_MAX: u64 = 4 << 10;

struct OpenSegment {
    storage: Arc<Storage>,
    file: Arc<CachedFile>,
    /// Set if the file has no summary: its record, and the schema that its blocks are made under.
    whole: Option<(SegmentRecord, Arc<Schema>)>,
    _use: SegmentUse,
}

/// Opens a segment, or returns the one that is open. It reads only the summary, if the file has one.
pub(crate) async fn open_segment(
    table: &TableStorage,
    schema: &Arc<Schema>,
    record: &SegmentRecord,
) -> Result<Arc<dyn Segment>> {
    let (storage, name) = (&table.storage, record.file);
    let in_use = storage.open.begin_use(name);
    let _turn = storage.open.turn(name, usize::MAX).await;
    if let Some(open) = storage.open.find(name, schema.revision) {
        return Ok(open);
    }
    let Some(range) = record.summary.clone() else {
        let (own, bytes) = (storage.clone(), storage.fetch_whole(record).await?);
        let whole = (record.clone(), schema.clone());
        let convert = move || {
            own.cache.delete(name).map_err(cache_failed)?;
            let file = CachedFile::new(&own.cache, name);
            let (bytes, _memory) = bytes;
            file.complete(read_whole(&file, bytes, &whole, &[])?.0);
            Ok(register(own, file, Some(whole), in_use))
        };
        return storage.backends.pool.run(convert).await;
    };
    open_by_summary(table, (name, range), record.rows, in_use).await
}

/// Opens a file of a rollup, which is read like a segment that has no rows.
pub(crate) async fn open_run_file(
    table: &TableStorage,
    record: &RunFile,
) -> Result<Arc<dyn Segment>> {
    let (open, name) = (&table.storage.open, record.file);
    let in_use = open.begin_use(name);
    let _turn = open.turn(name, usize::MAX).await;
    match open.find(name, 0) {
        Some(file) => Ok(file),
        None => open_by_summary(table, (name, record.summary.clone()), 0, in_use).await,
    }
}

async fn open_by_summary(
    table: &TableStorage,
    (name, range): (FileName, Range<u64>),
    rows: u64,
    in_use: SegmentUse,
) -> Result<Arc<dyn Segment>> {
    let (own, fields) = (table.storage.clone(), table.last_fields.clone());
    let (backends, is_stale) = (&table.storage.backends, own.open.has_spent(name));
    let envelope = backends.store.get(&name.to_string(), Some(range)).await?;
    let open = move || {
        let mut contents = Contents::decode(&envelope).map_err(|error| error.at(name))?;
        if contents.summary.rows() as u64 != rows {
            return Err(Error::corrupt(format!("{name}: its rows are not the checkpoint's")));
        } else if is_stale {
            own.cache.delete(name).map_err(cache_failed)?;
        }
        if rows > 0 {
            fields.share(&mut contents.summary);
        }
        let file = CachedFile::new(&own.cache, name);
        file.complete(contents);
        Ok(register(own, file, None, in_use))
    };
    backends.pool.run(open).await
}

fn cache_failed(error: std::io::Error) -> Error {
    Error::unavailable(format!("the cache failed: {error}"))
}

/// Opens a segment whose file in the cache is complete.
pub(crate) fn register(
    storage: Arc<Storage>,
    file: Arc<CachedFile>,
    whole: Option<(SegmentRecord, Arc<Schema>)>,
    in_use: SegmentUse,
) -> Arc<dyn Segment> {
    let since_revision = whole.as_ref().map_or(0, |(_, schema)| schema.revision);
    let segment = OpenSegment { storage: storage.clone(), file: file.clone(), whole, _use: in_use };
    let segment: Arc<dyn Segment> = Arc::new(segment);
    storage.open.insert(&segment, &file, since_revision);
    segment
}

/// Makes the blocks of a file that has no summary, and caches them. Returns the `wanted` ones too.
fn read_whole(
    file: &CachedFile,
    bytes: Bytes,
    (record, schema): &(SegmentRecord, Arc<Schema>),
    wanted: &[usize],
) -> Result<(Contents, Vec<(usize, ArrayRef)>)> {
    let (layout, chunks) = decode_segment(bytes, record, schema)?;
    let (mut builder, mut found) = (ContentsBuilder::new(layout), Vec::new());
    let mut keep = |blocks: Vec<NewBlock>| {
        let own = blocks.iter().filter(|block| wanted.contains(&block.number));
        found.extend(own.map(|block| (block.number, block.array.clone())));
        file.write(blocks.into_iter().map(|block| (block.number, block.cached)).collect());
    };
    for chunk in chunks {
        keep(builder.add(schema, &chunk?)?);
    }
    let (contents, pages) = builder.finish()?;
    keep(pages);
    Ok((contents, found))
}

impl OpenSegment {
    fn name(&self) -> FileName {
        self.file.name
    }

    async fn load(self: Arc<Self>, blocks: Vec<usize>, reader: Reader) -> Result<Vec<ArrayRef>> {
        let pool = self.storage.backends.pool.clone();
        let mut distinct = blocks.clone();
        distinct.sort_unstable();
        distinct.dedup();
        // A second reader of the same chunk waits, and then finds it in the cache.
        let chunk = self.summary().owner(distinct[0]).filter(|_| self.whole.is_none());
        let _turn = self.storage.open.turn(self.name(), chunk.map_or(usize::MAX, |it| it.0)).await;
        let (file, wanted) = (self.file.clone(), distinct.clone());
        let mut arrays = pool.run(move || Ok(file.open(&wanted))).await?;
        let missing = distinct.iter().zip(&arrays).filter(|(_, array)| array.is_none());
        let missing: Vec<_> = missing.map(|(block, _)| *block).collect();
        if !missing.is_empty() {
            let fetched = match self.clone().fetch(missing, &reader).await {
                Err(error) if error.kind == ErrorKind::Corrupt => Err(self.explain(error).await),
                fetched => fetched,
            };
            let holes = arrays.iter_mut().filter(|array| array.is_none());
            holes.zip(fetched?).for_each(|(hole, array)| *hole = Some(array));
        }
        self.file.touch(&distinct, &reader);
        let array = |block| arrays[distinct.binary_search(block).expect("it is listed")].clone();
        Ok(blocks.iter().map(|block| array(block).expect("it was fetched")).collect())
    }

    /// Reads sorted blocks from the store, and caches them if there is room.
    async fn fetch(self: Arc<Self>, blocks: Vec<usize>, reader: &Reader) -> Result<Vec<ArrayRef>> {
        let (storage, this) = (self.storage.clone(), self.clone());
        tracing::debug!("fetching blocks that the cache lacks");
        let count = |bytes: u64| {
            storage.cache.count_fetch(bytes);
            reader.on_fetch.iter().for_each(|on_fetch| on_fetch(bytes));
        };
        if let Some(whole) = self.whole.clone() {
            let bytes = storage.fetch_whole(&whole.0).await?;
            count(whole.0.bytes);
            let convert = move || {
                let (bytes, _memory) = bytes;
                let found = read_whole(&this.file, bytes, &whole, &blocks)?.1;
                Ok(this.prefer_cached(&blocks, found.into_iter().map(|(_, array)| array).collect()))
            };
            return storage.backends.pool.run(convert).await;
        }

        let (contents, mut requests) = (self.file.contents(), Vec::<Range<u64>>::new());
        for bytes in blocks.iter().map(|&block| &contents.stored[block].bytes) {
            match requests.last_mut() {
                Some(last) if bytes.start <= last.end + GAP_BYTES_MAX => last.end = bytes.end,
                _ => requests.push(bytes.clone()),
            }
        }
        let places = blocks.iter().map(|&block| contents.place_in_cache(block));
        let _memory = storage.admit_fetch(places.map(|place| place.end - place.start).sum()).await;
        let path = self.name().to_string();
        let gets =
            requests.iter().map(|range| storage.backends.store.get(&path, Some(range.clone())));
        let responses = try_join_all(gets.collect::<Vec<_>>()).await?;
        requests.iter().for_each(|range| count(range.end - range.start));
        let decode = move || {
            let (contents, mut arrays, mut cached) = (this.file.contents(), Vec::new(), Vec::new());
            for &block in &blocks {
                let (stored, place) =
                    (&contents.stored[block].bytes, contents.place_in_cache(block));
                let nth = requests.partition_point(|request| request.end < stored.end);
                let within = |offset: u64| (offset - requests[nth].start) as usize;
                let bytes = responses[nth].slice(within(stored.start)..within(stored.end));
                let array =
                    decode_block(contents, block, bytes).map_err(|error| error.at(this.name()))?;
                let pieces = cached_block(&array)?;
                if pieces.iter().map(|piece| piece.len() as u64).sum::<u64>()
                    <= place.end - place.start
                {
                    cached.push((block, (place.start, pieces)));
                } else {
                    tracing::warn!(file = %this.name(), block, "a block is too large for its place in the cache");
                }
                arrays.push(array);
            }
            this.file.write(cached);
            Ok(this.prefer_cached(&blocks, arrays))
        };
        storage.backends.pool.run(decode).await
    }

    /// Replaces arrays with their copies in the cache, which take no memory of their own.
    fn prefer_cached(&self, blocks: &[usize], arrays: Vec<ArrayRef>) -> Vec<ArrayRef> {
        self.file
            .open(blocks)
            .into_iter()
            .zip(arrays)
            .map(|(cached, own)| cached.unwrap_or(own))
            .collect()
    }

    /// A file that is missing is no damage if the catalog no longer names it.
    async fn explain(&self, error: Error) -> Error {
        let name = self.name();
        match self.storage.backends.catalog.table_state(name.table).await {
            Ok(state)
                if state.checkpoints.iter().flat_map(Checkpoint::files).any(|it| it == name) =>
            {
                error
            }
            Err(other) if other.kind != ErrorKind::NotFound => other,
            _ => {
                self.storage.deleted_segment_reads.fetch_add(1, Ordering::Relaxed);
                Error::unavailable(
                    "rows of this snapshot have been deleted, by VACUUM or while this node was \
                     taken for dead; try again",
                )
                .with_state(SqlState::SnapshotTooOld)
            }
        }
    }
}

impl fmt::Debug for OpenSegment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name())
    }
}

impl Segment for OpenSegment {
    fn id(&self) -> SegmentId {
        SegmentId(self.name().unique)
    }

    fn summary(&self) -> &Summary {
        &self.file.contents().summary
    }

    fn resident(&self, blocks: &[usize], reader: &Reader) -> Option<Vec<ArrayRef>> {
        self.file.resident(blocks, reader)
    }

    fn resident_chunk(
        &self,
        index: usize,
        schema: &Arc<Schema>,
        reader: &Reader,
    ) -> Option<Arc<Chunk>> {
        self.file.resident_chunk(index, schema, reader)
    }

    fn load(
        self: Arc<Self>,
        blocks: Vec<usize>,
        reader: Reader,
    ) -> BoxFuture<'static, Result<Vec<ArrayRef>>> {
        // In a task of its own, a load cannot keep its permits while its reader has stalled.
        let (runtime, mut task) = (self.storage.runtime.clone(), JoinSet::new());
        task.spawn_on(Self::load(self, blocks, reader), &runtime);
        async move {
            let ended = task.join_next().await.expect("it was spawned");
            ended.unwrap_or_else(|error| {
                Err(Error::unavailable(format!("a load has failed: {error}")))
            })
        }
        .boxed()
    }

    fn check_unchanged(&self) -> Result<()> {
        self.file.check_unchanged()
    }

    fn verify(&self) -> Result<()> {
        self.file.verify()
    }
}
