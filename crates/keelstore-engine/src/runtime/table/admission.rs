//! Admission control: whether every node that will apply a write has the capacity for it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use keelstore_catalog::{Entry, RowSizeStats};
use keelstore_core::{Error, ErrorKind, Position, Result};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::super::membership::ClusterView;
use super::super::node::NodeContext;
use super::TableContext;

/// Other nodes' progress is up to a tick old, so their backlog may be this many times
/// `backlog_bytes_max` before writers wait.
const BACKLOGS_ELSEWHERE: u64 = 8;

/// This node's commits that some replica has yet to apply, and the load that the nodes report.
#[derive(Default)]
struct RemoteBacklog {
    /// The end position and the bytes of each commit.
    commits: VecDeque<(Position, u64)>,
    bytes: u64,
    is_busy: bool,
    /// The row sizes from the node that has the most rows.
    row_sizes: RowSizeStats,
    /// The size of one shard, as it was when a node last served any.
    shard_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Admission {
    /// The [`TableContext::apply_bytes`] of the log that is committed but not yet applied here.
    pub backlog_bytes: AtomicU64,
    remote: Mutex<RemoteBacklog>,
}

impl TableContext {
    pub fn row_sizes(&self) -> RowSizeStats {
        let (here, elsewhere) =
            (self.progress.lock().row_sizes, self.admission.remote.lock().row_sizes);
        if elsewhere.rows > here.rows { elsewhere } else { here }
    }

    /// Estimates the memory, and so the work, that applying an entry takes.
    pub fn apply_bytes(&self, entry: &Entry) -> u64 {
        let row_sizes = self.row_sizes();
        let fresh = entry.events() * row_sizes.fixed_row_bytes;
        entry.payload_bytes().max(fresh).max(row_sizes.bytes_copied_by(entry.events()))
    }

    pub fn note_commit(&self, end: Position, bytes: u64) {
        if self.node.cluster.is_some() {
            let mut remote = self.admission.remote.lock();
            remote.commits.push_back((end, bytes));
            remote.bytes += bytes;
        }
    }

    /// Updates the remote backlog from the nodes' heartbeats. While any shard has no serving
    /// replica, no commit counts as applied.
    pub fn observe(&self, view: &ClusterView) {
        let serving = || view.progress(self.id).filter(|(_, at)| !at.serving.is_empty());
        let is_served = |shard| serving().any(|(_, at)| at.serving.contains(&shard));
        let applied = serving().map(|(_, progress)| progress.position).min();
        let applied = applied.filter(|_| self.shards().ids().all(is_served));
        let mut remote = self.admission.remote.lock();
        while let Some((_, bytes)) = remote.commits.pop_front_if(|(end, _)| Some(*end) <= applied) {
            remote.bytes -= bytes;
        }
        remote.is_busy = serving().any(|(node, _)| node.is_busy && node.name != self.node.name());
        let extents = serving().map(|(_, progress)| progress.row_sizes);
        remote.row_sizes = extents.max_by_key(|row_sizes| row_sizes.rows).unwrap_or_default();
        let sizes = serving().map(|(_, at)| (at.row_sizes.bytes, at.serving.len() as u64));
        let (bytes, shards) = sizes.fold((0, 0), |all, own| (all.0 + own.0, all.1 + own.1));
        remote.shard_bytes = bytes.checked_div(shards).unwrap_or(remote.shard_bytes);
    }

    /// The mean size of the table's shards in a cluster.
    pub fn shard_bytes(&self) -> u64 {
        self.admission.remote.lock().shard_bytes
    }

    /// On one machine, waits until the table has loaded. In a cluster it returns at once, because a
    /// cluster does not wait for any single replica.
    pub async fn wait_until_loaded(&self) -> Result<()> {
        if self.node.cluster.is_some() {
            return Ok(());
        }
        let recovering =
            |_| Error::unavailable(format!("table {:?} is still being recovered", self.name()));
        timeout(self.node.settings.write_wait_max, self.health.loaded())
            .await
            .map_err(recovering)?
    }

    pub async fn wait_for_admission(&self) -> Result<()> {
        let NodeContext { memory, settings, .. } = &*self.node;
        // The table's memory use is unknown until it has loaded.
        self.wait_until_loaded().await?;
        let is_admitted = || {
            let elsewhere = self.admission.remote.lock();
            !elsewhere.is_busy
                && elsewhere.bytes / BACKLOGS_ELSEWHERE <= settings.backlog_bytes_max
                && self.admission.backlog_bytes.load(Ordering::SeqCst) <= settings.backlog_bytes_max
                && memory.admits_writes()
        };
        memory.wait(settings.write_wait_max, is_admitted).await
    }

    /// Given an amount that is spread over all shards, returns the part that falls on the node with
    /// the most shards.
    pub fn largest_node_share(&self, amount: u64) -> u64 {
        let view = self.node.view();
        let most_shards = |view: &ClusterView| {
            view.progress(self.id).map(|(_, at)| at.serving.len() as u64).max()
        };
        let most = view.and_then(|view| most_shards(&view)).filter(|&most| most > 0);
        most.map_or(amount, |most| amount / u64::from(self.shards().count) * most)
    }

    /// Whether the capacity of the table's nodes is known. For a new table in a cluster, it is
    /// unknown until every shard is reported as serving.
    pub fn is_capacity_known(&self) -> bool {
        let is_told = |view: &ClusterView| {
            let is_served =
                |shard| view.progress(self.id).any(|(_, at)| at.serving.contains(&shard));
            self.shards().ids().all(is_served)
        };
        self.node.view().is_none_or(|view| is_told(&view))
    }

    /// Refuses a write that could exhaust a shard or the disk. The applier cannot refuse what is
    /// committed, so upserts must be stopped here. Deletes and DDL are still allowed, because they
    /// free space.
    ///
    /// The write produces `bytes` of rows.
    pub fn check_capacity(&self, bytes: u64) -> Result<()> {
        let check = |is_nearly_full, spare_disk_bytes| {
            let problem = if is_nearly_full {
                "a shard holds nearly all the rows that it can; give the table more shards"
            } else if spare_disk_bytes / 2 < bytes {
                "the disk is nearly full"
            } else {
                return Ok(());
            };
            let name = self.name();
            let refusal = format!("table {name:?} has no room for this write: {problem}");
            Err(Error::new(ErrorKind::Exhausted, refusal))
        };
        let Some(view) = self.node.view() else {
            let is_nearly_full = self.progress.lock().is_nearly_full;
            return check(is_nearly_full, self.node.storage.spare_disk_bytes());
        };
        let mut nodes = view.progress(self.id).filter(|(_, at)| at.needs_log_after().is_some());
        nodes.try_for_each(|(node, progress)| {
            check(progress.is_nearly_full, node.spare_disk_bytes)
                .map_err(|error| error.at(format_args!("node {:?}", node.name)))
        })
    }
}
