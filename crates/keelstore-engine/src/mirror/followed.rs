//! A table whose changes are taken from the log, and what it holds for the mirror's next commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::{
    LogAction, Lsn, MirroredTable, Stage, TransactionMark, UpstreamName, UpstreamTable, Visibility,
};
use keelstore_core::{ErrorKind, Events, Op, Result, RowSearch, Value};
use keelstore_formats::postgres::{Misfit, RelationColumn, RowChange, TextCell, TextRows};

use super::decode::{Change, Step, decode};
use super::definition::{evolved, fall_back};
use super::layout::{ColumnHistory, Layout};
use super::session::{Changes, Session, alter, begin};
use crate::read::ReadView;
use crate::table::Table;
use crate::wal::Write;

/// Each move reads the held write again, so a commit with more of them costs more than a copy.
const MOVES_MAX: u32 = 256;

/// A partition that is new. The log has all its rows only if it was empty when it was attached.
struct NewPartition {
    /// A snapshot's count of its rows, less those that the log explains.
    unexplained_rows: i64,
    seen: Visibility,
}

pub(super) struct FollowedTable {
    /// As of the next commit.
    pub entry: MirroredTable,
    is_entry_changed: bool,
    /// The table has the transactions before this position.
    start: Lsn,
    columns: ColumnHistory,
    layouts: BTreeMap<u32, Arc<Layout>>,
    new_partitions: BTreeMap<u32, NewPartition>,
    changes: Vec<Change>,
    write: Option<(Arc<Table>, Write)>,
    moves: u32,
    assigns: bool,
    /// Why the table must be copied again. Once this is set, what it holds must not commit.
    pub spoiled: Option<String>,
}

impl FollowedTable {
    /// Returns `None` for a table that is stopped or being copied.
    pub fn new(entry: &MirroredTable, position: Lsn) -> Option<Self> {
        let start = match entry.stage {
            Stage::Following => position,
            Stage::CatchingUp { from, .. } => from,
            Stage::Copying { .. } | Stage::Stopped { .. } => return None,
        };
        let (layouts, new_partitions, changes, write, spoiled) = Default::default();
        let (entry, columns) = (entry.clone(), ColumnHistory::new(&entry.upstream));
        Some(Self {
            entry,
            is_entry_changed: false,
            start,
            columns,
            layouts,
            new_partitions,
            changes,
            write,
            moves: 0,
            assigns: false,
            spoiled,
        })
    }

    fn spoil(&mut self, cause: impl Into<String>) {
        self.spoiled.get_or_insert_with(|| cause.into());
    }

    async fn open(&mut self, session: &Session<'_>) -> Result<&mut (Arc<Table>, Write)> {
        if self.write.is_none() {
            let table = session.table(&self.entry)?;
            self.write = Some((table.clone(), begin(&table).await?));
        }
        Ok(self.write.as_mut().expect("it was set"))
    }

    /// Takes up a new description. Returns whether the table may commit only once the log has passed that change.
    pub async fn adapt(
        &mut self,
        session: &Session<'_>,
        key: &UpstreamName,
        now: &UpstreamTable,
    ) -> Result<bool> {
        let schema = self.open(session).await?.1.schema().clone();
        let next = match evolved(
            &self.entry,
            &schema,
            now,
            session.mirror.record.definition.clamps_infinity,
        ) {
            Ok(next) => next,
            Err(cause) => {
                self.spoil(cause);
                return Ok(false);
            }
        };
        for &oid in now.parts.keys().filter(|oid| !self.entry.upstream.parts.contains_key(oid)) {
            let (unexplained_rows, seen) = session.database.count(key, oid).await?;
            self.new_partitions.insert(oid, NewPartition { unexplained_rows, seen });
        }
        self.columns.add(now);
        self.layouts.clear();
        (self.entry.upstream, self.is_entry_changed) = (now.clone(), true);
        let (_, write) = self.open(session).await?;
        alter(write, next).await?;
        Ok(write.is_altering() || !self.new_partitions.is_empty())
    }

