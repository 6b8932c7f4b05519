//! Replications, backups and VACUUM: from their options to the engine.

use keelstore_core::ColumnType::BigInt;
use keelstore_core::{Error, ErrorKind, Result, Value};
use keelstore_engine::world::{Secret, Server};
use keelstore_engine::{Attempts, CopyOptions, Engine, ReplicationState, Upstream};

use crate::define::{flag, number, unknown_option};
use crate::parse::{CopiesStatement, Options};
use crate::rows::{Columns, count};
use crate::{Effect, Rows, unless};

pub(crate) const PROMOTE_COLUMNS: &Columns = &[("source_position", BigInt)];
pub(crate) const BACKUP_COLUMNS: &Columns =
    &[("position", BigInt), ("uploaded_rows", BigInt), ("uploaded_bytes", BigInt)];

const OF_THE_LINK: [&str; 3] = ["table", "user", "password"];
const OF_THE_TABLE: [&str; 2] = ["shards", "replicas"];

pub(crate) async fn run(
    engine: &Engine,
    statement: CopiesStatement,
    attempts: &mut Attempts,
) -> Result<Effect> {
    let done = match statement {
        CopiesStatement::Create { name, table, url, options, if_not_exists } => {
            let server = Server { url: checked(url)?, user: None, password: None };
            let mut upstream = Upstream::Table { server, table: table.clone() };
            let mut copy = CopyOptions::default();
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
            unless(if_not_exists, ErrorKind::AlreadyExists, created)
        }
        CopiesStatement::Pause { name, is_paused } => {
            let to = if is_paused { ReplicationState::Paused } else { ReplicationState::Running };
            let set = |_: &mut _, state: &mut _| {
                *state = to;
                Ok(())
            };
            engine.alter_replication(&name, set).await
        }
        CopiesStatement::Set { name, options } => {
            engine.alter_replication(&name, |upstream, _| alter(upstream, options)).await
        }
        CopiesStatement::Promote(name) => {
            let position = engine.promote(&name).await?.map_or(Value::Null, |at| count(at.0));
            return Rows::listed(PROMOTE_COLUMNS, &[vec![position]]).map(Effect::Rows);
        }
        CopiesStatement::Drop { name, if_exists } => {
            unless(if_exists, ErrorKind::NotFound, engine.drop_replication(&name).await)
        }
        CopiesStatement::BackUp { table, url } => {
            let done = engine.table(&table)?.back_up(&url).await?;
            let row = [done.position.0, done.rows, done.bytes].map(count).into();
            return Rows::listed(BACKUP_COLUMNS, &[row]).map(Effect::Rows);
        }
        CopiesStatement::Restore { table, url, options } => {
            let mut copy = CopyOptions::default();
            for (name, value) in &options {
                if name == "read_only" {
                    copy.stays_read_only = flag(name, value)?;
                } else if !set_table(&mut copy, name, value)? {
                    return Err(unknown_option(
                        name,
                        &[&OF_THE_TABLE[..], &["read_only"]].concat(),
                    ));
                }
            }
            attempts.make_this_the_last();
            engine.restore(&table, &url, copy).await
        }
    };
    done.map(|()| Effect::Done)
}

pub(crate) async fn vacuum(engine: &Engine, table: &str, options: &Options) -> Result<()> {
    let mut removes_rejects = false;
    for (name, value) in options {
        if name != "rejects" {
            return Err(unknown_option(name, &["rejects"]));
        }
        removes_rejects = flag(name, value)?;
    }
    engine.table(table)?.vacuum(removes_rejects).await
}

/// It is shown in errors and in `system.replications`, so it must hold no password.
fn checked(url: String) -> Result<String> {
    let is_http = ["http://", "https://"].iter().any(|scheme| url.starts_with(scheme));
    if !is_http || url.contains(['@', '?', '#']) {
        return Err(Error::invalid(
            "write the source's URL like 'http://host:7480', with user and password as options",
        ));
    }
    Ok(url)
}

/// This and the next give whether the option is theirs.
fn set_link(upstream: &mut Upstream, name: &str, value: &str) -> bool {
    let Upstream::Table { server, table } = upstream else { return false };
    let text = Some(value.to_owned()).filter(|value| !value.is_empty());
    match name {
        "table" => value.clone_into(table),
        "user" => server.user = text,
        "password" => server.password = text.map(Secret),
        _ => return false,
    }
    true
}

fn set_table(copy: &mut CopyOptions, name: &str, value: &str) -> Result<bool> {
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
