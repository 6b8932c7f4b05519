//! The rows of `system.users` and `system.tokens`.

use keelstore_core::ColumnType::{BigInt, Boolean, Double, Json, Text, TimestampTz};
use keelstore_core::Value;

use super::Page;
use crate::client::Client;
use crate::common::action::Action;
use crate::common::rows::{Columns, count, text};

pub(super) const COLUMNS: &Columns = &[
    ("name", Text),
    ("role", Text),
    ("can_login", Boolean),
    ("member_of", Json),
    ("connection_limit", BigInt),
    ("max_statements", BigInt),
    ("max_memory", BigInt),
    ("statement_timeout_ms", Double),
];

pub(super) const TOKEN_COLUMNS: &Columns = &[
    ("user_name", Text),
    ("name", Text),
    ("created_at", TimestampTz),
    ("expires_at", TimestampTz),
];

pub(super) fn rows(client: &Client) -> Page {
    let (users, limit) = (client.engine.users(), |own: Option<u64>| own.map_or(Value::Null, count));
    let rows = users.iter().map(|(name, user)| {
        vec![
            text(name),
            user.role.map_or(Value::Null, text),
            Value::Boolean(!user.cannot_log_in),
            text(serde_json::Value::from_iter(user.member_of.keys().cloned())),
            limit(user.limits.connections.map(u64::from)),
            limit(user.limits.statements.map(u64::from)),
            limit(user.limits.memory_bytes),
            user.limits.timeout.map_or(Value::Null, |it| Value::Float(it.as_secs_f64() * 1e3)),
        ]
    });
    rows.collect()
}

pub(super) fn token_rows(client: &Client) -> Page {
    let (users, sees_all, mut rows) =
        (client.engine.users(), client.may(Action::ReadUsers), Vec::new());
    for (owner, user) in users.iter().filter(|it| sees_all || it.0 == client.session_user()) {
        for (name, token) in &user.tokens {
            let expires_at = token.expires_at.map_or(Value::Null, |at| Value::Integer(at.0));
            rows.push(vec![
                text(owner),
                text(name),
                Value::Integer(token.created_at.0),
                expires_at,
            ]);
        }
    }
    rows
}
