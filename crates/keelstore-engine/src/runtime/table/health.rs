//! Whether a table's applier is loading, serving, or has failed.

use std::pin::pin;

use keelstore_core::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Health {
    #[default]
    Loading,
    Serving,
    Failed(Error),
}

#[derive(Default)]
pub(crate) struct HealthCell {
    health: Mutex<Health>,
    changed: Notify,
}

impl HealthCell {
    pub fn get(&self) -> Health {
        self.health.lock().clone()
    }

    /// Sets the health, and returns whether it changed.
    pub fn set(&self, health: &Health) -> bool {
        let is_new = std::mem::replace(&mut *self.health.lock(), health.clone()) != *health;
        if is_new {
            self.changed.notify_waiters();
        }
        is_new
    }

    /// Waits until the first load has succeeded or failed.
    pub async fn loaded(&self) -> Result<(), Error> {
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            match self.get() {
                Health::Loading => changed.await,
                Health::Serving => return Ok(()),
                Health::Failed(error) => return Err(error),
            }
        }
    }
}
