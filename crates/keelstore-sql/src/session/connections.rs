//! This node's connections to the PostgreSQL port, by the number that stands for their process id.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Sql;
use crate::client::{Client, Login};
use crate::common::presentation::Presentation;

#[derive(Default)]
pub(super) struct Connections(Mutex<(i32, BTreeMap<i32, Weak<Client>>)>);

impl Connections {
    pub fn all(&self) -> Vec<Arc<Client>> {
        self.0.lock().1.values().filter_map(Weak::upgrade).collect()
    }
}

impl Sql {
    /// Creates the client of a new connection, and returns it with its process id.
    pub fn connect(&self, login: Option<Login>) -> (Arc<Client>, i32) {
        let (client, (last, all)) =
            (Client::for_connection(&self.engine, login), &mut *self.connections.0.lock());
        all.retain(|_, client| client.strong_count() > 0);
        *last = (*last..i32::MAX)
            .skip(1)
            .chain(1..)
            .find(|id| !all.contains_key(id))
            .unwrap_or_default();
        all.insert(*last, Arc::downgrade(&client));
        client.present_as(Presentation::Postgres);
        let mut connection = client.connection.lock();
        (connection.process_id, connection.started_at) = (*last, self.engine.now());
        drop(connection);
        (client, *last)
    }
}
