//! The transactions of RESTORE. A table gets the stored rows of its past, so it merges later events as it would have.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::{
    CatalogChange, LogAction, Privileges, Securable, SinkRecord, SinkState, SourceProgress,
    SourceRecord, SourceState, User, View,
};
use keelstore_core::{
    Chunk, Column, ColumnId, Error, Mirrored, MirroredState, Position, Result, SqlState,
    TableDefinition, TableId,
};

use super::Transaction;
use crate::history;
use crate::read::{self, StoredRows};
use crate::replication::{BackedUpTable, DatabaseBackup};
use crate::table::Table;

/// A table goes back to its past columns and options, but keeps its policies, and those of its indexes and views that fit.
fn definition_then(now: &TableDefinition, then: &TableDefinition) -> Result<TableDefinition> {
    let has_changed = |id: ColumnId| {
        let type_in =
            |columns: &[Column]| columns.iter().find(|it| it.id == id).map(|it| it.ty.clone());
        type_in(&now.columns) != type_in(&then.columns)
    };
    if let Some(view) = now.views.iter().find(|view| view.inputs.iter().any(|it| has_changed(it.1)))
    {
        return Err(SqlState::DependentObjectsStillExist.error(format!(
            "materialized view {:?} reads a column that was different then; drop it first",
            view.name
        )));
    }
    let TableDefinition { shards, replicas, history, revision, views, mut indexes, .. } =
        now.clone();
    indexes.retain(|index| !now.columns.iter().any(|it| index.reads(it.id) && has_changed(it.id)));
    let dropped_id_max = now.columns.iter().map(|it| it.id).fold(now.dropped_id_max, Ord::max);
    let dropped_id_max = if now.columns.iter().any(|it| has_changed(it.id)) {
        dropped_id_max
    } else {
        now.dropped_id_max
    };
    Ok(TableDefinition {
        shards,
        replicas,
        history,
        revision,
        views,
        indexes,
        dropped_id_max,
        read_only: false,
        mirrored: None,
        row_security: now.row_security.clone(),
        ..then.clone()
    })
}

impl Transaction {
    /// Takes a table back to its past, and its sources to where they had read then. They are paused.
    pub async fn restore_in_place(&mut self, table: &Arc<Table>, past: &Table) -> Result<()> {
        let next = self.names()?.with_present_enums(definition_then(&table.schema, &past.schema)?);
        let position = past.past.expect("it is of the past");
        self.truncate(table).await?;
        if next != *table.schema.definition() {
            let schema = table.altered(next)?;
            self.edited = None;
            self.write_to(table)?.push_action(LogAction::Alter(schema)).await?;
        }
        self.rewind_sources(table, position).await?;
        self.put_past(table, past).await
    }

    async fn rewind_sources(&mut self, table: &Table, position: Position) -> Result<()> {
        self.engine.reconcile().await?;
        let (all, mut cursors) = (self.view()?.0, BTreeMap::new());
        let head = table.handle.head().await?;
        // A source that this transaction creates has the id 0.
        let sources =
            Vec::from_iter(all.sources.iter().filter(|it| it.table == table.id() && it.id.0 != 0));
        for source in &sources {
            cursors
                .insert(source.id, self.engine.node.world.catalog.source_cursor(source.id).await?);
        }
        // The cursors were read first, so one whose source has not written since the position is still right.
        let mut before = history::sources_before(
            &table.handle,
            &table.handle.history,
            position,
            sources.iter().map(|it| it.id).collect(),
        )
        .await?;
        for source in sources {
            let cursor = cursors.remove(&source.id).expect("it was read");
            let (progress, fewest_files) =
                before.remove(&source.id).unwrap_or_else(|| (cursor.last_written(), u64::MAX));
            if progress.file_resets != cursor.file_resets && progress.files > 0
                || progress.files > fewest_files.min(cursor.files)
            {
                return Err(Error::invalid(format!(
                    "source {:?} was reset or taken back since, and no longer knows which files it had read then; drop it first, or restore to a new table",
                    source.name
                )));
            } else if let Some(known) = progress.known_through.filter(|it| *it < position) {
                return Err(Error::invalid(format!(
                    "another restore was running at that moment, so it is not known how far source {:?} had read; go back to POSITION {known}",
                    source.name
                )));
            }
            // An entry with no rows carries the record, for a restore that undoes this one.
            let (_, write) = self.writes.get_mut(&table.id()).expect("it was opened");
            write.note_source(
                source.id,
                SourceProgress { known_through: Some(head), ..cursor.last_written() },
            );
            write.push_rows(&write.schema().clone(), Vec::new(), 0, false).await?;
            let paused = SourceRecord { state: SourceState::Paused, ..source.clone() };
            self.change(CatalogChange::RewindSource(paused, Box::new(cursor.rewound(progress))))?;
        }
        Ok(())
    }

