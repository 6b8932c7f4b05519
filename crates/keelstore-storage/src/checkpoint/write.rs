//! Writes and publishes one checkpoint, outside the applier's task.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::{
    Checkpoint, CheckpointCommit, FileKind, LogEnd, RejectRecord, SegmentRecord, until_settled,
};
use keelstore_core::{
    Digest, Error, ErrorKind, Home, Part, Result, Rewrite, Schema, SegmentId, Snapshot,
    check_files, mapped_files,
};

use super::check::{check_cached, digest};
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
    pub rejects: Vec<RejectRecord>,
    pub compact: bool,
}

/// A published checkpoint, and its segments' chunks.
pub struct PublishedCheckpoint {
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

pub async fn write(table: &TableStorage, job: CheckpointJob) -> Result<PublishedCheckpoint> {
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
    let in_memory = job.snapshot.parts.iter().filter(|part| part.home == Home::Memory);
    let flushed_rows = in_memory.map(|part| part.live_rows as u64).sum();
    let chosen = plan::choose(&segments, flushed_rows, job.compact, storage);
    if chosen.is_empty() && job.end == job.previous.end {
        let checkpoint = (*job.previous).clone();
        return Ok(PublishedCheckpoint {
            checkpoint,
            kept: job.published.to_vec(),
            added: Vec::new(),
        });
    }

    let _turn =
        storage.checkpoint_permits.acquire().await.map_err(|e| Error::bug(e.to_string()))?;
    if !chosen.is_empty() {
        tracing::debug!(table = table.name(), segments = chosen.len(), "compacting segments");
    }
    let has_other_columns = columns != columns_before;
    // Verify the cached segments first. Damage would become durable if it were copied to a new
    // segment or included in a new digest.
    let is_read = |segment| has_other_columns || chosen.contains(&segment);
    let report = |cause: &Error| table.report_damage(cause);
    check_files(&*job.published).inspect_err(report)?;
    check_cached(table, &job.previous, is_read, &job.published).await?;
    // An update has copied cells from each row that it replaced.
    let were_updated = segments.iter().filter(|now| {
        !is_read(now.id())
            && job
                .previous
                .segments
                .iter()
                .any(|it| it.file == now.file && it.live_rows > now.live_rows)
    });
    let copied_from = mapped_files(were_updated.flat_map(|segment| &current[&segment.id()]));
    let verify = move || copied_from.iter().try_for_each(|file| file.verify());
    storage.backends.pool.run(verify).await.inspect_err(report)?;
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
            let died =
                storage.backends.pool.run(move || Ok(digest_of_died(&schema, &before, &now)));
            segment.digest = segment.digest - died.await?;
        }
    }

    let is_copied = |part: &&Part| part.home.segment().is_none_or(|id| chosen.contains(&id));
    let copied = job.snapshot.parts.iter().filter(is_copied).cloned();
    let mut rewrite = Rewrite::new(schema.clone(), copied)
        .in_order(storage.settings.segment_bytes_max)
        .with_limits(storage.settings.chunk_rows_max, storage.settings.chunk_bytes_max);
    drop(current);
    let state = job.snapshot.state;
    // From here on only the rewrite references the in-memory rows, and it frees them as it goes.
    drop(job.snapshot);
    let mut added = Vec::new();
    while !rewrite.is_done() {
        let (record, parts);
        (record, parts, rewrite) =
            write_segment(table, files.name(FileKind::Segment), rewrite).await?;
        segments.push(record);
        added.extend(parts);
    }
    let mut live = None;
    if !with_dead_rows.is_empty() {
        let name = *live.insert(files.name(FileKind::Live));
        storage
            .backends
            .store
            .put(&name.to_string(), vec![live::encode(&with_dead_rows, storage.write_version())?])
            .await?;
    }

    check_files(&*job.published).inspect_err(report)?;
    let (shard, sequence) = (job.previous.shard, job.previous.sequence + 1);
    let checkpoint =
        Checkpoint { shard, sequence, end: job.end, schema, state, segments, live_bitmaps: live };
    publish(table, &job.previous, checkpoint.clone(), job.rejects, files).await?;
    Ok(PublishedCheckpoint { checkpoint, kept, added })
}

fn digest_of_died(schema: &Schema, before: &[Part], now: &[Part]) -> Digest {
    let changed = before.iter().zip(now).filter(|(before, now)| before.live_rows > now.live_rows);
    changed.map(|(before, now)| Digest::of(schema, &now.chunk, &(&before.live ^ &now.live))).sum()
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
