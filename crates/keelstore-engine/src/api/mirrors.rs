//! Creates, alters and drops mirrors, and reports their status.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use keelstore_catalog::{
    CatalogChange, FormatVersion, MirrorDefinition, MirrorRecord, MirrorState, UpstreamTables,
    stored_name,
};
use keelstore_core::{Error, ErrorKind, Result, Schema, TableDefinition};
use tokio::time::{Instant, sleep};

use super::Engine;
use crate::mirror::{Mirror, MirrorStatus};
use crate::runtime::Database;
use tokio::time::timeout;

/// PostgreSQL's names have at most 63 bytes.
const SLOT_LABEL_MAX: usize = 32;

impl Engine {
    async fn all_mirrors(&self) -> Result<Vec<Arc<Mirror>>> {
        self.inner.reconcile().await?;
        Ok(self.inner.running.lock().mirrors.values().map(|(it, _)| it.clone()).collect())
    }

    async fn mirror(&self, name: &str) -> Result<Arc<Mirror>> {
        let found = self.all_mirrors().await?.into_iter().find(|it| it.record.name == name);
        found.ok_or_else(|| Error::not_found("mirror", name))
    }

    /// A source that cannot be reached is most likely misspelled, so the client is not told to retry.
    async fn check_source(&self, mirror: &MirrorRecord) -> Result<UpstreamTables> {
        let check = async { self.world().databases.connect(mirror).await?.check().await };
        check.await.map_err(|error| {
            if error.is_retryable() { Error::invalid(error.message) } else { error }
        })
    }

    /// With `asks_sources`, each status has the state of its slot, unless its source does not answer in time.
    pub async fn mirrors(&self, asks_sources: bool) -> Result<Vec<MirrorStatus>> {
        let mut all = self.all_mirrors().await?;
        all.sort_by(|a, b| a.record.name.cmp(&b.record.name));
        let mut statuses = join_all(all.iter().map(|it| it.status(asks_sources))).await;
        // A conflict means that the mirror was dropped meanwhile.
        statuses.retain(|status| !status.as_ref().is_err_and(|it| it.kind == ErrorKind::Conflict));
        // A table that is reported as following must answer the caller's next query.
        if !statuses.is_empty() {
            self.inner.reconcile().await?;
        }
        statuses.into_iter().collect()
    }

