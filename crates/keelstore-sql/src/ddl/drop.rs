//! DROP of tables, views, schemas, enums and sequences.

use std::collections::BTreeSet;

use keelstore_catalog::{DroppedName, ObjectKind, PUBLIC, Securable};
use keelstore_core::{Column, Error, ErrorKind, Modifier, Result, SqlState};
use keelstore_engine::Transaction;

use super::dependencies::dependent_views;
use super::objects::find;
use super::policies;
use super::relations::replace_live;
use crate::client::{Access, SearchPath};
use crate::parser::{Kind, Name};

pub(crate) async fn run(
    (path, access): (&SearchPath, &Access),
    work: &mut Transaction,
    (kind, names): (Kind, &[Name]),
    if_exists: bool,
    (cascade, purge): (bool, bool),
) -> Result<()> {
    let (defined, [mut relations, mut enums, mut sequences, mut schemas]) =
        (&path.defined, <[BTreeSet<String>; 4]>::default());
    for name in names {
        let mut has_purged = false;
        for (DroppedName { was: dropped, .. }, table) in
            work.definitions()?.tables.dropped().filter(|_| purge)
        {
            let is_named = match kind {
                Kind::Schema => dropped.split_once('.').is_some_and(|it| it.0 == name.own),
                _ => {
                    path.find(name, |it| it == dropped || defined.has_relation(it)).as_deref()
                        == Some(dropped)
                }
            };
            if is_named {
                access.require_owner_of(
                    &Securable::Table(table.id),
                    &format!("the dropped table {dropped:?}"),
                )?;
                work.purge_dropped(table)?;
                has_purged = true;
            }
        }
        let stored = match find(path, kind, name) {
            Err(error) if (if_exists || has_purged) && error.kind == ErrorKind::NotFound => {
                continue;
            }
            found => found?,
        };
        match kind {
            Kind::Schema if stored == PUBLIC => {
                return Err(Error::invalid("the schema public cannot be dropped"));
            }
            Kind::Schema => schemas.insert(stored),
            Kind::Type => enums.insert(stored),
            Kind::Sequence => sequences.insert(stored),
            _ => relations.insert(stored),
        };
    }
    if cascade {
        let is_inside = |name: &&String| schemas.contains(defined.objects.split(name).0);
        relations
            .extend(defined.tables.keys().chain(defined.views.keys()).filter(is_inside).cloned());
        enums.extend(defined.enums.keys().filter(is_inside).cloned());
        sequences.extend(
            defined.objects.all(ObjectKind::Sequence).map(|it| it.0).filter(is_inside).cloned(),
        );
        relations.extend(dependent_views(defined, &relations, &enums));
    }

    policies::release(defined, work, &relations, cascade).await?;
    for (object, _) in defined.objects.all_privileges() {
        let is_dropped = match &object {
            Securable::View(name) => relations.contains(name),
            Securable::Type(name) => enums.contains(name),
            Securable::Sequence(name) => sequences.contains(name),
            Securable::Schema(name) | Securable::Defaults { schema: Some(name), .. } => {
                schemas.contains(name)
            }
            _ => false,
        };
        if is_dropped {
            work.forget_privileges(&object)?;
        }
    }
    for (name, sink) in defined.objects.sinks() {
        match defined.source_of(sink).filter(|it| relations.contains(*it)) {
            Some(_) if cascade => work.set_object(ObjectKind::Sink, name, None)?,
            Some(source) => {
                let cause =
                    format!("{source:?} has the sink {name:?}; drop that first, or add CASCADE");
                return Err(SqlState::DependentObjectsStillExist.error(cause));
            }
            None => {}
        }
    }
    for (name, view) in &defined.live_views {
        let (owner, schema) = (view.table.name(), defined.objects.split(name).0);
        let needed = relations
            .get(owner)
            .map(|it| ("table", it))
            .or(schemas.get(schema).map(|it| ("schema", it)));
        match needed {
            Some((kind, needed)) if !relations.contains(name) => {
                let cause = format!(
                    "{kind} {needed:?} has the materialized view {name:?}; drop that first, or add CASCADE"
                );
                return Err(SqlState::DependentObjectsStillExist.error(cause));
            }
            _ if relations.contains(name) && !relations.contains(owner) => {
                replace_live(work, view, None).await?
            }
            _ => {}
        }
    }
    let defined = &work.names()?;

    let has_one = |column: &&Column| matches!(&column.modifier, Some(Modifier::Enum(own)) if enums.contains(&own.name));
    for (name, table) in
        defined.tables.iter().filter(|(name, _)| !enums.is_empty() && !relations.contains(*name))
    {
        let mut definition = table.schema().definition().clone();
        for column in table.schema().columns.iter().filter(has_one) {
            if !cascade {
                let cause = format!(
                    "column {:?} of table {name:?} has this type; drop that first, or add CASCADE",
                    column.name
                );
                return Err(SqlState::DependentObjectsStillExist.error(cause));
            }
            definition.drop_column(&column.name)?;
        }
        if definition.columns.len() < table.schema().columns.len() {
            work.alter_table(table, definition).await?;
        }
    }
    for name in relations.iter().filter(|name| !path.defined.live_views.contains_key(*name)) {
        if defined.views.contains_key(name) {
            work.drop_view(name)?
        } else if purge {
            work.purge_table(name, cascade)?
        } else {
            work.drop_table(name, cascade)?
        }
    }
    for (kind, names) in [
        (ObjectKind::Enum, enums),
        (ObjectKind::Sequence, sequences),
        (ObjectKind::Schema, schemas),
    ] {
        names.iter().try_for_each(|name| work.set_object(kind, name, None))?;
    }
    Ok(())
}
