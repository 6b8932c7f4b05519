//! Runs the docs' examples.
//!
//! A block marked `sh` is run, and one marked `sql` is run as a script. A block marked `text` right
//! after either is its expected output. A query is repeated until it returns that output, because a
//! source takes a moment. Blocks marked `shell` are not run: they need things that a test lacks.

use std::path::Path;
use std::time::{Duration, Instant};

use super::programs::stdout;
use super::server::{BINARY, Server};

/// Runs a page's examples. `edit` puts the test's addresses into a block. `other` receives each
/// block of any other kind, with its info string, and does what the reader would do with it.
pub fn run_with(
    page: &str,
    server: &Server,
    edit: impl Fn(&str) -> String,
    mut other: impl FnMut(&str, &str),
) {
    let text = std::fs::read_to_string(format!("{}/../../docs/{page}", env!("CARGO_MANIFEST_DIR")))
        .unwrap();
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut blocks = text.split("```").skip(1).step_by(2).peekable();
    let edit = |body| edit(body).replace("http://127.0.0.1:7480", &server.url);
    let mut ran = 0;
    while let Some(block) = blocks.next() {
        let (kind, body) = block.split_once('\n').unwrap();
        let body = edit(body);
        let output = || match kind {
            "sh" => server.command("sh").args(["-ec", &body]).env("PATH", &path).output().unwrap(),
            _ => server.cli(&["sql", "-c", &body]),
        };
        if !["sh", "sql"].contains(&kind) {
            other(kind, &body);
            continue;
        }
        ran += 1;
        let mut shown = output();
        let Some(expected) = blocks.next_if(|next| next.starts_with("text\n")) else {
            stdout(shown);
            continue;
        };
        let expected = edit(&expected["text\n".len()..]);
        // A source may not have brought the rows yet, or the column.
        let deadline = Instant::now() + Duration::from_secs(90);
        while shown.stdout.trim_ascii_end() != expected.trim_end().as_bytes()
            && body.starts_with("SELECT")
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(100));
            shown = output();
        }
        assert_eq!(stdout(shown).trim_end(), expected.trim_end(), "{page}: {body}");
    }
    assert!(ran > 0, "{page} has no example");
}

pub fn run(page: &str, server: &Server, edit: impl Fn(&str) -> String) {
    run_with(page, server, edit, |_, _| ());
}
