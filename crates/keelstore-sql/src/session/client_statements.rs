//! Runs the statements that concern only the client: transactions and settings.

use keelstore_core::ColumnType::Text;
use keelstore_core::{Error, Result, SqlState};

use super::outcome::{Effect, Outcome};
use crate::client::{Block, Client, DEFAULT_ISOLATION, DEFAULT_READ_ONLY, ISOLATION, Transaction};
use crate::common::action::Action;
use crate::common::rows::{Rows, text};
use crate::parser::{ClientStatement as S, Modes};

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
        S::Set { name, value, .. } if name.eq_ignore_ascii_case(ISOLATION) => {
            set_isolation(client, transaction, value.as_deref())?
        }
        S::Set { name, value, is_local } => {
            client.change_setting(&name, value.as_deref(), is_local)?;
        }
        S::Reset(Some(name)) => client.settings.lock().set(&name, None, false)?,
        S::Reset(None) => client.settings.lock().reset_all(),
        S::Begin(modes) => {
            set_modes(client, transaction, modes)?;
            transaction.block = Block::Open;
        }
        S::SetTransaction(modes) => set_modes(client, transaction, modes)?,
        S::SetDefaults(Modes { is_read_only, isolation }) => {
            let is_read_only = is_read_only.map(|flag| if flag { "on" } else { "off" });
            for (name, value) in [(DEFAULT_ISOLATION, isolation), (DEFAULT_READ_ONLY, is_read_only)]
            {
                value.map_or(Ok(()), |_| client.settings.lock().set(name, value, false))?;
            }
        }
        // The caller has committed, unless the transaction had failed.
        S::Commit if transaction.block != Block::Failed => {}
        S::Commit | S::Rollback => {
            transaction.end(client, false);
            action = Action::Rollback;
        }
        S::Savepoint(name) => transaction.save(client, name).await?,
        S::Release(name) => transaction.release(&name)?,
        S::RollbackTo(name) => transaction.roll_back_to(client, &name)?,
        S::Deallocate(name) if client.connection.lock().deallocate(name.as_deref()) => {}
        S::Deallocate(name) => effect = Effect::Deallocate(name),
        S::Close(name) => client.connection.lock().cursors.close(name.as_deref())?,
        S::Nothing(_) => {}
        S::DiscardAll | S::DiscardTemporary if transaction.block != Block::None => {
            return Err(SqlState::ActiveTransaction.error(
                "this DISCARD cannot be rolled back, so it cannot run inside a transaction block",
            ));
        }
        S::DiscardTemporary => client.connection.lock().temporary = None,
        S::DiscardAll => {
            client.connection.lock().discard();
            client.change_setting("role", None, false)?;
            client.settings.lock().reset_all();
            effect = Effect::Deallocate(None);
        }
    }
    if client.is_connection {
        return Ok(Outcome { action, effect });
    }
    let advice = match action {
        Action::Set | Action::Reset => "over HTTP, give settings beside sql",
        _ => "here each statement commits by itself",
    };
    Err(Error::invalid(format!("{} needs the PostgreSQL port; {advice}", action.name())))
}

fn set_modes(client: &Client, transaction: &mut Transaction, modes: Modes) -> Result<()> {
    modes.isolation.map_or(Ok(()), |level| set_isolation(client, transaction, Some(level)))?;
    transaction.is_read_only = modes.is_read_only.or(transaction.is_read_only);
    Ok(())
}

fn set_isolation(client: &Client, transaction: &Transaction, level: Option<&str>) -> Result<()> {
    let mut settings = client.settings.lock();
    let was_repeatable = settings.is_repeatable();
    settings.set(ISOLATION, level, true)?;
    if transaction.has_begun() && settings.is_repeatable() != was_repeatable {
        return Err(SqlState::ActiveTransaction
            .error("the isolation level must be set before the transaction's first statement"));
    }
    Ok(())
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
    Rows::listed(&[(&name, Text)], &[vec![text(value)]])
}
