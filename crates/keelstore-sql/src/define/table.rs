//! A table's definition, from its CREATE TABLE.

use std::time::Duration;

use datafusion::sql::sqlparser::ast::Expr;
use keelstore_core::{
    Column, ColumnDefault, ColumnId, Error, Late, Result, TableDefinition, Upsert, Value,
};
use keelstore_formats::choose;

use super::unknown_option;
use crate::parse::CreateTable;
use crate::query::Planner;
use crate::write::constant;

const OPTIONS: [&str; 6] = ["upsert", "version", "late", "tombstone_ttl", "shards", "replicas"];
pub(super) const UPSERTS: [(&str, Upsert); 4] = [
    ("none", Upsert::None),
    ("full", Upsert::Full),
    ("partial", Upsert::Partial),
    ("first", Upsert::First),
];
pub(super) const DEFAULT_TOMBSTONE_TTL: Duration = Duration::from_hours(7 * 24);
const DEFAULT_SHARDS: u32 = 4;

pub(crate) async fn table(planner: &Planner, create: &CreateTable) -> Result<TableDefinition> {
    let mut columns = Vec::new();
    for (column, default) in &create.columns {
        let mut column = column.clone();
        if let Some(expr) = default {
            let place = format!("the DEFAULT of column {:?}", column.name);
            column.default =
                evaluate_default(planner, &column, expr).await.map_err(|e| e.at(place))?;
        }
        columns.push(column);
    }
    let id_of = |name: &String| -> Result<ColumnId> {
        let named = |name: &str| columns.iter().find(|column| column.name == name);
        let found = named(name).or_else(|| named(&name.to_ascii_lowercase()));
        found
            .map(|column| column.id)
            .ok_or_else(|| Error::invalid(format!("there is no column {name:?}")))
    };
    let key = create
        .key
        .iter()
        .map(id_of)
        .collect::<Result<Vec<_>>>()
        .map_err(|e| e.at("PRIMARY KEY"))?;
    let mut upsert = match (key.is_empty(), columns.iter().any(|column| column.merge.is_some())) {
        (true, _) => Upsert::None,
        (false, true) => Upsert::Partial,
        (false, false) => Upsert::Full,
    };
    let (mut version, mut late) = (None, Late::Merge);
    let (mut shards, mut tombstone_ttl) = (DEFAULT_SHARDS, DEFAULT_TOMBSTONE_TTL);
    for (name, value) in &create.options {
        let wrong =
            |expected: &str| Error::invalid(format!("{name} cannot be {value:?}; {expected}"));
        match name.as_str() {
            "upsert" => upsert = choose(name, value, &UPSERTS)?,
            "version" => version = Some(id_of(value).map_err(|error| error.at(name))?),
            "late" => late = choose(name, value, &[("merge", Late::Merge), ("drop", Late::Drop)])?,
            "tombstone_ttl" => {
                tombstone_ttl = humantime::parse_duration(value)
                    .map_err(|_| wrong("write it like '7 days'"))?;
            }
            "shards" => shards = value.parse().map_err(|_| wrong("it takes a number"))?,
            "replicas" if value == "1" => {}
            "replicas" => return Err(wrong("one machine holds one replica")),
            _ => return Err(unknown_option(name, &OPTIONS)),
        }
    }
    Ok(TableDefinition { columns, key, version, upsert, late, shards, tombstone_ttl })
}

async fn evaluate_default(
    planner: &Planner,
    column: &Column,
    expr: &Expr,
) -> Result<Option<ColumnDefault>> {
    let spelled = expr.to_string().to_lowercase();
    let is_today = spelled == "current_date" && column.ty == keelstore_core::ColumnType::Date;
    if is_today || ["now()", "current_timestamp", "current_timestamp()"].contains(&spelled.as_str())
    {
        return Ok(Some(ColumnDefault::Now));
    }
    Ok(match constant(planner, expr, &column.ty).await? {
        Value::Null => None,
        value => Some(ColumnDefault::Constant(value)),
    })
}
