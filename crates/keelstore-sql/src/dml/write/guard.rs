//! Checks the writes of a role that lacks a privilege on the table, or that policies restrict there.
//!
//! An insert is an upsert, so what it needs depends on the stored row. At the statement's end the guard looks the
//! written keys up twice. The rows as they were must pass USING, and the merged rows must pass WITH CHECK. The commit
//! fails if another write has changed one of those keys since, and so does a restricted role's next read of that key.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{concat_batches, filter_record_batch, not};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::MemTable;
use futures::TryStreamExt;
use keelstore_catalog::Privilege;
use keelstore_core::{Column, Command, Error, Events, Op, Result, Upsert, Value};
use keelstore_engine::{ReadView, Table};

use super::returning::Kept;
use crate::client::{Access, Transaction};
use crate::common::error::from_datafusion;
use crate::exec::plan;
use crate::planner::bind::{Plan, Test};
use crate::planner::query::Planner;

/// Keys are looked up in groups of at least this many. The groups are few, as each look-up goes over all own writes.
const GROUP_KEYS_MIN: usize = 4096;
const GROUPS_MAX: usize = 16;

pub(super) struct Guard {
    table: Arc<Table>,
    access: Access,
    is_restricted: bool,
    /// Whether the statement reads the rows that it writes. They must then be visible too.
    reads_rows: bool,
    /// The table as the statement found it.
    before: ReadView,
    /// It has a view of its own, for the tables that policies read.
    judge: Planner,
    /// The places of the key's columns, and then of the others that policies read.
    columns: Vec<usize>,
    /// Those columns of the events, by the command that they stand for.
    written: Kept<(Command, RecordBatch)>,
    /// Why an upsert may not replace a stored row, if it may not.
    overwrite: Option<Error>,
}

/// Whether a role's writes to a table need no guard.
pub(crate) fn may_write_anything(access: &Access, table: &Table) -> bool {
    let all = [Privilege::Insert, Privilege::Update, Privilege::Delete];
    all.iter().all(|it| access.require(table.name(), *it).is_ok()) && !access.is_restricted(table)
}

impl Guard {
    pub fn new(planner: &Planner, table: &Arc<Table>, transaction: &Transaction) -> Option<Self> {
        let (access, schema) = (&planner.names.access, table.schema());
        if may_write_anything(access, table) {
            return None;
        }
        let is_read = |place: &usize| {
            let mut policies = schema.row_security.policies.iter();
            !schema.key_columns().contains(place)
                && policies.any(|it| it.reads(schema.columns[*place].id))
        };
        let others = (0..schema.columns.len()).filter(is_read);
        Some(Self {
            table: table.clone(),
            access: access.clone(),
            is_restricted: access.is_restricted(table),
            reads_rows: false,
            before: transaction.work.read_view(),
            judge: planner.in_view(transaction.work.read_view()),
            columns: schema.key_columns().iter().copied().chain(others).collect(),
            written: Kept::new(planner),
            overwrite: None,
        })
    }

    /// Call it for all events, before they are pushed. `generated` are the columns that the writer has not given itself.
    /// With `is_update`, an upsert is the new version of a row in a table without a key.
    pub async fn note(
        &mut self,
        transaction: &mut Transaction,
        events: &Events,
        generated: &[usize],
        is_update: bool,
    ) -> Result<()> {
        let (table, schema) = (&*self.table, self.table.schema());
        let command_of = |op: &Op| match op {
            Op::Delete | Op::Purge => Command::Delete,
            Op::Assign => Command::Update,
            Op::Upsert | Op::Patch if is_update => Command::Update,
            Op::Upsert | Op::Patch => Command::Insert,
        };
        let given = || (0..schema.columns.len()).filter(|&it| events.column(it).is_some());
        let mut rows = None;
        for command in [Command::Insert, Command::Update, Command::Delete] {
            let is_own = BooleanArray::from_iter(
                events.ops().iter().map(|op| Some(command_of(op) == command)),
            );
            match command {
                _ if !is_own.has_true() => continue,
                Command::Delete => self.access.require(table.name(), Privilege::Delete)?,
                Command::Insert => {
                    let own = given().filter(|it| !generated.contains(it));
                    self.access.require_columns(table, Privilege::Insert, own)?;
                    let mut replaced = (0..schema.columns.len()).filter(|it| {
                        let is_replaced =
                            schema.upsert == Upsert::Full || events.column(*it).is_some();
                        is_replaced && !schema.key_columns().contains(it)
                    });
                    let lacking = replaced.find(|it| {
                        !self.access.has_on(table, Privilege::Update, &schema.columns[*it])
                    });
                    if let Some(place) =
                        lacking.filter(|_| schema.is_keyed() && schema.upsert != Upsert::First)
                    {
                        let refusal =
                            self.access.require_columns(table, Privilege::Update, [place]);
                        self.overwrite =
                            refusal.err().map(|it| it.at("a row with this key exists"));
                    }
                }
                // The plan of an UPDATE has checked its columns.
                _ => {}
            }
            if self.is_restricted || self.overwrite.is_some() && command == Command::Insert {
                let all = match &rows {
                    Some(all) => all,
                    None => {
                        &*rows.insert(self.project(events.with_defaults(schema)?, events.len())?)
                    }
                };
                let own = filter_record_batch(all, &is_own)?;
                let bytes = keelstore_formats::plain_bytes(&own);
                self.written.push((command, own), bytes)?;
            }
        }
        if rows.is_none() || !schema.is_keyed() {
            Ok(())
        } else if self.is_restricted {
            transaction.work.guard(table, events, &self.before).await
        } else {
            transaction.work.note_read(table, std::slice::from_ref(events), &self.before).await
        }
    }

