//! Compares a source's cursor with the current state of its topic.

use std::sync::Arc;

use keelstore_catalog::{Offsets, Origin, SourceCursor, SourceDefinition, Stop, TopicAddress};
use keelstore_core::{Error, Result};

use super::{PartitionStatus, Source};
use crate::runtime::{PartitionBounds, Topic, TopicState, World};

const TOPICS_MAX: usize = 10_000;

pub(super) fn check_id(source: &Source, cursor: &SourceCursor, id: &Option<String>) -> Result<()> {
    let Some(&place) = cursor.replaced_topics(id).first() else { return Ok(()) };
    let (topic, start) = match &source.record.definition.origin {
        Origin::Topic { address: TopicAddress { matched: Some(all), .. }, .. }
            if let Some(name) = all.get(place) =>
        {
            (
                format!("topic {name}"),
                format!("OFFSETS '{{\"{}\": 0}}'", place as i32 * TopicAddress::PARTITIONS_MAX),
            )
        }
        _ => ("the topic".to_owned(), "EARLIEST".to_owned()),
    };
    Err(Error::invalid(format!(
        "{topic} was deleted and created again, so its offsets are not the ones that were read. To read the new one: {} RESET TO {start} FORCE",
        source.alter()
    )))
}

/// Returns the cursor with any new partitions added. Fails if continuing would skip records.
pub(super) fn follow(
    source: &Source,
    cursor: &SourceCursor,
    topic: &TopicState,
) -> Result<SourceCursor> {
    check_id(source, cursor, &topic.id)?;
    let mut next = cursor.clone();
    next.learn_topic_id(&topic.id);
    let (mut causes, mut places, mut force) = (Vec::new(), Vec::new(), "");
    for (&partition, &PartitionBounds { earliest, high_watermark: end, .. }) in &topic.partitions {
        let offset = *next.offsets.entry(partition).or_insert(earliest);
        let cause = if offset < earliest {
            format!("lost offsets {offset} to {}: the broker deleted them unread", earliest - 1)
        } else if offset > end {
            force = " FORCE";
            format!("was read to offset {offset}, but now ends at {end}")
        } else {
            continue;
        };
        causes.push(format!("partition {partition} {cause}"));
        places.push(format!("\"{partition}\": {}", offset.max(earliest).min(end)));
    }
    if causes.is_empty() {
        return Ok(next);
    }
    let (causes, alter, places) = (causes.join("; "), source.alter(), places.join(", "));
    Err(Error::invalid(format!(
        "{causes}. To go on with what is left: {alter} RESET TO OFFSETS '{{{places}}}'{force}"
    )))
}

pub(super) fn advance(offsets: &mut Offsets, to: &Offsets) {
    for (&partition, &offset) in to {
        offsets.entry(partition).and_modify(|next| *next = offset.max(*next));
    }
}

pub(super) fn statuses(
    address: &TopicAddress,
    cursor: &SourceCursor,
    topic: Option<TopicState>,
    stop: &Stop,
) -> Vec<PartitionStatus> {
    let topic = topic.filter(|topic| cursor.replaced_topics(&topic.id).is_empty());
    let bounds = topic.map(|topic| topic.partitions).unwrap_or_default();
    let mut offsets: Offsets = bounds.iter().map(|(&p, bounds)| (p, bounds.earliest)).collect();
    offsets.extend(&cursor.offsets);
    let status = |(partition, next_offset): (i32, i64)| {
        let end = bounds.get(&partition).map(|bounds| match stop {
            Stop::Offsets(ends) => ends.get(&partition).copied().unwrap_or(0),
            _ => bounds.end,
        });
        let lag = end.map(|end| (end - next_offset).max(0));
        PartitionStatus {
            partition: Some(partition),
            topic: Some(address.partition(partition).0.to_owned()),
            next_offset,
            lag,
        }
    };
    offsets.into_iter().map(status).collect()
}

/// Adds the topics that a pattern has come to match to a source.
pub(super) fn add_topics(source: &mut SourceDefinition, new: Vec<String>) -> Result<()> {
    if let Origin::Topic { address: TopicAddress { matched: Some(matched), .. }, .. } =
        &mut source.origin
    {
        matched.extend(new);
        if matched.len() > TOPICS_MAX {
            return Err(Error::past_limit(format!(
                "topic_pattern has matched over {TOPICS_MAX} topics"
            )));
        }
    }
    Ok(())
}

/// Returns `None` for a source of files.
pub(super) fn open_topic(world: &World, source: &SourceDefinition) -> Option<Arc<dyn Topic>> {
    match &source.origin {
        Origin::Topic { address, .. } => Some(world.streams.topic(address)),
        Origin::Files { .. } => None,
    }
}
