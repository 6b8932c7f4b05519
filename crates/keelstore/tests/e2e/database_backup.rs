//! BACKUP DATABASE and RESTORE DATABASE, and the earlier backups that a folder keeps.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL};
use crate::support::mirror::{create_mirror, expect_equal};
use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

#[test]
fn a_database_moves_to_a_cluster_at_one_cut() {
    let (fixture, database) =
        (FileSourceFixture::on_s3(&Store::shared().address), PostgreSQL::start());
    let (server, url) = (&fixture.server, fixture.url("all"));
    database.sql("CREATE TABLE up (id INT PRIMARY KEY); CREATE TABLE gone (LIKE up INCLUDING ALL); INSERT INTO up VALUES (1)");
    for sql in [
        SUMS,
        "CREATE SCHEMA s",
        "CREATE TYPE s.mood AS ENUM ('ok')",
        "CREATE TABLE s.debits (n INT, mood s.mood)",
        "CREATE TABLE s.credits (n INT)",
        "CREATE INDEX by_n ON s.debits (n)",
        "CREATE VIEW s.balance AS SELECT (SELECT count(*) FROM s.debits) - (SELECT count(*) FROM s.credits) AS n",
        "CREATE MATERIALIZED VIEW s.live AS SELECT count(*) AS n FROM s.debits",
        "CREATE TABLE frozen (a INT) WITH (read_only = true)",
        &create_mirror(&database, "postgres", ""),
    ] {
        server.sql(sql);
    }
    expect_equal(&database, server, &["up", "gone"]);
    fixture.put("in/1.csv", "k,n\n1,1\n");
    fixture.source("in", "");
    fixture.expect(1, 1);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let address = format!("postgresql://x@127.0.0.1:{}/x", server.pg_port());
            while !is_done.load(Ordering::SeqCst) {
                let mut psql =
                    std::process::Command::new(crate::support::postgresql::program("psql"));
                psql.arg(&address).arg("-Xq");
                (0..20).for_each(|_| {
                    _ = psql.args([
                        "-c",
                        "INSERT INTO s.debits VALUES (1, 'ok'); INSERT INTO s.credits VALUES (1)",
                    ])
                });
                assert!(psql.status().unwrap().success());
            }
        });
        server.wait_for("SELECT n > 0 FROM s.live", json!([[true]]));
        let done =
            [(); 3].map(|()| server.try_sql(&format!("BACKUP DATABASE TO '{url}'"), json!([])));
        is_done.store(true, Ordering::SeqCst);
        done.into_iter().for_each(|it| drop(it.ok()));
    });
    fixture.put("in/2.csv", "k,n\n1,10\n");
    assert_eq!(server.sql(&format!("CHECK BACKUP '{url}'")).as_array().unwrap().len(), 6);
    server
        .try_sql(&format!("RESTORE DATABASE FROM '{url}'"), json!([]))
        .fails(409, &["replaces nothing"]);
    server
        .try_sql(&format!("BACKUP TABLE t TO '{url}'"), json!([]))
        .fails(400, &["backup of a database"]);
    server.sql(&format!("RESTORE TABLE one FROM '{url}' WITH (table = 'm.up')"));
    assert_eq!(server.sql("SELECT * FROM one"), json!([[1]]));

    // A restore that is only a drill leaves the original's slot alone.
    let drill = crate::support::file_source::serve_with_s3(
        &Store::shared().address,
        crate::support::s3::SECRET,
    );
    drill.sql(&format!("RESTORE DATABASE FROM '{url}'"));
    drill.sql("DROP MIRROR m");
    database.sql("INSERT INTO gone VALUES (5)");
    expect_equal(&database, server, &["gone"]);

    let catalog = PostgreSQL::start();
    let [a, b] = Cluster::new(&catalog, Store::shared()).nodes(["a", "b"]);
    a.sql(&format!("RESTORE DATABASE FROM '{url}' WITH (replicas = 2)"));
    assert_eq!(b.sql("SELECT balance.n, live.n > 0, id FROM s.balance, s.live, m.up LEFT JOIN m.gone USING (id)"), json!([[0, true, 1]]));
    assert_eq!(
        b.sql("SELECT indexname FROM pg_indexes WHERE tablename = 'debits'"),
        json!([["by_n"]])
    );
    for table in ["frozen", "m.up"] {
        b.try_sql(&format!("INSERT INTO {table} VALUES (2)"), json!([])).fails(400, &["read-only"]);
    }
    assert_eq!(
        b.sql("SELECT state FROM system.sources UNION ALL SELECT state FROM system.mirrors"),
        json!([["paused"], ["paused"]])
    );
    b.sql("ALTER SOURCE s RESUME");
    b.wait_for(TOTAL, json!([[11]]));
    server.sql("ALTER MIRROR m PAUSE");
    database.sql("INSERT INTO up VALUES (2); DROP TABLE gone");
    b.sql("ALTER MIRROR m RESUME");
    expect_equal(&database, &b, &["up"]);
    assert_eq!(
        b.sql("SELECT state FROM system.mirror_tables ORDER BY table_name"),
        json!([["stopped"], ["following"]])
    );
    // The slot now belongs to the restored mirror.
    server.sql("DROP MIRROR m");
    database.sql("INSERT INTO up VALUES (3)");
    expect_equal(&database, &b, &["up"]);
}

