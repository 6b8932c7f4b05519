//! The statements that define things: tables, sources, users, replications and backups.

pub(crate) mod define;
pub(crate) mod preview;
pub(crate) mod replications;
pub(crate) mod users;
