//! Validates a source before it is written to the catalog, and resolves the positions that it gives
//! as keywords or times. Only that resolution needs the broker.

use std::sync::Arc;

use keelstore_catalog::{
    CursorReset, Offsets, Origin, SourceCursor, SourceDefinition, Start, Stop,
};
use keelstore_core::{Error, Micros, Result, Schema};

use super::topic::open_topic;
use crate::runtime::{Topic, TopicState, World};

#[derive(Clone, Debug)]
pub enum ResetTo {
    Start(Start),
    Offsets(Offsets),
}

pub(crate) async fn prepare(
    world: &World,
    table: &Arc<Schema>,
    source: &mut SourceDefinition,
) -> Result<()> {
    match &source.origin {
        Origin::Topic { address, registry, .. } => world.streams.check(address, registry)?,
        Origin::Files { url, .. } => drop(world.locations.open(url)?),
    }
    if source.transform.is_some() {
        world.transforms.compile(source, table).await?;
    }
    if let Some(topic) = open_topic(world, source).filter(|_| source.stop == Stop::Latest) {
        source.stop = Stop::Offsets(ends(&topic.state().await?));
    }
    Ok(())
}

fn ends(topic: &TopicState) -> Offsets {
    topic.partitions.iter().map(|(&partition, bounds)| (partition, bounds.end)).collect()
}

async fn offsets_of(topic: &dyn Topic, state: &TopicState, start: Start) -> Result<Offsets> {
    Ok(match start {
        Start::Earliest => {
            state.partitions.iter().map(|(&p, bounds)| (p, bounds.earliest)).collect()
        }
        Start::Latest => ends(state),
        Start::At(time) => topic.offsets_at(time).await?,
    })
}

fn fixed_for_files(start: Start, now: Micros) -> Start {
    if start == Start::Latest { Start::At(now) } else { start }
}

/// Returns a new source's cursor. `Earliest` needs no broker, because a partition that is missing
/// from the cursor starts at its earliest offset anyway.
pub(crate) async fn first_cursor(
    world: &World,
    source: &mut SourceDefinition,
) -> Result<SourceCursor> {
    let Some(topic) = open_topic(world, source).filter(|_| source.start != Start::Earliest) else {
        source.start = fixed_for_files(source.start, world.clock.now());
        return Ok(SourceCursor::default());
    };
    let state = topic.state().await?;
    let offsets = offsets_of(&*topic, &state, source.start).await?;
    Ok(SourceCursor { topic_id: state.id, offsets, ..SourceCursor::default() })
}

/// Resolves the target of a reset. If the source stops at the latest offsets, its stop moves to the
/// offsets that are latest now.
pub(crate) async fn reset(
    world: &World,
    source: &mut SourceDefinition,
    to: ResetTo,
) -> Result<CursorReset> {
    let Some(topic) = open_topic(world, source) else {
        let ResetTo::Start(start) = to else { return Err(Error::invalid("files have no offsets")) };
        source.start = fixed_for_files(start, world.clock.now());
        return Ok(CursorReset { forgets_files: start != Start::Latest, ..CursorReset::default() });
    };
    let state = topic.state().await?;
    let offsets = match to {
        ResetTo::Start(start) => offsets_of(&*topic, &state, start).await?,
        ResetTo::Offsets(offsets) => {
            offsets
                .iter()
                .try_for_each(|(&partition, &offset)| check_offset(&state, partition, offset))?;
            offsets
        }
    };
    if let Stop::Offsets(stop) = &mut source.stop {
        *stop = ends(&state);
    }
    Ok(CursorReset { topic_id: state.id, offsets, ..CursorReset::default() })
}

fn check_offset(topic: &TopicState, partition: i32, offset: i64) -> Result<()> {
    match topic.partitions.get(&partition) {
        None => Err(Error::invalid(format!("the topic has no partition {partition}"))),
        Some(bounds) if (bounds.earliest..=bounds.end).contains(&offset) => Ok(()),
        Some(bounds) => Err(Error::invalid(format!(
            "partition {partition} goes from offset {} to {}, so it has no {offset}",
            bounds.earliest, bounds.end
        ))),
    }
}
