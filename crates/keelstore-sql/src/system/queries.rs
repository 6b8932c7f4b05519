//! `system.queries`, and CANCEL QUERY.

use std::sync::Arc;

use keelstore_core::ColumnType::{Text, TimestampTz};
use keelstore_core::{Error, Result, Value};
use keelstore_engine::StatementStatus;

use super::Page;
use crate::client::Client;
use crate::common::action::Action;
use crate::common::rows::{Columns, text};

pub(super) const COLUMNS: &Columns = &[
    ("id", Text),
    ("node", Text),
    ("user_name", Text),
    ("sql", Text),
    ("started_at", TimestampTz),
];

fn id_of(statement: &StatementStatus) -> String {
    format!("{:016x}", statement.id)
}

async fn visible(client: &Client) -> Vec<StatementStatus> {
    let mut statements = client.engine.statements().await;
    if !client.may(Action::SeeOthersQueries) {
        statements.retain(|statement| statement.user.as_deref() == Some(client.session_user()));
    }
    statements
}

pub(super) async fn rows(client: Arc<Client>) -> Result<Page> {
    let row = |it: StatementStatus| {
        let (id, user) = (text(id_of(&it)), it.user.map_or(Value::Null, text));
        vec![id, text(it.node), user, text(it.sql), Value::Integer(it.started_at.0)]
    };
    Ok(visible(&client).await.into_iter().map(row).collect())
}

pub(crate) async fn cancel(client: &Client, id: &str) -> Result<()> {
    let found = visible(client).await.into_iter().find(|statement| id_of(statement) == id);
    client.engine.cancel_statement(&found.ok_or_else(|| Error::not_found("query", id))?).await
}
