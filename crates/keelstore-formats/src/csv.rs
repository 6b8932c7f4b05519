//! The records and cells of CSV. An unquoted empty cell is NULL and `""` is empty text, so the
//! reader must tell how each cell was written.

mod layout;

use std::borrow::Cow;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use crate::text::utf8;
pub(crate) use layout::{LOOK_BYTES, Layout};

/// Finds records and their cells, as they were written.
pub(crate) struct CsvRecords<'i> {
    input: &'i [u8],
    at: usize,
    reader: Reader,
    /// Whether the header has a space after every delimiter.
    is_spaced: bool,
    pub cells: Vec<&'i [u8]>,
}

impl<'i> CsvRecords<'i> {
    fn new(input: &'i [u8], at: usize, delimiter: u8) -> Self {
        let reader = ReaderBuilder::new().delimiter(delimiter).build();
        Self { input, at, reader, cells: Vec::new(), is_spaced: false }
    }

    /// How much of the input has been read.
    pub fn offset(&self) -> usize {
        self.at
    }

    /// Returns the next record, without its line ending. Blank lines are skipped.
    pub fn next_record(&mut self) -> Option<&'i [u8]> {
        self.cells.clear();
        let blank = self.input[self.at..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let record_start = self.at + blank;
        let mut cell_start = record_start;
        // Only the cell boundaries are needed, because most cells can be borrowed from the input.
        let mut unused = [0; 512];
        loop {
            let (result, read, _) = self.reader.read_field(&self.input[self.at..], &mut unused);
            self.at += read;
            match result {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                ReadFieldResult::End => return None,
                ReadFieldResult::Field { record_end } => {
                    // The cell ends before its delimiter or line end, or with the input.
                    let end = if read == 0 { self.at } else { self.at - 1 };
                    self.cells.push(&self.input[cell_start..end]);
                    cell_start = self.at;
                    if record_end {
                        return Some(&self.input[record_start..end]);
                    }
                }
            }
        }
    }

    /// Returns the next record that has a non-blank or quoted cell. Other records are skipped.
    pub fn next_filled(&mut self) -> Option<&'i [u8]> {
        loop {
            let record = self.next_record()?;
            if self.cells.iter().all(|cell| cell.trim_ascii().is_empty()) {
                continue;
            }
            if self.is_spaced && self.has_spaces() {
                self.cells[1..].iter_mut().for_each(|cell| *cell = cell.get(1..).unwrap_or(cell));
            }
            return Some(record);
        }
    }

    fn has_spaces(&self) -> bool {
        self.cells[1..].iter().all(|cell| matches!(cell, [] | [b' ', ..]))
    }

    /// Whether a quote was left open, and so swallowed the rest of the input.
    pub fn ends_inside_quotes(&self) -> bool {
        let open = |cell: &&[u8]| {
            cell.starts_with(b"\"") && memchr::memchr_iter(b'"', cell).count() % 2 == 1
        };
        self.at == self.input.len() && self.cells.last().is_some_and(open)
    }
}

/// A cell's text, and whether it was quoted.
pub(crate) fn unquote(cell: &[u8]) -> Result<(Cow<'_, str>, bool), String> {
    let text = utf8(cell)?;
    let Some(rest) = text.strip_prefix('"') else { return Ok((text.into(), false)) };
    match rest.strip_suffix('"') {
        Some(inner) if !inner.contains('"') => Ok((inner.into(), true)),
        Some(inner) if !inner.replace("\"\"", "").contains('"') => {
            Ok((inner.replace("\"\"", "\"").into(), true))
        }
        _ => Err("text follows a closing quote; a quote inside quotes is written twice".to_owned()),
    }
}

/// Returns a cell's text, or `None` for NULL. An unquoted cell is NULL if it is empty or equals
/// `null`.
#[inline]
pub(crate) fn value<'i>(
    cell: &'i [u8],
    null: Option<&str>,
) -> Result<Option<Cow<'i, str>>, String> {
    let (text, is_quoted) = unquote(cell)?;
    Ok(Some(text).filter(|text| is_quoted || !text.is_empty() && null != Some(text)))
}

/// The error message for a cell under a column that has no name in the header.
pub(crate) fn nameless_cell(nth: usize) -> String {
    format!(
        "cell {} has no name in the header; the option unknown_fields = 'ignore' leaves it out",
        nth + 1
    )
}
