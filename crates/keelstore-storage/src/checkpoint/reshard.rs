//! Makes the first checkpoints of a new set of shards from those of an old one, without writing a segment.
//!
//! With a key, each new shard names the segments of the old shards that it overlaps, with its own bitmaps.
//! Compaction parts them later. Without a key, segments move whole.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use futures::TryStreamExt;
use keelstore_catalog::{Checkpoint, FileKind, SegmentRecord, ShardSet};
use keelstore_core::{
    Digest, Error, ErrorKind, HashRange, Part, Result, Schema, SegmentId, Shard, ShardState,
};

use super::load::by_segment;
use super::{live, load};
use crate::context::{NewFiles, TableStorage};

/// A shard's share of a segment.
type Share = (SegmentRecord, Vec<Part>);

#[derive(Default)]
struct Child {
    segments: BTreeMap<SegmentId, Share>,
    events: u64,
    dropped_events: u64,
}

impl Child {
    fn add(&mut self, (record, parts): Share) {
        let Some((own, own_parts)) = self.segments.get_mut(&record.id()) else {
            self.segments.insert(record.id(), (record, parts));
            return;
        };
        // Two old shards still shared this segment.
        (own.live_rows, own.digest) =
            (own.live_rows + record.live_rows, own.digest + record.digest);
        own.has_dropped_columns |= record.has_dropped_columns;
        for (own, other) in own_parts.iter_mut().zip(parts) {
            *own = Part::new(other.chunk, &own.live | &other.live);
        }
    }

    fn live_rows(&self) -> u64 {
        self.segments.values().map(|(record, _)| record.live_rows).sum()
    }
}

/// Divides a segment's live rows among hash ranges. It reads them all, for their keys and their digests.
async fn divide(
    schema: Arc<Schema>,
    (record, parts): Share,
    ranges: Vec<HashRange>,
) -> Result<Vec<Share>> {
    let none = |part: &Part| part.only(&BooleanBuffer::new_unset(part.live.len()));
    let empty = SegmentRecord { live_rows: 0, digest: Digest::default(), ..record };
    let mut shares = vec![(empty, parts.iter().map(none).collect::<Vec<_>>()); ranges.len()];
    let mut loads = Part::load_each(parts);
    while let Some((part, chunk)) = loads.try_next().await? {
        let (hashes, index) =
            (chunk.key_hashes(), part.chunk.stored().expect("it is a segment's").index);
        for (range, (record, parts)) in ranges.iter().zip(&mut shares) {
            let own = part.only(&BooleanBuffer::collect_bool(hashes.len(), |row| {
                range.contains(hashes[row])
            }));
            record.live_rows += own.live_rows as u64;
            record.digest = record.digest + Digest::of(&schema, &chunk, &own.live);
            parts[index] = own;
        }
    }
    if shares.iter().map(|(share, _)| share.digest).sum::<Digest>() != record.digest {
        return Err(Error::corrupt(format!("{}: its rows have another digest", record.file)));
    }
    Ok(shares)
}

/// `parents` are the checkpoints of the shards of `from`, in order, and all at one position.
pub async fn reshard(
    table: &TableStorage,
    parents: &[Checkpoint],
    from: ShardSet,
    to: ShardSet,
) -> Result<(Vec<Checkpoint>, NewFiles)> {
    let (storage, first) = (&table.storage, &parents[0]);
    let mut children: Vec<_> = to.ids().map(|_| Child::default()).collect();
    for parent in parents {
        assert_eq!(parent.end, first.end);
        let hashes = from.hashes(parent.shard).expect("it is in the set");
        let heirs = HashRange::index_of(hashes.first, to.count)
            ..=HashRange::index_of(hashes.last, to.count);
        children[*heirs.start()].events += parent.state.events;
        children[*heirs.start()].dropped_events += parent.state.dropped_events;
        let mut segments = by_segment(&load::load(table, parent).await?);
        for record in &parent.segments {
            let share = (record.clone(), segments.remove(&record.id()).expect("it was loaded"));
            if !first.schema.is_keyed() {
                children
                    .iter_mut()
                    .min_by_key(|child| child.live_rows())
                    .expect("there is one")
                    .add(share);
            } else if heirs.start() == heirs.end() {
                children[*heirs.start()].add(share);
            } else {
                let ranges =
                    heirs.clone().map(|index| HashRange::nth(index as u32, to.count)).collect();
                let started = tokio::time::Instant::now();
                let shares = storage
                    .backends
                    .pool
                    .drive(divide(first.schema.clone(), share, ranges))
                    .await?;
                let shares = children[heirs.clone()].iter_mut().zip(shares);
                shares
                    .filter(|(_, share)| share.0.live_rows > 0)
                    .for_each(|(child, share)| child.add(share));
                storage.yield_to_queries(started.elapsed()).await;
            }
        }
    }

    let state = parents
        .iter()
        .map(|it| it.state)
        .reduce(ShardState::with_highest_of)
        .expect("there is one");
    let (mut files, mut checkpoints) = (table.new_files(), Vec::new());
    for (shard, Child { segments, events, dropped_events }) in to.ids().zip(children) {
        if segments.values().map(|(_, parts)| parts.len()).sum::<usize>() > Shard::CHUNKS_MAX {
            return Err(Error::new(
                ErrorKind::Exhausted,
                "a shard would have more rows than it can hold",
            ));
        }
        let with_dead_rows = segments.values().filter(|(record, _)| record.live_rows < record.rows);
        let with_dead_rows: Vec<_> = with_dead_rows.flat_map(|(_, parts)| parts).cloned().collect();
        let live_bitmaps =
            live::store(table, &with_dead_rows, || files.name(FileKind::Live)).await?;
        checkpoints.push(Checkpoint {
            shard,
            sequence: 1,
            state: ShardState { events, dropped_events, ..state },
            segments: segments.into_values().map(|(record, _)| record).collect(),
            live_bitmaps,
            // A new shard has other rows than any old one.
            rollups: Vec::new(),
            ..first.clone()
        });
    }
    Ok((checkpoints, files))
}
