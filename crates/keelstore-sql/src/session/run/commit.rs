//! Commits a client's transaction, and runs its statements again if it loses a conflict.
//!
//! A client that has only written has seen nothing but the numbers of rows. If a second run gives the
//! same numbers, it is as if the client had sent its statements a moment later.

use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{ErrorKind, Result};
use tokio::time::Instant;

use super::{CONFLICTS_BEFORE_A_TURN, CONFLICTS_MAX};
use crate::client::{Block, Client, Record, Running, Script, Transaction};
use crate::common::action::Action;
use crate::parser::Params;
use crate::session::Sql;
use crate::session::outcome::Effect;

impl Sql {
    /// Commits a connection's held writes, unless a transaction block is in progress.
    pub async fn sync(&self, client: &Arc<Client>) -> Result<()> {
        let mut transaction = client.transaction.lock().await;
        match transaction.block {
            Block::None => self.commit(client, &mut transaction).await.inspect_err(|error| {
                let record = Record::begin(client);
                record.describe(Some(Action::Commit), "COMMIT");
                record.end(Some(error));
            }),
            _ => Ok(()),
        }
    }

    /// Commits and ends the transaction. If the commit fails, it rolls back.
    pub(super) async fn commit(
        &self,
        client: &Arc<Client>,
        transaction: &mut Transaction,
    ) -> Result<()> {
        let mut committed = transaction.commit_work(client).await;
        if committed.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict)
            && transaction.script.is_some()
        {
            // The future is large, and rarely needed.
            committed = Box::pin(self.run_again(client, transaction)).await.unwrap_or(committed);
        }
        transaction.end(client, committed.is_ok());
        committed
    }

    /// Returns the outcome of the last commit, or `None` if the statements now give other results.
    async fn run_again(
        &self,
        client: &Arc<Client>,
        transaction: &mut Transaction,
    ) -> Option<Result<()>> {
        let running = Running::start_at_once(&Record::begin(client), Action::Commit, "COMMIT");
        let mut needed = Duration::ZERO;
        loop {
            let start = Instant::now();
            let run = async {
                Ok(self.replay(&running, transaction, needed).await?
                    && running.begin_to_finish().map(|()| true)?)
            };
            match running.unless_stopped(run).await {
                Ok(true) => {}
                Err(error) if error.kind == ErrorKind::Cancelled => return Some(Err(error)),
                _ => return None,
            }
            match transaction.commit_work(client).await {
                Err(error) if error.kind == ErrorKind::Conflict => running.resume(),
                committed => return Some(committed),
            }
            needed = start.elapsed();
        }
    }

    /// After a conflict, discards the transaction's writes and runs its statements again. Returns `false` if that is not
    /// possible, or if they give other results. `needed` is how long the last attempt took.
    pub(super) async fn replay(
        &self,
        running: &Running,
        transaction: &mut Transaction,
        mut needed: Duration,
    ) -> Result<bool> {
        let revision = running.client.settings_revision();
        let Some(mut script) = transaction.script.take().filter(|it| it.holds_under(revision))
        else {
            return Ok(false);
        };
        while script.conflicts < CONFLICTS_MAX {
            script.conflicts += 1;
            let (start, takes_turn) = (Instant::now(), script.conflicts >= CONFLICTS_BEFORE_A_TURN);
            transaction.start_again(takes_turn.then_some(needed)).await;
            match self.run_script(running, transaction, &script).await {
                Err(error) if error.kind == ErrorKind::Conflict => needed = start.elapsed(),
                is_same => {
                    transaction.script = Some(script);
                    return is_same;
                }
            }
        }
        Ok(false)
    }

    /// Returns whether each statement gives the number of rows that the client was told.
    async fn run_script(
        &self,
        running: &Running,
        transaction: &mut Transaction,
        script: &Script,
    ) -> Result<bool> {
        if let Some(serials) = &script.serials {
            running.client.connection.lock().serials = serials.clone();
        }
        for (sql, params, rows) in &script.statements {
            let (statement, _, _memory) = self.parse(sql, Params::Typed(params))?;
            let attempts = &mut self.engine.attempts();
            let effect = self.dispatch(statement, running, transaction, attempts).await?;
            if !matches!(effect, Effect::Written(now) if now == *rows) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
