//! Runs a correlated subquery for many input rows at a time.
//!
//! Input rows are processed in groups called rounds. A round finds the distinct sets of parameter
//! values among its rows, and numbers them. Nearly every subquery can then be planned once, as a
//! join with those values. Any other subquery is planned separately for each set of values.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array, new_null_array,
};
use arrow::compute::{concat_batches, take_arrays};
use arrow::datatypes::UInt32Type;
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::MemTable;
use datafusion::common::{Column, ScalarValue};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, Result};
use keelstore_formats::plain_bytes;
use tokio::sync::mpsc::Sender;

use crate::common::error::from_datafusion;
use crate::exec::dependent::join_numbered;
use crate::exec::evaluate::fold_constants;
use crate::exec::plan::{self, Apply, ApplyKind};
use crate::exec::shared::with_schema;
use crate::exec::statement::StatementContext;
use crate::exec::{self, Batches};

/// The target number of input rows in the first round. Each round scans the subquery's tables
/// again, so later rounds are larger. The first ones are small so that a LIMIT can stop early.
const FIRST_ROUND_ROWS: usize = 1 << 13;
const ROUND_ROWS_MAX: usize = 1 << 20;

type Output = Sender<datafusion::common::Result<RecordBatch>>;

pub(super) struct Rounds {
    statement: Arc<StatementContext>,
    pub apply: Apply,
    /// The indexes of the subquery's parameters among the input's columns.
    parameters: Vec<usize>,
    condition: Option<usize>,
    is_volatile: bool,
}

/// The distinct sets of parameter values in a round.
struct Domain {
    /// For each input row, the number assigned to its set of parameter values, or `None` if the
    /// subquery does not run for that row.
    numbers: Vec<Option<u32>>,
    values: Vec<ArrayRef>,
    count: u32,
}

impl Rounds {
    pub fn new(statement: Arc<StatementContext>, apply: Apply) -> datafusion::common::Result<Self> {
        let index = |column| apply.input.schema().index_of_column(column);
        let parameters = apply.parameters.iter().map(index).collect::<Result<_, _>>()?;
        let condition = apply.condition().map(index).transpose()?;
        Ok(Self {
            statement,
            parameters,
            condition,
            is_volatile: plan::is_volatile(&apply.subquery),
            apply,
        })
    }

    pub async fn run(&self, input: SendableRecordBatchStream, output: Output) -> Result<()> {
        let (schema, mut input) = (input.schema(), input.fuse());
        let memory = MemoryConsumer::new("a subquery").with_can_spill(true);
        let memory = memory.register(&self.statement.session.runtime_env().memory_pool);
        let reads_tables =
            plan::any_step(&self.apply.subquery, |step| matches!(step, LogicalPlan::TableScan(_)));
        let mut rows_max = if reads_tables { FIRST_ROUND_ROWS } else { 0 };
        loop {
            let (mut batches, mut rows) = (Vec::new(), 0);
            while let Some(batch) = input.try_next().await.map_err(from_datafusion)? {
                rows += batch.num_rows();
                // Reserve memory for the rows, their concatenated copy, the parameter values and
                // the subquery's results.
                let is_full =
                    memory.try_grow(4 * plain_bytes(&batch) + 64 * batch.num_rows()).is_err();
                batches.push(batch);
                if rows > 0 && (is_full || rows >= rows_max) {
                    break;
                }
            }
            if rows == 0 {
                return Ok(());
            }
            self.round(concat_batches(&schema, &std::mem::take(&mut batches))?, &output).await?;
            memory.free();
            rows_max = (rows_max * 8).min(ROUND_ROWS_MAX);
        }
    }

