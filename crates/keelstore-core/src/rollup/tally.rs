//! A rollup that is being added to: a hash table for each family.

use std::collections::HashMap;
use std::sync::Arc;

use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_64;

use super::{Pages, Run};

/// [`Family::add`] gives a slot an amount for every entry, unless this many slots have that already.
const LANES_MAX: usize = 16;

#[derive(Default)]
pub struct Tally(Vec<Family>);

/// The entries of one family. Their keys here lack the family's byte.
#[derive(Default)]
pub struct Family {
    /// Each entry's number, after 32 bits of its key's hash.
    table: HashTable<(u32, u32)>,
    keys: Vec<u8>,
    ends: Vec<usize>,
    /// The common slots, each with an amount for every entry up to some number.
    lanes: Vec<(u64, Vec<i128>)>,
    others: HashMap<(u32, u64), i128>,
}

fn key_of<'a>(keys: &'a [u8], ends: &[usize], entry: u32) -> &'a [u8] {
    &keys[entry.checked_sub(1).map_or(0, |before| ends[before as usize])..ends[entry as usize]]
}

impl Family {
    /// Returns the number of the entry with this key, which is added if it is new.
    #[inline]
    pub fn entry(&mut self, key: &[u8]) -> u32 {
        let spread = |tag: u32| u64::from(tag) << 32 | u64::from(tag);
        let (tag, Self { table, keys, ends, .. }) = (xxh3_64(key) as u32, self);
        let is_it = |&(own, entry): &(u32, u32)| own == tag && key_of(keys, ends, entry) == key;
        if let Some(&(_, entry)) = table.find(spread(tag), is_it) {
            return entry;
        }
        let entry = ends.len() as u32;
        table.insert_unique(spread(tag), (tag, entry), |it| spread(it.0));
        keys.extend_from_slice(key);
        ends.push(keys.len());
        entry
    }

    /// One slot's amounts, for all the entries so far. Use it only for a slot that most entries have.
    #[inline]
    pub fn lane(&mut self, slot: u64) -> &mut [i128] {
        let nth = self.lanes.iter().position(|lane| lane.0 == slot).unwrap_or_else(|| {
            self.lanes.push((slot, Vec::new()));
            self.lanes.len() - 1
        });
        let lane = &mut self.lanes[nth].1;
        lane.resize(self.ends.len(), 0);
        lane
    }

    #[inline]
    pub fn add(&mut self, entry: u32, slot: u64, amount: i128) {
        if self.lanes.len() < LANES_MAX || self.lanes.iter().any(|lane| lane.0 == slot) {
            self.lane(slot)[entry as usize] += amount;
        } else {
            *self.others.entry((entry, slot)).or_default() += amount;
        }
    }

    /// Includes what sorting the entries will take.
    fn bytes(&self) -> usize {
        let lanes: usize = self.lanes.iter().map(|lane| 16 * lane.1.capacity()).sum();
        self.table.allocation_size()
            + self.keys.capacity()
            + 40 * self.ends.len()
            + lanes
            + 64 * self.others.capacity()
    }

    fn write(self, family: u8, pages: &mut Pages) {
        let key = |entry| key_of(&self.keys, &self.ends, entry);
        let start = |key: &[u8]| {
            let mut start = [0; 16];
            start.iter_mut().zip(key).for_each(|(to, from)| *to = *from);
            u128::from_be_bytes(start)
        };
        drop(self.table);
        let mut order: Vec<_> =
            (0..self.ends.len() as u32).map(|entry| (start(key(entry)), entry)).collect();
        order.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| key(a.1).cmp(key(b.1))));
        let mut others: Vec<_> = self.others.into_iter().collect();
        others.sort_unstable();
        let (mut whole_key, mut amounts) = (vec![family], Vec::new());
        for (_, entry) in order {
            amounts.clear();
            amounts.extend(
                self.lanes
                    .iter()
                    .filter_map(|(slot, lane)| Some((*slot, *lane.get(entry as usize)?))),
            );
            let own = others[others.partition_point(|it| it.0.0 < entry)..].iter();
            amounts.extend(
                own.take_while(|it| it.0.0 == entry).map(|&((_, slot), amount)| (slot, amount)),
            );
            amounts.retain(|amount| amount.1 != 0);
            if !amounts.is_empty() {
                whole_key.truncate(1);
                whole_key.extend_from_slice(key(entry));
                pages.push(&whole_key, &amounts);
            }
        }
    }
}

impl Tally {
    pub fn family(&mut self, family: u8) -> &mut Family {
        self.0.resize_with(self.0.len().max(usize::from(family) + 1), Family::default);
        &mut self.0[usize::from(family)]
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(Family::bytes).sum::<usize>() as u64
    }

    pub fn into_run(self) -> Arc<Run> {
        let mut pages = Pages::default();
        self.0.into_iter().zip(0..=u8::MAX).for_each(|(own, family)| own.write(family, &mut pages));
        pages.into_run()
    }
}
