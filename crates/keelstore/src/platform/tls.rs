//! Which other servers to trust in a TLS connection.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::identity::{Identity, certificates, provider};

/// The certificates to trust: the system's authorities, and those read from the given files.
#[derive(Clone)]
pub struct Trust(Vec<CertificateDer<'static>>, Option<Arc<Identity>>);

impl Trust {
    /// Reads the certificates to trust. `own` is this server's certificate, which is trusted
    /// because the other nodes may share it.
    pub fn read(authorities: Option<&Path>, own: Option<&Arc<Identity>>) -> Result<Self> {
        let mut named = authorities.map_or(Ok(Vec::new()), certificates)?;
        named.extend(own.map(|own| own.current().cert[0].clone()));
        Ok(Self(named, own.cloned()))
    }

    /// The system's authorities and the named certificates, in PEM, for a client that is not rustls.
    pub fn as_pem(&self) -> String {
        let all = rustls_native_certs::load_native_certs().certs.into_iter().chain(self.0.clone());
        let one = |der: CertificateDer| {
            let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
            format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                lines.join("\n")
            )
        };
        all.map(one).collect()
    }

    /// Builds a client's TLS configuration. This reads the system's certificates, which takes a
    /// moment.
    pub fn client(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(self.0.clone());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        let chains =
            chains.context("no certificate authority was found; name one with --tls-ca")?;
        Ok(ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier {
                named: self.0.clone(),
                identity: self.1.clone(),
                chains,
            }))
            .with_no_client_auth())
    }
}

/// Trusts a certificate that was named explicitly as it is, for the hosts that it lists. This is
/// needed because `openssl req -x509` marks its certificates as authorities, and rustls refuses an
/// authority as a server's own certificate.
#[derive(Debug)]
struct Verifier {
    named: Vec<CertificateDer<'static>>,
    /// Its certificate counts as named, also after a renewal.
    identity: Option<Arc<Identity>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        others: &[CertificateDer],
        host: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.named.iter().any(|named| named == own)
            && self.identity.as_ref().is_none_or(|it| it.current().cert[0] != *own)
        {
            return self.chains.verify_server_cert(own, others, host, ocsp, now);
        }
        verify_server_name(&ParsedCertificate::try_from(own)?, host)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
