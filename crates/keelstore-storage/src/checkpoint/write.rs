//! Writes and publishes one checkpoint, outside the applier's task.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::{
    Checkpoint, CheckpointCommit, FileKind, LogEnd, RejectRecord, SegmentRecord, until_settled,
};
use keelstore_core::{
    Error, ErrorKind, Part, Result, Rewrite, Schema, Snapshot, check_segments, segments_of,
};

use super::load::{by_segment, digest};
use super::rollups::{Changes, StoredRollups};
use super::segments::write_segment;
use super::{live, plan};
use crate::context::{NewFiles, TableStorage};

pub struct CheckpointJob {
    pub snapshot: Snapshot,
    /// The log entry at the snapshot's position.
    pub end: LogEnd,
    pub previous: Arc<Checkpoint>,
    /// The chunks of the `previous` checkpoint, with that checkpoint's live-row bitmaps.
    pub published: Arc<[Part]>,
    pub rollups: StoredRollups,
    pub rejects: Vec<RejectRecord>,
    pub compact: bool,
}

/// A published checkpoint, and its segments' chunks.
pub struct PublishedCheckpoint {
    pub checkpoint: Checkpoint,
    pub kept: Vec<Part>,
    pub added: Vec<Part>,
    pub rollups: StoredRollups,
}

pub async fn write(table: &TableStorage, job: CheckpointJob) -> Result<PublishedCheckpoint> {
    write_files(table, job, false).await
}

/// Writes a checkpoint that the catalog never hears of. Its new files are deleted once nobody has them open.
pub async fn write_private(
    table: &TableStorage,
    job: CheckpointJob,
) -> Result<PublishedCheckpoint> {
    write_files(table, job, true).await
}

