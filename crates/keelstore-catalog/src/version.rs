//! The versions of the stored format.

use std::fmt;

use keelstore_core::{Error, Result};

/// A version of everything that is stored, or sent to another process.
///
/// A program reads every version up to [`Self::NEWEST`]. It writes only the catalog's **write
/// version**, so that an older node of the same cluster can read what it writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum FormatVersion {
    /// The format of the first release. Its records do not say which version their writer knows, so
    /// it is the default.
    #[default]
    V1 = 1,
    /// `docs/format.md` lists what it adds.
    V2 = 2,
}

impl FormatVersion {
    pub const ALL: [Self; 2] = [Self::V1, Self::V2];
    pub const NEWEST: Self = Self::V2;

    pub fn number(self) -> u64 {
        self as u64
    }

    /// Returns the version with this number. The error for an unknown version includes the number.
    pub fn of_number(number: u64) -> Result<Self> {
        Self::ALL.into_iter().find(|version| version.number() == number).ok_or_else(|| {
            Error::corrupt(format!(
                "it has format version {number}, and this program knows up to {}; \
                 use a newer keelstore",
                Self::NEWEST
            ))
        })
    }

    /// The versions that follow this one, up to and including `last`.
    pub(crate) fn later_up_to(self, last: Self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |&version| self < version && version <= last)
    }

    /// Fails, and names `feature`, if this version is too old to store it.
    pub fn require(self, needed: Self, feature: &str) -> Result<()> {
        if self >= needed {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "{feature} needs format version {needed}, and version {self} is in use; \
             upgrade every node, and then run ALTER CLUSTER UPGRADE"
        )))
    }
}

impl fmt::Display for FormatVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}
