//! A real file system that fills up: a small tmpfs, in a mount namespace that needs no root.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::json;
use tempfile::TempDir;

use crate::support::ledger::{Fate, Ledger};
use crate::support::server::{Server, eventually};

struct SmallDisk {
    /// A process that keeps the namespace, and so the files, alive while servers restart. It exits
    /// when its standard input closes.
    holder: Child,
    mount_point: TempDir,
}

impl SmallDisk {
    fn new(size: &str) -> Self {
        let mount_point = tempfile::tempdir().unwrap();
        let script = r#"mount -t tmpfs -o "size=$0" tmpfs "$1" && echo mounted && exec cat"#;
        let mut holder = Command::new("unshare")
            .args(["--user", "--map-root-user", "--mount", "sh", "-c", script, size])
            .arg(mount_point.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("util-linux's unshare is needed");
        let said = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        assert!(said.is_some(), "this test needs user namespaces");
        Self { holder, mount_point }
    }

    fn serve(&self) -> Server {
        self.serve_with(&[])
    }

    fn serve_with(&self, flags: &[&str]) -> Server {
        let (holder, data) = (self.holder.id().to_string(), self.mount_point.path().join("data"));
        Server::under(
            &["nsenter", "--user", "--mount", "--preserve-credentials", "--target", &holder],
            &[&["serve", "--data", data.to_str().unwrap()], flags].concat(),
        )
    }

    fn ballast(&self) -> PathBuf {
        format!("/proc/{}/root{}/ballast", self.holder.id(), self.mount_point.path().display())
            .into()
    }

    /// Takes the last free byte, as another program might.
    fn fill(&self) {
        let mut ballast = File::options().append(true).create(true).open(self.ballast()).unwrap();
        let error = io::copy(&mut io::repeat(0).take(1 << 30), &mut ballast).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    fn free(&self) {
        fs::remove_file(self.ballast()).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = self.holder.wait();
    }
}

#[test]
fn a_disk_that_something_else_fills_loses_nothing_and_is_used_again_when_freed() {
    let disk = SmallDisk::new("200m");
    let mut server = disk.serve();
    let ledger = Ledger::create(&server);
    let mut keys = 10_000;
    server.sql("CREATE TABLE keys (k BIGINT PRIMARY KEY)");
    server.sql(&format!("INSERT INTO keys SELECT * FROM generate_series(1, {keys})"));
    for is_restarted in [false, true] {
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| while ledger.write(&server) == Fate::Acknowledged {});
            }
            (0..8).for_each(|_| assert_eq!(ledger.write(&server), Fate::Acknowledged));
            disk.fill();
        });
        // Fill the disk again before each statement, because deleting unfinished files frees space.
        let ask = |sql: &str| {
            disk.fill();
            server.try_sql(sql, json!([]))
        };
        // A delete is still admitted, and succeeds until the catalog has no space either.
        loop {
            match ask(&format!("DELETE FROM keys WHERE k = {keys}")) {
                answer if answer.status == 200 => keys -= 1,
                answer => break answer.fails(503, &["catalog.sqlite", "full"]),
            }
        }
        // Evicting the cache may make room for a compaction, and then the disk is filled again.
        assert!(matches!(ask("COMPACT TABLE l").status, 200 | 503));
        disk.fill();
        server
            .try_sql("INSERT INTO l VALUES (0, 1)", json!([]))
            .fails(503, &["disk is nearly full"]);
        if is_restarted {
            server.crash_and_restart();
        }
        ledger.check(&server);
        assert_eq!(server.sql("SELECT count(*), max(k) FROM keys"), json!([[keys, keys]]));

        disk.free();
        ledger.retry(&server);
        assert_eq!(ledger.write(&server), Fate::Acknowledged);
        server.sql("COMPACT TABLE l");
        ledger.check(&server);
    }
}

#[test]
fn a_table_that_fills_the_disk_is_refused_in_time_and_truncation_makes_room() {
    let disk = SmallDisk::new("100m");
    let server = disk.serve();
    server.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, pad TEXT)");
    let insert = |round: u64| {
        let (first, last) = (round * 1000 + 1, round * 1000 + 1000);
        let sql = "INSERT INTO t SELECT value, repeat(md5(value::TEXT), 64) FROM generate_series";
        server.try_sql(&format!("{sql}({first}, {last})"), json!([]))
    };
    let keyed = || {
        server.post(
            "/v1/tables/t/rows",
            &[("Content-Type", "text/csv"), ("Idempotency-Key", "a")],
            b"k\n1",
        )
    };
    let (first, mut rounds) = (keyed().ok(), 0);
    loop {
        match insert(rounds) {
            answer if answer.status == 200 => rounds += 1,
            answer => break answer.fails(503, &["disk is nearly full"]),
        }
    }
    assert_eq!(keyed().ok(), first, "a retry gets its first answer even when there is no room");
    server.sql("FLUSH TABLE t");
    server.sql("DELETE FROM t WHERE k = 1");
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[rounds * 1000 - 1]]));
    server.sql("TRUNCATE t");
    for round in 0..rounds / 2 {
        eventually("there is room again", || (insert(round).status == 200).then_some(()));
    }
}

#[test]
fn a_query_that_spills_leaves_half_of_the_disk_free() {
    let disk = SmallDisk::new("200m");
    let server = disk.serve_with(&["--memory", "64MiB"]);
    let sorted = |rows: u64| {
        format!("SELECT md5(value::TEXT) AS s FROM range({rows}) ORDER BY s OFFSET {rows}")
    };
    server.try_sql(&sorted(100_000_000), json!([])).fails(503, &["half of the free disk space"]);
    assert_eq!(server.sql(&sorted(500_000)), json!([]));
}
