//! The passwords of sources and replications are encrypted, and records are shown only to admins.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::file_source::{SUMS, TOTAL};
use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::replication::replicate;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};
use crate::support::sources::failure;

const PASSWORD: &str = "a-password-to-search-for";

pub fn is_in_any_file(folder: &Path, text: &str) -> bool {
    // It fails if a file is deleted while it runs.
    eventually("grep reads every file", || {
        let status = Command::new("grep").args(["-rqaF", text]).arg(folder).status().unwrap();
        matches!(status.code(), Some(0 | 1)).then(|| status.success())
    })
}

fn upstream() -> Server {
    let server = Server::guarded(&[]);
    server.sql(SUMS);
    server.sql(&format!("CREATE USER follower PASSWORD '{PASSWORD}' ROLE reader"));
    server
}

fn follow(upstream: &Server, copy: &Server) {
    replicate(&upstream.url, copy, "t", &format!(", user = 'follower', password = '{PASSWORD}'"));
    expect_to_follow(upstream, copy);
}

fn expect_to_follow(upstream: &Server, copy: &Server) {
    upstream.sql("INSERT INTO t (k, n) VALUES (1, 1)");
    let total = upstream.sql(TOTAL);
    eventually("it follows", || {
        (copy.try_sql(TOTAL, json!([])).json()["rows"] == total).then_some(())
    });
}

#[test]
fn one_machine_keeps_its_key_in_a_private_file_and_can_change_it() {
    let (upstream, folder) = (upstream(), tempfile::tempdir().unwrap());
    let data = folder.path().join("data");
    let start = |variables: &[&str]| {
        Server::try_under(
            &[&["env"], variables].concat(),
            &["serve", "--data", data.to_str().unwrap()],
        )
    };
    follow(&upstream, &start(&[]).unwrap());
    assert!(is_in_any_file(&data, "follower") && !is_in_any_file(&data, PASSWORD));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&data), mode(&data.join("encryption.key"))), (0o700, 0o600));

    let new = "KEELSTORE_ENCRYPTION_KEY=another";
    let refusal = start(&[new]).err().unwrap();
    assert!(
        refusal.contains("replication \"t\"") && refusal.contains("KEELSTORE_PREVIOUS_KEY"),
        "{refusal}"
    );
    let old = format!(
        "KEELSTORE_PREVIOUS_KEY={}",
        fs::read_to_string(data.join("encryption.key")).unwrap()
    );
    drop(start(&[new, &old]).unwrap());
    expect_to_follow(&upstream, &start(&[new]).unwrap());
    assert!(start(&[]).is_err());

    let copy = start(&["KEELSTORE_FORGET_LOST_PASSWORDS=true"]).unwrap();
    copy.wait_for("SELECT error LIKE '%401%' FROM system.replications", json!([[true]]));
    copy.sql(&format!("ALTER REPLICATION t SET (password = '{PASSWORD}')"));
    expect_to_follow(&upstream, &copy);
}

#[test]
fn a_cluster_derives_its_key_from_its_secret() {
    let (upstream, database) = (upstream(), PostgreSQL::start());
    let mut cluster = Cluster::new(&database, Store::shared());
    follow(&upstream, &cluster.try_node("a").unwrap());
    database.sql("CHECKPOINT");
    assert!(
        is_in_any_file(&database.file("base"), "follower")
            && !is_in_any_file(&database.file("base"), PASSWORD)
    );

    let old = std::mem::replace(&mut cluster.secret, "a new secret");
    assert!(cluster.try_node("a").err().unwrap().contains("KEELSTORE_PREVIOUS_KEY"));
    drop(
        Cluster { variables: vec![format!("KEELSTORE_PREVIOUS_KEY={old}")], ..cluster.clone() }
            .try_node("a")
            .unwrap(),
    );
    expect_to_follow(&upstream, &cluster.try_node("a").unwrap());
}

#[test]
fn a_reader_does_not_see_the_record_that_stopped_a_source() {
    let files = tempfile::tempdir().unwrap();
    fs::write(files.path().join("in.csv"), "k,n\n1,confidential\n").unwrap();
    let mut server = Server::guarded(&["--files", files.path().to_str().unwrap()]);
    server.sql(SUMS);
    server.sql("CREATE SOURCE s INTO t FROM FILES WITH (url = 'in.csv')");
    assert!(failure(&server).contains("confidential"));
    server.sql("CREATE USER ana PASSWORD 'x' ROLE writer");
    server.log_in("ana", "x");
    assert!(failure(&server).contains("only an admin"));
    assert!(!server.sql("SELECT * FROM system.sources").to_string().contains("confidential"));
}
