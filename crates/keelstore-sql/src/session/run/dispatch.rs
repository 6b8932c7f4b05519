//! Makes one attempt at a statement, by calling the module that implements it.

use datafusion::sql::sqlparser::ast;
use futures::{StreamExt, stream};
use keelstore_core::{ErrorKind, Result};
use keelstore_engine::Attempts;

use crate::client::{Running, Transaction};
use crate::common::error::unless;
use crate::common::presentation::Presentation;
use crate::common::rows::Rows;
use crate::ddl::{define, preview, replications, users};
use crate::dml::{copy_to_file, write};
use crate::exec::scan::refuse_as_buffered;
use crate::parser::{AlterTable, ReplicationStatement, Statement};
use crate::planner::query::Planner;
use crate::session::Sql;
use crate::session::outcome::Effect;
use crate::system;

/// The number of attempts at a query whose nodes fail before it has returned a row.
const QUERY_TRIES: u32 = 3;

impl Sql {
    async fn query(
        &self,
        planner: impl Fn() -> Planner,
        query: ast::Statement,
        presentation: Presentation,
    ) -> Result<Rows> {
        let _computing = self.engine.running_query();
        for _ in 1..if self.cluster.is_some() { QUERY_TRIES } else { 1 } {
            let Rows { schema, mut batches } = planner().run(&query, presentation).await?;
            match batches.next().await {
                Some(Err(error)) if error.kind == ErrorKind::Unavailable => {
                    tracing::debug!(cause = error.message, "a query starts again");
                }
                None => return Ok(Rows { schema, batches: stream::empty().boxed() }),
                first => {
                    return Ok(Rows {
                        schema,
                        batches: stream::iter(first).chain(batches).boxed(),
                    });
                }
            }
        }
        planner().run(&query, presentation).await
    }

