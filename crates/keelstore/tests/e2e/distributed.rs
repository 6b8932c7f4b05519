//! Queries across nodes return what one machine returns, and do their work where the rows are.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, RecordBatch};
use arrow::ipc::writer::StreamWriter;
use keelstore_catalog::{Catalog, NewCatalog, NodeRecord, PostgresCatalog};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::support::nodes::{Cluster, settle};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{ARROW, Server, eventually};

const TABLES: [&str; 7] = [
    "CREATE TABLE orders (id BIGINT PRIMARY KEY, customer INT, region TEXT, paid DECIMAL(20,2), \
     n BIGINT, at TIMESTAMPTZ, tags TEXT[], doc JSON, day TEXT) WITH (shards = 6)",
    "INSERT INTO orders SELECT value, value % 150000 * 7 % 5003, 'r' || (value % 7), value % 1000 / 4.0, \
     nullif(value % 11, 3), to_timestamp(1700000000 + value * 60), ['t' || (value % 3)], \
     '{\"k\":' || (value % 5) || '}', '2026-01-0' || (value % 9 + 1) FROM generate_series(1, 40000)",
    "FLUSH TABLE orders",
    "DELETE FROM orders WHERE id % 13 = 0",
    "CREATE TABLE customers (id INT PRIMARY KEY, name TEXT) WITH (shards = 3)",
    "INSERT INTO customers SELECT value, 'customer ' || value FROM generate_series(100, 6000)",
    "CREATE TABLE one (region TEXT PRIMARY KEY, manager TEXT) WITH (shards = 1)",
];

/// Each query, preceded by the plan step that must run on every node, if there is one.
const QUERIES: [(&str, &str); 32] = [
    ("", "SELECT count(*) FROM orders"),
    ("mode=Partial", "SELECT count(n), sum(n), avg(paid), min(at), max(region) FROM orders"),
    ("mode=Partial", "SELECT region, count(*), sum(paid) FROM orders GROUP BY 1 ORDER BY 1"),
    ("mode=Partial", "SELECT sum(n * 2 + id - 1), sum(-n / 3), max(region || '!') FROM orders"),
    (
        "mode=Partial",
        "SELECT day::DATE, sum((paid::DOUBLE PRECISION)::INT) FROM orders GROUP BY 1 ORDER BY 1",
    ),
    (
        "mode=Partial",
        "SELECT date_trunc('day', at), count(try_cast(region AS INT)) FROM orders GROUP BY 1 ORDER BY 1",
    ),
    (
        "mode=Partial",
        "SELECT doc->>'k', count(*) FROM orders WHERE tags[1] = 't1' GROUP BY 1 ORDER BY 1",
    ),
    (
        "mode=Partial",
        "SELECT count(DISTINCT customer), count(DISTINCT n) FROM orders WHERE region LIKE '%3'",
    ),
    (
        "mode=Partial",
        "SELECT region, n, count(*) FROM orders GROUP BY ROLLUP (region, n) ORDER BY 1, 2, 3",
    ),
    (
        "mode=Partial",
        "SELECT region, rank() OVER (ORDER BY sum(id)) FROM orders GROUP BY 1 ORDER BY 1",
    ),
    (
        "mode=FinalPartitioned",
        "SELECT customer, sum(id) s FROM orders GROUP BY 1 ORDER BY s DESC, 1 LIMIT 5",
    ),
    ("SortExec", "SELECT id, n FROM orders ORDER BY n DESC, id"),
    ("TopK", "SELECT * FROM orders WHERE n > 5 ORDER BY paid DESC, id LIMIT 3 OFFSET 2"),
    (
        "HashJoinExec",
        "SELECT name, sum(n) s FROM orders JOIN customers c ON customer = c.id GROUP BY 1 ORDER BY s, 1 LIMIT 5",
    ),
    (
        "HashJoinExec",
        "SELECT count(*), count(c.id), count(o.id) FROM orders o FULL JOIN customers c ON customer = c.id",
    ),
    ("HashJoinExec", "SELECT count(*), sum(b.n) FROM orders a JOIN orders b ON a.id = b.customer"),
    ("", "SELECT manager, count(*) FROM orders LEFT JOIN one USING (region) GROUP BY 1 ORDER BY 1"),
    ("", "SELECT count(*) FROM customers WHERE id NOT IN (SELECT customer FROM orders)"),
    ("mode=Partial", "SELECT count(*) FROM orders WHERE paid > (SELECT avg(paid) FROM orders)"),
    ("mode=Partial", "SELECT sum(n - (SELECT min(id) FROM customers)) FROM orders"),
    (
        "",
        "SELECT region, max(id) FROM orders WHERE n < (SELECT max(n) FROM orders) GROUP BY 1 ORDER BY 1",
    ),
    (
        "HashJoinExec",
        "SELECT count(*) FROM (SELECT id FROM orders LIMIT 10) a JOIN orders b USING (id)",
    ),
    ("", "SELECT count(*) FROM orders WHERE id IN (SELECT id FROM orders LIMIT 1000)"),
    (
        "",
        "SELECT count(*) FROM (SELECT id FROM customers LIMIT 7) a, orders b WHERE a.id + b.id > 0",
    ),
    (
        "",
        "SELECT count(*), sum(id) FROM (SELECT id FROM orders UNION ALL SELECT id FROM customers UNION ALL SELECT 5)",
    ),
    (
        "UnionExec",
        "SELECT count(*), sum(id) FROM (SELECT id FROM orders UNION SELECT id FROM customers)",
    ),
    (
        "",
        "SELECT sum(r) FROM (SELECT row_number() OVER (PARTITION BY customer ORDER BY id) r FROM orders)",
    ),
    ("", "SELECT count(*) FROM (SELECT id FROM orders LIMIT 1234)"),
    ("", "SELECT * FROM orders WHERE id = 4711"),
    (
        "",
        "SELECT id, day, doc, (n || '')::JSON FROM orders WHERE id IN (1, 2, 3, 13, 14, -1) ORDER BY id",
    ),
    ("", "SELECT count(*) FROM orders, generate_series(1, 3) WHERE n = value"),
    (
        "",
        "WITH RECURSIVE up AS (SELECT 2::BIGINT id UNION ALL SELECT o.id * 2 FROM up JOIN orders o USING (id)) SELECT max(id) FROM up",
    ),
];

