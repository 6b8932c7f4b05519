//! A source's declared columns and its SELECT, and PREVIEW SOURCE.

use serde_json::{Value, json};

use crate::support::broker::{Broker, reserve_address};
use crate::support::server::Server;
use crate::support::sources::{
    TOTALS, events, failure, follow_advice, run_page, setup, wait_until_caught_up,
};

const REJECTS: &str = "SELECT origin, error FROM system.rejects ORDER BY origin";

/// Returns a CREATE SOURCE into `t`, named after its topic. `options` starts with a comma.
fn statement(brokers: &str, topic: &str, columns: &str, options: &str, select: &str) -> String {
    let from = format!("brokers = '{brokers}', topic = '{topic}'{options}");
    format!("CREATE SOURCE {topic} INTO t FROM KAFKA {columns} WITH ({from}) AS {select}")
}

fn lines(values: Value) -> Vec<String> {
    values.as_array().unwrap().iter().map(Value::to_string).collect()
}

#[test]
fn declared_columns_have_their_own_units_and_reach_nested_json() {
    let (broker, server) = (Broker::shared(), Server::start());
    server.sql(
        "CREATE TABLE t (k BIGINT PRIMARY KEY, s TIMESTAMPTZ, us TIMESTAMPTZ, ns TIMESTAMPTZ,
           city TEXT, address JSON, first TEXT, price DECIMAL(30,2), tags TEXT[], paid DECIMAL(9,2))",
    );
    broker.create_topic("nested", 1);
    let full = r#"{"ID": 1, "s": 1, "us": 1, "ns": 1000000, "cents": 1999, "more": 0, "body": {
        "address": {"city": "Łódź"}, "tags": ["a", "b"], "price": 12345678901234567890.12}}"#;
    let others =
        [r#"{"id": 2, "cents": 1, "body": {"address": null}}"#, r#"{"id": 3, "cents": 0}"#];
    broker.produce("nested", 0, [full, others[0], others[1], r#"{"id": 4}"#]);
    server.sql(&statement(
        &broker.address,
        "nested",
        "(id BIGINT, s TIMESTAMPTZ EPOCH 's', us TIMESTAMPTZ EPOCH 'us', ns TIMESTAMPTZ,
          cents BIGINT, body JSON)",
        ", epoch = 'ns'",
        "SELECT id AS k, s, us, ns, body -> 'address' ->> 'city' AS city, body -> 'address' AS address,
           body -> 'tags' ->> 0 AS first, body ->> 'price' AS price, body ->> 'tags' AS tags,
           cents / 100.0 AS paid WHERE cents > 0",
    ));
    wait_until_caught_up(&server);
    assert_eq!(
        server.sql("SELECT s, us, ns FROM t WHERE k = 1"),
        json!([[
            "1970-01-01T00:00:01Z",
            "1970-01-01T00:00:00.000001Z",
            "1970-01-01T00:00:00.001Z"
        ]])
    );
    assert_eq!(
        server.sql("SELECT k, city, address, first, price, tags, paid FROM t ORDER BY k"),
        json!([
            [1, "Łódź", {"city": "Łódź"}, "a", "12345678901234567890.12", ["a", "b"], "19.99"],
            [2, null, null, null, null, null, "0.01"]
        ])
    );
    assert_eq!(server.sql("SELECT unknown_fields FROM system.sources"), json!([[{"more": 1}]]));
}

#[test]
fn a_transform_reads_a_records_key_time_and_place() {
    let (broker, server) = (Broker::shared(), Server::start());
    server.sql("CREATE TABLE t (k TEXT PRIMARY KEY, at TIMESTAMPTZ, p INT, o BIGINT, a TEXT)");
    broker.create_topic("metadata", 2);
    let record = |key: &str| (key.to_owned(), Some(json!({"a": key.to_uppercase()}).to_string()));
    broker.produce_at(("metadata", 0), 1500, [record("x")]);
    let gone = ("gone".to_owned(), None);
    broker.produce_at(("metadata", 1), 2000, [record("gone"), record("y"), gone]);
    let select = "SELECT _key AS k, _timestamp AS at, _partition AS p, _offset AS o, a";
    server.sql(&statement(&broker.address, "metadata", "", "", select));
    wait_until_caught_up(&server);
    assert_eq!(
        server.sql("SELECT * FROM t ORDER BY k"),
        json!([
            ["x", "1970-01-01T00:00:01.500Z", 0, 0, "X"],
            ["y", "1970-01-01T00:00:02Z", 1, 1, "Y"]
        ])
    );
}

#[test]
fn an_absent_field_stays_absent_through_an_expression() {
    let (broker, server) = (Broker::shared(), Server::start());
    server.sql(
        "CREATE TABLE t (k INT PRIMARY KEY, bare TEXT DEFAULT 'd' MERGE LAST,
           made TEXT DEFAULT 'd' MERGE LAST, other TEXT MERGE LAST)",
    );
    server.sql("INSERT INTO t VALUES (1, 'o', 'o', 'o'), (2, 'o', 'o', 'o'), (3, 'o', 'o', 'o')");
    broker.create_topic("absent", 1);
    let values = json!([{"k": 1}, {"k": 2, "v": null}, {"k": 3, "v": "n"}, {"k": 4}]);
    broker.produce("absent", 0, lines(values));
    let select = "SELECT k, v AS bare, upper(v) AS made";
    server.sql(&statement(&broker.address, "absent", "(k INT, v TEXT)", "", select));
    wait_until_caught_up(&server);
    assert_eq!(
        server.sql("SELECT * FROM t ORDER BY k"),
        json!([[1, "o", "o", "o"], [2, null, null, "o"], [3, "n", "N", "o"], [4, "d", "d", null]])
    );
}

