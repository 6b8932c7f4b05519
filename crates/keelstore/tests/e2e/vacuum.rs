//! After VACUUM, no file has the bytes of a deleted row's values.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::nodes::{Cluster, settle};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{NDJSON, Server};

/// The values to erase. Nothing in them repeats, so compression leaves them as they are.
const KEY: &str = "Q7vX2mKp9ZrT4wLb";
const LONG: &str = "h3Nc8YjF1sDg6UeA0oPi5RtWx";
const SHORT: &str = "zK4!mB7q";
const EARLIER: &str = "M1n2B3v4C5x6Z7l8K9j0";
const ELEMENT: &str = "pL0oK9iJ8uH7yG6tF5";
const DROPPED: &str = "eD3rF4tG5yH6uJ7iK8";
const REJECTED: &str = "wS2xE4cR6vT8bY0nU1";
const NUMBER: i64 = 0x5a17_c3e9_4b82_d6f1;
const NULLED: i64 = 0x1f83_d9ab_fb41_bd6b;
/// The deleted row's version, which its tombstone keeps.
const VERSION: i64 = 0x3c6e_f372_a54f_f53a;

fn files_with(bytes: &[u8], path: &Path) -> Vec<PathBuf> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flatten().flat_map(|entry| files_with(bytes, &entry.path())).collect();
    }
    let contents = fs::read(path).unwrap_or_default();
    let is_there = contents.windows(bytes.len()).any(|window| window == bytes);
    is_there.then(|| path.to_owned()).into_iter().collect()
}

/// Deletes a row, and checks that VACUUM erases its values. `holders` returns the files that
/// contain the given bytes.
fn erase(server: &Server, options: &str, holders: impl Fn(&[u8]) -> Vec<PathBuf>) {
    server.sql(&format!(
        "CREATE TABLE t (k TEXT PRIMARY KEY, ts BIGINT, long TEXT, short TEXT, n BIGINT MERGE MAX, \
         tags TEXT[], gone TEXT) WITH (version = 'ts', shards = 2, history = '1 day'{options})"
    ));
    for indexed in ["(long)", "(short, n)", "USING gin (tags)", "(gone)"] {
        server.sql(&format!("CREATE INDEX ON t {indexed}"));
    }
    let others = |from: u32| {
        server.sql(&format!(
            "INSERT INTO t (k, ts, long, short, n, tags) SELECT 'other ' || value, 1, 'some long \
             text, ' || value, 'few' || value % 3, value, ['a'] FROM range({from}, {from} + 3000)"
        ))
    };
    let secret = |long: &str| {
        let event = json!({"k": KEY, "ts": VERSION, "long": long, "short": SHORT, "n": NUMBER, "tags": [ELEMENT]});
        let neighbours = (0..20).map(|k| {
            json!({"k": format!("beside {long:.1}{k}"), "ts": 1,
            "long": "another text of some length", "short": "few1", "tags": ["in the same buffer"]})
        });
        let events: Vec<_> = neighbours.chain([event]).map(|event| event.to_string()).collect();
        server.write("t", NDJSON, events.join("\n")).ok();
    };
    server
        .sql(&format!("INSERT INTO t (k, ts, n, gone) VALUES ('kept', 1, {NULLED}, '{DROPPED}')"));
    others(0);
    secret(EARLIER);
    server.sql("FLUSH TABLE t");
    others(3000);
    secret(LONG);
    server.write("t?on_error=skip", NDJSON, json!({"k": "x", "n": REJECTED}).to_string()).ok();
    let texts = [LONG, SHORT, EARLIER, ELEMENT, DROPPED].map(str::as_bytes);
    let numbers = [NUMBER, NULLED].map(i64::to_le_bytes);
    let values = || texts.into_iter().chain(numbers.iter().map(|number| &number[..]));
    let expect = |is_there: bool, bytes: &[u8]| {
        let found = holders(bytes);
        assert_eq!(!found.is_empty(), is_there, "{}: {found:?}", bytes.escape_ascii());
    };
    values().for_each(|value| expect(true, value));

    server.sql(&format!("DELETE FROM t WHERE k = '{KEY}'"));
    server.sql("UPDATE t SET n = nullif(n, n) WHERE k = 'kept'");
    server.sql("ALTER TABLE t DROP COLUMN gone");
    server.sql("VACUUM t");
    values().for_each(|value| expect(false, value));
    let remains = [KEY.as_bytes(), &VERSION.to_le_bytes(), REJECTED.as_bytes()];
    remains.into_iter().for_each(|value| expect(true, value));

    server.sql("ALTER TABLE t SET (tombstone_ttl = '0s')");
    server.sql("VACUUM t WITH (rejects = true)");
    remains.into_iter().for_each(|value| expect(false, value));
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[6041]]));
    server.expect_sound("t");
}

#[test]
fn on_one_machine() {
    let server = Server::start();
    erase(&server, "", |bytes| files_with(bytes, server.folder.path()));
}

#[test]
fn in_a_cluster_with_its_catalog_and_its_store() {
    let (database, store) = (PostgreSQL::start(), Store::shared());
    let cluster = Cluster::new(&database, store);
    let nodes = cluster.nodes(["a", "b", "c"]);
    erase(&nodes[0], ", replicas = 2", |bytes| {
        settle(&nodes[0]);
        // A checkpoint makes PostgreSQL write its pages, and truncate the files that it has
        // replaced.
        database.sql("CHECKPOINT");
        let objects = tempfile::tempdir().unwrap();
        for key in store.list(cluster.store.trim_start_matches("s3://lake/")) {
            let path = objects.path().join(key.replace('/', " "));
            fs::write(path, store.get(&key).unwrap_or_default()).unwrap();
        }
        let caches = nodes.iter().map(|node| node.folder.path().to_owned());
        let places = caches.chain([database.file("base"), objects.path().to_owned()]);
        places.flat_map(|place| files_with(bytes, &place)).collect()
    });
}