    /// Creates a table from the past of another. `definition` must have the columns of `past`.
    pub async fn restore_as(
        &mut self,
        name: &str,
        definition: TableDefinition,
        past: &Table,
    ) -> Result<()> {
        let definition = self.names()?.with_present_enums(definition);
        self.create_table(name, definition).await?;
        let table = self.table(name)?;
        table.wait_for_admission().await?;
        self.write_to(&table)?;
        self.put_past(&table, past).await
    }

    /// Gives a database's restored tables their names in place of `working_names`, and creates the rest of it.
    pub(in crate::api) async fn finish_restore(
        &mut self,
        database: &DatabaseBackup,
        working_names: &[String],
    ) -> Result<()> {
        for (name, object) in &database.objects {
            if self.names()?.objects.get(object.kind(), name).is_none() {
                self.set_object(object.kind(), name, Some(object.clone()))?;
            }
        }
        let (mut ids, mut renames) = (BTreeMap::new(), Vec::new());
        for (table, working_name) in database.tables.iter().zip(working_names) {
            let id = self.table(working_name)?.id();
            ids.insert(table.id.0, id.0);
            renames.push((id, working_name.clone(), table.name.clone()));
        }
        if !renames.is_empty() {
            self.change(CatalogChange::RenameTables(renames))?;
        }
        for (name, view) in &database.views {
            // No table here has the id 0, and the view stays one that has outlived a table.
            let here =
                |id: &u64| ids.get(id).copied().unwrap_or(if *id >> 63 == 1 { *id } else { 0 });
            self.create_view(
                name,
                View { first_read: view.first_read.iter().map(here).collect(), ..view.clone() },
                false,
            )?;
        }
        let mut users = Vec::from_iter(database.users.clone());
        users.sort_by_key(|(_, user)| std::cmp::Reverse(user.role));
        for (name, user) in &users {
            self.create_user(name, User { member_of: BTreeMap::new(), ..user.clone() })?;
        }
        for (name, user) in users.into_iter().filter(|it| !it.1.member_of.is_empty()) {
            self.alter_user(&name, |new| {
                new.member_of = user.member_of;
                Ok(())
            })?;
        }
        for (key, privileges) in &database.privileges {
            let object = match Securable::of_key(key) {
                Some(Securable::Table(id)) => {
                    ids.get(&id.0).map(|&id| Securable::Table(TableId(id)))
                }
                other => other,
            };
            // A schema that has privileges here already keeps them.
            if let Some(object) = object
                && self.names()?.objects.privileges(&object) == object.initial()
            {
                self.set_privileges(&object, Privileges::clone(privileges))?;
            }
        }
        for (name, sink) in &database.sinks {
            // The target has moved on, and positions are counted anew, so the sink delivers all rows when it is resumed.
            let Some(&table) = ids.get(&sink.table.0) else { continue };
            let (id, table) = (self.engine.node.random_source_id(), TableId(table));
            let sink = SinkRecord {
                id,
                table,
                state: SinkState::Paused,
                generation: 0,
                resyncs: 1,
                progress: None,
                ..sink.clone()
            };
            self.change(CatalogChange::set_sink(name, None, Some(sink)))?;
        }
        for (mirror, _) in &database.mirrors {
            self.create_mirror(mirror.clone())?;
        }
        for BackedUpTable { name, mirror, is_following, .. } in &database.tables {
            let Some(mirror) = mirror.clone() else { continue };
            let (table, state) = (
                self.table(name)?,
                if *is_following { MirroredState::Following } else { MirroredState::Copying },
            );
            let mirrored = Some(Mirrored { mirror, state, is_complete: true });
            let schema =
                table.altered(TableDefinition { mirrored, ..table.schema.definition().clone() })?;
            self.write_to(&table)?.push_action(LogAction::Alter(schema)).await?;
        }
        self.edited = None;
        Ok(())
    }

    async fn put_past(&mut self, table: &Table, past: &Table) -> Result<()> {
        past.check_complete()?;
        let pinned = read::pin_past(&past.handle, past.past.expect("it is of the past")).await?;
        let (_, write) = self.writes.get_mut(&table.id()).expect("it was opened");
        let schema = write.schema().clone();
        let mut cut_offs = pinned.state.cut_offs;
        if schema.retention != past.schema.retention {
            cut_offs.retained_from = keelstore_core::CutOffs::default().retained_from;
        }
        write.push_action(LogAction::SetCutOffs(cut_offs)).await?;
        let mut rows = StoredRows::open(&past.handle, &pinned, Position(0)).await?;
        rows.schema = schema.clone();
        let put = async {
            while let Some((mut chunks, bytes)) = rows.next().await? {
                if !schema.is_keyed() {
                    chunks = chunks.into_iter().map(Chunk::with_copied_ids).collect();
                }
                table.handle.check_capacity(bytes)?;
                write.push_rows(&schema, chunks, bytes, true).await?;
            }
            Ok(())
        };
        let put = put.await;
        rows.close().await;
        put
    }
}
