//! The history of one table, and what the table must contain at each log position.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::{Checkpoint, LogEntry, Offsets, Reshard, Sharding};
use keelstore_core::{Column, Digest, Micros, Position, RowId, Schema, ShardId, TableDefinition};
use keelstore_engine::{Moment, TableSnapshot};

use super::{Copy, Feed};
use crate::run::{reach, reach_if};
use crate::world::at_once;
use crate::{Event, Model, Rare, Row, Sim, rows_of};

pub(super) enum Effect {
    Events {
        events: Vec<Event>,
        now: Micros,
    },
    Truncate,
    Expire {
        before: Micros,
    },
    Retain {
        from: Micros,
    },
    Alter(Arc<Schema>),
    /// A part of a replication delta. The oracle knows only the result of the whole delta.
    Copied,
    /// The values of the rows that are deleted from a table without a key.
    Deleted(Vec<Row>),
    /// A part of a rewrite, which leaves all rows as they were.
    Rewritten,
}

struct Logged {
    effect: Effect,
    committed_at: Micros,
    /// If this entry ends a delta, the contents that the table must then have.
    copy_of: Option<Model>,
}

pub(crate) struct History {
    pub name: String,
    /// The schema at the end of the log. `first_schema` is the one at its start.
    pub schema: Arc<Schema>,
    first_schema: Arc<Schema>,
    pub(super) is_dropped: bool,
    pub(super) was_renamed: bool,
    /// The replication state, while the table is a replica table.
    pub copy: Option<Copy>,
    /// Every set of offsets that each topic's source has had, with the end of the log at that time.
    offsets: BTreeSet<(Position, String, Offsets)>,
    pub(super) named: BTreeSet<String>,

    /// The number of records that writers and sources have skipped.
    pub(super) rejects: u64,
    pub feeds: Vec<Feed>,
    log: Vec<Logged>,
    commit_ends: BTreeSet<Position>,
    /// The newest position that a client has been told of. No later read may be older.
    promised: Position,
    truncates_sent: usize,
    /// The rows that a client has tried to delete by their ids, as it read them under a revision.
    doomed: BTreeMap<(u64, RowId), Row>,
    /// The position at which each of them was deleted.
    deleted: BTreeMap<RowId, Position>,
    sharding: Sharding,
    checkpoints: BTreeMap<ShardId, Position>,
    /// The highest position that all serving shards' checkpoints have had.
    flushed: Position,
    /// Each shard's digest by position, with the process that first reported it. The process is
    /// `None` if the digest came from a checkpoint or a check.
    /// The shard `None` is the whole table, whose digest does not depend on its shards.
    digests: BTreeMap<(Position, Option<ShardId>), (Digest, Option<u32>)>,
    model: (Position, Model),
}

/// Panics with the first row that only one side has.
pub(crate) fn expect_rows(what: &str, found: &[Row], expected: &[Row]) {
    // Rows are compared as text, because NaN does not equal itself.
    let mut surplus = BTreeMap::<String, i64>::new();
    for (rows, sign) in [(found, 1), (expected, -1)] {
        rows.iter().for_each(|row| *surplus.entry(format!("{row:?}")).or_default() += sign);
    }
    let first = |sign| surplus.iter().find(|(_, n)| n.signum() == sign).map(|(row, _)| row);
    let (extra, missing) = (first(1), first(-1));
    assert!(extra.or(missing).is_none(), "{what} has {extra:?} and lacks {missing:?}");
}

impl History {
    pub(super) fn new(name: String, schema: Arc<Schema>) -> Self {
        Self {
            model: (Position(0), Model::new(schema.clone())),
            first_schema: schema.clone(),
            sharding: Sharding::new(schema.shards),
            flushed: Position(0),
            name,
            schema,
            is_dropped: false,
            was_renamed: false,
            copy: None,
            offsets: BTreeSet::new(),
            named: BTreeSet::new(),

            rejects: 0,
            feeds: Vec::new(),
            log: Vec::new(),
            commit_ends: BTreeSet::from([Position(0)]),
            promised: Position(0),
            truncates_sent: 0,
            doomed: BTreeMap::new(),
            deleted: BTreeMap::new(),
            checkpoints: BTreeMap::new(),
            digests: BTreeMap::new(),
        }
    }

