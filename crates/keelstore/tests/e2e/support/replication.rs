//! Tables of every kind, and checks that a replication or a backup has copied them correctly.

use serde_json::{Value, json};

use super::server::{NDJSON, Server};

const COLUMNS: &str = "k INT, ts INT, yes BOOLEAN, small SMALLINT, r REAL, d DECIMAL(20,2), \
    a TEXT, bin BYTEA, u UUID, day DATE, at TIMESTAMPTZ, j JSON, tags TEXT[]";
const RULES: &str = "last TEXT MERGE LAST, first TEXT MERGE FIRST, n BIGINT MERGE SUM DEFAULT 5, \
    least INT MERGE MIN, seen TEXT[] MERGE UNION, trail TEXT[] MERGE APPEND";

/// Replicates a table. The replication and both tables have the same name. `options` starts with a
/// comma.
pub fn replicate(source: &str, copy: &Server, table: &str, options: &str) {
    copy.sql(&format!(
        "CREATE REPLICATION {table} INTO {table} FROM '{source}' WITH (table = '{table}'{options})"
    ));
}

/// Returns a table's columns and its sorted rows.
pub fn contents(server: &Server, table: &str) -> (Value, Vec<String>) {
    let mut answer = server.try_sql(&format!("SELECT * FROM {table}"), json!([])).ok();
    let mut rows: Vec<_> =
        answer["rows"].as_array().unwrap().iter().map(Value::to_string).collect();
    rows.sort();
    (answer["columns"].take(), rows)
}

/// Creates a table of each kind, and returns their names. They accept the events of
/// [`send_events`].
pub fn create_every_kind(server: &Server) -> Vec<&'static str> {
    let key = "PRIMARY KEY (k)";
    let tables = [
        ("plain", format!("({COLUMNS})")),
        ("whole", format!("({COLUMNS}, {key}) WITH (version = 'ts')")),
        ("once", format!("({COLUMNS}, {key}) WITH (upsert = 'first', shards = 1)")),
        ("merged", format!("({COLUMNS}, {RULES}, {key}) WITH (version = 'ts')")),
        ("strict", format!("({COLUMNS}, {RULES}, {key}) WITH (version = 'ts', late = 'drop')")),
        ("rolled", format!("({COLUMNS}, {RULES}, PRIMARY KEY (yes, k) NULLS NOT DISTINCT)")),
        ("dated", format!("({COLUMNS}, {key}) WITH (partition_by = 'day(at)', sort_by = 'a')")),
    ];
    let create = |(name, rest)| {
        server.sql(&format!("CREATE TABLE {name} {rest}"));
        name
    };
    tables.map(create).into()
}

/// Writes random events, some of them late, partial or deletes. The same seed produces the same
/// events.
pub fn send_events(server: &Server, table: &str, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let event = |_| {
        let (n, word) =
            (random.i32(-300..300), format!("a word of some length, {}", random.u8(..)));
        let mut event = json!({
            "yes": n > 0, "small": n, "r": f64::from(n) / 4.0, "d": format!("{n}.25"), "a": word,
            "bin": "\\x00ff", "u": format!("a0eebc99-9c0b-4ef8-bb6d-{:012x}", random.u32(..)),
            "day": "2026-03-04", "at": format!("2026-03-0{}T10:00:00Z", random.u8(1..5)),
            "j": {"n": n}, "tags": [word, null], "last": (n > 0).then_some(&word), "first": word,
            "n": n, "least": n, "seen": [(n % 5).to_string()], "trail": [n.to_string()],
        });
        event.as_object_mut().unwrap().retain(|_, _| random.bool());
        (event["k"], event["ts"]) = (random.u8(..100).into(), random.u8(..50).into());
        if table != "plain" && random.u8(..8) == 0 {
            event["_op"] = "delete".into();
        }
        event.to_string() + "\n"
    };
    let events: String = (0..300).map(event).collect();
    server.write(&format!("{table}?unknown_fields=ignore"), NDJSON, events).ok();
}

/// Sends the same events to both tables, and compares their rows. That shows whether tombstones and
/// cell versions were copied too.
#[track_caller]
pub fn expect_to_merge_alike(source: &Server, copy: &Server, table: &str) {
    send_events(source, table, 99);
    send_events(copy, table, 99);
    assert_eq!(contents(copy, table), contents(source, table), "{table}");
    copy.expect_sound(table);
}
