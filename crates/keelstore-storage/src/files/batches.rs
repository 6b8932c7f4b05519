//! Record batches as the payload of an envelope. Unless they are compressed, nothing is copied.
//!
//! Each batch is a 16-byte length followed by its own Arrow stream, with no end marker. So every
//! buffer is aligned, and each batch can have different columns.

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamEncoder};
use bytes::Bytes;
use keelstore_catalog::FormatVersion;
use keelstore_catalog::records::{EnvelopeKind, enclose_pieces, open_envelope};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Chunk, Error, Layout, Result, Schema};
use keelstore_formats::declared_bytes;

pub const EVENT_ENVELOPES: [EnvelopeKind; 2] =
    [EnvelopeKind::Events, EnvelopeKind::CompressedEvents];
pub const ROW_ENVELOPES: [EnvelopeKind; 2] = [EnvelopeKind::Rows, EnvelopeKind::CompressedRows];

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

pub fn encode_batch(batch: &RecordBatch) -> Result<Vec<Bytes>> {
    let options = IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?;
    let stream = StreamEncoder::try_new_with_options(batch.schema_ref(), options)?.encode(batch)?;
    let len = stream.iter().map(Buffer::len).sum::<usize>() as u128;
    let len = Bytes::copy_from_slice(&len.to_le_bytes());
    Ok([len].into_iter().chain(stream.into_iter().map(to_bytes)).collect())
}

/// Wraps encoded batches in an envelope. The first argument has the envelope kinds for uncompressed
/// and for compressed data.
pub fn enclose_batches(
    [plain, compressed]: [EnvelopeKind; 2],
    version: FormatVersion,
    encoded: Vec<Bytes>,
    compresses: bool,
) -> Result<Vec<Bytes>> {
    if !compresses {
        return Ok(enclose_pieces(plain, version, encoded));
    }
    // Compress into a single zstd frame, which records its uncompressed length.
    let frame = zstd::bulk::compress(&encoded.concat(), 1);
    Ok(enclose_pieces(
        compressed,
        version,
        vec![frame.map_err(|error| Error::bug(error.to_string()))?.into()],
    ))
}

/// Who wrote the bytes that are being decoded. This decides whether they are validated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    /// This deployment wrote the bytes, so a matching checksum is enough to trust them.
    Own,
    Foreign,
}

/// Decodes the batches of a compressed or uncompressed envelope. Uncompressed batches point into
/// `envelope` without a copy.
pub fn open_batches(
    [plain, compressed]: [EnvelopeKind; 2],
    envelope: &Bytes,
    author: Author,
) -> Result<Vec<RecordBatch>> {
    if plain.is_of(envelope) || !compressed.is_of(envelope) {
        return decode(&envelope.slice_ref(open_envelope(plain, envelope)?), author);
    }
    let frame = open_envelope(compressed, envelope)?;
    let len = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten().unwrap_or(0);
    let body = zstd::bulk::decompress(frame, (len as usize).min(REQUEST_BYTES_MAX));
    decode(&body.map_err(|error| Error::corrupt(error.to_string()))?.into(), author)
}

const END_OF_STREAM: [u8; 8] = [255, 255, 255, 255, 0, 0, 0, 0];

fn decode(body: &Bytes, author: Author) -> Result<Vec<RecordBatch>> {
    let (mut rest, mut batches, mut allowance) = (&body[..], Vec::new(), REQUEST_BYTES_MAX as u64);
    let damaged = |error: arrow::error::ArrowError| Error::corrupt(error.to_string());
    while let Some((len, after)) = rest.split_first_chunk() {
        let split = after.split_at_checked(u128::from_le_bytes(*len) as usize);
        let stream;
        (stream, rest) = split.ok_or_else(|| Error::corrupt("a batch is cut short"))?;
        if author == Author::Foreign {
            let left = declared_bytes(stream).and_then(|bytes| allowance.checked_sub(bytes));
            allowance = left.ok_or_else(|| Error::corrupt("a batch is not whole, or too large"))?;
        }
        let mut buffer = Buffer::from(body.slice_ref(stream));
        // SAFETY: the checksum of our own bytes shows that they are those which `encode_batch` made of
        // valid arrays. Checking them again would read all their text a second time.
        let mut decoder =
            unsafe { StreamDecoder::new().with_skip_validation(author == Author::Own) };
        let before = batches.len();
        while !buffer.is_empty() {
            batches.extend(decoder.decode(&mut buffer).map_err(damaged)?);
        }
        // The decoder gives a batch that has no buffers only once it sees what follows.
        if batches.len() == before && author == Author::Own {
            batches.extend(decoder.decode(&mut Buffer::from(END_OF_STREAM)).map_err(damaged)?);
        }
    }
    Ok(batches)
}

/// Encodes a chunk as one batch, with only the columns that the chunk needs.
fn encode_chunk(schema: &Schema, chunk: &Chunk) -> Result<Vec<Bytes>> {
    encode_batch(&chunk.to_batch(&Layout::of(schema, chunk))?)
}

pub fn encode_chunks(schema: &Schema, chunks: &[Chunk]) -> Result<Vec<Bytes>> {
    let batches = chunks.iter().map(|chunk| encode_chunk(schema, chunk));
    Ok(batches.collect::<Result<Vec<_>>>()?.concat())
}

pub fn decode_chunk(schema: &Schema, batch: RecordBatch) -> Result<Chunk> {
    let columns = batch.columns().iter().map(with_own_capacity);
    Chunk::from_batch(schema, &RecordBatch::try_new(batch.schema(), columns.collect())?)
}

/// Makes each buffer report its own length as its capacity. Otherwise every slice of a memory map
/// reports the size of the whole file, and a query that kept a few rows would be charged for that
/// many segments.
pub(crate) fn with_own_capacity(array: &ArrayRef) -> ArrayRef {
    make_array(own_capacity(array.to_data()))
}

fn own_capacity(data: ArrayData) -> ArrayData {
    let own = |buffer: &Buffer| Buffer::from(to_bytes(buffer.clone()));
    let nulls = data.nulls().map(|nulls| {
        NullBuffer::new(BooleanBuffer::new(own(nulls.buffer()), nulls.offset(), nulls.len()))
    });
    let buffers = data.buffers().iter().map(own).collect();
    let children = data.child_data().iter().cloned().map(own_capacity).collect();
    let builder = data.into_builder().nulls(nulls).buffers(buffers).child_data(children);
    // SAFETY: every buffer has the address and the bytes that it had in a valid array. Checking
    // them again would read all the text a second time.
    unsafe { builder.build_unchecked() }
}
