//! Chooses the segments that a checkpoint rewrites.
//!
//! Between compactions a segment is more than half live, and a shard has a bounded number of small
//! ones. A small segment is merged only with others of about its size, so a row is rewritten a
//! logarithmic number of times.

use std::collections::BTreeSet;

use keelstore_catalog::{Checkpoint, FormatVersion, SegmentRecord};
use keelstore_core::{Schema, SegmentId};

use crate::context::{Storage, StorageSettings};

/// A checkpoint stops choosing half-dead segments once their live rows would fill this many
/// segments, so that flushes are not delayed.
const FULL_SEGMENTS_PER_CHECKPOINT: f64 = 4.0;

/// How much of a full segment the live rows would fill.
fn fill(segment: &SegmentRecord, settings: &StorageSettings) -> f64 {
    let by_rows = segment.rows as f64 / settings.segment_rows_max as f64;
    let by_bytes =
        (segment.cache_bytes + segment.indexing_bytes) as f64 / settings.segment_bytes_max as f64;
    by_rows.max(by_bytes) * live_share(segment)
}

fn live_share(segment: &SegmentRecord) -> f64 {
    segment.live_rows as f64 / segment.rows as f64
}

fn is_wasteful(segment: &SegmentRecord) -> bool {
    segment.live_rows * 2 <= segment.rows
}

/// Whether a rewrite would give the segment a summary or an index that it lacks.
fn is_outdated(segment: &SegmentRecord, schema: &Schema, storage: &Storage) -> bool {
    segment.summary.is_none() && storage.write_version() > FormatVersion::V1
        || segment.lacks_an_index_of(schema)
}

/// Whether the segment has anything that its table no longer does.
fn has_remains(segment: &SegmentRecord, schema: &Schema) -> bool {
    let is_dropped = |index| !schema.index_fingerprints().contains(index);
    segment.live_rows < segment.rows
        || segment.has_dropped_columns
        || segment.indexes.iter().any(is_dropped)
}

fn is_small(segment: &SegmentRecord, settings: &StorageSettings) -> bool {
    fill(segment, settings) < 0.5
}

/// The size of the segments that are due to be rewritten, whether or not there is enough disk space
/// to rewrite them.
pub fn compaction_debt_bytes(checkpoint: &Checkpoint, storage: &Storage) -> u64 {
    let settings = &storage.settings;
    let segments = || checkpoint.segments.iter();
    let small = segments().filter(|it| !is_wasteful(it) && is_small(it, settings)).count();
    let is_crowded = small >= settings.small_segments_max.max(2);
    let due = segments().filter(|it| {
        is_wasteful(it)
            || is_outdated(it, &checkpoint.schema, storage)
            || is_crowded && is_small(it, settings)
    });
    due.map(|segment| segment.bytes).sum()
}

/// Chooses the segments to rewrite. `segments` have their live-row counts as of the snapshot.
/// `flushed_rows` is the number of in-memory rows, which are written in any case. `compact` selects
/// every segment whose rewrite gains anything.
pub(super) fn choose(
    segments: &[SegmentRecord],
    schema: &Schema,
    flushed_rows: u64,
    compact: bool,
    storage: &Storage,
) -> BTreeSet<SegmentId> {
    let settings = &storage.settings;
    let mut by_size: Vec<_> = segments.iter().collect();
    by_size.sort_by_key(|segment| segment.live_rows);
    let (mut chosen, mut small) = (Vec::new(), Vec::new());
    let mut filled = 0.0;
    for segment in by_size {
        if (is_wasteful(segment) || is_outdated(segment, schema, storage))
            && filled < FULL_SEGMENTS_PER_CHECKPOINT
            || compact && (has_remains(segment, schema) || segment.lacks_an_index_of(schema))
        {
            chosen.push(segment);
            filled += fill(segment, settings);
        } else if is_small(segment, settings) {
            small.push(segment);
        }
    }
    let mut rows = flushed_rows + chosen.iter().map(|segment| segment.live_rows).sum::<u64>();
    let is_crowded = small.len() >= settings.small_segments_max.max(2);
    if is_crowded || compact && (rows > 0 || small.len() > 1) {
        for (nth, segment) in small.into_iter().enumerate() {
            if !compact && nth >= 2 && segment.live_rows > rows {
                break;
            }
            chosen.push(segment);
            rows += segment.live_rows;
        }
    }
    // A rewrite that does not fit on disk would make the flush fail too, on every retry.
    if !compact && !chosen.is_empty() {
        let mut spare = storage.spare_disk_bytes() as f64;
        chosen.retain(|segment| {
            let bytes = (segment.bytes + segment.cache_bytes) as f64 * live_share(segment);
            spare -= bytes;
            spare >= 0.0 || segment.live_rows == 0
        });
        // Rewriting a single, fully live segment gains nothing.
        if flushed_rows == 0
            && matches!(chosen[..], [only] if only.live_rows == only.rows && !is_outdated(only, schema, storage))
        {
            chosen.clear();
        }
    }
    chosen.into_iter().map(SegmentRecord::id).collect()
}

/// Whether a checkpoint left segments that another checkpoint should compact.
pub fn compaction_is_due(checkpoint: &Checkpoint, storage: &Storage) -> bool {
    !choose(&checkpoint.segments, &checkpoint.schema, 0, false, storage).is_empty()
}
