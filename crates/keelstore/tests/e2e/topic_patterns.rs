//! One source that reads several topics, with their records' headers, and reports its offsets.

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::json;

use crate::support::broker::{Broker, WAIT};
use crate::support::server::{Server, eventually};
use crate::support::sources::{TOTALS, events, failure};

#[test]
fn a_pattern_takes_each_record_once_as_topics_come_and_go() {
    let (broker, mut server) = (Broker::shared(), Server::with_table_t());
    for topic in ["part.2", "part.2x", "apart.1"] {
        broker.create_topic(topic, 2);
        broker.produce(topic, 1, events(0..3));
    }
    let create = |pattern: &str| {
        format!(
            "CREATE SOURCE s INTO t FROM KAFKA WITH (brokers = '{}', topic_pattern = '{pattern}', on_error = 'skip', consumer_group = 'watched')",
            broker.address
        )
    };
    server.try_sql(&create("a)|(b"), json!([])).fails(400, &["regular expression"]);
    server.sql(&create(r"part\.\d+"));
    server.wait_for(TOTALS, json!([[3, 3]]));
    broker.create_topic("part.1", 2);
    broker.produce("part.1", 1, events(0..5).chain(["bad".to_owned()]));
    server.wait_for(TOTALS, json!([[5, 8]]));
    server.crash_and_restart();
    server.wait_for(
        "SELECT topic, partition, next_offset FROM system.sources WHERE next_offset > 0 ORDER BY 2",
        json!([["part.2", 1, 3], ["part.1", 10_001, 6]]),
    );
    assert!(
        server
            .sql("SELECT origin FROM system.rejects")
            .to_string()
            .contains("topic part.1, partition 1, offset 5")
    );

    let monitor: BaseConsumer = broker.config().set("group.id", "watched").create().unwrap();
    eventually("the group has the offsets", || {
        let mut asked = TopicPartitionList::new();
        ["part.1", "part.2"].iter().for_each(|topic| _ = asked.add_partition(topic, 1));
        let offsets = Vec::from_iter(
            monitor.committed_offsets(asked, WAIT).ok()?.elements().iter().map(|it| it.offset()),
        );
        (offsets == [Offset::Offset(6), Offset::Offset(3)]).then_some(())
    });

    broker.delete_topic("part.2");
    broker.produce("part.1", 0, events(0..1));
    server.wait_for(TOTALS, json!([[5, 9]]));
    server.wait_for("SELECT count(error) FROM system.sources", json!([[0]]));
    broker.create_topic("part.2", 2);
    let error = failure(&server);
    assert!(error.contains("topic part.2 was deleted and created again"), "{error}");
    broker.produce("part.2", 1, events(0..1));
    server.sql(error.split_once("new one: ").unwrap().1);
    server.wait_for(TOTALS, json!([[5, 10]]));
}

#[test]
fn a_transform_reads_the_topic_and_the_headers() {
    let (broker, server) = (Broker::shared(), Server::start());
    broker.create_topic("headed", 1);
    let given: [(&str, Option<&[u8]>); 4] = [
        ("tenant", Some(b"a")),
        ("none", None),
        ("raw", Some(b"\0\xff")),
        ("tenant", Some("\"é".as_bytes())),
    ];
    let headers = given
        .into_iter()
        .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value }));
    let producer = broker.producer();
    producer
        .send(BaseRecord::<str, _>::to("headed").payload(r#"{"k": 1}"#).headers(headers))
        .unwrap();
    producer.flush(WAIT).unwrap();
    broker.produce("headed", 0, [r#"{"k": 2, "_topic": "own"}"#]);
    let from = format!("WITH (brokers = '{}', topic = 'headed')", broker.address);
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, topic TEXT, tenant TEXT, headers TEXT)");
    server.sql(&format!("CREATE SOURCE s INTO t FROM KAFKA (k INT) {from} AS SELECT k, _topic AS topic, _headers ->> 'tenant' AS tenant, _headers::TEXT AS headers"));
    let all = r#"{"raw": "\\x00ff", "none": null, "tenant": "\"é"}"#;
    server.wait_for(
        "SELECT * FROM t ORDER BY k",
        json!([[1, "headed", "\"é", all], [2, "headed", null, "{}"]]),
    );
    // A column of that name comes first.
    server.sql("CREATE TABLE own (k INT PRIMARY KEY, _topic TEXT)");
    server.sql(&format!("CREATE SOURCE own INTO own FROM KAFKA {from} AS SELECT k, _topic"));
    server.wait_for("SELECT * FROM own ORDER BY k", json!([[1, null], [2, "own"]]));
}
