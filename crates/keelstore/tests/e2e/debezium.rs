//! Debezium's envelope, with settings and tables that `mirror.rs` does not cover.
//!
//! The values are encoded as the real connector encodes them.

use rdkafka::producer::Producer;
use serde_json::{Value, json};

use crate::support::broker::{WAIT, send};
use crate::support::server::Server;
use crate::support::sources::{
    create_source, expect_rejects, failure, setup, wait_until_caught_up,
};

const DEBEZIUM: &str = ", envelope = 'debezium'";
const PLACEHOLDER: &str = "__debezium_unavailable_value";

fn event(op: &str, row: Value) -> Value {
    let (before, after) = if op == "d" { (row, Value::Null) } else { (Value::Null, row) };
    json!({"before": before, "after": after, "source": {"table": "t"}, "op": op, "ts_ms": 1})
}

/// Returns an event together with its schema, for a row with the key `k` and the field `v`.
fn wrapped(mut field: Value, k: usize, v: Value) -> Value {
    field["field"] = json!("v");
    let fields = json!([{"type": "int32", "field": "k"}, field]);
    let row = |name| json!({"type": "struct", "fields": fields, "field": name});
    let schema = json!({"type": "struct", "fields": [row("before"), row("after")]});
    json!({"schema": schema, "payload": event("c", json!({"k": k, "v": v}))})
}

/// Reads these records into a new table `t` with this definition, skipping the bad ones.
fn read(topic: &str, table: &str, options: &str, records: &[Value]) -> Server {
    let (broker, server) = setup(topic, 1);
    server.sql("DROP TABLE t");
    server.sql(&format!("CREATE TABLE t {table}"));
    broker.produce(topic, 0, records.iter().map(Value::to_string));
    create_source(&server, &broker, topic, &format!("{DEBEZIUM}, on_error = 'skip'{options}"));
    wait_until_caught_up(&server);
    server
}

#[test]
fn a_decimal_takes_its_scale_from_its_schema_and_is_refused_without_one() {
    let name = "org.apache.kafka.connect.data.Decimal";
    let decimal = |scale| json!({"type": "bytes", "name": name, "parameters": {"scale": scale}});
    let records = [
        wrapped(decimal("4"), 1, json!("BAg=")),
        wrapped(decimal("2"), 2, json!("BAg=")),
        event("c", json!({"k": 3, "v": "BAg="})),
        event("c", json!({"k": 4, "v": {"scale": 3, "value": "MDk="}})),
        event("c", json!({"k": 5, "v": "NAN"})),
        event("c", json!({"k": 6, "v": {"scale": 0, "value": "BWvHXi1jEAAA"}})),
    ];
    let server = read("dbz_decimals", "(k INT PRIMARY KEY, v DECIMAL(12,4))", "", &records);
    assert_eq!(
        server.sql("SELECT * FROM t ORDER BY k"),
        json!([[1, "0.1032"], [2, "10.3200"], [4, "12.3450"]])
    );
    expect_rejects(&server, &["decimal.handling.mode=string", "NAN", "100000000000000000000"]);
}

#[test]
fn a_time_is_read_in_each_precision_mode_and_its_unit_is_never_guessed() {
    let spellings = [
        ("io.debezium.time.Timestamp", json!(1_577_923_200_000_i64)),
        ("io.debezium.time.MicroTimestamp", json!(1_577_923_200_000_000_i64)),
        ("io.debezium.time.NanoTimestamp", json!(1_577_923_200_000_000_000_i64)),
        ("io.debezium.time.IsoTimestamp", json!("2020-01-02T00:00:00Z")),
        ("io.debezium.time.IsoDate", json!("2020-01-02Z")),
        ("org.apache.kafka.connect.data.Timestamp", json!(1_577_923_200_000_i64)),
        ("org.apache.kafka.connect.data.Date", json!(18263)),
        ("io.debezium.time.IsoDate", json!("+5877611-06-21Z")),
        ("io.debezium.time.IsoTimestamp", json!("-292275055-05-16T23:00:00Z")),
    ];
    let record = |(k, (name, v)): (usize, (&str, Value))| {
        wrapped(json!({"type": if v.is_string() { "string" } else { "int64" }, "name": name}), k, v)
    };
    let mut records: Vec<_> = spellings.into_iter().enumerate().map(record).collect();
    records.push(event("c", json!({"k": 9, "v": 1_577_923_200_000_i64})));
    let server = read("dbz_times", "(k INT PRIMARY KEY, v TIMESTAMPTZ)", "", &records);
    assert_eq!(
        server.sql("SELECT v, count(*) FROM t GROUP BY v"),
        json!([["2020-01-02T00:00:00Z", 7]])
    );
    expect_rejects(&server, &["infinity = 'clamp'", "infinity = 'clamp'", "no known unit"]);
}