    fn domain(&self, input: &RecordBatch) -> Result<Domain> {
        let columns: Vec<_> =
            self.parameters.iter().map(|&index| input.column(index).clone()).collect();
        let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
        let keys = RowConverter::new(fields.collect())?.convert_columns(&columns)?;
        let condition = self.condition.map(|index| input.column(index).as_boolean());
        let (mut known, mut firsts) = (HashMap::new(), Vec::new());
        let number = |row: usize| {
            if condition.is_some_and(|it| !it.value(row) || arrow::array::Array::is_null(it, row)) {
                return None;
            }
            // A volatile subquery such as `random() * x` is evaluated again for each row, even if
            // the parameter values are equal.
            let key =
                ((!columns.is_empty()).then(|| keys.row(row)), self.is_volatile.then_some(row));
            Some(*known.entry(key).or_insert_with(|| {
                firsts.push(row as u32);
                firsts.len() as u32 - 1
            }))
        };
        let numbers = (0..input.num_rows()).map(number).collect();
        let count = firsts.len() as u32;
        Ok(Domain {
            numbers,
            values: take_arrays(&columns, &UInt32Array::from(firsts), None)?,
            count,
        })
    }

    /// Runs the subquery. The last column of each result row is the number of the set of parameter
    /// values that produced it.
    async fn results(&self, domain: &Domain) -> Result<Batches> {
        let (subquery, id) = (&self.apply.subquery, Column::from_name("_id"));
        let numbers: ArrayRef = Arc::new(UInt32Array::from_iter_values(0..domain.count));
        let arrays = domain.values.iter().chain([&numbers]).enumerate();
        let batch = RecordBatch::try_from_iter(
            arrays.map(|(nth, array)| (nth.to_string(), array.clone())),
        )?;
        let size = self.statement.session.config().batch_size();
        let pieces = (0..batch.num_rows())
            .step_by(size)
            .map(|at| batch.slice(at, size.min(batch.num_rows() - at)));
        let table =
            MemTable::try_new(batch.schema(), vec![pieces.collect()]).map_err(from_datafusion)?;
        let scan = plan::scan("_parameters", Arc::new(table))?;
        let names = self.apply.parameters.iter().chain([&id]);
        let named = plan::columns(&scan)
            .into_iter()
            .zip(names)
            .map(|(value, name)| plan::named(value, name))
            .collect();
        // A single set of values is substituted rather than joined, so that scans can use the
        // values as constants.
        let outer = plan::project(scan, named)?;
        if let Some(joined) =
            (domain.count > 1).then(|| join_numbered(&outer, &id, subquery)).transpose()?.flatten()
        {
            let joined =
                plan::project(joined, [plan::columns(subquery), vec![Expr::Column(id)]].concat())?;
            return exec::run(&self.statement, joined).await;
        }
        let (statement, apply, values) =
            (self.statement.clone(), self.apply.clone(), domain.values.clone());
        let plans = (0..domain.count).map(move |number| with_values(&apply, &values, number));
        let each = move |plan| {
            let statement = statement.clone();
            async move {
                tokio::task::yield_now().await;
                exec::run(&statement, plan).await
            }
        };
        Ok(stream::iter(plans).and_then(each).try_flatten().boxed())
    }

