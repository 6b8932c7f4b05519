//! Time buckets: what a query reads, what a flush writes, and what retention removes.

use std::time::SystemTime;

use serde_json::json;

use crate::support::broker::Broker;
use crate::support::docs;
use crate::support::server::{Server, eventually};
use crate::support::sources::run_page;

/// Returns how many chunks a query reads, and how many the table has.
fn chunks(server: &Server, filter: &str) -> (u64, u64) {
    let plan = server.sql(&format!("EXPLAIN SELECT sum(n) FROM t WHERE {filter}")).to_string();
    let (before, _) = plan.split_once(" chunks").unwrap_or_else(|| panic!("{plan}"));
    let (read, all) = before.rsplit_once(", ").unwrap().1.split_once(" of ").unwrap();
    (read.parse().unwrap(), all.parse().unwrap())
}

fn segments(server: &Server) -> u64 {
    server.sql("SELECT count(*) FROM system.segments")[0][0].as_u64().unwrap()
}

/// A retention that reaches back to this time, in seconds since 1970.
fn back_to(seconds: u64) -> String {
    format!("retention = '{}s'", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - seconds)
}

/// 2020-06-15, at midnight.
const JUNE_15: u64 = 1_592_179_200;

#[test]
fn a_query_on_one_day_reads_only_that_day() {
    let mut server = Server::start();
    server.sql(
        "CREATE TABLE t (k INT PRIMARY KEY, at TIMESTAMPTZ, n INT MERGE SUM) \
         WITH (partition_by = 'day(at)', shards = 2)",
    );
    // Consecutive rows in the log belong to different days.
    let insert = format!(
        "INSERT INTO t SELECT value, to_timestamp({JUNE_15} + value % 30 * 86400 + value), 1 \
         FROM range(3000)"
    );
    for _ in 0..2 {
        server.sql(&insert);
        server.sql("COMPACT TABLE t");
    }
    server.crash_and_restart();
    for day in [
        "at >= '2020-06-20' AND at < '2020-06-21'",
        "at BETWEEN '2020-06-20' AND '2020-06-20 23:59:59'",
        "at >= DATE '2020-06-20' AND at < DATE '2020-06-20' + INTERVAL '1 day'",
        "at::DATE = '2020-06-20'",
        "date_trunc('day', at) = '2020-06-20'",
    ] {
        assert_eq!(server.sql(&format!("SELECT sum(n) FROM t WHERE {day}")), json!([[200]]));
        assert_eq!(chunks(&server, day), (2, 60), "{day}");
    }
    for (days, count) in [
        ("'2020-06-20', '2020-06-30'", 2),
        ("'2020-06-16', '2020-06-18', '2020-06-20', '2020-06-22'", 4),
    ] {
        let days = format!("at::DATE IN ({days})");
        let sum = server.sql(&format!("SELECT sum(n) FROM t WHERE {days}"));
        assert_eq!((sum, chunks(&server, &days)), (json!([[200 * count]]), (2 * count, 60)));
    }
    assert_eq!(chunks(&server, "at > now() - INTERVAL '1 day'"), (0, 60));
}

#[test]
fn a_rollups_key_is_looked_up_also_with_a_null_in_it() {
    let server = Server::start();
    server.sql("CREATE TABLE t (a INT, b TEXT, n INT, PRIMARY KEY (a, b) NULLS NOT DISTINCT)");
    server.sql("INSERT INTO t VALUES (1, '', 1), (1, NULL, 2), (NULL, NULL, 3)");
    let sql = "SELECT n FROM t WHERE a = 1 AND b IS NULL";
    assert_eq!(server.sql(sql), json!([[2]]));
    assert!(server.sql(&format!("EXPLAIN {sql}")).to_string().contains("key look-up"));
}

#[test]
fn sort_by_lets_a_filter_skip_chunks_inside_a_bucket() {
    let server = Server::start();
    server.sql("CREATE TABLE t (day DATE, n INT) WITH (partition_by = 'day(day)', shards = 1)");
    let load = || {
        server.sql("TRUNCATE t");
        server.sql("INSERT INTO t SELECT '2020-06-15', value % 1000 FROM range(200000)");
        server.sql("FLUSH TABLE t");
        assert_eq!(server.sql("SELECT sum(n) FROM t WHERE n = 7"), json!([[1400]]));
        chunks(&server, "n = 7")
    };
    let (read, all) = load();
    assert!(read == all && all > 2, "{read} of {all}");
    server.sql("ALTER TABLE t SET (sort_by = 'n')");
    let (read, all) = load();
    assert!(read < all / 2, "{read} of {all}");
}