    pub fn head(&self) -> Position {
        Position(self.log.len() as u64)
    }

    /// `checks_merges` says that no event may fail unless its writer was told. Format 1 did not check.
    pub(super) fn append(&mut self, placed: &LogEntry, effect: Effect, checks_merges: bool) {
        let told = matches!(effect, Effect::Events { .. })
            .then(|| placed.entry.payload().expect("it has events").rejected);
        let before = told.map(|_| self.model_at(self.head()).rejected);
        assert_eq!(placed.position, self.head().next(), "the log has a gap");
        let last = self.log.last().map(|last| last.committed_at);
        assert!(last <= Some(placed.committed_at), "commit times go back");
        reach_if(matches!(effect, Effect::Expire { .. }), Rare::DeletesExpired);
        let is_a_write = !matches!(effect, Effect::Alter(_) | Effect::Copied);
        assert!(!is_a_write || !self.schema.read_only, "a read-only table is changed");
        if let Effect::Alter(schema) = &effect {
            assert_eq!(
                schema.revision,
                self.schema.revision + 1,
                "an alteration is lost or repeated"
            );
            reach_if(
                schema.columns.iter().any(|new| {
                    self.schema.columns.iter().any(|it| it.id == new.id && it.ty != new.ty)
                }),
                Rare::ColumnWidened,
            );
            self.schema = schema.clone();
        }
        self.log.push(Logged { effect, committed_at: placed.committed_at, copy_of: None });
        assert!(self.truncates().count() <= self.truncates_sent, "a TRUNCATE is applied twice");
        if let Some((told, before)) = told.zip(before) {
            let failed = self.model_at(self.head()).rejected - before;
            reach_if(told > 0, Rare::EventSkippedBeforeItsCommit);
            reach_if(failed > told, Rare::EventRejectedByTheApplier);
            assert!(
                told == failed || !checks_merges,
                "{failed} events fail at {}, and their writer is told of {told}",
                placed.position
            );
        }
    }

    pub(super) fn commit_ended(&mut self) {
        let head = self.head();
        self.commit_ends.insert(head);
        self.feeds.iter_mut().for_each(|feed| feed.commit_ended(head));
        self.note_offsets();
    }

    pub(super) fn note_offsets(&mut self) {
        let head = self.head();
        let now = self.feeds.iter().map(|feed| (head, feed.topic.clone(), feed.offsets.clone()));
        self.offsets.extend(now);
    }

    pub(super) fn expect_offsets(&self, at: Position, topic: &str, offsets: &Offsets) {
        let were_its = self.offsets.contains(&(at, topic.to_owned(), offsets.clone()));
        assert!(were_its, "a copy of position {at} carries {offsets:?}, which are of another");
    }

    pub(super) fn ends_a_commit(&self, position: Position) -> bool {
        self.commit_ends.contains(&position)
    }

    /// Updates the history after a commit to a replica table, which may have appended entries.
    pub(super) fn follow_copy(&mut self, sim: &Sim, has_entries: bool) {
        let Some(model) = self.copy.as_mut().and_then(|copy| copy.follow(sim, &self.schema)) else {
            return;
        };
        match self.log.last_mut().filter(|_| has_entries) {
            Some(last) => last.copy_of = Some(model),
            None => Copy::expect_same(self.model_at(self.head()), &model),
        }
    }

    pub(super) fn published(&mut self, checkpoint: &Checkpoint) {
        let (shard, position) = (checkpoint.shard, checkpoint.end.position);
        let before = self.checkpoints.insert(shard, position);
        assert!(before <= Some(position), "shard {shard}'s checkpoint goes back");
        reach_if(position < self.head(), Rare::CheckpointBehindTheLog);
        let alters = |logged: &Logged| matches!(logged.effect, Effect::Alter(_));
        reach_if(
            self.log[position.0 as usize..].iter().any(alters),
            Rare::TableAlteredDuringItsFlush,
        );
        self.agree(position, Some(shard), checkpoint.digest(), None);
        self.note_flushed();
    }

