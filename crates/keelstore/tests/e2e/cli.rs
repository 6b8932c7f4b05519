//! The command line. `load.rs` has more tests of `keelstore load`.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::input::with_table;
use crate::support::programs::{fails, stdout};
use crate::support::server::{BINARY, Server, eventually};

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
    assert_eq!(json, "{\"columns\":[{\"name\":\"x\",\"type\":\"INT\"}],\"rows\":[[1]]}\n");

    fails(server.cli(&["sql", "-c", "SELECT 1; SELECT b FROM s; DROP TABLE s"]), &["statement 2"]);
    assert_eq!(server.sql("SELECT count(*) FROM s"), json!([[2]]));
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

/// Runs a command on its own terminal. For each pair in `dialogue`, it waits for the prompt and
/// then types the keys.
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
    // Type a statement on two lines. Recall it with the up arrow, and insert a digit with the left
    // arrow. Then cause an error, which the shell must survive.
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
