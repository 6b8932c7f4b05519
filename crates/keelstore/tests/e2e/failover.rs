//! Money transfers flow into a table while it is replicated and both sides are killed. Then the
//! follower takes over.
//!
//! A transfer from Kafka is one record, so it moves money between two columns of an account. It
//! also adds its sequence number within its partition, so every consistent state holds the sum of
//! all numbers up to some `n`. A transfer over HTTP moves money between two accounts.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread::{scope, sleep};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::producer::Producer;
use serde_json::{Value, json};

use crate::support::broker::{Broker, WAIT, send};
use crate::support::docs;
use crate::support::fault_proxy::FaultProxy;
use crate::support::nodes::{Cluster, wait_out};
use crate::support::postgresql::PostgreSQL;
use crate::support::replication::replicate;
use crate::support::s3::Store;
use crate::support::server::{NDJSON, Server, agent, answer, eventually};

/// Enough accounts for five splits, each of which the fault proxy counts as a large answer.
const ACCOUNTS: i64 = 300_000;
const TABLE: &str = "CREATE TABLE accounts (id BIGINT PRIMARY KEY, cash BIGINT MERGE SUM, \
    saved BIGINT MERGE SUM, n BIGINT MERGE SUM, numbers BIGINT MERGE SUM, pad TEXT)";
const AUDIT: &str = "SELECT sum(money), sum(accounts), bool_and(2 * numbers = n * (n + 1)) FROM (
    SELECT sum(cash + saved) AS money, count(*) AS accounts, sum(n) AS n, sum(numbers) AS numbers
    FROM accounts GROUP BY id % 2)";

#[derive(Default)]
struct Bank {
    /// The expected cash, savings, count and sum of sequence numbers of each account.
    expected: Mutex<BTreeMap<i64, [i64; 4]>>,
    sound_reads: AtomicI64,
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
    fn event(&self, id: i64, added: [i64; 4]) -> String {
        let mut expected = self.expected.lock();
        expected.entry(id).or_default().iter_mut().zip(added).for_each(|(sum, it)| *sum += it);
        let [cash, saved, n, numbers] = added;
        json!({"id": id, "cash": cash, "saved": saved, "n": n, "numbers": numbers}).to_string()
    }

    fn produce(&self, broker: &Broker, topic: &str) {
        let producer = broker.producer();
        for number in (1..).take_while(|_| !self.is_closing.load(SeqCst)) {
            for partition in 0..2 {
                let (amount, id) = (fastrand::i64(1..1000), fastrand::i64(0..ACCOUNTS / 2) * 2);
                let record = self.event(id + i64::from(partition), [-amount, amount, 1, number]);
                send(&producer, topic, partition, None, Some(&record));
            }
            sleep(Duration::from_millis(10));
        }
        producer.flush(WAIT).unwrap();
    }

    fn transfer(&self, server: &Server) {
        let amount = fastrand::i64(1..1000);
        let side = |cash| self.event(fastrand::i64(0..ACCOUNTS), [cash, 0, 0, 0]);
        server.write("accounts", NDJSON, [-amount, amount].map(side).join("\n")).ok();
    }

    fn audit(&self, copy: &FaultProxy) {
        while !self.is_closing.load(SeqCst) {
            sleep(Duration::from_millis(100));
            let request = agent(WAIT).post(format!("http://{}/v1/sql", copy.address));
            let request = request.header("Content-Type", "application/json");
            let answer = request.send(json!({"sql": AUDIT}).to_string()).and_then(answer);
            let Some(answer) = answer.ok().filter(|answer| answer.status != 503) else { continue };
            let found = answer.ok()["rows"].take();
            if self.sound_reads.load(SeqCst) > 0 || found != json!([[null, null, null]]) {
                assert_eq!(found, json!([[0, ACCOUNTS, true]]), "the source never had this state");
                self.sound_reads.fetch_add(1, SeqCst);
            }
        }
    }
}

fn kill(server: &mut Server, proxy: &FaultProxy) {
    // Disconnect the proxy first, because another test's server may get the freed port.
    proxy.lead_to("");
    server.crash_and_restart();
    proxy.lead_to(&server.url);
}

fn status(copy: &Server, columns: &str) -> Value {
    copy.sql(&format!("SELECT {columns} FROM system.replications"))[0].take()
}

/// Lets one split through the fault proxy. Breaks the proxy once that split is finished and the
/// replication has started afresh `fresh_copies` times.
fn stall_in_the_first_copy(copy: &Server, proxy: &FaultProxy, fresh_copies: i64) {
    proxy.pass_one_large_answer();
    eventually("one split is finished", || {
        let found = status(copy, "state, fresh_copies, splits_done");
        assert_eq!(found[0], "copying");
        (found == json!(["copying", fresh_copies, 1])).then_some(())
    });
    proxy.break_after(0);
}

