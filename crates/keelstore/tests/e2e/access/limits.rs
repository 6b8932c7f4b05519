//! What one role and its members may use.

use std::thread::scope;

use serde_json::json;

use crate::queries::ENDLESS;
use crate::support::ports::Pg;
use crate::support::server::{Server, eventually};

/// `ana` and `bo` are members of `team`, and `cy` is not.
fn server(limit: &str) -> Server {
    let server = Server::guarded(&[]);
    server.sql("CREATE ROLE team");
    server.sql(&format!("ALTER ROLE team {limit}"));
    for user in ["ana IN ROLE team", "bo IN ROLE team", "cy"] {
        server.sql(&format!("CREATE USER {user} PASSWORD 'pw'"));
    }
    server
}

fn connect<const N: usize>(server: &Server, users: [&str; N]) -> [Pg; N] {
    users.map(|user| Pg::as_user(server.pg_port(), user).unwrap())
}

#[test]
fn a_statement_waits_for_its_role_and_for_no_other() {
    let server = server("SET max_statements = 1");
    let [ana, bo, cy] = connect(&server, ["ana", "bo", "cy"]);
    scope(|threads| {
        let endless = threads.spawn(|| ana.run(ENDLESS));
        let listed = "SELECT id FROM system.queries WHERE user_name = 'ana'";
        let id = eventually("it runs", || server.sql(listed)[0][0].as_str().map(str::to_owned));
        assert_eq!(cy.run("SELECT 1").unwrap(), ["1"]);
        bo.run("SET statement_timeout = 200").unwrap();
        assert!(bo.run("SELECT 1").unwrap_err().contains("statement_timeout"));
        bo.run("RESET statement_timeout").unwrap();
        let waiting = threads.spawn(|| bo.run("SELECT 2"));
        server.wait_for("SELECT count(*) FROM system.queries WHERE user_name = 'bo'", json!([[1]]));
        server.sql(&format!("CANCEL QUERY '{id}'"));
        assert!(endless.join().unwrap().is_err());
        assert_eq!(waiting.join().unwrap().unwrap(), ["2"]);
    });
}

#[test]
fn a_session_cannot_lift_its_roles_timeout() {
    let server = server("SET statement_timeout = '100ms'");
    let [ana] = connect(&server, ["ana"]);
    ana.run("SET statement_timeout = 0").unwrap();
    let error = ana.run(ENDLESS).unwrap_err();
    assert!(error.starts_with("57014") && error.contains("\"team\""), "{error}");
    assert!(ana.run("ALTER ROLE team RESET statement_timeout").unwrap_err().starts_with("42501"));
}

#[test]
fn a_role_is_refused_memory_that_others_get() {
    let server = server("SET max_memory = '16MiB'");
    let [ana, cy] = connect(&server, ["ana", "cy"]);
    let large = "SELECT cardinality(array_agg(value)) FROM generate_series(1, 4000000)";
    let error = ana.run(large).unwrap_err();
    assert!(error.contains("max_memory") && error.contains("\"team\""), "{error}");
    assert_eq!(cy.run(large).unwrap(), ["4000000"]);
    assert_eq!(ana.run(&large.replace("4000000", "40000")).unwrap(), ["40000"]);
}

#[test]
fn members_share_their_roles_connections() {
    let server = server("CONNECTION LIMIT 2");
    let [ana, _bo, _cy] = connect(&server, ["ana", "bo", "cy"]);
    let error = Pg::as_user(server.pg_port(), "bo").err().unwrap();
    assert!(error.starts_with("53300") && error.contains("\"team\""), "{error}");
    drop(ana);
    eventually("a connection is free", || Pg::as_user(server.pg_port(), "bo").ok());
}
