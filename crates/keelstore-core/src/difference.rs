//! The difference of two snapshots of one replica. Chunks never change, so only bitmaps are compared.

use std::collections::HashMap;

use crate::probe::address_of;
use crate::{ChunkRef, Part, SegmentId};

/// A row that has only moved to another chunk is on both sides.
#[derive(Clone, Default)]
pub struct Difference {
    /// The rows that are no longer live.
    pub gone: Vec<Part>,
    /// The rows that have become live.
    pub new: Vec<Part>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    InMemory(usize),
    Stored(SegmentId, usize),
}

fn identity(chunk: &ChunkRef) -> Identity {
    match chunk {
        ChunkRef::Memory(chunk) => Identity::InMemory(address_of(chunk)),
        ChunkRef::Stored(stored) => Identity::Stored(stored.segment.id(), stored.index),
    }
}

impl Difference {
    /// Both sides must have their chunks under the same schema.
    pub fn between<'a>(
        before: impl IntoIterator<Item = &'a Part>,
        after: impl IntoIterator<Item = &'a Part>,
    ) -> Self {
        let mut before: Vec<_> = before.into_iter().map(Some).collect();
        let places = before.iter().flatten().map(|part| identity(&part.chunk));
        let (places, mut all) = (HashMap::<_, _>::from_iter(places.zip(0..)), Self::default());
        for now in after {
            match places.get(&identity(&now.chunk)).and_then(|&place: &usize| before[place].take())
            {
                Some(then) if then.live.ptr_eq(&now.live) => {}
                Some(then) => {
                    all.gone.push(then.only(&!&now.live));
                    all.new.push(now.only(&!&then.live));
                }
                None => all.new.push(now.clone()),
            }
        }
        all.gone.extend(before.into_iter().flatten().cloned());
        all.gone.retain(|part| part.live_rows > 0);
        all.new.retain(|part| part.live_rows > 0);
        all
    }

    pub fn is_empty(&self) -> bool {
        self.gone.is_empty() && self.new.is_empty()
    }
}
