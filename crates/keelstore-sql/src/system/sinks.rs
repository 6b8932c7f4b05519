//! `system.sinks`

use std::sync::Arc;

use keelstore_catalog::SinkTarget;
use keelstore_core::ColumnType::{BigInt, Double, Text};
use keelstore_core::{Result, Value};
use keelstore_engine::{Engine, SinkStatus};

use super::Page;
use crate::common::rows::{Columns, count, text};

pub(super) const COLUMNS: &Columns = &[
    ("name", Text),
    ("state", Text),
    ("position", BigInt),
    ("lag", BigInt),
    ("metadata_location", Text),
    ("error", Text),
    ("lag_seconds", Double),
    ("table_name", Text),
    ("kind", Text),
    ("target", Text),
    ("node", Text),
];

pub(super) async fn rows(engine: Arc<Engine>) -> Result<Page> {
    let row = |status: &SinkStatus| {
        let (kind, target) = match &status.record.target {
            SinkTarget::Iceberg(own) => {
                ("iceberg", own.catalog.as_ref().map(|it| &it.table).or(own.url.as_ref()))
            }
            SinkTarget::Kafka(own) => ("kafka", Some(&own.address.topic)),
        };
        let cells = [
            Some(text(&status.name)),
            Some(text(status.state())),
            status.position().map(|it| count(it.0)),
            status.lag().map(count),
            status.record.progress.as_ref().and_then(|it| it.metadata_location.as_ref()).map(text),
            status.error().map(text),
            status.lag_seconds(engine.now()).map(Value::Float),
            status.source.as_ref().map(text),
            Some(text(kind)),
            target.map(text),
            status.node.as_ref().map(text),
        ];
        cells.map(|cell| cell.unwrap_or(Value::Null)).into()
    };
    Ok(engine.sinks().await?.iter().map(row).collect())
}
