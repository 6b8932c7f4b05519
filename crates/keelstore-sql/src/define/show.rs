//! SHOW CREATE TABLE. Running its result makes the same table.

use std::time::Duration;

use datafusion::sql::sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{
    Column, ColumnBuilder, ColumnDefault, ColumnType, Grain, Late, Result, TableDefinition, Value,
};
use keelstore_engine::Table;
use keelstore_formats::Shown;

use super::table::UPSERTS;
use crate::Rows;
use crate::rows::text;

pub(crate) fn name(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let is_reserved = ["primary", "constraint", "if", "like"].contains(&name)
        || matches!(Token::make_keyword(name), Token::Word(word)
            if [RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS].iter().any(|list| list.contains(&word.keyword)));
    if is_plain && !is_reserved {
        name.to_owned()
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// In one unit, if one fits: the library would write 90 days with months of 30.44.
fn span(span: Duration) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second")];
    let fits = |(seconds, _): &(u64, _)| {
        span.subsec_nanos() == 0 && span.as_secs().is_multiple_of(*seconds)
    };
    match units.into_iter().find(fits).map(|(seconds, unit)| (span.as_secs() / seconds, unit)) {
        Some((1, unit)) => format!("1 {unit}"),
        Some((count, unit)) => format!("{count} {unit}s"),
        // A bare m would be refused.
        None => humantime::format_duration(span).to_string().replace("m ", "min "),
    }
}

fn literal(value: &Value, ty: &ColumnType) -> Result<String> {
    let text =
        Shown::of_field(&ty.field(""), &ColumnBuilder::collect(ty, [value.clone()]))?.text(0)?;
    let is_bare = match value {
        Value::Float(float) => float.is_finite(),
        _ => ty.is_number() || *ty == ColumnType::Boolean,
    };
    Ok(if is_bare { text } else { quoted(&text) })
}

/// A column's DEFAULT, as it would be written.
pub(crate) fn default(column: &Column) -> Result<Option<String>> {
    Ok(match &column.default {
        None => None,
        Some(ColumnDefault::Now) => Some("now()".to_owned()),
        Some(ColumnDefault::Constant(value)) => Some(literal(value, &column.ty)?),
    })
}

fn column(column: &Column) -> Result<String> {
    let mut words = vec![name(&column.name), column.ty.to_string()];
    words.extend(column.not_null.then(|| "NOT NULL".to_owned()));
    words.extend(default(column)?.map(|value| format!("DEFAULT {value}")));
    words.extend(column.merge.map(|rule| format!("MERGE {rule}")));
    Ok(words.join(" "))
}

pub(crate) fn show_table(table: &Table) -> Result<Rows> {
    let schema = table.schema();
    let mut lines = schema.columns.iter().map(column).collect::<Result<Vec<_>>>()?;
    let mut options = Vec::new();
    if schema.is_keyed() {
        let key: Vec<_> =
            schema.key_columns().iter().map(|&c| name(&schema.columns[c].name)).collect();
        let nulls = if schema.nulls_not_distinct { " NULLS NOT DISTINCT" } else { "" };
        lines.push(format!("PRIMARY KEY ({}){nulls}", key.join(", ")));
        let upsert = UPSERTS.iter().find(|(_, upsert)| *upsert == schema.upsert);
        options.extend(upsert.map(|(word, _)| format!("upsert = '{word}'")));
    }
    options.extend(
        schema.version_column().map(|c| format!("version = {}", quoted(&schema.columns[c].name))),
    );
    options.extend((schema.late == Late::Drop).then(|| "late = 'drop'".to_owned()));
    if schema.tombstone_ttl != TableDefinition::new(Vec::new()).tombstone_ttl {
        options.push(format!("tombstone_ttl = '{}'", span(schema.tombstone_ttl)));
    }
    let name_of = |&column: &usize| name(&schema.columns[column].name);
    for (word, grain) in Grain::BY_NAME {
        let column = schema
            .time_column()
            .filter(|_| schema.partition_by.is_some_and(|by| by.grain == grain));
        options
            .extend(column.map(|c| {
                format!("partition_by = {}", quoted(&format!("{word}({})", name_of(&c))))
            }));
    }
    options.extend(schema.retention.map(|kept| format!("retention = '{}'", span(kept))));
    if !schema.sort_by.is_empty() {
        let columns: Vec<_> = schema.sort_columns().iter().map(name_of).collect();
        options.push(format!("sort_by = {}", quoted(&columns.join(", "))));
    }
    options.push(format!("shards = {}", schema.shards));
    options.extend((schema.replicas > 1).then(|| format!("replicas = {}", schema.replicas)));
    options.extend(schema.read_only.then(|| "read_only = true".to_owned()));
    let (table, lines, options) = (name(table.name()), lines.join(",\n  "), options.join(", "));
    let statement = format!("CREATE TABLE {table} (\n  {lines}\n) WITH ({options})");
    Rows::listed(&[("statement", ColumnType::Text)], &[vec![text(statement)]])
}
