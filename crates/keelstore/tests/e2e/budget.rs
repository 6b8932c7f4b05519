//! Heavy statements stay within the memory budget, finish, and leave room for small ones.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::nodes::{Cluster, settle};
use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

const BUDGET_MIB: u64 = 64;
const ROWS: u64 = 1_000_000;

fn server() -> Server {
    Server::with(&["serve", "--data", "data", "--memory", &format!("{BUDGET_MIB}MiB")])
}

fn status(server: &Server, field: &str) -> u64 {
    let all =
        std::fs::read_to_string(format!("/proc/{}/status", server.pid().as_raw_pid())).unwrap();
    all.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn within_budget(server: &Server, sql: &str) -> Value {
    watching(server, || server.sql(sql), sql)
}

/// Runs a statement, and checks a server's threads and the memory that no file backs while it runs.
fn watching(server: &Server, run: impl FnOnce() -> Value + Send, sql: &str) -> Value {
    std::thread::scope(|scope| {
        let (statement, mut mib, mut threads) = (scope.spawn(run), 0, 0);
        while !statement.is_finished() {
            mib = mib.max(status(server, "RssAnon:") >> 10);
            threads = threads.max(status(server, "Threads:"));
            std::thread::sleep(Duration::from_millis(5));
        }
        eprintln!("{mib} MiB, {threads} threads: {sql}");
        let cores = std::thread::available_parallelism().unwrap().get() as u64;
        assert!(
            mib <= BUDGET_MIB * 5 / 4 + 128 && threads <= 64 + 16 * cores,
            "{mib} MiB, {threads} threads: {sql}"
        );
        statement.join().unwrap()
    })
}

fn fill(server: &Server) {
    server.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, g INT, s TEXT)");
    within_budget(
        server,
        &format!(
            "INSERT INTO t SELECT value, value % 1000, md5(value::TEXT) || 'abcdef' FROM range({ROWS})"
        ),
    );
}

#[test]
fn writes_sorts_groupings_joins_and_windows_finish() {
    let mut server = server();
    fill(&server);
    within_budget(&server, "UPDATE t SET g = g + 1");
    server.crash_and_restart();
    let sum = ROWS * (ROWS - 1) / 2;
    for (sql, expected) in [
        (
            "SELECT s = (SELECT max(s) FROM t) FROM (SELECT s FROM t ORDER BY s OFFSET 999999) x",
            json!([[true]]),
        ),
        (
            "SELECT count(*), max(n) FROM (SELECT s, count(*) AS n FROM t GROUP BY s) x",
            json!([[ROWS, 1]]),
        ),
        ("SELECT count(DISTINCT s), count(DISTINCT g), sum(k) FROM t", json!([[ROWS, 1000, sum]])),
        (
            "SELECT g > 0, count(DISTINCT s), count(DISTINCT k) FILTER (WHERE k < 5) FROM t GROUP BY 1",
            json!([[true, ROWS, 5]]),
        ),
        ("SELECT count(*), sum(b.k) FROM t a JOIN t b USING (s)", json!([[ROWS, sum]])),
        (
            "SELECT count(*) FROM t a WHERE NOT EXISTS (SELECT FROM t b WHERE b.s = a.s AND b.k >= 10)",
            json!([[10]]),
        ),
        (
            "SELECT count(s), max(n) FROM (SELECT s, count(*) OVER (PARTITION BY g) AS n FROM t) x",
            json!([[ROWS, 1000]]),
        ),
        (
            "SELECT count(s), min(n) FROM (SELECT s, sum(k) OVER () AS n FROM t) x",
            json!([[ROWS, sum]]),
        ),
    ] {
        assert_eq!(within_budget(&server, sql), expected, "{sql}");
    }
}

#[test]
fn large_values_go_in_small_batches() {
    let server = server();
    server.sql("CREATE TABLE w (k INT PRIMARY KEY, v TEXT)");
    within_budget(
        &server,
        "INSERT INTO w SELECT value, repeat(md5(value::TEXT), 3125) FROM range(3000)",
    );
    for sql in [
        "SELECT count(DISTINCT v) FROM w",
        "SELECT count(DISTINCT repeat(value::TEXT || ',', 20000)) FROM range(3000)",
        "SELECT max(n) FROM (SELECT row_number() OVER (ORDER BY v) AS n FROM w) x",
        "SELECT count(*) FROM w a JOIN w b USING (v)",
        "SELECT count(s) + 1 FROM (SELECT lag(v || '.') OVER (ORDER BY k) AS s FROM w) x",
        "SELECT max(n) FROM (SELECT count(v || '.') OVER (ORDER BY k) AS n FROM w) x",
        "SELECT count(json_get_str(j, 'a')) FROM w, (SELECT '{\"a\": \"' || v || '\"}' AS j FROM w WHERE k = 1) x",
    ] {
        assert_eq!(within_budget(&server, sql), json!([[3000]]), "{sql}");
    }
}

