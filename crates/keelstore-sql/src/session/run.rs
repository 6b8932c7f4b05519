//! Runs a statement: checks that it is allowed, lists it in `system.queries`, and retries it where
//! that is safe.

mod authorize;
mod backups;
mod commit;
mod define;
mod dispatch;
mod materialized;
pub(super) mod mirrors;
mod prepared;
mod sinks;

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use keelstore_core::{ErrorKind, Result, SqlState};
use keelstore_formats::postgres::CopyReader;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::outcome::{Effect, Outcome};
use super::{Sql, client_statements};
use crate::client::{Block, Client, Record, Running, Transaction};
use crate::common::action::Action;
use crate::common::rows::Rows;
use crate::dml::write::Load;

use crate::parser::{
    ClientStatement, CursorStatement, IndexStatement, Name, Params, Statement, Template,
};

/// A statement that has lost this many conflicts makes the table's other writers wait for it.
const CONFLICTS_BEFORE_A_TURN: u32 = 2;
const CONFLICTS_MAX: u32 = 100;

/// Prepares for a statement that no ROLLBACK can undo, or that needs a table's committed rows. Within
/// BEGIN it is refused. Otherwise the statements before it commit first.
async fn make_way(
    client: &Client,
    transaction: &mut Transaction,
    statement: &Statement,
) -> Result<()> {
    let name = statement.action().name();
    let cause = match statement {
        Statement::Vacuum { .. } if transaction.work.is_repeatable() => {
            format!("{name} would wait for this transaction's snapshot; COMMIT first")
        }
        Statement::Flush(table)
        | Statement::Compact(table)
        | Statement::Check(table)
        | Statement::Vacuum { table, .. } => {
            match client.search_path(transaction.work.names()?).table(table) {
                Ok(table) if transaction.work.has_changed(table.id()) => format!(
                    "this transaction has changed table {:?}; COMMIT before {name}",
                    table.name()
                ),
                _ => return Ok(()),
            }
        }
        _ if statement.cannot_roll_back() => format!(
            "this {name} cannot be rolled back, so it cannot run inside a transaction block"
        ),
        _ => return Ok(()),
    };
    match transaction.block {
        Block::None => transaction.commit_work(client).await,
        _ => Err(SqlState::ActiveTransaction.error(cause)),
    }
}

