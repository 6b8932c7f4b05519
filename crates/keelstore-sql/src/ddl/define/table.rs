//! Builds a table's definition from CREATE TABLE and ALTER TABLE.

use datafusion::sql::sqlparser::ast::Expr;
use keelstore_core::{
    Column, ColumnDefault, ColumnId, ColumnType, Error, Grain, Late, PartitionBy, Result,
    TableDefinition, Upsert, Value,
};

use keelstore_formats::choose;

use super::{flag, number, unknown_option};
use crate::parser::{CreateTable, Edit};
use crate::planner::cells::constant;
use crate::planner::query::Planner;

const FIXED: [&str; 5] = ["upsert", "version", "late", "partition_by", "shards"];
const ALTERABLE: [&str; 5] = ["tombstone_ttl", "sort_by", "retention", "replicas", "read_only"];
pub(super) const UPSERTS: [(&str, Upsert); 4] = [
    ("none", Upsert::None),
    ("full", Upsert::Full),
    ("partial", Upsert::Partial),
    ("first", Upsert::First),
];

pub(crate) async fn table(planner: &Planner, create: &CreateTable) -> Result<TableDefinition> {
    let mut table = match &create.like {
        Some(like) => planner.names.table_named(like)?.schema().afresh(),
        None => declared(planner, create).await?,
    };
    for (name, value) in &create.options {
        set(&mut table, name, value)?;
    }
    Ok(table)
}

async fn declared(planner: &Planner, create: &CreateTable) -> Result<TableDefinition> {
    let mut table = TableDefinition::new(Vec::new());
    for declared in &create.columns {
        table.columns.push(column(planner, declared).await?);
    }
    let key =
        create.key.iter().map(|name| id_of(&table, name).map_err(|error| error.at("PRIMARY KEY")));
    (table.key, table.nulls_not_distinct) =
        (key.collect::<Result<_>>()?, create.nulls_not_distinct);
    table.upsert =
        match (table.key.is_empty(), table.columns.iter().any(|column| column.merge.is_some())) {
            (true, _) => Upsert::None,
            (false, true) => Upsert::Partial,
            (false, false) => Upsert::Full,
        };
    Ok(table)
}

pub(crate) async fn edit(
    planner: &Planner,
    table: &mut TableDefinition,
    edit: &Edit,
) -> Result<()> {
    match edit {
        Edit::Add { column: declared, if_not_exists } => match table.id_of(&declared.0.name) {
            Ok(_) if *if_not_exists => Ok(()),
            _ => table.add_column(column(planner, declared).await?, planner.now()),
        },
        Edit::Drop { column, if_exists } if *if_exists && table.id_of(column).is_err() => Ok(()),
        Edit::Drop { column, .. } => table.drop_column(column),
        Edit::Widen { column, to } => {
            // A number would lose its trailing zeros on the way to TEXT, unlike in a cast.
            if *to == ColumnType::Text
                && table.columns.iter().any(|it| it.name == *column && it.ty != *to)
            {
                return Err(Error::unsupported(format!(
                    "column {column:?} cannot become TEXT; build a new table and SWAP them"
                )));
            }
            table.widen_column(column, to.clone())
        }
        Edit::Rename { column, to } => table.rename_column(column, to),
        Edit::Set(options) => options.iter().try_for_each(|(name, value)| {
            if FIXED.contains(&name.as_str()) {
                return Err(Error::invalid(format!(
                    "{name} cannot be altered; build a new table and SWAP them"
                )));
            } else if !ALTERABLE.contains(&name.as_str()) {
                return Err(unknown_option(name, &ALTERABLE));
            }
            set(table, name, value)
        }),
    }
}

/// Finds the column that an option names. The name may be in any case, or in double quotes.
fn id_of(table: &TableDefinition, name: &str) -> Result<ColumnId> {
    let spelled = name.trim();
    let quoted = spelled.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let spellings = [
        name.to_owned(),
        spelled.to_owned(),
        quoted.map_or(spelled.to_ascii_lowercase(), |name| name.replace("\"\"", "\"")),
    ];
    let found = spellings.iter().find_map(|name| table.id_of(name).ok());
    found.ok_or_else(|| Error::invalid(format!("there is no column {spelled:?}")))
}

fn set(table: &mut TableDefinition, name: &str, value: &str) -> Result<()> {
    let wrong = |expected: &str| Error::invalid(format!("{name} cannot be {value:?}; {expected}"));
    let span = || {
        // `humantime` reads `m` as minutes and `M` as months. Mixing them up would lose rows, so
        // both are rejected.
        if value
            .split(|char: char| !char.is_alphabetic())
            .any(|unit| unit.eq_ignore_ascii_case("m"))
        {
            return Err(wrong("write out minutes or months, as in '1 month'"));
        }
        humantime::parse_duration(value).map_err(|_| wrong("write it like '7 days'"))
    };
    let id_of = |column| id_of(table, column).map_err(|error| error.at(name));
    match name {
        "upsert" => table.upsert = choose(name, value, &UPSERTS)?,
        "version" if value.is_empty() => table.version = None,
        "version" => table.version = Some(id_of(value)?),
        "late" => {
            table.late = choose(name, value, &[("merge", Late::Merge), ("drop", Late::Drop)])?
        }
        "tombstone_ttl" => table.tombstone_ttl = span()?,
        "partition_by" if value.is_empty() => table.partition_by = None,
        "partition_by" => {
            let parts = value.trim().strip_suffix(')').and_then(|call| call.split_once('('));
            let (grain, column) = parts.ok_or_else(|| wrong("write it like 'day(column)'"))?;
            let grain = choose(name, grain.trim(), &Grain::BY_NAME)?;
            table.partition_by = Some(PartitionBy { grain, column: id_of(column)? });
        }
        "sort_by" => {
            let mut is_quoted = false;
            let names = value.split_terminator(|char| {
                is_quoted ^= char == '"';
                char == ',' && !is_quoted
            });
            table.sort_by = names.map(id_of).collect::<Result<_>>()?;
        }
        "retention" => table.retention = (!value.is_empty()).then(span).transpose()?,
        "read_only" => table.read_only = flag(name, value)?,
        "shards" => table.shards = number(name, value)?,
        "replicas" => table.replicas = number(name, value)?,
        _ => return Err(unknown_option(name, &[&FIXED[..], &ALTERABLE].concat())),
    }
    Ok(())
}

async fn column(planner: &Planner, (column, default): &(Column, Option<Expr>)) -> Result<Column> {
    let Some(expr) = default else { return Ok(column.clone()) };
    let place = format!("the DEFAULT of column {:?}", column.name);
    let default = evaluate_default(planner, column, expr).await.map_err(|error| error.at(place))?;
    Ok(Column { default, ..column.clone() })
}

async fn evaluate_default(
    planner: &Planner,
    column: &Column,
    expr: &Expr,
) -> Result<Option<ColumnDefault>> {
    let spelled = expr.to_string().to_lowercase();
    let is_today = spelled == "current_date" && column.ty == ColumnType::Date;
    if is_today || ["now()", "current_timestamp", "current_timestamp()"].contains(&spelled.as_str())
    {
        return Ok(Some(ColumnDefault::Now));
    }
    Ok(match constant(planner, expr, &column.ty).await? {
        Value::Null => None,
        value => Some(ColumnDefault::Constant(value)),
    })
}
