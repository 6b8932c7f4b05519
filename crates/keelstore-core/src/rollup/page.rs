//! A page of a run: entries in the order of their keys. `docs/format.md` defines its bytes.

use std::ops::Range;

use arrow::buffer::ScalarBuffer;

use super::Amount;

/// Every so many entries, one has its whole key, so that a search can start there.
const RESTART_INTERVAL: u32 = 16;

fn write_number(out: &mut Vec<u8>, mut number: u128) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
fn read_number(bytes: &[u8], at: &mut usize) -> u128 {
    let (mut number, mut shift) = (0, 0);
    loop {
        let byte = bytes[*at];
        *at += 1;
        number |= u128::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return number;
        }
        shift += 7;
    }
}

pub fn write_amount(out: &mut Vec<u8>, (slot, amount): Amount) {
    write_number(out, slot.into());
    write_number(out, (amount << 1 ^ amount >> 127) as u128);
}

/// Reads what [`write_amount`] has written.
pub fn read_amounts(bytes: &[u8]) -> impl Iterator<Item = Amount> {
    let mut at = 0;
    std::iter::from_fn(move || {
        (at < bytes.len()).then(|| {
            let (slot, folded) = (read_number(bytes, &mut at), read_number(bytes, &mut at));
            (slot as u64, (folded >> 1) as i128 ^ -((folded & 1) as i128))
        })
    })
}

pub(super) fn shared_bytes(a: &[u8], b: &[u8]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[derive(Default)]
pub(super) struct PageBuilder {
    bytes: Vec<u8>,
    restarts: Vec<u32>,
    pub entries: u32,
    amounts: Vec<u8>,
}

impl PageBuilder {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// `shared` is the number of bytes that the key has in common with the one before.
    pub fn push(&mut self, key: &[u8], mut shared: usize, amounts: &[Amount]) {
        if self.entries.is_multiple_of(RESTART_INTERVAL) {
            self.restarts.push(self.bytes.len() as u32);
            shared = 0;
        }
        self.amounts.clear();
        amounts.iter().for_each(|amount| write_amount(&mut self.amounts, *amount));
        for length in [shared, key.len() - shared, self.amounts.len()] {
            write_number(&mut self.bytes, length as u128);
        }
        self.bytes.extend_from_slice(&key[shared..]);
        self.bytes.extend_from_slice(&self.amounts);
        self.entries += 1;
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.restarts.push(self.restarts.len() as u32);
        self.bytes.extend(self.restarts.iter().flat_map(|offset| offset.to_le_bytes()));
        self.bytes.shrink_to_fit();
        self.bytes
    }
}

/// Reads a page's entries in order. The default has none.
#[derive(Default)]
pub(super) struct PageReader {
    bytes: ScalarBuffer<u8>,
    /// Where the entries end.
    end: usize,
    pub key: Vec<u8>,
    /// The current entry's amounts. The next entry follows them.
    amounts: Range<usize>,
}

impl PageReader {
    /// Goes to the start of another page.
    pub fn open(&mut self, bytes: ScalarBuffer<u8>) {
        let restarts = u32::from_le_bytes(*bytes.last_chunk().expect("a page has a count"));
        (self.end, self.amounts) = (bytes.len() - 4 * (restarts as usize + 1), 0..0);
        self.bytes = bytes;
    }

    /// Returns the number of bytes that the entry's key shares, and the places of its other bytes and of its amounts.
    #[inline]
    fn entry_at(&self, mut at: usize) -> (usize, Range<usize>, Range<usize>) {
        let [shared, rest, amounts] = [(); 3].map(|()| read_number(&self.bytes, &mut at) as usize);
        (shared, at..at + rest, at + rest..at + rest + amounts)
    }

    /// Goes to the next entry, if there is one.
    #[inline]
    pub fn advance(&mut self) -> bool {
        if self.amounts.end == self.end {
            return false;
        }
        let (shared, rest, amounts) = self.entry_at(self.amounts.end);
        self.key.truncate(shared);
        self.key.extend_from_slice(&self.bytes[rest]);
        self.amounts = amounts;
        true
    }

    /// Goes on to the first later entry whose key is not below `target`, if there is one.
    pub fn advance_to(&mut self, target: &[u8]) -> bool {
        let restarts = self.bytes[self.end..self.bytes.len() - 4].as_chunks().0;
        let offset = |bytes: &[u8; 4]| u32::from_le_bytes(*bytes) as usize;
        let below =
            restarts.partition_point(|it| self.bytes[self.entry_at(offset(it)).1] < *target);
        self.amounts.end = self.amounts.end.max(restarts[..below].last().map_or(0, offset));
        while self.advance() {
            if *self.key >= *target {
                return true;
            }
        }
        false
    }

    pub fn amounts(&self) -> impl Iterator<Item = Amount> {
        read_amounts(&self.bytes[self.amounts.clone()])
    }
}
