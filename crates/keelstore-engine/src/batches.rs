//! Record batches as the body of a seal. Unless they are compressed, nothing is copied.
//!
//! Each batch is an Arrow stream of its own, with no end marker, after its length in 16 bytes. So
//! every buffer is aligned, and each batch can have other columns.

use arrow::array::{Array, ArrayData, RecordBatch, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamEncoder};
use bytes::Bytes;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Chunk, Error, Layout, Result, Schema};
use keelstore_formats::declared_bytes;

use crate::seal::{Kind, seal_pieces, unseal};

pub(crate) const EVENTS: [Kind; 2] = [Kind::Events, Kind::CompressedEvents];
pub(crate) const ROWS: [Kind; 2] = [Kind::Rows, Kind::CompressedRows];

const ALIGNMENT: usize = size_of::<u128>();

fn to_bytes(buffer: Buffer) -> Bytes {
    struct Owner(Buffer);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Owner(buffer))
}

pub(crate) fn encode(batch: &RecordBatch) -> Result<Vec<Bytes>> {
    let options = IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?;
    let stream = StreamEncoder::try_new_with_options(batch.schema_ref(), options)?.encode(batch)?;
    let len = stream.iter().map(Buffer::len).sum::<usize>() as u128;
    let len = Bytes::copy_from_slice(&len.to_le_bytes());
    Ok([len].into_iter().chain(stream.into_iter().map(to_bytes)).collect())
}

/// `kinds` are those of the plain form and of the compressed one.
pub(crate) fn seal_batches(
    [plain, compressed]: [Kind; 2],
    encoded: Vec<Bytes>,
    compresses: bool,
) -> Result<Vec<Bytes>> {
    if !compresses {
        return Ok(seal_pieces(plain, encoded));
    }
    // One frame, which says how long its content is.
    let frame = zstd::bulk::compress(&encoded.concat(), 1);
    Ok(seal_pieces(compressed, vec![frame.map_err(|error| Error::bug(error.to_string()))?.into()]))
}

/// Who wrote some bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Author {
    /// This deployment, so that their checksum vouches for them.
    Own,
    Foreign,
}

/// Reads either form. The batches of the plain one point into `sealed`.
pub(crate) fn unseal_batches(
    [plain, compressed]: [Kind; 2],
    sealed: &Bytes,
    author: Author,
) -> Result<Vec<RecordBatch>> {
    if plain.is_of(sealed) || !compressed.is_of(sealed) {
        return decode(&sealed.slice_ref(unseal(plain, sealed)?), author);
    }
    let frame = unseal(compressed, sealed)?;
    let len = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten().unwrap_or(0);
    let body = zstd::bulk::decompress(frame, (len as usize).min(REQUEST_BYTES_MAX));
    decode(&body.map_err(|error| Error::corrupt(error.to_string()))?.into(), author)
}

fn decode(body: &Bytes, author: Author) -> Result<Vec<RecordBatch>> {
    let (mut rest, mut batches, mut allowance) = (&body[..], Vec::new(), REQUEST_BYTES_MAX as u64);
    while let Some((len, after)) = rest.split_first_chunk() {
        let split = after.split_at_checked(u128::from_le_bytes(*len) as usize);
        let stream;
        (stream, rest) = split.ok_or_else(|| Error::corrupt("a batch is cut short"))?;
        if author == Author::Foreign {
            let left = declared_bytes(stream).and_then(|bytes| allowance.checked_sub(bytes));
            allowance = left.ok_or_else(|| Error::corrupt("a batch is not whole, or too large"))?;
        }
        let mut buffer = Buffer::from(body.slice_ref(stream));
        // SAFETY: the checksum of our own bytes shows that they are those which `encode` made of
        // valid arrays. Checking them again would read all their text a second time.
        let mut decoder =
            unsafe { StreamDecoder::new().with_skip_validation(author == Author::Own) };
        while !buffer.is_empty() {
            batches.extend(decoder.decode(&mut buffer).map_err(|e| Error::corrupt(e.to_string()))?);
        }
    }
    Ok(batches)
}

/// A batch for each chunk, with only the columns that it needs.
pub(crate) fn encode_chunk(schema: &Schema, chunk: &Chunk) -> Result<Vec<Bytes>> {
    encode(&chunk.to_batch(&Layout::of(schema, chunk))?)
}

pub(crate) fn encode_chunks(schema: &Schema, chunks: &[Chunk]) -> Result<Vec<Bytes>> {
    let batches = chunks.iter().map(|chunk| encode_chunk(schema, chunk));
    Ok(batches.collect::<Result<Vec<_>>>()?.concat())
}

pub(crate) fn decode_chunk(schema: &Schema, batch: RecordBatch) -> Result<Chunk> {
    let columns =
        batch.columns().iter().map(|array| make_array(with_own_capacity(array.to_data())));
    Chunk::from_batch(schema, &RecordBatch::try_new(batch.schema(), columns.collect())?)
}

/// Makes each buffer report its own length as its capacity. As slices of one map they all report
/// the whole file's, and a query that held a few rows would be charged for that many segments.
fn with_own_capacity(data: ArrayData) -> ArrayData {
    let own = |buffer: &Buffer| Buffer::from(to_bytes(buffer.clone()));
    let nulls = data.nulls().map(|nulls| {
        NullBuffer::new(BooleanBuffer::new(own(nulls.buffer()), nulls.offset(), nulls.len()))
    });
    let buffers = data.buffers().iter().map(own).collect();
    let children = data.child_data().iter().cloned().map(with_own_capacity).collect();
    let builder = data.into_builder().nulls(nulls).buffers(buffers).child_data(children);
    // SAFETY: every buffer has the address and the bytes that it had in a valid array. Checking
    // them again would read all the text a second time.
    unsafe { builder.build_unchecked() }
}
