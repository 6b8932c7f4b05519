//! The console, in headless Chromium. The browser's tests are in `tests/console`.

use crate::support::nodes::Cluster;
use crate::support::postgresql::PostgreSQL;
use crate::support::programs::{PYTEST, expect_success};
use crate::support::s3::Store;
use crate::support::server::{Server, eventually, tool};

#[test]
fn in_a_browser() {
    let files = tempfile::tempdir().unwrap();
    let guarded = Server::guarded(&["--files", files.path().to_str().unwrap()]);
    let (open, demo) = (Server::start(), Server::with(&["demo"]));
    eventually("the demo has its table", || demo.read("out").contains("Ctrl-C").then_some(()));
    let mut python = guarded.command(tool("python/bin/python").to_str().unwrap());
    python.args(PYTEST).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/console"));
    python.env("CONSOLE_OPEN", &open.url).env("CONSOLE_GUARDED", &guarded.url);
    let upstream = PostgreSQL::start();
    python.env("CONSOLE_UPSTREAM", upstream.database("shop"));
    let [n1, _n2, n3] = Cluster::new(&upstream, Store::shared()).nodes(["n1", "n2", "n3"]);
    python.env("CONSOLE_CLUSTER", &n1.url);
    // A test kills this node.
    python.env("CONSOLE_N3_PID", n3.pid().to_string());
    expect_success(python.env("CONSOLE_DEMO", &demo.url).env("CONSOLE_FILES", files.path()));
}

#[test]
fn the_binary_has_each_of_its_files_and_serves_no_other() {
    let server = Server::guarded(&[]);
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/console")).unwrap() {
        let file = file.unwrap();
        let served = server.get(&format!("/console/{}", file.file_name().display()));
        assert!(served.body == std::fs::read(file.path()).unwrap(), "{file:?}");
        assert!(served.headers.contains_key("content-security-policy"));
    }
    server.get("/console/..%2FCargo.toml").fails(404, &["no such file"]);
}
