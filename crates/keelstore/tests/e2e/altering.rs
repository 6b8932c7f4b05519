//! Tables that change while clients write and read.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use serde_json::json;

use crate::support::replication::replicate;
use crate::support::server::{NDJSON, Server, eventually};
use crate::support::sources::{create_source, events, setup};

const KEYS: i64 = 50;
const COUNTERS: &str = "(k BIGINT PRIMARY KEY, n BIGINT MERGE SUM)";

/// Runs the statements while three clients repeatedly add one to every key of `t`. A fourth calls
/// `read` with the number of writes acknowledged so far. Returns the final number.
fn under_load(server: &Server, statements: &[String], read: impl Fn(i64) + Sync) -> i64 {
    let ndjson: String = (0..KEYS).map(|k| format!("{{\"k\":{k},\"n\":1}}\n")).collect();
    let csv = (0..KEYS).fold("n,k".to_owned(), |csv, k| format!("{csv}\n1,{k}"));
    let insert = format!("INSERT INTO t (k, n) SELECT value, 1 FROM range({KEYS})");
    let writers: [&(dyn Fn() + Sync); 3] = [
        &|| drop(server.write("t", NDJSON, &ndjson).ok()),
        &|| drop(server.write("t", "text/csv", &csv).ok()),
        &|| drop(server.sql(&insert)),
    ];
    let writes = &AtomicI64::new(0);
    std::thread::scope(|scope| {
        let changer = scope.spawn(|| {
            for statement in statements {
                let before = writes.load(SeqCst);
                eventually("writes go on", || (writes.load(SeqCst) > before + 3).then_some(()));
                server.sql(statement);
            }
        });
        std::thread::scope(|scope| {
            let changer = &changer;
            for write in writers {
                scope.spawn(move || {
                    while !changer.is_finished() {
                        write();
                        writes.fetch_add(1, SeqCst);
                    }
                });
            }
            while !changer.is_finished() {
                read(writes.load(SeqCst));
            }
        });
    });
    writes.load(SeqCst)
}

/// Checks that `source` has every key, that all keys have the same count, and that no write is
/// missing.
fn expect_whole(server: &Server, source: &str, writes: i64) {
    let sql = format!(
        "SELECT count(*), (max(n) - min(n))::BIGINT, min(n) >= {writes} \
         FROM (SELECT sum(n) AS n FROM {source} GROUP BY k)"
    );
    if writes > 0 {
        assert_eq!(server.sql(&sql), json!([[KEYS, 0, true]]));
    }
}

#[test]
fn columns_are_added_renamed_and_dropped_under_load_and_no_request_fails() {
    let mut server = Server::start();
    server.sql("CREATE TABLE t (old0 TEXT, k BIGINT PRIMARY KEY, n BIGINT MERGE SUM)");
    let round = |round: usize| {
        let next = round + 1;
        [
            format!("ALTER TABLE t ADD COLUMN new BIGINT DEFAULT {next}"),
            format!("ALTER TABLE t RENAME COLUMN new TO old{next}"),
            format!("{} TABLE t", ["FLUSH", "COMPACT"][round % 2]),
            format!("ALTER TABLE t DROP COLUMN old{round}"),
            format!("ALTER TABLE t SET (sort_by = '{}')", ["n", ""][round % 2]),
        ]
    };
    let statements: Vec<_> = (0..8).flat_map(round).collect();
    let writes = under_load(&server, &statements, |writes| {
        expect_whole(&server, "t", writes);
        server.sql("SELECT * FROM t WHERE k = 7");
    });
    server.crash_and_restart();
    assert_eq!(server.sql("SELECT DISTINCT n, old8 FROM t"), json!([[writes, 8]]));
    server.expect_sound("t");
}

#[test]
fn each_write_lands_whole_in_one_of_two_tables_that_are_swapped() {
    let mut server = Server::start();
    server.sql(&format!("CREATE TABLE t {COUNTERS}"));
    server.sql("CREATE TABLE u (n INT MERGE SUM, note TEXT, k INT PRIMARY KEY) WITH (shards = 1)");
    server.sql("CREATE VIEW together AS SELECT k, n FROM t UNION ALL SELECT k, n FROM u");
    let round = ["ALTER TABLE t SWAP WITH u", "ALTER TABLE u SWAP WITH t", "FLUSH TABLE t"];
    let statements: Vec<_> = round.repeat(10).into_iter().map(str::to_owned).collect();
    let writes = under_load(&server, &statements, |w| expect_whole(&server, "together", w));
    server.crash_and_restart();
    let sql = "SELECT DISTINCT t.n + u.n, t.n > 0 AND u.n > 0 FROM t JOIN u USING (k)";
    assert_eq!(server.sql(sql), json!([[writes, true]]));
}

