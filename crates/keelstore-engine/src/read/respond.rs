//! A node's side of a read, whether the reader is another node or itself.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use keelstore_core::{Error, Keys, Overlay, Result, RowSearch, ShardState};
use keelstore_storage::gc;
use tokio::time::Instant;

use super::erase::release_older;
use super::examine::examine;
use super::handle::TableHandle;
use super::overlay::overlay;
use super::protocol::{
    PeerResponse, RollupStatus, SegmentStatus, Selection, ShardStatus, SnapshotTaken, TableRequest,
    to_keys,
};
use super::{find, look_up, rollups, selection};
use crate::apply::{ApplyCommand, CheckpointWaiter, ReplicaRequest, ShardSnapshot, TableSnapshot};

pub(crate) async fn respond(
    table: &TableHandle,
    pin: u64,
    request: TableRequest,
) -> Result<PeerResponse> {
    let node = &table.node;
    match request {
        TableRequest::Pause { shards, head } => {
            let progress = table.progress.lock();
            if let Some(&shard) = shards.iter().find(|shard| !progress.serving.contains(shard)) {
                return Err(progress.lacks(shard));
            }
            let position =
                table.applier.barrier.pause(pin, head, Instant::now() + node.settings.tick);
            table.applier.send(ApplyCommand::Head(position))?;
            Ok(PeerResponse::Paused(position))
        }
        TableRequest::Read { shards, position, is_exact, keys, check_index, counts_rows } => {
            let keys = keys.map(to_keys);
            let read = |reply| ReplicaRequest::Read {
                shards: shards.clone(),
                keys: keys.clone(),
                check_index,
                reply,
            };
            let command = |request| match is_exact {
                true => ApplyCommand::Pin { pin, position, request },
                false => ApplyCommand::Request(position, request),
            };
            let mut snapshot = table.applier.request(read, command).await?;
            if let Some(keys) = &keys {
                finish_look_up(table, &mut snapshot, keys).await?;
            }
            let states = snapshot.shards.iter().map(|shard| shard.snapshot.state);
            let state = states.reduce(ShardState::with_highest_of).expect("a piece has a shard");
            Ok(PeerResponse::Read(keep(table, pin, snapshot, state, counts_rows)))
        }
        TableRequest::LookUp { head, revision, keys } => {
            look_up::respond(table, head, revision, keys).await
        }
        TableRequest::Overlay(request) => {
            let (snapshot, failures) = overlay(table, request).await?;
            let taken = keep(table, pin, snapshot, ShardState::default(), true);
            Ok(PeerResponse::Overlaid(taken, failures))
        }
        TableRequest::CatchUp { fingerprint, ranges } => {
            rollups::respond(table, pin, fingerprint, &ranges).await
        }
        TableRequest::Examine(examination) => {
            examine(table, table.pins.get(pin)?, examination).await.map(PeerResponse::Examined)
        }
        TableRequest::Search { columns, probes, wanted } => {
            find::search(table, pin, RowSearch { columns, probes, wanted }).await
        }
        TableRequest::FoundRow => find::found_row(table, pin).await,
        TableRequest::TakeTurn { span } => {
            table.wal().turn.take(pin, span).await;
            Ok(PeerResponse::Done)
        }
        TableRequest::Describe => {
            Ok(PeerResponse::Described(table.pins.get(pin)?.shards.iter().map(describe).collect()))
        }
        TableRequest::Check => {
            let (_files, mut contents) = (node.storage.file_pins.read().await, Vec::new());
            for shard in &table.pins.get(pin)?.shards {
                let ShardSnapshot { snapshot, checkpoint, published, index_is_unsound, .. } = shard;
                let checked = keelstore_storage::checkpoint::check(
                    &table.storage,
                    snapshot,
                    checkpoint,
                    published,
                    &shard.rollups.replica.stored,
                    *index_is_unsound,
                );
                contents.push(checked.await?);
            }
            Ok(PeerResponse::Checked(contents))
        }
        TableRequest::Release => {
            release(table, pin);
            Ok(PeerResponse::Done)
        }
        TableRequest::Checkpoint { shards, head, compact } => {
            let of_shard = |shard| {
                let request = move |reply| ReplicaRequest::Checkpoint {
                    shard,
                    waiter: CheckpointWaiter { compact, reply },
                };
                table.applier.request(request, move |request| ApplyCommand::Request(head, request))
            };
            try_join_all(shards.into_iter().map(of_shard)).await.map(|_| PeerResponse::Done)
        }
        TableRequest::Lease { reader, after, split_bytes } => {
            let select = |snapshot, limits| selection::changed_after(snapshot, after, limits);
            table.leases.grant(table, table.pins.get(pin)?, pin, reader, split_bytes, select).await
        }
        TableRequest::Select(wanted) => {
            let base = if let Selection::Changes { base, .. } = wanted { base } else { None };
            let before = base.map(|base| table.pins.get(base)).transpose()?;
            let select = |snapshot, limits| selection::select(snapshot, before, wanted, limits);
            table
                .leases
                .grant(
                    table,
                    table.pins.get(pin)?,
                    pin,
                    pin,
                    node.settings.entry_bytes_max() / 2,
                    select,
                )
                .await
        }
        TableRequest::Segments => selection::describe_segments(table, pin).await,
        TableRequest::Split { reader, index, version } => Ok(table
            .leases
            .split(table, pin, reader, index, version)
            .await?
            .map_or(PeerResponse::Done, PeerResponse::Rows)),
        TableRequest::Withdraw { reader } => {
            table.leases.withdraw(pin, reader);
            Ok(PeerResponse::Done)
        }
        TableRequest::ReleaseOlder { head, sequences } => {
            release_older(table, head, &sequences).await.map(|()| PeerResponse::Done)
        }
        TableRequest::EraseCache => {
            table.pasts.forget(table.id);
            gc::erase_cached_orphans(&table.storage).await.map(|()| PeerResponse::Done)
        }
        TableRequest::Rebuild { cause } => {
            table.applier.send(ApplyCommand::Reload(Error::corrupt(cause)))?;
            Ok(PeerResponse::Done)
        }
    }
}

