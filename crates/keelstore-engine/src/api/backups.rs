//! Makes backups, now and on their schedules, and records when each folder last got one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{BackupRecord, CatalogChange, FormatVersion, Object, ObjectKind};
use keelstore_core::{Error, ErrorKind, Micros, Result, TableId};
use tokio::time::sleep;

use super::{Engine, EngineState};
use crate::replication::{
    BackupSummary, CheckedBackup, KeptBackup, back_up, back_up_database, check_backup, list_backups,
};
use crate::table::Table;

/// A scheduled backup that has failed is tried again after its interval, or after this long.
const RETRY_PAUSE_MAX: Duration = Duration::from_mins(5);
const ERROR_BYTES_MAX: usize = 1024;

/// An option that is `None` stays as the folder has it.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackupOptions {
    pub keep: Option<Duration>,
    pub schedule: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct BackupStatus {
    pub url: String,
    /// `None` for the database.
    pub table: Option<String>,
    pub record: BackupRecord,
}

impl Engine {
    /// Backs a table up to `url`. The backup has every write that was acknowledged before this call.
    pub async fn back_up(
        &self,
        table: &Table,
        url: &str,
        options: BackupOptions,
    ) -> Result<BackupSummary> {
        if options.schedule.is_some() {
            self.write_version().require(FormatVersion::V2, "a backup's schedule")?;
        }
        table.check_filled().await?;
        let done = back_up(&table.handle, url, options.keep).await?;
        self.inner
            .note_backup(url, Some(table.id()), done.at, options.schedule)
            .await
            .map(|()| done)
    }

    /// Returns what each table has uploaded.
    pub async fn back_up_database(
        &self,
        url: &str,
        options: BackupOptions,
    ) -> Result<Vec<(String, BackupSummary)>> {
        let (at, done) = self.inner.back_up_database(url, options.keep).await?;
        self.inner.note_backup(url, None, at, options.schedule).await.map(|()| done)
    }

    pub async fn list_backups(&self, url: &str) -> Result<Vec<(u64, Result<KeptBackup>)>> {
        list_backups(self.world(), url).await
    }

    pub async fn check_backup(
        &self,
        url: &str,
        time: Option<Micros>,
    ) -> Result<Vec<CheckedBackup>> {
        check_backup(&self.inner.node, url, time).await
    }

    /// The folders that have a schedule, and the last other one of the database and of each table.
    pub fn backups(&self) -> Vec<BackupStatus> {
        self.inner.backups()
    }

    /// Ends a folder's schedule. Its files stay.
    pub async fn drop_backup_schedule(&self, url: &str) -> Result<()> {
        self.inner.reconcile().await?;
        let found = self
            .backups()
            .into_iter()
            .find(|it| it.url == key(url) && it.record.schedule.is_some());
        let BackupStatus { url, record, .. } =
            found.ok_or_else(|| Error::not_found("backup schedule", url))?;
        self.inner.change(set(&url, Some(record), None)).await
    }
}

fn key(url: &str) -> &str {
    url.trim_end_matches('/')
}

fn set(url: &str, was: Option<BackupRecord>, next: Option<BackupRecord>) -> CatalogChange {
    CatalogChange::SetObject {
        kind: ObjectKind::Backup,
        name: url.to_owned(),
        was: was.map(Object::Backup),
        next: next.map(Object::Backup),
    }
}

impl EngineState {
    fn backup_records(&self) -> BTreeMap<String, BackupRecord> {
        let all = self.running.lock().definitions.clone();
        let record = |(url, object): (&String, &Object)| {
            if let Object::Backup(it) = object { Some((url.clone(), it.clone())) } else { None }
        };
        all.objects.all(ObjectKind::Backup).filter_map(record).collect()
    }

    fn backups(&self) -> Vec<BackupStatus> {
        let all = self.running.lock().definitions.clone();
        let status = |(url, record): (String, BackupRecord)| {
            let table = match record.table {
                Some(id) => Some(all.tables.get(id)?.name.clone()),
                None => None,
            };
            Some(BackupStatus { url, table, record })
        };
        self.backup_records().into_iter().filter_map(status).collect()
    }

