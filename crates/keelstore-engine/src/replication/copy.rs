//! Applies one round. A small one is a single commit. A large one is first recorded in the cursor,
//! so that whoever copies next goes on with it, and its splits are staged one by one.

use std::pin::pin;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{CutOffs, Error, Result, Schema, TableDefinition};

use super::Replication;
use super::link::Link;
use crate::Write;
use crate::catalog::{Cursor, FileLists, ReplicationCursor, Shown, Staging};
use crate::log::Action;
use crate::round::{KnownFiles, Round, Split};

/// While nothing changes the cursor is still moved this often, so that the lag stays known.
const IDLE_TICKS_MAX: u32 = 10;

impl Replication {
    pub(super) async fn copy(&self, link: &Link<'_>, mut cursor: ReplicationCursor) -> Result<()> {
        let settings = &self.node().settings;
        self.table.wait_for_room().await?;
        if cursor.shown.is_none() && !self.table.body.is_room_known() {
            return Ok(());
        }
        let (round, is_staged) = match cursor.staging.take() {
            Some(round) => (round, true),
            None => {
                let after = cursor.shown.as_ref().map(|shown| shown.position).unwrap_or_default();
                let round =
                    link.round(after, known_files(&cursor), settings.entry_bytes_max()).await?;
                if cursor.shown.as_ref().is_some_and(|shown| self.brings_nothing(shown, &round)) {
                    *self.current_at.lock() = Some(round.asked_at);
                    return Ok(());
                }
                self.check_room(&cursor, &round, round.bytes())?;
                round.cause.iter().for_each(|cause| self.copies_afresh(&mut cursor, cause.clone()));
                let is_large = round.rows() > settings.entry_events_max as u64
                    || round.bytes() > settings.entry_bytes_max();
                if is_large {
                    let next = ReplicationCursor { staging: Some(round.clone()), ..cursor.clone() };
                    self.move_cursor(next).await?;
                    cursor.sequence += 1;
                }
                (round, is_large)
            }
        };

        let schema = self.schema_after(&round)?;
        let filled = match is_staged {
            true => self.stage(link, &cursor, &round, &schema).await?,
            false => self.fetch(link, &cursor, &round, &schema).await?,
        };
        let Some(write) = filled else {
            tracing::debug!(replication = self.record.name, "a round is no longer to be had");
            if is_staged && round.is_whole() {
                let cause = format!("the source no longer had position {}", round.position);
                self.copies_afresh(&mut cursor, cause);
            }
            return if is_staged { self.move_cursor(cursor).await } else { Ok(()) };
        };
        // Others may have taken the room meanwhile.
        self.check_room(&cursor, &round, 0)?;
        let (offers, revision) = (round.offers(), round.schema.revision);
        let is_altered = is_altered(&cursor, &round);
        let Round { position, cut_offs, keys, sources, files, asked_at, is_last, .. } = round;
        let has_ended = |list: &String| sources.iter().all(|source| source.list != *list);
        let ended = known_files(&cursor).into_keys().filter(has_ended).collect();
        let (sequence, lists) = (cursor.sequence, FileLists { grown: files, ended });
        let shown = Some(Shown { position, cut_offs, keys, sources, revision, asked_at, is_last });
        let next = Box::new(ReplicationCursor { sequence: sequence + 1, shown, ..cursor });
        self.commit(write, sequence, Staging::Clear { next, appends_them: is_staged, lists })
            .await?;
        if is_altered {
            self.node().changed.notify_one();
        }
        link.release(offers).await;
        Ok(())
    }

    fn brings_nothing(&self, shown: &Shown, round: &Round) -> bool {
        let idle_max = self.node().settings.tick * IDLE_TICKS_MAX;
        (shown.position, &shown.sources, false) == (round.position, &round.sources, round.is_last)
            && (round.asked_at.before(idle_max)..=round.asked_at).contains(&shown.asked_at)
    }

    fn copies_afresh(&self, cursor: &mut ReplicationCursor, cause: String) {
        tracing::warn!(replication = self.record.name, cause, "the whole table is copied again");
        (cursor.fresh_copies, cursor.fresh_copy_cause) = (cursor.fresh_copies + 1, Some(cause));
    }

    /// The fold cannot refuse what is committed.
    fn check_room(&self, cursor: &ReplicationCursor, round: &Round, bytes: u64) -> Result<()> {
        let (body, known) = (&self.table.body, cursor.shown.as_ref().map_or(0, |shown| shown.keys));
        let new_keys =
            body.is_keyed.then(|| body.share_of_a_node(round.keys.saturating_sub(known)));
        if round.splits.is_empty() {
            Ok(())
        } else {
            body.check_room(new_keys, body.share_of_a_node(bytes))
        }
    }

