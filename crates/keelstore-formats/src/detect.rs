//! Detects a file's compression and, unless it is declared, its format, from the file's name and
//! first bytes.

use std::io::{Cursor, Read};

use keelstore_core::{Error, Result};

use crate::csv::LOOK_BYTES;
use crate::json_lines::first_line;
use crate::{Compression, Format, text};

/// Returns the file's format and a reader that decompresses it and converts text to UTF-8.
pub(crate) fn open<'a>(
    name: &str,
    input: impl Read + 'a,
    given: Option<Format>,
    encoding: Option<&str>,
) -> Result<(Format, Box<dyn Read + 'a>)> {
    let (start, mut input) = peek(input)?;
    if let Some(compression) = Compression::detect(&start) {
        input = compression.reader(input).map_err(|error| Error::invalid(error.to_string()))?;
    }
    let (start, input) = peek(input)?;
    let name = name.to_ascii_lowercase();
    let extension = name.trim_end_matches(".gz").trim_end_matches(".zst").rsplit('.').next();
    if let Some(format @ (Format::Arrow | Format::Parquet)) =
        given.map_or_else(|| binary_format(extension, &start), |given| Ok(Some(given)))?
    {
        return Ok((format, input));
    }
    let (start, input) = peek(text::reader(&start, input, encoding)?)?;
    Ok((given.unwrap_or_else(|| text_format(extension, &start)), input))
}

/// Returns an input's first bytes, and a reader that still yields the whole input.
pub(crate) fn peek<'a>(mut input: impl Read + 'a) -> Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    let read = (&mut input).take(2 * LOOK_BYTES as u64).read_to_end(&mut start);
    read.map_err(|error| Error::invalid(error.to_string()))?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(input))))
}

fn binary_format(extension: Option<&str>, start: &[u8]) -> Result<Option<Format>> {
    let refuse = |cause| Err(Error::invalid(cause));
    match (start, extension) {
        ([b'P', b'A', b'R', b'1', ..], _) | (_, Some("parquet")) => Ok(Some(Format::Parquet)),
        ([b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..], _) => {
            Ok(Some(Format::Arrow))
        }
        ([b'P', b'K', 3, 4, ..], _) => {
            refuse("it is a zip archive or a workbook; unpack it, or save it as CSV")
        }
        ([0xd0, 0xcf, 0x11, 0xe0, ..], _) => refuse("it is a workbook; save it as CSV"),
        _ if start.get(257..262) == Some(b"ustar") && start.contains(&0) => {
            refuse("it is a tar archive; unpack it")
        }
        (_, Some("arrow" | "arrows" | "feather")) => Ok(Some(Format::Arrow)),
        _ => Ok(None),
    }
}

fn text_format(extension: Option<&str>, start: &[u8]) -> Format {
    match (extension, first_line(start)) {
        (Some("csv" | "tsv"), _) => Format::Csv,
        (Some("ndjson" | "jsonl"), _) => Format::Ndjson,
        // Read one object per line as NDJSON, so that a malformed line loses only its own record.
        (_, line @ [b'{', ..]) if serde_json::from_slice::<serde::de::IgnoredAny>(line).is_ok() => {
            Format::Ndjson
        }
        (Some("json"), _) | (_, [b'{' | b'[', ..]) => Format::Json,
        _ => Format::Csv,
    }
}
