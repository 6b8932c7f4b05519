//! PostgreSQL's types, casts, operators and functions, implemented on values. This module does not
//! depend on plans or tables.

pub(crate) mod functions;
pub(crate) mod types;
