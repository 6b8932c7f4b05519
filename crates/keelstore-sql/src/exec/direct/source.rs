//! Reads the rows of a direct plan: by their keys, through indexes, or all of a small table.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, TableScan};
use datafusion::physical_expr::PhysicalExpr;
use keelstore_core::{ColumnType, Hits, IndexSearch, Part, Reader, Result, Value};
use keelstore_engine::{KeyColumns, LocalRows, Table};

use super::batches::{batch, nullable, passing};
use super::computed::Values;
use crate::common::error::from_datafusion;
use crate::exec::evaluate::compile;
use crate::exec::plan;
use crate::exec::scan::{FirstRows, Indexes, Subject, TableAtOnePosition, Terms, Wanted};
use crate::exec::short_circuit::guard_filter;

/// The most rows that a query may read, and their size. They take well under a millisecond.
pub(super) const ROWS_MAX: usize = 4096;
const BYTES_MAX: u64 = 4 << 20;
const KEYS_MAX: usize = 256;
/// The most rows in memory for which a query builds an index first.
const ROWS_TO_INDEX_MAX: usize = 1 << 17;

pub(super) struct Source {
    pub table: Arc<Table>,
    indexes: Arc<Indexes>,
    key: Vec<Subject>,
    /// The table's columns that are read. The first `outputs` of them are the scan's.
    columns: Vec<usize>,
    outputs: usize,
    input: DFSchemaRef,
    schema: SchemaRef,
    terms: Vec<Expr>,
    first: Option<FirstRows>,
}

/// A source with the values of one run.
struct Reading<'a> {
    source: &'a Source,
    predicate: Option<Arc<dyn PhysicalExpr>>,
    /// The rows that [`Terms::passing`] has read last, and the number of hits that they were.
    last: parking_lot::Mutex<Option<(usize, RecordBatch)>>,
}

/// The distinct terms of a scan's own filters and of those `above` it, over unqualified columns.
pub(super) fn terms_of(scan: &TableScan, above: Vec<&Expr>) -> Vec<Expr> {
    let mut terms = Vec::new();
    for term in scan.filters.iter().chain(above).flat_map(split_conjunction) {
        let term = unnormalize_col(term.clone());
        terms.extend((!terms.contains(&term)).then_some(term));
    }
    terms
}

impl Source {
    /// `above` are the predicates of the filters that follow the scan.
    pub fn new(scan: &TableScan, above: Vec<&Expr>, first: Option<FirstRows>) -> Option<Self> {
        let provider = TableAtOnePosition::of(scan)?;
        let (table, terms) = (provider.table.clone(), terms_of(scan, above));
        let schema = table.schema();
        let mut columns =
            scan.projection.clone().unwrap_or_else(|| (0..schema.columns.len()).collect());
        let (outputs, named) = (columns.len(), terms.iter().flat_map(Expr::column_refs));
        let mut named =
            named.map(|it| schema.column_named(&it.name)).collect::<Option<BTreeSet<_>>>()?;
        named.retain(|column| !columns.contains(column));
        columns.extend(named);
        let input = DFSchema::try_from(scan.source.schema().project(&columns).ok()?).ok()?;
        let key =
            schema.key_columns().iter().map(|&column| Subject::column(&schema.columns[column]));
        Some(Self {
            key: key.collect(),
            indexes: provider.indexes().clone(),
            schema: nullable(&input),
            input: input.into(),
            table,
            columns,
            outputs,
            terms,
            first,
        })
    }

    /// Returns the only keys that can pass, if they are few. It takes one term for each of the key's columns.
    fn keys(&self, terms: &[&Expr]) -> Option<KeyColumns> {
        let (schema, mut lists) = (self.table.schema(), Vec::new());
        for (subject, &column) in self.key.iter().zip(schema.key_columns()) {
            let values = terms.iter().find_map(|term| match subject.wanted_by(term)? {
                Wanted::Values(values) => Some(values),
                _ => None,
            })?;
            let ty = &schema.columns[column].ty;
            let fits = |value: &Value| match (value, ty) {
                (Value::Integer(it), ColumnType::SmallInt) => i16::try_from(*it).is_ok(),
                (Value::Integer(it), ColumnType::Int) => i32::try_from(*it).is_ok(),
                _ => !matches!(value, Value::Null | Value::Float(_)),
            };
            lists.push(values.iter().all(fits).then_some((ty, values))?);
        }
        let count = lists.iter().map(|(_, values)| values.len()).try_fold(1, usize::checked_mul)?;
        (!lists.is_empty() && (1..=KEYS_MAX).contains(&count)).then_some(())?;
        let (mut columns, mut stride) = (Vec::new(), 1);
        for (ty, values) in lists {
            let each =
                (0..count).map(|key| values[key / stride % values.len()].clone().into_owned());
            columns.push((ty.clone(), each.collect()));
            stride *= values.len();
        }
        Some(columns)
    }

