//! Makes a checkpoint's rollups from those of the checkpoint before it.
//!
//! The rows that have died since are subtracted, and those in memory are added. A row that a compaction only
//! copies changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::{Checkpoint, RollupRecord, SegmentRecord, Uncovered};
use keelstore_core::{Difference, ErrorKind, Part, Progress, Result, SegmentId, Snapshot, Summing};
use tokio::time::Instant;

use super::runs::{Runs, bytes_max};
use super::{StoredRollup, StoredRollups, covered, has_room, is_worth_trying};
use crate::context::{NewFiles, TableStorage};

/// A checkpoint covers at most this many more segments, so that flushes are not delayed.
const SEGMENTS_PER_CHECKPOINT: usize = 4;

/// What a checkpoint does to its shard's segments.
pub(in crate::checkpoint) struct Changes<'a> {
    pub table: &'a TableStorage,
    pub previous: &'a Checkpoint,
    pub published: &'a [Part],
    pub rollups: &'a StoredRollups,
    pub snapshot: &'a Snapshot,
    /// The chunks of each of the snapshot's segments.
    pub current: &'a BTreeMap<SegmentId, Vec<Part>>,
    /// Those segments' records, with the snapshot's numbers of live rows.
    pub segments: &'a [SegmentRecord],
    /// The segments whose live rows go into the new ones.
    pub chosen: &'a BTreeSet<SegmentId>,
    pub compact: bool,
}

/// A rollup of a checkpoint whose new segments have yet to be written.
pub(in crate::checkpoint) struct Advanced {
    fingerprint: u64,
    runs: Runs,
    uncovered: Vec<Uncovered>,
    covers_new_segments: bool,
}

