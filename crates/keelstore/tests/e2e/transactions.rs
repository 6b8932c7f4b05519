//! One client's transactions, compared with PostgreSQL's. `histories.rs` has concurrent clients.

use fastrand::Rng;

use crate::support::nodes::Cluster;
use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::Server;

fn statement(random: &mut Rng) -> String {
    let [t, u] = [(); 2].map(|()| random.choice(["a", "a", "b", "b", "c"]).unwrap());
    let (k, n, point) = (random.u8(..6), random.u8(..100), random.choice(["p", "q", "r"]).unwrap());
    match random.u8(..44) {
        0..4 => "BEGIN".to_owned(),
        4 => "BEGIN ISOLATION LEVEL REPEATABLE READ".to_owned(),
        5..7 => "COMMIT".to_owned(),
        7 => "ROLLBACK".to_owned(),
        8..11 => format!("SAVEPOINT {point}"),
        11..13 => format!("ROLLBACK TO {point}"),
        13 => format!("RELEASE {point}"),
        14..17 => format!("CREATE TABLE IF NOT EXISTS {t} (k INT PRIMARY KEY, n INT)"),
        17 => format!("DROP TABLE IF EXISTS {t}"),
        18 => format!("TRUNCATE {t}"),
        19 => format!("ALTER TABLE {t} RENAME TO {u}"),
        20 => format!("ALTER TABLE {t} ALTER COLUMN n TYPE BIGINT"),
        21 => format!("SET application_name = 'x{n}'"),
        22 => "SHOW application_name".to_owned(),
        23..29 => format!("INSERT INTO {t} VALUES ({k}, {n}) ON CONFLICT (k) DO UPDATE SET n = excluded.n"),
        29 => format!("INSERT INTO {t} SELECT k, n + 1 FROM {u} ON CONFLICT (k) DO UPDATE SET n = excluded.n"),
        30..32 => format!("UPDATE {t} SET n = n + {n} WHERE k = {k}"),
        32..34 => format!("UPDATE {t} SET n = n + (SELECT count(*) FROM {u}) WHERE n > {n}"),
        34 => format!("DELETE FROM {t} WHERE k = {k} OR n > {n} + 60"),
        35..37 => format!("SELECT n FROM {t} WHERE k = {k}"),
        37 => format!("SELECT count(*) || ' ' || sum(x.n * y.k) FROM {t} x JOIN {u} y USING (k)"),
        38 => "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1".to_owned(),
        _ => format!("SELECT k || ' ' || n FROM {t} ORDER BY k"),
    }
}

fn expect_the_answers_of_postgresql(server: &Server, database: &PostgreSQL, statements: usize) {
    let (ours, theirs) = (Pg::connect(server).unwrap(), Pg::to(database));
    let (mut random, mut script, mut rows) = (Rng::with_seed(1), Vec::new(), 0);
    let mut both = |sql: String| {
        let [ours, theirs] = [&ours, &theirs].map(|it| it.run(&sql));
        script.push(sql);
        let recent = &script[script.len().saturating_sub(30)..];
        assert_eq!(
            ours.as_ref().ok(),
            theirs.as_ref().ok(),
            "{ours:?} {theirs:?} after {recent:#?}"
        );
        rows += ours.as_ref().map_or(0, Vec::len);
        ours.is_ok()
    };
    for _ in 0..statements {
        // Usually go on from an error, or most statements would only find a failed transaction.
        if !both(statement(&mut random)) && !both("ROLLBACK TO p".to_owned()) {
            both("ROLLBACK".to_owned());
        }
    }
    assert!(rows > statements / 10, "the script reads too little: {rows} rows");
}

#[test]
fn random_transactions_give_the_answers_of_postgresql() {
    expect_the_answers_of_postgresql(&Server::start(), &PostgreSQL::start(), 2500);
}

#[test]
fn they_do_in_a_cluster_too() {
    let database = PostgreSQL::start();
    let [_a, b, _c] = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    expect_the_answers_of_postgresql(&b, &database, 500);
}

#[track_caller]
fn expect_state(client: &Pg, sql: &str, state: &str) {
    let error = client.run(sql).unwrap_err();
    assert!(error.starts_with(state), "{sql}: {error}");
    client.run("ROLLBACK").unwrap();
}

