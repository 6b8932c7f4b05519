//! Whom statements run for: a user, some settings, and a transaction.

mod running;
mod settings;
mod statements;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::{Engine, Role, Stopper};
use keelstore_formats::Zone;
use parking_lot::Mutex;

use crate::{Action, Presentation};
pub(crate) use running::Running;
pub(crate) use settings::Settings;
pub(crate) use statements::{run, show};
pub use transaction::Block;
pub(crate) use transaction::{HeldKeys, HeldTables, Transaction};

/// A user who has shown the password.
#[derive(Clone, Debug)]
pub struct Login {
    pub name: String,
    pub id: u64,
}

pub struct Client {
    pub(crate) engine: Arc<Engine>,
    /// `None` may do anything while there are no users, and nothing once there are.
    login: Option<Login>,
    pub(crate) settings: Mutex<Settings>,
    /// Locked while a statement starts, and for as long as one writes.
    pub(crate) transaction: Arc<tokio::sync::Mutex<Transaction>>,
    /// Of the statement whose result is awaited.
    stopper: Mutex<Option<Stopper>>,
    is_connection: bool,
    presentation: Mutex<Presentation>,
}

impl Client {
    /// For one request, whose statement commits by itself.
    pub fn for_request(engine: &Arc<Engine>, login: Option<Login>) -> Arc<Self> {
        Self::new(engine, login, false)
    }

    /// For a connection, whose writes are held until COMMIT or [`Self::sync`].
    pub fn for_connection(engine: &Arc<Engine>, login: Option<Login>) -> Arc<Self> {
        Self::new(engine, login, true)
    }

    fn new(engine: &Arc<Engine>, login: Option<Login>, is_connection: bool) -> Arc<Self> {
        let transaction = Arc::new(Transaction::new(is_connection).into());
        let (engine, settings, stopper) = (engine.clone(), Mutex::default(), Mutex::default());
        Arc::new(Self {
            engine,
            login,
            settings,
            transaction,
            stopper,
            is_connection,
            presentation: Mutex::default(),
        })
    }

    pub(crate) fn user_name(&self) -> Option<&str> {
        self.login.as_ref().map(|login| login.name.as_str())
    }

    /// The one check of rights. It looks the user up each time, so a change takes effect on
    /// connections that are open.
    pub fn authorize(&self, action: Action) -> Result<()> {
        let (users, needed) = (self.engine.users(), action.role());
        let refusal = |cause: String| Err(Error::new(ErrorKind::Unauthenticated, cause));
        let Some(Login { name, id }) = &self.login else {
            return if users.is_empty() { Ok(()) } else { refusal("log in first".to_owned()) };
        };
        match users.get(name).filter(|user| user.id == *id).map(|user| user.role) {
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

    /// The settings that PostgreSQL's protocol tells a client of, with their values.
    pub fn reported_settings(&self) -> Vec<(&'static str, String)> {
        self.settings.lock().reported()
    }

    /// Counts the changes to the settings.
    pub fn settings_revision(&self) -> u64 {
        self.settings.lock().revision
    }

    /// How long to wait for a client that is idle, or that is in the middle of something.
    pub fn patience(&self, is_idle: bool) -> Duration {
        self.settings.lock().patience(is_idle)
    }

    /// Stops the statement that it runs, if any.
    pub fn cancel(&self) {
        if let Some(stopper) = &*self.stopper.lock() {
            stopper.stop("by its client");
        }
    }

    pub async fn block(&self) -> Block {
        self.transaction.lock().await.block
    }

    /// Call it after every error. It discards the held writes, or fails the block that has them.
    pub async fn fail(&self) {
        let mut transaction = self.transaction.lock().await;
        if transaction.block == Block::None {
            self.settings.lock().roll_back();
        }
        transaction.fail();
    }

    /// Says whether [`Self::sync`] follows the next statement. If so, that one commits by itself,
    /// and can start again if its table is altered meanwhile.
    pub async fn set_last(&self, is_last: bool) {
        self.transaction.lock().await.is_last = is_last;
    }

    /// Commits the writes that are held outside a block.
    pub async fn sync(&self) -> Result<()> {
        let mut transaction = self.transaction.lock().await;
        if transaction.block != Block::None {
            return Ok(());
        }
        self.settings.lock().end_transaction();
        transaction.commit(self).await
    }
}
