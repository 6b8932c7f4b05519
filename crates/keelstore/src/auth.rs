//! Authenticates clients. `keelstore_sql::Client` decides what an authenticated user may do.

mod scram;
mod throttle;

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use axum::http::{HeaderMap, header};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use keelstore_catalog::{Role, User, authenticates};
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::Engine;
use keelstore_sql::{Login, Sql, TOKEN_PREFIX, Verifier, login_of_token};
use parking_lot::Mutex;
use ring::hmac::{self, HMAC_SHA256, Key};
use ring::rand::SystemRandom;

pub use scram::{MECHANISM, Scram};

use throttle::Throttle;

pub const ADMIN_PASSWORD: &str = "KEELSTORE_ADMIN_PASSWORD";
const ADMIN: &str = "admin";
const KNOWN_MAX: usize = 10_000;

pub struct Logins {
    engine: Arc<Engine>,
    /// It keeps the audit log.
    sql: Arc<Sql>,
    /// The HMAC key for tags. It is random, and lasts only as long as the process.
    key: Key,
    /// HMAC tags of the passwords that have matched. They are cached because HTTP sends the
    /// password with every request.
    known: Mutex<HashSet<Vec<u8>>>,
    throttle: Throttle,
}

fn unauthenticated(cause: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, cause)
}

/// Gives the user `admin` the admin role and this password, whatever it had before. Several nodes
/// may do so at once.
pub async fn set_admin(engine: &Engine, password: &str) -> Result<()> {
    let (verifier, mut attempts) = (Verifier::for_password(password)?, 0..10);
    loop {
        let is_right = |user: &User| {
            let own = Verifier::parse(&user.verifier.0);
            let matches =
                user.verifier == verifier || own.is_some_and(|it| it.matches(password.as_bytes()));
            user.role == Some(Role::Admin) && !user.cannot_log_in && matches
        };
        let set = match engine.users().get(ADMIN) {
            Some(user) if is_right(user) => return Ok(()),
            Some(_) => {
                let restore = |user: &mut User| {
                    (user.role, user.cannot_log_in) = (Some(Role::Admin), false);
                    user.verifier = verifier.clone();
                    Ok(())
                };
                engine.transact(async |it| it.alter_user(ADMIN, restore)).await
            }
            None => {
                engine
                    .transact(async |it| {
                        it.create_user(ADMIN, User::with_password(Role::Admin, verifier.clone()))
                    })
                    .await
            }
        };
        if set.is_ok() || attempts.next().is_none() {
            return set;
        }
    }
}

impl Logins {
    pub fn new(engine: Arc<Engine>, sql: Arc<Sql>) -> Self {
        let key = Key::generate(HMAC_SHA256, &SystemRandom::new());
        let key = key.expect("the system has random numbers");
        Self { engine, sql, key, known: Mutex::default(), throttle: Throttle::default() }
    }

    pub fn is_needed(&self) -> bool {
        authenticates(&self.engine.users())
    }

    /// Builds the message that a tag signs. Each part is prefixed with its length, so different
    /// lists never produce the same message.
    fn message(parts: &[&[u8]]) -> Vec<u8> {
        parts.iter().flat_map(|part| [&part.len().to_le_bytes(), *part].concat()).collect()
    }

    fn tag(&self, parts: &[&[u8]]) -> Vec<u8> {
        hmac::sign(&self.key, &Self::message(parts)).as_ref().to_vec()
    }

    /// Looks up a user and its verifier. An unknown name gets a decoy verifier, so that a client
    /// cannot tell which users exist.
    async fn user(&self, name: &str) -> Result<(Option<User>, Verifier)> {
        self.engine.refresh().await?;
        let user = self.engine.users().get(name).cloned();
        let own = user.as_ref().and_then(|user| Verifier::parse(&user.verifier.0));
        // Like a real salt, the decoy's salt is the same on every node and after a restart.
        let shared = Key::new(HMAC_SHA256, &self.engine.world().catalog.identity().to_le_bytes());
        let decoy =
            || Verifier::decoy(hmac::sign(&shared, name.as_bytes()).as_ref()[..16].to_vec());
        Ok((user, own.unwrap_or_else(decoy)))
    }

