//! Schemas, enums, sequences and comments.

use std::collections::HashSet;
use std::sync::Arc;

use keelstore_catalog::{CounterStep, Object, ObjectKind, PUBLIC, Securable};
use keelstore_core::{Column, EnumType, Error, LiveView, Modifier, Result, SqlState};
use keelstore_engine::{Table, Transaction};

use super::ownership::{adopt_object, set_owner};
use super::relations::replace_live;
use crate::client::{BUILT_IN_SCHEMAS, SearchPath};
use crate::common::presentation::Presentation;
use crate::parser::{Kind, Name, ObjectStatement};
use crate::planner::query::Planner;
use crate::postgres_semantics::types::Type;

/// Each table's definition has a copy of its enums and its comments, and so does each checkpoint.
const LABELS_MAX: usize = 1024;
const LABEL_BYTES_MAX: usize = 63;
const COMMENT_BYTES_MAX: usize = 8192;

/// Returns the stored name of an existing object of this kind. A sequence must have no column yet.
pub(crate) fn find(path: &SearchPath, kind: Kind, name: &Name) -> Result<String> {
    let defined = &path.defined;
    let is_materialized =
        || path.relation(name, "").is_ok_and(|stored| defined.is_materialized(&stored));
    let wrong =
        |cause: &str| Err(SqlState::WrongObjectType.error(format!("{:?} {cause}", name.own)));
    match kind {
        Kind::Table | Kind::View if is_materialized() => {
            wrong("is a materialized view; say MATERIALIZED VIEW")
        }
        Kind::MaterializedView => match path.relation(name, "view")? {
            stored if is_materialized() => Ok(stored),
            _ => wrong("is not a materialized view"),
        },
        Kind::View => path
            .relation(name, "view")
            .and_then(|stored| defined.view(&stored).map(|_| stored.clone())),
        Kind::Schema
            if name.own == PUBLIC
                || defined.objects.get(ObjectKind::Schema, &name.own).is_some() =>
        {
            Ok(name.own.clone())
        }
        Kind::Schema => Err(path.missing(name, "schema")),
        Kind::Type => path
            .enum_type(name)
            .map(|own| own.name.clone())
            .ok_or_else(|| path.missing(name, "type")),
        Kind::Sequence if path.serial_column(name).is_some() => {
            Err(SqlState::DependentObjectsStillExist
                .error(format!("sequence {:?} belongs to a column", name.own)))
        }
        Kind::Sequence => path
            .find(name, |stored| defined.objects.get(ObjectKind::Sequence, stored).is_some())
            .ok_or_else(|| path.missing(name, "sequence")),
        _ => path.table(name).map(|table| table.name().to_owned()),
    }
}

/// Checks that a user may give a schema this name.
pub(crate) fn check_schema_name(name: &str) -> Result<()> {
    if name == PUBLIC || BUILT_IN_SCHEMAS.contains(&name) {
        return Err(Error::already_exists("schema", name));
    } else if name.starts_with("pg_") || name.contains('.') {
        return Err(Error::invalid("a schema's name cannot start with pg_, or contain a dot"));
    }
    Ok(())
}

/// Checks that a sequence exists, whether or not it has a column.
pub(crate) fn check_sequence(path: &SearchPath, name: &Name) -> Result<()> {
    path.serial_column(name).map_or_else(|| find(path, Kind::Sequence, name).map(drop), |_| Ok(()))
}

/// Makes a serial column give out `at` next, or else its first value.
pub(crate) async fn restart(table: &Table, column: &Column, at: Option<i64>) -> Result<()> {
    let sequence = column.sequence().ok_or_else(|| {
        Error::invalid(format!("column {:?} is no serial or identity column", column.name))
    })?;
    let floor = at.unwrap_or(sequence.start).saturating_sub(sequence.increment);
    table.step_counter(column.id, CounterStep { floor, resets: true, by: 0 }).await.map(drop)
}

