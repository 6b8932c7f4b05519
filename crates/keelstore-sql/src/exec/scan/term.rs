//! One conjunct (AND term) of a scan's filter.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt8Array};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::utils::{collect_columns, reassign_expr_columns};
use keelstore_core::{Columns, DictionaryText};

use super::select::Selection;

#[derive(Debug)]
pub(super) struct Term {
    /// The indexes of the table's columns that the term reads.
    columns: Vec<usize>,
    schema: SchemaRef,
    predicate: Arc<dyn PhysicalExpr>,
}

impl Term {
    pub fn new(table: &SchemaRef, predicate: Arc<dyn PhysicalExpr>) -> Result<Self> {
        let columns =
            collect_columns(&predicate).into_iter().map(|column| table.index_of(column.name()));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let schema = Arc::new(table.project(&columns)?);
        Ok(Self { predicate: reassign_expr_columns(predicate, &schema)?, columns, schema })
    }

    /// Returns the rows of a chunk that pass, if the term reads only one column and that column is
    /// dictionary-encoded.
    pub fn evaluate_dictionary(&self, chunk: &Columns) -> Option<Result<BooleanBuffer>> {
        let [column] = self.columns[..] else { return None };
        Some(self.of_dictionary(DictionaryText::of(chunk.get(column))?))
    }

    /// Returns one bit for each of `rows`, which is set if the row passes.
    pub fn evaluate(&self, chunk: &Columns, rows: &Selection) -> Result<BooleanBuffer> {
        let columns = self.columns.iter().zip(self.schema.fields());
        let columns = columns.map(|(&column, field)| rows.of(chunk.get(column), field.data_type()));
        self.of_plain(columns.collect::<Result<_>>()?, rows.len())
    }

    fn of_plain(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<BooleanBuffer> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?;
        let passed = self.predicate.evaluate(&batch)?.into_array(rows)?;
        Ok(match (passed.as_boolean_opt(), passed.nulls()) {
            (Some(passed), Some(nulls)) => passed.values() & nulls.inner(),
            (Some(passed), None) => passed.values().clone(),
            // The predicate is an untyped NULL, which no row passes.
            (None, _) => BooleanBuffer::new_unset(rows),
        })
    }

    /// Evaluates the term once for each dictionary value and once for NULL, and maps the results to
    /// the rows.
    fn of_dictionary(
        &self,
        encoded @ DictionaryText { codes, values }: DictionaryText,
    ) -> Result<BooleanBuffer> {
        let each: UInt8Array =
            (0..values.len()).map(|code| Some(code as u8)).chain([None]).collect();
        let judged = self.of_plain(
            vec![Arc::new(DictionaryText { codes: &each, values }.plain())],
            each.len(),
        )?;
        let passing: Vec<_> = judged.slice(0, values.len()).set_indices().collect();
        let passed = match passing[..] {
            [] => BooleanBuffer::new_unset(codes.len()),
            // The passing codes form one range, so no look-up table is needed. This is the usual
            // case, because the dictionary is sorted.
            [first, ..] if passing.last() == Some(&(first + passing.len() - 1)) => {
                let (first, span) = (first as u8, (passing.len() - 1) as u8);
                pack(codes.values(), |code| code.wrapping_sub(first) <= span)
            }
            _ => {
                let passes = encoded.table(|code| judged.value(code));
                pack(codes.values(), |code| passes[usize::from(code)])
            }
        };
        Ok(match codes.nulls() {
            None => passed,
            Some(nulls) if judged.value(values.len()) => &passed | &!nulls.inner(),
            Some(nulls) => &passed & nulls.inner(),
        })
    }
}

/// Returns one bit for each code, which is set if the code passes. There are two loops so that the
/// first can be vectorised.
fn pack(codes: &[u8], passes: impl Fn(u8) -> bool) -> BooleanBuffer {
    let mut bytes: Vec<u8> = codes.iter().map(|&code| passes(code).into()).collect();
    bytes.resize(codes.len().next_multiple_of(8), 0);
    let to_bits = |eight: &[u8; 8]| {
        (u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
    };
    let bits: Vec<u8> = bytes.as_chunks().0.iter().map(to_bits).collect();
    BooleanBuffer::new(Buffer::from_vec(bits), 0, codes.len())
}
