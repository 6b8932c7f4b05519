//! `keelstore load`

mod create;
mod flags;
mod input;
mod target;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::BoolishValueParser;
use indicatif::HumanCount;
use keelstore_formats::{Cutting, Format, choose};

use super::client::{Client, Server};
use flags::InputFlags;
use input::Input;
use target::{Loaded, Target};

#[derive(Args)]
pub struct Load {
    #[command(flatten)]
    server: Server,
    /// The table to write to
    table: String,
    /// CSV, JSON, NDJSON, Parquet or Arrow, plain or in gzip or zstd; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Make the table from the files, unless it exists, and print its statement
    #[arg(long, env = "KEELSTORE_CREATE", value_parser = BoolishValueParser::new())]
    create: bool,
    /// That table's primary key [default: none, so every record is a row]
    #[arg(
        long,
        env = "KEELSTORE_KEY",
        value_name = "COLUMN,…",
        value_delimiter = ',',
        requires = "create"
    )]
    key: Vec<String>,
    /// Tells this load from an earlier one of the same files, whose records then count again
    #[arg(long, env = "KEELSTORE_LABEL", value_name = "TEXT")]
    label: Option<String>,
    /// csv, json, ndjson, parquet or arrow [default: by the file's first bytes and name]
    #[arg(long, env = "KEELSTORE_LOAD_FORMAT")]
    format: Option<String>,
    #[command(flatten)]
    flags: InputFlags,
}

impl Load {
    pub fn run(self) -> Result<()> {
        let format = self.format.as_ref().map(|name| choose("format", name, &Format::BY_NAME));
        let (format, options) = (format.transpose()?, self.flags.options()?);
        options.check_for_direct_write()?;
        let mut cutting = Cutting { format, options, columns: self.key.clone() };
        // Check all file names first, so that a misspelt one is found before anything is loaded.
        let mut inputs =
            self.files.iter().map(|path| Input::new(path)).collect::<Result<Vec<_>>>()?;
        let client = Client::new(&self.server)?;
        client.check_health()?;
        let named = |table| Target::find(&client, table, self.label.as_deref());
        // The system tables list a table of `public` without its schema.
        let table = self.table.strip_prefix("public.").unwrap_or(&self.table);
        let find = || named(&self.table)?.map_or_else(|| named(table), |found| Ok(Some(found)));
        let target = match find()? {
            None if self.create => {
                let statement = create::table(&client, table, &self.key, &mut inputs, &cutting)?;
                writeln!(io::stdout(), "{};", super::printable(&statement))?;
                find()?
            }
            Some(target) if self.create => {
                target.check_key(&self.key)?;
                eprintln!("table {:?} exists, and is left as it is", self.table);
                Some(target)
            }
            found => found,
        };
        let missing = || format!("table {:?} does not exist; --create makes it", self.table);
        let target = target.with_context(missing)?;
        cutting.columns = target.column_names();
        for input in &inputs {
            let mut loaded = Loaded::default();
            if let Err(error) = target.load(input, &cutting, &self.flags.for_pieces(), &mut loaded)
            {
                bail!("{input}: {error:#}\n{}", left_behind(&loaded));
            }
            writeln!(io::stdout(), "{input}: {}", summary(&loaded))?;
        }
        Ok(())
    }
}

fn summary(Loaded { rows, rejected, earlier, .. }: &Loaded) -> String {
    let mut summary = format!("{rows} rows written, {rejected} rejected");
    if *rejected > 0 {
        summary += " (see system.rejects)";
    }
    if *earlier > 0 {
        summary +=
            &format!("; an earlier load has the first {earlier} (a new --label counts them again)");
    } else if *rows == 0 && *rejected > 0 {
        summary += "; to try other options, give a new --label too";
    }
    summary
}

fn left_behind(loaded: &Loaded) -> String {
    let (records, again) = (HumanCount(loaded.records()), "Loading it again counts nothing twice.");
    match (records.0, loaded.in_doubt) {
        (0, false) => "Nothing of it was loaded.".to_owned(),
        (_, false) => format!("Its first {records} records were loaded. {again}"),
        (_, true) => {
            format!(
                "Its first {records} records were loaded, and the next piece may have been. {again}"
            )
        }
    }
}
