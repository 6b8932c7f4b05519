//! Reads the slot's log, and commits its transactions to the tables that are following or catching up.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{Lsn, MirrorCursor, TransactionMark, UpstreamName};
use keelstore_core::{Error, ErrorKind, Micros, Result};
use keelstore_formats::postgres::{LogicalMessage, RelationColumn};
use tokio::time::{Instant, sleep, sleep_until};

use super::continuity::{Overlap, check_lineage, confirmed};
use super::enroll::enroll;
use super::followed::FollowedTable;
use super::session::{Changes, Session, copy_again, stop};
use crate::runtime::{LogPiece, LogStream, Survey};

/// An idle mirror still commits this often, to record that it is not behind.
const IDLE_TICKS_MAX: u32 = 5;
pub(super) const GONE: &str =
    "it was dropped or renamed in the source, or the mirror's options no longer choose it";

struct Follower<'a> {
    session: &'a Session<'a>,
    stream: Box<dyn LogStream>,
    overlap: Overlap,
    tables: Vec<(UpstreamName, FollowedTable)>,
    /// The place in `tables` of each relation's table.
    routes: BTreeMap<u32, usize>,
    relations: BTreeMap<u32, Vec<RelationColumn>>,
    /// The transaction that began last.
    transaction: Option<TransactionMark>,
    survey: Option<Survey>,
    /// Nothing commits before the log has reached this position.
    horizon: Lsn,
    /// Where the log ended at a time, until the mirror has come that far.
    goal: Option<(Lsn, Micros)>,
    committed_at: Instant,
    enrolled_at: Instant,
}

pub(super) async fn run(session: &Session<'_>) -> Result<Infallible> {
    loop {
        match async { Follower::start(session).await?.follow().await }.await {
            // A user has altered a table. Ending the session for that would waste a copy in progress.
            Err(error) if error.kind == ErrorKind::Outdated => session.mirror.refresh().await?,
            ended => ended?,
        }
    }
}

impl<'a> Follower<'a> {
    async fn start(session: &'a Session<'a>) -> Result<Self> {
        session.rewind_is_due.store(false, Ordering::SeqCst);
        let stream = session.database.stream(session.mirror.piece_bytes()).await?;
        check_lineage(session, stream.lineage())?;
        let (start, progress) = (confirmed(session).await?, session.progress.lock().clone());
        let position = progress.cursor.position.unwrap_or_default();
        let tables = progress
            .tables
            .iter()
            .filter_map(|(key, entry)| Some((key.clone(), FollowedTable::new(entry, position)?)));
        let (routes, relations, transaction, survey, horizon, goal) = Default::default();
        let (overlap, tables, now) =
            (Overlap::new(&progress.cursor, start), tables.collect(), Instant::now());
        Ok(Self {
            session,
            stream,
            overlap,
            tables,
            routes,
            relations,
            transaction,
            survey,
            horizon,
            goal,
            committed_at: now,
            enrolled_at: now,
        })
    }

    /// Returns when the log must be read again from an earlier position.
    async fn follow(mut self) -> Result<()> {
        let node = &self.session.mirror.node;
        loop {
            let LogPiece { messages, position } = self.stream.next().await?;
            let is_backlog = messages.iter().map(|it| it.len()).sum::<usize>()
                > self.session.mirror.piece_bytes() / 8;
            let messages =
                messages.into_iter().map(LogicalMessage::parse).collect::<Result<Vec<_>>>()?;
            let started = Instant::now();
            let survey = self.survey_after(&messages).await?;
            // Each commit costs a sync here and a query in the source, so small ones are spaced.
            let next_turn = started
                + (4 * started.elapsed()).clamp(node.settings.tick / 50, node.settings.tick);
            self.adapt(survey).await?;
            messages.into_iter().try_for_each(|message| self.route(message))?;
            let writes = Vec::from_iter(
                self.tables.iter_mut().map(|(_, table)| table.write_changes(self.session)),
            );
            stream::iter(writes)
                .buffer_unordered(node.world.pool.parallelism())
                .try_collect::<()>()
                .await?;
            let position = position.filter(|position| *position >= self.horizon);
            if let Some(position) = position {
                self.overlap.reach(position)?;
                self.tables.iter_mut().for_each(|(_, table)| table.check_new_partitions());
            }
            self.hand_over_spoiled().await?;
            if let Some(position) = position {
                self.commit(position).await?;
                if self.session.rewind_is_due.load(Ordering::SeqCst) {
                    return Ok(());
                }
            }
            *self.session.mirror.outage.lock() = None;
            if !is_backlog {
                sleep_until(next_turn).await;
            }
        }
    }

    /// Returns a survey that sees all DDL up to the end of these messages. A transaction reaches the log a
    /// moment before other sessions see it, and one with DDL describes its relations anew.
    async fn survey_after(&mut self, messages: &[LogicalMessage]) -> Result<Survey> {
        let (node, mut current, mut describing) =
            (&self.session.mirror.node, self.transaction.map(|it| it.id), Vec::new());
        for message in messages {
            match message {
                LogicalMessage::Begin { id, .. } => current = Some(*id),
                LogicalMessage::Relation(..) => describing.extend(current),
                _ => {}
            }
        }
        loop {
            let now = node.world.clock.now();
            let survey = self.session.database.survey().await?;
            self.goal.get_or_insert((survey.flushed, now));
            if describing.iter().all(|id| survey.seen.sees(*id)) {
                return Ok(survey);
            }
            sleep(node.settings.tick / 100).await;
        }
    }

