//! Kafka sinks, as a reader of committed records sees them.

use std::collections::BTreeMap;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::support::broker::{Broker, WAIT};
use crate::support::file_source::{SUMS, serve};
use crate::support::nodes::{Cluster, wait_out};
use crate::support::postgresql::PostgreSQL;
use crate::support::registry::Registry;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};
use crate::support::sources::run_page;

/// A sink, and a reader of the topic of the same name.
struct Feed {
    name: &'static str,
    config: ClientConfig,
    next: i64,
}

impl Feed {
    /// `options` starts with a comma. Only FLUSH SINK and a restart run a round, unless they say otherwise.
    fn new(
        server: &Server,
        broker: &Broker,
        (name, from): (&'static str, &str),
        options: &str,
    ) -> Self {
        let interval = if options.contains("interval") { "" } else { ", interval = '1 minute'" };
        server.sql(&format!("CREATE SINK {name} FROM {from} INTO KAFKA WITH (brokers = '{}', topic = '{name}'{interval}{options})", broker.address));
        let mut config = broker.config();
        config
            .set("group.id", "tests")
            .set("enable.partition.eof", "true")
            .set("fetch.wait.max.ms", "10");
        Self { name, config, next: 0 }
    }

    /// Flushes the sink, and returns the new records.
    fn bytes(&mut self, server: &Server) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        wait_out(server, &format!("FLUSH SINK {}", self.name), json!([]));
        let (mut start, mut records) = (TopicPartitionList::new(), Vec::new());
        // The broker writes a transaction's marker a moment after it has committed.
        let [all, consumer]: [BaseConsumer; 2] = ["read_uncommitted", "read_committed"]
            .map(|level| self.config.set("isolation.level", level).create().unwrap());
        let end = all.fetch_watermarks(self.name, 0, WAIT).unwrap().1;
        eventually("the transactions have ended", || {
            (consumer.fetch_watermarks(self.name, 0, WAIT).unwrap().1 >= end).then_some(())
        });
        start.add_partition_offset(self.name, 0, Offset::Offset(self.next)).unwrap();
        consumer.assign(&start).unwrap();
        loop {
            let record = match consumer.poll(WAIT).unwrap() {
                Err(KafkaError::PartitionEOF(_)) => return records,
                record => record.unwrap(),
            };
            records.push((record.key().unwrap().to_vec(), record.payload().map(<[u8]>::to_vec)));
            self.next = record.offset() + 1;
        }
    }

    /// The new records as pairs of JSON, in the order of their keys.
    fn read(&mut self, server: &Server) -> Value {
        let (mut records, parse) =
            (self.bytes(server), |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap());
        records.sort_by(|a, b| a.0.cmp(&b.0));
        records
            .iter()
            .map(|(key, value)| json!([parse(key), value.as_deref().map(parse)]))
            .collect()
    }

    /// Each new change as its operation, and a column before and after.
    fn changes(&mut self, server: &Server, column: &str) -> Value {
        let change = |[_, it]: [Value; 2]| {
            if it.is_null() {
                it
            } else {
                json!([it["op"], it["before"][column], it["after"][column]])
            }
        };
        serde_json::from_value::<Vec<_>>(self.read(server))
            .unwrap()
            .into_iter()
            .map(change)
            .collect()
    }
}

#[test]
fn merged_rows_and_tombstones_arrive_once_through_crashes() {
    let (broker, mut server) = (Broker::shared(), Server::start());
    server.sql(SUMS);
    server.sql("INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')");
    let mut plain = Feed::new(&server, &broker, ("merged", "t"), "");
    let mut full = Feed::new(&server, &broker, ("enveloped", "t"), ", envelope = 'debezium'");
    assert_eq!(plain.read(&server).as_array().unwrap().len(), 3);
    assert_eq!(full.changes(&server, "n"), json!([["r", null, 1], ["r", null, 2], ["r", null, 3]]));
    for is_crashed in [false, true] {
        let [[before]]: [[u64; 1]; 1] =
            serde_json::from_value(server.sql("SELECT position FROM system.tables")).unwrap();
        for sql in [
            "INSERT INTO t (k, n) VALUES (1, 10), (1, 100), (4, 4)",
            "DELETE FROM t WHERE k = 2",
            "COMPACT TABLE t",
        ] {
            server.sql(sql);
        }
        if is_crashed {
            server.crash_and_restart();
        }
        let expected = json!([[{"k": 1}, {"k": 1, "n": 111, "a": "a"}], [{"k": 2}, null], [{"k": 4}, {"k": 4, "n": 4, "a": null}]]);
        assert_eq!(plain.read(&server), expected);
        assert_eq!(
            full.changes(&server, "n"),
            json!([["u", 1, 111], ["d", 2, null], null, ["c", null, 4]])
        );
        server.sql(&format!("RESTORE TABLE t FROM t AS OF POSITION {before}"));
        if is_crashed {
            server.crash_and_restart();
        }
        assert_eq!(plain.read(&server)[3], json!([{"k": 4}, null]));
        assert_eq!(
            full.changes(&server, "n"),
            json!([["u", 111, 1], ["c", null, 2], ["u", 3, 3], ["d", 4, null], null])
        );
    }
    server.sql("DELETE FROM t WHERE k > 1");
    server.sql("ALTER TABLE t SET (tombstone_ttl = '0s')");
    server.sql("VACUUM t");
    server.crash_and_restart();
    assert_eq!(plain.read(&server), json!([[{"k": 2}, null], [{"k": 3}, null]]));
    server.sql("ALTER TABLE t RENAME k TO id");
    assert_eq!(
        plain.read(&server),
        json!([[{"id": 1}, {"id": 1, "n": 1, "a": "a"}], [{"k": 1}, null]])
    );

    for sql in ["ALTER SINK merged PAUSE", "TRUNCATE t", "VACUUM t", "ALTER SINK merged RESUME"] {
        server.sql(sql);
    }
    server.try_sql("FLUSH SINK merged", json!([])).fails(400, &["without a tombstone", "RESYNC"]);
    server.sql("ALTER SINK merged RESYNC");
    server.sql("INSERT INTO t (id, a) VALUES (1, repeat('x', 1010000))");
    server.try_sql("FLUSH SINK merged", json!([])).fails(400, &["kafka.message.max.bytes"]);
    server.sql("ALTER SINK merged SET (\"kafka.message.max.bytes\" = 2000000)");
    server.sql("ALTER SINK merged RESUME");
    assert_eq!(plain.bytes(&server).len(), 1);
}

