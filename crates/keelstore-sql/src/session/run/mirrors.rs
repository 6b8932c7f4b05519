//! Runs CREATE, ALTER and DROP MIRROR.

use keelstore_catalog::{
    MirrorRecord, MirrorState, UpstreamName, UpstreamTable, UpstreamTables, stored_name,
};
use keelstore_core::ColumnType::{self, Text};
use keelstore_core::{Error, ErrorKind, Result, Value};
use keelstore_engine::Engine;

use crate::client::{Client, Transaction};
use crate::common::rows::{Rows, text};
use crate::ddl::{define, drop, objects};
use crate::parser::{Kind, MirrorStatement, Name, Options, show_name, show_text};
use crate::session::outcome::Effect;

pub(crate) const PREVIEW_COLUMNS: &[(&str, ColumnType)] =
    &[("source_table", Text), ("columns", Text), ("key", Text), ("problem", Text)];

pub(super) async fn run(
    engine: &Engine,
    client: &Client,
    transaction: &mut Transaction,
    statement: MirrorStatement,
) -> Result<Effect> {
    let mut find = |name: &str| {
        Ok::<_, Error>(
            transaction.work.definitions()?.mirrors.iter().find(|it| it.name == name).cloned(),
        )
    };
    match statement {
        MirrorStatement::Create { name, if_not_exists: true, .. } if find(&name)?.is_some() => {}
        MirrorStatement::Create { name, options, .. } => {
            return create(engine, &name, &options).await;
        }
        MirrorStatement::Preview { name, options } => {
            return preview(engine, &name, &options).await.map(Effect::Rows);
        }
        MirrorStatement::Pause { name, is_paused } => {
            let set = |mirror: &mut MirrorRecord| {
                mirror.state = if is_paused { MirrorState::Paused } else { MirrorState::Running };
                Ok(())
            };
            engine.alter_mirror(&name, set).await?
        }
        MirrorStatement::Set { name, options } => {
            let set = |mirror: &mut MirrorRecord| {
                options.iter().try_for_each(|(name, value)| {
                    define::alter_mirror(&mut mirror.definition, name, value)
                })
            };
            engine.alter_mirror(&name, set).await?
        }
        MirrorStatement::Resync { name, table } => {
            let table = table.map(|it| stored_name(it.schema.as_ref().unwrap_or(&name), &it.own));
            engine.resync_mirror(&name, table.as_deref()).await?
        }
        MirrorStatement::Drop { name, if_exists: true, .. } if find(&name)?.is_none() => {}
        MirrorStatement::Drop { name, cascade, force, .. } => {
            return drop_mirror(engine, client, transaction, &name, cascade, force).await;
        }
    }
    Ok(Effect::Done)
}

async fn check_and_create(
    engine: &Engine,
    name: &str,
    options: &Options,
    is_dry_run: bool,
) -> Result<UpstreamTables> {
    objects::check_schema_name(name)?;
    let (definition, state) = define::mirror(options)?;
    engine.create_mirror(name, definition, state, is_dry_run).await
}

fn shown((schema, table): &UpstreamName) -> String {
    format!("{}.{}", show_name(schema), show_name(table))
}

async fn preview(engine: &Engine, name: &str, options: &Options) -> Result<Rows> {
    let row = |(name, table): (&UpstreamName, &UpstreamTable)| {
        let columns = table.columns.iter().map(|it| format!("{} {}", show_name(&it.name), it.ty));
        let key = table
            .key
            .iter()
            .filter_map(|number| table.columns.iter().find(|it| it.number == *number));
        let key = Vec::from_iter(key.map(|it| show_name(&it.name)));
        vec![
            text(shown(name)),
            text(Vec::from_iter(columns).join(", ")),
            if key.is_empty() { Value::Null } else { text(key.join(", ")) },
            table.problem.as_ref().map_or(Value::Null, text),
        ]
    };
    let tables = check_and_create(engine, name, options, true).await?;
    Rows::listed(PREVIEW_COLUMNS, &Vec::from_iter(tables.iter().map(row)))
}

async fn create(engine: &Engine, name: &str, options: &Options) -> Result<Effect> {
    let tables = check_and_create(engine, name, options, false).await?;
    // The mirror exists, so the statement has succeeded whatever this finds.
    let status = engine.wait_for_mirror(name).await.ok();
    let left_out = tables.iter().filter_map(|(name, table)| {
        Some(format!("the mirror leaves out {}: {}", shown(name), table.problem.as_ref()?))
    });
    let mut notes = Vec::from_iter(left_out);
    if status.is_none_or(|it| !["running", "paused"].contains(&it.state())) {
        notes.push("the first copy has not finished; system.mirrors and system.mirror_tables show how it goes".to_owned());
    }
    Ok(if notes.is_empty() { Effect::Done } else { Effect::Notice(notes.join("\n")) })
}

async fn drop_mirror(
    engine: &Engine,
    client: &Client,
    transaction: &mut Transaction,
    name: &str,
    cascade: bool,
    force: bool,
) -> Result<Effect> {
    let detached = engine.detach_mirror(name).await;
    let why_left = match detached {
        Err(error) if !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Invalid) => {
            return Err(error);
        }
        Err(error) if !force => {
            let message = format!(
                "the slot cannot be removed: {error}. If the source is gone for good: DROP MIRROR {} FORCE",
                show_name(name)
            );
            return Err(Error { message, ..error });
        }
        Err(_) => Some("the source keeps its log until you run there"),
        Ok(is_taken) => is_taken.then_some(
            "another reader has used the slot, so it stays. If nothing reads it now, run in the source",
        ),
    };
    let slot = transaction.work.drop_mirror(name).await?.definition.slot;
    if cascade {
        let path = client.search_path(transaction.work.names()?);
        drop::run(
            (&path, &client.access(path.defined.clone())),
            &mut transaction.work,
            (Kind::Schema, &[Name::bare(name)]),
            false,
            (true, false),
        )
        .await?;
    }
    Ok(match why_left {
        None => Effect::Done,
        Some(why) => Effect::Notice(format!(
            "{why}: SELECT pg_drop_replication_slot({}); DROP PUBLICATION IF EXISTS {slot}",
            show_text(&slot)
        )),
    })
}
