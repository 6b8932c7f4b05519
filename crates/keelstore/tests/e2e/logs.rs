//! `system.query_log` and `system.audit_log`.

use serde_json::json;

use crate::queries::ENDLESS;
use crate::support::nodes::Cluster;
use crate::support::ports::{Flight, Pg};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{ADMIN_PASSWORD, Server, eventually};

#[test]
fn a_user_finds_the_own_statements_without_their_values_after_a_restart() {
    let mut server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, a TEXT)");
    server.sql("CREATE USER ana PASSWORD 'pw' ROLE writer");
    server.log_in("ana", "pw");
    let pg = Pg::connect(&server).unwrap();
    pg.run("INSERT INTO t VALUES (1, 'private'), (2, 'private')").unwrap();
    Flight::connect(&server).run("SELECT a FROM t WHERE k > 0 ORDER BY a").unwrap();
    server.try_sql("SELECT a::int FROM t", json!([])).fails(400, &["private"]);
    let own = "SELECT user_name, sql, rows, sqlstate FROM system.query_log WHERE sql NOT LIKE '%query_log%' ORDER BY started_at";
    let expected = json!([
        ["ana", "INSERT INTO t VALUES (?, ?), (?, ?)", 2, null],
        ["ana", "SELECT a FROM t WHERE k > ? ORDER BY a", 2, null],
        ["ana", "SELECT a::int FROM t", 0, "22P02"],
    ]);
    assert_eq!(server.sql(own), expected);
    let measured = "SELECT duration_ms > 0, bytes > 0, memory_bytes > 0 FROM system.query_log WHERE sql LIKE 'SELECT a FROM%'";
    assert_eq!(server.sql(measured), json!([[true, true, true]]));
    drop(pg);
    assert!(server.terminate().success());
    server.restart().unwrap();
    assert_eq!(server.sql(own), expected);

    server.log_in("admin", ADMIN_PASSWORD);
    let all = server.sql("SELECT * FROM system.query_log").to_string();
    assert!(all.contains("CREATE USER ana PASSWORD ?") && all.contains("a::int"), "{all}");
    server.sql("DROP USER ana");
    server.sql("CREATE USER ana PASSWORD 'pw'");
    server.log_in("ana", "pw");
    assert_eq!(server.sql(own), json!([]));
    assert!(!all.contains("private") && !all.contains("pw"), "{all}");
}

#[test]
fn the_audit_log_has_logins_refusals_ddl_and_grants() {
    let server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT)");
    server.sql("CREATE USER ana PASSWORD 'pw'");
    server.sql("GRANT INSERT ON t TO ana");
    assert!(Pg::as_user(server.pg_port(), "admin").is_err());
    let ana = Pg::as_user(server.pg_port(), "ana").unwrap();
    ana.run("INSERT INTO t VALUES (1)").unwrap();
    ana.run("SELECT k FROM t WHERE k = 5").unwrap_err();
    assert_eq!(
        server.sql("SELECT user_name, event, request, error IS NULL FROM system.audit_log WHERE address = '127.0.0.1' AND event <> 'login' ORDER BY at"),
        json!([
            ["admin", "ddl", "CREATE TABLE t (k INT)", true],
            ["admin", "grant", "CREATE USER ana PASSWORD ?", true],
            ["admin", "grant", "GRANT INSERT ON t TO ana", true],
            ["admin", "failed login", null, false],
            ["ana", "refusal", "SELECT k FROM t WHERE k = ?", false],
        ])
    );
    let logins = "SELECT user_name FROM system.audit_log WHERE event = 'login' ORDER BY at";
    assert_eq!(server.sql(logins), json!([["admin"], ["ana"]]));
}

#[test]
fn a_log_forgets_what_is_older_than_its_time() {
    let server = Server::with(&[
        "serve",
        "--data",
        "data",
        "--query-log-keep",
        "2s",
        "--audit-log-keep",
        "0s",
    ]);
    server.sql("CREATE TABLE early (k INT)");
    let early = "SELECT count(*) FROM system.query_log WHERE sql LIKE 'CREATE%'";
    server.wait_for(early, json!([[0]]));
    assert_ne!(server.sql("SELECT count(*) FROM system.query_log"), json!([[0]]));
    assert_eq!(server.sql("SELECT count(*) FROM system.audit_log"), json!([[0]]));
}

#[test]
fn quick_statements_do_not_push_out_a_slow_one() {
    let mut server = Server::with(&["serve", "--data", "data", "--kept-log-size", "16KiB"]);
    let pg = Pg::connect(&server).unwrap();
    pg.run(&format!("SET statement_timeout = 150; {ENDLESS}")).unwrap_err();
    (0..2000).for_each(|_| drop(pg.run("SHOW timezone").unwrap()));
    drop(pg);
    assert!(server.terminate().success());
    // A start deletes what is past the limit.
    server.restart().unwrap();
    server.wait_for("SELECT count(*) < 2000 FROM system.query_log", json!([[true]]));
    let slow = "SELECT count(*) FROM system.query_log WHERE sqlstate = '57014'";
    assert_eq!(server.sql(slow), json!([[1]]));
}

#[test]
fn a_node_has_the_statements_of_one_that_has_died() {
    let database = PostgreSQL::start();
    let [mut a, b] = Cluster::new(&database, Store::shared()).nodes(["a", "b"]);
    a.sql("SELECT 1 AS marked");
    let marked = "SELECT node FROM system.query_log WHERE sql LIKE '%AS marked'";
    b.wait_for(marked, json!([["a"]]));
    a.crash();
    let answer = eventually("b answers", || {
        Some(b.try_sql(marked, json!([]))).filter(|it| it.status != 503)
    });
    assert_eq!(answer.ok()["rows"], json!([["a"]]));
}
