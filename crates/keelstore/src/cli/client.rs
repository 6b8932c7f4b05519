//! The HTTP client that the commands use.

use std::cell::RefCell;
use std::fmt;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use clap::Args;
use keelstore_formats::{Conventions, Format, OutputFormat};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::blocking::{self, RequestBuilder, Response};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::redirect::Policy;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::http::{LOAD_HEADER, REPLAYED_HEADER, WriteResponse, from_load_header, load_header};
use crate::platform::tls::Trust;
use crate::serving::ingest::OfALoad;

pub const DEFAULT_URL: &str = "http://127.0.0.1:7480";
const PASSWORD: &str = "KEELSTORE_PASSWORD";

#[derive(Args)]
pub struct Server {
    /// The server
    #[arg(long, env = "KEELSTORE_URL", default_value = DEFAULT_URL)]
    url: String,
    /// Whom to log in as; the password is taken from KEELSTORE_PASSWORD
    #[arg(long, env = "KEELSTORE_USER", value_name = "NAME", default_value = "admin")]
    user: String,
    /// Certificates to trust besides the system's, in PEM
    #[arg(long, env = "KEELSTORE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

pub struct Client {
    url: String,
    user: String,
    /// The password has no flag, because every process can read a command line.
    password: Option<String>,
    http: blocking::Client,
    /// The session settings. HTTP has no sessions, so they are sent with each statement.
    pub settings: RefCell<serde_json::Map<String, serde_json::Value>>,
}

/// The server's own error, or a failure to reach it.
#[derive(Debug, Deserialize)]
pub struct Refusal {
    code: String,
    message: String,
    /// If the idempotency key was used for another request, the number of records that it had.
    pub first_records: Option<u64>,
}

pub struct Written {
    pub receipt: WriteResponse,
    pub is_repeat: bool,
    pub conventions: Conventions,
}

impl Refusal {
    /// The error code for a request that got no answer.
    const UNREACHABLE: &str = "unreachable";

    pub fn is_retryable(&self) -> bool {
        ["busy", "unavailable"].contains(&self.code.as_str()) || self.leaves_doubt()
    }

    /// Whether the request may have taken effect.
    pub fn leaves_doubt(&self) -> bool {
        ["outcome_unknown", Self::UNREACHABLE].contains(&self.code.as_str())
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

impl Client {
    pub fn new(Server { url, user, tls_ca }: &Server) -> Result<Self> {
        ensure!(!url.contains('@'), "give the user as --user, and the password in {PASSWORD}");
        let url = url.trim_end_matches('/');
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let mut http = blocking::Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .tls_built_in_root_certs(false)
            .connect_timeout(Duration::from_secs(10))
            .timeout(None);
        if url.to_ascii_lowercase().starts_with("https:") {
            http = http.use_preconfigured_tls(Trust::read(tls_ca.as_deref(), None)?.client()?);
        }
        let (http, password) =
            (http.build().context("cannot set HTTP up")?, std::env::var(PASSWORD).ok());
        Ok(Self { url, user: user.clone(), password, http, settings: RefCell::default() })
    }

    fn unreachable(&self, cause: impl Into<anyhow::Error>) -> Refusal {
        let cause = cause.into().root_cause().to_string();
        let advice = match cause.contains("certificate") {
            true => "--tls-ca names one to trust",
            false => "is `keelstore serve` running there?",
        };
        let message = format!("no answer from {}: {cause}; {advice}", self.url);
        Refusal { code: Refusal::UNREACHABLE.to_owned(), message, first_records: None }
    }

    fn send(&self, mut request: RequestBuilder) -> Result<Response, Refusal> {
        #[derive(Deserialize)]
        struct Envelope {
            error: Refusal,
        }
        if let Some(password) = &self.password {
            request = request.basic_auth(&self.user, Some(password));
        }
        let response = request.send().map_err(|error| self.unreachable(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let foreign = || Refusal {
            code: String::new(),
            message: format!("{} answered {status}", self.url),
            first_records: None,
        };
        let mut refusal =
            serde_json::from_reader(response).map_or_else(|_| foreign(), |it: Envelope| it.error);
        if refusal.code == "unauthenticated" && self.password.is_none() {
            refusal.message = format!("the server wants a password; give it in {PASSWORD}");
        }
        Err(refusal)
    }

    pub fn check_health(&self) -> Result<()> {
        Ok(self.send(self.http.get(format!("{}/health", self.url))).map(drop)?)
    }

    pub fn sql(&self, sql: &str, format: OutputFormat) -> Result<impl Read + use<>> {
        self.run(sql, &[], format)
    }

    /// Runs a statement whose result is small, and returns all its rows.
    pub fn rows<T: DeserializeOwned>(&self, sql: &str, params: &[&str]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Answer<T> {
            rows: Vec<T>,
        }
        let answer = serde_json::from_reader(self.run(sql, params, OutputFormat::Json)?);
        answer.map(|it: Answer<T>| it.rows).map_err(cut_short)
    }

    fn run(&self, sql: &str, params: &[&str], format: OutputFormat) -> Result<Response> {
        let mut body = serde_json::json!({});
        if !self.settings.borrow().is_empty() {
            body["settings"] = self.settings.borrow().clone().into();
        }
        (body["sql"], body["params"]) = (sql.into(), params.into());
        let request = self
            .http
            .post(format!("{}/v1/sql", self.url))
            .header(ACCEPT, format!("{}; numeric=text", format.content_type()));
        Ok(self.send(request.header(CONTENT_TYPE, "application/json").body(body.to_string()))?)
    }

    pub fn write(
        &self,
        table: &str,
        (format, body): (Format, Bytes),
        options: &[(&str, String)],
        key: &str,
        of_a_load: &OfALoad,
    ) -> Result<Written, Refusal> {
        let url =
            format!("{}/v1/tables/{}/rows", self.url, utf8_percent_encode(table, NON_ALPHANUMERIC));
        let request = self.http.post(url).query(options).header("Idempotency-Key", key);
        let request = request.header(CONTENT_TYPE, format.content_type()).body(body);
        let response = self.send(request.header(LOAD_HEADER, load_header(of_a_load)))?;
        let is_repeat = response.headers().contains_key(REPLAYED_HEADER);
        let conventions = response
            .headers()
            .get(LOAD_HEADER)
            .and_then(|it| from_load_header(it).ok())
            .unwrap_or_default();
        let receipt = serde_json::from_reader(response).map_err(|error| self.unreachable(error))?;
        Ok(Written { receipt, is_repeat, conventions })
    }
}

/// Returns the error for a connection that broke in the middle of a result.
pub fn cut_short(cause: impl fmt::Display) -> anyhow::Error {
    anyhow!(
        "the result is incomplete: the query failed part-way, and the server's log says why ({cause})"
    )
}
