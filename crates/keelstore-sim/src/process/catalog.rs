//! The catalog, as one process sees it. Each transaction is reported to the oracle as it commits.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use keelstore_catalog::{
    AppendOutcome, Catalog, CatalogChange, CatalogHeads, CatalogTransaction, CheckpointCommit,
    Commit, CommitMark, CommitResult, CounterStep, Definitions, Entry, ExpiryLimits, FileName,
    FormatVersion, HistoryChange, HistoryFilter, HistoryPage, LogEntry, MirrorProgress, NodeRecord,
    ReferencedFiles, RejectRecord, ReplicationCursor, SourceCursor, SourcesAtHead, TableState,
    TransactionOutcome,
};
use keelstore_core::{ColumnId, Error, ErrorKind, Position, Result, SourceId, TableId};

use super::Process;
use crate::run::{reach, reach_if};
use crate::world::at_once;
use crate::{Call, Rare, Sim};

impl Process {
    async fn read<T: Send + 'static>(
        &self,
        about: &'static str,
        read: impl FnOnce(&dyn Catalog) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call(Call::ReadCatalog, ErrorKind::Unavailable, about, |sim| read(&sim.catalog)).await
    }

    async fn write<T: Send + 'static>(
        &self,
        call: Call,
        about: impl Debug + Send + 'static,
        write: impl FnOnce(&Sim) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let write = |sim: &Sim| match sim.meets_full_disk() {
            true => Err(Error::unavailable("the catalog's disk is full")),
            false => write(sim),
        };
        self.call(call, ErrorKind::OutcomeUnknown, about, write).await
    }
}

fn count_commit(result: &Result<CommitResult>, appended: bool) {
    let outcomes = match result {
        Ok(committed) => &committed.outcomes,
        Err(error) => {
            return reach_if(error.kind == ErrorKind::Conflict, Rare::CommitOvertakenByItsWriter);
        }
    };
    reach_if(outcomes.len() > 1, Rare::CommitShared);
    for outcome in outcomes {
        match outcome {
            AppendOutcome::Applied(receipt) => {
                reach_if(receipt.rows > 0 && !appended, Rare::CommitRepeated)
            }
            AppendOutcome::Repeated(_) => reach(Rare::KeyRepeated),
            AppendOutcome::Outdated => reach(Rare::WriteOutdated),
            AppendOutcome::Fenced => reach(Rare::SourceFenced),
            AppendOutcome::StaleEpoch => reach(Rare::StalledWriteRefused),
            AppendOutcome::Unproven => reach(Rare::CommitUnproven),
            AppendOutcome::KeyReused => {}
        }
    }
}

#[async_trait]
impl Catalog for Process {
    fn identity(&self) -> u64 {
        self.sim.catalog.identity()
    }

    fn name(&self) -> &str {
        self.sim.catalog.name()
    }

    fn write_version(&self) -> FormatVersion {
        self.sim.catalog.write_version()
    }

    async fn upgrade(&self, to: FormatVersion) -> Result<()> {
        let upgrade = move |sim: &Sim| {
            reach_if(sim.catalog.write_version() < to, Rare::FormatUpgraded);
            // Crash the old processes. This models PostgreSQL, where an old node that was presumed
            // dead can no longer commit anything.
            let processes: Vec<_> = sim.processes.lock().iter().filter_map(Weak::upgrade).collect();
            processes.iter().filter(|process| process.newest_format < to).for_each(|it| it.crash());
            at_once(sim.catalog.upgrade(to))
        };
        self.write(Call::CatalogChange, "upgrade", upgrade).await
    }

    async fn definitions(&self, known: Option<u64>) -> Result<Option<Definitions>> {
        self.read("definitions", move |catalog| at_once(catalog.definitions(known))).await
    }

