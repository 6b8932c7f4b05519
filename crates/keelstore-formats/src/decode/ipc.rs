//! Arrow's stream format.

use std::io::{self, Read};

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::{CompressionType, Message};
use bytes::Bytes;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, Result};

use super::Decoder;
use crate::compression::request_too_large;
use crate::guard::guarded;
use crate::plain_size::Allowance;

impl Decoder<'_> {
    pub(super) fn read_ipc(&mut self, input: &Bytes) -> Result<()> {
        if input.starts_with(b"ARROW1") {
            let advice = "send the stream format, or use `keelstore load`";
            return Err(Error::invalid(format!("this is Arrow's file format; {advice}")));
        }
        let malformed = || Error::invalid("the input is not a whole Arrow stream");
        if declared_bytes(input).ok_or_else(malformed)? > REQUEST_BYTES_MAX as u64 {
            return Err(request_too_large());
        }
        let (mut decoder, mut buffer) = (StreamDecoder::new(), Buffer::from(input.clone()));
        let mut allowance = Allowance(REQUEST_BYTES_MAX as u64);
        while !buffer.is_empty() {
            let Some(batch) = guarded("Arrow", || decoder.decode(&mut buffer))? else { continue };
            allowance.spend_all(&batch).ok_or_else(request_too_large)?;
            if !self.add_batch(&batch)? {
                return Ok(());
            }
        }
        guarded("Arrow", || decoder.finish())
    }
}

/// Reads a stream whose messages come one by one, each as its header and its body. The request size
/// limit applies to each batch together with the dictionaries before it.
#[derive(Default)]
pub struct IpcReader {
    decoder: StreamDecoder,
    dictionary_bytes: u64,
}

impl IpcReader {
    pub fn schema(&self) -> Option<SchemaRef> {
        self.decoder.schema()
    }

    pub fn read(&mut self, header: Bytes, body: Bytes) -> Result<Option<RecordBatch>> {
        let malformed = || Error::invalid("the input is not a whole Arrow message");
        let message = arrow::ipc::root_as_message(&header).map_err(|_| malformed())?;
        let length = usize::try_from(message.bodyLength()).ok().filter(|&len| len <= body.len());
        let body = body.slice(..length.ok_or_else(malformed)?);
        let bytes = message_bytes(message, &body, self.dictionary_bytes).ok_or_else(malformed)?;
        if bytes > REQUEST_BYTES_MAX as u64 {
            return Err(request_too_large());
        } else if message.header_as_dictionary_batch().is_some() {
            self.dictionary_bytes = bytes;
        }
        let length = Bytes::copy_from_slice(&(header.len() as u32).to_le_bytes());
        // The decoder only finishes a message with no body when it sees more input, so append the
        // next message's continuation marker.
        let mark = Bytes::from_static(&[0xff; 4]);
        let mut found = None;
        for piece in [length, header, body, mark] {
            let mut buffer = Buffer::from(piece);
            while !buffer.is_empty() {
                found = guarded("Arrow", || self.decoder.decode(&mut buffer))?.or(found);
            }
        }
        if let Some(batch) = &found {
            Allowance(REQUEST_BYTES_MAX as u64).spend_all(batch).ok_or_else(request_too_large)?;
        }
        Ok(found)
    }
}

/// Returns the decompressed size that the stream's messages declare, or `None` if the input is
/// truncated or is not a stream. Call this before decoding, because the reader allocates whatever a
/// message declares.
pub fn declared_bytes(mut input: &[u8]) -> Option<u64> {
    let mut total = 0_u64;
    while !input.is_empty() {
        let unmarked = input.strip_prefix(&[0xff; 4]).unwrap_or(input);
        let (len, rest) = unmarked.split_first_chunk()?;
        let (header, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        if header.is_empty() {
            return rest.is_empty().then_some(total);
        }
        let message = arrow::ipc::root_as_message(header).ok()?;
        let (body, rest) = rest.split_at_checked(message.bodyLength().try_into().ok()?)?;
        input = rest;
        total = message_bytes(message, body, total)?;
        if total == u64::MAX {
            break;
        }
    }
    Some(total)
}

/// Adds what one message claims to `total`.
fn message_bytes(message: Message, body: &[u8], total: u64) -> Option<u64> {
    let dictionary = || message.header_as_dictionary_batch()?.data();
    let Some(batch) = message.header_as_record_batch().or_else(dictionary) else {
        return Some(total);
    };
    // Sum the buffers' sizes, because buffers can overlap and each may be copied.
    let mut bytes = 0_u64;
    for buffer in batch.buffers()? {
        let content = body
            .get(usize::try_from(buffer.offset()).ok()?..)?
            .get(..usize::try_from(buffer.length()).ok()?)?;
        let Some(compression) = batch.compression().filter(|_| !content.is_empty()) else {
            bytes += content.len() as u64;
            continue;
        };
        // A negative length means that this buffer is not compressed.
        let (claimed, packed) = content.split_first_chunk()?;
        let claimed = u64::try_from(i64::from_le_bytes(*claimed)).ok();
        bytes = bytes.saturating_add(claimed.unwrap_or(0).max(packed.len() as u64));
        if total.saturating_add(bytes) > REQUEST_BYTES_MAX as u64 {
            return Some(u64::MAX);
        }
        // Verify the declared length, because the reader would decompress LZ4 past it.
        if let Some(claimed) = claimed.filter(|_| compression.codec() == CompressionType::LZ4_FRAME)
        {
            let mut plain = lz4_flex::frame::FrameDecoder::new(packed).take(claimed + 1);
            (io::copy(&mut plain, &mut io::sink()).ok()? == claimed).then_some(())?;
        }
    }
    // Null and run-end columns have lengths but no bytes.
    let lengths = batch.nodes()?.iter().map(|node| node.length()).chain([batch.length()]);
    let longest =
        lengths.map(|length| u64::try_from(length).ok()).try_fold(0, |a, b| Some(b?.max(a)))?;
    Some(total.saturating_add(bytes.max(longest)))
}
