//! The statements that change definitions within a transaction.

use keelstore_catalog::{FormatVersion, PUBLIC, temporary_owner};
use keelstore_core::{Error, ErrorKind, Result};

use crate::client::{Client, SearchPath, TEMPORARY, Transaction, securable};
use crate::common::error::unless;
use crate::ddl::{
    define, drop, indexes, materialized, objects, owned, ownership, policies, privileges,
    relations, users,
};
use crate::dml::write;
use crate::parser::{AlterTable, CreateTable, Kind, Name, PrivilegeStatement, Statement};
use crate::planner::query::Planner;

/// Returns what to tell the client.
pub(super) async fn run(
    planner: &Planner,
    transaction: &mut Transaction,
    statement: Statement,
) -> Result<Option<String>> {
    let (engine, path, work) =
        (&planner.names.client.engine, planner.path(), &mut transaction.work);
    let done = match statement {
        Statement::User(statement) => users::run(&planner.names.client, work, statement),
        Statement::Privilege(statement) => {
            return change_privileges(planner, work, statement).await;
        }
        Statement::Policy(statement) => policies::run(planner, work, statement).await,
        Statement::Object(statement) => return objects::run(planner, work, statement).await,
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
        Statement::AlterTable { alter: AlterTable::SetOwner(_), name, .. }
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
                Ok(stored) if let AlterTable::SetOwner(to) = &alter => {
                    if temporary_owner(&stored).is_some() {
                        return Ok(None);
                    }
                    return ownership::set_owner(
                        planner,
                        work,
                        &securable(&path.defined, &stored),
                        to,
                    );
                }
                Ok(stored) => alter_relation(planner, transaction, &stored, alter).await,
                Err(error) => unless(if_exists, ErrorKind::NotFound, Err(error)),
            }
        }
        Statement::Drop { kind, names, if_exists, cascade, purge } => {
            drop::run(
                (path, &planner.names.access),
                work,
                (kind, &names),
                if_exists,
                (cascade, purge),
            )
            .await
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
    };
    done.map(|()| None)
}

async fn change_privileges(
    planner: &Planner,
    work: &mut keelstore_engine::Transaction,
    statement: PrivilegeStatement,
) -> Result<Option<String>> {
    use PrivilegeStatement as S;
    let done = match statement {
        S::Grant(granting, targets) => {
            return privileges::grant(planner, work, &granting, &targets);
        }
        S::Defaults { roles, schemas, granting, of_tables } => {
            return privileges::alter_defaults(
                planner,
                work,
                (&roles, &schemas),
                (&granting, of_tables),
            );
        }
        S::Membership { roles, members, how } => {
            users::change_members(&planner.names.client, work, (&roles, &members), how)
        }
        S::ReassignOwned { from, to } => owned::reassign(planner, work, &from, &to),
        S::DropOwned { by, cascade } => owned::drop_owned(planner, work, &by, cascade).await,
    };
    done.map(|()| None)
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
        AlterTable::SetOwner(_) => unreachable!("it has a notice, so the caller runs it"),
        AlterTable::Rename(to) => {
            relations::rename(
                &planner.names.access,
                work,
                stored,
                &path.place(&Name { schema: to.schema.or(Some(schema.to_owned())), ..to })?,
            )
            .await
        }
        AlterTable::SetSchema(to) if to == schema => Ok(()),
        AlterTable::SetSchema(to) => {
            relations::rename(
                &planner.names.access,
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
            let has_policies = |name| {
                path.defined.find_table(name).is_some_and(|it| it.schema().row_security.is_enabled)
            };
            if has_policies(stored) != has_policies(&other) {
                return Err(Error::invalid(
                    "only one of the tables has row-level security, so the swap would turn it off for that name; enable it on both, or on neither",
                ));
            }
            crate::ddl::policies::release(
                &path.defined,
                work,
                &[stored.to_owned(), other.clone()].into(),
                false,
            )
            .await?;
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
    relations::make_room(&planner.names.access, &mut transaction.work, &name)?;
    let needs_no_record = ownership::privileges_of_new(planner, &name) == Default::default();
    if transaction.is_one_statement()
        && plan.is_none()
        && defined.objects.split(&name).0 == PUBLIC
        && needs_no_record
    {
        let created = client.engine.create_table(&name, definition).await;
        return unless(if_not_exists, ErrorKind::AlreadyExists, created).map(|()| 0);
    }
    transaction.work.create_table(&name, definition).await?;
    ownership::adopt(planner, &mut transaction.work, &name)?;
    let table = transaction.work.table(&name)?;
    transaction.dropped_on_commit.extend(create.is_dropped_on_commit.then(|| table.id()));
    match plan.filter(|_| !create.is_without_rows) {
        Some(plan) => write::fill(planner, transaction, &table, plan).await,
        None => Ok(0),
    }
}