    async fn round(&self, input: RecordBatch, output: &Output) -> Result<()> {
        let domain = self.domain(&input)?;
        let mut results = self.results(&domain).await?;
        let numbers_of = |batch: &RecordBatch| {
            batch.columns().last().expect("it has them").as_primitive::<UInt32Type>().clone()
        };
        if let ApplyKind::Value(_) = self.apply.kind {
            let batches: Vec<_> = results.try_collect().await?;
            let fields = self.apply.schema.fields()[input.num_columns()..].iter().cloned();
            let number =
                arrow::datatypes::Field::new("_id", arrow::datatypes::DataType::UInt32, true);
            let schema = Arc::new(arrow::datatypes::Schema::new(
                fields.chain([number.into()]).collect::<Vec<_>>(),
            ));
            let batches = batches
                .iter()
                .map(|batch| with_schema(batch, &schema))
                .collect::<Result<Vec<_>>>()?;
            let (found, mut places) =
                (concat_batches(&schema, &batches)?, vec![None; domain.count as usize]);
            for (row, &number) in (0..).zip(numbers_of(&found).values()) {
                places[number as usize] = Some(row);
            }
            let pairs = (0..)
                .zip(&domain.numbers)
                .map(|(row, number)| (row, number.and_then(|it| places[it as usize])));
            return self.send(&input, Some(&found), pairs, output).await;
        }
        let mut rows_of = vec![Vec::new(); domain.count as usize];
        (0..)
            .zip(domain.numbers.iter().flatten())
            .for_each(|(row, &number)| rows_of[number as usize].push(row));
        let mut is_found = vec![false; rows_of.len()];
        while let Some(found) = results.try_next().await? {
            let numbers = numbers_of(&found).values().to_vec();
            numbers.iter().for_each(|&number| is_found[number as usize] = true);
            let pairs = Pairs { rows_of: &rows_of, numbers: &numbers, found: 0, nth: 0 };
            self.send(&input, Some(&found), pairs, output).await?;
        }
        if self.apply.kind == ApplyKind::Inner {
            return Ok(());
        }
        let alone = rows_of.iter().zip(is_found).filter(|(_, is_found)| !is_found);
        let alone: Vec<_> = alone.flat_map(|(rows, _)| rows).map(|&row| (row, None)).collect();
        self.send(&input, None, alone.into_iter(), output).await
    }

    /// Sends the joined rows to `output`. Each pair is the index of a row in `input` and the index
    /// of its match in `found`, or `None` to fill the subquery's columns with NULLs.
    async fn send(
        &self,
        input: &RecordBatch,
        found: Option<&RecordBatch>,
        mut pairs: impl Iterator<Item = (u32, Option<u32>)>,
        output: &Output,
    ) -> Result<()> {
        let schema = self.apply.schema.inner();
        loop {
            let (left, right): (Vec<_>, Vec<_>) =
                pairs.by_ref().take(self.statement.session.config().batch_size()).unzip();
            let rows = left.len();
            if rows == 0 {
                return Ok(());
            }
            let mut columns = take_arrays(input.columns(), &UInt32Array::from(left), None)?;
            let fields = &schema.fields()[columns.len()..];
            columns.extend(match found.filter(|found| found.num_rows() > 0) {
                Some(found) => {
                    take_arrays(&found.columns()[..fields.len()], &UInt32Array::from(right), None)?
                }
                None => {
                    fields.iter().map(|field| new_null_array(field.data_type(), rows)).collect()
                }
            });
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &options)?;
            output.send(Ok(batch)).await.map_err(|_| Error::unavailable("the query has ended"))?;
        }
    }
}

/// Pairs each result row of the subquery with each input row that has the same parameter values.
struct Pairs<'a> {
    rows_of: &'a [Vec<u32>],
    numbers: &'a [u32],
    found: usize,
    nth: usize,
}

impl Iterator for Pairs<'_> {
    type Item = (u32, Option<u32>);

    fn next(&mut self) -> Option<Self::Item> {
        let rows = &self.rows_of[*self.numbers.get(self.found)? as usize];
        let pair = (rows[self.nth], Some(self.found as u32));
        (self.found, self.nth) = if self.nth + 1 < rows.len() {
            (self.found, self.nth + 1)
        } else {
            (self.found + 1, 0)
        };
        Some(pair)
    }
}

/// Returns the subquery with its parameters replaced by the set of values numbered `number`.
fn with_values(apply: &Apply, values: &[ArrayRef], number: u32) -> Result<LogicalPlan> {
    let values = values.iter().map(|array| ScalarValue::try_from_array(array, number as usize));
    let values = values.collect::<Result<Vec<_>, _>>().map_err(from_datafusion)?;
    let value = |node: &Expr| {
        let Expr::OuterReferenceColumn(_, column) = node else { return None };
        Some(lit(values[apply.parameters.iter().position(|own| own == column)?].clone()))
    };
    let subquery = plan::map_exprs(apply.subquery.clone(), &|expr| {
        fold_constants(plan::replace(expr, value))
    })?;
    plan::extend(subquery, vec![lit(number).alias("_id")])
}
