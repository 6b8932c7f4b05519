//! Tables of a real PostgreSQL, mirrored through the real Debezium and compared with the originals.
//!
//! It is one test, because Kafka Connect is slow to start.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::broker::{Broker, WAIT};
use crate::support::connect::Connect;
use crate::support::docs;
use crate::support::postgresql::{PostgreSQL, program};
use crate::support::registry::Registry;
use crate::support::server::{NDJSON, Server, eventually};

/// The three encodings: JSON with schemas, JSON without, and Avro. Each name is the prefix of that
/// encoding's topics and mirror tables.
const FORMS: [&str; 3] = ["wrapped", "bare", "avro"];
const NINES: &str = "99999999999999999999999999999999999999";
const LEAST_NINES: &str = "-99999999999999999999999999999999999999";
const FIRST: &str = "0001-01-01";
const LAST: &str = "9999-12-31 23:59:59.999999";

/// Each entry has PostgreSQL's type, Keelstore's type if it differs, and sample values.
const TYPES: &[(&str, Option<&str>, &[&str])] = &[
    ("BOOLEAN", None, &["true", "false"]),
    ("SMALLINT", None, &["32767", "-32768", "0"]),
    ("INT", None, &["2147483647", "-2147483648", "0"]),
    ("BIGINT", None, &["9223372036854775807", "-9223372036854775808", "9007199254740993"]),
    ("REAL", None, &["0.1", "3.4028235e38", "1e-45", "NaN", "Infinity", "-Infinity"]),
    ("FLOAT8", None, &["0.1", "-1.7976931348623157e308", "5e-324", "NaN", "Infinity", "-Infinity"]),
    ("DECIMAL(38,0)", None, &[NINES, LEAST_NINES, "0", "128", "-129"]),
    ("DECIMAL(12,4)", None, &["0.1032", "-0.0001", "99999999.9999", "0", "1234"]),
    ("TEXT", None, &["é \"\\\n\t😀", "", "null", "{\"payload\": 1}", "infinity", "BAg="]),
    ("BYTEA", None, &["\\x00ff", "", "\\x7b7d", "\\xc71234"]),
    ("UUID", None, &["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "ffffffffffffffffffffffffffffffff"]),
    ("DATE", None, &["2024-02-29", FIRST, LAST, "1969-12-31", "1500-02-03"]),
    ("TIMESTAMP", None, &["2024-02-29 01:02:03.000004", FIRST, LAST, "1969-12-31 23:59:59.9"]),
    ("TIMESTAMPTZ", None, &["2024-02-29 01:02:03.000004+05:30", FIRST, LAST, "1500-02-03"]),
    ("JSON", None, &["{\"a\": [1, null]}", "null", "\"text\"", "12345678901234567890.5", "{}"]),
    ("JSONB", Some("JSON"), &["{\"scale\": 2, \"value\": \"BAg=\"}", "true", "\"{}\""]),
    ("VARCHAR(9)", Some("TEXT"), &["short"]),
    ("TIMESTAMP(3)", Some("TIMESTAMP"), &["2024-02-29 01:02:03.004", FIRST]),
    ("NUMERIC", Some("DECIMAL(38,10)"), &["12.345", "-1e20", "0", "0.0000000001"]),
];
/// The number of sample rows. The last row is all NULL.
const ROWS: usize = 7;

const KEY: &str = "k1 SMALLINT, k2 TEXT, k3 BYTEA, k4 UUID, k5 BOOLEAN, k6 DECIMAL(12,4), k7 DATE, \
    k8 TIMESTAMP, k9 TIMESTAMPTZ, PRIMARY KEY (k1, k2, k3, k4, k5, k6, k7, k8, k9)";
/// The types for which Debezium has a placeholder, and a value of each that is stored out of line.
const LARGE: [(&str, &str); 11] = [
    ("TEXT", "repeat('x', 3000)"),
    ("JSON", "to_json(repeat('x', 3000))"),
    ("JSONB", "to_jsonb(repeat('x', 3000))"),
    ("BYTEA", "repeat('x', 3000)::bytea"),
    ("TEXT[]", "array_fill('x'::text, '{700}')"),
    ("JSON[]", "array_fill('1'::json, '{700}')"),
    ("BYTEA[]", "array_fill('x'::bytea, '{700}')"),
    ("UUID[]", "array_fill(gen_random_uuid(), '{700}')"),
    ("DATE[]", "array_fill(current_date, '{700}')"),
    ("INT[]", "array_fill(1, '{700}')"),
    ("BIGINT[]", "array_fill(1::bigint, '{700}')"),
];

fn list<T>(items: &[T], show: impl Fn(usize, &T) -> String) -> String {
    items.iter().enumerate().map(|(nth, item)| show(nth, item)).collect::<Vec<_>>().join(", ")
}

struct Parts {
    server: Server,
    registry: Registry,
    connect: Connect,
    database: PostgreSQL,
    broker: Arc<Broker>,
    tables: Vec<&'static str>,
}

impl Parts {
    fn create(&mut self, table: &'static str, theirs: &str, ours: &str) {
        self.database.sql(&format!("CREATE TABLE {table} ({theirs})"));
        for form in FORMS {
            self.broker.create_topic(&format!("{form}.public.{table}"), 1);
        }
        self.tables.push(table);
        self.mirror(table, table, ours, "");
    }

    /// Creates a table and its source for each of the `FORMS`. `options` starts with a comma.
    fn mirror(&self, name: &str, table: &str, columns: &str, options: &str) {
        let avro = format!(", format = 'avro', schema_registry = '{}'", self.registry.url);
        for (form, own) in FORMS.into_iter().zip(["", ", epoch = 'us'", &avro]) {
            self.server.sql(&format!("CREATE TABLE {form}_{name} ({columns})"));
            self.server.sql(&format!(
                "CREATE SOURCE {form}_{name} INTO {form}_{name} FROM KAFKA WITH (brokers = '{}', \
                 topic = '{form}.public.{table}', envelope = 'debezium'{own}{options})",
                self.broker.address
            ));
        }
    }

    /// PostgreSQL reads the mirrors' rows as its own types, and compares them with its table's.
    fn expect_equal(&self, name: &str, table: &str) {
        for form in FORMS {
            let (mirror, deadline) = (format!("{form}_{name}"), Instant::now() + 2 * WAIT);
            loop {
                let failed = "SELECT name, error FROM system.sources WHERE state = 'failed'";
                assert_eq!(self.server.sql(failed), json!([]));
                let query = json!({"sql": format!("SELECT * FROM {mirror}")}).to_string();
                let headers = [("Content-Type", "application/json"), ("Accept", NDJSON)];
                let rows = self.server.post("/v1/sql", &headers, query.as_bytes());
                assert_eq!(rows.status, 200, "{}", rows.text());
                let differences = self.database.sql(&format!(
                    "WITH theirs AS (SELECT to_jsonb(r) FROM {table} r), ours AS (
                       SELECT to_jsonb(r) FROM json_populate_recordset(NULL::{table}, $$[{}]$$) r)
                     SELECT 'missing', * FROM (TABLE theirs EXCEPT ALL TABLE ours) r UNION ALL
                     SELECT 'extra', * FROM (TABLE ours EXCEPT ALL TABLE theirs) r",
                    rows.text().trim_end().replace('\n', ",")
                ));
                if differences.is_empty() {
                    break;
                }
                assert!(Instant::now() < deadline, "{mirror} is not {table}:\n{differences}");
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }

    fn change(&self, table: &str, script: &str) {
        self.database.sql(script);
        self.expect_equal(table, table);
    }
}

#[test]
fn postgresql_is_mirrored() {
    let broker = Broker::shared();
    let (connect, database) = (Connect::start(&broker), PostgreSQL::start());
    let (server, registry) = (Server::start(), Registry::start(&[]));
    let mut parts = Parts { server, registry, connect, database, broker, tables: Vec::new() };

    for (table, suffix) in [("scalars", ""), ("arrays", "[]")] {
        let theirs = list(TYPES, |nth, (ty, ..)| format!("c{nth} {ty}{suffix}"));
        let ours =
            list(TYPES, |nth, (ty, ours, _)| format!("c{nth} {}{suffix}", ours.unwrap_or(ty)));
        let [theirs, ours] = [theirs, ours].map(|all| format!("id INT PRIMARY KEY, {all}"));
        parts.create(table, &theirs, &ours);
    }
    let keyed = format!("{KEY}, needed TEXT NOT NULL, usual INT DEFAULT 5");
    parts.create("keyed", &keyed, &keyed);
    parts.create("keyless", "id INT, n INT", "id INT PRIMARY KEY, n INT");
    parts.database.sql("ALTER TABLE keyless REPLICA IDENTITY FULL");
    let large = list(&LARGE, |nth, (ty, _)| format!("c{nth} {ty}"));
    let large = format!("id INT PRIMARY KEY, n INT, {large}");
    parts.create("large", &large, &large);
    parts.mirror("merged", "large", &large.replace("n INT", "n INT MERGE LAST"), "");
    let endless =
        "id INT PRIMARY KEY, d DATE, t TIMESTAMP, ms TIMESTAMP(3), z TIMESTAMPTZ, ds DATE[]";
    parts.create("endless", endless, &endless.replace("(3)", ""));
    parts.mirror("skipped", "endless", &endless.replace("(3)", ""), ", on_error = 'skip'");
    insert_every_type(&parts, 0);

    let bare = json!({
        "key.converter.schemas.enable": false, "value.converter.schemas.enable": false,
        "decimal.handling.mode": "string", "time.precision.mode": "microseconds",
    });
    parts.connect.add("wrapped", &parts.database, json!({}));
    parts.connect.add("bare", &parts.database, bare);
    let twins = |table| (format!("wrapped.public.{table}"), format!("avro.public.{table}"));
    parts.registry.relay(&parts.broker.address, parts.tables.iter().map(twins));

    every_type_comes_by_snapshot_and_by_stream(&mut parts);
    keys_of_every_type_are_deleted_and_changed(&parts);
    unchanged_large_values_stay(&mut parts);
    a_full_replica_identity_brings_what_placeholders_cannot(&parts);
    a_table_without_a_key_is_mirrored_into_one_that_has_it(&parts);
    a_truncation_empties_the_mirror(&parts);
    infinity_is_refused_or_clamped(&parts);
    the_guide_holds(&parts);
}

fn insert_every_type(parts: &Parts, first_id: usize) {
    let mut script = String::new();
    for row in 0..ROWS {
        let value = |values: &[&str]| values.get(row).map_or("NULL".into(), |v| format!("$${v}$$"));
        let scalars = list(TYPES, |_, (.., values)| value(values));
        let arrays = list(TYPES, |_, (ty, _, values)| match values.get(row) {
            Some(_) => format!("ARRAY[{0}, NULL, {0}]::{ty}[]", value(values)),
            None if row < ROWS - 1 => "'{}'".to_owned(),
            None => "NULL".to_owned(),
        });
        let id = first_id + row;
        script += &format!("INSERT INTO scalars VALUES ({id}, {scalars});");
        script += &format!("INSERT INTO arrays VALUES ({id}, {arrays});");
    }
    parts.database.sql(&script);
}

fn every_type_comes_by_snapshot_and_by_stream(parts: &mut Parts) {
    for table in ["scalars", "arrays"] {
        parts.expect_equal(table, table);
    }
    insert_every_type(parts, 10);
    parts.server.crash_and_restart();
    let all = list(TYPES, |nth, _| format!("c{nth}"));
    for table in ["scalars", "arrays"] {
        // Update the values to other values, and to NULL.
        let next = format!("SELECT {all} FROM {table} WHERE id = t.id + 11");
        parts.change(table, &format!("UPDATE {table} t SET ({all}) = ({next}) WHERE id < 10"));
    }
    // JSON's null is not SQL's NULL. `expect_equal` cannot tell them apart, so compare the counts.
    let counts = list(TYPES, |nth, _| format!("count(c{nth})"));
    let theirs = parts.database.sql(&format!("SELECT json_build_array({counts}) FROM scalars"));
    for form in FORMS {
        let ours = parts.server.sql(&format!("SELECT {counts} FROM {form}_scalars"));
        assert_eq!(ours[0].to_string(), theirs.replace(' ', ""), "{form}");
    }
}

fn keys_of_every_type_are_deleted_and_changed(parts: &Parts) {
    parts.change(
        "keyed",
        "INSERT INTO keyed SELECT n, 'é', '\\x00ff', gen_random_uuid(), true, -0.1032, '1969-12-31',
           '2024-02-29 01:02:03.000004', now(), 'x', nullif(n, 1) FROM generate_series(1, 4) n",
    );
    parts.change("keyed", "DELETE FROM keyed WHERE k1 = 2; UPDATE keyed SET k6 = 7 WHERE k1 = 3");
    parts.change(
        "keyed",
        "WITH gone AS (DELETE FROM keyed WHERE k1 = 4 RETURNING *) SELECT * INTO TEMP old FROM gone;
         UPDATE old SET needed = 'back'; INSERT INTO keyed TABLE old",
    );
}

fn unchanged_large_values_stay(parts: &mut Parts) {
    let uncompressed = list(&LARGE, |nth, _| format!("ALTER c{nth} SET STORAGE EXTERNAL"));
    let values = list(&LARGE, |_, (_, value)| (*value).to_owned());
    parts.change(
        "large",
        &format!(
            "ALTER TABLE large {uncompressed}; INSERT INTO large VALUES (1, 0, {values});
             INSERT INTO large VALUES (2, 0, {values}); UPDATE large SET n = 1"
        ),
    );
    for form in FORMS {
        parts.server.sql(&format!("FLUSH TABLE {form}_large"));
    }
    parts.change("large", "UPDATE large SET n = NULL, c0 = 'small' WHERE id = 1");
    parts.server.crash_and_restart();
    for name in ["large", "merged"] {
        parts.expect_equal(name, "large");
    }

    // After a change of key, there is no stored row from which to take the unchanged large values.
    parts.database.sql("UPDATE large SET id = 3 WHERE id = 2; UPDATE large SET n = 2 WHERE id = 1");
    for table in FORMS.iter().flat_map(|form| [format!("{form}_large"), format!("{form}_merged")]) {
        let failed = format!(
            "SELECT name FROM system.sources WHERE table_name = '{table}' AND error LIKE '%no stored row%'"
        );
        let source = eventually("the source stops", || {
            Some(parts.server.sql(&failed)[0][0].as_str()?.to_owned())
        });
        for change in ["SET (on_error = 'skip')", "RESUME"] {
            parts.server.sql(&format!("ALTER SOURCE {source} {change}"));
        }
        parts.server.wait_for(&format!("SELECT id, n FROM {table}"), json!([[1, 2]]));
        let rejects = format!(
            "SELECT error LIKE '%no stored row%REPLICA IDENTITY FULL%' FROM system.rejects \
             WHERE table_name = '{table}'"
        );
        assert_eq!(parts.server.sql(&rejects), json!([[true]]), "{table}");
    }
    parts.change("large", "DELETE FROM large WHERE id = 3");
}

fn a_full_replica_identity_brings_what_placeholders_cannot(parts: &Parts) {
    for form in FORMS {
        parts.server.sql(&format!("ALTER TABLE {form}_large ADD COLUMN floats FLOAT8[]"));
    }
    parts.change(
        "large",
        "ALTER TABLE large REPLICA IDENTITY FULL, ADD floats FLOAT8[];
         ALTER TABLE large ALTER floats SET STORAGE EXTERNAL;
         UPDATE large SET floats = array_fill(0.5, '{700}'); UPDATE large SET id = 4",
    );
}

fn a_table_without_a_key_is_mirrored_into_one_that_has_it(parts: &Parts) {
    parts.change(
        "keyless",
        "INSERT INTO keyless VALUES (1), (2); DELETE FROM keyless WHERE id = 1;
         UPDATE keyless SET n = 1",
    );
}

fn a_truncation_empties_the_mirror(parts: &Parts) {
    parts.change("arrays", "TRUNCATE arrays");
    parts.change(
        "scalars",
        "BEGIN; INSERT INTO scalars VALUES (20); TRUNCATE scalars;
         INSERT INTO scalars VALUES (0), (21); COMMIT",
    );
}

fn infinity_is_refused_or_clamped(parts: &Parts) {
    let Parts { server, database, .. } = parts;
    let mut script = "INSERT INTO endless VALUES (0);".to_owned();
    let (mut clamped, mut id) = (vec![json!([0, null, null, null, null, null])], 0);
    for (sign, day, time) in [("", "9999-12-31", "23:59:59.999999"), ("-", FIRST, "00:00:00")] {
        let stamp = json!(format!("{day}T{time}Z"));
        let ends = [json!(day), stamp.clone(), stamp.clone(), stamp, json!([day])];
        for (nth, (column, end)) in ["d", "t", "ms", "z", "ds"].into_iter().zip(ends).enumerate() {
            id += 1;
            let value = if end.is_array() {
                format!("{{{sign}infinity}}")
            } else {
                format!("{sign}infinity")
            };
            script += &format!("INSERT INTO endless (id, {column}) VALUES ({id}, '{value}');");
            clamped.push(json!([id, null, null, null, null, null]));
            clamped[id][nth + 1] = end;
        }
    }
    database.sql(&script);
    for form in FORMS {
        let advised = "error LIKE '%infinity = ''clamp''%'";
        let rejects = format!("system.rejects WHERE table_name = '{form}_skipped' AND {advised}");
        server.wait_for(&format!("SELECT count(*) FROM {rejects}"), json!([[id]]));
        let name = format!("{form}_endless");
        let state = format!("SELECT state, {advised} FROM system.sources WHERE name = '{name}'");
        server.wait_for(&state, json!([["failed", true]]));
        assert_eq!(server.sql(&format!("SELECT id FROM {name}")), json!([[0]]));
        server.sql(&format!("ALTER SOURCE {name} SET (infinity = 'clamp')"));
        server.sql(&format!("ALTER SOURCE {name} RESUME"));
        server.wait_for(&format!("SELECT * FROM {name} ORDER BY id"), json!(clamped));
    }
}

fn the_guide_holds(parts: &Parts) {
    docs::run("guides/debezium.md", &Server::start(), |block| {
        (block.replace("5432", &parts.database.port.to_string()))
            .replace("localhost:8083", &parts.connect.address)
            .replace("localhost:9092", &parts.broker.address)
            .replace("localhost", "127.0.0.1")
            .replace("psql ", &format!("'{}' -X ", program("psql").display()))
    });
    let has_all_tables =
        "SELECT puballtables FROM pg_publication WHERE pubname = 'dbz_publication'";
    assert_eq!(parts.database.sql(has_all_tables), "f");
}
