//! The statements that define things: tables, views and the other objects of a schema, sources,
//! users, replications and backups.

pub(crate) mod backups;
pub(crate) mod define;
pub(crate) mod drop;
pub(crate) mod history;
pub(crate) mod indexes;
pub(crate) mod materialized;
pub(crate) mod objects;
pub(crate) mod preview;
pub(crate) mod relations;
pub(crate) mod replications;
pub(crate) mod users;
