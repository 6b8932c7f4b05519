//! SQL: Keelstore's own statements, and queries that DataFusion runs.
//!
//! The modules are layers, and each imports only from those before it:
//!
//! 1. `common`: actions and their rights, results, and errors.
//! 2. `parser`: from text to a statement.
//! 3. `postgres_semantics`: PostgreSQL's types and functions.
//! 4. `exec`: optimizes and runs logical plans, over scans of tables, on one node or several. `logs` keeps
//!    finished statements and audited events.
//! 5. `client`: a connection's user, rights, settings and transaction.
//! 6. `planner`: binds a query to a typed logical plan.
//! 7. `ddl`, `dml`, `system` and `pg_catalog`, which do not import each other.
//! 8. `session`: [`Sql`], which takes each statement through the layers below.

mod client;
mod common;
mod ddl;
mod dml;
mod exec;
mod logs;
mod parser;
mod pg_catalog;
mod planner;
mod postgres_semantics;
mod session;
mod system;

pub use client::{Block, Client, Login, setting_set_by};
pub use common::action::Action;
pub use common::error::ended;
pub use common::presentation::Presentation;
pub use common::rows::Rows;
pub use datafusion_distributed::grpc::BoxCloneSyncChannel;
pub use ddl::users::Verifier;
pub use ddl::users::tokens::{TOKEN_PREFIX, login_of_token};
pub use dml::write::Load;
pub use exec::distributed::Channels;
pub use logs::{DROPPED_LOG_ENTRIES, LogRetention};
pub use parser::{Param, Params, Script, check_syntax, quoted, split, split_name};
pub use planner::names::Relation;
pub use planner::transform::SqlTransforms;
pub use session::Sql;
pub use session::direct_write::DirectWrite;
pub use session::latency::LATENCIES;
pub use session::outcome::{Effect, Outcome};
pub use session::prepare::Prepared;