#[test]
fn updates_scattered_over_thousands_of_buckets_make_one_segment_a_shard() {
    let server = Server::start();
    server.sql(
        "CREATE TABLE t (k INT PRIMARY KEY, at TIMESTAMPTZ, n INT MERGE SUM) \
         WITH (partition_by = 'hour(at)', shards = 2)",
    );
    server
        .sql("INSERT INTO t SELECT value, to_timestamp(value % 5000 * 3600), 1 FROM range(40000)");
    server.sql("COMPACT TABLE t");
    for round in 0..3 {
        let before = segments(&server);
        // 7 shares no factor with 5,000, so each iteration touches nearly every bucket.
        server.sql(&format!("INSERT INTO t (k, n) SELECT k, 1 FROM t WHERE k % 7 = {round}"));
        server.sql("FLUSH TABLE t");
        assert!(segments(&server) <= before + 2);
    }
    let (read, all) = chunks(&server, "at >= '1970-03-01' AND at < '1970-03-02'");
    assert!(all < 200 && read < all / 3, "{read} of {all}");
    assert_eq!(server.sql("SELECT count(*), sum(n) FROM t"), json!([[40_000, 57_144]]));
    server.expect_sound("t");
}

#[test]
fn retention_keeps_the_whole_bucket_that_it_reaches_into() {
    let server = Server::start();
    let half_past_noon = back_to(JUNE_15 + 12 * 3600 + 1800);
    for (grain, start) in [
        ("hour", "2020-06-15T12:00:00Z"),
        ("day", "2020-06-15T00:00:00Z"),
        ("month", "2020-06-01T00:00:00Z"),
        ("year", "2020-01-01T00:00:00Z"),
    ] {
        let options = format!("partition_by = '{grain}(at)', {half_past_noon}");
        server.sql(&format!("CREATE TABLE {grain}s (at TIMESTAMPTZ) WITH ({options})"));
        let just_before = format!("'{start}'::TIMESTAMPTZ - INTERVAL '1 microsecond'");
        server.sql(&format!("INSERT INTO {grain}s VALUES ('{start}'), ({just_before})"));
        server.wait_for(&format!("SELECT at FROM {grain}s"), json!([[start]]));
    }
}

#[test]
fn a_bucket_expires_as_time_passes_and_stays_gone_across_restarts() {
    let mut server = Server::start();
    server.sql(
        "CREATE TABLE t (k INT PRIMARY KEY, day DATE, n INT MERGE SUM) \
         WITH (partition_by = 'day(day)', shards = 1)",
    );
    for day in 13..=15 {
        server.sql(&format!(
            "INSERT INTO t SELECT {day}000 + value, '2020-06-{day}', 1 FROM range(100)"
        ));
        server.sql("FLUSH TABLE t");
    }
    // The 13th has expired, and the 14th will in a few seconds.
    server.sql(&format!("ALTER TABLE t SET ({})", back_to(JUNE_15 - 4)));
    server.wait_for("SELECT count(*) FROM t WHERE day = '2020-06-13'", json!([[0]]));
    server.crash_and_restart();
    let (days, left) = ("SELECT day, sum(n) FROM t GROUP BY day", json!([["2020-06-15", 100]]));
    server.wait_for(days, left.clone());

    // The cut-off is recorded in the log, so a replay does not depend on the clock.
    server.sql("INSERT INTO t VALUES (1, '2020-06-14', 1)");
    server.sql("ALTER TABLE t SET (retention = '')");
    server.crash_and_restart();
    assert_eq!(server.sql(days), left);
    assert_eq!(server.sql("SELECT dropped_events, horizon FROM system.tables"), json!([[1, 2]]));
    eventually("the expired segments go by themselves", || (segments(&server) == 1).then_some(()));
    server.expect_sound("t");
}

#[test]
fn the_guides_to_rollups_and_for_users_of_pinot_hold() {
    let broker = Broker::shared();
    for page in ["guides/rollup.md", "guides/pinot.md"] {
        run_page(page, &Server::start(), &broker, str::to_owned);
    }
}

#[test]
fn the_reference_examples_run() {
    for page in ["altering.md", "buckets.md"] {
        docs::run(page, &Server::start(), str::to_owned);
    }
}
