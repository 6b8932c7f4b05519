//! TLS on every port, between nodes and for replication.

use serde_json::json;

use crate::support::certificate::Certificate;
use crate::support::nodes::Cluster;
use crate::support::ports::{Flight, Pg};
use crate::support::postgresql::PostgreSQL;
use crate::support::programs::stdout;
use crate::support::s3::Store;
use crate::support::server::{ADMIN_PASSWORD, BINARY, Server, eventually};

fn sql(server: &Server, trusted: &Certificate, sql: &str) -> Result<String, String> {
    let arguments = ["sql", "--tls-ca", &trusted.file(), "--format", "csv", "-c", sql];
    let output = server.command(BINARY).args(arguments).output().unwrap();
    let failure = String::from_utf8_lossy(&output.stderr).into_owned();
    if output.status.success() { Ok(stdout(output)) } else { Err(failure) }
}

#[test]
fn every_port_takes_only_tls_and_a_replication_checks_its_source() {
    let (certificate, stranger) = (Certificate::new(None), Certificate::new(None));
    let mut source = certificate.serve();
    let setup = "CREATE TABLE t (k INT); INSERT INTO t VALUES (7); CREATE USER r PASSWORD 'pw-of-r' ROLE reader";
    sql(&source, &certificate, setup).unwrap();
    assert!(sql(&source, &stranger, "SELECT 1").unwrap_err().contains("--tls-ca"));
    assert!(Pg::connect(&source).err().unwrap().contains("only TLS"));
    assert!(Flight::connect(&source).run("SELECT 1").is_err());

    let replicate = |url: &str, password: &str| {
        format!(
            "CREATE REPLICATION c INTO t FROM '{url}' WITH (user = 'r', password = '{password}')"
        )
    };
    let [copy, wary] = [&certificate, &stranger]
        .map(|trusted| Server::with(&["serve", "--data", "data", "--tls-ca", &trusted.file()]));
    wary.try_sql(&replicate(&source.url, "pw-of-r"), json!([])).fails(503, &["certificate"]);
    copy.try_sql(&replicate(&source.url, "a guess"), json!([])).fails(503, &["password is wrong"]);
    let other_name = source.url.replace("127.0.0.1", "localhost");
    copy.try_sql(&replicate(&other_name, "pw-of-r"), json!([])).fails(503, &["certificate"]);
    copy.sql(&replicate(&source.url, "pw-of-r"));
    copy.wait_for("SELECT k FROM t", json!([[7]]));

    source.url = source.url.replace("https", "http");
    source.try_sql("SELECT 1", json!([])).fails(400, &["only TLS"]);
    let mismatch = ["serve", "--tls-cert", &certificate.file(), "--tls-key", &stranger.key()];
    assert!(Server::try_under(&[], &mismatch).err().unwrap().contains("cannot use"));
}

#[test]
fn nodes_with_certificates_of_one_authority_share_queries_and_users() {
    let (database, authority) = (PostgreSQL::start(), Certificate::new(None));
    let plain = Cluster::new(&database, Store::shared());
    let node = |name, certificate: &Certificate, more: &[String]| {
        let variables = [&certificate.variables(), more].concat();
        Cluster { variables, ..plain.clone() }.try_node(name)
    };
    let trust = format!("KEELSTORE_TLS_CA={}", authority.file());
    let password = format!("KEELSTORE_ADMIN_PASSWORD={ADMIN_PASSWORD}");
    let certificates = [(); 2].map(|()| Certificate::new(Some(&authority)));
    let mut a = node("a", &certificates[0], &[trust.clone(), password]).unwrap();
    assert!(plain.try_node("b").err().unwrap().contains("does not agree on TLS"));
    assert!(node("b", &certificates[1], &[]).err().unwrap().contains("does not agree on TLS"));
    let mut b = node("b", &certificates[1], &[trust]).unwrap();
    assert!(sql(&b, &authority, "SELECT 1").unwrap_err().contains("KEELSTORE_PASSWORD"));

    a.log_in("admin", ADMIN_PASSWORD);
    let setup = "CREATE TABLE t (k INT PRIMARY KEY); CREATE USER r PASSWORD 'pw' ROLE reader;
        INSERT INTO t SELECT * FROM generate_series(1, 1000)";
    sql(&a, &authority, setup).unwrap();
    b.log_in("r", "pw");
    let nodes = "SELECT count(DISTINCT node) AS n FROM system.replicas WHERE state = 'serving'";
    eventually("both serve", || (sql(&b, &authority, nodes).unwrap() == "n\n2\n").then_some(()));
    assert_eq!(sql(&b, &authority, "SELECT sum(k + 0) AS n FROM t").unwrap(), "n\n500500\n");
    sql(&a, &authority, "DROP USER r").unwrap();
    assert!(sql(&b, &authority, "SELECT 1").is_err());
}

#[test]
fn nodes_that_share_a_certificate_take_a_new_one_without_a_restart() {
    let (database, [live, new]) = (PostgreSQL::start(), [(); 2].map(|()| Certificate::new(None)));
    let cluster =
        Cluster { variables: live.variables(), ..Cluster::new(&database, Store::shared()) };
    let a = cluster.try_node("a").unwrap();
    // Half a renewal must not end the service.
    std::fs::copy(new.key(), live.key()).unwrap();
    eventually("it has looked", || {
        sql(&a, &live, "SELECT 1").unwrap();
        a.read("log").contains("the earlier certificate stays").then_some(())
    });
    std::fs::copy(new.file(), live.file()).unwrap();
    eventually("it has the new one", || sql(&a, &new, "SELECT 1").ok());
    let _b = cluster.try_node("b").unwrap();
    let setup = "CREATE TABLE t (k INT PRIMARY KEY) WITH (shards = 4); INSERT INTO t SELECT * FROM generate_series(1, 100)";
    sql(&a, &new, setup).unwrap();
    let nodes = "SELECT count(DISTINCT node) AS n FROM system.replicas WHERE state = 'serving'";
    eventually("both serve", || (sql(&a, &new, nodes).unwrap() == "n\n2\n").then_some(()));
    assert_eq!(sql(&a, &new, "SELECT sum(k + 0) AS n FROM t").unwrap(), "n\n5050\n");
}
