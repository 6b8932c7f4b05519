//! Creates sources that read a topic into the table `t`, and checks their outcome.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use serde_json::json;

use super::broker::Broker;
use super::docs;
use super::programs::stdout;
use super::server::{Server, eventually};

pub const TOTALS: &str = "SELECT count(*), sum(n) FROM t";

/// Events that each add 1 to a key.
pub fn events(keys: Range<i64>) -> impl Iterator<Item = String> {
    keys.map(|k| json!({"k": k, "ts": 1, "n": 1}).to_string())
}

pub fn setup(topic: &str, partitions: i32) -> (Arc<Broker>, Server) {
    let broker = Broker::shared();
    broker.create_topic(topic, partitions);
    (broker, Server::with_table_t())
}

/// Creates a source into `t`, named after its topic. `options` starts with a comma.
pub fn create_source(server: &Server, broker: &Broker, topic: &str, options: &str) {
    let from =
        format!("brokers = '{}', topic = '{topic}', format = 'json'{options}", broker.address);
    server.sql(&format!("CREATE SOURCE {topic} INTO t FROM KAFKA WITH ({from})"));
}

pub fn wait_until_caught_up(server: &Server) {
    server.wait_for(
        "SELECT bool_and(coalesce(lag = 0, false) AND state = 'running') FROM system.sources",
        json!([[true]]),
    );
}

pub fn failure(server: &Server) -> String {
    eventually("the source fails", || {
        Some(
            server.sql("SELECT error FROM system.sources WHERE state = 'failed'")[0][0]
                .as_str()?
                .to_owned(),
        )
    })
}

/// Runs the statements that a failed source suggests at the end of its error.
pub fn follow_advice(server: &Server) {
    let error = failure(server);
    let start = error.find("ALTER SOURCE").unwrap_or_else(|| panic!("no advice: {error}"));
    stdout(server.cli(&["sql", "-c", &error[start..]]));
}

/// Runs a docs page that uses Kafka. A block marked `json TOPIC` holds one record's value on each
/// line. Each page gets its own topics.
pub fn run_page(page: &str, server: &Server, broker: &Broker, edit: impl Fn(&str) -> String) {
    let (prefix, mut topics) = (page.replace('/', "."), BTreeSet::new());
    let edit = |block: &str| {
        let block = edit(block).replace("localhost:9092", &broker.address);
        block.replace("topic = '", &format!("topic = '{prefix}."))
    };
    docs::run_with(page, server, edit, |marks, block| {
        let Some(topic) = marks.strip_prefix("json ") else { return };
        let topic = format!("{prefix}.{topic}");
        if topics.insert(topic.clone()) {
            broker.create_topic(&topic, 1);
        }
        broker.produce(&topic, 0, block.lines());
    });
}

/// Checks that the rejects' errors contain these parts, in the order of their offsets.
#[track_caller]
pub fn expect_rejects(server: &Server, parts: &[&str]) {
    let rejects = server.sql("SELECT error FROM system.rejects ORDER BY length(origin), origin");
    let errors: Vec<_> = rejects.as_array().unwrap().iter().map(|row| row[0].as_str()).collect();
    assert_eq!(errors.len(), parts.len(), "{rejects}");
    for (error, part) in errors.into_iter().zip(parts) {
        assert!(error.unwrap().contains(part), "{error:?} lacks {part:?}");
    }
}
