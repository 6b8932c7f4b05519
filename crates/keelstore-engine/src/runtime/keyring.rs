//! Encrypts the passwords that the catalog stores, under a key that is not in the catalog.

use keelstore_catalog::{Password, Secret};
use keelstore_core::{Error, Result};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SecureRandom, SystemRandom};

/// The keys that a node was started with.
#[derive(Clone)]
pub struct Keyring {
    current: LessSafeKey,
    /// The key that is being replaced. The node re-encrypts its passwords as it starts.
    previous: Option<LessSafeKey>,
    /// Whether to remove the passwords that neither key opens, instead of refusing to start.
    pub forgets_lost_passwords: bool,
}

fn derive(secret: &[u8]) -> LessSafeKey {
    let source = Salt::new(HKDF_SHA256, b"keelstore").extract(secret);
    let key = source.expand(&[b"catalog passwords"], &CHACHA20_POLY1305);
    LessSafeKey::new(key.expect("the length is that of a key").into())
}

fn open(key: &LessSafeKey, encrypted: &str) -> Option<Password> {
    let mut bytes = hex::decode(encrypted).ok()?;
    let (nonce, sealed) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
    let text =
        key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?;
    Some(Password::new(String::from_utf8(text.to_vec()).ok()?))
}

impl Keyring {
    /// Derives the keys from secrets, which should be long and random.
    pub fn new(current: &[u8], previous: Option<&[u8]>) -> Self {
        Self {
            current: derive(current),
            previous: previous.map(derive),
            forgets_lost_passwords: false,
        }
    }

    pub(crate) fn has_previous(&self) -> bool {
        self.previous.is_some()
    }

    pub(crate) fn encrypt(&self, password: &mut Password) -> Result<()> {
        let Password::Plain(Secret(text)) = password else { return Ok(()) };
        let (mut nonce, mut sealed) = ([0; NONCE_LEN], text.clone().into_bytes());
        let failed = |_| Error::unavailable("cannot encrypt a password");
        SystemRandom::new().fill(&mut nonce).map_err(failed)?;
        let unique = Nonce::assume_unique_for_key(nonce);
        self.current.seal_in_place_append_tag(unique, Aad::empty(), &mut sealed).map_err(failed)?;
        *password = Password::Encrypted(hex::encode([&nonce[..], &sealed].concat()));
        Ok(())
    }

    /// Decrypts a password, if one of the keys opens it. Returns whether the current key did.
    pub(crate) fn decrypt(&self, password: &mut Password) -> bool {
        let Password::Encrypted(encrypted) = password else { return false };
        let by_current = open(&self.current, encrypted);
        let is_current = by_current.is_some();
        if let Some(plain) = by_current.or_else(|| open(self.previous.as_ref()?, encrypted)) {
            *password = plain;
        }
        is_current
    }
}
