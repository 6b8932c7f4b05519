//! `/metrics`, and the log.

use std::collections::BTreeSet;
use std::fs::{self, File};

use serde_json::{Value, json};

use crate::support::file_source::{FileSourceFixture, SUMS};
use crate::support::nodes::{Cluster, settle};
use crate::support::postgresql::PostgreSQL;
use crate::support::programs::{expect_success, fails};
use crate::support::s3::Store;
use crate::support::server::{NDJSON, Server, TABLE_T, eventually, tool};
use crate::support::sources::{create_source, events, setup, wait_until_caught_up};

#[track_caller]
fn wait_for(server: &Server, series: &str, holds: impl Fn(Option<f64>) -> bool) {
    eventually(&format!("{series} is as expected"), || holds(server.metric(series)).then_some(()));
}

fn names_in(text: &str) -> BTreeSet<String> {
    let words = text.split(|char: char| !char.is_ascii_alphanumeric() && char != '_');
    let names = words.filter(|it| it.starts_with("keelstore_") || it.starts_with("process_"));
    let family = |name: &str| {
        let mut ends = ["_bucket", "_count", "_sum"].into_iter();
        ends.find_map(|end| name.strip_suffix(end)).unwrap_or(name).to_owned()
    };
    names.filter(|name| !name.ends_with('_')).map(family).collect()
}

#[test]
fn the_metrics_follow_a_table_and_are_those_of_the_docs() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    server.sql(SUMS);
    server.write("t?on_error=skip", NDJSON, "{\"k\":1}\n{\"k\":2}\n{\"k\":\"x\"}").ok();
    server.write("t", NDJSON, "{").fails(400, &[]);
    server.sql("SELECT * FROM t");
    for (series, value) in [
        (r#"keelstore_events_total{outcome="written",table="t"}"#, 2.0),
        (r#"keelstore_events_total{outcome="rejected",table="t"}"#, 1.0),
        (r#"keelstore_http_errors_total{code="invalid"}"#, 1.0),
        (r#"keelstore_request_duration_seconds_count{kind="query"}"#, 1.0),
        (r#"keelstore_shards_unavailable{table="t"}"#, 0.0),
        (r#"keelstore_fold_backlog_bytes{table="t"}"#, 0.0),
    ] {
        assert_eq!(server.metric(series), Some(value), "{series}");
    }
    let debt = r#"keelstore_flush_debt_bytes{table="t"}"#;
    assert!(server.metric(debt) > Some(0.0));
    assert!(server.metric(r#"keelstore_memory_bytes{use="rows"}"#) > Some(0.0));
    server.sql("FLUSH TABLE t");
    wait_for(server, debt, |bytes| bytes == Some(0.0));
    assert!(server.metric(r#"keelstore_segment_bytes{table="t"}"#) > Some(0.0));

    fixture.put("in/a.csv", "k\nx\n");
    fixture.source("in/", "");
    wait_for(server, r#"keelstore_source_failed{source="s",table="t"}"#, |it| it == Some(1.0));
    server.sql(&format!("CREATE REPLICATION r INTO c FROM '{}' WITH (table = 't')", server.url));
    let lag = r#"keelstore_replication_lag_seconds{replication="r",table="c"}"#;
    wait_for(server, lag, |seconds| seconds.is_some());
    server.sql("CREATE TABLE \"a\"\"} 1\\\" (n INT)");

    let text = server.get("/metrics").text();
    let saved = server.folder.path().join("metrics");
    fs::write(&saved, &text).unwrap();
    let mut promtool = server.command(tool("promtool/bin/promtool").to_str().unwrap());
    expect_success(promtool.args(["check", "metrics"]).stdin(File::open(saved).unwrap()));
    let page = |path| fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR")));
    assert_eq!(names_in(&text), names_in(&page("docs/monitoring.md").unwrap()));
    assert!(names_in(&page("packaging/alerts.yml").unwrap()).is_subset(&names_in(&text)));

    server.sql("DROP TABLE t CASCADE");
    wait_for(server, r#"keelstore_replication_failed{replication="r",table="c"}"#, |it| {
        it == Some(1.0)
    });
    assert!(!server.get("/metrics").text().contains("table=\"t\""));
}

#[test]
fn a_source_shows_its_lag() {
    let (broker, server) = setup("watched", 2);
    create_source(&server, &broker, "watched", "");
    wait_until_caught_up(&server);
    server.sql("ALTER SOURCE watched PAUSE");
    broker.produce("watched", 0, events(0..3));
    broker.produce("watched", 1, events(3..7));
    let lag = r#"keelstore_source_lag_records{source="watched",table="t"}"#;
    wait_for(&server, lag, |records| records == Some(7.0));
    server.sql("ALTER SOURCE watched RESUME");
    wait_for(&server, lag, |records| records == Some(0.0));
}

#[test]
fn a_node_shows_a_lost_replica_and_a_lost_catalog() {
    let mut database = PostgreSQL::start();
    let [node, mut other] = Cluster::new(&database, Store::shared()).nodes(["a", "b"]);
    node.wait_for("SELECT count(*) FROM system.nodes WHERE state = 'live'", json!([[2]]));
    node.sql("CREATE TABLE t (k INT PRIMARY KEY) WITH (shards = 3, replicas = 2)");
    settle(&node);
    let missing = r#"keelstore_replicas_missing{table="t"}"#;
    assert_eq!(node.metric(missing), Some(0.0));
    other.crash();
    wait_for(&node, missing, |replicas| replicas == Some(3.0));
    assert_eq!(node.metric(r#"keelstore_shards_unavailable{table="t"}"#), Some(0.0));
    database.crash();
    wait_for(&node, "keelstore_catalog_unavailable", |it| it == Some(1.0));
}

#[test]
fn the_log_is_json_if_asked_and_quiet_while_all_is_well() {
    let fixture = FileSourceFixture::local(&["--log-format", "json"]);
    let server = &fixture.server;
    fails(server.cli(&["serve", "--log", "loud"]), &["--log"]);
    let at_the_start = server.read("log");
    server.sql(TABLE_T);
    server.write("t", NDJSON, events(0..10).collect::<Vec<_>>().join("\n")).ok();
    server.write("t", NDJSON, "{").fails(400, &[]);
    for statement in ["FLUSH TABLE t", "SELECT * FROM t", "COMPACT TABLE t"] {
        server.sql(statement);
    }
    server.get("/metrics");
    assert_eq!(server.read("log"), at_the_start);

    fixture.put("in/a.csv", "k,ts\n\"x\n{\",1\n");
    fixture.source("in/", "");
    fixture.outcome().unwrap();
    let log = server.read("log");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let last = lines.last().unwrap();
    assert_eq!([&last["level"], &last["message"]], ["ERROR", "a source has failed"]);
    assert_eq!(last["source"], "s");
    assert!(last["timestamp"].is_string() && last["error"].as_str().unwrap().contains("BIGINT"));
}
