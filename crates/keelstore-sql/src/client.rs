//! The client that statements run for: its user, its settings and its transaction.

mod connection;
mod cursors;
mod past;
mod running;
mod script;
mod search_path;
mod settings;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::Role;
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::{Engine, Names, StatementCanceller};
use keelstore_formats::Zone;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) use connection::{Connection, PreparedText};
pub(crate) use past::{PastTables, typed_moment};
pub(crate) use running::Running;
pub(crate) use script::Script;
pub(crate) use search_path::{BUILT_IN_SCHEMAS, SearchPath, TEMPORARY, sequence_name};
pub use settings::setting_set_by;
pub(crate) use settings::{DEFAULT_ISOLATION, DEFAULT_READ_ONLY, ISOLATION, Settings};
pub use transaction::Block;
pub(crate) use transaction::Transaction;

use crate::common::action::Action;
use crate::common::presentation::Presentation;

/// A user who has authenticated.
#[derive(Clone, Debug)]
pub struct Login {
    pub name: String,
    pub id: u64,
    /// The hash of the API token, if that was given instead of the password.
    pub token: Option<keelstore_catalog::Secret>,
}

impl Login {
    pub fn by_password(name: &str, id: u64) -> Self {
        Self { name: name.to_owned(), id, token: None }
    }
}

pub struct Client {
    pub(crate) engine: Arc<Engine>,
    /// `None` for an anonymous client, which may do anything while no users exist, and nothing once
    /// any do.
    login: Option<Login>,
    /// Whether the server itself runs the statement. It may do anything.
    is_the_server: bool,
    pub(crate) settings: Mutex<Settings>,
    /// Locked while a statement starts, and for the whole of a statement that writes.
    pub(crate) transaction: Arc<tokio::sync::Mutex<Transaction>>,
    /// Cancels the statement whose result the client is waiting for.
    canceller: Mutex<Option<StatementCanceller>>,
    /// Tells the port to close the connection.
    pub terminated: CancellationToken,
    pub(crate) is_connection: bool,
    pub(crate) connection: Mutex<Connection>,
    pub(crate) running_statements: Arc<std::sync::atomic::AtomicUsize>,
    presentation: Mutex<Presentation>,
}

impl Client {
    /// Creates a client for a single request, whose statement autocommits.
    pub fn for_request(engine: &Arc<Engine>, login: Option<Login>) -> Arc<Self> {
        Arc::new(Self::new(engine, login, false))
    }

    /// Creates a client for a connection, whose writes are held until COMMIT or a sync.
    pub fn for_connection(engine: &Arc<Engine>, login: Option<Login>) -> Arc<Self> {
        Arc::new(Self::new(engine, login, true))
    }

    pub(crate) fn for_the_server(engine: &Arc<Engine>) -> Arc<Self> {
        Arc::new(Self { is_the_server: true, ..Self::new(engine, None, false) })
    }

    fn new(engine: &Arc<Engine>, login: Option<Login>, is_connection: bool) -> Self {
        let transaction = Arc::new(Transaction::new(engine.clone(), is_connection).into());
        let (engine, settings, canceller) = (engine.clone(), Mutex::default(), Mutex::default());
        Self {
            engine,
            login,
            is_the_server: false,
            settings,
            transaction,
            canceller,
            is_connection,
            terminated: CancellationToken::new(),
            connection: Mutex::default(),
            running_statements: Arc::default(),
            presentation: Mutex::default(),
        }
    }

    pub(crate) fn user_name(&self) -> Option<&str> {
        self.login.as_ref().map(|login| login.name.as_str())
    }

    /// The name that SQL gives the user. Without users, every client is the admin.
    pub(crate) fn current_user(&self) -> &str {
        self.user_name().unwrap_or("admin")
    }

    pub(crate) fn search_path(&self, defined: Arc<Names>) -> SearchPath {
        let schemas = self.settings.lock().search_path(self.current_user());
        SearchPath {
            defined,
            schemas,
            temporary: self.connection.lock().temporary.as_ref().map(|it| it.name.clone()),
        }
    }

    /// Appends all that a query's plan depends on, besides its text and the definitions.
    pub(crate) fn write_meanings(&self, out: &mut Vec<u8>) {
        let (settings, connection) = (self.settings.lock(), self.connection.lock());
        let (zone, schemas) = (settings.zone_name(), settings.search_path(self.current_user()));
        let temporary = connection.temporary.as_ref().map_or("", |it| &it.name);
        for text in [zone, temporary].into_iter().chain(schemas.iter().map(String::as_str)) {
            out.extend(text.len().to_le_bytes());
            out.extend_from_slice(text.as_bytes());
        }
        out.extend([self.presentation() as u8, settings.uses_views().into()]);
    }