    async fn change(&self, change: CatalogChange) -> Result<()> {
        let change = move |sim: &Sim| {
            at_once(sim.catalog.change(change.clone()))?;
            sim.oracle.lock().definitions_changed(sim, &change);
            Ok(())
        };
        self.write(Call::CatalogChange, "definitions", change).await
    }

    async fn commit(&self, commit: Arc<Commit>) -> Result<CommitResult> {
        let about = (commit.table, commit.sequence);
        let commit = move |sim: &Sim| {
            let entries = commit.appends.iter().flat_map(|append| &append.entries);
            entries.for_each(|entry| sim.check_version(&entry.inline));
            let result = at_once(sim.catalog.commit(commit.clone()));
            count_commit(&result, sim.oracle.lock().committed(sim, &commit));
            result
        };
        self.write(Call::Commit, about, commit).await
    }

    async fn transact(&self, transaction: Arc<CatalogTransaction>) -> Result<TransactionOutcome> {
        let about = transaction.commits.first().map(|commit| (commit.table, commit.sequence));
        let transact = move |sim: &Sim| {
            let result = at_once(sim.catalog.transact(transaction.clone()));
            let mut oracle = sim.oracle.lock();
            oracle.committed_together(sim, &transaction.commits);
            if let Ok(TransactionOutcome::Committed(_)) = result {
                transaction
                    .changes
                    .iter()
                    .for_each(|change| oracle.definitions_changed(sim, change));
            }
            result
        };
        self.write(about.map_or(Call::CatalogChange, |_| Call::Commit), about, transact).await
    }

    async fn heads_of(&self, tables: &[TableId]) -> Result<Vec<Position>> {
        let tables = tables.to_vec();
        self.read("heads", move |catalog| at_once(catalog.heads_of(&tables))).await
    }

    async fn last_commits(&self, table: TableId) -> Result<Vec<(CommitMark, Position)>> {
        self.read("commits", move |catalog| at_once(catalog.last_commits(table))).await
    }

    async fn scrub_passwords(&self, is_forced: bool) -> Result<()> {
        self.write(Call::CatalogChange, "scrub", move |sim| {
            at_once(sim.catalog.scrub_passwords(is_forced))
        })
        .await
    }

    async fn head(&self, table: TableId) -> Result<Position> {
        self.read("head", move |catalog| at_once(catalog.head(table))).await
    }

    async fn heads(&self) -> Result<CatalogHeads> {
        self.read("heads", |catalog| at_once(catalog.heads())).await
    }

    async fn read_log(&self, table: TableId, after: Position) -> Result<Vec<LogEntry>> {
        // Cut the page at a random length: a page may end anywhere, even within a commit.
        let len = 1 << self.sim.random.lock().u8(..8);
        let mut page = self.read("log", move |c| at_once(c.read_log(table, after))).await?;
        page.truncate(len);
        Ok(page)
    }

    async fn idempotent_outcome(
        &self,
        table: TableId,
        key: String,
        request: Option<u128>,
    ) -> Result<Option<AppendOutcome>> {
        self.read("key", move |catalog| at_once(catalog.idempotent_outcome(table, key, request)))
            .await
    }

    async fn source_cursor(&self, source: SourceId) -> Result<SourceCursor> {
        self.read("cursor", move |catalog| at_once(catalog.source_cursor(source))).await
    }

    async fn source_files(&self, source: SourceId) -> Result<BTreeSet<String>> {
        self.read("files", move |catalog| at_once(catalog.source_files(source))).await
    }

    async fn exported_sources(&self, tables: &[TableId]) -> Result<Vec<SourcesAtHead>> {
        let tables = tables.to_vec();
        self.read("sources", move |catalog| at_once(catalog.exported_sources(&tables))).await
    }

    async fn exported_files(
        &self,
        table: TableId,
        list: &str,
        from: u64,
        to: u64,
    ) -> Result<BTreeSet<String>> {
        let list = list.to_owned();
        self.read("files", move |catalog| at_once(catalog.exported_files(table, &list, from, to)))
            .await
    }

