//! Lets the S3 client list and read keys that it would refuse: those with `//`, a part that is `.`
//! or `..`, or a control character. One such key would otherwise fail the whole listing.
//!
//! In a listing, such a key is escaped with Unicode noncharacters, which no real key should have. A
//! request for an escaped key is changed back, and signed again.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use quick_xml::escape;
use reqwest::header::AUTHORIZATION;

/// The first of 32 noncharacters, one for each control character. This one, which would stand for
/// NUL, is put before a part that is empty or all dots.
const MARK: char = '\u{fdd0}';

pub fn escaped(key: &str) -> String {
    let shifted = |char: char| {
        char::from_u32(MARK as u32 + char as u32).filter(|_| char < ' ').unwrap_or(char)
    };
    let part = |part: &str| match part {
        "" | "." | ".." => format!("{MARK}{part}"),
        _ => part.chars().map(shifted).collect(),
    };
    key.split('/').map(part).collect::<Vec<_>>().join("/")
}

pub fn unescaped(key: &str) -> String {
    let shifted = |char: char| {
        (char as u32).checked_sub(MARK as u32).filter(|code| *code < 32).and_then(char::from_u32)
    };
    key.chars().filter(|char| *char != MARK).map(|char| shifted(char).unwrap_or(char)).collect()
}

fn with_escaped_keys(listing: &str) -> String {
    let mut parts = listing.split("<Key>");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |all, part| {
        let (key, rest) = part.split_at(part.find("</Key>").unwrap_or(0));
        let key = escape::unescape(key)
            .map_or(key.to_owned(), |key| escape::escape(escaped(&key)).into_owned());
        all + "<Key>" + &key + rest
    })
}

/// The credentials are set once the store that owns them has been built.
#[derive(Clone, Debug, Default)]
pub struct Connector(pub Arc<OnceLock<AwsCredentialProvider>>);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Service {
            inner: ReqwestConnector::default().connect(options)?,
            connector: self.clone(),
        }))
    }
}

#[derive(Debug)]
struct Service {
    inner: HttpClient,
    connector: Connector,
}

fn failed(error: impl std::error::Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, error)
}

impl Service {
    async fn unescape(&self, request: &mut HttpRequest) -> Result<(), HttpError> {
        // In a URL, the noncharacters are %EF%B7%90 to %EF%B7%AF.
        let own = request.uri().to_string();
        let url = (1..32).fold(own.replace("%EF%B7%90", ""), |url, code| {
            url.replace(&format!("%EF%B7%{:X}", 0x90 + code), &format!("%{code:02X}"))
        });
        if url == own {
            return Ok(());
        }
        *request.uri_mut() = url.parse().map_err(failed)?;
        let signature = request.headers_mut().remove(AUTHORIZATION);
        // A signature has `Credential=key/date/region/s3/aws4_request`.
        let scope =
            signature.as_ref().and_then(|it| it.to_str().ok()?.split_once("/s3/aws4_request"));
        let region = scope.and_then(|(start, _)| start.rsplit('/').next());
        if let Some((region, credentials)) = region.zip(self.connector.0.get()) {
            let credential = credentials.get_credential().await.map_err(failed)?;
            AwsAuthorizer::new(&credential, "s3", region).authorize(request, None);
        }
        Ok(())
    }
}

#[async_trait]
impl HttpService for Service {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if !request.uri().query().is_some_and(|query| query.contains("list-type=")) {
            self.unescape(&mut request).await?;
            return self.inner.execute(request).await;
        }
        let (head, body) = self.inner.execute(request).await?.into_parts();
        let listing = with_escaped_keys(&String::from_utf8_lossy(&body.bytes().await?));
        Ok(HttpResponse::from_parts(head, listing.into()))
    }
}

#[cfg(test)]
mod tests {
    use object_store::path::Path;

    use super::*;

    #[test]
    fn every_key_becomes_a_path_and_comes_back() {
        for key in ["a/b.csv", "a//b.csv", "/a", "a/", "a/../b", "./a", "Icon\r", "a\n/é"] {
            assert_eq!(unescaped(Path::parse(escaped(key)).unwrap().as_ref()), key);
        }
        let listing = with_escaped_keys("<a><Key>x&amp;//y&#13;</Key></a>");
        assert_eq!(listing, "<a><Key>x&amp;/\u{fdd0}/y\u{fddd}</Key></a>");
    }
}
