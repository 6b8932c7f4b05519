//! Checks `/openapi.json` against the standard and against real responses. The checks are in
//! `tests/openapi`.

use crate::support::programs::{PYTEST, expect_success};
use crate::support::server::{Server, tool};

#[test]
fn it_is_valid_and_true() {
    let server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT)");
    let mut python = server.command(tool("python/bin/python").to_str().unwrap());
    expect_success(python.args(PYTEST).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/openapi")));
}
