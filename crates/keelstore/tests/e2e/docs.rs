//! Runs the docs' examples.
//!
//! A block marked `sh` is run, and a block marked `text` right after it is its output. A block
//! marked `sql` is run as a script. Blocks marked `shell` need what a test does not have.

use std::path::Path;

use serde_json::json;

use crate::broker::Broker;
use crate::cli::stdout;
use crate::server::{BINARY, Server, tool};

fn run(page: &str, server: &Server, edit: impl Fn(&str) -> String) {
    let text = std::fs::read_to_string(format!("{}/../../docs/{page}", env!("CARGO_MANIFEST_DIR")))
        .unwrap();
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let (mut output, mut ran) = (None, 0);
    for block in text.split("```").skip(1).step_by(2) {
        let (kind, body) = block.split_once('\n').unwrap();
        let body = edit(body).replace("http://127.0.0.1:7480", &server.url);
        output = match (kind, output) {
            ("sh", _) => Some(stdout(
                server.command("sh").args(["-ec", &body]).env("PATH", &path).output().unwrap(),
            )),
            ("sql", _) => Some(stdout(server.cli(&["sql", "-c", &body]))),
            ("text", Some(output)) => {
                assert_eq!(output.trim_end(), body.trim_end(), "{page}");
                None
            }
            _ => None,
        };
        ran += usize::from(output.is_some());
    }
    assert!(ran > 0, "{page} has no example");
}

#[test]
fn the_tutorial_holds_on_the_real_flights() {
    let server = Server::start();
    std::os::unix::fs::symlink(
        tool("flights/flights.csv"),
        server.folder.path().join("flights.csv"),
    )
    .unwrap();
    run("tutorial.md", &server, str::to_owned);
    assert_eq!(
        server.sql("SELECT count(*), sum(distance) FROM planes"),
        json!([[4043, 348_433_440]])
    );
    assert_eq!(
        server.sql("SELECT count(*) FROM system.rejects WHERE error LIKE '%key is missing%'"),
        json!([[2512]])
    );
}

#[test]
fn the_reference_examples_run() {
    for page in ["tables.md", "sql.md", "http.md"] {
        run(page, &Server::start(), str::to_owned);
    }
}

#[test]
fn the_kafka_examples_run() {
    let broker = Broker::shared();
    run("kafka.md", &Server::start(), |block| block.replace("localhost:9092", &broker.address));
}
