//! UPDATE, DELETE, PURGE and MERGE. The [plan](Binder::change) finds the rows, and each clause writes
//! its share of them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, Int32Array, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::compute::kernels::cmp::eq;
use arrow::datatypes::{Int32Type, SchemaRef};
use datafusion::sql::sqlparser::ast::Expr;
use futures::TryStreamExt;
use keelstore_catalog::Privilege;
use keelstore_core::{
    Column, ColumnDefault, Command, Error, Op, Result, RowId, SqlState, WriteTime,
};
use keelstore_engine::Table;

use super::returning::Kept;
use super::values::is_default;
use super::{
    Writer, Written, check_not_generated, inserted_columns, target, target_table, targets,
};
use crate::client::Transaction;
use crate::common::action::Action;
use crate::parser::{Change, Clause, Step, stored_expr};
use crate::planner::bind::{Binder, CHANGED_TWICE, Cell, Cells, Plan, Test};
use crate::planner::query::Planner;

/// The plan's columns before the identity of the stored row: the clause's number and the fault.
const LEADING_COLUMNS: usize = 2;

fn updated(column: &Column, value: &Expr, now: WriteTime) -> Result<Cell> {
    match &column.default {
        _ if !is_default(value) => {
            check_not_generated(column).map(|()| Cell::Written(Box::new(value.clone())))
        }
        Some(ColumnDefault::Serial(_)) => Err(Error::unsupported(format!(
            "column {:?}: SET of a serial column to DEFAULT is not supported",
            column.name
        ))),
        Some(ColumnDefault::Expression(text)) => Ok(Cell::Written(Box::new(stored_expr(text)?))),
        _ => Ok(Cell::Constant(column.default_value(now))),
    }
}

fn cells_of(table: &Table, clause: &Clause, now: WriteTime) -> Result<Cells> {
    let (columns, mut cells) = (&table.schema().columns, Cells::new());
    match &clause.step {
        Step::Delete | Step::Nothing => {}
        Step::Update(pairs) => {
            for (index, (_, value)) in
                targets(table, pairs.iter().map(|pair| &pair.0))?.into_iter().zip(pairs)
            {
                cells.push((index, updated(&columns[index], value, now)?));
            }
            let kept = (0..columns.len()).filter(|index| {
                !table.schema().is_keyed() && cells.iter().all(|it| it.0 != *index)
            });
            cells.extend(kept.map(|index| (index, Cell::Kept)).collect::<Vec<_>>());
        }
        Step::Insert { names, values, overrides_identity } => {
            for (index, value) in inserted_columns(table, names, values.len())?
                .into_iter()
                .zip(values)
                .filter(|it| !is_default(it.1))
            {
                if !overrides_identity {
                    check_not_generated(&columns[index])?;
                }
                cells.push((index, Cell::Written(Box::new(value.clone()))));
            }
        }
    }
    Ok(cells)
}

struct Planned {
    plan: Plan,
    /// For each clause, the table's columns that it writes, and the plan's columns that have them.
    written: Vec<(Vec<usize>, Range<usize>)>,
    /// The plan's columns that RETURNING gives.
    returned: Vec<usize>,
}

fn plan(
    planner: &Planner,
    binder: &mut Binder,
    table: &Arc<Table>,
    change: &Change,
    now: WriteTime,
) -> Result<Planned> {
    let cells = change
        .clauses
        .iter()
        .map(|clause| cells_of(table, clause, now))
        .collect::<Result<Vec<_>>>()?;
    let (access, mut tests) = (
        &planner.names.access,
        Vec::from_iter(Test::READ.iter().copied().filter(|_| change.reads_rows())),
    );
    for (clause, cells) in change.clauses.iter().zip(&cells) {
        let columns = cells.iter().filter(|it| !matches!(it.1, Cell::Kept)).map(|it| it.0);
        let command = match clause.step {
            Step::Update(_) => access
                .require_columns(table, Privilege::Update, columns)
                .map(|()| Some(Command::Update)),
            Step::Delete => {
                access.require(table.name(), Privilege::Delete).map(|()| Some(Command::Delete))
            }
            Step::Insert { .. } => {
                access.require_columns(table, Privilege::Insert, columns).map(|()| None)
            }
            Step::Nothing => access.require_some(table.name(), Privilege::Select).map(|()| None),
        };
        // As in PostgreSQL, MERGE fails on a row that it sees but may not change. The guard finds that row by its key.
        tests.extend(
            command?
                .filter(|_| change.action != Action::Merge || !table.schema().is_keyed())
                .map(Test::Using),
        );
    }
    // No policy can judge a tombstone.
    let has_tombstones = change.action == Action::Purge && !access.is_restricted(table);
    let rows = Arc::new(planner.names.statement.open(table).to_change(has_tombstones));
    let plan = binder.change(
        change,
        target(planner, table, rows, tests),
        &cells,
        planner.names.client.presentation(),
    )?;
    let (mut next, mut written) =
        (LEADING_COLUMNS + table.schema().key_columns().len().max(1), Vec::new());
    for (clause, cells) in change.clauses.iter().zip(cells) {
        // The plan only checks that an update leaves the key and the version as they are.
        let columns = cells
            .into_iter()
            .map(|cell| cell.0)
            .filter(|&it| !clause.is_matched || !table.schema().identifies(it));
        let (columns, start): (Vec<_>, _) = (columns.collect(), next);
        next += columns.len();
        written.push((columns, start..next));
    }
    Ok(Planned { returned: (next..plan.schema.fields().len()).collect(), plan, written })
}

