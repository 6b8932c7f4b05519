//! Verifies a shard, its cached segments and its stored segments against their digests.

use std::sync::Arc;

use keelstore_catalog::{Checkpoint, record_structs};
use keelstore_core::{
    Digest, Error, ErrorKind, Part, Result, Schema, SegmentId, ShardId, Snapshot,
};

use super::live::LiveBitmaps;
use super::segments::read_stored_segment;
use crate::context::TableStorage;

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

pub(super) async fn digest(
    table: &TableStorage,
    schema: &Arc<Schema>,
    parts: Vec<Part>,
) -> Result<Digest> {
    let schema = schema.clone();
    let digest =
        move || Ok(parts.iter().map(|part| Digest::of(&schema, &part.chunk, &part.live)).sum());
    table.storage.backends.pool.run(digest).await
}

/// Checks a replica's `snapshot` and its last `checkpoint`. `published` contains that checkpoint's
/// memory-mapped chunks.
pub async fn check(
    table: &TableStorage,
    snapshot: &Snapshot,
    checkpoint: &Checkpoint,
    published: &[Part],
    index_is_unsound: bool,
) -> Result<CheckResult> {
    let digest = digest(table, &snapshot.schema, snapshot.parts.to_vec()).await?;
    let checked = async {
        check_cached(table, checkpoint, |_| true, published).await?;
        check_stored(table, checkpoint.shard).await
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

/// Checks cached segments against their digests. A cached copy's checksum is verified only when it
/// is mapped, so this finds later damage. Damage makes the table load again, which rebuilds the
/// copy. `published` contains the segments' chunks.
pub(super) async fn check_cached(
    table: &TableStorage,
    checkpoint: &Checkpoint,
    is_checked: impl Fn(SegmentId) -> bool,
    published: &[Part],
) -> Result<()> {
    for record in &checkpoint.segments {
        if !is_checked(record.id()) {
            continue;
        }
        let parts = published.iter().filter(|part| part.home.segment() == Some(record.id()));
        if digest(table, &checkpoint.schema, parts.cloned().collect()).await? != record.digest {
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

/// Reads the checkpoint from the store, as a machine without a cache would.
async fn check_files(table: &TableStorage, checkpoint: &Checkpoint) -> Result<()> {
    let mut bitmaps = LiveBitmaps::read(table, checkpoint).await?;
    for record in &checkpoint.segments {
        let parts =
            bitmaps.apply(record, read_stored_segment(table, &checkpoint.schema, record).await?)?;
        if digest(table, &checkpoint.schema, parts).await? != record.digest {
            return Err(Error::corrupt(format!("{}: its rows have another digest", record.file)));
        }
    }
    Ok(())
}