    /// Authenticates a request by its `Authorization` header. Returns `None` if authentication is
    /// off.
    pub async fn by_header(&self, from: IpAddr, headers: &HeaderMap) -> Result<Option<Login>> {
        if !self.is_needed() {
            return Ok(None);
        }
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let (scheme, encoded) = given.and_then(|it| it.split_once(' ')).unwrap_or_default();
        if scheme.eq_ignore_ascii_case("bearer") && encoded.trim().starts_with(TOKEN_PREFIX) {
            return self.noted(None, from, self.by_api_token(from, encoded.trim()).await).map(Some);
        }
        // Some clients omit the base64 padding.
        let decoded =
            base64::prelude::BASE64_STANDARD_NO_PAD.decode(encoded.trim().trim_end_matches('='));
        let decoded = decoded.unwrap_or_default();
        let mut parts = decoded.splitn(2, |&byte| byte == b':');
        let name = parts.next().and_then(|name| str::from_utf8(name).ok());
        match (scheme.to_ascii_lowercase().as_str(), name.zip(parts.next())) {
            ("basic", Some((name, password))) => {
                self.noted(Some(name), from, self.by_password(from, name, password).await)
            }
            ("bearer", Some((name, tag))) => {
                self.noted(Some(name), from, self.by_token(from, name, tag))
            }
            _ => Err(unauthenticated(
                "give a user and a password, as HTTP Basic does, or a bearer token",
            )),
        }
        .map(Some)
    }

    fn noted(&self, name: Option<&str>, from: IpAddr, login: Result<Login>) -> Result<Login> {
        login.inspect_err(|error| self.sql.note_failed_login(name, from, error))
    }

    /// A token is too long to guess, so it is not throttled.
    async fn by_api_token(&self, from: IpAddr, token: &str) -> Result<Login> {
        if let Some(login) = login_of_token(&self.engine.users(), token, from) {
            return Ok(login);
        }
        // Another node may just have created it.
        self.engine.refresh().await?;
        login_of_token(&self.engine.users(), token, from)
            .ok_or_else(|| unauthenticated("the token is wrong, or has been dropped"))
    }

    async fn by_password(&self, from: IpAddr, name: &str, password: &[u8]) -> Result<Login> {
        let tag = |user: &User| self.tag(&[b"password", user.verifier.0.as_bytes(), password]);
        let known = || {
            let user = self.engine.users().get(name).cloned()?;
            self.known.lock().contains(&tag(&user)).then_some(user.id)
        };
        // After a failure, even the correct password goes through the throttle. Otherwise an
        // attacker could take any delay as a refusal, and guess again without waiting.
        if let Some(id) = known().filter(|_| !self.throttle.is_watching(from, name)) {
            return Ok(Login::by_password(name, id, Some(from)));
        }
        let check = async {
            if let Some(id) = known() {
                return Ok(Some(id));
            }
            let ((user, verifier), password) = (self.user(name).await?, password.to_vec());
            let matches =
                self.engine.world().pool.run(move || Ok(verifier.matches(&password))).await?;
            let Some(user) = user.filter(|_| matches) else { return Ok(None) };
            let mut known = self.known.lock();
            if known.len() == KNOWN_MAX {
                known.clear();
            }
            known.insert(tag(&user));
            Ok(Some(user.id))
        };
        self.throttle.judge(from, name, check).await
    }

    /// Returns a bearer token that replaces the password. It is valid only in this process, and
    /// only until the password changes. A login by an API token gets none.
    pub fn token(&self, login: &Login) -> Option<String> {
        let (users, name) = (self.engine.users(), login.name.as_bytes());
        let user =
            users.get(&*login.name).filter(|user| user.id == login.id && login.token.is_none())?;
        let tag = self.tag(&[b"token", name, &user.id.to_le_bytes(), user.verifier.0.as_bytes()]);
        Some(BASE64_STANDARD.encode([name, b":", &tag].concat()))
    }

    fn by_token(&self, from: IpAddr, name: &str, tag: &[u8]) -> Result<Login> {
        let is_own = |user: &&User| {
            let id = user.id.to_le_bytes();
            let message =
                Self::message(&[b"token", name.as_bytes(), &id, user.verifier.0.as_bytes()]);
            hmac::verify(&self.key, &message, tag).is_ok()
        };
        let id = self.engine.users().get(name).filter(is_own).map(|user| user.id);
        let id = id.ok_or_else(|| unauthenticated("the token has ended; connect again"))?;
        Ok(Login::by_password(name, id, Some(from)))
    }
}
