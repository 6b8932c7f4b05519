//! What running a statement has come to.

use keelstore_core::{ColumnType, Error, Result};
use keelstore_formats::postgres::{CopyFormat, CopyReader};

use crate::rows::count;
use crate::{Action, Load, Rows};

pub struct Outcome {
    pub action: Action,
    pub effect: Effect,
}

pub enum Effect {
    Done,
    Rows(Rows),
    /// So many events or rows were written.
    Written(u64),
    /// The rows are still to come.
    CopyIn(Box<(Load, CopyReader)>),
    CopyOut(Rows, CopyFormat),
    /// The connection is to forget a prepared statement, or with no name all of them.
    Deallocate(Option<String>),
}

impl Outcome {
    /// For the protocols in which every statement gives rows.
    pub fn into_rows(self) -> Result<Rows> {
        match self.effect {
            Effect::Rows(rows) => Ok(rows),
            Effect::Written(rows) => {
                Rows::listed(&[("rows", ColumnType::BigInt)], &[vec![count(rows)]])
            }
            Effect::Done | Effect::Deallocate(_) => Ok(Rows::none()),
            Effect::CopyIn(_) | Effect::CopyOut(..) => {
                Err(Error::invalid("COPY with STDIN or STDOUT needs the PostgreSQL port"))
            }
        }
    }
}
