//! `keelstore sql`

use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use keelstore_formats::OutputFormat;

use super::client::{Client, Server, cut_short};
use super::{shell, table};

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

#[derive(Clone, Copy, ValueEnum)]
pub enum Style {
    Table,
    Csv,
    Json,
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

/// Runs one statement and prints its result.
pub fn print(client: &Client, statement: &str, style: Style) -> Result<()> {
    if let Some((name, value)) = keelstore_sql::setting_set_by(statement).transpose()? {
        client.settings.borrow_mut().insert(name.to_owned(), value.into());
        return Ok(());
    }
    let mut out = io::stdout().lock();
    let format = match style {
        Style::Table => return table::print(client.sql(statement, OutputFormat::Arrow)?, &mut out),
        Style::Csv => OutputFormat::Csv,
        Style::Json => OutputFormat::Json,
    };
    let (mut result, mut buffer) = (client.sql(statement, format)?, vec![0; 64 << 10]);
    loop {
        match result.read(&mut buffer).map_err(cut_short)? {
            0 => return Ok(out.flush()?),
            read => out.write_all(&buffer[..read])?,
        }
    }
}
