//! The outcome of running a statement.

use keelstore_core::{ColumnType, Error, Result};
use keelstore_formats::postgres::{CopyFormat, CopyReader};

use crate::common::action::Action;
use crate::common::rows::{Rows, count, text};
use crate::dml::write::Load;

pub struct Outcome {
    pub action: Action,
    pub effect: Effect,
}

pub enum Effect {
    Done,
    /// Like `Done`, with something to tell the client.
    Notice(String),
    Rows(Rows),
    /// The number of events or rows that were written.
    Written(u64),
    /// COPY FROM STDIN has begun, and the client has yet to send the rows.
    CopyIn(Box<(Load, CopyReader)>),
    CopyOut(Rows, CopyFormat),
    /// The connection must drop the named prepared statement, or all of them if the name is `None`.
    Deallocate(Option<String>),
    /// A MOVE that names no cursor. The port looks among its portals, and skips this many rows.
    MovePortal(String, u64),
}

impl Outcome {
    /// Converts the outcome to rows, for the protocols in which every statement returns rows.
    pub fn into_rows(self) -> Result<Rows> {
        match self.effect {
            Effect::Rows(rows) => Ok(rows),
            Effect::Written(rows) => {
                Rows::listed(&[("rows", ColumnType::BigInt)], &[vec![count(rows)]])
            }
            Effect::Notice(notice) => {
                Rows::listed(&[("notice", ColumnType::Text)], &[vec![text(notice)]])
            }
            Effect::Done | Effect::Deallocate(_) | Effect::MovePortal(..) => Ok(Rows::none()),
            Effect::CopyIn(_) | Effect::CopyOut(..) => {
                Err(Error::invalid("COPY with STDIN or STDOUT needs the PostgreSQL port"))
            }
        }
    }
}
