//! Running statements: listed, cancelled and timed, on one machine and across a cluster.

use std::thread::scope;

use serde_json::json;

use crate::support::nodes::{Cluster, settle};
use crate::support::ports::{Flight, Pg, RUNTIME};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

pub const ENDLESS: &str = "SELECT max(value % 7) FROM generate_series(1, 1000000000000)";
/// Counts the running queries, apart from this query itself.
pub const OTHERS: &str = "SELECT count(*) - 1 FROM system.queries";

fn id_of_the_endless(pg: &Pg) -> String {
    let sql = "SELECT id FROM system.queries WHERE sql NOT LIKE '%system.queries%'";
    eventually("it is listed", || pg.run(sql).unwrap().pop())
}

#[test]
fn a_user_sees_and_cancels_only_the_own_statements_and_a_cancelled_write_writes_nothing() {
    let mut server = Server::guarded(&[]);
    let admin = Pg::connect(&server).unwrap();
    admin.run("CREATE USER w PASSWORD 'pw' ROLE writer; CREATE USER r PASSWORD 'pw'").unwrap();
    admin.run("CREATE TABLE t (k INT)").unwrap();
    server.log_in("r", "pw");
    let reader = Pg::connect(&server).unwrap();
    server.log_in("w", "pw");
    let insert = format!("INSERT INTO t SELECT 1 UNION ALL {ENDLESS}");
    for canceller in [&admin, &Pg::connect(&server).unwrap()] {
        scope(|threads| {
            let running = threads.spawn(|| server.try_sql(&insert, json!([])));
            let cancel = format!("CANCEL QUERY '{}'", id_of_the_endless(canceller));
            let (seen, refusal) = (reader.run(OTHERS), reader.run(&cancel));
            canceller.run(&cancel).unwrap();
            running.join().unwrap().fails(400, &["by CANCEL QUERY"]);
            assert_eq!(seen.unwrap(), ["0"]);
            assert!(refusal.unwrap_err().contains("does not exist"));
        });
    }
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[0]]));
}

#[test]
fn a_timeout_can_be_given_over_http_and_in_a_script() {
    let server = Server::start();
    let body = json!({"sql": ENDLESS, "statement_timeout": "50ms"}).to_string();
    let answer = server.post("/v1/sql", &[("Content-Type", "application/json")], body.as_bytes());
    answer.fails(400, &["by statement_timeout"]);
    server.try_sql("SET statement_timeout = 50", json!([])).fails(400, &["beside sql"]);
    server.try_sql("BEGIN", json!([])).fails(400, &["PostgreSQL port"]);
    let script = server.cli(&["sql", "-c", &format!("SET statement_timeout = 50; {ENDLESS}")]);
    assert!(String::from_utf8(script.stderr).unwrap().contains("by statement_timeout"));
}

#[test]
fn a_flight_client_that_leaves_stops_its_query_and_a_ticket_runs_no_write_again() {
    let server = Server::start();
    let mut flight = Flight::connect(&server);
    let ticket =
        RUNTIME.block_on(flight.0.execute(ENDLESS.to_owned(), None)).unwrap().endpoint.remove(0);
    let results = RUNTIME.block_on(flight.0.do_get(ticket.ticket.unwrap())).unwrap();
    server.wait_for(OTHERS, json!([[1]]));
    drop(results);
    server.wait_for(OTHERS, json!([[0]]));

    flight.run("CREATE TABLE t (a TEXT, k INT, PRIMARY KEY (k, a))").unwrap();
    let keys =
        arrow_flight::sql::CommandGetPrimaryKeys { table: "t".to_owned(), ..Default::default() };
    let keys = RUNTIME.block_on(flight.0.get_primary_keys(keys)).unwrap();
    let names = arrow::array::StringArray::from(vec!["k", "a"]);
    assert_eq!(**flight.fetch(&keys).unwrap()[0].column_by_name("column_name").unwrap(), names);
    flight.run("CREATE TABLE log (k INT)").unwrap();
    let insert =
        RUNTIME.block_on(flight.0.execute("INSERT INTO log VALUES (1)".to_owned(), None)).unwrap();
    assert_eq!(flight.fetch(&insert), flight.fetch(&insert));
    assert_eq!(server.sql("SELECT count(*) FROM log"), json!([[1]]));
}

#[test]
fn any_node_lists_and_cancels_a_query_and_sees_a_transaction_whole() {
    let database = PostgreSQL::start();
    let [a, b] = Cluster::new(&database, Store::shared()).nodes(["a", "b"]);
    let [on_a, on_b] = [&a, &b].map(|node| Pg::connect(node).unwrap());
    on_a.run("CREATE TABLE t (k BIGINT PRIMARY KEY); CREATE TABLE u (k INT)").unwrap();
    settle(&a);
    on_b.run("BEGIN; INSERT INTO u VALUES (1); INSERT INTO t SELECT * FROM generate_series(1, 100000); COMMIT")
        .unwrap();
    assert_eq!(on_a.run("SELECT count(*) FROM t, u").unwrap(), ["100000"]);

    scope(|threads| {
        let endless = "SELECT max(x.k + y.k + z.k) FROM t x, t y, t z";
        let running = threads.spawn(|| on_a.run(endless));
        let id = id_of_the_endless(&on_b);
        let node = on_b.run(&format!("SELECT node FROM system.queries WHERE id = '{id}'"));
        on_b.run(&format!("CANCEL QUERY '{id}'")).unwrap();
        assert!(running.join().unwrap().unwrap_err().starts_with("57014"));
        assert_eq!(node.unwrap(), ["a"]);
    });
    // The cancelled query's tasks must end on both nodes.
    for node in [&a, &b] {
        let ticks = || {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", node.pid())).unwrap();
            stat.split(' ').nth(13).unwrap().parse::<u64>().unwrap()
        };
        eventually("the node rests", || {
            let before = ticks();
            std::thread::sleep(std::time::Duration::from_secs(1));
            (ticks() - before < 8).then_some(())
        });
    }
}
