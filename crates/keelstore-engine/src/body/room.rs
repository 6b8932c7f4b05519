//! Whether a table has room for a write, on every node that will fold it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use keelstore_core::{Error, ErrorKind, Position, Result, ShardId};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Body;
use crate::cluster::View;
use crate::log::Entry;
use crate::node::Node;

/// Word from other nodes is up to a tick old, so writers may be this many backlogs ahead of it.
const BACKLOGS_ELSEWHERE: u64 = 8;

/// How large a table's stored rows are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub bytes: u64,
    pub rows: u64,
    /// The least that a new row takes.
    pub fixed_row_bytes: u64,
}

impl Extent {
    /// About the bytes that this many events copy out of stored rows. However few columns an update
    /// gives, it makes a whole new row; but events can copy only rows that exist.
    pub fn copied_by(self, events: u64) -> u64 {
        self.bytes / self.rows.max(1) * events.min(self.rows)
    }
}

/// This node's commits that some replica has yet to fold, and what else the cluster has said.
#[derive(Default)]
pub(crate) struct Unfolded {
    /// The end and the bytes of each.
    commits: VecDeque<(Position, u64)>,
    bytes: u64,
    is_busy: bool,
    /// Of the node that holds the most.
    extent: Extent,
}

impl Body {
    pub fn extent(&self) -> Extent {
        let (here, elsewhere) = (self.progress.lock().extent, self.unfolded.lock().extent);
        if elsewhere.rows > here.rows { elsewhere } else { here }
    }

    /// About the memory, and so the work, that folding an entry takes.
    pub fn fold_bytes(&self, entry: &Entry) -> u64 {
        let extent = self.extent();
        let fresh = entry.events() * extent.fixed_row_bytes;
        entry.payload_bytes().max(fresh).max(extent.copied_by(entry.events()))
    }

    pub fn note_commit(&self, end: Position, bytes: u64) {
        if self.node.cluster.is_some() {
            let mut unfolded = self.unfolded.lock();
            unfolded.commits.push_back((end, bytes));
            unfolded.bytes += bytes;
        }
    }

    /// Takes in what the nodes have said. While a shard has no serving replica, nothing is folded.
    pub fn see(&self, view: &View) {
        let serving = || view.progress(self.id).filter(|(_, at)| !at.serving.is_empty());
        let is_served = |shard| serving().any(|(_, at)| at.serving.contains(&ShardId(shard)));
        let folded = serving().map(|(_, progress)| progress.position).min();
        let folded = folded.filter(|_| (0..self.shards).all(is_served));
        let mut unfolded = self.unfolded.lock();
        while let Some((_, bytes)) = unfolded.commits.pop_front_if(|(end, _)| Some(*end) <= folded)
        {
            unfolded.bytes -= bytes;
        }
        unfolded.is_busy = serving().any(|(node, _)| node.is_busy && node.name != self.node.name());
        let extents = serving().map(|(_, progress)| progress.extent);
        unfolded.extent = extents.max_by_key(|extent| extent.rows).unwrap_or_default();
    }

    /// On one machine. A cluster waits for no one replica.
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

    pub async fn wait_for_room(&self) -> Result<()> {
        let Node { memory, settings, .. } = &*self.node;
        // Until then, nobody knows how much room it takes.
        self.wait_until_loaded().await?;
        let has_room = || {
            let elsewhere = self.unfolded.lock();
            !elsewhere.is_busy
                && elsewhere.bytes / BACKLOGS_ELSEWHERE <= settings.backlog_bytes_max
                && self.backlog_bytes.load(Ordering::SeqCst) <= settings.backlog_bytes_max
                && memory.has_room_for_writes()
        };
        memory.wait(settings.write_wait_max, has_room).await
    }

    /// How much of something that is spread over all shards comes to the node that has the most.
    pub fn share_of_a_node(&self, amount: u64) -> u64 {
        let view = self.node.view();
        let held =
            |view: &View| view.progress(self.id).map(|(_, at)| at.serving.len() as u64).max();
        let most = view.and_then(|view| held(&view)).filter(|&most| most > 0);
        most.map_or(amount, |most| amount / u64::from(self.shards) * most)
    }

    /// Not for a cluster's new table, until its nodes have said that they hold it.
    pub fn is_room_known(&self) -> bool {
        let is_told = |view: &View| {
            let is_served =
                |shard| view.progress(self.id).any(|(_, at)| at.serving.contains(&shard));
            (0..self.shards).map(ShardId).all(is_served)
        };
        self.node.view().is_none_or(|view| is_told(&view))
    }

    /// The fold cannot refuse what is committed, so upserts must stop before memory or disk run
    /// out. Deletes and DDL still pass: they are how room is made.
    ///
    /// The write at hand may bring so many `new_keys`, and makes `bytes` of rows.
    pub fn check_room(&self, new_keys: Option<u64>, bytes: u64) -> Result<()> {
        let check = |spare_keys, is_nearly_full, spare_disk_bytes| {
            let problem = if new_keys.is_some_and(|keys| keys > spare_keys) {
                "its keys could take the indexes past their share of memory; raise --memory"
            } else if is_nearly_full {
                "a shard holds nearly all the rows that it can; use a table with more shards"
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
            return check(
                self.node.memory.spare_keys(),
                is_nearly_full,
                self.node.spare_disk_bytes(),
            );
        };
        let mut holders = view.progress(self.id).filter(|(_, at)| at.needs_log_after().is_some());
        holders.try_for_each(|(node, progress)| {
            check(node.spare_keys, progress.is_nearly_full, node.spare_disk_bytes)
                .map_err(|error| error.at(format_args!("node {:?}", node.name)))
        })
    }
}
