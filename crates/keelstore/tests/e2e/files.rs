//! Which files a source reads, and how.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use arrow::ipc::writer::FileWriter;
use serde_json::json;

use crate::input::{TABLE, batch, bodies};
use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL, gzip, serve};
use crate::support::server::Server;

/// A file that adds `n` to one key.
fn adding(n: i64) -> String {
    format!("k,n\n1,{n}\n")
}

fn local() -> FileSourceFixture {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture
}

#[test]
fn every_format_and_compression_gives_the_same_rows() {
    let mut arrow_file = FileWriter::try_new(Vec::new(), &batch(2.0).schema()).unwrap();
    arrow_file.write(&batch(2.0)).unwrap();
    let formats = ["ndjson", "json", "csv", "arrow", "parquet", "arrow"];
    let bodies = bodies(2.0).map(|(_, body)| body).into_iter().chain(arrow_file.into_inner());
    let files: Vec<_> = formats.into_iter().zip(bodies).collect();
    let rows = |copies: usize| {
        let at = "2026-03-04T10:01:00Z";
        json!([[1, "x,\n\"y\"", at, 1, copies], [2, "", at, 2, copies], [3, null, at, 3, copies]])
    };
    let counted = "SELECT k, a, at, n, count(*) FROM t GROUP BY k, a, at, n ORDER BY k";
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(&TABLE.replace(" PRIMARY KEY", "").replace(" MERGE LAST", ""));
        for (nth, (format, body)) in files.iter().enumerate() {
            fixture.put(&format!("in/{nth}/plain"), body.clone());
            fixture.put(&format!("in/{nth}/a b%20é.{format}.gz"), gzip(body));
            fixture
                .put(&format!("in/{nth}/x.{format}.zst"), zstd::encode_all(&body[..], 1).unwrap());
            fixture.read(&format!("in/{nth}/"), &format!(", format = '{format}'"));
        }
        assert_eq!(fixture.server.sql(counted), rows(18));
        fixture.read("in", "");
        assert_eq!(fixture.server.sql(counted), rows(36));
    }
}

#[test]
fn ignored_fields_are_counted_in_every_format() {
    let fixture = local();
    for (nth, (_, body)) in bodies(2.0).into_iter().enumerate() {
        fixture.put(&format!("in/{nth}"), body);
    }
    fixture.source("in/", ", unknown_fields = 'ignore'");
    fixture.expect(5, 30);
    let counted = "SELECT unknown_fields ->> 'at' FROM system.sources";
    assert_eq!(fixture.server.sql(counted), json!([["15"]]));
}

#[test]
fn new_files_are_read_once_in_order_and_hidden_ones_never() {
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        fixture.put("in/b/1.csv", "k,n,a\n1,1,second\n");
        fixture.put("in/a.csv", "k,n,a\n1,10,first\n");
        for other in ["in/.a.csv", "in/_SUCCESS", "in/_temporary/c.csv", "in/b/.c", "inn/c.csv"] {
            fixture.put(other, adding(1_000_000));
        }
        fixture.source("in", "");
        fixture.expect(2, 11);
        assert_eq!(fixture.server.sql("SELECT a FROM t"), json!([["second"]]));

        fixture.put("in/0-sorts-first.csv", adding(100));
        fixture.expect(3, 111);

        fixture.server.sql("ALTER SOURCE s PAUSE");
        fixture.put("in/c.csv", adding(1000));
        let status = fixture.server.sql("SELECT partition, state, lag FROM system.sources");
        assert_eq!(status, json!([[null, "paused", 1]]));
        fixture.server.sql("ALTER SOURCE s RESUME");
        fixture.expect(4, 1111);

        fixture.server.sql("DROP SOURCE s");
        fixture.read("in/_temporary/c.csv", "");
        assert_eq!(fixture.server.sql(TOTAL), json!([[1_001_111]]), "a URL can name one file");
    }
}

