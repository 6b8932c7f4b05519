//! A checkpoint's file of live-row bitmaps.
//!
//! The file has a bitmap for each chunk of each segment that has dead rows, in the checkpoint's
//! order. A bitmap has one bit per row, lowest bit first, and is padded to a whole byte.

use std::io::Write;
use std::sync::Arc;

use arrow::buffer::{BooleanBuffer, Buffer};
use bytes::Bytes;
use keelstore_catalog::records::{EnvelopeKind, enclose, open_envelope};
use keelstore_catalog::{Checkpoint, FileName, FormatVersion, SegmentRecord};
use keelstore_core::{Chunk, Error, Home, Part, Result};

use crate::context::TableStorage;

pub(super) fn encode(parts: &[Part], version: FormatVersion) -> Result<Bytes> {
    let write = |out: &mut dyn Write, part: &Part| {
        out.write_all(&part.live.sliced()[..part.live.len().div_ceil(8)])
    };
    enclose(EnvelopeKind::Live, version, 0, |out| {
        parts.iter().try_for_each(|part| write(out, part))
    })
    .map(Bytes::from)
}

/// The bitmaps that have not been applied yet.
pub(super) struct LiveBitmaps {
    file: Option<FileName>,
    rest: Bytes,
}

impl LiveBitmaps {
    pub async fn read(table: &TableStorage, checkpoint: &Checkpoint) -> Result<Self> {
        let mut rest = Bytes::new();
        if let Some(file) = checkpoint.live_bitmaps {
            let envelope = table.storage.backends.store.get(&file.to_string(), None).await?;
            rest = envelope.slice_ref(
                open_envelope(EnvelopeKind::Live, &envelope).map_err(|error| error.at(file))?,
            );
        }
        Ok(Self { file: checkpoint.live_bitmaps, rest })
    }

    /// Pairs the next segment's chunks with their bitmaps.
    pub fn apply(&mut self, record: &SegmentRecord, chunks: Vec<Arc<Chunk>>) -> Result<Vec<Part>> {
        let file = self.file.unwrap_or(record.file);
        let mismatch = || Error::corrupt(format!("{file}: its rows are not the checkpoint's"));
        let mut parts = Vec::new();
        for (index, chunk) in chunks.into_iter().enumerate() {
            let (home, len) = (Home::Segment { id: record.id(), index }, chunk.rows().div_ceil(8));
            parts.push(if record.live_rows == record.rows {
                Part::all_live(chunk, home)
            } else if len <= self.rest.len() {
                let live =
                    BooleanBuffer::new(Buffer::from(&self.rest.split_to(len)[..]), 0, chunk.rows());
                Part::new(chunk, home, live)
            } else {
                return Err(mismatch());
            });
        }
        if parts.iter().map(|part| part.live_rows as u64).sum::<u64>() != record.live_rows {
            return Err(mismatch());
        }
        Ok(parts)
    }
}