/// Returns what to tell the client.
pub(crate) async fn run(
    planner: &Planner,
    work: &mut Transaction,
    statement: ObjectStatement,
) -> Result<Option<String>> {
    let path = planner.path();
    let done = match statement {
        ObjectStatement::CreateSchema { name, if_not_exists, owner } => {
            let exists = BUILT_IN_SCHEMAS.contains(&&*name)
                || find(path, Kind::Schema, &Name::bare(&name)).is_ok();
            match name.as_str() {
                _ if exists && if_not_exists => Ok(()),
                _ if exists => Err(Error::already_exists("schema", &name)),
                _ => {
                    check_schema_name(&name)?;
                    work.set_object(
                        ObjectKind::Schema,
                        &name,
                        Some(Object::Schema { comment: None }),
                    )?;
                    let object = Securable::Schema(name);
                    adopt_object(planner, work, &object)?;
                    return owner.map_or(Ok(None), |to| set_owner(planner, work, &object, &to));
                }
            }
        }
        ObjectStatement::CreateEnum { name, labels } => {
            let stored = path.lasting_place(&name)?;
            // A restored table may have brought the same enum with it.
            let is_another = |known: &Arc<EnumType>| {
                known.labels != labels
                    || path.defined.objects.get(ObjectKind::Enum, &stored).is_some()
            };
            if path.defined.enums.get(&stored).is_some_and(is_another)
                || Type::named(&stored).is_some()
            {
                return Err(Error::already_exists("type", &stored));
            }
            check_labels(&labels)?;
            work.set_object(
                ObjectKind::Enum,
                &stored,
                Some(Object::Enum { labels, comment: None }),
            )?;
            adopt_object(planner, work, &Securable::Type(stored))
        }
        ObjectStatement::AddLabel { name, label, beside, if_not_exists } => {
            let old = &path.defined.enums[&find(path, Kind::Type, &name)?];
            if old.labels.contains(&label) {
                return if if_not_exists {
                    Ok(None)
                } else {
                    Err(Error::already_exists("label", &label))
                };
            }
            let place = beside.map(|(other, is_after)| {
                old.place_of(&other).map(|place| place + usize::from(is_after))
            });
            let mut new = (**old).clone();
            new.labels.insert(place.transpose()?.unwrap_or(old.labels.len()), label);
            check_labels(&new.labels)?;
            replace_enum(path, work, Arc::new(new)).await
        }
        ObjectStatement::CreateSequence { name, sequence, if_not_exists } => {
            let stored = path.lasting_place(&name)?;
            let (schema, own) = path.defined.objects.split(&stored);
            match check_sequence(
                path,
                &Name { schema: Some(schema.to_owned()), own: own.to_owned() },
            ) {
                Ok(()) if if_not_exists => Ok(()),
                Ok(()) => Err(Error::already_exists("sequence", &stored)),
                Err(_) => {
                    work.set_object(
                        ObjectKind::Sequence,
                        &stored,
                        Some(Object::Sequence(sequence)),
                    )?;
                    adopt_object(planner, work, &Securable::Sequence(stored))
                }
            }
        }
        ObjectStatement::RestartSequence { name, at } => {
            let (table, column) =
                path.serial_column(&name).ok_or_else(|| path.missing(&name, "sequence"))?;
            restart(&table, &table.schema().columns[column], at).await
        }
        // A serial column's sequence has its table's owner.
        ObjectStatement::SetOwner { kind: Kind::Sequence, name, .. }
            if path.serial_column(&name).is_some() =>
        {
            Ok(())
        }
        ObjectStatement::SetOwner { kind, name, to } => {
            let object = match (kind, find(path, kind, &name)?) {
                (Kind::Schema, name) => Securable::Schema(name),
                (Kind::Type, name) => Securable::Type(name),
                (_, name) => Securable::Sequence(name),
            };
            return to.map_or(Ok(None), |to| set_owner(planner, work, &object, &to));
        }
        ObjectStatement::Comment { text: Some(text), .. } if text.len() > COMMENT_BYTES_MAX => {
            Err(Error::past_limit("a comment is past the limit of 8 KiB"))
        }
        ObjectStatement::Comment { kind, name, column, text } => {
            let stored = if column.is_some() {
                path.relation(&name, "table")?
            } else {
                find(path, kind, &name)?
            };
            comment(planner, work, (kind, &stored), column, text).await
        }
    };
    done.map(|()| None)
}

