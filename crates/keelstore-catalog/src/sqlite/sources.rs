//! Reads a source's cursor, and the list of the files that it has read.

use std::collections::BTreeSet;

use keelstore_core::{Result, SourceId};

use super::transaction::{Tx, column};
use crate::model::SourceCursor;

pub fn source_cursor(tx: &Tx, source: SourceId) -> Result<Option<SourceCursor>> {
    tx.record("SELECT cursor FROM sources WHERE id = ?", [source.0 as i64])
}

pub fn source_files(tx: &Tx, source: SourceId) -> Result<BTreeSet<String>> {
    let sql = "SELECT path FROM source_files WHERE source_id = ?";
    Ok(tx.rows(sql, [source.0 as i64], |row| column(row, 0))?.into_iter().collect())
}
