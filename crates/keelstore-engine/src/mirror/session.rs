//! One attempt to run a mirror: its connection, its committed progress, and the commits that advance that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use keelstore_catalog::{
    CatalogChange, LogAction, Lsn, MirrorCommit, MirrorCursor, MirrorProgress, MirrorRecord,
    MirrorState, MirroredTable, Stage, UpstreamName,
};
use keelstore_core::{
    Error, ErrorKind, Mirrored, MirroredState, Result, Schema, TableDefinition, TableId,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Mirror;
use crate::commit::commit_together;
use crate::read::TableHandle;
use crate::runtime::Database;
use crate::table::Table;
use crate::wal::Write;

/// What one commit does besides moving the cursor.
#[derive(Default)]
pub(super) struct Changes {
    pub writes: BTreeMap<TableId, (Arc<TableHandle>, Write)>,
    /// `None` forgets a table.
    pub tables: BTreeMap<UpstreamName, Option<MirroredTable>>,
    definitions: Vec<CatalogChange>,
}

pub(super) struct Session<'a> {
    pub mirror: &'a Mirror,
    pub database: Box<dyn Database>,
    pub progress: Mutex<MirrorProgress>,
    /// Each commit is conditional on the one before, so they go one at a time.
    turn: tokio::sync::Mutex<()>,
    pub copy_is_due: Notify,
    /// Set once a table has been copied, and so needs an earlier part of the log.
    pub rewind_is_due: AtomicBool,
}

/// Begins a write, once admission control allows it. Giving up would waste what the mirror has read.
pub(super) async fn begin(table: &Table) -> Result<Write> {
    loop {
        match table.wait_for_admission().await {
            Err(error) if error.kind == ErrorKind::Busy => {}
            admitted => return admitted.map(|()| write_to(table)),
        }
    }
}

fn write_to(table: &Table) -> Write {
    Write::new(table.handle.wal(), table.schema.clone(), None).without_key_ranges()
}

/// Gives a write's table another definition, unless it has that already.
pub(super) async fn alter(write: &mut Write, next: TableDefinition) -> Result<()> {
    // Compare the definitions as text, since a value can be NaN, which is not equal to itself.
    if format!("{next:?}") == format!("{:?}", write.schema().definition()) {
        return Ok(());
    }
    let schema = Schema::new(write.schema().followed_by(next))?;
    write.push_action(LogAction::Alter(Arc::new(schema))).await
}

/// Marks a table to be copied again. The slot must keep the log since `from`.
pub(super) fn copy_again(table: MirroredTable, from: Lsn, cause: String) -> MirroredTable {
    tracing::info!(table = table.name, cause, "a mirrored table is copied again");
    let stage = Stage::Copying { from, done: None };
    MirroredTable { stage, resyncs: table.resyncs + 1, resync_cause: Some(cause), ..table }
}

pub(super) fn stop(table: MirroredTable, cause: String, is_upstream: bool) -> MirroredTable {
    tracing::warn!(table = table.name, cause, "a mirror does not follow a table");
    MirroredTable { stage: Stage::Stopped { cause, is_upstream }, ..table }
}

impl<'a> Session<'a> {
    /// Connects, and begins the RESYNCs that are due. That commit also fences any earlier session.
    pub async fn open(mirror: &'a Mirror) -> Result<Self> {
        let (record, world) = (&mirror.record, &mirror.node.world);
        let database = world.databases.connect(record).await?;
        let progress = world.catalog.mirror_progress(record.id).await?;
        mirror.refresh().await?;
        let (mut changes, MirrorCursor { generation, position, .. }) =
            (Changes::default(), progress.cursor.clone());
        for (key, table) in
            progress.tables.iter().filter(|it| mirror.is_resync_due(it.1, generation))
        {
            let afresh = MirroredTable { fallbacks: BTreeMap::new(), ..table.clone() };
            let again =
                |_| copy_again(afresh, position.unwrap_or_default(), "RESYNC was run".to_owned());
            changes.tables.insert(key.clone(), mirror.table(&table.name).map(again));
        }
        let (turn, copy_is_due, rewind_is_due) = Default::default();
        let session = Self {
            mirror,
            database,
            progress: Mutex::new(progress),
            turn,
            copy_is_due,
            rewind_is_due,
        };
        let claim = |cursor: &mut MirrorCursor| {
            cursor.position.take_if(|_| record.resync > generation);
            cursor.generation = record.generation;
        };
        session.commit(changes, claim).await.map(|()| session)
    }

