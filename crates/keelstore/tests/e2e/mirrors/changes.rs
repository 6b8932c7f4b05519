//! A mirror follows each kind of change, and copies a table again only where the log cannot tell.

use serde_json::json;

use crate::support::mirror::Mirrored;

const FOLLOWED: bool = false;
const COPIED: bool = true;

/// Each script runs once while the mirror follows, and once while it is paused, in a table of its own.
fn expect(create: &str, steps: &[(bool, &str)]) {
    let named = |script: &str, table: &str| script.replace('@', table);
    let both = Mirrored::start(&(named(create, "live") + &named(create, "late")), "");
    both.expect_equal(&["live", "late"]);
    for (is_copied, script) in steps {
        assert_eq!(
            both.is_copied_after(&named(script, "live"), "live"),
            *is_copied,
            "{script}: {}",
            both.status("live", "resync_cause")
        );
    }
    both.server.sql("ALTER MIRROR m PAUSE");
    steps.iter().for_each(|(_, script)| drop(both.source.sql(&named(script, "late"))));
    both.server.sql("ALTER MIRROR m RESUME");
    both.is_copied_after("", "late");
    both.server.expect_sound("m.late");
}

#[test]
fn columns_and_keys() {
    let create = "CREATE TYPE @_mood AS ENUM ('sad'); CREATE TABLE @ (id INT PRIMARY KEY, a VARCHAR(5), n NUMERIC(5,2), big TEXT, mood @_mood);
        ALTER TABLE @ ALTER big SET STORAGE EXTERNAL;
        INSERT INTO @ SELECT n, 'a', n, repeat('x', 3000) || n, 'sad' FROM generate_series(1, 9) n;";
    expect(
        create,
        &[
            (FOLLOWED, "UPDATE @ SET a = 'b' WHERE id < 5"),
            (
                FOLLOWED,
                "VACUUM FULL @; CREATE INDEX ON @ (n); REINDEX TABLE CONCURRENTLY @; DELETE FROM @ WHERE id = 6",
            ),
            (
                FOLLOWED,
                "BEGIN; UPDATE @ SET id = id + 10 WHERE id < 4; UPDATE @ SET id = 1, a = 'c' WHERE id = 12; COMMIT",
            ),
            (
                FOLLOWED,
                "BEGIN; DELETE FROM @ WHERE id = 5; SAVEPOINT s; DELETE FROM @; ROLLBACK TO s; COMMIT",
            ),
            (
                FOLLOWED,
                "BEGIN; INSERT INTO @ VALUES (20); ALTER TABLE @ ADD b INT NOT NULL DEFAULT 7; ALTER TABLE @ ALTER b SET DEFAULT 8; INSERT INTO @ VALUES (21); COMMIT",
            ),
            (FOLLOWED, "ALTER TABLE @ ADD made TIMESTAMPTZ DEFAULT now()"),
            (
                FOLLOWED,
                "BEGIN; UPDATE @ SET a = 'd'; ALTER TABLE @ RENAME a TO \"A b\"; UPDATE @ SET \"A b\" = 'e' WHERE id = 1; COMMIT",
            ),
            (
                FOLLOWED,
                "ALTER TABLE @ ALTER \"A b\" TYPE TEXT, ALTER n TYPE NUMERIC(20,2); UPDATE @ SET \"A b\" = 'much longer', n = 1e9 WHERE id = 1",
            ),
            (
                FOLLOWED,
                "ALTER TYPE @_mood ADD VALUE 'ok' BEFORE 'sad'; UPDATE @ SET mood = 'ok' WHERE id = 1",
            ),
            (
                COPIED,
                "BEGIN; ALTER TABLE @ ADD c TEXT; UPDATE @ SET c = 'first'; ALTER TABLE @ RENAME c TO old_c; ALTER TABLE @ ADD c TEXT; COMMIT",
            ),
            (
                COPIED,
                "BEGIN; ALTER TABLE @ DROP c, ADD c TEXT; UPDATE @ SET c = 'second'; ALTER TABLE @ RENAME c TO d; COMMIT",
            ),
            (COPIED, "ALTER TABLE @ ADD valid_to TIMESTAMP DEFAULT 'infinity'"),
            (COPIED, "ALTER TABLE @ ALTER valid_to TYPE DATE"),
            (FOLLOWED, "ALTER TABLE @ DROP b"),
            (FOLLOWED, "ALTER TABLE @ ADD b TEXT; UPDATE @ SET b = 'new' WHERE id = 1"),
            (COPIED, "ALTER TABLE @ ALTER n TYPE NUMERIC(20,2) USING n * 2"),
            (COPIED, "ALTER TABLE @ ALTER id TYPE BIGINT; INSERT INTO @ VALUES (1e12)"),
            (COPIED, "ALTER TABLE @ ADD serial SERIAL"),
            (COPIED, "ALTER TYPE @_mood RENAME VALUE 'sad' TO 'blue'"),
            (
                COPIED,
                "BEGIN; ALTER TABLE @ DROP CONSTRAINT @_pkey, ADD PRIMARY KEY (serial, id); UPDATE @ SET id = 1; COMMIT",
            ),
            (FOLLOWED, "UPDATE @ SET id = 2 WHERE b = 'new'"),
            (
                FOLLOWED,
                "BEGIN; DELETE FROM @ WHERE id = 2; TRUNCATE @; INSERT INTO @ VALUES (1), (2); COMMIT",
            ),
            (
                COPIED,
                "BEGIN; DROP TABLE @; CREATE TABLE @ (other TEXT PRIMARY KEY, id DATE); INSERT INTO @ VALUES ('a', 'infinity'); COMMIT",
            ),
        ],
    );
}

