//! A table under one name and one schema, as its writers and readers see it.
//!
//! Once either has changed, a write fails as outdated, and so does a read of other columns. The
//! caller then looks the table up again.

use std::sync::Arc;

use keelstore_core::{Error, Result, Schema, SqlState, TableId};

use crate::backup::back_up;
use crate::body::Body;
use crate::catalog::{Cursor, Outcome, Receipt};
use crate::log::Action;
use crate::read::{self, Prefer};
use crate::vacuum::vacuum;
use crate::{BackedUp, KeyColumns, Pinned, ShardCheck, Write};

pub struct Table {
    pub(crate) body: Arc<Body>,
    pub(crate) name: String,
    pub(crate) schema: Arc<Schema>,
    /// The replication that fills it, or that is to replace it.
    pub(crate) copied_by: Option<String>,
}

impl Table {
    pub fn id(&self) -> TableId {
        self.body.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    /// Begins a write, once there is room for one.
    pub async fn begin(&self) -> Result<Write> {
        self.check_writable()?;
        self.wait_for_room().await?;
        Ok(self.write())
    }

    /// A write that was begun before the table became read-only fails as outdated.
    pub(crate) fn check_writable(&self) -> Result<()> {
        let name = &self.name;
        match &self.copied_by {
            None if !self.schema.read_only => Ok(()),
            Some(replication) => Err(SqlState::ReadOnlyTransaction.error(format!(
                "table {name:?} is read-only until replication {replication:?} is promoted"
            ))),
            None => Err(SqlState::ReadOnlyTransaction.error(format!(
                "table {name:?} is read-only; ALTER TABLE … SET (read_only = false) ends that"
            ))),
        }
    }

    /// Until its first round a copy is empty, which must not replace another's rows or a backup.
    pub(crate) async fn check_filled(&self) -> Result<()> {
        match &self.copied_by {
            Some(replication) if self.body.head().await?.0 == 0 => {
                Err(Error::unavailable(format!(
                    "table {:?} still waits for the first round of replication {replication:?}",
                    self.name
                )))
            }
            _ => Ok(()),
        }
    }

    fn write(&self) -> Write {
        Write::new(self.body.clone(), self.schema.clone(), Some(self.name.clone()))
    }

    pub async fn wait_for_room(&self) -> Result<()> {
        self.body.wait_for_room().await
    }

    /// The first answer to a write with this idempotency key, if there was one. A commit checks the
    /// key itself; this is for a retry that fails before it gets that far.
    pub async fn first_answer(&self, key: &str, request: u128) -> Result<Option<Result<Receipt>>> {
        let catalog = &self.body.node.world.catalog;
        Ok(catalog.known_key(self.id(), key.to_owned(), request).await?.map(Outcome::answer))
    }

    pub async fn truncate(&self) -> Result<()> {
        self.check_writable()?;
        self.log(vec![Action::Truncate]).await
    }

    pub(crate) async fn log(&self, actions: Vec<Action>) -> Result<()> {
        let write = actions.into_iter().fold(self.write(), Write::starting_with);
        write.commit(Cursor::None, Vec::new()).await.map(drop)
    }

    /// All shards at one position, which includes every write acknowledged before this call.
    /// With `keys`, also the rows of those keys at that position.
    pub async fn read(&self, keys: Option<KeyColumns>) -> Result<Pinned> {
        let pinned = read::pin(&self.body, Prefer::Near, keys).await?;
        if pinned.revision != self.schema.revision { Err(Error::outdated()) } else { Ok(pinned) }
    }

    /// The same in whatever schema, on the replicas that have the newest checkpoints.
    pub async fn inspect(&self) -> Result<Pinned> {
        read::pin(&self.body, Prefer::Writer, None).await
    }

    /// Returns once every write acknowledged before this call is in a checkpoint.
    pub async fn flush(&self) -> Result<()> {
        read::checkpoint(&self.body, false).await
    }

    /// Flushes, and also rewrites the segments that have dead rows or are small.
    pub async fn compact(&self) -> Result<()> {
        read::checkpoint(&self.body, true).await
    }

    /// Returns once no row that was deleted before this call is left in any file or cache.
    pub async fn vacuum(&self, removes_rejects: bool) -> Result<()> {
        vacuum(self, removes_rejects).await.map_err(|error| self.body.explain(error))
    }

    /// The backup then has every write acknowledged before this call.
    pub async fn back_up(&self, url: &str) -> Result<BackedUp> {
        self.check_filled().await?;
        back_up(&self.body, url).await
    }

    /// Computes each replica's digest from its rows, and checks its index and its stored files.
    pub async fn check(&self) -> Result<Vec<ShardCheck>> {
        read::check(&self.body).await
    }
}
