//! The witness: a file beside the catalog that records how many transactions the catalog has had.
//!
//! SQLite treats a truncated, garbled or missing write-ahead log as one that a crash interrupted,
//! and silently goes back to an earlier state. The witness detects that.
//!
//! It is written after each transaction's sync, and never synced itself. So it can fall behind, or
//! be lost, but it is never ahead of a sound catalog.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use keelstore_core::{Error, Result};

use super::transaction::Root;
use crate::records::{decode_record, encode_record};
use crate::version::FormatVersion;

pub struct Witness {
    file: File,
    catalog: PathBuf,
    transactions: u64,
}

fn path_of(catalog: &Path) -> PathBuf {
    catalog.with_extension("witness")
}

impl Witness {
    /// Opens the witness. This must happen before SQLite opens the catalog, because SQLite would
    /// replace a missing catalog with a new one, and delete its write-ahead log.
    pub fn open(catalog: &Path) -> Result<Self> {
        let (path, mut envelope) = (path_of(catalog), Vec::new());
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file =
            file.and_then(|mut file| file.read_to_end(&mut envelope).map(|_| file)).map_err(
                |error| Error::unavailable(format!("cannot use {}: {error}", path.display())),
            )?;
        let transactions = decode_record(&envelope).unwrap_or(0);
        let is_gone = match catalog.metadata() {
            Ok(file) => file.len() == 0,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        };
        if transactions > 0 && is_gone {
            return Err(Error::corrupt("it is missing or empty; put it back"));
        }
        Ok(Self { file, catalog: catalog.to_owned(), transactions })
    }

    pub fn confirm(&self, root: Option<&Root>) -> Result<()> {
        let lost = self.transactions.saturating_sub(root.map_or(0, |root| root.transactions));
        if lost > 0 {
            return Err(Error::corrupt(format!(
                "it lacks its last {lost} transactions, so it or {}-wal is damaged, missing or an \
                 old copy; restore the data folder, or delete {} to go on without them",
                self.catalog.display(),
                path_of(&self.catalog).display()
            )));
        }
        Ok(())
    }

    /// Rewrites the witness at start. An unreadable witness may have any length, so it is truncated
    /// first.
    pub fn reset(&self, transactions: u64, version: FormatVersion) {
        if self.transactions == 0 {
            let _ = self.file.set_len(0);
        }
        self.record(transactions, version);
    }

    /// Records the number of transactions. Errors are ignored, because the transaction is already
    /// durable. The record never gets shorter, so it can be overwritten in place.
    pub fn record(&self, transactions: u64, version: FormatVersion) {
        if let Ok(envelope) = encode_record(&transactions, version) {
            let _ = self.file.write_all_at(&envelope, 0);
        }
    }
}
