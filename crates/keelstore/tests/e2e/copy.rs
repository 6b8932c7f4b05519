//! COPY … TO, to a local folder and to S3.

use std::fs;

use arrow::datatypes::{DataType, TimeUnit};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::json;

use crate::support::fault_proxy::FaultProxy;
use crate::support::file_source::{FileSourceFixture, SUMS};
use crate::support::s3::Store;
use crate::support::server::NDJSON;

const FORMATS: [&str; 3] = ["parquet", "csv", "ndjson"];

/// Each type, with two of its extreme values.
const VALUES: [(&str, &str, &str); 14] = [
    ("BOOLEAN", "true", "false"),
    ("SMALLINT", "-32768", "32767"),
    ("INT", "-2147483648", "2147483647"),
    ("BIGINT", "-9223372036854775808", "9223372036854775807"),
    ("REAL", "1.1754944e-38", r#""NaN""#),
    ("DOUBLE PRECISION", "0.30000000000000004", r#""-Infinity""#),
    ("DECIMAL(38,10)", "-9999999999999999999999999999.9999999999", "0.0000000001"),
    ("TEXT", r#""""#, r#"" é,\"\\x00\"\r\nNULL ""#),
    ("BYTEA", r#""\\x""#, r#""\\x00ff2c0a""#),
    (
        "UUID",
        r#""00000000-0000-0000-0000-000000000000""#,
        r#""f81d4fae-7dec-11d0-a765-00a0c91e6bf6""#,
    ),
    ("DATE", r#""0001-01-01""#, r#""9999-12-31""#),
    ("TIMESTAMP", r#""0001-01-01 00:00:00""#, r#""9999-12-31 23:59:59.999999""#),
    ("TIMESTAMPTZ", r#""1969-12-31T23:59:59.000001Z""#, r#""2262-04-12T00:00:00+05:30""#),
    ("JSON", r#"{"a":[1.10,null,"\n"]}"#, r#""text""#),
];

#[test]
fn every_type_comes_back_from_every_format() {
    let (mut columns, mut records) = (String::new(), [0, 1, 2].map(|k| format!("{{\"k\":{k}")));
    for (nth, (ty, a, b)) in VALUES.iter().enumerate() {
        columns += &format!(", v{nth} {ty}, l{nth} {ty}[]");
        records[0] += &format!(r#","v{nth}":{a},"l{nth}":[{a},null,{b}]"#);
        records[1] += &format!(r#","v{nth}":{b},"l{nth}":[]"#);
    }
    for fixture in FileSourceFixture::both() {
        let server = &fixture.server;
        server.sql(&format!("CREATE TABLE original (k INT PRIMARY KEY{columns})"));
        server.sql("CREATE TABLE t (LIKE original)");
        server.write("original", NDJSON, records.join("}\n") + "}").ok();
        let expected = server.sql("SELECT * FROM original ORDER BY k");
        for format in FORMATS {
            let name = format!("out/all.{format}");
            assert_eq!(
                server.sql(&format!("COPY original TO '{}'", fixture.url(&name))),
                json!([[3]])
            );
            fixture.read(&name, ", unknown_fields = 'error'");
            assert_eq!(server.sql("SELECT * FROM t ORDER BY k"), expected, "{format}");
            server.sql("TRUNCATE t");
            server.sql("FLUSH TABLE original");
        }
    }
}

#[test]
fn a_file_holds_the_result_as_other_programs_expect_it() {
    let fixture = FileSourceFixture::local(&[]);
    let copy = |filter: &str, format: &str| {
        let query = "SELECT 1.50 AS d, '' AS e, NULL AS n, TIMESTAMPTZ '2026-03-04 05:06' AS at";
        fixture.server.sql(&format!("COPY ({query} WHERE {filter}) TO 'out' (FORMAT {format})"));
        Bytes::from(fixture.get("out").unwrap())
    };
    assert_eq!(copy("true", "csv"), "d,e,n,at\n1.50,\"\",,2026-03-04T05:06:00Z\n");
    let json = r#"{"d":"1.50","e":"","n":null,"at":"2026-03-04T05:06:00Z"}"#;
    assert_eq!(copy("true", "json"), format!("{json}\n"));
    assert_eq!(copy("false", "csv"), "d,e,n,at\n");
    assert_eq!(copy("false", "json"), "");
    for (filter, rows) in [("true", 1), ("false", 0)] {
        let file = ParquetRecordBatchReaderBuilder::try_new(copy(filter, "parquet")).unwrap();
        assert_eq!(file.metadata().file_metadata().num_rows(), rows);
        let at = DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
        assert_eq!(
            [0, 1, 3].map(|nth| file.schema().field(nth).data_type().clone()),
            [DataType::Decimal128(3, 2), DataType::Utf8, at]
        );
    }
}

/// Returns a query with 12 MB of results, which go to S3 as a multipart upload. The row `failing`
/// divides by zero, after the rows before it have been produced.
fn large(failing: i64) -> String {
    format!(
        "SELECT value AS k, 1 + 0 * (1 / (value - {failing})) AS n, repeat('x', 500) AS a \
         FROM range(25000)"
    )
}

#[test]
fn a_large_file_replaces_the_old_one_whole_or_not_at_all() {
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        fixture.put("out/old.csv", "old");
        let copy = |failing, name: &str| {
            let sql = format!("COPY ({}) TO '{}'", large(failing), fixture.url(name));
            fixture.server.try_sql(&sql, json!([]))
        };
        for name in ["out/old.csv", "out/new.parquet"] {
            copy(24_999, name).fails(400, &["zero"]);
        }
        assert_eq!(fixture.get("out/old.csv").unwrap(), b"old");
        assert_eq!(fixture.get("out/new.parquet"), None);
        if let Ok(files) = fs::read_dir(fixture.path("out")) {
            assert_eq!(files.count(), 1, "no hidden file is left either");
        }

        assert_eq!(copy(-1, "out/old.csv").ok()["rows"], json!([[25_000]]));
        fixture.source("out/", "");
        fixture.expect(1, 25_000);
    }
}

#[test]
fn a_copy_during_an_outage_fails_and_can_be_run_again() {
    let proxy = FaultProxy::to(&Store::shared().address);
    let fixture = FileSourceFixture::on_s3(&proxy.address);
    let sql = format!("COPY (SELECT 1 AS k) TO '{}'", fixture.url("out.csv"));
    proxy.break_after(0);
    fixture.server.try_sql(&sql, json!([])).fails(503, &["S3"]);
    proxy.restore();
    fixture.server.sql(&sql);
    assert_eq!(fixture.get("out.csv").unwrap(), b"k\n1\n");
}

#[test]
fn what_copy_cannot_do_is_refused_by_name() {
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        for (name, options, part) in [
            ("out/x", "", "FORMAT"),
            ("out/x", "(FORMAT xml)", "'parquet', 'csv'"),
            ("out/", "(FORMAT csv)", "is a folder"),
            ("out/x.csv.gz", "(FORMAT csv)", "compress"),
        ] {
            let sql = format!("COPY t TO '{}' {options}", fixture.url(name));
            fixture.server.try_sql(&sql, json!([])).fails(400, &[part]);
        }
        let sql = format!("COPY t FROM '{}'", fixture.url("x.csv"));
        fixture.server.try_sql(&sql, json!([])).fails(400, &["FROM FILES"]);
    }
}

#[test]
fn a_local_path_cannot_lead_through_a_file() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.put("a.csv", "k\n");
    fixture.server.try_sql("COPY (SELECT 1) TO 'a.csv/b.csv'", json!([])).fails(400, &["through"]);
}
