//! Installs one delta. A small delta is a single commit. A large delta is first recorded in the
//! cursor, so that whichever node runs the replication next can resume it. Its splits are then
//! staged one by one.

use std::pin::pin;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{
    AppliedDelta, DeltaSplit, FileLists, FormatVersion, LogAction, ReplicationCursor,
    SnapshotDelta, Staging, WriterCursor,
};
use keelstore_core::{Chunk, CutOffs, Error, Result, Schema, TableDefinition};

use super::Replication;
use super::protocol::KnownFiles;
use super::upstream::UpstreamClient;
use crate::read::check_deletes;
use crate::wal::Write;

/// While the source is idle, the cursor is still committed at this interval, so that the lag stays
/// known.
const IDLE_TICKS_MAX: u32 = 10;

impl Replication {
    pub(super) async fn copy(
        &self,
        upstream: &UpstreamClient<'_>,
        mut cursor: ReplicationCursor,
    ) -> Result<()> {
        let settings = &self.node().settings;
        self.table.wait_for_admission().await?;
        if cursor.applied.is_none() && !self.table.handle.is_capacity_known() {
            return Ok(());
        }
        let (delta, is_staged) = match cursor.staging.take() {
            Some(delta) => (delta, true),
            None => {
                // Rows that were copied in format 1 have no ids, so they are copied once more.
                let keeps_row_ids = !self.table.schema.is_keyed()
                    && self.node().write_version() > FormatVersion::V1;
                let usable = cursor.applied.as_ref().filter(|it| it.has_row_ids || !keeps_row_ids);
                let after = usable.map(|it| (it.position, it.mark)).unwrap_or_default();
                let mut delta =
                    upstream.delta(after, known_files(&cursor), settings.entry_bytes_max()).await?;
                delta.keeps_row_ids = keeps_row_ids && !delta.schema.is_keyed();
                if usable.is_some_and(|applied| self.brings_nothing(applied, &delta)) {
                    *self.current_at.lock() = Some(delta.asked_at);
                    return Ok(());
                }
                self.check_capacity(&delta, delta.bytes())?;
                delta.cause.iter().for_each(|cause| self.copies_afresh(&mut cursor, cause.clone()));
                let is_large = delta.rows() > settings.entry_events_max as u64
                    || delta.bytes() > settings.entry_bytes_max();
                if is_large {
                    let next = ReplicationCursor { staging: Some(delta.clone()), ..cursor.clone() };
                    self.move_cursor(next).await?;
                    cursor.sequence += 1;
                }
                (delta, is_large)
            }
        };

        let schema = self.schema_after(&delta)?;
        let filled = match is_staged {
            true => self.stage(upstream, &cursor, &delta, &schema).await?,
            false => self.fetch(upstream, &cursor, &delta, &schema).await?,
        };
        let Some(write) = filled else {
            tracing::debug!(replication = self.record.name, "a delta is no longer available");
            if is_staged && delta.is_whole() {
                let cause = format!("the source no longer had position {}", delta.position);
                self.copies_afresh(&mut cursor, cause);
            }
            return if is_staged { self.move_cursor(cursor).await } else { Ok(()) };
        };
        // Check again: other writes may have used up the capacity meanwhile.
        self.check_capacity(&delta, 0)?;
        let (leases, revision) = (delta.leases(), delta.schema.revision);
        let (is_altered, has_row_ids) = (is_altered(&cursor, &delta), delta.keeps_row_ids);
        let SnapshotDelta {
            position, mark, cut_offs, keys, sources, files, asked_at, is_last, ..
        } = delta;
        let has_ended = |list: &String| sources.iter().all(|source| source.list != *list);
        let ended = known_files(&cursor).into_keys().filter(has_ended).collect();
        let (sequence, lists) = (cursor.sequence, FileLists { grown: files, ended });
        let applied = Some(AppliedDelta {
            position,
            mark,
            cut_offs,
            keys,
            sources,
            revision,
            asked_at,
            is_last,
            has_row_ids,
        });
        let next = Box::new(ReplicationCursor { sequence: sequence + 1, applied, ..cursor });
        self.commit(write, sequence, Staging::Clear { next, appends_them: is_staged, lists })
            .await?;
        if is_altered {
            self.node().definitions_changed.notify_one();
        }
        upstream.release(leases).await;
        Ok(())
    }

