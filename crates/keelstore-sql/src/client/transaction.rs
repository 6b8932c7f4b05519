//! A client's transaction: its block, its savepoints and its modes. The engine's transaction holds
//! its writes.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::Rights;
use keelstore_core::{Error, ErrorKind, Events, Micros, Result, SqlState, TableId, WriteTime};
use keelstore_engine::{Engine, Names, ReadView, Savepoint, Table};

use super::settings::SavedSettings;
use super::{Client, PastTables, Script};
use crate::common::action::Action;
use crate::postgres_semantics::functions::Context;

const SAVEPOINTS_MAX: usize = 10_000;
/// A savepoint keeps the events that were in memory when it was made. Past this many savepoints,
/// the events go to the store first.
const SAVEPOINTS_IN_MEMORY: usize = 64;

/// The state of a client's transaction block, which lasts from BEGIN to COMMIT or ROLLBACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    None,
    Open,
    Failed,
}

pub(crate) struct Transaction {
    engine: Arc<Engine>,
    pub work: keelstore_engine::Transaction,
    pub block: Block,
    /// Set if the transaction was declared READ ONLY or READ WRITE. Otherwise the session's default
    /// applies.
    pub is_read_only: Option<bool>,
    /// Whether writes may be held across statements. If not, each statement commits its own.
    may_hold: bool,
    pub is_last: bool,
    /// Of the actions so far, the one that needs the highest role. It is `None` until the first
    /// statement that reads or writes.
    highest: Option<Action>,
    /// The rights with which its statements have written.
    writers: Vec<Arc<Rights>>,
    /// The table that the last statement has written to.
    written: Option<Arc<Table>>,
    /// `None` once running the statements again could contradict what the client has seen.
    pub script: Option<Script>,
    /// The value of `DEFAULT now()`.
    pub now: WriteTime,
    /// The temporary tables that were created with ON COMMIT DROP.
    pub dropped_on_commit: Vec<TableId>,
    /// The tables of the past that the current statement reads.
    pub past: Arc<PastTables>,
    savepoints: Vec<(String, Savepoint, SavedSettings)>,
    /// The names that the first statement of a read-only REPEATABLE READ transaction saw.
    first_names: Option<Arc<Names>>,
}

impl Transaction {
    pub fn new(engine: Arc<Engine>, may_hold: bool) -> Self {
        Self {
            work: engine.transaction(),
            engine,
            block: Block::None,
            is_read_only: None,
            may_hold,
            is_last: false,
            highest: None,
            writers: Vec::new(),
            written: None,
            script: Some(Script::default()),
            now: WriteTime::default(),
            dropped_on_commit: Vec::new(),
            past: Arc::default(),
            savepoints: Vec::new(),
            first_names: None,
        }
    }

    /// Whether the current statement's writes are held until a later commit.
    pub fn holds(&self) -> bool {
        self.may_hold && (self.block != Block::None || !self.is_last)
    }

    /// Whether the statement that is about to run is the whole transaction, and so can run again
    /// after a conflict.
    pub fn is_one_statement(&self) -> bool {
        !self.holds() && self.work.is_empty() && !self.work.is_repeatable()
    }

    /// Whether a statement that has lost a conflict can run again, after all those before it. Only a guarded write
    /// meets one before the commit. No savepoint would outlast the first run's writes.
    pub fn may_catch_up(&self) -> bool {
        self.script.is_some() && self.savepoints.is_empty() && self.work.is_guarded()
    }

    pub fn admit(&self, client: &Client, action: Action) -> Result<()> {
        use Action::{Commit, Rollback, RollbackTo};
        if self.block == Block::Failed && !matches!(action, Commit | Rollback | RollbackTo) {
            return Err(SqlState::InFailedTransaction
                .error("the transaction has failed, and takes only ROLLBACK"));
        } else if action.writes() && self.only_reads(client) {
            let cause = format!("a read-only transaction takes no {}", action.name());
            return Err(
                Error::new(ErrorKind::Forbidden, cause).with_state(SqlState::ReadOnlyTransaction)
            );
        }
        Ok(())
    }

    pub fn only_reads(&self, client: &Client) -> bool {
        self.is_read_only.unwrap_or_else(|| client.settings.lock().is_read_only())
    }

    /// Whether the isolation level can no longer change.
    pub fn has_begun(&self) -> bool {
        self.highest.is_some() || !self.savepoints.is_empty()
    }

    /// Must be called before each statement that reads or writes.
    pub fn start_statement(&mut self, client: &Client, action: Action) {
        self.past = Arc::default();
        if self.highest.is_none() {
            // A statement that stands alone reads at one cut anyway.
            self.work.set_repeatable(self.holds() && client.settings.lock().is_repeatable());
        }
        // After other writes, the commit is left to the sync, which can run them all again.
        self.is_last &= self.work.is_empty();
        let only_writes = matches!(
            action,
            Action::Insert | Action::Update | Action::Delete | Action::Purge | Action::Merge
        );
        let precedes_all_writes = action.is_query()
            && self.work.is_empty()
            && self.script.as_ref().is_some_and(|it| it.statements.is_empty());
        if self.work.is_repeatable() || !only_writes && !precedes_all_writes {
            self.script = None;
        }
        if action.writes() && !self.writers.contains(&client.rights()) {
            self.writers.push(client.rights());
        }
        self.highest = self.highest.filter(|it| it.role() >= action.role()).or(Some(action));
    }