#[test]
fn others_see_nothing_of_a_transaction_before_its_commit_even_after_a_crash() {
    let mut server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT PRIMARY KEY)");
    server.sql("INSERT INTO t VALUES (1)");
    let changes = "BEGIN; CREATE TABLE u (k INT); INSERT INTO u SELECT * FROM t; DROP TABLE t; \
        CREATE VIEW v AS SELECT * FROM u; CREATE USER ana PASSWORD 'x'";
    let all = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public' \
        UNION ALL SELECT name FROM system.users ORDER BY 1";
    let (open, other) = (Pg::connect(&server).unwrap(), Pg::connect(&server).unwrap());
    open.run(changes).unwrap();
    assert_eq!(open.run("SELECT k FROM v").unwrap(), ["1"]);
    assert_eq!(other.run(all).unwrap(), ["admin", "t"]);

    server.crash_and_restart();
    let client = Pg::connect(&server).unwrap();
    assert_eq!(client.run(all).unwrap(), ["admin", "t"]);
    client.run(&format!("{changes}; COMMIT")).unwrap();
    assert_eq!(client.run(all).unwrap(), ["admin", "ana", "u", "v"]);
    assert_eq!(client.run("SELECT k FROM v").unwrap(), ["1"]);
}

#[test]
fn repeatable_read_keeps_its_cut_and_loses_to_a_later_write_of_its_rows() {
    let server = Server::start();
    let (client, other) = (Pg::connect(&server).unwrap(), Pg::connect(&server).unwrap());
    for table in ["a", "b"] {
        other.run(&format!("CREATE TABLE {table} (k INT PRIMARY KEY, n INT); INSERT INTO {table} VALUES (1, 1), (2, 1)")).unwrap();
    }
    client.run("SET default_transaction_isolation = 'repeatable read'").unwrap();
    client.run("BEGIN; SELECT * FROM a").unwrap();
    other.run("UPDATE a SET n = 5 WHERE k = 1; UPDATE b SET n = 5").unwrap();
    let seen = "SELECT n FROM a WHERE k = 1; SELECT sum(n) FROM b; SHOW transaction_isolation";
    assert_eq!(client.run(seen).unwrap(), ["1", "2", "repeatable read"]);
    client.run("UPDATE a SET n = n + 1 WHERE k = 2; COMMIT").unwrap();

    client.run("BEGIN; SELECT * FROM a").unwrap();
    other.run("UPDATE a SET n = 6 WHERE k = 1").unwrap();
    expect_state(&client, "INSERT INTO a VALUES (1, 0); COMMIT", "40001");
    assert_eq!(client.run("SELECT n FROM a ORDER BY k").unwrap(), ["6", "2"]);
}

#[test]
fn a_table_that_was_copied_is_not_replaced_if_it_has_had_a_write_since() {
    let server = Server::start();
    let (client, other) = (Pg::connect(&server).unwrap(), Pg::connect(&server).unwrap());
    other.run("CREATE TABLE t (k INT PRIMARY KEY, n INT)").unwrap();
    let copy = "BEGIN; CREATE TABLE copy (LIKE t); INSERT INTO copy SELECT * FROM t";
    let replacements = [
        "ALTER TABLE t SWAP WITH copy; DROP TABLE copy",
        "DROP TABLE t; ALTER TABLE copy RENAME TO t",
        "TRUNCATE t",
        "ALTER TABLE t DROP COLUMN n",
    ];
    for (k, replace) in replacements.iter().enumerate() {
        client.run(copy).unwrap();
        other.run(&format!("INSERT INTO t VALUES ({k}, 1)")).unwrap();
        expect_state(&client, &format!("{replace}; COMMIT"), "40001");
    }
    for replace in &replacements[..2] {
        client.run(&format!("{copy}; {replace}; COMMIT")).unwrap();
    }
    assert_eq!(client.run("SELECT sum(n) FROM t").unwrap(), ["4"]);
}

#[test]
fn a_transaction_that_has_only_written_runs_again_unless_its_counts_change() {
    let server = Server::start();
    let (client, other) = (Pg::connect(&server).unwrap(), Pg::connect(&server).unwrap());
    other.run("CREATE TABLE t (k INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0)").unwrap();
    for (own, commits) in [
        ("", true),
        (" AND n < 20", false),
        ("; SELECT n FROM t", false),
        ("; SET TIME ZONE 'Asia/Tokyo'", false),
    ] {
        client.run(&format!("BEGIN; SELECT 1; UPDATE t SET n = n + 1 WHERE k = 1{own}")).unwrap();
        other.run("UPDATE t SET n = n + 10").unwrap();
        assert_eq!(client.run("COMMIT").is_ok(), commits, "{own}");
    }
    assert_eq!(client.run("SELECT n FROM t").unwrap(), ["41"]);
}