    /// Checks the source, and creates a mirror with its schema. Returns the chosen tables, of which it leaves
    /// out those with a problem. The source is changed only by the running mirror, so that nothing is left there if this fails.
    pub async fn create_mirror(
        &self,
        name: &str,
        mut definition: MirrorDefinition,
        state: MirrorState,
        is_dry_run: bool,
    ) -> Result<UpstreamTables> {
        self.write_version().require(FormatVersion::V2, "a mirror")?;
        if self.all_mirrors().await?.iter().any(|it| it.record.name == name) {
            return Err(Error::already_exists("mirror", name));
        }
        let prefix = stored_name(name, "");
        if let Some((table, _)) = self
            .names()
            .tables
            .range(prefix.clone()..)
            .next()
            .filter(|it| it.0.starts_with(&prefix))
        {
            return Err(Error::invalid(format!(
                "a mirror needs an empty schema, and {name:?} has the table {table:?}; choose another name, or DROP SCHEMA … CASCADE"
            )));
        }
        let column = keelstore_core::Column::new(
            keelstore_core::ColumnId(1),
            "any",
            keelstore_core::ColumnType::Int,
        );
        let (shards, replicas) = (definition.shards.unwrap_or(1), definition.replicas.unwrap_or(1));
        Schema::new(TableDefinition { shards, replicas, ..TableDefinition::new(vec![column]) })?;
        self.inner.check_replicas(replicas).await?;
        let id = self.inner.node.random_source_id();
        let label = name
            .chars()
            .take(SLOT_LABEL_MAX)
            .map(|it| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '_' });
        definition.slot = format!("keelstore_{}_{:x}", String::from_iter(label), id.0);
        let record = MirrorRecord {
            id,
            name: name.to_owned(),
            definition,
            state,
            generation: 0,
            resync: 0,
            table_resyncs: BTreeMap::new(),
        };
        let tables = self.check_source(&record).await?;
        if !is_dry_run {
            self.transact(async |it| it.create_mirror(record)).await?;
        }
        Ok(tables)
    }

    /// Waits until a new mirror has made its tables, and a little longer for their copies. Returns its status then.
    pub async fn wait_for_mirror(&self, name: &str) -> Result<MirrorStatus> {
        let (started, settings) = (Instant::now(), self.settings());
        loop {
            let status = self.mirror(name).await?.status(false).await?;
            let wait_max =
                if status.tables.is_empty() { settings.write_wait_max } else { 3 * settings.tick };
            if status.state() != "copying"
                || status.outage.is_some()
                || started.elapsed() >= wait_max
            {
                return self.inner.reconcile().await.map(|()| status);
            }
            sleep(settings.tick / 20).await;
        }
    }

    /// Alters a mirror. Once this returns, nothing that was read under the old settings can commit.
    pub async fn alter_mirror(
        &self,
        name: &str,
        alter: impl FnOnce(&mut MirrorRecord) -> Result<()>,
    ) -> Result<()> {
        let was = &self.mirror(name).await?.record;
        let mut next = MirrorRecord { generation: was.generation + 1, ..was.clone() };
        alter(&mut next)?;
        // Pausing or resuming must work while the source is down.
        if next.definition != was.definition {
            self.check_source(&next).await?;
        }
        let abandoned = match next.definition.url == was.definition.url {
            true => None,
            false => self.abandoned_source(was, &next).await?,
        };
        self.inner.change(CatalogChange::SetMirror(next)).await?;
        match abandoned {
            Some(source) => source.remove().await.map_err(|it| {
                it.at("the mirror has its new url, but its old source still has its slot")
            }),
            None => Ok(()),
        }
    }

    /// Returns a mirror's old source if that answers and has its slot, and the new address leads elsewhere.
    async fn abandoned_source(
        &self,
        was: &MirrorRecord,
        next: &MirrorRecord,
    ) -> Result<Option<Box<dyn Database>>> {
        let with_slot = async |mirror| {
            let source = self.world().databases.connect(mirror).await?;
            Ok::<_, Error>(source.slot().await?.confirmed.map(|_| source))
        };
        let Ok(Ok(Some(old))) = timeout(2 * self.settings().tick, with_slot(was)).await else {
            return Ok(None);
        };
        Ok(with_slot(next).await?.is_none().then_some(old))
    }

    /// Has one table copied again, or else all of them from a new slot.
    pub async fn resync_mirror(&self, name: &str, table: Option<&str>) -> Result<()> {
        let status = self.mirror(name).await?.status(false).await?;
        if let Some(table) =
            table.filter(|table| status.tables.iter().all(|it| it.table.name != *table))
        {
            return Err(Error::not_found("table", table));
        }
        let resync = |next: &mut MirrorRecord| {
            match (table, &next.state) {
                (Some(_), MirrorState::Failed(cause)) => {
                    return Err(Error::invalid(format!("the mirror has failed: {cause}")));
                }
                (Some(table), _) => {
                    _ = next.table_resyncs.insert(table.to_owned(), next.generation)
                }
                (None, MirrorState::Paused) => next.resync = next.generation,
                (None, _) => (next.resync, next.state) = (next.generation, MirrorState::Running),
            }
            Ok(())
        };
        self.alter_mirror(name, resync).await
    }

    /// Stops a mirror for good, and removes its slot and its publication. Until [`Transaction::drop_mirror`](super::Transaction::drop_mirror)
    /// has run too, the mirror is failed, and still knows their names.
    ///
    /// Returns whether it has left them to another reader, such as a copy of the mirror that a backup has brought back.
    pub async fn detach_mirror(&self, name: &str) -> Result<bool> {
        let record = self.mirror(name).await?.record.clone();
        let progress = self.world().catalog.mirror_progress(record.id).await?;
        if record.state == MirrorState::Paused
            && record.resync > 0
            && progress.cursor == keelstore_catalog::MirrorCursor::restored()
        {
            return Ok(false);
        }
        let database = self.world().databases.connect(&record).await?;
        let fence = |next: &mut MirrorRecord| {
            next.state =
                MirrorState::Failed("DROP MIRROR has not finished; run it again".to_owned());
            Ok(())
        };
        self.alter_mirror(name, fence).await?;
        // A mirror never confirms more than it has committed, and has no position while it replaces its slot.
        let progress = self.world().catalog.mirror_progress(record.id).await?;
        if progress.cursor.position.is_some()
            && database.slot().await?.confirmed > Some(progress.needs_log_from())
        {
            return Ok(true);
        }
        database.remove().await.map(|()| false)
    }
}