fn fail_over(topic: &str, mut source: Server, mut copy: Server) {
    let (broker, bank) = (Broker::shared(), Bank::default());
    broker.create_topic(topic, 2);
    source.sql(TABLE);
    let accounts: String =
        (0..ACCOUNTS).map(|id| format!("{id},0,0,0,0,{:x}\n", fastrand::u128(..))).collect();
    source.write("accounts", "text/csv", format!("id,cash,saved,n,numbers,pad\n{accounts}")).ok();
    source.sql(&format!(
        "CREATE SOURCE transfers INTO accounts FROM KAFKA WITH (brokers = '{}', topic = '{topic}')",
        broker.address
    ));
    let (to_source, to_copy) = (FaultProxy::to(&source.url), FaultProxy::to(&copy.url));
    let url = format!("http://{}", to_source.address);
    replicate(&url, &copy, "accounts", ", shards = 3, paused = true");
    to_source.break_after(0);
    copy.sql("ALTER REPLICATION accounts RESUME");

    scope(|scope| {
        let _closing = Closing(&bank);
        scope.spawn(|| bank.produce(&broker, topic));
        let auditor = scope.spawn(|| bank.audit(&to_copy));
        for fresh_copies in 0..3 {
            stall_in_the_first_copy(&copy, &to_source, fresh_copies);
            kill(&mut copy, &to_copy);
            assert_eq!(status(&copy, "splits_done, splits"), json!([1, 5]));
            if fresh_copies < 2 {
                kill(&mut source, &to_source);
            }
        }
        to_source.restore();
        for turn in 0..10 {
            let position = status(&copy, "source_position")[0].as_i64();
            let reads = bank.sound_reads.load(SeqCst);
            eventually("a delta is shown, and read", || {
                bank.transfer(&source);
                assert!(!auditor.is_finished());
                let has_moved = status(&copy, "source_position")[0].as_i64() > position;
                (has_moved && bank.sound_reads.load(SeqCst) > reads).then_some(())
            });
            sleep(Duration::from_millis(fastrand::u64(..250)));
            if turn % 2 == 0 {
                kill(&mut source, &to_source);
            } else {
                kill(&mut copy, &to_copy);
            }
        }
        assert_eq!(status(&copy, "fresh_copies"), json!([2]));

        // Wait for the follower first: an HTTP write that was not replicated cannot be recovered.
        let head = source.sql("SELECT position FROM system.tables");
        let has_them = format!("SELECT source_position >= {} FROM system.replications", head[0][0]);
        wait_out(&copy, &has_them, json!([[true]]));
        to_source.break_after(0);
        let offsets = "SELECT sum(next_offset) FROM system.sources";
        eventually("the source is ahead", || {
            (source.sql(offsets)[0][0].as_i64() > copy.sql(offsets)[0][0].as_i64()).then_some(())
        });
        source.crash();
        copy.sql("ALTER REPLICATION accounts PROMOTE");
        copy.sql("ALTER SOURCE transfers RESUME");
        bank.transfer(&copy);
        sleep(Duration::from_secs(1));
    });

    let mut expected = bank.expected.into_inner();
    expected.retain(|_, sums| *sums != [0; 4]);
    let records: i64 = expected.values().map(|sums| sums[2]).sum();
    wait_out(&copy, "SELECT sum(next_offset) FROM system.sources", json!([[records]]));
    let rows = expected.into_iter().map(|(id, [a, b, c, d])| [id, a, b, c, d]);
    let used =
        "SELECT id, cash, saved, n, numbers FROM accounts WHERE cash <> 0 OR n > 0 ORDER BY id";
    assert_eq!(copy.sql(used), json!(rows.collect::<Vec<_>>()));
    copy.expect_sound("accounts");
}

#[test]
fn a_cluster_takes_over_from_one_machine() {
    let database = PostgreSQL::start();
    let [node] = Cluster::new(&database, Store::shared()).nodes(["a"]);
    fail_over("to-a-cluster", Server::start(), node);
}

#[test]
fn one_machine_takes_over_from_a_cluster() {
    let database = PostgreSQL::start();
    let [node] = Cluster::new(&database, Store::shared()).nodes(["a"]);
    fail_over("from-a-cluster", node, Server::start());
}

#[test]
fn the_guide_to_disaster_recovery_holds() {
    let (broker, mut east, west) = (Broker::shared(), Server::start(), Server::start());
    let proxy = FaultProxy::to(&east.url);
    let edit = |block: &str| {
        let block = block.replace("localhost:9092", &broker.address);
        block.replace("127.0.0.1:7580", &proxy.address)
    };
    broker.create_topic("dr-payments", 1);
    docs::run_with("guides/recovery.md", &west, edit, |marks, block| match marks {
        "json dr-payments" => broker.produce("dr-payments", 0, block.lines()),
        "shell stop-east" => east.crash(),
        "shell start-east" => {
            east.restart().unwrap();
            proxy.lead_to(&east.url);
        }
        _ => {}
    });
}
