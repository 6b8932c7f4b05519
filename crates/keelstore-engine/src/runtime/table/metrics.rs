//! A table's metrics: what this process has done to it, and how far its background work is behind.
//! Reading them waits for nothing, so they are available while the catalog or the applier is in
//! trouble.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use keelstore_catalog::Checkpoint;
use tokio::time::Instant;

use super::TableContext;

/// A table's counters since this process started. Each event is counted by one node: the one that
/// commits it, or that writes the checkpoint after the applier has rejected or dropped it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableCounters {
    pub written: u64,
    pub rejected: u64,
    pub dropped: u64,
    pub failed_checkpoints: u64,
}

/// A replica's metrics, as the applier last reported them.
pub(crate) struct ReplicaMetrics {
    pub memory_bytes: u64,
    /// When the replica applied the first entry that no checkpoint covers.
    pub since: Option<Instant>,
    pub checkpoint: Arc<Checkpoint>,
}

/// The metrics of a table's replicas on this node.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableMetrics {
    pub counters: TableCounters,
    /// Bytes that are committed but not yet applied.
    pub backlog_bytes: u64,
    pub unflushed_bytes: u64,
    pub unflushed_age: Duration,
    pub compaction_debt_bytes: u64,
    pub segments: u64,
    pub segment_bytes: u64,
    pub rollup_bytes: u64,
}

impl TableContext {
    pub fn metrics(&self) -> TableMetrics {
        let mut metrics = TableMetrics {
            counters: *self.counters.lock(),
            backlog_bytes: self.admission.backlog_bytes.load(Ordering::SeqCst),
            ..TableMetrics::default()
        };
        for ReplicaMetrics { memory_bytes, since, checkpoint } in self.replica_metrics.lock().iter()
        {
            metrics.unflushed_bytes += memory_bytes;
            metrics.unflushed_age =
                metrics.unflushed_age.max(since.map_or(Duration::ZERO, |since| since.elapsed()));
            metrics.compaction_debt_bytes += keelstore_storage::checkpoint::compaction_debt_bytes(
                checkpoint,
                &self.node.storage,
            );
            metrics.rollup_bytes += checkpoint.rollups.iter().map(|it| it.bytes()).sum::<u64>();
            metrics.segments += checkpoint.segments.len() as u64;
            metrics.segment_bytes += checkpoint.segments.iter().map(|it| it.bytes).sum::<u64>();
        }
        metrics
    }
}
