//! Files that a source cannot read to their end.

use serde_json::json;

use crate::input::{batch, parquet};
use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL, gzip, padded};
use crate::support::programs::stdout;

/// Waits for a failure whose error contains these parts, and returns the statements that it
/// suggests.
#[track_caller]
fn advice(fixture: &FileSourceFixture, parts: &[&str]) -> String {
    let error = fixture.outcome().expect("the source fails");
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    error[error.find("ALTER SOURCE").unwrap()..].to_owned()
}

fn follow(fixture: &FileSourceFixture, advice: &str) {
    stdout(fixture.server.cli(&["sql", "-c", advice]));
}

fn origins(fixture: &FileSourceFixture) -> serde_json::Value {
    fixture.server.sql("SELECT origin FROM system.rejects ORDER BY origin")
}

#[test]
fn a_bad_record_stops_the_source_right_before_it_until_the_advice_is_followed() {
    let mut fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    // The bad record is in the file's second piece.
    fixture.put("in/a.ndjson", padded(5) + "{\"k\":1,\"n\":\"x\"}\n{\"k\":1,\"n\":10000}\n");
    fixture.put("in/b.csv", "k,n\n1,y\n1,100000\n");
    fixture.source("in/", "");
    let parts = [r#"file "a.ndjson", record 5121"#, r#"column "n""#, r#""x""#];
    advice(&fixture, &parts);
    assert_eq!(fixture.server.sql(TOTAL), json!([[5120]]));

    fixture.server.crash_and_restart();
    let preview = fixture.server.sql("PREVIEW SOURCE s LIMIT 2");
    assert_eq!(preview[0][0], parts[0]);
    assert_eq!(preview[1][3], 10000);
    fixture.server.sql("ALTER SOURCE s RESUME");
    let advice = advice(&fixture, &parts);
    assert_eq!(origins(&fixture), json!([]));

    follow(&fixture, &advice);
    fixture.expect(2, 115_120);
    assert_eq!(
        fixture.server.sql("SELECT origin, record FROM system.rejects ORDER BY origin"),
        json!([
            [r#"source s, file "a.ndjson", record 5121"#, r#"{"k":1,"n":"x"}"#],
            [r#"source s, file "b.csv", record 1"#, "1,y"]
        ])
    );
}

#[test]
fn a_damaged_file_can_be_replaced_or_skipped() {
    let half = |bytes: Vec<u8>| bytes[..bytes.len() / 2].to_vec();
    let damaged = [
        ("a.parquet", half(parquet(&batch(2.0)))),
        ("b.csv.gz", half(gzip(b"k,n\n1,1000\n2,1000\n"))),
        ("c.csv.zst", half(zstd::encode_all(&b"k,n\n1,1000\n2,1000\n"[..], 1).unwrap())),
        ("d.csv", b"k,n,a\n1,1000,x\n2,1000,\"never closed\n".to_vec()),
        ("e.json", br#"[{"k": 1, "n": 1000}, {"k""#.to_vec()),
        ("f.csv", b"k~n\n1~1000\n".to_vec()),
    ];
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        for (name, bytes) in &damaged {
            fixture.put(&format!("in/{name}"), bytes.clone());
        }
        fixture.put("in/z.csv", "k,n\n1,10\n");
        fixture.source("in/", "");
        advice(&fixture, &[r#"file "a.parquet""#, "Parquet"]);

        fixture.put("in/a.parquet", parquet(&batch(2.0)));
        fixture.server.sql("ALTER SOURCE s RESUME");
        let advice = advice(&fixture, &[r#"file "b.csv.gz""#]);
        assert_eq!(fixture.server.sql(TOTAL), json!([[6]]));

        follow(&fixture, &advice);
        fixture.expect(7, 16);
        let skipped = damaged[1..].iter().map(|(name, _)| [format!("source s, file {name:?}")]);
        assert_eq!(origins(&fixture), json!(skipped.collect::<Vec<_>>()));
    }
}

#[test]
fn a_file_of_another_kind_is_named_and_gives_no_rows() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql("CREATE TABLE t (id BIGINT, name TEXT)");
    fixture.put("a.csv", "id,name\n1,x\n");
    fixture.put("other.parquet", parquet(&batch(2.0)));
    let tar = ["-czf", "lake/a.tar.gz", "-C", "lake", "a.csv"];
    stdout(fixture.server.command("tar").args(tar).output().unwrap());
    for (name, why) in [("other.parquet", "none of the"), ("a.tar.gz", "tar archive")] {
        fixture.source(name, ", stop = 'latest'");
        advice(&fixture, &[name, why]);
        fixture.server.sql("DROP SOURCE s");
    }
    assert_eq!(fixture.server.sql("SELECT count(*) FROM t"), json!([[0]]));
}

#[test]
fn a_file_that_changes_while_it_is_half_read_is_not_read_on() {
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        fixture.put("in/a.csv", "k,n\n1,1\n1,x\n1,1000\n");
        fixture.put("in/b.csv", "k,n\n1,10\n");
        fixture.source("in/", "");
        advice(&fixture, &["record 2"]);

        fixture.put("in/a.csv", "k,n\n1,1000\n1,1000\n1,1000\n");
        fixture.server.sql("ALTER SOURCE s RESUME");
        let advice = advice(&fixture, &[r#"file "a.csv""#, "changed", "after 1 record"]);
        assert_eq!(fixture.server.sql(TOTAL), json!([[1]]));

        follow(&fixture, &advice);
        fixture.expect(2, 11);
        assert_eq!(origins(&fixture), json!([[r#"source s, file "a.csv""#]]));
    }
}

#[test]
fn a_half_read_file_that_a_reset_passes_over_still_counts_as_read() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.put("in/a.csv", "k,n\n1,1\n1,x\n1,1000\n");
    fixture.source("in/", "");
    advice(&fixture, &["record 2"]);
    fixture.server.sql("ALTER SOURCE s RESET TO LATEST");
    fixture.expect(1, 1);
    fixture.server.try_sql("ALTER SOURCE s RESET TO EARLIEST", json!([])).fails(400, &["FORCE"]);
}

#[test]
fn a_piece_with_more_bad_records_than_one_commit_takes_loses_no_good_one() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    let bad = "x\n".repeat(70_000);
    fixture.put("in/a.csv", format!("k,n\n1,1\n{bad}1,10\n{bad}1,100\n"));
    fixture.source("in/", ", on_error = 'skip'");
    fixture.expect(1, 111);
    let rejects = "SELECT count(*), count(DISTINCT origin) FROM system.rejects";
    assert_eq!(fixture.server.sql(rejects), json!([[140_000, 140_000]]));
}
