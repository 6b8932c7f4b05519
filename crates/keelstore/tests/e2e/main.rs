//! The real binary, as its users meet it. One test program, because linking is slow.

mod broker;
mod cli;
mod concurrency;
mod docs;
mod http;
mod input;
mod kafka;
mod server;
mod slt;
