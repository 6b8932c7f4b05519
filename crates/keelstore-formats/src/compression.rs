//! gzip and zstd decompression, for input in any format.

use std::io::{self, Read};

use keelstore_core::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// Detects the compression from the first bytes of a file.
    pub fn detect(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn reader<'a>(self, input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(zstd::Decoder::new(input)?),
        })
    }
}

pub fn request_too_large() -> Error {
    Error::too_large(
        "the request is past the limit of 256 MiB after decompression; \
         `keelstore load` cuts larger files up",
    )
}

/// Decompresses a request's body. Returns `None` if the result would exceed `bytes_max`.
pub fn decompress(
    compression: Compression,
    body: &[u8],
    bytes_max: usize,
) -> Result<Option<Vec<u8>>> {
    let mut plain = Vec::new();
    compression
        .reader(body)
        .and_then(|reader| reader.take(bytes_max as u64 + 1).read_to_end(&mut plain))
        .map_err(|error| Error::invalid(format!("the body cannot be decompressed: {error}")))?;
    Ok((plain.len() <= bytes_max).then_some(plain))
}