#[test]
fn a_file_is_not_taken_while_it_is_empty() {
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        fixture.put("in/a.csv", "");
        fixture.put("in/b.csv", adding(1));
        fixture.source("in/", "");
        fixture.server.wait_for(TOTAL, json!([[1]]));
        fixture.put("in/a.csv", adding(10));
        fixture.expect(2, 11);
    }
}

#[test]
fn start_stop_and_reset_go_by_when_a_file_was_modified() {
    let fixture = local();
    let put_on = |day: u64, n| {
        let name = format!("in/{day}.csv");
        fixture.put(&name, adding(n));
        let time = SystemTime::UNIX_EPOCH + Duration::from_hours(24 * (day - 1));
        File::open(fixture.path(&name)).unwrap().set_modified(time).unwrap();
    };
    for (day, n) in [(1, 1), (2, 10), (3, 100)] {
        put_on(day, n);
    }
    fixture.source("in/", ", start = '1970-01-02', stop = '1970-01-03'");
    assert_eq!(fixture.outcome(), None);
    fixture.expect(1, 10);

    fixture.server.sql("ALTER SOURCE s SET (stop = 'latest')");
    fixture.server.sql("ALTER SOURCE s RESUME");
    assert_eq!(fixture.outcome(), None);
    fixture.expect(2, 110);

    let fails = |sql, part| fixture.server.try_sql(sql, json!([])).fails(400, &[part]);
    fails("ALTER SOURCE s RESET TO EARLIEST", "FORCE");
    fails("ALTER SOURCE s RESET TO TIMESTAMP '1970-01-03'", "FORCE");
    fails(r#"ALTER SOURCE s RESET TO OFFSETS '{"0": 1}'"#, "no offsets");
    fails("ALTER SOURCE s SET (url = 'other/')", "url cannot be altered");
    fixture.server.sql("ALTER SOURCE s RESET TO TIMESTAMP '1970-01-03' FORCE");
    fixture.expect(1, 210);
    fixture.server.sql("ALTER SOURCE s RESET TO EARLIEST FORCE");
    assert_eq!(fixture.outcome(), None);
    fixture.expect(3, 321);

    put_on(4, 1_000_000);
    fixture.server.sql("ALTER SOURCE s RESET TO LATEST");
    assert_eq!(fixture.outcome(), None);
    fixture.expect(3, 321);
}

#[test]
fn a_source_that_starts_at_the_latest_reads_only_later_files() {
    let fixture = local();
    fixture.put("in/old.csv", adding(1));
    fixture.source("in/", ", start = 'latest'");
    // Set the modification time explicitly: the file system's clock can trail the server's by a
    // tick.
    fixture.put("in/.new", adding(10));
    File::open(fixture.path("in/.new")).unwrap().set_modified(SystemTime::now()).unwrap();
    fs::rename(fixture.path("in/.new"), fixture.path("in/new.csv")).unwrap();
    fixture.expect(1, 10);
}

#[test]
fn a_transform_is_previewed_and_then_applied_to_each_record() {
    let fixture = local();
    fixture.put("in/1.csv", "id,cents,note\n1,200,NA\n2,-5,x\n3,0,y\n");
    fixture
        .put("in/2.json", r#"[{"id": 4, "cents": "many"}, {"id": 1, "cents": 50, "note": "z"}]"#);
    fixture.server.sql(
        "CREATE SOURCE s INTO t FROM FILES (id INT, cents INT, note TEXT)
         WITH (url = 'in/', null = 'NA', on_error = 'skip', paused = 'true')
         AS SELECT id AS k, 1000 / cents AS n, upper(note) AS a WHERE cents >= 0",
    );
    let preview = fixture.server.sql("PREVIEW SOURCE s");
    let [first, zero, many, last] = &preview.as_array().unwrap()[..] else { panic!("{preview}") };
    assert_eq!(*first, json!([r#"file "1.csv", record 1"#, "upsert", 1, 5, null, null]));
    assert_eq!(*last, json!([r#"file "2.json", record 2"#, "upsert", 1, 20, "Z", null]));
    assert!(zero[5].as_str().unwrap().contains("zero"), "{zero}");
    assert!(many[5].as_str().unwrap().contains("many"), "{many}");
    assert_eq!(fixture.server.sql("PREVIEW SOURCE s LIMIT 1"), json!([first]));
    assert_eq!(fixture.server.sql("SELECT position FROM system.tables"), json!([[0]]));

    fixture.server.sql("ALTER SOURCE s RESUME");
    fixture.expect(2, 25);
    assert_eq!(
        fixture.server.sql("SELECT origin FROM system.rejects ORDER BY origin"),
        json!([[r#"source s, file "1.csv", record 3"#], [r#"source s, file "2.json", record 1"#]])
    );
    assert_eq!(fixture.server.sql("PREVIEW SOURCE s"), json!([]));
}

/// Checks that neither a source nor COPY may use the URL.
#[track_caller]
fn expect_refused(server: &Server, url: &str, why: &str) {
    let source = format!("CREATE SOURCE s INTO t FROM FILES WITH (url = '{url}')");
    for sql in [source, format!("COPY t TO '{url}' (FORMAT csv)")] {
        server.try_sql(&sql, json!([])).fails(400, &[why]);
    }
}

#[test]
fn no_path_leads_out_of_the_folder() {
    let fixture = local();
    // This folder is outside `--files`, but its name starts with the name of that folder.
    let outside = fixture.server.folder.path().join("lakeside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("x.csv"), adding(1_000_000)).unwrap();
    fixture.put("in/a.csv", adding(1));
    fixture.put("other/b.csv", adding(10));
    symlink(&outside, fixture.path("in/folder")).unwrap();
    symlink(outside.join("x.csv"), fixture.path("in/file.csv")).unwrap();
    symlink("../other/b.csv", fixture.path("in/inside.csv")).unwrap();
    let absolute = outside.join("x.csv").display().to_string();
    for url in [
        "../lakeside/x.csv",
        "in/../../lakeside/new.csv",
        "missing/../../lakeside/x.csv",
        "in/folder/x.csv",
        "in/folder/new/new.csv",
        "in/file.csv",
        &absolute,
        &format!("file://{absolute}"),
    ] {
        expect_refused(&fixture.server, url, "--files");
    }
    expect_refused(&fixture.server, "ftp://127.0.0.1/x.csv", "s3://");

    fixture.read(fixture.path("in").to_str().unwrap(), "");
    assert_eq!(fixture.server.sql(TOTAL), json!([[11]]));

    symlink(outside.join("new.csv"), fixture.path("dangling.csv")).unwrap();
    fixture.server.sql("COPY t TO 'dangling.csv'");
    assert!(!fixture.path("dangling.csv").is_symlink());
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(absolute).unwrap(), adding(1_000_000));
}

#[test]
fn a_wildcard_is_refused_and_does_not_pass_for_no_files() {
    for fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        expect_refused(&fixture.server, &fixture.url("in/*.csv"), "wildcard");
    }
}

#[test]
fn local_paths_need_the_flag_and_never_reach_the_servers_own_data() {
    let server = Server::with_table_t();
    expect_refused(&server, "x.csv", "without --files");

    let server = Server::with(&["serve", "--data", "data", "--files", "."]);
    server.sql(SUMS);
    expect_refused(&server, "data/x.csv", "--files");
}

#[test]
fn an_endpoint_without_tls_is_refused_with_the_variable_that_allows_it() {
    let endpoint = "AWS_ENDPOINT=http://127.0.0.1:1";
    let server = serve(&[endpoint, "AWS_ACCESS_KEY_ID=a", "AWS_SECRET_ACCESS_KEY=b"], &[]);
    for sql in ["SHOW BACKUPS IN 's3://lake/b'", "COPY (SELECT 1) TO 's3://lake/one.csv'"] {
        server.try_sql(sql, json!([])).fails(503, &["AWS_ALLOW_HTTP=true"]);
    }
}
