//! Validates a source before it is written to the catalog, and resolves the positions that it gives
//! as keywords or times. Only that resolution needs the broker.

use std::sync::Arc;

use keelstore_catalog::{
    CursorReset, FormatVersion, Offsets, Origin, SourceCursor, SourceDefinition, Start, Stop,
};
use keelstore_core::{Error, Micros, Result, Schema};

use keelstore_formats::UnknownFields;
use tokio::time::sleep;

use super::decode::{compile, declared_schemas};
use super::topic::{add_topics, open_topic};
use crate::runtime::{NodeContext, Topic, TopicState};

#[derive(Clone, Debug)]
pub enum ResetTo {
    Start(Start),
    Offsets(Offsets),
}

pub(crate) async fn prepare(
    node: &NodeContext,
    table: &Arc<Schema>,
    source: &mut SourceDefinition,
) -> Result<()> {
    match &source.origin {
        Origin::Topic { address, registry, .. } => node.world.streams.check(address, registry)?,
        Origin::Files { url, .. } => drop(node.world.locations.open(url)?),
    }
    if source.input.unknown_fields == UnknownFields::Add {
        node.write_version().require(FormatVersion::V2, "unknown_fields = 'add'")?;
    }
    if let Some(proto) = source.proto.as_mut().filter(|it| it.files.is_none()) {
        proto.files = Some(node.world.streams.proto_files(&proto.path).await?);
    }
    declared_schemas(source)?;
    compile(&node.world, source, table).await?;
    if let Some(topic) =
        open_topic(&node.world, source).filter(|_| matched(source).is_some_and(Vec::is_empty))
    {
        match topic.state().await {
            Ok(state) => add_topics(source, state.new_topics)?,
            // The source finds them itself, once it runs.
            Err(_) if source.start == Start::Earliest && source.stop != Stop::Latest => {}
            Err(outage) => return Err(outage),
        }
    }
    if let Some(topic) = open_topic(&node.world, source).filter(|_| source.stop == Stop::Latest) {
        source.stop = Stop::Offsets(ends(&topic.state().await?));
    }
    Ok(())
}

/// The topics of a source that has a pattern.
fn matched(source: &SourceDefinition) -> Option<&Vec<String>> {
    if let Origin::Topic { address, .. } = &source.origin { address.matched.as_ref() } else { None }
}

fn ends(topic: &TopicState) -> Offsets {
    topic.partitions.iter().map(|(&partition, bounds)| (partition, bounds.high_watermark)).collect()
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

/// Turns `latest` into a time just after the newest file. It is taken from the files, because their
/// store has a clock of its own. That clock may count only whole seconds, so this waits for the
/// next second: every file that is written afterwards then has a later time.
async fn fixed_for_files(
    node: &NodeContext,
    source: &SourceDefinition,
    start: Start,
) -> Result<Start> {
    let (Start::Latest, Origin::Files { url, .. }) = (start, &source.origin) else {
        return Ok(start);
    };
    let files = node.world.locations.open(url)?.list().await?;
    sleep(node.settings.tick).await;
    let newest = files.iter().map(|file| Micros(file.modified.0 + 1)).max();
    Ok(newest.map_or(Start::Earliest, |newest| Start::At(newest.min(node.world.clock.now()))))
}

/// Returns a new source's cursor. `Earliest` needs no broker, because a partition that is missing
/// from the cursor starts at its earliest offset anyway.
pub(crate) async fn first_cursor(
    node: &NodeContext,
    source: &mut SourceDefinition,
) -> Result<SourceCursor> {
    let Some(topic) = open_topic(&node.world, source).filter(|_| source.start != Start::Earliest)
    else {
        source.start = fixed_for_files(node, source, source.start).await?;
        return Ok(SourceCursor::default());
    };
    let state = topic.state().await?;
    let offsets = offsets_of(&*topic, &state, source.start).await?;
    Ok(SourceCursor { topic_id: state.id, offsets, ..SourceCursor::default() })
}

/// Resolves the target of a reset. If the source stops at the latest offsets, its stop moves to the
/// offsets that are latest now.
pub(crate) async fn reset(
    node: &NodeContext,
    source: &mut SourceDefinition,
    to: ResetTo,
) -> Result<CursorReset> {
    if let Some(topic) = open_topic(&node.world, source).filter(|_| matched(source).is_some()) {
        add_topics(source, topic.state().await?.new_topics)?;
    }
    let Some(topic) = open_topic(&node.world, source) else {
        let ResetTo::Start(start) = to else { return Err(Error::invalid("files have no offsets")) };
        source.start = fixed_for_files(node, source, start).await?;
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
        Some(bounds) if (bounds.earliest..=bounds.high_watermark).contains(&offset) => Ok(()),
        Some(bounds) => Err(Error::invalid(format!(
            "partition {partition} goes from offset {} to {}, so it has no {offset}",
            bounds.earliest, bounds.high_watermark
        ))),
    }
}
