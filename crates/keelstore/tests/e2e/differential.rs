//! The same statements on Keelstore and on a real PostgreSQL. They are in `tests/differential`.

use serde_json::{Value, json};

use crate::support::broker::Broker;
use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::programs::{PYTEST, expect_success};
use crate::support::s3::Store;
use crate::support::server::{Server, tool};
use crate::support::sources::{create_source, wait_until_caught_up};

fn compare(reference: &PostgreSQL, server: &Server, seeds: &str) {
    // Match Keelstore, which orders text by its bytes and converts the case of all Unicode letters.
    reference.sql("CREATE DATABASE reference TEMPLATE template0 LC_COLLATE 'C' LC_CTYPE 'C.UTF-8'");
    let url = |port, database| format!("postgres://postgres@127.0.0.1:{port}/{database}");
    let mut command = server.command(tool("python/bin/python").to_str().unwrap());
    command.args(PYTEST).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/differential"));
    command.env("REFERENCE_URL", url(reference.port, "reference"));
    command.env("KEELSTORE_PG_URL", url(server.pg_port(), "keelstore")).env("SEEDS", seeds);
    expect_success(&mut command);
}

#[test]
fn one_machine_answers_as_postgresql_does() {
    compare(&PostgreSQL::start(), &Server::start(), "0 1 2");
}

#[test]
fn a_cluster_answers_as_postgresql_does() {
    let database = PostgreSQL::start();
    let nodes = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    compare(&database, &nodes[0], "3");
}

#[test]
fn a_report_by_local_day_on_a_topic_of_partial_updates_is_that_of_postgresql() {
    let (reference, broker, server) = (PostgreSQL::start(), Broker::shared(), Server::start());
    let columns =
        "id INT PRIMARY KEY, at TIMESTAMPTZ, price DECIMAL(9,2), discount DECIMAL(5,4), qty INT";
    server.sql(&format!("CREATE TABLE t ({columns}) WITH (upsert = 'partial')"));
    let (mut random, mut events) = (fastrand::Rng::with_seed(1), Vec::new());
    let mut script =
        format!("CREATE TABLE t ({columns}); INSERT INTO t SELECT generate_series(1, 500);");
    for id in (1..=500).cycle().take(3000) {
        // New York's clocks go forward on the 10th.
        let (column, value) = match random.u8(..4) {
            0 => ("at", format!("2024-03-{:02}T{:02}:30:00Z", random.u8(9..12), random.u8(..24))),
            1 => ("price", format!("{}.{:02}", random.u16(..5000), random.u8(..100))),
            2 => ("discount", format!("0.{:04}", random.u16(..4000))),
            _ => ("qty", random.u8(1..9).to_string()),
        };
        events.push(json!({"id": id, column: value}).to_string());
        script += &format!("UPDATE t SET {column} = '{value}' WHERE id = {id};");
    }
    reference.sql(&script);
    broker.create_topic("report", 1);
    broker.produce("report", 0, events);
    create_source(&server, &broker, "report", "");
    wait_until_caught_up(&server);

    let report = "SELECT (at AT TIME ZONE 'America/New_York')::DATE AS day, count(*),
            sum(round(price * (1 - coalesce(discount, 0)), 2) * qty), avg(price),
            sum(price * qty) / sum(sum(price * qty)) OVER ()
        FROM t WHERE at IS NOT NULL GROUP BY 1 ORDER BY 1";
    let cell = |cell: &Value| cell.as_str().map_or_else(|| cell.to_string(), str::to_owned);
    let line = |row: &Value| row.as_array().unwrap().iter().map(cell).collect::<Vec<_>>().join("|");
    let lines: Vec<_> = server.sql(report).as_array().unwrap().iter().map(line).collect();
    assert_eq!(lines.len(), 4);
    assert_eq!(lines.join("\n"), reference.sql(report));
}
