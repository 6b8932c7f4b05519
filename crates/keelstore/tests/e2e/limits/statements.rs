//! Statements that are long, deep, or short and yet enormous.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::{MIB, list, nest, under_caps};
use crate::support::server::{NDJSON, Server};

#[track_caller]
fn refuses(server: &Server, sql: &str, status: u16, limit: &str) {
    server.try_sql(sql, json!([])).fails(status, &[limit]);
}

#[test]
fn a_statement_has_16_mib() {
    under_caps(|server| {
        let of_bytes = |bytes: usize| format!("SELECT length('{}') AS n", "x".repeat(bytes - 22));
        assert_eq!(server.sql(&of_bytes(16 * MIB)), json!([[16 * MIB - 22]]));
        refuses(server, &of_bytes(16 * MIB + 1), 413, "16 MiB");
        refuses(server, &of_bytes(200 * MIB), 413, "16 MiB");
        server.try_sql("SELECT $1, $1", json!(["x".repeat(9 * MIB)])).fails(413, &["16 MiB"]);

        // Each of these bytes is a token.
        server.sql(&format!("SELECT 1{}", " ".repeat(16 * MIB - 8)));
        let ones = format!("SELECT 1 FROM t WHERE n IN ({}1)", "1,".repeat(8 * MIB - 20));
        refuses(server, &ones, 503, "--memory");
        let any = "SELECT 1 FROM t WHERE n = ANY($1)";
        server.try_sql(any, json!([vec![1; 7 * MIB]])).fails(503, &["--memory"]);
        server.try_sql(any, json!([vec![1; 10_000]])).ok();
    });
}

#[test]
fn an_array_in_text_has_any_length() {
    let server = Server::with_table_t();
    server.sql("INSERT INTO t (k, ts, a) VALUES (1, 1, '7')");
    let count = |array: &str, elements| {
        let text = format!("{{{}}}", list(elements, "#", ","));
        server.try_sql(&format!("SELECT count(*) FROM t WHERE a = ANY({array})"), json!([text]))
    };
    assert_eq!(count("$1", 100).ok()["rows"], json!([[1]]));
    assert_eq!(count("$1", 60_000).ok()["rows"], json!([[1]]));
    assert_eq!(count("$1::TEXT[]", 60_000).ok()["rows"], json!([[1]]));
}

#[test]
fn a_statement_nests_128_levels() {
    under_caps(|server| {
        for outer in ["(@)", "abs(@)", "greatest(@, 0)", "(@ * 1)"] {
            assert_eq!(server.sql(&format!("SELECT {}", nest(128, outer, "1"))), json!([[1]]));
            for levels in [129, 20_000] {
                refuses(server, &format!("SELECT {}", nest(levels, outer, "1")), 400, "128 levels");
            }
        }
        let derived = |levels| nest(levels, "SELECT n FROM (@) s", "SELECT 1 AS n");
        assert_eq!(server.sql(&derived(128)), json!([[1]]));
        refuses(server, &derived(20_000), 400, "128 levels");
        for outer in ["NOT @", "- @", "CASE WHEN true THEN @ END", "@::INT", "@[1]"] {
            refuses(server, &format!("SELECT {}", nest(50_000, outer, "1")), 400, "limit");
        }
        for unclosed in ["CAST(@", "ARRAY(@", "position(@", "convert(@"] {
            refuses(server, &format!("SELECT {}", nest(100, unclosed, "+")), 400, "syntax error");
        }
    });
}

#[test]
fn chains_and_lists_have_their_limits() {
    under_caps(|server| {
        server.sql(&format!("SELECT k FROM t WHERE {}", list(200, "n = #", " OR ")));
        server
            .sql(&format!("SELECT {} FROM t", nest(40, "CASE WHEN n = 1 THEN k ELSE @ END", "n")));
        refuses(server, &format!("SELECT {}", list(100_000, "1", "+")), 400, "operators");
        refuses(server, &list(5000, "SELECT 1, 2", " UNION "), 400, "joins and unions");
        server.sql(&format!("SELECT {}", list(1664, "#", ",")));
        for start in ["SELECT", "SELECT 1 FROM t GROUP BY", "SELECT 1 FROM t ORDER BY"] {
            refuses(server, &format!("{start} {}", list(1665, "1 + #", ",")), 400, "1664 terms");
        }
        let tables = list(5000, "t t#", ",");
        refuses(server, &format!("SELECT 1 FROM {tables}"), 400, "joins and unions");
    });
}

