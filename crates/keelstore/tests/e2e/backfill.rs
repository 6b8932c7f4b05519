//! Long reads of files: through crashes and outages, in little memory, and beside other writers.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use rdkafka::producer::Producer;
use serde_json::json;

use crate::input::parquet;
use crate::support::broker::{Broker, WAIT, send};
use crate::support::docs;
use crate::support::fault_proxy::FaultProxy;
use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL, gzip, padded, serve_with_s3};
use crate::support::s3::{SECRET, Store};
use crate::support::server::{NDJSON, Server, eventually};

fn total(server: &Server) -> usize {
    server.sql(TOTAL)[0][0].as_u64().unwrap_or(0) as usize
}

/// Waits until a running source reports an outage, and returns the error.
fn outage(server: &Server) -> String {
    eventually("the outage is shown", || {
        let source = &server.sql("SELECT state, error FROM system.sources")[0];
        assert_eq!(source[0], "running", "{source}");
        source[1].as_str().map(str::to_owned)
    })
}

#[test]
fn each_record_counts_once_through_kills_in_the_middle_of_files() {
    const KEYS: usize = 12 << 10;
    let text = " ".repeat(1024);
    let csv: String = (0..KEYS).map(|k| format!("{k},1,\"\n{text}\"\n")).collect();
    let columns: [(&str, ArrayRef); 3] = [
        ("k", Arc::new(Int64Array::from_iter_values(0..KEYS as i64))),
        ("n", Arc::new(Int64Array::from(vec![1; KEYS]))),
        ("pad", Arc::new(StringArray::from(vec![&*text; KEYS]))),
    ];
    let files = [
        padded(12).into_bytes(),
        gzip(format!("k,n,pad\n{csv}").as_bytes()),
        parquet(&RecordBatch::try_from_iter(columns).unwrap()),
    ];
    for mut fixture in FileSourceFixture::both() {
        fixture.server.sql(SUMS);
        fixture.source("in/", "");
        let (mut written, mut kills) = (0, [0; 3]);
        while kills.contains(&0) {
            assert!(written < 30, "the kills do not find the server inside a file");
            fixture.put(&format!("in/{written:02}"), files[written % 3].clone());
            let mut read = written * KEYS;
            while read < (written + 1) * KEYS {
                eventually("it moves on", || (total(&fixture.server) > read).then_some(()));
                fixture.server.crash_and_restart();
                // Only a kill that left a file half read counts.
                read = total(&fixture.server);
                kills[written % 3] += usize::from(!read.is_multiple_of(KEYS));
            }
            written += 1;
        }
        fixture.expect(written, written * KEYS);
        let sums = fixture.server.sql("SELECT count(*), min(n), max(n) FROM t");
        assert_eq!(sums, json!([[KEYS, written, written]]));
        fixture.server.expect_sound("t");
    }
}

#[test]
fn a_file_larger_than_memory_is_read_while_a_stream_and_a_client_write() {
    const ROWS: usize = 48 << 10;
    let (fixture, broker) = (FileSourceFixture::local(&["--memory", "16MiB"]), Broker::shared());
    let server = &fixture.server;
    server.sql(
        "CREATE TABLE t (k BIGINT PRIMARY KEY, n BIGINT MERGE SUM, a TEXT,
                         streamed BIGINT MERGE SUM, posted BIGINT MERGE SUM)",
    );
    broker.create_topic("beside-files", 1);
    server.sql(&format!(
        "CREATE SOURCE live INTO t FROM KAFKA WITH (brokers = '{}', topic = 'beside-files')",
        broker.address
    ));
    let (producer, mut rounds) = (broker.producer(), 0);
    let mut write_both = || {
        send(&producer, "beside-files", 0, None, Some(r#"{"k":0,"streamed":1}"#));
        producer.flush(WAIT).unwrap();
        server.write("t", NDJSON, r#"{"k":0,"posted":1}"#).ok();
        rounds += 1;
        server.wait_for("SELECT streamed, posted FROM t WHERE k = 0", json!([[rounds, rounds]]));
    };
    write_both();

    let text = "x".repeat(1024);
    let csv: String = (0..ROWS).map(|k| format!("{k},1,{k}{text}\n")).collect();
    fixture.put("history.csv", format!("k,n,a\n{csv}"));
    fixture.source("history.csv", ", stop = 'latest'");
    eventually("the file is begun", || (total(server) > 0).then_some(()));
    write_both();
    assert!(total(server) < ROWS, "the other writers had to wait for the whole file");
    assert_eq!(fixture.outcome(), None);
    let rows = server.sql("SELECT count(*), max(n), min(length(a)) FROM t");
    assert_eq!(rows, json!([[ROWS, 1, 1025]]));
    server.expect_sound("t");
}

#[test]
fn an_outage_of_the_store_is_waited_out_and_rejects_nothing() {
    let proxy = FaultProxy::to(&Store::shared().address);
    let fixture = FileSourceFixture::on_s3(&proxy.address);
    fixture.server.sql(SUMS);
    fixture.put("in/a.ndjson", padded(20));
    proxy.break_after(0);
    fixture.source("in/", ", stop = 'latest', on_error = 'skip'");
    assert!(outage(&fixture.server).contains("S3"));
    assert_eq!(fixture.server.sql("SELECT lag FROM system.sources"), json!([[null]]));

    proxy.break_after(18 << 20);
    eventually("the file is begun", || (total(&fixture.server) > 0).then_some(()));
    assert!(outage(&fixture.server).contains("S3"));
    assert!(total(&fixture.server) < 20 << 10);

    proxy.restore();
    assert_eq!(fixture.outcome(), None);
    fixture.expect(1, 20 << 10);
    assert_eq!(fixture.server.sql("SELECT count(*) FROM system.rejects"), json!([[0]]));
}

#[test]
fn a_missing_folder_or_a_wrong_key_is_shown_and_does_not_pass_for_no_files() {
    let fixture = FileSourceFixture::local(&[]);
    fixture.server.sql(SUMS);
    fixture.source("later.csv", ", stop = 'latest'");
    assert!(outage(&fixture.server).contains("later.csv"));
    fixture.put("later.csv", "k,n\n1,1\n");
    fixture.expect(1, 1);

    let server = serve_with_s3(&Store::shared().address, "a-wrong-secret");
    server.sql(SUMS);
    server.sql("CREATE SOURCE s INTO t FROM FILES WITH (url = 's3://lake/in/', stop = 'latest')");
    let shown = outage(&server) + &server.read("log");
    assert!(shown.contains("403") && !shown.contains("a-wrong-secret"), "{shown}");
}

#[test]
fn the_guide_and_the_reference_run() {
    let (store, broker) = (Store::shared(), Broker::shared());
    broker.create_topic("backfill-orders", 1);
    let edit = |block: &str| {
        block.replace("localhost:9092", &broker.address).replace("'orders'", "'backfill-orders'")
    };
    let server = serve_with_s3(&store.address, SECRET);
    docs::run_with("guides/backfill.md", &server, edit, |kind, body| match kind.split_once(' ') {
        Some(("json", "orders")) => broker.produce("backfill-orders", 0, body.lines()),
        Some(("csv", url)) => store.put(url.strip_prefix("s3://lake/").unwrap(), body.into()),
        _ => assert_eq!(kind, "shell"),
    });
    docs::run("files.md", &serve_with_s3(&store.address, SECRET), str::to_owned);
}