#[test]
fn small_queries_get_memory_beside_large_joins() {
    let (server, is_done) = (server(), AtomicBool::new(false));
    fill(&server);
    std::thread::scope(|scope| {
        let small = scope.spawn(|| {
            let sql = "SELECT g, count(*) FROM t WHERE k < 2 GROUP BY g ORDER BY g";
            let answers =
                std::iter::repeat_with(|| assert_eq!(server.sql(sql), json!([[0, 1], [1, 1]])));
            answers.take_while(|()| !is_done.load(Ordering::Relaxed)).count()
        });
        let large = || server.try_sql("SELECT count(*) FROM t a JOIN t b USING (s)", json!([]));
        let answers = [scope.spawn(large), scope.spawn(large)].map(|it| it.join());
        is_done.store(true, Ordering::Relaxed);
        answers.into_iter().for_each(|it| assert_eq!(it.unwrap().ok()["rows"], json!([[ROWS]])));
        assert!(small.join().unwrap() > 0);
    });
}

#[test]
fn a_cancelled_join_stops_computing() {
    let server = Server::start();
    server.sql("CREATE TABLE t AS SELECT value AS k FROM range(2000000)");
    let ticks = || -> u64 {
        let stat =
            std::fs::read_to_string(format!("/proc/{}/stat", server.pid().as_raw_pid())).unwrap();
        stat.split(' ').skip(13).take(2).map(|it| it.parse::<u64>().unwrap()).sum()
    };
    // Each would compute for hours.
    for sql in [
        "SELECT max(a.k + b.k) FROM t a, t b",
        "SELECT count(*) FROM t a JOIN t b ON a.k + b.k < 0",
        "SELECT count(*) FROM t a JOIN t b ON a.k % 2 = b.k % 2 AND a.k + b.k < 0",
    ] {
        std::thread::scope(|scope| {
            let (before, running) = (ticks(), scope.spawn(|| server.try_sql(sql, json!([]))));
            eventually("it computes", || (ticks() > before + 100).then_some(()));
            let listed = server.sql("SELECT id FROM system.queries WHERE sql NOT LIKE '%system%'");
            server.sql(&format!("CANCEL QUERY '{}'", listed[0][0].as_str().unwrap()));
            assert!(running.join().unwrap().text().contains("cancelled"));
        });
        eventually("the server is idle", || {
            let before = ticks();
            std::thread::sleep(Duration::from_millis(500));
            (ticks() <= before + 1).then_some(())
        });
    }
}

#[test]
fn distinct_counts_that_spill_give_the_same_answers() {
    let servers = ["16MiB", "4GiB"]
        .map(|memory| Server::with(&["serve", "--data", "data", "--memory", memory]));
    for server in &servers {
        server.sql("CREATE TABLE t (id BIGINT PRIMARY KEY, k INT, g INT, s TEXT)");
        server.sql(
            "INSERT INTO t SELECT value, nullif(value % 30000, 7), nullif(value % 3, 1), md5(value::TEXT) || repeat('x', 80) FROM range(60000)",
        );
    }
    let tagged = servers[0].sql("EXPLAIN SELECT count(DISTINCT s), count(*) FROM t").to_string();
    assert!(tagged.contains("Unnest"), "{tagged}");
    for sql in [
        "SELECT count(*) FROM (SELECT g, s FROM t GROUP BY g, s) x",
        "SELECT g, count(DISTINCT s) FROM t GROUP BY g ORDER BY 1",
        "SELECT g, count(DISTINCT k), count(DISTINCT k) FILTER (WHERE k < 9), count(k), avg(k), min(s), sum(id) FILTER (WHERE k < 9), bool_or(k = 8) FROM t GROUP BY g ORDER BY 1",
        "SELECT count(DISTINCT k), count(*), max(s), array_agg(id ORDER BY id) FILTER (WHERE id < 3) FROM t",
        "SELECT count(DISTINCT k), count(*), max(s), regr_count(k, g) FROM t WHERE k + g < 0",
        "SELECT sum(c), sum(n) FROM (SELECT count(DISTINCT id) AS c, count(*) AS n FROM (SELECT k, id FROM t ORDER BY g LIMIT 5000) x GROUP BY k) y",
        "SELECT id, (SELECT count(DISTINCT u.g) + count(*) FROM t u WHERE u.k = t.id) FROM t WHERE id IN (6, 7, 40000) ORDER BY 1",
        "WITH RECURSIVE r (n) AS (SELECT 1::BIGINT UNION ALL SELECT n + 1 FROM (SELECT n, count(DISTINCT s) AS d, count(*) AS e FROM r JOIN t ON t.id = r.n GROUP BY n) x WHERE n < 3 AND d + e > 0) SELECT * FROM r",
    ] {
        assert_eq!(servers[0].sql(sql), servers[1].sql(sql), "{sql}");
    }
}

