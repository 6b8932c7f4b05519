//! `keelstore load`
//!
//! A file that fits in one request is loaded whole or not at all. A larger one is cut into pieces,
//! each with an idempotency key, so that a piece can be sent again after an outage.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use keelstore_core::Error;
use keelstore_core::limits::{REQUEST_BYTES_MAX, ROW_BYTES_MAX};
use keelstore_engine::catalog::Receipt;
use keelstore_formats::{Format, InputOptions, Piece, choose, cut};

use super::client::{Client, Refusal, Server};
use crate::input;

/// A piece can run over by an eighth, or by a record.
const PIECE_BYTES: usize = REQUEST_BYTES_MAX - 3 * ROW_BYTES_MAX;
const RETRY_FOR: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Load {
    #[command(flatten)]
    server: Server,
    /// The table to write to
    table: String,
    /// CSV, JSON, NDJSON, Parquet or Arrow, plain or in gzip or zstd; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// csv, json, ndjson, parquet or arrow [default: by the file's first bytes and name]
    #[arg(long, env = "KEELSTORE_LOAD_FORMAT")]
    format: Option<String>,
    /// stop at a bad record, or skip it into system.rejects [default: stop]
    #[arg(long, env = "KEELSTORE_ON_ERROR", value_name = "ACTION")]
    on_error: Option<String>,
    /// error or ignore, for a field that matches no column [default: error]
    #[arg(long, env = "KEELSTORE_UNKNOWN_FIELDS", value_name = "ACTION")]
    unknown_fields: Option<String>,
    /// s, ms, us or ns: the unit of a number given for a timestamp [default: ms]
    #[arg(long, env = "KEELSTORE_EPOCH", value_name = "UNIT")]
    epoch: Option<String>,
    /// Another spelling of NULL in CSV, besides the empty cell
    #[arg(long, env = "KEELSTORE_NULL", value_name = "TEXT", allow_hyphen_values = true)]
    null: Option<String>,
}

/// What has been committed of one file.
#[derive(Default)]
struct Loaded {
    rows: u64,
    rejected: u64,
    /// A request went unanswered, so there may be more.
    in_doubt: bool,
}

impl Load {
    pub fn run(self) -> Result<()> {
        let given = [&self.on_error, &self.unknown_fields, &self.epoch, &self.null];
        let mut options = Vec::new();
        for (name, value) in InputOptions::NAMES.into_iter().zip(given) {
            if let Some(value) = value {
                InputOptions::default().set(name, value)?;
                options.push((name, value.clone()));
            }
        }
        let format = self
            .format
            .as_ref()
            .map(|name| choose("format", name, &Format::BY_NAME))
            .transpose()?;
        // A misspelt name should not be found only after the files before it are in.
        for path in self.files.iter().filter(|path| !is_stdin(path)) {
            std::fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        let client = Client::new(&self.server)?;
        client.check_health()?;
        for path in &self.files {
            let name = if is_stdin(path) {
                "standard input".to_owned()
            } else {
                path.display().to_string()
            };
            let mut loaded = Loaded::default();
            if let Err(error) = self.load(&client, path, format, &options, &mut loaded) {
                let records = HumanCount(loaded.rows + loaded.rejected);
                let state = match (records.0, loaded.in_doubt) {
                    (0, false) => "Nothing of it was loaded.".to_owned(),
                    (_, false) => format!("Its first {records} records were loaded."),
                    (_, true) => format!(
                        "Its first {records} records were loaded, and the next piece may have been."
                    ),
                };
                bail!("{name}: {error:#}\n{state}");
            }
            let see = if loaded.rejected > 0 { " (see system.rejects)" } else { "" };
            writeln!(
                io::stdout(),
                "{name}: {} rows written, {} rejected{see}",
                loaded.rows,
                loaded.rejected
            )?;
        }
        Ok(())
    }

    fn load(
        &self,
        client: &Client,
        path: &Path,
        format: Option<Format>,
        options: &[(&str, String)],
        loaded: &mut Loaded,
    ) -> Result<()> {
        let (input, bar) = open(path)?;
        let (format, input) = input::unpack(path, bar.wrap_read(input), format)?;
        let run = fastrand::u128(..);
        let mut send = |piece: Piece| {
            let first_record = loaded.rows + loaded.rejected + 1;
            let options = [options, &[("first_record", first_record.to_string())]].concat();
            bar.set_message(format!("writing from record {}", HumanCount(first_record)));
            let key = format!("load-{run:032x}-{first_record}-{}", piece.bytes.len());
            let body = bytes::Bytes::from(piece.bytes);
            let receipt = with_retries(&mut loaded.in_doubt, || {
                client.write(&self.table, (piece.format, body.clone()), &options, &key)
            });
            let receipt = receipt.map_err(|refusal| Error::invalid(refusal.to_string()))?;
            loaded.rows += receipt.rows;
            loaded.rejected += receipt.rejected;
            Ok(())
        };
        let result = cut(format, input, PIECE_BYTES, tempfile::tempfile, &mut send);
        bar.finish_and_clear();
        Ok(result?)
    }
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// The bar draws itself only on a terminal.
fn open(path: &Path) -> Result<(Box<dyn Read>, ProgressBar)> {
    let (input, bar, template): (Box<dyn Read>, _, _) = if is_stdin(path) {
        (Box::new(io::stdin()), ProgressBar::no_length(), "{spinner} {bytes} {elapsed} {msg}")
    } else {
        let file = File::open(path)?;
        let bar = ProgressBar::new(file.metadata()?.len());
        (Box::new(file), bar, "{spinner} {bar:30} {bytes}/{total_bytes} {elapsed} {msg}")
    };
    bar.set_style(ProgressStyle::with_template(template)?);
    bar.enable_steady_tick(Duration::from_millis(100));
    Ok((input, bar))
}

fn with_retries(
    in_doubt: &mut bool,
    send: impl Fn() -> Result<Receipt, Refusal>,
) -> Result<Receipt, Refusal> {
    let mut failing_since = None;
    loop {
        match send() {
            Ok(receipt) => {
                *in_doubt = false;
                return Ok(receipt);
            }
            Err(refusal) => {
                *in_doubt |= refusal.leaves_doubt();
                if !refusal.is_retryable()
                    || failing_since.get_or_insert_with(Instant::now).elapsed() > RETRY_FOR
                {
                    return Err(refusal);
                }
            }
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}
