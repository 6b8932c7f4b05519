//! Copies tables from a snapshot of the source, in ranges of blocks that are read in parallel.
//!
//! A table that has never been complete commits as it goes. If it has a key, an interrupted copy resumes under a
//! new snapshot: it reads the remaining ranges, and from the finished ones only the rows that were written since.
//! The log since the first snapshot then removes the rows that are gone.
//!
//! A table that queries can read is replaced in one commit.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::future::try_join;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{CopiedPart, LogAction, Lsn, MirroredTable, Stage, UpstreamName};
use keelstore_core::{ErrorKind, Events, Result, Schema};
use keelstore_formats::postgres::{Misfit, TextRows};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::definition::{fall_back, reshaped};
use super::follow::GONE;
use super::session::{Changes, Session, alter, begin, stop};
use crate::runtime::DatabaseSnapshot;
use crate::table::Table;
use crate::wal::Write;
use std::time::Duration;

/// The copies that share a snapshot.
struct Round<'a> {
    session: &'a Session<'a>,
    snapshot: Box<dyn DatabaseSnapshot>,
    /// The snapshot sees every transaction before the first position, and none after the second.
    from: Lsn,
    until: Lsn,
}

enum Piece {
    Rows(Result<Events, Misfit>),
    EndOf(Range<u32>),
}

pub(super) async fn run(session: &Session<'_>) -> Result<Infallible> {
    let tick = session.mirror.node.settings.tick;
    loop {
        let is_due = |(_, table): &(UpstreamName, MirroredTable)| {
            matches!(table.stage, Stage::Copying { .. })
        };
        let due = Vec::from_iter(session.progress.lock().tables.clone().into_iter().filter(is_due));
        if due.is_empty() {
            session.copy_is_due.notified().await;
            continue;
        }
        let took = copy_all(session, due).await?;
        // A table that keeps needing a copy must not keep the source busy.
        sleep(took.clamp(tick / 10, tick * 60)).await;
    }
}

/// Returns how long it has read from the source.
async fn copy_all(
    session: &Session<'_>,
    due: Vec<(UpstreamName, MirroredTable)>,
) -> Result<Duration> {
    let (from, before) = (session.position(), session.database.survey().await?);
    let relations = due
        .iter()
        .filter_map(|(key, _)| before.tables.get(key))
        .flat_map(|it| it.parts.keys().copied());
    let snapshot = session.database.snapshot(relations.collect()).await?;
    let started = Instant::now();
    let (round, mut has_copied) =
        (Round { session, snapshot, from, until: session.database.horizon().await? }, false);
    for (key, table) in due {
        let now = before.tables.get(&key);
        if let Some(cause) = now.map_or(Some(GONE.to_owned()), |now| now.problem.clone()) {
            session.set_table(&key, stop(table, cause, true)).await?;
        } else if round.snapshot.survey().tables.get(&key) == now {
            match round.copy(&key, table).await {
                Ok(is_copied) => has_copied |= is_copied,
                Err(error) if error.kind == ErrorKind::Outdated => session.mirror.refresh().await?,
                Err(error) if !matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge) => {
                    return Err(error);
                }
                Err(_) if round.has_changed(&key).await? => {}
                Err(error) => {
                    let committed = session.progress.lock().tables[&key].clone();
                    session.set_table(&key, session.stop_here(committed, &error.message)).await?
                }
            }
        }
    }
    session.rewind_is_due.fetch_or(has_copied, Ordering::SeqCst);
    Ok(started.elapsed())
}

