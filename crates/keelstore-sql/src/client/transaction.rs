//! The writes that a client holds until they commit together.
//!
//! No query sees them, so one that would have to is refused. An UPDATE or a DELETE that names its
//! keys reads only those rows, and may run if no held write has any of them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Events, Keys, Result, TableId, WriteTime};
use keelstore_engine::{Table, Write, commit_together};
use parking_lot::Mutex;

use super::Client;
use crate::Action;

const KEYS_MAX: usize = 1 << 20;
const SAVEPOINTS_MAX: usize = 10_000;

/// Whether a client is between BEGIN and COMMIT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    None,
    Open,
    Failed,
}

/// The hashes of the keys that have held writes; `None` if they are too many to keep.
pub(crate) struct HeldKeys(Mutex<Option<HashSet<u64>>>);

impl HeldKeys {
    pub fn may_have_any(&self, keys: &Keys) -> bool {
        let held = self.0.lock();
        held.as_ref().is_none_or(|held| keys.hashes().iter().any(|hash| held.contains(hash)))
    }
}

pub(crate) type HeldTables = BTreeMap<TableId, Arc<HeldKeys>>;

pub(crate) struct Transaction {
    pub block: Block,
    /// If the block says so itself.
    pub is_read_only: Option<bool>,
    /// Otherwise each statement commits its own writes.
    may_hold: bool,
    pub is_last: bool,
    writes: BTreeMap<TableId, (Arc<Table>, Write)>,
    /// Those that have events.
    pub held: HeldTables,
    /// The value of `DEFAULT now()`.
    pub now: WriteTime,
    /// Counts the batches of events.
    pub pushes: u64,
    /// Each with the count at the time.
    savepoints: Vec<(String, u64)>,
}

impl Transaction {
    pub fn new(may_hold: bool) -> Self {
        let (writes, held, savepoints) = Default::default();
        let (block, now) = (Block::None, WriteTime::default());
        Self {
            block,
            is_read_only: None,
            may_hold,
            is_last: false,
            writes,
            held,
            now,
            pushes: 0,
            savepoints,
        }
    }

    /// Whether the present statement's writes wait for a later commit.
    pub fn holds(&self) -> bool {
        self.may_hold && (self.block != Block::None || !self.is_last)
    }

    /// One with no events would only keep VACUUM waiting.
    pub fn drop_empty_writes(&mut self) {
        self.writes.retain(|table, _| self.held.contains_key(table));
    }

    pub fn admit(&self, client: &Client, action: Action) -> Result<()> {
        use Action::{Commit, Rollback, RollbackTo};
        if self.block == Block::Failed && !matches!(action, Commit | Rollback | RollbackTo) {
            return Err(keelstore_core::SqlState::InFailedTransaction
                .error("the transaction has failed, and takes only ROLLBACK"));
        } else if action.role() > keelstore_engine::Role::Reader && self.only_reads(client) {
            let cause = format!("a read-only transaction takes no {}", action.name());
            return Err(Error::new(ErrorKind::Forbidden, cause)
                .with_state(keelstore_core::SqlState::ReadOnlyTransaction));
        }
        Ok(())
    }

    pub fn only_reads(&self, client: &Client) -> bool {
        self.is_read_only.unwrap_or_else(|| client.settings.lock().is_read_only())
    }

    /// Call it before a statement's first events. `now` is that statement's.
    pub async fn open(&mut self, table: &Arc<Table>, now: WriteTime) -> Result<()> {
        if self.held.is_empty() {
            self.now = now;
        }
        match self.writes.get(&table.id()).filter(|_| self.held.contains_key(&table.id())) {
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
        let holds = self.holds();
        let (table, write) = self.writes.get_mut(&table).expect("it was opened");
        if batches.iter().all(Events::is_empty) {
            return Ok(());
        }
        self.pushes += 1;
        let is_tracked = holds && table.schema().is_keyed();
        let none_yet = || Arc::new(HeldKeys(Mutex::new(is_tracked.then(HashSet::new))));
        let HeldKeys(keys) = &**self.held.entry(table.id()).or_insert_with(none_yet);
        if !holds {
            return write.push(batches).await;
        }
        for events in batches {
            keys.lock().take_if(|keys| keys.len() + events.len() > KEYS_MAX);
            if let Some(keys) = &mut *keys.lock() {
                keys.extend(events.keys(table.schema()).hashes());
            }
            write.hold(events).await?;
        }
        Ok(())
    }

    /// For a table whose rows are all gone.
    pub fn forget(&mut self, table: TableId) {
        self.writes.remove(&table);
        self.held.remove(&table);
    }

    pub fn discard_writes(&mut self) {
        (self.writes, self.held, self.pushes) = Default::default();
    }

    pub fn roll_back(&mut self) {
        *self = Self::new(self.may_hold);
    }

    pub fn fail(&mut self) {
        if self.block == Block::None { self.roll_back() } else { self.block = Block::Failed }
    }

    /// It ends the transaction, also if it fails.
    pub async fn commit(&mut self, client: &Client) -> Result<()> {
        let Self { writes, held, .. } = std::mem::replace(self, Self::new(self.may_hold));
        if held.is_empty() {
            return Ok(());
        }
        client.authorize(Action::WriteRows)?;
        let writes = writes.into_iter().filter(|(table, _)| held.contains_key(table));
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
