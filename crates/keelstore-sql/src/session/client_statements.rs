//! Runs the statements that concern only the client: transactions and settings.

use keelstore_core::ColumnType::Text;
use keelstore_core::{Error, Result};

use super::outcome::{Effect, Outcome};
use crate::client::{Block, Client, Transaction};
use crate::common::action::Action;
use crate::common::rows::{Rows, text};
use crate::parser::ClientStatement as S;

const READ_ONLY: &str = "transaction_read_only";

pub(crate) async fn run(
    client: &Client,
    transaction: &mut Transaction,
    statement: S,
) -> Result<Outcome> {
    let (mut action, mut effect) = (statement.action(), Effect::Done);
    match statement {
        S::Show(name) => {
            let rows = show(client, transaction, name.as_deref())?;
            return Ok(Outcome { action, effect: Effect::Rows(rows) });
        }
        S::Set { name, value, is_local } => {
            client.settings.lock().set(&name, value.as_deref(), is_local)?;
        }
        S::Reset(Some(name)) => client.settings.lock().set(&name, None, false)?,
        S::Reset(None) => client.settings.lock().reset_all(),
        S::Begin { is_read_only } => {
            transaction.block = Block::Open;
            transaction.is_read_only = is_read_only.or(transaction.is_read_only);
        }
        S::SetTransaction { is_read_only } => {
            transaction.is_read_only = is_read_only.or(transaction.is_read_only);
        }
        S::Commit if transaction.block != Block::Failed => {
            client.settings.lock().end_transaction();
            transaction.commit(client).await?;
        }
        S::Commit | S::Rollback => {
            client.settings.lock().roll_back();
            transaction.roll_back();
            action = Action::Rollback;
        }
        S::Savepoint(name) => transaction.save(name)?,
        S::Release(name) => transaction.release(&name)?,
        S::RollbackTo(name) => transaction.roll_back_to(&name)?,
        S::Deallocate(name) => effect = Effect::Deallocate(name),
        S::Discard => {
            client.settings.lock().reset_all();
            effect = Effect::Deallocate(None);
        }
    }
    if client.is_connection {
        return Ok(Outcome { action, effect });
    }
    let advice = match action {
        Action::Set | Action::Reset => "over HTTP, give statement_timeout beside sql",
        _ => "here each statement commits by itself",
    };
    Err(Error::invalid(format!("{} needs the PostgreSQL port; {advice}", action.name())))
}

/// Runs SHOW for one setting, or for all of them if `name` is `None`.
pub(crate) fn show(client: &Client, transaction: &Transaction, name: Option<&str>) -> Result<Rows> {
    if name == Some(READ_ONLY) {
        let value = if transaction.only_reads(client) { "on" } else { "off" };
        return Rows::listed(&[(READ_ONLY, Text)], &[vec![text(value)]]);
    }
    let settings = client.settings.lock();
    let Some(name) = name else {
        let rows = settings.all().map(|(name, value)| vec![text(name), text(value)]);
        return Rows::listed(&[("name", Text), ("setting", Text)], &rows.collect::<Vec<_>>());
    };
    let (name, value) = settings.get(name)?;
    Rows::listed(&[(name, Text)], &[vec![text(value)]])
}
