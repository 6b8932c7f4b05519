//! Concurrent clients whose writes rest on what they read, on one machine and in a cluster.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use serde_json::json;

use crate::support::nodes::{Cluster, settle};
use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{NDJSON, Server};

/// Runs `work` for this many clients at once, which take turns among the servers.
fn at_once<T: Send>(
    servers: &[Server],
    count: usize,
    work: impl Fn(usize, Pg) -> T + Sync,
) -> Vec<T> {
    scope(|scope| {
        let start = |nth: usize| {
            let (client, work) = (Pg::connect(&servers[nth % servers.len()]).unwrap(), &work);
            scope.spawn(move || work(nth, client))
        };
        let all: Vec<_> = (0..count).map(start).collect();
        all.into_iter().map(|client| client.join().unwrap()).collect()
    })
}

/// Runs a transaction again for as long as it fails with a conflict.
fn until_it_commits<T>(client: &Pg, work: impl Fn() -> Result<T, String>) -> T {
    loop {
        match work() {
            Ok(done) => return done,
            Err(error) => assert!(error.starts_with("40001"), "{error}"),
        }
        client.run("ROLLBACK").unwrap();
    }
}

fn no_increment_is_lost(servers: &[Server]) {
    servers[0].sql("CREATE TABLE counter (k INT PRIMARY KEY, n INT)");
    servers[0].sql("INSERT INTO counter VALUES (1, 0)");
    at_once(servers, 8, |_, client| {
        let forms = ["UPDATE counter SET n = n + 1", "BEGIN; UPDATE counter SET n = n + 1; COMMIT"];
        forms.iter().cycle().take(25).for_each(|sql| drop(client.run(sql).unwrap()))
    });
    assert_eq!(servers[0].sql("SELECT n FROM counter"), json!([[200]]));

    // Each transaction sees its own increment, so the values that they see are all different.
    let increment =
        "BEGIN; UPDATE counter SET n = n + 1 WHERE k = 1; SELECT n FROM counter; COMMIT";
    let seen = at_once(servers, 4, |_, client| {
        [(); 5].map(|()| until_it_commits(&client, || client.run(increment)).remove(0))
    });
    let mut seen = seen.concat();
    seen.sort();
    assert_eq!(seen, Vec::from_iter((201..=220).map(|n| n.to_string())));
}

fn each_job_is_claimed_once(servers: &[Server]) {
    servers[0].sql("CREATE TABLE jobs (id INT PRIMARY KEY, owner INT)");
    servers[0].sql("INSERT INTO jobs (id) SELECT * FROM generate_series(1, 30)");
    let claims = at_once(servers, 6, |nth, client| {
        let claim = |id| {
            client
                .count(&format!("UPDATE jobs SET owner = {nth} WHERE id = {id} AND owner IS NULL"))
        };
        json!([nth, (1..=30).map(claim).sum::<u64>()])
    });
    let claims: Vec<_> = claims.into_iter().filter(|claims| claims[1] != 0).collect();
    assert_eq!(
        servers[0].sql("SELECT owner, count(*) FROM jobs GROUP BY 1 ORDER BY 1"),
        json!(claims)
    );
}

fn transfers_between_tables_are_seen_whole(servers: &[Server]) {
    for table in ["left_side", "right_side"] {
        servers[0].sql(&format!("CREATE TABLE {table} (k INT PRIMARY KEY, n INT)"));
        servers[0].sql(&format!("INSERT INTO {table} SELECT *, 100 FROM generate_series(0, 3)"));
    }
    let is_over = AtomicBool::new(false);
    at_once(servers, 5, |nth, client| match nth {
        0 => {
            while !is_over.load(SeqCst) {
                let total =
                    "SELECT (SELECT sum(n) FROM left_side) + (SELECT sum(n) FROM right_side)";
                assert_eq!(client.run(total).unwrap(), ["800"]);
            }
        }
        1 => {
            while !is_over.load(SeqCst) {
                let sums = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT sum(n) FROM left_side; \
                SELECT sum(n) FROM right_side; COMMIT";
                // The cut may leave out a table whose replicas are still starting.
                assert_eq!(
                    until_it_commits(&client, || client.run(sums))
                        .iter()
                        .map(|sum| sum.parse::<i32>().unwrap())
                        .sum::<i32>(),
                    800
                );
            }
        }
        // The new balance is computed by the client, from a query.
        _ => {
            for k in (0..4).cycle().take(16) {
                until_it_commits(&client, || {
                    let read = format!(
                        "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT n FROM left_side WHERE k = {k}"
                    );
                    let left = client.run(&read)?[0].parse::<i32>().unwrap() - 1;
                    client.run(&format!("INSERT INTO left_side VALUES ({k}, {left}); UPDATE right_side SET n = n + 1 WHERE k = {k}; COMMIT"))
                });
            }
            is_over.store(true, SeqCst);
        }
    });
    assert_eq!(servers[0].sql("SELECT DISTINCT n FROM left_side"), json!([[88]]));
}

