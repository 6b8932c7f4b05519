//! Commits a client's transaction, and runs its statements again if it loses a conflict.
//!
//! A client that has only written has seen nothing but the numbers of rows. If a second run gives the
//! same numbers, it is as if the client had sent its statements a moment later.

use std::sync::Arc;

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
        let script = transaction.script.take();
        let mut committed = transaction.commit_work(client).await;
        if committed.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict)
            && let Some(script) =
                script.filter(|it| it.settings_revision == client.settings_revision())
        {
            // The future is large, and rarely needed.
            committed =
                Box::pin(self.run_again(client, transaction, &script)).await.unwrap_or(committed);
        }
        transaction.end(client, committed.is_ok());
        committed
    }

    /// Returns the outcome of the last commit, or `None` if the statements now give other results.
    async fn run_again(
        &self,
        client: &Arc<Client>,
        transaction: &mut Transaction,
        script: &Script,
    ) -> Option<Result<()>> {
        let (running, mut needed) =
            (Running::start_at_once(&Record::begin(client), Action::Commit, "COMMIT"), None);
        for conflicts in 2..=CONFLICTS_MAX {
            let start = Instant::now();
            let run = async {
                transaction.start_again(needed).await;
                for (sql, params, rows) in &script.statements {
                    let (statement, _, _memory) = self.parse(sql, Params::Typed(params))?;
                    let attempts = &mut self.engine.attempts();
                    let effect = self.dispatch(statement, &running, transaction, attempts).await?;
                    if !matches!(effect, Effect::Written(now) if now == *rows) {
                        return Ok(false);
                    }
                }
                running.begin_to_finish().map(|()| true)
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
            needed = (conflicts >= CONFLICTS_BEFORE_A_TURN).then(|| start.elapsed());
        }
        None
    }
}