#[test]
fn a_table_without_a_key() {
    let create = "CREATE TABLE @ (a INT, big TEXT); ALTER TABLE @ REPLICA IDENTITY FULL, ALTER big SET STORAGE EXTERNAL;
        INSERT INTO @ SELECT n % 3, CASE WHEN n % 2 = 0 THEN repeat('x', 3000) END FROM generate_series(1, 24) n;";
    expect(
        create,
        &[
            (FOLLOWED, "DELETE FROM @ WHERE ctid IN ('(0,1)', '(0,2)')"),
            (FOLLOWED, "UPDATE @ SET a = a + 1"),
            (
                FOLLOWED,
                "BEGIN; INSERT INTO @ VALUES (9), (9); UPDATE @ SET a = 8 WHERE a = 9; DELETE FROM @ WHERE ctid = (SELECT min(ctid) FROM @ WHERE a = 8); COMMIT",
            ),
            (
                FOLLOWED,
                "ALTER TABLE @ ADD b INT DEFAULT 5; DELETE FROM @ WHERE a = 1; UPDATE @ SET b = 6 WHERE a = 2",
            ),
            (
                FOLLOWED,
                "BEGIN; DELETE FROM @ WHERE a = 8; ALTER TABLE @ DROP a; UPDATE @ SET b = b + 1; COMMIT",
            ),
            (COPIED, "ALTER TABLE @ ADD id SERIAL PRIMARY KEY"),
            (FOLLOWED, "UPDATE @ SET id = -id"),
            (COPIED, "ALTER TABLE @ DROP id"),
            (FOLLOWED, "TRUNCATE @; INSERT INTO @ VALUES ('a')"),
        ],
    );
}

