//! Cheap bounds on how near a table's rows are to their limits.
//!
//! Whether an event overflows a `SUM`, or makes a row too large, depends on the stored row. To
//! avoid reading that row, every such limit is measured on one scale, from 0 to [`FULL`]:
//!
//! - A snapshot's **fullness** is the most that any row has used of any limit.
//! - A write's **growth** is the most that it can add to that. It includes what the write's own new
//!   rows start with, such as the defaults.
//!
//! While the fullness and the growth of all later writes add up to less than [`FULL`], no event can
//! fail in the merge.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};

use crate::limits::ROW_BYTES_MAX;
use crate::{
    Column, ColumnBuilder, ColumnType, Events, MergeRule, Op, Result, Schema, Snapshot, Upsert,
    WriteTime, size,
};

/// The whole of a limit.
pub const FULL: u64 = 1 << 60;

/// A batch that adds more than this share of a limit in total is measured again, by groups of keys.
const NEGLIGIBLE_SHARE: f64 = 1.0 / 4096.0;
const KEY_GROUPS: usize = 4096;

/// Converts a share of a limit to the scale of [`FULL`]. It rounds up by more than the error of the
/// floating-point sums that gave the share. NaN counts as the whole limit.
fn units(share: f64) -> u64 {
    ((share * 1.000_001).min(1.0) * FULL as f64).ceil() as u64
}

/// The magnitude up to which a `SUM` cannot overflow. Floats keep a margin for their rounding.
fn sum_limit(ty: &ColumnType) -> f64 {
    match ty {
        ColumnType::SmallInt => i16::MAX.into(),
        ColumnType::Int => i32::MAX.into(),
        ColumnType::BigInt => i64::MAX as f64,
        ColumnType::Real => f64::from(f32::MAX) / 4.0,
        ColumnType::Decimal { precision, scale } => 10_f64.powi((precision - scale).into()),
        _ => f64::MAX / 4.0,
    }
}

/// Returns each cell's magnitude as a share of the `SUM`'s limit.
fn sum_shares(column: &Column, cells: &dyn Array) -> Result<Vec<f64>> {
    let (floats, scale) = (cast(cells, &DataType::Float64)?, sum_limit(&column.ty).recip());
    let share = |cell: Option<f64>| match cell.unwrap_or(0.0).abs() * scale {
        share if share.is_nan() => 1.0,
        share => share,
    };
    Ok(floats.as_primitive::<Float64Type>().iter().map(share).collect())
}

fn size_share(bytes: usize) -> f64 {
    bytes as f64 / ROW_BYTES_MAX as f64
}

fn default_cell(column: &Column) -> ArrayRef {
    ColumnBuilder::collect(&column.ty, [column.default_value(WriteTime::default())])
}

/// The share of a `SUM`'s limit that its default takes.
fn default_sum_share(column: &Column) -> Result<f64> {
    match column.merge == Some(MergeRule::Sum) && column.default.is_some() {
        true => Ok(sum_shares(column, &default_cell(column))?[0]),
        false => Ok(0.0),
    }
}

/// The size of a row that has all its defaults.
pub(crate) fn default_bytes(schema: &Schema) -> usize {
    let with_default = schema.columns.iter().filter(|column| column.default.is_some());
    with_default.map(|column| size::total([default_cell(column).as_ref()].into_iter())).sum()
}

/// The largest size of a sketch after it is merged with one of these. A union has the lower of two
/// precisions, and a sketch's fourth byte is the logarithm of its number of registers.
fn merged_sketch_bytes(cells: &ArrayRef) -> usize {
    let sketches = cells.as_binary_view().iter().flatten();
    sketches.map(|bytes| 64 + (2 << bytes[3])).max().unwrap_or(0)
}

/// An upper bound on the total of `shares` for any one key.
fn most_for_one_key(schema: &Schema, events: &Events, shares: &[f64]) -> f64 {
    let total = shares.iter().sum();
    if total <= NEGLIGIBLE_SHARE || shares.len() == 1 {
        return total;
    }
    let mut groups = vec![0.0; KEY_GROUPS];
    for (hash, share) in events.keys(schema).hashes().into_iter().zip(shares) {
        groups[hash as usize % KEY_GROUPS] += share;
    }
    groups.into_iter().fold(0.0, f64::max)
}

