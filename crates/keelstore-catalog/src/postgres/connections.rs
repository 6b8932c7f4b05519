//! A pool of connections to the primary, and what a failure on one means for its statement.

use std::error::Error as _;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use deadpool_postgres::{Hook, HookError, Manager, Object, Pool, PoolError};
use keelstore_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_postgres::config::{Host, TargetSessionAttrs};
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, Row};

use super::tls;
use tokio_postgres_rustls::MakeRustlsConnect;

const CONNECTIONS_MAX: usize = 16;
/// How long to wait for a connection, and then again for the answer.
const WAIT_MAX: Duration = Duration::from_secs(5);
const BULK_WAIT_MAX: Duration = Duration::from_secs(60);

/// Session settings that override the server's defaults. An acknowledged commit must be on disk,
/// on the synchronous standbys too. A statement that waited for a row lock must see the change that
/// it waited for. A statement must also stop waiting before its caller does, or each retry would
/// leave a connection behind.
const SESSION: &str = "SET default_transaction_isolation = 'read committed'; SET jit = off;
    SET lock_timeout = '4s';
    SELECT set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false)";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// A write that may take long.
    Bulk,
}

pub struct Connections {
    pool: Pool,
    /// The catalog's name in error messages. It does not include the password.
    name: String,
    identity: Arc<OnceLock<u64>>,
    /// Connections that were made before this time are not used again.
    discarded_at: Arc<Mutex<Option<Instant>>>,
}

/// Describes an error with its source, because the driver's own message has only the kind of error.
fn cause(error: &tokio_postgres::Error) -> String {
    error.source().map_or_else(|| error.to_string(), |source| format!("{error}: {source}"))
}

async fn prepare_session(client: &Client, identity: Option<u64>) -> Result<(), String> {
    client.batch_execute(SESSION).await.map_err(|error| cause(&error))?;
    let Some(identity) = identity.map(|identity| identity as i64) else { return Ok(()) };
    match client.query_opt("SELECT FROM keelstore.root WHERE identity = $1", &[&identity]).await {
        Ok(Some(_)) => Ok(()),
        Ok(None) => Err("it is not the one that this node started with".to_owned()),
        Err(error) => Err(cause(&error)),
    }
}

impl Connections {
    pub fn new(url: &str) -> Result<Self> {
        let (url, mode, tls) = tls::take_tls_options(url, |file| Ok(file.into()))?;
        let mut config: Config = url.parse().map_err(|error| {
            Error::invalid(format!("the catalog's URL is not valid: {}", cause(&error)))
        })?;
        config.ssl_mode(mode).target_session_attrs(TargetSessionAttrs::ReadWrite);
        if config.get_application_name().is_none() {
            config.application_name("keelstore");
        }
        if config.get_connect_timeout().is_none() {
            // This timeout applies to each host, so an unreachable host leaves time for the next.
            config.connect_timeout(WAIT_MAX / 2);
        }
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        let host = match config.get_hosts().first() {
            Some(Host::Tcp(host)) => host.clone(),
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => return Err(Error::invalid("the catalog's URL names no host")),
        };
        let name = format!("the catalog at {host}:{}", config.get_ports().first().unwrap_or(&5432));

        let identity = Arc::new(OnceLock::new());
        let expected = identity.clone();
        let prepare = Hook::async_fn(move |client, _| {
            let identity = expected.get().copied();
            Box::pin(
                async move { prepare_session(client, identity).await.map_err(HookError::message) },
            )
        });
        let discarded_at = Arc::<Mutex<_>>::default();
        let since = discarded_at.clone();
        let is_current =
            Hook::sync_fn(move |_, metrics| match Some(metrics.created) > *since.lock() {
                true => Ok(()),
                false => Err(HookError::message("it was discarded")),
            });
        let pool = Pool::builder(Manager::new(config, MakeRustlsConnect::new(tls)))
            .max_size(CONNECTIONS_MAX)
            .pre_recycle(is_current);
        let pool = pool.post_create(prepare).build().map_err(|e| Error::bug(e.to_string()))?;
        Ok(Self { pool, name, identity, discarded_at })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes every later connection check that it has reached the catalog with this identity.
    pub fn require_identity(&self, identity: u64) {
        self.identity.get_or_init(|| identity);
    }

    /// Makes every later statement connect afresh, and so look for the primary again.
    pub fn discard_all(&self) {
        *self.discarded_at.lock() = Some(tokio::time::Instant::now().into_std());
    }

    async fn connection(&self) -> Result<Object> {
        let cause = match timeout(WAIT_MAX, self.pool.get()).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(PoolError::Backend(error))) => cause(&error),
            Ok(Err(PoolError::PostCreateHook(error))) => error.to_string(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it does not answer".to_owned(),
        };
        Err(Error::unavailable(format!("cannot use {}: {cause}", self.name)))
    }

    /// Runs one statement, which commits by itself.
    pub async fn run(
        &self,
        access: Access,
        sql: &str,
        params: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>> {
        let (connection, mut is_sent) = (self.connection().await?, false);
        let query = async {
            let statement = connection.prepare_cached(sql).await?;
            is_sent = true;
            connection.query(&statement, params).await
        };
        let wait_max = if access == Access::Bulk { BULK_WAIT_MAX } else { WAIT_MAX };
        let (cause, was_refused) = match timeout(wait_max, query).await {
            Ok(Ok(rows)) => return Ok(rows),
            // Only the severity ERROR proves a rollback. A more severe error ends the session,
            // which can happen after the commit.
            Ok(Err(error)) => {
                if error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) {
                    self.discard_all();
                }
                let severity = error.as_db_error().and_then(|error| error.parsed_severity());
                (cause(&error), severity == Some(Severity::Error))
            }
            Err(_) => ("it does not answer".to_owned(), false),
        };
        if !was_refused {
            // After a failover the other connections are dead too, and would also hang.
            drop(Object::take(connection));
            self.discard_all();
        }
        let is_in_doubt = access != Access::Read && is_sent && !was_refused;
        let kind = if is_in_doubt { ErrorKind::OutcomeUnknown } else { ErrorKind::Unavailable };
        Err(Error::new(kind, format!("{} failed: {cause}", self.name)))
    }

    /// Runs several statements as one transaction. All are sent before the first one starts.
    pub async fn script(&self, sql: &str) -> Result<()> {
        let cause = match timeout(BULK_WAIT_MAX, self.connection().await?.batch_execute(sql)).await
        {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => cause(&error),
            Err(_) => "it does not answer".to_owned(),
        };
        Err(Error::unavailable(format!("cannot create or migrate {}: {cause}", self.name)))
    }
}
