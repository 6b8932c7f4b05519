//! UPDATE and DELETE on a table without a key, as seen by everything that copies or stores its rows.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::file_source::FileSourceFixture;
use crate::support::nodes::{Cluster, wait_out};
use crate::support::postgresql::PostgreSQL;
use crate::support::replication::replicate;
use crate::support::s3::Store;
use crate::support::server::Server;

const TABLE: &str = "CREATE TABLE t (a INT, b INT) WITH (shards = 3)";

/// Makes a random change to the table, and the same change to `rows`. Many rows are equal.
fn change(server: &Server, random: &mut fastrand::Rng, rows: &mut Vec<[i64; 2]>) {
    let (a, count) = (random.i64(0..5), random.i64(1..3000));
    server.sql(&match random.u8(..8) {
        0..3 => {
            rows.extend((0..count).map(|n| [n % 7, a]));
            format!("INSERT INTO t SELECT value % 7, {a} FROM range({count})")
        }
        3..5 => {
            rows.iter_mut().filter(|row| row[0] == a).for_each(|row| row[1] += 1);
            format!("UPDATE t SET b = b + 1 WHERE a = {a}")
        }
        5..7 => {
            rows.retain(|row| (row[0] + row[1]) % 5 != a);
            format!("DELETE FROM t WHERE (a + b) % 5 = {a}")
        }
        _ => {
            ["COMPACT TABLE t", "ALTER TABLE t SET (sort_by = 'b')"][count as usize % 2].to_owned()
        }
    });
}

fn counts(rows: impl IntoIterator<Item = [i64; 2]>) -> Value {
    let mut counts = BTreeMap::new();
    rows.into_iter().for_each(|row| *counts.entry(row).or_insert(0) += 1);
    counts.into_iter().map(|([a, b], count)| json!([a, b, count])).collect()
}

fn counting(table: &str) -> String {
    format!("SELECT a, b, count(*) FROM {table} GROUP BY 1, 2 ORDER BY 1, 2")
}

/// A reader of `changes`, which keeps each row under its id.
#[derive(Default)]
struct Follower {
    position: i64,
    rows: BTreeMap<String, [i64; 2]>,
}

impl Follower {
    fn follow(&mut self, server: &Server) -> Value {
        let feed = format!(
            "SELECT _position, _row_id::TEXT, _op, a, b FROM changes('t', {})",
            self.position
        );
        for row in server.sql(&feed).as_array().unwrap() {
            let (id, number) = (row[1].to_string(), |at: usize| row[at].as_i64().unwrap());
            self.position = self.position.max(number(0));
            match row[2] == "delete" {
                true => self.rows.remove(&id),
                false => self.rows.insert(id, [number(3), number(4)]),
            };
        }
        counts(self.rows.values().copied())
    }
}

#[test]
fn deletes_reach_checkpoints_the_feed_a_replica_and_incremental_backups() {
    let (mut fixture, copy) = (FileSourceFixture::local(&[]), Server::start());
    let (mut random, mut rows, mut follower) =
        (fastrand::Rng::with_seed(1), Vec::new(), Follower::default());
    fixture.server.sql(TABLE);
    replicate(&fixture.server.url, &copy, "t", ", shards = 2");
    for round in 0..8 {
        let server = &fixture.server;
        // Checkpoints are under way while the rows change.
        std::thread::scope(|scope| {
            let writer =
                scope.spawn(|| (0..6).for_each(|_| change(server, &mut random, &mut rows)));
            while round % 3 > 0 && !writer.is_finished() {
                server.sql("FLUSH TABLE t");
            }
        });
        let expected = counts(rows.iter().copied());
        assert_eq!(server.sql(&counting("t")), expected, "round {round}");
        assert_eq!(follower.follow(server), expected, "round {round}");
        copy.wait_for(&counting("t"), expected.clone());
        for sql in [
            "BACKUP TABLE t TO 'backup'",
            "DROP TABLE IF EXISTS r",
            "RESTORE TABLE r FROM 'backup'",
        ] {
            server.sql(sql);
        }
        assert_eq!(server.sql(&counting("r")), expected, "round {round}");
    }
    assert_eq!(copy.sql("SELECT fresh_copies FROM system.replications"), json!([[0]]));

    fixture.server.crash_and_restart();
    fixture.server.expect_sound("t");
    assert_eq!(fixture.server.sql(&counting("t")), counts(rows.iter().copied()));
    fixture.server.sql("DROP TABLE t");
    fixture.server.sql("ALTER TABLE r RENAME TO t");
    copy.sql("ALTER REPLICATION t PROMOTE");
    for server in [&fixture.server, &copy] {
        let mut rows = rows.clone();
        (0..12).for_each(|_| change(server, &mut random, &mut rows));
        assert_eq!(server.sql(&counting("t")), counts(rows));
    }
}

#[test]
fn any_node_of_a_cluster_changes_them() {
    let database = PostgreSQL::start();
    let mut nodes = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    let (mut random, mut rows) = (fastrand::Rng::with_seed(2), Vec::new());
    nodes[0].sql("CREATE TABLE t (a INT, b INT) WITH (shards = 6, replicas = 2)");
    for step in 0..30 {
        change(&nodes[step % 3], &mut random, &mut rows);
        assert_eq!(nodes[(step + 1) % 3].sql(&counting("t")), counts(rows.iter().copied()));
    }
    assert_eq!(Follower::default().follow(&nodes[1]), counts(rows.iter().copied()));
    nodes[2].crash();
    wait_out(&nodes[0], &counting("t"), counts(rows));
}

#[test]
fn concurrent_updates_lose_nothing_and_duplicate_nothing() {
    let server = Server::start();
    server.sql(TABLE);
    server.sql("INSERT INTO t VALUES (1, 0), (1, 0)");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..20).for_each(|_| drop(server.sql("UPDATE t SET b = b + 1"))));
        }
    });
    assert_eq!(server.sql(&counting("t")), json!([[1, 80, 2]]));
}