    fn brings_nothing(&self, applied: &AppliedDelta, delta: &SnapshotDelta) -> bool {
        let idle_max = self.node().settings.tick * IDLE_TICKS_MAX;
        (applied.position, &applied.sources, false)
            == (delta.position, &delta.sources, delta.is_last)
            && (delta.asked_at.before(idle_max)..=delta.asked_at).contains(&applied.asked_at)
    }

    fn copies_afresh(&self, cursor: &mut ReplicationCursor, cause: String) {
        tracing::warn!(replication = self.record.name, cause, "the whole table is copied again");
        (cursor.fresh_copies, cursor.fresh_copy_cause) = (cursor.fresh_copies + 1, Some(cause));
    }

    /// Checks that the delta fits before it is committed, because the applier cannot refuse it
    /// later.
    fn check_capacity(&self, delta: &SnapshotDelta, bytes: u64) -> Result<()> {
        let handle = &self.table.handle;
        if delta.splits.is_empty() {
            Ok(())
        } else {
            handle.check_capacity(handle.largest_node_share(bytes))
        }
    }

    /// Returns the table's schema after this delta. It is the source's schema, except that the
    /// shards, replicas, revision and read-only flag are local.
    fn schema_after(&self, delta: &SnapshotDelta) -> Result<Arc<Schema>> {
        let own = &self.table.schema;
        // A whole delta replaces every row, so any schema can follow.
        if !delta.is_whole() && !own.leads_to(&delta.schema) {
            return Err(Error::invalid(
                "the source's columns are not those of the table that was copied",
            ));
        }
        let (shards, replicas, revision) = (own.shards, own.replicas, own.revision + 1);
        let read_only = !delta.is_last || self.record.definition.stays_read_only;
        let source = delta.schema.definition().clone();
        Schema::new(TableDefinition { shards, replicas, revision, read_only, ..source })
            .map(Arc::new)
    }

    fn write(&self) -> Write {
        Write::new(self.table.handle.wal(), self.table.schema.clone(), None)
    }

    /// Starts a write with the entries that must come before a delta's rows.
    fn preamble(
        &self,
        cursor: &ReplicationCursor,
        delta: &SnapshotDelta,
        schema: &Arc<Schema>,
    ) -> Write {
        let (applied, mut actions) = (cursor.applied.as_ref(), Vec::new());
        let cut_offs = applied.map(|applied| applied.cut_offs).unwrap_or_default();
        if delta.is_whole() && applied.is_some_and(|applied| applied.position.0 > 0) {
            actions.push(LogAction::Truncate);
        }
        let lifted = delta.lifted.map(|retained_from| CutOffs { retained_from, ..cut_offs });
        actions.extend(lifted.map(LogAction::SetCutOffs));
        actions.extend(is_altered(cursor, delta).then(|| LogAction::Alter(schema.clone())));
        // An ALTER may have removed the replica table's cut-off, so set the cut-offs again.
        if delta.cut_offs != cut_offs || !actions.is_empty() {
            actions.push(LogAction::SetCutOffs(delta.cut_offs));
        }
        actions.into_iter().fold(self.write(), Write::starting_with)
    }

