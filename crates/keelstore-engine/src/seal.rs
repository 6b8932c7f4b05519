//! The wrapping of every stored structure but Parquet: a kind, a format version and a checksum.
//!
//! 16 bytes of header (`KEEL`, four letters for the kind, the version as a little-endian u64), the
//! body, then the XXH3-64 of all that, little-endian.

use std::fmt::Display;
use std::io::{self, Write};

use bytes::Bytes;
use keelstore_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

/// The version of everything stored. A change to any stored structure raises it.
pub const FORMAT_VERSION: u64 = 1;
const HEADER_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// JSON: in the catalog, in a backup, or between two deployments.
    Record,
    Events,
    CompressedEvents,
    Rows,
    CompressedRows,
    Live,
    Cache,
}

impl Kind {
    /// What the bytes claim, unchecked.
    pub fn is_of(self, sealed: &[u8]) -> bool {
        sealed.starts_with(self.magic())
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
        }
    }
}

pub(crate) struct Sealer<W> {
    out: W,
    hash: Xxh3Default,
    bytes: u64,
}

impl<W: Write> Sealer<W> {
    pub fn new(kind: Kind, out: W) -> io::Result<Self> {
        let mut sealer = Self { out, hash: Xxh3Default::new(), bytes: 0 };
        sealer.write_all(kind.magic())?;
        sealer.write_all(&FORMAT_VERSION.to_le_bytes())?;
        Ok(sealer)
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

impl<W: Write> Write for Sealer<W> {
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

/// Seals what `write` writes, in memory.
pub(crate) fn seal<E: Display>(
    kind: Kind,
    capacity: usize,
    write: impl FnOnce(&mut Sealer<Vec<u8>>) -> Result<(), E>,
) -> Result<Vec<u8>> {
    let bug = |error: &dyn Display| Error::bug(format!("cannot encode: {error}"));
    let mut sealer = Sealer::new(kind, Vec::with_capacity(capacity)).map_err(|e| bug(&e))?;
    write(&mut sealer).map_err(|e| bug(&e))?;
    sealer.finish().map_err(|e| bug(&e))
}

pub(crate) fn check_version(version: u64) -> Result<()> {
    if version > FORMAT_VERSION {
        return Err(Error::corrupt(format!(
            "it has format version {version}, and this program knows up to {FORMAT_VERSION}; \
             use a newer keelstore"
        )));
    }
    Ok(())
}

/// Gives the body.
pub(crate) fn unseal(kind: Kind, sealed: &[u8]) -> Result<&[u8]> {
    let damaged = || Error::corrupt("it is damaged: its checksum does not match");
    let (content, checksum) = sealed.split_last_chunk().ok_or_else(damaged)?;
    if xxh3_64(content) != u64::from_le_bytes(*checksum) {
        return Err(damaged());
    }
    let version = content.strip_prefix(kind.magic()).and_then(<[u8]>::first_chunk);
    let version = version.ok_or_else(|| Error::corrupt("it holds another kind of data"))?;
    check_version(u64::from_le_bytes(*version))?;
    Ok(&content[HEADER_BYTES..])
}

pub(crate) fn seal_record(record: &impl Serialize) -> Result<Vec<u8>> {
    seal(Kind::Record, 256, |out| out.write_all(&serde_json::to_vec(record)?))
}

pub(crate) fn unseal_record<T: DeserializeOwned>(sealed: &[u8]) -> Result<T> {
    serde_json::from_slice(unseal(Kind::Record, sealed)?).map_err(|e| Error::corrupt(e.to_string()))
}

/// Seals pieces without copying them.
pub(crate) fn seal_pieces(kind: Kind, body: Vec<Bytes>) -> Vec<Bytes> {
    let mut pieces = vec![[*kind.magic(), FORMAT_VERSION.to_le_bytes()].concat().into()];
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
        let sealed = seal_record(&"text").unwrap();
        assert_eq!(unseal_record::<String>(&sealed).unwrap(), "text");
        for at in 0..sealed.len() {
            assert!(unseal(Kind::Record, &sealed[..at]).is_err());
            let mut flipped = sealed.clone();
            flipped[at] ^= 1;
            assert!(unseal(Kind::Record, &flipped).is_err());
        }
        assert!(unseal(Kind::Live, &sealed).unwrap_err().message.contains("another kind"));
    }

    #[test]
    fn a_newer_version_is_refused_by_name() {
        let mut sealed = [&b"KEELRECD"[..], &99_u64.to_le_bytes(), b"{}"].concat();
        sealed.extend(xxh3_64(&sealed).to_le_bytes());
        assert!(unseal(Kind::Record, &sealed).unwrap_err().message.contains("format version 99"));
    }
}
