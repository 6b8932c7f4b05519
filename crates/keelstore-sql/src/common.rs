//! The few types that every layer of this crate uses.

pub(crate) mod action;
pub(crate) mod error;
pub(crate) mod memory_account;
pub(crate) mod presentation;
pub(crate) mod result_limit;
pub(crate) mod rows;
pub(crate) mod stop;
