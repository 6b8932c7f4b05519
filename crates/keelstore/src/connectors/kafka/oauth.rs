//! Tokens for SASL's OAUTHBEARER, from OAuth's grant of client credentials. librdkafka can fetch them only with
//! libcurl.

use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use keelstore_catalog::TopicAddress;
use keelstore_core::{Error, Result};
use rdkafka::bindings as rd;
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::connectors::http::{Http, plain_url};

/// The prefix of the settings that are ours to act on, and not librdkafka's.
pub const PREFIX: &str = "sasl.oauthbearer.";
/// For an endpoint that does not say how long its tokens last.
const LIFETIME: Duration = Duration::from_mins(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Token {
    value: CString,
    principal: CString,
    /// Names and values in turn.
    extensions: Vec<CString>,
    expires_at: SystemTime,
}

pub struct Tokens {
    url: Url,
    client: String,
    secret: String,
    scope: Option<String>,
    extensions: Vec<CString>,
    /// The last token, and when to ask for the next.
    current: Mutex<Option<(Arc<Token>, SystemTime)>>,
}

/// The tokens that all of a source's clients share, if it uses OAUTHBEARER.
pub struct TokenSource {
    pub http: Arc<Http>,
    pub tokens: Result<Option<Tokens>>,
}

impl TokenSource {
    pub async fn current(&self) -> Result<Option<Arc<Token>>> {
        match self.tokens.as_ref().map_err(Error::clone)? {
            Some(tokens) => tokens.current(&self.http).await.map(Some),
            None => Ok(None),
        }
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text)
        .map_err(|_| Error::invalid("a token or an option of OAUTHBEARER has a zero byte"))
}

impl Tokens {
    /// Returns `None` for another mechanism.
    pub fn of(address: &TopicAddress) -> Result<Option<Self>> {
        let mut mechanisms =
            address.settings.iter().filter(|(name, _)| name.starts_with("sasl.mechanism"));
        if !mechanisms
            .any(|(_, value)| value.text().is_ok_and(|it| it.eq_ignore_ascii_case("OAUTHBEARER")))
        {
            return Ok(None);
        }
        let get = |name| {
            address
                .settings
                .get(&format!("{PREFIX}{name}"))
                .map(|it| it.text().map(str::to_owned))
                .transpose()
        };
        let need = |name| {
            get(name)?.ok_or_else(|| {
                Error::invalid(format!("OAUTHBEARER needs \"kafka.{PREFIX}{name}\""))
            })
        };
        let url = plain_url(&need("token.endpoint.url")?)
            .ok_or_else(|| Error::invalid("write the token endpoint like 'https://host/token'"))?;
        let mut extensions = Vec::new();
        for pair in get("extensions")?.unwrap_or_default().split_terminator(',') {
            let (name, value) = pair
                .split_once('=')
                .ok_or_else(|| Error::invalid("write OAUTHBEARER's extensions like 'a=1,b=2'"))?;
            extensions.extend([c_string(name.trim())?, c_string(value.trim())?]);
        }
        Ok(Some(Self {
            url,
            client: need("client.id")?,
            secret: need("client.secret")?,
            scope: get("scope")?,
            extensions,
            current: Mutex::default(),
        }))
    }

    /// Returns a token that is valid. It is replaced once four fifths of its time have passed.
    async fn current(&self, http: &Http) -> Result<Arc<Token>> {
        let (mut current, now) = (self.current.lock().await, SystemTime::now());
        current.take_if(|(token, _)| token.expires_at <= now);
        let next = match current.clone() {
            Some(kept) if now < kept.1 => kept,
            kept => match (self.fetch(http, now).await, kept) {
                (Err(_), Some((token, _))) => (token, now + RETRY_INTERVAL),
                (fetched, _) => fetched?,
            },
        };
        Ok(current.insert(next).0.clone())
    }

    async fn fetch(&self, http: &Http, now: SystemTime) -> Result<(Arc<Token>, SystemTime)> {
        let outage = |cause: String| {
            Error::unavailable(format!("cannot get a token from {}: {cause}", self.url))
        };
        let form = Vec::from_iter(
            [("grant_type", "client_credentials")]
                .into_iter()
                .chain(self.scope.as_deref().map(|it| ("scope", it))),
        );
        let sent = http.send(Method::POST, self.url.clone(), |it| {
            it.basic_auth(&self.client, Some(&self.secret)).form(&form)
        });
        let (status, body) = sent.await.map_err(outage)?;
        let answer = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let Some(value) = answer["access_token"].as_str().filter(|_| status == StatusCode::OK)
        else {
            let error =
                answer["error"].as_str().map_or("no token".into(), keelstore_formats::excerpt);
            return Err(outage(format!("it answers {status}, with {error:?}")));
        };
        let seconds =
            answer["expires_in"].as_u64().or_else(|| answer["expires_in"].as_str()?.parse().ok());
        let lifetime = seconds.map_or(LIFETIME, |it| Duration::from_secs(it.clamp(1, 86_400)));
        let token = Token {
            value: c_string(value)?,
            principal: c_string(&self.client)?,
            extensions: self.extensions.clone(),
            expires_at: now + lifetime,
        };
        Ok((Arc::new(token), now + lifetime * 4 / 5))
    }
}

impl Token {
    /// Makes a client log in with this token from now on.
    pub fn give_to<C: rdkafka::ClientContext>(
        &self,
        client: &rdkafka::client::Client<C>,
    ) -> Result<()> {
        let mut extensions = Vec::from_iter(self.extensions.iter().map(|it| it.as_ptr()));
        let millis =
            self.expires_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
        let (count, mut cause) = (extensions.len(), [0 as c_char; 512]);
        // SAFETY: librdkafka copies the strings, and ends what it writes to `cause` with a zero within its length.
        unsafe {
            let (value, principal) = (self.value.as_ptr(), self.principal.as_ptr());
            match rd::rd_kafka_oauthbearer_set_token(
                client.native_ptr(),
                value,
                millis,
                principal,
                extensions.as_mut_ptr(),
                count,
                cause.as_mut_ptr(),
                cause.len(),
            ) as i32
            {
                0 => Ok(()),
                _ => Err(Error::unavailable(format!(
                    "the token cannot be used: {}",
                    CStr::from_ptr(cause.as_ptr()).to_string_lossy()
                ))),
            }
        }
    }
}