    async fn adapt(&mut self, survey: Survey) -> Result<()> {
        let session = self.session;
        let has_changed =
            self.survey.as_ref().is_none_or(|last| !Arc::ptr_eq(&last.tables, &survey.tables));
        if has_changed {
            let (mut must_wait, mut changes) = (false, Changes::default());
            for (key, table) in &mut self.tables {
                let now = survey.tables.get(key);
                if let Some(cause) = now.map_or(Some(GONE.to_owned()), |now| now.problem.clone()) {
                    let committed = session.progress.lock().tables[key].clone();
                    changes.tables.insert(key.clone(), Some(stop(committed, cause, true)));
                } else if let Some(now) = now.filter(|now| **now != table.entry.upstream) {
                    must_wait |= table.adapt(session, key, now).await?;
                }
            }
            self.hand_over(changes).await?;
            if must_wait {
                self.horizon = session.database.horizon().await?;
            }
        }
        // The copier stops tables too, perhaps for a problem that has already gone.
        if has_changed || self.enrolled_at.elapsed() >= session.mirror.node.settings.tick {
            enroll(session, &survey).await?;
            self.enrolled_at = Instant::now();
        }
        self.survey = Some(survey);
        Ok(())
    }

    fn route(&mut self, message: LogicalMessage) -> Result<()> {
        let out_of_place =
            || Error::unavailable("the source has sent a change without saying what it belongs to");
        match message {
            LogicalMessage::Begin { commit, time, id } => {
                self.overlap.begin(*self.transaction.insert(TransactionMark {
                    commit: Lsn(commit),
                    id,
                    time,
                }))?
            }
            LogicalMessage::Relation(oid, columns) => {
                self.routes
                    .get(&oid)
                    .into_iter()
                    .for_each(|&place| self.tables[place].1.forget_layout(oid));
                self.relations.insert(oid, columns);
            }
            LogicalMessage::Row(oid, change) => {
                let (transaction, columns) =
                    self.transaction.zip(self.relations.get(&oid)).ok_or_else(out_of_place)?;
                if let Some(&place) = self.routes.get(&oid) {
                    self.tables[place].1.add_row(transaction, (oid, columns), change);
                }
            }
            LogicalMessage::Truncate(oids) => {
                let transaction = self.transaction.ok_or_else(out_of_place)?;
                self.tables
                    .iter_mut()
                    .for_each(|(_, table)| table.add_truncate(transaction, &oids));
            }
            LogicalMessage::Commit | LogicalMessage::Other => {}
        }
        Ok(())
    }

    async fn hand_over_spoiled(&mut self) -> Result<()> {
        let (mut changes, from) = (Changes::default(), self.session.position());
        for (key, table) in &mut self.tables {
            if let Some(cause) = table.spoiled.take() {
                let mut committed = self.session.progress.lock().tables[key].clone();
                committed.fallbacks.clone_from(&table.entry.fallbacks);
                changes.tables.insert(key.clone(), Some(copy_again(committed, from, cause)));
            }
        }
        if changes.tables.is_empty() { Ok(()) } else { self.hand_over(changes).await }
    }

    /// Ceases to follow the changed tables, which keep the rows of their last commit.
    async fn hand_over(&mut self, changes: Changes) -> Result<()> {
        self.tables.retain(|(key, _)| !changes.tables.contains_key(key));
        self.routes.clear();
        for (place, (_, table)) in self.tables.iter().enumerate() {
            let upstream = &table.entry.upstream;
            self.routes
                .extend(upstream.parts.keys().chain([&upstream.oid]).map(|&oid| (oid, place)));
        }
        if changes.tables.is_empty() { Ok(()) } else { self.session.commit(changes, |_| {}).await }
    }

    async fn commit(&mut self, position: Lsn) -> Result<()> {
        let (session, before) = (self.session, self.session.position());
        let (node, mut changes) = (&session.mirror.node, Changes::default());
        let idle_max = if position == before {
            node.settings.tick * IDLE_TICKS_MAX
        } else {
            node.settings.tick / 4
        };
        if self.committed_at.elapsed() >= idle_max
            || self.tables.iter().any(|(_, table)| table.has_news(position, before))
        {
            self.tables
                .iter_mut()
                .for_each(|(key, table)| table.finish(key, position, before, &mut changes));
            let reached = self.goal.take_if(|(goal, _)| position >= *goal).map(|(_, at)| at);
            let advance = |cursor: &mut MirrorCursor| {
                cursor.position = Some(position.max(before));
                cursor.last = self.transaction.filter(|it| it.commit >= before).or(cursor.last);
                cursor.server =
                    Some((self.stream.lineage().system, self.stream.lineage().timeline));
                let applied = cursor.last.map(|last| last.time.min(node.world.clock.now()));
                cursor.current_at = cursor.current_at.max(reached).max(applied);
            };
            session.commit(changes, advance).await?;
            self.committed_at = Instant::now();
        }
        self.stream.confirm(session.progress.lock().needs_log_from());
        Ok(())
    }
}
