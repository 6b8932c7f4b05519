//! The statements that define things: tables, views and the other objects of a schema, sources,
//! users, rights, replications and backups.

pub(crate) mod backups;
pub(crate) mod define;
mod dependencies;
pub(crate) mod drop;
pub(crate) mod history;
pub(crate) mod indexes;
pub(crate) mod materialized;
pub(crate) mod objects;
pub(crate) mod owned;
pub(crate) mod ownership;
pub(crate) mod policies;
pub(crate) mod preview;
pub(crate) mod privileges;
pub(crate) mod relations;
pub(crate) mod replications;
pub(crate) mod users;