    /// The names and the rows that the next statement sees.
    pub fn sight(&mut self) -> Result<(Arc<Names>, ReadView)> {
        Ok((self.work.names()?, self.work.read_view()))
    }

    /// The names that `pg_catalog` describes, if they are not the statement's own. pg_dump reads the
    /// catalog in many statements, and needs them to agree.
    pub fn fixed_names(&mut self, client: &Client, now: &Arc<Names>) -> Option<Arc<Names>> {
        let is_fixed = self.work.is_repeatable() && self.work.is_empty() && self.only_reads(client);
        is_fixed.then(|| self.first_names.get_or_insert_with(|| now.clone()).clone())
    }

    /// Opens a write to `table`. Must be called before a statement pushes its first events. The first
    /// such statement sets the instant of `DEFAULT now()`, and each has its own time zone.
    pub async fn open(&mut self, table: &Arc<Table>, statement: &Context) -> Result<()> {
        let is_first = self.written.replace(table.clone()).is_none();
        self.now =
            statement.write_time(if is_first { Micros(statement.now) } else { self.now.instant });
        self.work.open(table).await
    }

    /// `read_in` is the view in which the statement has read the table, if it has.
    pub async fn push(
        &mut self,
        table: &Arc<Table>,
        batches: Vec<Events>,
        read_in: Option<&ReadView>,
    ) -> Result<()> {
        self.work.push(table, batches, read_in, self.holds()).await
    }

    /// Discards the writes for another attempt. With `needed`, the time of the last attempt, the other
    /// writers of the table that was written last wait for this one.
    pub async fn start_again(&mut self, needed: Option<Duration>) {
        self.work = self.engine.transaction();
        if let Some((table, needed)) = self.written.take().zip(needed) {
            self.work.take_turn(&table, needed).await;
        }
    }

    pub fn roll_back(&mut self) {
        *self = Self::new(self.engine.clone(), self.may_hold);
    }

    pub fn fail(&mut self) {
        if self.block == Block::None {
            return self.roll_back();
        }
        (self.block, self.past) = (Block::Failed, Arc::default());
        // Only ROLLBACK can follow, so release the snapshots and the writes now.
        if self.savepoints.is_empty() {
            self.work = self.engine.transaction();
        }
    }

    /// Commits what is held, and leaves the modes as they are.
    pub async fn commit_work(&mut self, client: &Client) -> Result<()> {
        let mut work = std::mem::replace(&mut self.work, self.engine.transaction());
        for id in std::mem::take(&mut self.dropped_on_commit) {
            if let Some(name) =
                work.names()?.temporary.iter().find(|(_, it)| it.id() == id).map(|it| it.0)
            {
                work.drop_table(name, false)?;
            }
        }
        let Some(action) = self.highest.filter(|_| !work.is_empty()) else { return Ok(()) };
        self.writers.iter().try_for_each(|rights| client.confirm(rights, action))?;
        work.commit().await
    }

    pub fn end(&mut self, client: &Client, has_committed: bool) {
        self.roll_back();
        client.connection.lock().cursors.end_transaction(has_committed);
        let mut settings = client.settings.lock();
        if has_committed { settings.end_transaction() } else { settings.roll_back() }
    }

    pub async fn save(&mut self, client: &Client, name: String) -> Result<()> {
        if self.block == Block::None {
            return Err(Error::invalid("SAVEPOINT needs BEGIN before it"));
        } else if self.savepoints.len() == SAVEPOINTS_MAX || name.len() > 255 {
            let limit =
                format!("a transaction takes {SAVEPOINTS_MAX} savepoints, with short names");
            return Err(Error::too_large(limit));
        } else if self.savepoints.len() >= SAVEPOINTS_IN_MEMORY {
            self.work.spill().await?;
        }
        self.savepoints.push((name, self.work.savepoint(), client.settings.lock().save()));
        Ok(())
    }

    fn savepoint(&self, name: &str) -> Result<usize> {
        let found = self.savepoints.iter().rposition(|(own, ..)| own == name);
        found.ok_or_else(|| Error::not_found("savepoint", name))
    }

    pub fn release(&mut self, name: &str) -> Result<()> {
        self.savepoints.truncate(self.savepoint(name)?);
        Ok(())
    }

    pub fn roll_back_to(&mut self, client: &Client, name: &str) -> Result<()> {
        let index = self.savepoint(name)?;
        self.savepoints.truncate(index + 1);
        let (_, work, settings) = &self.savepoints[index];
        self.work.roll_back_to(work);
        client.settings.lock().restore(settings);
        (self.block, self.script) = (Block::Open, None);
        Ok(())
    }
}
