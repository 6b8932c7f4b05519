//! One write, from its first events to its acknowledgement. It may be larger than memory: its
//! payloads go to the store as they come, and one commit then makes them all visible.

use std::ops::Range;
use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Events, Op, Result};
use tokio::sync::oneshot;

use super::{Action, Entry, Payload, Pending, Shares, payload};
use crate::catalog::{Append, Cursor, Receipt, RejectRecord};
use crate::files::{FileKind, NewFiles};
use crate::table::Extent;
use crate::{Reservation, Table, Use};

/// Fewer bytes than this are encoded where they are: handing them to the pool would take longer.
const SMALL_BYTES: u64 = 16 << 10;

/// Nothing of it is visible until `commit`. Dropping it discards it.
pub struct Write {
    table: Arc<Table>,
    entries: Vec<Entry>,
    /// The first entries' events, which spare the fold reading them back.
    shares: Vec<Shares>,
    memory: Reservation,
    files: NewFiles,
    events: u64,
    upserts: u64,
    /// Of its events, as rows.
    row_bytes: u64,
}

impl Write {
    pub(crate) fn new(table: Arc<Table>) -> Self {
        let memory = table.node.memory.reservation(Use::Writes);
        Self {
            entries: Vec::new(),
            shares: Vec::new(),
            memory,
            files: table.new_files(),
            table,
            events: 0,
            upserts: 0,
            row_bytes: 0,
        }
    }

    /// Adds events, after those already added. They must have been checked against this table.
    pub async fn push(&mut self, events: Events) -> Result<()> {
        let extent = *self.table.extent.lock();
        for (range, bytes) in self.entry_ranges(&events, extent) {
            let ops = &events.ops()[range.clone()];
            self.upserts += ops.iter().filter(|&&op| op == Op::Upsert).count() as u64;
            self.events += ops.len() as u64;
            self.row_bytes += bytes;
            if ops.iter().any(|&op| op != Op::Delete) {
                self.table
                    .check_room(self.upserts, self.row_bytes.max(extent.copied_by(self.events)))?;
            }
            self.push_entry(events.slice(range), bytes).await?;
        }
        Ok(())
    }

    /// Cuts events into entries of bounded size, and gives each with the bytes of its events as rows.
    fn entry_ranges(&self, events: &Events, extent: Extent) -> Vec<(Range<usize>, u64)> {
        let (settings, fixed) = (&self.table.node.settings, self.table.schema().fixed_row_bytes());
        let bytes_max = settings.entry_bytes_max();
        let mut events_max = settings.entry_events_max;
        if extent.copied_by(events_max as u64) > bytes_max {
            events_max = (bytes_max / extent.copied_by(1)) as usize;
        }
        let (mut ranges, mut start, mut bytes) = (Vec::new(), 0, 0);
        for (event, size) in events.sizes().into_iter().enumerate() {
            bytes += fixed + size as u64;
            let end = event + 1;
            if end - start >= events_max || bytes >= bytes_max || end == events.len() {
                ranges.push((start..end, bytes));
                (start, bytes) = (end, 0);
            }
        }
        ranges
    }

    async fn push_entry(&mut self, events: Events, bytes: u64) -> Result<()> {
        let node = self.table.node.clone();
        let (world, settings) = (&node.world, &node.settings);
        let (schema, id) = (self.table.schema().clone(), world.random.next());
        let (count, now) = (events.len() as u64, events.now());
        let encode = move || {
            let shares = events.split(&schema, id)?;
            Ok((payload::encode(&schema, &shares)?, shares))
        };
        let ((pieces, ranges), shares) =
            if bytes < SMALL_BYTES { encode()? } else { world.pool.run(encode).await? };

        let payload_bytes: usize = pieces.iter().map(|piece| piece.len()).sum();
        let resident = self.memory.bytes() + payload_bytes as u64;
        let fits = resident <= settings.backlog_bytes_max.min(node.memory.limit() / 8);
        let is_kept = self.shares.len() == self.entries.len() && (fits || self.entries.is_empty());
        if is_kept {
            self.memory.resize(resident);
            self.shares.push(shares);
        }
        let (mut file, mut inline) = (None, Vec::new());
        if is_kept && payload_bytes <= settings.inline_bytes_max {
            inline = pieces.concat();
        } else {
            // Store first: the catalog must never name a missing file.
            let name = *file.insert(self.files.name(FileKind::Payload));
            world.store.put(&name.to_string(), pieces).await?;
        }
        let action = Action::Events(Payload { events: count, now, file, ranges });
        self.entries.push(Entry { id, action, inline: inline.into() });
        Ok(())
    }

    pub(crate) fn push_action(&mut self, action: Action) {
        let id = self.table.node.world.random.next();
        self.entries.push(Entry { id, action, inline: Default::default() });
    }

    /// Hands the write to the table's `append` task, which commits it even if nobody waits.
    pub(crate) fn submit(
        self,
        cursor: Cursor,
        rejects: Vec<RejectRecord>,
    ) -> Result<oneshot::Receiver<Result<Receipt>>> {
        let Self { table, entries, shares, memory, files, .. } = self;
        let append = Append { schema_version: table.schema_version, entries, cursor, rejects };
        let (reply, answer) = oneshot::channel();
        let pending = Pending { append, shares, memory, files, reply };
        table.appends.send(pending).map_err(|_| table.closed())?;
        Ok(answer)
    }

    /// Commits the events with the writer's cursor and its rejects. Once this returns they are
    /// durable, and every later read sees them.
    pub async fn commit(self, cursor: Cursor, rejects: Vec<RejectRecord>) -> Result<Receipt> {
        let wait_max = self.table.node.settings.write_wait_max;
        match tokio::time::timeout(wait_max, self.submit(cursor, rejects)?).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(_)) | Err(_) => Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "the write may or may not have been applied; \
                 one with an Idempotency-Key can safely be sent again",
            )),
        }
    }
}
