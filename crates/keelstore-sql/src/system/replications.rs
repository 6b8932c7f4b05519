//! `system.replications`

use std::sync::Arc;

use keelstore_catalog::{ReplicationState, Upstream};
use keelstore_core::ColumnType::{BigInt, Double, Text};
use keelstore_core::{Micros, Result, Value};
use keelstore_engine::{Engine, ReplicationStatus};

use super::Page;
use crate::common::rows::{Columns, count, text};

pub(super) const COLUMNS: &Columns = &[
    ("name", Text),
    ("table_name", Text),
    ("state", Text),
    ("source_position", BigInt),
    ("lag_seconds", Double),
    ("error", Text),
    ("splits_done", BigInt),
    ("splits", BigInt),
    ("fresh_copies", BigInt),
    ("fresh_copy_cause", Text),
    ("source_url", Text),
    ("source_table", Text),
    ("node", Text),
];

pub(super) async fn rows(engine: Arc<Engine>) -> Result<Page> {
    let statuses = engine.replications().await?;
    Ok(statuses.iter().map(|status| row(status, engine.now())).collect())
}

fn row(status: &ReplicationStatus, now: Micros) -> Vec<Value<'static>> {
    let (state, error) = match &status.state {
        ReplicationState::Running if status.is_copying => ("copying", status.outage.as_ref()),
        ReplicationState::Running => ("running", status.outage.as_ref()),
        ReplicationState::Paused => ("paused", None),
        ReplicationState::Failed(cause) => ("failed", Some(cause)),
        ReplicationState::Promoted => ("promoted", None),
    };
    let (url, table) = match &status.upstream {
        Upstream::Table { server, table } => (&server.url, Some(table)),
        Upstream::Backup { url, .. } => (url, None),
    };
    let cells = [
        Some(text(&status.name)),
        Some(text(&status.table)),
        Some(text(state)),
        status.source_position.map(|position| count(position.0)),
        status.lag_seconds(now).map(Value::Float),
        error.map(text),
        status.splits.map(|(done, _)| count(done)),
        status.splits.map(|(_, all)| count(all)),
        Some(count(status.fresh_copies)),
        status.fresh_copy_cause.as_ref().map(text),
        Some(text(url)),
        table.map(text),
        status.node.as_ref().map(text),
    ];
    cells.map(|cell| cell.unwrap_or(Value::Null)).into()
}
