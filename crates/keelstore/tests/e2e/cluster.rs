//! Running a cluster: what a node refuses, what an operator types, and outages.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::docs;
use crate::support::fault_proxy::FaultProxy;
use crate::support::ledger::{Fate, Ledger};
use crate::support::nodes::{Cluster, settle, wait_out};
use crate::support::postgresql::PostgreSQL;
use crate::support::programs::stdout;
use crate::support::s3::Store;
use crate::support::server::{BINARY, Server, agent, eventually};

const SUMS: &str =
    "CREATE TABLE t (k BIGINT PRIMARY KEY, n BIGINT MERGE SUM) WITH (shards = 6, replicas = 2)";
const FILL: &str = "INSERT INTO t SELECT value, value FROM generate_series(1, 20000)";
const TOTAL: &str = "SELECT sum(n) FROM t";
const LOADS: &str = "SELECT name, state, replicas FROM system.nodes ORDER BY name";

#[track_caller]
fn expect_refusal(cluster: &Cluster, name: &str, cause: &str) {
    let log = cluster.try_node(name).err().expect("it has started");
    assert!(log.contains(cause), "{log}");
}

#[test]
fn a_node_that_does_not_belong_does_not_start() {
    let database = PostgreSQL::start();
    let [cluster, other] = [(); 2].map(|()| Cluster::new(&database, Store::shared()));
    let [a] = cluster.nodes(["a"]);
    let with = |edit: &dyn Fn(&mut Cluster)| {
        let mut edited = cluster.clone();
        edit(&mut edited);
        edited
    };
    expect_refusal(&with(&|it| it.secret = ""), "b", "needs KEELSTORE_CLUSTER_SECRET");
    expect_refusal(&with(&|it| it.secret = "a guess"), "b", "has another KEELSTORE_CLUSTER_SECRET");
    expect_refusal(&with(&|it| it.catalog = other.catalog.clone()), "b", "the store belongs to");
    expect_refusal(&with(&|it| it.store = other.store.clone()), "b", "belongs to another store");
    expect_refusal(
        &with(&|it| it.store = "lake".to_owned()),
        "b",
        "--store: a store's URL is s3://",
    );
    expect_refusal(&with(&|it| it.catalog += "_none"), "b", "does not exist");
    expect_refusal(&cluster, "a", "is running already");
    expect_refusal(&cluster, "B", "lower-case letters");
    assert_eq!(a.sql(LOADS), json!([["a", "live", 0]]));

    for path in ["/tables/x.csv", "//x.csv"] {
        let copy = format!("COPY (SELECT 1) TO '{}{path}'", cluster.store);
        a.try_sql(&copy, json!([])).fails(400, &["the cluster's own files"]);
    }
    a.sql(&format!("COPY (SELECT 1) TO '{}-out/x.csv'", cluster.store));

    let half = Server::try_under(&[], &["serve", "--catalog", &cluster.catalog]).err().unwrap();
    assert!(half.contains("--store"), "{half}");

    let peer = a.sql("SELECT address FROM system.nodes")[0][0].as_str().unwrap().to_owned();
    for route in ["peer/v1/ask", "worker.WorkerService/ExecuteTask"] {
        let request = agent(Duration::from_secs(60)).post(format!("http://{peer}/{route}"));
        assert_eq!(
            request.header("keelstore-proof", "00".repeat(48)).send("{}").unwrap().status(),
            401
        );
    }
}

#[test]
fn one_machine_is_one_node() {
    let server = Server::with_table_t();
    assert_eq!(server.sql(LOADS), json!([["local", "live", 4]]));
    assert_eq!(server.sql("REBALANCE"), json!([]));
    server.try_sql("ALTER NODE local DRAIN", json!([])).fails(400, &["not a node of a cluster"]);
    server.try_sql("ALTER TABLE t SET (replicas = 2)", json!([])).fails(400, &["one replica"]);
}

#[test]
fn replicas_follow_what_the_operator_asks() {
    let database = PostgreSQL::start();
    let cluster = Cluster::new(&database, Store::shared());
    let [a, b, mut c] = cluster.nodes(["a", "b", "c-1"]);
    a.sql(SUMS);
    b.sql(FILL);
    let expect = |loads| {
        a.wait_for(LOADS, loads);
        settle(&a);
        assert_eq!(a.sql(TOTAL), json!([[200_010_000]]));
        b.expect_sound("t");
    };
    expect(json!([["a", "live", 4], ["b", "live", 4], ["c-1", "live", 4]]));
    assert!(c.sql("SHOW CREATE TABLE t").to_string().contains("replicas = 2"));

    a.try_sql("ALTER TABLE t SET (replicas = 4)", json!([])).fails(400, &["the cluster has 3"]);
    c.sql("ALTER TABLE t SET (replicas = 3)");
    expect(json!([["a", "live", 6], ["b", "live", 6], ["c-1", "live", 6]]));
    a.try_sql("ALTER NODE b DRAIN", json!([])).fails(400, &["2 of the 3 nodes"]);
    a.try_sql("ALTER NODE x DRAIN", json!([])).fails(404, &["node \"x\""]);

    a.sql("ALTER TABLE t SET (replicas = 2)");
    b.sql("ALTER NODE 'c-1' DRAIN");
    expect(json!([["a", "live", 6], ["b", "live", 6], ["c-1", "drained", 0]]));
    assert_eq!(c.sql(TOTAL), json!([[200_010_000]]));
    c.sql("ALTER NODE \"c-1\" RESUME");
    expect(json!([["a", "live", 4], ["b", "live", 4], ["c-1", "live", 4]]));

    c.crash();
    assert_eq!(b.sql(TOTAL), json!([[200_010_000]]));
    a.wait_for("SELECT state FROM system.nodes WHERE name = 'c-1'", json!([["dead"]]));
    let moves = a.sql("REBALANCE DRY RUN");
    let moves = moves.as_array().unwrap();
    assert!(moves.len() == 4 && moves.iter().all(|it| it[2] == "c-1"), "{moves:?}");
    assert_eq!(a.sql("SELECT count(*) FROM system.replicas WHERE state = 'dead'"), json!([[4]]));
    a.sql("REBALANCE");
    expect(json!([["a", "live", 6], ["b", "live", 6], ["c-1", "dead", 0]]));
}

