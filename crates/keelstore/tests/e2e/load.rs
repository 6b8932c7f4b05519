//! `keelstore load`

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;

use arrow::array::{Decimal128Array, RecordBatch};
use arrow::ipc::writer::FileWriter;
use serde_json::json;

use crate::input::{batch, bodies, parquet, with_table};
use crate::support::file_source::{SUMS, TOTAL};
use crate::support::programs::{fails, stdout};
use crate::support::server::{BINARY, Server};

fn save(server: &Server, name: &str, bytes: impl AsRef<[u8]>) {
    fs::write(server.folder.path().join(name), bytes).unwrap();
}

#[test]
fn it_finds_each_format_by_its_bytes() {
    let server = with_table();
    let mut arrow_file = FileWriter::try_new(Vec::new(), &batch(2.0).schema()).unwrap();
    arrow_file.write(&batch(2.0)).unwrap();
    let path = server.folder.path().join("input");
    for body in
        bodies(2.0).map(|(_, body)| body).into_iter().chain([arrow_file.into_inner().unwrap()])
    {
        server.sql("TRUNCATE t");
        fs::write(&path, &body).unwrap();
        assert_eq!(
            stdout(server.cli(&["load", "t", "input"])),
            "input: 3 rows written, 0 rejected\n"
        );
        assert_eq!(server.sql("SELECT count(*), sum(n) FROM t"), json!([[3, 6]]));

        fs::write(&path, zstd::encode_all(&body[..], 1).unwrap()).unwrap();
        let piped = server
            .command(BINARY)
            .args(["load", "t", "-"])
            .stdin(File::open(&path).unwrap())
            .output();
        assert_eq!(stdout(piped.unwrap()), "standard input: 3 rows written, 0 rejected\n");
    }
    fs::write(&path, "k,n\n8,1\n9,x\n").unwrap();
    fails(
        server.cli(&["load", "t", "input"]),
        &["input: record 2: column \"n\": \"x\"", "Nothing of it was loaded"],
    );
    fails(
        server.cli(&["load", "t", "--on-error", "skip", "input", "missing"]),
        &["cannot read missing"],
    );
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[3]]));
}

