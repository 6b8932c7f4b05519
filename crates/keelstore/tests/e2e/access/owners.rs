//! A role that owns a schema gains nothing by what it defines there, and a change of definitions opens no hidden row.

use serde_json::json;

use crate::support::ports::Pg;
use crate::support::server::{NDJSON, Server, eventually};

/// `al` owns the schema `al`, and may see row 1 of `t`.
pub(super) fn start() -> (Server, Pg, Pg) {
    let server = Server::guarded(&[]);
    let admin = Pg::connect(&server).unwrap();
    for sql in [
        "CREATE USER al PASSWORD 'pw'; CREATE SCHEMA al AUTHORIZATION al",
        "CREATE TABLE t (k INT PRIMARY KEY, who TEXT, card TEXT); INSERT INTO t VALUES (1, 'al', '1'), (2, 'bo', 'secret')",
        "GRANT ALL ON t TO al; ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (who = current_user)",
    ] {
        admin.run(sql).unwrap();
    }
    let al = Pg::as_user(server.pg_port(), "al").unwrap();
    (server, admin, al)
}

#[track_caller]
pub(super) fn fails(pg: &Pg, sql: &str, state: &str) {
    let error = pg.run(sql).unwrap_err();
    assert!(error.starts_with(state), "{error}");
}

#[test]
fn a_refreshed_view_is_guarded_by_the_tables_that_it_has_read() {
    let (_server, admin, al) = start();
    let feed = |query: &str| al.run(&format!("CREATE OR REPLACE VIEW al.feed AS {query}")).unwrap();
    feed("SELECT card FROM t");
    admin.run("CREATE MATERIALIZED VIEW report WITH (refresh = 'manual') AS TABLE al.feed; GRANT SELECT ON report TO al").unwrap();
    feed("SELECT sql AS card FROM system.query_log");
    fails(&al, "TABLE report", "42501");
    fails(&admin, "REFRESH MATERIALIZED VIEW report", "42501");
    admin.run("DROP TABLE t; CREATE TABLE t (card TEXT)").unwrap();
    fails(&al, "TABLE report", "42501");
    feed("SELECT 'open'::text AS card");
    admin.run("REFRESH MATERIALIZED VIEW report").unwrap();
    assert_eq!(al.run("TABLE report").unwrap(), ["open"]);
}

#[test]
fn a_scheduled_refresh_shows_no_value_and_waits_for_no_other_owner() {
    let (server, admin, al) = start();
    let create = "CREATE MATERIALIZED VIEW al.endless WITH (refresh = '1 second') AS";
    al.run(&format!("{create} {} WITH NO DATA", crate::queries::ENDLESS)).unwrap();
    server.wait_for("SELECT count(*) FROM system.queries WHERE user_name = 'al'", json!([[1]]));
    admin.run("CREATE MATERIALIZED VIEW total WITH (refresh = '1 second') AS SELECT sum(card::int) FROM t WITH NO DATA; GRANT SELECT ON total TO al").unwrap();
    let error =
        "SELECT error FROM system.materialized_views WHERE name = 'total' AND error IS NOT NULL";
    assert!(eventually("it fails", || admin.run(error).unwrap().pop()).contains("secret"));
    assert!(!al.run(error).unwrap()[0].contains("secret"));
    assert!(!server.read("log").contains("secret"));
}

#[test]
fn a_policy_keeps_its_meaning_when_a_table_that_it_reads_changes() {
    let (_server, admin, al) = start();
    admin.run("CREATE TABLE m (member TEXT, helps TEXT); INSERT INTO m VALUES ('al', 'al'); GRANT SELECT ON m TO al").unwrap();
    admin.run("ALTER POLICY own ON t USING (EXISTS (SELECT FROM m WHERE member = current_user AND helps = who))").unwrap();
    admin
        .run("ALTER TABLE m ADD COLUMN who TEXT DEFAULT 'al'; CREATE TABLE other (LIKE m)")
        .unwrap();
    assert_eq!(al.run("SELECT k FROM t").unwrap(), ["1"]);
    for change in ["RENAME helps TO aids", "DROP COLUMN helps", "SWAP WITH other"] {
        fails(&admin, &format!("ALTER TABLE m {change}"), "2BP01");
    }
    admin.run("CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE t ADD COLUMN mood mood").unwrap();
    admin.run("CREATE POLICY moody ON t AS RESTRICTIVE USING (mood IS NULL)").unwrap();
    fails(&admin, "DROP TYPE mood CASCADE", "2BP01");
}

#[test]
fn explain_tells_nothing_of_hidden_rows() {
    let (mut server, admin, al) = start();
    admin.run("FLUSH TABLE t").unwrap();
    fails(&al, "EXPLAIN ANALYZE SELECT k FROM t", "42501");
    server.log_in("al", "pw");
    let [below, above] = ["sa", "sz"].map(|bound| {
        let plan = server.sql(&format!("EXPLAIN SELECT k FROM t WHERE k > 1 AND card > '{bound}'"));
        plan.to_string().replace(bound, "")
    });
    assert!(below.contains("chunks") && !below.contains(" of "), "{below}");
    assert_eq!(below.replace("sz", ""), above.replace("sa", ""));
}

