//! Checks a source's log entries against its offsets: a commit must contain exactly the records
//! that it moves the offsets past.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use keelstore_catalog::{
    Catalog, CursorReset, Offsets, Origin, Payload, SourceCursor, SourceDefinition, SourceRecord,
};
use keelstore_core::{Events, Op, Position, RowId, Schema, SourceId, Value};
use keelstore_engine::{decode_shard_events, decode_shard_rows};

use super::Copy;
use crate::run::{reach, reach_if};
use crate::world::at_once;
use crate::{Event, Rare, Sim, Slot};

pub(crate) struct Feed {
    pub source: SourceId,
    pub name: String,
    pub(super) topic: String,
    pub(super) offsets: Offsets,
    /// For each sum of the offsets, the end of the log when the source first reached that sum.
    positions: BTreeMap<i64, Position>,
}

/// The records that a commit moved the offsets past, and that have not been found in its entries
/// yet.
pub(super) struct Unread {
    partitions: Vec<Vec<String>>,
    /// How many records of each partition have been found. Identical events can make that
    /// ambiguous, so every possibility is kept.
    taken: BTreeSet<Vec<usize>>,
    pub bad_records: u64,
}

/// Formats an event for comparison, as text because NaN does not equal itself. In a delete, a NULL
/// field counts as absent.
pub(super) fn as_text(mut event: Event) -> String {
    for field in event.fields.iter_mut().filter(|_| event.op == Op::Delete) {
        field.take_if(|value| *value == Value::Null);
    }
    format!("{event:?}")
}

pub(super) fn topic_of(source: &SourceDefinition) -> String {
    match &source.origin {
        Origin::Topic { address, .. } => address.topic.clone(),
        Origin::Files { url, .. } => url.clone(),
    }
}

/// Converts a source's cursor to offsets. `done` holds the files that the source has finished.
pub(super) fn offsets_of(
    sim: &Sim,
    topic: &str,
    cursor: SourceCursor,
    done: &BTreeSet<String>,
) -> Offsets {
    assert_eq!(cursor.files, done.len() as u64, "a source miscounts its files");
    reach_if(cursor.file.is_some(), Rare::FileReadInPart);
    let (files, mut offsets) = (sim.topics.state(topic).partitions, cursor.offsets);
    let number = |path: &str| path.parse::<i32>().expect("it was listed");
    offsets.extend(cursor.file.map(|file| (number(&file.path), file.records as i64)));
    offsets.extend(done.iter().map(|path| (number(path), files[&number(path)].end)));
    offsets
}

impl Feed {
    /// Starts tracking a source. One that was taken over from a replication continues from the
    /// offsets that the replica table carried.
    pub(super) fn new(sim: &Sim, source: &SourceRecord, copy: Option<&Copy>) -> Self {
        let topic = topic_of(&source.definition);
        let offsets = copy.map(|copy| copy.offsets[&topic].clone()).unwrap_or_default();
        reach_if(!offsets.is_empty(), Rare::OffsetsCarriedOver);
        let positions = BTreeMap::from([(offsets.values().sum(), Position(0))]);
        let feed = Self { source: source.id, name: source.name.clone(), topic, offsets, positions };
        assert_eq!(feed.stored_offsets(sim), feed.offsets, "a source starts in the wrong place");
        feed
    }

    fn stored_offsets(&self, sim: &Sim) -> Offsets {
        let cursor = at_once(sim.catalog.source_cursor(self.source)).expect("the source exists");
        let done = at_once(sim.catalog.source_files(self.source)).expect("memory does not fail");
        offsets_of(sim, &self.topic, cursor, &done)
    }

    /// Checks a change of the source's definition: only a reset may move the offsets, and only to
    /// the place that it names.
    pub(super) fn definition_changed(
        &mut self,
        sim: &Sim,
        reset: Option<&CursorReset>,
        head: Position,
    ) {
        if let Some(reset) = reset {
            reach(Rare::SourceReset);
            let before = self.offsets.clone();
            self.offsets.retain(|_, _| !reset.forgets_files);
            self.offsets.extend(&reset.offsets);
            let goes_back = before.iter().any(|(p, from)| self.offsets.get(p) < Some(from));
            assert!(reset.may_go_back || !goes_back, "a source goes back without FORCE");
        }
        assert_eq!(self.stored_offsets(sim), self.offsets, "a change moves a source's offsets");
        self.commit_ended(head);
    }

    pub(super) fn commit_ended(&mut self, head: Position) {
        self.positions.entry(self.offsets.values().sum()).or_insert(head);
    }

    /// Returns the first log position at which the table has all records below the offsets with
    /// this sum.
    pub fn position_of(&self, offsets_sum: i64) -> Position {
        *self.positions.get(&offsets_sum).expect("a source shows offsets that it never had")
    }