#[test]
fn a_large_load_that_is_killed_or_stops_at_an_error_goes_on_without_counting_twice() {
    let server = Server::start();
    server.sql(SUMS);
    // A piece holds 207 of these lines.
    let line = |k: &str| format!("{{\"k\":{k},\"n\":1{}}}\n", " ".repeat(1 << 20));
    let lines = |last: &str| {
        let mut file = zstd::Encoder::new(Vec::new(), 1).unwrap();
        for k in (1..270).map(|k| k.to_string()).chain([last.to_owned()]) {
            file.write_all(line(&k).as_bytes()).unwrap();
        }
        file.finish().unwrap()
    };
    let load = || {
        let mut load = server.command(BINARY);
        load.args(["load", "--format", "ndjson", "t", "-"]).stdin(Stdio::piped());
        load.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let load_whole = |last| {
        let mut load = load();
        load.stdin.take().unwrap().write_all(&lines(last)).unwrap();
        load.wait_with_output().unwrap()
    };

    // This load's input never ends, so it is killed between two pieces.
    let mut killed = load();
    // Pad the input with more bytes than format detection waits for, in a frame that zstd skips.
    let mut padding = vec![0; 8 + (4 << 20)];
    padding[..8].copy_from_slice(&[0x50, 0x2a, 0x4d, 0x18, 0, 0, 0x40, 0]);
    let input = [lines("270"), padding].concat();
    killed.stdin.as_mut().unwrap().write_all(&input).unwrap();
    server.wait_for(TOTAL, json!([[207]]));
    killed.kill().unwrap();
    killed.wait().unwrap();

    fails(load_whole("\"x\""), &["record 270", "Its first 207 records were loaded"]);
    assert_eq!(server.sql(TOTAL), json!([[207]]));
    let said = stdout(load_whole("270"));
    assert!(said.contains("63 rows written") && said.contains("has the first 207"), "{said}");
    assert_eq!(server.sql("SELECT count(*), sum(n) FROM t"), json!([[270, 270]]));
}

#[test]
fn a_file_counts_once_unless_it_has_another_name_or_label_or_the_table_was_truncated() {
    let mut server = Server::start();
    server.sql(SUMS);
    for name in ["a.csv", "b.csv"] {
        save(&server, name, "k,n\n1,1\n");
    }
    let total_after = |server: &Server, arguments: &[&str]| {
        stdout(server.cli(&[&["load", "t"], arguments].concat()));
        server.sql(TOTAL)[0][0].take()
    };
    assert_eq!(total_after(&server, &["a.csv"]), 1);
    server.crash_and_restart();
    assert_eq!(total_after(&server, &["./a.csv", "b.csv"]), 2);
    assert_eq!(total_after(&server, &["a.csv", "--label", "again"]), 3);
    assert_eq!(total_after(&server, &["a.csv", "--label", "again"]), 3);
    server.sql("TRUNCATE t");
    assert_eq!(total_after(&server, &["a.csv"]), 1);
}

#[test]
fn a_table_where_nothing_adds_up_is_written_again() {
    let server = with_table();
    save(&server, "a.csv", "k,a\n1,loaded\n");
    for _ in 0..2 {
        server.sql("INSERT INTO t (k, a) VALUES (1, 'changed')");
        stdout(server.cli(&["load", "t", "a.csv"]));
        assert_eq!(server.sql("SELECT a FROM t"), json!([["loaded"]]));
    }
}

#[test]
fn it_makes_the_table_from_the_files() {
    let server = Server::start();
    let header = "Orders in March\n\nID;Unit Price;Zip;Paid;Day;At;Country\n";
    save(&server, "a.csv", format!("{header}1;1.234,5;01234;yes;13.03.2026;2026-03-13 10:00;NO\n"));
    save(&server, "b.json", r#"[{"id": 2, "unit price": 0.125, "extra": {"a": 1}}]"#);
    let create = ["load", "--create", "--key", "id", "orders", "a.csv", "b.json"];
    let printed = stdout(server.cli(&create));
    let types = "SELECT name, type, is_key FROM system.columns ORDER BY position";
    let expected = json!([
        ["id", "BIGINT", true],
        ["unit_price", "DECIMAL(18,3)", false],
        ["zip", "TEXT", false],
        ["paid", "BOOLEAN", false],
        ["day", "DATE", false],
        ["at", "TIMESTAMPTZ", false],
        ["country", "TEXT", false],
        ["extra", "JSON", false],
    ]);
    assert_eq!(server.sql(types), expected);
    let rows = json!([
        [1, "1234.500", "01234", true, "2026-03-13", "2026-03-13T10:00:00Z", "NO", null],
        [2, "0.125", null, null, null, null, null, {"a": 1}],
    ]);
    assert_eq!(server.sql("SELECT * FROM orders ORDER BY id"), rows);

    stdout(server.cli(&create));
    fails(server.cli(&["load", "--create", "--key", "zip", "orders", "a.csv"]), &["its key"]);
    server.sql("DROP TABLE orders");
    server.sql(printed.split_once(';').unwrap().0);
    assert_eq!(server.sql(types), expected);

    save(&server, "c.csv", "Hosts\nip,kg,n\n192.168.100.101,1.250,1\n");
    stdout(server.cli(&["load", "--create", "hosts", "c.csv"]));
    assert_eq!(server.sql("SELECT * FROM hosts"), json!([["192.168.100.101", "1.250", 1]]));

    save(&server, "d.csv", "name,,\nbob,x,y\n");
    let first_line = ["--skip-lines=0", "--unknown-fields=ignore"];
    stdout(server.cli(&[&["load", "--create", "names", "d.csv"], &first_line[..]].concat()));
    assert_eq!(server.sql("SELECT * FROM names"), json!([["bob"]]));

    save(&server, "typed", parquet(&batch(2.5)));
    let mut piped = server.command(BINARY);
    piped.args(["load", "--create", "typed", "-"]);
    stdout(piped.stdin(File::open(server.folder.path().join("typed")).unwrap()).output().unwrap());
    assert_eq!(server.sql("SELECT sum(k), sum(n) FROM typed"), json!([[6, 6.5]]));
}

#[test]
fn it_makes_no_table_from_what_is_in_doubt() {
    let server = Server::start();
    fails(server.cli(&["load", "t", "log"]), &["--create"]);
    for (file, cause) in [
        ("id,day\n1,03/04/2026\n", "date_order"),
        ("id;price\n1;1,234\n", "decimal"),
        ("key,price\n1,2\n", "--key names \"id\""),
    ] {
        save(&server, "a.csv", file);
        fails(server.cli(&["load", "--create", "--key", "id", "t", "a.csv"]), &[cause]);
    }
    for (file, cause) in [
        ("name,city,\nann,Oslo,x\nbob,Rome,y\n", "no name in the header"),
        ("tags\na;b\nc;d\n", "delimiter"),
        ("name,,\nbob,1,2\nal,3,4\n", "header"),
        ("item;price, net\nbolt;1,50\nnut;2,50\n", "either ',' or ';'"),
        ("id,sizes\n1,\"38,40\"\n", "decimal"),
        ("id\tprice\tsizes\n1\t9.50\t38,40\n", "decimal"),
        ("id,Name,name\n1,a,b\n", "twice"),
        ("a,b\nfirst,1,2\nsecond,3,4\n", "skip_lines"),
    ] {
        save(&server, "a.csv", file);
        fails(server.cli(&["load", "--create", "t", "a.csv"]), &[cause]);
    }
    for (name, scale) in [("narrow", 2), ("wide", 4)] {
        let prices = Decimal128Array::from(vec![1234]).with_precision_and_scale(9, scale).unwrap();
        let prices = RecordBatch::try_from_iter([("price", Arc::new(prices) as _)]).unwrap();
        save(&server, name, parquet(&prices));
    }
    save(&server, "a.csv", "price\n0.1234\n");
    for other in ["wide", "a.csv"] {
        fails(server.cli(&["load", "--create", "t", "narrow", other]), &["price", "CREATE TABLE"]);
    }
    assert_eq!(server.sql("SELECT name FROM system.tables"), json!([]));
}