pub(super) fn bind(planner: &Planner, binder: &mut Binder, change: &Change) -> Result<SchemaRef> {
    let planned =
        plan(planner, binder, &target_table(planner, &change.table)?, change, planner.now())?;
    Ok(Arc::new(planned.plan.schema.project(&planned.returned)?))
}

fn check_faults(table: &Table, batch: &RecordBatch) -> Result<()> {
    match batch.column(1).as_primitive::<Int32Type>().iter().flatten().next() {
        None => Ok(()),
        Some(CHANGED_TWICE) => Err(SqlState::CardinalityViolation
            .error("MERGE would change a row twice, since several rows of its source match it")),
        Some(column) => {
            let name = &table.schema().columns[column as usize].name;
            Err(Error::invalid(format!(
                "column {name:?}: UPDATE cannot change the key or the version"
            )))
        }
    }
}

pub(crate) async fn change(
    planner: &Planner,
    transaction: &mut Transaction,
    change: &Change,
) -> Result<Written> {
    let table = &target_table(planner, &change.table)?;
    let mut writer = Writer::begin(table, transaction, planner).await?;
    let Planned { plan, written, returned } =
        plan(planner, &mut planner.binder(), table, change, writer.transaction.now)?;
    let (schema, key) = (Arc::new(plan.schema.project(&returned)?), table.schema().key_columns());
    let (mut rows, mut kept, mut count) = (planner.execute(plan).await?, Kept::new(planner), 0);
    while let Some(all) = rows.batches.try_next().await? {
        check_faults(table, &all)?;
        count += all.num_rows() as u64;
        if change.returning.is_some() {
            kept.push_batch(all.project(&returned)?)?;
        }
        for (number, (clause, (columns, places))) in (0..).zip(change.clauses.iter().zip(&written))
        {
            let batch =
                filter_record_batch(&all, &eq(all.column(0), &Int32Array::new_scalar(number))?)?;
            let mut arrays: Vec<_> =
                columns.iter().copied().zip(&batch.columns()[places.clone()]).collect();
            let op = match &clause.step {
                _ if batch.num_rows() == 0 => continue,
                Step::Insert { .. } | Step::Nothing => Op::Upsert,
                step if key.is_empty() => {
                    let view = planner.names.statement.view_of(table).expect("the plan reads it");
                    let (ids, is_held) =
                        (RowId::all_in(batch.column(LEADING_COLUMNS)), writer.transaction.holds());
                    writer.transaction.work.delete_rows(table, ids, view, is_held).await?;
                    if matches!(step, Step::Delete) {
                        continue;
                    }
                    Op::Upsert
                }
                step => {
                    arrays.extend(key.iter().copied().zip(&batch.columns()[LEADING_COLUMNS..]));
                    match step {
                        Step::Update(_) => Op::Assign,
                        _ if change.action == Action::Purge => Op::Purge,
                        _ => Op::Delete,
                    }
                }
            };
            writer.updates_keyless_rows = matches!(clause.step, Step::Update(_));
            writer.push_arrays(op, batch.num_rows(), arrays).await?;
        }
    }
    writer.finish(change.reads_rows() && change.action != Action::Merge).await?;
    Ok(if change.returning.is_some() {
        Written::Rows(kept.into_rows(schema))
    } else {
        Written::Count(count)
    })
}