#[test]
fn users_come_back_with_their_roles_and_passwords() {
    let mut new = FileSourceFixture::local(&[]);
    let old = Server::guarded(&["--files", new.path("").to_str().unwrap()]);
    old.sql("CREATE USER ann PASSWORD 'another password' ROLE reader");
    old.sql("BACKUP DATABASE TO 'all'");
    let modes = std::fs::read_dir(new.path("all")).unwrap();
    let modes = Vec::from_iter(modes.map(|it| it.unwrap().metadata().unwrap().mode() & 0o007));
    assert_eq!(modes.iter().max(), Some(&0), "others can read the verifiers");
    new.server.sql("RESTORE DATABASE FROM 'all'");
    new.server.try_sql("SELECT 1", json!([])).fails(401, &[]);
    new.server.log_in("ann", "another password");
    new.server.try_sql("CREATE TABLE t (a INT)", json!([])).fails(403, &["CREATE"]);
}

#[test]
fn a_folder_keeps_its_earlier_backups_for_keep() {
    for (what, of_database) in [("TABLE t", false), ("DATABASE", true)] {
        let fixture = FileSourceFixture::local(&[]);
        let (server, back_up) = (&fixture.server, format!("BACKUP {what} TO 'b'"));
        server.sql(SUMS);
        server.sql("CREATE TABLE brief AS SELECT 1 AS a");
        for sql in [
            "INSERT INTO t (k, n) VALUES (1, 1), (2, 2)",
            "DELETE FROM t WHERE k = 2",
            "TRUNCATE t",
            "INSERT INTO t (k, n) VALUES (7, 7)",
        ] {
            server.sql(sql);
            server.sql(&back_up);
        }
        let restore = |time: &str| {
            server.try_sql(
                &format!("RESTORE TABLE r FROM 'b' AS OF '{time}' WITH (table = 't')"),
                json!([]),
            )
        };
        let listed = server.sql("SHOW BACKUPS IN 'b'");
        for (nth, total) in [json!(3), json!(1), json!(null), json!(7)].into_iter().enumerate() {
            restore(listed[nth][1].as_str().unwrap()).ok();
            assert_eq!(server.sql("SELECT sum(n) FROM r")[0][0], total);
            server.sql("DROP TABLE r");
        }
        restore("2001-01-01").fails(400, &["keeps no backup"]);

        let folders = || {
            Vec::from_iter(
                fs::read_dir(fixture.path("b"))
                    .unwrap()
                    .map(|it| it.unwrap().path())
                    .filter(|it| it.is_dir())
                    .chain([fixture.path("b")]),
            )
        };
        let files = |part: &str| {
            let all = folders()
                .into_iter()
                .flat_map(|it| fs::read_dir(it).unwrap())
                .map(|it| it.unwrap().path());
            Vec::from_iter(
                all.filter(|it| it.file_name().unwrap().to_str().unwrap().contains(part)),
            )
        };
        for file in files("00000002.rows") {
            let mut bytes = fs::read(&file).unwrap();
            bytes[40] ^= 1;
            fs::write(file, bytes).unwrap();
        }
        server.sql("CHECK BACKUP 'b'");
        server
            .try_sql(
                &format!("CHECK BACKUP 'b' AS OF '{}'", listed[1][1].as_str().unwrap()),
                json!([]),
            )
            .fails(400, &["00000002.rows", "checksum"]);

        server.sql("DROP TABLE brief");
        server.sql(&format!("{back_up} WITH (keep = '0s')"));
        server.sql(&back_up);
        assert_eq!(server.sql("SHOW BACKUPS IN 'b'").as_array().unwrap().len(), 1);
        assert_eq!(
            (files(".rows").len(), files(".manifest").len()),
            (1, 1 + usize::from(of_database))
        );
        server.sql("CHECK BACKUP 'b'");
    }
}