#[test]
fn explain_does_not_tell_how_many_hidden_rows_pass_a_term() {
    let (mut server, admin, _al) = start();
    admin.run("INSERT INTO t SELECT k, 'bo', 'common' FROM generate_series(3, 70000) k").unwrap();
    admin.run("CREATE INDEX ON t (card); FLUSH TABLE t").unwrap();
    server.log_in("al", "pw");
    let plan = |term: &str, value: &str| {
        let plan = server
            .sql(&format!("EXPLAIN SELECT card, count(*) FROM t WHERE {term}{value} GROUP BY 1"));
        plan.to_string().replace(value.trim_matches('\''), "")
    };
    assert!(plan("card = ", "'common'").contains("index="));
    assert_eq!(plan("card = ", "'common'"), plan("card = ", "'absent'"));
    assert_eq!(plan("k > ", "10007"), plan("k > ", "90007"));
    assert_eq!(plan("k = ", "10007"), plan("k = ", "90007"));
}

#[test]
fn a_policy_or_a_view_that_fails_on_a_hidden_row_does_not_quote_it() {
    let (_server, admin, al) = start();
    assert!(
        al.run("SELECT who::int FROM t").unwrap_err().contains("\"al\""),
        "its own row is quoted"
    );
    admin.run("CREATE TABLE u AS TABLE t; CREATE VIEW v AS SELECT k FROM u WHERE card::int = 1; GRANT SELECT ON v TO al").unwrap();
    admin.run("ALTER POLICY own ON t USING (card::int = 1)").unwrap();
    for sql in [
        "TABLE v",
        "TABLE t",
        "SELECT (SELECT max(k) FROM t)",
        "DELETE FROM t",
        "INSERT INTO t VALUES (2, 'al', '1')",
    ] {
        let error = al.run(sql).unwrap_err();
        assert!(error.starts_with("22P02") && !error.contains("secret"), "{sql}: {error}");
    }
    for query in [
        "SELECT k FROM u WHERE card::int = 1",
        "SELECT (SELECT sum(card::int) FROM u)",
        "SELECT (SELECT max(card) FROM u)::int",
        "WITH n AS MATERIALIZED (SELECT card::int FROM u) SELECT count(*) FROM n JOIN n m USING (card)",
    ] {
        admin
            .run(&format!("DROP VIEW v; CREATE VIEW v AS {query}; GRANT SELECT ON v TO al"))
            .unwrap();
        assert!(admin.run("TABLE v").unwrap_err().contains("secret"), "{query}");
        assert!(!al.run("TABLE v").unwrap_err().contains("secret"), "{query}");
    }
}

#[test]
fn an_owner_takes_nothing_that_belongs_to_others() {
    let (_server, admin, al) = start();
    admin.run("CREATE SEQUENCE numbers; CREATE TABLE old (k INT); CREATE VIEW report AS TABLE old; DROP TABLE old").unwrap();
    al.run("CREATE TABLE al.x (k INT); CREATE TABLE al.y (k INT); CREATE TABLE al.z (k INT)")
        .unwrap();
    al.run("DROP TABLE al.z").unwrap();
    fails(&al, "CREATE TABLE al.s (id BIGINT DEFAULT nextval('numbers'))", "42501");
    al.run("SET search_path = public, al").unwrap();
    fails(&al, "RESTORE TABLE x FROM al.y AS OF now()", "42501");
    admin.run("GRANT CREATE ON SCHEMA public TO al").unwrap();
    fails(&al, "CREATE TABLE report (k INT)", "42P07");
    fails(&al, "UNDROP TABLE al.z AS public.pg_class", "42501");
    fails(&admin, "SET ROLE al; CREATE TOKEN mine", "42501");
}

#[test]
fn an_upsert_cannot_take_a_hidden_row() {
    let (_server, admin, al) = start();
    admin.run("CREATE POLICY any_update ON t FOR UPDATE USING (true)").unwrap();
    fails(&al, "INSERT INTO t VALUES (2, 'al')", "42501");
}

#[test]
fn a_restricted_role_does_not_get_the_receipt_of_another() {
    let (mut server, admin, _al) = start();
    admin.run("CREATE USER bo PASSWORD 'pw'; GRANT ALL ON t TO bo").unwrap();
    let mut write = |user| {
        server.log_in(user, "pw");
        let headers = [("Content-Type", NDJSON), ("Idempotency-Key", "batch-1")];
        server.post("/v1/tables/t/rows", &headers, br#"{"k": 3, "who": "al"}"#)
    };
    let first = write("al").ok();
    write("bo").fails(409, &["another role"]);
    assert_eq!(write("al").ok(), first);
}
