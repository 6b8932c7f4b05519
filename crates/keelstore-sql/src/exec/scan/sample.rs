//! A scan's statistics, from its table's row counts, its zone maps and a sample of its rows.

use std::collections::{BTreeSet, HashMap};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use keelstore_core::{Hits, Part, Reader, Value};

use super::TableAtOnePosition;
use super::filter::{Filter, cannot_fail};
use crate::common::error::to_datafusion;
use crate::exec::evaluate::compile;
use crate::exec::plan;
use crate::exec::short_circuit::guard_filter;

/// A sample has about this many rows, from this many chunks. Few chunks keep it cheap if they are cold.
const ROWS: usize = 1024;
const CHUNKS: usize = 8;
const BYTES_MAX: u64 = 4 << 20;
/// The share of rows that is taken to pass terms that could not be tried.
const UNTRIED_SHARE: f64 = 0.25;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Distinct {
    pub values: f64,
    /// Whether the column is the table's whole key.
    pub is_key: bool,
}

pub(crate) struct Sample {
    pub all_rows: f64,
    pub passing_rows: f64,
    pub distinct: Vec<Distinct>,
}

fn rows_of(parts: &[Part]) -> f64 {
    parts.iter().map(|part| part.live_rows).sum::<usize>() as f64
}

/// Estimates a column's distinct values from how many values a sample has only once (Haas and Stokes, 1998).
fn distinct_in(sample: &ArrayRef, all_rows: f64) -> Result<f64> {
    let (mut hashes, mut counts) = (vec![0; sample.len()], HashMap::<_, u32>::new());
    create_hashes([sample], &RandomState::with_seed(0), &mut hashes)?;
    (0..sample.len())
        .filter(|&row| sample.is_valid(row))
        .for_each(|row| *counts.entry(hashes[row]).or_default() += 1);
    let (rows, once) = (
        (sample.len() - sample.null_count()) as f64,
        counts.values().filter(|it| **it == 1).count() as f64,
    );
    Ok(if rows == 0.0 {
        1.0
    } else {
        rows * counts.len() as f64 / (rows - once + once * sample.len() as f64 / all_rows)
    })
}

impl TableAtOnePosition {
    /// How many integers lie between a column's least and greatest value.
    fn span_of(&self, column: usize, parts: &[Part]) -> Option<f64> {
        let (ty, mut least, mut greatest) =
            (&self.table.schema().columns[column].ty, i64::MAX, i64::MIN);
        for part in parts {
            let [Value::Integer(low), Value::Integer(high)] = part.chunk.zone(column, ty).bounds
            else {
                return None;
            };
            (least, greatest) = (least.min(low), greatest.max(high));
        }
        (least <= greatest).then_some(greatest as f64 - least as f64 + 1.0)
    }

    /// The terms' columns must have no qualifier.
    pub async fn sample(
        &self,
        terms: &[Expr],
        columns: &[Column],
        session: &SessionState,
    ) -> Result<Sample> {
        let schema = self.table.schema();
        let columns = columns
            .iter()
            .map(|it| self.schema.index_of(&it.name))
            .collect::<Result<Vec<_>, _>>()?;
        let is_key = |column: usize| schema.key_columns() == [column];
        let simple: Vec<_> = terms.iter().filter(|term| cannot_fail(term)).cloned().collect();
        let filter = Filter::new(session, &self.schema, &simple)?;
        let unknown = |all_rows: f64, passing_rows| Sample {
            all_rows,
            passing_rows,
            distinct: columns
                .iter()
                .map(|&it| Distinct { values: all_rows.max(1.0), is_key: is_key(it) })
                .collect(),
        };
        if let Some(keys) = filter.as_ref().and_then(|filter| filter.keys(schema)) {
            return Ok(unknown(self.table.stored_rows() as f64, keys[0].1.len() as f64));
        }
        let (pinned, _) = self.read(None, session).await?;
        let own = pinned.own();
        let parts = own.iter().flat_map(|own| own.parts()).filter(|part| part.live_rows > 0);
        let parts: Vec<_> = parts.cloned().collect();
        let elsewhere = pinned.nodes.iter().filter(|node| node.node != pinned.own_node());
        let all_rows = rows_of(&parts) + elsewhere.filter_map(|node| node.rows).sum::<u64>() as f64;
        if parts.is_empty() {
            return Ok(unknown(
                all_rows,
                all_rows * if terms.is_empty() { 1.0 } else { UNTRIED_SHARE },
            ));
        }

        let kept =
            filter.map_or_else(|| Ok(parts.clone()), |filter| filter.prune(parts.clone()))?;
        let passing_rows =
            all_rows * rows_of(&kept) / rows_of(&parts) * self.passing_share(terms, &kept).await?;
        let mut sample = unknown(all_rows, passing_rows);
        for (distinct, &column) in sample.distinct.iter_mut().zip(&columns) {
            if !distinct.is_key && column < schema.columns.len() {
                let sampled =
                    distinct_in(self.some_rows(&[column], &parts).await?.column(0), all_rows)?;
                distinct.values = sampled.min(self.span_of(column, &parts).unwrap_or(f64::MAX));
            }
        }
        Ok(sample)
    }

    async fn some_rows(&self, columns: &[usize], parts: &[Part]) -> Result<RecordBatch> {
        let schema = self.schema.project(columns)?;
        let types: Vec<_> = schema.fields().iter().map(|field| field.data_type()).collect();
        let hits = Hits::sample(parts, CHUNKS, ROWS, BYTES_MAX);
        let (rows, cells) =
            hits.fetch(parts, columns, &types, &Reader::BACKGROUND).await.map_err(to_datafusion)?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(schema.into(), cells, &options)?)
    }

    async fn passing_share(&self, terms: &[Expr], parts: &[Part]) -> Result<f64> {
        let harmless = terms.iter().filter(|term| !term.is_volatile()).cloned().collect();
        let Some(predicate) = plan::balanced(harmless, Expr::and) else { return Ok(1.0) };
        let columns = predicate.column_refs().into_iter().map(|it| self.schema.index_of(&it.name));
        let columns = Vec::from_iter(columns.collect::<Result<BTreeSet<_>, _>>()?);
        let rows = self.some_rows(&columns, parts).await?;
        let count = || {
            let predicate =
                compile(&guard_filter(predicate), &DFSchema::try_from(rows.schema()).ok()?).ok()?;
            let passed = predicate.evaluate(&rows).ok()?.into_array(rows.num_rows()).ok()?;
            Some(passed.as_boolean_opt()?.true_count())
        };
        // An error is left for the query itself, which may never meet it.
        let count = keelstore_formats::catching(count).ok().flatten();
        Ok(count
            .map_or(UNTRIED_SHARE, |count| (count as f64).max(0.5) / rows.num_rows().max(1) as f64))
    }
}
