//! The envelope around every stored structure except Parquet: a kind, a format version and a
//! checksum.
//!
//! 16 bytes of header (`KEEL`, four letters for the kind, the version as a little-endian u64), the
//! body, then the XXH3-64 of all that, little-endian.

use std::fmt::Display;
use std::io::{self, Write};

use bytes::Bytes;
use keelstore_core::{Error, Result};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::record::{Record, from_json, to_json};
use crate::version::FormatVersion;

const HEADER_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub enum EnvelopeKind {
    /// JSON: in the catalog, in a backup, or between two deployments.
    Record,
    Events,
    CompressedEvents,
    Rows,
    CompressedRows,
    Live,
    Cache,
    LogArchive,
}

impl EnvelopeKind {
    /// Whether the envelope's header claims this kind. The checksum is not verified.
    pub fn is_of(self, envelope: &[u8]) -> bool {
        envelope.starts_with(self.magic())
    }

    fn magic(self) -> &'static [u8; 8] {
        match self {
            Self::Record => b"KEELRECD",
            Self::Events => b"KEELEVNT",
            Self::CompressedEvents => b"KEELEVNZ",
            Self::Rows => b"KEELROWS",
            Self::CompressedRows => b"KEELROWZ",
            Self::Live => b"KEELLIVE",
            Self::Cache => b"KEELCACH",
            Self::LogArchive => b"KEELHIST",
        }
    }
}

pub struct EnvelopeWriter<W> {
    out: W,
    hash: Xxh3Default,
    bytes: u64,
}

impl<W: Write> EnvelopeWriter<W> {
    pub fn new(kind: EnvelopeKind, version: FormatVersion, out: W) -> io::Result<Self> {
        let mut writer = Self { out, hash: Xxh3Default::new(), bytes: 0 };
        writer.write_all(kind.magic())?;
        writer.write_all(&version.number().to_le_bytes())?;
        Ok(writer)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(&self.hash.digest().to_le_bytes())?;
        self.out.flush()?;
        Ok(self.out)
    }
}

impl<W: Write> Write for EnvelopeWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hash.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Wraps the bytes that `write` produces in an envelope, in memory.
pub fn enclose<E: Display>(
    kind: EnvelopeKind,
    version: FormatVersion,
    capacity: usize,
    write: impl FnOnce(&mut EnvelopeWriter<Vec<u8>>) -> Result<(), E>,
) -> Result<Vec<u8>> {
    let bug = |error: &dyn Display| Error::bug(format!("cannot encode: {error}"));
    let mut writer =
        EnvelopeWriter::new(kind, version, Vec::with_capacity(capacity)).map_err(|e| bug(&e))?;
    write(&mut writer).map_err(|e| bug(&e))?;
    writer.finish().map_err(|e| bug(&e))
}

/// Verifies an envelope's checksum, kind and format version, and returns its contents.
pub fn open_envelope(kind: EnvelopeKind, envelope: &[u8]) -> Result<&[u8]> {
    let damaged = || Error::corrupt("it is damaged: its checksum does not match");
    let (content, checksum) = envelope.split_last_chunk().ok_or_else(damaged)?;
    if xxh3_64(content) != u64::from_le_bytes(*checksum) {
        return Err(damaged());
    }
    let version = content.strip_prefix(kind.magic()).and_then(<[u8]>::first_chunk);
    let version = version.ok_or_else(|| Error::corrupt("it holds another kind of data"))?;
    FormatVersion::of_number(u64::from_le_bytes(*version))?;
    Ok(&content[HEADER_BYTES..])
}

/// Encodes a record as JSON in an envelope. Fails if `version` is too old to store it.
pub fn encode_record(record: &impl Record, version: FormatVersion) -> Result<Vec<u8>> {
    let json = to_json(record, version)?;
    enclose(EnvelopeKind::Record, version, HEADER_BYTES + json.len() + 8, |out| {
        out.write_all(&json)
    })
}

pub fn decode_record<T: Record>(envelope: &[u8]) -> Result<T> {
    from_json(open_envelope(EnvelopeKind::Record, envelope)?)
}

/// Wraps pieces in an envelope without copying them.
pub fn enclose_pieces(kind: EnvelopeKind, version: FormatVersion, body: Vec<Bytes>) -> Vec<Bytes> {
    let mut pieces = vec![[*kind.magic(), version.number().to_le_bytes()].concat().into()];
    pieces.extend(body);
    let mut hash = Xxh3Default::new();
    pieces.iter().for_each(|piece: &Bytes| hash.update(piece));
    pieces.push(Bytes::copy_from_slice(&hash.digest().to_le_bytes()));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_or_cut_is_found() {
        let envelope = encode_record(&"text".to_owned(), FormatVersion::NEWEST).unwrap();
        assert_eq!(decode_record::<String>(&envelope).unwrap(), "text");
        for at in 0..envelope.len() {
            assert!(open_envelope(EnvelopeKind::Record, &envelope[..at]).is_err());
            let mut flipped = envelope.clone();
            flipped[at] ^= 1;
            assert!(open_envelope(EnvelopeKind::Record, &flipped).is_err());
        }
        assert!(
            open_envelope(EnvelopeKind::Live, &envelope)
                .unwrap_err()
                .message
                .contains("another kind")
        );
    }

    #[test]
    fn a_newer_version_is_refused_by_name() {
        let mut envelope = [&b"KEELRECD"[..], &99_u64.to_le_bytes(), b"{}"].concat();
        envelope.extend(xxh3_64(&envelope).to_le_bytes());
        assert!(
            open_envelope(EnvelopeKind::Record, &envelope)
                .unwrap_err()
                .message
                .contains("format version 99")
        );
    }
}
