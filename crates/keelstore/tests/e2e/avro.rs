//! Avro from Confluent's serializer, through the real broker. `debezium_connect.rs` has Debezium's.

use std::sync::Arc;

use rdkafka::producer::{BaseRecord, Producer};
use serde_json::{Value, json};

use crate::support::broker::{Broker, WAIT};
use crate::support::certificate::Certificate;
use crate::support::registry::Registry;
use crate::support::server::Server;
use crate::support::sources::{TOTALS, expect_rejects, failure, setup, wait_until_caught_up};

fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let fields: Vec<_> =
        fields.iter().map(|(name, ty)| json!({"name": name, "type": ty})).collect();
    json!({"type": "record", "name": name, "fields": fields})
}

/// Returns the Avro schema of events for the table `t`: the key, the version and these fields.
fn events(fields: &[(&str, Value)]) -> Value {
    record("shop.Event", &[&[("k", json!("long")), ("ts", json!("int"))], fields].concat())
}

struct Topic {
    server: Server,
    registry: Registry,
    broker: Arc<Broker>,
    name: &'static str,
}

impl Topic {
    fn new(name: &'static str, login: &[&str]) -> Self {
        let (broker, server) = setup(name, 1);
        Self { server, registry: Registry::start(login), broker, name }
    }

    /// Creates a source named `s`. `options` starts with a comma.
    fn read(&self, into: &str, options: &str, select: &str) {
        self.server.sql(&format!(
            "CREATE SOURCE s INTO {into} WITH (brokers = '{}', topic = '{}', \
             schema_registry = '{}'{options}) {select}",
            self.broker.address, self.name, self.registry.url
        ));
    }

    fn read_into_t(&self, options: &str) {
        self.read("t FROM KAFKA", &format!(", format = 'avro'{options}"), "");
    }

    fn write(&mut self, part: &str, schema: &Value, value: Value) -> Vec<u8> {
        self.registry.write((self.name, part), schema, json!({}), value)
    }

    /// An event that adds 1 to a key.
    fn one_more(&mut self, k: i32) -> Vec<u8> {
        self.write("value", &events(&[("n", json!("long"))]), json!({"k": k, "ts": 1, "n": 1}))
    }

    fn send_keyed(&self, records: impl IntoIterator<Item = [Option<Vec<u8>>; 2]>) {
        let producer = self.broker.producer();
        for [key, value] in records {
            let mut record = BaseRecord::to(self.name).partition(0);
            (record.key, record.payload) = (key.as_ref(), value.as_ref());
            producer.send(record).map_err(|(error, _)| error).unwrap();
        }
        producer.flush(WAIT).unwrap();
    }

    fn send(&self, values: impl IntoIterator<Item = Vec<u8>>) {
        self.send_keyed(values.into_iter().map(|value| [None, Some(value)]));
    }

    #[track_caller]
    fn wait_for_outage(&self, part: &str) {
        let state = format!("SELECT state, error LIKE '%registry%{part}%' FROM system.sources");
        self.server.wait_for(&state, json!([["running", true]]));
    }
}

#[test]
fn each_record_is_read_with_the_schema_that_wrote_it() {
    let mut topic = Topic::new("avro_evolving", &[]);
    let text = json!(["null", "string"]);
    let old = events(&[("a", text.clone()), ("b", text.clone()), ("n", json!("int"))]);
    // A field is dropped, one is widened and moved, and one is added.
    let new = events(&[("n", json!("long")), ("c", json!("double")), ("a", text)]);
    let values = [
        (&old, json!({"k": 1, "ts": 1, "a": "x", "b": "p", "n": 1})),
        (&old, json!({"k": 2, "ts": 1, "a": "x", "b": "p", "n": 1})),
        (&new, json!({"k": 1, "ts": 1, "a": "y", "n": 1_i64 << 40, "c": 0.5})),
        (&new, json!({"k": 2, "ts": 1, "a": "y", "n": 1, "c": 0.5})),
        (&old, json!({"k": 2, "ts": 1, "a": "z", "b": null, "n": 1})),
    ];
    let values = values.map(|(schema, value)| topic.write("value", schema, value));
    topic.send(values);
    topic.read_into_t("");
    topic.server.wait_for(
        "SELECT k, a, b, n FROM t ORDER BY k",
        json!([[1, "y", "p", (1_i64 << 40) + 1], [2, "z", null, 3]]),
    );
    assert_eq!(topic.server.sql("SELECT c FROM t"), json!([[0.5], [0.5]]));
}

