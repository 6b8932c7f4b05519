//! What a restore of the past does to sources, and how long a dropped table stays. `history.slt` has the rest.

use serde_json::json;

use crate::support::broker::Broker;
use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL};
use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

fn restore(server: &Server) -> String {
    let position = &server.sql("SELECT position FROM system.tables")[0][0];
    format!("RESTORE TABLE t AS OF POSITION {position}")
}

#[test]
fn a_topic_is_read_again_from_the_restored_position() {
    let (broker, database) = (Broker::shared(), PostgreSQL::start());
    let [node] = Cluster::new(&database, Store::shared()).nodes(["a"]);
    for (topic, server) in [("undo-alone", Server::start()), ("undo-cluster", node)] {
        let produce = |n: u32| broker.produce(topic, 0, [format!(r#"{{"k":1,"n":{n}}}"#)]);
        broker.create_topic(topic, 1);
        server.sql(SUMS);
        server.sql(&format!(
            "CREATE SOURCE s INTO t FROM KAFKA WITH (brokers = '{}', topic = '{topic}')",
            broker.address
        ));
        produce(1);
        server.wait_for(TOTAL, json!([[1]]));
        let restore = restore(&server);
        // The mistake reads the first record twice.
        produce(10);
        server.sql("ALTER SOURCE s PAUSE");
        server.sql(&restore);
        server.sql("ALTER SOURCE s RESET TO EARLIEST FORCE");
        server.sql("ALTER SOURCE s RESUME");
        server.wait_for(TOTAL, json!([[12]]));
        server.sql("FLUSH TABLE t");
        server.sql(&restore);
        assert_eq!(
            server.sql("SELECT state, next_offset, (SELECT n FROM t) FROM system.sources"),
            json!([["paused", 1, 1]])
        );
        server.sql("ALTER SOURCE s RESUME");
        server.wait_for(TOTAL, json!([[11]]));
        // The second restore undoes the first.
        let undo = self::restore(&server);
        server.sql("RESTORE TABLE t AS OF POSITION 0");
        server.sql(&undo);
        server.sql("ALTER SOURCE s RESUME");
        produce(100);
        server.wait_for(
            "SELECT next_offset, (SELECT n FROM t) FROM system.sources",
            json!([[3, 111]]),
        );
    }
}

#[test]
fn files_are_read_again_from_the_restored_position() {
    let mut fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.put("in/1.csv", "k,n\n1,1\n");
    fixture.source("in", "");
    fixture.expect(1, 1);
    let restore = restore(&fixture.server);
    fixture.put("in/2.csv", "k,n\n1,10\n");
    fixture.expect(2, 11);
    let undo = self::restore(&fixture.server);
    fixture.server.sql(&restore);
    fixture.server.crash_and_restart();
    fixture.server.try_sql(&undo, json!([])).fails(400, &["no longer knows which files"]);
    assert_eq!(fixture.server.sql(TOTAL), json!([[1]]));
    fixture.server.sql("ALTER SOURCE s RESUME");
    fixture.expect(2, 11);
}

#[test]
fn a_dropped_table_keeps_its_files_for_its_history() {
    let mut server = Server::start();
    for (table, history) in [("kept", "1 day"), ("brief", "1 second")] {
        server.sql(&format!("CREATE TABLE {table} (a INT) WITH (history = '{history}')"));
        server.sql(&format!("INSERT INTO {table} VALUES (1)"));
        server.sql(&format!("FLUSH TABLE {table}"));
        server.sql(&format!("DROP TABLE {table}"));
    }
    server.crash_and_restart();
    eventually("its time is up", || {
        (server.sql("SELECT name FROM system.dropped_tables") == json!([["kept"]])).then_some(())
    });
    server.sql("UNDROP TABLE kept");
    assert_eq!(server.sql("SELECT a FROM kept FOR SYSTEM_TIME AS OF POSITION 1"), json!([[1]]));
    server.expect_sound("kept");
}

#[test]
fn a_past_comes_back_into_the_present_types_and_schemas() {
    let server = Server::start();
    for sql in [
        "CREATE SCHEMA z",
        "CREATE TYPE mood AS ENUM ('a')",
        "CREATE TABLE z.t (m mood)",
        "CREATE MATERIALIZED VIEW z.v AS SELECT count(*) FROM z.t",
        "INSERT INTO z.t VALUES ('a')",
        "ALTER TYPE mood ADD VALUE 'b'",
        "RESTORE TABLE z.t AS OF POSITION 2",
        "INSERT INTO z.t VALUES ('b')",
        "DROP SCHEMA z CASCADE",
        "ALTER TYPE mood ADD VALUE 'c'",
    ] {
        server.sql(sql);
    }
    server.try_sql("UNDROP TABLE z.t AS t", json!([])).fails(404, &["schema \"z\""]);
    server.sql("CREATE SCHEMA z");
    server.sql("UNDROP TABLE z.t");
    server.sql("INSERT INTO z.t VALUES ('c')");
    let read = "SELECT count(*) FROM z.t FOR SYSTEM_TIME AS OF POSITION 2";
    assert_eq!(server.sql(read), json!([[1]]));
    server.sql("ALTER TABLE z.t SET (history = '0s')");
    server.sql("ALTER TABLE z.t SET (history = '1 day')");
    server.try_sql(read, json!([])).fails(400, &["turned off"]);
}

#[test]
fn a_transaction_reads_what_it_has_restored() {
    let server = Server::start();
    server.sql(SUMS);
    server.sql("INSERT INTO t (k, n) VALUES (1, 1), (2, 2)");
    server.sql("DELETE FROM t");
    let script = "BEGIN; RESTORE TABLE t AS OF POSITION 1; RESTORE TABLE u FROM t AS OF POSITION 1; \
        UPDATE t SET n = n + (SELECT sum(n) FROM u); COMMIT";
    let mut psql = std::process::Command::new(crate::support::postgresql::program("psql"));
    psql.arg(format!("postgresql://x@127.0.0.1:{}/x", server.pg_port())).args(["-Xqc", script]);
    crate::support::programs::expect_success(&mut psql);
    assert_eq!(server.sql(TOTAL), json!([[9]]));
}

#[test]
fn a_segment_that_only_the_history_needs_leaves_the_cache() {
    let server = Server::start();
    let segments_in = |folder: &str| {
        let files = std::fs::read_dir(server.folder.path().join(folder)).unwrap();
        files
            .filter(|it| it.as_ref().unwrap().path().to_str().unwrap().contains(".parquet"))
            .count()
    };
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, n INT) WITH (shards = 1)");
    server.sql("INSERT INTO t VALUES (1, 1)");
    // The next history starts from the present segment.
    server.sql("VACUUM t");
    server.wait_for("SELECT history_since IS NOT NULL FROM system.tables", json!([[true]]));
    let position = &server.sql("SELECT position FROM system.tables")[0][0];
    server.sql("UPDATE t SET n = 2");
    server.sql("COMPACT TABLE t");
    assert_eq!(server.sql("SELECT sum(n) FROM t"), json!([[2]]));
    eventually("only the store has the old segment", || {
        (["data/store/tables", "data/cache/tables"].map(segments_in) == [2, 1]).then_some(())
    });
    let past = format!("SELECT n FROM t FOR SYSTEM_TIME AS OF POSITION {position}");
    assert_eq!(server.sql(&past), json!([[1]]));
}
