//! Computes the defaults that the applier cannot: the values of serial columns, and expressions.
//!
//! An INSERT is an upsert, so a serial value that a row already has would overwrite that row. That
//! could follow a load with explicit ids, a restore or a promotion. So the table is asked first, and
//! the counter skips past its highest value.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, new_null_array};
use arrow::compute::{cast, concat, interleave, max};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::sqlparser::ast;
use futures::TryStreamExt;
use keelstore_catalog::CounterStep;
use keelstore_core::{
    Column, ColumnDefault, ColumnType, Draft, Error, Given, Op, Result, Sequence, SqlState,
};
use keelstore_engine::{ReadView, Table};
use keelstore_formats::{Epoch, convert_column, loose_name};

use crate::client::Transaction;
use crate::exec::plan;
use crate::parser::stored_query;
use crate::planner::bind::Plan;
use crate::planner::query::Planner;

/// Up to this many values of a key are looked up, and are checked again at the commit.
const LOOK_UPS_MAX: usize = 1024;

pub(super) struct Generator {
    table: Arc<Table>,
    /// A planner with a view of its own. `None` if no column of the table is generated.
    planner: Option<(Planner, ReadView)>,
    /// Whether keys were looked up since the last call of `take_read`.
    has_read: bool,
}

impl Generator {
    pub fn new(planner: &Planner, table: &Arc<Table>, transaction: &Transaction) -> Self {
        let view = table
            .schema()
            .columns
            .iter()
            .any(Column::is_generated)
            .then(|| transaction.work.read_view());
        Self {
            table: table.clone(),
            planner: view.map(|view| (planner.in_view(view.clone()), view)),
            has_read: false,
        }
    }

    /// The view in which the last events' keys were found to be free, if they were looked up.
    pub fn take_read(&mut self) -> Option<&ReadView> {
        let has_read = std::mem::take(&mut self.has_read);
        self.planner.as_ref().map(|(_, view)| view).filter(|_| has_read)
    }

    fn planner(&self) -> &Planner {
        &self.planner.as_ref().expect("a column is generated").0
    }

    /// Gives each upsert the generated columns that it lacks.
    pub async fn fill(&mut self, draft: &mut Draft) -> Result<()> {
        let schema = self.table.schema().clone();
        for (index, column) in
            schema.columns.iter().enumerate().filter(|(_, column)| column.is_generated())
        {
            let given = draft.columns[index].as_ref();
            let lacks = |event: usize| {
                draft.ops[event] == Op::Upsert && !given.is_some_and(|it| it.is_present(event))
            };
            let count = (0..draft.ops.len()).filter(|&event| lacks(event)).count();
            if count == 0 {
                continue;
            }
            let old = given.map_or_else(
                || new_null_array(&column.ty.arrow(), draft.ops.len()),
                |it| it.values.clone(),
            );
            let (new, mut next) = (self.values(index, count, &old).await?, 0..);
            let picks: Vec<_> = (0..draft.ops.len())
                .map(|event| if lacks(event) { (1, next.next().unwrap_or(0)) } else { (0, event) })
                .collect();
            draft.columns[index] = Some(Given::everywhere(interleave(&[&old, &new], &picks)?));
        }
        Ok(())
    }

    /// Adds the generated columns that a batch of input has no field for.
    pub async fn complete(&mut self, mut batch: RecordBatch) -> Result<RecordBatch> {
        let schema = self.table.schema().clone();
        for (index, column) in
            schema.columns.iter().enumerate().filter(|(_, column)| column.is_generated())
        {
            let mut fields = batch.schema_ref().fields().to_vec();
            if batch.num_rows() > 0
                && fields.iter().all(|field| loose_name(field.name()) != loose_name(&column.name))
            {
                let values = self
                    .values(index, batch.num_rows(), &new_null_array(&column.ty.arrow(), 0))
                    .await?;
                fields.push(column.ty.field(&column.name).into());
                batch = RecordBatch::try_new(
                    Arc::new(Schema::new(fields)),
                    [batch.columns(), &[values]].concat(),
                )?;
            }
        }
        Ok(batch)
    }

