//! A replica table follows its source: every kind of table, and everything that can happen to one.

use serde_json::{Value, json};

use crate::support::broker::reserve_address;
use crate::support::fault_proxy::FaultProxy;
use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL};
use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::replication::{
    contents, create_every_kind, expect_to_merge_alike, replicate, send_events,
};
use crate::support::s3::Store;
use crate::support::server::{NDJSON, Server, TABLE_T};

#[track_caller]
fn status(copy: &Server, table: &str, columns: &str, expected: Value) {
    let sql = format!("SELECT {columns} FROM system.replications WHERE name = '{table}'");
    copy.wait_for(&sql, json!([expected]));
}

#[track_caller]
fn expect_a_replica(source: &Server, copy: &Server, table: &str) {
    let head = source.sql(&format!("SELECT position FROM system.tables WHERE name = '{table}'"));
    status(
        copy,
        table,
        &format!("state, source_position >= {}", head[0][0]),
        json!(["running", true]),
    );
    assert_eq!(contents(copy, table), contents(source, table), "{table}");
}

fn copy_every_kind(source: &Server, copy: &Server) {
    let tables = create_every_kind(source);
    for (table, shards) in tables.iter().zip([1, 3, 8].into_iter().cycle()) {
        send_events(source, table, 1);
        source.sql(&format!("FLUSH TABLE {table}"));
        send_events(source, table, 2);
        replicate(&source.url, copy, table, &format!(", shards = {shards}"));
    }
    for seed in 3..5 {
        for table in &tables {
            expect_a_replica(source, copy, table);
            send_events(source, table, seed);
        }
    }
    for table in tables {
        expect_a_replica(source, copy, table);
        status(copy, table, "fresh_copies", json!([0]));
        copy.sql(&format!("ALTER REPLICATION {table} PROMOTE"));
        expect_to_merge_alike(source, copy, table);
    }
}

#[test]
fn every_kind_of_table_is_copied_into_a_cluster_and_out_of_one() {
    let database = PostgreSQL::start();
    let cluster = || Cluster::new(&database, Store::shared()).nodes(["a", "b"]);
    copy_every_kind(&Server::start(), &cluster()[0]);
    copy_every_kind(&cluster()[1], &Server::start());
}

/// Starts two servers. The first has a table `t` with the keys 1 and 2, and the second replicates
/// it.
fn pair() -> (Server, Server) {
    let (source, copy) = (Server::with_table_t(), Server::start());
    source.sql("INSERT INTO t (k, ts, a, n) VALUES (1, 5, 'one', 1), (2, 5, 'two', 2)");
    replicate(&source.url, &copy, "t", "");
    expect_a_replica(&source, &copy, "t");
    (source, copy)
}

#[test]
fn changes_of_schema_and_truncation_follow_one_by_one_and_all_at_once() {
    for is_paused in [false, true] {
        let (source, copy) = pair();
        if is_paused {
            copy.sql("ALTER REPLICATION t PAUSE");
        }
        for statement in [
            "ALTER TABLE t ADD COLUMN c TEXT DEFAULT 'old'",
            "INSERT INTO t (k, ts, c) VALUES (3, 1, 'new')",
            "ALTER TABLE t DROP COLUMN a, RENAME COLUMN n TO total",
            "ALTER TABLE t ADD COLUMN a INT, SET (tombstone_ttl = '1 day')",
            "UPDATE t SET a = 7 WHERE k = 1",
            "PURGE FROM t WHERE k = 2",
        ] {
            source.sql(statement);
            if !is_paused {
                expect_a_replica(&source, &copy, "t");
            }
        }
        copy.sql("ALTER REPLICATION t RESUME");
        expect_a_replica(&source, &copy, "t");
        source.sql("TRUNCATE t");
        source.sql("INSERT INTO t (k, ts) VALUES (4, 1)");
        expect_a_replica(&source, &copy, "t");
        status(&copy, "t", "fresh_copies", json!([0]));
        copy.sql("ALTER REPLICATION t PROMOTE");
        assert_eq!(copy.sql("SHOW CREATE TABLE t"), source.sql("SHOW CREATE TABLE t"));
    }
}

