//! This server's certificate and key. They follow their files, so a renewal needs no restart.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

/// A handshake reads the files again if the last one to do so was this long ago.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub(super) fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "the other clients use it, and one provider is enough")]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(super) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the certificates in {}", file.display()))?;
    ensure!(!all.is_empty(), "{} holds no certificate in PEM", file.display());
    Ok(all)
}

fn read_pair(certificate: &Path, key: &Path) -> Result<Arc<CertifiedKey>> {
    let (chain, name) = (certificates(certificate)?, key.display());
    // The PEM parser's error is not shown, because it can quote a line of the key.
    let pem = std::fs::read(key).with_context(|| format!("cannot read {name}"))?;
    let key = PrivateKeyDer::from_pem_slice(&pem)
        .ok()
        .with_context(|| format!("{name} holds no private key in PEM without a passphrase"))?;
    CertifiedKey::from_der(chain, key, &provider())
        .map(Arc::new)
        .with_context(|| format!("cannot use {} with {name}", certificate.display()))
}

/// The certificate and key that every port of a server uses.
#[derive(Debug)]
pub struct Identity {
    certificate: PathBuf,
    key: PathBuf,
    last: Mutex<Reading>,
}

#[derive(Debug)]
struct Reading {
    at: Instant,
    /// The last pair that could be used.
    pair: Arc<CertifiedKey>,
    has_failed: bool,
}

impl Identity {
    pub fn read(certificate: &Path, key: &Path) -> Result<Arc<Self>> {
        let last =
            Reading { at: Instant::now(), pair: read_pair(certificate, key)?, has_failed: false };
        Ok(Arc::new(Self {
            certificate: certificate.to_owned(),
            key: key.to_owned(),
            last: last.into(),
        }))
    }

    pub(super) fn current(&self) -> Arc<CertifiedKey> {
        let mut last = self.last.lock();
        if last.at.elapsed() >= FRESH_FOR {
            let read = read_pair(&self.certificate, &self.key);
            match &read {
                Ok(pair) if pair.cert != last.pair.cert => {
                    tracing::info!("a new certificate is in use");
                    last.pair = pair.clone();
                }
                Err(error) if !last.has_failed => tracing::warn!(
                    error = format!("{error:#}"),
                    "the earlier certificate stays in use"
                ),
                _ => {}
            }
            (last.at, last.has_failed) = (Instant::now(), read.is_err());
        }
        last.pair.clone()
    }

    pub fn acceptor(self: &Arc<Self>, protocols: &[&str]) -> TlsAcceptor {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has them")
            .with_no_client_auth()
            .with_cert_resolver(self.clone());
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Arc::new(config).into()
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}
