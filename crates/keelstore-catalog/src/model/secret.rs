//! Passwords and keys.

use std::fmt;

use keelstore_core::{Error, Result};

/// Text that may be a password or a key, and so is never shown.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("…")
    }
}

/// A password that Keelstore presents to another server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Password {
    Plain(Secret),
    /// As the catalog stores it. The key is not in the catalog.
    Encrypted(String),
}

impl Password {
    pub fn new(text: String) -> Self {
        Self::Plain(Secret(text))
    }

    /// The password itself. The engine decrypts passwords as it reads the catalog, so this fails
    /// only on a node that has the wrong key.
    pub fn text(&self) -> Result<&str> {
        match self {
            Self::Plain(Secret(text)) => Ok(text),
            Self::Encrypted(_) => Err(Error::unavailable(
                "its password was encrypted under a key that this node lacks",
            )),
        }
    }
}
