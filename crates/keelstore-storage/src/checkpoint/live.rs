//! A checkpoint's file of live-row bitmaps.
//!
//! The file has a bitmap for each chunk of each segment that has dead rows, in the checkpoint's
//! order. A bitmap has one bit per row, lowest bit first, and is padded to a whole byte.

use std::io::Write;

use arrow::buffer::{BooleanBuffer, Buffer};
use bytes::Bytes;
use keelstore_catalog::records::{EnvelopeKind, enclose, open_envelope};
use keelstore_catalog::{Checkpoint, FileName, FormatVersion, SegmentRecord};
use keelstore_core::{ChunkRef, Error, Part, Result};

use crate::context::TableStorage;

/// Stores the parts' bitmaps in a file of the given name, unless there are no parts.
pub(super) async fn store(
    table: &TableStorage,
    parts: &[Part],
    name: impl FnOnce() -> FileName,
) -> Result<Option<FileName>> {
    if parts.is_empty() {
        return Ok(None);
    }
    let (storage, name) = (&table.storage, name());
    storage
        .backends
        .store
        .put(&name.to_string(), vec![encode(parts, storage.write_version())?])
        .await?;
    Ok(Some(name))
}

fn encode(parts: &[Part], version: FormatVersion) -> Result<Bytes> {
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
    pub fn apply(
        &mut self,
        record: &SegmentRecord,
        chunks: impl Iterator<Item = ChunkRef>,
    ) -> Result<Vec<Part>> {
        let file = self.file.unwrap_or(record.file);
        let mismatch = || Error::corrupt(format!("{file}: its rows are not the checkpoint's"));
        let mut parts = Vec::new();
        for chunk in chunks {
            let len = chunk.rows().div_ceil(8);
            parts.push(if record.live_rows == record.rows {
                Part::all_live(chunk)
            } else if len <= self.rest.len() {
                let live =
                    BooleanBuffer::new(Buffer::from(&self.rest.split_to(len)[..]), 0, chunk.rows());
                Part::new(chunk, live)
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
