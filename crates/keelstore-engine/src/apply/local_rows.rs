//! A table's rows for small queries, which need no pin: they use only this node's replicas, and end at once.
//!
//! All queries at one position share one snapshot. So while nothing is written, they do not even send the
//! applier a message.

use std::sync::{Arc, Weak};

use futures::FutureExt;
use keelstore_core::{Hits, IndexedParts, Keys, Position, Result, ShardId};

use super::Applier;
use super::commands::{ApplyCommand, LocalRows, ReplicaRequest};
use super::handle::ApplierHandle;
use crate::wal::ReadPoint;

/// The applier's reference to the snapshot that queries share.
pub(super) struct SharedRows {
    handle: Arc<ApplierHandle>,
    rows: Arc<LocalRows>,
    /// The sequence number of each shard's checkpoint.
    sequences: Vec<(ShardId, u64)>,
}

impl Drop for SharedRows {
    fn drop(&mut self) {
        *self.handle.shared_rows.lock() = Weak::new();
    }
}

impl ApplierHandle {
    /// Returns all rows, or those of some keys, at `head` or later. Returns `None` if that needs another
    /// node, or if looking the keys up has to wait for a segment's blocks.
    pub async fn local_rows(
        &self,
        head: Position,
        keys: Option<Keys>,
    ) -> Result<Option<Arc<LocalRows>>> {
        if keys.is_none()
            && let Some(shared) = self.shared_rows.lock().upgrade()
            && shared.point.position >= head
        {
            return Ok(Some(shared));
        }
        let request = |reply| ReplicaRequest::Local { keys: keys.clone(), reply };
        self.request(request, |request| ApplyCommand::Request(head, request)).await
    }
}

impl Applier {
    /// Lets go of a snapshot that keeps replaced rows or segments.
    pub(super) fn drop_stale_rows(&mut self) {
        let is_current = |shared: &SharedRows| {
            let sequence =
                |shard| Some(self.replicas[self.replica(shard).ok()?].checkpoint.sequence);
            shared.rows.point.position == self.applied.position
                && shared.sequences.iter().all(|&(shard, was)| sequence(shard) == Some(was))
        };
        if !self.shared_rows.as_ref().is_some_and(is_current) {
            self.shared_rows = None;
        }
    }

    pub(super) fn local_rows(
        &mut self,
        position: Position,
        keys: Option<&Keys>,
    ) -> Option<Arc<LocalRows>> {
        if let (None, Some(shared)) = (keys, &self.shared_rows) {
            return Some(shared.rows.clone());
        }
        let (set, hashes) = (self.table.shards(), keys.map(Keys::hashes));
        let is_needed = |shard: &ShardId| match (&hashes, set.hashes(*shard)) {
            (Some(hashes), Some(own)) => hashes.iter().any(|&hash| own.contains(hash)),
            _ => true,
        };
        let (mut parts, mut found, mut sequences, mut shards, mut last) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), None);
        for shard in set.ids().filter(is_needed) {
            let index = self.replica(shard).ok()?;
            let replica =
                Some(&mut self.replicas[index]).filter(|it| it.end.position == position)?;
            match keys {
                Some(keys) => {
                    found.extend(replica.shard.look_up_in_place(keys).now_or_never()?.ok()?)
                }
                None => {
                    let all = replica.shard.snapshot().parts;
                    parts.extend(all.iter().filter(|part| part.live_rows > 0).cloned());
                    sequences.push((shard, replica.checkpoint.sequence));
                    if replica.shard.schema().rollups().next().is_some() {
                        shards.push(replica.read());
                    }
                }
            }
            last = Some(index);
        }
        let shard = &self.replicas[last?].shard;
        let point = ReadPoint { position, retained_from: shard.state().cut_offs.retained_from };
        let (of_keys, found) = keys.map(|_| Hits::of_rows(found)).unzip();
        let (schema, rows) = (shard.schema().clone(), IndexedParts::new(of_keys.unwrap_or(parts)));
        let rows = Arc::new(LocalRows { point, schema, rows, found, shards });
        if keys.is_none() {
            *self.handle.shared_rows.lock() = Arc::downgrade(&rows);
            self.shared_rows =
                Some(SharedRows { handle: self.handle.clone(), rows: rows.clone(), sequences });
        }
        Some(rows)
    }
}
