//! The statements that write rows. Each finds its rows with a query in the statement's view, and adds
//! them as events to the client's transaction.

mod change;
mod conflict;
mod generate;
mod guard;
mod insert;
mod load;
mod returning;
mod values;

use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion::sql::sqlparser::ast::{ObjectName, Spanned};
use futures::TryStreamExt;
use keelstore_core::{Column, Draft, Error, Events, Identity, Op, Result, SqlState, Violation};
use keelstore_engine::Table;
use keelstore_formats::{Epoch, convert_column};

pub(crate) use change::change;
pub(crate) use guard::may_write_anything;
pub(crate) use insert::insert;
pub use load::Load;

use crate::client::Transaction;
use crate::common::rows::Rows;
use crate::parser::{Name, Statement, identifier, located};
use crate::planner::bind::{Binder, Plan, Target, Test};
use crate::planner::query::Planner;
use generate::Generator;
use guard::Guard;

/// What a write statement gives its client.
pub(crate) enum Written {
    Count(u64),
    /// The result of RETURNING.
    Rows(Rows),
}

/// Validates and writes the events of one statement. The first invalid event fails the statement,
/// and nothing is written.
struct Writer<'a> {
    table: &'a Arc<Table>,
    transaction: &'a mut Transaction,
    planner: &'a Planner,
    generator: Generator,
    /// `None` if the role may write anything.
    guard: Option<Guard>,
    /// Whether the events that follow are updates, in a table without a key.
    updates_keyless_rows: bool,
    /// Set for ON CONFLICT DO UPDATE: the columns that reject NULL, because the clause would store
    /// a NULL that the table skips.
    refuses_null: Option<Vec<usize>>,
    /// The events, if RETURNING needs them.
    kept: Option<returning::Kept<Events>>,
    events: u64,
}

impl<'a> Writer<'a> {
    async fn begin(
        table: &'a Arc<Table>,
        transaction: &'a mut Transaction,
        planner: &'a Planner,
    ) -> Result<Self> {
        transaction.open(table, &planner.context).await?;
        let generator = Generator::new(planner, table, transaction);
        let guard = Guard::new(planner, table, transaction);
        Ok(Self {
            table,
            transaction,
            planner,
            generator,
            guard,
            updates_keyless_rows: false,
            refuses_null: None,
            kept: None,
            events: 0,
        })
    }

    async fn push(&mut self, mut draft: Draft, mut known: Vec<Violation>) -> Result<()> {
        let schema = self.table.schema();
        known.extend(
            self.refuses_null.iter().flat_map(|it| conflict::differences(schema, &draft, it)),
        );
        let generated =
            Vec::from_iter((0..draft.columns.len()).filter(|&it| draft.columns[it].is_none()));
        self.generator.fill(&mut draft).await?;
        let (events, violations) = draft.check(schema, self.transaction.now, known)?;
        if let Some(Violation { event, message, state }) = violations.first() {
            return Err(
                state.error(format!("record {}: {message}", self.events + *event as u64 + 1))
            );
        }
        self.events += events.len() as u64;
        if let Some(kept) = &mut self.kept {
            kept.push(
                events.clone(),
                events.total_size() + events.len() * schema.fixed_row_bytes() as usize,
            )?;
        }
        if let Some(guard) = &mut self.guard {
            guard.note(self.transaction, &events, &generated, self.updates_keyless_rows).await?;
        }
        let batches = vec![events];
        if let Some(view) = self.generator.take_read() {
            self.transaction.work.note_read(self.table, &batches, view).await?;
        }
        let read_in = self.planner.names.statement.view_of(self.table);
        self.transaction.push(self.table, batches, read_in).await
    }

    /// Checks the statement's events against its role's rights. `reads_rows` says whether it reads what it writes.
    async fn finish(&mut self, reads_rows: bool) -> Result<()> {
        match self.guard.take() {
            Some(guard) => guard.finish(self.transaction, reads_rows).await,
            None => Ok(()),
        }
    }

    /// Writes `rows` events. Each array has the values of the column with that index.
    async fn push_arrays(
        &mut self,
        op: Op,
        rows: usize,
        arrays: Vec<(usize, &ArrayRef)>,
    ) -> Result<()> {
        let schema = self.table.schema();
        let (mut columns, mut known) = (vec![None; schema.columns.len()], Vec::new());
        for (target, array) in arrays {
            let (given, bad) =
                convert_column(array, &schema.columns[target], Epoch::default(), true)?;
            columns[target] = Some(given);
            known.extend(bad);
        }
        self.push(Draft { ops: vec![op; rows], columns }, known).await
    }

