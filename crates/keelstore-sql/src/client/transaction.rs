//! A client's transaction: the writes that are buffered until they commit together.
//!
//! Queries cannot see buffered writes, so a query that would need to see them is refused. An UPDATE
//! or a DELETE that names its keys reads only those rows, so it may run if no buffered write has
//! any of those keys.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Events, Micros, Result, TableId, WriteTime};
use keelstore_engine::{Table, Write, commit_together};
use parking_lot::Mutex;

use super::Client;
use crate::common::action::Action;
use crate::exec::scan::buffered::{BufferedKeys, BufferedTables};
use crate::postgres_semantics::functions::Context;

const KEYS_MAX: usize = 1 << 20;
const SAVEPOINTS_MAX: usize = 10_000;

/// The state of a client's transaction block, which lasts from BEGIN to COMMIT or ROLLBACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    None,
    Open,
    Failed,
}

pub(crate) struct Transaction {
    pub block: Block,
    /// Set if the transaction was declared READ ONLY or READ WRITE. Otherwise the session's default
    /// applies.
    pub is_read_only: Option<bool>,
    /// Whether writes may be buffered across statements. If not, each statement commits its own
    /// writes.
    may_buffer: bool,
    pub is_last: bool,
    writes: BTreeMap<TableId, (Arc<Table>, Write)>,
    /// The tables in `writes` that have received events.
    pub buffered: BufferedTables,
    /// The value of `DEFAULT now()`.
    pub now: WriteTime,
    /// The number of times that `push` has added events.
    pub pushes: u64,
    /// Each savepoint's name, with the value of `pushes` when it was created.
    savepoints: Vec<(String, u64)>,
}

impl Transaction {
    pub fn new(may_buffer: bool) -> Self {
        let (writes, buffered, savepoints) = Default::default();
        let (block, now) = (Block::None, WriteTime::default());
        Self {
            block,
            is_read_only: None,
            may_buffer,
            is_last: false,
            writes,
            buffered,
            now,
            pushes: 0,
            savepoints,
        }
    }

    /// Whether the current statement's writes are buffered until a later commit.
    pub fn buffers(&self) -> bool {
        self.may_buffer && (self.block != Block::None || !self.is_last)
    }

    /// Drops the open writes that have no events, because they would only block VACUUM.
    pub fn drop_empty_writes(&mut self) {
        self.writes.retain(|table, _| self.buffered.contains_key(table));
    }

    pub fn admit(&self, client: &Client, action: Action) -> Result<()> {
        use Action::{Commit, Rollback, RollbackTo};
        if self.block == Block::Failed && !matches!(action, Commit | Rollback | RollbackTo) {
            return Err(keelstore_core::SqlState::InFailedTransaction
                .error("the transaction has failed, and takes only ROLLBACK"));
        } else if action.role() > keelstore_catalog::Role::Reader && self.only_reads(client) {
            let cause = format!("a read-only transaction takes no {}", action.name());
            return Err(Error::new(ErrorKind::Forbidden, cause)
                .with_state(keelstore_core::SqlState::ReadOnlyTransaction));
        }
        Ok(())
    }

    pub fn only_reads(&self, client: &Client) -> bool {
        self.is_read_only.unwrap_or_else(|| client.settings.lock().is_read_only())
    }

    /// Opens a write to `table`. Must be called before a statement pushes its first events. The first
    /// such statement sets the instant of `DEFAULT now()`, and each has its own time zone.
    pub async fn open(&mut self, table: &Arc<Table>, statement: &Context) -> Result<()> {
        let instant =
            if self.buffered.is_empty() { Micros(statement.now) } else { self.now.instant };
        self.now = statement.write_time(instant);
        match self.writes.get(&table.id()).filter(|_| self.buffered.contains_key(&table.id())) {
            None => drop(self.writes.insert(table.id(), (table.clone(), table.begin().await?))),
            Some((first, _))
                if (first.schema(), first.name()) == (table.schema(), table.name()) => {}
            Some(_) => {
                let name = table.name();
                return Err(Error::conflict(format!(
                    "table {name:?} was altered after this transaction wrote to it; try again"
                )));
            }
        }
        Ok(())
    }

    pub async fn push(&mut self, table: TableId, batches: Vec<Events>) -> Result<()> {
        let buffers = self.buffers();
        let (table, write) = self.writes.get_mut(&table).expect("it was opened");
        if batches.iter().all(Events::is_empty) {
            return Ok(());
        }
        self.pushes += 1;
        let is_tracked = buffers && table.schema().is_keyed();
        let none_yet = || Arc::new(BufferedKeys(Mutex::new(is_tracked.then(HashSet::new))));
        let BufferedKeys(keys) = &**self.buffered.entry(table.id()).or_insert_with(none_yet);
        if !buffers {
            return write.push(batches).await;
        }
        for events in batches {
            keys.lock().take_if(|keys| keys.len() + events.len() > KEYS_MAX);
            if let Some(keys) = &mut *keys.lock() {
                keys.extend(events.keys(table.schema()).hashes());
            }
            write.buffer(events).await?;
        }
        Ok(())
    }

    /// Discards the buffered writes to a table that has been truncated or dropped.
    pub fn forget(&mut self, table: TableId) {
        self.writes.remove(&table);
        self.buffered.remove(&table);
    }

    pub fn discard_writes(&mut self) {
        (self.writes, self.buffered, self.pushes) = Default::default();
    }

    pub fn roll_back(&mut self) {
        *self = Self::new(self.may_buffer);
    }

    pub fn fail(&mut self) {
        if self.block == Block::None { self.roll_back() } else { self.block = Block::Failed }
    }

    /// Commits the buffered writes. The transaction ends even if the commit fails.
    pub async fn commit(&mut self, client: &Client) -> Result<()> {
        let Self { writes, buffered, .. } = std::mem::replace(self, Self::new(self.may_buffer));
        if buffered.is_empty() {
            return Ok(());
        }
        client.authorize(Action::WriteRows)?;
        let writes = writes.into_iter().filter(|(table, _)| buffered.contains_key(table));
        commit_together(writes.map(|(_, (_, write))| write).collect()).await
    }

    pub fn save(&mut self, name: String) -> Result<()> {
        if self.block == Block::None {
            return Err(Error::invalid("SAVEPOINT needs BEGIN before it"));
        } else if self.savepoints.len() == SAVEPOINTS_MAX || name.len() > 255 {
            let limit =
                format!("a transaction takes {SAVEPOINTS_MAX} savepoints, with short names");
            return Err(Error::too_large(limit));
        }
        self.savepoints.push((name, self.pushes));
        Ok(())
    }

    fn savepoint(&self, name: &str) -> Result<usize> {
        let found = self.savepoints.iter().rposition(|(own, _)| own == name);
        found.ok_or_else(|| Error::not_found("savepoint", name))
    }

    pub fn release(&mut self, name: &str) -> Result<()> {
        self.savepoints.truncate(self.savepoint(name)?);
        Ok(())
    }

    pub fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let index = self.savepoint(name)?;
        match self.savepoints[index].1 {
            0 => self.discard_writes(),
            pushes if pushes == self.pushes => {}
            _ => {
                return Err(Error::unsupported(
                    "undoing only some of a transaction's writes is not supported; use ROLLBACK",
                ));
            }
        }
        self.savepoints.truncate(index + 1);
        self.block = Block::Open;
        Ok(())
    }
}
