//! SHOW CREATE. Running the statements that it returns creates the same object.

use keelstore_catalog::{Definitions, Object, ObjectKind, PUBLIC, temporary_owner};
use keelstore_core::{
    Column, ColumnType, Error, Grain, Identity, Late, Materialization, Modifier, Result, Sequence,
    TableDefinition,
};
use keelstore_engine::Table;

use super::options::UPSERTS;
use super::show_source;
use crate::client::{SearchPath, sequence_name};
use crate::common::rows::{Columns, Rows, text};
use crate::ddl::objects::find;
use crate::parser::{
    Kind, Name, show_default, show_duration, show_index, show_name, show_policy, show_stored_name,
    show_text, show_type,
};

pub(crate) const SHOW_COLUMNS: &Columns = &[("statement", ColumnType::Text)];

/// The first row creates the object, and each further row is one of its indexes, comments or policies.
pub(crate) fn show_create(
    path: &SearchPath,
    all: &Definitions,
    kind: Kind,
    name: &Name,
) -> Result<Rows> {
    let (defined, mut comments) = (&path.defined, Vec::new());
    let shown = |stored: &str| shown(path, stored);
    let table_of = |id| all.tables.get(id).map(|it| shown(&it.name)).unwrap_or_default();
    let mut comment = |on: &str, name: &str, text: &Option<String>| {
        comments.extend(
            text.as_ref().map(|text| format!("COMMENT ON {on} {name} IS {}", show_text(text))),
        )
    };
    let own = &name.own;
    let is_table = path.table(name).is_ok();
    let statement = match kind {
        Kind::Table | Kind::MaterializedView if is_table || kind == Kind::Table => {
            let table = path.table(name)?;
            let materializes = &table.schema().materializes;
            if kind == Kind::MaterializedView {
                find(path, kind, name)?;
            }
            let name = shown(table.name());
            comment(
                if materializes.is_some() { "MATERIALIZED VIEW" } else { "TABLE" },
                &name,
                &table.schema().comment,
            );
            for column in &table.schema().columns {
                comment("COLUMN", &format!("{name}.{}", show_name(&column.name)), &column.comment);
            }
            let schema = table.schema();
            comments
                .splice(..0, schema.indexes.iter().map(|index| show_index(schema, index, &name)));
            let security = &schema.row_security;
            for (word, _) in [("ENABLE", security.is_enabled), ("FORCE", security.is_forced)]
                .iter()
                .filter(|it| it.1)
            {
                comments.push(format!("ALTER TABLE {name} {word} ROW LEVEL SECURITY"));
            }
            let own = (schema.definition(), defined.objects.split(table.name()).1);
            comments.extend(security.policies.iter().map(|policy| show_policy(policy, own, &name)));
            match materializes {
                Some(view) => show_refreshed(path, &table, view)?,
                None => show_table(path, &table)?,
            }
        }
        Kind::Table | Kind::View | Kind::MaterializedView => {
            let stored = find(path, kind, name)?;
            let words = if kind == Kind::View { "VIEW" } else { "MATERIALIZED VIEW" };
            let (name, view) = (shown(&stored), defined.view(&stored)?);
            for (column, text) in &view.comments {
                match column.as_str() {
                    "" => comment(words, &name, &Some(text.clone())),
                    _ => comment(
                        "COLUMN",
                        &format!("{name}.{}", show_name(column)),
                        &Some(text.clone()),
                    ),
                }
            }
            format!("CREATE {words} {name} AS {}", path.view_query(&view.query)?)
        }
        Kind::Schema => {
            if let Some(Object::Schema { comment: text }) =
                defined.objects.get(ObjectKind::Schema, &find(path, kind, name)?)
            {
                comment("SCHEMA", &show_name(own), text);
            }
            format!("CREATE SCHEMA {}", show_name(own))
        }
        Kind::Type => {
            let stored = find(path, kind, name)?;
            if let Some(Object::Enum { comment: text, .. }) =
                defined.objects.get(ObjectKind::Enum, &stored)
            {
                comment("TYPE", &shown(&stored), text);
            }
            let labels: Vec<_> =
                defined.enums[&stored].labels.iter().map(|label| show_text(label)).collect();
            format!("CREATE TYPE {} AS ENUM ({})", shown(&stored), labels.join(", "))
        }
        Kind::Sequence => {
            let (stored, sequence) = match path.serial_column(name) {
                Some((table, column)) => {
                    (sequence_name(&table, column), table.schema().columns[column].sequence())
                }
                None => find(path, kind, name).map(|stored| {
                    match defined.objects.get(ObjectKind::Sequence, &stored) {
                        Some(Object::Sequence(own)) => (stored, Some(*own)),
                        _ => (stored, None),
                    }
                })?,
            };
            format!("CREATE SEQUENCE {} {}", shown(&stored), counting(sequence.unwrap_or_default()))
        }
        Kind::Source => {
            let source = all
                .sources
                .iter()
                .find(|it| it.name == *own)
                .ok_or_else(|| Error::not_found("source", own))?;
            show_source::source(source, &table_of(source.table))
        }
        Kind::Replication => {
            let copy = all
                .replications
                .iter()
                .find(|it| it.name == *own)
                .ok_or_else(|| Error::not_found("replication", own))?;
            show_source::replication(
                copy,
                &copy
                    .definition
                    .takeover
                    .as_ref()
                    .map_or_else(|| table_of(copy.table), |it| shown(&it.name)),
            )
        }
        Kind::Sink => {
            let (_, sink) = all
                .objects
                .sinks()
                .find(|it| it.0 == own)
                .ok_or_else(|| Error::not_found("sink", own))?;
            let source = path
                .defined
                .source_of(sink)
                .ok_or_else(|| Error::invalid("the sink's table has been dropped"))?;
            super::sink::show(own, sink, &shown(source))
        }
        Kind::Mirror => {
            let found = all.mirrors.iter().find(|it| it.name == *own);
            super::mirror::show(found.ok_or_else(|| Error::not_found("mirror", own))?)
        }
        Kind::User => {
            let user = all.users.get(own).ok_or_else(|| Error::not_found("user", own))?;
            comments = crate::ddl::users::show(own, user);
            comments.remove(0)
        }
    };
    Rows::listed(
        SHOW_COLUMNS,
        &[statement].into_iter().chain(comments).map(|it| vec![text(it)]).collect::<Vec<_>>(),
    )
}

