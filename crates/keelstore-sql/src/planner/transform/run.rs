//! Evaluates a transform on a batch of records, and reports errors per record: an expression that
//! fails is retried on each half of the batch, until the failing records are isolated.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat, take, take_record_batch};
use arrow::datatypes::FieldRef;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use keelstore_core::{ColumnType, Draft, Error, Given, Micros, Op, Result, Violation};
use keelstore_formats::{
    Inputs, RawCells, Transform, Transformed, catching, convert_column, op_named, plain_bytes,
};

use super::{Exprs, Planned};
use crate::common::error::from_datafusion;
use crate::exec::for_one_batch;

const RESULT_BYTES_MAX: usize = 256 << 20;

type Physical = Arc<dyn PhysicalExpr>;

pub(super) struct Compiled {
    planned: Planned,
    /// For each column of the table, the input columns that its expression reads.
    reads: Vec<Vec<usize>>,
    /// The compiled expressions. `None` if they read the clock, and so are compiled for each batch.
    physical: Option<Exprs<Physical>>,
}

impl Planned {
    fn index(&self, column: &datafusion::common::Column) -> usize {
        self.schema.index_of_column(column).expect("it was planned on this schema")
    }

    fn physical(&self, exprs: &Exprs<Expr>) -> Result<Exprs<Physical>> {
        let make = |expr: &Option<Expr>| {
            expr.clone().map(|expr| for_one_batch(expr, &self.schema)).transpose()
        };
        let outputs = exprs.outputs.iter().map(make).collect::<Result<_>>()?;
        Ok(Exprs { op: make(&exprs.op)?, filter: make(&exprs.filter)?, outputs })
    }
}

impl Compiled {
    pub fn new(mut planned: Planned) -> Result<Self> {
        let read_by = |expr: &Option<Expr>| {
            let columns =
                expr.iter().flat_map(Expr::column_refs).map(|column| planned.index(column));
            columns.filter(|&input| input < planned.inputs.columns.len()).collect::<Vec<_>>()
        };
        let reads: Vec<_> = planned.exprs.outputs.iter().map(read_by).collect();
        planned.inputs.deciding =
            [read_by(&planned.exprs.op), read_by(&planned.exprs.filter)].concat();
        planned.inputs.key =
            planned.table.key_columns().iter().flat_map(|&column| reads[column].clone()).collect();
        planned.inputs.key.sort_unstable();
        planned.inputs.key.dedup();
        let physical = Some(planned.physical(&planned.exprs)?).filter(|_| !planned.reads_clock);
        Ok(Self { planned, reads, physical })
    }
}

/// A subset of a batch's records: their indexes in the batch, and their rows.
struct Subset {
    records: Vec<u32>,
    batch: RecordBatch,
}

/// The first error of each record that has one.
#[derive(Default)]
struct Failures(BTreeMap<u32, String>);

impl Subset {
    fn of(all: &RecordBatch, records: Vec<u32>) -> Result<Self> {
        let batch = match records.len() == all.num_rows() || all.num_columns() == 0 {
            true => all.slice(0, records.len()),
            false => take_record_batch(all, &UInt32Array::from(records.clone()))?,
        };
        Ok(Self { records, batch })
    }

    /// Evaluates `expr`. A record on which it fails gets NULL and an entry in `failures`. `what`
    /// names the computed value in error messages.
    fn evaluate(&self, expr: &Physical, what: &str, failures: &mut Failures) -> Result<ArrayRef> {
        let (mut pending, mut done) = (Vec::from_iter(Some(0..self.records.len())), Vec::new());
        let mut bytes = 0;
        while let Some(range) = pending.pop().filter(|range| !range.is_empty()) {
            let batch = self.batch.slice(range.start, range.len());
            let evaluate = || expr.evaluate(&batch)?.into_array(range.len());
            let sort = |values: Result<_, _>| values.map_err(|e| from_datafusion(e).message);
            match catching(evaluate).and_then(sort) {
                Ok(values) if range.len() == self.records.len() => return Ok(values),
                Ok(values) => {
                    // A function limits its output per batch, but each half counts as a new batch,
                    // so the total needs its own limit.
                    bytes += plain_bytes(&RecordBatch::try_from_iter([("", values.clone())])?);
                    if bytes > RESULT_BYTES_MAX {
                        return Err(Error::too_large(format!(
                            "{what}: the transform is past the limit of 256 MiB for one batch of \
                             records"
                        )));
                    }
                    done.push(Ok(values));
                }
                Err(cause) if range.len() == 1 => {
                    failures.add(self.records[range.start], format!("{what}: {cause}"));
                    done.push(Err(()));
                }
                Err(_) => {
                    let middle = range.start + range.len() / 2;
                    pending.extend([middle..range.end, range.start..middle]);
                }
            }
        }
        let Some(Ok(first)) = done.iter().find(|values| values.is_ok()) else {
            return Ok(new_null_array(&arrow::datatypes::DataType::Null, self.records.len()));
        };
        let null = new_null_array(first.data_type(), 1);
        Ok(concat(
            &done
                .iter()
                .map(|values| values.as_ref().unwrap_or(&null).as_ref())
                .collect::<Vec<_>>(),
        )?)
    }
}

impl Failures {
    fn add(&mut self, record: u32, message: String) {
        self.0.entry(record).or_insert(message);
    }
}

impl Transform for Compiled {
    fn inputs(&self) -> &Inputs {
        &self.planned.inputs
    }

    fn reads(&self, column: usize) -> &[usize] {
        &self.reads[column]
    }

    fn writes(&self, column: usize) -> bool {
        self.planned.exprs.outputs[column].is_some()
    }

