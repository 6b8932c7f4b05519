//! Changing the number of a table's shards while it takes writes.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::support::nodes::{Cluster, settle, wait_out};
use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::Server;

const TABLES: [&str; 2] = ["keyed", "keyless"];

fn create(server: &Server, options: &str) {
    for (table, columns) in
        TABLES.into_iter().zip(["k BIGINT PRIMARY KEY, n BIGINT MERGE SUM", "k BIGINT, n BIGINT"])
    {
        server.sql(&format!("CREATE TABLE {table} ({columns}) WITH ({options})"));
        server.sql(&format!("INSERT INTO {table} SELECT value, 1 FROM range(20000)"));
    }
}

/// Reshards through `operator`, while `client` adds to the tables and checks each sum.
fn reshard_under_writes(operator: &Server, client: &Server) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut sum = 20_000;
            while !is_done.load(Ordering::Relaxed) {
                sum += 100;
                for table in TABLES {
                    client.sql(&format!(
                        "INSERT INTO {table} SELECT value * 211 + {sum} % 7, 1 FROM range(100)"
                    ));
                    assert_eq!(client.sql(&format!("SELECT sum(n) FROM {table}")), json!([[sum]]));
                }
            }
            sum
        });
        let reshard = |count| {
            TABLES.map(|it| {
                operator.try_sql(&format!("ALTER TABLE {it} SET (shards = {count})"), json!([]))
            })
        };
        let answers = [7, 2, 5].map(reshard);
        is_done.store(true, Ordering::Relaxed);
        answers.into_iter().flatten().for_each(|answer| drop(answer.ok()));
        assert!(writer.join().unwrap() > 20_000);
    });
    for table in TABLES {
        operator.expect_sound(table);
        assert!(
            operator.sql(&format!("SHOW CREATE TABLE {table}")).to_string().contains("shards = 5")
        );
    }
}

#[test]
fn one_machine_reshards_and_keeps_it_through_a_crash() {
    let mut server = Server::start();
    create(&server, "shards = 3");
    reshard_under_writes(&server, &server);
    let totals = "SELECT count(*), sum(n) FROM keyed UNION ALL SELECT count(*), sum(n) FROM keyless ORDER BY 1";
    let before = server.sql(totals);
    server.crash_and_restart();
    assert_eq!(server.sql(totals), before);
    assert_eq!(server.sql("SELECT count(*) FROM system.replicas"), json!([[10]]));

    server.sql("CREATE TABLE alike (LIKE keyed)");
    assert!(server.sql("SHOW CREATE TABLE alike").to_string().contains("shards = 5"));
    server.try_sql("ALTER TABLE keyed SET (shards = 0)", json!([])).fails(400, &["shards"]);
}

#[test]
fn a_transaction_that_is_open_meanwhile_commits_to_the_new_shards() {
    let server = Server::start();
    create(&server, "shards = 3");
    let open = Pg::connect(&server).unwrap();
    open.run("BEGIN; INSERT INTO keyed SELECT value, 1 FROM range(200000); DELETE FROM keyless WHERE k < 10").unwrap();
    TABLES
        .iter()
        .for_each(|table| drop(server.sql(&format!("ALTER TABLE {table} SET (shards = 8)"))));
    open.run("COMMIT").unwrap();
    assert_eq!(server.sql("SELECT count(*), sum(n) FROM keyed"), json!([[200_000, 220_000]]));
    assert_eq!(server.sql("SELECT count(*), min(k) FROM keyless"), json!([[19_990, 10]]));
}

#[test]
fn a_cluster_reshards() {
    let database = PostgreSQL::start();
    let [a, b, mut c] = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    create(&a, "shards = 3, replicas = 2");
    settle(&a);
    reshard_under_writes(&b, &c);
    settle(&a);
    wait_out(&a, "SELECT count(*) FROM system.replicas", json!([[20]]));
    let total = a.sql("SELECT sum(n) FROM keyed");
    c.crash();
    wait_out(&b, "SELECT sum(n) FROM keyed", total);
}