#[test]
fn a_time_of_day_and_a_numeric_can_be_kept_as_text() {
    let time = json!({"type": "int64", "name": "io.debezium.time.MicroTime"});
    let records = [
        wrapped(time.clone(), 1, json!(3_723_500_000_i64)),
        wrapped(time, 2, json!(86_400_000_000_i64)),
        event("c", json!({"k": 3, "v": {"scale": 3, "value": "MDk="}})),
    ];
    let server = read("dbz_texts", "(k INT PRIMARY KEY, v TEXT)", "", &records);
    assert_eq!(
        server.sql("SELECT v FROM t ORDER BY k"),
        json!([["01:02:03.5"], ["24:00:00"], ["12.345"]])
    );
}

#[test]
fn a_delete_has_no_version_whatever_its_old_row_holds() {
    let records = [
        event("r", json!({"k": 1, "ts": 5})),
        event("r", json!({"k": 2, "ts": 5})),
        // For a column that is NOT NULL, Debezium makes a value up.
        event("d", json!({"k": 1, "ts": 0})),
    ];
    let table = "(k INT PRIMARY KEY, ts BIGINT) WITH (version = 'ts')";
    assert_eq!(read("dbz_versions", table, "", &records).sql("SELECT k FROM t"), json!([[2]]));
}

#[test]
fn a_table_without_a_key_keeps_the_history_if_deletes_are_ignored() {
    let row = |n: i32| json!({"k": 1, "n": n});
    let records = [
        event("c", row(1)),
        event("u", row(2)),
        event("d", row(2)),
        event("t", Value::Null),
        event("c", row(3)),
    ];
    let server = read("dbz_history", "(k INT, n INT)", ", deletes = 'ignore'", &records);
    assert_eq!(server.sql("SELECT n FROM t ORDER BY n"), json!([[1], [2], [3]]));
    expect_rejects(&server, &[]);
}

#[test]
fn what_is_not_a_change_event_is_rejected() {
    let records = [
        json!({"k": 1}),
        event("x", json!({"k": 1})),
        event("u", Value::Null),
        event("d", Value::Null),
        event("m", Value::Null),
        event("c", json!({"k": 2})),
    ];
    let server = read("dbz_strangers", "(k INT PRIMARY KEY)", "", &records);
    assert_eq!(server.sql("SELECT k FROM t"), json!([[2]]));
    expect_rejects(&server, &["envelope", "\"x\"", "\"after\"", "\"before\""]);
}

#[test]
fn a_truncation_is_applied_once_and_not_past_a_bad_record() {
    let (broker, mut server) = setup("dbz_truncation", 1);
    server.sql("ALTER TABLE t DROP COLUMN n, ADD COLUMN n BIGINT");
    let add = |k: i32| event("c", json!({"k": k, "ts": 1, "n": 1})).to_string();
    let records = [add(1), "{".to_owned(), event("t", Value::Null).to_string(), add(2)];
    broker.produce("dbz_truncation", 0, records);
    create_source(&server, &broker, "dbz_truncation", DEBEZIUM);
    assert!(failure(&server).contains("offset 1"));
    assert_eq!(server.sql("SELECT k, n FROM t"), json!([[1, 1]]));
    server.sql("ALTER SOURCE dbz_truncation SET (on_error = 'skip')");
    server.sql("ALTER SOURCE dbz_truncation RESUME");
    server.wait_for("SELECT k, n FROM t", json!([[2, 1]]));
    server.sql("INSERT INTO t (k, ts, n) VALUES (3, 1, 1)");
    server.crash_and_restart();
    wait_until_caught_up(&server);
    assert_eq!(server.sql("SELECT k, n FROM t ORDER BY k"), json!([[2, 1], [3, 1]]));
}