fn fill(server: &Server) {
    for statement in TABLES {
        server.sql(statement);
    }
    server.sql("INSERT INTO one VALUES ('r1', 'east'), ('r2', 'west')");
}

/// Returns the stages of a query's plan that ran on several nodes.
fn shared_stages(node: &Server, query: &str) -> String {
    let plan = node.sql(&format!("EXPLAIN ANALYZE {query}"))[0][1].as_str().unwrap().to_owned();
    plan.split("── Stage")
        .skip(1)
        .filter(|stage| stage.lines().next().unwrap().contains("tasks=3"))
        .collect()
}

#[test]
fn every_node_answers_as_one_machine_does() {
    let (database, machine) = (PostgreSQL::start(), Server::start());
    let nodes = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    fill(&machine);
    fill(&nodes[0]);
    settle(&nodes[0]);
    let ask = |server: &Server, query: &str| -> Value { server.try_sql(query, json!([])).ok() };
    for (step, query) in QUERIES {
        let expected = ask(&machine, query);
        nodes.iter().for_each(|node| assert_eq!(ask(node, query), expected, "{query}"));
        let stages = shared_stages(&nodes[1], query);
        assert!(stages.contains(step), "{query} has no {step} in {stages}");
    }
    for (query, cause) in [
        ("SELECT sum(id * 9223372036854775807) FROM orders", "out of range"),
        ("DELETE FROM orders WHERE id = (SELECT id FROM customers)", "more than one row"),
        ("SELECT region::INT FROM orders WHERE id = 77", "r0"),
        ("SELECT region, sum(1 / (id - 77)) FROM orders GROUP BY 1", "division by zero"),
    ] {
        nodes.iter().for_each(|node| node.try_sql(query, json!([])).fails(400, &[cause]));
    }
}

/// Two nodes, each with half of a table `t`.
fn two_halves(cluster: &Cluster, rows: u32) -> [Server; 2] {
    let nodes = cluster.nodes(["a", "b"]);
    nodes[0].sql("CREATE TABLE t (k BIGINT PRIMARY KEY)");
    nodes[0].sql(&format!("INSERT INTO t SELECT value FROM generate_series(1, {rows})"));
    settle(&nodes[0]);
    nodes
}

#[test]
fn a_query_may_have_hundreds_of_stages() {
    let database = PostgreSQL::start();
    let [a, _b] = two_halves(&Cluster::new(&database, Store::shared()), 100);
    let counts = ["SELECT max(k) AS k FROM t"; 220].join(" UNION ALL ");
    assert_eq!(a.sql(&format!("SELECT sum(k) FROM ({counts})")), json!([[22_000]]));
}

#[test]
fn beside_another_version_only_rows_are_sent() {
    let (database, runtime) = (PostgreSQL::start(), Runtime::new().unwrap());
    let cluster = Cluster::new(&database, Store::shared());
    let [a, _b] = two_halves(&cluster, 100);
    let query = "SELECT k % 2, sum(k) FROM t GROUP BY 1 ORDER BY 1";
    let has_stages = || a.sql(&format!("EXPLAIN ANALYZE {query}")).to_string().contains("Stage");
    assert!(has_stages());

    let catalog =
        runtime.block_on(PostgresCatalog::open(&cluster.catalog, NewCatalog::new(0))).unwrap();
    eventually("the query has no stages", || {
        let (name, version, heartbeat) = ("z".to_owned(), "99".to_owned(), fastrand::u64(..));
        let newer = NodeRecord { name, version, heartbeat, ..NodeRecord::default() };
        runtime.block_on(catalog.heartbeat(Arc::new(newer))).unwrap();
        (!has_stages()).then_some(())
    });
    assert_eq!(a.sql(query), json!([[0, 2550], [1, 2500]]));
}

/// Each node has more rows waiting for the merge than the distributed query library buffers.
#[test]
fn a_large_sort_ends() {
    let database = PostgreSQL::start();
    let [a, _b] = Cluster::new(&database, Store::shared()).nodes(["a", "b"]);
    a.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, noise BYTEA)");
    for thousands in 0..25 {
        let keys = Int64Array::from_iter_values((0..2000).map(|k| 2000 * thousands + k));
        let mut noise = vec![0; 2000 * 4096];
        fastrand::fill(&mut noise);
        let noise = BinaryArray::from_iter_values(noise.chunks(4096));
        let columns = [("k", Arc::new(keys) as ArrayRef), ("noise", Arc::new(noise))];
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let mut body = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
        body.write(&batch).unwrap();
        a.post("/v1/tables/t/rows", &[("Content-Type", ARROW)], &body.into_inner().unwrap()).ok();
    }
    let last = a.sql("SELECT k, noise FROM t ORDER BY k OFFSET 49999");
    assert_eq!(last[0][0], 49_999);
}
