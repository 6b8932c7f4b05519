//! The client that statements run for: its user, its rights, its settings and its transaction.

mod access;
mod connection;
mod cursors;
mod past;
mod quotas;
mod record;
mod rights;
mod running;
mod script;
mod search_path;
mod settings;
mod transaction;

use std::sync::{Arc, Weak};
use std::time::Duration;

use keelstore_core::{Error, Result};
use keelstore_engine::{Engine, Names, StatementCanceller};
use keelstore_formats::Zone;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) use access::{Access, securable};
pub(crate) use connection::{Connection, PreparedText};
pub(crate) use past::{PastTables, typed_moment};
pub(crate) use quotas::{Quotas, Turn};
pub(crate) use record::Record;
pub use rights::Login;
pub(crate) use rights::is_member;
pub(crate) use running::Running;
pub(crate) use script::Script;
pub(crate) use search_path::{BUILT_IN_SCHEMAS, SearchPath, TEMPORARY, sequence_name};
pub use settings::setting_set_by;
pub(crate) use settings::{DEFAULT_ISOLATION, DEFAULT_READ_ONLY, ISOLATION, Settings, span};
pub use transaction::Block;
pub(crate) use transaction::Transaction;

use crate::common::presentation::Presentation;
use crate::logs::Logs;
use rights::{Identity, Standing};

/// What all clients of a node use.
pub(crate) struct Shared {
    pub logs: Logs,
    pub quotas: Quotas,
}

pub struct Client {
    pub(crate) engine: Arc<Engine>,
    pub(crate) shared: Arc<Shared>,
    identity: Identity,
    standing: Mutex<Option<Arc<Standing>>>,
    turn: Mutex<Weak<Turn>>,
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
    /// Unless it `is_connection`, each of its statements commits by itself.
    pub(crate) fn new(
        engine: &Arc<Engine>,
        shared: &Arc<Shared>,
        login: Option<Login>,
        is_connection: bool,
    ) -> Arc<Self> {
        let client = Self::of(
            engine,
            shared,
            login.map_or(Identity::Anonymous, Identity::User),
            is_connection,
        );
        for (name, value) in
            engine.users().get(client.session_user()).iter().flat_map(|it| &it.settings)
        {
            // Each was checked when it was stored.
            let _ = client.settings.lock().set_initial(name, value);
        }
        client
    }

    /// Creates a client for the server's own work. Without a role, it may do anything.
    pub(crate) fn for_the_server(
        engine: &Arc<Engine>,
        shared: &Arc<Shared>,
        role: Option<&str>,
    ) -> Arc<Self> {
        Self::of(engine, shared, Identity::Server(role.map(Arc::from)), false)
    }

    fn of(
        engine: &Arc<Engine>,
        shared: &Arc<Shared>,
        identity: Identity,
        is_connection: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            shared: shared.clone(),
            identity,
            standing: Mutex::default(),
            turn: Mutex::default(),
            settings: Mutex::default(),
            transaction: Arc::new(Transaction::new(engine.clone(), is_connection).into()),
            canceller: Mutex::default(),
            is_connection,
            terminated: CancellationToken::new(),
            connection: Mutex::default(),
            running_statements: Arc::default(),
            presentation: Mutex::default(),
        })
    }

    pub(crate) fn access(&self, defined: Arc<Names>) -> Access {
        Access { rights: self.rights(), defined }
    }

    pub(crate) fn search_path(&self, defined: Arc<Names>) -> SearchPath {
        let schemas = self.settings.lock().search_path(self.session_user());
        SearchPath {
            defined,
            schemas,
            temporary: self.connection.lock().temporary.as_ref().map(|it| it.name.clone()),
        }
    }

    /// Appends all that a query's plan depends on, besides its text and the definitions.
    pub(crate) fn write_meanings(&self, out: &mut Vec<u8>) {
        let rights = self.rights();
        let (settings, connection) = (self.settings.lock(), self.connection.lock());
        let (zone, schemas) = (settings.zone_name(), settings.search_path(self.session_user()));
        let temporary = connection.temporary.as_ref().map_or("", |it| &it.name);
        for text in
            [&rights.name, zone, temporary].into_iter().chain(schemas.iter().map(String::as_str))
        {
            out.extend(text.len().to_le_bytes());
            out.extend_from_slice(text.as_bytes());
        }
        out.extend([self.presentation() as u8, settings.uses_views().into()]);
        // A role that is gone may still have its name.
        out.extend(
            [settings.applies_policies(), rights.is_admin(), rights.roles.is_empty()].map(u8::from),
        );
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

    /// Sets the value that a setting starts with, for a whole connection or request.
    pub fn set(&self, name: &str, value: &str) -> Result<()> {
        self.check_setting(name, Some(value))?;
        self.settings.lock().set_initial(name, value)
    }

    /// What SET does. Without a value, it is RESET.
    pub(crate) fn change_setting(
        &self,
        name: &str,
        value: Option<&str>,
        is_local: bool,
    ) -> Result<()> {
        self.check_setting(name, value)?;
        self.settings.lock().set(name, value, is_local)
    }

    fn check_setting(&self, name: &str, value: Option<&str>) -> Result<()> {
        match value.filter(|it| name.eq_ignore_ascii_case("role") && *it != settings::NO_ROLE) {
            Some(role) => self.rights_as(&self.engine.users(), Some(role)).map(drop),
            None => Ok(()),
        }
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