    async fn back_up_database(
        &self,
        url: &str,
        keep: Option<Duration>,
    ) -> Result<(Micros, Vec<(String, BackupSummary)>)> {
        self.reconcile().await?;
        let (all, names) = {
            let running = self.running.lock();
            (running.definitions.clone(), running.names.clone())
        };
        let mut tables = Vec::new();
        // A table that is still getting its first copy has no state to keep.
        for table in names.tables.values() {
            let is_unnamed = all
                .replications
                .iter()
                .any(|it| it.table == table.id() && it.definition.takeover.is_some());
            let is_waiting = table.replicated_by.is_some() && table.handle.head().await?.0 == 0;
            if !is_unnamed && !is_waiting && table.check_complete().is_ok() {
                tables.push(table.clone());
            }
        }
        back_up_database(&self.node, (&all, &tables), url, keep).await
    }

    /// Records a backup. It is complete anyway, so only a new schedule is worth an error.
    async fn note_backup(
        &self,
        url: &str,
        table: Option<TableId>,
        at: Micros,
        schedule: Option<Duration>,
    ) -> Result<()> {
        if self.node.write_version() == FormatVersion::V1 {
            return Ok(());
        }
        let note = async {
            self.reconcile().await?;
            let (mut records, all) =
                (self.backup_records(), self.running.lock().definitions.clone());
            let was = records.remove(key(url));
            let schedule =
                schedule.or(was.as_ref().filter(|it| it.table == table).and_then(|it| it.schedule));
            self.change(set(
                key(url),
                was,
                Some(BackupRecord { table, schedule, last_at: at, error: None }),
            ))
            .await?;
            let is_gone =
                |id| all.tables.get(id).is_none() && all.tables.dropped().all(|it| it.1.id != id);
            records.retain(|_, it| {
                it.table.is_some_and(is_gone) || it.table == table && it.schedule.is_none()
            });
            for (url, record) in records {
                let _ = self.change(set(&url, Some(record), None)).await;
            }
            Ok::<_, Error>(())
        };
        match note.await {
            Err(error) if schedule.is_some() => {
                Err(error.at("the backup is complete, but its schedule is not stored"))
            }
            _ => Ok(()),
        }
    }

    async fn back_up_on_schedule(
        &self,
        BackupStatus { url, table, record }: &BackupStatus,
    ) -> Result<()> {
        let at = match table {
            None => self.back_up_database(url, None).await?.0,
            Some(name) => {
                let table = self.running.lock().names.table(name)?;
                table.check_filled().await?;
                back_up(&table.handle, url, None).await?.at
            }
        };
        self.note_backup(url, record.table, at, None).await
    }

    /// The leader makes the scheduled backups, one at a time.
    pub(super) async fn keep_backing_up(self: Arc<Self>) {
        let mut tried_at = BTreeMap::<String, Micros>::new();
        loop {
            sleep(self.node.settings.tick).await;
            for status in self.backups().into_iter().filter(|_| self.node.is_leader()) {
                let (now, Some(interval)) = (self.node.world.clock.now(), status.record.schedule)
                else {
                    continue;
                };
                if status.record.last_at > now.before(interval)
                    || tried_at
                        .get(&status.url)
                        .is_some_and(|at| *at > now.before(interval.min(RETRY_PAUSE_MAX)))
                {
                    continue;
                }
                tried_at.insert(status.url.clone(), now);
                match self.back_up_on_schedule(&status).await {
                    Err(Error { kind, message, .. }) if kind != ErrorKind::Conflict => {
                        tracing::warn!(
                            url = status.url,
                            error = message,
                            "a scheduled backup has failed"
                        );
                        let error = Some(
                            message[..message.floor_char_boundary(ERROR_BYTES_MAX)].to_owned(),
                        );
                        let failed = BackupRecord { error, ..status.record.clone() };
                        // If this fails too, the next attempt records its own error.
                        let _ =
                            self.change(set(&status.url, Some(status.record), Some(failed))).await;
                    }
                    _ => {}
                }
            }
        }
    }
}
