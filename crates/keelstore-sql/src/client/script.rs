//! The statements of a transaction that has only written, kept so that they can run again.

use super::connection::Serials;
use crate::parser::{Param, Params};

const STATEMENTS_MAX: usize = 10_000;
const BYTES_MAX: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Script {
    /// Each statement's text, its parameters, and the number of rows that the client was told.
    pub statements: Vec<(String, Vec<Param>, u64)>,
    /// The revision of the client's settings at the first statement.
    settings_revision: u64,
    /// The connection's serial values before the first statement.
    pub serials: Option<Serials>,
    /// How many conflicts the transaction has lost.
    pub conflicts: u32,
    bytes: usize,
}

impl Script {
    /// Whether the statements would mean the same under this revision of the client's settings.
    pub fn holds_under(&self, settings_revision: u64) -> bool {
        self.statements.is_empty() || self.settings_revision == settings_revision
    }

    /// Adds a statement. Returns `None` if the script has become too long to keep.
    pub fn with(
        mut self,
        sql: &str,
        params: Params,
        rows: u64,
        (settings_revision, serials): (u64, Serials),
    ) -> Option<Self> {
        let Params::Typed(params) = params else { return None };
        if self.statements.is_empty() {
            (self.settings_revision, self.serials) = (settings_revision, Some(serials));
        }
        let size = |param: &Param| size_of::<Param>() + param.text.as_ref().map_or(0, String::len);
        self.bytes += sql.len() + params.iter().map(size).sum::<usize>();
        (self.bytes <= BYTES_MAX && self.statements.len() < STATEMENTS_MAX).then(|| {
            self.statements.push((sql.to_owned(), params.to_vec(), rows));
            self
        })
    }
}
