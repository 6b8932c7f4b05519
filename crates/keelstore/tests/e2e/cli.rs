//! The commands.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Output, Stdio};

use arrow::ipc::writer::FileWriter;
use serde_json::json;

use crate::input::{batch, bodies, with_table};
use crate::support::server::{BINARY, Server, eventually};

#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fails(output: Output, parts: &[&str]) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && parts.iter().all(|part| stderr.contains(part)), "{stderr}");
}

#[test]
fn serve_refuses_a_folder_in_use_and_an_address_beyond_loopback() {
    let mut server = Server::with_table_t();
    fails(
        server.cli(&["serve", "--data", "data", "--http", "127.0.0.1:0"]),
        &["in use by another"],
    );
    fails(server.cli(&["serve", "--data", "other", "--http", "0.0.0.0:0"]), &["loopback only"]);
    fails(
        server.command(BINARY).arg("serve").env("KEELSTORE_MEMORY", "lots").output().unwrap(),
        &["4GiB"],
    );

    server.sql("INSERT INTO t (k, ts) VALUES (1, 1)");
    assert!(server.terminate().success());
    assert_eq!(server.read("out"), "");
    fails(server.cli(&["sql", "-c", "SELECT 1"]), &["keelstore serve"]);
    server.crash_and_restart();
    assert_eq!(server.sql("SELECT k FROM t"), json!([[1]]));
}

#[test]
fn sql_runs_scripts_and_stops_at_the_first_error() {
    let server = Server::start();
    let script = "CREATE TABLE s (a TEXT); -- a; comment\nINSERT INTO s VALUES (E'\\x1b[2J;'), (NULL);\nSELECT a FROM s ORDER BY a";
    fs::write(server.folder.path().join("script.sql"), script).unwrap();
    let printed = stdout(server.cli(&["sql", "-f", "script.sql"]));
    assert!(printed.ends_with("| a          |\n+------------+\n| \\u{1b}[2J; |\n| NULL       |\n+------------+\n(2 rows)\n"), "{printed}");
    assert_eq!(stdout(server.cli(&["sql", "--format", "csv", "-c", "SELECT 1 AS x"])), "x\n1\n");
    let json = stdout(server.cli(&["sql", "--format", "json", "-c", "SELECT 1 AS x"]));
    assert_eq!(json, "{\"columns\":[{\"name\":\"x\",\"type\":\"BIGINT\"}],\"rows\":[[1]]}\n");

    fails(server.cli(&["sql", "-c", "SELECT 1; SELECT b FROM s; DROP TABLE s"]), &["statement 2"]);
    assert_eq!(server.sql("SELECT count(*) FROM s"), json!([[2]]));
}

#[test]
fn load_finds_each_format_by_its_bytes() {
    let server = with_table();
    let mut arrow_file = FileWriter::try_new(Vec::new(), &batch(2.0).schema()).unwrap();
    arrow_file.write(&batch(2.0)).unwrap();
    let path = server.folder.path().join("input");
    for body in
        bodies(2.0).map(|(_, body)| body).into_iter().chain([arrow_file.into_inner().unwrap()])
    {
        server.sql("TRUNCATE t");
        fs::write(&path, &body).unwrap();
        assert_eq!(
            stdout(server.cli(&["load", "t", "input"])),
            "input: 3 rows written, 0 rejected\n"
        );
        assert_eq!(server.sql("SELECT count(*), sum(n) FROM t"), json!([[3, 6]]));

        fs::write(&path, zstd::encode_all(&body[..], 1).unwrap()).unwrap();
        let piped = server
            .command(BINARY)
            .args(["load", "t", "-"])
            .stdin(File::open(&path).unwrap())
            .output();
        assert_eq!(stdout(piped.unwrap()), "standard input: 3 rows written, 0 rejected\n");
    }
    fs::write(&path, "k,n\n8,1\n9,x\n").unwrap();
    fails(
        server.cli(&["load", "t", "input"]),
        &["input: record 2: column \"n\": \"x\"", "Nothing of it was loaded"],
    );
    fails(
        server.cli(&["load", "t", "--on-error", "skip", "input", "missing"]),
        &["cannot read missing"],
    );
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[3]]));
}

#[test]
fn the_demo_streams_orders_and_its_printed_commands_work() {
    let mut demo = Server::with(&["demo"]);
    let printed = eventually("the demo introduces itself", || {
        Some(demo.read("out")).filter(|out| out.contains("Ctrl-C"))
    });
    demo.wait_for(
        "SELECT count(*) > 0 FROM orders WHERE paid = total AND region IS NOT NULL",
        json!([[true]]),
    );
    let commands: Vec<_> = printed.lines().filter(|line| line.contains(" -c ")).collect();
    assert_eq!(commands.len(), 4);
    for command in commands {
        assert!(stdout(demo.command("sh").args(["-c", command]).output().unwrap()).contains("row"));
    }
    assert!(demo.terminate().success());
    assert_eq!(
        fs::read_dir(demo.folder.path()).unwrap().count(),
        2,
        "only its output and its log are left"
    );
}

#[test]
fn load_cuts_up_a_file_past_the_request_limit_and_counts_records_across_the_pieces() {
    let server = with_table();
    let line = |k: &str| format!("{{\"k\":{k}{}}}\n", " ".repeat(1 << 20));
    let mut file =
        zstd::Encoder::new(File::create(server.folder.path().join("input")).unwrap(), 1).unwrap();
    for k in (1..270).map(|k| k.to_string()).chain(["\"x\"".to_owned()]) {
        file.write_all(line(&k).as_bytes()).unwrap();
    }
    file.finish().unwrap();
    fails(
        server.cli(&["load", "--format", "ndjson", "t", "input"]),
        &["record 270", "Its first 207 records were loaded"],
    );
    assert_eq!(server.sql("SELECT count(*), max(k) FROM t"), json!([[207, 207]]));
}

/// Runs a command on a terminal of its own, and types `keys` once it has shown `prompt`.
fn on_a_terminal(server: &Server, arguments: &str, dialogue: &[(&str, &str)]) -> String {
    let mut script = server.command("script");
    script.args([
        "--quiet",
        "--flush",
        "--return",
        "--command",
        &format!("stty cols 120; '{BINARY}' {arguments}"),
        "screen",
    ]);
    script
        .env("HOME", server.folder.path())
        .env("TERM", "xterm")
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let mut script = script.spawn().expect("util-linux's script is needed");
    let screen = || fs::read_to_string(server.folder.path().join("screen")).unwrap_or_default();
    let mut seen = 0;
    for (prompt, keys) in dialogue {
        seen += eventually(prompt, || Some(screen().get(seen..)?.find(prompt)? + prompt.len()));
        script.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }
    assert!(eventually("it ends", || script.try_wait().unwrap()).success(), "{}", screen());
    screen()
}

#[test]
fn the_shell_edits_lines_and_load_shows_progress() {
    let server = with_table();
    // Two lines; then the arrow up, the arrow left and a digit; then an error, which it outlives.
    let dialogue = [
        ("keelstore> ", "SELECT\r"),
        ("... ", "6 * 7;\r"),
        (" 42 |", ""),
        ("keelstore> ", "\x1b[A\x1b[D0\r"),
        (" 420 |", ""),
        ("keelstore> ", "DROP TABLE none;\r"),
        ("does not exist", ""),
        ("keelstore> ", "\\q\r"),
    ];
    on_a_terminal(&server, "sql", &dialogue);

    fs::write(server.folder.path().join("input.csv"), "k\n1\n").unwrap();
    assert!(on_a_terminal(&server, "load t input.csv", &[]).contains("4 B/4 B"));
}
