//! Tables outside `public` on every way in and out, temporary tables, and serial columns in copies.
//! `tests/differential` has what PostgreSQL answers alike.

use serde_json::json;

use crate::support::file_source::FileSourceFixture;
use crate::support::ports::{Flight, Pg};
use crate::support::programs::stdout;
use crate::support::server::{NDJSON, Server, eventually};

#[test]
fn every_port_takes_qualified_names() {
    let mut server = Server::start();
    for sql in
        ["CREATE SCHEMA shop", "CREATE TABLE shop.t (k INT PRIMARY KEY)", "CREATE TABLE t (k INT)"]
    {
        server.sql(sql);
    }
    std::fs::write(server.folder.path().join("in.csv"), "k\n2\n").unwrap();
    for table in ["shop.t", "public.t"] {
        server.write(table, NDJSON, r#"{"k":1}"#).ok();
        stdout(server.cli(&["load", table, "in.csv"]));
    }
    stdout(server.cli(&["load", "--create", "shop.made", "in.csv"]));
    server.write("other.t", NDJSON, r#"{"k":1}"#).fails(404, &["other.t"]);
    Flight::connect(&server).run("INSERT INTO shop.t SELECT k + 1 FROM shop.made").unwrap();
    server.crash_and_restart();
    let sql = "SELECT sum(k), max(p) FROM t, (SELECT sum(k) AS p FROM public.t)";
    let request = json!({"sql": sql, "search_path": "shop"}).to_string();
    let on_path =
        server.post("/v1/sql", &[("Content-Type", "application/json")], request.as_bytes());
    assert_eq!(on_path.ok()["rows"], json!([[6, 3]]));
    assert_eq!(
        server.sql("SELECT name FROM system.tables ORDER BY 1"),
        json!([["shop.made"], ["shop.t"], ["t"]])
    );
}

#[test]
fn a_temporary_table_is_its_connections_own_and_ends_with_it() {
    let mut server = Server::start();
    let (own, other) = (Pg::connect(&server).unwrap(), Pg::connect(&server).unwrap());
    own.run("CREATE TEMP TABLE t AS SELECT 1 AS k").unwrap();
    other.run("CREATE TEMP TABLE t AS SELECT 2 AS k").unwrap();
    assert_eq!(own.run("SELECT k FROM t").unwrap(), ["1"]);
    let schema = &own.run("SELECT pg_my_temp_schema()::regnamespace::TEXT").unwrap()[0];
    assert!(other.run(&format!("SELECT * FROM {schema}.t")).unwrap_err().starts_with("42P01"));
    server.write(&format!("{schema}.t"), NDJSON, r#"{"k":1}"#).fails(404, &[]);
    assert_eq!(server.sql("SELECT name FROM system.tables"), json!([]));

    let stored = |server: &Server| {
        // The server has locked the catalog, so a copy is read.
        let (copy, data) = (tempfile::tempdir().unwrap(), server.folder.path().join("data"));
        for file in ["catalog.sqlite", "catalog.sqlite-wal"] {
            std::fs::copy(data.join(file), copy.path().join(file)).unwrap();
        }
        let count = "import sqlite3; print(*sqlite3.connect('catalog.sqlite').execute('SELECT count(*) FROM tables').fetchone())";
        stdout(server.command("python3").current_dir(&copy).args(["-c", count]).output().unwrap())
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    assert_eq!(stored(&server), 2);
    drop(own);
    eventually("a connection's table is dropped", || (stored(&server) == 1).then_some(()));
    server.crash_and_restart();
    eventually("what a crash has left is dropped", || (stored(&server) == 0).then_some(()));
}

#[test]
fn a_restored_table_has_its_types_and_its_serial_column_overwrites_no_row() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    for sql in [
        "CREATE SCHEMA shop",
        "CREATE TYPE shop.size AS ENUM ('small', 'large')",
        "CREATE TABLE shop.t (id SERIAL PRIMARY KEY, size shop.size, code CHAR(2), n NUMERIC, took INTERVAL)",
        "COMMENT ON COLUMN shop.t.n IS 'Any number'",
        "INSERT INTO shop.t (size, code, n, took) VALUES ('large', 'x', 1.50, '1 day'), ('small', 'y', 1e50, '1 hour')",
        "BACKUP TABLE shop.t TO 'backup'",
    ] {
        server.sql(sql);
    }
    let (definition, rows) =
        (server.sql("SHOW CREATE TABLE shop.t"), server.sql("SELECT * FROM shop.t ORDER BY size"));
    for sql in
        ["DROP SCHEMA shop CASCADE", "CREATE SCHEMA shop", "RESTORE TABLE shop.t FROM 'backup'"]
    {
        server.sql(sql);
    }
    assert_eq!(server.sql("SHOW CREATE TABLE shop.t"), definition);
    assert_eq!(server.sql("SELECT * FROM shop.t ORDER BY size"), rows);
    assert_eq!(server.sql("INSERT INTO shop.t (size) VALUES ('small') RETURNING id"), json!([[3]]));
    server.try_sql("INSERT INTO shop.t (size) VALUES ('huge')", json!([])).fails(400, &["huge"]);
}

#[test]
fn what_show_create_returns_makes_the_same_objects() {
    let (first, second) = (FileSourceFixture::local(&[]), FileSourceFixture::local(&[]));
    let objects = [
        ("SCHEMA \"My shop\"", ""),
        ("TYPE \"My shop\".size", "AS ENUM ('it''s small', 'large')"),
        ("SEQUENCE free", "START WITH 5"),
        (
            "TABLE \"My shop\".t",
            "(id INT GENERATED ALWAYS AS IDENTITY (INCREMENT BY 2) PRIMARY KEY, sizes \"My shop\".size[], \
             at TIMESTAMPTZ(3), token UUID DEFAULT gen_random_uuid(), n NUMERIC CHECK (n > 0) NOT ENFORCED)",
        ),
        ("TABLE plain", "(k INT, a VARCHAR(5))"),
        ("VIEW \"My shop\".v", "AS SELECT id FROM \"My shop\".t"),
        (
            "SOURCE s",
            "INTO plain FROM FILES (k INT) WITH (url = 'in/', on_error = 'skip') AS SELECT k + 1 AS k",
        ),
    ];
    for (object, definition) in objects {
        first.server.sql(&format!("CREATE {object} {definition}"));
    }
    first.server.sql("COMMENT ON COLUMN \"My shop\".v.id IS 'It''s a key'");
    for (object, _) in objects {
        let shown = first.server.sql(&format!("SHOW CREATE {object}"));
        for row in shown.as_array().unwrap() {
            second.server.sql(row[0].as_str().unwrap());
        }
        assert_eq!(second.server.sql(&format!("SHOW CREATE {object}")), shown);
    }
    for about in [
        "DESCRIBE \"My shop\".t",
        "DESCRIBE \"My shop\".v",
        "SELECT description FROM pg_description ORDER BY 1",
    ] {
        assert_eq!(second.server.sql(about), first.server.sql(about));
    }
    assert_eq!(second.server.sql("DESCRIBE plain")[1][1], "character varying(5)");
}

#[test]
fn the_types_that_arrow_lacks_are_exported_and_loaded_exactly() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    server.sql("CREATE TABLE t (k INT, n NUMERIC, ns NUMERIC[], took INTERVAL, spans INTERVAL[], at TIME, code CHAR(3))");
    server.sql("INSERT INTO t VALUES (1, 1e-40, '{1.50}', '1 mon -2 days', '{1 day}', '24:00', 'a'), (2, 'NaN', '{}', '00:00:00.5', NULL, '09:30:00.25', ''), (3, 1e40, NULL, NULL, NULL, NULL, NULL)");
    for format in ["parquet", "csv", "ndjson"] {
        server.sql(&format!("COPY t TO 't.{format}'"));
        server.sql(&format!("CREATE TABLE {format}_copy (LIKE t)"));
        stdout(server.cli(&["load", &format!("{format}_copy"), &format!("lake/t.{format}")]));
        assert_eq!(
            server.sql(&format!("SELECT * FROM {format}_copy ORDER BY k")),
            server.sql("SELECT * FROM t ORDER BY k"),
            "{format}"
        );
    }
}