    fn declared(&self) -> Vec<Column> {
        self.columns.iter().map(|&it| self.table.schema().columns[it].clone()).collect()
    }

    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(Vec::from_iter(
            self.declared().iter().map(|it| it.ty.field(&it.name)),
        )))
    }

    fn project(&self, all: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
        let columns = self.columns.iter().map(|&it| all[it].clone()).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(self.schema(), columns, &options)?)
    }

    /// The rows that a view has for the keys of `written`.
    async fn stored(&self, view: &ReadView, written: &RecordBatch) -> Result<RecordBatch> {
        let (planner, key) = (self.judge.in_view(view.clone()), self.table.schema().key_columns());
        let values = |(column, array): (Column, &ArrayRef)| {
            (column.ty, (0..array.len()).map(|row| Value::at(array, row).into_owned()).collect())
        };
        let keys = self.declared().into_iter().zip(written.columns()).take(key.len()).map(values);
        let rows = planner.names.statement.open(&self.table).with_keys(keys.collect());
        let scan = plan::scan(self.table.name(), Arc::new(rows))?;
        let all = plan::columns(&scan);
        let steps = plan::project(scan, self.columns.iter().map(|&it| all[it].clone()).collect())?;
        let found = planner.execute(Plan { steps, schema: self.schema() }).await?;
        Ok(concat_batches(&self.schema(), &found.batches.try_collect::<Vec<_>>().await?)?)
    }

    /// Fails unless all `rows` pass a test. The error shows nothing of the row.
    async fn require(&self, rows: &RecordBatch, test: Test) -> Result<()> {
        self.require_of(rows, test, self.reads_rows).await
    }

    async fn require_of(
        &self,
        rows: &RecordBatch,
        test: Test,
        must_be_visible: bool,
    ) -> Result<()> {
        if !self.is_restricted || rows.num_rows() == 0 {
            return Ok(());
        }
        let tests = Vec::from_iter(
            [test].into_iter().chain(Test::READ.iter().copied().filter(|_| must_be_visible)),
        );
        let given =
            MemTable::try_new(self.schema(), vec![vec![rows.clone()]]).map_err(from_datafusion)?;
        let plan = self.judge.binder().passing(
            &self.table,
            (Arc::new(given), &self.declared()),
            &tests,
        )?;
        let passed = self.judge.execute(plan).await?.batches;
        if passed.try_fold(0, async |sum, it| Ok(sum + it.num_rows())).await? == rows.num_rows() {
            return Ok(());
        }
        let which = if matches!(test, Test::Check(_)) { "new" } else { "the stored" };
        Err(Error::forbidden(format!(
            "{which} row violates the row-level security policy for {} on table {:?}",
            test.command(),
            self.table.name()
        )))
    }

    async fn check_keys(
        &self,
        command: Command,
        written: &RecordBatch,
        after: &ReadView,
    ) -> Result<()> {
        let before = self.stored(&self.before, written).await?;
        // A table that keeps the first row of each key leaves a stored row as it is.
        let replaces = command != Command::Insert || self.table.schema().upsert != Upsert::First;
        match (command, &self.overwrite) {
            (Command::Delete, _) => return self.require(&before, Test::Using(command)).await,
            (Command::Insert, Some(refusal)) if before.num_rows() > 0 => {
                return Err(refusal.clone());
            }
            _ if !self.is_restricted => return Ok(()),
            // Otherwise an upsert could make a hidden row visible, with the columns that it leaves as they are.
            _ if replaces => {
                let must_be_visible = self.reads_rows || command == Command::Insert;
                self.require_of(&before, Test::Using(Command::Update), must_be_visible).await?
            }
            _ => {}
        }
        let (after, width) =
            (self.stored(after, written).await?, self.table.schema().key_columns().len());
        let fields =
            after.columns()[..width].iter().map(|it| SortField::new(it.data_type().clone()));
        let converter = RowConverter::new(fields.collect())?;
        let [old, new] =
            [&before, &after].map(|rows| converter.convert_columns(&rows.columns()[..width]));
        let (old, new) = (old?, new?);
        let old = HashSet::<_>::from_iter(old.iter());
        let was_there = BooleanArray::from_iter(new.iter().map(|key| Some(old.contains(&key))));
        if replaces {
            self.require(&filter_record_batch(&after, &was_there)?, Test::Check(Command::Update))
                .await?;
        }
        self.require(&filter_record_batch(&after, &not(&was_there)?)?, Test::Check(Command::Insert))
            .await
    }

    /// Call it once all events are in the transaction.
    pub async fn finish(mut self, transaction: &Transaction, reads_rows: bool) -> Result<()> {
        self.reads_rows = reads_rows;
        let after = transaction.work.read_view();
        for command in [Command::Delete, Command::Update, Command::Insert] {
            let own = self.written.items.iter().filter(|it| it.0 == command).map(|it| &it.1);
            let all = concat_batches(&self.schema(), own)?;
            let step = all.num_rows().div_ceil(GROUPS_MAX).max(GROUP_KEYS_MIN);
            for start in (0..all.num_rows()).step_by(step) {
                let group = all.slice(start, step.min(all.num_rows() - start));
                match self.table.schema().is_keyed() {
                    true => self.check_keys(command, &group, &after).await?,
                    false => self.require(&group, Test::Check(command)).await?,
                }
            }
        }
        Ok(())
    }
}
