//! The routes: results, parameters, idempotency, and who may call.

use arrow::array::AsArray;
use arrow::ipc::reader::StreamReader;
use serde_json::json;

use crate::support::server::{Answer, NDJSON, Server};

const JSON: (&str, &str) = ("Content-Type", "application/json");

fn accepting(server: &Server, accept: &str, sql: &str) -> Result<Answer, ureq::Error> {
    server.try_post(
        "/v1/sql",
        &[JSON, ("Accept", accept)],
        json!({"sql": sql}).to_string().as_bytes(),
    )
}

#[test]
fn results_name_their_types_and_come_in_four_formats() {
    let server = Server::start();
    let sql = "SELECT 1 AS i, 1.50 AS d, 'a,\"b' AS t, '' AS e, NULL::int AS n, '{}'::json AS j, \
        '00000000-0000-0000-0000-000000000001'::uuid AS u, '2020-01-01 00:00+02'::timestamptz AS z, ARRAY[1] AS i";
    let answer = server.try_sql(sql, json!([])).ok();
    let columns = answer["columns"].as_array().unwrap().iter();
    let columns: Vec<_> = columns
        .map(|c| format!("{} {}", c["name"].as_str().unwrap(), c["type"].as_str().unwrap()))
        .collect();
    assert_eq!(
        columns.join(", "),
        "i INT, d DECIMAL(3,2), t TEXT, e TEXT, n INT, j JSON, u UUID, z TIMESTAMPTZ, i INT[]"
    );
    let (uuid, time) = ("00000000-0000-0000-0000-000000000001", "2019-12-31T22:00:00Z");
    assert_eq!(answer["rows"], json!([[1, "1.50", "a,\"b", "", null, {}, uuid, time, [1]]]));

    let csv = accepting(&server, "text/html, text/csv;q=0.9, */*;q=0.1", sql).unwrap();
    assert_eq!(csv.headers["content-type"], "text/csv");
    assert_eq!(
        csv.text(),
        format!("i,d,t,e,n,j,u,z,i\n1,1.50,\"a,\"\"b\",\"\",,{{}},{uuid},{time},[1]\n")
    );
    assert_eq!(
        accepting(&server, NDJSON, "SELECT unnest([1, 2]) AS n").unwrap().text(),
        "{\"n\":1}\n{\"n\":2}\n"
    );
    accepting(&server, "text/html", sql).unwrap().fails(406, &["text/csv"]);
}

#[test]
fn a_column_without_an_alias_is_named_by_its_text() {
    let server = Server::start();
    server.sql("CREATE TABLE s (a TEXT, n INT)");
    for (sql, header) in [
        ("SELECT 1, SUM(n), count(*), s.a::int FROM s GROUP BY a", "1,sum(n),count(*),a"),
        ("SELECT n+1, *, -n FROM s", "n + 1,a,n,-n"),
        ("SELECT max(n) FROM s UNION ALL SELECT 2", "max(n)"),
        ("SELECT 1, 1, version()", "1,1,version"),
    ] {
        let answer = accepting(&server, "text/csv", sql).unwrap().text();
        assert_eq!(answer.lines().next(), Some(header));
    }
}

#[test]
fn an_arrow_result_holds_no_byte_of_another_row() {
    let server = Server::start();
    server.sql("CREATE TABLE s (k INT PRIMARY KEY, note TEXT) WITH (shards = 1)");
    server.sql("INSERT INTO s VALUES (1, 'a text that was deleted'), (2, 'a text that remains')");
    server.sql("DELETE FROM s WHERE k = 1");
    let answer = accepting(
        &server,
        "application/vnd.apache.arrow.stream",
        "SELECT note, struct(note) FROM s",
    )
    .unwrap();
    assert!(!answer.text().contains("deleted"));
    let batch = StreamReader::try_new(&answer.body[..], None).unwrap().next().unwrap().unwrap();
    assert_eq!(batch.column(0).as_string_view().value(0), "a text that remains");
}

#[test]
fn a_result_that_fails_part_way_never_looks_complete() {
    let server = Server::start();
    let failing_at = |row: u32| {
        format!("SELECT repeat('x', 100), 1 / (value - {row}) FROM generate_series(1, 300000)")
    };
    accepting(&server, "text/csv", &failing_at(9000)).unwrap().fails(400, &["division by zero"]);
    assert!(accepting(&server, "text/csv", &failing_at(299_000)).is_err());
    assert!(!server.cli(&["sql", "--format", "csv", "-c", &failing_at(299_000)]).status.success());
    let log = server.read("log");
    let line = log.lines().find(|line| line.contains("after its first rows")).unwrap();
    assert!(line.contains("INFO") && line.contains("division by zero"), "{line}");
    assert_eq!(
        accepting(&server, "text/csv", &failing_at(0)).unwrap().text().lines().count(),
        300_001
    );
}

#[test]
fn parameters_are_values_and_take_their_type_from_their_place() {
    let server = Server::start();
    server.sql("CREATE TABLE p (k BIGINT PRIMARY KEY, a TEXT, at TIMESTAMP, j JSON, l INT[], d DECIMAL(4,2))");
    let text = "'); DROP TABLE p; -- $1 \u{0}";
    let row = json!([i64::MIN, text, "9999-12-31 23:59:59", {"a": [1]}, [1, null], "1.25"]);
    server.try_sql("INSERT INTO p VALUES ($1, $2, $3, $4, $5, $6)", row).ok();
    let sql = "SELECT a, j, l, d FROM p WHERE k = $1 AND a = $2 AND at > $3 AND d = $4 AND k = ANY($5) AND $6 LIMIT $7";
    let found = server
        .try_sql(sql, json!([i64::MIN, text, "9000-01-01", 1.25, [i64::MIN, 2], true, 1]))
        .ok();
    assert_eq!(found["rows"], json!([[text, {"a": [1]}, [1, null], "1.25"]]));
    server.try_sql("SELECT $1, $2", json!([1])).fails(400, &["no parameter $2"]);
    server.try_sql("SELECT $1", json!([1, 2])).fails(400, &["takes 1 parameters"]);
}

