//! The snapshots that a node keeps for readers, and the pins that its own readers have elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::protocol::PeerRequest;
use crate::apply::TableSnapshot;
use crate::runtime::ClusterView;

#[derive(Default)]
pub(crate) struct Pins {
    /// The snapshots by pin, each with the time at which it was taken.
    kept: Mutex<BTreeMap<u64, (Arc<TableSnapshot>, Instant)>>,
    open: Mutex<BTreeSet<u64>>,
    /// The release requests to send, each with the address of its node.
    outbox: Mutex<Vec<(String, PeerRequest)>>,
    posted: Notify,
}

impl Pins {
    pub fn insert(&self, pin: u64, snapshot: TableSnapshot) {
        self.kept.lock().insert(pin, (Arc::new(snapshot), Instant::now()));
    }

    pub fn get(&self, pin: u64) -> Result<Arc<TableSnapshot>> {
        let snapshot = self.kept.lock().get(&pin).map(|(snapshot, _)| snapshot.clone());
        snapshot.ok_or_else(|| Error::unavailable("the query's snapshot has expired; run it again"))
    }

    pub fn remove(&self, pin: u64) {
        // Bind the snapshot, so that its chunks are freed after the lock is released.
        let _reading = self.kept.lock().remove(&pin);
    }

    /// Drops the snapshots whose release request was lost, or whose reader is dead. A pin younger
    /// than `grace` is kept, because it may not be in its reader's heartbeat yet.
    pub fn expire(&self, view: &ClusterView, grace: Duration) {
        let own = self.opened();
        let is_open =
            |pin| own.contains(&pin) || view.live_nodes().any(|node| node.pins.contains(&pin));
        self.kept.lock().retain(|&pin, (_, since)| since.elapsed() < grace || is_open(pin));
    }

    pub fn kept(&self) -> usize {
        self.kept.lock().len()
    }

    pub fn open(&self, pin: u64) {
        self.open.lock().insert(pin);
    }

    pub fn opened(&self) -> BTreeSet<u64> {
        self.open.lock().clone()
    }

    pub fn close(&self, pin: u64, releases: impl Iterator<Item = (String, PeerRequest)>) {
        self.open.lock().remove(&pin);
        for release in releases {
            self.outbox.lock().push(release);
            self.posted.notify_one();
        }
    }

    pub async fn next_releases(&self) -> Vec<(String, PeerRequest)> {
        self.posted.notified().await;
        std::mem::take(&mut *self.outbox.lock())
    }
}
