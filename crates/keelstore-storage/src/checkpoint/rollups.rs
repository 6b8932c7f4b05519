//! The rollups of a checkpoint.
//!
//! - Each is the sum of the live rows of the checkpoint's segments, except those that it lists as **uncovered**.
//! - A rollup is only derived from the rows. One that is missing or damaged is built again, a few segments in
//!   each checkpoint, and readers use the rows meanwhile.
//! - A view's query may fail for a row. That leaves the row's segment uncovered, and never fails a checkpoint.
//!
//! `advance` makes a checkpoint's rollups from those of the one before, and `runs` writes and merges their files.

mod advance;
mod runs;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::try_join_all;
use keelstore_catalog::{Checkpoint, RollupRecord, RunFile, SegmentRecord, Uncovered};
use keelstore_core::{
    Difference, Digest, Error, ErrorKind, Merge, Part, Progress, Reader, Result, Run, RunPiece,
    Summing,
};

pub(super) use advance::Changes;

use crate::context::{Storage, TableStorage};
use crate::open::open_run_file;

/// The runs of a [`RollupRecord`], open and in the same order.
#[derive(Debug)]
pub struct StoredRollup {
    pub fingerprint: u64,
    pub runs: Vec<Arc<Run>>,
    is_wrong: AtomicBool,
}

impl StoredRollup {
    fn new(fingerprint: u64, runs: Vec<Arc<Run>>) -> Self {
        Self { fingerprint, runs, is_wrong: AtomicBool::new(false) }
    }

    pub fn is_damaged(&self) -> bool {
        self.is_wrong.load(Ordering::Relaxed) || self.runs.iter().any(|run| run.is_damaged())
    }
}

/// All the rollups of one checkpoint.
#[derive(Clone, Debug, Default)]
pub struct StoredRollups(Vec<Arc<StoredRollup>>);

impl StoredRollups {
    /// Reads only the summaries of their files.
    pub async fn open(table: &TableStorage, checkpoint: &Checkpoint) -> Result<Self> {
        let run = async |files: &Vec<RunFile>| -> Result<_> {
            let pieces = try_join_all(files.iter().map(|file| open_run_file(table, file))).await?;
            let bytes = files.iter().map(|file| file.summary.start).sum();
            Ok(Run::new(pieces.into_iter().map(RunPiece::Stored).collect(), bytes))
        };
        let mut all = Vec::new();
        for record in &checkpoint.rollups {
            let rollup = match try_join_all(record.runs.iter().map(run)).await {
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    tracing::warn!(
                        table = table.name(),
                        error = error.message,
                        "a rollup must be built again"
                    );
                    StoredRollup {
                        is_wrong: true.into(),
                        ..StoredRollup::new(record.fingerprint, Vec::new())
                    }
                }
                runs => StoredRollup::new(record.fingerprint, runs?),
            };
            all.push(Arc::new(rollup));
        }
        Ok(Self(all))
    }

    /// Returns a rollup of `checkpoint`, which must be the one that these are of, unless it is damaged.
    pub fn sound<'a>(
        &'a self,
        checkpoint: &'a Checkpoint,
        fingerprint: u64,
    ) -> Option<(&'a RollupRecord, &'a StoredRollup)> {
        let stored = self.0.iter().find(|it| it.fingerprint == fingerprint && !it.is_damaged())?;
        Some((checkpoint.rollup(fingerprint)?, stored))
    }

    /// Whether another checkpoint at the same position would improve on these. With `compact`, it also would by
    /// erasing the entries that have been subtracted.
    pub fn are_due(&self, checkpoint: &Checkpoint, storage: &Storage, compact: bool) -> bool {
        let is_due = |(_, fingerprint)| {
            self.sound(checkpoint, fingerprint).is_none_or(|(record, _)| {
                let is_open =
                    |it: &Uncovered| checkpoint.segments.iter().any(|own| is_worth_trying(it, own));
                compact && record.runs.len() > 1
                    || has_room(storage) && record.uncovered.iter().any(is_open)
            })
        };
        checkpoint.schema.rollups().any(is_due)
    }

    /// Compares each rollup with the rows that it is of. One that differs is built again.
    pub(super) async fn check(
        &self,
        table: &TableStorage,
        checkpoint: &Checkpoint,
        published: &[Part],
    ) -> Result<()> {
        let backends = &table.storage.backends;
        for (view, fingerprint) in checkpoint.schema.rollups() {
            let Some((record, stored)) = self.sound(checkpoint, fingerprint) else { continue };
            let rows =
                Difference { gone: Vec::new(), new: covered(record, published).cloned().collect() };
            let mut summing =
                Summing::new(checkpoint.schema.clone(), view, backends.summarizers.clone(), rows);
            let merge = Merge::new(&stored.runs, Reader::BACKGROUND);
            let compare = async move {
                let mut digest = Digest::default();
                loop {
                    match summing.step().await? {
                        Progress::More => {}
                        Progress::Done => return Ok(merge.digest().await? == digest),
                        Progress::Failed(_) => return Ok(false),
                    }
                    digest = digest
                        + Merge::new(&[summing.take_run()], Reader::BACKGROUND).digest().await?;
                }
            };
            match backends.pool.drive(compare).await {
                Ok(true) => continue,
                Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
                _ => stored.is_wrong.store(true, Ordering::Relaxed),
            }
            let name = &checkpoint.schema.views[view].name;
            return Err(Error::corrupt(format!(
                "the rollup of view {name:?} is damaged, and is being built again"
            )));
        }
        Ok(())
    }
}

/// Those of a checkpoint's chunks whose rows a rollup has.
pub fn covered<'a>(
    record: &'a RollupRecord,
    published: &'a [Part],
) -> impl Iterator<Item = &'a Part> {
    let uncovered: std::collections::BTreeSet<_> =
        record.uncovered.iter().map(|it| it.segment.unique).collect();
    published
        .iter()
        .filter(move |part| part.chunk.segment_id().is_some_and(|id| !uncovered.contains(&id.0)))
}

/// A segment for which the query has failed is tried again once some of its rows have gone.
fn is_worth_trying(uncovered: &Uncovered, segment: &SegmentRecord) -> bool {
    uncovered.segment == segment.file && uncovered.failed_with != Some(segment.live_rows)
}

/// Building a rollup must not take the space that flushes need.
fn has_room(storage: &Storage) -> bool {
    storage.spare_disk_bytes() >= storage.settings.segment_bytes_max
}
