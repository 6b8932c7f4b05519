//! Derives a new pin from a pinned read, by applying entries that are not committed. Each node does
//! that for the shards that it has pinned, so no stored row travels.

use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_catalog::{Entry, LogAction, LogEntry};
use keelstore_core::{
    CommittedBatch, Error, ErrorKind, HashRange, Overlay, Position, Rejected, Result, Schema,
    check_segments,
};
use keelstore_formats::event_as_json;

use super::handle::TableHandle;
use super::protocol::{
    KeyColumns, MergeFailure, OverlayGoal, OverlayRequest, TableRequest, to_keys,
};
use super::{NodePin, PinnedRead, ask};
use crate::apply::{ShardSnapshot, TableSnapshot};
use crate::runtime::{MemoryUse, Reservation};
use crate::wal::{OwnBatch, read_shard_batches};

impl PinnedRead {
    /// Returns the table as it would be with these entries appended. With `keys`, the result has
    /// only the rows of those keys.
    pub(crate) async fn with_entries(
        &self,
        entries: Vec<Entry>,
        keys: Option<KeyColumns>,
    ) -> Result<Self> {
        let goal = keys.map_or(OverlayGoal::Scan, OverlayGoal::LookUp);
        match self.derive(entries, goal).await? {
            (_, failures) if !failures.is_empty() => Err(failures[0].error.clone()),
            (derived, _) => Ok(derived),
        }
    }

    /// Returns the events of these entries that would fail in the merge, in order.
    pub(crate) async fn try_out(&self, entries: Vec<Entry>) -> Result<Vec<MergeFailure>> {
        Ok(self.derive(entries, OverlayGoal::Trial).await?.1)
    }

    async fn derive(
        &self,
        entries: Vec<Entry>,
        goal: OverlayGoal,
    ) -> Result<(Self, Vec<MergeFailure>)> {
        let (table, nodes) = (self.table.clone(), self.nodes.clone());
        let mut derived = Self { pin: table.node.world.random.next(), nodes, table, ..*self };
        self.table.pins.open(derived.pin);
        let entries = entries.into_iter().map(|entry| (entry.inline.clone(), entry)).collect();
        let request = OverlayRequest { base: self.pin, entries, goal };
        let on_node = async |NodePin { node, .. }: &NodePin| {
            ask(&self.table, node, derived.pin, TableRequest::Overlay(request.clone()))
                .await?
                .overlaid()
        };
        let (answers, mut all) = (try_join_all(self.nodes.iter().map(on_node)).await?, Vec::new());
        for (node, (taken, failures)) in derived.nodes.iter_mut().zip(answers) {
            (node.rows, node.found) = (taken.rows, taken.found);
            all.extend(failures);
        }
        all.sort_by_key(|failure| (failure.entry, failure.ordinal));
        Ok((derived, all))
    }
}

/// One entry, as one shard sees it.
struct Step {
    position: Position,
    action: LogAction,
    events: Option<OwnBatch>,
}

/// The memory that an overlay takes.
struct OverlayMemory {
    reserved: Reservation,
    /// A single event is never refused: its writer cannot split it, and a row's size is limited.
    is_single_event: bool,
}