#[test]
fn what_a_transaction_cannot_undo_or_show_is_refused() {
    let server = Server::with_table_t();
    let client = Pg::connect(&server).unwrap();
    for (sql, state) in [
        ("SELECT * FROM changes('t', 0)", "25000"),
        ("VACUUM t", "25001"),
        ("RESTORE TABLE u FROM 'nowhere'", "25001"),
        ("ALTER SOURCE s RESET TO EARLIEST", "25001"),
        ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "25001"),
        ("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "0A000"),
    ] {
        expect_state(&client, &format!("BEGIN; INSERT INTO t (k, ts) VALUES (1, 1); {sql}"), state);
    }
    assert_eq!(client.run("SELECT count(*) FROM t").unwrap(), ["0"]);
}

#[test]
fn an_alter_that_is_rolled_back_leaves_nothing_in_the_cache() {
    let server = Server::start();
    let client = Pg::connect(&server).unwrap();
    let run = |sql| client.run(sql).unwrap();
    run("CREATE TABLE t (k INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 1)");
    run("FLUSH TABLE t");
    for _ in 0..2 {
        run("BEGIN; ALTER TABLE t ADD a INT DEFAULT 7");
        assert_eq!(run("SELECT a FROM t WHERE k = 1"), ["7"]);
        run("ROLLBACK");
    }
    run("ALTER TABLE t ADD b INT DEFAULT 8");
    run("UPDATE t SET n = 2 WHERE k = 1");
    assert_eq!(run("SELECT b FROM t WHERE k = 1"), ["8"]);
}

#[test]
fn an_update_cannot_make_a_row_of_its_own_transaction_too_large() {
    let server = Server::start();
    let client = Pg::connect(&server).unwrap();
    client.run("CREATE TABLE t (k INT PRIMARY KEY, a TEXT, b TEXT)").unwrap();
    let insert = "INSERT INTO t VALUES (1, repeat('x', 9000000), NULL)";
    let update = "UPDATE t SET b = repeat('y', 9000000) WHERE k = 1";
    expect_state(&client, &format!("BEGIN; {insert}; {update}; COMMIT"), "54000");
    assert_eq!(client.run("SELECT count(*) FROM t").unwrap(), ["0"]);
}

#[test]
fn a_transaction_that_runs_again_finds_the_serial_values_that_it_began_with() {
    let server = Server::start();
    let [client, other] = [(); 2].map(|()| Pg::connect(&server).unwrap());
    client.run("CREATE TABLE parents (id SERIAL PRIMARY KEY, n INT); CREATE TABLE children (id SERIAL PRIMARY KEY, parent INT)").unwrap();
    client.run("SELECT setval('parents_id_seq', 500)").unwrap();
    client.run("INSERT INTO parents (n) VALUES (0)").unwrap();
    client
        .run(
            "BEGIN; INSERT INTO children (parent) VALUES (lastval()); UPDATE parents SET n = n + 1",
        )
        .unwrap();
    other.run("UPDATE parents SET n = n + 10").unwrap();
    client.run("COMMIT").unwrap();
    assert_eq!(
        client.run("SELECT parent FROM children; SELECT n FROM parents").unwrap(),
        ["501", "11"]
    );
}

#[test]
fn a_row_without_a_key_that_two_transactions_update_is_never_seen_twice() {
    let server = Server::start();
    let [client, other] = [(); 2].map(|()| Pg::connect(&server).unwrap());
    client.run("CREATE TABLE t (n INT); INSERT INTO t VALUES (0)").unwrap();
    let race = || {
        client.run("BEGIN; UPDATE t SET n = n + 1").unwrap();
        other.run("UPDATE t SET n = n + 10").unwrap();
    };
    race();
    assert_eq!(client.run("UPDATE t SET n = n + 100; TABLE t; COMMIT").unwrap(), ["111"]);
    race();
    expect_state(&client, "TABLE t", "40001");
}
