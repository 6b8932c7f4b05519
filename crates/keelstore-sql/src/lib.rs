//! SQL: our own statements, and queries on DataFusion.
//!
//! `parse` reads a statement, and `run` takes it from there for a `client`, if its `action` is
//! allowed. `define` makes tables and sources, `write` turns INSERT, UPDATE and DELETE into events,
//! and `query` runs the rest: `bind` makes a typed plan, by the `types` and `functions` of
//! PostgreSQL, and `exec` runs that over `scan`, `system` and `pg_catalog`. `look_up` finds one key
//! with no plan. `transform` runs a source's SELECT, and `cluster` a query across nodes. `copies` has
//! the statements of replications and backups, and `users` those of users. `prepare` describes a
//! statement before it runs.

mod action;
mod bind;
mod client;
mod cluster;
mod copies;
mod copy_to_file;
mod define;
mod error;
mod exec;
mod functions;
mod latency;
mod look_up;
mod memory;
mod names;
mod outcome;
mod parse;
mod pg_catalog;
mod plan;
mod prepare;
mod preview;
mod query;
mod rows;
mod run;
mod scan;
mod session;

mod system;
mod transform;
mod types;
mod users;
mod write;

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion_distributed::Worker;
use keelstore_core::{ErrorKind, Result};
use keelstore_engine::Engine;

pub use action::Action;
pub use bind::Presentation;
pub use client::{Block, Client, Login};
pub use cluster::Channels;
pub use datafusion_distributed::grpc::BoxCloneSyncChannel;
pub use error::ended;
pub use latency::LATENCIES;
pub use names::Relation;
pub use outcome::{Effect, Outcome};
pub use parse::{Param, Params, Script, check_syntax, quoted, setting_set_by, split};
pub use prepare::Prepared;
pub use rows::Rows;
pub use transform::SqlTransforms;
pub use users::Verifier;
pub use write::Load;

use client::HeldTables;
use cluster::Cluster;
use names::Names;
use parse::Statement;
use query::Planner;

/// About what a token takes while its statement is parsed and planned.
const BYTES_PER_TOKEN: usize = 500;
/// An ordinary statement, such as an INSERT of some thousand rows, runs even while others hold all
/// the memory.
const FREE_TOKENS: usize = 50_000;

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

    /// The tables, views and system tables.
    pub async fn relations(&self, client: &Arc<Client>) -> Result<Vec<Relation>> {
        self.engine.refresh().await?;
        client.authorize(Action::Query)?;
        Ok(Names::new(client, &self.session, HeldTables::new()).relations())
    }

    /// Also gives how many parameters it takes, and the memory to keep while it is planned.
    fn parse(&self, sql: &str, params: Params) -> Result<(Statement, usize, MemoryReservation)> {
        let memory = MemoryConsumer::new("the statement's text")
            .register(&self.session.runtime_env().memory_pool);
        let admit = |tokens: usize| {
            memory
                .try_resize(tokens.saturating_sub(FREE_TOKENS) * BYTES_PER_TOKEN)
                .map_err(error::from_datafusion)
        };
        let (statement, params) = parse::parse(sql, params, admit)?;
        Ok((statement, params, memory))
    }

    fn planner(&self, client: &Arc<Client>, held: HeldTables) -> Planner {
        Planner::new(Names::new(client, &self.session, held))
    }
}

/// IF EXISTS and IF NOT EXISTS.
fn unless(excused: bool, kind: ErrorKind, result: Result<()>) -> Result<()> {
    result.or_else(|error| if excused && error.kind == kind { Ok(()) } else { Err(error) })
}