    /// Refuses a statement whose effect would end with a single request.
    pub(crate) fn require_connection(&self, what: &str) -> Result<()> {
        match self.is_connection {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "{what} needs the PostgreSQL port; here each statement stands alone"
            ))),
        }
    }

    /// Returns the columns of an open cursor. PostgreSQL's protocol can describe it like a portal.
    pub fn cursor_columns(&self, name: &str) -> Option<arrow::datatypes::SchemaRef> {
        self.connection.lock().cursors.get(name).ok().map(|cursor| cursor.schema.clone())
    }

    /// Ends the cursors and drops the temporary tables. A connection must call this as it ends,
    /// because its cursors refer to it.
    pub fn close(&self) {
        self.connection.lock().discard();
    }

    /// Checks that the user's role allows `action`. This is the only permission check. It looks the
    /// user up each time, so a change to the user also takes effect on open connections.
    pub fn authorize(&self, action: Action) -> Result<()> {
        let (users, needed) = (self.engine.users(), action.role());
        let refusal = |cause: String| Err(Error::new(ErrorKind::Unauthenticated, cause));
        let Some(Login { name, id, token }) = &self.login else {
            return if users.is_empty() || self.is_the_server {
                Ok(())
            } else {
                refusal("log in first".to_owned())
            };
        };
        let user = users.get(name).filter(|user| user.id == *id);
        if let Some((user, hash)) = user.zip(token.as_ref()) {
            match user.tokens.values().find(|it| it.hash == *hash) {
                None => return refusal("the token has been dropped".to_owned()),
                Some(own) if own.expires_at.is_some_and(|at| at <= self.engine.now()) => {
                    return refusal("the token has expired".to_owned());
                }
                Some(_) if action.makes_a_login() => {
                    let cause =
                        format!("for {}, log in with a password, not with a token", action.name());
                    return Err(Error::new(ErrorKind::Forbidden, cause));
                }
                Some(_) => {}
            }
        }
        match user.map(|user| user.role) {
            None => refusal(format!("user {name:?} has been dropped")),
            Some(role) if role >= needed => Ok(()),
            Some(role) => {
                let (action, or_admin) =
                    (action.name(), if needed == Role::Admin { "" } else { " or admin" });
                let cause = format!("{action} needs the role {needed}{or_admin}");
                Err(Error::new(ErrorKind::Forbidden, format!("{cause}; {name:?} is a {role}")))
            }
        }
    }

    pub fn set(&self, name: &str, value: &str) -> Result<()> {
        self.settings.lock().set_initial(name, value)
    }

    pub(crate) fn zone(&self) -> Zone {
        self.settings.lock().zone()
    }

    pub fn present_as(&self, presentation: Presentation) {
        *self.presentation.lock() = presentation;
    }

    pub(crate) fn presentation(&self) -> Presentation {
        *self.presentation.lock()
    }

    /// Returns the settings that PostgreSQL's protocol reports to a client, with their values.
    pub fn reported_settings(&self) -> Vec<(&'static str, String)> {
        self.settings.lock().reported()
    }

    /// Returns a counter that increases whenever a setting changes.
    pub fn settings_revision(&self) -> u64 {
        self.settings.lock().revision
    }

    /// Returns how long to wait for this client: the idle timeout if `is_idle`, and otherwise the
    /// timeout for a client that stalls in the middle of a statement or transaction.
    pub fn patience(&self, is_idle: bool) -> Duration {
        self.settings.lock().patience(is_idle)
    }

    /// Cancels the client's running statement, if there is one.
    pub fn cancel(&self) {
        if let Some(canceller) = &*self.canceller.lock() {
            canceller.stop("by its client");
        }
    }

    pub async fn block(&self) -> Block {
        self.transaction.lock().await.block
    }

    /// Must be called after every error. Outside a transaction block it discards the held
    /// writes. Inside one it marks the block as failed.
    pub async fn fail(&self) {
        let mut transaction = self.transaction.lock().await;
        if transaction.block == Block::None {
            self.settings.lock().roll_back();
            self.connection.lock().cursors.end_transaction(false);
        }
        transaction.fail();
    }

    /// Records whether a [sync](crate::Sql::sync) follows the next statement. If so, that statement
    /// autocommits, and can be retried after a conflict.
    pub async fn set_last(&self, is_last: bool) {
        self.transaction.lock().await.is_last = is_last;
    }
}
