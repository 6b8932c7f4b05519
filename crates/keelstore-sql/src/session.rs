//! The crate's entry point: takes a client's statement from its text to its outcome.
//!
//! `run` checks that the statement is allowed, and hands it to the layer that does its work.
//! `prepare` describes a statement before it runs, and `plan_cache` answers small queries that
//! come again without planning them. `schedule` refreshes materialized views, and `view_reader` serves sinks.

pub(crate) mod client_statements;
pub(crate) mod connections;
pub(crate) mod direct_write;
pub(crate) mod latency;

pub(crate) mod name_sources;
pub(crate) mod outcome;
mod plan_cache;
pub(crate) mod prepare;
pub(crate) mod run;
mod schedule;
mod view_reader;

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion_distributed::Worker;
use keelstore_catalog::{ObjectKind, PUBLIC, stored_name};
use keelstore_core::Result;
use keelstore_engine::{Engine, Names};

use crate::client::{Client, Shared, Transaction};
use crate::common::action::Action;
use crate::common::error::from_datafusion;
use crate::exec::distributed::Channels;
use crate::exec::peers::Cluster;

use crate::exec::setup;
use crate::logs::{LogRetention, Logs};
use crate::parser::{self, Params, Statement};
use crate::pg_catalog::Inventory;
use crate::planner::cells;
use crate::planner::names::Relation;
use crate::planner::query::Planner;
use connections::Connections;
use futures::future::BoxFuture;
use name_sources::NameSources;
use plan_cache::PlanCache;

/// The approximate memory that one token takes while its statement is parsed and planned.
const BYTES_PER_TOKEN: usize = 500;

/// The number of tokens that need no memory reservation, so that an ordinary statement, such as an
/// INSERT of a few thousand rows, runs even while others have reserved all the memory.
const FREE_TOKENS: usize = 50_000;

pub struct Sql {
    engine: Arc<Engine>,
    session: Arc<SessionState>,
    cluster: Option<Arc<Cluster>>,
    connections: Arc<Connections>,
    plans: PlanCache,
    shared: Arc<Shared>,
}

impl Sql {
    /// Queries that outgrow their memory spill into the directory `spill`. `channels` is set only
    /// on a node of a cluster.
    pub fn new(
        engine: Arc<Engine>,
        spill: &Path,
        channels: Option<Arc<dyn Channels>>,
        logs: LogRetention,
    ) -> Result<Self> {
        let mut session = setup::build(&engine, spill).map_err(from_datafusion)?;
        let cluster = channels.map(|channels| Cluster::join(&mut session, &engine, channels));
        let cluster = cluster.transpose().map_err(from_datafusion)?;
        let plans = PlanCache::new(engine.memory().limit());
        let shared =
            Arc::new(Shared { logs: Logs::new(&engine, logs), quotas: Default::default() });
        Ok(Self {
            session: Arc::new(session),
            plans,
            shared,
            engine,
            cluster,
            connections: Arc::default(),
        })
    }

    /// Returns the worker that serves requests from the other nodes' [`Channels`].
    pub fn worker(&self) -> Option<Worker> {
        self.cluster.as_ref().map(|cluster| cluster.worker.clone())
    }

    /// Stores the entries of the query log and the audit log as they come. It never returns.
    pub async fn keep_logs(&self) {
        let Logs { queries: [quick, slow], audit: [usual, floods], .. } = &self.shared.logs;
        tokio::join!(
            quick.keep_storing(),
            slow.keep_storing(),
            usual.keep_storing(),
            floods.keep_storing()
        );
    }

    /// Stores the entries that are still in memory.
    pub async fn store_logs(&self) -> Result<()> {
        let Logs { queries: [quick, slow], audit: [usual, floods], .. } = &self.shared.logs;
        let (quick, slow, usual, floods) =
            tokio::join!(quick.store(), slow.store(), usual.store(), floods.store());
        quick.and(slow).and(usual).and(floods)
    }

    /// The tables, views and system tables on which the client has some privilege.
    pub async fn relations(&self, client: &Arc<Client>) -> Result<Vec<Relation>> {
        self.engine.refresh().await?;
        client.authorize(Action::Query)?;
        let names = client.transaction.lock().await.work.names()?;
        let access = client.access(names.clone());
        let mut all = self.sources(client, names).relations(client.presentation());
        all.retain(|it| {
            it.schema == "system" || access.can_see(&stored_name(&it.schema, &it.name))
        });
        Ok(all)
    }

    /// The schemas that users can have tables in.
    pub fn schemas(&self) -> Vec<String> {
        let names = self.engine.names();
        names
            .objects
            .all(ObjectKind::Schema)
            .map(|it| it.0.clone())
            .chain([PUBLIC.to_owned()])
            .collect()
    }

    /// Parses a statement. Also returns its number of parameters, and a memory reservation that the
    /// caller must keep while the statement is planned.
    fn parse(&self, sql: &str, params: Params) -> Result<(Statement, usize, MemoryReservation)> {
        let memory = MemoryConsumer::new("the statement's text")
            .register(&self.session.runtime_env().memory_pool);
        let admit = |tokens: usize| {
            memory
                .try_resize(tokens.saturating_sub(FREE_TOKENS) * BYTES_PER_TOKEN)
                .map_err(from_datafusion)
        };
        let (statement, params) = parser::parse(sql, params, admit)?;
        Ok((statement, params, memory))
    }

    /// A planner for the transaction's next statement.
    fn planner(&self, client: &Arc<Client>, transaction: &mut Transaction) -> Result<Planner> {
        let (names, view) = transaction.sight()?;
        let described = transaction.fixed_names(client, &names).map(|it| self.sources(client, it));
        let sources = NameSources { past: transaction.past.clone(), ..self.sources(client, names) };
        Ok(sources.planner_with(
            described.as_ref().unwrap_or(&sources),
            view,
            transaction.only_reads(client),
        ))
    }

    /// Looks up the table of the past that an attempt at a statement has lacked. Returns whether there was one.
    fn look_up_past<'a>(
        &'a self,
        client: &'a Arc<Client>,
        transaction: &'a mut Transaction,
    ) -> BoxFuture<'a, Result<bool>> {
        let past = transaction.past.clone();
        let compute = move |moment| async move {
            // A second run of the statement could see more of the log.
            transaction.script = None;
            cells::moment(&self.planner(client, transaction)?, &moment).await
        };
        Box::pin(async move { past.look_up(&self.engine, compute).await })
    }

    fn sources(&self, client: &Arc<Client>, defined: Arc<Names>) -> NameSources {
        let (session, connections) = (self.session.clone(), self.connections.clone());
        NameSources {
            client: client.clone(),
            session,
            connections,
            path: client.search_path(defined),
            past: Arc::default(),
        }
    }
}
