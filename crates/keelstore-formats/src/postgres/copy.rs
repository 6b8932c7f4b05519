//! The three formats of COPY, and rows written in them.

use std::borrow::Cow;

use arrow::datatypes::Schema;
use bytes::{BufMut, BytesMut};
use keelstore_core::{Error, Result};

use super::Cells;
use crate::choose;

pub(super) const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
/// The end-of-data marker, which stands on a line of its own.
pub(super) const END_MARK: &str = "\\.";
/// In the text format each letter, after a backslash, stands for its byte.
pub(super) const ESCAPES: [(u8, u8); 6] =
    [(b'b', 8), (b'f', 12), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t'), (b'v', 11)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyStyle {
    Text,
    Csv,
    Binary,
}

#[derive(Clone, Debug)]
pub struct CopyFormat {
    pub style: CopyStyle,
    pub(super) delimiter: u8,
    pub(super) quote: u8,
    pub(super) escape: u8,
    pub(super) null: String,
    pub(super) has_header: bool,
}

impl CopyFormat {
    /// Builds the format from COPY's options, whose names must be in lower case.
    pub fn new(options: &[(String, String)]) -> Result<Self> {
        const NAMES: [&str; 7] =
            ["format", "delimiter", "null", "header", "quote", "escape", "encoding"];
        if let Some((name, _)) = options.iter().find(|(name, _)| !NAMES.contains(&name.as_str())) {
            let known = NAMES.join(", ");
            return Err(Error::invalid(format!(
                "there is no option {name:?} here; the options are {known}"
            )));
        }
        let given = |name: &str| options.iter().rfind(|it| it.0 == name).map(|it| it.1.as_str());
        let styles =
            [("text", CopyStyle::Text), ("csv", CopyStyle::Csv), ("binary", CopyStyle::Binary)];
        let style = choose("FORMAT", given("format").unwrap_or("text"), &styles)?;
        choose("ENCODING", given("encoding").unwrap_or("utf8"), &[("utf8", ()), ("utf-8", ())])?;
        let is_csv = style == CopyStyle::Csv;
        let byte = |name: &str, default| match given(name).map(str::as_bytes) {
            None => Ok(default),
            Some(_) if !is_csv && name != "delimiter" => {
                Err(Error::invalid(format!("{name} is an option of FORMAT csv")))
            }
            Some(&[byte]) if !b"\r\n".contains(&byte) => Ok(byte),
            Some(_) => Err(Error::invalid(format!("{name} takes one ASCII character"))),
        };
        let (delimiter, quote) =
            (byte("delimiter", if is_csv { b',' } else { b'\t' })?, byte("quote", b'"')?);
        let null = given("null").unwrap_or(if is_csv { "" } else { "\\N" }).to_owned();
        let is_taken = match is_csv {
            true => delimiter == quote || null.contains(char::from(quote)),
            false => delimiter.is_ascii_alphanumeric() || b"\\.".contains(&delimiter),
        };
        if is_taken || null.contains([char::from(delimiter), '\r', '\n']) {
            return Err(Error::invalid("with this delimiter, quote and null, cells are ambiguous"));
        }
        let flags = [
            ("true", true),
            ("on", true),
            ("1", true),
            ("false", false),
            ("off", false),
            ("0", false),
        ];
        let has_header = choose("HEADER", given("header").unwrap_or("false"), &flags)?;
        Ok(Self { style, delimiter, quote, escape: byte("escape", quote)?, null, has_header })
    }

    /// What comes before the first row.
    pub fn write_start(&self, schema: &Schema, out: &mut BytesMut) -> Result<()> {
        if self.style == CopyStyle::Binary {
            out.put_slice(SIGNATURE);
            // No flags, and no extension.
            out.put_u64(0);
        } else if self.has_header {
            self.write_line(schema.fields().iter().map(|it| Ok(Some(it.name().into()))), out)?;
        }
        Ok(())
    }

    pub fn write_row(&self, columns: &[Cells], row: usize, out: &mut BytesMut) -> Result<()> {
        if self.style != CopyStyle::Binary {
            return self.write_line(columns.iter().map(|column| column.text(row)), out);
        }
        out.put_i16(columns.len() as i16);
        columns.iter().try_for_each(|column| column.write(row, true, out))
    }

    pub fn write_end(&self, out: &mut BytesMut) {
        if self.style == CopyStyle::Binary {
            out.put_i16(-1);
        }
    }

    fn write_line<'a>(
        &self,
        cells: impl ExactSizeIterator<Item = Result<Option<Cow<'a, str>>>>,
        out: &mut BytesMut,
    ) -> Result<()> {
        let is_alone = cells.len() == 1;
        for (index, cell) in cells.enumerate() {
            if index > 0 {
                out.put_u8(self.delimiter);
            }
            match cell? {
                None => out.put_slice(self.null.as_bytes()),
                Some(text) if self.style == CopyStyle::Csv => self.write_csv(&text, is_alone, out),
                Some(text) => self.write_escaped(&text, out),
            }
        }
        out.put_u8(b'\n');
        Ok(())
    }

    fn write_csv(&self, text: &str, is_alone: bool, out: &mut BytesMut) {
        let is_special = |byte| [self.delimiter, self.quote, b'\r', b'\n'].contains(&byte);
        if text != self.null && !(is_alone && text == END_MARK) && !text.bytes().any(is_special) {
            return out.put_slice(text.as_bytes());
        }
        out.put_u8(self.quote);
        for byte in text.bytes() {
            if byte == self.quote || byte == self.escape {
                out.put_u8(self.escape);
            }
            out.put_u8(byte);
        }
        out.put_u8(self.quote);
    }

    fn write_escaped(&self, text: &str, out: &mut BytesMut) {
        for byte in text.bytes() {
            match ESCAPES.iter().find(|(_, meant)| *meant == byte) {
                Some(&(letter, _)) => out.put_slice(&[b'\\', letter]),
                None if byte == b'\\' || byte == self.delimiter => out.put_slice(&[b'\\', byte]),
                None => out.put_u8(byte),
            }
        }
    }
}