    /// Inserts a query's rows into the columns `targets`.
    async fn push_query(&mut self, plan: Plan, targets: &[usize]) -> Result<()> {
        let mut rows = self.planner.execute(plan).await?;
        while let Some(batch) = rows.batches.try_next().await? {
            self.push_arrays(
                Op::Upsert,
                batch.num_rows(),
                targets.iter().copied().zip(batch.columns()).collect(),
            )
            .await?;
        }
        Ok(())
    }
}

/// Writes the rows of CREATE TABLE … AS, and returns their number.
pub(crate) async fn fill(
    planner: &Planner,
    transaction: &mut Transaction,
    table: &Arc<Table>,
    plan: Plan,
) -> Result<u64> {
    let mut writer = Writer::begin(table, transaction, planner).await?;
    // The table is the statement's own, and may be too new for its names.
    writer.guard = None;
    writer.push_query(plan, &Vec::from_iter(0..table.schema().columns.len())).await?;
    Ok(writer.events)
}

/// Writes events that were decoded elsewhere, if the role's privileges and policies allow them.
pub(crate) async fn push_checked(
    planner: &Planner,
    transaction: &mut Transaction,
    table: &Arc<Table>,
    batches: Vec<Events>,
) -> Result<()> {
    let mut writer = Writer::begin(table, transaction, planner).await?;
    for events in batches.iter() {
        if let Some(guard) = &mut writer.guard {
            guard.note(writer.transaction, events, &[], false).await?;
        }
    }
    writer.transaction.push(table, batches, None).await?;
    writer.finish(false).await
}

/// The table that a statement writes to.
fn target_table(planner: &Planner, name: &ObjectName) -> Result<Arc<Table>> {
    Name::of(name)
        .and_then(|own| planner.path().table(&own))
        .map_err(|error| located(error, || name.span()))
}

fn target(
    planner: &Planner,
    table: &Arc<Table>,
    rows: Arc<dyn datafusion::catalog::TableProvider>,
    tests: Vec<Test>,
) -> Target {
    let (schema, name) = planner.path().defined.objects.split(table.name());
    Target { name: (schema.to_owned(), name.to_owned()), table: table.clone(), tests, rows }
}

/// Refuses a value for a column that is GENERATED ALWAYS.
fn check_not_generated(column: &Column) -> Result<()> {
    match column.sequence().and_then(|sequence| sequence.identity) {
        Some(Identity::Always) => Err(SqlState::GeneratedAlways.error(format!(
            "column {:?} is GENERATED ALWAYS; only an INSERT with OVERRIDING SYSTEM VALUE can give it", column.name
        ))),
        _ => Ok(()),
    }
}

/// Returns the indexes of the columns that a statement names. Naming a column twice is an error.
fn targets<'a>(table: &Table, names: impl Iterator<Item = &'a ObjectName>) -> Result<Vec<usize>> {
    let mut targets = Vec::new();
    for name in names {
        let single = name.0.first().filter(|_| name.0.len() == 1).and_then(|part| part.as_ident());
        let own = single.map_or_else(|| name.to_string(), identifier);
        add_target(table, &own, &mut targets).map_err(|error| located(error, || name.span()))?;
    }
    Ok(targets)
}

fn columns_named(table: &Table, names: impl Iterator<Item = String>) -> Result<Vec<usize>> {
    let mut targets = Vec::new();
    for name in names {
        add_target(table, &name, &mut targets)?;
    }
    Ok(targets)
}

fn add_target(table: &Table, name: &str, targets: &mut Vec<usize>) -> Result<()> {
    let Some(column) = table.schema().column_named(name) else {
        let cause = format!("table {:?} has no column {name:?}", table.name());
        return Err(SqlState::UndefinedColumn.error(cause));
    };
    if targets.contains(&column) {
        return Err(SqlState::DuplicateColumn.error(format!("column {name:?} is given twice")));
    }
    targets.push(column);
    Ok(())
}

/// Returns the columns that an INSERT's values go to. Without a column list, the values fill the
/// table's first columns, and the other columns are absent.
fn inserted_columns(table: &Table, names: &[ObjectName], width: usize) -> Result<Vec<usize>> {
    let named = targets(table, names.iter())?;
    match (named.len(), table.schema().columns.len()) {
        (0, all) if width <= all => Ok((0..width).collect()),
        (listed, _) if listed == width => Ok(named),
        (0, columns) | (columns, _) => {
            Err(SqlState::SyntaxError
                .error(format!("INSERT has {width} values for {columns} columns")))
        }
    }
}

/// Binds a write without running it, so that the binder infers its parameters' types. Returns the
/// columns of its RETURNING.
pub(crate) fn bind(
    planner: &Planner,
    binder: &mut Binder,
    statement: &Statement,
) -> Result<arrow::datatypes::SchemaRef> {
    match statement {
        Statement::Insert(written) => insert::bind(planner, binder, written),
        Statement::Change(written) => change::bind(planner, binder, written),
        _ => Err(Error::bug("it is no write")),
    }
}