impl OverlayMemory {
    fn grow(&mut self, bytes: u64) -> Result<()> {
        let total = self.reserved.bytes() + bytes;
        if !self.is_single_event && total > self.reserved.available() {
            let cause = "the writes are too large to be merged in memory before they commit; \
                         split them, or raise --memory";
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        self.reserved.resize(total);
        Ok(())
    }
}

/// Reads a shard's part of the entries. `only` has the hashes of the only keys that matter.
async fn steps(
    table: &TableHandle,
    mut schema: Arc<Schema>,
    entries: &[LogEntry],
    (shard, only): (HashRange, Option<&[u64]>),
    memory: &mut OverlayMemory,
) -> Result<(Vec<Step>, Vec<u64>)> {
    let (mut steps, mut hashes) = (Vec::new(), only.unwrap_or_default().to_vec());
    for logged in entries {
        let (position, action) = (logged.position, &logged.entry.action);
        if let LogAction::Alter(next) = action {
            schema = next.clone();
        }
        if logged.entry.payload().is_none() {
            steps.push(Step { position, action: action.clone(), events: None });
            continue;
        }
        let read = read_shard_batches(table, &schema, logged, |of| of.overlaps(shard)).await;
        // Nothing refers to the files of an uncommitted write, so a sweep may have taken them.
        let batches = read.map_err(|error| match error.kind {
            ErrorKind::Corrupt => {
                Error::unavailable(format!("the write was held for too long; try again ({error})"))
            }
            _ => error,
        })?;
        for (from, batch) in batches {
            let Some(mut own) = batch.recut(&schema, position, from, shard)? else { continue };
            let mut bytes = logged.entry.payload_bytes() / u64::from(table.shards().count);
            if let OwnBatch::Events(own) = &mut own {
                if let Some(only) = only {
                    *own = own.select(&schema, |hash| only.binary_search(&hash).is_ok())?;
                } else if schema.is_keyed() {
                    hashes.extend(own.events.keys(&schema).hashes());
                }
                bytes = own.events.len() as u64 * schema.fixed_row_bytes()
                    + own.events.total_size() as u64;
            }
            memory.grow(bytes)?;
            steps.push(Step { position, action: action.clone(), events: Some(own) });
        }
    }
    Ok((steps, hashes))
}

/// One node's part of [`PinnedRead::derive`].
pub(super) async fn overlay(
    table: &TableHandle,
    OverlayRequest { base, entries, goal }: OverlayRequest,
) -> Result<(TableSnapshot, Vec<MergeFailure>)> {
    let (base, node) = (table.pins.get(base)?, &table.node);
    // A commit's time is never before the cut-off for tombstones, even if this clock is.
    let cut_offs = base.shards.iter().map(|shard| shard.snapshot.state.cut_offs.expired_before);
    let (first, now) = (base.position.next().0, cut_offs.fold(node.world.clock.now(), Ord::max));
    let logged = |(position, (inline, entry))| {
        LogEntry::new(Position(position), 0, now, Entry { inline, ..entry })
    };
    let entries: Vec<_> = (first..).zip(entries).map(logged).collect();
    let is_single_event = entries.iter().map(|logged| logged.entry.events()).sum::<u64>() == 1;
    let new_memory =
        || OverlayMemory { reserved: node.memory.reservation(MemoryUse::Queries), is_single_event };
    let keys =
        if let OverlayGoal::LookUp(keys) = &goal { Some(to_keys(keys.clone())) } else { None };
    let mut only = keys.as_ref().map(|keys| keys.hashes());
    only.iter_mut().for_each(|only| only.sort_unstable());

    let mut derived = TableSnapshot { shards: Vec::new(), found: Vec::new(), ..(*base).clone() };
    let (mut kept, mut failures) = (new_memory(), Vec::new());
    for shard in &base.shards {
        let (id, own) = (shard.checkpoint.shard, shard.snapshot.hashes);
        if only.as_ref().is_some_and(|only| !only.iter().any(|&hash| own.contains(hash))) {
            continue;
        }
        let mut memory = new_memory();
        let (steps, mut hashes) =
            steps(table, base.schema.clone(), &entries, (own, only.as_deref()), &mut memory)
                .await?;
        hashes.sort_unstable();
        hashes.dedup();
        let hashes: Arc<[u64]> = hashes.into();
        let probe = table.applier.probe(id, hashes.clone()).await;
        let (snapshot, keys) = (shard.snapshot.clone(), keys.clone());
        let apply = async move {
            let (mut overlay, mut failures) =
                (Overlay::new(&snapshot, &hashes, &probe), Vec::new());
            for Step { position, action, events } in steps {
                let before = overlay.memory_bytes();
                match (action, events) {
                    (_, Some(OwnBatch::Rows(chunks))) => overlay.put(position, chunks).await?,
                    (_, Some(OwnBatch::Events(numbered))) => {
                        let batch = CommittedBatch { position, committed_at: now, numbered };
                        for Rejected { ordinal, reason, event, .. } in overlay.apply(batch).await? {
                            let record = event_as_json(overlay.schema(), &event)?;
                            failures.push(MergeFailure {
                                entry: position.0 - first,
                                ordinal,
                                error: reason,
                                record,
                            });
                        }
                    }
                    (LogAction::Truncate, _) => overlay.truncate(position),
                    (LogAction::Alter(schema), _) => overlay.alter(position, schema),
                    (LogAction::Retain { from }, _) => overlay.retain(position, from).await?,
                    (LogAction::SetCutOffs(to), _) => overlay.follow(position, to).await?,
                    (action, _) => {
                        return Err(Error::bug(format!("{action:?} in a client's write")));
                    }
                }
                memory.grow(overlay.memory_bytes().saturating_sub(before))?;
            }
            let found = match keys {
                Some(keys) => overlay.look_up(&keys).await?,
                None => Vec::new(),
            };
            let bytes = overlay.memory_bytes();
            let result = overlay.into_snapshot();
            check_segments(&*snapshot.parts)?;
            Ok((result, bytes, found, failures))
        };
        let (snapshot, bytes, found, failed) = node.world.pool.drive(apply).await?;
        failures.extend(failed);
        derived.found.extend(found);
        derived.schema = snapshot.schema.clone();
        if let OverlayGoal::Scan = goal {
            kept.grow(bytes)?;
            let own = derived.shards.push_mut(ShardSnapshot { snapshot, ..shard.clone() });
            (own.rollups.is_private, own.rollups.ready) = (true, Arc::default());
        }
    }
    derived.overlay_memory = Some(Arc::new(kept.reserved));
    Ok((derived, failures))
}
