//! Runs a statement: checks that it is allowed, lists it in `system.queries`, and retries it where
//! that is safe.

mod dispatch;

use std::sync::Arc;

use keelstore_core::Result;
use keelstore_formats::postgres::CopyReader;

use super::look_up::LookUp;
use super::outcome::{Effect, Outcome};
use super::{Sql, client_statements};
use crate::client::{Block, Client, Running};
use crate::common::action::Action;
use crate::common::rows::Rows;
use crate::dml::write::Load;
use crate::exec::scan::is_refused_as_buffered;
use crate::parser::{Params, Statement};

impl Sql {
    /// Runs one statement. A query's rows are computed on the runtime that calls this.
    pub async fn execute(
        &self,
        client: &Arc<Client>,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Outcome> {
        let (mut statement, _, mut _memory) = self.parse(sql, params)?;
        let (engine, action) = (&self.engine, statement.action());
        let mut transaction = client.transaction.clone().lock_owned().await;
        if !matches!(statement, Statement::Client(_)) || action == Action::Commit {
            engine.refresh().await?;
        }
        client.authorize(action)?;
        transaction.admit(client, action)?;
        let outcome = |effect| Ok(Outcome { action, effect });
        match statement {
            Statement::Client(own) => {
                let _timer = (action == Action::Commit).then(|| action.start_timer());
                return client_statements::run(client, &mut transaction, own).await;
            }
            Statement::CopyIn { table, columns, format } => {
                let running = Running::start(client, action, sql);
                let load = Load::begin(running, transaction, &table, true).await?;
                let reader = CopyReader::new(format, load.columns(&columns)?.into_iter());
                return outcome(Effect::CopyIn(Box::new((load, reader))));
            }
            Statement::Query(ref query) => {
                if let Some(look_up) = LookUp::of(query)
                    && let Some(row) = look_up.run(client, &transaction, &[]).await
                {
                    return outcome(Effect::Rows(Rows::of(row)));
                }
            }
            // This statement takes effect immediately, so the writes before it must commit first.
            _ if transaction.block == Block::None && !action.changes_rows() => {
                transaction.commit(client).await?;
            }
            _ => {}
        }

        let (running, mut attempts) = (Running::start(client, action, sql), engine.attempts());
        if !action.can_be_stopped() {
            running.begin_to_finish()?;
        }
        let effect = loop {
            let pushes = transaction.pushes;
            let attempt = self.dispatch(statement, &running, &mut transaction, &mut attempts);
            let error = match running.unless_stopped(attempt).await {
                Ok(effect) => break effect,
                Err(error) => error,
            };
            // The statement's events can be discarded only together with all of the transaction's,
            // so only if no earlier statement has pushed any.
            if pushes == 0 {
                transaction.discard_writes();
            }
            if transaction.pushes != pushes {
                return Err(error);
            } else if is_refused_as_buffered(&error)
                && transaction.block == Block::None
                && pushes > 0
            {
                transaction.commit(client).await?;
            } else if !engine.should_redo(&error, &mut attempts).await {
                return Err(error);
            }
            (statement, _, _memory) = self.parse(sql, params)?;
        };
        outcome(match effect {
            Effect::Rows(rows) if action.is_query() => Effect::Rows(running.watch(rows)),
            Effect::CopyOut(rows, format) => Effect::CopyOut(running.watch(rows), format),
            effect => effect,
        })
    }

    /// Begins a write whose rows come in batches. `shown` is its text in `system.queries`.
    pub async fn load(&self, client: &Arc<Client>, table: &str, shown: &str) -> Result<Load> {
        self.engine.refresh().await?;
        client.authorize(Action::WriteRows)?;
        let transaction = client.transaction.clone().lock_owned().await;
        Load::begin(Running::start(client, Action::WriteRows, shown), transaction, table, false)
            .await
    }
}
