//! Materialized views: which queries read them, and what they need of files, transactions and the schedule.

use serde_json::json;

use crate::support::file_source::FileSourceFixture;
use crate::support::nodes::{Cluster, settle, wait_out};
use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

fn fill(server: &Server) {
    server.sql("CREATE TABLE orders (id BIGINT PRIMARY KEY, seller INT, placed TIMESTAMPTZ, status TEXT, paid BIGINT)");
    server.sql(
        "INSERT INTO orders SELECT value, value % 10, TIMESTAMPTZ '2026-01-01' + value * INTERVAL '1 hour',
            (ARRAY['paid', 'test', 'sent'])[value % 3 + 1], value FROM range(900)",
    );
    server.sql(
        "CREATE MATERIALIZED VIEW days AS SELECT seller, date_trunc('day', placed) AS day, status, count(*) AS orders,
            sum(paid) AS paid FROM orders WHERE status <> 'test' GROUP BY 1, 2, 3",
    );
}

fn reads_a_view(server: &Server, sql: &str) -> bool {
    server.sql(&format!("EXPLAIN {sql}")).to_string().contains("view=")
}

fn rollup_files(server: &Server) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(server.folder.path().join("data/store/tables")).unwrap();
    files
        .flatten()
        .map(|it| it.path())
        .filter(|it| it.extension().is_some_and(|it| it == "rollup"))
        .collect()
}

#[test]
fn a_query_of_the_table_reads_a_view_only_if_that_has_its_answer() {
    let server = Server::start();
    fill(&server);
    let pg = Pg::connect(&server).unwrap();
    for (rest, is_served) in [
        ("sum(paid) FROM orders WHERE status <> 'test'", true),
        ("seller, avg(paid) FROM orders WHERE status = 'paid' GROUP BY 1", true),
        (
            "count(DISTINCT seller), max(status) FROM orders WHERE status IN ('paid', 'sent') AND seller > 3",
            true,
        ),
        (
            "date_trunc('month', placed), count(*) FROM orders WHERE status <> 'test' GROUP BY 1",
            true,
        ),
        (
            "placed::DATE, count(*) FROM orders WHERE status <> 'test' AND placed >= '2026-01-09' GROUP BY 1",
            true,
        ),
        (
            "seller, status, count(*) FROM orders WHERE status <> 'test' GROUP BY ROLLUP (1, 2)",
            true,
        ),
        ("sum(paid) FILTER (WHERE status = 'sent') FROM orders WHERE status <> 'test'", true),
        ("sum(paid) FROM orders", false),
        ("sum(paid) FROM orders WHERE status IN ('paid', 'test')", false),
        ("sum(paid) FROM orders WHERE status <> 'sent'", false),
        ("max(paid) FROM orders WHERE status <> 'test'", false),
        ("count(*) FROM orders WHERE status <> 'test' AND placed >= '2026-01-09 12:00'", false),
        (
            "date_trunc('hour', placed), count(*) FROM orders WHERE status <> 'test' GROUP BY 1",
            false,
        ),
    ] {
        let sql =
            format!("SELECT {rest} ORDER BY 1{}", if rest.contains("ROLLUP") { ", 2" } else { "" });
        assert_eq!(reads_a_view(&server, &sql), is_served, "{sql}");
        pg.run("SET use_materialized_views = off").unwrap();
        assert!(!pg.run(&format!("EXPLAIN {sql}")).unwrap().concat().contains("view="));
        let expected = pg.run(&sql).unwrap();
        pg.run("RESET use_materialized_views").unwrap();
        (0..3).for_each(|_| assert_eq!(pg.run(&sql).unwrap(), expected, "{sql}"));
    }

    // The view keeps the zone that it was made in, and does not answer for another.
    pg.run("SET TIME ZONE 'Asia/Tokyo'").unwrap();
    assert_eq!(pg.run("SELECT min(day)::TEXT FROM days").unwrap(), ["2026-01-01 09:00:00+09"]);
    let first = "SELECT min(date_trunc('day', placed))::TEXT FROM orders WHERE status <> 'test'";
    assert_eq!(pg.run(first).unwrap(), ["2026-01-01 00:00:00+09"]);
}

