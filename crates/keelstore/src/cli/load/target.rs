//! Writes files to a table, so that no record is counted twice.
//!
//! A file that fits in one request is loaded atomically. A larger file is cut into pieces, each
//! with an idempotency key. If a repeated write would change the table, the key is a hash of the
//! file's path and its earlier pieces. The server then recognises the
//! pieces of an earlier run, and the client keeps no state that an interruption could lose. Any
//! other table can simply be written again.
//!
//! If a file has grown, its last piece has the old key and more records. The server tells how many
//! it had, and the piece is split there.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use indicatif::HumanCount;
use keelstore_core::limits::{REQUEST_BYTES_MAX, ROW_BYTES_MAX};
use keelstore_core::{Error, MergeRule};
use keelstore_formats::{Conventions, Cutting, Piece, loose_name};
use serde::Deserialize;
use xxhash_rust::xxh3::Xxh3;

use super::input::Input;
use crate::cli::client::{Client, Refusal, Written};
use crate::http::WriteResponse;
use crate::serving::ingest::OfALoad;

/// The target size of a piece. It is below the request limit, because a piece can exceed it by an
/// eighth, or by one record.
const PIECE_BYTES: usize = REQUEST_BYTES_MAX - 3 * ROW_BYTES_MAX;
const RETRY_FOR: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Column {
    name: String,
    is_key: bool,
    merge: Option<String>,
}

pub struct Target<'a> {
    client: &'a Client,
    table: &'a str,
    columns: Vec<Column>,
    /// A part of each idempotency key, which distinguishes this load from others of the same files.
    run: String,
    has_label: bool,
}

/// What has been committed of one file.
#[derive(Default)]
pub struct Loaded {
    pub rows: u64,
    pub rejected: u64,
    /// The number of records that an earlier run wrote or rejected.
    pub earlier: u64,
    /// Whether a request went unanswered, in which case more may have been committed.
    pub in_doubt: bool,
}

impl Loaded {
    pub fn records(&self) -> u64 {
        self.rows + self.rejected + self.earlier
    }
}

impl<'a> Target<'a> {
    pub fn find(client: &'a Client, table: &'a str, label: Option<&str>) -> Result<Option<Self>> {
        let columns = "SELECT name, is_key, merge FROM system.columns WHERE table_name = $1";
        let columns: Vec<Column> = client.rows(columns, &[table])?;
        let state = "SELECT truncated_at, error FROM system.tables WHERE name = $1";
        let state: Vec<(Option<u64>, Option<String>)> = client.rows(state, &[table])?;
        let truncated_at = match state.into_iter().next() {
            None => return Ok(None),
            Some((Some(truncated_at), _)) => truncated_at,
            Some((.., error)) => bail!("{}", error.unwrap_or_default()),
        };
        let adds = |column: &Column| {
            let mut adding = MergeRule::ALL.into_iter().filter(|rule| rule.counts_repeats());
            adding.any(|rule| column.merge == Some(rule.to_string()))
        };
        let run = match columns.iter().any(adds) || columns.iter().all(|column| !column.is_key) {
            true => format!("{truncated_at} {label:?}"),
            false => fastrand::u128(..).to_string(),
        };
        Ok(Some(Self { client, table, columns, run, has_label: label.is_some() }))
    }

    pub fn column_names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    pub fn check_key(&self, key: &[String]) -> Result<()> {
        let own = self.columns.iter().filter(|column| column.is_key);
        let own: BTreeSet<_> = own.map(|column| loose_name(&column.name)).collect();
        let is_alike = key.is_empty() || own == key.iter().map(|name| loose_name(name)).collect();
        ensure!(is_alike, "table {:?} exists, and its key is not that of --key", self.table);
        Ok(())
    }

    pub fn load(
        &self,
        input: &Input,
        cutting: &Cutting,
        options: &[(&str, String)],
        loaded: &mut Loaded,
    ) -> Result<()> {
        let (mut hash, mut of_a_load) = (
            Xxh3::new(),
            OfALoad {
                path: input.path.to_string_lossy().into_owned(),
                conventions: Conventions::default(),
            },
        );
        let path = input.full_path.as_ref().unwrap_or(&input.path);
        hash.update(format!("{} {path:?}", self.run).as_bytes());
        input.cut(cutting, PIECE_BYTES, |piece, bar| {
            let mut waiting = vec![piece];
            while let Some(mut piece) = waiting.pop() {
                let first_record = loaded.records() + 1;
                let options = [options, &[("first_record", first_record.to_string())]].concat();
                bar.set_message(format!("writing from record {}", HumanCount(first_record)));
                piece.trim_end();
                let mut key = hash.clone();
                // Nothing but their bytes says that two pipes without a label are the same input.
if input.full_path.is_none() && !self.has_label { key.update(&piece.bytes); }
                let key = format!("load-{:032x}", key.digest128());
                let (format, body) = (piece.format, Bytes::from(piece.bytes));
                let (mut was_in_doubt, send) = (false, || self.client.write(self.table, (format, body.clone()), &options, &key, &of_a_load));
                let written = with_retries(&mut was_in_doubt, send);
                loaded.in_doubt = was_in_doubt && written.is_err();
                match written {
                    Ok(Written { receipt: WriteResponse { rows, rejected, .. }, is_repeat, conventions: found }) => {
                        if is_repeat && !was_in_doubt {
                            loaded.earlier += rows + rejected;
                        } else {
                            (loaded.rows, loaded.rejected) = (loaded.rows + rows, loaded.rejected + rejected);
                        }
                        hash.update(&body);
                        of_a_load.conventions = found;
                    }
                    Err(Refusal { first_records: Some(records), .. }) => {
                        let piece = Piece { format, bytes: body.into() };
                        match piece.split(cutting, records).filter(|[old, _]| old.bytes.len() < piece.bytes.len()) {
                            Some([old, new]) => waiting.extend([new, old]),
                            None => return Err(Error::invalid(format!(
                                "an earlier load had {records} records from record {first_record} on, and they have \
                                 changed since. To load the whole file as a new one, give a new --label"
                            ))),
                        }
                    }
                    Err(refusal) => return Err(Error::invalid(refusal.to_string())),
                }
            }
            Ok(())
        })
    }
}

/// Sets `in_doubt` if an attempt went unanswered.
fn with_retries(
    in_doubt: &mut bool,
    send: impl Fn() -> Result<Written, Refusal>,
) -> Result<Written, Refusal> {
    let mut failing_since = None;
    loop {
        match send() {
            Ok(written) => return Ok(written),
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
