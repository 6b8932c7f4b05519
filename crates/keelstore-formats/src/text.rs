//! Converts users' text to UTF-8. A byte-order mark or the `encoding` option says which encoding it
//! has.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, Result};

use crate::request_too_large;

pub(crate) fn encoding_named(name: &str) -> Result<&'static Encoding> {
    // The web standard treats these labels as windows-1252, but text that is wrongly labelled as
    // ASCII is usually UTF-8.
    if ["ascii", "us-ascii"].iter().any(|it| name.eq_ignore_ascii_case(it)) {
        return Ok(UTF_8);
    }
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
        Error::invalid(format!(
            "encoding cannot be {name:?}; it takes a name like 'utf-8', 'utf-16le', \
             'windows-1252' or 'shift_jis'"
        ))
    })
}

/// The encoding that the input's byte-order mark or the option names, and the length of that mark.
fn encoding_of(start: &[u8], given: Option<&str>) -> Result<(&'static Encoding, usize)> {
    let named = given.map_or(Ok(UTF_8), encoding_named)?;
    let (encoding, mark) = Encoding::for_bom(start).unwrap_or((named, 0));
    // No format starts with NULs, and a later error would not name this cause.
    let (text, _) = encoding.decode_without_bom_handling(&start[mark..start.len().min(mark + 256)]);
    let first_line = text.split(['\r', '\n']).next().unwrap_or_default();
    if first_line.matches('\0').count() > 1 || text.chars().take(2).any(|char| char == '\0') {
        return Err(Error::invalid(
            "the input has NUL bytes, as UTF-16 and UTF-32 do; give the option encoding, \
             as in 'utf-16le' or 'utf-16be', or save it as UTF-8",
        ));
    }
    Ok((encoding, mark))
}

/// A reader that converts text to UTF-8. It fails on invalid bytes, which the library's own readers
/// would replace.
struct Transcoded<R> {
    input: BufReader<R>,
    /// `None` once the input has ended.
    decoder: Option<Decoder>,
    bytes_read: u64,
    decoded: Cursor<Vec<u8>>,
}

impl<R: Read> Read for Transcoded<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.decoded.fill_buf()?.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let (input, mut text) = (self.input.fill_buf()?, vec![0; 16 << 10]);
            let is_last = input.is_empty();
            let (result, read, len) =
                decoder.decode_to_utf8_without_replacement(input, &mut text, is_last);
            self.input.consume(read);
            self.bytes_read += read as u64;
            if let DecoderResult::Malformed(..) = result {
                let (name, at) = (decoder.encoding().name(), self.bytes_read);
                return Err(io::Error::other(format!(
                    "near byte {at} it is not {name}; the option encoding names another"
                )));
            }
            self.decoder.take_if(|_| is_last);
            text.truncate(len);
            self.decoded = Cursor::new(text);
        }
        self.decoded.read(out)
    }
}

/// Returns a reader that converts the input to UTF-8. `start` is the input's first bytes. UTF-8
/// input is not validated here, so that an invalid byte loses only its own record.
pub(crate) fn reader<'a>(
    start: &[u8],
    mut input: impl Read + 'a,
    given: Option<&str>,
) -> Result<Box<dyn Read + 'a>> {
    let (encoding, mark) = encoding_of(start, given)?;
    input.read_exact(&mut [0; 3][..mark]).map_err(|error| Error::invalid(error.to_string()))?;
    if encoding == UTF_8 {
        return Ok(Box::new(input));
    }
    Ok(Box::new(Transcoded {
        input: BufReader::new(input),
        decoder: Some(encoding.new_decoder_without_bom_handling()),
        bytes_read: mark as u64,
        decoded: Cursor::default(),
    }))
}

pub(crate) fn is_utf8(input: &[u8], given: Option<&str>) -> bool {
    encoding_of(input, given).is_ok_and(|(encoding, _)| encoding == UTF_8)
}

/// Converts a request's whole body to UTF-8.
pub(crate) fn of<'i>(input: &'i [u8], given: Option<&str>) -> Result<Cow<'i, [u8]>> {
    let (encoding, mark) = encoding_of(input, given)?;
    if encoding == UTF_8 {
        return Ok(input[mark..].into());
    }
    let (mut text, mut reader) =
        (Vec::new(), reader(input, input, given)?.take(REQUEST_BYTES_MAX as u64 + 1));
    match reader.read_to_end(&mut text).map_err(|error| Error::invalid(error.to_string()))? {
        ..=REQUEST_BYTES_MAX => Ok(text.into()),
        _ => Err(request_too_large()),
    }
}

#[inline]
pub(crate) fn utf8(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|error| {
        format!(
            "byte {} is not UTF-8; for a file, the option encoding names another, like \
             'windows-1252'",
            error.valid_up_to() + 1
        )
    })
}

/// The start of a long text, for a message.
pub fn excerpt(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}
