//! The commands' side of HTTP.

use std::fmt;
use std::io::Read;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use keelstore_engine::catalog::Receipt;
use keelstore_formats::{OutputFormat, Piece};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Response;
use ureq::{Agent, Body};

pub const DEFAULT_URL: &str = "http://127.0.0.1:7480";

#[derive(Args)]
pub struct Server {
    /// The server
    #[arg(long, env = "KEELSTORE_URL", default_value = DEFAULT_URL)]
    url: String,
}

pub struct Client {
    url: String,
    agent: Agent,
}

/// The server's own error, or a failure to reach it.
#[derive(Debug, Deserialize)]
pub struct Refusal {
    code: String,
    message: String,
}

impl Refusal {
    /// The code of a request that got no answer.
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
    pub fn new(Server { url }: &Server) -> Self {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(10)));
        let url = url.trim_end_matches('/');
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        Self { url, agent: config.build().into() }
    }

    fn unreachable(&self, cause: impl fmt::Display) -> Refusal {
        let message =
            format!("no answer from {}: {cause}; is `keelstore serve` running there?", self.url);
        Refusal { code: Refusal::UNREACHABLE.to_owned(), message }
    }

    fn answer(&self, sent: Result<Response<Body>, ureq::Error>) -> Result<Body, Refusal> {
        #[derive(Deserialize)]
        struct Envelope {
            error: Refusal,
        }
        let response = sent.map_err(|error| self.unreachable(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        Err(match serde_json::from_reader::<_, Envelope>(response.into_body().into_reader()) {
            Ok(envelope) => envelope.error,
            Err(_) => {
                Refusal { code: String::new(), message: format!("{} answered {status}", self.url) }
            }
        })
    }

    pub fn check_health(&self) -> Result<()> {
        self.answer(self.agent.get(format!("{}/health", self.url)).call())
            .map(drop)
            .map_err(Into::into)
    }

    pub fn sql(&self, sql: &str, format: OutputFormat) -> Result<impl Read + use<>> {
        let request =
            self.agent.post(format!("{}/v1/sql", self.url)).header("Accept", format.content_type());
        let sent = request
            .content_type("application/json")
            .send(serde_json::json!({"sql": sql}).to_string());
        Ok(self.answer(sent)?.into_reader())
    }

    pub fn write(
        &self,
        table: &str,
        piece: &Piece,
        options: &[(&str, String)],
        key: &str,
    ) -> Result<Receipt, Refusal> {
        let url =
            format!("{}/v1/tables/{}/rows", self.url, utf8_percent_encode(table, NON_ALPHANUMERIC));
        let request = self
            .agent
            .post(url)
            .query_pairs(options.iter().map(|(name, value)| (*name, value.as_str())));
        let sent = request
            .content_type(piece.format.content_type())
            .header("Idempotency-Key", key)
            .send(&piece.bytes);
        serde_json::from_reader(self.answer(sent)?.into_reader())
            .map_err(|error| self.unreachable(error))
    }
}

/// A result's connection broke.
pub fn cut_short(cause: impl fmt::Display) -> anyhow::Error {
    anyhow!(
        "the result is incomplete: the query failed part-way, and the server's log says why ({cause})"
    )
}
