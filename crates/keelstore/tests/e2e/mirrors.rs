//! Mirrors of a real PostgreSQL: what users do with one. The other subjects are in `mirrors/`.

mod changes;
mod faults;
mod pgbench;
mod source_safety;
mod types;

use serde_json::json;

use crate::support::certificate::Certificate;
use crate::support::docs;
use crate::support::mirror::{Mirrored, create_mirror, expect_equal};
use crate::support::postgresql::PostgreSQL;
use crate::support::server::{NDJSON, Server, eventually};

const SHOP: &str = "CREATE TABLE orders (id INT PRIMARY KEY, customer INT, total INT, note TEXT);
    INSERT INTO orders SELECT n, n % 3, n, 'forget-me-' || n FROM generate_series(1, 100) n;
    CREATE TABLE customers (id INT PRIMARY KEY, name TEXT);
    INSERT INTO customers VALUES (0, 'a'), (1, 'b'), (2, 'c');";
const JOIN: &str = "SELECT count(*) FROM m.orders JOIN m.customers c ON c.id = customer";

#[test]
fn mirrored_tables_refuse_writes_and_take_indexes_views_backups_and_replications() {
    let (source, files) = (PostgreSQL::start(), tempfile::tempdir().unwrap());
    let both = Mirrored {
        source,
        server: Server::with(&[
            "serve",
            "--data",
            "data",
            "--files",
            files.path().to_str().unwrap(),
        ]),
    };
    let (source, server) = (&both.source, &both.server);
    source.sql(SHOP);
    server.sql(&create_mirror(source, "postgres", ""));
    both.expect_equal(&["orders", "customers"]);
    for write in [
        "INSERT INTO m.orders VALUES (0)",
        "UPDATE m.orders SET total = 0",
        "DELETE FROM m.orders",
        "TRUNCATE m.orders",
        "ALTER TABLE m.orders ADD COLUMN own INT",
        "ALTER TABLE m.orders ALTER COLUMN total TYPE TEXT",
        "ALTER TABLE m.orders RENAME TO other",
        "DROP TABLE m.orders",
        "DROP SCHEMA m CASCADE",
        "CREATE SOURCE s INTO m.orders FROM FILES WITH (url = 'in/')",
    ] {
        both.refuses(write, &["mirror"]);
    }
    server.write("m.orders", NDJSON, "{\"id\": 0}").fails(400, &["mirror"]);

    server.sql("CREATE INDEX by_customer ON m.orders (customer)");
    server.sql("ALTER TABLE m.orders SET (sort_by = 'total')");
    server.sql("ALTER TABLE m.orders SET (shards = 3)");
    server.sql("CREATE MATERIALIZED VIEW totals AS SELECT customer, sum(total) AS total FROM m.orders GROUP BY customer");
    server.sql(&format!(
        "CREATE REPLICATION r INTO copy FROM '{}' WITH (table = 'm.orders')",
        server.url
    ));
    server.wait_for("SELECT count(*) > 3 FROM copy", json!([[true]]));
    assert!(!both.is_copied_after(
        "DELETE FROM orders WHERE id > 3; ALTER TABLE orders ADD paid BOOL DEFAULT true",
        "orders"
    ));
    server.sql("ALTER MIRROR m RESYNC TABLE orders");
    both.is_copied_after("UPDATE orders SET total = 7 WHERE id = 1", "orders");
    assert_eq!(server.sql("SELECT * FROM totals ORDER BY 1"), json!([[0, 3], [1, 7], [2, 2]]));
    let shown = server.sql("SHOW CREATE TABLE m.orders").to_string();
    assert!(
        shown.contains("by_customer") && shown.contains("sort_by") && shown.contains("shards = 3"),
        "{shown}"
    );
    server.wait_for("SELECT sum(total) FROM copy", json!([[12]]));
    server.sql("DROP REPLICATION r");
    server.sql("DROP TABLE copy CASCADE PURGE");

    server.sql("VACUUM m.orders");
    server.expect_sound("m.orders");
    let is_stored =
        || server.command("grep").args(["-rq", "forget-me-77", "data"]).status().unwrap().success();
    eventually("the dropped copy's files are gone too", || (!is_stored()).then_some(()));
    server.sql("BACKUP TABLE m.orders TO 'backup'");
    server.sql("RESTORE TABLE restored FROM 'backup'");
    server.sql("INSERT INTO restored (id) VALUES (9)");
    assert_eq!(server.sql("SELECT count(*) FROM restored"), json!([[4]]));

    server.sql("DROP MIRROR m");
    assert_eq!(
        source.sql(
            "SELECT (SELECT count(*) FROM pg_replication_slots) + count(*) FROM pg_publication"
        ),
        "0"
    );
    server.sql("INSERT INTO m.orders (id) VALUES (9)");
    assert_eq!(server.sql("SELECT count(*) FROM m.orders"), json!([[4]]));
    both.refuses(&create_mirror(source, "postgres", ""), &["empty schema"]);
}

