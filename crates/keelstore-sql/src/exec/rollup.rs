//! What a live view's rollup means: which keys and amounts a row adds to it.
//!
//! - Family 0 has an entry for each group. Its amounts are the number of rows, and the [measures](Measure).
//! - Each other family has an entry for each group and each value of one expression, with the number of its rows. It
//!   serves the aggregates that cannot subtract a row, such as `max` and `count(DISTINCT …)`.
//!
//! A key has the raw values, in Arrow's row format. Values that SQL takes for equal, such as 1.0 and 1.00, may so have
//! an entry each, as each shard has its own. A query always groups the entries again.
//!
//! `summarize` adds rows to a rollup, `entries` reads one as batches, and `aggregate` turns those into results.

mod aggregate;
mod amounts;
mod entries;
mod summarize;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::Column;
use datafusion::logical_expr::Expr;
use keelstore_core::{ColumnId, Result};
use serde::{Deserialize, Serialize};

pub(crate) use aggregate::{Outcome, TALLY, tally_call};
pub(crate) use entries::{Entries, RollupRead};
pub(crate) use summarize::Summarizer;

/// A slot has a measure's number in one byte, and a key has its family's. Both count from 1.
pub(super) const MEASURES_MAX: usize = 255;

/// The expressions read the owner's columns under the names of [`input_column`].
#[derive(Clone, Debug, Default)]
pub(crate) struct RollupSpec {
    pub fingerprint: u64,
    /// A row counts only if it passes them all.
    pub terms: Vec<Expr>,
    pub keys: Vec<(Expr, DataType)>,
    pub measures: Vec<(Expr, Measure)>,
    pub families: Vec<(Expr, DataType, Wanted)>,
}

/// What is added up of an expression's values. Each also counts those that are not NULL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Measure {
    Count,
    Sum,
    SumAndSquares,
    Histogram,
}

impl Measure {
    pub fn includes(self, other: Self) -> bool {
        self == other || other == Self::Count || (self, other) == (Self::SumAndSquares, Self::Sum)
    }
}

/// Which of a group's values are read. The least or the greatest is its first entry, and NULL is its last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Wanted {
    All,
    Least,
    Greatest,
}

/// It does not change when the column is renamed.
pub(crate) fn input_column(id: ColumnId) -> Column {
    Column::from_name(format!("${id}"))
}

pub(crate) fn is_input(column: &Column) -> bool {
    column.relation.is_none() && column.name.starts_with('$')
}

pub(crate) fn key_converter<'a>(
    types: impl IntoIterator<Item = &'a DataType>,
) -> Result<RowConverter> {
    Ok(RowConverter::new(types.into_iter().cloned().map(SortField::new).collect())?)
}

fn value_converter(ty: &DataType, wanted: Wanted) -> Result<RowConverter> {
    let order = SortOptions::new(wanted == Wanted::Greatest, false);
    Ok(RowConverter::new(vec![SortField::new_with_options(ty.clone(), order)])?)
}
