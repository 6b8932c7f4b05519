//! Holds a source's cursor against what its topic has now.

use keelstore_core::{Error, Result};

use super::Start;
use crate::catalog::SourceCursor;
use crate::world::{Topic, TopicState};

/// Fixes where a new source starts. `Earliest` needs no broker: a partition that the cursor does
/// not know starts there anyway.
pub(crate) async fn first_cursor(topic: &dyn Topic, start: Start) -> Result<SourceCursor> {
    if start == Start::Earliest {
        return Ok(SourceCursor::default());
    }
    let state = topic.state().await?;
    let offsets = match start {
        Start::At(time) => topic.offsets_at(time).await?,
        _ => state.partitions.iter().map(|(&partition, bounds)| (partition, bounds.end)).collect(),
    };
    Ok(SourceCursor { topic_id: state.id, offsets, ..SourceCursor::default() })
}

pub(super) fn was_recreated(cursor: &SourceCursor, id: &Option<String>) -> bool {
    cursor.topic_id.is_some() && id.is_some() && cursor.topic_id != *id
}

pub(super) fn check_id(cursor: &SourceCursor, id: &Option<String>) -> Result<()> {
    if was_recreated(cursor, id) {
        return Err(Error::invalid(
            "the topic was deleted and created again, so its offsets are not the ones that were read",
        ));
    }
    Ok(())
}

/// Gives the cursor with any new partitions added. Fails if going on would pass over records.
pub(super) fn follow(cursor: &SourceCursor, topic: &TopicState) -> Result<SourceCursor> {
    check_id(cursor, &topic.id)?;
    let mut next = cursor.clone();
    next.topic_id = topic.id.clone().or(next.topic_id);
    for (&partition, bounds) in &topic.partitions {
        let offset = *next.offsets.entry(partition).or_insert(bounds.earliest);
        if offset < bounds.earliest {
            return Err(Error::invalid(format!(
                "partition {partition} lost offsets {offset} to {}: the broker deleted them unread",
                bounds.earliest - 1
            )));
        }
        if offset > bounds.end {
            return Err(Error::invalid(format!(
                "partition {partition} was read to offset {offset}, but now ends at {}",
                bounds.end
            )));
        }
    }
    Ok(next)
}
