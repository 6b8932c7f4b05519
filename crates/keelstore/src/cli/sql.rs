//! `keelstore sql`

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::client::{Client, Server};
use super::print::{Style, print};
use super::shell;

#[derive(Args)]
pub struct Sql {
    #[command(flatten)]
    server: Server,
    /// Run these statements
    #[arg(
        short,
        long,
        env = "KEELSTORE_COMMAND",
        value_name = "SQL",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    command: Option<String>,
    /// Run the statements in this file; - is standard input
    #[arg(short, long, env = "KEELSTORE_FILE")]
    file: Option<PathBuf>,
    /// How to print results
    #[arg(long, env = "KEELSTORE_FORMAT", default_value = "table")]
    format: Style,
}

impl Sql {
    pub fn run(self) -> Result<()> {
        let client = Client::new(&self.server)?;
        let script = match (self.command, self.file) {
            (Some(command), _) => command,
            (None, Some(file)) if file.as_os_str() != "-" => std::fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}", file.display()))?,
            (None, None) if io::stdin().is_terminal() => return shell::run(&client, self.format),
            _ => io::read_to_string(io::stdin()).context("cannot read standard input")?,
        };
        let script = keelstore_sql::split(script.trim_start_matches('\u{feff}'));
        let statements: Vec<_> = script.statements.into_iter().chain(script.rest).collect();
        for (number, statement) in (1..).zip(&statements) {
            let result = print(&client, statement, self.format);
            if statements.len() > 1 {
                result.with_context(|| format!("statement {number}"))?
            } else {
                result?
            }
        }
        Ok(())
    }
}
