//! A node serves tables on S3 that are many times larger than its cache.

use serde_json::json;

use crate::support::nodes::{Cluster, settle, wait_out};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

const CACHE_BYTES: f64 = (4 << 20) as f64;
const ROWS: u64 = 400_000;

/// The bytes that a query's scans fetch from the store.
fn fetched_by(node: &Server, query: &str) -> f64 {
    let fetched = || node.metric("keelstore_cache_fetched_bytes_total").unwrap();
    let before = fetched();
    let plan = node.sql(&format!("EXPLAIN ANALYZE {query}")).to_string();
    assert!(plan.contains("store_requests=") && plan.contains("store_bytes="), "{plan}");
    fetched() - before
}

#[test]
fn tables_ten_times_the_cache_answer_and_take_updates() {
    let (database, store) = (PostgreSQL::start(), Store::start());
    let mut cluster = Cluster::new(&database, &store);
    cluster
        .variables
        .extend(["KEELSTORE_CACHE=4MiB".to_owned(), "KEELSTORE_MEMORY=64MiB".to_owned()]);
    let [mut node] = cluster.nodes(["a"]);
    for (table, key) in [("keyed", "PRIMARY KEY"), ("keyless", "")] {
        node.sql(&format!("CREATE TABLE {table} (k BIGINT {key}, n BIGINT, note TEXT)"));
        let note = "md5(value::TEXT) || md5((-value)::TEXT) || md5((value / 2)::TEXT)";
        node.sql(&format!("INSERT INTO {table} SELECT value, 1, {note} FROM range({ROWS})"));
        node.sql(&format!("FLUSH TABLE {table}"));
    }
    assert_eq!(
        node.sql(&format!("SELECT sum(length(note) + 16) > 10 * {CACHE_BYTES} FROM keyed")),
        json!([[true]])
    );
    node.crash();
    std::fs::remove_dir_all(node.folder.path().join("data/cache")).unwrap();
    node.restart().unwrap();
    settle(&node);

    for table in ["keyed", "keyless"] {
        let one_column = fetched_by(&node, &format!("SELECT sum(k) FROM {table}"));
        let with_text = fetched_by(&node, &format!("SELECT max(note) FROM {table}"));
        assert!(0.0 < one_column && 3.0 * one_column < with_text, "{one_column} and {with_text}");

        node.sql(&format!("UPDATE {table} SET n = n + 1 WHERE k % 1000 = 0"));
        node.sql(&format!("DELETE FROM {table} WHERE k = 7"));
        node.sql(&format!("FLUSH TABLE {table}"));
        let totals = format!(
            "SELECT count(*), sum(n), count(*) FILTER (WHERE note LIKE md5(k::TEXT) || '%') FROM {table}"
        );
        assert_eq!(node.sql(&totals), json!([[ROWS - 1, ROWS + 399, ROWS - 1]]));
        node.expect_sound(table);
    }
    eventually("the cache is within its size", || {
        (node.metric("keelstore_cache_bytes")? <= CACHE_BYTES).then_some(())
    });

    store.crash();
    node.try_sql("SELECT max(note) FROM keyless", json!([])).fails(503, &["the store"]);
    store.restart();
    wait_out(&node, "SELECT count(note) FROM keyless WHERE note <> ''", json!([[ROWS - 1]]));
}
