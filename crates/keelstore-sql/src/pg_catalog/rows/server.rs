//! The rows that describe connections, and what this connection keeps.

use std::sync::atomic::Ordering;

use crate::client::{Block, Client};
use crate::common::action::Action;
use crate::pg_catalog::Catalog;
use crate::pg_catalog::tables::Row;

pub(super) fn settings(client: &Client) -> Vec<Row> {
    let settings = client.settings.lock();
    settings
        .all()
        .map(|(name, value)| row! { name: name, setting: value, reset_val: settings.initial(name) })
        .collect()
}

pub(super) fn cursors(client: &Client) -> Vec<Row> {
    let connection = client.connection.lock();
    connection.cursors.all().map(|(name, it)| row! { name: name.as_str(), statement: it.statement.as_str(), is_holdable: it.is_held }).collect()
}

pub(super) fn prepared(client: &Client) -> Vec<Row> {
    client
        .connection
        .lock()
        .all_prepared()
        .map(|(name, it)| row! { name: name.as_str(), statement: it.text.as_str() })
        .collect()
}

/// Lists the connections to this node. Only an admin sees those of other users.
pub(super) fn activity(catalog: &Catalog) -> Vec<Row> {
    let sees_all = catalog.client.may(Action::SeeOthersQueries);
    let row = |client: &Client| {
        let state = match client.transaction.try_lock().map(|it| it.block) {
            _ if client.running_statements.load(Ordering::Relaxed) > 0 => "active",
            Err(_) => "active",
            Ok(Block::None) => "idle",
            Ok(Block::Failed) => "idle in transaction (aborted)",
            Ok(_) => "idle in transaction",
        };
        let application =
            client.settings.lock().get("application_name").map(|it| it.1.to_owned()).ok();
        let connection = client.connection.lock();
        let (query, started_at) =
            connection.last_statement.as_ref().map(|(text, at)| (&**text, at.0)).unzip();
        row! {
            pid: i64::from(connection.process_id), usename: client.session_user(), application_name: application,
            backend_start: connection.started_at.0, query_start: started_at, state: state, query: query.unwrap_or_default(),
        }
    };
    let all = catalog.inventory.connections();
    all.iter()
        .filter(|it| sees_all || it.user_name() == catalog.client.user_name())
        .map(|it| row(it))
        .collect()
}