    /// `given` has the values that other events of the same batch give the column.
    async fn values(&mut self, index: usize, count: usize, given: &ArrayRef) -> Result<ArrayRef> {
        let column = self.table.schema().columns[index].clone();
        let values = match &column.default {
            &Some(ColumnDefault::Serial(sequence)) => {
                self.serials(index, sequence, count, given).await?
            }
            Some(ColumnDefault::Expression(text)) => self.evaluate(text, &column.ty, count).await?,
            _ => unreachable!("it is generated"),
        };
        let (given, bad) = convert_column(&values, &column, Epoch::default(), true)?;
        bad.first().map_or(Ok(given.values), |first| {
            Err(first.state.error(&first.message).at("a DEFAULT"))
        })
    }

    async fn evaluate(&self, text: &str, ty: &ColumnType, count: usize) -> Result<ArrayRef> {
        let ast::Statement::Query(query) =
            *stored_query(&format!("SELECT {text} FROM generate_series(1, {count})"))?
        else {
            return Err(Error::bug("a DEFAULT is no expression"));
        };
        let plan = self.planner().binder().inserted(&query, |_| Ok(vec![ty]))?;
        let batches: Vec<_> = self.planner().execute(plan).await?.batches.try_collect().await?;
        Ok(concat(&batches.iter().map(|batch| batch.column(0).as_ref()).collect::<Vec<_>>())?)
    }

    async fn serials(
        &mut self,
        index: usize,
        Sequence { start, increment, .. }: Sequence,
        count: usize,
        given: &ArrayRef,
    ) -> Result<ArrayRef> {
        let (table, given) = (self.table.clone(), cast(given, &DataType::Int64)?);
        let (column, given) = (&table.schema().columns[index], given.as_primitive::<Int64Type>());
        let constant = |value: i64| {
            ScalarValue::from(value)
                .cast_to(&column.ty.arrow())
                .map(lit)
                .ok()
                .filter(|_| value < i64::MAX)
        };
        let is_used_up = || {
            SqlState::SequenceGeneratorLimitExceeded
                .error(format!("column {:?} has used up the values of {}", column.name, column.ty))
        };
        let (mut floor, by) =
            (start.saturating_sub(increment), increment.saturating_mul(count as i64));
        loop {
            let last =
                table.step_counter(column.id, CounterStep { floor, resets: false, by }).await?;
            let highest = constant(last).ok_or_else(is_used_up)?;
            let values = Int64Array::from_iter_values(
                (0..count as i64).rev().map(|back| last - back * increment),
            );
            let lowest = constant(values.value(0)).ok_or_else(is_used_up)?;
            self.has_read = table.schema().key_columns() == [index] && count <= LOOK_UPS_MAX;
            let is_among = |own: Expr| match self.has_read {
                true => own.in_list(
                    values.values().iter().filter_map(|&it| constant(it)).collect(),
                    false,
                ),
                false => own.clone().gt_eq(lowest.clone()).and(own.lt_eq(highest)),
            };
            let is_taken = values.value(0) == start
                || given.iter().flatten().any(|it| (values.value(0)..=last).contains(&it))
                || self.highest(index, is_among).await?.is_some();
            let stored =
                if is_taken { self.highest(index, |own| own.gt_eq(lowest)).await? } else { None };
            match stored
                .max(max(given).filter(|_| is_taken))
                .filter(|highest| *highest >= values.value(0))
            {
                Some(highest) => floor = highest,
                None => {
                    self.planner().names.client.connection.lock().note_serial(
                        table.id(),
                        column.id,
                        last,
                    );
                    return Ok(Arc::new(values));
                }
            }
        }
    }

    /// The highest stored value of an integer column among those that pass a test.
    async fn highest(&self, index: usize, test: impl FnOnce(Expr) -> Expr) -> Result<Option<i64>> {
        let all = plan::scan(self.table.name(), self.planner().names.statement.open(&self.table))?;
        let own = plan::columns(&all).swap_remove(index);
        let wide = datafusion::logical_expr::cast(own.clone(), DataType::Int64).alias("value");
        let steps = plan::project(plan::filter(all, vec![test(own)])?, vec![wide])?;
        let schema = Arc::new(Schema::new(vec![Field::new("value", DataType::Int64, true)]));
        let batches = self.planner().execute(Plan { steps, schema }).await?.batches;
        batches
            .try_fold(None, async |highest, batch| {
                Ok(max(batch.column(0).as_primitive::<Int64Type>()).max(highest))
            })
            .await
    }
}
