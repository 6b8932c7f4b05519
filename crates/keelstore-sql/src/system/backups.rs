//! `system.backups`

use keelstore_core::ColumnType::{Double, Text, TimestampTz};
use keelstore_core::Value;
use keelstore_engine::{BackupStatus, Engine};

use super::Page;
use crate::common::rows::{Columns, text};

pub(super) const COLUMNS: &Columns = &[
    ("url", Text),
    ("table_name", Text),
    ("schedule_seconds", Double),
    ("backed_up_at", TimestampTz),
    ("error", Text),
];

pub(super) fn rows(engine: &Engine) -> Page {
    let row = |BackupStatus { url, table, record }| {
        let cells = [
            Some(text(url)),
            table.map(text),
            record.schedule.map(|it| Value::Float(it.as_secs_f64())),
            Some(Value::Integer(record.last_at.0)),
            record.error.map(text),
        ];
        cells.map(|it| it.unwrap_or(Value::Null)).into()
    };
    engine.backups().into_iter().map(row).collect()
}
