//! The oracle records what has happened, and panics when an answer or stored data contradicts it.
//!
//! It takes only the order of the log from the engine, and reads that at the instant when a commit
//! takes effect. It knows what each entry must contain from the client or stream that sent it.

mod copy;
mod feed;
mod history;
mod writes;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use keelstore_catalog::{
    Catalog, CatalogChange, Checkpoint, Commit, FormatVersion, LogAction, LogEntry, draft_owner,
};
use keelstore_core::{Micros, Position, SourceId, TableId};

pub(crate) use history::{History, expect_rows};

use crate::run::{reach, reach_if};
use crate::world::at_once;
use crate::{Rare, Sim};
use copy::Copy;
use feed::{Feed, Unread, row_ids};
use history::Effect;
use writes::{Attempt, Landed};

#[derive(Default)]
pub(crate) struct Oracle {
    /// The history of every table, including dropped tables.
    tables: BTreeMap<TableId, History>,
    /// Every attempt to write. An attempt's index is used as `now()` for its events, which
    /// identifies its entries in the log.
    attempts: Vec<Attempt>,
    /// The attempts that could share a log entry, by process and table, in the order of submission.
    queues: BTreeMap<(u32, TableId), Vec<Micros>>,
    /// The writes that had an idempotency key, by key and request hash, each with its table's name then.
    keys: BTreeMap<(String, u128), Vec<(String, Landed)>>,
    /// For each transaction that wrote to several tables, where it ends in each.
    joint_commits: Vec<Vec<(TableId, Position)>>,
    /// The contents that were written under each file name, including files deleted since.
    pub files: BTreeMap<String, Bytes>,
    pub clock_has_jumped: bool,
}

fn log_after(sim: &Sim, table: TableId, position: Position) -> Vec<LogEntry> {
    let mut log = Vec::new();
    loop {
        let after = Position(position.0 + log.len() as u64);
        match at_once(sim.catalog.read_log(table, after)).expect("memory does not fail") {
            page if page.is_empty() => return log,
            page => log.extend(page),
        }
    }
}

impl History {
    /// Such a table's log is not modelled. Its rows are looked up among the states of its source.
    fn is_mirrored(&self) -> bool {
        self.schema.mirrored.is_some()
    }
}

impl Oracle {
    pub fn table(&mut self, id: TableId) -> &mut History {
        self.tables.get_mut(&id).expect("the catalog has had this table")
    }

    pub fn live_tables(&mut self) -> impl Iterator<Item = (TableId, &mut History)> {
        let all = self.tables.iter_mut().map(|(id, history)| (*id, history));
        all.filter(|(_, history)| !history.is_dropped)
    }

    pub fn named_files(&mut self) -> BTreeSet<String> {
        self.live_tables().flat_map(|(_, history)| history.named.clone()).collect()
    }

    pub fn file_put(&mut self, path: &str, whole: &Bytes) {
        let before = self.files.insert(path.to_owned(), whole.clone());
        assert!(before.is_none_or(|before| before == whole), "{path} is given other contents");
    }

    pub fn file_deleted(&mut self, path: &str) {
        let is_named = self.live_tables().any(|(_, history)| history.named.contains(path));
        assert!(!is_named, "{path} is deleted while the catalog names it");
    }

    pub fn check_named_files(&mut self, sim: &Sim, table: TableId) {
        let named = at_once(sim.catalog.raise_epoch(table, 0)).expect("the table exists").files;
        let named: BTreeSet<_> = named.iter().map(ToString::to_string).collect();
        for path in &named {
            let stored = sim.store.lock().get(path).map(Bytes::len);
            assert!(
                stored.is_some() && stored == self.files.get(path).map(Bytes::len),
                "the catalog names {path}, which is missing or torn"
            );
        }
        self.table(table).named = named;
    }

