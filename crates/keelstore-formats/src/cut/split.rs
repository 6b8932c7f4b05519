//! Finds records within a piece, so that a load can go on in a file that has grown.

use super::{Cutting, Piece};
use crate::Format;
use crate::csv::Layout;

use crate::json_lines::is_not_in_lines;

impl Piece {
    fn is_in_lines(&self) -> bool {
        self.format == Format::Csv || self.format == Format::Ndjson && !is_not_in_lines(&self.bytes)
    }

    /// For a piece in lines, where its header ends, and where its first `records` records do.
    fn ends(&self, cutting: &Cutting, records: u64) -> Option<(usize, usize)> {
        let bytes = &self.bytes[..];
        if self.format == Format::Csv {
            let layout =
                Layout::find(bytes, &cutting.options, cutting.columns.iter().map(String::as_str));
            let mut all = layout.records(bytes);
            let header_end = all.offset();
            (0..records).try_for_each(|_| all.next_filled().map(drop))?;
            return Some((header_end, all.offset()));
        }
        let mut start = 0;
        let ends = memchr::memchr2_iter(b'\n', b'\r', bytes).chain([bytes.len()]);
        let mut ends = ends.filter(|end| {
            !bytes[std::mem::replace(&mut start, *end)..*end].trim_ascii().is_empty()
        });
        Some((0, ends.nth(usize::try_from(records.checked_sub(1)?).ok()?)?))
    }

    /// Drops the empty lines and the line end after the last record, which a file may gain later.
    pub fn trim_end(&mut self) {
        if self.is_in_lines() {
            while self.bytes.pop_if(|byte| b"\r\n".contains(byte)).is_some() {}
        }
    }

    /// Splits CSV or NDJSON after this many records. Returns `None` for other formats, and if the
    /// piece has fewer records.
    pub fn split(&self, cutting: &Cutting, records: u64) -> Option<[Self; 2]> {
        let (header_end, end) = self.is_in_lines().then(|| self.ends(cutting, records))??;
        let parts =
            [self.bytes[..end].to_vec(), [&self.bytes[..header_end], &self.bytes[end..]].concat()];
        Some(parts.map(|bytes| Self { format: self.format, bytes }))
    }
}