#[test]
fn retention_follows_even_if_it_has_been_lifted_since() {
    for key in ["", "PRIMARY KEY"] {
        let (source, copy) = (Server::start(), Server::start());
        source
            .sql(&format!("CREATE TABLE t (k INT {key}, at DATE) WITH (partition_by = 'day(at)')"));
        source.sql("INSERT INTO t VALUES (1, '1900-01-01'), (2, '2000-01-01'), (3, '9000-01-01')");
        replicate(&source.url, &copy, "t", "");
        expect_a_replica(&source, &copy, "t");
        source.sql("ALTER TABLE t SET (retention = '36500 days')");
        expect_a_replica(&source, &copy, "t");

        copy.sql("ALTER REPLICATION t PAUSE");
        source.sql("ALTER TABLE t SET (retention = '30 days')");
        source.sql("ALTER TABLE t SET (retention = '')");
        source.sql("INSERT INTO t VALUES (4, '1900-01-01')");
        copy.sql("ALTER REPLICATION t RESUME");
        expect_a_replica(&source, &copy, "t");
        assert_eq!(copy.sql("SELECT k FROM t ORDER BY k"), json!([[3], [4]]));
        status(&copy, "t", "fresh_copies", json!([0]));
    }
}

#[test]
fn a_copy_behind_the_horizon_copies_afresh_and_says_so() {
    let (source, copy) = pair();
    copy.sql("ALTER REPLICATION t PAUSE");
    source.sql("DELETE FROM t WHERE k = 1");
    source.sql("ALTER TABLE t SET (tombstone_ttl = '0s')");
    source.sql("VACUUM t");
    assert_eq!(copy.sql("SELECT count(*) FROM t"), json!([[2]]));
    copy.sql("ALTER REPLICATION t RESUME");
    expect_a_replica(&source, &copy, "t");
    let cause = "position 1 is behind the source's horizon, 2";
    status(&copy, "t", "fresh_copies, fresh_copy_cause", json!([1, cause]));
}

#[test]
fn a_source_table_that_is_gone_fails_the_replication_and_leaves_the_copy() {
    for statements in [
        &["DROP TABLE t"][..],
        &["DROP TABLE t", TABLE_T, "INSERT INTO t (k, ts) VALUES (9, 1)"],
        &["CREATE TABLE u (LIKE t)", "ALTER TABLE t SWAP WITH u"],
    ] {
        let (source, mut copy) = pair();
        let before = contents(&copy, "t");
        copy.sql("ALTER REPLICATION t PAUSE");
        statements.iter().for_each(|statement| drop(source.sql(statement)));
        copy.sql("ALTER REPLICATION t RESUME");
        status(&copy, "t", "state, error LIKE '%\"t\"%dropped%'", json!(["failed", true]));
        copy.crash_and_restart();
        assert_eq!(contents(&copy, "t"), before);
        assert_eq!(copy.sql("ALTER REPLICATION t PROMOTE"), json!([[1]]));
        copy.sql("DELETE FROM t");
    }
}

#[test]
fn a_source_that_has_moved_or_has_another_name_is_found_again() {
    let (mut source, copy) = pair();
    source.sql("ALTER TABLE t RENAME TO u");
    status(&copy, "t", "state", json!(["failed"]));
    source.sql("DELETE FROM u WHERE k = 1");
    source.crash_and_restart();
    copy.sql(&format!("ALTER REPLICATION t SET (url = '{}', table = 'u')", source.url));
    copy.sql("ALTER REPLICATION t RESUME");
    copy.wait_for("SELECT k FROM t", json!([[2]]));
}

