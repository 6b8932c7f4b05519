//! Makes one attempt at a statement, by calling the module that implements it.

use datafusion::sql::sqlparser::ast;
use futures::{FutureExt, StreamExt, stream};
use keelstore_core::{ErrorKind, Result};
use keelstore_engine::Attempts;

use crate::client::{Client, Running, Transaction};
use crate::common::error::unless;

use crate::common::presentation::Presentation;
use crate::common::rows::Rows;
use crate::ddl::{define, objects, preview, replications};
use crate::dml::copy_to_file;
use crate::dml::write::{self, Written};

use crate::parser::{CursorStatement, Kind, Statement};
use crate::planner::query::Planner;
use crate::session::Sql;
use crate::session::outcome::Effect;
use crate::system;

/// The number of attempts at a query whose nodes fail before it has returned a row.
const QUERY_TRIES: u32 = 3;

impl Sql {
    async fn query(
        &self,
        mut planner: impl FnMut() -> Result<Planner>,
        query: ast::Statement,
        presentation: Presentation,
    ) -> Result<Rows> {
        let _computing = self.engine.running_query();
        for _ in 1..if self.cluster.is_some() { QUERY_TRIES } else { 1 } {
            let Rows { schema, mut batches } = planner()?.run(&query, presentation).await?;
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
        planner()?.run(&query, presentation).await
    }

    pub(super) async fn dispatch(
        &self,
        statement: Statement,
        running: &Running,
        transaction: &mut Transaction,
        attempts: &mut Attempts,
    ) -> Result<Effect> {
        let (engine, client) = (&self.engine, &running.client);
        if statement.action().can_be_granted() && !client.rights().is_admin() {
            let names = transaction.work.names()?;
            super::authorize::check(
                &client.access(names.clone()),
                &client.search_path(names),
                &statement,
            )?;
        }
        let mut planner = || self.planner(client, transaction);
        let done = match statement {
            Statement::Query(query) | Statement::Cursor(CursorStatement::Declare { query, .. }) => {
                return self.query(planner, *query, client.presentation()).await.map(Effect::Rows);
            }
            Statement::CopyOut { query, format } => {
                return Ok(Effect::CopyOut(
                    self.query(planner, *query, Presentation::Postgres).await?,
                    format,
                ));
            }
            Statement::CopyToFile { query, url, format } => {
                let rows = copy_to_file::run(engine, &planner()?, *query, &url, format).await?;
                return Ok(Effect::Written(rows));
            }
            Statement::Insert(insert) => {
                return write::insert(&planner()?, transaction, &insert).await.map(written);
            }
            Statement::Change(change) => {
                return write::change(&planner()?, transaction, &change).await.map(written);
            }
            Statement::CreateTable { create, if_not_exists } => {
                let rows =
                    super::define::create_table(&planner()?, transaction, &create, if_not_exists)
                        .await?;
                return Ok(if create.query.is_some() {
                    Effect::Written(rows)
                } else {
                    Effect::Done
                });
            }
            Statement::CreateMaterialized(create) => {
                return super::materialized::create(&planner()?, transaction, &create)
                    .await
                    .map(Effect::Notice);
            }
            Statement::Refresh { name, is_without_rows } => {
                // The rows are those that the view's owner sees, whoever asks.
                let caller = planner()?;
                let name = objects::find(caller.path(), Kind::MaterializedView, &name)?;
                let owner = caller.names.access.privileges(&name).owner.as_deref();
                let planner = self
                    .planner(&Client::for_the_server(engine, &self.shared, owner), transaction)?;
                super::materialized::refresh(&planner, transaction, &name, is_without_rows).await
            }
            Statement::ShowCreate(kind, name) => {
                return define::show_create(
                    planner()?.path(),
                    &*transaction.work.definitions()?,
                    kind,
                    &name,
                )
                .map(Effect::Rows);
            }
            Statement::Check(name) => {
                return system::check(&*planner()?.path().table(&name)?).await.map(Effect::Rows);
            }
            Statement::Rebalance { is_dry_run } => {
                return system::rebalance(engine, is_dry_run).await.map(Effect::Rows);
            }
            Statement::Backup(statement) => {
                return super::backups::run(
                    &planner()?,
                    &mut transaction.work,
                    &statement,
                    attempts,
                )
                .boxed()
                .await;
            }
            Statement::Replication(statement) => {
                let rows = replications::run(&planner()?, statement).await?;
                return Ok(rows.map_or(Effect::Done, Effect::Rows));
            }

            Statement::Mirror(statement) => {
                return Box::pin(super::mirrors::run(engine, client, transaction, statement)).await;
            }
            Statement::Sink(statement) => {
                super::sinks::run(&planner()?, &mut transaction.work, statement).boxed().await
            }
            Statement::Token(statement) => {
                let rows =
                    crate::ddl::users::tokens::run(&planner()?, &mut transaction.work, statement)
                        .boxed()
                        .await?;
                return Ok(rows.map_or(Effect::Done, Effect::Rows));
            }
            Statement::CancelQuery(id) => system::cancel(client, &id).await,
            Statement::Vacuum { table, options } => {
                let table = planner()?.path().table(&table)?;
                let notes = replications::vacuum(engine, &table, &options).await?;
                return Ok(if notes.is_empty() {
                    Effect::Done
                } else {
                    Effect::Notice(notes.join("\n"))
                });
            }
            Statement::SetShards { name, if_exists, count } => match planner()?.path().table(&name)
            {
                Ok(table) => {
                    // The change goes on in the background, so it could not be reported as cancelled.
                    running.begin_to_finish()?;
                    engine.set_shards(&table, crate::ddl::define::number("shards", &count)?).await
                }
                Err(error) => unless(if_exists, ErrorKind::NotFound, Err(error)),
            },
            Statement::UpgradeCluster => engine.upgrade_cluster().await,
            Statement::AlterNode { name, drains } => engine.drain_node(&name, drains).await,
            Statement::Flush(name) => planner()?.path().table(&name)?.flush().await,
            Statement::Compact(name) => planner()?.path().table(&name)?.compact().await,
            Statement::PreviewSource { name, limit } => {
                return preview::rows(engine.preview_source(&name, limit).await?).map(Effect::Rows);
            }
            other => {
                let notice = super::define::run(&planner()?, transaction, other).await?;
                return Ok(notice.map_or(Effect::Done, Effect::Notice));
            }
        };
        done.map(|()| Effect::Done)
    }
}

fn written(written: Written) -> Effect {
    match written {
        Written::Count(rows) => Effect::Written(rows),
        Written::Rows(rows) => Effect::Rows(rows),
    }
}
