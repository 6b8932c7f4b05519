//! Holds a shard, its cached segments and its stored ones to their digests.

use std::sync::Arc;

use keelstore_core::{Digest, Error, ErrorKind, Part, Result, Schema, SegmentId, ShardId};
use serde::{Deserialize, Serialize};

use super::Checkpoint;
use super::live::Bitmaps;
use crate::body::Body;
use crate::fold::Mail;
use crate::{ShardReading, segment};

/// What a check found in one replica.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub rows: u64,
    /// Computed from the rows that the replica serves.
    pub digest: Digest,
    /// The first thing found wrong.
    pub problem: Option<String>,
}

pub(super) async fn digest(table: &Body, schema: &Arc<Schema>, parts: Vec<Part>) -> Result<Digest> {
    let schema = schema.clone();
    let digest =
        move || Ok(parts.iter().map(|part| Digest::of(&schema, &part.chunk, &part.live)).sum());
    table.node.world.pool.run(digest).await
}

pub(crate) async fn check(table: &Body, reading: ShardReading) -> Result<Contents> {
    let ShardReading { snapshot, checkpoint, published, .. } = &reading;
    let digest = digest(table, &snapshot.schema, snapshot.parts.to_vec()).await?;
    let checked = async {
        check_cached(table, checkpoint, |_| true, published).await?;
        check_stored(table, checkpoint.shard).await
    };
    let problem = match checked.await {
        Err(error) if error.kind == ErrorKind::Corrupt => Some(error.message),
        Err(error) => return Err(error),
        Ok(_) if reading.index_is_unsound => {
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
    Ok(Contents { rows: snapshot.visible_rows() as u64, digest, problem })
}

/// Has the table loaded again.
fn rebuild(table: &Body, cause: &str) -> Error {
    let error = Error::corrupt(format!("{cause}; the replica is being rebuilt"));
    let _ = table.mail.send(Mail::Reload(error.clone()));
    error
}

/// A cached copy's checksum is verified only when it is mapped. This finds damage done since, and
/// has the table loaded again, which rebuilds the copy. `published` holds the segments' chunks.
pub(super) async fn check_cached(
    table: &Body,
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

/// Checks the checkpoint that the catalog has now, and gives it. The replica's may be older, and
/// its files rightly gone.
async fn check_stored(table: &Body, shard: ShardId) -> Result<Checkpoint> {
    let current = async || -> Result<Checkpoint> {
        Ok(table.node.world.catalog.table_state(table.id).await?.checkpoint(shard))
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
async fn check_files(table: &Body, checkpoint: &Checkpoint) -> Result<()> {
    let mut bitmaps = Bitmaps::read(table, checkpoint).await?;
    for record in &checkpoint.segments {
        let parts =
            bitmaps.apply(record, segment::read(table, &checkpoint.schema, record).await?)?;
        if digest(table, &checkpoint.schema, parts).await? != record.digest {
            return Err(Error::corrupt(format!("{}: its rows have another digest", record.file)));
        }
    }
    Ok(())
}