#[test]
fn no_write_reaches_a_table_after_it_has_lost_its_name() {
    let server = Server::start();
    server.sql(&format!("CREATE TABLE t {COUNTERS}"));
    server.sql("CREATE TABLE counted (n BIGINT)");
    let round = |_| {
        [
            "CREATE TABLE next (LIKE t)",
            "ALTER TABLE t SWAP WITH next",
            "ALTER TABLE next RENAME TO old",
            "INSERT INTO counted SELECT sum(n) FROM old",
            "DROP TABLE old",
        ]
        .map(str::to_owned)
    };
    let statements: Vec<_> = (0..6).flat_map(round).collect();
    let writes = under_load(&server, &statements, |_| {
        let rows = server.sql("SELECT count(*) FROM t");
        assert!(rows == json!([[0]]) || rows == json!([[KEYS]]), "{rows}");
    });
    let sql = "SELECT sum(n) FROM (SELECT n FROM counted UNION ALL SELECT n FROM t)";
    assert_eq!(server.sql(sql), json!([[writes * KEYS]]));
}

#[test]
fn a_write_starts_over_when_its_table_is_swapped_out_and_dropped() {
    let server = Server::start();
    server.sql(&format!("CREATE TABLE t {COUNTERS}"));
    std::thread::scope(|scope| {
        scope.spawn(|| server.sql("INSERT INTO t SELECT value, 1 FROM range(200000)"));
        for _ in 0..5 {
            server.sql("CREATE TABLE next (LIKE t)");
            server.sql("ALTER TABLE t SWAP WITH next");
            server.sql("DROP TABLE next");
        }
    });
    // The table may be empty, because the INSERT may have finished before the last swap.
    assert_eq!(server.sql("SELECT count(*) IN (0, 200000) FROM t"), json!([[true]]));
}

#[test]
fn clients_that_alter_one_table_at_once_all_get_their_columns() {
    let server = Server::with_table_t();
    server.sql("INSERT INTO t (k, ts) VALUES (1, 1)");
    std::thread::scope(|scope| {
        for n in 1..=6 {
            let server = &server;
            scope.spawn(move || server.sql(&format!("ALTER TABLE t ADD c{n} INT DEFAULT {n}")));
        }
    });
    assert_eq!(server.sql("SELECT c1, c2, c3, c4, c5, c6 FROM t"), json!([[1, 2, 3, 4, 5, 6]]));
}

