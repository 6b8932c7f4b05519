//! Queries on dictionary-encoded text and bit-width reduced integers. Their results are compared
//! with those on a copy of the data for which no scan has a fast path.

use serde_json::json;

use crate::support::server::Server;

const COPY: &str =
    "(SELECT k, n * 1.0 AS n, a || '' AS a, b || '' AS b, c || '' AS c FROM t OFFSET 0) t";

#[test]
fn filters_and_groups_give_what_they_would_on_plain_text() {
    let mut server = Server::start();
    server.sql(
        "CREATE TABLE t (k BIGINT PRIMARY KEY, n BIGINT, a TEXT, b TEXT, c TEXT) WITH (shards = 2)",
    );
    // Each write has different dictionaries, and replaces rows of the earlier writes. The last is
    // too small to be dictionary-encoded.
    for (first, last, kinds) in [(1, 34_000, 5), (500, 3000, 256), (2000, 2600, 2), (7, 9, 999)] {
        server.sql(&format!(
            "INSERT INTO t SELECT value, nullif(value % 11, 3) - 5, 'a' || nullif(value % {kinds}, 1),
            CASE WHEN value % 7 > 1 THEN 'too long for a view ' || value % 7 WHEN value % 7 = 1 THEN '' END,
            'c' || value % 3000 FROM generate_series({first}, {last})"
        ));
    }
    server.sql("DELETE FROM t WHERE k % 10 = 0");
    let sums = "count(*), sum(n)::BIGINT, (sum(n) FILTER (WHERE b > 'a'))::BIGINT";
    let filters = [
        "a = 'a2'",
        "a = 'none'",
        "a >= 'a2' AND n > 0",
        "a <> 'a2' AND b LIKE '%4' AND c < 'c2' AND n < 3",
        "a IS NULL",
        "a IS DISTINCT FROM 'a3'",
        "a IN ('a0', 'a99') OR a IS NULL",
        "a > b",
    ];
    let mut queries =
        filters.map(|filter| format!("SELECT {sums}, min(b) FROM @ WHERE {filter}")).to_vec();
    for groups in ["a", "b, a", "k % 2, b, c", "a, upper(a), b"] {
        queries.push(format!(
            "SELECT {groups}, {sums}, max(a) FROM @ GROUP BY {groups} ORDER BY {groups}"
        ));
    }
    // The shared product is computed between the scan and the aggregate.
    queries.push(
        "SELECT b, a, sum(k * 1.5), sum(k * 1.5 * 1.5), min(a) FROM @ GROUP BY b, a ORDER BY b, a"
            .to_owned(),
    );
    queries.push("SELECT DISTINCT b FROM @ WHERE k < 30 ORDER BY b".to_owned());
    let expected: Vec<_> = queries.iter().map(|sql| server.sql(&sql.replace('@', COPY))).collect();
    let compare = |server: &Server| {
        for (sql, expected) in queries.iter().zip(&expected) {
            assert!(server.sql(&sql.replace('@', "t")) == *expected, "{sql}");
        }
    };
    let uses_codes = |server: &Server| {
        let plan = server.sql("EXPLAIN SELECT b, count(*) FROM t GROUP BY b").to_string();
        assert!(plan.contains("columns=[_group]"), "{plan}");
    };
    compare(&server);
    uses_codes(&server);
    server.sql("FLUSH TABLE t");
    server.crash();
    std::fs::remove_dir_all(server.folder.path().join("data/cache")).unwrap();
    server.restart().unwrap();
    compare(&server);
    uses_codes(&server);
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[30_600]]));
}

#[test]
fn totals_and_filters_give_what_they_would_on_plain_integers() {
    let mut server = Server::start();
    server.sql(
        "CREATE TABLE t (k BIGINT PRIMARY KEY, n BIGINT, i INT, never BIGINT) WITH (shards = 1)",
    );
    // Each write has a different bit width, and replaces rows of the earlier writes.
    let ends = [255_i64, 65_535, 4_294_967_295, 4_294_967_296, 3];
    for (nth, end) in (0..).zip(ends) {
        server.sql(&format!(
            "INSERT INTO t SELECT value, {end} - nullif(value % 7, 2), ({end} - value % 5) % 70000
            FROM generate_series({}, {})",
            nth * 20_000,
            nth * 20_000 + 32_762
        ));
    }
    server.sql("DELETE FROM t WHERE k % 10 = 0");
    let totals = "SELECT count(*), count(n), sum(n), count(never), sum(never) FROM @";
    let queries = [totals, "SELECT sum(i), min(n), max(n) FROM @ WHERE i > 250 AND n <> 255"];
    let rows = (0..=112_762_i64).filter(|k| k % 10 > 0).map(|k| {
        let end = ends[(k / 20_000).min(4) as usize];
        ((k % 7 != 2).then_some(end - k % 7), (end - k % 5) % 70_000)
    });
    let (all, some): (Vec<_>, Vec<_>) = (
        rows.clone().filter_map(|(n, _)| n).collect(),
        rows.clone()
            .filter_map(|(n, i)| Some((n?, i)))
            .filter(|&(n, i)| i > 250 && n != 255)
            .collect(),
    );
    let (sum_i, ns) = (some.iter().map(|(_, i)| i).sum::<i64>(), some.iter().map(|(n, _)| n));
    let expected = [
        json!([[rows.count(), all.len(), all.iter().sum::<i64>(), 0, null]]),
        json!([[sum_i, ns.clone().min(), ns.max()]]),
    ];
    // On one core the aggregate has no partial step for the scan to take over.
    let plan = server.sql(&format!("EXPLAIN {}", totals.replace('@', "t"))).to_string();
    assert!(!plan.contains("mode=Partial"), "{plan}");
    for is_restarted in [false, true] {
        assert_eq!(
            queries.map(|sql| server.sql(&sql.replace('@', "t"))),
            expected,
            "{is_restarted}"
        );
        server.sql("FLUSH TABLE t");
        server.crash_and_restart();
    }
}
