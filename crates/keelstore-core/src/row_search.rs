//! Finds rows by their values, in a table without a key.

use std::collections::{BTreeMap, BTreeSet};

use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::{Events, Part, Reader, Result, RowId, Schema, Value, plain};

/// The rows to look for. Rows are compared by a 128-bit hash of their values.
#[derive(Clone, Debug)]
pub struct RowSearch {
    /// The columns that must be equal. The others are read only from chunks where the first one matches.
    pub columns: Vec<u32>,
    /// The first column's values: integers as they are, so that zone maps apply, and others as hashes.
    pub probes: BTreeSet<i64>,
    /// How many rows with each hash are wanted.
    pub wanted: BTreeMap<u128, u32>,
}

fn hash(before: u128, value: &Value) -> u128 {
    let mix = |kind: u64, bytes: &[u8]| {
        xxh3_128_with_seed(bytes, before as u64 ^ kind).wrapping_add(before.rotate_left(37))
    };
    match value {
        Value::Null => mix(0, &[]),
        Value::Boolean(value) => mix(1, &[u8::from(*value)]),
        Value::Integer(value) => mix(2, &value.to_le_bytes()),
        Value::Float(value) => mix(3, &value.to_le_bytes()),
        Value::Decimal(value) => mix(4, &value.to_le_bytes()),
        Value::Text(text) => mix(5, text.as_bytes()),
        Value::Bytes(bytes) => mix(6, bytes),
        Value::List(items) => items.iter().fold(mix(7, &items.len().to_le_bytes()), hash),
    }
}

fn probe(value: &Value) -> i64 {
    if let Value::Integer(value) = value { *value } else { hash(0, value) as i64 }
}

impl RowSearch {
    /// Looks for one row for each of these events, which must all have the `columns`.
    pub fn new(rows: &Events, mut columns: Vec<u32>) -> Self {
        let cell = |column: u32, row| {
            Value::at(&rows.column(column as usize).expect("the rows have it").values, row)
        };
        let probes =
            |column| BTreeSet::from_iter((0..rows.len()).map(|row| probe(&cell(column, row))));
        columns.sort_by_cached_key(|&column| std::cmp::Reverse(probes(column).len()));
        let mut wanted = BTreeMap::new();
        for row in 0..rows.len() {
            *wanted
                .entry(columns.iter().fold(0, |all, &it| hash(all, &cell(it, row))))
                .or_default() += 1;
        }
        Self { probes: probes(columns[0]), columns, wanted }
    }

    /// Returns the oldest matching rows of these parts, each with its hash.
    pub async fn run(&self, schema: &Schema, parts: Vec<Part>) -> Result<Vec<(u128, RowId)>> {
        let mut columns = Vec::from_iter(self.columns.iter().map(|&column| column as usize));
        let (first, id_column, mut found) = (columns[0], schema.columns.len(), Vec::new());
        columns.push(id_column);
        for part in parts.iter().filter(|part| part.live_rows > 0) {
            let zone = part.chunk.zone(first, &schema.columns[first].ty);
            if let (0, [Value::Integer(least), Value::Integer(greatest)]) =
                (zone.nulls, zone.bounds)
                && self.probes.range(least..=greatest).next().is_none()
            {
                continue;
            }
            let loaded = part.chunk.load_columns(&[first], &Reader::BACKGROUND).await?;
            let cells = plain(loaded.get(first), &schema.columns[first].ty.arrow());
            let may_match = |row: &usize| self.probes.contains(&probe(&Value::at(&cells, *row)));
            let rows = Vec::from_iter(part.visible().set_indices().filter(may_match));
            if rows.is_empty() {
                continue;
            }
            let loaded = part.chunk.load_columns(&columns, &Reader::BACKGROUND).await?;
            let mut hashes = vec![0; rows.len()];
            for &column in &columns[..self.columns.len()] {
                let cells = plain(loaded.get(column), &schema.columns[column].ty.arrow());
                hashes
                    .iter_mut()
                    .zip(&rows)
                    .for_each(|(it, &row)| *it = hash(*it, &Value::at(&cells, row)));
            }
            let (ids, before) = (RowId::all_in(loaded.get(id_column)), found.len());
            let matching =
                hashes.into_iter().zip(rows).filter(|it| self.wanted.contains_key(&it.0));
            found.extend(matching.map(|(hash, row)| (hash, ids[row])));
            // A table of equal rows must not fill the memory.
            if found.len() >> 16 > before >> 16 {
                found = self.oldest(found);
            }
        }
        Ok(self.oldest(found))
    }

    /// Keeps as many rows of each hash as are wanted.
    pub fn oldest(&self, mut found: Vec<(u128, RowId)>) -> Vec<(u128, RowId)> {
        found.sort_unstable();
        let groups = found.chunk_by(|a, b| a.0 == b.0);
        groups.flat_map(|all| all.iter().take(self.wanted[&all[0].0] as usize)).copied().collect()
    }
}
