//! Runs each file of `tests/sql` as it is, and again with a flush, a compaction or a `kill -9`
//! after every statement, and on a cluster. The answers must be the same.

use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::Server;
use crate::support::slt::{self, Between};

fn run_all(between: Between) {
    run_all_on(between, || vec![Server::start()]);
}

fn run_all_on(between: Between, start: impl Fn() -> Vec<Server>) {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sql")).unwrap();
    let files: Vec<_> = files.flatten().collect();
    assert!(!files.is_empty());
    for file in files {
        slt::run(&file.path(), start(), between, "");
    }
}

#[test]
fn as_written() {
    run_all(Between::Nothing);
}

#[test]
fn with_cached_plans() {
    run_all(Between::Repeat);
}

#[test]
fn with_flushes() {
    run_all(Between::Each("FLUSH"));
}

#[test]
fn with_compactions() {
    run_all(Between::Each("COMPACT"));
}

#[test]
fn with_crashes() {
    run_all(Between::Crash);
}

#[test]
fn on_a_cluster() {
    let database = PostgreSQL::start();
    run_all_on(Between::Nothing, || {
        Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]).into()
    });
}
