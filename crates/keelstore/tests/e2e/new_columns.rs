//! A source adds a column for a new field, and widens it for later values.

use serde_json::{Value, json};

use crate::input::{batch, parquet};
use crate::support::file_source::FileSourceFixture;
use crate::support::replication::{contents, replicate};
use crate::support::server::{NDJSON, Server, eventually};
use crate::support::sources::failure;

const TYPES: &str =
    "SELECT name || ' ' || type FROM system.columns WHERE table_name = 't' ORDER BY position";

struct Feed(FileSourceFixture, usize);

impl Feed {
    fn new(options: &str) -> Self {
        let fixture = FileSourceFixture::local(&[]);
        fixture.server.sql("CREATE TABLE t (k BIGINT PRIMARY KEY)");
        fixture.put("in/.keep", "");
        fixture.source("in/", options);
        Self(fixture, 0)
    }

    fn read(&mut self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.1 += 1;
        self.0.put(&format!("in/{name}"), bytes);
        self.0
            .server
            .wait_for("SELECT next_offset, error FROM system.sources", json!([[self.1, null]]));
    }

    fn types(&self) -> Vec<Value> {
        self.0
            .server
            .sql(TYPES)
            .as_array()
            .unwrap()
            .iter()
            .skip(1)
            .map(|row| row[0].clone())
            .collect()
    }
}

#[test]
fn a_column_is_added_and_widened_and_keeps_every_value() {
    let (mut feed, copy) = (Feed::new(""), Server::start());
    replicate(&feed.0.server.url, &copy, "t", "");
    let first = r#"{"k":1,"Unit Price":7,"ok":true,"doc":{"a":1},"x":0.30000000000000004,"none":null,"_id":"a"}"#;
    feed.read("1.ndjson", first);
    assert_eq!(
        feed.types(),
        ["unit_price BIGINT", "ok BOOLEAN", "doc JSON", "x DOUBLE PRECISION", "_id TEXT"]
    );
    feed.0.server.sql("FLUSH TABLE t");

    feed.read("2.ndjson", r#"{"k":2,"unit_price":1.2345,"doc":5,"x":3}"#);
    assert_eq!(feed.types()[0], "unit_price DECIMAL(23,4)");
    let sum =
        feed.0.server.sql("SELECT sum(unit_price), count(*) FILTER (WHERE unit_price > 2) FROM t");
    assert_eq!(sum, json!([["8.2345", 1]]));

    feed.read("3.csv", "k,unit_price,ok,x\n3,007,maybe,9007199254740993\n");
    let (query, server) = ("SELECT unit_price, ok, x FROM t ORDER BY k", &mut feed.0.server);
    let expected = json!([
        ["7", "true", "0.30000000000000004"],
        ["1.2345", null, "3"],
        ["007", "maybe", "9007199254740993"]
    ]);
    assert_eq!(server.sql(query), expected);
    eventually("the copy follows", || {
        let has_all = copy.try_sql(query, json!([])).json()["rows"] == expected;
        (has_all && contents(&copy, "t") == contents(server, "t")).then_some(())
    });
    server.crash_and_restart();
    server.expect_sound("t");
    server.sql("COMPACT TABLE t");
    assert_eq!(server.sql(query), expected);
}

#[test]
fn a_typed_file_and_a_path_give_their_own_types() {
    let mut feed = Feed::new("");
    feed.read(
        "region=north%20west/year=2026/part=__HIVE_DEFAULT_PARTITION__/1.parquet",
        parquet(&batch(2.0)),
    );
    assert_eq!(
        feed.types(),
        ["year BIGINT", "region TEXT", "a TEXT", "at TIMESTAMP", "n DOUBLE PRECISION"]
    );
    feed.read("region=south/2.ndjson", "{\"k\":4}\n{\"k\":5,\"region\":\"own\"}");
    let rows = feed.0.server.sql("SELECT region, year FROM t WHERE k > 2 ORDER BY k");
    assert_eq!(rows, json!([["north west", 2026], ["south", null], ["own", null]]));
}

#[test]
fn a_dropped_name_is_not_added_again_and_a_renamed_one_feeds_its_column() {
    let mut feed = Feed::new("");
    feed.read("1.ndjson", r#"{"k":1,"secret":"s","old":"a"}"#);
    feed.0.server.sql("ALTER TABLE t DROP COLUMN secret, RENAME COLUMN old TO new");
    feed.read(
        "2.ndjson",
        "{\"k\":2,\"secret\":\"s\",\"old\":\"b\"}\n{\"k\":3,\"old\":\"x\",\"new\":\"c\"}",
    );
    feed.read("3.csv", "k,old,new\n4,x,d\n");
    let server = &feed.0.server;
    assert_eq!(
        server.sql("SELECT * FROM t ORDER BY k"),
        json!([[1, "a"], [2, "b"], [3, "c"], [4, "d"]])
    );
    assert_eq!(
        server.sql("SELECT unknown_fields FROM system.sources"),
        json!([[{"secret": 1, "old": 2}]])
    );
}

#[test]
fn a_bad_record_adds_nothing_and_the_cap_stops_the_source() {
    let mut feed = Feed::new(", on_error = 'skip'");
    feed.read("1.ndjson", r#"{"stray":1}"#);
    assert!(feed.types().is_empty());
    let fields: String = (0..257).map(|nth| format!(",\"f{nth}\":1")).collect();
    feed.0.put("in/2.ndjson", format!("{{\"k\":1{fields}}}"));
    let error = failure(&feed.0.server);
    assert!(error.contains("\"f256\"") && error.contains("at most 256"), "{error}");
    feed.0.server.write("t?unknown_fields=add", NDJSON, "").fails(400, &["only for sources"]);
}

#[test]
fn an_ignored_field_is_counted_once_however_often_the_source_stops() {
    let feed = Feed::new(", unknown_fields = 'ignore'");
    feed.0.put("in/1.ndjson", "{\"k\":1,\"u\":1}\n{\"u\":1}\n{\"k\":3,\"u\":1}\n");
    for _ in 0..3 {
        assert!(failure(&feed.0.server).contains("record 2"));
        feed.0.server.sql("ALTER SOURCE s RESUME");
    }
    failure(&feed.0.server);
    assert_eq!(feed.0.server.sql("SELECT unknown_fields FROM system.sources"), json!([[{"u": 1}]]));
}