/// A name that means this object on the client's path.
fn shown(path: &SearchPath, stored: &str) -> String {
    let name = show_stored_name(&path.defined.objects, stored);
    let is_plain =
        path.defined.objects.split(stored).0 != PUBLIC || path.existing().next() == Some(PUBLIC);
    if is_plain { name } else { format!("{PUBLIC}.{name}") }
}

fn counting(Sequence { start, increment, .. }: Sequence) -> String {
    format!("START WITH {start} INCREMENT BY {increment}")
}

fn column(path: &SearchPath, column: &Column) -> Result<String> {
    let mut words = vec![show_name(&column.name), show_type(&path.defined.objects, column)];
    if let Some(Modifier::Enum(own)) = &column.modifier {
        words[1] =
            shown(path, &own.name) + if column.ty == *column.ty.scalar() { "" } else { "[]" };
    }
    match (column.sequence(), &column.ty) {
        (None, _) => {}
        (Some(sequence), ColumnType::SmallInt) if sequence == Sequence::default() => {
            words[1] = "SMALLSERIAL".to_owned()
        }
        (Some(sequence), ColumnType::Int) if sequence == Sequence::default() => {
            words[1] = "SERIAL".to_owned()
        }
        (Some(sequence), _) if sequence == Sequence::default() => words[1] = "BIGSERIAL".to_owned(),
        (Some(sequence), _) => {
            let when =
                if sequence.identity == Some(Identity::Always) { "ALWAYS" } else { "BY DEFAULT" };
            words.push(format!("GENERATED {when} AS IDENTITY ({})", counting(sequence)));
        }
    }
    words.extend(column.not_null.then(|| "NOT NULL".to_owned()));
    words.extend(show_default(column)?.map(|value| format!("DEFAULT {value}")));
    words.extend(column.merge.map(|rule| format!("MERGE {rule}")));
    Ok(words.join(" "))
}

