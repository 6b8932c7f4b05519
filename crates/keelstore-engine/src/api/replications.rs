//! Creates, alters, promotes and drops replications, restores backups, and serves the replications
//! of other deployments.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use keelstore_catalog::{
    CatalogChange, ReplicationDefinition, ReplicationState, TableIdentity, Takeover, Upstream,
    temporary_owner,
};
use keelstore_core::{Error, ErrorKind, Position, Result, Schema, TableDefinition};
use tokio::time::{Instant, sleep};

use super::{Engine, check_name};
use crate::replication::{Replication, ReplicationStatus, describe, ending, serve_request};
use crate::table::Table;

/// The most attempts to end a replication. Each conflict means that it committed another delta
/// first.
const ENDINGS_MAX: u32 = 100;

/// Options of a replication or a restore, including the ways in which its table may differ from the
/// source table.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicationOptions {
    /// The number of shards. Defaults to that of the source table.
    pub shards: Option<u32>,
    pub replicas: Option<u32>,
    /// Whether the replica table replaces an existing table of the same name, once it is complete.
    pub resync: bool,
    pub is_paused: bool,
    /// Whether a restored table stays read-only. Retention and expiry then leave its rows alone.
    pub stays_read_only: bool,
}

impl Engine {
    /// Answers a request that another deployment sent with
    /// [`RemoteServers::ask`](crate::RemoteServers::ask). `authorize` says whether the caller may read a whole table.
    pub async fn serve_replication(
        &self,
        request: &[u8],
        authorize: impl FnOnce(&Table) -> Result<()>,
    ) -> Result<Bytes> {
        // Refresh the definitions first: if a stale name led to another table, the replication
        // would fail permanently.
        self.inner.reconcile().await?;
        serve_request(self.write_version(), request, |name| self.table(name), authorize).await
    }

    pub async fn create_replication(
        &self,
        name: &str,
        table: &str,
        upstream: Upstream,
        options: ReplicationOptions,
    ) -> Result<()> {
        check_name(name).and(check_name(table))?;
        if temporary_owner(table).is_some() {
            return Err(Error::invalid("a temporary table cannot be restored or replicated into"));
        }
        if self.find_replication(name).await?.is_some() {
            return Err(Error::already_exists("replication", name));
        }
        let is_restore = matches!(upstream, Upstream::Backup { .. });
        let old = match self.table(table) {
            Err(error) if error.kind == ErrorKind::NotFound => None,
            Ok(_) if is_restore => return Err(Error::already_exists("table", table)),
            Ok(_) if !options.resync => {
                return Err(Error::conflict(format!(
                    "table {table:?} already exists; with resync = true the copy replaces it"
                )));
            }
            old => Some(old?),
        };
        let (identity, source) = describe(self.world(), &upstream).await?;
        let schema = Schema::new(TableDefinition {
            shards: options.shards.unwrap_or(source.shards),
            replicas: options.replicas.unwrap_or(1),
            read_only: true,
            mirrored: None,
            revision: 0,
            ..source.definition().clone()
        })?;
        self.inner.check_replicas(schema.replicas).await?;

        let takeover =
            Takeover { name: table.to_owned(), replaces: old.as_ref().map(|old| old.id()) };
        let takeover = Some(takeover).filter(|it| is_restore || it.replaces.is_some());
        let table = format!("{table}{}", if takeover.is_some() { " (being copied)" } else { "" });
        if takeover.is_some() && self.table(&table).is_ok() {
            return Err(Error::conflict(format!("table {table:?} already exists")));
        }
        if let Some(old) = &old {
            self.prepare_to_replace(old, identity).await?;
        }
        let (reader, stays_read_only) = (self.world().random.next(), options.stays_read_only);
        let definition =
            ReplicationDefinition { upstream, identity, reader, takeover, stays_read_only };
        let state =
            if options.is_paused { ReplicationState::Paused } else { ReplicationState::Running };
        let (name, schema) = (name.to_owned(), Arc::new(schema));
        self.inner
            .change(CatalogChange::CreateReplication { name, table, schema, definition, state })
            .await
    }

    /// Checks that `table` can be replaced, and makes it read-only: any write that it acknowledged
    /// from now on would be lost when it is dropped.
    async fn prepare_to_replace(&self, table: &Arc<Table>, source: TableIdentity) -> Result<()> {
        if table.schema.mirrored.is_some() {
            table.check_writable()
        } else if let Some(other) = &table.replicated_by {
            let name = table.name();
            Err(Error::invalid(format!(
                "replication {other:?} feeds table {name:?}; drop that first"
            )))
        } else if table.handle.identity() == source {
            Err(Error::invalid("a table cannot be replaced by a copy of itself"))
        } else {
            self.set_read_only(table, true).await
        }
    }

    async fn set_read_only(&self, table: &Arc<Table>, read_only: bool) -> Result<()> {
        if table.schema.read_only == read_only {
            return Ok(());
        }
        let definition = TableDefinition { read_only, ..table.schema.definition().clone() };
        self.transact(async |own| own.alter_table(table, definition).await).await
    }

    async fn all_replications(&self) -> Result<Vec<Arc<Replication>>> {
        self.inner.reconcile().await?;
        Ok(self.inner.running.lock().replications.values().map(|(it, _)| it.clone()).collect())
    }

    async fn find_replication(&self, name: &str) -> Result<Option<Arc<Replication>>> {
        Ok(self.all_replications().await?.into_iter().find(|it| it.record.name == name))
    }