    fn apply(&self, records: &Draft, bare: &[u32], now: Micros) -> Result<Transformed> {
        let (planned, len, mut failures) = (&self.planned, records.ops.len(), Failures::default());
        let for_now = self
            .physical
            .is_none()
            .then(|| planned.physical(&planned.declared.bind(now)?.0))
            .transpose()?;
        let exprs = for_now.as_ref().or(self.physical.as_ref()).expect("there is one or the other");
        let values = |(given, field): (&Option<Given>, &FieldRef)| {
            given.as_ref().map_or_else(
                || new_null_array(field.data_type(), len),
                |given| given.values.clone(),
            )
        };
        let columns = records.columns.iter().zip(planned.schema.fields()).map(values).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        let all =
            RecordBatch::try_new_with_options(planned.schema.inner().clone(), columns, &options)?;

        let mut ops = records.ops.clone();
        let upserts = |ops: &[Op], among: &[u32]| {
            Subset::of(
                &all,
                among.iter().copied().filter(|&record| !ops[record as usize].removes()).collect(),
            )
        };
        let mut kept: Vec<u32> = (0..len as u32).collect();
        if let Some(expr) = &exprs.op {
            let some = upserts(&ops, &kept)?;
            let words = RawCells::new(&some.evaluate(expr, "_op", &mut failures)?, true)?;
            for (nth, &record) in some.records.iter().enumerate() {
                let word = words.at(nth, &ColumnType::Text).map_err(|error| error.message);
                match word.and_then(|word| op_named(&word)) {
                    Ok(Op::Delete) => ops[record as usize] = Op::Delete,
                    Ok(_) => {}
                    Err(message) => failures.add(record, message),
                }
            }
        }
        if let Some(expr) = &exprs.filter {
            let (some, mut is_kept) = (upserts(&ops, &kept)?, vec![true; len]);
            let passed = some.evaluate(expr, "WHERE", &mut failures)?;
            let passed = passed.as_boolean_opt();
            for (nth, &record) in some.records.iter().enumerate() {
                is_kept[record as usize] =
                    passed.is_some_and(|passed| passed.is_valid(nth) && passed.value(nth));
            }
            kept.retain(|&record| is_kept[record as usize]);
        }

        // For a delete, only the columns that identify the event are computed: its key and its
        // version.
        let (kept, mut columns) = (Subset::of(&all, kept)?, Vec::new());
        let has_deletes = kept.records.iter().any(|&record| ops[record as usize].removes());
        let upserts = has_deletes.then(|| upserts(&ops, &kept.records)).transpose()?;
        let versioned =
            kept.records.iter().copied().filter(|record| bare.binary_search(record).is_err());
        let versioned =
            (!bare.is_empty()).then(|| Subset::of(&all, versioned.collect())).transpose()?;
        for (index, expr) in exprs.outputs.iter().enumerate() {
            let some = match planned.table.identifies(index) {
                true => {
                    versioned.as_ref().filter(|_| planned.table.version_column() == Some(index))
                }
                false => upserts.as_ref(),
            };
            let some = some.unwrap_or(&kept);
            let given = expr
                .as_ref()
                .map(|expr| self.output(index, expr, records, some, &kept, &mut failures));
            columns.push(given.transpose()?);
        }

        let ops = kept.records.iter().map(|&record| ops[record as usize]).collect();
        let (mut draft, mut origins) = (Draft { ops, columns }, kept.records);
        if !failures.0.is_empty() {
            let is_good = |record: &u32| !failures.0.contains_key(record);
            let good: Vec<u32> = (0..)
                .zip(&origins)
                .filter(|(_, record)| is_good(record))
                .map(|(nth, _)| nth)
                .collect();
            origins.retain(is_good);
            draft = draft.select(&good)?;
        }
        let violations = failures
            .0
            .into_iter()
            .map(|(record, message)| Violation::new(record as usize, message));
        Ok(Transformed { draft, origins, violations: violations.collect() })
    }
}

impl Compiled {
    /// Computes one output column for the `kept` records. It is evaluated for the subset `some`,
    /// and is absent in the others.
    fn output(
        &self,
        index: usize,
        expr: &Physical,
        records: &Draft,
        some: &Subset,
        kept: &Subset,
        failures: &mut Failures,
    ) -> Result<Given> {
        let (planned, column) = (&self.planned, &self.planned.table.columns[index]);
        let bare = planned.exprs.outputs[index].as_ref().and_then(Expr::try_as_col);
        let values = some.evaluate(expr, &format!("column {:?}", column.name), failures)?;
        let (Given { mut values, .. }, bad) =
            convert_column(&values, column, planned.epoch, bare.is_none())?;
        bad.into_iter().for_each(|bad| failures.add(some.records[bad.event], bad.message));

        let mut present = None;
        if some.records.len() < kept.records.len() {
            let place = |record| some.records.binary_search(record).ok().map(|nth| nth as u32);
            let places: UInt32Array = kept.records.iter().map(place).collect();
            (values, present) =
                (take(&values, &places, None)?, places.nulls().map(|nulls| nulls.inner().clone()));
        }
        // A NULL that comes only from absent fields is absent too, so it erases no stored value.
        let inputs: Vec<_> =
            self.reads[index].iter().map(|&input| records.columns[input].as_ref()).collect();
        if !inputs.is_empty()
            && inputs.iter().all(|input| input.is_none_or(|it| it.present.is_some()))
        {
            let is_present = |nth: usize| {
                present.as_ref().is_none_or(|present: &BooleanBuffer| present.value(nth))
                    && (values.is_valid(nth)
                        || inputs
                            .iter()
                            .flatten()
                            .any(|it| it.is_present(kept.records[nth] as usize)))
            };
            present = Some(BooleanBuffer::collect_bool(kept.records.len(), is_present));
        }
        Ok(Given { values, present })
    }
}