#[test]
fn what_doubles_with_each_level_is_refused_before_it_is_planned() {
    under_caps(|server| {
        let expressions = [
            "(@ BETWEEN (n > 0) AND true)",
            "coalesce(@, 1 / n > 0)",
            "nullif(@, n > 0)",
            "(@ IN (n > 0, k > 0))",
            "CASE WHEN @ THEN n > 0 ELSE k > 0 END",
            "(@::INT::BIGINT > 0)",
        ];
        let queries = [
            "SELECT n + n AS n FROM (@) s",
            "SELECT n + n AS n FROM (@) s GROUP BY 1",
            "SELECT 1 AS n UNION ALL SELECT n + n AS m FROM (@) s",
            "SELECT a.n FROM ((@) a CROSS JOIN t b)",
            "WITH c AS (@) SELECT n FROM c UNION ALL SELECT n FROM c",
        ];
        let statements = |levels: usize| {
            let doubled =
                (0..levels).map(|n| format!("c{} AS (SELECT a.n FROM c{n} a, c{n} b)", n + 1));
            let doubled = doubled.collect::<Vec<_>>().join(",");
            let mut all =
                vec![format!("WITH c0 AS (SELECT n FROM t), {doubled} SELECT 1 FROM c{levels}")];
            all.extend(
                expressions.map(|e| format!("SELECT {} FROM t", nest(levels, e, "(k > 0)"))),
            );
            let filtered =
                |q| format!("SELECT 1 FROM ({}) s WHERE n > 0", nest(levels, q, "SELECT n FROM t"));
            all.into_iter().chain(queries.map(filtered))
        };
        statements(3).for_each(|sql| drop(server.sql(&sql)));
        statements(40).for_each(|sql| refuses(server, &sql, 400, "once it is written out"));
        let cube = format!("SELECT 1 FROM t GROUP BY CUBE({})", list(40, "n + #", ","));
        refuses(server, &cube, 400, "4096 grouping sets");
        // These expressions refer to their subquery twice, but must compute it only once.
        for outer in ["(SELECT bool_or(@) FROM t)", "(n > 0) < ALL (SELECT @ FROM t)"] {
            server.sql(&format!("EXPLAIN SELECT {} FROM t", nest(30, outer, "(k > 0)")));
        }
    });
}

#[test]
fn values_do_not_grow_without_bound() {
    under_caps(|server| {
        server.sql("INSERT INTO t (k, ts, a) VALUES (1, 1, repeat('a', 1000000))");
        let doubled = |made| nest(40, &format!("SELECT {made} AS a FROM (@) s"), "SELECT a FROM t");
        for sql in [
            "SELECT replace(a, 'a', a) FROM t",
            "SELECT regexp_replace(a, 'a', a, 'g') FROM t",
            "SELECT array_to_string(range(100000), a) FROM t",
            "SELECT repeat(a, 1000000) FROM t",
            &doubled("a || a"),
            &doubled("concat(a, a)"),
        ] {
            refuses(server, sql, 400, "64 MiB");
        }
        refuses(server, &doubled("ARRAY[a, a]"), 400, "6 dimensions");
        // In the worst case each row could produce 100 MB, but it actually produces 1 MB.
        let sql = "SELECT sum(length(replace(a, 'b', repeat('c', 100)))) FROM t, range(8)";
        assert_eq!(server.sql(sql), json!([[8_000_000]]));

        // Each result is 100 GB as text, but the rows of one batch share the same string in memory.
        for sql in
            ["SELECT a FROM t, range(100000)", "SELECT repeat('a', 1000000) FROM range(100000)"]
        {
            let first = "head -c 50000000 | wc -c";
            let script = format!(
                "{} sql --format csv -c \"{sql}\" | {first}",
                crate::support::server::BINARY
            );
            let output = server.command("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "50000000");
        }
    });
}

#[test]
fn ingest_goes_on_beside_queries_that_need_too_much_memory() {
    under_caps(|server| {
        let is_done = AtomicBool::new(false);
        let write = || server.write("t", NDJSON, r#"{"k":1,"ts":1,"n":1}"#).ok();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                std::iter::repeat_with(write)
                    .take_while(|_| !is_done.load(Ordering::Relaxed))
                    .count()
            });
            let endless = "(SELECT repeat('x', 1000) || value AS a FROM range(1000000000))";
            let answers = [
                format!("SELECT cardinality(array_agg(a)) FROM {endless}"),
                format!(
                    "SELECT max(n) FROM (SELECT lead(a, 999999999) OVER () AS n FROM {endless})"
                ),
            ]
            .map(|sql| server.try_sql(&sql, json!([])));
            is_done.store(true, Ordering::Relaxed);
            answers.into_iter().for_each(|answer| answer.fails(503, &["--memory"]));
            let writes = writer.join().unwrap() + 1;
            assert!(writes > 3);
            assert_eq!(server.sql("SELECT n FROM t"), json!([[writes]]));
        });
    });
}

#[test]
fn a_view_counts_wherever_it_is_named() {
    let server = Server::start();
    server.sql("CREATE TABLE one (k INT)");
    let listed = (0..5000).map(|k| k.to_string()).collect::<Vec<_>>().join(", ");
    server.sql(&format!("CREATE VIEW v AS SELECT k FROM one WHERE k IN ({listed})"));
    let named = |times| vec!["SELECT k FROM v"; times].join(" UNION ALL ");
    assert_eq!(server.sql(&named(2)), json!([]));
    server.try_sql(&named(100), json!([])).fails(400, &["262144 terms"]);
}