    async fn replication(&self, name: &str) -> Result<Arc<Replication>> {
        self.find_replication(name).await?.ok_or_else(|| Error::not_found("replication", name))
    }

    /// Alters a replication. Once this returns, no delta that began under the old settings can
    /// commit.
    pub async fn alter_replication(
        &self,
        name: &str,
        alter: impl FnOnce(&mut Upstream, &mut ReplicationState) -> Result<()>,
    ) -> Result<()> {
        let mut record = self.replication(name).await?.record.clone();
        if !record.owns_its_table() {
            return Err(Error::invalid(format!("replication {name:?} has been promoted")));
        }
        alter(&mut record.definition.upstream, &mut record.state)?;
        self.inner.change(CatalogChange::AlterReplication(record)).await
    }

    /// Ends a replication: fences its cursor, and creates the replicated sources on its table.
    async fn end_replication(&self, name: &str, is_dropped: bool) -> Result<()> {
        for _ in 0..ENDINGS_MAX {
            let Replication { record, table, .. } = &*self.replication(name).await?;
            let change = match &record.definition.takeover {
                None if !record.owns_its_table() && !is_dropped => return Ok(()),
                None => ending(&*self.world().catalog, record, is_dropped).await,
                Some(_) if is_dropped => Ok(CatalogChange::DropTable {
                    id: table.id(),
                    name: table.handle.name(),
                    cascade: true,
                }),
                Some(Takeover { name, .. }) => Err(Error::invalid(format!(
                    "its copy of table {name:?} is not whole yet; DROP REPLICATION gives that up"
                ))),
            };
            match async { self.inner.change(change?).await }.await {
                Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::Outdated) => {}
                ended => return ended,
            }
        }
        Err(Error::unavailable("new deltas kept arriving; PAUSE it, and try again"))
    }

    /// Turns a replica table into an ordinary table. Returns the position in the source's log that
    /// it has reached. If this fails half way, it can be called again.
    pub async fn promote(&self, name: &str) -> Result<Option<Position>> {
        self.end_replication(name, false).await?;
        let replication = self.replication(name).await?;
        let table = self.table(&replication.table.handle.name())?;
        if table.id() != replication.record.table {
            return Err(Error::outdated());
        }
        let mut record = replication.record.clone();
        if !std::mem::replace(&mut record.definition.stays_read_only, true) {
            self.set_read_only(&table, false).await?;
            self.inner.change(CatalogChange::AlterReplication(record)).await?;
        }
        Ok(replication.status().await?.source_position)
    }

    /// Drops a replication. Its table stays, read-only, unless it still has its temporary name.
    pub async fn drop_replication(&self, name: &str) -> Result<()> {
        self.end_replication(name, true).await
    }

    pub async fn replications(&self) -> Result<Vec<ReplicationStatus>> {
        let all = self.all_replications().await?;
        let mut statuses = join_all(all.iter().map(|it| it.status())).await;
        // A conflict means that the replication was dropped meanwhile.
        statuses.retain(|status| !status.as_ref().is_err_and(|e| e.kind == ErrorKind::Conflict));
        statuses.into_iter().collect()
    }

    /// Restores a backup into a new table. A replication does the work, so the restore continues if
    /// the caller or this node goes away, and a second call waits for the same restore.
    pub(super) async fn restore_from(
        &self,
        table: &str,
        upstream: Upstream,
        options: ReplicationOptions,
    ) -> Result<()> {
        check_name(table)?;
        let name = format!("restore of {}", &table[..table.floor_char_boundary(240)]);

        let has_failed =
            |it: &Arc<Replication>| matches!(it.record.state, ReplicationState::Failed(_));
        let is_the_same = |Replication { record, table, .. }: &Replication| {
            (&record.definition.upstream, record.definition.stays_read_only)
                == (&upstream, options.stays_read_only)
                && options.shards.is_none_or(|shards| shards == table.shards())
                && options.replicas.is_none_or(|replicas| replicas == table.schema.replicas)
        };
        let earlier = self.find_replication(&name).await?;
        if earlier.as_ref().is_some_and(has_failed) {
            self.drop_replication(&name).await?;
        }
        if earlier.is_none_or(|it| has_failed(&it) || !is_the_same(&it)) {
            self.create_replication(&name, table, upstream, options).await?;
        }
        let id = self.find_replication(&name).await?.map(|it| it.record.table);
        self.wait_for_restore(&name).await?;
        match self.table(table) {
            Ok(table) if id.is_none_or(|id| id == table.id()) => Ok(()),
            _ => Err(Error::conflict("the restore was dropped")),
        }
    }

    async fn wait_for_restore(&self, name: &str) -> Result<()> {
        let (started, settings) = (Instant::now(), self.settings());
        let mut worked_at = started;
        while let Some(status) = self.replications().await?.into_iter().find(|it| it.name == name) {
            match (status.state, status.outage) {
                (ReplicationState::Failed(cause), _) => {
                    return self.drop_replication(name).await.and(Err(Error::invalid(cause)));
                }
                (ReplicationState::Paused, _) => {
                    return Err(Error::conflict(format!("replication {name:?} is paused")));
                }
                (_, None) => worked_at = Instant::now(),
                _ if worked_at.elapsed() < settings.write_wait_max => {}
                (_, Some(cause)) => {
                    return Err(Error::unavailable(format!(
                        "{cause}. It keeps trying, as replication {name:?}, until that is dropped"
                    )));
                }
            }
            sleep((started.elapsed() / 8).clamp(settings.tick / 200, settings.tick / 4)).await;
        }
        self.inner.reconcile().await
    }
}
