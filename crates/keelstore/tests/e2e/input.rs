//! The write route, in each format.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, DictionaryArray, Float64Array, Int32Array, RecordBatch, TimestampNanosecondArray,
};
use arrow::datatypes::Int8Type;
use arrow::ipc::writer::StreamWriter;
use parquet::arrow::ArrowWriter;
use serde_json::json;

use crate::support::file_source::gzip;
use crate::support::server::{ARROW, NDJSON, PARQUET, Server};

pub const TABLE: &str = "CREATE TABLE t (k BIGINT PRIMARY KEY, a TEXT MERGE LAST, b TEXT MERGE LAST, at TIMESTAMPTZ, n SMALLINT)";

/// Returns three records whose types and letter case differ from the table's columns. The second
/// record has this `n`.
pub fn batch(n: f64) -> RecordBatch {
    let columns: [(&str, ArrayRef); 4] = [
        ("K", Arc::new(Int32Array::from(vec![1, 2, 3]))),
        (
            "a",
            Arc::new(DictionaryArray::<Int8Type>::from_iter([Some("x,\n\"y\""), Some(""), None])),
        ),
        ("at", Arc::new(TimestampNanosecondArray::from(vec![1_772_618_460_000_000_000; 3]))),
        ("n", Arc::new(Float64Array::from(vec![1.0, n, 3.0]))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

pub fn parquet(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

/// [`batch`] in every format.
pub fn bodies(n: f64) -> [(&'static str, Vec<u8>); 5] {
    let records = [(1, json!("x,\n\"y\""), 1.0), (2, json!(""), n), (3, json!(null), 3.0)];
    let records =
        records.map(|(k, a, n)| json!({"K": k, "a": a, "at": 1_772_618_460_000_i64, "n": n}));
    let csv = format!(
        "\u{feff}K, a ,at,n\r\n1,\"x,\n\"\"y\"\"\",1772618460000,1\r\n2,\"\",2026-03-04 10:01:00,{n}\r\n\r\n3,,1772618460000,3"
    );
    let mut stream = StreamWriter::try_new(Vec::new(), &batch(n).schema()).unwrap();
    stream.write(&batch(n)).unwrap();
    [
        (NDJSON, records.each_ref().map(ToString::to_string).join("\n").into()),
        ("application/json; charset=utf-8", serde_json::to_vec_pretty(&records).unwrap()),
        ("text/csv", csv.into()),
        (ARROW, stream.into_inner().unwrap()),
        (PARQUET, parquet(&batch(n))),
    ]
}

pub fn with_table() -> Server {
    let server = Server::start();
    server.sql(TABLE);
    server
}

#[test]
fn every_format_gives_the_same_rows_and_tells_absent_from_null() {
    let server = with_table();
    for (content_type, body) in bodies(2.0) {
        server.sql("TRUNCATE t");
        server.sql("INSERT INTO t (k, a, b) VALUES (3, 'replaced', 'kept')");
        assert_eq!(server.write("t", content_type, body).ok()["rows"], 3);
        let at = "2026-03-04T10:01:00Z";
        let expected =
            json!([[1, "x,\n\"y\"", null, at, 1], [2, "", null, at, 2], [3, null, "kept", at, 3]]);
        assert_eq!(server.sql("SELECT * FROM t ORDER BY k"), expected, "{content_type}");
    }
}

#[test]
fn a_bad_value_is_named_and_fails_the_whole_write_unless_it_is_skipped() {
    let server = with_table();
    for (content_type, body) in bodies(40000.0) {
        server
            .write("t", content_type, &body)
            .fails(400, &["record 2", "column \"n\"", "40000", "out of range"]);
        assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[0]]));
        let answer = server.write("t?on_error=skip", content_type, &body).ok();
        assert_eq!((&answer["rows"], &answer["rejected"]), (&json!(2), &json!(1)));
        assert_eq!(server.sql("SELECT k FROM t ORDER BY k"), json!([[1], [3]]));
        server.sql("TRUNCATE t");
    }
    let rejects = "SELECT count(*) FROM system.rejects WHERE origin = 'write, record 2' AND record LIKE '%40000%'";
    assert_eq!(server.sql(rejects), json!([[5]]));
}

#[test]
fn a_bad_record_after_many_stored_entries_still_leaves_nothing() {
    let server = with_table();
    let csv: String = (0..140_000).map(|k| format!("{k}\n")).collect();
    server.write("t", "text/csv", format!("k\n{csv}x\n")).fails(400, &["record 140001"]);
    assert_eq!(server.sql("SELECT position, rows FROM system.tables"), json!([[0, 0]]));
    let files =
        || std::fs::read_dir(server.folder.path().join("data/store/tables")).unwrap().count();
    crate::support::server::eventually("its files are gone", || (files() == 0).then_some(()));
}

#[test]
fn records_keep_their_order_and_their_numbers_when_a_body_is_decoded_in_parts() {
    let server = with_table();
    let pad = " ".repeat(1000);
    let line = |n| match n {
        700 | 1900 => "{\"k\":\"bad\"}\n".to_owned(),
        _ => format!("{{\"k\":{},\"n\":{n}{pad}}}\n", n % 2),
    };
    let body: String = (1..=2000).map(line).collect();
    server.write("t", NDJSON, &body).fails(400, &["record 700"]);
    assert_eq!(server.write("t?on_error=skip", NDJSON, &body).ok()["rows"], 1998);
    assert_eq!(server.sql("SELECT n FROM t ORDER BY k"), json!([[2000], [1999]]));
    assert_eq!(
        server.sql("SELECT origin FROM system.rejects ORDER BY length(origin)"),
        json!([["write, record 700"], ["write, record 1900"]])
    );
}

#[test]
fn options_change_how_records_are_read() {
    let server = with_table();
    server
        .write("t", NDJSON, r#"{"k":1,"colour":1}"#)
        .fails(400, &["record 1", "colour", "unknown_fields"]);
    server.write("t", "text/csv", "k,colour\n1,1").fails(400, &["header", "colour"]);
    server
        .write(
            "t?unknown_fields=ignore&null=NA&epoch=s",
            "text/csv",
            "k,colour,a,b,at\n1,1,NA,\"NA\",60",
        )
        .ok();
    assert_eq!(server.sql("SELECT a, b, at FROM t"), json!([[null, "NA", "1970-01-01T00:01:00Z"]]));

    server
        .post(
            "/v1/tables/t/rows",
            &[("Content-Type", "text/csv"), ("Content-Encoding", "gzip")],
            &gzip(b"k,_op\n1,delete\n"),
        )
        .ok();
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[0]]));
}