#[test]
fn a_table_that_is_incomplete_stopped_or_being_copied_is_never_combined() {
    let both = Mirrored::start(SHOP, "");
    let (source, server) = (&both.source, &both.server);
    both.expect_equal(&["orders", "customers"]);
    server.sql(&format!("CREATE VIEW joined AS {JOIN}"));

    // A copy waits for the transactions that are writing to its table.
    source.sql("BEGIN; UPDATE orders SET total = 0; PREPARE TRANSACTION 'held'");
    server.sql("ALTER MIRROR m RESYNC TABLE orders");
    source.sql("INSERT INTO customers VALUES (3, 'd')");
    server.wait_for("SELECT count(*) FROM m.customers", json!([[4]]));
    assert_eq!(server.sql("SELECT sum(total) FROM m.orders"), json!([[5050]]));
    for combined in [
        JOIN,
        "SELECT * FROM joined",
        "SELECT (SELECT name FROM m.customers WHERE id = 1) FROM m.orders WHERE id = 1",
    ] {
        both.refuses(combined, &["m.orders", "being copied again", "m.customers"]);
    }
    source.sql("CREATE TABLE late (id INT PRIMARY KEY); INSERT INTO late VALUES (1)");
    server.wait_for("SELECT copying_tables, state FROM system.mirrors", json!([[2, "copying"]]));
    for read in [
        "SELECT count(*) FROM m.late",
        "SELECT * FROM m.late WHERE id = 1",
        "SELECT * FROM changes('m.late', 0)",
        "COPY m.late TO STDOUT",
    ] {
        let error = crate::support::mirror::rows_at(server.pg_port(), read).unwrap_err();
        assert!(error.contains("incomplete"), "{read}: {error}");
    }
    source.sql("COMMIT PREPARED 'held'");
    both.expect_equal(&["orders", "late"]);
    assert_eq!(server.sql(JOIN), json!([[100]]));

    source.sql("DROP TABLE customers");
    both.wait_until_stopped("customers", "dropped");
    assert_eq!(server.sql("SELECT count(*) FROM m.customers"), json!([[4]]));
    both.refuses(JOIN, &["m.customers", "has stopped"]);
    assert_eq!(server.metric(r#"keelstore_mirror_tables{mirror="m",state="stopped"}"#), Some(1.0));
    server.sql("DROP VIEW joined");
    server.sql("DROP TABLE m.customers");
    server.wait_for(
        "SELECT tables, stopped_tables, state FROM system.mirrors",
        json!([[2, 0, "running"]]),
    );
    server.sql("DROP MIRROR m CASCADE");
    assert_eq!(server.sql("SELECT count(*) FROM system.tables"), json!([[0]]));
}

#[test]
fn a_login_takes_tls_and_a_password_that_nothing_shows() {
    let authority = Certificate::new(None);
    let own = Certificate::new(Some(&authority));
    let [certificate, key] =
        [own.file(), own.key()].map(|file| std::fs::read_to_string(file).unwrap());
    let source = PostgreSQL::prepared(&format!(
        "umask 077; echo '{certificate}' > server.crt; echo '{key}' > server.key; echo 'ssl = on' >> postgresql.conf
        printf 'hostssl all reader all scram-sha-256\\nhost all postgres all trust\\n' > pg_hba.conf"
    ));
    source.sql(&format!("{SHOP} CREATE ROLE reader LOGIN SUPERUSER PASSWORD 'open/sesame@'"));
    let files = std::path::Path::new(&authority.file()).parent().unwrap().display().to_string();
    let server = Server::under(
        &["env", "PGPASSWORD=open/sesame@"],
        &["serve", "--data", "data", "--files", &files],
    );
    let create = |login: &str, query: &str| {
        let answer = server.try_sql(
            &create_mirror(&source, login, "")
                .replace("/postgres'", &format!("/postgres?{query}'")),
            json!([]),
        );
        assert!(!answer.text().contains("sesame"), "{}", answer.text());
        answer
    };
    let login = "reader:open%2Fsesame%40";
    create("reader", "").fails(400, &["asks for a password"]);
    create("reader:shut-sesame", "").fails(400, &["password authentication failed"]);
    create("reader:open/sesame", "").fails(400, &["write url like"]);
    create("reader", "password=sesame").fails(400, &["cannot have the option"]);
    create(login, "sslmode=disable").fails(400, &["pg_hba.conf"]);
    create(login, &format!("sslmode=verify-full&sslrootcert={}", own.file()))
        .fails(400, &["--files"]);
    create(login, "sslmode=verify-full&sslrootcert=cert.pem&channel_binding=require").ok();
    expect_equal(&source, &server, &["orders"]);
    for shown in [
        server.sql("SHOW CREATE MIRROR m").to_string(),
        server.sql("SELECT * FROM system.mirrors").to_string(),
        server.read("log"),
    ] {
        assert!(!shown.contains("sesame"), "{shown}");
    }
    assert!(!server.command("grep").args(["-r", "sesame", "data"]).status().unwrap().success());
}

#[test]
fn the_guides_hold() {
    for page in ["guides/postgresql.md", "mirrors.md"] {
        let (source, server) = (PostgreSQL::start(), Server::start());
        source.sql("CREATE DATABASE shop");
        let edit =
            |block: &str| block.replace("db.internal", &format!("127.0.0.1:{}", source.port));
        docs::run_with(page, &server, edit, |marks, block| {
            if marks == "sql upstream" {
                source.sql(&format!("\\c shop\n{block}"));
            }
        });
    }
}
