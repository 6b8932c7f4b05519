//! Finds the key that encrypts the passwords in the catalog.

use std::env::var_os;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use keelstore_core::{Error, Result};
use keelstore_engine::Keyring;
use keelstore_storage::sync_folder;
use ring::rand::{SecureRandom, SystemRandom};
use tempfile::NamedTempFile;

use crate::cluster;

const KEY: &str = "KEELSTORE_ENCRYPTION_KEY";
const PREVIOUS_KEY: &str = "KEELSTORE_PREVIOUS_KEY";
const FILE: &str = "encryption.key";

fn variable(name: &str) -> Option<Vec<u8>> {
    var_os(name).map(OsStringExt::into_vec).filter(|value| !value.is_empty())
}

/// Reads the key's file, or makes it. Only its owner can read it.
fn from_file(data: &Path) -> io::Result<Vec<u8>> {
    let path = data.join(FILE);
    match std::fs::read(&path) {
        Ok(key) if key.trim_ascii().is_empty() => {
            return Err(io::Error::other("it is empty; put the key back, or remove the file"));
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        read => return read,
    }
    let (mut random, mut file) = ([0; 32], NamedTempFile::new_in(data)?);
    SystemRandom::new()
        .fill(&mut random)
        .map_err(|_| io::Error::other("there are no random bytes"))?;
    let key = hex::encode(random);
    tracing::info!("there is no {}, so a new key is made", path.display());
    writeln!(file, "{key}")?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_folder(data).map(|()| key.into_bytes())
}

/// The data folder must be locked.
pub fn read(data: &Path, is_node: bool, forgets_lost_passwords: bool) -> Result<Keyring> {
    let failed =
        |error| Error::unavailable(format!("cannot use {}: {error}", data.join(FILE).display()));
    let current = match variable(if is_node { cluster::SECRET } else { KEY }) {
        Some(key) => key,
        None => from_file(data).map_err(failed)?,
    };
    let previous = variable(PREVIOUS_KEY);
    let mut keyring =
        Keyring::new(current.trim_ascii(), previous.as_deref().map(<[u8]>::trim_ascii));
    keyring.forgets_lost_passwords = forgets_lost_passwords;
    Ok(keyring)
}
