//! Reads and writes at the same time, and in little memory.

use serde_json::json;

use crate::support::server::{NDJSON, Server};

#[test]
fn every_query_sees_one_position_while_rows_are_updated_flushed_and_compacted() {
    let server = Server::with_table_t();
    let bump_all: String = (0..1000).map(|k| format!("{{\"k\":{k},\"ts\":1,\"n\":1}}\n")).collect();
    server.write("t", NDJSON, &bump_all).ok();
    std::thread::scope(|scope| {
        let maintainer = scope.spawn(|| {
            for verb in ["FLUSH", "FLUSH", "COMPACT"].iter().cycle().take(45) {
                server.sql(&format!("{verb} TABLE t"));
            }
        });
        let writer =
            scope.spawn(|| (0..150).for_each(|_| drop(server.write("t", NDJSON, &bump_all).ok())));
        // Every write touches every shard, and the last part reads the table twice more.
        let sql = "SELECT count(*), max(n) - min(n), max(n) - (SELECT n FROM t WHERE k = 7) FROM t";
        loop {
            assert_eq!(server.sql(sql), json!([[1000, 0, 0]]));
            assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[1000]]));
            if writer.is_finished() && maintainer.is_finished() {
                break;
            }
        }
    });
    assert_eq!(server.sql("SELECT sum(n) FROM t"), json!([[151_000]]));
}

#[test]
fn concurrent_writers_each_read_their_own_write() {
    let mut server = Server::with_table_t();
    std::thread::scope(|scope| {
        for k in 1..=16 {
            let server = &server;
            scope.spawn(move || {
                for n in 1..=15 {
                    server
                        .write(
                            "t",
                            NDJSON,
                            format!("{{\"k\":{k},\"ts\":1,\"n\":1}}\n{{\"k\":0,\"ts\":1,\"n\":1}}"),
                        )
                        .ok();
                    assert_eq!(server.sql(&format!("SELECT n FROM t WHERE k = {k}")), json!([[n]]));
                }
            });
        }
    });
    server.crash_and_restart();
    assert_eq!(server.sql("SELECT n FROM t WHERE k = 0"), json!([[240]]));
}

#[test]
fn a_commit_and_a_sort_larger_than_memory_both_finish() {
    let server = Server::with(&["serve", "--data", "data", "--memory", "64MiB"]);
    server.sql("CREATE TABLE big (k BIGINT PRIMARY KEY, note TEXT)");
    server.sql(
        "INSERT INTO big SELECT value, repeat('x', 400) || value FROM generate_series(1, 250000)",
    );
    assert_eq!(server.sql("SELECT count(*) > 0 FROM system.segments"), json!([[true]]));
    let numbered = "SELECT k, row_number() OVER (ORDER BY reverse(note)) AS place FROM big";
    assert_eq!(
        server.sql(&format!("SELECT count(*), max(place) FROM ({numbered})")),
        json!([[250_000, 250_000]])
    );
    let too_much = "SELECT cardinality(array_agg(note)) FROM big";
    server.try_sql(too_much, json!([])).fails(503, &["--memory"]);
    server.sql("INSERT INTO big VALUES (0, 'the memory was given back')");
}

#[test]
fn columns_that_are_set_together_share_their_cell_versions() {
    let server = Server::start();
    let each = |item: &str| {
        (0..20).map(|n| item.replace('#', &n.to_string())).collect::<Vec<_>>().join(",")
    };
    server.sql(&format!(
        "CREATE TABLE w (k INT PRIMARY KEY, ts INT, {}) WITH (version = 'ts')",
        each("c# SMALLINT")
    ));
    server.sql(&format!("INSERT INTO w SELECT value, 1, {} FROM range(10000)", each("1 AS c#")));
    server.sql("INSERT INTO w (k, ts, c3, c4) SELECT value, 2, 5, 6 FROM range(10000)");
    // A row has 60 bytes of values and hidden state, and two cell versions of 8 bytes. One version
    // for each column would take 160 bytes.
    assert_eq!(server.sql("SELECT bytes / rows < 90 FROM system.tables"), json!([[true]]));
}

#[test]
fn a_sort_of_long_text_that_nearly_fills_its_memory_finishes() {
    let server = Server::with(&["serve", "--data", "data", "--memory", "128MiB"]);
    server.sql("CREATE TABLE h (id BIGINT PRIMARY KEY, s TEXT)");
    for from in (0..40_000).step_by(5000) {
        server.sql(&format!(
            "INSERT INTO h SELECT value, repeat(md5(value::TEXT), 25) FROM range({from}, {from} + 5000)"
        ));
    }
    for rows in [32_000, 36_000, 40_000] {
        let last = format!("SELECT id, s FROM h WHERE id < {rows} ORDER BY s OFFSET {}", rows - 1);
        assert_eq!(server.sql(&last)[0][0], 30_525);
    }
}