    fn has(&self, transaction: TransactionMark) -> bool {
        transaction.commit < self.start
            || matches!(&self.entry.stage, Stage::CatchingUp { until, seen, .. } if transaction.commit < *until && seen.sees(transaction.id))
    }

    pub fn forget_layout(&mut self, relation: u32) {
        self.layouts.remove(&relation);
    }

    pub fn add_row(
        &mut self,
        transaction: TransactionMark,
        (relation, logged): (u32, &[RelationColumn]),
        change: RowChange,
    ) {
        if self.has(transaction) || self.spoiled.is_some() {
            return;
        }
        if let Some(new) =
            self.new_partitions.get_mut(&relation).filter(|it| it.seen.sees(transaction.id))
        {
            new.unexplained_rows += i64::from(change.is_delete()) - i64::from(change.is_insert());
        }
        if !self.layouts.contains_key(&relation) {
            let Some(layout) = self.columns.layout(&self.entry.upstream, (relation, logged)) else {
                return self.spoil("its columns have changed in a way that the log leaves unclear");
            };
            self.layouts.insert(relation, Arc::new(layout));
        }
        self.changes.push(Change::Row(self.layouts[&relation].clone(), change));
    }

    pub fn add_truncate(&mut self, transaction: TransactionMark, relations: &[u32]) {
        let UpstreamTable { oid, parts, .. } = &self.entry.upstream;
        let truncated =
            parts.keys().filter(|part| relations.contains(oid) || relations.contains(part)).count();
        if truncated == 0 || self.has(transaction) {
        } else if truncated < parts.len() || !self.new_partitions.is_empty() {
            self.spoil("a partition was truncated");
        } else {
            self.changes.push(Change::Truncate);
        }
    }

    /// Decodes the changes that were added, and moves them into the table's write.
    pub async fn write_changes(&mut self, session: &Session<'_>) -> Result<()> {
        let changes = std::mem::take(&mut self.changes);
        if changes.is_empty() || self.spoiled.is_some() {
            return Ok(());
        }
        let (schema, upstream) =
            (self.open(session).await?.1.schema().clone(), &self.entry.upstream);
        let identifies = |place: &u32| {
            upstream.key.is_empty()
                || upstream.key.contains(&upstream.columns[*place as usize].number)
        };
        let identity = Vec::from_iter((0..schema.columns.len() as u32).filter(identifies));
        let (mirror, own) = (session.mirror, (schema.clone(), identity.clone()));
        let clamps_infinity = mirror.record.definition.clamps_infinity;
        let decoded =
            mirror.node.world.pool.run(move || decode(&own.0, &own.1, clamps_infinity, &changes));
        let steps = decoded.await?.unwrap_or_else(|misfit| {
            fall_back(&mut self.entry, &schema, &misfit);
            self.spoil(misfit.cause);
            Vec::new()
        });
        for step in steps {
            if self.spoiled.is_none() {
                self.spoiled = self.apply(session, step, &identity).await?;
            }
        }
        let (_, write) = self.write.as_ref().expect("it was opened");
        // The commit would have to merge all of such a write in memory, to prove that no row grows too large.
        if self.assigns
            && write.is_altering()
            && write.row_bytes() > mirror.node.memory.limit() / 64
        {
            self.spoil("it was altered amid a long backlog of updates that keep large values");
        }
        Ok(())
    }

    /// Returns a cause if the step cannot be taken.
    async fn apply(
        &mut self,
        session: &Session<'_>,
        step: Step,
        identity: &[u32],
    ) -> Result<Option<String>> {
        let is_exact = !matches!(self.entry.stage, Stage::CatchingUp { was_resumed: true, .. });
        let (table, write) = self.write.as_mut().expect("it was opened");
        let done = match step {
            Step::Truncate => return write.push_action(LogAction::Truncate).await.map(|()| None),
            Step::Events(events) => {
                self.assigns |= events.ops().contains(&Op::Assign);
                return write.buffer(events).await.map(|()| None);
            }
            Step::Move(_) if self.moves == MOVES_MAX || !is_exact => {
                return Ok(Some("rows have changed their keys and kept large values, which the log lacks without REPLICA IDENTITY FULL".to_owned()));
            }
            Step::Move(events) => {
                self.moves += 1;
                move_row(table, write, &events, session.mirror.record.definition.clamps_infinity)
                    .await
            }
            Step::Remove(rows) => remove_rows(table, write, &rows, identity).await,
        };
        match done {
            Err(error) if error.kind == ErrorKind::Exhausted => Ok(Some(
                "a transaction has changed too many of its rows to find them in memory".to_owned(),
            )),
            done => done,
        }
    }

