//! A running statement. From its start to its last row it is listed in `system.queries`, is timed,
//! and can be cancelled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::Rights;
use keelstore_core::{Error, Result};
use keelstore_engine::RunningStatement;
use prometheus::HistogramTimer;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{Client, Record, Transaction, Turn};
use crate::common::action::Action;
use crate::common::error::ended;
use crate::common::rows::Rows;
use crate::common::stop::{self, Deadline};

const SHOWN_BYTES_MAX: usize = 4096;

pub(crate) struct Running {
    pub client: Arc<Client>,
    pub action: Action,
    statement: RunningStatement,
    deadline: Option<Deadline>,
    pub record: Arc<Record>,
    /// Those that it has begun with.
    rights: Arc<Rights>,
    turn: Option<Arc<Turn>>,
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

/// A session can shorten its roles' time limit, but not lengthen it.
fn deadline(client: &Client) -> Option<Deadline> {
    let standing = client.standing();
    let own = client.settings.lock().statement_timeout();
    let of_role = standing.quota.timeout.as_ref().filter(|it| it.0 <= own);
    let at = Instant::now().checked_add(of_role.map_or(own, |it| it.0))?;
    Some(Deadline { at, role: of_role.map(|it| it.1.as_str().into()) })
}

impl Running {
    /// Lists the statement, and waits until its role may run one more.
    pub async fn start(record: &Arc<Record>, action: Action, sql: &str) -> Result<Self> {
        let mut running = Self::start_at_once(record, action, sql);
        if action.takes_a_turn() {
            running.turn = match record.client.try_turn() {
                Some(turn) => turn,
                None => running.unless_stopped(record.client.wait_for_turn()).await?,
            };
        }
        Ok(running)
    }

    pub fn start_at_once(record: &Arc<Record>, action: Action, sql: &str) -> Self {
        let client = &record.client;
        let shown = match sql.floor_char_boundary(SHOWN_BYTES_MAX) {
            _ if action.may_contain_a_password() => format!("{} …", action.name()),
            len if len < sql.len() => format!("{}…", &sql[..len]),
            _ => sql.to_owned(),
        };
        let statement = client
            .engine
            .start_statement(client.user_name().map(|it| it.to_string()), shown.clone());
        let (shown, mut connection) = (Arc::<str>::from(shown), client.connection.lock());
        connection.last_statement = Some((shown.clone(), client.engine.now()));
        drop(connection);
        *client.canceller.lock() = Some(statement.canceller.clone());
        Self {
            client: client.clone(),
            action,
            statement,
            deadline: deadline(client),
            record: record.clone(),
            rights: client.rights(),
            turn: None,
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
            if let Some(Deadline { at, role }) = &self.deadline {
                sleep_until(*at).await;
                stop::time_out(&self.statement.canceller, role.as_deref());
            }
            std::future::pending().await
        };
        let statement = stop::Statement {
            canceller: self.statement.canceller.clone(),
            deadline: self.deadline.clone(),
            memory: self.record.memory.clone(),
        };
        tokio::select! {
            biased;
            never = time_out => never,
            error = self.statement.stopped() => Err(error),
            result = stop::within(statement, work) => result,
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
                    // A cursor has no deadline, but it computes its next rows before any FETCH asks for them.
                    let of_cursor = self.deadline.is_none().then(|| deadline(client)).flatten();
                    let next = match of_cursor.filter(|it| it.role.is_some()) {
                        None => batches.try_next().await,
                        Some(Deadline { at, role }) => {
                            match timeout_at(at, batches.try_next()).await {
                                Ok(next) => next,
                                Err(_) => {
                                    stop::time_out(&canceller, role.as_deref());
                                    std::future::pending().await
                                }
                            }
                        }
                    };
                    let Some(batch) = next? else { return Ok(()) };
                    drop(computing);
                    client.confirm(&self.rights, self.action)?;
                    self.record.count_batch(&batch);
                    if timeout(patience, sender.send(batch)).await.is_err() {
                        canceller.stop("because its client stopped reading");
                        return std::future::pending().await;
                    }
                }
            };
            self.unless_stopped(pass_on).await.inspect_err(|error| self.record.end(Some(error)))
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
