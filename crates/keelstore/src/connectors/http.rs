//! The HTTP clients for schema registries, Iceberg catalogs and token endpoints.

use std::sync::OnceLock;
use std::time::Duration;

use reqwest::{Method, RequestBuilder, StatusCode, Url, redirect};

use crate::platform::tls::Trust;

const TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_BYTES_MAX: usize = 16 << 20;

pub struct Http {
    trust: Trust,
    /// One client for plain HTTP, which needs no certificate authority, and one for TLS.
    clients: [OnceLock<anyhow::Result<reqwest::Client>>; 2],
}

/// Parses an HTTP URL. It must have no login, because it is shown to users.
pub fn plain_url(text: &str) -> Option<Url> {
    let is_plain = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && url.password().is_none()
    };
    Url::parse(text).ok().filter(is_plain)
}

impl Http {
    pub fn new(trust: Trust) -> Self {
        Self { trust, clients: Default::default() }
    }

    /// Returns the answer's status and body, or why there is none.
    pub async fn send(
        &self,
        method: Method,
        url: Url,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<(StatusCode, Vec<u8>), String> {
        let is_secure = url.scheme() == "https";
        let client = self.clients[usize::from(is_secure)].get_or_init(|| {
            let mut client = reqwest::Client::builder()
                .timeout(TIMEOUT)
                .no_proxy()
                .redirect(redirect::Policy::none())
                .tls_built_in_root_certs(false);
            if is_secure {
                client = client.use_preconfigured_tls(self.trust.client()?);
            }
            Ok(client.build()?)
        });
        let request = complete(client.as_ref().map_err(ToString::to_string)?.request(method, url));
        let failed =
            |error: reqwest::Error| format!("{:#}", anyhow::Error::from(error.without_url()));
        let (mut response, mut body) = (request.send().await.map_err(failed)?, Vec::new());
        while body.len() <= ANSWER_BYTES_MAX
            && let Some(chunk) = response.chunk().await.map_err(failed)?
        {
            body.extend_from_slice(&chunk);
        }
        Ok((response.status(), body))
    }
}
