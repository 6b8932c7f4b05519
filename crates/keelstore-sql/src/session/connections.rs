//! Creates clients, logs their logins, and lists the connections to the PostgreSQL port by their process ids.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use keelstore_catalog::{Rights, roles_of};
use keelstore_core::{Error, ErrorKind, Result, SqlState};
use parking_lot::Mutex;

use super::Sql;
use crate::client::{Client, Login};
use crate::common::action::Action;
use crate::common::presentation::Presentation;
use crate::logs::{AuditEntry, Event};

#[derive(Default)]
pub(super) struct Connections(Mutex<(i32, BTreeMap<i32, Weak<Client>>)>);

impl Connections {
    pub fn all(&self) -> Vec<Arc<Client>> {
        self.0.lock().1.values().filter_map(Weak::upgrade).collect()
    }
}

fn login_entry(client: &Client, login: &Login, how: &str) -> AuditEntry {
    let by = if login.token.is_some() { "a token" } else { "a password" };
    client.audit_entry(Event::Login, Some(format!("{how}, with {by}").into()), None)
}

impl Sql {
    /// Creates the client of a request. With `holds_writes`, its writes are held until a [sync](Self::sync).
    pub fn client(&self, login: Option<Login>, holds_writes: bool) -> Arc<Client> {
        let client = Client::new(&self.engine, &self.shared, login, holds_writes);
        if let Some(login) = client.login().filter(|_| self.shared.logs.keeps_events()) {
            let kind = if login.token.is_some() { Event::TokenLogin } else { Event::Login };
            if self
                .shared
                .logs
                .is_new_login((Some(login.id), login.address, kind), self.engine.now())
                && client.may(Action::Query)
            {
                self.shared
                    .logs
                    .add_audit(Some(login.id), login_entry(&client, login, "a request"));
            }
        }
        client
    }

    /// Creates the client of a new connection, and returns it with its process id.
    pub fn connect(&self, login: Option<Login>) -> Result<(Arc<Client>, i32)> {
        let client = Client::new(&self.engine, &self.shared, login, true);
        let (last, all) = &mut *self.connections.0.lock();
        all.retain(|_, client| client.strong_count() > 0);
        let admitted = client.authorize(Action::Set).and_then(|()| self.check_room(&client, all));
        admitted.inspect_err(|error| client.note_refusal("a connection", error))?;
        if let Some(login) = client.login() {
            self.shared.logs.add_audit(Some(login.id), login_entry(&client, login, "a connection"));
        }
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
        Ok((client, *last))
    }

    /// An admin can always connect, so that no limit locks everyone out.
    fn check_room(&self, client: &Client, open: &BTreeMap<i32, Weak<Client>>) -> Result<()> {
        let (users, name) = (self.engine.users(), client.session_user());
        if Rights::of(&users, name).is_none_or(|it| it.is_admin()) {
            return Ok(());
        }
        for (role, user) in roles_of(&users, name, false) {
            let Some(limit) = user.limits.connections else { continue };
            let is_in_it = |other: &Arc<Client>| {
                roles_of(&users, other.session_user(), false).iter().any(|it| it.0 == role)
            };
            if open.values().filter_map(Weak::upgrade).filter(is_in_it).count() >= limit as usize {
                let cause = format!(
                    "too many connections for role {role:?}, whose CONNECTION LIMIT is {limit}"
                );
                return Err(
                    Error::new(ErrorKind::Busy, cause).with_state(SqlState::TooManyConnections)
                );
            }
        }
        Ok(())
    }

    /// `name` is logged only if it is a user's, because people easily type a password in its place.
    pub fn note_failed_login(&self, name: Option<&str>, address: IpAddr, error: &Error) {
        let users = self.engine.users();
        let (name, user) = name.and_then(|name| users.get_key_value(name)).unzip();
        let entry = AuditEntry {
            at: self.engine.now(),
            event: Event::FailedLogin,
            user: name.map(|it| it.as_str().into()),
            role: None,
            address: Some(address),
            request: None,
            error: Some(error.message.clone()),
        };
        self.shared.logs.add_audit(user.map(|it| it.id), entry);
    }
}