#[test]
fn deletes_skip_where_and_compute_only_the_key_and_the_version() {
    let (broker, server) = setup("deleting", 1);
    server.sql("INSERT INTO t (k, ts) SELECT value, 5 FROM generate_series(101, 106)");
    // Each record fails WHERE and would divide by zero. For a tombstone, computing the version
    // would be an error too.
    let values = lines(json!([
        {"id": 1, "ts": 6, "d": 0, "kind": "gone"},
        {"id": 2, "ts": 6, "d": 0, "_op": "delete"},
        {"id": 3, "ts": 4, "d": 0, "kind": "gone"},
        {"id": 4, "ts": 6, "d": 0}
    ]));
    broker.produce("deleting", 0, values);
    broker.produce_at(("deleting", 0), 1, ["5", r#"{"id": 6}"#].map(|key| (key.to_owned(), None)));
    server.sql(&statement(
        &broker.address,
        "deleting",
        "(id BIGINT, ts BIGINT, d BIGINT, kind TEXT)",
        "",
        "SELECT id + 100 AS k, concat(ts)::bigint AS ts, 1 / d AS n,
           CASE kind WHEN 'gone' THEN 'delete' END AS _op WHERE d > 0",
    ));
    wait_until_caught_up(&server);
    assert_eq!(server.sql("SELECT k, ts FROM t ORDER BY k"), json!([[103, 5], [104, 5]]));
}

#[test]
fn a_key_that_is_plain_text_needs_key_format() {
    let (broker, server) = (Broker::shared(), Server::start());
    server.sql("CREATE TABLE t (k TEXT PRIMARY KEY)");
    server.sql("INSERT INTO t VALUES ('A'), ('B'), ('C')");
    broker.create_topic("keys", 1);
    broker.produce_at(("keys", 0), 1, ["\"a\"", "b"].map(|key| (key.to_owned(), None)));
    server.sql(&statement(&broker.address, "keys", "(id TEXT)", "", "SELECT upper(id) AS k"));
    let error = failure(&server);
    assert!(error.contains("offset 1") && error.contains("key_format = 'text'"), "{error}");
    server.sql("ALTER SOURCE keys SET (key_format = 'text')");
    server.sql("ALTER SOURCE keys RESUME");
    server.wait_for("SELECT k FROM t", json!([["C"]]));
}

#[test]
fn an_error_in_a_transform_costs_only_its_record() {
    let (broker, server) = setup("judged", 1);
    let bad = [
        (100, json!({"x": i64::MAX}), "overflow"),
        (101, json!({"y": "many"}), "many"),
        (250, json!({"d": 0}), "zero"),
        (400, json!({"w": "perhaps"}), "WHERE"),
        (401, json!({"op": "merge"}), "_op"),
        (402, json!({"id": null}), "the key is missing"),
        (499, json!({"x": "text"}), "column \"x\""),
    ];
    let mut values: Vec<_> =
        (0..500).map(|id| json!({"id": id, "x": 1, "y": "1", "d": 1, "w": "1"})).collect();
    for (offset, fields, _) in &bad {
        values[*offset].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    // WHERE is evaluated first, so a record that it filters out cannot fail.
    values.push(json!({"id": 500, "x": i64::MAX, "d": 0, "w": "0"}));
    broker.produce("judged", 0, lines(values.into()));
    server.sql(&statement(
        &broker.address,
        "judged",
        "(id BIGINT, x BIGINT, y TEXT, d BIGINT, w TEXT, op TEXT)",
        "",
        "SELECT id AS k, 1 AS ts, (x * 2 + y::bigint) / d AS n, op AS _op WHERE w::int > 0",
    ));
    let error = failure(&server);
    assert!(error.starts_with("partition 0, offset 100: column \"n\""), "{error}");
    assert_eq!(server.sql(TOTALS), json!([[100, 300]]));

    follow_advice(&server);
    wait_until_caught_up(&server);
    assert_eq!(server.sql(TOTALS), json!([[493, 493 * 3]]));
    let rejects = server.sql(REJECTS);
    assert_eq!(rejects.as_array().unwrap().len(), bad.len(), "{rejects}");
    for (reject, (offset, _, cause)) in rejects.as_array().unwrap().iter().zip(bad) {
        assert_eq!(reject[0], format!("source judged, partition 0, offset {offset}"));
        assert!(reject[1].as_str().unwrap().contains(cause), "{reject}");
    }
}

#[test]
fn no_number_wraps_or_is_clipped_in_a_transform() {
    let (broker, server) = setup("wrapping", 1);
    let record = json!({"k": 1, "big": i64::MAX, "small": i32::MAX, "exact": "9".repeat(38)});
    broker.produce("wrapping", 0, [record.to_string()]);
    let columns = "(k BIGINT, big BIGINT, small INT, exact DECIMAL(38,0))";
    server.sql(&statement(
        &broker.address,
        "wrapping",
        columns,
        ", paused = true",
        "SELECT k, 1 AS ts",
    ));
    for result in [
        "big + 1 AS a",
        "big * 2 AS a",
        "-big - 2 AS a",
        "small + small AS a",
        "big::int AS a",
        "exact + 1 AS a",
        "exact * 2 AS a",
        "exact AS n",
        "big * 1e10::float8 AS n",
    ] {
        server.sql(&format!("ALTER SOURCE wrapping AS SELECT k, 1 AS ts, {result}"));
        let row = server.sql("PREVIEW SOURCE wrapping")[0].take();
        assert!(row[7].is_string(), "{result} gives {row}");
    }
}

#[test]
fn a_result_that_is_too_far_or_too_large_is_named() {
    let (broker, server) = setup("excessive", 1);
    let values = (0..40).map(|k| json!({"k": k, "n": if k == 1 { 1_i64 << 50 } else { 0 }}));
    broker.produce("excessive", 0, values.map(|value| value.to_string()));
    let far = "SELECT k, 1 AS ts, from_unixtime(n) AS a";
    server.sql(&statement(&broker.address, "excessive", "", ", paused = true", far));
    let preview = server.sql("PREVIEW SOURCE excessive LIMIT 3");
    assert_eq!([0, 1, 2].map(|nth| preview[nth][7].is_string()), [false, true, false]);

    server.sql("ALTER SOURCE excessive AS SELECT k, 1 AS ts, repeat('x', 10000000 + k) AS a");
    server.sql("ALTER SOURCE excessive RESUME");
    assert!(failure(&server).contains("limit of 256 MiB"));

    server.sql("ALTER SOURCE excessive SET (epoch = 's')");
    let cast = "ALTER SOURCE excessive AS SELECT k, 1 AS ts, n::timestamp AS a";
    server.try_sql(cast, json!([])).fails(400, &["milliseconds", "epoch"]);
}

#[test]
fn a_transform_that_cannot_work_is_refused_at_once() {
    let (server, (_socket, closed)) = (Server::with_table_t(), reserve_address());
    let create = |columns, select| statement(&closed, "s", columns, ", paused = true", select);
    server.sql(&create("", "SELECT k, ts").replace("SOURCE s", "SOURCE kept"));
    let one = "one record at a time";
    for (columns, select, cause) in [
        ("", "SELECT k, ts FROM t", one),
        ("", "SELECT t.k, t.ts FROM t JOIN t u ON t.k = u.k", one),
        ("", "SELECT k, ts, (SELECT max(n) FROM t) AS n", one),
        ("", "SELECT k, ts WHERE k IN (SELECT 1)", one),
        ("", "SELECT k, max(ts) AS ts GROUP BY k", one),
        ("", "SELECT k, ts, sum(n) AS n", one),
        ("", "SELECT k, ts, sum(n) OVER () AS n", one),
        ("", "SELECT k, ts, unnest([1, 2]) AS n", one),
        ("", "SELECT DISTINCT k, ts", one),
        ("", "SELECT k, ts ORDER BY k", one),
        ("", "SELECT k, ts LIMIT 1", one),
        ("", "SELECT k, ts UNION ALL SELECT k, ts", one),
        ("", "SELECT k, ts, n + 1", "name each result with AS"),
        ("", "SELECT k, ts, n AS other", "no column \"other\""),
        ("", "SELECT ts, n", "must give column \"k\""),
        ("", "SELECT k, n", "must give column \"ts\""),
        ("", "SELECT id AS k, ts", "no columns declared"),
        ("(id BIGINT)", "SELECT id AS k, nothing AS ts", "nothing"),
        ("(k BIGINT, k TEXT)", "SELECT k, 1 AS ts", "twice"),
        ("(k BIGINT, _offset BIGINT)", "SELECT k, 1 AS ts", "reserved"),
        ("(k BIGINT, at TIMESTAMP EPOCH 'days')", "SELECT k, 1 AS ts", "'ms'"),
        ("(k BIGINT EPOCH 's')", "SELECT k, 1 AS ts", "EPOCH"),
    ] {
        server.try_sql(&create(columns, select), json!([])).fails(400, &[cause]);
        let alter = format!("ALTER SOURCE kept {columns} AS {select}");
        server.try_sql(&alter, json!([])).fails(400, &[cause]);
    }
    assert_eq!(server.sql("SELECT name FROM system.sources"), json!([["kept"]]));

    server.try_sql("PREVIEW SOURCE kept LIMIT 10001", json!([])).fails(400, &["10000"]);
    let again = create("", "SELECT k, ts").replace("SOURCE s", "SOURCE kept");
    server.try_sql(&again, json!([])).fails(409, &["already exists"]);
    server.sql(&again.replace("SOURCE", "SOURCE IF NOT EXISTS"));
    for _ in 0..2 {
        server.sql("DROP SOURCE IF EXISTS kept");
    }
    server.try_sql("DROP SOURCE kept", json!([])).fails(404, &["does not exist"]);
}

#[test]
fn a_preview_shows_the_next_events_and_errors_and_commits_nothing() {
    let (broker, server) = setup("previewed", 1);
    broker.produce("previewed", 0, events(0..2));
    server.sql(&statement(
        &broker.address,
        "previewed",
        "",
        "",
        "SELECT k, ts, n * 10 AS n WHERE k <> 3",
    ));
    wait_until_caught_up(&server);
    assert_eq!(server.sql("PREVIEW SOURCE previewed"), json!([]));
    server.sql("ALTER SOURCE previewed PAUSE");
    let odd = lines(json!([{"k": "x"}, {"k": 0, "_op": "delete"}]));
    broker.produce("previewed", 0, events(2..4).chain(odd).chain(events(10..40)));

    let mut answer = server.try_sql("PREVIEW SOURCE previewed LIMIT 3", json!([])).ok();
    let names: Vec<_> = answer["columns"].as_array().unwrap().iter().map(|c| &c["name"]).collect();
    assert_eq!(names, ["_origin", "_op", "k", "ts", "a", "b", "n", "_error"]);
    assert!(answer["rows"][1][7].take().as_str().unwrap().contains("column \"k\""));
    assert_eq!(
        answer["rows"],
        json!([
            ["partition 0, offset 2", "upsert", 2, 1, null, null, 10, null],
            ["partition 0, offset 4", null, null, null, null, null, null, null],
            ["partition 0, offset 5", "delete", 0, null, null, null, null, null]
        ])
    );
    for (limit, rows) in [("", 20), ("LIMIT 0", 0), ("LIMIT 1000", 33)] {
        let preview = server.sql(&format!("PREVIEW SOURCE previewed {limit}"));
        assert_eq!(preview.as_array().unwrap().len(), rows);
    }
    assert_eq!(server.sql("SELECT state, next_offset FROM system.sources"), json!([["paused", 2]]));
    assert_eq!((server.sql(TOTALS), server.sql(REJECTS)), (json!([[2, 20]]), json!([])));
}

#[test]
fn the_wide_row_guide_holds() {
    run_page("guides/wide-row.md", &Server::start(), &Broker::shared(), str::to_owned);
}
