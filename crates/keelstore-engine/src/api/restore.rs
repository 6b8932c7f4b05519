//! Restores a table or a database from a backup.
//!
//! A database's tables are restored under working names, and one transaction then gives them their own, and
//! creates everything else. A second attempt finds the tables that the first one has finished.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{
    CatalogTransaction, FormatVersion, MirrorCommit, MirrorCursor, MirrorRecord, MirrorState,
    Upstream,
};
use keelstore_core::{Error, ErrorKind, Micros, Result};

use super::{Engine, ReplicationOptions};
use crate::replication::{BackedUpTable, Backup, DatabaseBackup, subfolder};

const REPLACES_NOTHING: &str = "RESTORE DATABASE replaces nothing";
const TABLES_AT_ONCE: usize = 4;

fn upstream_of(url: &str, table: &BackedUpTable) -> Upstream {
    Upstream::Backup { url: subfolder(url, table.id), number: Some(table.number) }
}

impl Engine {
    /// Restores a backup into a new table: the last one at or before `time`, or else the latest. From the backup of a
    /// database it takes the table `original`.
    pub async fn restore(
        &self,
        table: &str,
        (url, time): (&str, Option<Micros>),
        original: &str,
        options: ReplicationOptions,
    ) -> Result<()> {
        if self.table(table).is_ok() {
            return Err(Error::already_exists("table", table));
        }
        let backup = Backup::open(self.world(), url)?;
        let manifest = backup.as_of(time).await?;
        if time.is_some() || manifest.database.is_some() {
            self.write_version()
                .require(FormatVersion::V2, "restoring by time, or from a database")?;
        }
        let upstream = match &manifest.database {
            None => Upstream::Backup { url: url.to_owned(), number: time.map(|_| manifest.number) },
            Some(database) => {
                let lacks = || {
                    Error::invalid(format!(
                        "the backup at {url:?} has no table {original:?}; name one in the option table"
                    ))
                };
                let own =
                    database.tables.iter().find(|it| it.name == original).ok_or_else(lacks)?;
                backup.of_table(self.world(), own, manifest.at()).await?;
                upstream_of(url, own)
            }
        };
        self.restore_from(table, upstream, options).await
    }

    /// Returns the names of the users that it has left as they are here.
    pub async fn restore_database(
        &self,
        url: &str,
        time: Option<Micros>,
        replicas: Option<u32>,
    ) -> Result<Vec<String>> {
        self.write_version().require(FormatVersion::V2, "RESTORE DATABASE")?;
        let backup = Backup::open(self.world(), url)?;
        let manifest = backup.as_of(time).await?;
        let at = manifest.at();
        let mut database = manifest.database.ok_or_else(|| {
            Error::invalid(format!("{url:?} holds the backup of one table; use RESTORE TABLE"))
        })?;
        self.check_room(&database)?;
        let names = Vec::from_iter(
            database.tables.iter().map(|it| format!("restoring {} of {}", it.id.0, at.0)),
        );
        let mut restores = Vec::new();
        let present = self.inner.running.lock().definitions.sources.clone();
        for (table, name) in
            database.tables.iter().zip(&names).filter(|it| self.table(it.1).is_err())
        {
            let sources = backup.of_table(self.world(), table, at).await?.1.sources;
            if let Some(taken) =
                present.iter().find(|it| sources.iter().any(|own| own.name == it.name))
            {
                return Err(Error::already_exists("source", &taken.name).at(REPLACES_NOTHING));
            }
            let options = ReplicationOptions {
                replicas,
                stays_read_only: table.is_read_only,
                ..ReplicationOptions::default()
            };
            restores.push(self.restore_from(name, upstream_of(url, table), options));
        }
        let restored =
            stream::iter(restores).buffer_unordered(TABLES_AT_ONCE).try_collect::<()>().await;
        if restored.as_ref().is_err_and(|it| it.kind == ErrorKind::Invalid) {
            self.abandon_restores(&names).await?;
        }
        restored?;
        for (mirror, _) in &mut database.mirrors {
            // The slot has moved on, so the mirror starts from a new one when it is resumed.
            let id = self.inner.node.random_source_id();
            *mirror = MirrorRecord {
                id,
                state: MirrorState::Paused,
                generation: 0,
                resync: 1,
                table_resyncs: BTreeMap::new(),
                ..mirror.clone()
            };
        }
        let present = self.users();
        let kept = Vec::from_iter(
            database.users.extract_if(.., |name, _| present.contains_key(name)).map(|it| it.0),
        );
        let mut work = self.transaction();
        work.finish_restore(&database, &names).await?;
        work.commit().await?;
        for (MirrorRecord { id, .. }, tables) in database.mirrors {
            let (cursor, tables) = (
                MirrorCursor::restored(),
                tables.into_iter().map(|(key, it)| (key, Some(it))).collect(),
            );
            let mirror = Some(MirrorCommit { id, generation: 0, cursor, tables });
            self.world()
                .catalog
                .transact(Arc::new(CatalogTransaction { mirror, ..CatalogTransaction::default() }))
                .await?;
        }
        Ok(kept)
    }

    /// Removes the tables of a restore that no second attempt can finish.
    async fn abandon_restores(&self, tables: &[String]) -> Result<()> {
        for table in tables {
            match self.drop_replication(&format!("restore of {table}")).await {
                Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
                _ if self.table(table).is_ok() => {
                    self.transact(async |it| it.purge_table(table, true)).await?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Fails before any row is read, unless the names are free.
    fn check_room(&self, database: &DatabaseBackup) -> Result<()> {
        let (names, all) = (self.names(), self.inner.running.lock().definitions.clone());
        let mut relations = database.tables.iter().map(|it| &it.name).chain(database.views.keys());
        let differs = database.objects.iter().find(|(name, own)| {
            own.kind() != keelstore_catalog::ObjectKind::Schema
                && names.objects.get(own.kind(), name).is_some_and(|it| it != own)
        });
        let mirror = database
            .mirrors
            .iter()
            .find(|(own, _)| all.mirrors.iter().any(|it| it.name == own.name));
        let taken =
            relations.find(|name| names.has_relation(name)).map(|name| ("table or view", name));
        match taken
            .or(differs.map(|(name, own)| (own.kind().name(), name)))
            .or(mirror.map(|it| ("mirror", &it.0.name)))
            .or(names
                .objects
                .sinks()
                .find(|it| database.sinks.contains_key(it.0))
                .map(|it| ("sink", it.0)))
        {
            Some((kind, name)) => Err(Error::already_exists(kind, name).at(REPLACES_NOTHING)),
            None => Ok(()),
        }
    }
}