#[test]
fn a_transform_keeps_what_it_would_compute_from_a_placeholder() {
    let (broker, server) = setup("dbz_transform", 1);
    server.sql("CREATE TABLE notes (k INT PRIMARY KEY, loud TEXT, size INT, day DATE)");
    server.sql(&format!(
        "CREATE SOURCE notes_in INTO notes FROM KAFKA (id INT, body TEXT, at TIMESTAMP EPOCH 'us')
         WITH (brokers = '{}', topic = 'dbz_transform'{DEBEZIUM})
         AS SELECT id AS k, upper(body) AS loud, length(body) AS size, at::date AS day",
        broker.address
    ));
    let row = |id: i32, body: &str, days: i64| json!({"id": id, "body": body, "at": days * 86_400_000_000});
    let records = [1, 2, 3].map(|id| event("c", row(id, "long", 0)));
    let changes = [event("u", row(1, PLACEHOLDER, 1)), event("d", json!({"id": 2}))];
    broker.produce("dbz_transform", 0, records.iter().chain(&changes).map(Value::to_string));
    // Compaction can leave a tombstone without its delete.
    let producer = broker.producer();
    send(&producer, "dbz_transform", 0, Some(r#"{"id":3}"#), None);
    producer.flush(WAIT).unwrap();
    wait_until_caught_up(&server);
    assert_eq!(server.sql("SELECT * FROM notes"), json!([[1, "LONG", 4, "1970-01-02"]]));
}

#[test]
fn a_placeholder_does_not_decide_whether_an_event_is_kept() {
    let (broker, server) = setup("dbz_deciding", 1);
    let records = ["kept", PLACEHOLDER].map(|a| event("u", json!({"k": 1, "ts": 1, "a": a})));
    broker.produce("dbz_deciding", 0, records.iter().map(Value::to_string));
    server.sql("ALTER TABLE t DROP COLUMN n");
    create_source(&server, &broker, "dbz_deciding", &format!("{DEBEZIUM}, paused = true"));
    server.sql("ALTER SOURCE dbz_deciding AS SELECT k, ts WHERE a <> 'left out'");
    server.sql("ALTER SOURCE dbz_deciding RESUME");
    let error = failure(&server);
    assert!(error.contains("offset 1") && error.contains("REPLICA IDENTITY FULL"), "{error}");
}

#[test]
fn a_value_that_would_be_rounded_or_misread_stops_the_mirror() {
    let (broker, server) = setup("dbz_widened", 1);
    server.sql("DROP TABLE t");
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, v DECIMAL(9,2))");
    let records = ["1.50", "1.2345"].map(|v| event("u", json!({"k": v.len(), "v": v})).to_string());
    broker.produce("dbz_widened", 0, records);
    create_source(&server, &broker, "dbz_widened", DEBEZIUM);
    assert!(failure(&server).contains("ALTER COLUMN"));
    server.sql("ALTER TABLE t ALTER COLUMN v TYPE DECIMAL(12,4)");
    server.sql("ALTER SOURCE dbz_widened RESUME");
    server.wait_for("SELECT v FROM t ORDER BY k", json!([["1.5000"], ["1.2345"]]));

    let interval = json!({"type": "int64", "name": "io.debezium.time.MicroDuration"});
    let records =
        [wrapped(interval, 1, json!(5_000_000)), event("c", json!({"k": 2, "v": 5_000_000}))];
    let server = read("dbz_intervals", "(k INT PRIMARY KEY, v TEXT)", "", &records);
    expect_rejects(&server, &["interval.handling.mode=string"; 2]);
}

#[test]
fn a_column_that_is_renamed_upstream_stops_the_mirror_even_if_it_skips() {
    let (broker, server) = setup("dbz_renamed", 1);
    server.sql("DROP TABLE t");
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, old TEXT)");
    let records =
        [json!({"k": 1, "old": "a"}), json!({"k": 2, "old": "b"}), json!({"k": 1, "new": "c"})];
    broker.produce("dbz_renamed", 0, records.map(|row| event("u", row).to_string()));
    create_source(&server, &broker, "dbz_renamed", &format!("{DEBEZIUM}, on_error = 'skip'"));
    for _ in 0..2 {
        assert!(failure(&server).contains("RENAME COLUMN"));
        assert_eq!(server.sql("SELECT * FROM t ORDER BY k"), json!([[1, "a"], [2, "b"]]));
        server.sql("ALTER SOURCE dbz_renamed RESUME");
    }
    server.sql("ALTER TABLE t RENAME COLUMN old TO new");
    server.sql("ALTER SOURCE dbz_renamed RESUME");
    server.wait_for("SELECT * FROM t ORDER BY k", json!([[1, "c"], [2, "b"]]));
}

#[test]
fn what_a_mirror_cannot_follow_is_refused() {
    let (broker, server) = setup("dbz_unordered", 2);
    let create = format!(
        "CREATE SOURCE s INTO t FROM KAFKA WITH (brokers = '{}', topic = 'dbz_unordered'{DEBEZIUM})",
        broker.address
    );
    server.try_sql(&create, json!([])).fails(400, &["\"n\" has MERGE SUM"]);
    server.sql("ALTER TABLE t DROP COLUMN n");
    server.sql(&create);
    broker.produce(
        "dbz_unordered",
        0,
        [event("u", json!({"k": 1, "ts": 1, "a": PLACEHOLDER})).to_string()],
    );
    assert!(failure(&server).contains("offset 0"));
    server.sql("ALTER SOURCE s RESET TO LATEST");
    broker.produce("dbz_unordered", 1, [event("t", Value::Null).to_string()]);
    assert!(failure(&server).contains("TRUNCATE"));
}
