//! A node's side of a read, whether the reader is another node or itself.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use keelstore_core::{ColumnBuilder, Error, Keys, Result};
use tokio::time::Instant;

use super::ask::{Question, Taken};
use super::{Answer, KeyColumns, SegmentStatus, ShardStatus};
use crate::body::Body;
use crate::fold::{Mail, Request, Ticket};
use crate::{ShardReading, checkpoint, vacuum};

pub(crate) async fn answer(table: &Body, pin: u64, question: Question) -> Result<Answer> {
    let node = &table.node;
    match question {
        Question::Hold { shards, head } => {
            let progress = table.progress.lock();
            if let Some(&shard) = shards.iter().find(|shard| !progress.serving.contains(shard)) {
                return Err(progress.lacks(shard));
            }
            let position = table.gate.hold(pin, head, Instant::now() + node.settings.tick);
            table.mail.send(Mail::Head(position)).map_err(|_| table.closed())?;
            Ok(Answer::Held(position))
        }
        Question::Read { shards, position, is_exact, keys, check_index, counts } => {
            let keys = keys.map(to_keys);
            let read = |reply| Request::Read {
                shards: shards.clone(),
                keys: keys.clone(),
                check_index,
                reply,
            };
            let mail = |request| match is_exact {
                true => Mail::Pin { pin, position, request },
                false => Mail::Request(position, request),
            };
            let reading = table.ask(read, mail).await?;
            let states = reading.shards.iter().map(|shard| shard.snapshot.state);
            let state = states.max_by_key(|state| state.horizon).expect("a piece has a shard");
            let revision = reading.schema.revision;
            let rows = counts.then(|| reading.parts().map(|part| part.visible_rows() as u64).sum());
            let found = reading.found.iter().map(|part| part.live_rows as u64).sum();
            node.pins.insert(pin, reading);
            Ok(Answer::Read(Taken { state, revision, rows, found }))
        }
        Question::Describe => {
            Ok(Answer::Described(node.pins.get(pin)?.shards.iter().map(describe).collect()))
        }
        Question::Check => {
            let (_files, mut contents) = (node.file_pins.read().await, Vec::new());
            for shard in &node.pins.get(pin)?.shards {
                contents.push(checkpoint::check(table, shard.clone()).await?);
            }
            Ok(Answer::Checked(contents))
        }
        Question::Release => {
            release(table, pin);
            Ok(Answer::Done)
        }
        Question::Checkpoint { shards, head, compact } => {
            let of_shard = |shard| {
                let request =
                    move |reply| Request::Checkpoint { shard, ticket: Ticket { compact, reply } };
                table.ask(request, move |request| Mail::Request(head, request))
            };
            try_join_all(shards.into_iter().map(of_shard)).await.map(|_| Answer::Done)
        }
        Question::Offer { reader, after, split_bytes } => {
            node.offers.make(table, pin, reader, after, split_bytes).await.map(Answer::Offered)
        }
        Question::Split { reader, index } => Ok(node
            .offers
            .split(table, pin, reader, index)
            .await?
            .map_or(Answer::Done, Answer::Rows)),
        Question::Withdraw { reader } => {
            node.offers.withdraw(pin, reader);
            Ok(Answer::Done)
        }
        Question::Outgrow { head, sequences } => {
            vacuum::outgrow(table, head, &sequences).await.map(|()| Answer::Done)
        }
        Question::EraseCache => vacuum::erase_cache(table).await.map(|()| Answer::Done),
        Question::Rebuild { cause } => {
            table.mail.send(Mail::Reload(Error::corrupt(cause))).map_err(|_| table.closed())?;
            Ok(Answer::Done)
        }
    }
}

pub(super) fn release(table: &Body, pin: u64) {
    table.node.pins.remove(pin);
    if table.gate.release(pin) {
        let _ = table.mail.send(Mail::Wake);
    }
}

pub fn to_keys(columns: KeyColumns) -> Keys {
    let arrays = columns.into_iter().map(|(ty, values)| ColumnBuilder::collect(&ty, values));
    Keys::new(&arrays.collect::<Vec<_>>())
}

fn describe(shard: &ShardReading) -> ShardStatus {
    let mut live = BTreeMap::<_, u64>::new();
    for part in shard.snapshot.parts.iter() {
        *live.entry(part.home.segment()).or_default() += part.visible_rows() as u64;
    }
    let segments = shard.checkpoint.segments.iter().map(|segment| SegmentStatus {
        file: segment.file,
        rows: segment.rows,
        live_rows: live.get(&Some(segment.id())).copied().unwrap_or(0),
        bytes: segment.bytes,
    });
    ShardStatus {
        shard: shard.checkpoint.shard,
        horizon: shard.snapshot.state.horizon,
        rows: live.values().sum(),
        truncated_at: shard.snapshot.state.truncated_at,
        events: shard.snapshot.state.events,
        dropped_events: shard.snapshot.state.dropped_events,
        memory_bytes: shard.memory_bytes,
        index_bytes: shard.index_bytes,
        segments: segments.collect(),
    }
}
