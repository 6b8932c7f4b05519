//! The SCRAM-SHA-256 verifier, which is stored instead of a password.

use std::num::NonZeroU32;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use keelstore_catalog::Secret;
use keelstore_core::{Error, Result};
use ring::digest::{SHA256, digest};
use ring::hmac::{self, HMAC_SHA256, Key};
use ring::pbkdf2::{self, PBKDF2_HMAC_SHA256};
use subtle::ConstantTimeEq;

const PREFIX: &str = "SCRAM-SHA-256$";
const PASSWORD_BYTES_MAX: usize = 1024;
/// The accepted iteration counts: at least the standard's minimum, and few enough that a login
/// cannot occupy a thread for long.
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=1_000_000;

pub struct Verifier {
    pub iterations: NonZeroU32,
    pub salt: Vec<u8>,
    stored_key: [u8; 32],
    server_key: [u8; 32],
}

fn sign(key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&Key::new(HMAC_SHA256, key), message)
}

impl Verifier {
    /// Returns the verifier to store for `password`. A password that is already a verifier, which
    /// is what psql's `\password` sends, is stored unchanged.
    pub fn for_password(password: &str) -> Result<Secret> {
        if !(1..=PASSWORD_BYTES_MAX).contains(&password.len()) {
            return Err(Error::invalid(format!("a password has 1 to {PASSWORD_BYTES_MAX} bytes")));
        } else if !password.starts_with(PREFIX) {
            return Ok(Secret(postgres_protocol::password::scram_sha_256(password.as_bytes())));
        }
        let malformed = || Error::invalid("the password starts like a verifier, and is none");
        Self::parse(password).map(|_| Secret(password.to_owned())).ok_or_else(malformed)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let parts: Vec<_> = text.strip_prefix(PREFIX)?.split([':', '$']).collect();
        let [iterations, salt, stored_key, server_key] = parts[..] else { return None };
        let key = |text| BASE64_STANDARD.decode(text).ok()?.try_into().ok();
        Some(Self {
            iterations: iterations
                .parse()
                .ok()
                .filter(|n: &NonZeroU32| ITERATIONS.contains(&n.get()))?,
            salt: BASE64_STANDARD.decode(salt).ok()?,
            stored_key: key(stored_key)?,
            server_key: key(server_key)?,
        })
    }

    /// Returns a verifier that no password matches, to use for a user who does not exist.
    pub fn decoy(salt: Vec<u8>) -> Self {
        let iterations = NonZeroU32::new(*ITERATIONS.start()).expect("it is not zero");
        Self { iterations, salt, stored_key: [0; 32], server_key: [0; 32] }
    }

    /// Checks a plain-text password. Deriving the key takes milliseconds.
    pub fn matches(&self, password: &[u8]) -> bool {
        // As in PostgreSQL, a password that cannot be normalized is used unchanged.
        let normal = str::from_utf8(password).ok().and_then(|text| stringprep::saslprep(text).ok());
        let (password, mut salted) = (normal.as_deref().map_or(password, str::as_bytes), [0; 32]);
        pbkdf2::derive(PBKDF2_HMAC_SHA256, self.iterations, &self.salt, password, &mut salted);
        self.is_client_key(sign(&salted, b"Client Key").as_ref())
    }

    fn is_client_key(&self, key: &[u8]) -> bool {
        digest(&SHA256, key).as_ref().ct_eq(&self.stored_key).into()
    }

    /// Whether the client's proof is valid for the `messages` of a SCRAM exchange.
    pub fn is_proven(&self, messages: &str, proof: &[u8; 32]) -> bool {
        let signature = sign(&self.stored_key, messages.as_bytes());
        let key: Vec<_> = proof.iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        self.is_client_key(&key)
    }

    /// Returns the server signature, which is the server's own proof in a SCRAM exchange.
    pub fn signature(&self, messages: &str) -> Vec<u8> {
        sign(&self.server_key, messages.as_bytes()).as_ref().to_vec()
    }
}