/// Looks keys up in the shards where that has to wait for a segment's blocks.
async fn finish_look_up(
    table: &TableHandle,
    snapshot: &mut TableSnapshot,
    keys: &Keys,
) -> Result<()> {
    let mut look_ups = Vec::new();
    for shard in &mut snapshot.shards {
        let Some(probe) = shard.unfinished_look_up.take() else { continue };
        let (rows, keys) = (shard.snapshot.clone(), keys.clone());
        look_ups.push(table.node.world.pool.drive(async move {
            let mut hashes = keys.hashes();
            hashes.sort_unstable();
            Overlay::new(&rows, &hashes, &probe).look_up(&keys).await
        }));
    }
    snapshot.found.extend(try_join_all(look_ups).await?.concat());
    Ok(())
}

fn keep(
    table: &TableHandle,
    pin: u64,
    snapshot: TableSnapshot,
    state: ShardState,
    counts_rows: bool,
) -> SnapshotTaken {
    let revision = snapshot.schema.revision;
    let rows = counts_rows.then(|| snapshot.parts().map(|part| part.visible_rows() as u64).sum());
    let found = snapshot.found.iter().map(|part| part.live_rows as u64).sum();
    table.pins.insert(pin, snapshot);
    SnapshotTaken { state, revision, rows, found }
}

pub(super) fn release(table: &TableHandle, pin: u64) {
    table.applier.wal.turn.release(pin);
    table.pins.remove(pin);
    table.leases.withdraw(pin, pin);
    if table.applier.barrier.release(pin) {
        let _ = table.applier.send(ApplyCommand::Wake);
    }
}

fn describe(shard: &ShardSnapshot) -> ShardStatus {
    let mut live = BTreeMap::<_, u64>::new();
    for part in shard.snapshot.parts.iter() {
        *live.entry(part.chunk.segment_id()).or_default() += part.visible_rows() as u64;
    }
    let segments = shard.checkpoint.segments.iter().map(|segment| SegmentStatus {
        file: segment.file,
        rows: segment.rows,
        live_rows: live.get(&Some(segment.id())).copied().unwrap_or(0),
        bytes: segment.bytes,
        lacks_an_index: segment.lacks_an_index_of(&shard.snapshot.schema),
    });
    let rollup = |(_, fingerprint)| {
        let record =
            shard.rollups.replica.stored.sound(&shard.checkpoint, fingerprint).map(|it| it.0);
        let not_tried =
            record.map(|it| it.uncovered.iter().filter(|it| it.failed_with.is_none()).count());
        let steps_left = not_tried.unwrap_or(shard.checkpoint.segments.len() + 1) as u64;
        RollupStatus { fingerprint, bytes: record.map_or(0, |it| it.bytes()), steps_left }
    };
    ShardStatus {
        rollups: shard.snapshot.schema.rollups().map(rollup).collect(),
        shard: shard.checkpoint.shard,
        horizon: shard.snapshot.state.horizon,
        rows: live.values().sum(),
        truncated_at: shard.snapshot.state.truncated_at,
        events: shard.snapshot.state.events,
        dropped_events: shard.snapshot.state.dropped_events,
        memory_bytes: shard.memory_bytes,
        index_bytes: shard.index_bytes,
        segments: segments.collect(),
    }
}
