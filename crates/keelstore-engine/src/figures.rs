//! What this process has done to a table, and how far its background work is behind. Reading them
//! waits for nothing, so they can be had while the catalog or the fold is in trouble.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use crate::checkpoint::compaction_debt_bytes;
use crate::{Checkpoint, Table};

/// Since this process started. Each event is counted by one node: the one that commits it, or that
/// writes the checkpoint after the fold has rejected or dropped it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub written: u64,
    pub rejected: u64,
    pub dropped: u64,
    pub failed_checkpoints: u64,
}

/// A replica, as the fold last reported it.
pub(crate) struct Unsettled {
    pub memory_bytes: u64,
    /// When it applied the first entry that no checkpoint covers.
    pub since: Option<Instant>,
    pub checkpoint: Arc<Checkpoint>,
}

/// Of the replicas on this node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub counts: Counts,
    /// Committed, and not yet folded.
    pub backlog_bytes: u64,
    pub unflushed_bytes: u64,
    pub unflushed_age: Duration,
    pub compaction_debt_bytes: u64,
    pub segments: u64,
    pub segment_bytes: u64,
}

impl Table {
    pub fn figures(&self) -> Figures {
        let (body, mut figures) = (&self.body, Figures::default());
        figures.counts = *body.counts.lock();
        figures.backlog_bytes = body.backlog_bytes.load(Ordering::SeqCst);
        for Unsettled { memory_bytes, since, checkpoint } in body.unsettled.lock().iter() {
            figures.unflushed_bytes += memory_bytes;
            figures.unflushed_age =
                figures.unflushed_age.max(since.map_or(Duration::ZERO, |since| since.elapsed()));
            figures.compaction_debt_bytes += compaction_debt_bytes(checkpoint, &body.node.settings);
            figures.segments += checkpoint.segments.len() as u64;
            figures.segment_bytes += checkpoint.segments.iter().map(|it| it.bytes).sum::<u64>();
        }
        figures
    }
}
