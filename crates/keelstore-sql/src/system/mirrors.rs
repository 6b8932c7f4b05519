//! `system.mirrors` and `system.mirror_tables`

use std::sync::Arc;

use keelstore_catalog::MirrorState;
use keelstore_core::ColumnType::{BigInt, Double, Text};
use keelstore_core::{Result, Value};
use keelstore_engine::{Engine, MirrorStatus, MirroredTableStatus, Table};

use super::{HIDDEN_ERROR, Page};
use crate::client::Client;
use crate::common::rows::{Columns, count, text};

pub(super) const COLUMNS: &Columns = &[
    ("name", Text),
    ("state", Text),
    ("lag_seconds", Double),
    ("lag_bytes", BigInt),
    ("retained_bytes", BigInt),
    ("tables", BigInt),
    ("copying_tables", BigInt),
    ("stopped_tables", BigInt),
    ("error", Text),
    ("lsn", Text),
    ("slot", Text),
    ("publication", Text),
    ("source_url", Text),
    ("node", Text),
];

pub(super) const TABLE_COLUMNS: &Columns = &[
    ("mirror", Text),
    ("table_name", Text),
    ("source_table", Text),
    ("state", Text),
    ("error", Text),
    ("omitted_columns", Text),
    ("resyncs", BigInt),
    ("resync_cause", Text),
];

pub(super) async fn rows(client: Arc<Client>) -> Result<Page> {
    let (engine, access) = (&client.engine, client.access(client.engine.names()));
    if access.rights.role.is_none() {
        return Ok(Page::new());
    }
    let row = |status: &MirrorStatus| {
        let (definition, tables) = (&status.record.definition, status.tables.iter());
        let error = match &status.record.state {
            MirrorState::Failed(cause) => Some(cause),
            _ => status.outage.as_ref(),
        };
        let is_hidden = |table: &Arc<Table>| {
            access.defined.objects.split(table.name()).0 == status.record.name
                && access.is_restricted(table)
        };
        let error = error.map(|it| {
            if access.defined.tables.values().any(is_hidden) { HIDDEN_ERROR } else { it }
        });
        let cells = [
            Some(text(&status.record.name)),
            Some(text(status.state())),
            status.lag_seconds(engine.now()).map(Value::Float),
            status.lag_bytes().map(count),
            status.slot.map(|slot| count(slot.retained_bytes)),
            Some(count(tables.len() as u64)),
            Some(count(tables.clone().filter(|it| it.is_being_copied()).count() as u64)),
            Some(count(tables.filter_map(MirroredTableStatus::error).count() as u64)),
            error.map(text),
            status.position.map(text),
            Some(text(&definition.slot)),
            Some(text(definition.publication.as_ref().unwrap_or(&definition.slot))),
            Some(text(&definition.url)),
            status.node.as_ref().map(text),
        ];
        cells.map(|cell| cell.unwrap_or(Value::Null)).into()
    };
    Ok(engine.mirrors(true).await?.iter().map(row).collect())
}

pub(super) async fn table_rows(engine: Arc<Engine>) -> Result<Page> {
    let row = |mirror: &MirrorStatus, status: &MirroredTableStatus| {
        let MirroredTableStatus { source: (schema, name), table, .. } = status;
        let cells = [
            Some(text(&mirror.record.name)),
            Some(text(&table.name)),
            Some(text(format!("{schema}.{name}"))),
            Some(text(status.state())),
            status.error().map(text),
            (!table.upstream.omitted.is_empty()).then(|| text(table.upstream.omitted.join(", "))),
            Some(count(table.resyncs)),
            table.resync_cause.as_ref().map(text),
        ];
        cells.map(|cell| cell.unwrap_or(Value::Null)).into()
    };
    let all = engine.mirrors(false).await?;
    Ok(all
        .iter()
        .flat_map(|mirror| mirror.tables.iter().map(move |table| row(mirror, table)))
        .collect())
}