    /// Must be called once the log has passed every change of the description, and before [`Self::finish`].
    pub fn check_new_partitions(&mut self) {
        if std::mem::take(&mut self.new_partitions).values().any(|it| it.unexplained_rows != 0) {
            self.spoil("a partition with rows was attached");
        }
    }

    /// Whether a commit at this position would change the table. `mirror` is the mirror's own position.
    pub fn has_news(&self, position: Lsn, mirror: Lsn) -> bool {
        self.write.is_some()
            || matches!(self.entry.stage, Stage::CatchingUp { until, .. } if position >= until.max(mirror))
    }

    /// Moves what the table holds into a commit at this position.
    pub fn finish(
        &mut self,
        key: &UpstreamName,
        position: Lsn,
        mirror: Lsn,
        changes: &mut Changes,
    ) {
        if let Stage::CatchingUp { from, until, .. } = &mut self.entry.stage {
            (*from, self.is_entry_changed) = (position.max(*from), true);
            if position >= mirror.max(*until) {
                self.entry.stage = Stage::Following;
            }
        }
        if let Some((table, write)) = self.write.take() {
            changes.writes.insert(table.id(), (table.handle.clone(), write));
        }
        if std::mem::take(&mut self.is_entry_changed) {
            changes.tables.insert(key.clone(), Some(self.entry.clone()));
            self.columns = ColumnHistory::new(&self.entry.upstream);
        }
        (self.moves, self.assigns) = (0, false);
    }
}

fn view_with(table: &Table, write: &Write) -> ReadView {
    ReadView { own: [(table.id(), write.own_writes())].into(), ..ReadView::default() }
}

fn row_is_missing() -> Result<Option<String>> {
    Ok(Some("the log changes a row that the table lacks".to_owned()))
}

async fn remove_rows(
    table: &Table,
    write: &mut Write,
    rows: &Events,
    identity: &[u32],
) -> Result<Option<String>> {
    let view = view_with(table, write);
    let (pinned, _) = view.read(&table.handle, write.schema(), None).await?;
    let ids = pinned.search(&RowSearch::new(rows, identity.to_vec())).await?;
    if ids.len() < rows.len() {
        return row_is_missing();
    }
    write.delete_rows(view.read_point(&table.handle).await?, ids).await.map(|()| None)
}

/// `events` are the delete of the old key, and the known values under the new one.
async fn move_row(
    table: &Table,
    write: &mut Write,
    events: &Events,
    clamps_infinity: bool,
) -> Result<Option<String>> {
    let schema = write.schema().clone();
    let cell = |column, event| {
        events
            .column(column)
            .filter(|it| it.is_present(event))
            .map(|it| Value::at(&it.values, event).into_owned())
    };
    let key = schema
        .key_columns()
        .iter()
        .map(|&column| (schema.columns[column].ty.clone(), Vec::from_iter(cell(column, 0))));
    let (pinned, _) =
        view_with(table, write).read(&table.handle, &schema, Some(key.collect())).await?;
    let Some(stored) = pinned.found_row().await? else { return row_is_missing() };
    let row = Vec::from_iter(
        stored.into_iter().enumerate().map(|(column, stored)| cell(column, 1).unwrap_or(stored)),
    );
    let mut moved = TextRows::new(&schema, clamps_infinity);
    moved.push(Op::Upsert, |column| TextCell::Value(&row[column]));
    match moved.finish()? {
        Ok(moved) => {
            write.buffer(Events::concat(&[&events.slice(0..1), &moved])?).await.map(|()| None)
        }
        Err(Misfit { cause, .. }) => Ok(Some(cause)),
    }
}