    /// The source's, but for what is this deployment's own business.
    fn schema_after(&self, round: &Round) -> Result<Arc<Schema>> {
        let own = &self.table.schema;
        if !own.leads_to(&round.schema) {
            return Err(Error::invalid(
                "the source's columns are not those of the table that was copied",
            ));
        }
        let (shards, replicas, revision) = (own.shards, own.replicas, own.revision + 1);
        let read_only = !round.is_last || self.record.definition.stays_read_only;
        let source = round.schema.definition().clone();
        Schema::new(TableDefinition { shards, replicas, revision, read_only, ..source })
            .map(Arc::new)
    }

    fn write(&self) -> Write {
        Write::new(self.table.body.clone(), self.table.schema.clone(), None)
    }

    /// A write with what must come before a round's rows.
    fn preamble(&self, cursor: &ReplicationCursor, round: &Round, schema: &Arc<Schema>) -> Write {
        let (shown, mut actions) = (cursor.shown.as_ref(), Vec::new());
        let cut_offs = shown.map(|shown| shown.cut_offs).unwrap_or_default();
        if round.is_whole() && shown.is_some_and(|shown| shown.position.0 > 0) {
            actions.push(Action::Truncate);
        }
        let lifted = round.lifted.map(|retained_from| CutOffs { retained_from, ..cut_offs });
        actions.extend(lifted.map(Action::Follow));
        actions.extend(is_altered(cursor, round).then(|| Action::Alter(schema.clone())));
        // An alteration may have lifted the copy's cut-off.
        if round.cut_offs != cut_offs || !actions.is_empty() {
            actions.push(Action::Follow(round.cut_offs));
        }
        actions.into_iter().fold(self.write(), Write::starting_with)
    }

    /// The write that shows a round. `None` if the source no longer has it.
    async fn fetch(
        &self,
        link: &Link<'_>,
        cursor: &ReplicationCursor,
        round: &Round,
        schema: &Arc<Schema>,
    ) -> Result<Option<Write>> {
        let mut write = self.preamble(cursor, round, schema);
        let fetches: Vec<_> = round.splits.iter().map(|split| link.rows(schema, split)).collect();
        let mut fetched = stream::iter(fetches).buffered(self.node().settings.splits_at_once());
        for split in &round.splits {
            let Some(chunks) = fetched.try_next().await?.flatten() else { return Ok(None) };
            write.push_rows(schema, chunks, split.bytes, false).await?;
        }
        Ok(Some(write))
    }

    /// Likewise, once all the splits that were not finished yet are.
    async fn stage(
        &self,
        link: &Link<'_>,
        cursor: &ReplicationCursor,
        round: &Round,
        schema: &Arc<Schema>,
    ) -> Result<Option<Write>> {
        let mut finished = self.node().world.catalog.staged(self.record.id).await?;
        if !finished.is_empty() {
            tracing::debug!(replication = self.record.name, "a round goes on where it stopped");
        }
        let stage = async |(number, split): (u32, &Split)| {
            self.table.wait_for_room().await?;
            let Some(chunks) = link.rows(schema, split).await? else { return Ok(None) };
            let mut write = self.write();
            write.push_rows(schema, chunks, split.bytes, true).await?;
            let entry = write.take_entry();
            let staging = Staging::Add { split: number, entry: entry.clone() };
            self.commit(write, cursor.sequence, staging).await.map(|()| Some((number, entry)))
        };
        let rest = (0..).zip(&round.splits).filter(|(number, _)| !finished.contains_key(number));
        let rest = stream::iter(rest.map(stage).collect::<Vec<_>>());
        let mut rest = pin!(rest.buffer_unordered(self.node().settings.splits_at_once()));
        while let Some(staged) = rest.try_next().await? {
            let Some((number, entry)) = staged else { return Ok(None) };
            finished.insert(number, entry);
            *self.outage.lock() = None;
        }
        let mut write = self.preamble(cursor, round, schema);
        write.push_staged(finished.into_values());
        Ok(Some(write))
    }

    /// Shows nothing. `next` has the sequence number at which the cursor must stand.
    async fn move_cursor(&self, next: ReplicationCursor) -> Result<()> {
        let (sequence, lists) = (next.sequence, FileLists::default());
        let next = Box::new(ReplicationCursor { sequence: sequence + 1, ..next });
        self.commit(self.write(), sequence, Staging::Clear { next, appends_them: false, lists })
            .await
    }

    async fn commit(&self, write: Write, sequence: u64, staging: Staging) -> Result<()> {
        let (id, generation) = (self.record.id, self.record.generation);
        let cursor = Cursor::Replication { id, generation, sequence, staging };
        write.commit(cursor, Vec::new()).await.map(drop)
    }
}

fn is_altered(cursor: &ReplicationCursor, round: &Round) -> bool {
    round.is_last
        || cursor.shown.as_ref().is_none_or(|shown| shown.revision != round.schema.revision)
}

fn known_files(cursor: &ReplicationCursor) -> KnownFiles {
    let sources = cursor.shown.iter().flat_map(|shown| &shown.sources);
    sources.map(|source| (source.list.clone(), source.cursor.files)).collect()
}
