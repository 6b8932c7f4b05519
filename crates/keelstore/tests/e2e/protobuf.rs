//! Protobuf from Confluent's serializer, through the real broker.

use rdkafka::producer::{BaseRecord, Producer};
use serde_json::{Value, json};

use crate::support::broker::{Broker, WAIT};
use crate::support::registry::Registry;
use crate::support::server::Server;
use crate::support::sources::{expect_rejects, wait_until_caught_up};

const COMMON: &str = r#"syntax = "proto3"; package shop; enum State { NEW = 0; PAID = 1; } message Address { string city = 1; repeated float at = 2; }"#;
const ORDERS: &str = r#"syntax = "proto3"; package shop;
    import "shop/common.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/duration.proto";
    import "google/protobuf/wrappers.proto"; import "google/protobuf/struct.proto";
    message Key { int64 id = 1; }
    message Events {
      map<string, string> unused = 1;
      message Order {
        int64 id = 1; State state = 2; optional string note = 3; uint64 big = 4; float ratio = 5; bytes raw = 6;
        repeated sint32 sizes = 7; map<int32, string> names = 8; Address address = 9; google.protobuf.Timestamp at = 10;
        google.protobuf.Duration took = 11; google.protobuf.BoolValue gift = 12; google.protobuf.Struct extra = 13;
      }
    }"#;
const TABLE: &str = "CREATE TABLE orders (id BIGINT PRIMARY KEY, state TEXT, note TEXT, big DECIMAL(20,0), ratio DOUBLE PRECISION, raw BYTEA,
    sizes INT[], names JSONB, address JSONB, at TIMESTAMPTZ, took INTERVAL, gift BOOLEAN, extra JSONB) WITH (upsert = 'partial')";