    async fn replication_cursor(&self, id: SourceId) -> Result<(ReplicationCursor, u64)> {
        self.read("replication cursor", move |catalog| at_once(catalog.replication_cursor(id)))
            .await
    }

    async fn mirror_progress(&self, id: SourceId) -> Result<MirrorProgress> {
        self.read("mirror progress", move |catalog| at_once(catalog.mirror_progress(id))).await
    }

    async fn staged(&self, id: SourceId) -> Result<BTreeMap<u32, Entry>> {
        self.read("splits", move |catalog| at_once(catalog.staged(id))).await
    }

    async fn step_counter(
        &self,
        table: TableId,
        column: ColumnId,
        step: CounterStep,
    ) -> Result<i64> {
        let change = move |sim: &Sim| at_once(sim.catalog.step_counter(table, column, step));
        self.write(Call::CatalogChange, ("counter", table), change).await
    }

    async fn table_state(&self, table: TableId) -> Result<TableState> {
        self.read("checkpoints", move |catalog| at_once(catalog.table_state(table))).await
    }

    async fn publish(&self, table: TableId, publish: Arc<CheckpointCommit>) -> Result<Position> {
        let about = (table, publish.checkpoint.shard, publish.checkpoint.end.position);
        let publish = move |sim: &Sim| {
            let result = at_once(sim.catalog.publish(table, publish.clone()));
            match &result {
                Ok(_) => sim.oracle.lock().published(sim, table, &publish.checkpoint),
                Err(error) if error.message.contains("took so long") => {
                    reach(Rare::StalledCheckpointRefused)
                }
                Err(error) => {
                    reach_if(error.kind == ErrorKind::Conflict, Rare::CheckpointLostItsRace)
                }
            }
            result
        };
        self.write(Call::CheckpointCommit, about, publish).await
    }

    async fn trim_log(&self, table: TableId, through: Position) -> Result<Vec<FileName>> {
        let trim = move |sim: &Sim| {
            let files = at_once(sim.catalog.trim_log(table, through))?;
            sim.oracle.lock().check_named_files(sim, table);
            Ok(files)
        };
        self.write(Call::CatalogChange, ("trim", table, through), trim).await
    }

    async fn history(&self, table: TableId, filter: HistoryFilter) -> Result<HistoryPage> {
        self.read("history", move |catalog| at_once(catalog.history(table, filter))).await
    }

    async fn change_history(&self, change: Arc<HistoryChange>) -> Result<()> {
        let about =
            ("history", change.table, change.last, change.remove_before, change.trim_through);
        let change = move |sim: &Sim| {
            at_once(sim.catalog.change_history(change.clone()))?;
            sim.oracle.lock().check_named_files(sim, change.table);
            Ok(())
        };
        self.write(Call::CatalogChange, about, change).await
    }

    async fn raise_epoch(&self, table: TableId, epoch: u64) -> Result<ReferencedFiles> {
        let raise = move |sim: &Sim| at_once(sim.catalog.raise_epoch(table, epoch));
        self.write(Call::CatalogChange, ("epoch", table, epoch), raise).await
    }

    async fn expire(&self, expire: ExpiryLimits) -> Result<()> {
        self.write(Call::CatalogChange, "forget", move |sim| at_once(sim.catalog.expire(expire)))
            .await
    }

    async fn scrub(&self, rejects_of: Option<TableId>) -> Result<()> {
        self.write(Call::CatalogChange, "scrub", move |sim| at_once(sim.catalog.scrub(rejects_of)))
            .await
    }

    async fn rejects(&self, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>> {
        self.read("rejects", move |catalog| at_once(catalog.rejects(after))).await
    }

    async fn heartbeat(&self, node: Arc<NodeRecord>) -> Result<Vec<NodeRecord>> {
        self.write(Call::Heartbeat, node.heartbeat, move |sim| at_once(sim.catalog.heartbeat(node)))
            .await
    }
}
