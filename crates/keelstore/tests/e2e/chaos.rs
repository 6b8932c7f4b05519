//! Money transfers flow through a cluster while it suffers every fault that it must survive.
//!
//! A transfer over HTTP moves money between two accounts, which are usually in different shards. It
//! also counts itself in a row of its own. A transfer from Kafka is a single record, so it moves
//! money between two columns of one account.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread::{scope, sleep};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::producer::Producer;
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::support::broker::{Broker, WAIT, send};
use crate::support::nodes::{Cluster, settle, wait_out};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Answer, NDJSON, agent, answer, eventually};

const ACCOUNTS: i64 = 200;
const TABLE: &str = "CREATE TABLE accounts (id BIGINT PRIMARY KEY, cash BIGINT MERGE SUM, \
    saved BIGINT MERGE SUM, n BIGINT MERGE SUM, pad TEXT) WITH (shards = 6, replicas = 2)";
const BALANCE: &str = "SELECT (coalesce(sum(cash), 0) + coalesce(sum(saved), 0))::BIGINT, \
    count(*) FILTER (WHERE id < 0) FROM accounts";

#[derive(Default)]
struct Bank {
    urls: Mutex<Vec<String>>,
    /// The expected cash, savings and count of each row.
    expected: Mutex<BTreeMap<i64, [i64; 3]>>,
    numbers: AtomicI64,
    acknowledged: AtomicI64,
    reads: AtomicI64,
    is_closing: AtomicBool,
}

/// Stops the clients when it is dropped, so that they also stop if the test fails.
struct Closing<'a>(&'a Bank);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.is_closing.store(true, SeqCst);
    }
}

impl Bank {
    /// Posts to a random node. Returns `None` if the node asks for a retry or does not answer.
    fn post(&self, path: &str, headers: &[(&str, &str)], body: &str) -> Option<Value> {
        let url = fastrand::choice(self.urls.lock().clone()).unwrap();
        let request = agent(Duration::from_secs(5)).post(format!("{url}{path}"));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let is_final = |answer: &Answer| ![429, 503].contains(&answer.status);
        let answer = request.send(body).and_then(answer).ok().filter(is_final).map(Answer::ok);
        sleep(Duration::from_millis(if answer.is_some() { 20 } else { 100 }));
        answer
    }

    fn sql(&self, sql: &str) -> Option<Value> {
        let body = json!({"sql": sql}).to_string();
        Some(self.post("/v1/sql", &[("Content-Type", "application/json")], &body)?["rows"].take())
    }

    fn event(&self, id: i64, [cash, saved, n]: [i64; 3], pad: &str) -> String {
        let mut expected = self.expected.lock();
        let row = expected.entry(id).or_default();
        *row = [row[0] + cash, row[1] + saved, row[2] + n];
        json!({"id": id, "cash": cash, "saved": saved, "n": n, "pad": pad}).to_string() + "\n"
    }

    /// Sends a transfer to one node after another until it is acknowledged.
    fn transfer(&self) {
        let (number, amount) = (self.numbers.fetch_add(1, SeqCst) + 1, fastrand::i64(1..1000));
        // Some transfers are too large to inline in the catalog, and go through the store.
        let pad = "x".repeat(if number % 10 == 0 { 300_000 } else { 1 });
        let body = self.event(fastrand::i64(0..ACCOUNTS), [-amount, 0, 1], &pad)
            + &self.event(fastrand::i64(0..ACCOUNTS), [amount, 0, 1], "")
            + &self.event(-number, [0, 0, 1], "");
        let headers = [("Content-Type", NDJSON), ("Idempotency-Key", &number.to_string())];
        eventually("a transfer is acknowledged", || {
            self.post("/v1/tables/accounts/rows", &headers, &body)
        });
        self.acknowledged.fetch_add(1, SeqCst);
    }

    fn audit(&self) {
        let acknowledged = self.acknowledged.load(SeqCst);
        if let Some(rows) = self.sql(BALANCE) {
            assert_eq!(rows[0][0], 0, "a read sees part of a transfer");
            assert!(rows[0][1].as_i64().unwrap() >= acknowledged, "a read misses a transfer");
            self.reads.fetch_add(1, SeqCst);
        }
    }

