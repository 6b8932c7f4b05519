//! The prepared statements and the portals that a connection keeps.

use std::collections::HashMap;
use std::sync::Arc;

use keelstore_core::Error;
use keelstore_formats::postgres::Type;
use keelstore_sql::{Action, Param, Prepared};
use parking_lot::Mutex;

use super::results::Reader;
use crate::pg::failure::Result;

const KEPT_BYTES_MAX: usize = 64 << 20;

pub struct Statement {
    /// The part of the client's text that comes before the statement.
    pub before: String,
    /// The parsed statement, or `None` for an empty one.
    pub prepared: Option<Arc<Prepared>>,
    /// The type OID of each parameter, or 0 if its type is unknown.
    pub oids: Vec<u32>,
    /// The types of the result's columns, as they were last described to the client.
    pub described: Mutex<Option<Vec<Type>>>,
    pub bytes: usize,
}

pub enum Progress {
    Bound(Vec<Param>),
    Reading(Action, Reader),
    Done(Action),
}

pub struct Portal {
    pub statement: Arc<Statement>,
    pub formats: Vec<i16>,
    pub progress: Progress,
    pub bytes: usize,
}

/// A connection's prepared statements and portals, by name. The unnamed statement or portal is
/// replaced by the next unnamed one.
#[derive(Default)]
pub struct Kept {
    pub statements: HashMap<String, Arc<Statement>>,
    pub statement_bytes: usize,
    pub portals: HashMap<String, Portal>,
}

impl Kept {
    pub fn admit(&self, bytes: usize) -> Result<()> {
        let portals: usize = self.portals.values().map(|portal| portal.bytes).sum();
        if self.statement_bytes + portals + bytes > KEPT_BYTES_MAX {
            return Err(Error::too_large(
                "a connection keeps 64 MiB of prepared statements and portals",
            )
            .into());
        }
        Ok(())
    }

    pub fn remove_statement(&mut self, name: &str) {
        self.statement_bytes -= self.statements.remove(name).map_or(0, |statement| statement.bytes);
    }

    pub fn statement(&self, name: &str) -> Result<Arc<Statement>> {
        Ok(self
            .statements
            .get(name)
            .cloned()
            .ok_or_else(|| Error::not_found("prepared statement", name))?)
    }

    /// Removes a portal and returns it. The portal is closed unless the caller puts it back.
    pub fn take_portal(&mut self, name: &str) -> Result<Portal> {
        Ok(self.portals.remove(name).ok_or_else(|| Error::not_found("portal", name))?)
    }

    pub fn deallocate(&mut self, name: Option<&str>) -> Result<()> {
        match name {
            Some(name) => self.statement(name).map(|_| self.remove_statement(name)),
            None => {
                (self.statements, self.statement_bytes) = Default::default();
                Ok(())
            }
        }
    }

    pub fn close_portals(&mut self) {
        self.portals.clear();
    }
}