    /// Fetches a delta's rows, and returns the write that makes them visible. Returns `None` if the
    /// source no longer has the delta.
    async fn fetch(
        &self,
        upstream: &UpstreamClient<'_>,
        cursor: &ReplicationCursor,
        delta: &SnapshotDelta,
        schema: &Arc<Schema>,
    ) -> Result<Option<Write>> {
        let mut write = self.preamble(cursor, delta, schema);
        let fetches: Vec<_> =
            delta.splits.iter().map(|split| upstream.rows(schema, split)).collect();
        let mut fetched = stream::iter(fetches).buffered(self.node().settings.splits_at_once());
        for split in &delta.splits {
            let Some(chunks) = fetched.try_next().await?.flatten() else { return Ok(None) };
            write.push_rows(schema, to_store(delta, chunks)?, split.bytes, false).await?;
        }
        Ok(Some(write))
    }

    /// Stages each split that is not staged yet, and returns the write that makes them all visible.
    /// Returns `None` if the source no longer has the delta.
    async fn stage(
        &self,
        upstream: &UpstreamClient<'_>,
        cursor: &ReplicationCursor,
        delta: &SnapshotDelta,
        schema: &Arc<Schema>,
    ) -> Result<Option<Write>> {
        let mut finished = self.node().world.catalog.staged(self.record.id).await?;
        if !finished.is_empty() {
            tracing::debug!(replication = self.record.name, "a delta resumes where it stopped");
        }
        let stage = async |(number, split): (u32, &DeltaSplit)| {
            self.table.wait_for_admission().await?;
            let Some(chunks) = upstream.rows(schema, split).await? else { return Ok(None) };
            let mut write = self.write();
            write.push_rows(schema, to_store(delta, chunks)?, split.bytes, true).await?;
            let entry = write.take_entry();
            let staging = Staging::Add { split: number, entry: entry.clone() };
            self.commit(write, cursor.sequence, staging).await.map(|()| Some((number, entry)))
        };
        let rest = (0..).zip(&delta.splits).filter(|(number, _)| !finished.contains_key(number));
        let rest = stream::iter(rest.map(stage).collect::<Vec<_>>());
        let mut rest = pin!(rest.buffer_unordered(self.node().settings.splits_at_once()));
        while let Some(staged) = rest.try_next().await? {
            let Some((number, entry)) = staged else { return Ok(None) };
            finished.insert(number, entry);
            *self.outage.lock() = None;
        }
        let mut write = self.preamble(cursor, delta, schema);
        write.push_staged(finished.into_values());
        Ok(Some(write))
    }

    /// Commits a new cursor without making any rows visible. `next.sequence` must be the sequence
    /// number of the current cursor.
    async fn move_cursor(&self, next: ReplicationCursor) -> Result<()> {
        let (sequence, lists) = (next.sequence, FileLists::default());
        let next = Box::new(ReplicationCursor { sequence: sequence + 1, ..next });
        self.commit(self.write(), sequence, Staging::Clear { next, appends_them: false, lists })
            .await
    }

    async fn commit(&self, write: Write, sequence: u64, staging: Staging) -> Result<()> {
        let (id, generation) = (self.record.id, self.record.generation);
        let cursor = WriterCursor::Replication { id, generation, sequence, staging };
        write.commit(cursor, Vec::new()).await.map(drop)
    }
}

fn to_store(delta: &SnapshotDelta, chunks: Vec<Chunk>) -> Result<Vec<Chunk>> {
    if delta.keeps_row_ids {
        return Ok(chunks.into_iter().map(Chunk::with_copied_ids).collect());
    }
    check_deletes(FormatVersion::V1, &delta.schema, &chunks)?;
    // The source's ids would collide with those that this table's log gives out.
    Ok(chunks.into_iter().map(Chunk::without_ids).collect())
}

fn is_altered(cursor: &ReplicationCursor, delta: &SnapshotDelta) -> bool {
    delta.is_last
        || cursor.applied.as_ref().is_none_or(|applied| applied.revision != delta.schema.revision)
}

fn known_files(cursor: &ReplicationCursor) -> KnownFiles {
    let sources = cursor.applied.iter().flat_map(|applied| &applied.sources);
    sources.map(|source| (source.list.clone(), source.cursor.files)).collect()
}
