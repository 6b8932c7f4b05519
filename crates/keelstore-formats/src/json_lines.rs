//! Tells whether JSON records lie one on each line, so that they can be cut and skipped by lines.

use jiter::Jiter;

pub(crate) fn first_line(text: &[u8]) -> &[u8] {
    let text = text.trim_ascii_start();
    text[..memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len())].trim_ascii_end()
}

/// Whether input that was declared as NDJSON is really an array of records, or has a first record
/// that spans several lines.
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
