//! Selects the rows that tell a consumer what has changed since a position.
//!
//! Their positions tell them apart. A row from after that position is new, or is a tombstone. Any other is a row as
//! it was before, and its key is deleted unless the same split has a new row for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::snapshot::LOADS_AT_ONCE;
use crate::{Chunk, Difference, HashRange, Part, Position, Reader, Result, Schema, Split};

#[derive(Clone, Copy, Debug)]
pub struct ChangedRows {
    pub after: Position,
    /// Only the rows whose keys or ids have these hashes.
    pub hashes: HashRange,
    /// Whether an updated key comes with its row from before.
    pub with_before: bool,
}

/// A number of rows and of bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub rows: u64,
    pub bytes: u64,
}

impl Extent {
    fn reaches(self, limit: Self) -> bool {
        self.rows >= limit.rows || self.bytes >= limit.bytes
    }

    fn add_row(&mut self, bytes: u64) {
        self.rows += 1;
        self.bytes += bytes;
    }
}

/// The place of a part in a list, and a row of it.
type Place = (u32, u32);

fn identities(parts: &[Part]) -> BoxStream<'static, Result<Arc<Chunk>>> {
    let load = async |part: Part| part.chunk.identities(&Reader::BACKGROUND).await;
    stream::iter(Vec::from_iter(parts.iter().cloned().map(load))).buffered(LOADS_AT_ONCE).boxed()
}

fn without_tombstones(parts: Vec<Part>) -> Vec<Part> {
    let visible = parts.into_iter().map(|part| part.only(&part.visible()));
    visible.filter(|part| part.live_rows > 0).collect()
}

fn is_same_key(a: &Chunk, row: usize, b: &Chunk, other: usize) -> bool {
    match a.keys.has_columns() {
        true => a.keys.equal(row, &b.keys, other),
        false => a.row_id(row) == b.row_id(other),
    }
}

impl ChangedRows {
    fn rows_of(&self, part: &Part, chunk: &Chunk) -> Vec<(u64, usize)> {
        let hashes = chunk.identity_hashes(part.live.set_indices()).into_iter();
        hashes.zip(part.live.set_indices()).filter(|it| self.hashes.contains(it.0)).collect()
    }

    /// Returns `None` if there are more changes than `total_max`. Without the rows from `before`, only tombstones
    /// show what was deleted.
    pub async fn select(
        self,
        schema: &Schema,
        (before, now): (Option<Vec<Part>>, Vec<Part>),
        (split_max, total_max): (Extent, Extent),
    ) -> Result<Option<Vec<Split>>> {
        let (gone, new) = match before {
            Some(before) => {
                let Difference { gone, new } = Difference::between(&before, &now);
                (without_tombstones(gone), without_tombstones(new))
            }
            None if self.after == Position(0) => (Vec::new(), without_tombstones(now)),
            None => (Vec::new(), Part::all_changed_after(now, self.after).await?),
        };
        let can_narrow = self.hashes.first < self.hashes.last;
        let (mut total, mut old_chunks, mut old_rows) = (Extent::default(), Vec::new(), Vec::new());
        let mut chunks = identities(&gone);
        for (place, part) in (0..).zip(&gone) {
            let chunk = chunks.try_next().await?.expect("each part has a chunk");
            let sizes = part.row_sizes(schema);
            for (hash, row) in self.rows_of(part, &chunk) {
                total.add_row(sizes.of(row));
                old_rows.push((hash, (place, row as u32), false));
            }
            if can_narrow && total.reaches(total_max) {
                return Ok(None);
            }
            old_chunks.push(chunk);
        }
        old_rows.sort_unstable();

        let (mut changes, mut chunks) = (Vec::new(), identities(&new));
        for (place, part) in (gone.len() as u32..).zip(&new) {
            let chunk = chunks.try_next().await?.expect("each part has a chunk");
            let sizes = part.row_sizes(schema);
            for (hash, row) in self.rows_of(part, &chunk) {
                let first = old_rows.partition_point(|it| it.0 < hash);
                let mut alike = old_rows[first..].iter_mut().take_while(|it| it.0 == hash);
                let old = alike.find(|(_, (part, other), _)| {
                    is_same_key(&chunk, row, &old_chunks[*part as usize], *other as usize)
                });
                let old = old.map(|(_, old, is_replaced)| {
                    *is_replaced = true;
                    *old
                });
                // Otherwise a flush or a compaction has only moved the row.
                if chunk.positions[row] > self.after.0 {
                    total.add_row(sizes.of(row));
                    changes.push(((place, row as u32), old.filter(|_| self.with_before)));
                }
            }
            if can_narrow && total.reaches(total_max) {
                return Ok(None);
            }
        }
        let mut deleted = Vec::from_iter(old_rows.iter().filter(|it| !it.2).map(|it| (it.1, None)));
        deleted.sort_unstable();
        changes.extend(deleted);
        Ok(Some(cut(schema, &[gone, new].concat(), changes, split_max)))
    }
}

/// Cuts changes into splits. The two rows of one change stay together.
fn cut(
    schema: &Schema,
    parts: &[Part],
    changes: Vec<(Place, Option<Place>)>,
    limit: Extent,
) -> Vec<Split> {
    let (mut changes, mut splits) = (changes.into_iter().peekable(), Vec::new());
    let sizes = Vec::from_iter(parts.iter().map(|part| part.row_sizes(schema)));
    while changes.peek().is_some() {
        let (mut size, mut masks) = (Extent::default(), BTreeMap::new());
        while let Some((first, second)) = changes.next_if(|_| !size.reaches(limit)) {
            for (place, row) in [first].into_iter().chain(second) {
                let part = &parts[place as usize];
                let empty = || {
                    let mut mask = BooleanBufferBuilder::new(part.live.len());
                    mask.resize(part.live.len());
                    mask
                };
                masks.entry(place as usize).or_insert_with(empty).set_bit(row as usize, true);
                size.add_row(sizes[place as usize].of(row as usize));
            }
        }
        let parts = masks.into_iter().map(|(place, mut mask)| parts[place].only(&mask.finish()));
        splits.push(Split { parts: parts.collect(), rows: size.rows, bytes: size.bytes });
    }
    splits
}
