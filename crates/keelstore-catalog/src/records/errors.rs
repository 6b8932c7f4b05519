//! The form in which an error travels to another node or another deployment.

use keelstore_core::{Error, ErrorKind, Result, SqlState};
use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::record_enums;
use crate::version::FormatVersion;

record_enums! {
    ErrorKind {
        Invalid = "Invalid",
        TooLarge = "TooLarge",
        NotFound = "NotFound",
        AlreadyExists = "AlreadyExists",
        Unauthenticated = "Unauthenticated",
        Forbidden = "Forbidden",
        Cancelled = "Cancelled",
        Conflict = "Conflict",
        Outdated = "Outdated",
        Busy = "Busy",
        Unavailable = "Unavailable",
        OutcomeUnknown = "OutcomeUnknown",
        Exhausted = "Exhausted",
        Corrupt = "Corrupt",
        Bug = "Bug",
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredError {
    kind: <ErrorKind as Record>::Stored,
    message: String,
    /// A code that the reader does not know is dropped, which leaves the general code of the kind.
    sqlstate: Option<String>,
}

impl Record for Error {
    type Stored = StoredError;

    fn to_stored(&self, version: FormatVersion) -> Result<StoredError> {
        Ok(StoredError {
            kind: self.kind.to_stored(version)?,
            message: self.message.clone(),
            sqlstate: self.state.map(|state| state.code().to_owned()),
        })
    }

    fn from_stored(stored: StoredError) -> Result<Self> {
        let state = stored.sqlstate.as_deref().and_then(SqlState::of_code);
        Ok(Self { state, ..Self::new(ErrorKind::from_stored(stored.kind)?, stored.message) })
    }
}
