//! The interactive shell.

use std::time::Instant;

use anyhow::Result;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::client::Client;
use super::print::{Style, print};
use super::print_error;

const HELP: &str =
    "End a statement with ; to run it. \\d lists the tables, \\d NAME shows one, \\q quits.";

pub fn run(client: &Client, style: Style) -> Result<()> {
    client.check_health()?;
    let mut editor = DefaultEditor::new()?;
    // The shell works without its history, so failures to load or save it are not reported.
    let history =
        std::env::home_dir().map(|home| home.join(".keelstore_history")).unwrap_or_default();
    let _ = editor.load_history(&history);
    eprintln!("{HELP}");
    let mut pending = String::new();
    loop {
        let line =
            match editor.readline(if pending.is_empty() { "keelstore> " } else { "       ... " }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => {
                    pending.clear();
                    continue;
                }
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
        let text = match line.split_whitespace().collect::<Vec<_>>()[..] {
            _ if !pending.is_empty() => format!("{pending}\n{line}"),
            ["\\q" | "quit" | "exit" | "quit;" | "exit;"] => return Ok(()),
            ["\\d" | "\\dt"] => "SELECT name, rows, bytes FROM system.tables;".to_owned(),
            ["\\d", table] => format!("SHOW CREATE TABLE {table};"),
            [word, ..] if word.starts_with('\\') || word == "help" => {
                eprintln!("{HELP}");
                continue;
            }
            _ => line,
        };
        let script = keelstore_sql::split(&text);
        for statement in script.statements {
            if !["password", "ssl.key"].iter().any(|word| statement.to_lowercase().contains(word)) {
                editor.add_history_entry(format!("{statement};"))?;
                let _ = editor.append_history(&history);
            }
            let started = Instant::now();
            match print(client, statement, style) {
                Ok(()) => eprintln!("{:.1} ms", started.elapsed().as_secs_f64() * 1e3),
                Err(error) => print_error(&error),
            }
        }
        pending = script.rest.unwrap_or_default().to_owned();
    }
}