fn check_labels(labels: &[String]) -> Result<()> {
    let mut seen = HashSet::new();
    match labels.iter().find(|label| !seen.insert(*label)) {
        _ if labels.len() > LABELS_MAX
            || labels.iter().any(|label| label.len() > LABEL_BYTES_MAX) =>
        {
            Err(Error::past_limit(format!(
                "an enum takes {LABELS_MAX} labels of up to {LABEL_BYTES_MAX} bytes"
            )))
        }
        Some(label) => Err(Error::already_exists("label", label)),
        None => Ok(()),
    }
}

/// Gives an enum more labels, and with it every column that has a copy of it.
async fn replace_enum(path: &SearchPath, work: &mut Transaction, new: Arc<EnumType>) -> Result<()> {
    let comment = match path.defined.objects.get(ObjectKind::Enum, &new.name) {
        Some(Object::Enum { comment, .. }) => comment.clone(),
        _ => None,
    };
    work.set_object(
        ObjectKind::Enum,
        &new.name,
        Some(Object::Enum { labels: new.labels.clone(), comment }),
    )?;
    // A read-only table keeps its copy, which still compares with the new one.
    for table in path
        .defined
        .tables
        .values()
        .chain(path.defined.temporary.values())
        .filter(|it| !it.schema().read_only)
    {
        let (mut definition, mut has_it) = (table.schema().definition().clone(), false);
        for column in &mut definition.columns {
            if let Some(Modifier::Enum(own)) = &mut column.modifier
                && own.leads_to(&new)
            {
                (*own, has_it) = (new.clone(), true);
            }
        }
        if has_it {
            work.alter_table(table, definition).await?;
        }
    }
    Ok(())
}

async fn comment(
    planner: &Planner,
    work: &mut Transaction,
    (kind, name): (Kind, &str),
    column: Option<String>,
    comment: Option<String>,
) -> Result<()> {
    let defined = &planner.path().defined;
    match (kind, defined.views.get(name)) {
        (Kind::Schema, _) if name == PUBLIC => {
            Err(Error::unsupported("COMMENT on the schema public is not supported"))
        }
        (Kind::Schema, _) => {
            work.set_object(ObjectKind::Schema, name, Some(Object::Schema { comment }))
        }
        (Kind::Type, _) => work.set_object(
            ObjectKind::Enum,
            name,
            Some(Object::Enum { labels: defined.enums[name].labels.clone(), comment }),
        ),
        (_, Some(view)) => {
            if let Some(column) = &column {
                let columns = planner.binder().only_for_types().view_columns(
                    name,
                    &view.query,
                    Presentation::Text,
                )?;
                columns.index_of(column).map_err(|_| Error::not_found("column", column))?;
            }
            let (mut view, key) = (view.clone(), column.unwrap_or_default());
            view.comments.remove(&key);
            view.comments.extend(comment.map(|text| (key, text)));
            match defined.live_views.get(name) {
                Some(live) => {
                    replace_live(
                        work,
                        live,
                        Some(LiveView { comments: view.comments, ..live.definition().clone() }),
                    )
                    .await
                }
                None => work.create_view(name, view, true),
            }
        }
        _ => {
            let table = defined.table(name)?;
            let mut definition = table.schema().definition().clone();
            match column {
                Some(column) => definition.column_mut(&column)?.comment = comment,
                None => definition.comment = comment,
            }
            work.alter_table(&table, definition).await
        }
    }
}
