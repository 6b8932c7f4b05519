//! A backup: the rounds that a replication would have been sent, kept as files.
//!
//! - Its `manifest` is written last, under the next number and only if nobody else has taken that.
//!   So a backup that is interrupted, or loses a race, leaves the last one as it was.
//! - A file's name starts with the number of the manifest that it was written for. Once that
//!   manifest exists, a file of that number or lower that it does not name can never be named.

mod manifest;

use std::mem::take;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, Position, Result};
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use manifest::{Backup, Manifest};

use crate::body::Body;
use crate::round::{self, KnownFiles, Lineage, Place, Round, Split};

/// A server with little memory must be able to restore it.
const SPLIT_BYTES: u64 = 8 << 20;
/// Each is in the manifest with its schema, and is a commit of a restore.
const ROUNDS_MAX: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub struct BackedUp {
    pub position: Position,
    /// What this one had to upload.
    pub rows: u64,
    pub bytes: u64,
}

pub(crate) async fn back_up(table: &Arc<Body>, url: &str) -> Result<BackedUp> {
    let (world, lineage) = (&table.node.world, Lineage::of(table));
    let (backup, reader) = (Backup::open(world, url)?, world.random.next());
    let (last, files) = backup.latest().await?;
    if last.as_ref().is_some_and(|last| last.lineage != lineage) {
        return Err(Error::invalid(format!(
            "{url:?} holds the backup of another table, or of an earlier one of this name; \
             give this one a place of its own"
        )));
    }
    let number = last.as_ref().map_or(1, |last| last.number + 1);
    let is_sound = |last: &Manifest| last.rounds.len() < ROUNDS_MAX && last.lacks(&files).is_none();
    let mut rounds = last.filter(is_sound).map(|last| last.rounds).unwrap_or_default();

    let after = rounds.last().map_or(Position(0), |last| last.position);
    let none = KnownFiles::new();
    let offer = |after| round::offer(table, reader, after, &none, SPLIT_BYTES);
    let mut round = offer(after).await?;
    // Bounds what is stored, and what a restore reads, by the table's size.
    if !round.is_whole()
        && rounds.iter().chain([&round]).map(Round::rows).sum::<u64>() > 2 * round.keys
    {
        round::withdraw(table, reader, &round.offers()).await;
        round = offer(Position(0)).await?;
    }
    let offers = round.offers();
    let uploaded = upload(table, &backup, number, reader, &mut round).await;
    round::withdraw(table, reader, &offers).await;
    let done = BackedUp { position: round.position, rows: round.rows(), bytes: uploaded? };

    let (sources, files) = (take(&mut round.sources), take(&mut round.files));
    if round.is_whole() {
        rounds = vec![round];
    } else if round.position > after {
        rounds.push(round);
    }
    backup.publish(&Manifest { number, lineage, rounds, sources, files }).await.map(|()| done)
}

/// Puts a file in the place of each split. Gives their bytes.
async fn upload(
    table: &Body,
    backup: &Backup,
    number: u64,
    reader: u64,
    round: &mut Round,
) -> Result<u64> {
    let upload = async |Split { rows, bytes, place }| {
        let sealed = round::fetch(table, reader, &place).await?.ok_or_else(|| {
            Error::unavailable(
                "the rows were let go, by a VACUUM or a node that stopped; try again",
            )
        })?;
        let name = manifest::name_of_rows(number, table.node.world.random.next());
        let (size, checksum) = (sealed.len() as u64, xxh3_64(&sealed));
        // If it is there, an earlier attempt of this very call has landed.
        backup.archive.create(&name, sealed).await?;
        Ok::<_, Error>((Split { rows, bytes, place: Place::File { name, size, checksum } }, size))
    };
    let uploads: Vec<_> = round.splits.drain(..).map(upload).collect();
    let uploads = stream::iter(uploads).buffered(table.node.settings.splits_at_once());
    let sizes: Vec<_>;
    (round.splits, sizes) = uploads.try_collect().await?;
    Ok(sizes.into_iter().sum())
}
