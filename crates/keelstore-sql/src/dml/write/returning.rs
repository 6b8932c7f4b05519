//! RETURNING. Its rows stay in memory until the statement has succeeded, so that a client never sees
//! rows of an attempt that runs again.
//!
//! An INSERT returns each row as the table has stored it. If the table merges events, that takes a
//! read of the written keys, and the commit then fails if another write has changed them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::MemTable;
use datafusion::common::ScalarValue;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::lit;
use datafusion::sql::sqlparser::ast::{self, TableAlias};
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{ColumnType, Events, ROW_ID, Result, Upsert};
use keelstore_engine::Table;

use super::target;
use crate::client::Transaction;
use crate::common::error::from_datafusion;
use crate::common::rows::Rows;
use crate::exec::plan;
use crate::planner::bind::{Binder, Plan};
use crate::planner::query::Planner;

/// With more rows than this, the table is scanned instead of being asked for each key.
const LOOK_UPS_MAX: usize = 4096;

/// Items that count against the memory of queries.
pub(super) struct Kept<T> {
    pub items: Vec<T>,
    memory: MemoryReservation,
}

impl<T> Kept<T> {
    pub fn new(planner: &Planner) -> Self {
        let pool = &planner.names.statement.session.runtime_env().memory_pool;
        Self { items: Vec::new(), memory: MemoryConsumer::new("RETURNING").register(pool) }
    }

    pub fn push(&mut self, item: T, bytes: usize) -> Result<()> {
        self.memory.try_grow(bytes).map(|()| self.items.push(item)).map_err(from_datafusion)
    }
}

impl Kept<RecordBatch> {
    pub fn push_batch(&mut self, batch: RecordBatch) -> Result<()> {
        let bytes = keelstore_formats::plain_bytes(&batch);
        self.push(batch, bytes)
    }

    pub fn into_rows(self, schema: SchemaRef) -> Rows {
        let Self { items, memory } = self;
        let batches = stream::iter(items).map(Ok).inspect(move |_| _ = &memory);
        Rows { schema, batches: batches.boxed() }
    }
}

fn stored_schema(table: &Table) -> SchemaRef {
    Arc::new(Schema::new(
        table.schema().columns.iter().map(|it| it.ty.field(&it.name)).collect::<Vec<_>>(),
    ))
}

/// Plans an INSERT's RETURNING over rows that are in their stored form.
pub(super) fn plan(
    planner: &Planner,
    binder: &mut Binder,
    table: &Arc<Table>,
    insert: &ast::Insert,
    rows: Vec<RecordBatch>,
) -> Result<Plan> {
    let fields = stored_schema(table)
        .fields()
        .iter()
        .cloned()
        .chain([ColumnType::BigInt.field(ROW_ID).into()])
        .collect::<Vec<_>>();
    let (schema, mut next) = (Arc::new(Schema::new(fields)), 0);
    let numbered = |batch: RecordBatch| {
        let start = next;
        next += batch.num_rows() as i64;
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(start..next));
        RecordBatch::try_new(schema.clone(), [batch.columns(), &[numbers]].concat())
    };
    let batches = rows.into_iter().map(numbered).collect::<Result<_, _>>()?;
    let rows = Arc::new(MemTable::try_new(schema, vec![batches]).map_err(from_datafusion)?);
    let alias = insert.table_alias.as_ref().map(|it| TableAlias {
        explicit: true,
        name: it.alias.clone(),
        columns: Vec::new(),
        at: None,
    });
    let items = insert.returning.as_deref().unwrap_or_default();
    binder.returning(
        target(planner, table, rows, Vec::new()),
        alias.as_ref(),
        items,
        planner.names.client.presentation(),
    )
}

pub(super) async fn of_insert(
    planner: &Planner,
    transaction: &mut Transaction,
    table: &Arc<Table>,
    insert: &ast::Insert,
    events: Kept<Events>,
) -> Result<Rows> {
    let (schema, stored) = (table.schema(), stored_schema(table));
    let as_given =
        |events: &Events| Ok(RecordBatch::try_new(stored.clone(), events.with_defaults(schema)?)?);
    let mut rows = events.items.iter().map(as_given).collect::<Result<Vec<_>>>()?;
    if schema.upsert == Upsert::First {
        rows = vec![by_key(planner, table, concat_batches(&stored, &rows)?).await?];
    } else if schema.upsert == Upsert::Partial || schema.version.is_some() {
        let view = transaction.work.read_view();
        rows = vec![
            by_key(&planner.in_view(view.clone()), table, concat_batches(&stored, &rows)?).await?,
        ];
        if !events.items.iter().all(Events::is_empty) {
            transaction.work.note_read(table, &events.items, &view).await?;
        }
    }
    let plan = plan(planner, &mut planner.binder(), table, insert, rows)?;
    let (Rows { schema, mut batches }, mut kept) =
        (planner.execute(plan).await?, Kept::new(planner));
    while let Some(batch) = batches.try_next().await? {
        kept.push_batch(batch)?;
    }
    Ok(kept.into_rows(schema))
}

/// For a table that keeps each key's first row, returns those of the `given` rows that the planner's
/// view has no row for. For any other table, returns the row that it has for each of them.
async fn by_key(planner: &Planner, table: &Arc<Table>, given: RecordBatch) -> Result<RecordBatch> {
    if given.num_rows() == 0 {
        return Ok(given);
    }
    let key = table.schema().key_columns();
    let converter = RowConverter::new(
        key.iter().map(|&it| SortField::new(given.column(it).data_type().clone())).collect(),
    )?;
    let keys_of = |batch: &RecordBatch| converter.convert_columns(batch.project(key)?.columns());
    let keys = keys_of(&given)?;
    let wanted: HashSet<_> = keys.iter().collect();

    let mut steps = plan::scan(table.name(), planner.names.statement.open(table))?;
    for &index in key
        .iter()
        .filter(|&&it| given.num_rows() <= LOOK_UPS_MAX && given.column(it).null_count() == 0)
    {
        let values =
            (0..given.num_rows()).map(|row| ScalarValue::try_from_array(given.column(index), row));
        let values = values.collect::<Result<HashSet<_>, _>>().map_err(from_datafusion)?;
        let listed = plan::columns(&steps)
            .swap_remove(index)
            .in_list(values.into_iter().map(lit).collect(), false);
        steps = plan::filter(steps, vec![listed])?;
    }
    let (mut batches, mut found) = (
        planner.execute(Plan { steps, schema: given.schema() }).await?.batches,
        Kept::new(planner),
    );
    while let Some(batch) = batches.try_next().await? {
        let rows = (0..)
            .zip(keys_of(&batch)?.iter())
            .filter(|(_, key)| wanted.contains(key))
            .map(|it| it.0)
            .collect::<Vec<u32>>();
        found.push_batch(take_record_batch(&batch, &UInt32Array::from(rows))?)?;
    }
    let found = concat_batches(&given.schema(), &found.items)?;
    let found_keys = keys_of(&found)?;
    let mut places: HashMap<_, u32> = found_keys.iter().zip(0..).collect();
    Ok(if table.schema().upsert == Upsert::First {
        let is_new = (0..).zip(keys.iter()).filter(|(_, key)| places.insert(*key, 0).is_none());
        take_record_batch(&given, &UInt32Array::from_iter_values(is_new.map(|it| it.0)))?
    } else {
        take_record_batch(
            &found,
            &UInt32Array::from_iter_values(keys.iter().filter_map(|key| places.get(&key).copied())),
        )?
    })
}