    pub(super) async fn dispatch(
        &self,
        statement: Statement,
        running: &Running,
        transaction: &mut Transaction,
        attempts: &mut Attempts,
    ) -> Result<Effect> {
        let (engine, client, buffered) =
            (&self.engine, &running.client, transaction.buffered.clone());
        let planner = || self.planner(client, buffered.clone());
        let buffered_table =
            |name: &str| engine.table(name).ok().filter(|it| buffered.contains_key(&it.id()));
        let (needs_all_rows, empties) = match &statement {
            Statement::AlterTable { name, alter: AlterTable::Swap(other), .. } => {
                (buffered_table(name).or(buffered_table(other)), None)
            }
            Statement::AlterTable { name, .. }
            | Statement::Check(name)
            | Statement::Vacuum { table: name, .. }
            | Statement::Replication(ReplicationStatement::BackUp { table: name, .. }) => {
                (buffered_table(name), None)
            }
            Statement::Truncate(name) | Statement::DropTable { name, .. } => {
                (None, buffered_table(name))
            }
            _ => (None, None),
        };
        if let Some(table) = needs_all_rows {
            return Err(refuse_as_buffered(&table));
        }
        let done = match statement {
            Statement::Client(_) | Statement::CopyIn { .. } => unreachable!("neither is attempted"),
            Statement::Query(query) => {
                return self.query(planner, *query, client.presentation()).await.map(Effect::Rows);
            }
            Statement::CopyOut { query, format } => {
                return Ok(Effect::CopyOut(
                    self.query(planner, *query, Presentation::Postgres).await?,
                    format,
                ));
            }
            Statement::CopyToFile { query, url, format } => {
                let rows = copy_to_file::run(engine, &planner(), *query, &url, format).await?;
                return Ok(Effect::Written(rows));
            }
            Statement::Insert(insert) => {
                let rows = write::insert(&planner(), transaction, *insert).await?;
                return written(running, transaction, rows).await;
            }
            Statement::Update(update) => {
                let rows = write::update(&planner(), transaction, *update).await?;
                return written(running, transaction, rows).await;
            }
            Statement::Delete { delete, is_purge } => {
                let rows = write::delete(&planner(), transaction, *delete, is_purge).await?;
                return written(running, transaction, rows).await;
            }
            Statement::ShowCreateTable(name) => {
                return define::show_table(&*engine.table(&name)?).map(Effect::Rows);
            }
            Statement::Check(name) => {
                return system::check(&*engine.table(&name)?).await.map(Effect::Rows);
            }
            Statement::Rebalance { is_dry_run } => {
                return system::rebalance(engine, is_dry_run).await.map(Effect::Rows);
            }
            Statement::Replication(statement) => {
                let rows = replications::run(engine, statement, attempts).await?;
                return Ok(rows.map_or(Effect::Done, Effect::Rows));
            }
            Statement::User(statement) => users::run(engine, statement).await,
            Statement::CancelQuery(id) => system::cancel(client, &id).await,
            Statement::Vacuum { table, options } => {
                replications::vacuum(engine, &table, &options).await
            }
            Statement::UpgradeCluster => engine.upgrade_cluster().await,
            Statement::AlterNode { name, drains } => engine.drain_node(&name, drains).await,
            Statement::Truncate(name) => engine.table(&name)?.truncate().await,
            Statement::Flush(name) => engine.table(&name)?.flush().await,
            Statement::Compact(name) => engine.table(&name)?.compact().await,
            Statement::CreateTable { create, if_not_exists } => {
                let definition = define::table(engine, &planner(), &create).await?;
                let created = engine.create_table(&create.name, definition).await;
                unless(if_not_exists, ErrorKind::AlreadyExists, created)
            }
            Statement::AlterTable { name, if_exists, alter } => {
                match (engine.table(&name), alter) {
                    (Err(error), _) => unless(if_exists, ErrorKind::NotFound, Err(error)),
                    (_, AlterTable::Rename(to)) => engine.rename_table(&name, &to).await,
                    (_, AlterTable::Swap(other)) => engine.swap_tables(&name, &other).await,
                    (Ok(table), AlterTable::Edits(edits)) => {
                        let (planner, mut definition) =
                            (planner(), table.schema().definition().clone());
                        for edit in &edits {
                            define::edit(&planner, &mut definition, edit).await?;
                        }
                        engine.alter_table(&table, definition).await
                    }
                }
            }
            Statement::DropTable { name, if_exists, cascade } => {
                unless(if_exists, ErrorKind::NotFound, engine.drop_table(&name, cascade).await)
            }
            Statement::CreateView { name, query, start, or_replace } => {
                let columns = planner().binder().view_columns(&name, &query, Presentation::Text);
                columns.map_err(|mut error| {
                    error.position =
                        error.position.zip(start).map(|(own, start)| own.counted_from(start));
                    error
                })?;
                engine.create_view(&name, query, or_replace).await
            }
            Statement::DropView { name, if_exists } => {
                unless(if_exists, ErrorKind::NotFound, engine.drop_view(&name).await)
            }
            Statement::CreateSource {
                name,
                table,
                options,
                selection,
                if_not_exists,
                reads_files,
            } => {
                let (definition, state) = define::source(reads_files, &options, selection)?;
                let created = engine.create_source(&name, &table, definition, state).await;
                unless(if_not_exists, ErrorKind::AlreadyExists, created)
            }
            Statement::AlterSource { name, alteration } => {
                define::alter_source(engine, &name, alteration).await
            }
            Statement::PreviewSource { name, limit } => {
                return preview::rows(engine.preview_source(&name, limit).await?).map(Effect::Rows);
            }
            Statement::DropSource { name, if_exists } => {
                unless(if_exists, ErrorKind::NotFound, engine.drop_source(&name).await)
            }
        };
        done?;
        empties.into_iter().for_each(|table| transaction.forget(table.id()));
        Ok(Effect::Done)
    }
}

async fn written(running: &Running, transaction: &mut Transaction, rows: usize) -> Result<Effect> {
    write::finish(running, transaction).await.map(|()| Effect::Written(rows as u64))
}
