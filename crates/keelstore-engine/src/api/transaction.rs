//! A transaction: writes and changes of definitions that are held, and then commit together.
//!
//! - Its statements see what it holds: the names through [`Transaction::names`], and the rows
//!   through a [`ReadView`].
//! - It takes no lock. What it has relied on is checked when it commits, and a conflict fails it.
//!
//! `tables`, `sources`, `mirrors` and `users` have the statements that change definitions.

mod mirrors;
mod restore;
mod rewrite;
mod sources;
mod tables;
mod users;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{CatalogChange, Definitions, FormatVersion, WriterCursor};
use keelstore_core::{Error, ErrorKind, Events, Result, RowId, TableId};

use super::drafts::DraftClaim;
use super::{Engine, EngineState, Names};
use crate::apply::LocalRows;
use crate::commit::{Turn, commit_together};
use crate::read::{FirstReads, PinnedTables, ReadView, TableHandle};
use crate::table::{Table, check_mirrored};
use crate::wal::{Write, WriteMark};

/// Under REPEATABLE READ, a snapshot is kept of at most this many tables that the first statement
/// does not name. They are the ones that were written to last.
const SPARE_SNAPSHOTS_MAX: usize = 64;

pub struct Transaction {
    engine: Arc<EngineState>,
    writes: BTreeMap<TableId, (Arc<TableHandle>, Write)>,
    changes: Vec<CatalogChange>,
    drafts: Vec<DraftClaim>,
    /// The definitions with `changes` applied. Their revision is that of the committed ones.
    edited: Option<(Arc<Definitions>, Arc<Names>)>,
    /// The state that all statements read, under REPEATABLE READ.
    snapshot: Option<Arc<tokio::sync::Mutex<PinnedTables>>>,
    turn: Option<Turn>,
    first_reads: FirstReads,
    /// The tables that it has altered, truncated, renamed or dropped, each as it was before that.
    redefined: Vec<Arc<Table>>,
}

/// A state that a transaction can go back to.
#[derive(Clone)]
pub struct Savepoint {
    writes: BTreeMap<TableId, WriteMark>,
    changes: usize,
    drafts: usize,
    redefined: usize,
}

impl Engine {
    pub fn transaction(&self) -> Transaction {
        Transaction::new(self.inner.clone())
    }

    /// Takes the cut of a view, unless it has one. `named` are the tables that its statement reads.
    /// Call it before the first [`ReadView::table`].
    pub async fn pin(&self, view: &ReadView, named: &[Arc<Table>]) -> Result<()> {
        self.inner.pin(view, named).await
    }

    /// Where every table's log ends, at one moment.
    pub async fn log_ends(&self) -> Result<BTreeMap<TableId, keelstore_core::Position>> {
        Ok(self
            .world()
            .catalog
            .heads()
            .await?
            .tables
            .into_iter()
            .map(|(id, table)| (id, table.head))
            .collect())
    }

    /// Runs `work` in a transaction of its own, and commits it.
    pub async fn transact(
        &self,
        work: impl AsyncFnOnce(&mut Transaction) -> Result<()>,
    ) -> Result<()> {
        let mut transaction = self.transaction();
        work(&mut transaction).await?;
        transaction.commit().await
    }
}

impl EngineState {
    async fn pin(&self, view: &ReadView, named: &[Arc<Table>]) -> Result<()> {
        check_mirrored(named)?;
        let needed = Vec::from_iter(
            named.iter().filter(|table| table.past.is_none()).map(|table| table.handle.clone()),
        );
        if !view.is_repeatable {
            return view.cut_of(&needed).await;
        }
        let mut snapshot = view.committed.lock().await;
        if snapshot.is_taken() {
            return Ok(());
        }
        let all = self.tables();
        let mut spare = all.clone();
        spare.retain(|table| table.is_readable() && needed.iter().all(|it| it.id != table.id));
        spare.sort_by_cached_key(|table| std::cmp::Reverse(table.applier.written_at()));
        spare.truncate(SPARE_SNAPSHOTS_MAX);
        snapshot.take_for_transaction(&needed, &spare, &all).await
    }
}

