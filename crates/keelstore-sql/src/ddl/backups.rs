//! Runs the statements on backups: parses their options and calls the engine.

use std::time::Duration;

use datafusion::sql::sqlparser::ast::Expr;
use keelstore_core::ColumnType::{BigInt, Text, TimestampTz};
use keelstore_core::{Error, Micros, Result, Value};
use keelstore_engine::{
    BackupOptions, BackupSummary, CheckedBackup, Engine, KeptBackup, Moment, ReplicationOptions,
};

use super::define::{duration, flag, number, unknown_option};
use super::replications::set_table;
use crate::common::rows::{Columns, Rows, count, text};
use crate::parser::{BackupStatement, Name, Options};
use crate::planner::cells;
use crate::planner::query::Planner;

const OF_A_TABLE: &Columns =
    &[("position", BigInt), ("uploaded_rows", BigInt), ("uploaded_bytes", BigInt)];
const OF_A_DATABASE: &Columns = &[
    ("table_name", Text),
    ("position", BigInt),
    ("uploaded_rows", BigInt),
    ("uploaded_bytes", BigInt),
];
const KEPT: &Columns = &[
    ("number", BigInt),
    ("backed_up_at", TimestampTz),
    ("tables", BigInt),
    ("position", BigInt),
    ("error", Text),
];
const CHECKED: &Columns =
    &[("table_name", Text), ("position", BigInt), ("files", BigInt), ("bytes", BigInt)];

pub(crate) fn columns(statement: &BackupStatement) -> Option<&'static Columns> {
    match statement {
        BackupStatement::BackUp { table: Some(_), .. } => Some(OF_A_TABLE),
        BackupStatement::BackUp { table: None, .. } => Some(OF_A_DATABASE),
        BackupStatement::Show(_) => Some(KEPT),
        BackupStatement::Check { .. } => Some(CHECKED),
        _ => None,
    }
}

async fn time_of(planner: &Planner, moment: Option<&Expr>) -> Result<Option<Micros>> {
    let Some(moment) = moment else { return Ok(None) };
    match cells::moment(planner, moment).await? {
        Moment::Time(time) => Ok(Some(time)),
        Moment::Position(_) => {
            Err(Error::invalid("a backup is chosen by its time; SHOW BACKUPS IN lists them"))
        }
    }
}

pub(crate) async fn back_up(
    planner: &Planner,
    table: Option<&Name>,
    url: &str,
    given: &Options,
) -> Result<Rows> {
    let (engine, mut options) = (&planner.names.client.engine, BackupOptions::default());
    for (name, value) in given {
        match name.as_str() {
            "keep" => options.keep = Some(duration(name, value)?),
            "schedule" => options.schedule = Some(duration(name, value)?),
            _ => return Err(unknown_option(name, &["keep", "schedule"])),
        }
    }
    if options.schedule.is_some_and(|it| it < Duration::from_secs(1)) {
        return Err(Error::invalid("schedule is at least a second; DROP BACKUP SCHEDULE ends one"));
    }
    let cells =
        |done: BackupSummary| Vec::from([done.position.0, done.rows, done.bytes].map(count));
    match table {
        Some(table) => Rows::listed(
            OF_A_TABLE,
            &[cells(engine.back_up(&*planner.path().table(table)?, url, options).await?)],
        ),
        None => {
            let tables = engine.back_up_database(url, options).await?.into_iter();
            Rows::listed(
                OF_A_DATABASE,
                &Vec::from_iter(
                    tables.map(|(name, done)| [vec![text(name)], cells(done)].concat()),
                ),
            )
        }
    }
}

pub(crate) async fn restore_table(
    planner: &Planner,
    table: &Name,
    (url, moment): (&str, Option<&Expr>),
    options: &Options,
) -> Result<()> {
    let (table, mut copy) = (planner.path().place(table)?, ReplicationOptions::default());
    let mut original = &table;
    for (name, value) in options {
        match name.as_str() {
            "read_only" => copy.stays_read_only = flag(name, value)?,
            "table" => original = value,
            _ if set_table(&mut copy, name, value)? => {}
            _ => return Err(unknown_option(name, &["shards", "replicas", "read_only", "table"])),
        }
    }
    planner
        .names
        .client
        .engine
        .restore(&table, (url, time_of(planner, moment).await?), original, copy)
        .await?;
    super::ownership::adopt_committed(planner, &table).await
}

/// Returns what to tell the client.
pub(crate) async fn restore_database(
    planner: &Planner,
    (url, moment): (&str, Option<&Expr>),
    options: &Options,
) -> Result<String> {
    let mut replicas = None;
    for (name, value) in options {
        if name != "replicas" {
            return Err(unknown_option(name, &["replicas"]));
        }
        replicas = Some(number(name, value)?);
    }
    let kept = planner
        .names
        .client
        .engine
        .restore_database(url, time_of(planner, moment).await?, replicas)
        .await?;
    let users = if kept.is_empty() {
        String::new()
    } else {
        format!(". These users were here already, and have not changed: {}", kept.join(", "))
    };
    Ok(format!(
        "any sources, mirrors and sinks are paused, and have no passwords; no backup is scheduled{users}"
    ))
}

pub(crate) async fn list(engine: &Engine, url: &str) -> Result<Rows> {
    let row = |(number, kept): (u64, Result<KeptBackup>)| match kept {
        Ok(it) => vec![
            count(number),
            Value::Integer(it.at.0),
            count(it.tables),
            it.position.map_or(Value::Null, |it| count(it.0)),
            Value::Null,
        ],
        Err(error) => {
            vec![count(number), Value::Null, Value::Null, Value::Null, text(error.message)]
        }
    };
    Rows::listed(KEPT, &Vec::from_iter(engine.list_backups(url).await?.into_iter().map(row)))
}

pub(crate) async fn check(planner: &Planner, url: &str, moment: Option<&Expr>) -> Result<Rows> {
    let checked =
        planner.names.client.engine.check_backup(url, time_of(planner, moment).await?).await?;
    let row = |it: CheckedBackup| {
        vec![
            it.table.map_or(Value::Null, text),
            count(it.position.0),
            count(it.files),
            count(it.bytes),
        ]
    };
    Rows::listed(CHECKED, &Vec::from_iter(checked.into_iter().map(row)))
}
