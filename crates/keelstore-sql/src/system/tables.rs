//! The rows that describe tables, their columns and their segments.

use std::sync::Arc;

use keelstore_catalog::Securable;
use keelstore_core::{Result, Upsert, Value};
use keelstore_engine::{DroppedTable, Names, ShardStatus, Table};

use super::Page;
use crate::client::{Client, sequence_name};
use crate::common::rows::{count, text};
use crate::parser::{show_default, show_stored_name, show_text, show_type};

pub(super) async fn describe(table: &Table) -> Result<(u64, Vec<ShardStatus>)> {
    let pinned = table.inspect().await?;
    Ok((pinned.position.0, pinned.describe().await?))
}

pub(super) fn all(names: &Names) -> Vec<Arc<Table>> {
    names.tables.values().cloned().collect()
}

/// Returns a table's row of `system.tables`. A table that is out of service shows its error, and
/// does not prevent the others from being listed.
pub(super) async fn table_row(table: Arc<Table>) -> Result<Page> {
    let mut row = vec![text(table.name())];
    match describe(&table).await {
        Ok((position, shards)) => {
            let sum = |of: fn(&ShardStatus) -> u64| count(shards.iter().map(of).sum());
            row.extend([
                count(position),
                count(shards.iter().map(|shard| shard.horizon.0).max().unwrap_or(0)),
                sum(|shard| shard.rows),
                sum(ShardStatus::row_bytes),
                sum(|shard| shard.index_bytes),
                sum(|shard| shard.events),
                sum(|shard| shard.dropped_events),
                count(shards.iter().map(|shard| shard.truncated_at.0).max().unwrap_or(0)),
                Value::Null,
            ]);
        }
        Err(error) => row.extend(std::iter::repeat_n(Value::Null, 8).chain([text(error)])),
    }
    let reach = table.history_reach().await.ok();
    row.push(reach.and_then(|it| it.since).map_or(Value::Null, |since| Value::Integer(since.0)));
    row.push(reach.map_or(Value::Null, |it| count(it.bytes)));
    Ok(vec![row])
}

pub(super) async fn segment_rows(table: Arc<Table>) -> Result<Page> {
    let mut rows = Page::new();
    for shard in describe(&table).await.map(|(_, shards)| shards).unwrap_or_default() {
        rows.extend(shard.segments.iter().map(|segment| {
            vec![
                text(table.name()),
                count(shard.shard.0.into()),
                text(segment.file),
                count(segment.rows),
                count(segment.live_rows),
                count(segment.bytes),
            ]
        }));
    }
    Ok(rows)
}

pub(super) fn column_rows(names: &Names, table: Arc<Table>) -> Result<Page> {
    let (schema, mut rows) = (table.schema(), Page::new());
    for (nth, column) in schema.columns.iter().enumerate() {
        let is_key = schema.key_columns().contains(&nth);
        let is_merged = schema.upsert == Upsert::Partial && !schema.identifies(nth);
        let is_required = column.not_null || is_key && !schema.nulls_not_distinct;
        rows.push(vec![
            text(table.name()),
            text(&column.name),
            count(nth as u64 + 1),
            text(show_type(&names.objects, column)),
            Value::Boolean(is_key),
            Value::Boolean(schema.version_column() == Some(nth)),
            Value::Boolean(!is_required),
            if is_merged { text(schema.rule(nth)) } else { Value::Null },
            column
                .sequence()
                .map(|_| {
                    format!(
                        "nextval({})",
                        show_text(&show_stored_name(&names.objects, &sequence_name(&table, nth)))
                    )
                })
                .or(show_default(column)?)
                .map_or(Value::Null, text),
        ]);
    }
    Ok(rows)
}

pub(super) fn dropped_rows(client: &Client) -> Page {
    let row = |it: DroppedTable| {
        vec![text(it.name), Value::Integer(it.dropped_at.0), Value::Integer(it.kept_until.0)]
    };
    let (rights, names) = (client.rights(), client.engine.names());
    let is_visible = |it: &DroppedTable| {
        rights.has_any(names.objects.privileges(&Securable::Table(it.record.id)))
    };
    client.engine.dropped_tables().into_iter().filter(is_visible).map(row).collect()
}