impl Transaction {
    fn new(engine: Arc<EngineState>) -> Self {
        let (writes, changes, drafts, first_reads, redefined) = Default::default();
        Self {
            engine,
            writes,
            changes,
            drafts,
            edited: None,
            snapshot: None,
            turn: None,
            first_reads,
            redefined,
        }
    }

    /// Whether a commit would do nothing.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.writes.values().all(|(_, write)| write.is_empty())
    }

    pub fn changes_definitions(&self) -> bool {
        !self.changes.is_empty() || self.writes.values().any(|(_, write)| write.is_altering())
    }

    /// Whether the transaction holds any write to this table, or any change of its name.
    pub fn has_changed(&self, table: TableId) -> bool {
        self.writes.get(&table).is_some_and(|(_, write)| !write.is_empty())
            || self.has_renamed(table)
    }

    fn has_renamed(&self, table: TableId) -> bool {
        self.changes.iter().any(|change| {
            matches!(change, CatalogChange::RenameTables(all) if all.iter().any(|it| it.0 == table))
        })
    }

    /// The definitions and the names, as this transaction sees them.
    fn view(&mut self) -> Result<(Arc<Definitions>, Arc<Names>)> {
        let running = self.engine.running.lock();
        if !self.changes_definitions() || running.is_stopped {
            return Ok((running.definitions.clone(), running.names.clone()));
        } else if let Some(edited) = &self.edited
            && edited.0.revision == running.definitions.revision
        {
            return Ok(edited.clone());
        }
        let mut all = (*running.definitions).clone();
        for change in &self.changes {
            all.apply(change).map_err(|error| {
                Error::conflict(format!("another client's change came first: {error}; try again"))
            })?;
        }
        for (id, (_, write)) in self.writes.iter().filter(|(_, it)| it.1.is_altering()) {
            all.tables.update(*id, |table| table.schema = write.schema().clone());
        }
        let names = Arc::new(running.names_in((&running.definitions, &running.names), &all));
        Ok(self.edited.insert((Arc::new(all), names)).clone())
    }

    /// Adds a new draft to what this transaction sees, so that its changes need not all be applied again.
    fn see_draft(&mut self, name: &str) {
        let committed = self.engine.running.lock().definitions.clone();
        if let Some((all, _)) = &mut self.edited
            && all.revision + 1 == committed.revision
            && let Some(draft) = committed.tables.named(name)
        {
            let all = Arc::make_mut(all);
            all.tables.insert(draft.clone());
            all.revision += 1;
        }
    }

    pub fn names(&mut self) -> Result<Arc<Names>> {
        Ok(self.view()?.1)
    }

    pub fn table(&mut self, name: &str) -> Result<Arc<Table>> {
        self.names()?.table(name)
    }

    /// Holds a change, if the definitions allow it.
    fn change(&mut self, change: CatalogChange) -> Result<()> {
        let (before, names) = self.view()?;
        let mut all = (*before).clone();
        all.apply(&change)?;
        self.changes.push(change);
        let running = self.engine.running.lock();
        self.edited = (running.revision == Some(all.revision)).then(|| {
            let names = Arc::new(running.names_in((&before, &names), &all));
            (Arc::new(all), names)
        });
        Ok(())
    }

    /// Chooses between READ COMMITTED and REPEATABLE READ, before the first statement.
    pub fn set_repeatable(&mut self, is_repeatable: bool) {
        self.snapshot = is_repeatable.then(Arc::default);
    }

    pub fn is_repeatable(&self) -> bool {
        self.snapshot.is_some()
    }

    /// What the next statement sees.
    pub fn read_view(&self) -> ReadView {
        let writes = self.writes.iter().filter(|(_, (_, write))| !write.is_empty());
        ReadView {
            committed: self.snapshot.clone().unwrap_or_default(),
            own: writes.map(|(id, (_, write))| (*id, write.own_writes())).collect(),
            is_repeatable: self.is_repeatable(),
            first_reads: self.first_reads.clone(),
        }
    }

    /// Records a read that was made without a [view](Self::read_view).
    pub fn note_local_read(&self, table: &Table, rows: &LocalRows) {
        self.first_reads.lock().entry(table.id()).or_insert(rows.point);
    }

    /// Returns the transaction's write to a table, and starts one if there is none.
    fn write_to(&mut self, table: &Table) -> Result<&mut Write> {
        if self.writes.get(&table.id()).is_none_or(|(_, write)| write.is_empty()) {
            // A rename is checked by itself, and commits after the write.
            let name = (!self.has_renamed(table.id())).then(|| table.name.clone());
            let write = Write::new(table.handle.wal(), table.schema.clone(), name);
            self.writes.insert(table.id(), (table.handle.clone(), write));
        }
        match self.writes.get_mut(&table.id()) {
            Some((_, write)) if *write.schema() == table.schema => Ok(write),
            _ => Err(Error::conflict(format!(
                "table {:?} was altered after this transaction wrote to it; try again",
                table.name
            ))),
        }
    }

    /// Must be called before a statement pushes its first events to a table.
    pub async fn open(&mut self, table: &Arc<Table>) -> Result<()> {
        table.check_writable()?;
        if self.writes.get(&table.id()).is_none_or(|(_, write)| write.is_empty()) {
            table.wait_for_admission().await?;
        }
        self.write_to(table).map(drop)
    }

    /// Adds events. If they were computed from their keys' rows, `read_in` is the view in which
    /// those were read. `is_held` says that other statements may follow before the commit.
    pub async fn push(
        &mut self,
        table: &Arc<Table>,
        batches: Vec<Events>,
        read_in: Option<&ReadView>,
        is_held: bool,
    ) -> Result<()> {
        if batches.iter().all(Events::is_empty) {
            return Ok(());
        }
        // Under REPEATABLE READ, any write may rest on an earlier query of its key.
        let repeatable = self.snapshot.clone().map(|committed| ReadView {
            committed,
            is_repeatable: true,
            ..ReadView::default()
        });
        if let Some(view) = &repeatable {
            self.engine.pin(view, std::slice::from_ref(table)).await?;
        }
        let (_, write) = self.writes.get_mut(&table.id()).expect("it was opened");
        if let Some(view) = read_in.or(repeatable.as_ref()).filter(|_| table.schema.is_keyed()) {
            let point = view.read_point(&table.handle).await?;
            batches.iter().for_each(|events| write.note_read(point, events));
        }
        if !is_held {
            return write.push(batches).await;
        }
        for events in batches {
            write.buffer(events).await?;
        }
        Ok(())
    }

    /// Makes the commit fail if the keys of these events change after `view` has read them.
    pub async fn note_read(
        &mut self,
        table: &Table,
        batches: &[Events],
        view: &ReadView,
    ) -> Result<()> {
        let point = view.read_point(&table.handle).await?;
        let (_, write) = self.writes.get_mut(&table.id()).expect("it was opened");
        batches.iter().for_each(|events| write.note_read(point, events));
        Ok(())
    }

    /// [`Self::note_read`] for rows that policies judge in `view`. Once another write has changed one of them, this
    /// transaction's reads of it fail with a conflict too.
    pub async fn guard(&mut self, table: &Table, events: &Events, view: &ReadView) -> Result<()> {
        let point = view.read_point(&table.handle).await?;
        let (_, write) = self.writes.get_mut(&table.id()).expect("it was opened");
        write.note_read(point, events);
        write.guard(point, events.keys(&table.schema).hashes());
        Ok(())
    }

    /// Whether its own reads can fail with a conflict.
    pub fn is_guarded(&self) -> bool {
        self.writes.values().any(|(_, write)| write.is_guarded())
    }

    /// Deletes rows of a table without a key. `view` is the one in which they were read. `is_held` says that
    /// other statements may follow before the commit.
    pub async fn delete_rows(
        &mut self,
        table: &Table,
        ids: Vec<RowId>,
        view: &ReadView,
        is_held: bool,
    ) -> Result<()> {
        self.engine
            .node
            .write_version()
            .require(FormatVersion::V2, "changing rows of a table without a key")?;
        let point = view.read_point(&table.handle).await?;
        let (_, write) = self.writes.get_mut(&table.id()).expect("it was opened");
        if is_held {
            let stored = ids.iter().filter(|id| !id.is_after(point.position));
            write.guard(point, stored.map(|id| id.hash()).collect());
        }
        write.delete_rows(point, ids).await
    }

    /// The definitions of all sources and replications, as this transaction sees them.
    pub fn definitions(&mut self) -> Result<Arc<Definitions>> {
        Ok(self.view()?.0)
    }

    /// Drops the writes that have nothing in them, because an open write blocks VACUUM.
    pub fn end_statement(&mut self) {
        self.writes.retain(|_, (_, write)| !write.is_empty());
    }

    /// Moves the held events from memory to the store, so that no savepoint keeps them in memory.
    pub async fn spill(&mut self) -> Result<()> {
        for (_, write) in self.writes.values_mut() {
            write.encode_the_rest(false).await?;
        }
        Ok(())
    }

    pub fn savepoint(&self) -> Savepoint {
        let writes = self.writes.iter().filter(|(_, (_, write))| !write.is_empty());
        Savepoint {
            writes: writes.map(|(id, (_, write))| (*id, write.mark())).collect(),
            changes: self.changes.len(),
            drafts: self.drafts.len(),
            redefined: self.redefined.len(),
        }
    }

    /// Undoes everything since the savepoint. Later savepoints must not be used afterwards.
    pub fn roll_back_to(&mut self, savepoint: &Savepoint) {
        self.writes.retain(|id, (_, write)| {
            savepoint.writes.get(id).inspect(|mark| write.roll_back(mark)).is_some()
        });
        self.changes.truncate(savepoint.changes);
        self.drafts.truncate(savepoint.drafts);
        self.redefined.truncate(savepoint.redefined);
        self.edited = None;
    }

    /// Keeps other writers from committing to a table until this transaction ends, so that a
    /// statement which keeps losing conflicts can finish. `needed` is how long an attempt took.
    pub async fn take_turn(&mut self, table: &Table, needed: Duration) {
        self.turn = None;
        let span = self.engine.node.settings.turn_span(4 * needed);
        self.turn = Some(Turn::take(&table.handle, true, span).await);
    }

    /// Lets the other writers go on before this transaction ends.
    pub fn end_turn(&mut self) {
        self.turn = None;
    }

    /// Hands over the write to the only table that the transaction has [opened](Self::open), to commit by itself.
    pub fn into_write(mut self) -> Write {
        self.writes.pop_first().expect("a table was opened").1.1
    }

    pub async fn commit(mut self) -> Result<()> {
        self.end_statement();
        let changes_definitions = self.changes_definitions();
        let Self {
            engine,
            mut writes,
            mut changes,
            drafts: _claims,
            turn,
            first_reads,
            redefined,
            ..
        } = self;
        for change in &mut changes {
            if let CatalogChange::DropTable { id, .. } = change {
                writes.remove(id);
            }
            engine.node.encrypt_passwords(change)?;
        }
        // The transaction may have copied a table that it now replaces. A write that came in between
        // would be missing from the copy, and lost.
        for table in redefined {
            if let Some(point) = first_reads.lock().remove(&table.id()) {
                let empty = || {
                    (
                        table.handle.clone(),
                        Write::new(table.handle.wal(), table.schema.clone(), None),
                    )
                };
                writes.entry(table.id()).or_insert_with(empty).1.note_read_of_all(point);
            }
        }
        let mut writes: Vec<_> = writes.into_values().collect();
        let committed = match (writes.len(), changes.is_empty(), &turn) {
            (0, true, _) => Ok(()),
            (1, true, None) => {
                writes.remove(0).1.commit(WriterCursor::None, Vec::new()).await.map(drop)
            }
            _ => {
                commit_together(&engine.node, &engine.transactions, writes, (changes, None), turn)
                    .await
            }
        };
        // The statements were allowed when they ran, so another client's change is the cause.
        let committed = committed.map_err(|error| match error.kind {
            ErrorKind::AlreadyExists | ErrorKind::NotFound => {
                Error { kind: ErrorKind::Outdated, ..error }
            }
            _ => error,
        });
        if changes_definitions { engine.follow(committed).await } else { committed }
    }
}