#[test]
fn every_type_of_avro_has_a_column() {
    let mut topic = Topic::new("avro_types", &[]);
    let logical = |ty: &str, name: &str| json!({"type": ty, "logicalType": name});
    let decimal = json!({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 4});
    let mut wide = decimal.clone();
    wide["precision"] = json!(64);
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    let (millis, micros, time) = (1_500, 1_500_000, "1970-01-01T00:00:01.500Z");
    // Each case has the Avro type, the column type, the value written and the value stored.
    let cases = [
        (json!("boolean"), "BOOLEAN", json!(true), json!(true)),
        (json!("int"), "SMALLINT", json!(-32768), json!(-32768)),
        (json!(["long", "null"]), "BIGINT", json!(i64::MIN), json!(i64::MIN)),
        (json!("float"), "REAL", json!(0.1), json!(0.1)),
        (json!("bytes"), "BYTEA", json!({"base64": "AP8="}), json!("\\x00ff")),
        (
            json!({"type": "fixed", "name": "F", "size": 2}),
            "BYTEA",
            json!({"base64": "AP8="}),
            json!("\\x00ff"),
        ),
        (
            json!({"type": "enum", "name": "E", "symbols": ["A", "B"]}),
            "TEXT",
            json!("B"),
            json!("B"),
        ),
        (decimal.clone(), "DECIMAL(12,4)", json!({"base64": "BAg="}), json!("0.1032")),
        (wide, "DECIMAL(12,4)", json!({"base64": "/Bg="}), json!("-0.1000")),
        (decimal, "DECIMAL(12,2)", json!({"base64": "BB0="}), json!("0.11")),
        (logical("string", "uuid"), "UUID", json!(uuid), json!(uuid)),
        (logical("int", "date"), "DATE", json!(-1), json!("1969-12-31")),
        (logical("long", "timestamp-millis"), "TIMESTAMPTZ", json!(millis), json!(time)),
        (logical("long", "timestamp-micros"), "TIMESTAMPTZ", json!(micros), json!(time)),
        (logical("long", "timestamp-nanos"), "TIMESTAMPTZ", json!(micros * 1000), json!(time)),
        (logical("long", "local-timestamp-micros"), "TIMESTAMPTZ", json!(micros), json!(time)),
        (json!("long"), "TIMESTAMPTZ", json!(1_772_618_460_000_i64), json!("2026-03-04T10:01:00Z")),
        (logical("long", "time-micros"), "TEXT", json!(micros), json!("00:00:01.500")),
        (
            json!({"type": "array", "items": ["null", "int"]}),
            "BIGINT[]",
            json!([1, null]),
            json!([1, null]),
        ),
        (json!({"type": "map", "values": "int"}), "JSON", json!({"a": 1}), json!({"a": 1})),
        (record("R", &[("a", json!("string"))]), "JSON", json!({"a": "b"}), json!({"a": "b"})),
    ];
    let names: Vec<_> = (0..cases.len()).map(|nth| format!("c{nth}")).collect();
    let named = || names.iter().map(String::as_str).zip(&cases);
    let fields: Vec<_> = named().map(|(name, (ty, ..))| (name, ty.clone())).collect();
    let columns: Vec<_> = named().map(|(name, (_, ty, ..))| format!("{name} {ty}")).collect();
    let value = named().map(|(name, (.., written, _))| (name, written.clone())).collect();
    let value = topic.write("value", &record("All", &fields), value);
    topic.send([value]);
    topic.server.sql(&format!("CREATE TABLE every ({})", columns.join(", ")));
    topic.read("every FROM KAFKA", ", format = 'avro', on_error = 'skip'", "");
    wait_until_caught_up(&topic.server);
    expect_rejects(&topic.server, &[]);
    let stored: Value = cases.into_iter().map(|(.., stored)| stored).collect();
    assert_eq!(topic.server.sql("SELECT * FROM every"), json!([stored]));
}

