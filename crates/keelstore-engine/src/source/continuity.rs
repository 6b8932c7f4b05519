//! Notices that a topic no longer continues what the source has read, although its offsets do.

use std::collections::BTreeMap;
use std::time::Duration;

use keelstore_catalog::{Offsets, Origin, RecordMark, SourceCursor};
use keelstore_core::{Error, Micros, Result};

use super::Source;
use crate::runtime::{Fetched, Topic, TopicRecord, TopicState};

/// A source that is less than this many ticks behind is taken to have missed no tombstone.
const LAG_TICKS_MIN: u32 = 5;

pub(super) fn mark_of(record: &TopicRecord) -> RecordMark {
    let TopicRecord { offset, leader_epoch, timestamp, .. } = *record;
    RecordMark { offset, leader_epoch, timestamp }
}

/// Reads each partition's last record again, and compares it with what was read then. A log that was
/// truncated and refilled has another record there.
pub(super) struct Overlap {
    /// The partitions that have not returned a new record yet, with their marks and next offsets.
    pending: BTreeMap<i32, (RecordMark, i64)>,
}

impl Overlap {
    /// Also returns the offsets to read from.
    pub fn new(cursor: &SourceCursor, topic: &TopicState) -> (Self, Offsets) {
        let (mut from, mut pending) = (cursor.offsets.clone(), BTreeMap::new());
        for (partition, mark) in &cursor.last_records {
            if topic.partitions.get(partition).is_some_and(|it| it.earliest <= mark.offset) {
                pending.extend(
                    from.insert(*partition, mark.offset).map(|next| (*partition, (*mark, next))),
                );
            }
        }
        (Self { pending }, from)
    }

    /// Checks and removes the records that were read before.
    pub fn strip(&mut self, source: &Source, fetched: &mut Fetched) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut differing = None;
        fetched.records.retain(|record| {
            let Some(&(mark, next)) = self.pending.get(&record.partition) else { return true };
            let is_new = record.offset >= next;
            let epochs = record.leader_epoch.zip(mark.leader_epoch);
            let differs = match is_new {
                true => epochs.is_some_and(|(now, then)| now < then),
                false => record.offset >= mark.offset && mark_of(record) != mark,
            };
            differing = differing.or(differs.then_some((record.partition, next)));
            if is_new {
                self.pending.remove(&record.partition);
            }
            is_new
        });
        let Some((partition, next)) = differing else { return Ok(()) };
        let alter = source.alter();
        Err(Error::invalid(format!(
            "the broker's log of partition {partition} was truncated and refilled, so the records \
             before offset {next} are not the ones that were read. To read again from before the \
             loss: {alter} RESET TO TIMESTAMP '…' FORCE. To go on from here: \
             {alter} RESET TO OFFSETS '{{\"{partition}\": {next}}}'"
        )))
    }
}

/// Whether the source applies tombstones, so that missing one would leave a deleted row behind.
pub(super) fn needs_tombstones(source: &Source) -> bool {
    source.table.schema.is_keyed()
        && matches!(&source.record.definition.origin, Origin::Topic { messages, .. } if !messages.ignores_deletes)
}

/// Returns a partition in which `fetched` leaves out an offset, and from which rows were read before.
fn partition_with_a_gap(cursor: &SourceCursor, fetched: &Fetched) -> Option<i32> {
    let mut counts = BTreeMap::<i32, i64>::new();
    for records in fetched.records.chunk_by(|a, b| a.partition == b.partition) {
        *counts.entry(records[0].partition).or_default() += records.len() as i64;
    }
    cursor.last_records.keys().copied().find(|partition| {
        let (from, to) = (cursor.offsets.get(partition), fetched.offsets.get(partition));
        from.zip(to)
            .is_some_and(|(from, to)| to - from > counts.get(partition).copied().unwrap_or(0))
    })
}

/// Fails if compaction may have removed a tombstone that the source had not read. `retention`
/// caches the broker's answer.
pub(super) async fn check_tombstones(
    source: &Source,
    topic: &dyn Topic,
    cursor: &SourceCursor,
    fetched: &Fetched,
    retention: &mut Option<Option<Duration>>,
) -> Result<()> {
    let (node, now) = (source.node(), source.node().world.clock.now());
    let is_behind_by = |span| cursor.caught_up_at.is_some_and(|at: Micros| at < now.before(span));
    if !needs_tombstones(source) || !is_behind_by(node.settings.tick * LAG_TICKS_MIN) {
        return Ok(());
    }
    let Some(partition) = partition_with_a_gap(cursor, fetched) else { return Ok(()) };
    if retention.is_none() {
        *retention = Some(topic.tombstone_retention().await?);
    }
    let Some(kept) = retention.flatten().filter(|kept| is_behind_by(*kept)) else { return Ok(()) };
    let (alter, next) = (source.alter(), cursor.offsets[&partition]);
    Err(Error::invalid(format!(
        "the source is further behind than the {} ms for which the topic keeps tombstones, and \
         partition {partition} has lost records after offset {next}, so deletes may be missing. \
         To start again: TRUNCATE the table, and {alter} RESET TO EARLIEST FORCE. To go on \
         without those deletes: {alter} RESET TO OFFSETS '{{\"{partition}\": {next}}}'",
        kept.as_millis()
    )))
}