/// The most that the events of one write can add to any row.
#[derive(Clone, Debug, Default)]
pub struct Growth {
    /// For each column, a share of its `SUM`'s limit. It is empty until an event can merge with a row.
    sums: Vec<f64>,
    /// For each column, a share of the row size limit.
    sizes: Vec<f64>,
    /// The largest share of that limit that a row has when this write makes it.
    new_row_size: f64,
    is_unbounded: bool,
}

impl Growth {
    /// Adds events. All calls must have the same schema, unless the growth is unbounded.
    pub fn add(&mut self, schema: &Schema, events: &Events) -> Result<()> {
        // A patch fails if its row is missing, whatever its size.
        self.is_unbounded |= events.ops().contains(&Op::Patch);
        if self.is_unbounded {
            return Ok(());
        }
        if schema.upsert != Upsert::Partial && !events.ops().contains(&Op::Assign) {
            // Each event starts a new row, which has only its own values and the defaults.
            let defaults = default_bytes(schema);
            let bytes = defaults + events.size_bound();
            self.is_unbounded = defaults > 0 && bytes > ROW_BYTES_MAX;
            self.new_row_size = self.new_row_size.max(size_share(bytes));
            return Ok(());
        }
        if self.sums.is_empty() {
            self.sums = schema.columns.iter().map(default_sum_share).collect::<Result<_>>()?;
            self.sizes = vec![0.0; schema.columns.len()];
            self.new_row_size = self.new_row_size.max(size_share(default_bytes(schema)));
        }
        for (index, column) in schema.columns.iter().enumerate() {
            let Some(cells) = events.column(index).map(|given| &given.values) else { continue };
            let (only, size) = ([cells.as_ref()].into_iter(), &mut self.sizes[index]);
            match column.merge {
                Some(MergeRule::Sum) => {
                    self.sums[index] +=
                        most_for_one_key(schema, events, &sum_shares(column, cells)?);
                }
                Some(MergeRule::Union | MergeRule::Append) => {
                    let shares = size::row_sizes(only, events.len()).into_iter().map(size_share);
                    *size += most_for_one_key(schema, events, &shares.collect::<Vec<_>>());
                }
                Some(MergeRule::Hll) => *size = size.max(size_share(merged_sketch_bytes(cells))),
                _ => *size = size.max(size_share(size::row_size_bound(only, 0..events.len()))),
            }
        }
        Ok(())
    }

    /// Records that the write has whole rows which were not measured. Its events may merge with those.
    pub fn add_stored_rows(&mut self) {
        self.new_row_size = 1.0;
    }

    /// Records that only a merge with the stored rows can tell whether the events fail.
    pub fn make_unbounded(&mut self) {
        self.is_unbounded = true;
    }

    /// The growth, up to [`FULL`]. No table has room for that much.
    pub fn bound(&self) -> u64 {
        let size = self.new_row_size + self.sizes.iter().sum::<f64>();
        match self.is_unbounded {
            true => FULL,
            false if self.sums.is_empty() => 0,
            false => units(self.sums.iter().copied().fold(size, f64::max)),
        }
    }
}

impl Snapshot {
    /// The most that any row has used of any limit. Dead rows count too.
    pub fn fullness(&self) -> Result<u64> {
        let (schema, chunks) = (&self.schema, || self.parts.iter().map(|part| &part.chunk));
        let mut bytes = chunks().map(|chunk| chunk.size_bound()).max().unwrap_or(0);
        if schema.columns.iter().any(|column| column.merge == Some(MergeRule::Hll)) {
            // A sketch that UPDATE assigned can have 4-bit registers, which a merge widens.
            bytes *= 2;
        }
        let mut share = size_share(bytes);
        for (index, column) in schema.columns.iter().enumerate() {
            if column.merge == Some(MergeRule::Sum) {
                let ranges = chunks().flat_map(|chunk| chunk.zone(index, &column.ty).bounds);
                let extremes = ColumnBuilder::collect(&column.ty, ranges);
                share = sum_shares(column, &extremes)?.into_iter().fold(share, f64::max);
            }
        }
        Ok(units(share))
    }
}
