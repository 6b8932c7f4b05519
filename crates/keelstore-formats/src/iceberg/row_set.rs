//! Sets of a segment's rows.

use base64::prelude::{BASE64_STANDARD, Engine};
use keelstore_core::{Error, Part, Result};
use roaring::RoaringBitmap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Each chunk has this many bytes of the bitmap, however few its rows.
const CHUNK_BYTES: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowSet(RoaringBitmap);

impl RowSet {
    /// The visible rows of some parts of one segment.
    pub fn visible<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Self {
        let mut bits = Vec::new();
        for part in parts {
            let start = part.chunk.stored().expect("it is in a segment").index * CHUNK_BYTES;
            bits.resize(bits.len().max(start + CHUNK_BYTES), 0);
            let (visible, words) = (part.visible(), bits[start..start + CHUNK_BYTES].chunks_mut(8));
            for (bytes, word) in words.zip(visible.bit_chunks().iter_padded()) {
                bytes.copy_from_slice(&word.to_le_bytes());
            }
        }
        let mut rows = RoaringBitmap::from_lsb0_bytes(0, &bits);
        rows.optimize();
        Self(rows)
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// In a file that has this set's rows, the positions of those that are in `before` and not in `now`.
    pub(super) fn positions_lost(&self, before: &Self, now: &Self) -> RoaringBitmap {
        let lost = &before.0 - &now.0;
        if lost.len() < self.0.len() / 64 {
            return lost.iter().map(|row| self.0.rank(row) as u32 - 1).collect();
        }
        let mut lost = lost.iter().peekable();
        (0..)
            .zip(&self.0)
            .filter(|(_, row)| lost.next_if_eq(row).is_some())
            .map(|it| it.0)
            .collect()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.serialized_size());
        self.0.serialize_into(&mut bytes).expect("memory does not fail");
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let damaged = |error| Error::corrupt(format!("a set of rows cannot be read: {error}"));
        RoaringBitmap::deserialize_from(bytes).map(Self).map_err(damaged)
    }
}

impl Serialize for RowSet {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&BASE64_STANDARD.encode(self.to_bytes()))
    }
}

impl<'de> Deserialize<'de> for RowSet {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let bytes =
            BASE64_STANDARD.decode(String::deserialize(from)?).map_err(de::Error::custom)?;
        Self::from_bytes(&bytes).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_count_only_the_rows_that_the_file_has() {
        let mut random = fastrand::Rng::with_seed(7);
        for one_in in [2, 10, 1000] {
            let written = Vec::from_iter((0..100_000).filter(|_| random.u8(..4) > 0));
            let mut thinned = |rows: &[u32]| {
                Vec::from_iter(rows.iter().copied().filter(|_| random.u32(..one_in) > 0))
            };
            let before = thinned(&written);
            let now = thinned(&before);
            let is_lost =
                |row| before.binary_search(row).is_ok() && now.binary_search(row).is_err();
            let expected = RoaringBitmap::from_iter(
                (0..).zip(&written).filter(|it| is_lost(it.1)).map(|it| it.0),
            );
            let [written, before, now] =
                [&written, &before, &now].map(|rows| RowSet(rows.iter().collect()));
            assert!(!expected.is_empty());
            assert_eq!(written.positions_lost(&before, &now), expected);
        }
    }
}
