//! Runs one statement, and prints its result.

use std::io::{self, Read, Write};

use anyhow::Result;
use clap::ValueEnum;
use keelstore_formats::OutputFormat;

use super::client::{Client, cut_short};
use super::table;

#[derive(Clone, Copy, ValueEnum)]
pub enum Style {
    Table,
    Csv,
    Json,
}

/// Runs one statement and prints its result.
pub fn print(client: &Client, statement: &str, style: Style) -> Result<()> {
    if let Some((name, value)) = keelstore_sql::setting_set_by(statement).transpose()? {
        client.settings.borrow_mut().insert(name, value.into());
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
