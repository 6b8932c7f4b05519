//! Writes and publishes one checkpoint, away from the fold's task.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{
    Digest, Error, ErrorKind, Home, Part, Result, Rewrite, Schema, SegmentId, Snapshot,
};

use super::check::{check_cached, digest};
use super::{Checkpoint, SegmentRecord, live, plan};
use crate::body::Body;
use crate::catalog::{Publish, RejectRecord};
use crate::files::{FileKind, NewFiles};
use crate::log::LogEnd;
use crate::segment;

pub(crate) struct Job {
    pub snapshot: Snapshot,
    /// The entry at the snapshot's position.
    pub end: LogEnd,
    pub previous: Arc<Checkpoint>,
    /// The segments' chunks as `previous` has them.
    pub published: Arc<[Part]>,
    pub rejects: Vec<RejectRecord>,
    pub compact: bool,
}

/// A published checkpoint, and its segments' chunks.
pub(crate) struct Written {
    pub checkpoint: Checkpoint,
    pub kept: Vec<Part>,
    pub added: Vec<Part>,
}

/// The parts of each segment, in the segment's order.
pub(super) fn by_segment(parts: &[Part]) -> BTreeMap<SegmentId, Vec<Part>> {
    let mut ordered = BTreeMap::<_, BTreeMap<_, _>>::new();
    for part in parts {
        if let Home::Segment { id, index } = part.home {
            ordered.entry(id).or_default().insert(index, part.clone());
        }
    }
    ordered.into_iter().map(|(id, parts)| (id, parts.into_values().collect())).collect()
}

pub(crate) async fn write(table: &Body, job: Job) -> Result<Written> {
    let node = &table.node;
    assert_eq!(job.end.position, job.snapshot.state.position);
    let mut current = by_segment(&job.snapshot.parts);
    let schema = job.snapshot.schema.clone();
    let ids = |schema: &Schema| schema.columns.iter().map(|column| column.id).collect::<Vec<_>>();
    let (columns, columns_before) = (ids(&schema), ids(&job.previous.schema));
    let has_dropped = columns_before.iter().any(|id| !columns.contains(id));
    // TRUNCATE drops segments from the shard, so the snapshot may lack some.
    let with_live_rows = |record: &SegmentRecord| {
        let live_rows = current.get(&record.id())?.iter().map(|part| part.live_rows as u64).sum();
        let has_dropped_columns = has_dropped || record.has_dropped_columns;
        Some(SegmentRecord { live_rows, has_dropped_columns, ..record.clone() })
    };
    let mut segments: Vec<_> = job.previous.segments.iter().filter_map(with_live_rows).collect();
    let in_memory = job.snapshot.parts.iter().filter(|part| part.home == Home::Memory);
    let flushed_rows = in_memory.map(|part| part.live_rows as u64).sum();
    let chosen = plan::choose(&segments, flushed_rows, job.compact, node);
    if chosen.is_empty() && job.end == job.previous.end {
        let checkpoint = (*job.previous).clone();
        return Ok(Written { checkpoint, kept: job.published.to_vec(), added: Vec::new() });
    }

    let _turn = node.checkpoint_turns.acquire().await.map_err(|e| Error::bug(e.to_string()))?;
    if !chosen.is_empty() {
        tracing::debug!(table = table.name(), segments = chosen.len(), "compacting segments");
    }
    let has_other_columns = columns != columns_before;
    // Damage that was copied, or went into a new digest, would become durable.
    let is_read = |segment| has_other_columns || chosen.contains(&segment);
    check_cached(table, &job.previous, is_read, &job.published).await?;
    let mut files = table.new_files();
    segments.retain(|segment| !chosen.contains(&segment.id()));
    let (mut kept, mut with_dead_rows) = (Vec::new(), Vec::new());
    let mut published = by_segment(&job.published);
    for segment in &mut segments {
        let now = current.remove(&segment.id()).expect("it is in the snapshot");
        let before = published.remove(&segment.id()).expect("it was published");
        kept.extend(now.iter().cloned());
        if segment.live_rows < segment.rows {
            with_dead_rows.extend(now.iter().cloned());
        }
        if has_other_columns {
            segment.digest = digest(table, &schema, now).await?;
        } else if segment.live_rows < segment.rows {
            let schema = schema.clone();
            let died = node.world.pool.run(move || Ok(digest_of_died(&schema, &before, &now)));
            segment.digest = segment.digest - died.await?;
        }
    }

    let is_copied = |part: &&Part| part.home.segment().is_none_or(|id| chosen.contains(&id));
    let copied = job.snapshot.parts.iter().filter(is_copied).cloned();
    let mut rewrite = Rewrite::new(schema.clone(), copied)
        .in_order(node.settings.segment_bytes_max())
        .with_limits(node.settings.chunk_rows_max, node.settings.chunk_bytes_max());
    drop(current);
    let state = job.snapshot.state;
    // From here on the rewrite alone holds the rows in memory, and frees them as it goes.
    drop(job.snapshot);
    let mut added = Vec::new();
    while !rewrite.is_done() {
        let (record, parts);
        (record, parts, rewrite) =
            segment::write(table, files.name(FileKind::Segment), rewrite).await?;
        segments.push(record);
        added.extend(parts);
    }
    let mut live = None;
    if !with_dead_rows.is_empty() {
        let name = *live.insert(files.name(FileKind::Live));
        node.world.store.put(&name.to_string(), vec![live::encode(&with_dead_rows)?]).await?;
    }

    let (shard, sequence) = (job.previous.shard, job.previous.sequence + 1);
    let checkpoint = Checkpoint { shard, sequence, end: job.end, schema, state, segments, live };
    publish(table, &job.previous, checkpoint.clone(), job.rejects, files).await?;
    Ok(Written { checkpoint, kept, added })
}

fn digest_of_died(schema: &Schema, before: &[Part], now: &[Part]) -> Digest {
    let changed = before.iter().zip(now).filter(|(before, now)| before.live_rows > now.live_rows);
    changed.map(|(before, now)| Digest::of(schema, &now.chunk, &(&before.live ^ &now.live))).sum()
}

async fn publish(
    table: &Body,
    previous: &Checkpoint,
    checkpoint: Checkpoint,
    rejects: Vec<RejectRecord>,
    mut files: NewFiles,
) -> Result<()> {
    let node = &table.node;
    let publish = Arc::new(Publish { checkpoint, new_files: files.release(), rejects });
    match node.settle(|| node.world.catalog.publish(table.id, publish.clone())).await {
        Ok(flushed) => {
            table.published.observe_flushed(flushed);
            node.discard(previous.files_not_in(&publish.checkpoint));
            Ok(())
        }
        Err(error) => {
            // After any other error an attempt may have landed; the sweep will know.
            if error.kind == ErrorKind::Unavailable {
                node.discard(publish.new_files.iter().copied());
            } else if error.kind == ErrorKind::Conflict {
                table.look_for_checkpoints().await?;
            }
            Err(error)
        }
    }
}