#[test]
fn a_view_is_read_at_its_transactions_snapshot_with_its_own_writes() {
    let server = Server::start();
    fill(&server);
    let (pg, total) = (Pg::connect(&server).unwrap(), "SELECT sum(orders) FROM days");
    pg.run("BEGIN ISOLATION LEVEL REPEATABLE READ").unwrap();
    assert_eq!(pg.run(total).unwrap(), ["600"]);
    for more in ["DELETE FROM orders WHERE id < 300", "FLUSH TABLE orders"] {
        server.sql(more);
        assert_eq!(
            (server.sql(total), pg.run(total).unwrap()),
            (json!([[400]]), vec!["600".to_owned()])
        );
    }
    pg.run("COMMIT; BEGIN; UPDATE orders SET status = 'test' WHERE id >= 600").unwrap();
    assert_eq!(
        (server.sql(total), pg.run(total).unwrap()),
        (json!([[400]]), vec!["200".to_owned()])
    );
    pg.run("TRUNCATE orders; INSERT INTO orders (id, status) VALUES (1, 'paid')").unwrap();
    assert_eq!(pg.run(total).unwrap(), ["1"]);
    pg.run("DROP MATERIALIZED VIEW days; ROLLBACK").unwrap();
    assert_eq!(pg.run(total).unwrap(), ["400"]);
}

#[test]
fn a_refresh_does_not_disturb_a_transaction_that_has_an_earlier_snapshot() {
    let server = Server::start();
    fill(&server);
    server.sql("CREATE MATERIALIZED VIEW ids WITH (refresh = 'manual') AS SELECT id FROM orders");
    let (pg, count) = (Pg::connect(&server).unwrap(), "SELECT count(id) FROM ids");
    pg.run("BEGIN ISOLATION LEVEL REPEATABLE READ").unwrap();
    assert_eq!(pg.run(count).unwrap(), ["900"]);
    server.sql("DELETE FROM orders WHERE id < 300");
    for _ in 0..2 {
        server.sql("REFRESH MATERIALIZED VIEW ids");
        assert_eq!(server.sql(count), json!([[600]]));
        assert_eq!(pg.run(count).unwrap(), ["900"]);
    }
}

#[test]
fn a_rollup_outlasts_a_restart_and_is_built_again_if_it_is_damaged() {
    let mut server = Server::start();
    fill(&server);
    server.sql("FLUSH TABLE orders");
    let expected = server.sql("SELECT * FROM days ORDER BY 1, 2, 3");
    let restart_cold = |server: &mut Server| {
        server.crash();
        std::fs::remove_dir_all(server.folder.path().join("data/cache")).unwrap();
        server.restart().unwrap();
    };
    restart_cold(&mut server);
    assert_eq!(server.sql("SELECT * FROM days ORDER BY 1, 2, 3"), expected);
    assert!(!server.read("log").contains("built again"));
    // One page for each shard, and no block of a segment.
    assert_eq!(server.metric("keelstore_cache_fetches_total"), Some(4.0));

    for damaged_byte in [|_| 0, |len| len - 1] as [fn(usize) -> usize; 2] {
        let files = rollup_files(&server);
        for file in &files {
            let mut bytes = std::fs::read(file).unwrap();
            let at = damaged_byte(bytes.len());
            bytes[at] ^= 1;
            std::fs::write(file, bytes).unwrap();
        }
        restart_cold(&mut server);
        eventually("the rollups are built again", || {
            server.sql("CHECK TABLE orders");
            files.iter().all(|file| !file.exists()).then_some(())
        });
        assert_eq!(server.sql("SELECT * FROM days ORDER BY 1, 2, 3"), expected);
        server.expect_sound("orders");
    }
}

#[test]
fn vacuum_erases_a_value_from_a_rollup() {
    let server = Server::start();
    fill(&server);
    let has_it = || {
        rollup_files(&server)
            .iter()
            .any(|file| std::fs::read(file).unwrap().windows(6).any(|it| it == b"secret"))
    };
    server.sql("UPDATE orders SET status = 'secret' WHERE id = 1");
    server.sql("COMPACT TABLE orders");
    assert!(has_it());
    server.sql("DELETE FROM orders WHERE id = 1");
    server.sql("VACUUM orders");
    assert!(!has_it());
}

