//! Runs the docs pages whose examples need only a server. The other pages run with the tests of
//! their subjects.

use serde_json::json;

use crate::support::docs::run;
use crate::support::file_source::serve;
use crate::support::server::{Server, tool};

#[test]
fn the_tutorial_holds_on_the_real_flights() {
    let server = Server::start();
    std::os::unix::fs::symlink(
        tool("flights/flights.csv"),
        server.folder.path().join("flights.csv"),
    )
    .unwrap();
    run("tutorial.md", &server, str::to_owned);
    assert_eq!(
        server.sql("SELECT count(*), sum(distance) FROM planes"),
        json!([[4043, 348_433_440]])
    );
    assert_eq!(
        server.sql("SELECT count(*) FROM system.rejects WHERE error LIKE '%key is missing%'"),
        json!([[2512]])
    );
}

#[test]
fn the_reference_examples_run() {
    for page in [
        "input.md",
        "cli.md",
        "tables.md",
        "indexes.md",
        "materialized-views.md",
        "schemas.md",
        "sql.md",
        "http.md",
        "changes.md",
        "backup.md",
        "history.md",
        "access.md",
        "logs.md",
        "erasure.md",
    ] {
        run(page, &serve(&[], &[]), str::to_owned);
    }
}
