//! The statements that change definitions within a transaction.

use keelstore_core::{ErrorKind, Result};

use crate::client::Transaction;
use crate::common::error::unless;
use crate::common::presentation::Presentation;
use crate::ddl::{define, users};
use crate::parser::{AlterTable, Statement};
use crate::planner::query::Planner;

pub(super) async fn run(
    planner: &Planner,
    transaction: &mut Transaction,
    statement: Statement,
) -> Result<()> {
    let (engine, names) = (&planner.names.client.engine, &planner.names.defined);
    let (is_one_statement, work) = (transaction.is_one_statement(), &mut transaction.work);
    match statement {
        Statement::User(statement) => users::run(engine, work, statement),
        Statement::Truncate(name) => work.truncate(&names.table(&name)?).await,
        Statement::CreateTable { create, if_not_exists } => {
            let definition = define::table(planner, &create).await?;
            let created = match is_one_statement {
                true => engine.create_table(&create.name, definition).await,
                false => work.create_table(&create.name, definition).await,
            };
            unless(if_not_exists, ErrorKind::AlreadyExists, created)
        }
        Statement::AlterTable { name, if_exists, alter } => match (names.table(&name), alter) {
            (Err(error), _) => unless(if_exists, ErrorKind::NotFound, Err(error)),
            (_, AlterTable::Rename(to)) => work.rename_table(&name, &to),
            (_, AlterTable::Swap(other)) => work.swap_tables(&name, &other),
            (Ok(table), AlterTable::Edits(edits)) => {
                let mut definition = table.schema().definition().clone();
                for edit in &edits {
                    define::edit(planner, &mut definition, edit).await?;
                }
                work.alter_table(&table, definition).await
            }
        },
        Statement::DropTable { name, if_exists, cascade } => {
            unless(if_exists, ErrorKind::NotFound, work.drop_table(&name, cascade))
        }
        Statement::CreateView { name, query, start, or_replace } => {
            let columns = planner.binder().view_columns(&name, &query, Presentation::Text);
            columns.map_err(|mut error| {
                error.position =
                    error.position.zip(start).map(|(own, start)| own.counted_from(start));
                error
            })?;
            work.create_view(&name, query, or_replace)
        }
        Statement::DropView { name, if_exists } => {
            unless(if_exists, ErrorKind::NotFound, work.drop_view(&name))
        }
        Statement::CreateSource { name, table, options, selection, if_not_exists, reads_files } => {
            let can_add = names.table(&table).is_ok_and(|table| table.schema().knows_former_names);
            let (definition, state) = define::source(reads_files, &options, selection, can_add)?;
            let created = work.create_source(&name, &table, definition, state).await;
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
