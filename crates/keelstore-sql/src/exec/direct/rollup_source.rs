//! Reads the entries of a direct plan from a live view's rollup, if they are few.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, TableScan};
use keelstore_core::Reader;
use keelstore_engine::LocalRows;

use super::batches::passing;
use super::computed::Values;
use super::source::{ROWS_MAX, terms_of};
use crate::exec::evaluate::compile;
use crate::exec::plan;
use crate::exec::rollup::Entries;
use crate::exec::scan::RollupAtOnePosition;
use crate::exec::short_circuit::guard_filter;

pub(super) struct RollupSource {
    pub rollup: RollupAtOnePosition,
    input: DFSchema,
    outputs: Vec<usize>,
    terms: Vec<Expr>,
    /// See [`Rewritten::assumed`](crate::exec::views::Rewritten::assumed).
    pub assumed: Vec<(Expr, Expr)>,
}

impl RollupSource {
    /// `above` are the predicates of the filters that follow the scan.
    pub fn new(scan: &TableScan, above: Vec<&Expr>) -> Option<Self> {
        let rollup = RollupAtOnePosition::of(scan)?;
        Some(Self {
            input: DFSchema::try_from(rollup.schema.clone()).ok()?,
            outputs: scan
                .projection
                .clone()
                .unwrap_or_else(|| (0..rollup.schema.fields().len()).collect()),
            terms: terms_of(scan, above),
            assumed: Vec::new(),
            rollup,
        })
    }

    pub async fn read(
        &self,
        values: &Values<'_>,
        note_read: impl FnOnce(&LocalRows),
    ) -> Option<RecordBatch> {
        let holds =
            |(term, of_view): &(Expr, Expr)| values.put_in(term).is_ok_and(|term| term == *of_view);
        self.assumed.iter().all(holds).then_some(())?;
        let terms =
            self.terms.iter().map(|term| values.put_in(term).ok()).collect::<Option<Vec<_>>>()?;
        let (read, table) = (self.rollup.read_for(&terms), &self.rollup.table.table);
        let local = table.local_rows(None).await.ok()??;
        let (rollups, ranges) =
            (table.local_rollups(&local, read.fingerprint).await?, read.ranges_to_count());
        let entries: u64 =
            rollups.iter().flat_map(|runs| runs.iter()).map(|run| run.entries_in(&ranges)).sum();
        // The estimate counts whole pages, and each run by itself.
        (entries <= 4 * ROWS_MAX as u64).then_some(())?;
        let mut entries =
            Entries::new(Arc::new(read), self.rollup.schema.clone(), rollups, Reader::FOREGROUND);
        let mut rows = entries.next_batch(ROWS_MAX).await.ok().filter(|_| entries.is_done())?;
        if let Some(all) = plan::balanced(terms, Expr::and) {
            let predicate = compile(&guard_filter(all), &self.input).ok()?;
            let filter =
                || passing(rows.clone(), &predicate.evaluate(&rows)?.into_array(rows.num_rows())?);
            rows = keelstore_formats::catching(filter).ok()?.ok()?;
        }
        note_read(&local);
        rows.project(&self.outputs).ok()
    }
}
