//! A source or a replication notices that what it reads no longer continues what it has read.

use std::process::Command;
use std::time::Duration;

use rdkafka::producer::{BaseProducer, Producer};
use serde_json::json;

use crate::support::broker::{Broker, WAIT, send};
use crate::support::fault_proxy::FaultProxy;
use crate::support::file_source::{SUMS, TOTAL};
use crate::support::programs::expect_success;
use crate::support::replication::replicate;
use crate::support::server::{Server, eventually};
use crate::support::sources::{TOTALS, create_source, events, failure, setup};

#[test]
fn a_stop_and_a_start_at_one_time_lose_no_record_of_an_open_transaction() {
    let (broker, server) = setup("open_transaction", 1);
    let producer: BaseProducer = broker.config().set("transactional.id", "open").create().unwrap();
    producer.init_transactions(WAIT).unwrap();
    producer.begin_transaction().unwrap();
    events(0..5).for_each(|event| send(&producer, "open_transaction", 0, None, Some(&event)));
    producer.flush(WAIT).unwrap();
    let now = server.sql("SELECT now() + INTERVAL '5 milliseconds'")[0][0].take();
    for bound in ["stop", "start"] {
        let from = format!(
            "brokers = '{}', topic = 'open_transaction', {bound} = '{}'",
            broker.address,
            now.as_str().unwrap()
        );
        server.sql(&format!("CREATE SOURCE to_{bound} INTO t FROM KAFKA WITH ({from})"));
    }
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(server.sql("SELECT DISTINCT state FROM system.sources"), json!([["running"]]));
    producer.commit_transaction(WAIT).unwrap();
    broker.produce("open_transaction", 0, events(5..7));
    server.wait_for(
        "SELECT state, lag FROM system.sources ORDER BY name",
        json!([["running", 0], ["finished", 0]]),
    );
    assert_eq!(server.sql(TOTALS), json!([[7, 7]]));
}

#[test]
fn a_log_that_was_truncated_and_refilled_fails_the_source() {
    let (mut broker, server) = (Broker::start(), Server::with_table_t());
    broker.create_topic("refilled", 1);
    broker.produce("refilled", 0, events(0..10));
    create_source(&server, &broker, "refilled", "");
    server.wait_for(TOTALS, json!([[10, 10]]));
    server.sql("ALTER SOURCE refilled PAUSE");
    broker.kill();
    std::fs::write(broker.file("data/refilled-0/00000000000000000000.log"), "").unwrap();
    broker.restart();
    broker.produce("refilled", 0, events(20..40));

    server.sql("ALTER SOURCE refilled RESUME");
    assert!(failure(&server).contains("truncated and refilled"));
    assert_eq!(server.sql(TOTALS), json!([[10, 10]]));
    server.sql("ALTER SOURCE refilled RESET TO EARLIEST FORCE");
    server.wait_for(TOTALS, json!([[30, 30]]));
}

#[test]
fn a_source_that_lags_past_the_retention_of_tombstones_fails() {
    let (broker, server) = (Broker::shared(), Server::with_table_t());
    let config = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "1"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "1"),
    ];
    broker.create_topic_with("forgetful", 1, &config);
    let produce = |second: i64, k: i64, is_delete: bool| {
        broker.produce_at(
            ("forgetful", 0),
            second * 1000,
            [(k.to_string(), events(k..k + 1).find(|_| !is_delete))],
        );
    };
    produce(1, 1, false);
    create_source(&server, &broker, "forgetful", "");
    server.wait_for("SELECT next_offset, lag FROM system.sources", json!([[1, 0]]));
    server.sql("ALTER SOURCE forgetful PAUSE");
    produce(2, 1, true);
    let mut second = 2;
    eventually("the tombstone is gone", || {
        second += 1;
        produce(second, 2, false);
        (server.sql("PREVIEW SOURCE forgetful")[0][1] == "upsert").then_some(())
    });
    // A source that is only a few seconds behind does not ask.
    std::thread::sleep(Duration::from_secs(6));
    server.sql("ALTER SOURCE forgetful RESUME");
    assert!(failure(&server).contains("deletes may be missing"));
}

#[test]
fn a_replication_whose_source_was_restored_from_an_older_copy_fails() {
    let (mut source, copy) = (Server::start(), Server::start());
    let (proxy, folder) = (FaultProxy::to(&source.url), source.folder.path().to_owned());
    let mut restart_after = |script: &str, writes: usize| {
        source.crash();
        expect_success(Command::new("sh").args(["-ec", script]).current_dir(&folder));
        source.restart().unwrap();
        source.sql(&SUMS.replace("TABLE", "TABLE IF NOT EXISTS"));
        (0..writes).for_each(|_| drop(source.sql("INSERT INTO t (k, n) VALUES (1, 1)")));
        proxy.lead_to(&source.url);
    };
    restart_after("", 1);
    restart_after("cp -r data older", 1);
    replicate(&format!("http://{}", proxy.address), &copy, "t", "");
    copy.wait_for(TOTAL, json!([[2]]));

    restart_after("rm -r data; mv older data", 5);
    copy.wait_for(
        "SELECT state, error LIKE '%older copy%' FROM system.replications",
        json!([["failed", true]]),
    );
    assert_eq!(copy.sql(TOTAL), json!([[2]]));
}