#[test]
fn scans_read_only_what_the_filter_and_the_projection_need() {
    let server = Server::start();
    server.sql("CREATE TABLE s (k INT, u UUID, at TIMESTAMPTZ, note TEXT, PRIMARY KEY (k, u)) WITH (shards = 1)");
    let uuid = "00000000-0000-0000-0000-000000000001";
    for day in 1..=3 {
        server.sql(&format!("INSERT INTO s VALUES ({day}, '{uuid}', '2026-01-0{day}', 'x')"));
    }
    let expect = |filter: &str, access: &str, rows: usize| {
        let plan = server.sql(&format!("EXPLAIN SELECT note FROM s WHERE {filter}")).to_string();
        assert!(plan.contains(&format!("{access}, columns=[note]")), "{plan}");
        assert_eq!(
            server.sql(&format!("SELECT note FROM s WHERE {filter}")).as_array().unwrap().len(),
            rows
        );
    };
    expect(&format!("k = 2 AND u = '{uuid}'"), "key look-up", 1);
    expect(&format!("k IN (1, 3, 9) AND u = '{uuid}'"), "key look-up", 2);
    expect("k = 2", "1 of 3 chunks", 1);
    expect("at >= '2026-01-02'", "2 of 3 chunks", 2);
    expect("at > now() + INTERVAL '100 years'", "0 of 3 chunks", 0);
}

#[test]
fn a_retry_with_its_idempotency_key_is_applied_once_also_across_a_crash() {
    let mut server = Server::with_table_t();
    let write = |server: &Server, key: &str, n: i64| {
        let body = format!("{{\"k\":1,\"ts\":1,\"n\":{n}}}\nbad");
        server.post(
            "/v1/tables/t/rows?on_error=skip",
            &[("Content-Type", NDJSON), ("Idempotency-Key", key)],
            body.as_bytes(),
        )
    };
    let first = json!({"position": 1, "rows": 1, "rejected": 1});
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(write(&server, "a", 1).ok(), first));
        }
    });
    assert_eq!(write(&server, "b", 10).ok()["position"], 2);
    server.sql("FLUSH TABLE t");
    server.crash_and_restart();
    assert_eq!(write(&server, "a", 1).ok(), first);
    write(&server, "a", 2).fails(409, &["another body"]);
    assert_eq!(
        server.sql("SELECT n, (SELECT count(*) FROM system.rejects) FROM t"),
        json!([[11, 2]])
    );
}

#[test]
fn a_statement_takes_no_idempotency_key() {
    let server = Server::with_table_t();
    let body = json!({"sql": "INSERT INTO t (k, ts, n) VALUES (1, 1, 1)"}).to_string();
    let answer = server.post("/v1/sql", &[JSON, ("Idempotency-Key", "a")], body.as_bytes());
    answer.fails(400, &["Idempotency-Key", "/rows"]);
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[0]]));
}

#[test]
fn a_page_on_another_site_cannot_call_the_server() {
    let server = Server::with_table_t();
    let drop_table =
        |header| server.post("/v1/sql", &[JSON, header], br#"{"sql": "DROP TABLE IF EXISTS t"}"#);
    for origin in
        ["https://example.com", "null", "http://localhost:1", "http://127.0.0.1.example.com"]
    {
        drop_table(("Origin", origin)).fails(403, &["Origin"]);
    }
    for host in [
        "example.com",
        "127.0.0.1.example.com",
        "localhost.example.com:7480",
        "example.com@localhost",
    ] {
        drop_table(("Host", host)).fails(403, &["Host"]);
    }
    // An HTML form can send this content type without a CORS preflight.
    server
        .post("/v1/sql", &[("Content-Type", "text/plain")], br#"{"sql": "DROP TABLE t"}"#)
        .fails(415, &[]);
    server.sql("SELECT * FROM t");
    for header in [("Origin", server.url.as_str()), ("Host", "localhost:7480"), ("Host", "[::1]")] {
        drop_table(header).ok();
    }
}

#[test]
fn every_failure_has_the_same_shape() {
    let server = Server::with_table_t();
    server.get("/health").ok();
    crate::support::server::eventually("the server is ready", || {
        (server.get("/ready").status == 200).then_some(())
    });
    server.get("/v1/sql").fails(405, &[]);
    server.get("/nowhere").fails(404, &["/v1/sql"]);
    server.post("/v1/sql", &[JSON], b"SELECT 1").fails(400, &["the body must be like"]);
    server.try_sql("SELEC 1", json!([])).fails(400, &["syntax error"]);
    server.write("none", NDJSON, "{}").fails(404, &["table \"none\" does not exist"]);
    server.write("%ff", NDJSON, "{}").fails(400, &[]);
    server.write("t", "text/plain", "{}").fails(415, &[NDJSON]);
    server
        .write("t?on_eror=skip", NDJSON, "{}")
        .fails(400, &["on_eror", "on_error, unknown_fields"]);
    server.write("t?epoch=days", NDJSON, "{}").fails(400, &["'s', 'ms', 'us', 'ns'"]);
}

#[test]
fn explain_shows_each_plan_once() {
    let server = Server::with_table_t();
    let scans = |sql: &str| server.sql(sql).to_string().matches("TableScan").count();
    assert_eq!(scans("EXPLAIN SELECT n FROM t"), 1);
    assert_eq!(scans("EXPLAIN SELECT k FROM t WHERE n = (SELECT max(n) FROM t)"), 2);
}
