//! A mirror notices a broken history, resumes its first copy, and keeps to its memory.

use serde_json::json;

use crate::support::fault_proxy::FaultProxy;
use crate::support::mirror::{Mirrored, create_mirror};
use crate::support::postgresql::PostgreSQL;
use crate::support::programs::expect_success;
use crate::support::server::{Server, eventually};

#[test]
fn a_lost_slot_and_a_restored_source_are_noticed() {
    let mut both =
        Mirrored::start("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)", "");
    both.expect_equal(&["t"]);
    let drop_slot = "SELECT pg_terminate_backend(active_pid, 9000) FROM pg_replication_slots WHERE active; SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";
    both.server.sql("ALTER MIRROR m PAUSE");
    both.source.sql(&format!("INSERT INTO t VALUES (2); {drop_slot}"));
    both.server.sql("ALTER MIRROR m RESUME");
    both.wait_until_failed("is lost");
    assert_eq!(both.server.metric(r#"keelstore_mirror_failed{mirror="m"}"#), Some(1.0));
    assert_eq!(both.server.sql("SELECT * FROM m.t"), json!([[1]]));
    both.server.sql("ALTER MIRROR m RESYNC");
    both.expect_equal(&["t"]);

    // A copy of the source's disk has the slot too. The second time, its log has grown past the mirror's position.
    for later in ["", "INSERT INTO t SELECT generate_series(100, 9999)"] {
        let disk = |script: &str, source: &mut PostgreSQL| {
            source.crash();
            expect_success(
                std::process::Command::new("sh")
                    .args(["-ec", script])
                    .current_dir(source.file("..")),
            );
            source.restart();
        };
        disk("cp -a data saved", &mut both.source);
        both.is_copied_after("INSERT INTO t VALUES (3)", "t");
        both.server.sql("ALTER MIRROR m PAUSE");
        disk("rm -r data; mv saved data", &mut both.source);
        both.source.sql(later);
        both.server.sql("ALTER MIRROR m RESUME");
        both.wait_until_failed("gone back in time");
        both.server.sql("ALTER MIRROR m RESYNC");
        both.expect_equal(&["t"]);
    }
}

#[test]
fn the_first_copy_resumes_and_takes_in_what_changed_meanwhile() {
    let mut both = Mirrored { source: PostgreSQL::start(), server: Server::start() };
    // Each row has a block of its own, so the table has several ranges.
    both.source.sql(
        "CREATE TABLE t (id INT PRIMARY KEY, a TEXT) WITH (fillfactor = 10);
        INSERT INTO t SELECT n, repeat('x', 450) FROM generate_series(1, 26000) n",
    );
    let proxy = FaultProxy::to(&format!("127.0.0.1:{}", both.source.port));
    proxy.break_after(10 << 20);
    both.server.sql(
        &create_mirror(&both.source, "postgres", "")
            .replace(&format!("127.0.0.1:{}", both.source.port), &proxy.address),
    );
    eventually("the copy breaks off", || {
        both.server.sql("SELECT error FROM system.mirrors")[0][0].is_string().then_some(())
    });
    both.refuses("SELECT count(*) FROM m.t", &["incomplete"]);
    both.server.crash();
    both.source.sql("DELETE FROM t WHERE id % 1000 = 1; VACUUM t; UPDATE t SET a = 'moved' WHERE id % 1000 = 2; INSERT INTO t VALUES (0, 'new'); UPDATE t SET id = -id WHERE id % 1000 = 3");
    proxy.restore();
    both.server.restart().unwrap();
    both.expect_equal(&["t"]);
    assert!(both.server.read("log").contains("first copy resumes"));
}

#[test]
fn a_transaction_that_is_larger_than_the_memory_shows_at_once() {
    let both = Mirrored {
        source: PostgreSQL::start(),
        server: Server::with(&["serve", "--data", "data", "--memory", "128MiB"]),
    };
    both.source
        .sql("CREATE TABLE t (id INT PRIMARY KEY, a TEXT); CREATE TABLE done (id INT PRIMARY KEY)");
    both.server.sql(&create_mirror(&both.source, "postgres", ""));
    both.expect_equal(&["t", "done"]);
    both.source.sql("BEGIN; INSERT INTO t SELECT n, repeat(md5(n::text), 50) FROM generate_series(1, 100000) n; INSERT INTO done VALUES (1); COMMIT");
    eventually("it shows", || {
        let answer = both
            .server
            .try_sql("SELECT count(*), (SELECT count(*) FROM m.done) FROM m.t", json!([]));
        let counts = (answer.status != 503)
            .then(|| answer.ok()["rows"].take())
            .filter(|it| *it != json!([[0, 0]]))?;
        assert_eq!(counts, json!([[100_000, 1]]));
        Some(())
    });
    assert_eq!(both.status("t", "resyncs"), 0);
}