    fn expect_business(&self, when: &str) {
        for count in [&self.acknowledged, &self.reads] {
            let wanted = count.load(SeqCst) + 20;
            eventually(&format!("clients get on {when}"), || {
                (count.load(SeqCst) >= wanted).then_some(())
            });
        }
    }

    fn while_open(&self, mut work: impl FnMut()) {
        while !self.is_closing.load(SeqCst) {
            work();
        }
    }
}

#[test]
fn no_transfer_is_torn_lost_or_repeated() {
    let (mut database, store, broker) = (PostgreSQL::start(), Store::start(), Broker::shared());
    let (cluster, bank) = (Cluster::new(&database, &store), Bank::default());
    let [mut a, b, c] = cluster.nodes(["a", "b", "c"]);
    *bank.urls.lock() = [&a, &b, &c].map(|node| node.url.clone()).into();
    broker.create_topic("savings", 3);
    a.sql(TABLE);
    b.sql(&format!(
        "CREATE SOURCE savings INTO accounts FROM KAFKA WITH (brokers = '{}', topic = 'savings', format = 'json')",
        broker.address
    ));
    let source_is_off =
        |node: &str| format!("SELECT bool_and(node <> '{node}') FROM system.sources");

    let _d = scope(|scope| {
        let _closing = Closing(&bank);
        for _ in 0..2 {
            scope.spawn(|| bank.while_open(|| bank.transfer()));
            scope.spawn(|| bank.while_open(|| bank.audit()));
        }
        scope.spawn(|| {
            bank.while_open(|| {
                bank.sql(
                    fastrand::choice(["FLUSH TABLE accounts", "COMPACT TABLE accounts"]).unwrap(),
                );
                sleep(Duration::from_secs(2));
            })
        });
        scope.spawn(|| {
            let producer = broker.producer();
            bank.while_open(|| {
                let amount = fastrand::i64(1..1000);
                let record = bank.event(fastrand::i64(0..ACCOUNTS), [-amount, amount, 1], "");
                send(&producer, "savings", fastrand::i32(0..3), None, Some(&record));
                sleep(Duration::from_millis(20));
            });
            producer.flush(WAIT).unwrap();
        });
        bank.expect_business("at first");

        let [d] = cluster.nodes(["d"]);
        bank.urls.lock().push(d.url.clone());
        wait_out(&d, "SELECT replicas FROM system.nodes", json!([[3], [3], [3], [3]]));
        bank.expect_business("after a node has joined");

        wait_out(&d, "ALTER NODE c DRAIN", json!([]));
        wait_out(&d, "SELECT state FROM system.nodes WHERE name = 'c'", json!([["drained"]]));
        bank.expect_business("after a node has drained");

        a.crash();
        fs::remove_dir_all(a.folder.path().join("data")).unwrap();
        wait_out(&d, &source_is_off("a"), json!([[true]]));
        bank.expect_business("while a node is dead");
        a.restart().unwrap();
        bank.urls.lock()[0].clone_from(&a.url);
        settle(&d);

        kill_process(b.pid(), Signal::STOP).unwrap();
        wait_out(&d, "SELECT state FROM system.nodes WHERE name = 'b'", json!([["dead"]]));
        wait_out(&d, &source_is_off("b"), json!([[true]]));
        bank.expect_business("while a node is frozen");
        kill_process(b.pid(), Signal::CONT).unwrap();
        bank.expect_business("after it has woken");

        database.crash();
        sleep(Duration::from_secs(4));
        database.restart();
        bank.expect_business("after PostgreSQL has restarted");

        store.crash();
        sleep(Duration::from_secs(2));
        store.restart();
        bank.expect_business("after the store has restarted");
        d
    });

    let rows =
        bank.expected.into_inner().into_iter().map(|(id, [cash, saved, n])| [id, cash, saved, n]);
    let expected = json!(rows.collect::<Vec<_>>());
    wait_out(&a, "SELECT sum(lag) FROM system.sources", json!([[0]]));
    settle(&a);
    for node in [&a, &b, &c] {
        let found = node.sql("SELECT id, cash, saved, n FROM accounts ORDER BY id");
        assert!(found == expected, "the accounts are {found}, and should be {expected}");
    }
    assert_eq!(c.sql("CHECK TABLE accounts").as_array().unwrap().len(), 12);
    b.expect_sound("accounts");
}
