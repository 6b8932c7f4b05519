//! Turns a parsed query into a plan, following PostgreSQL's rules.
//!
//! `bind` resolves every name and type, using the tables and views that `names` finds. `query`
//! binds and runs the queries of one statement, `cells` computes single values, and `transform`
//! plans a source's SELECT.

pub(crate) mod bind;
pub(crate) mod cells;
pub(crate) mod index_keys;
pub(crate) mod live_views;
pub(crate) mod names;

pub(crate) mod query;
pub(crate) mod transform;