#[test]
fn damage_is_named_and_spares_the_other_backups() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    server.sql(SUMS);
    for nth in 1..=3 {
        server.sql("INSERT INTO t (k, n) VALUES (1, 1)");
        server.sql("BACKUP DATABASE TO 'b'");
        if nth == 1 {
            fs::remove_dir_all(fixture.path("b/table-1")).unwrap();
        }
    }
    fixture.put("b/keelstore-00000003.manifest", "damaged");
    let listed = server.sql("SHOW BACKUPS IN 'b'");
    assert!(listed[2][4].as_str().unwrap().contains("00000003.manifest"), "{listed}");
    let run = |sql: &str, nth: usize| {
        server
            .try_sql(&format!("{sql} 'b' AS OF '{}'", listed[nth][1].as_str().unwrap()), json!([]))
    };
    run("CHECK BACKUP", 0).fails(400, &["table-1", "a later one has its name"]);
    server
        .try_sql("CHECK BACKUP 'b' AS OF now()", json!([]))
        .fails(400, &["00000003.manifest", "exact time"]);
    server.sql("DROP TABLE t");
    run("RESTORE TABLE t FROM", 0).fails(400, &["a later one has its name"]);
    run("RESTORE DATABASE FROM", 1).ok();
    assert_eq!(server.sql(TOTAL), json!([[2]]));
}

#[test]
fn a_restore_that_fails_leaves_no_table() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    server.sql(SUMS);
    server.sql("CREATE TABLE u AS SELECT 1 AS a");
    fixture.put("in/1.csv", "k,n\n1,1\n");
    fixture.source("in", "");
    fixture.expect(1, 1);
    server.sql("BACKUP DATABASE TO 'b'");
    server.sql("ALTER TABLE t RENAME TO other");
    server.sql("DROP TABLE u");
    let restore = || server.try_sql("RESTORE DATABASE FROM 'b'", json!([]));
    restore().fails(409, &["source \"s\"", "replaces nothing"]);
    server.sql("DROP TABLE other CASCADE");
    for file in fs::read_dir(fixture.path("b/table-2")).unwrap().map(|it| it.unwrap().path()) {
        if file.to_str().unwrap().contains(".rows") {
            fs::write(&file, vec![0; fs::read(&file).unwrap().len()]).unwrap();
        }
    }
    restore().fails(400, &["checksum"]);
    assert_eq!(
        server.sql("SELECT name FROM system.tables UNION ALL SELECT name FROM system.replications"),
        json!([])
    );
}

#[test]
fn a_schedule_outlives_a_restart_and_reports_its_failures() {
    let mut fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.server.sql("BACKUP DATABASE TO 'b' WITH (schedule = '1 second')");
    fixture.server.crash_and_restart();
    let server = &fixture.server;
    server.sql("INSERT INTO t (k, n) VALUES (1, 1)");
    eventually("a backup has the row", || {
        (server.sql("CHECK BACKUP 'b'")[0][1] == 1).then_some(())
    });
    assert_eq!(server.metric(r#"keelstore_backup_schedule_seconds{url="b"}"#), Some(1.0));
    fixture.put("b/keelstore-00009999.manifest", "damaged");
    server
        .wait_for("SELECT url, error LIKE '%00009999%' FROM system.backups", json!([["b", true]]));
    assert!(server.metric(r#"keelstore_backup_age_seconds{url="b"}"#) >= Some(1.0));
    server.sql("DROP BACKUP SCHEDULE 'b'");
    assert_eq!(server.sql("SELECT count(*) FROM system.backups"), json!([[0]]));
}