    pub(super) fn resharded(&mut self, step: &Reshard) {
        assert_eq!(self.sharding, step.was);
        reach_if(step.next.serving != step.was.serving, Rare::Resharded);
        self.sharding = step.next;
        step.checkpoints.iter().for_each(|checkpoint| self.published(checkpoint));
        self.note_flushed();
    }

    fn note_flushed(&mut self) {
        let of = |shard| self.checkpoints.get(&shard).copied().unwrap_or_default();
        self.flushed =
            self.flushed.max(self.sharding.serving.ids().map(of).min().unwrap_or_default());
    }

    /// The position that every shard's checkpoint has reached.
    pub fn flushed(&self) -> Position {
        self.flushed
    }

    pub fn promised(&self) -> Position {
        self.promised
    }

    pub fn promise(&mut self, position: Position) {
        self.promised = self.promised.max(position);
    }

    fn truncates(&self) -> impl Iterator<Item = Position> {
        let placed = (1..).map(Position).zip(&self.log);
        placed.filter(|(_, logged)| matches!(logged.effect, Effect::Truncate)).map(|(at, _)| at)
    }

    /// Records that a TRUNCATE was sent. Returns the end of the log, which it must come after.
    pub fn truncate_sent(&mut self) -> Position {
        self.truncates_sent += 1;
        self.head()
    }

    pub fn truncate_acknowledged(&mut self, after: Position) {
        reach(Rare::Truncated);
        let first = self.truncates().find(|at| *at > after);
        self.promise(first.expect("an acknowledged TRUNCATE is not in the log"));
    }

    pub fn deletes_sent(&mut self, revision: u64, rows: Vec<(RowId, Row)>) {
        self.doomed.extend(rows.into_iter().map(|(id, row)| ((revision, id), row)));
    }

    /// The effect of the next entry, which has tombstones with these ids.
    pub(super) fn deleting(&mut self, ids: Vec<RowId>) -> Effect {
        reach(Rare::RowWithoutAKeyDeleted);
        let position = self.head().next();
        let row = |id| {
            assert!(self.deleted.insert(id, position).is_none(), "{id:?} is deleted twice");
            self.doomed
                .get(&(self.schema.revision, id))
                .unwrap_or_else(|| {
                    panic!("{id:?} is deleted at {position}, and nobody has asked for that")
                })
                .clone()
        };
        Effect::Deleted(ids.into_iter().map(row).collect())
    }

    pub fn deletes_acknowledged(&mut self, ids: &[RowId]) {
        for id in ids {
            self.promise(*self.deleted.get(id).expect("an acknowledged DELETE is not in the log"));
        }
    }

    pub fn alteration_acknowledged(&mut self, sent: TableDefinition) {
        let sent = format!("{:?}", TableDefinition { revision: sent.revision + 1, ..sent });
        let is_it = |logged: &Logged| matches!(&logged.effect, Effect::Alter(to) if format!("{to:?}") == sent);
        let before =
            self.log.iter().position(is_it).expect("an acknowledged ALTER is not in the log");
        self.promise(Position(before as u64 + 1));
    }

    pub fn agree(
        &mut self,
        at: Position,
        shard: Option<ShardId>,
        digest: Digest,
        process: Option<u32>,
    ) {
        let (first, witness) = *self.digests.entry((at, shard)).or_insert((digest, process));
        assert!(first == digest, "shard {shard:?} has the digests {first} and {digest} at {at}");
        let is_other = witness.zip(process).is_some_and(|(first, now)| first != now);
        reach_if(is_other, Rare::DigestsOfTwoProcessesCompared);
    }

    /// The end of the last commit at or before a moment, and not after `head`.
    pub fn position_at(&self, moment: Moment, head: Position) -> Position {
        let is_reached = |end: &Position| {
            *end <= head
                && match moment {
                    Moment::Time(time) => {
                        end.0 == 0 || self.log[end.0 as usize - 1].committed_at <= time
                    }
                    Moment::Position(position) => *end <= position,
                }
        };
        self.commit_ends.iter().copied().filter(is_reached).max().unwrap_or_default()
    }