fn show_sort_by(schema: &keelstore_core::Schema) -> Option<String> {
    let columns: Vec<_> = schema
        .sort_columns()
        .iter()
        .map(|&column| show_name(&schema.columns[column].name))
        .collect();
    (!columns.is_empty()).then(|| format!("sort_by = {}", show_text(&columns.join(", "))))
}

fn show_refreshed(path: &SearchPath, table: &Table, view: &Materialization) -> Result<String> {
    let (schema, refresh) =
        (table.schema(), view.interval.map_or("manual".to_owned(), show_duration));
    let mut options =
        vec![format!("refresh = '{refresh}'"), format!("shards = {}", table.shards())];
    options.extend((schema.replicas > 1).then(|| format!("replicas = {}", schema.replicas)));
    options.extend(show_sort_by(schema));
    let (name, query) = (shown(path, table.name()), path.view_query(&view.query)?);
    Ok(format!("CREATE MATERIALIZED VIEW {name} WITH ({}) AS {query}", options.join(", ")))
}

fn show_table(path: &SearchPath, table: &Table) -> Result<String> {
    let schema = table.schema();
    let mut lines = schema.columns.iter().map(|it| column(path, it)).collect::<Result<Vec<_>>>()?;
    let mut options = Vec::new();
    if schema.is_keyed() {
        let key: Vec<_> =
            schema.key_columns().iter().map(|&c| show_name(&schema.columns[c].name)).collect();
        let nulls = if schema.nulls_not_distinct { " NULLS NOT DISTINCT" } else { "" };
        lines.push(format!("PRIMARY KEY ({}){nulls}", key.join(", ")));
        let upsert = UPSERTS.iter().find(|(_, upsert)| *upsert == schema.upsert);
        options.extend(upsert.map(|(word, _)| format!("upsert = '{word}'")));
    }
    lines.extend(
        schema
            .constraints
            .iter()
            .map(|it| format!("CONSTRAINT {} {} NOT ENFORCED", show_name(&it.name), it.text)),
    );
    options.extend(
        schema
            .version_column()
            .map(|c| format!("version = {}", show_text(&schema.columns[c].name))),
    );
    options.extend((schema.late == Late::Drop).then(|| "late = 'drop'".to_owned()));
    if schema.tombstone_ttl != TableDefinition::new(Vec::new()).tombstone_ttl {
        options.push(format!("tombstone_ttl = '{}'", show_duration(schema.tombstone_ttl)));
    }
    let name_of = |&column: &usize| show_name(&schema.columns[column].name);
    for (word, grain) in Grain::BY_NAME {
        let column = schema
            .time_column()
            .filter(|_| schema.partition_by.is_some_and(|by| by.grain == grain));
        options.extend(
            column.map(|c| {
                format!("partition_by = {}", show_text(&format!("{word}({})", name_of(&c))))
            }),
        );
    }
    options.extend(
        (schema.history != TableDefinition::DEFAULT_HISTORY)
            .then(|| format!("history = '{}'", show_duration(schema.history))),
    );
    options.extend(schema.retention.map(|kept| format!("retention = '{}'", show_duration(kept))));
    options.extend(show_sort_by(schema));
    options.push(format!("shards = {}", table.shards()));
    options.extend((schema.replicas > 1).then(|| format!("replicas = {}", schema.replicas)));
    options.extend(schema.read_only.then(|| "read_only = true".to_owned()));
    let (kind, name) = match temporary_owner(table.name()) {
        Some(_) => ("TEMPORARY TABLE", show_name(path.defined.objects.split(table.name()).1)),
        None => ("TABLE", shown(path, table.name())),
    };
    Ok(format!(
        "CREATE {kind} {name} (\n  {}\n) WITH ({})",
        lines.join(",\n  "),
        options.join(", ")
    ))
}
