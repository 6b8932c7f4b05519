//! Runs the replication and VACUUM statements: parses their options and calls the engine.

use keelstore_catalog::{Password, RemoteServer, ReplicationState, Upstream};
use keelstore_core::ColumnType::BigInt;
use keelstore_core::{Error, ErrorKind, Result, Value};
use keelstore_engine::{Engine, ReplicationOptions, Table};

use super::define::{flag, number, unknown_option};
use crate::common::error::unless;
use crate::common::rows::{Columns, Rows, count};
use crate::parser::{Options, ReplicationStatement};
use crate::planner::query::Planner;

pub(crate) const PROMOTE_COLUMNS: &Columns = &[("source_position", BigInt)];

const OF_THE_LINK: [&str; 3] = ["table", "user", "password"];
const OF_THE_TABLE: [&str; 2] = ["shards", "replicas"];

pub(crate) async fn run(
    planner: &Planner,
    statement: ReplicationStatement,
) -> Result<Option<Rows>> {
    let (engine, path) = (&planner.names.client.engine, planner.path());
    let done = match statement {
        ReplicationStatement::Create { name, table, url, options, if_not_exists } => {
            let table = path.place(&table)?;
            let server = RemoteServer { url: checked(url)?, user: None, password: None };
            let mut upstream = Upstream::Table { server, table: table.clone() };
            let mut copy = ReplicationOptions::default();
            for (name, value) in &options {
                match name.as_str() {
                    "resync" => copy.resync = flag(name, value)?,
                    "paused" => copy.is_paused = flag(name, value)?,
                    _ if set_link(&mut upstream, name, value)
                        || set_table(&mut copy, name, value)? => {}
                    _ => {
                        let known = [&OF_THE_LINK[..], &OF_THE_TABLE, &["resync", "paused"]];
                        return Err(unknown_option(name, &known.concat()));
                    }
                }
            }
            let created = engine.create_replication(&name, &table, upstream, copy).await;
            // A table that replaces another gets that one's privileges.
            if created.is_ok() && !path.defined.has_relation(&table) {
                super::ownership::adopt_committed(planner, &table).await?;
            }
            unless(if_not_exists, ErrorKind::AlreadyExists, created)
        }
        ReplicationStatement::Pause { name, is_paused } => {
            let to = if is_paused { ReplicationState::Paused } else { ReplicationState::Running };
            let set = |_: &mut _, state: &mut _| {
                *state = to;
                Ok(())
            };
            engine.alter_replication(&name, set).await
        }
        ReplicationStatement::Set { name, options } => {
            engine.alter_replication(&name, |upstream, _| alter(upstream, options)).await
        }
        ReplicationStatement::Promote(name) => {
            let position = engine.promote(&name).await?.map_or(Value::Null, |at| count(at.0));
            return Rows::listed(PROMOTE_COLUMNS, &[vec![position]]).map(Some);
        }
        ReplicationStatement::Drop { name, if_exists } => {
            unless(if_exists, ErrorKind::NotFound, engine.drop_replication(&name).await)
        }
    };
    done.map(|()| None)
}

/// Returns what to tell the client.
pub(crate) async fn vacuum(
    engine: &Engine,
    table: &Table,
    options: &Options,
) -> Result<Vec<String>> {
    let mut removes_rejects = false;
    for (name, value) in options {
        if name != "rejects" {
            return Err(unknown_option(name, &["rejects"]));
        }
        removes_rejects = flag(name, value)?;
    }
    let done = engine.vacuum(table, removes_rejects).await?;
    let history = done.has_ended_history.then(|| {
        format!(
            "the history of table {:?} now starts here; its past can no longer be read",
            table.name()
        )
    });
    let sinks = done
        .sinks_behind
        .iter()
        .map(|cause| format!("a sink's target may still have deleted rows, because {cause}"));
    Ok(history.into_iter().chain(sinks).collect())
}

/// Validates the upstream's URL. It is shown in errors and in `system.replications`, so it must not
/// contain a password.
fn checked(url: String) -> Result<String> {
    let is_http = ["http://", "https://"].iter().any(|scheme| url.starts_with(scheme));
    if !is_http || url.contains(['@', '?', '#']) {
        return Err(Error::invalid(
            "write the source's URL like 'http://host:7480', with user and password as options",
        ));
    }
    Ok(url)
}

/// Applies an option of the link to the upstream. Like `set_table`, it returns whether it
/// recognized the option.
fn set_link(upstream: &mut Upstream, name: &str, value: &str) -> bool {
    let Upstream::Table { server, table } = upstream else { return false };
    let text = Some(value.to_owned()).filter(|value| !value.is_empty());
    match name {
        "table" => value.clone_into(table),
        "user" => server.user = text,
        "password" => server.password = text.map(Password::new),
        _ => return false,
    }
    true
}

pub(super) fn set_table(copy: &mut ReplicationOptions, name: &str, value: &str) -> Result<bool> {
    match name {
        "shards" => copy.shards = Some(number(name, value)?),
        "replicas" => copy.replicas = Some(number(name, value)?),
        _ => return Ok(false),
    }
    Ok(true)
}

fn alter(upstream: &mut Upstream, options: Options) -> Result<()> {
    for (name, value) in options {
        let Upstream::Table { server, .. } = upstream else {
            return Err(Error::invalid("a restore has no options to set"));
        };
        if name == "url" {
            server.url = checked(value)?;
        } else if !set_link(upstream, &name, &value) {
            return Err(unknown_option(&name, &[&["url"][..], &OF_THE_LINK].concat()));
        }
    }
    Ok(())
}
