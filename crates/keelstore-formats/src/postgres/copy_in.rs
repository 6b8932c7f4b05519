//! Reads the data of COPY … FROM STDIN into text columns. The client may split the data into
//! messages at any byte.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringViewBuilder};

use keelstore_core::limits::ROW_BYTES_MAX;
use keelstore_core::{Column, Error, Result, SqlState};

use super::copy::{END_MARK, ESCAPES, SIGNATURE};
use super::{CopyFormat, CopyStyle, Type, binary_as_text, wire_type};

const BATCH_CELLS_MAX: usize = 1 << 20;
const BATCH_BYTES_MAX: usize = 16 << 20;

/// The cells of one record. A NULL cell is `None`.
type Record<'a> = Vec<Option<Cow<'a, [u8]>>>;

enum Found {
    /// A complete record of this many bytes.
    Record(usize),
    /// The mark that ends the data.
    End,
    Incomplete,
}

pub struct CopyReader {
    format: CopyFormat,
    columns: Vec<(String, Type)>,

    input: Vec<u8>,
    has_begun: bool,
    has_ended: bool,
    records: u64,
}

impl CopyReader {
    pub fn new<'a>(format: CopyFormat, columns: impl Iterator<Item = &'a Column>) -> Self {
        Self {
            columns: columns.map(|column| (column.name.clone(), wire_type(&column.ty))).collect(),

            input: Vec::new(),
            has_begun: false,
            has_ended: false,
            records: 0,
            format,
        }
    }

    pub fn style(&self) -> CopyStyle {
        self.format.style
    }

    pub fn width(&self) -> usize {
        self.columns.len()
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    pub fn unread_bytes(&self) -> usize {
        self.input.len()
    }

    /// Returns a batch of the complete records received so far, or `None` if there are none. The
    /// batch is limited in size, so more may remain. `is_last` means that no more input will be
    /// added.
    pub fn next_batch(&mut self, is_last: bool) -> Result<Option<RecordBatch>> {
        let mut input = std::mem::take(&mut self.input);
        if is_last
            && self.format.style != CopyStyle::Binary
            && input.last().is_some_and(|last| !b"\r\n".contains(last))
        {
            input.push(b'\n');
        }
        let mark = input.strip_prefix(b"\xef\xbb\xbf").filter(|_| !self.has_begun);
        let mut rest = mark.unwrap_or(&input);
        let batch = self.read(&mut rest, is_last);
        self.input = rest.to_vec();
        batch.map_err(|error| {
            error.or_state(SqlState::DataException).at(format_args!("record {}", self.records + 1))
        })
    }

    fn read(&mut self, rest: &mut &[u8], is_last: bool) -> Result<Option<RecordBatch>> {
        let mut builders: Vec<_> = self.columns.iter().map(|_| StringViewBuilder::new()).collect();
        let (first, mut bytes, mut cells) = (self.records, 0, Record::new());
        while !rest.is_empty()
            && bytes < BATCH_BYTES_MAX
            && ((self.records - first) as usize * builders.len()) < BATCH_CELLS_MAX
        {
            if self.has_ended && rest.trim_ascii_start().is_empty() {
                // This is the end marker's line ending, which may arrive in a later message.
                *rest = &[];
                break;
            } else if self.has_ended {
                return Err(Error::invalid("it follows the mark that ends the data"));
            }
            cells.clear();
            let found = match self.format.style {
                CopyStyle::Binary if !self.has_begun => binary_header(rest)?,
                CopyStyle::Binary => self.binary_record(rest, &mut cells)?,
                CopyStyle::Text => self.text_record(rest, &mut cells)?,
                CopyStyle::Csv => self.csv_record(rest, is_last, &mut cells)?,
            };
            let len = match found {
                Found::Record(len) => len,
                Found::End => {
                    self.has_ended = true;
                    let mark =
                        if self.format.style == CopyStyle::Binary { 2 } else { END_MARK.len() };
                    *rest = &rest[mark..];
                    continue;
                }
                Found::Incomplete if is_last => {
                    return Err(Error::invalid("it is cut short, or a quote is never closed"));
                }
                // Allow twice the row limit, because one byte can take two in text form.
                Found::Incomplete if rest.len() > 2 * ROW_BYTES_MAX => {
                    return Err(Error::too_large("it is past the record limit of 16 MiB"));
                }
                Found::Incomplete => break,
            };
            *rest = &rest[len..];
            let is_header = self.format.has_header || self.format.style == CopyStyle::Binary;
            if std::mem::replace(&mut self.has_begun, true) || !is_header {
                bytes += self.append(&cells, &mut builders)?;
                self.records += 1;
            }
        }
        let columns = self.columns.iter().zip(&mut builders);
        let columns = columns.map(|((name, _), cells)| (name, Arc::new(cells.finish()) as _, true));
        let batch = || RecordBatch::try_from_iter_with_nullable(columns);
        Ok((self.records > first).then(batch).transpose()?)
    }

    /// Appends one record to the builders, and returns the size of its text in bytes.
    fn append(&self, cells: &Record, builders: &mut [StringViewBuilder]) -> Result<usize> {
        let (count, width, mut bytes) = (cells.len(), builders.len(), 0);
        if count != width {
            return Err(SqlState::BadCopyFileFormat
                .error(format!("it has {count} cells for {width} columns")));
        }
        for ((cell, builder), (name, ty)) in cells.iter().zip(builders).zip(&self.columns) {
            let text = cell.as_ref().map(|cell| match self.format.style {
                CopyStyle::Binary => binary_as_text(ty, cell),
                _ => str::from_utf8(cell).map(Cow::from).map_err(|_| "it is not UTF-8".to_owned()),
            });
            let text =
                text.transpose().map_err(|e| Error::invalid(format!("column {name:?}: {e}")))?;
            bytes += text.as_ref().map_or(0, |text| text.len());
            builder.append_option(text);
        }
        Ok(bytes)
    }

    /// Adds a cell to a record. The number of cells is limited, so that a line of only delimiters
    /// cannot take unbounded memory.
    fn push<'a>(&self, cells: &mut Record<'a>, cell: Option<Cow<'a, [u8]>>) -> Result<()> {
        let width = self.columns.len();
        if cells.len() == width + keelstore_core::limits::COLUMNS_MAX {
            return Err(Error::invalid(format!("it has far more cells than the {width} columns")));
        }
        cells.push(cell);
        Ok(())
    }

    fn text_record<'a>(&self, input: &'a [u8], cells: &mut Record<'a>) -> Result<Found> {
        let (mut start, mut at) = (0, 0);
        while let Some(next) = input
            .get(at..)
            .and_then(|rest| memchr::memchr3(self.format.delimiter, b'\n', b'\\', rest))
        {
            at += next;
            if input[at] == b'\\' {
                at += 2;
                continue;
            }
            let (mut cell, is_last) = (&input[start..at], input[at] == b'\n');
            if is_last && !cell.ends_with(b"\\\r") {
                cell = cell.strip_suffix(b"\r").unwrap_or(cell);
            }
            if is_last && start == 0 && cell == END_MARK.as_bytes() {
                return Ok(Found::End);
            }
            self.push(cells, (cell != self.format.null.as_bytes()).then(|| unescape(cell)))?;
            (start, at) = (at + 1, at + 1);
            if is_last {
                return Ok(Found::Record(at));
            }
        }
        Ok(Found::Incomplete)
    }

    /// PostgreSQL's CSV is not what CSV libraries read. A quote may open anywhere in a cell, and the
    /// escape character is special only within quotes, before a quote or itself.
    fn csv_record<'a>(
        &self,
        input: &'a [u8],
        is_last: bool,
        cells: &mut Record<'a>,
    ) -> Result<Found> {
        let CopyFormat { delimiter, quote, escape, .. } = self.format;
        let (mut start, mut at, mut is_in_quotes) = (0, 0, false);
        // The text of the current cell, once it has had a quote.
        let mut unquoted = None::<Vec<u8>>;
        while let Some(&byte) = input.get(at) {
            at += 1;
            if is_in_quotes
                && byte == escape
                && let Some(&next) = input.get(at)
                && [quote, escape].contains(&next)
            {
                unquoted.get_or_insert_default().push(next);
                at += 1;
            } else if byte == quote {
                unquoted.get_or_insert_with(|| input[start..at - 1].to_vec());
                is_in_quotes = !is_in_quotes;
            } else if !is_in_quotes && [delimiter, b'\n', b'\r'].contains(&byte) {
                let raw = &input[start..at - 1];
                if byte != delimiter && start == 0 && raw == END_MARK.as_bytes() {
                    return Ok(Found::End);
                }
                let plain = (raw != self.format.null.as_bytes()).then_some(Cow::Borrowed(raw));
                self.push(cells, unquoted.take().map(Cow::Owned).or(plain))?;
                start = at;
                match &input[at - 1..] {
                    _ if byte == delimiter => {}
                    [b'\r', b'\n', ..] => return Ok(Found::Record(at + 1)),
                    [b'\r'] if !is_last => break,
                    _ => return Ok(Found::Record(at)),
                }
            } else if let Some(text) = &mut unquoted {
                text.push(byte);
            }
        }
        Ok(Found::Incomplete)
    }

    fn binary_record<'a>(&self, input: &'a [u8], cells: &mut Record<'a>) -> Result<Found> {
        let Some((count, mut rest)) = input.split_first_chunk() else {
            return Ok(Found::Incomplete);
        };
        let Ok(count) = u16::try_from(i16::from_be_bytes(*count)) else { return Ok(Found::End) };
        for _ in 0..count {
            let Some((len, after)) = rest.split_first_chunk() else { return Ok(Found::Incomplete) };
            rest = after;
            match usize::try_from(i32::from_be_bytes(*len)).map(|len| rest.split_off(..len)) {
                Ok(None) => return Ok(Found::Incomplete),
                cell => self.push(cells, cell.ok().flatten().map(Cow::Borrowed))?,
            }
        }
        Ok(Found::Record(input.len() - rest.len()))
    }
}

