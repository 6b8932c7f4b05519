//! BACKUP and RESTORE, under `--files` and on S3.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::fault_proxy::FaultProxy;
use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL, serve_with_s3};
use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::replication::{
    contents, create_every_kind, expect_to_merge_alike, send_events,
};
use crate::support::s3::{SECRET, Store};
use crate::support::server::Server;

/// Backs `t` up. Returns the backup's position and the number of rows uploaded.
fn back_up(fixture: &FileSourceFixture) -> Value {
    let done = fixture
        .server
        .sql(&format!("BACKUP TABLE t TO '{}' WITH (keep = '0s')", fixture.url("backup")));
    json!([done[0][0], done[0][1]])
}

fn add(server: &Server, keys: u32) {
    server.sql(&format!("INSERT INTO t (k, n) SELECT value, 1 FROM range({keys})"));
}

fn restored_total(fixture: &FileSourceFixture) -> Value {
    fixture.server.sql("DROP TABLE IF EXISTS r");
    fixture.server.sql(&format!("RESTORE TABLE r FROM '{}'", fixture.url("backup")));
    fixture.server.sql("SELECT sum(n) FROM r")[0][0].take()
}

fn files(fixture: &FileSourceFixture) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(fixture.path("backup")).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

#[test]
fn every_kind_of_table_moves_from_one_machine_to_a_cluster() {
    let (fixture, database) =
        (FileSourceFixture::on_s3(&Store::shared().address), PostgreSQL::start());
    let nodes = Cluster::new(&database, Store::shared()).nodes(["a", "b"]);
    for table in create_every_kind(&fixture.server) {
        let url = fixture.url(table);
        for seed in 0..2 {
            send_events(&fixture.server, table, seed);
            fixture.server.sql(&format!("BACKUP TABLE {table} TO '{url}'"));
        }
        nodes[0]
            .sql(&format!("RESTORE TABLE {table} FROM '{url}' WITH (shards = 7, replicas = 2)"));
        assert_eq!(contents(&nodes[1], table), contents(&fixture.server, table));
        assert_eq!(nodes[1].sql(&format!("CHECK TABLE {table}")).as_array().unwrap().len(), 14);
        expect_to_merge_alike(&fixture.server, &nodes[1], table);
    }
    assert_eq!(nodes[1].sql("SELECT * FROM system.replications"), json!([]));
}

#[test]
fn a_repeated_backup_uploads_only_what_is_new() {
    for fixture in FileSourceFixture::both() {
        let server = &fixture.server;
        server.sql(SUMS);
        assert_eq!((back_up(&fixture), restored_total(&fixture)), (json!([0, 0]), Value::Null));
        add(server, 1000);
        assert_eq!(back_up(&fixture), json!([1, 1000]));
        server.sql("COMPACT TABLE t");
        assert_eq!(back_up(&fixture), json!([1, 0]));
        add(server, 10);
        server.sql("DELETE FROM t WHERE k = 999");
        server.sql("ALTER TABLE t DROP COLUMN a");
        assert_eq!((back_up(&fixture), restored_total(&fixture)), (json!([4, 11]), json!(1009)));
        assert_eq!(contents(server, "r"), contents(server, "t"));

        server.sql("TRUNCATE t");
        add(server, 3);
        assert_eq!((back_up(&fixture), restored_total(&fixture)), (json!([6, 3]), json!(3)));
    }
}

#[test]
fn a_backup_stays_within_twice_its_table_and_leaves_other_files_alone() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.put("backup/keelstore-00000001.manifest.bak", "mine");
    fixture.server.sql(SUMS);
    for times in 1..8 {
        add(&fixture.server, 100);
        back_up(&fixture);
        assert_eq!(restored_total(&fixture), times * 100);
        assert!(files(&fixture).len() <= 4, "{:?}", files(&fixture));
    }
    assert_eq!(fixture.get("backup/keelstore-00000001.manifest.bak").unwrap(), b"mine");
}

#[test]
fn a_restored_source_is_paused_where_the_backup_was_taken() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.put("in/1.csv", "k,n\n1,1\n");
    fixture.source("in", "");
    fixture.expect(1, 1);
    back_up(&fixture);
    fixture.put("in/2.csv", "k,n\n1,10\n");
    fixture.expect(2, 11);

    assert_eq!(restored_total(&fixture), 1);
    let sources = "SELECT name, state, next_offset FROM system.sources WHERE table_name = 'r'";
    assert_eq!(fixture.server.sql(sources), json!([["s_r", "paused", 1]]));
    fixture.server.sql("ALTER SOURCE s_r RESUME");
    fixture.server.wait_for(sources, json!([["s_r", "running", 2]]));
    assert_eq!(fixture.server.sql("SELECT n FROM r"), fixture.server.sql(TOTAL));
}

