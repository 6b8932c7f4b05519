//! Runs each file of `tests/sql` as it is, and again with a flush, a compaction or a `kill -9`
//! after every statement, and on a cluster. The answers must be the same.
//!
//! Besides SQL a file can say `WRITE table` followed by lines of JSON, which is one HTTP write.

use std::sync::Arc;

use keelstore_core::Error;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{NDJSON, Server};

#[derive(Clone, Copy)]
enum Between {
    Nothing,
    Each(&'static str),
    Crash,
}

/// Each statement goes to the next server.
struct Connection(Arc<Mutex<Vec<Server>>>, Between);

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "NULL".to_owned(),
        Value::String(text) if text.is_empty() => "(empty)".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

impl DB for Connection {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        let mut servers = self.0.lock();
        servers.rotate_left(1);
        let server = &mut servers[0];
        let answer = match sql.strip_prefix("WRITE ").and_then(|rest| rest.split_once('\n')) {
            Some((table, records)) => server.write(table, NDJSON, records),
            None => server.try_sql(sql, json!([])),
        };
        assert!(answer.status < 500, "{sql}: {}", answer.text());
        let answer = answer.json();
        if let Some(message) = answer["error"]["message"].as_str() {
            return Err(Error::invalid(message));
        }
        match self.1 {
            _ if sql.starts_with("SELECT") || sql.starts_with("WITH") => {}
            Between::Nothing => {}
            Between::Crash => server.crash_and_restart(),
            Between::Each(verb) => {
                for table in server.sql("SELECT name FROM system.tables").as_array().unwrap() {
                    server.sql(&format!("{verb} TABLE \"{}\"", cell(&table[0])));
                }
            }
        }
        let Some(rows) = answer["rows"].as_array() else {
            return Ok(DBOutput::StatementComplete(0));
        };
        let rows =
            rows.iter().map(|row| row.as_array().unwrap().iter().map(cell).collect()).collect();
        let types = vec![DefaultColumnType::Any; answer["columns"].as_array().unwrap().len()];
        Ok(DBOutput::Rows { types, rows })
    }
}

fn run_all(between: Between) {
    run_all_on(between, || vec![Server::start()]);
}

fn run_all_on(between: Between, start: impl Fn() -> Vec<Server>) {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sql")).unwrap();
    let (mut failures, mut records) = (Vec::new(), 0);
    for file in files {
        let server = Arc::new(Mutex::new(start()));
        let mut runner =
            Runner::new(|| std::future::ready(Ok(Connection(server.clone(), between))));
        for record in sqllogictest::parse_file(file.unwrap().path()).unwrap() {
            failures.extend(runner.run(record).err().map(|error| error.display(false).to_string()));
            records += 1;
        }
    }
    assert!(records > 0 && failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn as_written() {
    run_all(Between::Nothing);
}

#[test]
fn with_flushes() {
    run_all(Between::Each("FLUSH"));
}

#[test]
fn with_compactions() {
    run_all(Between::Each("COMPACT"));
}

#[test]
fn with_crashes() {
    run_all(Between::Crash);
}

#[test]
fn on_a_cluster() {
    let database = PostgreSQL::start();
    run_all_on(Between::Nothing, || {
        Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]).into()
    });
}
