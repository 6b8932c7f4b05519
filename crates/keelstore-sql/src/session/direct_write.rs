//! The write route's share of what every statement goes through: its role's turn, its rights, and the logs.

use std::sync::Arc;

use keelstore_catalog::{Privilege, Receipt};
use keelstore_core::{Error, Events, Result};
use keelstore_engine::{Table, Write};

use super::Sql;
use crate::client::{Client, Record, Transaction, Turn};
use crate::common::action::Action;
use crate::dml::write;
use crate::parser::quoted;

pub struct DirectWrite {
    record: Arc<Record>,
    _turn: Option<Arc<Turn>>,
}

impl DirectWrite {
    pub fn end(self, outcome: Result<&Receipt, &Error>, bytes: usize) {
        self.record.count(outcome.map_or(0, |it| it.rows), bytes as u64);
        self.record.end(outcome.err());
    }
}

impl Sql {
    pub async fn begin_direct_write(
        &self,
        client: &Arc<Client>,
        table: &str,
    ) -> Result<DirectWrite> {
        let record = Record::begin(client);
        record.describe(Some(Action::WriteRows), &format!("WRITE TO {}", quoted(table)));
        let turn = client.wait_for_turn().await.inspect_err(|error| record.end(Some(error)))?;
        Ok(DirectWrite { record, _turn: turn })
    }

    /// Whether the client's events must go through [`Self::checked_write`]. It fails if none could pass.
    pub fn must_check_writes(&self, client: &Client, table: &Table) -> Result<bool> {
        let access = client.access(self.engine.names());
        if access.defined.find_table(table.name()).is_none_or(|now| now.id() != table.id()) {
            return Err(Error::outdated());
        } else if write::may_write_anything(&access, table) {
            return Ok(false);
        }
        let may_insert = access.require_some(table.name(), Privilege::Insert);
        access.require(table.name(), Privilege::Delete).or(may_insert).map(|()| true)
    }

    /// Returns a write of these events, if the client's privileges and policies allow them all.
    pub async fn checked_write(
        &self,
        client: &Arc<Client>,
        table: &Arc<Table>,
        batches: Vec<Events>,
    ) -> Result<Write> {
        let mut transaction = Transaction::new(self.engine.clone(), false);
        let planner = self.planner(client, &mut transaction)?;
        write::push_checked(&planner, &mut transaction, table, batches).await?;
        Ok(transaction.work.into_write())
    }

    /// Checks that a client may copy all of a table to another deployment.
    pub fn authorize_replication(&self, client: &Arc<Client>, table: &Table) -> Result<()> {
        let planner = self.sources(client, self.engine.names()).planner(Default::default());
        planner.names.access.require(table.name(), Privilege::Select)?;
        planner.names.access.require_unrestricted(table, "a replication")?;
        planner.binder().check_refreshed(table)
    }
}