#[test]
fn a_rollup_can_be_larger_than_the_memory_for_it() {
    let server = Server::with(&["serve", "--data", "data", "--memory", "64MiB"]);
    server.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, name TEXT) WITH (shards = 1)");
    server.sql("INSERT INTO t SELECT value, repeat(md5(value::TEXT), 16) FROM range(40000)");
    server.sql("CREATE MATERIALIZED VIEW names AS SELECT name, count(*) AS n FROM t GROUP BY 1");
    assert_eq!(
        server.sql("SELECT state, bytes > 16e6 FROM system.materialized_views"),
        json!([["ready", true]])
    );
    server.sql("UPDATE t SET name = repeat(md5('7'), 16) WHERE k % 2 = 0");
    for _ in 0..2 {
        assert_eq!(
            server.sql("SELECT n FROM names WHERE name = repeat(md5('7'), 16)"),
            json!([[20_001]])
        );
        assert_eq!(server.sql("SELECT count(*), sum(n) FROM names"), json!([[20_000, 40_000]]));
        server.sql("FLUSH TABLE t");
    }
    assert!(reads_a_view(&server, "SELECT * FROM names"));
    server.expect_sound("t");
}

#[test]
fn definitions_come_back_from_a_backup() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    fill(server);
    server.sql("CREATE MATERIALIZED VIEW top AS SELECT id FROM orders ORDER BY paid DESC LIMIT 1");
    let expected = server.sql("SELECT * FROM days ORDER BY 1, 2, 3");
    for table in ["orders", "top"] {
        server.sql(&format!("BACKUP TABLE {table} TO '{}'", fixture.url(table)));
    }
    // The original has the name, so the copy's view gets another.
    server.sql(&format!("RESTORE TABLE back FROM '{}'", fixture.url("orders")));
    assert_eq!(server.sql("SELECT * FROM back_days ORDER BY 1, 2, 3"), expected);
    server.sql("DROP TABLE orders CASCADE");
    server.sql("ALTER TABLE back RENAME TO orders");
    assert_eq!(server.sql("SELECT * FROM days ORDER BY 1, 2, 3"), expected);
    server.sql(&format!("RESTORE TABLE top FROM '{}'", fixture.url("top")));
    assert_eq!(server.sql("SELECT * FROM top"), json!([[899]]));
    server.sql("DELETE FROM orders WHERE id = 899");
    server.sql("REFRESH MATERIALIZED VIEW top");
    assert_eq!(server.sql("SELECT * FROM top"), json!([[898]]));
}

#[test]
fn a_scheduled_refresh_appears_whole_and_shows_its_error() {
    let server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, n INT)");
    server.sql("INSERT INTO t SELECT value, 1 FROM range(5000)");
    server.sql(
        "CREATE MATERIALIZED VIEW v WITH (refresh = '1 second') AS SELECT k, 10 / n AS n FROM t",
    );
    server.sql("UPDATE t SET n = 2");
    eventually("a refresh", || {
        let seen = server.sql("SELECT count(*), sum(n) FROM v");
        assert!([json!([[5000, 50_000]]), json!([[5000, 25_000]])].contains(&seen), "{seen}");
        (seen[0][1] == 25_000).then_some(())
    });
    server.sql("UPDATE t SET n = 0 WHERE k = 1");
    server.wait_for(
        "SELECT state, error FROM system.materialized_views",
        json!([["failed", "division by zero"]]),
    );
    assert_eq!(server.metric(r#"keelstore_view_refresh_failed{view="v"}"#), Some(1.0));
    assert_eq!(server.sql("SELECT sum(n) FROM v"), json!([[25_000]]));
    server.sql("DELETE FROM t WHERE k = 1");
    server.wait_for("SELECT state, error FROM system.materialized_views", json!([["ready", null]]));
}

#[test]
fn views_of_both_kinds_outlast_the_leader() {
    let database = PostgreSQL::start();
    let [mut a, b, _c] = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    fill(&b);
    settle(&b);
    b.sql(
        "CREATE MATERIALIZED VIEW total WITH (refresh = '1 second') AS SELECT count(*) FROM orders",
    );
    b.sql("DELETE FROM orders WHERE id < 300");
    a.crash();
    wait_out(&b, "SELECT sum(orders) FROM days", json!([[400]]));
    b.sql("DELETE FROM orders WHERE id < 600");
    assert_eq!(b.sql("SELECT sum(orders) FROM days"), json!([[200]]));
    assert!(reads_a_view(&b, "SELECT * FROM days"));
    wait_out(&b, "SELECT * FROM total", json!([[300]]));
}