    /// The columns that have had their names and their types from the start.
    pub fn stable_columns(&self) -> Vec<Column> {
        let mut stable = self.first_schema.columns.clone();
        for logged in &self.log {
            if let Effect::Alter(next) = &logged.effect {
                stable.retain(|own| {
                    next.columns
                        .iter()
                        .any(|it| (it.id, &it.name, &it.ty) == (own.id, &own.name, &own.ty))
                });
            }
        }
        stable
    }

    pub fn model_at(&mut self, position: Position) -> &Model {
        if self.model.0 > position {
            self.model = (Position(0), Model::new(self.first_schema.clone()));
        }
        let (at, model) = &mut self.model;
        for logged in &self.log[at.0 as usize..position.0 as usize] {
            match &logged.effect {
                Effect::Events { events, now } => {
                    events.iter().for_each(|event| model.apply(event, *now, logged.committed_at))
                }
                Effect::Truncate => model.truncate(),
                Effect::Expire { before } => model.expire(*before),
                Effect::Retain { from } => model.retain(*from),
                Effect::Alter(schema) => model.alter(schema.clone()),
                Effect::Deleted(rows) => rows.iter().for_each(|row| model.remove(row)),
                Effect::Copied | Effect::Rewritten => {}
            }
            logged.copy_of.iter().for_each(|source| model.copy(source));
        }
        *at = position;
        model
    }

    /// The rows that have the keys of these events.
    pub(super) fn rows_of_keys(&mut self, position: Position, events: &[Event]) -> Vec<Row> {
        let model = self.model_at(position);
        let has_key = |row: &Row, event: &Event| {
            model.schema.key_columns().iter().all(|&c| event.fields[c].as_ref() == Some(&row[c]))
        };
        model
            .rows()
            .into_iter()
            .filter(|row| events.iter().any(|event| has_key(row, event)))
            .collect()
    }

    /// The number of rows that `system.rejects` must list once the whole log is flushed.
    pub fn expected_rejects(&mut self) -> u64 {
        self.rejects + self.model_at(self.head()).rejected
    }

    /// Checks the snapshot that a read returned. `promised` is the newest position that had been
    /// acknowledged when the read began, `probes` has the keys that it looked up, and `processes`
    /// has the process that served each shard.
    pub fn judge(
        &mut self,
        snapshot: &TableSnapshot,
        promised: Position,
        probes: &[Event],
        processes: &[u32],
    ) {
        let (schema, position) = (snapshot.schema.clone(), snapshot.position);
        assert!(position >= promised, "a read is at {position}, after {promised} was acknowledged");
        assert!(self.commit_ends.contains(&position), "a read is at {position}, within a commit");
        self.promise(position);

        let model = self.model_at(position);
        assert_eq!(schema, model.schema, "the read at {position} has the wrong schema");
        let (rows, dropped) = (model.rows(), model.dropped);
        expect_rows(&format!("the read at {position}"), &rows_of(&schema, snapshot.parts()), &rows);
        let rows = self.rows_of_keys(position, probes);
        expect_rows("a look-up", &rows_of(&schema, snapshot.found.iter()), &rows);

        let snapshots = || snapshot.shards.iter().map(|shard| &shard.snapshot);
        let counted: u64 = snapshots().map(|snapshot| snapshot.state.dropped_events).sum();
        assert_eq!(counted, dropped, "the count of dropped events is wrong");
        let mut whole = Digest::default();
        for (shard, &process) in snapshot.shards.iter().zip(processes) {
            let (id, rows) = (shard.checkpoint.shard, &shard.snapshot);
            assert_eq!(rows.state.position, position, "shard {id} is at another position");
            let digest =
                at_once(Digest::of_parts(&schema, rows.parts.to_vec())).expect("they were loaded");
            self.agree(position, Some(id), digest, Some(process));
            whole = whole + digest;
        }
        self.agree(position, None, whole, None);
    }
}