#[test]
fn an_outage_shows_with_its_lag_and_is_waited_out() {
    let (source, copy) = (Server::with_table_t(), Server::start());
    let proxy = FaultProxy::to(&source.url);
    replicate(
        &format!("http://{}", proxy.address),
        &copy,
        "t",
        ", user = 'u', password = 'hunter2'",
    );
    status(&copy, "t", "state, error, lag_seconds < 60", json!(["running", null, true]));
    proxy.break_after(0);
    source.sql("INSERT INTO t (k, ts) VALUES (1, 1)");
    let shown = format!("state, error LIKE '%{}%', lag_seconds > 1", proxy.address);
    status(&copy, "t", &shown, json!(["running", true, true]));
    let said = copy.sql("SELECT * FROM system.replications").to_string() + &copy.read("log");
    assert!(!said.contains("hunter2"), "{said}");
    proxy.restore();
    expect_a_replica(&source, &copy, "t");
    status(&copy, "t", "error", json!([null]));
}

#[test]
fn a_copy_takes_no_change_of_its_own() {
    let (source, copy) = pair();
    for statement in [
        "INSERT INTO t (k, ts) VALUES (3, 1)",
        "UPDATE t SET a = 'x'",
        "DELETE FROM t",
        "PURGE FROM t",
        "TRUNCATE t",
        "ALTER TABLE t ADD COLUMN c INT",
        "ALTER TABLE t SET (read_only = false)",
    ] {
        copy.try_sql(statement, json!([])).fails(400, &["read-only", "promoted"]);
    }
    copy.write("t", NDJSON, r#"{"k": 3, "ts": 1}"#).fails(400, &["read-only"]);
    copy.try_sql("DROP TABLE t", json!([])).fails(400, &["replication \"t\"", "CASCADE"]);
    copy.sql("VACUUM t");
    expect_a_replica(&source, &copy, "t");

    copy.sql("DROP REPLICATION t");
    copy.try_sql("DELETE FROM t", json!([])).fails(400, &["read_only = false"]);
    assert_eq!(contents(&copy, "t"), contents(&source, "t"));
}

#[test]
fn a_copy_can_be_copied() {
    let ((source, middle), last) = (pair(), Server::start());
    replicate(&middle.url, &last, "t", "");
    source.sql("DELETE FROM t WHERE k = 1");
    last.wait_for("SELECT k FROM t", json!([[2]]));
    source.sql("TRUNCATE t");
    last.wait_for("SELECT k FROM t", json!([]));
}

#[test]
fn a_copy_that_is_not_there_yet_replaces_no_table_and_no_backup() {
    let (source, middle, last) =
        (Server::with_table_t(), FileSourceFixture::local(&[]).server, Server::with_table_t());
    source.sql("INSERT INTO t (k, ts) VALUES (1, 1)");
    last.sql("INSERT INTO t (k, ts) VALUES (2, 1)");
    replicate(&source.url, &middle, "t", ", paused = true");
    replicate(&middle.url, &last, "t", ", resync = true");
    status(&last, "t", "state, error LIKE '%first delta%'", json!(["copying", true]));
    assert_eq!(last.sql("SELECT k FROM t"), json!([[2]]));
    middle.try_sql("BACKUP TABLE t TO 'backup'", json!([])).fails(503, &["first delta"]);
    middle.sql("ALTER REPLICATION t RESUME");
    last.wait_for("SELECT k FROM t", json!([[1]]));
}

#[test]
fn a_second_promotion_leaves_the_table_as_it_is() {
    let (_source, copy) = pair();
    assert_eq!(copy.sql("ALTER REPLICATION t PROMOTE"), json!([[1]]));
    copy.sql("ALTER TABLE t SET (read_only = true)");
    assert_eq!(copy.sql("ALTER REPLICATION t PROMOTE"), json!([[1]]));
    copy.try_sql("DELETE FROM t", json!([])).fails(400, &["read-only"]);
}

#[test]
fn a_source_of_files_goes_on_after_those_that_a_copy_of_a_copy_has() {
    let [source, last] = [(); 2].map(|()| FileSourceFixture::local(&[]));
    let database = PostgreSQL::start();
    let [middle] = Cluster::new(&database, Store::shared()).nodes(["a"]);
    source.server.sql(SUMS);
    replicate(&source.server.url, &middle, "t", "");
    replicate(&middle.url, &last.server, "t", "");
    let put = |fixture: &FileSourceFixture, nth: usize| {
        fixture.put(&format!("in/{nth}.csv"), "k,n\n1,1\n")
    };
    for nth in 1..=3 {
        put(&source, nth);
        match nth {
            1 => source.source("in", ""),
            2 => ["PAUSE", "RESUME"]
                .into_iter()
                .for_each(|it| drop(source.server.sql(&format!("ALTER SOURCE s {it}")))),
            _ => {}
        }
        last.server.wait_for(TOTAL, json!([[nth]]));
    }
    (1..=4).for_each(|nth| put(&last, nth));
    last.server.sql("ALTER REPLICATION t PROMOTE");
    last.server.sql("ALTER SOURCE s RESUME");
    last.expect(4, 4);
}

#[test]
fn a_resync_keeps_the_old_table_until_the_new_one_is_whole() {
    let (source, copy) = (Server::with_table_t(), Server::start());
    source.sql("INSERT INTO t (k, ts) VALUES (1, 1)");
    copy.sql("CREATE TABLE t (other TEXT)");
    copy.sql("INSERT INTO t VALUES ('old')");
    replicate(&source.url, &copy, "t", ", resync = true, paused = true");
    assert_eq!(copy.sql("SELECT * FROM t"), json!([["old"]]));
    copy.try_sql("INSERT INTO t VALUES ('lost')", json!([])).fails(400, &["read-only"]);
    copy.try_sql("ALTER REPLICATION t PROMOTE", json!([])).fails(400, &["not whole"]);
    copy.sql("ALTER REPLICATION t RESUME");
    expect_a_replica(&source, &copy, "t");
    assert_eq!(copy.sql("SELECT name FROM system.tables"), json!([["t"]]));
}

#[test]
fn a_replication_that_cannot_be_is_refused_with_the_cause() {
    let ((source, copy), (_socket, nobody)) = (pair(), reserve_address());
    let (url, own) = (&source.url, &copy.url);
    for (rest, status, cause) in [
        (format!("t INTO u FROM '{url}' WITH (table = 't')"), 409, "replication \"t\" already"),
        (format!("r INTO t FROM '{url}'"), 409, "resync = true"),
        (format!("r INTO t FROM '{url}' WITH (resync = true)"), 400, "drop that first"),
        (format!("r INTO u FROM '{url}'"), 400, "table \"u\" does not exist"),
        (format!("r INTO u FROM '{url}' WITH (table = 't', shards = 0)"), 400, "shards"),
        (format!("r INTO u FROM '{url}' WITH (tabel = 't')"), 400, "tabel"),
        (format!("r INTO u FROM '{own}/elsewhere'"), 503, "404"),
        (format!("r INTO u FROM 'http://{nobody}'"), 503, "refused"),
        (format!("r INTO u FROM 'http://u:p@{nobody}'"), 400, "as options"),
        (format!("r INTO u FROM '{nobody}'"), 400, "http://host:7480"),
    ] {
        copy.try_sql(&format!("CREATE REPLICATION {rest}"), json!([])).fails(status, &[cause]);
    }
    let itself = format!("CREATE REPLICATION r INTO t FROM '{url}' WITH (resync = true)");
    source.try_sql(&itself, json!([])).fails(400, &["itself"]);
    let kind = [("Content-Type", "application/vnd.keelstore.replication")];
    source.post("/v1/replication", &kind, b"KEELRECD and so on, and on").fails(400, &["request"]);
    source.post("/v1/replication", &[], b"").fails(415, &["CREATE REPLICATION"]);
    assert_eq!(copy.sql("SELECT name FROM system.tables"), json!([["t"]]));
}