    pub fn position(&self) -> Lsn {
        self.progress.lock().cursor.position.unwrap_or_default()
    }

    /// Returns the table here of one that is being copied or followed.
    pub fn table(&self, entry: &MirroredTable) -> Result<Arc<Table>> {
        self.mirror.table(&entry.name).ok_or_else(Error::outdated)
    }

    /// Stops a table for a cause that lies here, and not in the source.
    pub fn stop_here(&self, table: MirroredTable, cause: &str) -> MirroredTable {
        let own = table.name[self.mirror.record.name.len() + 1..].replace('"', "\"\"");
        let advice = format!("Once that is fixed: {} RESYNC TABLE \"{own}\"", self.mirror.alter());
        stop(table, format!("{cause}. {advice}"), false)
    }

    pub async fn set_table(&self, key: &UpstreamName, table: MirroredTable) -> Result<()> {
        let tables = [(key.clone(), Some(table))].into();
        self.commit(Changes { tables, ..Changes::default() }, |_| {}).await
    }

    /// The commit is conditional on the cursor, because a session that was fenced sees the slot move without it.
    pub async fn fail(&self, cause: String) -> Result<()> {
        let record = self.mirror.record.clone();
        let failed = MirrorRecord {
            state: MirrorState::Failed(cause),
            generation: record.generation + 1,
            ..record
        };
        let mut change = CatalogChange::SetMirror(failed);
        self.mirror.node.encrypt_passwords(&mut change)?;
        self.commit(Changes { definitions: vec![change], ..Changes::default() }, |_| {}).await?;
        self.mirror.node.definitions_changed.notify_one();
        Ok(())
    }

    /// Makes each changed table's schema say what its stage means for queries.
    async fn mark_tables(&self, Changes { writes, tables, .. }: &mut Changes) -> Result<()> {
        for entry in tables.values().flatten() {
            let Some(table) = self.mirror.table(&entry.name) else { continue };
            let state = match entry.stage {
                Stage::Copying { .. } | Stage::CatchingUp { .. } => MirroredState::Copying,
                Stage::Following => MirroredState::Following,
                Stage::Stopped { .. } => MirroredState::Stopped,
            };
            let (_, write) = writes
                .entry(table.id())
                .or_insert_with(|| (table.handle.clone(), write_to(&table)));
            let mut next = write.schema().definition().clone();
            next.mirrored = next.mirrored.map(|it| Mirrored {
                state,
                is_complete: it.is_complete || state == MirroredState::Following,
                ..it
            });
            alter(write, next).await?;
        }
        writes.retain(|_, (_, write)| !write.is_empty());
        Ok(())
    }

    pub async fn commit(
        &self,
        mut changes: Changes,
        advance: impl FnOnce(&mut MirrorCursor),
    ) -> Result<()> {
        let (Mirror { node, writer, record, .. }, _turn) = (self.mirror, self.turn.lock().await);
        self.mark_tables(&mut changes).await?;
        let Changes { writes, tables, definitions } = changes;
        let mut cursor = self.progress.lock().cursor.clone();
        cursor.sequence += 1;
        advance(&mut cursor);
        let commit = MirrorCommit { id: record.id, generation: record.generation, cursor, tables };
        let alters = writes.values().any(|(_, write)| write.is_altering());
        commit_together(
            node,
            writer,
            writes.into_values().collect(),
            (definitions, Some(commit.clone())),
            None,
        )
        .await?;
        // The other task must not see a table's new stage before its new schema.
        if alters {
            self.mirror.refresh().await?;
        }
        let mut progress = self.progress.lock();
        progress.cursor = commit.cursor;
        for (key, table) in commit.tables {
            if let Some(MirroredTable { stage: Stage::Copying { .. }, .. }) = table {
                self.copy_is_due.notify_one();
            }
            progress.tables.remove(&key);
            progress.tables.extend(table.map(|table| (key, table)));
        }
        Ok(())
    }
}

impl Mirror {
    /// Whether a RESYNC of this table was run after a generation.
    pub(super) fn is_resync_due(&self, table: &MirroredTable, after: u64) -> bool {
        self.record.resync.max(self.record.table_resyncs.get(&table.name).copied().unwrap_or(0))
            > after
    }
}