    pub fn definitions_changed(&mut self, sim: &Sim, change: &CatalogChange) {
        if let CatalogChange::Reshard(step) = change {
            self.table(step.table).resharded(step);
            self.check_named_files(sim, step.table);
        }
        reach_if(matches!(change, CatalogChange::RenameTables(_)), Rare::TablesSwapped);
        reach_if(matches!(change, CatalogChange::DropSource { .. }), Rare::SourceDropped);
        if let CatalogChange::RenameTables(renames) = change {
            let created = renames.iter().filter(|(_, from, _)| draft_owner(from).is_some());
            created.for_each(|(.., name)| self.free_name(name));
        }
        let all = sim.definitions();
        for (id, history) in self.live_tables() {
            history.is_dropped = all.tables.get(id).is_none();
            let is_named = matches!(change,
                CatalogChange::DropTable { name, .. } | CatalogChange::TakeOver { name, replaces: Some(_), .. }
                if *name == history.name);
            assert!(
                history.is_dropped == is_named || history.is_mirrored(),
                "the wrong table is dropped"
            );
            if let CatalogChange::RenameTables(renames) = change
                && let Some((.., to)) = renames.iter().find(|(_, from, _)| *from == history.name)
            {
                (history.name, history.was_renamed) = (to.clone(), true);
            }
            if let CatalogChange::TakeOver { replication, name, replaces } = change
                && replication.table == id
            {
                assert!(history.copy.as_ref().is_some_and(|copy| copy.position.is_some()));
                reach(replaces.map_or(Rare::BackupRestored, |_| Rare::TableReplacedByACopy));
                name.clone_into(&mut history.name);
            }
            reach_if(history.is_dropped, Rare::TableDropped);
            history.feeds.retain(|feed| all.sources.iter().any(|source| source.id == feed.source));
        }
        for table in all.tables.iter() {
            if !self.tables.contains_key(&table.id) {
                self.free_name(&table.name);
            }
            let new = || History::new(table.name.clone(), table.schema.clone());
            let history = self.tables.entry(table.id).or_insert_with(new);
            assert!(
                history.schema == table.schema || history.is_mirrored(),
                "the catalog's schema is not the log's"
            );
            assert_eq!(history.name, table.name, "a table has the wrong name");
        }
        for record in all.replications.iter().filter(|record| record.owns_its_table()) {
            let copy = self.table(record.table).copy.get_or_insert_with(|| Copy::new(record));
            if matches!(change, CatalogChange::AlterReplication(altered) if altered.id == record.id)
            {
                copy.expect_good_cause(sim, record);
            }
        }
        let mut ended = None;
        if let CatalogChange::EndReplication { replication, sources, .. } = change {
            ended = self.table(replication.table).copy.take();
            assert_eq!(sources.len(), ended.as_ref().map_or(0, |copy| copy.offsets.len()));
            self.check_named_files(sim, replication.table);
        }
        for source in all.sources {
            let history = self.table(source.table);
            let (head, feeds) = (history.head(), &mut history.feeds);
            match (feeds.iter_mut().find(|feed| feed.source == source.id), change) {
                (None, _) => feeds.push(Feed::new(sim, &source, ended.as_ref())),
                (Some(feed), CatalogChange::AlterSource(altered, reset))
                    if altered.id == source.id =>
                {
                    feed.definition_changed(sim, reset.as_ref(), head)
                }
                _ => {}
            }
            history.note_offsets();
        }
    }

    /// Returns the source that currently has this name, and its table.
    pub fn source_named(&mut self, name: &str) -> Option<(SourceId, TableId)> {
        self.live_tables().find_map(|(id, history)| {
            history.feeds.iter().find(|feed| feed.name == name).map(|feed| (feed.source, id))
        })
    }

