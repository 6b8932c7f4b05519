//! The statements that change definitions within a transaction.

use keelstore_catalog::{FormatVersion, PUBLIC, temporary_owner};
use keelstore_core::{Error, ErrorKind, Result};

use crate::client::{Client, SearchPath, TEMPORARY, Transaction};
use crate::common::error::unless;
use crate::ddl::{define, drop, indexes, materialized, objects, relations, users};
use crate::dml::write;
use crate::parser::{AlterTable, CreateTable, Kind, Name, Statement};
use crate::planner::query::Planner;

pub(super) async fn run(
    planner: &Planner,
    transaction: &mut Transaction,
    statement: Statement,
) -> Result<()> {
    let (engine, path, work) =
        (&planner.names.client.engine, planner.path(), &mut transaction.work);
    match statement {
        Statement::User(statement) => users::run(&planner.names.client, work, statement),
        Statement::Object(statement) => objects::run(planner, work, statement).await,
        Statement::Index(statement) => indexes::run(planner, work, statement).await,
        Statement::Mention(_, names) => {
            names.iter().try_for_each(|name| planner.names.find(path, name).map(|_| ()))
        }
        Statement::Truncate { names, restarts_identity } => {
            for table in names.iter().map(|name| path.table(name)).collect::<Result<Vec<_>>>()? {
                work.truncate(&table).await?;
                for column in table
                    .schema()
                    .columns
                    .iter()
                    .filter(|it| restarts_identity && it.sequence().is_some())
                {
                    objects::restart(&table, column, None).await?;
                }
            }
            Ok(())
        }
        Statement::AlterTable { alter: AlterTable::SetOwner, name, .. }
            if objects::check_sequence(path, &name).is_ok() =>
        {
            Ok(())
        }
        Statement::AlterTable { kind, name, if_exists, alter } => {
            let found = if kind != Kind::Table {
                objects::find(path, kind, &name)
            } else {
                path.relation(&name, "table")
            };
            match found {
                Ok(stored) => alter_relation(planner, transaction, &stored, alter).await,
                Err(error) => unless(if_exists, ErrorKind::NotFound, Err(error)),
            }
        }
        Statement::Drop { kind, names, if_exists, cascade, purge } => {
            drop::run(path, work, (kind, &names), if_exists, (cascade, purge)).await
        }
        Statement::CreateView { name, query, start, or_replace } => {
            relations::create_view(planner, work, &name, (&query, start), or_replace)
        }
        Statement::CreateSource { name, table, options, selection, if_not_exists, reads_files } => {
            let can_add = path.table(&table).is_ok_and(|table| table.schema().knows_former_names);
            let (definition, state) = define::source(reads_files, &options, selection, can_add)?;
            let created =
                work.create_source(&name, path.table(&table)?.name(), definition, state).await;
            unless(if_not_exists, ErrorKind::AlreadyExists, created)
        }
        Statement::AlterSource { name, alteration } => {
            define::alter_source(engine, work, &name, alteration).await
        }
        Statement::DropSource { name, if_exists } => {
            unless(if_exists, ErrorKind::NotFound, work.drop_source(&name).await)
        }
        _ => unreachable!("it changes no definition"),
    }
}

async fn alter_relation(
    planner: &Planner,
    transaction: &mut Transaction,
    stored: &str,
    alter: AlterTable,
) -> Result<()> {
    let (path, work) = (planner.path(), &mut transaction.work);
    let (schema, own) = path.defined.objects.split(stored);
    match alter {
        AlterTable::SetOwner => Ok(()),
        AlterTable::Rename(to) => {
            relations::rename(
                work,
                stored,
                &path.place(&Name { schema: to.schema.or(Some(schema.to_owned())), ..to })?,
            )
            .await
        }
        AlterTable::SetSchema(to) if to == schema => Ok(()),
        AlterTable::SetSchema(to) => {
            relations::rename(
                work,
                stored,
                &path.place(&Name { schema: Some(to), own: own.to_owned() })?,
            )
            .await
        }
        AlterTable::Swap(other) => {
            let other = path.relation(&other, "table")?;
            if path.defined.is_materialized(stored) != path.defined.is_materialized(&other) {
                return Err(Error::invalid("a table cannot be swapped with a materialized view"));
            }
            relations::check_alike(stored, &other).and_then(|()| work.swap_tables(stored, &other))
        }
        AlterTable::Edits(edits) if path.defined.is_materialized(stored) => {
            materialized::alter(work, stored, path.defined.tables.get(stored), &edits).await
        }
        AlterTable::Edits(edits) => {
            define::alter_table(planner, work, &path.defined.table(stored)?, &edits).await
        }
    }
}

/// Returns the stored name of a new table. The first temporary one gives its client a schema.
fn place(client: &Client, path: &SearchPath, create: &CreateTable) -> Result<String> {
    let schema = create.name.schema.as_deref();
    if !create.is_temporary && schema != Some(TEMPORARY) {
        return path.place(&create.name);
    } else if schema.is_some_and(|schema| schema != TEMPORARY) {
        return Err(Error::invalid(
            "a temporary table has a schema of its own; leave the schema out",
        ));
    }
    client.require_connection("a temporary table")?;
    client.engine.write_version().require(FormatVersion::V2, "a temporary table")?;
    let mut connection = client.connection.lock();
    let schema = connection.temporary.get_or_insert_with(|| client.engine.temporary_schema());
    Ok(keelstore_catalog::stored_name(&schema.name, &create.name.own))
}

/// Returns the number of rows that CREATE TABLE … AS has written.
pub(super) async fn create_table(
    planner: &Planner,
    transaction: &mut Transaction,
    create: &CreateTable,
    if_not_exists: bool,
) -> Result<u64> {
    let (client, defined) = (&planner.names.client, &planner.path().defined);
    let name = place(client, planner.path(), create)?;
    if create.is_dropped_on_commit && temporary_owner(&name).is_none() {
        return Err(Error::invalid("ON COMMIT is only for a temporary table"));
    } else if if_not_exists && defined.has_relation(&name) {
        return Ok(0);
    }
    let (columns, plan) =
        create.query.as_ref().map(|query| planner.binder().table_of(query)).transpose()?.unzip();
    let definition =
        define::table(planner, &mut transaction.work, create, columns.unwrap_or_default()).await?;
    relations::make_room(&mut transaction.work, &name)?;
    if transaction.is_one_statement() && plan.is_none() && defined.objects.split(&name).0 == PUBLIC
    {
        let created = client.engine.create_table(&name, definition).await;
        return unless(if_not_exists, ErrorKind::AlreadyExists, created).map(|()| 0);
    }
    transaction.work.create_table(&name, definition).await?;
    let table = transaction.work.table(&name)?;
    transaction.dropped_on_commit.extend(create.is_dropped_on_commit.then(|| table.id()));
    match plan.filter(|_| !create.is_without_rows) {
        Some(plan) => write::fill(planner, transaction, &table, plan).await,
        None => Ok(0),
    }
}
