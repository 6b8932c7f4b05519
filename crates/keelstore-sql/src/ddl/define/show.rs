//! SHOW CREATE TABLE. Running the statement that it returns creates the same table.

use std::time::Duration;

use keelstore_core::{Column, ColumnType, Grain, Late, Result, TableDefinition};
use keelstore_engine::Table;

use super::table::UPSERTS;
use crate::common::rows::{Rows, text};
use crate::parser::{show_default, show_name, show_text};

/// Formats a duration in a single unit, if one divides it exactly. `humantime` would write 90 days
/// using months of 30.44 days.
fn span(span: Duration) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second")];
    let fits = |(seconds, _): &(u64, _)| {
        span.subsec_nanos() == 0 && span.as_secs().is_multiple_of(*seconds)
    };
    match units.into_iter().find(fits).map(|(seconds, unit)| (span.as_secs() / seconds, unit)) {
        Some((1, unit)) => format!("1 {unit}"),
        Some((count, unit)) => format!("{count} {unit}s"),
        // Table options reject the unit `m` as ambiguous, so write `min`.
        None => humantime::format_duration(span).to_string().replace("m ", "min "),
    }
}

fn column(column: &Column) -> Result<String> {
    let mut words = vec![show_name(&column.name), column.ty.to_string()];
    words.extend(column.not_null.then(|| "NOT NULL".to_owned()));
    words.extend(show_default(column)?.map(|value| format!("DEFAULT {value}")));
    words.extend(column.merge.map(|rule| format!("MERGE {rule}")));
    Ok(words.join(" "))
}

pub(crate) fn show_table(table: &Table) -> Result<Rows> {
    let schema = table.schema();
    let mut lines = schema.columns.iter().map(column).collect::<Result<Vec<_>>>()?;
    let mut options = Vec::new();
    if schema.is_keyed() {
        let key: Vec<_> =
            schema.key_columns().iter().map(|&c| show_name(&schema.columns[c].name)).collect();
        let nulls = if schema.nulls_not_distinct { " NULLS NOT DISTINCT" } else { "" };
        lines.push(format!("PRIMARY KEY ({}){nulls}", key.join(", ")));
        let upsert = UPSERTS.iter().find(|(_, upsert)| *upsert == schema.upsert);
        options.extend(upsert.map(|(word, _)| format!("upsert = '{word}'")));
    }
    options.extend(
        schema
            .version_column()
            .map(|c| format!("version = {}", show_text(&schema.columns[c].name))),
    );
    options.extend((schema.late == Late::Drop).then(|| "late = 'drop'".to_owned()));
    if schema.tombstone_ttl != TableDefinition::new(Vec::new()).tombstone_ttl {
        options.push(format!("tombstone_ttl = '{}'", span(schema.tombstone_ttl)));
    }
    let name_of = |&column: &usize| show_name(&schema.columns[column].name);
    for (word, grain) in Grain::BY_NAME {
        let column = schema
            .time_column()
            .filter(|_| schema.partition_by.is_some_and(|by| by.grain == grain));
        options.extend(
            column.map(|c| {
                format!("partition_by = {}", show_text(&format!("{word}({})", name_of(&c))))
            }),
        );
    }
    options.extend(schema.retention.map(|kept| format!("retention = '{}'", span(kept))));
    if !schema.sort_by.is_empty() {
        let columns: Vec<_> = schema.sort_columns().iter().map(name_of).collect();
        options.push(format!("sort_by = {}", show_text(&columns.join(", "))));
    }
    options.push(format!("shards = {}", schema.shards));
    options.extend((schema.replicas > 1).then(|| format!("replicas = {}", schema.replicas)));
    options.extend(schema.read_only.then(|| "read_only = true".to_owned()));
    let (table, lines, options) =
        (show_name(table.name()), lines.join(",\n  "), options.join(", "));
    let statement = format!("CREATE TABLE {table} (\n  {lines}\n) WITH ({options})");
    Rows::listed(&[("statement", ColumnType::Text)], &[vec![text(statement)]])
}