    pub async fn read(
        &self,
        values: &Values<'_>,
        note_read: impl FnOnce(&LocalRows),
    ) -> Option<RecordBatch> {
        let terms =
            self.terms.iter().map(|term| values.put_in(term).ok()).collect::<Option<Vec<_>>>()?;
        let borrowed: Vec<_> = terms.iter().collect();
        let keys = self.keys(&borrowed);
        let plan =
            keys.is_none().then(|| self.indexes.plan(&borrowed, self.first.as_ref())).flatten();
        if keys.is_none() && plan.is_none() && self.table.row_bytes() > BYTES_MAX {
            return None;
        }
        let is_settled = keys.is_some() && terms.len() == self.key.len();
        let predicate = plan::balanced(terms, Expr::and).filter(|_| !is_settled);
        let predicate =
            predicate.map(|all| compile(&guard_filter(all), &self.input)).transpose().ok()?;
        let reading = Reading { source: self, predicate, last: Default::default() };

        let local = self.table.local_rows(keys).await.ok()??;
        let (rows, mut found) = (&local.rows, None);
        if let Some(plan) = plan {
            let to_index: usize = plan.indexes().into_iter().map(|it| rows.rows_to_index(it)).sum();
            (to_index <= ROWS_TO_INDEX_MAX).then_some(())?;
            let (schema, expressions) = (&*local.schema, &*self.table.index_expressions());
            let search = IndexSearch { schema, rows, expressions, reader: &Reader::FOREGROUND };
            let entries_max =
                if rows.live_rows > ROWS_MAX { 2 * ROWS_MAX } else { rows.live_rows / 2 };
            found = plan.find(&search, &reading, entries_max).await.ok()?;
        }
        let is_by_order = found.as_ref().is_some_and(|found| found.is_by_order);
        let hits = match found.map(|found| found.hits).or_else(|| local.found.clone()) {
            Some(hits) => hits,
            None => (rows.live_rows <= ROWS_MAX).then(|| Hits::all(&rows.parts))?,
        };
        let count = hits.count(&rows.parts);
        let last = reading.last.lock().take().filter(|last| is_by_order && last.0 == count);
        let passed = match last {
            Some((_, passed)) => passed,
            None => reading.read(&hits, &rows.parts).await.ok()?,
        };
        rows.check_segments().ok()?;
        note_read(&local);
        passed.project(&Vec::from_iter(0..self.outputs)).ok()
    }
}

impl Reading<'_> {
    /// Returns the hits that pass the terms.
    async fn read(&self, hits: &Hits, parts: &[Part]) -> Result<RecordBatch> {
        if hits.count(parts) > ROWS_MAX || hits.bytes(parts) > BYTES_MAX {
            return Err(keelstore_core::Error::past_limit("the query is not small"));
        }
        let Source { columns, schema, .. } = self.source;
        let types: Vec<_> = schema.fields().iter().map(|field| field.data_type()).collect();
        let (count, cells) = hits.fetch(parts, columns, &types, &Reader::FOREGROUND).await?;
        let filter = || {
            let rows = batch(schema, cells, count)?;
            let Some(predicate) = &self.predicate else { return Ok(rows) };
            let passed = predicate.evaluate(&rows)?.into_array(count)?;
            passing(rows, &passed)
        };
        keelstore_formats::catching(filter)
            .map_err(keelstore_core::Error::invalid)?
            .map_err(from_datafusion)
    }
}

impl Terms for Reading<'_> {
    async fn passing(&self, search: &IndexSearch<'_>, hits: &Hits) -> Result<usize> {
        let (parts, passed) = (&search.rows.parts, self.read(hits, &search.rows.parts).await?);
        Ok(self.last.lock().insert((hits.count(parts), passed)).1.num_rows())
    }
}
