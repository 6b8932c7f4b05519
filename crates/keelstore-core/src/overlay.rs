//! Applies entries that are not committed to a snapshot, without changing the shard.
//!
//! A transaction reads its own writes this way, and a write that could fail in the merge is tried
//! out this way before it commits. The rows of the keys concerned move into a private [`Shard`], so
//! the code that merges them is the code that will merge them after the commit.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;

use crate::probe::{Probe, address_of};
use crate::{
    Chunk, CommittedBatch, Keys, Micros, Part, Position, Rejected, Result, Schema, Shard, Snapshot,
};

pub struct Overlay {
    /// The rows that the entries can merge with.
    shard: Shard,
    /// The snapshot's other rows, which are in memory and in no index.
    rest: Vec<Part>,
    /// The size of the chunks that `shard` shares with the snapshot.
    shared_bytes: u64,
}

impl Overlay {
    /// Prepares for entries whose keys have these sorted `hashes`.
    ///
    /// `probe` may be later than the snapshot. It then misses only rows that have died or moved
    /// since, and those are searched. So the cost follows the keys and the changes, not the shard.
    pub fn new(snapshot: &Snapshot, hashes: &[u64], probe: &Probe) -> Self {
        let in_memory = |part: &Part| part.chunk.in_memory().map(address_of);
        let later: HashMap<_, _> = probe.parts.iter().map(|part| (in_memory(part), part)).collect();
        let (mut taken, mut rest) = (Vec::new(), Vec::new());
        for part in snapshot.parts.iter() {
            // A segment has its own index. Without a key, a tombstone may name any row.
            let Some(chunk) = part.chunk.in_memory().filter(|_| snapshot.schema.is_keyed()) else {
                taken.push(part.clone());
                continue;
            };
            let address = address_of(chunk);
            let died = match later.get(&Some(address)) {
                _ if hashes.is_empty() => None,
                Some(later) if later.live_rows == part.live_rows => None,
                Some(later) => Some(&part.live & &!&later.live),
                None => Some(part.live.clone()),
            };
            let mut rows = probe.rows.get(&address).cloned().unwrap_or_default();
            if let Some(died) = died {
                let died = died.set_indices().zip(chunk.keys.hashes_of(died.set_indices()));
                let wanted = died.filter(|(_, hash)| hashes.binary_search(hash).is_ok());
                rows.extend(wanted.map(|(row, _)| row));
            }
            if rows.is_empty() {
                rest.push(part.clone());
                continue;
            }
            let mut mask = BooleanBufferBuilder::new(part.live.len());
            mask.resize(part.live.len());
            rows.into_iter().for_each(|row| mask.set_bit(row, true));
            let mask = mask.finish();
            taken.push(part.only(&mask));
            rest.push(part.only(&!&mask));
        }
        let shard = Shard::load(Snapshot { parts: taken.into(), ..snapshot.clone() });
        Self { shared_bytes: shard.sizes().memory_bytes, shard, rest }
    }

    pub fn schema(&self) -> &Arc<Schema> {
        self.shard.schema()
    }

    /// The memory that the overlay takes besides the snapshot.
    pub fn memory_bytes(&self) -> u64 {
        self.shard.sizes().memory_bytes.saturating_sub(self.shared_bytes) + self.shard.index_bytes()
    }

    pub async fn apply(&mut self, events: CommittedBatch) -> Result<Vec<Rejected>> {
        self.shard.apply(vec![events]).await
    }

    /// In a keyed table, this must follow a TRUNCATE.
    pub async fn put(&mut self, position: Position, chunks: Vec<Chunk>) -> Result<()> {
        self.shard.put(position, chunks).await
    }

    pub fn truncate(&mut self, position: Position) {
        self.shard.truncate(position);
        (self.rest, self.shared_bytes) = Default::default();
    }

    pub fn alter(&mut self, position: Position, to: Arc<Schema>) {
        let from = self.shard.schema();
        self.rest = self.rest.drain(..).map(|part| part.altered(from, &to)).collect();
        self.shard.alter(position, to);
    }

    pub async fn retain(&mut self, position: Position, from: Micros) -> Result<()> {
        for part in &mut self.rest {
            let chunk = part.chunk.in_memory().expect("the shard has all segments");
            *part = part.only(&!&chunk.rows_before(self.shard.schema(), from));
        }
        self.shard.retain(position, from).await
    }

    /// It must come before any row is put, and after a truncate of those that were there.
    pub async fn follow(&mut self, position: Position, to: crate::CutOffs) -> Result<()> {
        self.shard.follow(position, to).await
    }

    /// The keys must be among those that the overlay was prepared for.
    pub async fn look_up(&self, keys: &Keys) -> Result<Vec<Part>> {
        self.shard.look_up(keys).await
    }

    pub fn into_snapshot(mut self) -> Snapshot {
        let own = self.shard.snapshot();
        self.rest.extend(own.parts.iter().cloned());
        Snapshot { parts: self.rest.into(), ..own }
    }
}
