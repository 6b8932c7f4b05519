//! Sources, against a real broker.

use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::producer::{BaseProducer, Producer};
use serde_json::json;

use crate::support::broker::{Broker, WAIT, reserve_address, send};
use crate::support::server::{Server, eventually};
use crate::support::sources::{
    TOTALS, create_source, events, failure, follow_advice, setup, wait_until_caught_up,
};

#[test]
fn every_sum_is_exact_after_ten_kills() {
    const KEYS: usize = 500;
    let (broker, mut server) = setup("kills", 4);
    create_source(&server, &broker, "kills", "");
    let (producer, mut random) = (broker.producer(), fastrand::Rng::with_seed(1));
    let (mut sums, mut sent, mut kills) = ([0_i64; KEYS], 0, 0);
    let read = |server: &Server| {
        server.sql("SELECT sum(next_offset) FROM system.sources")[0][0].as_i64().unwrap_or(0)
    };
    for round in 0.. {
        // Build a backlog of several commits. It grows whenever the server finishes it before the
        // kill.
        server.sql("ALTER SOURCE kills PAUSE");
        let before = read(&server);
        while sent < before + 200_000 * (1 + round - kills) {
            let (k, n) = (random.usize(..KEYS), random.i64(-1000..1000));
            sums[k] += n;
            let event = format!(r#"{{"k":{k},"ts":{},"n":{n}}}"#, random.u16(..));
            send(&producer, "kills", random.i32(0..4), None, Some(&event));
            sent += 1;
            if sent % 50_000 == 0 {
                producer.flush(WAIT).unwrap();
            }
        }
        producer.flush(WAIT).unwrap();
        server.sql("ALTER SOURCE kills RESUME");
        eventually("the source moves on", || (read(&server) > before).then_some(()));
        if round % 3 == 0 {
            server.sql("FLUSH TABLE t");
        }
        std::thread::sleep(Duration::from_millis(random.u64(..50)));
        server.crash_and_restart();
        // Only a kill that left records unread counts.
        kills += i64::from(read(&server) < sent);
        assert!(round < 20, "the kills do not find the server reading");
        if kills == 10 {
            break;
        }
    }
    wait_until_caught_up(&server);
    assert_eq!(read(&server), sent);
    assert_eq!(
        server.sql("SELECT k, n FROM t ORDER BY k"),
        json!(sums.iter().enumerate().collect::<Vec<_>>())
    );
    server.expect_sound("t");
}

#[test]
fn only_committed_transactions_are_read_and_lag_passes_their_markers() {
    let (broker, server) = setup("transactions", 1);
    let producer: BaseProducer = broker.config().set("transactional.id", "one").create().unwrap();
    producer.init_transactions(WAIT).unwrap();
    for (keys, commit) in [(0..5, true), (0..50, false)] {
        producer.begin_transaction().unwrap();
        events(keys).for_each(|event| send(&producer, "transactions", 0, None, Some(&event)));
        producer.flush(WAIT).unwrap();
        if commit { producer.commit_transaction(WAIT) } else { producer.abort_transaction(WAIT) }
            .unwrap();
    }
    create_source(&server, &broker, "transactions", "");
    server.wait_for("SELECT next_offset, lag FROM system.sources", json!([[57, 0]]));
    assert_eq!(server.sql(TOTALS), json!([[5, 5]]));

    server.sql("DROP SOURCE transactions");
    create_source(&server, &broker, "transactions", ", stop = 'latest'");
    server.wait_for("SELECT state, next_offset FROM system.sources", json!([["finished", 57]]));
    assert_eq!(server.sql(TOTALS), json!([[5, 10]]));
}

#[test]
fn a_recreated_topic_fails_the_source() {
    let (broker, server) = setup("recreated", 1);
    broker.produce("recreated", 0, events(0..100));
    create_source(&server, &broker, "recreated", "");
    server.wait_for(TOTALS, json!([[100, 100]]));
    broker.delete_topic("recreated");
    broker.create_topic("recreated", 1);
    broker.produce("recreated", 0, events(0..150));
    let error = failure(&server);
    assert!(error.contains("deleted and created again"), "{error}");
    assert!(error.ends_with("RESET TO EARLIEST FORCE"), "{error}");
    server.try_sql("ALTER SOURCE recreated RESET TO EARLIEST", json!([])).fails(400, &["FORCE"]);
    assert_eq!(server.sql(TOTALS), json!([[100, 100]]));

    follow_advice(&server);
    server.wait_for(TOTALS, json!([[150, 250]]));
}

#[test]
fn a_new_partition_is_read_from_its_start_even_by_a_source_that_began_at_the_end() {
    let (broker, server) = setup("growing", 1);
    broker.produce("growing", 0, events(0..7));
    create_source(&server, &broker, "growing", ", start = 'latest'");
    broker.produce("growing", 0, events(10..12));
    broker.set_partitions("growing", 2);
    broker.produce("growing", 1, events(20..30));
    server.wait_for(
        "SELECT partition, next_offset, lag FROM system.sources ORDER BY 1",
        json!([[0, 9, 0], [1, 10, 0]]),
    );
    assert_eq!(server.sql(TOTALS), json!([[12, 12]]));
}

#[test]
fn a_source_can_start_at_a_time() {
    let (broker, server) = setup("timed", 2);
    broker.produce("timed", 0, events(0..3));
    broker.produce("timed", 1, events(3..6));
    std::thread::sleep(Duration::from_millis(5));
    let now = server.sql("SELECT now()")[0][0].take();
    std::thread::sleep(Duration::from_millis(5));
    broker.produce("timed", 0, events(6..8));
    create_source(&server, &broker, "timed", &format!(", start = '{}'", now.as_str().unwrap()));
    wait_until_caught_up(&server);
    assert_eq!(server.sql("SELECT k FROM t ORDER BY k"), json!([[6], [7]]));
}

#[test]
fn records_deleted_while_paused_fail_the_source() {
    let (broker, mut server) = setup("trimmed", 2);
    broker.produce("trimmed", 0, events(0..10));
    create_source(&server, &broker, "trimmed", "");
    server.wait_for(TOTALS, json!([[10, 10]]));
    server.sql("ALTER SOURCE trimmed PAUSE");
    broker.produce("trimmed", 0, events(10..30));
    broker.produce("trimmed", 1, events(30..56));
    server.crash_and_restart();
    server.wait_for(
        "SELECT state, next_offset, lag FROM system.sources ORDER BY partition",
        json!([["paused", 10, 20], ["paused", 0, 26]]),
    );
    broker.delete_records_before("trimmed", 25);
    server.sql("ALTER SOURCE trimmed RESUME");
    let error = failure(&server);
    assert!(error.contains("partition 0 lost offsets 10 to 24"), "{error}");
    assert!(error.contains("partition 1 lost offsets 0 to 24"), "{error}");
    assert_eq!(server.sql(TOTALS), json!([[10, 10]]));

    follow_advice(&server);
    server.wait_for(TOTALS, json!([[16, 16]]));
}

#[test]
fn the_gaps_of_a_compacted_topic_are_not_lost_records() {
    let (broker, server) = (Broker::shared(), Server::with_table_t());
    let config =
        [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    broker.create_topic_with("compacted", 1, &config);
    // A later timestamp starts a segment, and the broker compacts all but the last.
    let produce = |second: i64, keys: Range<i64>| {
        let records = keys.clone().map(|k| k.to_string()).zip(events(keys).map(Some));
        broker.produce_at(("compacted", 0), second * 1000, records);
    };
    produce(1, 0..5);
    create_source(&server, &broker, "compacted", "");
    server.wait_for(TOTALS, json!([[5, 5]]));
    server.sql("ALTER SOURCE compacted PAUSE");
    (2..5).for_each(|second| produce(second, 0..5));
    broker.produce_at(("compacted", 0), 5000, [("4".to_owned(), None)]);
    produce(6, 5..6);
    eventually("the cursor lies in a gap", || {
        (server.sql("PREVIEW SOURCE compacted").as_array()?.len() == 6).then_some(())
    });
    server.sql("ALTER SOURCE compacted RESUME");
    server.wait_for("SELECT next_offset, lag FROM system.sources", json!([[22, 0]]));
    assert_eq!(server.sql(TOTALS), json!([[5, 9]]));

    server.sql("ALTER SOURCE compacted RESET TO EARLIEST FORCE");
    server.wait_for(TOTALS, json!([[5, 14]]));
}

#[test]
fn every_codec_is_read() {
    let (broker, server) = (Broker::shared(), Server::with_table_t());
    for (codec, first) in [("gzip", 0), ("snappy", 1000), ("lz4", 2000), ("zstd", 3000)] {
        // Let the broker compress, because a producer could decide that compression is not worth
        // it.
        broker.create_topic_with(codec, 1, &[("compression.type", codec)]);
        broker.produce(codec, 0, events(first..first + 1000));
        create_source(&server, &broker, codec, "");
    }
    server.wait_for(TOTALS, json!([[4000, 4000]]));
}

#[test]
fn a_bad_record_stops_the_source_until_it_is_skipped() {
    let (broker, mut server) = setup("malformed", 1);
    let bad = ["{\"k\": 3, ".to_owned(), json!({"ts": 1}).to_string()];
    broker.produce("malformed", 0, events(0..3).chain(bad).chain(events(4..6)));
    create_source(&server, &broker, "malformed", "");
    let error = failure(&server);
    assert!(error.starts_with("partition 0, offset 3: malformed JSON"), "{error}");
    server.crash_and_restart();
    assert_eq!((failure(&server), server.sql(TOTALS)), (error.clone(), json!([[3, 3]])));

    follow_advice(&server);
    server.wait_for(TOTALS, json!([[5, 5]]));
    server.crash_and_restart();
    wait_until_caught_up(&server);
    let expected = json!([
        ["source malformed, partition 0, offset 3", "{\"k\": 3, "],
        ["source malformed, partition 0, offset 4", "{\"ts\":1}"]
    ]);
    assert_eq!(server.sql("SELECT origin, record FROM system.rejects ORDER BY origin"), expected);
}

#[test]
fn two_sources_merge_into_one_row_and_a_record_with_no_value_deletes_it() {
    let (broker, server) = setup("names", 1);
    broker.create_topic("counts", 1);
    broker.produce(
        "names",
        0,
        (1..4).map(|k| json!({"k": k, "ts": 1, "a": "x", "colour": "red"}).to_string()),
    );
    broker.produce("counts", 0, (1..4).map(|k| json!({"k": k, "ts": 9, "n": k}).to_string()));
    create_source(&server, &broker, "counts", ", deletes = 'ignore'");
    wait_until_caught_up(&server);
    create_source(&server, &broker, "names", ", unknown_fields = 'ignore'");
    server.wait_for(
        "SELECT ts, a, n FROM t ORDER BY k",
        json!([[9, "x", 1], [9, "x", 2], [9, "x", 3]]),
    );
    assert_eq!(
        server.sql("SELECT unknown_fields FROM system.sources ORDER BY name"),
        json!([[null], [{"colour": 3}]])
    );

    let producer = broker.producer();
    for (topic, key) in [("names", "{\"k\": 1}"), ("names", "2"), ("counts", "3")] {
        send(&producer, topic, 0, Some(key), None);
    }
    producer.flush(WAIT).unwrap();
    wait_until_caught_up(&server);
    assert_eq!(server.sql("SELECT k FROM t"), json!([[3]]));

    server.try_sql("DROP TABLE t", json!([])).fails(400, &["feeds this table", "CASCADE"]);
    server.sql("DROP TABLE t CASCADE");
    assert_eq!(server.sql("SELECT * FROM system.sources"), json!([]));
}

#[test]
fn a_restart_of_the_broker_is_waited_out_and_does_not_delay_a_stop() {
    let mut broker = Broker::start();
    // One server is restarted while the broker is down, and the other runs through the outage.
    let (mut server, steady) = (Server::with_table_t(), Server::with_table_t());
    create_source(&server, &broker, "outage", "");
    create_source(&steady, &broker, "outage", ", on_error = 'skip'");
    let waiting = "SELECT state, error LIKE 'cannot read topic%' FROM system.sources";
    server.wait_for(waiting, json!([["running", true]]));
    broker.create_topic("outage", 1);
    broker.produce("outage", 0, events(0..10));
    server.wait_for(TOTALS, json!([[10, 10]]));
    steady.wait_for(TOTALS, json!([[10, 10]]));

    broker.kill();
    server.wait_for(waiting, json!([["running", true]]));
    let asked = Instant::now();
    assert!(server.terminate().success());
    assert!(asked.elapsed() < Duration::from_secs(10), "the documented deadline is 6 seconds");

    server.crash_and_restart();
    broker.restart();
    broker.produce("outage", 0, events(0..10));
    for server in [server, steady] {
        let states = "SELECT state, lag, error FROM system.sources";
        server.wait_for(states, json!([["running", 0, null]]));
        assert_eq!(server.sql(TOTALS), json!([[10, 20]]));
        assert_eq!(server.sql("SELECT * FROM system.rejects"), json!([]));
    }
}

#[test]
fn one_dead_address_among_the_brokers_is_no_outage() {
    let (broker, server) = setup("halfdead", 1);
    broker.produce("halfdead", 0, events(0..10));
    let (_socket, closed) = reserve_address();
    for nth in 0..5 {
        let from = format!("brokers = '{closed},{}', topic = 'halfdead'", broker.address);
        server.sql(&format!("CREATE SOURCE s{nth} INTO t FROM KAFKA WITH ({from})"));
    }
    server.wait_for(TOTALS, json!([[10, 50]]));
    assert!(!server.read("log").contains("retrying"), "{}", server.read("log"));
}
