//! Tells a user's file's compression and format, by its name and its first bytes.

use std::io::{Cursor, Read};

use jiter::Jiter;
use keelstore_core::{Error, Result};

use crate::csv::LOOK_BYTES;
use crate::{Compression, Cutting, Format, text};

/// Gives the file decompressed, and text as UTF-8.
pub(crate) fn open<'a>(
    name: &str,
    input: impl Read + 'a,
    Cutting { format: given, options, .. }: &Cutting,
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
    let (start, input) = peek(text::reader(&start, input, options.encoding.as_deref())?)?;
    let format = match (*given, text_format(extension, &start)) {
        (Some(Format::Json), found @ Format::Ndjson) | (None, found) => found,
        (Some(given), _) => given,
    };
    let is_whole = format == Format::Ndjson && is_not_in_lines(&start);
    Ok((if is_whole { Format::Json } else { format }, input))
}

/// Gives an input's first bytes, and the whole input again.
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

fn first_line(text: &[u8]) -> &[u8] {
    let text = text.trim_ascii_start();
    text[..memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len())].trim_ascii_end()
}

fn text_format(extension: Option<&str>, start: &[u8]) -> Format {
    match (extension, first_line(start)) {
        (Some("csv" | "tsv"), _) => Format::Csv,
        (Some("ndjson" | "jsonl"), _) => Format::Ndjson,
        // One object a line is read by lines, so that a malformed one costs only itself.
        (_, line @ [b'{', ..]) if serde_json::from_slice::<serde::de::IgnoredAny>(line).is_ok() => {
            Format::Ndjson
        }
        (Some("json"), _) | (_, [b'{' | b'[', ..]) => Format::Json,
        _ => Format::Csv,
    }
}

/// Whether what was given as NDJSON is an array of records, or has its first over several lines.
pub(crate) fn is_not_in_lines(text: &[u8]) -> bool {
    match (text.trim_ascii_start(), first_line(text)) {
        ([b'[', rest @ ..], _) => matches!(rest.trim_ascii_start(), [b'{' | b']', ..]),
        (_, [b'{', .., b'}']) => false,
        (text @ [b'{', ..], line) => {
            let mut parser = Jiter::new(text).with_allow_inf_nan();
            parser.next_skip().is_ok() && parser.current_index() > line.len()
        }
        _ => false,
    }
}
