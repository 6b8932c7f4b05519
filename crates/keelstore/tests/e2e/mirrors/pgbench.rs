//! A mirror under pgbench and random DDL, while both sides are killed.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use crate::support::mirror::{create_mirror, expect_equal};
use crate::support::nodes::Cluster;
use crate::support::postgresql::{PostgreSQL, program};
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

const TABLES: [&str; 4] =
    ["pgbench_accounts", "pgbench_tellers", "pgbench_branches", "pgbench_history"];
const BALANCES: &str = "SELECT (SELECT sum(abalance)::BIGINT FROM m.pgbench_accounts), (SELECT sum(tbalance)::BIGINT FROM m.pgbench_tellers),
    (SELECT sum(bbalance)::BIGINT FROM m.pgbench_branches), (SELECT coalesce(sum(delta), 0)::BIGINT FROM m.pgbench_history)";

struct Load(Child);

impl Drop for Load {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn pgbench(source: &PostgreSQL, arguments: &str) -> Load {
    let mut command = Command::new(program("pgbench"));
    command.args(
        format!("-h 127.0.0.1 -p {} -U postgres {arguments} postgres", source.port).split(' '),
    );
    Load(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
}

fn random_ddl(random: &mut Rng, step: usize) -> String {
    let (table, column) = (TABLES[random.usize(..TABLES.len())], format!("c{}", random.u8(..2)));
    let add = format!("ALTER TABLE {table} ADD IF NOT EXISTS {column} INT DEFAULT {step}");
    match random.u8(..7) {
        0 => format!("ALTER TABLE {table} DROP IF EXISTS {column}"),
        1 => format!("{add}; ALTER TABLE {table} RENAME {column} TO r{step}"),
        2 => format!("{add}; ALTER TABLE {table} ALTER {column} TYPE BIGINT USING {column} + 1"),
        3 => format!("VACUUM FULL {table}"),
        4 => format!("CREATE TABLE new{step} (id INT PRIMARY KEY)"),
        _ => add,
    }
}

/// Returns whether the node answers. It may refuse only for a table that is being copied, or for an outage.
fn balances_agree(node: &Server) -> bool {
    let answer = node.try_sql(BALANCES, json!([]));
    if answer.status != 200 {
        let is_expected = [409, 503].contains(&answer.status)
            || ["mirror_tables", "does not exist"].iter().any(|it| answer.text().contains(it));
        assert!(is_expected, "{}", answer.text());
        return false;
    }
    let sums = answer.ok()["rows"][0].take();
    assert!(sums.as_array().unwrap().iter().all(|sum| *sum == sums[0]), "{sums}");
    true
}

fn run(nodes: &mut [Server], options: &str) {
    let seed = std::env::var("KEELSTORE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut source, mut random, load) =
        (PostgreSQL::start(), Rng::with_seed(seed), "-n -c 2 -R 200 -T 600");
    assert!(pgbench(&source, "-i --partitions 2").0.wait().unwrap().success());
    source.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    let mut running = pgbench(&source, load);
    nodes[0].sql(&create_mirror(&source, "postgres", options));
    for step in 0..15 {
        source.sql(&random_ddl(&mut random, step));
        std::thread::sleep(Duration::from_millis(random.u64(..300)));
        match step % 5 {
            1 | 4 => {
                let asked = nodes[0].try_sql("SELECT node FROM system.mirrors", json!([])).json();
                let runner = asked["rows"][0][0].as_str().and_then(|name| name.parse().ok());
                nodes[runner.filter(|it| *it < nodes.len()).unwrap_or(0)].crash_and_restart();
            }
            2 => {
                source.crash();
                source.restart();
                running = pgbench(&source, load);
            }
            _ => {}
        }
        for _ in 0..3 {
            eventually("the balances can be read", || {
                balances_agree(&nodes[random.usize(..nodes.len())]).then_some(())
            });
        }
    }
    drop(running);
    eventually("the last transaction has ended", || {
        (source.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'")
            == "0")
            .then_some(())
    });
    assert!(source.sql("SELECT count(*) FROM pgbench_history").parse::<u32>().unwrap() > 100);
    expect_equal(&source, &nodes[nodes.len() - 1], &TABLES);
    TABLES.iter().for_each(|table| nodes[0].expect_sound(&format!("m.{table}")));
}

#[test]
fn on_one_machine() {
    run(&mut [Server::start()], "");
}

#[test]
fn in_a_cluster() {
    let catalog = PostgreSQL::start();
    let mut nodes = Cluster::new(&catalog, Store::shared()).nodes(["0", "1"]);
    nodes[0].wait_for("SELECT count(*) FROM system.nodes WHERE state = 'live'", json!([[2]]));
    run(&mut nodes, ", shards = 2, replicas = 2");
}