impl Round<'_> {
    async fn has_changed(&self, key: &UpstreamName) -> Result<bool> {
        Ok(self.session.database.survey().await?.tables.get(key)
            != self.snapshot.survey().tables.get(key))
    }

    async fn commit(
        &self,
        key: &UpstreamName,
        entry: &MirroredTable,
        table: &Table,
        write: Write,
    ) -> Result<()> {
        let mut changes = Changes::default();
        changes.writes.insert(table.id(), (table.handle.clone(), write));
        changes.tables.insert(key.clone(), Some(entry.clone()));
        self.session.commit(changes, |_| {}).await
    }

    /// Returns false if the table needs another round.
    async fn copy(&self, key: &UpstreamName, was: MirroredTable) -> Result<bool> {
        let (session, survey) = (self.session, self.snapshot.survey());
        let (mut table, now) = (session.table(&was)?, &survey.tables[key]);
        let is_first = table.schema.mirrored.as_ref().is_some_and(|it| !it.is_complete);
        let mut entry = MirroredTable { upstream: now.clone(), ..was.clone() };
        let mut write = begin(&table).await?;
        let (from, earlier) = match &was.stage {
            Stage::Copying { from, done: Some(done) }
                if was.upstream == *now && table.schema.is_keyed() =>
            {
                (*from, Some(done.clone()))
            }
            _ => {
                if table.handle.head().await?.0 > 0 {
                    write.push_action(LogAction::Truncate).await?;
                }
                alter(
                    &mut write,
                    reshaped(
                        &table.schema,
                        (&was.upstream, now),
                        &entry.fallbacks,
                        &BTreeMap::new(),
                    )?,
                )
                .await?;
                (self.from, None)
            }
        };
        let mut done =
            earlier.clone().unwrap_or_else(|| CopiedPart { seen: survey.seen.clone(), blocks: 0 });
        if earlier.is_some() {
            tracing::info!(
                table = entry.name,
                blocks = done.blocks,
                "a mirror's first copy resumes"
            );
        }
        let (schema, at_once) =
            (write.schema().clone(), session.mirror.node.settings.splits_at_once());
        let (sender, mut receiver) = mpsc::channel(at_once);
        let store = async move {
            let (mut pieces, mut ended, mut copied_to) = (Vec::new(), BTreeSet::new(), 0);
            while receiver.recv_many(&mut pieces, at_once).await > 0 {
                let mut batches = Vec::new();
                for piece in pieces.drain(..) {
                    match piece {
                        Piece::Rows(Ok(events)) => batches.push(events),
                        Piece::Rows(Err(misfit)) => return Ok(Err((entry, misfit))),
                        Piece::EndOf(range) => drop(ended.insert((range.start, range.end))),
                    }
                }
                write.push(batches).await?;
                while let Some((_, end)) = ended.first().copied().filter(|it| it.0 == copied_to) {
                    (copied_to, _) = (end, ended.pop_first());
                }
                if is_first {
                    done.blocks = done.blocks.max(copied_to);
                    entry.stage = Stage::Copying { from, done: Some(done.clone()) };
                    self.commit(key, &entry, &table, write).await?;
                    table = session.table(&entry)?;
                    write = begin(&table).await?;
                }
            }
            Ok(Ok((entry, table, write, done.seen)))
        };
        match try_join(store, self.read(key, &schema, earlier.as_ref(), sender)).await?.0 {
            _ if self.has_changed(key).await? => Ok(false),
            Ok((mut entry, table, write, seen)) => {
                entry.stage = Stage::CatchingUp {
                    from,
                    until: self.until,
                    seen,
                    was_resumed: earlier.is_some(),
                };
                self.commit(key, &entry, &table, write).await.map(|()| true)
            }
            Err((mut entry, misfit)) => {
                let mut next = session.progress.lock().tables[key].clone();
                if !fall_back(&mut entry, &schema, &misfit) {
                    return session
                        .set_table(key, session.stop_here(next, &misfit.cause))
                        .await
                        .map(|()| false);
                }
                tracing::info!(
                    table = entry.name,
                    cause = misfit.cause,
                    "a mirrored column gets a wider type"
                );
                next.fallbacks = entry.fallbacks;
                next.stage = Stage::Copying { from, done: None };
                session.set_table(key, next).await.map(|()| false)
            }
        }
    }

    /// Reads and decodes the table's rows, until their receiver has had enough.
    async fn read(
        &self,
        key: &UpstreamName,
        schema: &Arc<Schema>,
        earlier: Option<&CopiedPart>,
        next: mpsc::Sender<Piece>,
    ) -> Result<()> {
        let (mirror, next) = (self.session.mirror, &next);
        let (pool, clamps_infinity) =
            (&mirror.node.world.pool, mirror.record.definition.clamps_infinity);
        let read = |range: Range<u32>| async move {
            let since =
                earlier.filter(|it| range.end <= it.blocks).map(|it| it.seen.first_unseen());
            let mut pieces = self.snapshot.read(key, range.clone(), since, mirror.piece_bytes());
            while !next.is_closed()
                && let Some(lines) = pieces.try_next().await?
            {
                let schema = schema.clone();
                let decode = move || {
                    let mut rows = TextRows::new(&schema, clamps_infinity);
                    rows.push_lines(&lines);
                    rows.finish()
                };
                let _ = next.send(Piece::Rows(pool.run(decode).await?)).await;
            }
            let _ = next.send(Piece::EndOf(range)).await;
            Ok(())
        };
        let ranges = stream::iter(self.snapshot.ranges(key).await?);
        ranges.map(read).buffer_unordered(pool.parallelism().clamp(2, 4)).try_collect().await
    }
}