    pub fn is_caught_up(&self, sim: &Sim) -> bool {
        let partitions = sim.topics.state(&self.topic).partitions;
        partitions
            .iter()
            .all(|(partition, bounds)| self.offsets.get(partition) == Some(&bounds.end))
    }
}

impl Unread {
    /// Advances a table's feeds to their stored offsets, and collects the records in between.
    /// `schema` is the table's schema when the commit began.
    pub fn new(sim: &Sim, schema: &Schema, feeds: &mut [Feed]) -> Self {
        let (mut partitions, mut bad_records) = (Vec::new(), 0);
        for feed in feeds {
            let offsets = feed.stored_offsets(sim);
            let before = std::mem::replace(&mut feed.offsets, offsets);
            let goes_back = before.iter().any(|(p, from)| feed.offsets.get(p) < Some(from));
            assert!(!goes_back, "a source goes back from {before:?} to {:?}", feed.offsets);
            for (&partition, &to) in &feed.offsets {
                let (from, mut events) = (before.get(&partition).copied().unwrap_or(0), Vec::new());
                for slot in sim.topics.slots(&feed.topic, partition, from, to) {
                    match slot {
                        Slot::Event { event, shape, .. } => {
                            events.push(as_text(event.as_a_source_reads(&shape, schema)))
                        }
                        Slot::Bad => bad_records += 1,
                        Slot::Gap => {}
                    }
                }
                partitions.extend((!events.is_empty()).then_some(events));
            }
        }
        Self { taken: BTreeSet::from([vec![0; partitions.len()]]), partitions, bad_records }
    }

    /// Decodes a log entry to learn how it interleaves the partitions, and returns its events.
    pub fn take(
        &mut self,
        sim: &Sim,
        schema: &Schema,
        payload: &Payload,
        inline: &Bytes,
    ) -> Vec<Event> {
        let logged = decode(sim, schema, payload, inline);
        for text in logged.iter().cloned().map(as_text) {
            for taken in std::mem::take(&mut self.taken) {
                for nth in (0..taken.len())
                    .filter(|&nth| self.partitions[nth].get(taken[nth]) == Some(&text))
                {
                    let mut next = taken.clone();
                    next[nth] += 1;
                    self.taken.insert(next);
                }
            }
            assert!(
                !self.taken.is_empty(),
                "a source logs {text}, which is no partition's next record"
            );
        }
        logged
    }

    pub fn expect_all_taken(&self) {
        let taken = self.taken.first().expect("it is never empty");
        let left = self.partitions.iter().zip(taken).find_map(|(events, &taken)| events.get(taken));
        assert!(left.is_none(), "a source's offsets pass {left:?}, which is not in the log");
    }
}

/// The envelope of each shard in a payload.
fn envelopes(sim: &Sim, payload: &Payload, inline: &Bytes) -> Vec<Bytes> {
    let stored = payload.file.map(|file| {
        let stored = sim.store.lock().get(&file.to_string()).cloned();
        stored.unwrap_or_else(|| panic!("the catalog names {file}, which is missing"))
    });
    let whole = stored.as_ref().unwrap_or(inline);
    payload
        .ranges
        .iter()
        .map(|it| whole.slice(it.bytes.start as usize..it.bytes.end as usize))
        .collect()
}

pub(super) fn row_ids(sim: &Sim, schema: &Schema, payload: &Payload, inline: &Bytes) -> Vec<RowId> {
    // Every shard gets all the tombstones.
    let chunks = envelopes(sim, payload, inline)
        .into_iter()
        .take(1)
        .flat_map(|it| decode_shard_rows(schema, &it).expect("a committed payload can be read"));
    chunks.flat_map(|chunk| RowId::all_in(&chunk.row_ids())).collect()
}

pub(super) fn decode(sim: &Sim, schema: &Schema, payload: &Payload, inline: &Bytes) -> Vec<Event> {
    let mut by_ordinal = BTreeMap::new();
    for envelope in envelopes(sim, payload, inline) {
        let share = decode_shard_events(schema, &envelope, payload.write_time());
        let share = share.expect("a committed payload can be read");
        by_ordinal.extend(share.ordinals.iter().copied().zip(one_by_one(schema, &share.events)));
    }
    by_ordinal.into_values().collect()
}

pub(super) fn one_by_one(schema: &Schema, events: &Events) -> Vec<Event> {
    let event = |(index, &op)| {
        let field = |column| {
            let given = events.column(column).filter(|given| given.is_present(index))?;
            Some(Value::at(&given.values, index).into_owned())
        };
        Event { op, fields: (0..schema.columns.len()).map(field).collect() }
    };
    events.ops().iter().enumerate().map(event).collect()
}