#[test]
fn a_partitioned_table() {
    let create = "CREATE SCHEMA IF NOT EXISTS aside; CREATE TABLE @ (id INT, day INT, a TEXT, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
        CREATE TABLE @_1 PARTITION OF @ FOR VALUES FROM (1) TO (2);
        CREATE TABLE @_2 PARTITION OF @ FOR VALUES FROM (2) TO (3) PARTITION BY HASH (id);
        CREATE TABLE @_20 PARTITION OF @_2 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE @_21 PARTITION OF @_2 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO @ SELECT n, 1 + n % 2, 'a' FROM generate_series(1, 20) n;";
    expect(
        create,
        &[
            (FOLLOWED, "UPDATE @ SET day = 3 - day WHERE id < 9"),
            (
                FOLLOWED,
                "BEGIN; CREATE TABLE @_3 PARTITION OF @ FOR VALUES FROM (3) TO (4); INSERT INTO @ VALUES (1, 3), (2, 3); DELETE FROM @_3 WHERE id = 1; COMMIT",
            ),
            (
                FOLLOWED,
                "CREATE TABLE aside.@_4 (a TEXT, day INT NOT NULL, id INT NOT NULL); ALTER TABLE @ ATTACH PARTITION aside.@_4 FOR VALUES FROM (4) TO (5); INSERT INTO @ VALUES (7, 4, 'b')",
            ),
            (FOLLOWED, "ALTER TABLE @ ADD b INT DEFAULT 3; UPDATE @ SET b = id WHERE day > 2"),
            (
                COPIED,
                "CREATE TABLE aside.@_5 (LIKE @); INSERT INTO aside.@_5 VALUES (1, 5); ALTER TABLE @ ATTACH PARTITION aside.@_5 FOR VALUES FROM (5) TO (6)",
            ),
            (
                COPIED,
                "BEGIN; ALTER TABLE @_1 SET UNLOGGED; UPDATE @_1 SET a = 'unseen'; ALTER TABLE @_1 SET LOGGED; COMMIT",
            ),
            (FOLLOWED, "VACUUM FULL @_1"),
            (
                COPIED,
                "BEGIN; ALTER TABLE @ RENAME day TO x; ALTER TABLE @ RENAME b TO day; ALTER TABLE @ RENAME x TO b; UPDATE @ SET a = 'swapped'; ALTER TABLE @ RENAME b TO x; ALTER TABLE @ RENAME day TO b; ALTER TABLE @ RENAME x TO day; COMMIT",
            ),
            (COPIED, "TRUNCATE @_20"),
            (COPIED, "ALTER TABLE @ DETACH PARTITION aside.@_5 CONCURRENTLY"),
            (COPIED, "DROP TABLE @_1"),
            (FOLLOWED, "TRUNCATE @; INSERT INTO @ VALUES (1, 2)"),
        ],
    );
}

#[test]
fn a_first_partition_has_the_default_of_a_later_column() {
    let script = "BEGIN; CREATE TABLE @_1 PARTITION OF @ DEFAULT; INSERT INTO @ VALUES (1); ALTER TABLE @ ADD c INT DEFAULT 7; COMMIT";
    expect("CREATE TABLE @ (id INT PRIMARY KEY) PARTITION BY RANGE (id);", &[(COPIED, script)]);
}

#[test]
fn the_options_choose_tables_of_several_schemas_and_can_be_altered() {
    let script = "CREATE SCHEMA \"Sales\"; CREATE TABLE t (id INT PRIMARY KEY, twice INT GENERATED ALWAYS AS (2 * id) STORED);
        CREATE TABLE \"Sales\".t (id INT PRIMARY KEY); CREATE TABLE \"Sales\".\"a'\"\".b\" (\"x\"\"\" INT PRIMARY KEY); CREATE TABLE \"Sales\".scratch ();
        CREATE TABLE other (id INT PRIMARY KEY); INSERT INTO t VALUES (1); INSERT INTO \"Sales\".t VALUES (2); INSERT INTO \"Sales\".\"a'\"\".b\" VALUES (3)";
    let both = Mirrored::start(
        script,
        ", tables = 'T, \"Sales\".*', exclude_tables = '\"Sales\".scratch'",
    );
    let listed = "SELECT table_name, source_table, state, omitted_columns FROM system.mirror_tables ORDER BY 1";
    both.server.wait_for(
        listed,
        json!([
            ["m.Sales_t", "Sales.t", "following", null],
            ["m.a'\".b", "Sales.a'\".b", "following", null],
            ["m.t", "public.t", "following", "twice"]
        ]),
    );
    assert_eq!(
        both.server.sql("SELECT * FROM m.t, m.\"Sales_t\", m.\"a'\"\".b\""),
        json!([[1, 2, 3]])
    );
    let shown = both.server.sql("SHOW CREATE MIRROR m")[0][0].to_string();
    assert!(shown.contains(r#"tables = 'public.t, \"Sales\".*'"#), "{shown}");
    both.refuses("ALTER MIRROR m SET (tables = 'othre')", &["public.othre", "matches no table"]);
    both.refuses("ALTER MIRROR m SET (shards = 2)", &["cannot be altered"]);
    both.server.sql("ALTER MIRROR m SET (tables = 'other')");
    both.wait_until_stopped("t", "no longer choose");
    both.expect_equal(&["other"]);
    both.is_copied_after("INSERT INTO other VALUES (1)", "other");
    assert_eq!(both.source.sql("SELECT tablename FROM pg_publication_tables"), "other");
}
