//! Partitioned streams in memory. A folder of files is modelled as a stream too, with one partition
//! for each file.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelstore_catalog::Offsets;
use keelstore_core::{Op, Schema};
use keelstore_engine::{Fetched, PartitionBounds, TopicRecord, TopicState};
use keelstore_formats::event_as_json;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::run::reach_if;
use crate::workload::pick;
use crate::{Event, Rare, to_events};

/// The content of one offset in a partition.
#[derive(Clone, Debug)]
pub enum Slot {
    Event {
        event: Event,
        shape: Arc<Schema>,
        json: String,
    },
    /// A record that no table accepts.
    Bad,
    /// A transaction's marker, or an aborted record.
    Gap,
}

impl Slot {
    pub fn of(schema: &Arc<Schema>, event: Event) -> Self {
        let events = to_events(schema, std::slice::from_ref(&event), Default::default());
        let fields = event_as_json(schema, &events).expect("any event can be shown");
        let json = match event.op {
            Op::Upsert => fields,
            Op::Delete => fields.replacen('{', r#"{"_op":"delete","#, 1),
            op => unreachable!("plain JSON has no {op:?}"),
        };
        Self::Event { event, shape: schema.clone(), json }
    }

    pub(crate) fn record(&self) -> Option<&str> {
        match self {
            Self::Event { json, .. } => Some(json),
            Self::Bad => Some("{"),
            Self::Gap => None,
        }
    }
}

#[derive(Default)]
struct Stream {
    partitions: Vec<Vec<Slot>>,
    readers: usize,
}

struct State {
    streams: BTreeMap<String, Stream>,
    random: Rng,
    reorders: bool,
}

pub struct Topics {
    state: Mutex<State>,
    produced: Notify,
}

impl Topics {
    pub(crate) fn new(random: Rng) -> Self {
        let state = State { streams: BTreeMap::new(), random, reorders: false };
        Self { state: Mutex::new(state), produced: Notify::new() }
    }

    /// Makes each new reader get the partitions in a different order from the previous reader.
    pub fn set_reordering(&self, reorders: bool) {
        self.state.lock().reorders = reorders;
    }

    /// Appends to a partition, creating the topic and the partition if they do not exist.
    pub fn produce(&self, topic: &str, partition: usize, slot: Slot) {
        let mut state = self.state.lock();
        let partitions = &mut state.streams.entry(topic.to_owned()).or_default().partitions;
        partitions.resize_with(partitions.len().max(partition + 1), Vec::new);
        partitions[partition].push(slot);
        self.produced.notify_waiters();
    }

    pub(crate) async fn wait_for_records(&self, at_most: Duration) {
        let _ = tokio::time::timeout(at_most, self.produced.notified()).await;
    }

    pub(crate) fn slots(&self, topic: &str, partition: i32, from: i64, to: i64) -> Vec<Slot> {
        let state = self.state.lock();
        state.streams[topic].partitions[partition as usize][from as usize..to as usize].to_vec()
    }

    pub(crate) fn state(&self, topic: &str) -> TopicState {
        let mut state = self.state.lock();
        let partitions = state.streams.entry(topic.to_owned()).or_default().partitions.iter();
        let bounds = partitions.map(|slots| slots.len() as i64).map(|end| PartitionBounds {
            earliest: 0,
            end,
            high_watermark: end,
        });
        TopicState {
            id: Some(topic.to_owned()),
            partitions: (0..).zip(bounds).collect(),
            new_topics: Vec::new(),
        }
    }

    /// The order in which a new reader gets these partitions.
    pub(crate) fn order(&self, topic: &str, mut partitions: Vec<i32>) -> Vec<i32> {
        let State { streams, reorders, .. } = &mut *self.state.lock();
        let readers = &mut streams.entry(topic.to_owned()).or_default().readers;
        let turn = if *reorders { *readers % partitions.len().max(1) } else { 0 };
        reach_if(turn > 0, Rare::PartitionsReordered);
        partitions.rotate_left(turn);
        *readers += 1;
        partitions
    }

    pub(crate) fn fetch(&self, topic: &str, order: &[i32], offsets: Offsets) -> Fetched {
        let State { streams, random, .. } = &mut *self.state.lock();
        let mut fetched = Fetched { offsets, ..Fetched::default() };
        for &partition in order {
            let offset = fetched.offsets.get_mut(&partition).expect("the reader has it");
            let unread = &streams[topic].partitions[partition as usize][*offset as usize..];
            for slot in unread.iter().take(pick(random, &[4, 100, 100])) {
                if let Some(value) = slot.record() {
                    let start = fetched.bytes.len();
                    fetched.bytes.extend(value.as_bytes());
                    let value = Some(start..fetched.bytes.len());
                    fetched.records.push(TopicRecord {
                        partition,
                        offset: *offset,
                        leader_epoch: None,
                        timestamp: None,
                        key: None,
                        value,
                        headers: Vec::new(),
                    });
                }
                *offset += 1;
            }
        }
        fetched
    }
}