async fn write_files(
    table: &TableStorage,
    job: CheckpointJob,
    is_private: bool,
) -> Result<PublishedCheckpoint> {
    let storage = &table.storage;
    assert_eq!(job.end.position, job.snapshot.state.position);
    let mut current = by_segment(&job.snapshot.parts);
    let schema = job.snapshot.schema.clone();
    let typed =
        |schema: &Schema| Vec::from_iter(schema.columns.iter().map(|it| (it.id, it.ty.clone())));
    let (columns, columns_before) = (typed(&schema), typed(&job.previous.schema));
    let has_dropped = columns_before.iter().any(|(id, _)| columns.iter().all(|now| now.0 != *id));
    // TRUNCATE drops segments from the shard, so the snapshot may lack some.
    let with_live_rows = |record: &SegmentRecord| {
        let live_rows = current.get(&record.id())?.iter().map(|part| part.live_rows as u64).sum();
        let has_dropped_columns = has_dropped || record.has_dropped_columns;
        Some(SegmentRecord { live_rows, has_dropped_columns, ..record.clone() })
    };
    let mut segments: Vec<_> = job.previous.segments.iter().filter_map(with_live_rows).collect();
    let in_memory = job.snapshot.parts.iter().filter(|part| part.chunk.in_memory().is_some());
    let flushed_rows = in_memory.map(|part| part.live_rows as u64).sum();
    let chosen = plan::choose(&segments, &schema, flushed_rows, job.compact, storage);
    if chosen.is_empty()
        && job.end == job.previous.end
        && !job.rollups.are_due(&job.previous, storage, job.compact)
    {
        let checkpoint = (*job.previous).clone();
        return Ok(PublishedCheckpoint {
            checkpoint,
            kept: job.published.to_vec(),
            added: Vec::new(),
            rollups: job.rollups,
        });
    }

    let _turn =
        storage.checkpoint_permits.acquire().await.map_err(|e| Error::bug(e.to_string()))?;
    if !chosen.is_empty() {
        tracing::debug!(table = table.name(), segments = chosen.len(), "compacting segments");
    }
    let has_other_columns = columns != columns_before;
    // Damage in the cache would become durable if it were copied to a new segment or included in a new
    // digest. So verify the segments that will be read, and those that an update has copied cells from.
    let rows_before: BTreeMap<_, _> =
        job.previous.segments.iter().map(|it| (it.id(), it.live_rows)).collect();
    let is_read = |now: &&SegmentRecord| {
        has_other_columns || chosen.contains(&now.id()) || rows_before[&now.id()] > now.live_rows
    };
    let read = segments_of(segments.iter().filter(is_read).flat_map(|it| &current[&it.id()]));
    let report = |cause: &Error| table.report_damage(cause);
    check_segments(&*job.published).inspect_err(report)?;
    let verify = move || read.iter().try_for_each(|segment| segment.verify());
    storage.backends.pool.run(verify).await.inspect_err(report)?;
    let mut files = table.new_files();
    let changes = Changes {
        table,
        previous: &job.previous,
        published: &job.published,
        rollups: &job.rollups,
        snapshot: &job.snapshot,
        current: &current,
        segments: &segments,
        chosen: &chosen,
        compact: job.compact,
    };
    let advanced = changes.advance(&mut files).await?;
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
        } else if segment.live_rows < rows_before[&segment.id()] {
            let died = now
                .iter()
                .zip(before)
                .map(|(now, before)| Part::new(now.chunk.clone(), &before.live ^ &now.live));
            segment.digest = segment.digest - digest(table, &schema, died.collect()).await?;
        }
    }

    let is_copied = |part: &&Part| part.chunk.segment_id().is_none_or(|id| chosen.contains(&id));
    let copied = job.snapshot.parts.iter().filter(is_copied).cloned();
    let mut rewrite = Rewrite::new(schema.clone(), copied)
        .in_order(storage.settings.segment_bytes_max)
        .with_limits(storage.settings.chunk_rows_max, storage.settings.chunk_bytes_max);
    drop(current);
    let state = job.snapshot.state;
    // From here on only the rewrite references the in-memory rows, and it frees them as it goes.
    drop(job.snapshot);
    let (mut added, first_new) = (Vec::new(), segments.len());
    while !rewrite.is_done() {
        let (record, parts);
        (record, parts, rewrite) =
            write_segment(table, files.name(FileKind::Segment), rewrite).await?;
        segments.push(record);
        added.extend(parts);
    }
    let live = live::store(table, &with_dead_rows, || files.name(FileKind::Live)).await?;

    check_segments(&*job.published).inspect_err(report)?;
    let (shard, sequence) = (job.previous.shard, job.previous.sequence + 1);
    let (rollups, open) = StoredRollups::of(advanced, &segments[first_new..]);
    let checkpoint = Checkpoint {
        shard,
        sequence,
        end: job.end,
        schema,
        state,
        segments,
        live_bitmaps: live,
        rollups,
    };
    if is_private {
        return Ok(PublishedCheckpoint { checkpoint, kept, added, rollups: open });
    }
    files.keep_only(checkpoint.files());
    publish(table, &job.previous, checkpoint.clone(), job.rejects, files).await?;
    Ok(PublishedCheckpoint { checkpoint, kept, added, rollups: open })
}

async fn publish(
    table: &TableStorage,
    previous: &Checkpoint,
    checkpoint: Checkpoint,
    rejects: Vec<RejectRecord>,
    mut files: NewFiles,
) -> Result<()> {
    let storage = &table.storage;
    let publish = Arc::new(CheckpointCommit { checkpoint, new_files: files.release(), rejects });
    match until_settled(storage.settings.retry_pause, || {
        storage.backends.catalog.publish(table.id, publish.clone())
    })
    .await
    {
        Ok(flushed) => {
            table.latest.observe_flushed(flushed);
            storage.discard(previous.files_not_in(&publish.checkpoint));
            Ok(())
        }
        Err(error) => {
            // After any other error the commit may have succeeded, so the files are left for the
            // garbage collector's sweep.
            if error.kind == ErrorKind::Unavailable {
                storage.discard(publish.new_files.iter().copied());
            }
            Err(error)
        }
    }
}
