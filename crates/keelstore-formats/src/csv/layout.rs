//! Finds a CSV file's delimiter and its header.
//!
//! The header is the record that names the most of the table's columns, under whichever delimiter.
//! Records above it are skipped only if they look like titles, so that no data is silently lost.
//! Otherwise the first record is taken as the header, and its names are refused.

use std::cmp::Reverse;
use std::collections::HashSet;

use keelstore_core::{Error, Result};

use super::{CsvRecords, unquote};
use crate::{InputOptions, loose_name};

/// Detection looks at no more than this many bytes and `LOOK_RECORDS` records, so every piece of a
/// file gets the same layout as the first.
pub(crate) const LOOK_BYTES: usize = 1 << 20;
const LOOK_RECORDS: usize = 30;
const DELIMITERS: [u8; 4] = *b",\t;|";

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub delimiter: u8,
    /// Where the header begins.
    start: usize,
}

/// A possible header: one record, split with one of the possible delimiters.
struct Candidate {
    layout: Layout,
    cells: usize,
    filled: usize,
    /// How many of its cells name a column.
    named: usize,
    /// Whether its non-empty cells all come first, and its first cell is not a number.
    may_be_a_title: bool,
    opens_with_a_number: bool,
    has_a_number: bool,
    is_above_a_blank: bool,
}

/// Whether the record that ends at offset `end` is followed by a blank line or an empty row.
fn is_above_a_blank(text: &[u8], end: usize, delimiter: u8) -> bool {
    let rest = &text[text[..end].trim_ascii_end().len()..];
    let gap = rest.iter().take_while(|byte| byte.is_ascii_whitespace() || **byte == delimiter);
    [b'\n', b'\r'].iter().any(|end| gap.clone().filter(|byte| *byte == end).count() > 1)
}

fn candidates(
    text: &[u8],
    from: Layout,
    names: &HashSet<String>,
) -> impl Iterator<Item = Candidate> {
    let mut records = CsvRecords::new(text, from.start, from.delimiter);
    let next = move || {
        let start = records.offset();
        records.next_filled()?;
        let cells = records.cells.iter().map(|cell| unquote(cell.trim_ascii()));
        let cells: Vec<_> = cells.map(|cell| cell.map_or("?".into(), |(text, _)| text)).collect();
        let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
        let opens_with_a_number = cells[0].parse::<i64>().is_ok();
        Some(Candidate {
            layout: Layout { start, ..from },
            cells: cells.len(),
            filled,
            named: cells.iter().filter(|cell| names.contains(&loose_name(cell))).count(),
            may_be_a_title: !opens_with_a_number && cells[filled..].iter().all(|it| it.is_empty()),
            opens_with_a_number,
            has_a_number: cells.iter().any(|cell| cell.parse::<i64>().is_ok()),
            is_above_a_blank: is_above_a_blank(
                text,
                records.offset().min(text.len()),
                from.delimiter,
            ),
        })
    };
    std::iter::from_fn(next).take(LOOK_RECORDS)
}

/// Finds the header when no cell names a column: it is the first record that is followed mostly by
/// records of the same width.
fn by_shape(records: &[Candidate]) -> Option<&Candidate> {
    let heads = |(nth, record): &(usize, &Candidate)| {
        let below = &records[nth + 1..];
        let alike = below.iter().filter(|it| it.cells == record.cells).count();
        let is_a_title = record.may_be_a_title && below.iter().any(|it| it.filled > record.filled);
        record.cells > 1 && !is_a_title && 4 * alike >= 3 * below.len() && (alike > 0 || *nth == 0)
    };
    let (nth, header) = records.iter().enumerate().find(heads)?;
    Some(header).filter(|header| nth == 0 || !header.has_a_number)
}

/// Where the next line begins.
fn after_line(text: &[u8], at: usize) -> usize {
    match memchr::memchr2(b'\n', b'\r', &text[at..]).map(|len| at + len) {
        Some(end) if text[end..].starts_with(b"\r\n") => end + 2,
        Some(end) => end + 1,
        None => text.len(),
    }
}

impl Layout {
    pub fn find<'n>(
        text: &[u8],
        options: &InputOptions,
        columns: impl Iterator<Item = &'n str>,
    ) -> Self {
        let mut start = (0..options.skip_lines.unwrap_or(0)).fold(0, |at, _| after_line(text, at));
        let mut given = options.delimiter;
        // Excel declares the delimiter in a line such as `sep=;`.
        if let [b's', b'e', b'p', b'=', own @ (b'\t' | b' '..=b'~'), b'\r' | b'\n', ..] =
            text[start..]
        {
            (given, start) = (given.or(Some(own)), after_line(text, start));
        }
        let text = &text[..text.len().min(start + LOOK_BYTES)];
        let names: HashSet<_> = columns.chain(["_op"]).map(loose_name).collect();
        let mut readings = Vec::new();
        for &delimiter in given.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref) {
            let mut records = candidates(text, Self { delimiter, start }, &names).peekable();
            if let Some(first) = records.next_if(|it| it.cells > 1 && it.named == it.cells) {
                return first.layout;
            }
            readings.push(records.collect::<Vec<_>>());
        }
        if options.skip_lines.is_some() {
            readings.iter_mut().for_each(|records| records.truncate(1));
        }
        let all = || readings.iter().flatten();
        let rank = |it: &&Candidate| (Reverse(it.named), it.layout.start, Reverse(it.cells));
        let best = all().filter(|it| it.named > 0).min_by_key(rank);
        let best = best.or_else(|| readings.iter().filter_map(|it| by_shape(it)).min_by_key(rank));
        let Some(best) = best else { return Self { delimiter: given.unwrap_or(b','), start } };
        let is_a_title = |it: &Candidate| {
            // If no column name matched, a shorter record could be a header with a missing name, so
            // it counts as a title only if it stands apart.
            let stands_apart = it.is_above_a_blank || 2 * it.filled < best.filled;
            it.filled < best.filled
                && if best.named > 0 {
                    !it.opens_with_a_number
                } else {
                    it.may_be_a_title && stands_apart
                }
        };
        let mut own = all().filter(|it| it.layout.delimiter == best.layout.delimiter);
        own.find(|it| !is_a_title(it)).unwrap_or(best).layout
    }

    /// Returns another delimiter that also splits the header and the first records into equal
    /// numbers of cells, if there is one.
    pub fn rival(self, text: &[u8]) -> Option<u8> {
        let (names, mut others) = (HashSet::new(), DELIMITERS.into_iter());
        others.find(|&delimiter| {
            let mut widths =
                candidates(text, Self { delimiter, ..self }, &names).map(|it| it.cells);
            delimiter != self.delimiter
                && widths.next().is_some_and(|first| first > 1 && widths.all(|it| it == first))
        })
    }

    /// The records below the header.
    pub fn records(self, text: &[u8]) -> CsvRecords<'_> {
        let mut records = CsvRecords::new(text, self.start.min(text.len()), self.delimiter);
        records.is_spaced = records.next_filled().is_some() && records.has_spaces();
        records
    }

    /// Returns the names in the header. The list is empty if the input has no records.
    pub fn header(self, text: &[u8]) -> Result<Vec<String>> {
        let name = |cell: &&[u8]| match unquote(cell.trim_ascii())? {
            (name, true) => Ok(name.into_owned()),
            _ => Ok(unquote(cell)?.0.into_owned()),
        };
        let names: Result<_, String> = self.records(text).cells.iter().map(name).collect();
        names.map_err(|cause| Error::invalid(cause).at("the CSV header"))
    }
}
