//! What a commit checks and records about each of its writes.

use std::slice;
use std::sync::Arc;

use keelstore_core::Schema;

use crate::model::{Append, Entry, FileName, LogAction, Staging, WriterCursor};

/// The facts about one write that its table's row is compared with, or updated from.
pub(crate) struct AppendSummary<'a> {
    /// The oldest epoch among the files that the write adds to the catalog.
    pub oldest_epoch: Option<u64>,
    pub rows: u64,
    /// The table's schema after the write, if the write alters it.
    pub new_schema: Option<&'a Arc<Schema>>,
    /// Whether the write changes rows by an unknown amount, so that no headroom is left proved.
    pub voids_headroom: bool,
}

impl<'a> AppendSummary<'a> {
    pub fn of(append: &'a Append) -> Self {
        let with_new_files = match &append.cursor {
            WriterCursor::Replication { staging: Staging::Add { entry, .. }, .. } => {
                slice::from_ref(entry)
            }
            // The catalog has referred to these entries' files since they were staged.
            WriterCursor::Replication {
                staging: Staging::Clear { appends_them: true, .. },
                ..
            } => &[],
            _ => &append.entries,
        };
        let new_schema = append.entries.iter().rev().find_map(|entry| match &entry.action {
            LogAction::Alter(schema) => Some(schema),
            _ => None,
        });
        let payloads = append.entries.iter().filter_map(Entry::payload);
        let is_put = |entry: &Entry| matches!(entry.action, LogAction::Put(_));
        Self {
            oldest_epoch: oldest_epoch(with_new_files.iter().filter_map(Entry::file)),
            rows: payloads.map(|payload| payload.events - payload.rejected).sum(),
            voids_headroom: new_schema.is_some() || append.entries.iter().any(is_put),
            new_schema,
        }
    }
}

pub(crate) fn oldest_epoch(files: impl IntoIterator<Item = FileName>) -> Option<u64> {
    files.into_iter().map(|file| file.epoch).min()
}
