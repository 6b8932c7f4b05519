//! The key index: from a key's hash to the address of its live row.
//!
//! An entry is 8 bytes, the hash's low 32 bits and the address, whatever the key's length. Keys
//! are not stored: the caller checks a match against the row itself. The table is open-addressed
//! with linear probing, and kept between 53% and 80% full, so a key costs at most 15 bytes.

#[cfg(test)]
mod tests;

use crate::chunk::{CHUNK_ROW_BITS, CHUNK_ROWS_MAX};

/// A row's place in a shard: its chunk's slot, and its number in that chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address(u32);

impl Address {
    /// The number of usable slots. The last slot is excluded, so that no real entry equals `EMPTY`.
    pub const SLOTS_MAX: usize = (1 << (32 - CHUNK_ROW_BITS)) - 1;

    #[inline]
    pub fn new(slot: usize, row: usize) -> Self {
        Self((slot << CHUNK_ROW_BITS | row) as u32)
    }

    #[inline]
    pub fn slot(self) -> usize {
        (self.0 >> CHUNK_ROW_BITS) as usize
    }

    #[inline]
    pub fn row(self) -> usize {
        self.0 as usize % CHUNK_ROWS_MAX
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Entry {
    tag: u32,
    address: Address,
}

/// The maximum number of bytes that one key takes in the index.
pub const INDEX_BYTES_PER_KEY: usize = 15;

const EMPTY: Entry = Entry { tag: u32::MAX, address: Address(u32::MAX) };

/// The result of an index probe.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    entry: usize,
    address: Address,
}

impl Found {
    pub const NOTHING: Self = Self { entry: usize::MAX, address: EMPTY.address };

    /// A row that has no entry.
    pub fn cold(address: Address) -> Self {
        Self { entry: usize::MAX, address }
    }

    #[inline]
    pub fn has_entry(self) -> bool {
        self.entry != usize::MAX
    }

    #[inline]
    pub fn address(self) -> Option<Address> {
        (self.address != EMPTY.address).then_some(self.address)
    }
}

#[derive(Default)]
pub(crate) struct KeyIndex {
    entries: Vec<Entry>,
    len: usize,
}

impl KeyIndex {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> u64 {
        (self.entries.len() * size_of::<Entry>()) as u64
    }

    /// Where a tag's probe starts. It depends on the tag alone, so growing reads no key.
    #[inline]
    fn home(&self, tag: u32) -> usize {
        ((u64::from(tag) * self.entries.len() as u64) >> 32) as usize
    }

    #[inline]
    fn after(&self, at: usize) -> usize {
        if at + 1 == self.entries.len() { 0 } else { at + 1 }
    }

    /// Prefetches the entries for the next block of hashes. Call it before probing `hashes[next]`;
    /// it only acts at the start of a block. Its loads are independent, so their cache misses
    /// overlap. The probes' misses would not, because a probe branches on each load.
    #[inline]
    pub fn prefetch(&self, hashes: &[u64], next: usize) {
        const BLOCK: usize = 128;
        if next.is_multiple_of(BLOCK) && !self.entries.is_empty() {
            let block = hashes[next..].iter().take(BLOCK);
            let tags = block.map(|&hash| self.entries[self.home(hash as u32)].tag);
            std::hint::black_box(tags.fold(0, |a, b| a ^ b));
        }
    }

    #[inline]
    fn locate(&self, hash: u64, mut matches: impl FnMut(Address) -> bool) -> Option<usize> {
        let mut at = self.home(hash as u32);
        loop {
            let entry = self.entries.get(at).filter(|entry| **entry != EMPTY)?;
            if entry.tag == hash as u32 && matches(entry.address) {
                return Some(at);
            }
            at = self.after(at);
        }
    }

    #[inline]
    pub fn find(&self, hash: u64, matches: impl FnMut(Address) -> bool) -> Found {
        let found = |at: usize| Found { entry: at, address: self.entries[at].address };
        self.locate(hash, matches).map_or(Found::NOTHING, found)
    }

    /// Returns every entry that has a hash's tag.
    pub fn find_all(&self, hash: u64) -> impl Iterator<Item = Found> {
        let places =
            std::iter::successors(Some(self.home(hash as u32)), |&at| Some(self.after(at)));
        let run =
            places.map_while(|at| Some((at, *self.entries.get(at).filter(|it| **it != EMPTY)?)));
        run.filter(move |(_, entry)| entry.tag == hash as u32)
            .map(|(at, entry)| Found { entry: at, address: entry.address })
    }

    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.entries.iter().filter(|entry| **entry != EMPTY).map(|entry| entry.address)
    }

    /// Keeps only the entries that pass a test. There must be exactly `count` of them.
    pub fn retain(&mut self, count: usize, is_kept: impl Fn(Address) -> bool) {
        self.len = count;
        self.rebuild(count, is_kept);
    }

    /// Points an entry at another row. No key may have been inserted or removed since the probe.
    #[inline]
    pub fn repoint_found(&mut self, found: Found, to: Address) {
        let old = std::mem::replace(&mut self.entries[found.entry].address, to);
        assert!(old == found.address);
    }

    /// Points the entry that `matches` at another row, and returns its previous address.
    #[inline]
    pub fn repoint(
        &mut self,
        hash: u64,
        matches: impl FnMut(Address) -> bool,
        to: Address,
    ) -> Option<Address> {
        let at = self.locate(hash, matches)?;
        Some(std::mem::replace(&mut self.entries[at].address, to))
    }

    /// Reserves capacity for `more` keys.
    pub fn reserve(&mut self, more: usize) {
        if (self.len + more) * 5 > self.entries.len() * 4 {
            self.rebuild(self.len + more, |_| true);
        }
    }

    /// Releases memory after removals.
    pub fn shrink(&mut self) {
        if self.len * 2 < self.entries.len() {
            self.rebuild(self.len, |_| true);
        }
    }

    fn rebuild(&mut self, keys: usize, is_kept: impl Fn(Address) -> bool) {
        let old = std::mem::replace(
            &mut self.entries,
            vec![EMPTY; (keys * INDEX_BYTES_PER_KEY).div_ceil(size_of::<Entry>())],
        );
        let kept = old.into_iter().filter(|entry| *entry != EMPTY && is_kept(entry.address));
        kept.for_each(|entry| self.place(entry));
    }

    #[inline]
    fn place(&mut self, entry: Entry) {
        let mut at = self.home(entry.tag);
        while self.entries[at] != EMPTY {
            at = self.after(at);
        }
        self.entries[at] = entry;
    }

    /// Adds a key that is not in the index yet. Capacity for it must have been reserved.
    #[inline]
    pub fn insert(&mut self, hash: u64, address: Address) {
        self.len += 1;
        assert!(self.len < self.entries.len());
        self.place(Entry { tag: hash as u32, address });
    }

    /// Removes a row's entry, if it has one.
    pub fn remove(&mut self, hash: u64, address: Address) {
        let Some(mut hole) = self.locate(hash, |found| found == address) else { return };
        // Close the gap: move back each later entry whose probe passes through it.
        let mut at = self.after(hole);
        while self.entries[at] != EMPTY {
            let capacity = self.entries.len();
            let distance_from = |start: usize| (at + capacity - start) % capacity;
            if distance_from(self.home(self.entries[at].tag)) >= distance_from(hole) {
                self.entries[hole] = self.entries[at];
                hole = at;
            }
            at = self.after(at);
        }
        self.entries[hole] = EMPTY;
        self.len -= 1;
    }
}
