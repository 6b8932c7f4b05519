//! A mirror checks its source first, never harms it, and takes no excluded column from it.

use serde_json::json;

use crate::support::mirror::{Mirrored, create_mirror};
use crate::support::postgresql::PostgreSQL;
use crate::support::server::{Server, eventually};

/// The statements that a message asks for.
fn advice(message: &str) -> String {
    let statement =
        |line: &str| Some(line.split_once("un: ")?.1.split(';').next()?.to_owned() + ";");
    message.lines().filter_map(statement).collect()
}

#[test]
fn all_that_is_missing_is_named_with_the_statements_that_mend_it() {
    let source = PostgreSQL::prepared(
        "echo 'wal_level = replica\nmax_replication_slots = 0' >> postgresql.conf",
    );
    let mut both = Mirrored { source, server: Server::start() };
    both.source.sql(
        "CREATE ROLE reader LOGIN; CREATE ROLE owner; CREATE SCHEMA s; CREATE TABLE s.t (id INT PRIMARY KEY); CREATE TABLE log (a INT);
        INSERT INTO s.t VALUES (1); ALTER TABLE s.t OWNER TO owner, ENABLE ROW LEVEL SECURITY; ALTER TABLE log OWNER TO owner",
    );
    let create = create_mirror(&both.source, "reader", ", tables = 's.t, log'");
    let message = both.server.try_sql(&create, json!([])).json()["error"]["message"]
        .as_str()
        .unwrap()
        .to_owned();
    for part in [
        "wal_level",
        "REPLICATION",
        "max_replication_slots",
        "GRANT CREATE",
        "GRANT USAGE",
        "GRANT SELECT",
        "GRANT owner",
        "BYPASSRLS",
        "IDENTITY FULL",
    ] {
        assert!(message.contains(part), "{message} lacks {part}");
    }
    assert_eq!(both.server.sql("SELECT count(*) FROM system.mirrors"), json!([[0]]));
    assert_eq!(both.source.sql("SELECT count(*) FROM pg_publication"), "0");
    both.source.sql(&advice(&message));
    both.source.crash();
    both.source.restart();
    both.server.sql(&create);
    both.expect_equal(&["log"]);
    assert_eq!(both.server.sql("SELECT * FROM m.t"), json!([[1]]));

    both.source.crash();
    both.server.try_sql("DROP MIRROR m", json!([])).fails(503, &["FORCE"]);
    both.server.sql("DROP MIRROR m FORCE");
    assert_eq!(both.server.sql("SELECT count(*) FROM system.mirrors"), json!([[0]]));
}