impl Changes<'_> {
    pub async fn advance(&self, files: &mut NewFiles) -> Result<Vec<Advanced>> {
        let mut all = Vec::<Advanced>::new();
        for (view, fingerprint) in self.snapshot.schema.rollups() {
            if all.iter().any(|twin| twin.fingerprint == fingerprint) {
                continue;
            }
            let advanced = match self.of_view(view, fingerprint, files).await {
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    tracing::warn!(
                        table = self.table.name(),
                        error = error.message,
                        "a rollup must be built again"
                    );
                    None
                }
                advanced => advanced?,
            };
            all.push(advanced.unwrap_or_else(|| {
                let uncovered = self.segments.iter().filter(|it| !self.chosen.contains(&it.id()));
                let uncovered = uncovered.map(not_tried).collect();
                Advanced {
                    fingerprint,
                    runs: Runs::default(),
                    uncovered,
                    covers_new_segments: false,
                }
            }));
        }
        Ok(all)
    }

    /// Returns `None` if the rollup must start again from nothing.
    async fn of_view(
        &self,
        view: usize,
        fingerprint: u64,
        files: &mut NewFiles,
    ) -> Result<Option<Advanced>> {
        let (mut runs, mut uncovered, gone) = self.start(fingerprint);
        let lacked: BTreeSet<_> = uncovered.iter().map(|it| SegmentId(it.segment.unique)).collect();
        uncovered.retain(|it| !self.chosen.contains(&SegmentId(it.segment.unique)));
        let copied = |is_lacked: bool| {
            let ids = self.chosen.iter().filter(|id| lacked.contains(id) == is_lacked);
            ids.flat_map(|id| self.current[id].clone()).collect::<Vec<_>>()
        };
        let in_memory = self.snapshot.parts.iter().filter(|part| part.chunk.in_memory().is_some());
        let new = in_memory.cloned().chain(copied(true)).collect();
        let mut more = self.sum(view, Difference { gone: gone.clone(), new }, files).await?;
        let covers_new_segments = more.is_some();
        if !covers_new_segments {
            let gone = [gone, copied(false)].concat();
            more = self.sum(view, Difference { gone, new: Vec::new() }, files).await?;
        }
        let Some(more) = more else { return Ok(None) };
        runs.extend(self.table, files, more).await?;

        uncovered.sort_by_key(|it| it.failed_with.is_some());
        let (mut left, mut tries) = (Vec::new(), 0);
        for mut entry in uncovered {
            let may_try =
                (self.compact || tries < SEGMENTS_PER_CHECKPOINT) && has_room(&self.table.storage);
            if let Some(segment) =
                self.segments.iter().find(|it| may_try && is_worth_trying(&entry, it))
            {
                let rows =
                    Difference { gone: Vec::new(), new: self.current[&segment.id()].clone() };
                tries += 1;
                if let Some(more) = self.sum(view, rows, files).await? {
                    runs.extend(self.table, files, more).await?;
                    continue;
                }
                entry.failed_with = Some(segment.live_rows);
            }
            left.push(entry);
        }
        runs.store(self.table, files, self.compact).await?;
        Ok(Some(Advanced { fingerprint, runs, uncovered: left, covers_new_segments }))
    }

    /// Returns the runs to go on from, the segments that they lack, and their rows that have died.
    fn start(&self, fingerprint: u64) -> (Runs, Vec<Uncovered>, Vec<Part>) {
        let is_truncated = self.snapshot.state.truncated_at > self.previous.state.position;
        let Some((record, stored)) =
            self.rollups.sound(self.previous, fingerprint).filter(|_| !is_truncated)
        else {
            return (Runs::default(), self.segments.iter().map(not_tried).collect(), Vec::new());
        };
        let before = covered(record, self.published)
            .map(|it| it.clone().altered(&self.previous.schema, &self.snapshot.schema));
        let gone =
            Difference::between(&before.collect::<Vec<_>>(), covered(record, &self.snapshot.parts))
                .gone;
        let runs = stored.runs.iter().cloned().zip(record.runs.iter().cloned());
        (Runs(runs.collect()), record.uncovered.clone(), gone)
    }

    /// Returns `None` if the view's query fails for one of the rows.
    async fn sum(
        &self,
        view: usize,
        rows: Difference,
        files: &mut NewFiles,
    ) -> Result<Option<Runs>> {
        let (storage, bytes_max) = (&self.table.storage, bytes_max(self.table));
        let mut summing = Summing::new(
            self.snapshot.schema.clone(),
            view,
            storage.backends.summarizers.clone(),
            rows,
        );
        let mut runs = Runs::default();
        loop {
            let step = async move {
                let progress = summing.step().await?;
                let is_due = matches!(progress, Progress::Done) || summing.bytes() > bytes_max;
                Ok((progress, is_due.then(|| summing.take_run()), summing))
            };
            let (started, progress, run);
            started = Instant::now();
            (progress, run, summing) = storage.backends.pool.drive(step).await?;
            if let Some(run) = run {
                runs.extend(self.table, files, Runs(vec![(run, Vec::new())])).await?;
            }
            match progress {
                Progress::More => storage.yield_to_queries(started.elapsed()).await,
                Progress::Done => return Ok(Some(runs)),
                Progress::Failed(_) => return Ok(None),
            }
        }
    }
}

fn not_tried(segment: &SegmentRecord) -> Uncovered {
    Uncovered { segment: segment.file, failed_with: None }
}

impl StoredRollups {
    /// Completes a checkpoint's rollups, given its new segments.
    pub(in crate::checkpoint) fn of(
        all: Vec<Advanced>,
        new: &[SegmentRecord],
    ) -> (Vec<RollupRecord>, Self) {
        let finish = |Advanced { fingerprint, runs, mut uncovered, covers_new_segments }| {
            uncovered.extend(new.iter().filter(|_| !covers_new_segments).map(not_tried));
            let (open, runs) = runs.0.into_iter().unzip();
            (
                RollupRecord { fingerprint, runs, uncovered },
                Arc::new(StoredRollup::new(fingerprint, open)),
            )
        };
        let (records, stored) = all.into_iter().map(finish).unzip();
        (records, Self(stored))
    }
}