fn an_update_of_every_row_gets_past_a_stream_of_upserts(servers: &[Server]) {
    servers[0].sql("CREATE TABLE busy (k INT PRIMARY KEY, hits INT MERGE SUM, n INT DEFAULT 0)");
    servers[0].sql("INSERT INTO busy (k, hits) SELECT *, 0 FROM generate_series(0, 99)");
    let is_over = AtomicBool::new(false);
    let hits = at_once(servers, 3, |nth, client| {
        if nth == 0 {
            let counts = [(); 5].map(|()| client.run("UPDATE busy SET n = n + 1"));
            is_over.store(true, SeqCst);
            assert!(counts.iter().all(Result::is_ok), "{counts:?}");
        }
        let hit = |k: &i32| {
            !is_over.load(SeqCst)
                && client.count(&format!("INSERT INTO busy (k, hits) VALUES ({k}, 1)")) == 1
        };
        (0..100).cycle().take_while(hit).count()
    });
    let all = servers[0].sql("SELECT min(n), max(n), sum(hits) FROM busy");
    assert_eq!(all, json!([[5, 5, hits.iter().sum::<usize>()]]));
}

fn only_the_writes_that_fit_a_sum_are_acknowledged(servers: &[Server]) {
    servers[0].sql("CREATE TABLE small (k INT PRIMARY KEY, n SMALLINT MERGE SUM)");
    let acknowledged = at_once(servers, 6, |_, client| {
        let fits = |_: &i32| match client.run("INSERT INTO small VALUES (1, 1000)") {
            Ok(_) => true,
            Err(error) if error.starts_with("22003") => false,
            Err(error) => panic!("{error}"),
        };
        (0..10).filter(fits).count()
    });
    assert_eq!(acknowledged.iter().sum::<usize>(), 32);

    let (server, records) =
        (&servers[0], "{\"k\":\"x\"}\n{\"k\":2,\"n\":1}\n{\"k\":1,\"n\":1000}\n");
    server.write("small", NDJSON, &records[10..]).fails(400, &["record 2", "\"n\""]);
    let receipt = server.write("small?on_error=skip", NDJSON, records).ok();
    assert_eq!((&receipt["rows"], &receipt["rejected"]), (&json!(1), &json!(2)));
    server.sql("FLUSH TABLE small");
    let origins = server.sql("SELECT origin FROM system.rejects ORDER BY 1");
    assert_eq!(origins, json!([["write, record 1"], ["write, record 3"]]));
    assert_eq!(server.sql("SELECT n FROM small ORDER BY k"), json!([[32_000], [1]]));
}

fn a_retry_is_recognized_after_a_swap(servers: &[Server]) {
    let server = servers.last().unwrap();
    server.sql("CREATE TABLE live (k INT PRIMARY KEY, n INT MERGE SUM)");
    let write = |options: &str| {
        let headers = [("Content-Type", NDJSON), ("Idempotency-Key", "once")];
        server.post(&format!("/v1/tables/live/rows{options}"), &headers, br#"{"k":1,"n":1}"#)
    };
    let first = write("").ok();
    let rebuild = "CREATE TABLE next (LIKE live); INSERT INTO next SELECT * FROM live; \
        ALTER TABLE live SWAP WITH next; DROP TABLE next";
    Pg::connect(server).unwrap().run(rebuild).unwrap();
    let again = write("");
    assert_eq!(again.headers["idempotent-replayed"], "true");
    assert_eq!(again.ok(), first);
    write("?epoch=s").fails(409, &["other options"]);
    assert_eq!(server.sql("SELECT n FROM live"), json!([[1]]));
}

fn check_all(servers: &[Server]) {
    no_increment_is_lost(servers);
    each_job_is_claimed_once(servers);
    transfers_between_tables_are_seen_whole(servers);
    an_update_of_every_row_gets_past_a_stream_of_upserts(servers);
    only_the_writes_that_fit_a_sum_are_acknowledged(servers);
    a_retry_is_recognized_after_a_swap(servers);
}

#[test]
fn on_one_machine() {
    check_all(&[Server::start()]);
}

#[test]
fn on_a_cluster() {
    let database = PostgreSQL::start();
    let nodes = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    settle(&nodes[0]);
    check_all(&nodes);
}
