//! The dropped tables that are kept for the length of their histories.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use futures::future::OptionFuture;
use keelstore_catalog::{CatalogChange, HistoryFilter, HistoryPiece, Securable, TableRecord};
use keelstore_core::{Error, ErrorKind, Micros, Result, TableId};

use super::{Engine, EngineState, check_name};

#[derive(Clone, Debug)]
pub struct DroppedTable {
    pub name: String,
    pub dropped_at: Micros,
    pub kept_until: Micros,
    pub record: TableRecord,
}

impl EngineState {
    /// In the order in which they were dropped.
    fn dropped_tables(&self) -> Vec<DroppedTable> {
        let all = self.running.lock().definitions.clone();
        let mut dropped = Vec::from_iter(all.tables.dropped().map(|(name, record)| {
            let kept = i64::try_from(record.schema.history.as_micros()).unwrap_or(i64::MAX);
            DroppedTable {
                name: name.was.to_owned(),
                dropped_at: name.at,
                kept_until: Micros(name.at.0.saturating_add(kept)),
                record: record.clone(),
            }
        }));
        dropped.sort_by_key(|it| it.dropped_at);
        dropped
    }
}

impl Engine {
    pub fn dropped_tables(&self) -> Vec<DroppedTable> {
        self.inner.dropped_tables()
    }

    /// Brings back the table of this name that was dropped last, under the name `to`.
    pub async fn undrop_table(&self, name: &str, to: &str) -> Result<()> {
        check_name(to)?;
        let dropped = self.dropped_tables().into_iter().rfind(|it| it.name == name);
        let TableRecord { id, name, schema, .. } =
            dropped.ok_or_else(|| Error::not_found("dropped table", name))?.record;
        if self.names().has_relation(to) {
            return Err(Error::already_exists("table", to)
                .at("rename the present one, or add AS and another name"));
        }
        let names = self.names();
        for view in schema.views.iter().map(|it| &it.name) {
            let place = "its materialized view comes back too";
            if names.has_relation(view) {
                return Err(Error::already_exists("view", view).at(place));
            } else if let Some((schema, _)) = view.split_once('.')
                && names.objects.split(view).1 == view
            {
                return Err(Error::not_found("schema", schema).at(place));
            }
        }
        self.inner.change(CatalogChange::RenameTables(vec![(id, name, to.to_owned())])).await?;
        let definition = names.with_present_enums(schema.definition().clone());
        if schema.read_only
            || definition
                .columns
                .iter()
                .map(|it| &it.modifier)
                .eq(schema.columns.iter().map(|it| &it.modifier))
        {
            return Ok(());
        }
        self.transact(async |it| it.alter_table(&self.table(to)?, definition).await).await
    }
}

/// The sizes of the dropped tables' files, which no longer change.
#[derive(Default)]
pub(super) struct DroppedSizes(BTreeMap<TableId, u64>);

async fn size_of_files(engine: &EngineState, table: TableId) -> Result<u64> {
    let catalog = &engine.node.world.catalog;
    let (mut checkpoints, mut log) = (catalog.table_state(table).await?.checkpoints, 0);
    for (_, piece) in catalog.history(table, HistoryFilter::After(0)).await?.pieces {
        match piece {
            HistoryPiece::Base(base) => checkpoints.extend(base.checkpoints),
            HistoryPiece::Log(archived) => log += archived.bytes,
            HistoryPiece::End { .. } => {}
        }
    }
    let segments = BTreeMap::from_iter(
        checkpoints.iter().flat_map(|it| &it.segments).map(|it| (it.file, it.bytes)),
    );
    Ok(log + segments.into_values().sum::<u64>())
}

impl DroppedSizes {
    /// Removes the tables whose time is up. On one machine, the oldest also go while they take more of the disk than is left for writes.
    pub async fn purge_due(&mut self, engine: &EngineState) -> Result<()> {
        let (node, dropped) = (&engine.node, engine.dropped_tables());
        self.0.retain(|id, _| dropped.iter().any(|it| it.record.id == *id));
        for DroppedTable { record, .. } in dropped.iter().filter(|_| node.cluster.is_none()) {
            if let Entry::Vacant(size) = self.0.entry(record.id) {
                size.insert(size_of_files(engine, record.id).await?);
            }
        }
        for DroppedTable { name, kept_until, record, .. } in
            dropped.into_iter().filter(|_| node.is_leader())
        {
            if kept_until > node.world.clock.now() {
                if self.0.values().sum::<u64>() <= node.storage.spare_disk_bytes() {
                    continue;
                }
                tracing::warn!(
                    table = name,
                    "a dropped table is removed, because the disk is short of space"
                );
            }
            self.0.remove(&record.id);
            let all = engine.running.lock().definitions.clone();
            let forget = all.privileges_change(&Securable::Table(record.id), Default::default());
            match node
                .change(CatalogChange::DropTable {
                    id: record.id,
                    name: record.name,
                    cascade: true,
                })
                .await
            {
                Err(error) if error.kind != ErrorKind::Outdated => return Err(error),
                Err(_) => {}
                // A record that stays does no harm, since no other table gets its id.
                Ok(()) => drop(OptionFuture::from(forget.map(|it| node.change(it))).await),
            }
            node.definitions_changed.notify_one();
        }
        Ok(())
    }
}
