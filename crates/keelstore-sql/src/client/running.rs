//! A running statement. From its start to its last row it is listed in `system.queries`, is timed,
//! and can be cancelled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, Result};
use keelstore_engine::RunningStatement;
use prometheus::HistogramTimer;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Client, Transaction};
use crate::common::action::Action;
use crate::common::error::ended;
use crate::common::rows::Rows;
use crate::common::stop;

const SHOWN_BYTES_MAX: usize = 4096;

pub(crate) struct Running {
    pub client: Arc<Client>,
    pub action: Action,
    statement: RunningStatement,
    deadline: Option<Instant>,
    pub shown: Arc<str>,
    _busy: Option<Busy>,
    _timer: HistogramTimer,
}

/// While this exists, `pg_stat_activity` shows its client as active.
struct Busy(Arc<AtomicUsize>);

impl Busy {
    fn new(client: &Client) -> Self {
        client.running_statements.fetch_add(1, Ordering::Relaxed);
        Self(client.running_statements.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Running {
    pub fn start(client: &Arc<Client>, action: Action, sql: &str) -> Self {
        let shown = match sql.floor_char_boundary(SHOWN_BYTES_MAX) {
            _ if action.may_contain_a_password() => format!("{} …", action.name()),
            len if len < sql.len() => format!("{}…", &sql[..len]),
            _ => sql.to_owned(),
        };
        let statement =
            client.engine.start_statement(client.user_name().map(str::to_owned), shown.clone());
        let (shown, mut connection) = (Arc::<str>::from(shown), client.connection.lock());
        connection.last_statement = Some((shown.clone(), client.engine.now()));
        drop(connection);
        *client.canceller.lock() = Some(statement.canceller.clone());
        let deadline = Instant::now().checked_add(client.settings.lock().statement_timeout());
        Self {
            client: client.clone(),
            action,
            statement,
            deadline,
            shown,
            _busy: Some(Busy::new(client)),
            _timer: action.start_timer(),
        }
    }

    /// Makes this the query of a cursor, which mostly waits. Each FETCH has its own time limit.
    pub fn for_cursor(self) -> Self {
        Self { deadline: None, _busy: None, ..self }
    }

    /// Awaits `work`. If the statement is cancelled or times out first, drops `work` and returns an
    /// error.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let time_out = async {
            if let Some(deadline) = self.deadline {
                sleep_until(deadline).await;
                stop::time_out(&self.statement.canceller);
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = time_out => never,
            error = self.statement.stopped() => Err(error),
            result = stop::within(self.statement.canceller.clone(), self.deadline, work) => result,
        }
    }

    pub fn begin_to_finish(&self) -> Result<()> {
        self.statement.begin_to_finish()
    }

    /// Lets a statement whose commit has failed be cancelled again.
    pub fn resume(&self) {
        self.statement.resume();
    }

    /// Ends a statement that may have written. Commits its writes, unless the transaction holds them.
    pub async fn finish(&self, transaction: &mut Transaction) -> Result<()> {
        transaction.work.end_statement();
        if !transaction.holds() && !transaction.work.is_empty() {
            self.begin_to_finish()?;
            transaction.commit_work(&self.client).await?;
        }
        Ok(())
    }

    /// Runs the query in its own task, so that it can be cancelled and release its memory even
    /// while the client is not reading rows.
    pub fn watch(self, Rows { schema, mut batches }: Rows) -> Rows {
        let ((sender, receiver), canceller) = (mpsc::channel(1), self.statement.canceller.clone());
        let run = async move {
            let (client, patience) = (&self.client, self.client.patience(false));
            let pass_on = async {
                loop {
                    let computing = client.engine.running_query();
                    let Some(batch) = batches.try_next().await? else { return Ok(()) };
                    drop(computing);
                    client.authorize(self.action)?;
                    if timeout(patience, sender.send(batch)).await.is_err() {
                        canceller.stop("because its client stopped reading");
                        return std::future::pending().await;
                    }
                }
            };
            self.unless_stopped(pass_on).await
        };
        let task = AbortOnDropHandle::new(tokio::spawn(run));
        let batches = stream::try_unfold((receiver, task), async |(mut receiver, task)| {
            match receiver.recv().await {
                Some(batch) => Ok::<_, Error>(Some((batch, (receiver, task)))),
                None => ended(task.await).map(|()| None),
            }
        });
        Rows { schema, batches: batches.fuse().boxed() }
    }
}
