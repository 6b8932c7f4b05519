//! S3's rarer answers, and files that change behind a source.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use serde_json::json;

use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL, serve_with_s3};
use crate::support::s3::{SECRET, Store};
use crate::support::s3_front;
use crate::support::sources::{expect_rejects, failure};

const ONE: &str = "k,n\n1,1\n";

#[test]
fn a_key_with_two_slashes_is_read_and_an_archived_object_is_named() {
    Store::shared().put("odd/in/a/b.csv", ONE.into());
    Store::shared().put("odd/in/z.csv", ONE.into());
    // SeaweedFS keeps no key with two slashes, but it serves one, and checks its signature.
    let object = |key| {
        format!(
            "<Contents><Key>odd/in/{key}</Key><Size>8</Size><LastModified>2026-03-04T10:00:00Z</LastModified></Contents>"
        )
    };
    let listing = format!(
        "<ListBucketResult>{}</ListBucketResult>",
        ["a//b.csv", "cold.csv", "z.csv"].map(object).concat()
    );
    let front = s3_front::start(move |request| match request {
        _ if request.contains("list-type=") => Some((200, listing.clone())),
        _ if request.contains("cold.csv") => {
            Some((403, "<Error><Code>InvalidObjectState</Code></Error>".to_owned()))
        }
        _ => None,
    });
    let server = serve_with_s3(&front, SECRET);
    server.sql(SUMS);
    server.sql(
        "CREATE SOURCE s INTO t FROM FILES WITH (url = 's3://lake/odd/in/', on_error = 'skip')",
    );
    server.wait_for(TOTAL, json!([[2]]));
    expect_rejects(&server, &["archived"]);
}

#[test]
fn a_conflict_from_s3_is_not_taken_for_a_stored_backup() {
    let conflicts = Arc::new(AtomicI32::new(0));
    let left = conflicts.clone();
    let fixture = FileSourceFixture::on_s3(&s3_front::start(move |request| {
        let conflict = (409, "<Error><Code>ConditionalRequestConflict</Code></Error>".to_owned());
        (request.starts_with("PUT") && left.fetch_sub(1, SeqCst) > 0).then_some(conflict)
    }));
    let (server, url) = (&fixture.server, fixture.url("backup"));
    server.sql(SUMS);
    // TRUNCATE makes each backup replace the files of the one before it.
    for (n, count, kept) in [(1, 0, 1), (2, 1, 2), (3, i32::MAX, 2)] {
        server.sql("TRUNCATE t");
        server.sql(&format!("INSERT INTO t (k, n) VALUES (1, {n})"));
        conflicts.store(count, SeqCst);
        let answer = server.try_sql(&format!("BACKUP TABLE t TO '{url}'"), json!([]));
        assert_eq!(answer.status, if n == kept { 200 } else { 503 }, "{}", answer.text());
        server.sql(&format!("RESTORE TABLE r{n} FROM '{url}'"));
        assert_eq!(server.sql(&format!("SELECT n FROM r{n}")), json!([[kept]]));
    }
}

#[test]
fn a_source_that_starts_at_the_latest_reads_an_object_of_the_same_second() {
    let fixture = FileSourceFixture::on_s3(&Store::shared().address);
    fixture.server.sql(SUMS);
    fixture.put("in/before.csv", ONE);
    fixture.source("in/", ", start = 'latest'");
    fixture.put("in/after.csv", "k,n\n1,5\n");
    fixture.expect(1, 5);
}

#[test]
fn a_file_that_changes_after_it_was_read_is_reported_once() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.put("in/a.csv", ONE);
    fixture.source("in/", "");
    fixture.expect(1, 1);
    fixture.put("in/a.csv", "k,n\n1,1\n2,1\n");
    assert!(failure(&fixture.server).contains("\"a.csv\": it has changed since it was read"));
    fixture.put("in/b.csv", ONE);
    fixture.server.sql("ALTER SOURCE s RESUME");
    fixture.expect(2, 2);
}

#[test]
fn a_bounded_source_that_finds_no_file_fails() {
    let fixture = FileSourceFixture::on_s3(&Store::shared().address);
    fixture.server.sql(SUMS);
    fixture.source("misspelt/", ", stop = 'latest'");
    assert!(fixture.outcome().unwrap().contains("there is no file at"));
}
