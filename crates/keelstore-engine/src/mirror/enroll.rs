//! Takes in the source's new tables, and the stopped ones that can be followed again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::{
    CatalogChange, MirroredTable, Securable, Stage, UpstreamName, UpstreamTable, stored_name,
};
use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Error, ErrorKind, Mirrored, MirroredState, Result, Schema, TableDefinition};

use super::definition::reshaped;
use super::session::{Changes, Session, copy_again, stop};
use crate::runtime::Survey;

/// A table keeps its name, unless one from another schema has that.
fn choose_name(mirror: &str, (schema, own): &UpstreamName, taken: &BTreeSet<String>) -> String {
    let mut name = stored_name(mirror, own);
    while taken.contains(&name) {
        name.insert_str(mirror.len() + 1, &format!("{schema}_"));
    }
    name
}

async fn create_table(session: &Session<'_>, name: &str, upstream: &UpstreamTable) -> Result<()> {
    let (record, mut empty) = (&session.mirror.record, TableDefinition::new(Vec::new()));
    if name.len() > NAME_BYTES_MAX {
        return Err(Error::invalid(format!(
            "its name here would have over {NAME_BYTES_MAX} bytes"
        )));
    }
    empty.history = session.mirror.node.default_history();
    empty.shards = record.definition.shards.unwrap_or(empty.shards);
    empty.replicas = record.definition.replicas.unwrap_or(empty.replicas);
    empty.mirrored = Some(Mirrored {
        mirror: record.name.clone(),
        state: MirroredState::Copying,
        is_complete: false,
    });
    let schema =
        Schema::new(reshaped(&empty, (upstream, upstream), &BTreeMap::new(), &BTreeMap::new())?)?;
    let node = &session.mirror.node;
    node.change(CatalogChange::CreateTable { name: name.to_owned(), schema: Arc::new(schema) })
        .await?;
    let all = node.definitions().await?;
    let table = Securable::Table(all.tables.named(name).ok_or_else(Error::outdated)?.id);
    match all.privileges_change(&table, all.objects.privileges_of_new(name, None)) {
        Some(change) => node.change(change).await,
        None => Ok(()),
    }
}

pub(super) async fn enroll(session: &Session<'_>, survey: &Survey) -> Result<()> {
    let (mirror, from, mut changes) = (session.mirror, session.position(), Changes::default());
    let (mut due, mut taken) = (Vec::new(), BTreeSet::new());
    {
        let known = &session.progress.lock().tables;
        for (key, table) in known {
            taken.insert(table.name.clone());
            let is_stopped = matches!(table.stage, Stage::Stopped { .. });
            if is_stopped && !survey.tables.contains_key(key) && mirror.table(&table.name).is_none()
            {
                changes.tables.insert(key.clone(), None);
            }
        }
        for (key, upstream) in survey.tables.iter() {
            match known.get(key).map(|it| &it.stage) {
                Some(Stage::Stopped { cause, .. }) if upstream.problem.as_ref() == Some(cause) => {}
                None | Some(Stage::Stopped { is_upstream: true, .. }) => {
                    due.push((key, upstream, known.get(key).cloned()))
                }
                Some(_) => {}
            }
        }
    }
    due.sort_by_key(|((schema, _), ..)| schema != "public");
    let mut has_created = false;
    for (key, upstream, known) in due {
        let mut table = known.unwrap_or_else(|| {
            let (name, stage) = (
                choose_name(&mirror.record.name, key, &taken),
                Stage::Copying { from, done: None },
            );
            taken.insert(name.clone());
            MirroredTable {
                name,
                stage,
                upstream: upstream.clone(),
                fallbacks: BTreeMap::new(),
                resyncs: 0,
                resync_cause: None,
            }
        });
        table = match (&upstream.problem, mirror.table(&table.name), &table.stage) {
            (Some(problem), ..) => stop(table, problem.clone(), true),
            (None, Some(_), Stage::Stopped { .. }) => {
                copy_again(table, from, "it had stopped".to_owned())
            }
            (None, Some(_), _) => table,
            (None, None, _) => match create_table(session, &table.name, upstream).await {
                Ok(()) => {
                    has_created = true;
                    MirroredTable {
                        stage: Stage::Copying { from, done: None },
                        upstream: upstream.clone(),
                        ..table
                    }
                }
                Err(error)
                    if matches!(error.kind, ErrorKind::Invalid | ErrorKind::AlreadyExists) =>
                {
                    // An earlier session's attempt may have taken effect only now.
                    mirror.refresh().await?;
                    mirror.table(&table.name).map_or(Ok(()), |_| Err(Error::outdated()))?;
                    session.stop_here(table, &error.message)
                }
                Err(error) => return Err(error),
            },
        };
        changes.tables.insert(key.clone(), Some(table));
    }
    if has_created {
        mirror.refresh().await?;
    }
    if changes.tables.is_empty() { Ok(()) } else { session.commit(changes, |_| {}).await }
}
