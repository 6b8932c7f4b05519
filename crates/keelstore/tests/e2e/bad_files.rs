//! Files that a source cannot read to their end.

use serde_json::json;

use crate::input::{batch, parquet};
use crate::support::lake::{Lake, SUMS, TOTAL, gzip, padded};
use crate::support::programs::stdout;

/// Waits for a failure that names these parts, and gives the statements that it offers.
#[track_caller]
fn advice(lake: &Lake, parts: &[&str]) -> String {
    let error = lake.outcome().expect("the source fails");
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    error[error.find("ALTER SOURCE").unwrap()..].to_owned()
}

fn follow(lake: &Lake, advice: &str) {
    stdout(lake.server.cli(&["sql", "-c", advice]));
}

fn origins(lake: &Lake) -> serde_json::Value {
    lake.server.sql("SELECT origin FROM system.rejects ORDER BY origin")
}

#[test]
fn a_bad_record_stops_the_source_right_before_it_until_the_advice_is_followed() {
    let mut lake = Lake::local(&[]);
    lake.server.sql(SUMS);
    // In the file's second piece.
    lake.put("in/a.ndjson", padded(5) + "{\"k\":1,\"n\":\"x\"}\n{\"k\":1,\"n\":10000}\n");
    lake.put("in/b.csv", "k,n\n1,y\n1,100000\n");
    lake.source("in/", "");
    let parts = [r#"file "a.ndjson", record 5121"#, r#"column "n""#, r#""x""#];
    advice(&lake, &parts);
    assert_eq!(lake.server.sql(TOTAL), json!([[5120]]));

    lake.server.crash_and_restart();
    let preview = lake.server.sql("PREVIEW SOURCE s LIMIT 2");
    assert_eq!(preview[0][0], parts[0]);
    assert_eq!(preview[1][3], 10000);
    lake.server.sql("ALTER SOURCE s RESUME");
    let advice = advice(&lake, &parts);
    assert_eq!(origins(&lake), json!([]));

    follow(&lake, &advice);
    lake.expect(2, 115_120);
    assert_eq!(
        lake.server.sql("SELECT origin, record FROM system.rejects ORDER BY origin"),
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
    for lake in Lake::both() {
        lake.server.sql(SUMS);
        for (name, bytes) in &damaged {
            lake.put(&format!("in/{name}"), bytes.clone());
        }
        lake.put("in/z.csv", "k,n\n1,10\n");
        lake.source("in/", "");
        advice(&lake, &[r#"file "a.parquet""#, "Parquet"]);

        lake.put("in/a.parquet", parquet(&batch(2.0)));
        lake.server.sql("ALTER SOURCE s RESUME");
        let advice = advice(&lake, &[r#"file "b.csv.gz""#]);
        assert_eq!(lake.server.sql(TOTAL), json!([[6]]));

        follow(&lake, &advice);
        lake.expect(7, 16);
        let skipped = damaged[1..].iter().map(|(name, _)| [format!("source s, file {name:?}")]);
        assert_eq!(origins(&lake), json!(skipped.collect::<Vec<_>>()));
    }
}

#[test]
fn a_file_of_another_kind_is_named_and_gives_no_rows() {
    let lake = Lake::local(&[]);
    lake.server.sql("CREATE TABLE t (id BIGINT, name TEXT)");
    lake.put("a.csv", "id,name\n1,x\n");
    lake.put("other.parquet", parquet(&batch(2.0)));
    let tar = ["-czf", "lake/a.tar.gz", "-C", "lake", "a.csv"];
    stdout(lake.server.command("tar").args(tar).output().unwrap());
    for (name, why) in [("other.parquet", "none of the"), ("a.tar.gz", "tar archive")] {
        lake.source(name, ", stop = 'latest'");
        advice(&lake, &[name, why]);
        lake.server.sql("DROP SOURCE s");
    }
    assert_eq!(lake.server.sql("SELECT count(*) FROM t"), json!([[0]]));
}

#[test]
fn a_file_that_changes_while_it_is_half_read_is_not_read_on() {
    for lake in Lake::both() {
        lake.server.sql(SUMS);
        lake.put("in/a.csv", "k,n\n1,1\n1,x\n1,1000\n");
        lake.put("in/b.csv", "k,n\n1,10\n");
        lake.source("in/", "");
        advice(&lake, &["record 2"]);

        lake.put("in/a.csv", "k,n\n1,1000\n1,1000\n1,1000\n");
        lake.server.sql("ALTER SOURCE s RESUME");
        let advice = advice(&lake, &[r#"file "a.csv""#, "changed", "after 1 record"]);
        assert_eq!(lake.server.sql(TOTAL), json!([[1]]));

        follow(&lake, &advice);
        lake.expect(2, 11);
        assert_eq!(origins(&lake), json!([[r#"source s, file "a.csv""#]]));
    }
}

#[test]
fn a_half_read_file_that_a_reset_passes_over_still_counts_as_read() {
    let lake = Lake::local(&[]);
    lake.server.sql(SUMS);
    lake.put("in/a.csv", "k,n\n1,1\n1,x\n1,1000\n");
    lake.source("in/", "");
    advice(&lake, &["record 2"]);
    lake.server.sql("ALTER SOURCE s RESET TO LATEST");
    lake.expect(1, 1);
    lake.server.try_sql("ALTER SOURCE s RESET TO EARLIEST", json!([])).fails(400, &["FORCE"]);
}

#[test]
fn a_piece_with_more_bad_records_than_one_commit_takes_loses_no_good_one() {
    let lake = Lake::local(&[]);
    lake.server.sql(SUMS);
    let bad = "x\n".repeat(70_000);
    lake.put("in/a.csv", format!("k,n\n1,1\n{bad}1,10\n{bad}1,100\n"));
    lake.source("in/", ", on_error = 'skip'");
    lake.expect(1, 111);
    let rejects = "SELECT count(*), count(DISTINCT origin) FROM system.rejects";
    assert_eq!(lake.server.sql(rejects), json!([[140_000, 140_000]]));
}