#[test]
fn large_values_on_other_nodes_go_in_small_batches() {
    let (database, store) = (PostgreSQL::start(), Store::start());
    let mut cluster = Cluster::new(&database, &store);
    cluster.variables.push(format!("KEELSTORE_MEMORY={BUDGET_MIB}MiB"));
    let [a, b] = cluster.nodes(["a", "b"]);
    a.sql("CREATE TABLE w (k INT PRIMARY KEY, v TEXT) WITH (replicas = 1)");
    settle(&a);
    a.sql("INSERT INTO w SELECT value, repeat(md5(value::TEXT), 3125) FROM range(3000)");
    let sql = "SELECT count(*) FROM w a JOIN w b USING (v)";
    assert_eq!(watching(&b, || a.sql(sql), sql), json!([[3000]]));
}

#[test]
fn results_far_larger_than_their_input_stay_within_the_budget() {
    let server = server();
    let over = |window: &str, rows: u32| {
        format!(
            "SELECT max(length(m)) FROM (SELECT string_agg(repeat('x', 1000), '') OVER ({window}) AS m FROM range({rows})) x"
        )
    };
    for (sql, expected) in [
        (over("ORDER BY value", 700), 700_000),
        (over("", 700), 700_000),
        (over("PARTITION BY value / 3", 5000), 3000),
        (over("PARTITION BY value / 200", 1001), 200_000),
        (over("ORDER BY value ROWS 2 PRECEDING", 5000), 3000),
        ("SELECT count(v) FROM (SELECT repeat(md5(value::TEXT), 3125) AS v FROM range(1500) ORDER BY v LIMIT 2 OFFSET 900) x".to_owned(), 2),
    ] {
        assert_eq!(within_budget(&server, &sql), json!([[expected]]), "{sql}");
    }
    for (sql, cause) in [
        (&*over("ORDER BY value / 700", 1400), "--memory"),
        (
            &*over("ORDER BY value ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING", 1400),
            "--memory",
        ),
        ("SELECT cardinality(string_to_array(repeat('x', 10000000), NULL))", "32 MiB"),
        ("SELECT cardinality(regexp_split_to_array(repeat('x', 10000000), ''))", "32 MiB"),
        (
            "SELECT count(*) FROM json_array_elements(('[' || repeat('1,', 5000000) || '1]')::JSON)",
            "32 MiB",
        ),
        ("SELECT levenshtein(repeat('a', 100000), repeat('b', 100000))", "25 million"),
    ] {
        let answer = watching(&server, || server.try_sql(sql, json!([])).json(), sql);
        assert!(
            answer["error"]["message"].as_str().is_some_and(|it| it.contains(cause)),
            "{sql}: {answer}"
        );
    }
}

/// Each of these would take hours, so the test ends only if the function notices the timeout.
#[test]
fn a_timeout_stops_a_slow_function() {
    let server = server();
    server.sql("CREATE TABLE w (k INT PRIMARY KEY, v TEXT)");
    server.sql("INSERT INTO w SELECT value, repeat(md5(value::TEXT), CASE WHEN value = 0 THEN 30000 ELSE 100 END) FROM range(2000)");
    let pg = Pg::connect(&server).unwrap();
    pg.run("SET statement_timeout = 500").unwrap();
    for call in [
        "regexp_replace(v, '([a-f0-9]{1,30})*z|(.)', '', 'g')",
        "levenshtein(left(v, 3000), right(v, 3000))",
    ] {
        let error = pg.run(&format!("SELECT k % 2, max({call}) FROM w GROUP BY 1")).unwrap_err();
        assert!(error.contains("statement_timeout"), "{error}");
    }
    assert_eq!(server.sql("SELECT count(*) FROM w WHERE k % 2 = 0"), json!([[1000]]));
}
