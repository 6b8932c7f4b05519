//! Commits a source's events and rejects with its cursor.

use keelstore_catalog::{LogAction, RejectRecord, SourceCursor, SourceRecord, WriterCursor};
use keelstore_core::{Error, Result};
use keelstore_formats::{OnError, Report};

use super::Source;
use super::decode::Decoded;
use crate::wal::Write;

/// A cursor names at most this many ignored fields.
const UNKNOWN_FIELDS_MAX: usize = 64;

impl Source {
    /// The index of the record at which the source has to stop.
    pub(super) fn stops_at(&self, report: &Report) -> Option<u64> {
        let stops = self.record.definition.input.on_error == OnError::Stop;
        report.rejects.first().filter(|_| stops).map(|reject| reject.index)
    }

    /// Commits decoded records with the cursor `next`. If a bad record [stops](Self::stops_at) the
    /// source, `next` must end before it: the earlier events are committed, and then that record's
    /// error is returned. `place` describes where a record is, for messages.
    pub(super) async fn commit(
        &self,
        mut next: SourceCursor,
        finished: Option<String>,
        decoded: Decoded,
        place: impl Fn(u64) -> String,
    ) -> Result<SourceCursor> {
        let Decoded { mut batches, mut report, now } = decoded;
        let failure = self.stops_at(&report).map(|index| {
            let (alter, bad) = (self.alter(), report.rejects.remove(0));
            Error::invalid(format!(
                "{}: {}. To skip such records: {alter} SET (on_error = 'skip'); {alter} RESUME",
                place(index),
                bad.error
            ))
        });
        for (mut name, count) in report.unknown_fields {
            let known = &mut next.unknown_fields;
            if known.len() >= UNKNOWN_FIELDS_MAX && !known.contains_key(&name) {
                name = "…".to_owned();
            }
            *known.entry(name).or_default() += count;
        }
        let rejects = report.rejects.into_iter().map(|reject| RejectRecord {
            origin: format!("source {}, {}", self.record.name, place(reject.index)),
            at: now,
            error: reject.error,
            record: reject.record,
        });
        let rejects = rejects.collect();

        let table = &self.table;
        table.wait_for_admission().await?;
        // The write checks no table name, because a source follows its table through a rename.
        let mut write = Write::new(table.handle.wal(), table.schema.clone(), None);
        if let Some(before) = report.truncated_after {
            batches.drain(..before);
            write = write.starting_with(LogAction::Truncate);
        }
        write.push(batches).await?;
        next.sequence += 1;
        let SourceRecord { id, generation, .. } = self.record;
        write
            .commit(WriterCursor::Source { id, generation, next: next.clone(), finished }, rejects)
            .await?;
        *self.outage.lock() = None;
        failure.map_or(Ok(next), Err)
    }
}
