//! Chooses the segments that a checkpoint rewrites.
//!
//! Between compactions a segment is more than half live, and a shard has a bounded number of
//! small ones. A small segment joins others only of about its size, so a row is rewritten a
//! logarithmic number of times.

use std::collections::BTreeSet;

use keelstore_core::SegmentId;

use super::{Checkpoint, SegmentRecord};
use crate::Settings;

/// A checkpoint stops choosing after this many segments' worth, so that flushes are not held up.
const FULL_SEGMENTS_PER_CHECKPOINT: f64 = 4.0;

/// How much of a full segment the live rows would fill.
fn fill(segment: &SegmentRecord, settings: &Settings) -> f64 {
    let by_rows = segment.rows as f64 / settings.segment_rows_max as f64;
    let by_bytes = segment.cache_bytes as f64 / settings.segment_bytes_max() as f64;
    by_rows.max(by_bytes) * segment.live_rows as f64 / segment.rows as f64
}

/// `segments` have their live rows as of the snapshot. `flushed_rows` are written in any case.
/// `compact` asks for everything that is worth any gain.
pub(super) fn choose(
    segments: &[SegmentRecord],
    flushed_rows: u64,
    compact: bool,
    settings: &Settings,
) -> BTreeSet<SegmentId> {
    let mut by_size: Vec<_> = segments.iter().collect();
    by_size.sort_by_key(|segment| segment.live_rows);
    let (mut chosen, mut small) = (BTreeSet::new(), Vec::new());
    let (mut rows, mut filled) = (flushed_rows, 0.0);
    for segment in by_size {
        let is_wasteful =
            segment.live_rows * 2 <= segment.rows && filled < FULL_SEGMENTS_PER_CHECKPOINT;
        if is_wasteful || compact && segment.live_rows < segment.rows {
            chosen.insert(segment.id());
            rows += segment.live_rows;
            filled += fill(segment, settings);
        } else if fill(segment, settings) < 0.5 {
            small.push(segment);
        }
    }
    let is_crowded = small.len() >= settings.small_segments_max.max(2);
    if is_crowded || compact && (rows > 0 || small.len() > 1) {
        for (nth, segment) in small.into_iter().enumerate() {
            if !compact && nth >= 2 && segment.live_rows > rows {
                break;
            }
            chosen.insert(segment.id());
            rows += segment.live_rows;
        }
    }
    chosen
}

/// Whether a checkpoint left work for another.
pub(crate) fn compaction_is_due(checkpoint: &Checkpoint, settings: &Settings) -> bool {
    !choose(&checkpoint.segments, 0, false, settings).is_empty()
}
