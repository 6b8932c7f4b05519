//! Reads a topic. Fetching, decoding and committing run as a pipeline, each stage one batch ahead
//! of the next.

use futures::future::{join, try_join};
use keelstore_catalog::{Offsets, SourceCursor, Stop};
use keelstore_core::{Micros, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::sleep;

use super::Source;
use super::decode::{Decoded, Decoding};
use super::topic::{advance, check_id, follow};
use crate::runtime::{Fetched, Topic, TopicReader, TopicRecord};

/// Where the source stops in each partition, as far as that is known.
pub(super) struct Ends {
    offsets: Offsets,
    /// A partition ends at its first record with this timestamp or a later one.
    time: Option<Micros>,
}

impl Ends {
    pub async fn new(source: &Source, topic: &dyn Topic, at: &Offsets) -> Result<Self> {
        Ok(match source.record.definition.stop {
            Stop::Never | Stop::Latest => Self { offsets: Offsets::new(), time: None },
            Stop::Offsets(ref ends) => {
                // A partition that was added after the ends were chosen has nothing to read.
                Self {
                    offsets: at.iter().chain(ends).map(|(&p, &end)| (p, end)).collect(),
                    time: None,
                }
            }
            Stop::At(time) if time < source.node().world.clock.now() => {
                Self { offsets: topic.offsets_at(time).await?, time: None }
            }
            Stop::At(time) => Self { offsets: Offsets::new(), time: Some(time) },
        })
    }

    pub fn are_reached(&self, at: &Offsets) -> bool {
        let is_reached = |(partition, at)| self.offsets.get(partition).is_some_and(|end| at >= end);
        !at.is_empty() && at.iter().all(is_reached)
    }

    pub fn trim(&mut self, fetched: &mut Fetched) {
        if self.offsets.is_empty() && self.time.is_none() {
            return;
        }
        fetched.records.retain(|record| {
            if self.time.is_some() && record.timestamp >= self.time {
                self.offsets.entry(record.partition).or_insert(record.offset);
            }
            self.offsets.get(&record.partition).is_none_or(|&end| record.offset < end)
        });
        for (&partition, &end) in &self.offsets {
            fetched.offsets.entry(partition).and_modify(|next| *next = end.min(*next));
        }
    }
}

/// Reads from the catalog's offsets, and returns at the source's `stop`.
pub(super) async fn consume(source: &Source, topic: &dyn Topic) -> Result<()> {
    let mut decoding = Decoding::new(source).await?;
    loop {
        let stored = source.cursor().await?;
        let mut cursor = follow(source, &stored, &topic.state().await?)?;
        if cursor != stored {
            cursor = source.commit(cursor, None, Decoded::default(), |_| String::new()).await?;
        }
        let mut ends = Ends::new(source, topic, &cursor.offsets).await?;
        if ends.are_reached(&cursor.offsets) {
            return Ok(());
        }
        let ((fetches, fetched), (decodes, decoded)) = (mpsc::channel(1), mpsc::channel(1));
        let (reader, until) = (topic.read(&cursor.offsets).await?, ends.time);
        let committed = Mutex::new(cursor);
        let fetching = async {
            tokio::select! {
                biased;
                () = fetch(source, reader, &committed, &mut ends, fetches) => Ok(()),
                changed = watch(source, topic, &committed, until) => changed,
            }
        };
        // Once fetching ends, what has been fetched is still committed.
        let decoding = decode(topic, &mut decoding, fetched, decodes);
        let ahead = async { Ok(join(fetching, decoding).await.0) };
        try_join(commit_all(source, &committed, decoded), ahead).await?.1?;
        // Records can have timestamps ahead of the clock, and then only reading finds the ends.
        if ends.are_reached(&committed.lock().offsets) {
            return Ok(());
        }
    }
}

/// Returns after `until`, or once the topic no longer seems to match the cursor. The caller then
/// checks again, because the comparison is reliable only while no commit is in progress.
async fn watch(
    source: &Source,
    topic: &dyn Topic,
    committed: &Mutex<SourceCursor>,
    until: Option<Micros>,
) -> Result<()> {
    while until.is_none_or(|until| source.node().world.clock.now() <= until) {
        sleep(source.node().settings.tick).await;
        let cursor = committed.lock().clone();
        if follow(source, &cursor, &topic.state().await?).as_ref() != Ok(&cursor) {
            break;
        }
    }
    Ok(())
}

/// Fetches batches and sends them to `next`. Here and in `decode`, an error goes through the same
/// queue, so the batches before it are still committed.
async fn fetch(
    source: &Source,
    mut reader: Box<dyn TopicReader>,
    committed: &Mutex<SourceCursor>,
    ends: &mut Ends,
    next: Sender<Result<Fetched>>,
) {
    let mut at = committed.lock().offsets.clone();
    // Wait for space in the queue before fetching, so that the batch includes everything that has
    // arrived by then.
    while !ends.are_reached(&at)
        && let Ok(permit) = next.reserve().await
    {
        let mut fetched = reader.fetch().await;
        if let Ok(fetched) = &mut fetched {
            ends.trim(fetched);
            if fetched.offsets.iter().all(|(partition, to)| at.get(partition) >= Some(to)) {
                // Clear the outage only if all fetched records are committed. Otherwise it may
                // belong to a later stage.
                if at == committed.lock().offsets {
                    *source.outage.lock() = None;
                }
                continue;
            }
            advance(&mut at, &fetched.offsets);
        }
        permit.send(fetched);
    }
}

struct Batch {
    fetched: Fetched,
    decoded: Decoded,
    /// The topic's id, read after the fetch: a recreated topic can return other records at the same
    /// offsets.
    topic_id: Option<String>,
}

async fn decode(
    topic: &dyn Topic,
    decoding: &mut Decoding<'_>,
    mut all: Receiver<Result<Fetched>>,
    next: Sender<Result<Batch>>,
) {
    while let Ok(permit) = next.reserve().await
        && let Some(fetched) = all.recv().await
    {
        let batch = async {
            let ((fetched, decoded), topic_id) =
                try_join(decoding.messages(fetched?), topic.id()).await?;
            Ok(Batch { fetched, decoded, topic_id })
        };
        permit.send(batch.await);
    }
}

pub(super) fn place(record: &TopicRecord) -> String {
    format!("partition {}, offset {}", record.partition, record.offset)
}

async fn commit_all(
    source: &Source,
    committed: &Mutex<SourceCursor>,
    mut all: Receiver<Result<Batch>>,
) -> Result<()> {
    while let Some(Batch { fetched, decoded, topic_id }) = all.recv().await.transpose()? {
        let mut cursor = committed.lock().clone();
        check_id(source, &cursor, &topic_id)?;
        match source.stops_at(&decoded.report) {
            None => advance(&mut cursor.offsets, &fetched.offsets),
            Some(bad) => {
                let before = &fetched.records[..bad as usize];
                cursor
                    .offsets
                    .extend(before.iter().map(|record| (record.partition, record.offset + 1)));
            }
        }
        let place = |index: u64| place(&fetched.records[index as usize]);
        let cursor = source.commit(cursor, None, decoded, place).await?;
        *committed.lock() = cursor;
    }
    Ok(())
}
