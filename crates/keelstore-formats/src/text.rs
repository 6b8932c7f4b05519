//! Users' text as UTF-8. A byte-order mark says what else it is, or the option `encoding` does.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, Result};

use crate::request_too_large;

pub(crate) fn encoding_named(name: &str) -> Result<&'static Encoding> {
    // The web reads these as windows-1252, but what claims to be ASCII and is not is mostly UTF-8.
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

/// Its last character may be cut short.
fn shows_utf8(start: &[u8]) -> bool {
    match str::from_utf8(start) {
        Ok(text) => !text.is_ascii(),
        Err(error) => error.error_len().is_none() && !start[..error.valid_up_to()].is_ascii(),
    }
}

/// The encoding of an input that starts so, and the length of its byte-order mark.
fn encoding_of(start: &[u8], given: Option<&str>) -> Result<(&'static Encoding, usize)> {
    Ok(match (start, Encoding::for_bom(start), given) {
        ([0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..], ..) => {
            return Err(Error::invalid("the input is UTF-32; save it as UTF-8"));
        }
        (_, Some(marked), _) => marked,
        (_, _, Some(given)) => match encoding_named(given)? {
            // Any bytes are valid in these, so nothing else would show the mistake.
            named if named.is_single_byte() && shows_utf8(start) => {
                let name = named.name();
                return Err(Error::invalid(format!(
                    "the input reads as UTF-8, which {name} would garble; leave out its encoding"
                )));
            }
            named => (named, 0),
        },
        ([1..=0xFF, 0, 1..=0xFF, 0, ..], ..) => (UTF_16LE, 0),
        ([0, 1..=0xFF, 0, 1..=0xFF, ..], ..) => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    })
}

/// Fails at what its encoding does not allow, where the library's readers would replace it.
struct Transcoded<R> {
    input: BufReader<R>,
    /// `None` after the end.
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

/// `start` is the input's first bytes. UTF-8 passes unchecked, so that a bad byte in it costs only
/// its own record.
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

/// A request's whole body.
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