#[test]
fn a_damaged_replica_gives_no_wrong_answer_and_is_rebuilt() {
    let database = PostgreSQL::start();
    let [a, b] = Cluster::new(&database, Store::shared()).nodes(["a", "b"]);
    a.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, a TEXT) WITH (shards = 1, replicas = 2)");
    a.sql("INSERT INTO t VALUES (1, 'the value as it was written')");
    settle(&a);
    a.sql("FLUSH TABLE t");
    // VACUUM returns once every replica has adopted its segment.
    a.sql("VACUUM t");
    let cached = || {
        let path =
            fs::read_dir(b.folder.path().join("data/cache/tables")).ok()?.next()?.unwrap().path();
        let at = fs::read(&path).ok()?.windows(7).position(|bytes| bytes == b"written")?;
        Some((fs::File::options().write(true).open(path).unwrap(), at as u64))
    };
    let (file, at) = cached().unwrap();
    file.write_all_at(b"garbled", at).unwrap();
    eventually("the replica has a sound copy again", || {
        assert_eq!(b.sql("SELECT a FROM t"), json!([["the value as it was written"]]));
        cached()
    });
    wait_out(&b, "SELECT state FROM system.replicas", json!([["serving"], ["serving"]]));
    b.expect_sound("t");
}

#[test]
fn an_outage_of_the_catalog_or_the_store_asks_for_retries_and_passes() {
    let (mut database, proxy) = (PostgreSQL::start(), FaultProxy::to(&Store::shared().address));
    let cluster =
        Cluster { endpoint: proxy.address.clone(), ..Cluster::new(&database, Store::shared()) };
    let [a, b] = cluster.nodes(["a", "b"]);
    let ledger = Ledger::create(&a);
    // Four writes cover every size of the ledger, so one of them needs the store.
    let write_four = |node| [(); 4].map(|()| ledger.write(node));
    assert_eq!(write_four(&b), [Fate::Acknowledged; 4]);

    proxy.break_after(0);
    assert_eq!(write_four(&a).iter().filter(|fate| **fate == Fate::Refused).count(), 1);
    b.try_sql("FLUSH TABLE l", json!([])).fails(503, &["the store s3://lake/"]);
    proxy.restore();
    wait_out(&b, "FLUSH TABLE l", json!([]));

    database.crash();
    for node in [&a, &b] {
        node.try_sql("SELECT count(*) FROM l", json!([])).fails(503, &["the catalog at 127.0.0.1"]);
        assert!(!write_four(node).contains(&Fate::Acknowledged));
        eventually("it is not ready", || (node.get("/ready").status == 503).then_some(()));
    }
    database.restart();
    for node in [&a, &b] {
        eventually("it is ready", || (node.get("/ready").status == 200).then_some(()));
        eventually("it writes", || (ledger.write(node) == Fate::Acknowledged).then_some(()));
    }
    ledger.retry(&a);
    ledger.check(&b);
}

#[test]
fn a_node_that_starts_during_an_outage_of_the_store_waits() {
    let (database, proxy) = (PostgreSQL::start(), FaultProxy::to(""));
    let cluster =
        Cluster { endpoint: proxy.address.clone(), ..Cluster::new(&database, Store::shared()) };
    let refused =
        Cluster { variables: vec!["AWS_SECRET_ACCESS_KEY=wrong".to_owned()], ..cluster.clone() };
    let node = std::thread::scope(|scope| {
        let node = scope.spawn(|| cluster.try_node("a").unwrap());
        std::thread::sleep(Duration::from_secs(6));
        proxy.lead_to(&Store::shared().address);
        node.join().unwrap()
    });
    assert!(node.read("log").contains("waiting for the store"));
    expect_refusal(&refused, "b", "403");
}

#[test]
fn the_manual_holds() {
    let database = PostgreSQL::start();
    let nodes = Cluster::new(&database, Store::shared()).nodes(["n1", "n2", "n3"]);
    docs::run("cluster.md", &nodes[0], str::to_owned);
}

#[test]
fn the_script_starts_three_nodes() {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/cluster"));
    let mut script =
        script.env("KEELSTORE", BINARY).arg("0").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(script.stdout.take().unwrap()).lines().map(Result::unwrap);
    let urls: Vec<_> = lines
        .by_ref()
        .filter_map(|proxy| Some(proxy.split_once(" at ")?.1.to_owned()))
        .take(3)
        .collect();
    let sql = "SELECT count(*) AS n FROM system.nodes WHERE state = 'live'";
    let ask = |url| {
        Command::new(BINARY).args(["sql", "--url", url, "--format", "csv", "-c", sql]).output()
    };
    let answers: Vec<_> = urls.iter().map(|url| ask(url.as_str())).collect();
    kill_process(Pid::from_child(&script), Signal::TERM).unwrap();
    script.wait().unwrap();
    assert_eq!(
        Vec::from_iter(answers.into_iter().map(|answer| stdout(answer.unwrap()))),
        ["n\n3\n"; 3]
    );
    assert!(!ask(&urls[0]).unwrap().status.success(), "a node has outlived the script");
}