/// Reads the binary format's header: the signature, the flags, and an extension with its length.
fn binary_header(input: &[u8]) -> Result<Found> {
    let Some((header, rest)) = input.split_first_chunk::<19>() else {
        return Ok(Found::Incomplete);
    };
    if !header.starts_with(SIGNATURE) || header[11..13] != [0, 0] {
        return Err(Error::invalid("the data does not start as COPY's binary format does"));
    }
    let extension = u32::from_be_bytes([header[15], header[16], header[17], header[18]]) as usize;
    Ok(if rest.len() < extension { Found::Incomplete } else { Found::Record(19 + extension) })
}

pub(super) fn unescape(mut cell: &[u8]) -> Cow<'_, [u8]> {
    if !cell.contains(&b'\\') {
        return cell.into();
    }
    let mut plain = Vec::with_capacity(cell.len());
    while let Some(&byte) = cell.split_off_first() {
        let (radix, digits) = match cell {
            _ if byte != b'\\' => {
                plain.push(byte);
                continue;
            }
            [b'x', digit, ..] if digit.is_ascii_hexdigit() => {
                cell = &cell[1..];
                (16, 2)
            }
            _ => (8, 3),
        };
        let digits = cell.iter().take(digits).map_while(|&digit| char::from(digit).to_digit(radix));
        let (len, value) = digits.fold((0, 0), |(len, sum), digit| (len + 1, sum * radix + digit));
        cell = &cell[len..];
        if len > 0 {
            plain.push(value as u8);
        } else if let Some(&next) = cell.split_off_first() {
            plain.push(ESCAPES.iter().find(|(letter, _)| *letter == next).map_or(next, |it| it.1));
        }
    }
    plain.into()
}