#[test]
fn avro_has_every_type_and_a_source_reads_it_back() {
    let (broker, server, mut registry) = (Broker::shared(), Server::start(), Registry::start(&[]));
    let columns = "(id UUID PRIMARY KEY, \"2 b\" BOOLEAN, s SMALLINT, r REAL, d DECIMAL(20,2), y BYTEA, day DATE, ts TIMESTAMP, tz TIMESTAMPTZ, i INTERVAL, list TEXT[], ids UUID[])";
    server.sql(&format!("CREATE TABLE t {columns}"));
    let id = "f0e1d2c3-0000-4000-8000-000000000001";
    server.sql(&format!("INSERT INTO t VALUES ('{id}', true, -1, 1.5, -1.25, 'ab', '1969-12-31', '2026-03-04 09:00', '2026-03-04 09:00+00', '2 days', ARRAY['a', NULL], '{{{id}}}')"));
    let avro =
        format!(", format = 'avro', envelope = 'debezium', schema_registry = '{}'", registry.url);
    let mut feed = Feed::new(&server, &broker, ("as_avro", "t"), &avro);
    let [(key, value)] = &feed.bytes(&server)[..] else { panic!() };
    assert_eq!(registry.read("as_avro", key), json!({"id": id}));
    let expected = json!({
        "id": id, "_2_x20b": true, "s": -1, "r": 1.5, "d": "-1.25", "y": "b'ab'", "day": "1969-12-31", "ts": "2026-03-04 09:00:00",
        "tz": "2026-03-04 09:00:00+00:00", "i": "2 days", "list": ["a", null], "ids": [id],
    });
    assert_eq!(registry.read("as_avro", value.as_ref().unwrap())["after"], expected);
    server.sql("ALTER TABLE t DROP \"2 b\"");
    server.sql("UPDATE t SET s = 5");
    server.sql("FLUSH SINK as_avro");
    server.sql("CREATE TABLE back (LIKE t INCLUDING ALL)");
    server.sql(&format!("CREATE SOURCE back INTO back FROM KAFKA WITH (brokers = '{}', topic = 'as_avro', unknown_fields = 'ignore'{avro})", broker.address));
    server.wait_for("SELECT * FROM back", server.sql("SELECT * FROM t"));
}

#[test]
fn a_live_view_sends_the_groups_that_change() {
    let (broker, mut server) = (Broker::shared(), Server::start());
    for sql in [
        "CREATE TABLE regions (id INT PRIMARY KEY, name TEXT)",
        "CREATE TABLE t (k INT PRIMARY KEY, region INT, n INT)",
        "INSERT INTO regions VALUES (1, 'east'), (2, 'west')",
        "INSERT INTO t VALUES (1, 1, 1), (2, 1, 2), (3, 2, 4)",
        "CREATE MATERIALIZED VIEW sums AS SELECT sum(n) AS total, name AS region FROM t JOIN regions r ON r.id = region GROUP BY name",
    ] {
        server.sql(sql);
    }
    let mut feed = Feed::new(&server, &broker, ("groups", "sums"), ", envelope = 'debezium'");
    assert_eq!(feed.read(&server)[1][0], json!({"region": "west"}));
    server.sql("UPDATE t SET n = 10 WHERE k = 1");
    assert_eq!(feed.changes(&server, "total"), json!([["u", 3, 12]]));
    for sql in [
        "UPDATE regions SET name = 'north' WHERE id = 2",
        "ALTER MATERIALIZED VIEW sums RENAME TO totals",
        "INSERT INTO t VALUES (4, 1, 0)",
        "COMPACT TABLE t",
    ] {
        server.sql(sql);
    }
    server.crash_and_restart();
    assert_eq!(feed.changes(&server, "total"), json!([["c", null, 4], ["d", 4, null], null]));
    server.try_sql("DROP MATERIALIZED VIEW totals", json!([])).fails(400, &["has the sink"]);
}

