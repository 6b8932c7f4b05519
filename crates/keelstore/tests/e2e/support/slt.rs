//! Runs a file of statements and their answers, in sqllogictest's format.
//!
//! Besides SQL a file can say `WRITE table` followed by lines of JSON, which is one HTTP write.

use std::path::Path;
use std::sync::Arc;

use keelstore_core::Error;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use super::server::{NDJSON, Server};

#[derive(Clone, Copy)]
pub enum Between {
    Nothing,
    Each(&'static str),
    Crash,
    /// A query is sent twice, so that its answer comes from a cached plan if it can have one.
    Repeat,
}

/// A connection that sends each statement to the next server in turn.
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
        if matches!(self.1, Between::Repeat) && sql.starts_with("SELECT") {
            server.try_sql(sql, json!([]));
        }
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
            Between::Nothing | Between::Repeat => {}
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

/// Runs a file, skipping the records under `skipif LABEL`, and returns the servers.
pub fn run(file: &Path, servers: Vec<Server>, between: Between, label: &str) -> Vec<Server> {
    let servers = Arc::new(Mutex::new(servers));
    let mut runner = Runner::new(|| std::future::ready(Ok(Connection(servers.clone(), between))));
    runner.add_label(label);
    let records = sqllogictest::parse_file(file).unwrap();
    assert!(!records.is_empty());
    let failures = records.into_iter().filter_map(|record| runner.run(record).err());
    let failures: Vec<_> = failures.map(|error| error.display(false).to_string()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    std::mem::take(&mut servers.lock())
}
