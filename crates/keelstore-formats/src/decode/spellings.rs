//! A fast path for JSON objects that are spelled like earlier ones. It does not parse field names.
//!
//! A *lead* is the text between one value and the next, such as `,"price":`. The full parser
//! validates each lead once, and from then on comparing bytes is enough. On anything unfamiliar, or
//! any error, the record falls back to the full parser.

use std::collections::HashMap;

use keelstore_core::{Column, ColumnType};

use super::fields::Target;
use crate::Raw;
use crate::convert::JsonReader;

const FIELDS_MAX: usize = 2048;
const LEADS_AFTER_A_FIELD_MAX: usize = 16;
const LEAD_BYTES_MAX: usize = 300;

pub(super) enum Cell<'i> {
    /// An integer that is known to fit its column.
    Integer(i64),
    Other(Raw<'i>),
}

pub(super) struct Field {
    pub name: String,
    pub target: Target,
}

#[derive(Default)]
pub(super) struct Spellings {
    pub fields: Vec<Field>,
    numbers: HashMap<String, usize>,
    /// The known leads, each with the field that it names. Item 0 is for the start of a record, and
    /// item `n + 1` is for what follows field `n`.
    leads: Vec<Vec<(Box<[u8]>, usize)>>,
}

impl Spellings {
    /// Remembers a lead that follows the field `after`. Returns the number of the field that the
    /// lead names, or `None` if a limit is reached.
    pub fn learn(
        &mut self,
        after: Option<usize>,
        lead: &[u8],
        name: &str,
        target: Target,
    ) -> Option<usize> {
        let number = match self.numbers.get(name) {
            _ if lead.len() > LEAD_BYTES_MAX => return None,
            Some(&number) => number,
            None if self.fields.len() == FIELDS_MAX => return None,
            None => {
                self.numbers.insert(name.to_owned(), self.fields.len());
                self.fields.push(Field { name: name.to_owned(), target });
                self.leads.resize(self.fields.len() + 1, Vec::new());
                self.fields.len() - 1
            }
        };
        let leads = &mut self.leads[after.map_or(0, |field| field + 1)];
        if leads.len() < LEADS_AFTER_A_FIELD_MAX && leads.iter().all(|(known, _)| **known != *lead)
        {
            leads.push((lead.into(), number));
        }
        Some(number)
    }

    /// Appends the record's cells to `cells`, each with its field number. Returns `None` if the
    /// record needs the full parser.
    #[inline]
    pub fn read<'i>(
        &self,
        columns: &[Column],
        mut rest: &'i str,
        cells: &mut Vec<(usize, Cell<'i>)>,
    ) -> Option<()> {
        let mut leads = self.leads.first()?;
        loop {
            let Some((lead, field)) =
                leads.iter().find(|(lead, _)| rest.as_bytes().starts_with(lead))
            else {
                let is_end = rest.trim_matches([' ', '\n', '\r', '\t']) == "}" && !cells.is_empty();
                return is_end.then_some(());
            };
            rest = &rest[lead.len()..];
            let ty = self.fields[*field].target.json_type(columns);
            let (cell, len) =
                integer(rest, ty).or_else(|| plain_text(rest, ty)).or_else(|| any(rest, ty))?;
            cells.push((*field, cell));
            (rest, leads) = (&rest[len..], &self.leads[field + 1]);
        }
    }
}

#[inline]
fn integer(rest: &str, ty: &ColumnType) -> Option<(Cell<'static>, usize)> {
    let greatest = match ty {
        ColumnType::SmallInt => i16::MAX as u64,
        ColumnType::Int => i32::MAX as u64,
        ColumnType::BigInt => i64::MAX as u64,
        _ => return None,
    };
    let unsigned = rest.strip_prefix('-').unwrap_or(rest).as_bytes();
    let (mut value, mut len) = (0_u64, 0);
    while let digit @ b'0'..=b'9' = *unsigned.get(len)? {
        (value, len) = (value.wrapping_mul(10).wrapping_add((digit - b'0').into()), len + 1);
    }
    let is_plain = (1..20).contains(&len)
        && (unsigned[0] != b'0' || len == 1)
        && !matches!(unsigned[len], b'.' | b'e' | b'E');
    let sign = rest.len() - unsigned.len();
    let signed = || if sign == 0 { value as i64 } else { -(value as i64) };
    (is_plain && value <= greatest).then(|| (Cell::Integer(signed()), sign + len))
}

/// Reads a string that has no escapes, scanning eight bytes at a time.
#[inline]
fn plain_text<'i>(rest: &'i str, ty: &ColumnType) -> Option<(Cell<'i>, usize)> {
    const ONES: u64 = u64::MAX / 255;
    let inside = rest.strip_prefix('"').filter(|_| !ty.is_json())?;
    let below = |word: u64, byte: u8| word.wrapping_sub(ONES * u64::from(byte)) & !word & ONES << 7;
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let (words, tail) = inside.as_bytes().as_chunks();
    let in_words = words.iter().enumerate().find_map(|(nth, word)| {
        let word = u64::from_le_bytes(*word);
        // Only the lowest set bit of `marks` is reliable, and only that bit is used.
        let marks = below(word, b' ') | equal(word, b'"') | equal(word, b'\\');
        (marks != 0).then(|| 8 * nth + marks.trailing_zeros() as usize / 8)
    });
    let in_tail = || tail.iter().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\'));
    let len = in_words.or_else(|| Some(8 * words.len() + in_tail()?))?;
    (inside.as_bytes()[len] == b'"')
        .then(|| (Cell::Other(Raw::Text(inside[..len].into())), len + 2))
}

fn any<'i>(rest: &'i str, ty: &ColumnType) -> Option<(Cell<'i>, usize)> {
    let mut reader = JsonReader::new(rest);
    let raw = reader.jiter.peek().and_then(|peek| reader.value(peek, ty)).ok()?;
    Some((Cell::Other(raw), reader.jiter.current_index()))
}
