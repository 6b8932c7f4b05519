//! Adds rows to a rollup.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, Rows};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use keelstore_core::{Error, Result, Tally};

use super::amounts::{self, COUNT};
use super::{RollupSpec, key_converter, value_converter};
use crate::common::error::from_datafusion;
use crate::common::result_limit;
use crate::exec::evaluate::{compile, for_one_batch};
use crate::exec::plan;
use crate::exec::short_circuit::guard_filter;

/// A group's key, and a value, must each fit a page. The key's length also ends the keys of the other families.
const KEY_BYTES_MAX: usize = 32 << 10;

type Compiled = Arc<dyn PhysicalExpr>;

pub(crate) struct Summarizer {
    pub spec: Arc<RollupSpec>,
    input: SchemaRef,
    filter: Option<Compiled>,
    keys: (Vec<Compiled>, RowConverter),
    measures: Vec<Compiled>,
    families: Vec<(Compiled, RowConverter)>,
}

fn evaluate(expr: &Compiled, rows: &RecordBatch) -> Result<ArrayRef> {
    expr.evaluate(rows)
        .and_then(|values| values.into_array(rows.num_rows()))
        .map_err(from_datafusion)
}

fn encode(converter: &RowConverter, columns: &[ArrayRef]) -> Result<Rows> {
    let rows = converter.convert_columns(columns)?;
    if rows.lengths().any(|bytes| bytes > KEY_BYTES_MAX) {
        return Err(Error::past_limit(
            "a group's key or a value is past the limit of 32 KiB, so the view scans its table",
        ));
    }
    Ok(rows)
}

impl Summarizer {
    /// `input` has the view's inputs.
    pub fn new(spec: RollupSpec, input: &DFSchema) -> Result<Self> {
        let one = |expr: &Expr| for_one_batch(expr.clone(), input);
        let filter = plan::balanced(spec.terms.clone(), Expr::and)
            .map(|all| compile(&guard_filter(all), input));
        let family =
            |(expr, ty, wanted): &(_, _, _)| Ok((one(expr)?, value_converter(ty, *wanted)?));
        let keys = spec.keys.iter().map(|it| one(&it.0)).collect::<Result<_>>()?;
        Ok(Self {
            input: input.inner().clone(),
            filter: filter.transpose().map_err(from_datafusion)?,
            keys: (keys, key_converter(spec.keys.iter().map(|it| &it.1))?),
            measures: spec.measures.iter().map(|it| one(&it.0)).collect::<Result<_>>()?,
            families: spec.families.iter().map(family).collect::<Result<_>>()?,
            spec: spec.into(),
        })
    }

    /// See [`keelstore_core::Summarizers::summarize`].
    pub fn summarize(
        &self,
        inputs: Vec<ArrayRef>,
        rows: usize,
        sign: i128,
        tally: &mut Tally,
    ) -> Result<()> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let rows = RecordBatch::try_new_with_options(self.input.clone(), inputs, &options)?;
        keelstore_formats::catching(|| self.add_in_pieces(&rows, sign, tally))
            .map_err(Error::invalid)?
    }

    /// Takes fewer rows at a time if the values of all would be too large.
    fn add_in_pieces(&self, rows: &RecordBatch, sign: i128, tally: &mut Tally) -> Result<()> {
        let half = rows.num_rows() / 2;
        match self.add(rows.clone(), sign, tally) {
            Err(error) if result_limit::is_passed(&error) && half > 0 => {
                self.add_in_pieces(&rows.slice(0, half), sign, tally)?;
                self.add_in_pieces(&rows.slice(half, rows.num_rows() - half), sign, tally)
            }
            added => added,
        }
    }

    /// It computes all values before it changes the tally.
    fn add(&self, mut rows: RecordBatch, sign: i128, tally: &mut Tally) -> Result<()> {
        if let Some(filter) = &self.filter {
            rows = filter_record_batch(&rows, evaluate(filter, &rows)?.as_boolean())?;
        }
        let count = rows.num_rows();
        if count == 0 {
            return Ok(());
        }
        let all = |exprs: &[Compiled]| {
            exprs.iter().map(|expr| evaluate(expr, &rows)).collect::<Result<Vec<_>>>()
        };
        let keys = (!self.keys.0.is_empty())
            .then(|| encode(&self.keys.1, &all(&self.keys.0)?))
            .transpose()?;
        let key = |row: usize| keys.as_ref().map_or(&[][..], |keys| keys.row(row).data());
        let values = self
            .families
            .iter()
            .map(|(expr, converter)| encode(converter, &[evaluate(expr, &rows)?]));
        let (values, measures) = (values.collect::<Result<Vec<_>>>()?, all(&self.measures)?);

        let groups = tally.family(0);
        let entries: Vec<_> = (0..count).map(|row| groups.entry(key(row))).collect();
        let counts = groups.lane(0);
        entries.iter().for_each(|&entry| counts[entry as usize] += sign);
        for ((number, values), (_, measure)) in (1..).zip(measures).zip(&self.spec.measures) {
            let mut add = |row: usize, part: u64, amount: i128| {
                groups.add(entries[row], part << 8 | number, sign * amount)
            };
            if let Some(nulls) = values.logical_nulls() {
                (!nulls.inner()).set_indices().for_each(|row| add(row, COUNT, 1));
            }
            amounts::for_each(&values, *measure, add)?;
        }
        let mut whole = Vec::new();
        for (values, number) in values.iter().zip(1..=u8::MAX) {
            let family = tally.family(number);
            for (row, value) in values.iter().enumerate() {
                whole.clear();
                for piece in [key(row), value.data(), &(key(row).len() as u16).to_be_bytes()] {
                    whole.extend_from_slice(piece);
                }
                let entry = family.entry(&whole);
                family.add(entry, 0, sign);
            }
        }
        Ok(())
    }
}