#[test]
fn a_key_in_avro_deletes_its_row_and_reaches_a_transform() {
    let mut topic = Topic::new("avro_keys", &[]);
    let as_record = record("shop.Key", &[("k", json!("long"))]);
    let (alone, mut records) = (json!({"type": "long"}), Vec::new());
    for k in 1..=4 {
        let (schema, key) =
            if k % 2 == 0 { (&as_record, json!({"k": k})) } else { (&alone, json!(k)) };
        let key = Some(topic.write("key", schema, key));
        records.push([key.clone(), Some(topic.one_more(k))]);
        records.extend((k > 2).then_some([key, None]));
    }
    topic.send_keyed(records);
    topic.read("t FROM KAFKA", ", format = 'avro'", "AS SELECT k, ts, _key AS a");
    wait_until_caught_up(&topic.server);
    assert_eq!(
        topic.server.sql("SELECT k, a FROM t ORDER BY k"),
        json!([[1, "1"], [2, r#"{"k":2}"#]])
    );
    let value = topic.one_more(5);
    topic.send_keyed([[Some(b"plain".to_vec()), Some(value)]]);
    assert!(failure(&topic.server).contains("its key: it is not Avro"));
}

#[test]
fn keys_need_not_have_the_format_of_their_values() {
    let mut topic = Topic::new("avro_mixed", &[]);
    let values = [1, 2].map(|k| topic.one_more(k));
    topic.send(values);
    topic.send_keyed([[Some(b"1".to_vec()), None]]);
    topic.read_into_t(", key_format = 'text'");
    wait_until_caught_up(&topic.server);
    assert_eq!(topic.server.sql("SELECT k FROM t"), json!([[2]]));

    topic.server.sql("ALTER SOURCE s SET (format = 'json', key_format = 'avro')");
    let key = topic.write("key", &json!({"type": "long"}), json!(2));
    topic.send_keyed([[None, Some(br#"{"k":3,"ts":1}"#.to_vec())], [Some(key), None]]);
    topic.server.wait_for("SELECT k FROM t", json!([[3]]));
}

#[test]
fn a_schema_takes_types_from_those_that_it_refers_to() {
    let mut topic = Topic::new("avro_references", &[]);
    let (city, home) = (json!({"name": "Oslo"}), json!({"city": {"name": "Oslo"}}));
    let schema = record("geo.City", &[("name", json!("string"))]);
    topic.registry.write(("geo/cities", "value"), &schema, json!({}), city);
    let schema = record("geo.Address", &[("city", json!("geo.City"))]);
    let references = json!({"geo.City": "geo/cities-value"});
    topic.registry.write(("addresses", "value"), &schema, references, home.clone());
    let schema =
        events(&[("home", json!("geo.Address")), ("work", json!(["null", "geo.Address"]))]);
    let value = json!({"k": 1, "ts": 1, "home": home, "work": {"city": {"name": "Lima"}}});
    let references = json!({"geo.Address": "addresses-value"});
    let value = topic.registry.write((topic.name, "value"), &schema, references, value);
    topic.send([value]);
    topic.read(
        "t FROM KAFKA (k BIGINT, ts BIGINT, home JSON, work JSON)",
        ", format = 'avro'",
        "AS SELECT k, ts, home -> 'city' ->> 'name' AS a, work -> 'city' ->> 'name' AS b",
    );
    topic.server.wait_for("SELECT a, b FROM t", json!([["Oslo", "Lima"]]));
}

#[test]
fn the_password_of_a_registry_is_sent_and_never_shown() {
    let mut topic = Topic::new("avro_login", &["ana", "right-hush"]);
    let value = topic.one_more(1);
    topic.send([value]);
    let login = "schema_registry_user = 'ana', schema_registry_password = 'wrong-hush'";
    topic.read_into_t(&format!(", on_error = 'skip', {login}"));
    topic.wait_for_outage("401");
    let Topic { server, registry, .. } = &mut topic;
    let mut shown = server.sql("SELECT * FROM system.sources").to_string();
    shown += &server.try_sql("PREVIEW SOURCE s LIMIT 1", json!([])).text();
    let in_url = registry.url.replace("//", "//ana:right-hush@");
    let refused =
        server.try_sql(&format!("ALTER SOURCE s SET (schema_registry = '{in_url}')"), json!([]));
    shown += &refused.text();
    refused.fails(400, &["schema_registry_password"]);

    server.sql("ALTER SOURCE s PAUSE");
    server.sql("ALTER SOURCE s SET (schema_registry_password = 'right-hush')");
    shown += &server.read("log");
    server.crash_and_restart();
    server.sql("ALTER SOURCE s RESUME");
    server.wait_for(TOTALS, json!([[1, 1]]));
    expect_rejects(server, &[]);
    shown += &server.sql("SHOW CREATE TABLE t").to_string();
    shown += &server.read("log");
    assert!(!shown.contains("hush"), "{shown}");
}

#[test]
fn a_registry_is_trusted_by_tls_ca() {
    let (mut topic, certificate) = (Topic::new("avro_tls", &[]), Certificate::new(None));
    let value = topic.one_more(1);
    topic.send([value]);
    // This server is not a registry, but any HTTP status from it shows that its certificate was
    // accepted.
    let stand_in = certificate.serve();
    topic.registry.url.clone_from(&stand_in.url);
    topic.read_into_t("");
    topic.wait_for_outage("certificate");

    topic.server = Server::with(&["serve", "--data", "data", "--tls-ca", &certificate.file()]);
    topic.server.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, ts INT, n BIGINT)");
    topic.read_into_t("");
    topic.wait_for_outage("answers 40");
}

#[test]
fn an_outage_of_the_registry_is_retried_and_rejects_nothing() {
    let mut topic = Topic::new("avro_outage", &[]);
    let values = [1, 2].map(|k| topic.one_more(k));
    topic.registry.set_outage(Some(0));
    topic.send(values);
    topic.read_into_t(", on_error = 'skip'");
    topic.wait_for_outage("");
    // The 404 imitates some other server at the registry's address, which knows no schemas.
    for status in [503, 404] {
        topic.registry.set_outage(Some(status));
        topic.wait_for_outage(&format!("answers {status}"));
    }
    topic.registry.set_outage(None);
    topic.server.wait_for(TOTALS, json!([[2, 2]]));
    topic.server.wait_for("SELECT state, error FROM system.sources", json!([["running", null]]));

    // A schema that the source has cached needs no registry.
    let value = topic.one_more(3);
    topic.registry.set_outage(Some(503));
    topic.send([value]);
    topic.server.wait_for(TOTALS, json!([[3, 3]]));
    expect_rejects(&topic.server, &[]);
}

#[test]
fn bad_records_among_good_ones_stop_the_source_or_are_skipped() {
    let mut topic = Topic::new("avro_bad", &[]);
    let good = topic.one_more(1);
    let mut with = |name, ty, value| {
        topic.write("value", &events(&[(name, ty)]), json!({"k": 1, "ts": 1, name: value}))
    };
    // An empty last field is one byte, its length or its enum index. `ending` replaces that byte.
    let ending = |mut record: Vec<u8>, end: &[u8]| {
        record.pop();
        [&record, end].concat()
    };
    let huge = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x3f];
    let text = with("a", json!("string"), json!(""));
    let list = with("a", json!({"type": "array", "items": "long"}), json!([]));
    let symbol = with("a", json!({"type": "enum", "name": "E", "symbols": ["A"]}), json!("A"));
    let bad = [
        (ending(good.clone(), &[]), "not valid Avro"),
        ([&[0, 0, 0, 0, 99], &good[5..]].concat(), "99, is not in the registry"),
        ([&[0, 0x80, 0, 0, 0], &good[5..]].concat(), "2147483648, is not in the registry"),
        ([&good[..], &good].concat(), "longer"),
        (br#"{"k":1,"ts":1}"#.to_vec(), "not Avro"),
        (ending(text.clone(), &huge), "not valid Avro"),
        (ending(text, &[2, 0xff]), "not valid Avro"),
        (ending(list, &huge), "not valid Avro"),
        (ending(symbol, &[2]), "not valid Avro"),
        (with("n", json!("string"), json!("many")), "many"),
        (with("n", json!(["long", "string"]), json!(1)), "union"),
        (with("next", json!(["null", "shop.Event"]), json!(null)), "holds itself"),
    ];
    let values = bad.iter().flat_map(|(bad, _)| [good.clone(), bad.clone()]);
    // Send the records before the source starts, so that it decodes them in one batch.
    topic.send(values.chain([good.clone()]));
    topic.read_into_t("");
    let (server, error) = (&topic.server, failure(&topic.server));
    assert!(error.contains("partition 0") && error.contains("offset 1"), "{error}");
    assert_eq!(server.sql(TOTALS), json!([[1, 1]]));
    server.sql("ALTER SOURCE s SET (on_error = 'skip')");
    server.sql("ALTER SOURCE s RESUME");
    wait_until_caught_up(server);
    assert_eq!(server.sql(TOTALS), json!([[1, bad.len() + 1]]));
    expect_rejects(server, &bad.map(|(_, part)| part));
}

#[test]
fn a_schema_and_its_records_have_their_limits() {
    let mut topic = Topic::new("avro_limits", &[]);
    let mut with = |ty: Value, references| {
        let schema = events(&[("other", json!(["null", ty]))]);
        let value = json!({"k": 1, "ts": 1, "other": null});
        topic.registry.write(("avro_limits", "value"), &schema, references, value)
    };
    let nested =
        |levels| (0..levels).fold(json!("int"), |ty, _| json!({"type": "array", "items": ty}));
    // Each level refers twice to the level below it.
    let doubled = |levels| {
        (1..=levels).fold(record("R0", &[("n", json!("int"))]), |below, level| {
            record(&format!("R{level}"), &[("a", below), ("b", json!(format!("R{}", level - 1)))])
        })
    };
    let mut values =
        [nested(62), nested(63), doubled(10), doubled(17)].map(|ty| with(ty, json!({}))).to_vec();
    let item = record("Item", &[("n", json!("int")), ("wide", doubled(10))]);
    values.push(
        [with(json!({"type": "array", "items": item}), json!({})), vec![0; 1 << 18]].concat(),
    );

    let names: Vec<_> = (0..65).map(|nth| format!("shop.T{nth}")).collect();
    for name in &names {
        topic.registry.write((name, "value"), &record(name, &[]), json!({}), json!({}));
    }
    for names in [&names[..64], &names] {
        let references = names.iter().map(|name| (name, format!("{name}-value"))).collect();
        let (schema, value) = (events(&[]), json!({"k": 1, "ts": 1}));
        values.push(topic.registry.write((topic.name, "value"), &schema, references, value));
    }
    topic.send(values);
    topic.read_into_t(", on_error = 'skip'");
    wait_until_caught_up(&topic.server);
    expect_rejects(&topic.server, &["64 levels", "100,000 fields", "too large", "64 references"]);
}

#[test]
fn an_odd_decimal_and_a_record_in_a_union_are_read() {
    let mut topic = Topic::new("avro_odd", &[]);
    let decimal = |precision, scale| json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale});
    let odd = json!(["null", events(&[("n", decimal(9, -2)), ("unread", decimal(200, 0))])]);
    // The serializer refuses such decimals, so the record is written by hand: the union's second
    // branch, k = 1, ts = 1, the digits 123, and 40 bytes.
    let id = topic.registry.register("avro_odd-value", &odd, json!([]));
    topic.send([[&[0][..], &id.to_be_bytes(), &[2, 2, 2, 2, 123, 80], &[1; 40]].concat()]);
    topic.read_into_t(", unknown_fields = 'ignore'");
    topic.server.wait_for("SELECT k, n FROM t", json!([[1, 12_300]]));
}

#[test]
fn a_reference_may_be_deleted_and_have_any_name() {
    let mut topic = Topic::new("avro_deleted", &[]);
    topic.registry.register(
        "deleted",
        &json!({"type": "enum", "name": "Size", "namespace": "shop", "symbols": ["S", "L"]}),
        json!([]),
    );
    let references = json!([{"name": "size.avsc", "subject": "deleted", "version": 1}]);
    let id = topic.registry.register(
        "avro_deleted-value",
        &events(&[("a", json!("shop.Size"))]),
        references,
    );
    topic.send([[&[0][..], &id.to_be_bytes(), &[2, 2, 2]].concat()]);
    topic.read_into_t("");
    topic.server.wait_for("SELECT k, a FROM t", json!([[1, "L"]]));
}

#[test]
fn the_registry_is_asked_by_subject_again_after_a_miss_and_not_for_unread_keys() {
    let mut topic = Topic::new("avro_asked", &[]);
    let value = topic.one_more(1);
    topic.registry.miss_next(3);
    topic.send_keyed(
        (0..50_i64).map(|key| [Some((key << 24).to_be_bytes().into()), Some(value.clone())]),
    );
    topic.read_into_t("");
    topic.server.wait_for(TOTALS, json!([[1, 50]]));
    let asked = topic.registry.asked();
    assert!(asked.len() < 6 && asked[0].ends_with("?subject=avro_asked-value"), "{asked:?}");
}