#[test]
fn no_update_is_blocked_and_the_slot_advances_while_the_tables_are_idle() {
    let script = "CREATE TABLE keyed (id INT PRIMARY KEY); CREATE TABLE keyless (a INT); CREATE UNLOGGED TABLE unlogged (id INT PRIMARY KEY);
        CREATE TABLE deferred (id INT PRIMARY KEY DEFERRABLE); CREATE TABLE parted (a INT) PARTITION BY LIST (a);
        CREATE TABLE parted_1 PARTITION OF parted FOR VALUES IN (1); ALTER TABLE parted_1 REPLICA IDENTITY FULL;
        INSERT INTO keyless VALUES (1); INSERT INTO deferred VALUES (1); INSERT INTO keyed VALUES (1); CREATE SCHEMA busy";
    let both = Mirrored::start(script, "");
    both.expect_equal(&["keyed", "parted"]);
    both.source.sql("UPDATE keyless SET a = 2; UPDATE deferred SET id = 2");
    both.source.sql("CREATE TABLE parted_2 PARTITION OF parted FOR VALUES IN (2); INSERT INTO parted VALUES (2), (1); DELETE FROM parted_2");
    both.wait_until_stopped("unlogged", "unlogged");
    for table in ["keyless", "deferred", "parted"] {
        both.source.sql(&advice(&both.wait_until_stopped(table, "replica identity")));
        eventually("it is followed", || (both.status(table, "state") == "following").then_some(()));
        both.expect_equal(&[table]);
    }
    both.source.sql("ALTER TABLE keyed DROP CONSTRAINT keyed_pkey");
    both.wait_until_stopped("keyed", "replica identity");
    both.source.sql("UPDATE keyed SET id = 2");

    let retained = || both.server.metric(r#"keelstore_mirror_retained_bytes{mirror="m"}"#).unwrap();
    both.server.sql("ALTER MIRROR m PAUSE");
    both.source
        .sql("CREATE TABLE busy.t AS SELECT repeat('x', 1000) FROM generate_series(1, 10000)");
    assert!(retained() > 1e7);
    assert_eq!(
        both.server.sql("SELECT state, lag_bytes > 1e7 FROM system.mirrors"),
        json!([["paused", true]])
    );
    both.server.sql("ALTER MIRROR m RESUME");
    // The source lets go of its log at checkpoints.
    eventually("the log is let go", || {
        (both.source.sql("CHECKPOINT").is_empty() && retained() < 1e6).then_some(())
    });
}

#[test]
fn an_excluded_column_is_never_sent() {
    let script = "CREATE TABLE users (id INT PRIMARY KEY, name TEXT, card TEXT); INSERT INTO users VALUES (1, 'a', 'hush')";
    let both = Mirrored::start(script, ", exclude_columns = 'users.card'");
    let (source, server) = (&both.source, &both.server);
    server.wait_for("SELECT state FROM system.mirrors", json!([["running"]]));
    source.sql("SELECT FROM pg_create_logical_replication_slot('witness', 'pgoutput'); INSERT INTO users VALUES (2, 'seen', 'hush')");
    source.sql("ALTER TABLE users ADD more INT DEFAULT 5");
    both.wait_for_the_log();
    server.wait_for("SELECT * FROM m.users ORDER BY id", json!([[1, "a", 5], [2, "seen", 5]]));
    source.sql("ALTER TABLE users RENAME card TO number; UPDATE users SET name = 'b'");
    source.sql(
        "ALTER TABLE users ADD card TEXT; ALTER TABLE users DROP card; UPDATE users SET name = 'c'",
    );
    server.wait_for("SELECT * FROM m.users ORDER BY id", json!([[1, "c", 5], [2, "c", 5]]));
    source.sql("BEGIN; CREATE TABLE new (LIKE users INCLUDING ALL); ALTER TABLE new RENAME number TO card; ALTER TABLE users RENAME TO old; ALTER TABLE new RENAME TO users; COMMIT");
    both.wait_for_the_log();
    server.wait_for("SELECT table_name, omitted_columns FROM system.mirror_tables WHERE state = 'following' ORDER BY 1", json!([["m.old", "number"], ["m.users", "card"]]));
    source.sql("DROP TABLE users; ALTER TABLE old RENAME TO users");
    server.sql("ALTER MIRROR m SET (exclude_columns = 'users.number')");
    server.wait_for("SELECT * FROM m.users ORDER BY id", json!([[1, "c", 5], [2, "c", 5]]));
    let sent = source.sql(
        "SELECT encode(data, 'escape') FROM pg_publication,
            pg_logical_slot_get_binary_changes('witness', NULL, NULL, 'proto_version', '1', 'publication_names', pubname::text)",
    );
    assert!(sent.contains("seen") && !sent.contains("hush"), "{sent}");
    both.refuses("ALTER MIRROR m SET (exclude_columns = 'users.card')", &["matches no column"]);
    both.refuses(
        "ALTER MIRROR m SET (tables = 'users', exclude_columns = 'users.id')",
        &["its key has the column"],
    );
}

#[test]
fn a_detached_partition_keeps_its_excluded_column() {
    let script = "CREATE TABLE p (id INT PRIMARY KEY, card TEXT) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1, 'hush')";
    let both = Mirrored::start(script, ", exclude_columns = 'p.card'");
    both.server.wait_for("SELECT * FROM m.p", json!([[1]]));
    both.source.sql("ALTER TABLE p DETACH PARTITION p1");
    both.server.wait_for(
        "SELECT state FROM system.mirror_tables WHERE table_name = 'm.p1'",
        json!([["following"]]),
    );
    assert_eq!(both.server.sql("SELECT * FROM m.p1"), json!([[1]]));
}

#[test]
fn a_bad_byte_stops_one_table_and_a_new_url_leaves_nothing_behind() {
    let both = Mirrored::start(
        "CREATE TABLE t (id INT PRIMARY KEY, a TEXT); CREATE DATABASE raw TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C'",
        "",
    );
    both.expect_equal(&["t"]);
    let raw = |script: &str| both.source.sql(&format!("\\c raw\n{script}"));
    raw("CREATE TABLE t (id INT PRIMARY KEY, a TEXT); CREATE TABLE u (LIKE t INCLUDING ALL)");
    both.server.sql(&format!(
        "ALTER MIRROR m SET (url = 'postgres://postgres@127.0.0.1:{}/raw')",
        both.source.port
    ));
    assert_eq!(
        both.source.sql(
            "SELECT count(*), (SELECT count(*) FROM pg_replication_slots) FROM pg_publication"
        ),
        "0|0"
    );
    both.wait_until_failed("is lost");
    assert_eq!(both.status("t", "state"), "stopped");
    both.server.sql("ALTER MIRROR m RESYNC");
    both.server.wait_for("SELECT state, tables FROM system.mirrors", json!([["running", 2]]));
    raw(r"INSERT INTO t VALUES (1, E'\xe9')");
    both.wait_until_stopped("t", "not UTF-8");
    raw(r"INSERT INTO t VALUES (2, E'\xe9'); INSERT INTO u VALUES (1, 'é')");
    both.server.wait_for("SELECT a FROM m.u", json!([["é"]]));
}

#[test]
fn a_table_that_leaves_a_published_schema_for_a_while_is_copied_again() {
    let both = Mirrored::start(
        "CREATE SCHEMA aside; CREATE TABLE t (id INT PRIMARY KEY); CREATE PUBLICATION p FOR TABLES IN SCHEMA public",
        ", publication = 'p'",
    );
    both.expect_equal(&["t"]);
    assert!(both.is_copied_after("BEGIN; ALTER TABLE t SET SCHEMA aside; INSERT INTO aside.t VALUES (1); ALTER TABLE aside.t SET SCHEMA public; COMMIT", "t"));
    assert!(both.is_copied_after("BEGIN; ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (2); ALTER TABLE t SET LOGGED; COMMIT", "t"));
}

#[test]
fn someone_elses_publication_is_read_and_left_alone() {
    let both = Mirrored { source: PostgreSQL::start(), server: Server::start() };
    both.source.sql(
        "CREATE TABLE a (id INT PRIMARY KEY, card TEXT); CREATE TABLE filtered (id INT PRIMARY KEY); CREATE TABLE other (id INT PRIMARY KEY);
        CREATE TABLE parted (id INT PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (5);
        CREATE TABLE high PARTITION OF parted DEFAULT; CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON a, parted, filtered TO reader;
        CREATE PUBLICATION \"The ir's\" FOR TABLE a, parted, filtered WHERE (id > 0) WITH (publish_via_partition_root = true)",
    );
    let create = |options: &str| {
        create_mirror(&both.source, "reader", &format!(", publication = 'The ir''s'{options}"))
    };
    both.refuses(&create(", exclude_columns = 'a.card'"), &["sends the excluded column"]);
    both.refuses(&create(", tables = 'other'"), &["ADD TABLE public.other"]);
    both.server.sql(&create(""));
    both.expect_equal(&["a", "parted"]);
    both.wait_until_stopped("filtered", "row filter");
    assert!(!both.is_copied_after(
        "INSERT INTO parted VALUES (1), (7), (8); UPDATE parted SET id = 2 WHERE id = 7",
        "parted"
    ));
    assert!(both.is_copied_after("TRUNCATE low", "parted"));
    let gap = "BEGIN; ALTER PUBLICATION \"The ir's\" DROP TABLE a; INSERT INTO a VALUES (1); ALTER PUBLICATION \"The ir's\" ADD TABLE a; COMMIT";
    assert!(both.is_copied_after(gap, "a"));
    both.server.sql("DROP MIRROR m");
    assert_eq!(
        both.source.sql(
            "SELECT count(*), (SELECT count(*) FROM pg_replication_slots) FROM pg_publication"
        ),
        "1|0"
    );
}

#[test]
fn a_dry_run_lists_the_tables_and_changes_nothing() {
    let (server, source) = (Server::start(), PostgreSQL::start());
    source.sql("CREATE TABLE t (a TEXT, id INT PRIMARY KEY); CREATE TABLE loose (n BIGINT)");
    let listed = server.sql(&(create_mirror(&source, "postgres", "") + " DRY RUN"));
    assert_eq!(listed[1], json!(["public.t", "a TEXT, id INT", "id", null]));
    assert!(listed[0][3].as_str().unwrap().contains("REPLICA IDENTITY"), "{listed}");
    assert_eq!(server.sql("SELECT count(*) FROM system.mirrors"), json!([[0]]));
    assert_eq!(source.sql("SELECT count(*) FROM pg_publication").trim(), "0");
}
