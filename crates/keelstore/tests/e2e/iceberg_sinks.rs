//! Iceberg sinks. The tests with real readers are in `tests/iceberg`, and the simulator has those of faults.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::docs;
use crate::support::file_source::{FileSourceFixture, SUMS, serve, serve_with_s3};
use crate::support::programs::{PYTEST, expect_success};
use crate::support::s3::{KEY, SECRET, Store};
use crate::support::server::{Server, tool};

#[test]
fn pyiceberg_duckdb_and_clickhouse_read_what_a_sink_writes() {
    let store = Store::shared();
    let server = serve_with_s3(&store.address, SECRET);
    let mut python = Command::new(tool("python/bin/python"));
    python.args(PYTEST).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/iceberg"));
    python
        .env_clear()
        .current_dir(server.folder.path())
        .env("HOME", server.folder.path())
        .env("TZ", "UTC");
    python.envs([
        ("AWS_ACCESS_KEY_ID", KEY),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ]);
    python
        .env("AWS_ENDPOINT", format!("http://{}", store.address))
        .env("ICEBERG_CATALOG", &store.catalog);
    python.env("DATABASE_URL", format!("postgresql://x@127.0.0.1:{}/x", server.pg_port()));
    expect_success(python.env("DUCKDB_PYTHON", tool("duckdb-iceberg/bin/python")));
}

/// The summary of the current snapshot of the sink `s`, once that has caught up.
fn summary(server: &Server) -> Value {
    server.sql("FLUSH SINK s");
    let location = server.sql("SELECT metadata_location FROM system.sinks");
    let file = std::fs::read(location[0][0].as_str().unwrap().strip_prefix("file://").unwrap());
    serde_json::from_slice::<Value>(&file.unwrap()).unwrap()["snapshots"]
        .as_array()
        .unwrap()
        .last()
        .unwrap()["summary"]
        .clone()
}

#[test]
fn a_sink_resumes_after_a_crash_and_comes_back_paused_from_a_backup() {
    let mut fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.server.sql("INSERT INTO t (k, n) SELECT i, 1 FROM generate_series(1, 1000) i");
    fixture.server.sql("FLUSH TABLE t");
    fixture.server.sql("CREATE SINK s FROM t INTO ICEBERG WITH (url = 'ice', interval = '1 hour')");
    assert_eq!(summary(&fixture.server)["total-records"], "1000");
    fixture.server.sql("INSERT INTO t (k, n) VALUES (1, 1)");
    assert_eq!(fixture.server.sql("SELECT state, lag FROM system.sinks"), json!([["running", 1]]));
    fixture.server.crash_and_restart();
    let (server, resumed) = (&fixture.server, summary(&fixture.server));
    assert_eq!([&resumed["added-records"], &resumed["total-position-deletes"]], ["1", "1"]);
    assert_eq!(server.metric(r#"keelstore_sink_lag_seconds{sink="s"}"#), Some(0.0));

    server.sql("BACKUP DATABASE TO 'all'");
    let other =
        Server::with(&["serve", "--data", "data", "--files", fixture.path("").to_str().unwrap()]);
    other.sql("RESTORE DATABASE FROM 'all'");
    assert_eq!(other.sql("SELECT state FROM system.sinks"), json!([["paused"]]));
    other.sql("ALTER SINK s RESUME");
    assert_eq!(summary(&other)["added-records"], "1000");
    server.try_sql("FLUSH SINK s", json!([])).fails(400, &["another writer", "RESYNC"]);
    assert_eq!(server.metric(r#"keelstore_sink_failed{sink="s"}"#), Some(1.0));
}

#[test]
fn mistakes_are_refused_by_name() {
    let server = serve(&[], &[]);
    for sql in [
        SUMS,
        "CREATE VIEW plain AS SELECT 1",
        "CREATE MATERIALIZED VIEW live AS SELECT count(*) FROM t GROUP BY a",
        "CREATE SINK s FROM t INTO ICEBERG WITH (url = 'ice')",
        "FLUSH SINK s",
        "CREATE SINK p FROM t INTO ICEBERG WITH (catalog = 'http://127.0.0.1:1', catalog_table = 'a.b', catalog_token = 'hush-hush', paused = true)",
    ] {
        server.sql(sql);
    }
    let (iceberg, kafka) = (
        "CREATE SINK n FROM t INTO ICEBERG WITH",
        "INTO KAFKA WITH (brokers = '127.0.0.1:1', topic = 't'",
    );
    for (sql, part) in [
        (format!("{iceberg} (url = 'ice/')"), "writes to this Iceberg table already"),
        (format!("{iceberg} (url = './ice')"), "overwrite = true"),
        (format!("{iceberg} (url = '../out')"), "--files"),
        (format!("{iceberg} (interval = '1 second')"), "url or catalog"),
        (format!("{iceberg} (url = 'x', interval = '0s')"), "interval is from"),
        (format!("{iceberg} (url = 'x', topic = 't')"), "no option \"topic\""),
        (
            format!("{iceberg} (catalog = 'http://u:p@127.0.0.1:1', catalog_table = 'a.b')"),
            "no password",
        ),
        ("CREATE SINK n FROM live INTO ICEBERG WITH (url = 'x')".to_owned(), "only a Kafka sink"),
        (format!("CREATE SINK n FROM plain {kafka})"), "is a view"),
        (format!("CREATE SINK n FROM live {kafka})"), "option key"),
        (format!("CREATE SINK n FROM t {kafka}, format = 'avro')"), "schema_registry"),
        (format!("CREATE SINK n FROM t {kafka}, \"kafka.transactional.id\" = 'x')"), "no option"),
        ("ALTER SINK s SET (url = 'other')".to_owned(), "cannot be altered"),
        ("FLUSH SINK p".to_owned(), "is paused"),
        ("DROP TABLE t".to_owned(), "has the sink"),
    ] {
        server.try_sql(&sql, json!([])).fails(400, &[part]);
    }
    let shown = server.sql("SHOW CREATE SINK p")[0][0].as_str().unwrap().to_owned();
    let catalog = ["", "-wal"].map(|end| {
        std::fs::read(server.folder.path().join(format!("data/catalog.sqlite{end}")))
            .unwrap_or_default()
    });
    assert!(
        !shown.contains("hush")
            && !String::from_utf8_lossy(&catalog.concat()).contains("hush-hush")
    );
    server.sql("DROP SINK p");
    server.sql(&shown);
    server.sql("DROP TABLE t CASCADE");
    assert_eq!(server.sql("SELECT count(*) FROM system.sinks"), json!([[0]]));
}

#[test]
fn the_docs_examples_run() {
    docs::run("iceberg.md", &serve(&[], &[]), str::to_owned);
}