#[test]
fn sinks_move_from_a_frozen_node_and_fence_it() {
    let (broker, database) = (Broker::shared(), PostgreSQL::start());
    let cluster = Cluster::new(&database, Store::shared());
    let nodes =
        BTreeMap::from_iter(["a", "b", "c"].into_iter().zip(cluster.nodes(["a", "b", "c"])));
    nodes["a"].sql(&format!("{SUMS} WITH (replicas = 2)"));
    let mut feed = Feed::new(
        &nodes["a"],
        &broker,
        ("moving", "t"),
        ", envelope = 'debezium', interval = '100ms'",
    );
    nodes["a"].sql(&format!(
        "CREATE SINK lake FROM t INTO ICEBERG WITH (url = '{}-lake', interval = '1s')",
        cluster.store
    ));
    let add = |node: &Server| {
        let insert = "INSERT INTO t (k, n) SELECT i, 1 FROM generate_series(1, 200) i";
        eventually("a write succeeds", || {
            (node.try_sql(insert, json!([])).status == 200).then_some(())
        })
    };
    let add = |node: &Server| (0..3).for_each(|_| add(node));
    add(&nodes["a"]);
    let runner = eventually("the sink runs", || {
        Some(
            nodes["b"].sql("SELECT node FROM system.sinks WHERE name = 'moving' AND position > 0")
                [0][0]
                .as_str()?
                .to_owned(),
        )
    });
    let (frozen, other) = (&nodes[&*runner], nodes.iter().find(|it| *it.0 != runner).unwrap().1);
    kill_process(frozen.pid(), Signal::STOP).unwrap();
    wait_out(
        other,
        &format!("SELECT count(*) FROM system.sinks WHERE node <> '{runner}'"),
        json!([[2]]),
    );
    add(other);
    wait_out(other, "FLUSH SINK moving", json!([]));
    kill_process(frozen.pid(), Signal::CONT).unwrap();
    add(other);
    let mut totals = BTreeMap::new();
    for change in feed.read(other).as_array().unwrap() {
        let last = totals.insert(change[0].to_string(), change[1]["after"]["n"].clone());
        assert_eq!(
            change[1]["before"]["n"],
            last.unwrap_or_default(),
            "a change is lost or repeated"
        );
    }
    assert_eq!(
        Vec::from_iter(totals.into_values()),
        vec![other.sql("SELECT max(n) FROM t")[0][0].clone(); 200]
    );
    wait_out(other, "FLUSH SINK lake", json!([]));
    assert_eq!(
        other.sql("SELECT state, lag FROM system.sinks"),
        json!([["running", 0], ["running", 0]])
    );
}

#[test]
fn a_sink_waits_out_its_broker_and_misses_no_delete_or_swap() {
    let (mut broker, server) = (Broker::start(), Server::start());
    for sql in [
        "CREATE TABLE t (k INT PRIMARY KEY)",
        "INSERT INTO t VALUES (1), (2), (3)",
        "CREATE TABLE names (k INT PRIMARY KEY, name TEXT)",
        "CREATE TABLE other (LIKE names INCLUDING ALL)",
        "INSERT INTO names VALUES (1, 'a')",
        "INSERT INTO other VALUES (1, 'b')",
        "CREATE MATERIALIZED VIEW v AS SELECT name, count(*) AS n FROM t JOIN names USING (k) GROUP BY name",
    ] {
        server.sql(sql);
    }
    let mut view = Feed::new(&server, &broker, ("joined", "v"), "");
    view.read(&server);
    server.sql("ALTER TABLE names SWAP WITH other");
    assert_eq!(
        view.read(&server),
        json!([[{"name": "a"}, null], [{"name": "b"}, {"name": "b", "n": 1}]])
    );
    server.sql("DROP SINK joined");

    let mut feed = Feed::new(&server, &broker, ("outage", "t"), "");
    feed.read(&server);
    server.sql("DELETE FROM t WHERE k = 3");
    server.sql("ALTER SINK outage RESYNC");
    assert_eq!(
        feed.read(&server),
        json!([[{"k": 1}, {"k": 1}], [{"k": 2}, {"k": 2}], [{"k": 3}, null]])
    );
    broker.kill();
    server.sql("DELETE FROM t WHERE k = 2");
    server.try_sql("FLUSH SINK outage", json!([])).fails(503, &["is retrying"]);
    broker.restart();
    assert_eq!(feed.read(&server), json!([[{"k": 2}, null]]));
}

#[test]
fn the_docs_examples_run() {
    run_page("kafka-sinks.md", &serve(&[], &[]), &Broker::shared(), str::to_owned);
}