#[test]
fn a_table_can_be_restored_as_read_only() {
    let fixture = FileSourceFixture::local(&[]);
    fixture
        .server
        .sql("CREATE TABLE t (at DATE) WITH (partition_by = 'day(at)', retention = '1 day')");
    back_up(&fixture);
    fixture.server.sql("RESTORE TABLE r FROM 'backup' WITH (read_only = true)");
    let insert = "INSERT INTO r VALUES ('1900-01-01')";
    fixture.server.try_sql(insert, json!([])).fails(400, &["read_only = false"]);
    fixture.server.sql("ALTER TABLE r SET (retention = '', read_only = false)");
    fixture.server.sql(insert);
    assert_eq!(fixture.server.sql("SELECT count(*) FROM r"), json!([[1]]));
}

#[test]
fn an_interrupted_backup_leaves_the_last_one() {
    let proxy = FaultProxy::to(&Store::shared().address);
    let (fixture, other) =
        (FileSourceFixture::on_s3(&proxy.address), serve_with_s3(&Store::shared().address, SECRET));
    let url = fixture.url("backup");
    fixture.server.sql(SUMS);
    add(&fixture.server, 1000);
    back_up(&fixture);
    // After TRUNCATE, the next backup replaces everything in the first.
    fixture.server.sql("TRUNCATE t");
    add(&fixture.server, 500);
    let mut totals = Vec::new();
    for bytes in (0..40).map(|step| step * 900) {
        proxy.break_after(bytes);
        let answer = fixture.server.try_sql(&format!("BACKUP TABLE t TO '{url}'"), json!([]));
        other.sql("DROP TABLE IF EXISTS t");
        other.sql(&format!("RESTORE TABLE t FROM '{url}'"));
        totals.push(other.sql(TOTAL)[0][0].as_i64().unwrap());
        if answer.status == 200 {
            break;
        }
        answer.fails(503, &[&url]);
    }
    totals.dedup();
    assert_eq!(totals, [1000, 500]);
}

#[test]
fn damage_to_any_file_is_named_and_leaves_no_table() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    for keys in [1000, 10] {
        add(&fixture.server, keys);
        back_up(&fixture);
    }
    assert_eq!(files(&fixture).len(), 3);
    for path in files(&fixture) {
        let (sound, name) = (fs::read(&path).unwrap(), path.file_name().unwrap().to_str().unwrap());
        let mut flipped = sound.clone();
        flipped[sound.len() / 2] ^= 4;
        for damaged in [Some(flipped), Some(sound[..sound.len() / 2].into()), Some(vec![]), None] {
            let is_unfinished = damaged.is_none() && name.ends_with(".manifest");
            damaged.map_or_else(|| fs::remove_file(&path), |it| fs::write(&path, it)).unwrap();
            let answer = fixture.server.try_sql("RESTORE TABLE r FROM 'backup'", json!([]));
            answer.fails(400, &[if is_unfinished { "no finished backup" } else { name }]);
            assert_eq!(fixture.server.sql("SELECT name FROM system.tables"), json!([["t"]]));
        }
        fs::write(path, sound).unwrap();
    }
    assert_eq!(restored_total(&fixture), 1010);

    fs::remove_file(&files(&fixture)[0]).unwrap();
    assert_eq!((back_up(&fixture), restored_total(&fixture)), (json!([2, 1000]), json!(1010)));
}

#[test]
fn a_backup_that_cannot_be_is_refused_with_the_cause() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.server.sql("CREATE TABLE u (LIKE t)");
    fixture.put("file", "");
    back_up(&fixture);
    for (statement, status, cause) in [
        ("BACKUP TABLE u TO 'backup'", 400, "another table"),
        ("BACKUP TABLE v TO 'backup'", 404, "\"v\""),
        ("BACKUP TABLE t TO '../out'", 400, "--files"),
        ("BACKUP TABLE t TO 'file'", 400, "name a folder"),
        ("RESTORE TABLE t FROM 'backup'", 409, "already exists"),
        ("RESTORE TABLE r FROM 'nowhere'", 400, "no finished backup"),
        ("RESTORE TABLE r FROM 'backup' WITH (version = 'n')", 400, "shards"),
    ] {
        fixture.server.try_sql(statement, json!([])).fails(status, &[cause]);
    }
    let closed = Server::with_table_t();
    closed.try_sql("BACKUP TABLE t TO 'backup'", json!([])).fails(400, &["--files"]);
}