impl Sql {
    /// Runs one statement. A query's rows are computed on the runtime that calls this.
    pub async fn execute(
        &self,
        client: &Arc<Client>,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Outcome> {
        if let Some(template) = Template::of(sql)
            && let Some(rows) = self.answer(client, &template, params, true).await
        {
            return Ok(Outcome { action: Action::Query, effect: Effect::Rows(Rows::of(rows)) });
        }
        let record = Record::begin(client);
        let outcome = self.run(&record, sql, params).await;
        match outcome.as_ref().map(|it| &it.effect) {
            Ok(Effect::Written(rows)) => record.count(*rows, 0),
            // The load ends its record.
            Ok(Effect::CopyIn(_)) => return outcome,
            _ => {}
        }
        record.end(outcome.as_ref().err());
        outcome
    }

    async fn run(&self, record: &Arc<Record>, sql: &str, params: Params<'_>) -> Result<Outcome> {
        let parsed = self.parse(sql, params);
        record.describe(parsed.as_ref().ok().map(|it| it.0.action()), sql);
        let (mut statement, _, mut _memory) = parsed?;
        let (client, engine, action) = (&record.client, &self.engine, statement.action());
        let mut transaction = client.transaction.clone().lock_owned().await;
        let needs_definitions = match &statement {
            Statement::Client(ClientStatement::Set { name, .. }) => name == "role",
            Statement::Client(_) => action == Action::Commit,
            _ => true,
        };
        if needs_definitions {
            engine.refresh().await?;
        }
        client.authorize(action)?;
        transaction.admit(client, action)?;
        let outcome = |effect| Ok(Outcome { action, effect });
        match statement {
            Statement::Client(own) => {
                if action == Action::Commit && transaction.block != Block::Failed {
                    let _timer = action.start_timer();
                    self.commit(client, &mut transaction).await?;
                }
                return client_statements::run(client, &mut transaction, own).await;
            }
            Statement::Prepare(preparation) => {
                drop(transaction);
                return Box::pin(self.prepare_in_sql(client, preparation))
                    .await
                    .and(outcome(Effect::Done));
            }
            Statement::Execute(execution) => {
                drop(transaction);
                let (prepared, params) = Box::pin(self.to_execute(client, execution)).await?;
                record.discard();
                return self.execute_boxed(client, &prepared.text, Params::Typed(&params)).await;
            }
            Statement::Cursor(CursorStatement::Fetch { name, count, is_move }) => {
                if is_move && client.is_connection && client.cursor_columns(&name).is_none() {
                    return outcome(Effect::MovePortal(name, count));
                }
                let rows = client.connection.lock().cursors.get(&name)?.fetch(count);
                let rows = Running::start(record, action, sql).await?.watch(rows);
                if !is_move {
                    return outcome(Effect::Rows(rows));
                }
                let moved =
                    rows.batches.try_fold(0, async |sum, batch| Ok(sum + batch.num_rows() as u64));
                return outcome(Effect::Written(moved.await?));
            }
            Statement::Cursor(CursorStatement::Declare { is_held, .. }) => {
                client.require_connection("DECLARE")?;
                if !is_held && transaction.block == Block::None {
                    return Err(SqlState::NoActiveTransaction
                        .error("DECLARE needs BEGIN before it, or WITH HOLD"));
                }
            }
            Statement::CopyIn { table, columns, format } => {
                let load = self
                    .begin_load(
                        Running::start(record, action, sql).await?,
                        transaction,
                        &table,
                        true,
                    )
                    .await?;
                let reader = CopyReader::new(format, load.columns(&columns)?.into_iter());
                return outcome(Effect::CopyIn(Box::new((load, reader))));
            }
            Statement::Query(_) => {}
            _ => make_way(client, &mut transaction, &statement).await?,
        }
        transaction.start_statement(client, action);
        let (running, mut attempts) =
            (Running::start(record, action, sql).await?, engine.attempts());
        if !action.can_be_stopped() {
            running.begin_to_finish()?;
        }
        let cursor = match &statement {
            Statement::Cursor(CursorStatement::Declare { name, is_held, .. }) => {
                Some((name.clone(), *is_held))
            }
            _ => None,
        };
        let to_build = match &statement {
            Statement::Index(IndexStatement::Create(index)) => Some(index.table.clone()),
            Statement::CreateMaterialized(create) => Some(create.name.clone()),
            _ => None,
        };
        if statement.returns_written_rows() {
            transaction.script = None;
        }
        let (is_one_statement, mut conflicts) = (transaction.is_one_statement(), 0);
        let writes = action.writes();
        let mut before = (writes && !is_one_statement).then(|| transaction.work.savepoint());
        let serials_now = || writes.then(|| client.connection.lock().serials.clone());
        let mut serials = serials_now();
        let restore = |serials: &Option<_>| {
            serials.iter().cloned().for_each(|it| client.connection.lock().serials = it)
        };
        let effect = loop {
            let start = Instant::now();
            let attempt = async {
                let effect =
                    self.dispatch(statement, &running, &mut transaction, &mut attempts).await?;

                if writes {
                    running.finish(&mut transaction).await?;
                }
                Ok(effect)
            };
            let error = match running.unless_stopped(attempt).await {
                Ok(effect) => break effect,
                Err(error) => error,
            };
            if error.kind == ErrorKind::Conflict && before.is_some() && transaction.may_catch_up() {
                restore(&serials);
                // The future is large, and rarely needed.
                let replay = Box::pin(self.replay(&running, &mut transaction, start.elapsed()));
                match running.unless_stopped(replay).await {
                    Ok(true) => {
                        (before, serials) = (Some(transaction.work.savepoint()), serials_now())
                    }
                    Err(stopped) if stopped.kind == ErrorKind::Cancelled => return Err(stopped),
                    _ => return Err(error),
                }
                (statement, _, _memory) = self.parse(sql, params)?;
                continue;
            }
            // Another writer has changed a row that this statement has read.
            let has_lost = is_one_statement
                && (action.changes_rows() || action == Action::AlterTable)
                && error.kind == ErrorKind::Conflict;
            conflicts += u32::from(has_lost);
            let runs_again = match has_lost {
                true => conflicts < CONFLICTS_MAX,
                false => {
                    running.unless_stopped(self.look_up_past(client, &mut transaction)).await?
                        || engine.should_redo(&error, &mut attempts).await
                }
            };
            if !runs_again {
                return Err(error);
            } else if action.can_be_stopped() {
                running.resume();
            }
            restore(&serials);
            match &before {
                Some(before) => transaction.work.roll_back_to(before),
                None if writes => {
                    let needed = (conflicts >= CONFLICTS_BEFORE_A_TURN).then(|| start.elapsed());
                    running.unless_stopped(transaction.start_again(needed).map(Ok)).await?;
                }
                None => {}
            }
            (statement, _, _memory) = self.parse(sql, params)?;
        };
        transaction.past = Arc::default();
        // The index or the view exists by now, and whatever this leaves undone goes on in the background.
        if let Some(name) = to_build.filter(|_| transaction.work.is_empty())
            && let path = client.search_path(engine.names())
            && let Ok(name) = path.relation(&name, "table")
            && let Some(table) = path
                .defined
                .live_views
                .get(&name)
                .map(|it| &it.table)
                .or(path.defined.find_table(&name))
            && let Err(error) = table.build_indexes_and_views().await
        {
            tracing::warn!(
                table = table.name(),
                error = error.message,
                "an index or a view is not built yet"
            );
        }
        if let (Effect::Written(rows), true) = (&effect, transaction.holds()) {
            // Other writers must not wait while the client is idle.
            transaction.work.end_turn();
            let script = transaction.script.take().zip(serials);
            transaction.script = script.and_then(|(script, serials)| {
                script.with(sql, params, *rows, (client.settings_revision(), serials))
            });
        }
        outcome(match effect {
            Effect::Rows(rows) if let Some((name, is_held)) = cursor => {
                let (text, rows) = (running.shown.to_string(), running.for_cursor().watch(rows));
                client
                    .connection
                    .lock()
                    .cursors
                    .open(name, text, rows, is_held)
                    .map(|()| Effect::Done)?
            }
            Effect::Rows(rows) if action.is_query() => Effect::Rows(running.watch(rows)),
            Effect::CopyOut(rows, format) => Effect::CopyOut(running.watch(rows), format),
            Effect::Rows(Rows { schema, batches }) => {
                let record = record.clone();
                Effect::Rows(Rows {
                    schema,
                    batches: batches.inspect_ok(move |it| record.count_batch(it)).boxed(),
                })
            }
            effect => effect,
        })
    }

    fn execute_boxed<'a>(
        &'a self,
        client: &'a Arc<Client>,
        sql: &'a str,
        params: Params<'a>,
    ) -> BoxFuture<'a, Result<Outcome>> {
        self.execute(client, sql, params).boxed()
    }

    /// Begins a write whose rows come in batches. `shown` is its text in `system.queries`.
    pub async fn load(
        &self,
        client: &Arc<Client>,
        (schema, table): (&str, &str),
        shown: &str,
    ) -> Result<Load> {
        self.engine.refresh().await?;
        let (record, action) = (Record::begin(client), Action::WriteRows);
        record.describe(Some(action), shown);
        let begin = async {
            client.authorize(action)?;
            let transaction = client.transaction.clone().lock_owned().await;
            let name = Name { schema: Some(schema.to_owned()), own: table.to_owned() };
            self.begin_load(
                Running::start(&record, action, shown).await?,
                transaction,
                &name,
                false,
            )
            .await
        };
        begin.await.inspect_err(|error| record.end(Some(error)))
    }

    async fn begin_load(
        &self,
        running: Running,
        mut transaction: OwnedMutexGuard<Transaction>,
        table: &Name,
        is_copy: bool,
    ) -> Result<Load> {
        transaction.start_statement(&running.client, running.action);
        let planner = self.planner(&running.client, &mut transaction)?;
        let table = planner.path().table(table)?;
        Load::begin(running, transaction, &planner, table, is_copy).await
    }
}
