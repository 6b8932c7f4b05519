//! Commits a source's events and rejects with its cursor.

use std::sync::Arc;

use keelstore_catalog::{LogAction, RejectRecord, SourceCursor, SourceRecord, WriterCursor};
use keelstore_core::{Error, ErrorKind, Result, TableDefinition};
use keelstore_formats::OnError;

use super::Source;
use super::decode::Decoded;
use crate::wal::{FailedEvent, Write};

/// A cursor names at most this many ignored fields.
const UNKNOWN_FIELDS_MAX: usize = 64;

/// Describes where the record with an index is, for messages.
pub(super) type Place = Arc<dyn Fn(u64) -> String + Send + Sync>;

/// A cursor, and the path of the file that it has just finished.
pub(super) type Progress = (SourceCursor, Option<String>);

impl Source {
    /// The write checks no table name, because a source follows its table through a rename.
    fn write(&self) -> Write {
        Write::new(self.table.handle.wal(), self.table.schema.clone(), None)
    }

    fn writer_cursor(&self, next: SourceCursor, finished: Option<String>) -> WriterCursor {
        let SourceRecord { id, generation, .. } = self.record;
        WriterCursor::Source { id, generation, next: Box::new(next), finished }
    }

    /// Alters the table for records that need it. The source then starts again, and reads them
    /// under the new schema.
    async fn alter_table(&self, cursor: &SourceCursor, definition: TableDefinition) -> Result<()> {
        let write = self.write().starting_with(LogAction::Alter(self.table.altered(definition)?));
        let next = SourceCursor { sequence: cursor.sequence + 1, ..cursor.clone() };
        write.commit(self.writer_cursor(next, None), Vec::new()).await?;
        tracing::info!(source = self.record.name, "a source has added or widened columns");
        self.node().definitions_changed.notify_one();
        Ok(())
    }

    /// Commits decoded records. `progress` gives the cursor after all of them, or before the one
    /// with a given index. If a record stops the source, those before it are committed, and then
    /// its error is returned. If memory is too short to check them all, only the first ones are
    /// committed, and the source starts again.
    pub(super) async fn commit(
        &self,
        cursor: &SourceCursor,
        Decoded { mut batches, mut report, now }: Decoded,
        place: Place,
        progress: impl Fn(Option<u64>) -> Progress,
    ) -> Result<SourceCursor> {
        if let Some(definition) = report.changes.apply_to(&self.table.schema)? {
            self.alter_table(cursor, definition).await?;
            return Err(Error::outdated());
        }
        let (skips, alter) = (self.record.definition.input.on_error == OnError::Skip, self.alter());
        let stop_at = |index: u64, cause: &str, can_skip: bool| {
            let skip =
                format!(". To skip such records: {alter} SET (on_error = 'skip'); {alter} RESUME");
            let advice = if can_skip { &*skip } else { "" };
            (index, Error::invalid(format!("{}: {cause}{advice}", place(index))))
        };
        let bad = report.rejects.iter().position(|reject| !skips || reject.is_fatal);
        let bad = bad.and_then(|first| report.rejects.drain(first..).next());
        let is_fatal = bad.as_ref().is_some_and(|bad| bad.is_fatal);
        let mut stop = bad.map(|bad| stop_at(bad.index, &bad.error, !bad.is_fatal));
        // The decoder has read past any other stop, and those records will be read again.
        let mut conventions =
            Some(report.conventions.clone()).filter(|_| is_fatal || stop.is_none());
        let truncated = batches.drain(..report.truncated_after.unwrap_or(0));
        let origins: Arc<[u64]> = report.origins[truncated.map(|it| it.len()).sum()..].into();
        loop {
            let end = stop.as_ref().map(|(index, _)| *index);
            let (mut next, finished) = progress(end);
            next.sequence += 1;
            next.written =
                batches.iter().all(|it| it.is_empty()).then(|| Box::new(cursor.last_written()));
            if let Some(conventions) = conventions.take().filter(|_| self.topic.is_some()) {
                next.conventions = conventions;
            }
            for (mut name, count) in report.unknown_fields.before(end.unwrap_or(u64::MAX)) {
                let known = &mut next.unknown_fields;
                if known.len() >= UNKNOWN_FIELDS_MAX && !known.contains_key(name) {
                    name = "…";
                }
                *known.entry(name.to_owned()).or_default() += count;
            }
            let (name, place) = (self.record.name.clone(), place.clone());
            let origin = move |index| format!("source {name}, {}", place(index));
            let rejects = report.rejects.iter().filter(|it| end.is_none_or(|end| it.index < end));
            let rejects = rejects.map(|reject| RejectRecord {
                origin: origin(reject.index),
                at: now,
                error: reject.error.clone(),
                record: reject.record.clone(),
            });
            let rejects = rejects.collect();

            self.table.wait_for_admission().await?;
            let mut write = self.write();
            write.note_source(self.record.id, cursor.last_written());
            if report.truncated_after.is_some() {
                write = write.starting_with(LogAction::Truncate);
            }
            if skips {
                let origins = origins.clone();
                write.skip_failed_events(move |event| origin(origins[event as usize]));
            }
            write.push(batches.clone()).await?;
            let after = self.writer_cursor(next.clone(), finished);
            let mut kept = match write.try_commit(after, rejects).await {
                Ok(Ok(_)) => {
                    *self.outage.lock() = None;
                    return stop.map_or(Ok(next), |(_, error)| Err(error));
                }
                Ok(Err(FailedEvent { event, error })) => {
                    stop = Some(stop_at(origins[event as usize], &error.message, true));
                    event as usize
                }
                Err(error) => {
                    let sent = &origins[..batches.iter().map(|it| it.len()).sum()];
                    let half = sent.partition_point(|index| *index < sent[sent.len() / 2]);
                    if error.kind != ErrorKind::Exhausted || half == 0 {
                        return Err(error);
                    }
                    stop = Some((sent[half], Error::outdated()));
                    half
                }
            };
            for events in &mut batches {
                *events = events.slice(0..kept.min(events.len()));
                kept -= events.len();
            }
        }
    }
}
