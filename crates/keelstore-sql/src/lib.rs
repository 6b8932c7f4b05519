//! SQL: our own statements, and queries on DataFusion.
//!
//! `parse` reads a statement. `define` makes tables and sources, `write` turns INSERT, UPDATE and
//! DELETE into events, and `query` runs the rest over `scan` and `system`. `exact` mends the places
//! where DataFusion's defaults would give a wrong answer. `transform` runs a source's SELECT, and
//! `cluster` a query across nodes. `copies` has the statements of replications and backups.

mod cluster;
mod copies;
mod copy;
mod define;
mod error;
mod exact;
mod memory;
mod names;
mod parse;
mod preview;
mod query;
mod rows;
mod scan;
mod session;
mod sketches;
mod system;
mod transform;
mod write;

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::sql::sqlparser::ast;
use datafusion_distributed::Worker;
use futures::{StreamExt, stream};
use keelstore_core::{ErrorKind, Result};
use keelstore_engine::{Attempts, Engine};

pub use cluster::Channels;
pub use datafusion_distributed::grpc::BoxCloneSyncChannel;
pub use parse::{Script, check_syntax, split};
pub use rows::Rows;
use serde_json::value::RawValue;
pub use transform::SqlTransforms;

use cluster::Cluster;
use names::Names;
use parse::{AlterTable, Statement};
use query::Planner;

/// About what a token takes while its statement is parsed and planned.
const BYTES_PER_TOKEN: usize = 500;
/// An ordinary statement, such as an INSERT of some thousand rows, runs even while others hold all
/// the memory.
const FREE_TOKENS: usize = 50_000;
/// Of a query whose nodes fail before it has given a row.
const QUERY_TRIES: u32 = 3;

pub struct Sql {
    engine: Arc<Engine>,
    session: Arc<SessionState>,
    cluster: Option<Arc<Cluster>>,
}

impl Sql {
    /// Queries that outgrow their memory spill into the folder `spill`. A cluster's node has
    /// `channels`.
    pub fn new(
        engine: Arc<Engine>,
        spill: &Path,
        channels: Option<Arc<dyn Channels>>,
    ) -> Result<Self> {
        let mut session = session::build(&engine, spill).map_err(error::from_datafusion)?;
        let cluster = channels.map(|channels| Cluster::join(&mut session, &engine, channels));
        let cluster = cluster.transpose().map_err(error::from_datafusion)?;
        Ok(Self { session: Arc::new(session), engine, cluster })
    }

    /// What serves the other nodes' [`Channels`].
    pub fn worker(&self) -> Option<Worker> {
        self.cluster.as_ref().map(|cluster| cluster.worker.clone())
    }

    /// Runs one statement. `params` are JSON values for `$1`, `$2` and so on.
    pub async fn execute(&self, sql: &str, params: &[&RawValue]) -> Result<Rows> {
        self.engine.refresh().await?;
        let mut attempts = self.engine.attempts();
        loop {
            match self.attempt(sql, params, &mut attempts).await {
                Err(error) if self.engine.should_redo(&error, &mut attempts).await => {}
                result => return result,
            }
        }
    }

    async fn query(&self, query: ast::Statement) -> Result<Rows> {
        let planner = || Planner::new(Names::new(&self.engine, &self.session));
        for _ in 1..if self.cluster.is_some() { QUERY_TRIES } else { 1 } {
            let Rows { schema, mut batches } = planner().run(query.clone()).await?;
            match batches.next().await {
                Some(Err(error)) if error.kind == ErrorKind::Unavailable => {
                    tracing::debug!(cause = ?error.message, "a query starts again");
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
        planner().run(query).await
    }

    async fn attempt(
        &self,
        sql: &str,
        params: &[&RawValue],
        attempts: &mut Attempts,
    ) -> Result<Rows> {
        let engine = &self.engine;
        let planner = || Planner::new(Names::new(engine, &self.session));
        let memory = MemoryConsumer::new("the statement's text")
            .register(&self.session.runtime_env().memory_pool);
        let admit = |tokens: usize| {
            memory
                .try_resize(tokens.saturating_sub(FREE_TOKENS) * BYTES_PER_TOKEN)
                .map_err(error::from_datafusion)
        };
        let done = match parse::parse(sql, params, admit)? {
            Statement::Query(query) => {
                let running = engine.running_query();
                return Ok(self.query(*query).await?.holding(running));
            }
            Statement::Copy { query, url, format } => {
                return copy::copy(engine, &planner(), *query, &url, format).await;
            }
            Statement::Insert(insert) => return write::insert(&planner(), *insert).await,
            Statement::Update(update) => return write::update(&planner(), *update).await,
            Statement::Delete { delete, is_purge } => {
                return write::delete(&planner(), *delete, is_purge).await;
            }
            Statement::ShowCreateTable(name) => return define::show_table(&*engine.table(&name)?),
            Statement::Check(name) => return system::check(&*engine.table(&name)?).await,
            Statement::Rebalance { is_dry_run } => {
                return system::rebalance(engine, is_dry_run).await;
            }
            Statement::Copies(statement) => return copies::run(engine, statement, attempts).await,
            Statement::Vacuum { table, options } => copies::vacuum(engine, &table, &options).await,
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
            Statement::CreateView { name, query, or_replace } => {
                Names::new(engine, &self.session).plan_view(&name, &query).await?;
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
                return preview::rows(engine.preview_source(&name, limit).await?);
            }
            Statement::DropSource { name, if_exists } => {
                unless(if_exists, ErrorKind::NotFound, engine.drop_source(&name).await)
            }
        };
        done.map(|()| Rows::none())
    }
}

/// IF EXISTS and IF NOT EXISTS.
fn unless(excused: bool, kind: ErrorKind, result: Result<()>) -> Result<()> {
    result.or_else(|error| if excused && error.kind == kind { Ok(()) } else { Err(error) })
}
