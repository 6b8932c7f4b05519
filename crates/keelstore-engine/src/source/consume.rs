//! Reads a topic. Fetching, decoding and committing run as a pipeline, each stage one batch ahead
//! of the next.

use std::sync::Arc;

use futures::future::{join, try_join};
use keelstore_catalog::{CatalogChange, Offsets, SourceCursor, Stop};
use keelstore_core::{Error, Micros, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::{Instant, sleep};

use super::Source;
use super::continuity::{Overlap, check_tombstones, mark_of, needs_tombstones};
use super::decode::{Decoded, Decoding};
use super::topic::{add_topics, advance, check_id, follow};
use crate::runtime::{Fetched, Topic, TopicReader, TopicState};

/// An idle source still commits its cursor this often, to record that it is not behind.
const IDLE_TICKS_MAX: u32 = 60;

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

/// How far the source has come. The stages of the pipeline share it.
struct Committed {
    cursor: SourceCursor,
    /// A later time for the cursor's `caught_up_at`, which the next commit stores.
    caught_up_at: Option<Micros>,
}

/// Reads from the catalog's offsets, and returns at the source's `stop`.
pub(super) async fn consume(source: &Source, topic: &dyn Topic) -> Result<()> {
    let Some(group) = source.address().and_then(|it| it.group.as_ref()) else {
        return read(source, topic).await;
    };
    let (tick, report) =
        (source.node().settings.tick, async || topic.report(&source.cursor().await?.offsets).await);
    let keep_reporting = async {
        let mut has_failed = false;
        loop {
            sleep(tick).await;
            let failure = report().await.err();
            if let Some(error) = failure.as_ref().filter(|_| !has_failed) {
                tracing::warn!(
                    source = source.record.name,
                    group,
                    error = error.message,
                    "offsets cannot be reported"
                );
            }
            has_failed = failure.is_some();
        }
    };
    let ended = tokio::select! {
        biased;
        ended = read(source, topic) => ended,
        never = keep_reporting => never,
    };
    let _ = tokio::time::timeout(2 * tick, report()).await;
    ended
}

async fn read(source: &Source, topic: &dyn Topic) -> Result<()> {
    let mut decoding = Decoding::new(source).await?;
    loop {
        let (stored, state) = (source.cursor().await?, topic.state().await?);
        if !state.new_topics.is_empty() {
            let mut record = source.record.clone();
            add_topics(&mut record.definition, state.new_topics)?;
            source.node().change(CatalogChange::AlterSource(record, None)).await?;
            return Err(Error::outdated());
        }
        let mut cursor = follow(source, &stored, &state)?;
        decoding.conventions = cursor.conventions.clone();
        if cursor != stored {
            let mut nothing = Decoded::default();
            nothing.report.conventions = cursor.conventions.clone();
            let (place, progress) = (Arc::new(|_| String::new()), |_| (cursor.clone(), None));
            cursor = source.commit(&stored, nothing, place, progress).await?;
        }
        let mut ends = Ends::new(source, topic, &cursor.offsets).await?;
        if ends.are_reached(&cursor.offsets) {
            return Ok(());
        }
        let ((fetches, fetched), (decodes, decoded)) = (mpsc::channel(1), mpsc::channel(1));
        let (overlap, from) = Overlap::new(&cursor, &state);
        let (reader, until) = (topic.read(&from, decoding.reads_headers()).await?, ends.time);
        let committed = Mutex::new(Committed { cursor, caught_up_at: None });
        let fetching = async {
            tokio::select! {
                biased;
                () = fetch(source, (reader, overlap), &committed, &mut ends, fetches) => Ok(()),
                changed = watch(source, topic, &committed, until) => changed,
            }
        };
        // Once fetching ends, what has been fetched is still committed.
        let decoding = decode(topic, from.len(), &mut decoding, fetched, decodes);
        let ahead = async { Ok(join(fetching, decoding).await.0) };
        try_join(commit_all(source, topic, &committed, decoded), ahead).await?.1?;
        // Records can have timestamps ahead of the clock, and then only reading finds the ends.
        if ends.are_reached(&committed.lock().cursor.offsets) {
            return Ok(());
        }
    }
}

/// Returns after `until`, or once the topic no longer seems to match the cursor. The caller then
/// checks again, because the comparison is reliable only while no commit is in progress.
async fn watch(
    source: &Source,
    topic: &dyn Topic,
    committed: &Mutex<Committed>,
    until: Option<Micros>,
) -> Result<()> {
    // An earlier state of the topic, with its time, that the source has yet to catch up with.
    let (clock, mut goal) = (&source.node().world.clock, None);
    while until.is_none_or(|until| clock.now() <= until) {
        sleep(source.node().settings.tick).await;
        let (cursor, now) = (committed.lock().cursor.clone(), clock.now());
        let state = topic.state().await?;
        if !state.new_topics.is_empty() || follow(source, &cursor, &state).as_ref() != Ok(&cursor) {
            break;
        }
        let is_reached = |(_, state): &mut (_, TopicState)| {
            state.partitions.iter().all(|(partition, it)| cursor.offsets[partition] >= it.end)
        };
        let earlier = goal.take_if(is_reached);
        goal.get_or_insert((now, state));
        if let Some((at, _)) = goal.take_if(is_reached).or(earlier) {
            committed.lock().caught_up_at = Some(at);
        }
    }
    Ok(())
}

/// Fetches batches and sends them to `next`. Here and in `decode`, an error goes through the same
/// queue, so the batches before it are still committed.
async fn fetch(
    source: &Source,
    (mut reader, mut overlap): (Box<dyn TopicReader>, Overlap),
    committed: &Mutex<Committed>,
    ends: &mut Ends,
    next: Sender<Result<Fetched>>,
) {
    let (mut at, mut sent_at) = (committed.lock().cursor.offsets.clone(), Instant::now());
    // Wait for space in the queue before fetching, so that the batch includes everything that has
    // arrived by then.
    while !ends.are_reached(&at)
        && let Ok(permit) = next.reserve().await
    {
        let fetched = reader.fetch().await;
        let mut fetched = fetched.and_then(|mut all| overlap.strip(source, &mut all).map(|()| all));
        if let Ok(fetched) = &mut fetched {
            ends.trim(fetched);
            let is_due = sent_at.elapsed() > source.node().settings.tick * IDLE_TICKS_MAX
                && needs_tombstones(source);
            if !is_due
                && fetched.offsets.iter().all(|(partition, to)| at.get(partition) >= Some(to))
            {
                // Clear the outage only if all fetched records are committed. Otherwise it may
                // belong to a later stage.
                if at == committed.lock().cursor.offsets {
                    *source.outage.lock() = None;
                }
                continue;
            }
            advance(&mut at, &fetched.offsets);
        }
        sent_at = Instant::now();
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
    partitions: usize,
    decoding: &mut Decoding<'_>,
    mut all: Receiver<Result<Fetched>>,
    next: Sender<Result<Batch>>,
) {
    while let Ok(permit) = next.reserve().await
        && let Some(fetched) = all.recv().await
    {
        let batch = async {
            let ((fetched, decoded), topic_id) =
                try_join(decoding.messages(fetched?, partitions), topic.id()).await?;
            Ok(Batch { fetched, decoded, topic_id })
        };
        permit.send(batch.await);
    }
}

async fn commit_all(
    source: &Source,
    topic: &dyn Topic,
    committed: &Mutex<Committed>,
    mut all: Receiver<Result<Batch>>,
) -> Result<()> {
    let mut retention = None;
    while let Some(Batch { fetched, decoded, topic_id }) = all.recv().await.transpose()? {
        let mut cursor = committed.lock().cursor.clone();
        check_id(source, &cursor, &topic_id)?;
        // Until the source has read a record, no delete can concern it.
        let is_fresh = cursor.last_records.is_empty() || cursor.caught_up_at.is_none();
        let caught_up_at = if is_fresh { Some(decoded.now) } else { committed.lock().caught_up_at };
        cursor.caught_up_at = cursor.caught_up_at.max(caught_up_at);
        check_tombstones(source, topic, &cursor, &fetched, &mut retention).await?;

        let fetched = Arc::new(fetched);
        let progress = |stop: Option<u64>| {
            let read = &fetched.records[..stop.map_or(fetched.records.len(), |bad| bad as usize)];
            let mut next = cursor.clone();
            for run in read.chunk_by(|a, b| a.partition == b.partition) {
                let last = &run[run.len() - 1];
                next.offsets.insert(last.partition, last.offset + 1);
                next.last_records.insert(last.partition, mark_of(last));
            }
            if stop.is_none() {
                advance(&mut next.offsets, &fetched.offsets);
            }
            (next, None)
        };
        let (records, place) = (fetched.clone(), source.place());
        let place = Arc::new(move |index: u64| place(&records.records[index as usize]));
        let next = source.commit(&cursor, decoded, place, progress).await?;
        committed.lock().cursor = next;
    }
    Ok(())
}