const ROWS: &str = "SELECT concat_ws('|', id, state, note, big, ratio, raw, sizes, names, address, at, took, gift, extra) FROM orders ORDER BY id";
const EXPECTED: [[&str; 1]; 2] = [
    [r#"0|NEW|kept|0|0|\x|{}|{}"#],
    [
        r#"9007199254740993|PAID|é"|18446744073709551615|0.1|\x00ff|{-1,2}|{"1": "a"}|{"at": [], "city": "Oslo"}|1969-12-31 23:59:59.5+00|-00:01:01.25|f|{"a": [null, 1.5]}"#,
    ],
];

fn orders() -> [Value; 3] {
    let full = json!({"id": "9007199254740993", "state": "PAID", "note": "é\"", "big": u64::MAX.to_string(), "ratio": 0.1, "raw": "AP8=",
        "sizes": [-1, 2], "names": {"1": "a"}, "address": {"city": "Oslo"}, "at": "1969-12-31T23:59:59.5Z", "took": "-61.25s",
        "gift": false, "extra": {"a": [null, 1.5]}});
    [full, json!({"note": "kept", "big": 5}), json!({})]
}

fn write(registry: &mut Registry, place: (&str, &str), message: &str, value: Value) -> Vec<u8> {
    registry.write_protobuf(
        place,
        json!({"shop/orders.proto": ORDERS, "shop/common.proto": COMMON}),
        message,
        value,
    )
}

type Payload = Option<Vec<u8>>;

fn send(broker: &Broker, topic: &str, records: &[(Payload, Payload)]) {
    let producer = broker.producer();
    for (key, value) in records {
        let mut record = BaseRecord::to(topic);
        (record.key, record.payload) = (key.as_ref(), value.as_ref());
        producer.send(record).map_err(|(error, _)| error).unwrap();
    }
    producer.flush(WAIT).unwrap();
}

#[test]
fn a_registry_gives_each_message_its_type_with_references() {
    let (broker, server, mut registry, topic) =
        (Broker::shared(), Server::start(), Registry::start(&[]), "framed");
    broker.create_topic(topic, 1);
    let mut value = |order| write(&mut registry, (topic, "value"), "shop.Events.Order", order);
    let mut records = Vec::from_iter(
        orders().into_iter().chain([json!({"id": 7})]).map(|order| (None, Some(value(order)))),
    );
    let good = records[0].1.clone().unwrap();
    let avro = registry.write((topic, "value"), &json!({"type": "long"}), json!({}), json!(1));
    let bad = [
        (good[..good.len() - 1].to_vec(), "not a valid shop.Events.Order"),
        ([&good[..5], &[2, 18]].concat(), "has no message at [9]"),
        (b"{}".to_vec(), "not Protobuf"),
        (avro, "is Avro and not Protobuf"),
    ];
    records.extend(bad.iter().map(|it| {
        (None, Some([&it.0[..], if it.1.contains("Avro") { &[0, 0][..] } else { &[] }].concat()))
    }));
    records.push((Some(write(&mut registry, (topic, "key"), "shop.Key", json!({"id": 7}))), None));
    send(&broker, topic, &records);
    server.sql(TABLE);
    let options = format!(
        "brokers = '{}', topic = '{topic}', format = 'protobuf', on_error = 'skip'",
        broker.address
    );
    server
        .try_sql(&format!("CREATE SOURCE s INTO orders FROM KAFKA WITH ({options})"), json!([]))
        .fails(400, &["schema_registry or proto_file"]);
    server.sql(&format!(
        "CREATE SOURCE s INTO orders FROM KAFKA WITH ({options}, schema_registry = '{}')",
        registry.url
    ));
    wait_until_caught_up(&server);
    expect_rejects(&server, &bad.map(|it| it.1));
    assert_eq!(server.sql(ROWS), json!(EXPECTED));
}

#[test]
fn a_proto_file_is_read_once_with_its_imports() {
    let (broker, files, mut registry, topic) =
        (Broker::shared(), tempfile::tempdir().unwrap(), Registry::start(&[]), "bare");
    let mut server =
        Server::with(&["serve", "--data", "data", "--files", files.path().to_str().unwrap()]);
    broker.create_topic(topic, 1);
    server.sql(TABLE);
    let create = |server: &Server, options: &str| {
        let from = format!(
            "brokers = '{}', topic = '{topic}', format = 'protobuf', paused = true",
            broker.address
        );
        server.try_sql(&format!("CREATE SOURCE s INTO orders FROM KAFKA WITH ({from}, proto_file = 'shop/orders.proto'{options})"), json!([]))
    };
    let (folder, named) = (files.path().join("shop"), ", proto_message = 'Events.Order'");
    create(&server, named).fails(400, &["no file"]);
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(
        folder.join("orders.proto"),
        format!("\u{feff}{}", ORDERS.replace('\n', "\r\n")),
    )
    .unwrap();
    create(&server, named).fails(400, &["shop/common.proto"]);
    std::fs::write(folder.join("common.proto"), "syntax = \"proto3\";\nmessage {").unwrap();
    create(&server, named).fails(400, &["common.proto:2"]);
    std::fs::write(folder.join("common.proto"), COMMON).unwrap();
    create(&server, "").fails(400, &["proto_message", "Key, Events"]);
    create(&server, named).ok();
    std::fs::remove_dir_all(folder).unwrap();
    server.crash_and_restart();

    // The first keeps its framing: a zero, the id, and a path of two steps.
    let framed =
        orders().map(|order| write(&mut registry, (topic, "value"), "shop.Events.Order", order));
    send(
        &broker,
        topic,
        &Vec::from_iter(
            framed
                .iter()
                .enumerate()
                .map(|(nth, it)| (None, Some(it[if nth == 0 { 0 } else { 8 }..].to_vec()))),
        ),
    );
    server.sql("ALTER SOURCE s RESUME");
    wait_until_caught_up(&server);
    assert_eq!(server.sql(ROWS), json!(EXPECTED));
    assert!(
        server.sql("SHOW CREATE SOURCE s").to_string().contains("proto_message = 'Events.Order'")
    );
}
