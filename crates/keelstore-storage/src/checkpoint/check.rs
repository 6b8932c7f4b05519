//! Verifies a shard, its cached segments and its stored segments against their digests.

use std::ops::Range;

use bytes::Bytes;
use keelstore_catalog::{Checkpoint, SegmentRecord, record_structs};
use keelstore_core::{
    Digest, Error, ErrorKind, IndexExpressions, Part, Result, Schema, ShardId, Snapshot,
};

use super::load::{by_segment, digest};
use super::rollups::StoredRollups;
use crate::context::{Backends, TableStorage};
use crate::segment::{Contents, ContentsBuilder, decode_block, decode_segment};

/// What a check found in one replica.
#[derive(Clone, Debug)]
pub struct CheckResult {
    pub rows: u64,
    /// The digest of the rows that the replica serves.
    pub digest: Digest,
    /// The first problem that the check found.
    pub problem: Option<String>,
}

record_structs! {
    CheckResult {
        rows: u64 = "rows",
        digest: Digest = "digest",
        problem: Option<String> = "problem",
    }
}

/// Checks a replica's `snapshot` and its last `checkpoint`. `published` contains that checkpoint's
/// chunks.
pub async fn check(
    table: &TableStorage,
    snapshot: &Snapshot,
    checkpoint: &Checkpoint,
    published: &[Part],
    rollups: &StoredRollups,
    index_is_unsound: bool,
) -> Result<CheckResult> {
    let (digest, unreadable) = match digest(table, &snapshot.schema, snapshot.parts.to_vec()).await
    {
        Err(error) if error.kind == ErrorKind::Corrupt => (Digest::default(), Err(error)),
        digest => (digest?, Ok(())),
    };
    let checked = async {
        unreadable?;
        check_cached(table, checkpoint, published).await?;
        let stored = check_stored(table, checkpoint.shard).await?;
        rollups.check(table, checkpoint, published).await.map(|()| stored)
    };
    let problem = match checked.await {
        Err(error) if error.kind == ErrorKind::Corrupt => Some(error.message),
        Err(error) => return Err(error),
        Ok(_) if index_is_unsound => {
            Some(rebuild(table, "the key index does not match the rows").message)
        }
        Ok(stored)
            if stored.state.position == snapshot.state.position && digest != stored.digest() =>
        {
            Some(
                rebuild(table, &format!("its checkpoint has the digest {}", stored.digest()))
                    .message,
            )
        }
        Ok(_) => None,
    };
    Ok(CheckResult { rows: snapshot.visible_rows() as u64, digest, problem })
}

/// Reports damage so that the table is loaded again, and returns the error.
fn rebuild(table: &TableStorage, cause: &str) -> Error {
    let error = Error::corrupt(format!("{cause}; the replica is being rebuilt"));
    table.report_damage(&error);
    error
}

/// Checks the segments, as the replica reads them, against their digests. A cached block's checksum is
/// verified when it becomes resident, so this finds later damage. That makes the table load again.
async fn check_cached(
    table: &TableStorage,
    checkpoint: &Checkpoint,
    published: &[Part],
) -> Result<()> {
    let mut segments = by_segment(published);
    for record in &checkpoint.segments {
        let parts = segments.remove(&record.id()).expect("it was published");
        let segment = parts[0].chunk.stored().expect("it is a segment's").segment.clone();
        let verified = table.storage.backends.pool.run(move || Ok(segment.verify())).await?;
        if verified.is_err() || digest(table, &checkpoint.schema, parts).await? != record.digest {
            let path = record.file.cache_path();
            return Err(rebuild(table, &format!("{path} in the cache is damaged")));
        }
    }
    Ok(())
}

/// Checks and returns the checkpoint that the catalog has now. The replica's own checkpoint may be
/// older, and its files may already have been garbage-collected.
async fn check_stored(table: &TableStorage, shard: ShardId) -> Result<Checkpoint> {
    let current = async || -> Result<Checkpoint> {
        Ok(table.storage.backends.catalog.table_state(table.id).await?.checkpoint(shard))
    };
    let checkpoint = current().await?;
    match check_files(table, &checkpoint).await {
        Err(_) if current().await? != checkpoint => {
            Err(Error::unavailable("the checkpoint was replaced while it was checked; try again"))
        }
        checked => checked.map(|()| checkpoint),
    }
}

/// Reads the checkpoint's files whole, as any reader of Parquet would, and without the cache.
async fn check_files(table: &TableStorage, checkpoint: &Checkpoint) -> Result<()> {
    let mut segments = by_segment(&super::load::load(table, checkpoint).await?);
    for record in checkpoint.segments.clone() {
        let (bytes, _memory) = table.storage.fetch_whole(&record).await?;
        let (schema, parts) =
            (checkpoint.schema.clone(), segments.remove(&record.id()).expect("it was loaded"));
        let Backends { pool, expressions, .. } = table.storage.backends.clone();
        pool.run(move || check_file(bytes, &record, &schema, &parts, &*expressions)).await?;
    }
    Ok(())
}

fn check_file(
    bytes: Bytes,
    record: &SegmentRecord,
    schema: &Schema,
    parts: &[Part],
    expressions: &dyn IndexExpressions,
) -> Result<()> {
    let damaged = |what: &str| Err(Error::corrupt(format!("{}: {what}", record.file)));
    let (layout, chunks) = decode_segment(bytes.clone(), record, schema)?;
    let (mut rebuilt, mut digest) = (ContentsBuilder::new(layout), Digest::default());
    for (chunk, part) in chunks.zip(parts) {
        let chunk = chunk?;
        digest = digest + Digest::of(schema, &chunk, &part.live);
        rebuilt.add(schema, &chunk)?;
        rebuilt.add_to_indexes(schema, &chunk, expressions);
    }
    if digest != record.digest {
        return damaged("its rows have another digest");
    }
    let within = |range: &Range<u64>| bytes.slice(range.start as usize..range.end as usize);
    let Some(stored) =
        record.summary.as_ref().map(|it| Contents::decode(&within(it))).transpose()?
    else {
        return Ok(());
    };
    let (rebuilt, pages) = rebuilt.finish()?;
    let first = rebuilt.summary.key_pages().start;
    let are_equal = |own: Range<usize>, blocks: Range<usize>| {
        let is_equal = |(own, block): (usize, usize)| {
            let page = decode_block(&stored, block, within(&stored.stored[block].bytes));
            page.is_ok_and(|page| *page == *pages[own - first].array)
        };
        own.zip(blocks).all(is_equal)
    };
    if !are_equal(rebuilt.summary.key_pages(), stored.summary.key_pages()) {
        return damaged("its key pages do not match its keys");
    }
    for (index, &print) in schema.indexes.iter().zip(schema.index_fingerprints()) {
        let both = rebuilt.summary.index_pages(print).zip(stored.summary.index_pages(print));
        if let Some((own, blocks)) = both
            && !(rebuilt.summary.has_same_index(&stored.summary, print) && are_equal(own, blocks))
        {
            return damaged(&format!("its index {:?} does not match its rows", index.name));
        }
    }
    Ok(())
}