    /// Records the entries that a commit appended, and returns whether there were any.
    pub fn committed(&mut self, sim: &Sim, commit: &Commit) -> bool {
        let Commit { table, now, .. } = *commit;
        let clock_has_jumped = self.clock_has_jumped;
        let history = self.table(table);
        if history.is_dropped {
            return false;
        } else if history.is_mirrored() {
            self.check_named_files(sim, table);
            return false;
        }
        let head = history.head();
        let mut unread = Unread::new(sim, &history.schema, &mut history.feeds);
        history.rejects += unread.bad_records;
        let log = log_after(sim, table, head);
        let mut entries = &log[..];
        // A write that is checked just before the upgrade, and commits after it, has not been measured.
        let checks = || commit.appends.iter().map(|append| append.checks);
        let began_in_format_1 = sim.started_in_the_first_format
            && checks().any(|it| it.checked_at.is_some() && it.growth > 0)
            && checks().all(|it| it.headroom.is_none());
        // The last delta of a restore makes its table writable before it puts its rows.
        let was_writable = !self.table(table).schema.read_only;
        let rewrites = commit.appends.iter().map(|append| &append.entries).filter(|entries| {
            let actions: Vec<_> = entries.iter().take(2).map(|entry| &entry.action).collect();
            was_writable && matches!(actions[..], [LogAction::Truncate, LogAction::Alter(_)])
        });
        let rewrites: BTreeSet<_> = rewrites.flatten().map(|entry| entry.id).collect();
        while let Some(placed) = entries.first() {
            reach_if(placed.committed_at > now, Rare::CommitTimeHeldAgainstTheClock);
            let is_a_rewrite = rewrites.contains(&placed.entry.id);
            reach_if(is_a_rewrite, Rare::TableRewritten);
            let schema = self.table(table).schema.clone();
            let is_a_copy = self.table(table).copy.is_some() && schema.read_only;
            let effects = match &placed.entry.action {
                LogAction::Truncate | LogAction::Put(_) if is_a_rewrite => vec![Effect::Rewritten],
                LogAction::Put(payload) if was_writable => {
                    vec![self.table(table).deleting(row_ids(
                        sim,
                        &schema,
                        payload,
                        &placed.entry.inline,
                    ))]
                }
                LogAction::Put(_) | LogAction::SetCutOffs(_) => {
                    assert!(self.table(table).copy.is_some(), "a delta lands after its end");
                    vec![Effect::Copied]
                }
                LogAction::Truncate if is_a_copy => vec![Effect::Copied],
                LogAction::Alter(schema) => vec![Effect::Alter(schema.clone())],
                &LogAction::Retain { from } => {
                    let cut_off = schema.cut_off(now).expect("rows expire with no retention");
                    // A rewrite logs the cut-off again, which a promoted table has from its source.
                    let upstream = sim.upstream.as_ref().filter(|_| is_a_rewrite);
                    let clock_has_jumped = clock_has_jumped
                        || upstream.is_some_and(|it| it.oracle.lock().clock_has_jumped);
                    assert!(from <= cut_off || clock_has_jumped, "rows expire before their time");
                    vec![Effect::Retain { from }]
                }
                LogAction::Truncate => vec![Effect::Truncate],
                &LogAction::Expire { before } => {
                    let is_due = before <= now.before(schema.tombstone_ttl);
                    assert!(is_due || clock_has_jumped, "deletes expire before their time");
                    vec![Effect::Expire { before }]
                }
                LogAction::Events(payload) if (payload.now.0 as usize) < self.attempts.len() => {
                    self.land(sim, table, payload.now, entries)
                }
                LogAction::Events(payload) => {
                    let events = unread.take(sim, &schema, payload, &placed.entry.inline);
                    vec![Effect::Events { events, now: payload.now }]
                }
            };
            for (placed, effect) in entries.split_off(..effects.len()).unwrap().iter().zip(effects)
            {
                self.table(table).append(
                    placed,
                    effect,
                    sim.catalog.write_version() > FormatVersion::V1 && !began_in_format_1,
                );
            }
        }
        unread.expect_all_taken();
        self.table(table).follow_copy(sim, !log.is_empty());
        self.table(table).commit_ended();
        self.check_named_files(sim, table);
        !log.is_empty()
    }

    pub fn committed_together(&mut self, sim: &Sim, commits: &[Commit]) {
        let mut ends = Vec::new();
        for commit in commits {
            if self.committed(sim, commit) {
                ends.push((commit.table, self.table(commit.table).head()));
            }
        }
        if ends.len() > 1 {
            reach(Rare::TablesCommittedTogether);
            self.joint_commits.push(ends);
        }
    }

    /// Checks that a statement which reads at these positions sees each transaction whole or not at all.
    pub fn judge_cut(&self, cut: &[(TableId, Position)]) {
        reach_if(cut.len() > 1, Rare::CutOfSeveralTables);
        for ends in &self.joint_commits {
            let sees = |(table, end): &(TableId, Position)| {
                Some(cut.iter().find(|it| it.0 == *table)?.1 >= *end)
            };
            let seen: BTreeSet<_> = ends.iter().filter_map(sees).collect();
            assert!(
                seen.len() < 2,
                "the cut {cut:?} sees a part of the transaction that ends at {ends:?}"
            );
        }
    }

    pub fn published(&mut self, sim: &Sim, table: TableId, checkpoint: &Checkpoint) {
        if !self.table(table).is_mirrored() {
            self.table(table).published(checkpoint);
        }
        self.check_named_files(sim, table);
    }
}