#[test]
fn a_retry_gets_its_first_answer_after_its_column_and_its_table_have_other_names() {
    let server = Server::start();
    server.sql(&format!("CREATE TABLE t {COUNTERS}"));
    let headers = [("Content-Type", NDJSON), ("Idempotency-Key", "once")];
    let write = |path| server.post(path, &headers, br#"{"k":1,"n":1}"#).ok();
    let first = write("/v1/tables/t/rows");
    server.sql("ALTER TABLE t RENAME COLUMN n TO m");
    server.sql("ALTER TABLE t RENAME TO u");
    assert_eq!(write("/v1/tables/u/rows"), first);
    assert_eq!(server.sql("SELECT m FROM u"), json!([[1]]));
}

#[test]
fn show_create_table_makes_the_same_table_and_so_does_like() {
    let server = Server::start();
    let show = || server.sql("SHOW CREATE TABLE t")[0][0].as_str().unwrap().to_owned();
    for (create, alter, parts) in [
        (
            "(at TIMESTAMPTZ, c TEXT NOT NULL, u BYTEA MERGE HLL, PRIMARY KEY (c, at) NULLS NOT \
             DISTINCT) WITH (partition_by = 'DAY( At )', retention = '90 days', sort_by = 'C,at')",
            "RENAME at TO \"it's (a, \"\"b\"\")\"",
            &["HLL", "NULLS NOT DISTINCT", "partition_by = 'day(", "sort_by = 'c, ", "'90 days'"][..],
        ),
        (
            "(\"like\" INT PRIMARY KEY, \"V\" DATE, v INT) WITH (version = 'V', late = 'drop', \
             partition_by = 'year(\"V\")', sort_by = 'v, \"V\"', tombstone_ttl = '36 hours')",
            "ADD \"order\" UUID[] DEFAULT '{}', ADD j JSON DEFAULT '{\"a\": 1}'",
            &["version = 'V'", "'year(\"V\")'", "sort_by = 'v, \"V\"'", "UUID[] DEFAULT"],
        ),
        (
            "(at TIMESTAMP DEFAULT now(), x INT) WITH (partition_by = 'hour(at)', shards = 1)",
            "DROP x, ADD b BYTEA DEFAULT '\\x00ff', SET (retention = '90 minutes')",
            &["DEFAULT now()", "'\\x00ff'", "'hour(at)'", "retention = '90 minutes'"],
        ),
    ] {
        server.sql(&format!("CREATE TABLE t {create}"));
        server.sql(&format!("ALTER TABLE t {alter}"));
        let shown = show();
        assert!(parts.iter().all(|part| shown.contains(part)), "{shown}");
        server.sql("ALTER TABLE t RENAME TO first");
        for again in [&shown, "CREATE TABLE t (LIKE first)"] {
            server.sql(again);
            assert_eq!(show(), shown);
            server.sql("DROP TABLE t");
        }
        server.sql("DROP TABLE first");
    }
}

#[test]
fn views_take_no_parameters_and_nest_only_so_far() {
    let server = Server::start();
    server.try_sql("CREATE VIEW v AS SELECT $1", json!([1])).fails(400, &["no parameters"]);
    let refusal = |query: &str| {
        server.sql("CREATE OR REPLACE VIEW v0 AS SELECT 1 AS n");
        let create = |n: usize| {
            let query = query.replace('#', &format!("v{}", n - 1));
            server.try_sql(&format!("CREATE OR REPLACE VIEW v{n} AS {query}"), json!([]))
        };
        (1..40).map(create).find(|answer| answer.status != 200).unwrap()
    };
    refusal("SELECT n FROM #").fails(400, &["views nest past the limit of 32"]);
    assert_eq!(server.sql("SELECT n FROM v31"), json!([[1]]));
    refusal("SELECT n FROM # UNION ALL SELECT n FROM #").fails(400, &["limit", "terms"]);
}

#[test]
fn a_column_changes_its_type_under_load_and_no_write_is_lost() {
    let mut server = Server::start();
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, n BIGINT MERGE SUM, note TEXT DEFAULT '7')");
    let statements = [
        "ALTER TABLE t ALTER k TYPE BIGINT",
        "ALTER TABLE t ALTER note DROP DEFAULT, ALTER note TYPE INT USING note::INT",
        "FLUSH TABLE t",
        "ALTER TABLE t ALTER n TYPE INT",
        "ALTER TABLE t ALTER k TYPE TEXT",
    ];
    let writes = under_load(&server, &statements.map(str::to_owned), |writes| {
        expect_whole(&server, "t", writes)
    });
    server.crash_and_restart();
    assert_eq!(
        server.sql("SELECT count(*), min(n), max(n), min(note), max(k) FROM t"),
        json!([[KEYS, writes, writes, 7, "9"]])
    );
}

#[test]
fn a_source_and_a_replica_go_on_through_a_change_of_type() {
    let ((broker, server), copy) = (setup("retyped", 2), Server::start());
    create_source(&server, &broker, "retyped", "");
    replicate(&server.url, &copy, "t", "");
    std::thread::scope(|scope| {
        let producer = scope.spawn(|| {
            (0..40).for_each(|round| broker.produce("retyped", round % 2, events(0..2000)))
        });
        for ty in ["INT", "BIGINT", "DECIMAL(9,0)"].into_iter().cycle() {
            server.sql(&format!("ALTER TABLE t ALTER n TYPE {ty}"));
            if producer.is_finished() && ty == "INT" {
                break;
            }
        }
    });
    for server in [&server, &copy] {
        server.wait_for("SELECT count(*), min(n), max(n) FROM t", json!([[2000, 40, 40]]));
    }
}
